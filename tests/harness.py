"""Drives the built binary as a user would, and reads what it wrote with PyIceberg."""

import json
import os
import signal
import sqlite3
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import NoSuchTableError
from pyiceberg.table import Table
from sqlalchemy.exc import OperationalError

ROOT = Path(__file__).parent.parent
BINARY = Path(os.environ.get("FRESHET_BINARY", ROOT / "target/debug/freshet")).absolute()
DEADLINE = int(os.environ.get("FRESHET_DEADLINE", "120"))

Row = dict[str, Any]


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def rows(self) -> list[Row]:
        return [json.loads(line) for line in self.out.splitlines()]


def until(condition: Callable[[], object], what: str = "the condition") -> None:
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def jsonl(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def apply_changes(rows: Counter[str], printed: Iterable[Row]) -> None:
    """Counts each row, as JSON, in or out of `rows`. A row that goes must be there."""
    for row in printed:
        text = json.dumps({name: value for name, value in row.items() if name != "_op"})
        rows[text] += -1 if row.get("_op") == "delete" else 1
        assert rows[text] >= 0, f"{text} was deleted, but wasn't there"
        if not rows[text]:
            del rows[text]


@dataclass
class Running:
    """A pipeline in the background, whose output goes to files."""

    process: subprocess.Popen[bytes]
    out: Path
    err: Path

    def rows(self) -> list[Row]:
        return [json.loads(line) for line in self.out.read_text().split("\n")[:-1]]

    def until(self, condition: Callable[[], object]) -> None:
        def met() -> object:
            assert self.process.poll() is None or condition(), self.err.read_text()
            return condition()

        until(met)

    def wait(self) -> Done:
        return Done(self.process.wait(DEADLINE), self.out.read_text(), self.err.read_text())

    def stop(self, how: int = signal.SIGTERM) -> Done:
        self.until(lambda: "ing" in self.err.read_text())
        self.process.send_signal(how)
        return self.wait()


@dataclass
class Project:
    """A working directory, with its data directory inside."""

    dir: Path
    env: dict[str, str] = field(default_factory=dict)
    catalog_options: dict[str, str] = field(default_factory=dict)
    started: int = 0

    def write(self, name: str, content: str | bytes, mode: str = "w") -> Path:
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode + "b") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        return path

    def append(self, name: str, content: str) -> None:
        self.write(name, content, "a")

    def environment(self) -> dict[str, str]:
        hidden = ("FRESHET", "AWS", "NOTIFY_SOCKET")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
        return inherited | {"AWS_EC2_METADATA_DISABLED": "true"} | self.env

    def freshet(self, *args: object, code: int | None = 0, stdin: str = "") -> Done:
        done = subprocess.run(
            [BINARY, *map(str, args)],
            cwd=self.dir,
            env=self.environment(),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
            check=False,
        )
        assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stderr}"
        assert "bug in Freshet" not in done.stderr, done.stderr
        return Done(done.returncode, done.stdout, done.stderr)

    def sql(self, text: str, *args: object, code: int = 0) -> Done:
        return self.freshet("sql", "--format", "json", "-e", text, *args, code=code)

    def run(self, script: str, *args: object, code: int = 0, file: str = "p.sql") -> Done:
        self.write(file, script)
        return self.freshet("run", file, "--format", "json", *args, code=code)

    def batch(self, script: str, *args: object, code: int = 0) -> Done:
        self.write("p.sql", script)
        return self.freshet("sql", "p.sql", "--format", "json", *args, code=code)

    @contextmanager
    def start(self, script: str, *args: object) -> Iterator[Running]:
        self.write("p.sql", script)
        self.started += 1
        out, err = (self.dir / f".{self.started}.{name}" for name in ("out", "err"))
        command = [BINARY, "run", "p.sql", "--format", "json", *map(str, args)]
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                command, cwd=self.dir, env=self.environment(), stdout=stdout, stderr=stderr
            )
        try:
            yield Running(process, out, err)
        finally:
            process.kill()
            process.wait()

    def catalog(self) -> SqlCatalog:
        uri = f"sqlite:///{self.dir}/.freshet/lake/catalog.db"
        options = self.catalog_options | {"init_catalog_tables": "false"}
        return SqlCatalog("lake", uri=uri, **options)

    def table(self, name: str) -> Table:
        return self.catalog().load_table(name)

    @contextmanager
    def catalog_locked(self) -> Iterator[None]:
        """Nothing can commit meanwhile."""
        with closing(sqlite3.connect(self.dir / ".freshet/lake/catalog.db", DEADLINE)) as catalog:
            catalog.execute("BEGIN IMMEDIATE")
            yield

    def rows(self, table: str) -> list[Row]:
        return self.table(table).scan().to_arrow().to_pylist()

    def column(self, table: str, name: str) -> list[Any]:
        return sorted(row[name] for row in self.rows(table))

    def count(self, table: str) -> int:
        """Zero while a pipeline that has just been started has yet to create the table."""
        try:
            snapshot = self.table(table).current_snapshot()
        except (NoSuchTableError, OperationalError):
            return 0
        return int(snapshot.summary["total-records"]) if snapshot else 0

    def errors(self, reason: str) -> list[str]:
        rows = self.rows("freshet.rejects") if self.count("freshet.rejects") else []
        return sorted(row["error"] for row in rows if row["reason"] == reason)

    def rejects(self) -> list[tuple[str, str]]:
        return sorted((row["position"], row["reason"]) for row in self.rows("freshet.rejects"))
