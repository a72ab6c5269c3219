"""The server and the client of asyncua."""

import asyncio
import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from asyncua import Client
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa

from harness import DEADLINE
from peers.base import PASSWORD, Feed, Outlet, Peer


class Plant(Peer):
    def set_up(self) -> None:
        self.used = iter(range(20))
        (self.folder / "writes.jsonl").touch()
        for name in "server", "client", "stranger":
            key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
            own, span = (
                x509.Name.from_rfc4514_string(f"CN={name}"),
                (now - timedelta(1), now + timedelta(1)),
            )
            names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(f"urn:{name}")])
            builder = x509.CertificateBuilder(own, own, key.public_key(), 1, *span)
            certificate = builder.add_extension(names, False).sign(key, hashes.SHA256())
            (self.folder / f"{name}.der").write_bytes(certificate.public_bytes(pem.Encoding.DER))
            private = key.private_bytes(
                pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
            )
            (self.folder / f"{name}.key").write_bytes(private)

    def command(self) -> list[Any]:
        return [
            sys.executable,
            "-P",
            Path(__file__).with_name("opcua_server.py"),
            str(self.port),
            PASSWORD,
        ]

    def launch_options(self) -> dict[str, Any]:
        return {}

    def connection(self, address: str, has_tls: bool) -> str:
        return f"opcua WITH (endpoint = 'opc.tcp://{address}', username = 'app', password = '${{PASSWORD}}'"

    def secure_declaration(self, is_trusted: bool) -> str:
        return self.declaration(f""", cert_file = '{self.folder}/client.der', key_file = '{self.folder}/client.key',
            trusted_certs = '{self.folder}/{"server" if is_trusted else "stranger"}.der'""")

    def write(self, name: str, values: list[Any]) -> None:
        async def run() -> None:
            client = Client(f"opc.tcp://127.0.0.1:{self.port}", DEADLINE)
            client.set_user("app")
            client.set_password(PASSWORD)
            async with client:
                await client.write_values([client.get_node(f"ns=2;s={name}")] * len(values), values)

        asyncio.run(run())

    def written(self, name: str) -> list[Any]:
        writes = map(json.loads, (self.folder / "writes.jsonl").read_text().split("\n")[:-1])
        return [value for node, value in writes if node == f"ns=2;s={name}"]

    def feed(self, _: object) -> Feed:
        name = f"Text{next(self.used)}"
        return Feed(
            f"nodes = 'nsu=urn:plant;s={name}', publish_interval = '20ms', queue_size = 1000",
            "at most once",
            lambda ns: self.write(name, ["oops" if it is None else str(it) for it in ns]),
            "(value BIGINT, n BIGINT GENERATED ALWAYS AS (value))",
            repeats_last=True,
        )

    def outlet(self, _: object) -> Outlet:
        name = f"Number{next(self.used)}"
        options, bad = f"nodes = 'ns=2;s={name}'", {"n": 1 << 40}
        return Outlet(options, "at least once", lambda: self.written(name), bad, "n")
