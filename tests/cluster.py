"""A cluster's servers and workers, each with a data directory of its own."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote

from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import NoSuchTableError
from sqlalchemy.exc import ProgrammingError

from harness import BINARY, Project, Row, jsonl, until
from postgres import PASSWORD, Database
from served import Served
from test_safety import Authority

# For a test that waits for a silent member to be expelled.
BRISK = {"cluster.heartbeat-interval": "500ms", "cluster.heartbeat-timeout": "4s"}


@dataclass
class Cluster:
    project: Project
    db: Database
    settings: dict[str, object] = field(default_factory=dict)
    members: list[Served] = field(default_factory=list)

    def __enter__(self) -> Self:
        shared = self.project.dir / "shared"
        (shared / "files/events").mkdir(parents=True)
        places = {"checkpoint-url": f"file://{shared}/checkpoints", "files.roots": shared / "files"}
        places["lake.warehouse"] = f"file://{shared}/lake"
        self.settings = self.db.as_database() | places | self.settings
        return self

    def __exit__(self, *_: object) -> None:
        for member in self.members:
            # With the workers that it has started.
            with suppress(ProcessLookupError):
                os.killpg(member.process.pid, signal.SIGKILL)
            member.process.wait()
        assert not [it.log for it in self.members if "bug in Freshet" in it.log.read_text()]

    def flags(self) -> list[str]:
        return [f"--set={key}={value}" for key, value in self.settings.items()]

    def add(self, command: str, count: int = 1, **settings: object) -> list[Served]:
        """A setting's dots are written `__`, and its hyphens `_`."""
        own = {key.replace("__", ".").replace("_", "-"): it for key, it in settings.items()}
        new = [self.member(command, own) for _ in range(count)]
        for member in new:
            member.until_ready()
        return new

    def member(self, command: str, own: dict[str, object], within: Iterable[str] = ()) -> Served:
        settings = self.settings | {"data-dir": f"member-{len(self.members)}"} | own
        member = Served(self.project, settings, command=["setsid", *within, BINARY, command])
        self.members.append(member)
        member.launch()
        return member

    def secure(self) -> None:
        authority = Authority(self.project.dir, "members")
        files = dict.fromkeys(["cert-file", "key-file"], authority.issue("member"))
        files["mtls-ca-file"] = authority.file
        self.settings |= {f"controller.tls.{key}": it for key, it in files.items()}

    def named(self, address: str) -> Served:
        return next(
            it for it in self.members if it.process.poll() is None and address_of(it) == address
        )

    def leader(self) -> Served:
        query = "SELECT address FROM freshet.members JOIN freshet.leases ON holder = id"
        until(lambda: self.db.sql(query), "a leader")
        return self.named(self.db.value(query))

    def hosts(self, server: Served, pipeline: str = "p") -> list[Served]:
        rows = server.sql("SELECT address, pipelines FROM system.workers")
        return [self.named(it["address"]) for it in rows if pipeline in it["pipelines"].split(", ")]

    def events(self, options: str = ", follow = true") -> str:
        path = self.project.dir / "shared/files/events/*.json"
        return f"CREATE TABLE events (id BIGINT, n BIGINT) WITH (path = '{path}'{options});"

    def feed(self, ids: range, name: str = "a") -> None:
        self.project.append(
            f"shared/files/events/{name}.json", jsonl({"id": i, "n": i % 10} for i in ids)
        )

    def catalog(self) -> SqlCatalog:
        name, port = self.db.name, self.db.server.port
        uri = f"postgresql+psycopg://{name}:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/{name}"
        return SqlCatalog(
            "lake", uri=uri, init_catalog_tables="false", **self.project.catalog_options
        )

    def rows(self, table: str) -> list[Row]:
        """As PyIceberg reads them. None while the table is yet to be made."""
        catalog = self.catalog()
        try:
            return list(catalog.load_table(f"public.{table}").scan().to_arrow().to_pylist())
        except (NoSuchTableError, ProgrammingError):
            return []
        finally:
            catalog.engine.dispose()

    def until_ids(self, table: str, count: int) -> None:
        until(lambda: len(self.rows(table)) >= count, f"{count} rows")
        assert sorted(it["id"] for it in self.rows(table)) == list(range(count))


def address_of(member: Served) -> str:
    """Where the other members reach it now."""
    section = "controller" if "serve" in member.command else "worker"
    return str([it for it in member.lines() if it.get("listener") == section][-1]["advertised"])


def said(member: Served, words: str) -> int:
    return sum(words in it["message"] for it in member.lines())
