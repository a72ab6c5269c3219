"""Real Postgres servers, and a database on one whose owner is no superuser."""

import math
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
import pytest
from pyiceberg.exceptions import NoSuchTableError
from sqlalchemy.exc import OperationalError

from harness import DEADLINE, Project, Row
from machine import free_port

PASSWORD = "p@ss/wörd-1"
OWNER = "nobody" if os.geteuid() == 0 else None
SETTINGS = """listen_addresses = '127.0.0.1'
wal_level = logical
fsync = off
max_replication_slots = 20
max_wal_senders = 20
"""

# For what doesn't depend on the version.
on_15 = pytest.mark.parametrize("version", [15])
on_18 = pytest.mark.parametrize("version", [18])


def programs(version: int) -> Path:
    installed = Path(os.environ.get("FRESHET_SERVERS", ""), f"postgres-{version}/bin")
    return installed if installed.exists() else Path(f"/usr/lib/postgresql/{version}/bin")


@dataclass
class Server:
    version: int
    folder: Path
    port: int

    @classmethod
    @contextmanager
    def started(
        cls, version: int, settings: str = "", copy_of: "Server | None" = None
    ) -> Iterator["Server"]:
        server = cls(version, Path(tempfile.mkdtemp(prefix="postgres-")), free_port())
        try:
            if OWNER:
                shutil.chown(server.folder, OWNER)
            if copy_of:
                source = f"host={copy_of.folder} port={copy_of.port} user=admin dbname=postgres"
                server.run("pg_basebackup", "-d", source, "-D", "data", "-R", "-c", "fast")
            else:
                auth = ["--auth-local=trust", "--auth-host=scram-sha-256"]
                server.run("initdb", "-N", "-U", "admin", "-E", "UTF8", "--locale=C", *auth, "data")
            place = f"port = {server.port}\nunix_socket_directories = '{server.folder}'\n"
            with (server.folder / "data/postgresql.conf").open("a") as file:
                file.write(SETTINGS + place + settings)
            server.control("start")
            yield server
        finally:
            with suppress(subprocess.CalledProcessError):
                server.control("stop", "immediate")
            shutil.rmtree(server.folder)

    def run(self, program: str, *args: object) -> None:
        command = [str(programs(self.version) / program), *map(str, args)]
        subprocess.run(
            command, cwd=self.folder, user=OWNER, check=True, capture_output=True, timeout=DEADLINE
        )

    def control(self, verb: str, mode: str = "fast") -> None:
        self.run("pg_ctl", verb, "-D", "data", "-m", mode, "-l", "log", "-w")

    def admin(self, sql: str, database: str = "postgres") -> list[tuple[Any, ...]]:
        place = {"host": str(self.folder), "port": self.port, "dbname": database}
        with psycopg.connect(user="admin", autocommit=True, **place) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description is not None else []

    @contextmanager
    def database(self, project: Project) -> Iterator["Database"]:
        name = f"db_{uuid.uuid4().hex[:12]}"
        self.admin(f"CREATE ROLE {name} LOGIN REPLICATION PASSWORD '{PASSWORD}'")
        self.admin(f"CREATE DATABASE {name} OWNER {name}")
        project.env |= {"SHOP_PASSWORD": PASSWORD}
        try:
            yield Database(self, name, project)
        finally:
            with suppress(psycopg.OperationalError):
                own = f"FROM pg_stat_activity WHERE datname = '{name}'"
                self.admin(f"SELECT pg_terminate_backend(pid, 5000) {own}")
                self.admin(f"DROP DATABASE {name} WITH (FORCE)")


@dataclass
class Database:
    """Its role has its name."""

    server: Server
    name: str
    project: Project

    def connect(self, autocommit: bool = True) -> psycopg.Connection[Any]:
        place = {"host": "127.0.0.1", "port": self.server.port, "dbname": self.name}
        return psycopg.connect(user=self.name, password=PASSWORD, autocommit=autocommit, **place)

    def sql(self, text: str) -> list[tuple[Any, ...]]:
        with self.connect() as connection:
            cursor = connection.execute(text)
            return cursor.fetchall() if cursor.description is not None else []

    def value(self, query: str) -> Any:  # noqa: ANN401
        return self.sql(query)[0][0]

    def admin(self, sql: str) -> list[tuple[Any, ...]]:
        return self.server.admin(sql, self.name)

    def slots(self) -> list[str]:
        own = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
        return [name for (name,) in self.sql(own + " AND NOT temporary")]

    def connection(self, options: str = "", port: int | None = None) -> str:
        return f"""CREATE CONNECTION shop TYPE postgres WITH (host = '127.0.0.1',
            port = {port or self.server.port}, user = '{self.name}', password = '${{SHOP_PASSWORD}}',
            poll_interval = '100ms', {options});\n"""

    def as_database(self) -> dict[str, object]:
        """The settings that make it Freshet's own."""
        own = {"host": "127.0.0.1", "port": self.server.port, "database-name": self.name}
        own |= {"user": self.name, "password": "${SHOP_PASSWORD}"}
        return {"database.type": "postgres"} | {f"database.postgres.{k}": v for k, v in own.items()}

    def script(self, statements: str, options: str = "", port: int | None = None) -> str:
        return "SET checkpoint_interval = '100ms';\n" + self.connection(options, port) + statements

    def mirror(self, options: str = "") -> str:
        return self.script(f"MIRROR shop.public INTO lake.shop WITH ({options});")

    def catch_up(self, script: str | None = None, *args: object, code: int = 0) -> str:
        """Gives the log."""
        return self.project.run(script or self.mirror(), "--until-caught-up", *args, code=code).err

    def pgbench(self, *args: object) -> list[str]:
        login = f"host={self.server.folder} port={self.server.port} user={self.name}"
        return [str(programs(self.server.version) / "pgbench"), *map(str, args), login]

    def difference(self, table: str, query: str = "", mirror: str = "") -> list[object]:
        """The first rows that only Postgres, or only PyIceberg, reads."""
        with self.connect() as connection:
            cursor = connection.execute(query or f'SELECT * FROM ONLY "{table}"')
            names, theirs = [it.name for it in cursor.description or []], cursor.fetchall()
        try:
            lake = self.project.table(mirror or f"shop.{table}").scan().to_arrow()
        except (NoSuchTableError, OperationalError, FileNotFoundError):
            return ["there is no table yet"]
        if not set(names) <= set(lake.column_names):
            return [f"it has the columns {lake.column_names}"]
        ours = zip(*(lake[name].to_pylist() for name in names), strict=True)
        rows = Counter(map(hashable, theirs))
        rows.subtract(map(hashable, ours))
        return [(str(row)[:300], count) for row, count in rows.items() if count][:5]

    def is_mirrored(self, *tables: str) -> bool:
        return not any(self.difference(table) for table in tables)

    def tables(self) -> dict[str, Row]:
        """What `freshet pipeline tables` says, by each table's own name."""
        done = self.project.freshet("pipeline", "tables", "p", "--format", "json", code=None)
        return {row["source"].split(".", 2)[2]: row for row in done.rows}

    def state(self, table: str) -> str | None:
        return self.tables().get(table, {}).get("state")

    def percent_copied(self, table: str) -> int:
        detail = self.tables().get(table, {}).get("detail") or ""
        return int(detail[:-1]) if detail[:-1].isdigit() else 0

    def status(self) -> Row:
        return self.project.freshet("pipeline", "status", "p", "--format", "json").rows[0]


def hashable(row: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(tuple(it) if isinstance(it, list) else it for it in row)


class Proxy:
    """Passes connections on to a server, and can cut them, or let them fall silent."""

    def __init__(self, server: Server) -> None:
        self.target = ("127.0.0.1", server.port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self.listener.getsockname()[1]
        self.open: set[socket.socket] = set()
        self.silent: set[socket.socket] = set()
        self.received = 0
        # Past so many bytes, it passes nothing more on.
        self.limit = math.inf
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        while True:
            try:
                near = self.listener.accept()[0]
            except OSError:
                return
            try:
                far = socket.create_connection(self.target)
            except OSError:
                near.close()
                continue
            self.open |= {near, far}
            for pair in [(near, far), (far, near)]:
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self.carry, args=pair, daemon=True).start()

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.received += len(data)
                if source not in self.silent and self.received < self.limit:
                    sink.sendall(data)
        if source not in self.silent:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
            self.open.discard(source)
            source.close()

    def silence(self) -> None:
        self.silent |= self.open

    def cut(self) -> None:
        for end in list(self.open):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()
