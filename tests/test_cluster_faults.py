"""Three servers and three workers, on Postgres and MinIO, under seeded faults. Every result must be exact.

With `--namespaces` each is a host of its own, with mutual TLS, and the faults include partitions.
"""

import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
import pytest
import requests

from cluster import Cluster
from conftest import KEY_ID, SECRET, Bucket
from harness import Project, jsonl, until
from peers.base import Peer
from postgres import Server
from served import Served

NETWORK = "10.213.7"
SCRIPT = """
CREATE STREAM events (id BIGINT, n BIGINT) WITH (partitions = 3);
CREATE STREAM passed (id BIGINT, n BIGINT) WITH (partitions = 2);
CREATE MATERIALIZED VIEW total AS SELECT count(*) AS rows, sum(id) AS ids FROM events;
CREATE PIPELINE pass AS INSERT INTO passed SELECT * FROM events;
CREATE PIPELINE copy AS CREATE TABLE copy AS SELECT * FROM passed;
"""
SUMS = "CREATE TABLE sums AS SELECT n, count(*) AS rows, sum(id) AS ids FROM events GROUP BY n"
BATCH = 20


@dataclass
class Minio(Peer):
    host: str = "127.0.0.1"

    def command(self) -> list[Any]:
        return ["minio", "server", "--quiet", "data", "--address", f"{self.host}:{self.port}"]

    def launch_options(self) -> dict[str, Any]:
        own = {"ROOT_USER": KEY_ID, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
        return {"env": os.environ | {f"MINIO_{name}": it for name, it in own.items()}}

    def is_ready(self) -> bool:
        with suppress(requests.RequestException), requests.Session() as http:
            http.trust_env = False
            return http.get(f"http://{self.host}:{self.port}/minio/health/cluster", timeout=5).ok
        return False


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def hosts(count: int) -> Iterator[None]:
    """Namespaces on one bridge, which has the network's first address."""
    with ExitStack() as stack:
        ip("link add freshet type bridge")
        stack.callback(ip, "link delete freshet")
        ip(f"address add {NETWORK}.1/24 dev freshet")
        ip("link set freshet up")
        for nth in range(count):
            name = f"freshet{nth}"
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"link add {name} type veth peer name eth0 netns {name}")
            stack.callback(ip, f"link delete {name}")
            ip(f"link set {name} master freshet up")
            for line in (
                f"address add {NETWORK}.{10 + nth}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                ip(f"-n {name} {line}")
        yield


@contextmanager
def undone(do: Callable[[], object], undo: Callable[[], object]) -> Iterator[None]:
    do()
    yield
    undo()


def revive(member: Served) -> None:
    """One that can't reach its stores when it first starts says so, and ends."""
    member.launch()
    until(lambda: member.process.poll() is not None or '"ready"' in member.log.read_text())
    if member.process.poll() is not None:
        revive(member)
    member.until_ready()


def produce(servers: list[Served], sent: list[int], stop: threading.Event) -> None:
    """Sends each batch again, under its key, until some server has acknowledged it."""
    http = requests.Session()
    http.trust_env = False
    while not stop.wait(0.05):
        ids = range(len(sent), len(sent) + BATCH)
        body, key = jsonl({"id": i, "n": i % 37} for i in ids), {"Idempotency-Key": str(ids[0])}
        while len(sent) < ids.stop:
            with suppress(requests.RequestException):
                url = f"{random.choice(servers).url()}/api/v1/streams/events/records"
                sent += ids if http.post(url, body, headers=key, timeout=3).ok else []
            time.sleep(0.02)


def test_every_result_is_exact(
    project: Project, request: pytest.FixtureRequest, tmp_path: Path
) -> None:
    dice, has_hosts = (
        random.Random(request.config.getoption("--seed")),
        request.config.getoption("--namespaces"),
    )
    home = f"{NETWORK}.1" if has_hosts else "127.0.0.1"
    with ExitStack() as stack:
        if has_hosts:
            stack.enter_context(hosts(6))
        postgres = stack.enter_context(
            Server.started(18, f"listen_addresses = '127.0.0.1,{home}'\n")
        )
        with (postgres.folder / "data/pg_hba.conf").open("a") as file:
            file.write(f"host all all {NETWORK}.0/24 scram-sha-256\n")
        postgres.admin("SELECT pg_reload_conf()")
        minio = stack.enter_context(Minio(tmp_path / "minio", host=home))
        endpoint = f"http://{home}:{minio.port}"
        keys = {
            "aws_access_key_id": KEY_ID,
            "aws_secret_access_key": SECRET,
            "region_name": "us-east-1",
        }
        bucket = Bucket("cluster", endpoint, boto3.client("s3", endpoint_url=endpoint, **keys))
        bucket.client.create_bucket(Bucket=bucket.name)
        bucket.hold(project)
        project.env["AWS_ALLOW_HTTP"] = "true"
        settings = {
            "checkpoint-url": "s3://cluster/checkpoints",
            "lake.warehouse": "s3://cluster/lake",
            "database.postgres.host": home,
            "controller.scheduler": "node",
            "worker.task-slots": 3,
            "cluster.heartbeat-interval": "500ms",
            "cluster.heartbeat-timeout": "3s",
            "default-checkpoint-interval": "500ms",
            "pipeline.healthy-duration": "1s",
        }
        cluster = stack.enter_context(
            Cluster(project, stack.enter_context(postgres.database(project)), settings)
        )
        if has_hosts:
            cluster.secure()
        for nth, command in enumerate(["serve"] * 3 + ["worker"] * 3):
            address = f"{NETWORK}.{10 + nth}" if has_hosts else home
            own = {f"{it}.bind-address": address for it in ("api", "controller", "worker")}
            within = ["ip", "netns", "exec", f"freshet{nth}"] * has_hosts
            member = cluster.member(command, own | {"api.allow-unauthenticated": "true"}, within)
            member.host = address
            member.until_ready()
        servers, sent, stop = cluster.members[:3], [], threading.Event()
        servers[0].sql(SCRIPT)
        servers[0].deploy(SUMS, "sums", parallelism=4)
        producer = threading.Thread(target=produce, args=[servers, sent, stop], daemon=True)
        producer.start()

        def route(verb: str, one: int, others: list[str]) -> Callable[[], None]:
            return lambda: (
                [ip(f"-n freshet{one} route {verb} blackhole {it}") for it in others] and None
            )

        faults: Counter[str] = Counter()
        for _ in range(request.config.getoption("--cluster-faults")):
            nth, other = dice.sample(range(6), 2)
            member = cluster.members[nth]
            kinds = {
                "kill": (lambda it=member: it.stop(signal.SIGKILL), lambda it=member: revive(it)),
                "freeze": [
                    lambda it=member, how=how: it.process.send_signal(how)
                    for how in (signal.SIGSTOP, signal.SIGCONT)
                ],
                "postgres": (
                    lambda: postgres.control("stop", "immediate"),
                    lambda: postgres.control("start"),
                ),
                "minio": (lambda: (minio.process.kill(), minio.process.wait()), minio.start),
            }
            if has_hosts:
                kinds["isolate"] = [
                    lambda it=nth, how=how: ip(f"link set freshet{it} {how}")
                    for how in ("nomaster", "master freshet")
                ]
                kinds["split"] = [
                    route(verb, nth, [f"{NETWORK}.{10 + other}"]) for verb in ("add", "delete")
                ]
                kinds["from its stores"] = [route(verb, nth, [home]) for verb in ("add", "delete")]
            kind = dice.choice([*kinds, "kill", "freeze"])
            faults[kind] += 1
            print(time.strftime("%T"), kind, nth, other, len(sent), flush=True)
            with undone(*kinds[kind]):
                time.sleep(dice.choice([0.2, 1, 1, 4.5]))
            time.sleep(dice.uniform(0, 2))
            assert [it.log for it in cluster.members if it.process.poll() is not None] == []

        stop.set()
        until(lambda: not producer.is_alive(), "the last acknowledgement")
        cluster.until_ids("copy", len(sent))
        sums = [{"n": n, "rows": len(sent[n::37]), "ids": sum(sent[n::37])} for n in range(37)]
        until(lambda: sorted(cluster.rows("sums"), key=lambda it: it["n"]) == sums, "the sums")
        server = cluster.leader()
        server.http.close()
        total = [{"rows": len(sent), "ids": sum(sent)}]
        until(lambda: server.call("GET /views/total/rows")["rows"] == total, "the view")
        for stream in ("events", "passed"):
            assert server.sql(f"SELECT count(*) AS rows, sum(id) AS ids FROM {stream}") == total
        print(dict(faults), len(sent), "rows")
