"""SeaweedFS, for its Iceberg REST catalog and the S3 behind that."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import requests
from pyiceberg.catalog.rest import RestCatalog

from harness import until
from machine import free_port

KEYS = {
    "AWS_ACCESS_KEY_ID": "any",
    "AWS_SECRET_ACCESS_KEY": "any",
    "AWS_EC2_METADATA_DISABLED": "true",
}
PORTS = ["master.port", "volume.port", "filer.port", "s3.port"]


@dataclass
class Seaweed:
    uri: str
    endpoint: str

    def connection(self) -> str:
        return f"""CREATE CONNECTION ice TYPE iceberg WITH (uri = '{self.uri}', warehouse = 's3://warehouse',
            endpoint = '{self.endpoint}', access_key_id = 'any', secret_access_key = 'any');"""

    def catalog(self) -> RestCatalog:
        keys = {"s3.access-key-id": "any", "s3.secret-access-key": "any", "s3.region": "us-east-1"}
        options = keys | {"s3.endpoint": self.endpoint, "s3.resolve-region": "false"}
        return RestCatalog("ice", uri=self.uri, warehouse="s3://warehouse", **options)


@contextmanager
def started(folder: Path) -> Iterator[Seaweed]:
    ports = {it: free_port() for it in [*PORTS, *(f"{it}.grpc" for it in PORTS), "s3.port.iceberg"]}
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-s3",
        f"-dir={folder}",
    ]
    options += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-master.raftHashicorp"]
    options += [f"-{name}={port}" for name, port in ports.items()]
    weed = Seaweed(*(f"http://127.0.0.1:{ports[it]}" for it in ["s3.port.iceberg", "s3.port"]))
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            ["weed", "server", *options], cwd=folder, env=os.environ | KEYS, stdout=log, stderr=log
        )

    def is_ready() -> bool:
        assert server.poll() is None, (folder / "log").read_text()
        try:
            return requests.get(f"{weed.uri}/v1/config", timeout=5).ok
        except requests.ConnectionError:
            return False

    try:
        until(is_ready, "SeaweedFS")
        places = [
            f"-{it}=127.0.0.1:{ports[f'{it}.port']}.{ports[f'{it}.port.grpc']}"
            for it in ["master", "filer"]
        ]
        command = b"s3tables.bucket -create -name warehouse -account 000000000000"
        subprocess.run(
            ["weed", "shell", *places], input=command, cwd=folder, check=True, capture_output=True
        )
        yield weed
    finally:
        server.kill()
        server.wait()
