"""What a limit is, and the capped processes on which it is tried."""

import re
import shutil
import sqlite3
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from os import sysconf
from pathlib import Path
from typing import TypeVar

import requests

from harness import BINARY, DEADLINE, Done, Project, Row
from served import Served, serving
from users import administering

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PROCESSOR_SECONDS = 20
T = TypeVar("T")


class Refused(Exception):
    """With what the user is told."""


@dataclass
class Limit:
    """`attempt` brings so much of it. That gives whether the result is right, or raises `Refused`."""

    name: str
    most: int
    says: str
    attempt: Callable[["Rig", int], object]
    # In place of `most`, where that isn't exact, or can't be reached under the caps.
    inside: int | None = None
    # In place of one more, and of ten times as much. Empty if the attempt inside itself goes on past the limit.
    past: tuple[int, ...] | None = None
    memory: int = GIB
    seconds: int = PROCESSOR_SECONDS
    # Too much for a debug binary: it takes `--heavy-limits`, or else `light` stands for its inside.
    is_heavy: bool = False
    light: int | None = None


def listed(item: str, n: int, between: str = ", ") -> str:
    """In `item`, `{i}` counts from 0 and `{j}` from 1."""
    return between.join(item.format(i=i, j=i + 1) for i in range(n))


def copy_row(db: sqlite3.Connection, table: str, key: str, name: str, n: int) -> None:
    """Adds `n` copies of the row whose `key` is `name`, with numbers after that name."""
    columns = [it[1] for it in db.execute(f"PRAGMA table_info({table})")]
    copied = ", ".join(f"{it} || ?" if it == key else it for it in columns)
    [(row,)] = db.execute(f"SELECT rowid FROM {table} WHERE {key} = ?", [name]).fetchall()
    insert = f"INSERT INTO {table} SELECT {copied} FROM {table} WHERE rowid = {row}"
    db.executemany(insert, ((i,) for i in range(n)))


def usage(pid: int) -> tuple[int, float]:
    """The peak resident size and the processor's seconds so far."""
    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, peak)) * KIB, sum(map(int, ticks)) / sysconf("SC_CLK_TCK")


@contextmanager
def capped(process: subprocess.Popen[bytes], memory: int, most_seconds: int) -> Iterator[None]:
    """Kills it past a cap. An rlimit would count the stacks and arenas that are only reserved."""
    ended, excess = threading.Event(), []
    before, deadline = usage(process.pid)[1], time.monotonic() + DEADLINE

    def watch() -> None:
        with suppress(FileNotFoundError, ProcessLookupError):
            while not excess and not ended.wait(0.01):
                peak, seconds = usage(process.pid)
                seconds -= before
                if peak > memory or seconds > most_seconds or time.monotonic() > deadline:
                    excess.append(f"killed at {peak // MIB} MiB and {seconds:.1f} processor s")
                    process.kill()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        assert not excess, excess[0]


def accepted(response: requests.Response) -> Row:
    if response.status_code in (400, 401, 403, 409, 413, 422, 429, 503):
        problem = response.json()
        raise Refused(f"{response.status_code}: {problem['detail']}; {problem.get('help')}")
    assert response.ok, response.text[:2000]
    return dict(response.json())


@dataclass
class Rig:
    """Its servers start when they are first asked for, and last until `stack` is closed."""

    dir: Path
    stack: ExitStack
    memory: int = GIB
    seconds: int = PROCESSOR_SECONDS
    caps: ExitStack = field(default_factory=ExitStack)
    servers: list[Served] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=count)

    def name(self) -> str:
        return f"n{next(self.numbers)}"

    def project(self) -> Project:
        folder = self.dir / self.name()
        folder.mkdir()
        return Project(folder)

    def watched(self, server: Served) -> Served:
        self.hold(capped(server.process, self.memory, self.seconds))
        return server

    def started(self, server: Served) -> Served:
        self.servers.append(server)
        return self.watched(server)

    def serve(self, settings: dict[str, object]) -> Served:
        return self.started(self.stack.enter_context(serving(self.project(), settings)))

    @cached_property
    def server(self) -> Served:
        return self.serve({"default-checkpoint-interval": "10s", "functions.allow-code": True})

    @cached_property
    def admin(self) -> Served:
        return self.started(self.stack.enter_context(administering(self.project())))

    def own(self, settings: dict[str, object] | None = None, has_users: bool = False) -> Served:
        """A server for this attempt alone."""
        start, project = administering if has_users else serving, self.project()
        self.caps.callback(shutil.rmtree, project.dir / ".freshet", ignore_errors=True)
        server = self.watched(self.hold(start(project, settings)))
        self.caps.callback(lambda: server.admin("/health/ready").raise_for_status())
        return server

    def hold(self, context: AbstractContextManager[T]) -> T:
        """Until the end of this attempt."""
        return self.caps.enter_context(context)

    @contextmanager
    def stopped(self, server: Served) -> Iterator[sqlite3.Connection]:
        """Gives its database, in which a count is reached quickly. It then has to start on that."""
        assert server.stop() == 0
        with closing(sqlite3.connect(server.project.dir / ".freshet/freshet.db")) as db, db:
            yield db
        server.launch()
        self.watched(server).until_ready()

    def attempt(self, limit: Limit, n: int) -> object:
        """Whatever comes of it, the servers must go on serving."""
        self.memory, self.seconds = limit.memory, limit.seconds
        with self.caps:
            for server in self.servers:
                self.watched(server)
            try:
                return limit.attempt(self, n)
            finally:
                assert all(it.admin("/health/ready").ok for it in self.servers)

    def call(self, line: str, body: object = None, **options: object) -> Row:
        return accepted(self.server.send(line, body, **options))

    def sql(self, text: str, *params: object, on: Served | None = None) -> list[Row]:
        body = {"sql": text, "params": params}
        return list(accepted((on or self.server).send("POST /sql", body))["rows"])

    def script(
        self, text: str, *args: str, command: str = "sql", files: dict[str, bytes] | None = None
    ) -> list[Row]:
        """Runs it in a process of its own, and leaves neither input nor state behind."""
        project = self.project()
        inputs = [project.write(*it) for it in ((files or {}) | {"p.sql": text}).items()]
        out, err = project.dir / ".out", project.dir / ".err"
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                [BINARY, command, "p.sql", "--format", "json", *args],
                cwd=project.dir,
                env=project.environment(),
                stdout=stdout,
                stderr=stderr,
            )
        try:
            with capped(process, self.memory, self.seconds):
                done = Done(process.wait(), out.read_text(), err.read_text())
        finally:
            for file in inputs:
                file.unlink()
            shutil.rmtree(project.dir / ".freshet", ignore_errors=True)
        assert done.code in (0, 1, 2) and "bug in Freshet" not in done.err, done.err[:2000]
        if done.code:
            raise Refused(done.err[:2000])
        return done.rows
