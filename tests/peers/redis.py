"""Redis, and its own Python client."""

import json
import time
from contextlib import suppress
from typing import Any

import redis

from machine import free_port
from peers.base import DEBIAN, PASSWORD, Feed, Outlet, Peer, fresh_name, message


class Redis(Peer):
    def set_up(self) -> None:
        self.secure_port = free_port()
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=PASSWORD, decode_responses=True, protocol=2
        )

    def command(self) -> list[Any]:
        settings = f"""--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --appendonly yes
            --tls-port {self.secure_port} --tls-auth-clients no
            --tls-cert-file {self.certificate} --tls-key-file {self.certificate}"""
        return [DEBIAN / "usr/bin/redis-server", *settings.split()]

    def is_ready(self) -> bool:
        with suppress(redis.RedisError):
            return super().is_ready() and bool(self.client.ping())
        return False

    def tls_port(self) -> int:
        return self.secure_port

    def connection(self, address: str, has_tls: bool) -> str:
        return f"redis WITH (url = 'redis{'s' * has_tls}://{address}', password = '${{PASSWORD}}'"

    def feed(self, kind: str) -> Feed:
        name = fresh_name()
        if kind == "stream":
            return Feed(
                f"stream = '{name}'",
                "exactly once",
                lambda ns: [self.client.xadd(name, {"n": "oops" if n is None else n}) for n in ns],
            )
        return Feed(
            f"channel = '{name}.*'",
            "at most once",
            lambda ns: [self.client.publish(f"{name}.a", message(it)) for it in ns],
        )

    def outlet(self, kind: str) -> Outlet:
        name, client, got = fresh_name(), self.client, []
        if kind == "stream":
            return Outlet(
                f"stream = '{name}'",
                "exactly once",
                lambda: [int(fields["n"]) for _, fields in client.xrange(name)],
                {"n": None},
                write=b"XADD",
            )
        if kind == "keys":
            return Outlet(
                f"key_prefix = '{name}:', key = 'n'",
                "exactly once",
                lambda: [json.loads(client.get(it))["n"] for it in client.keys(f"{name}:*")],
                write=b"MULTI",
            )
        subscriber = client.pubsub()
        subscriber.subscribe(**{name: lambda it: got.append(json.loads(it["data"])["n"])})
        thread = subscriber.run_in_thread(0.05, True, lambda *_: time.sleep(0.05))
        self.stack.callback(thread.stop)
        options = f"channel = '{name}'"
        return Outlet(options, "at least once", got.copy, write=b"PUBLISH", is_fleeting=True)
