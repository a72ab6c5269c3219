"""Pipelines, statements, another engine and maintenance on the same tables, under `kill -9`.

`--lake-kills N` sets the length.
"""

import random
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pyarrow as pa
import pytest
from pyiceberg.exceptions import CommitFailedException

from harness import Project, jsonl, until
from served import Served, serving

KEPT = "keep_snapshots = 3, keep_snapshots_for = '5s', optimize_small_files = 3"
SETTINGS = {"default-checkpoint-interval": "20ms", "maintenance.interval": "200ms", "maintenance.vacuum-interval": "1s"}  # fmt: skip
# Files that a killed run leaves are swept within the test, and none takes so long to be committed.
VACUUM = "WITH (keep_orphans_for = '20s', force = true)"


class World:
    """What each writer has done, and so what each table must hold."""

    def __init__(self, server: Served, rng: random.Random) -> None:
        self.server, self.rng, self.is_over = server, rng, threading.Event()
        self.upserted: dict[int, int] = {}
        self.edited: dict[int, int] = {}
        self.appended: list[int] = []
        self.chores = self.edits = 0

    def upsert(self) -> None:
        events = []
        for key in self.rng.sample(range(3000), 60):
            if self.rng.random() < 0.3:
                self.upserted.pop(key, None)
                events.append({"op": "d", "before": {"id": key}})
            else:
                self.upserted[key] = self.rng.randrange(10**6)
                events.append({"op": "u", "after": {"id": key, "n": self.upserted[key]}})
        self.server.write("in.json", jsonl(events), "a")

    def attempt(self, sql: str) -> list[tuple[int, ...]] | None:
        """`None` if the server went away."""
        try:
            with self.server.postgres() as connection:
                cursor = connection.execute(sql)
                return cursor.fetchall() if cursor.description else []
        except psycopg.OperationalError as error:
            assert error.sqlstate is None, error
            return None

    def edit(self) -> None:
        """A statement that was cut short has landed whole or not at all."""
        key, after = self.rng.randrange(40), dict(self.edited)
        if self.rng.random() < 0.3:
            sql = f"DELETE FROM edited WHERE id % 7 = {key % 7}"
            after = {id: n for id, n in after.items() if id % 7 != key % 7}
        else:
            sql = f"""MERGE INTO edited t USING range({key}, {key + 5}) x ON id = value
                WHEN MATCHED THEN UPDATE SET n = n + 1 WHEN NOT MATCHED THEN INSERT VALUES (value, 1)"""
            after |= {id: after.get(id, 0) + 1 for id in range(key, key + 5)}
        allowed = [after] if self.attempt(sql) is not None else [after, self.edited]
        while (rows := self.attempt("SELECT id, n FROM edited ORDER BY id")) is None:
            time.sleep(0.05)
        assert rows in [sorted(it.items()) for it in allowed], sql
        self.edited, self.edits = dict(rows), self.edits + 1

    def append(self) -> None:
        """To the pipeline's own table, under keys that it never has."""
        key = 10**6 + len(self.appended)
        # A writer that is overtaken may also find that its snapshot has expired.
        with suppress(CommitFailedException, FileNotFoundError):
            table = self.server.project.table("public.upserted")
            table.append(pa.Table.from_pylist([{"id": key, "n": 0}], table.schema().as_arrow()))
            self.appended.append(key)

    def tidy(self) -> None:
        table = self.rng.choice(["upserted", "edited"])
        chore = self.rng.choice(
            [f"OPTIMIZE {table}", f"OPTIMIZE {table} FULL", f"VACUUM {table} {VACUUM}"]
        )
        self.chores += self.attempt(chore) is not None

    def repeat(self, step: Callable[[], None], pause: float) -> None:
        try:
            while not self.is_over.wait(self.rng.random() * pause):
                step()
        finally:
            self.is_over.set()


@pytest.mark.parametrize("format_version", [2, 3])
def test_no_row_is_lost_doubled_or_brought_back(project: Project, pytestconfig: pytest.Config, format_version: int) -> None:  # fmt: skip
    with serving(project, SETTINGS) as server, ThreadPoolExecutor(4) as pool:
        world = World(server, random.Random(pytestconfig.getoption("seed")))
        world.upsert()
        options = f"WITH (format_version = {format_version}, {KEPT})"
        server.sql(f"CREATE TABLE edited (id BIGINT, n BIGINT) {options}")
        server.deploy(f"""CREATE TABLE s (id BIGINT PRIMARY KEY, n BIGINT)
            WITH (path = 'in.json', format = 'debezium_json', follow = true);
            CREATE TABLE upserted SORTED BY (n) {options} AS SELECT * FROM s""")  # fmt: skip
        until(lambda: project.count("public.upserted"))
        # PyIceberg writes no version 3.
        steps = [(world.upsert, 0.1), (world.edit, 0.2), (world.tidy, 0.3), (world.append, 0.5)]
        writers = [pool.submit(world.repeat, *it) for it in steps[: 6 - format_version]]
        try:
            for _ in range(pytestconfig.getoption("lake_kills")):
                if not world.is_over.wait(world.rng.random() * 2):
                    assert server.status()["restarts"] == 0, server.status()
                    server.restart(signal.SIGKILL)
            until(lambda: world.is_over.is_set() or (world.chores and world.edits and (world.appended or format_version == 3)))  # fmt: skip
        finally:
            world.is_over.set()
        for writer in writers:
            writer.result()

        wanted = sorted([*world.upserted.items(), *((it, 0) for it in world.appended)])
        until(lambda: world.attempt("SELECT id, n FROM upserted ORDER BY id") == wanted)
        server.stop()
    for name, rows in [("upserted", wanted), ("edited", sorted(world.edited.items()))]:
        project.sql(f"VACUUM {name} WITH (keep_orphans_for = '0s', force = true)")
        table = project.table(f"public.{name}")
        assert sorted(tuple(it.values()) for it in project.rows(f"public.{name}")) == rows
        for snapshot in table.snapshots():
            tasks = table.scan(snapshot_id=snapshot.snapshot_id).plan_files()
            files = (it.file_path for task in tasks for it in [task.file, *task.delete_files])
            assert all(table.io.new_input(it).exists() for it in files)
    failed = project.sql("SELECT error FROM system.maintenance_runs WHERE error IS NOT NULL").rows
    assert all("cancelled" in it["error"] for it in failed), failed
