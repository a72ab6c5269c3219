"""OpenSearch. This build has no security plugin, so a front checks the password."""

import base64
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from gateway import Reply, Request, listening
from harness import DEADLINE, Row
from machine import free_port
from peers.base import PASSWORD, Outlet, Peer, fresh_name
from postgres import OWNER

PREFIX = Path(os.environ.get("FRESHET_SERVERS", "")) / "opensearch"


class OpenSearch(Peer):
    def set_up(self) -> None:
        self.own_port, self.home = free_port(), Path(tempfile.mkdtemp(prefix="opensearch-"))
        self.stack.callback(lambda: (self.stop(), shutil.rmtree(self.home)))
        self.port = urlsplit(self.stack.enter_context(listening(self.front))).port or 0
        (PREFIX / "libexec/opensearch/plugins").mkdir(exist_ok=True)
        shutil.copytree(PREFIX / "libexec/opensearch/config", self.home / "config")
        (self.home / "config/jvm.options").write_text(
            "-Xmx512m\n-XX:TieredStopAtLevel=1\n-XX:+UseSerialGC\n-javaagent:agent/opensearch-agent.jar\n"
        )
        for path in [self.home, *self.home.rglob("*")] if OWNER else []:
            shutil.chown(path, OWNER)

    def command(self) -> list[Any]:
        settings = f"""network.host=127.0.0.1 discovery.type=single-node http.port={self.own_port}
            transport.port={free_port()} path.data={self.home}/data path.logs={self.home}/logs
            cluster.routing.allocation.disk.threshold_enabled=false"""
        return [PREFIX / "bin/opensearch", *(f"-E{it}" for it in settings.split())]

    def launch_options(self) -> dict[str, Any]:
        places = {
            "JAVA_HOME": PREFIX / "lib/jvm",
            "PATH_CONF": self.home / "config",
            "TMPDIR": self.home,
        }
        env = {f"OPENSEARCH_{name}": str(path) for name, path in places.items()}
        return {"user": OWNER, "env": env | {"PATH": "/usr/bin:/bin"}, "cwd": self.home}

    def is_ready(self) -> bool:
        with suppress(requests.ConnectionError):
            return self.ask("GET", "_cluster/health?wait_for_status=yellow").ok
        return False

    def ask(self, method: str, path: str, **options: Any) -> requests.Response:  # noqa: ANN401
        url = f"http://127.0.0.1:{self.own_port}/{path}"
        return requests.request(method, url, timeout=DEADLINE, **options)

    def front(self, request: Request) -> Reply:
        login = base64.b64encode(f"app:{PASSWORD}".encode()).decode()
        if request.headers["authorization"] != f"Basic {login}":
            return 401, {}, b"Unauthorized"
        kind = {"content-type": request.headers.get("content-type", "application/json")}
        with suppress(requests.RequestException):
            reply = self.ask(request.method, request.target[1:], data=request.body, headers=kind)
            return reply.status_code, {}, reply.content
        return 502, {}, b""

    def connection(self, address: str, has_tls: bool) -> str:
        return f"""opensearch WITH (url = 'http{"s" * has_tls}://{address}',
            username = 'app', password = '${{PASSWORD}}'"""

    def documents(self, index: str) -> list[Row]:
        self.ask("POST", f"{index}/_refresh")
        hits = self.ask("GET", f"{index}/_search?size=10000").json().get("hits", {"hits": []})
        return [it["_source"] | {"_id": it["_id"]} for it in hits["hits"]]

    def outlet(self, _: object) -> Outlet:
        name, mapping = fresh_name(), {"properties": {"pad": {"type": "date"}}}
        self.ask("PUT", name, json={"mappings": mapping}).raise_for_status()
        return Outlet(
            f"index = '{name}'",
            "exactly once",
            lambda: [it["n"] for it in self.documents(name)],
            {"n": -1, "pad": "bad"},
            write=b"_bulk",
        )
