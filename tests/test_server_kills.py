"""A server under `kill -9`. `--server-kills N` and `--kills N` set the two tests' lengths."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests

from harness import Project
from postgres import Database, on_18
from served import EVENTS, Served, serving

PIPELINES = 20
QUERIES = [
    "SELECT id FROM events",
    "SELECT n, count(*) AS rows, sum(id) AS total FROM events GROUP BY n",
]


def script(nth: int) -> str:
    return f"{EVENTS} CREATE TABLE t{nth} AS {QUERIES[nth % 2]}"


@on_18
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_every_result_is_exact(
    project: Project, db: Database, database: str, request: pytest.FixtureRequest
) -> None:
    rng, fed = random.Random(request.config.getoption("seed")), 0
    # Each start restores all twenty, so the short form is shorter than for one pipeline.
    kills = request.config.getoption("server_kills")
    settings = {"default-checkpoint-interval": "50ms"} | (
        db.as_database() if database == "postgres" else {}
    )
    with serving(project, settings) as server:
        for nth in range(PIPELINES):
            server.deploy(script(nth), f"p{nth}")
        for _ in range(kills):
            until = time.monotonic() + rng.uniform(0.05, 1.2)
            while time.monotonic() < until:
                server.feed(range(fed, fed := fed + 50), rng.choice("abc"))
                server.write("events/bad.json", "broken\n" * (fed % 1000 == 0), "a")
                time.sleep(0.01)
            server.restart()
        for nth in range(PIPELINES):
            server.until(f"p{nth}", rows_read=fed + fed // 1000, restarts=0)
        assert server.stop() == 0
    sums = [(n, fed // 10, sum(range(n, fed, 10))) for n in range(10)]
    for nth in range(0, PIPELINES, 2):
        assert project.column(f"public.t{nth}", "id") == list(range(fed))
        assert sorted(tuple(it.values()) for it in project.rows(f"public.t{nth + 1}")) == sums
    assert len(project.rejects()) == PIPELINES * (fed // 1000)


def test_a_deploy_or_a_rollback_that_is_killed_happens_whole_or_not_at_all(
    server: Served, request: pytest.FixtureRequest
) -> None:
    rng, fed = random.Random(request.config.getoption("seed")), 0
    good = f"{EVENTS} CREATE TABLE copy AS SELECT id FROM events; CREATE TABLE sums AS {QUERIES[1]}"
    server.deploy(good)

    def change(is_good: bool, resets: bool) -> None:
        with suppress(requests.RequestException):
            if is_good:
                server.deploy(
                    good.replace("SELECT id", "SELECT -id AS id"), reset={} if resets else None
                )
            else:
                server.call("POST /pipelines/p/rollback")

    with ThreadPoolExecutor() as pool:
        for _ in range(request.config.getoption("kills")):
            server.feed(range(fed, fed := fed + 100))
            changing = pool.submit(change, server.status()["version"] == 1, rng.random() < 0.5)
            time.sleep(rng.uniform(0, 0.25))
            server.stop(9)
            changing.result()
            server.start()
    if server.until(state="running")["version"] != 1:
        server.call("POST /pipelines/p/rollback")
    server.until(rows_read=fed, restarts=0)
    server.sql("STOP PIPELINE p")
    assert server.project.column("public.copy", "id") == list(range(fed))
    assert sum(server.project.column("public.sums", "total")) == sum(range(fed))
    assert list(server.project.table("public.copy").refs()) == ["main"]
