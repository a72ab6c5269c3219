"""Subscribers and a sync follow a view of Postgres through `kill -9`s, and never see half a transaction."""

import asyncio
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from gateway import listening
from harness import Project, until
from machine import free_port
from postgres import Database, on_18
from served import serving
from views import Copy, Receiver, bag

ACCOUNTS, BRANCHES = 600, 12
QUERY = "SELECT b.name, sum(a.balance) AS total, count(*) AS accounts FROM {0}accounts a JOIN {0}branches b ON b.id = a.branch GROUP BY b.name"


def check(rows: Counter[str]) -> None:
    """Money and accounts only move."""
    all = [json.loads(it) for it in rows.elements()]
    assert (sum(it["total"] for it in all), sum(it["accounts"] for it in all)) == (0, ACCOUNTS), all


def write(db: Database, seed: int, stop: threading.Event) -> None:
    dice = random.Random(seed)
    with db.connect() as connection:
        while not stop.wait(0.02):
            a, b, branch, amount = (
                *dice.sample(range(ACCOUNTS), 2),
                dice.randrange(BRANCHES),
                dice.randrange(99),
            )
            with connection.transaction():
                connection.execute(
                    f"UPDATE accounts SET balance = balance - {amount} WHERE id = {a}"
                )
                if dice.random() < 0.2:
                    connection.execute(f"UPDATE branches SET id = -1 WHERE id = {branch}")
                    # Large enough to be read in several ticks, now and then.
                    connection.execute(
                        "UPDATE accounts SET note = repeat(md5(random()::text), 300)"
                        if dice.random() < 0.05
                        else "SELECT 1"
                    )
                    connection.execute(f"UPDATE branches SET id = {branch} WHERE id = -1")
                connection.execute(
                    f"UPDATE accounts SET balance = balance + {amount}, branch = {branch} WHERE id = {b}"
                )


async def subscribe(
    port: int, view: str, copy: Copy, dice: random.Random, calm: threading.Event
) -> None:
    stalls, leaves = dice.random() < 0.2, dice.random() < 0.2
    while True:
        with suppress(OSError, asyncio.IncompleteReadError):
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
            with closing(writer):
                writer.write(
                    f"GET /api/v1/views/{view}/changes HTTP/1.0\r\nHost: 127.0.0.1\r\nLast-Event-ID: {copy.position}\r\n\r\n".encode()
                )
                assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
                copy.coming = None
                while calm.is_set() or not (leaves and dice.random() < 0.05):
                    fields = dict(
                        it.partition(": ")[::2]
                        for it in (await reader.readuntil(b"\n\n")).decode().splitlines()
                    )
                    copy.take(
                        fields.get("event", ""),
                        fields.get("id"),
                        json.loads(fields.get("data", "{}")),
                    )
                    if fields.get("event") in ("ready", "changes"):
                        check(copy.rows)
                    if stalls and not calm.is_set() and dice.random() < 0.05:
                        await asyncio.sleep(dice.uniform(0, 5))
        await asyncio.sleep(dice.uniform(0.05, 0.3))


async def crowd(
    port: int, copies: list[Copy], calm: threading.Event, done: threading.Event
) -> None:
    async with asyncio.TaskGroup() as group:
        views = ["totals", "totals", "chained"]
        tasks = [
            group.create_task(subscribe(port, views[nth % 3], it, random.Random(nth), calm))
            for nth, it in enumerate(copies)
        ]
        await asyncio.to_thread(done.wait)
        for task in tasks:
            task.cancel()


@on_18
def test_every_copy_ends_equal_to_postgres(
    db: Database, project: Project, pytestconfig: pytest.Config
) -> None:
    kills, seed, port = (
        pytestconfig.getoption("view_kills"),
        pytestconfig.getoption("seed"),
        free_port(),
    )
    db.sql(f"""CREATE TABLE branches (id int PRIMARY KEY, name text); CREATE TABLE accounts (id int PRIMARY KEY, branch int, balance int, note text);
        INSERT INTO branches SELECT n, 'branch ' || n FROM generate_series(0, {BRANCHES - 1}) n;
        INSERT INTO accounts SELECT n, n % {BRANCHES}, 0 FROM generate_series(0, {ACCOUNTS - 1}) n""")
    project.env["FRESHET_SECRET_SHOP_PASSWORD"] = project.env["SHOP_PASSWORD"]
    copies, receiver, dice = (
        [Copy() for _ in range(10 * kills)],
        Receiver(0.1, check),
        random.Random(seed),
    )
    calm, done = threading.Event(), threading.Event()
    with (
        serving(project, {"api.http-port": port, "default-checkpoint-interval": "700ms"}) as server,
        listening(receiver.answer) as url,
        ThreadPoolExecutor() as pool,
    ):
        server.sql(f"""{db.connection()} CREATE CONNECTION service TYPE http WITH (url = '{url}');
            CREATE MATERIALIZED VIEW totals WITH (parallelism = 2) AS {QUERY.format("shop.public.")};
            CREATE MATERIALIZED VIEW chained AS SELECT * FROM totals;
            CREATE PIPELINE p AS CREATE TABLE copy WITH (connection = 'service', sync = true, batch_size = 10) AS SELECT * FROM totals""")
        writer, readers = (
            pool.submit(write, db, seed, calm),
            pool.submit(asyncio.run, crowd(port, copies, calm, done)),
        )
        try:
            for _ in range(kills):
                time.sleep(dice.uniform(0.1, 2.5))
                server.restart()
            calm.set()
            writer.result()
            expected = bag(
                dict(zip(["name", "total", "accounts"], it, strict=True))
                for it in db.sql(QUERY.format(""))
            )
            until(lambda: readers.done() or all(it.rows == expected for it in [*copies, receiver]))
        finally:
            calm.set()
            done.set()
        readers.result()
    assert (receiver.mistakes, receiver.baselines) == ([], 1)
    assert sum(it.snapshots for it in copies) > len(copies)
