"""Where the console cuts off what it shows. Each is tried from past its limit, on a server under caps."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import Browser, expect

from browser import Visit, visiting
from harness import jsonl
from limits.rig import GIB, PROCESSOR_SECONDS, capped, listed
from served import EVENTS, Served


@pytest.fixture
def visit(chromium: Browser, admin: Served) -> Iterator[Visit]:
    with visiting(chromium, admin) as visit, capped(admin.process, GIB, PROCESSOR_SECONDS):
        visit.go("/")
        visit.sign_in("admin")
        yield visit


def test_live_results(visit: Visit) -> None:
    server = visit.server
    server.feed(range(1001))
    visit.go("/sql")
    visit.write(f"{EVENTS} SELECT 'id ' || id AS name FROM events")
    visit.press("Live")
    visit.row("id 1000")
    visit.sees("1,000 rows")
    visit.press("Stop")

    server.feed(range(1001, 100_000))
    visit.write(f"{EVENTS} SELECT id, count(*) AS n FROM events GROUP BY id")
    visit.press("Live")
    visit.sees("100,000 rows", "as they are now")
    expect(visit.find("button", "Stop")).to_be_visible()
    server.feed(range(100_000, 100_001))
    visit.sees("more than 100,000 rows")


def test_a_tail_and_a_view(visit: Visit) -> None:
    visit.server.sql("CREATE STREAM s (a VARCHAR); CREATE MATERIALIZED VIEW v AS SELECT a FROM s")
    visit.go("/streams/s")
    visit.sees("Waiting for records")
    visit.server.produce("s", jsonl({"a": f"record {it}"} for it in range(1001)))
    visit.row("record 1000")
    visit.sees("500 rows")
    visit.go("/views/v")
    visit.sees("1,000 rows", "the first of 1,001")


def test_lists_of_the_latest(visit: Visit) -> None:
    server, now = visit.server, time.time_ns() // 1000
    server.write("events/a.json", jsonl([{"id": 1}] * 1000 + [{"id": "one"}] * 501))
    server.deploy(f"{EVENTS} CREATE TABLE copy AS SELECT * FROM events")
    server.until(rows_rejected=501)
    visit.go("/pipelines/p/rejects")
    visit.sees("The latest 500 rejects", "1–50 of 500")

    lines = ({"time": now + it, "level": "info", "message": f"line {it}"} for it in range(1001))
    server.sql("CREATE JOB j SCHEDULE '0 0 29 2 *' AS SELECT 1")
    server.project.write(f".freshet/logs/jobs/j/{now:020}-00000000.jsonl", jsonl(lines))
    visit.go("/jobs/j")
    visit.sees("line 1000", "1–50 of 1,000")

    for it in range(1001):
        server.send(f"GET /views/v{it}/rows")
    visit.go("/admin/audit")
    visit.page.get_by_label("With reads").check()
    visit.sees("lake.public.v1000", "1–50 of 1,000")


def test_snapshots(visit: Visit) -> None:
    visit.server.sql("CREATE TABLE t AS SELECT 1 AS a; ALTER SYSTEM MAINTENANCE ON")
    old = Path(visit.server.project.table("public.t").metadata_location.removeprefix("file://"))
    metadata = json.loads(old.read_text())
    [last] = metadata["snapshots"]
    for it in range(1, 2001):
        earlier = {"snapshot-id": it, "timestamp-ms": last["timestamp-ms"] - it}
        metadata["snapshots"].append(last | earlier)
    (new := old.with_name("longer.metadata.json")).write_text(json.dumps(metadata))
    catalog = visit.server.project.dir / ".freshet/lake/catalog.db"
    with closing(sqlite3.connect(catalog)) as db, db:
        change = "UPDATE iceberg_tables SET metadata_location = replace(metadata_location, ?, ?)"
        db.execute(change, (old.name, new.name))
    visit.go("/lake/lake.public.t/snapshots")
    visit.sees(str(last["snapshot-id"]), "1–50 of 2,000")


def test_the_lineage_graph(visit: Visit) -> None:
    server, boxes = visit.server, visit.page.locator(".dataset")
    for it in range(59):
        server.write(f"{it}.json", '{"a": 1}')
    server.sql("CREATE TABLE t AS " + listed("SELECT a FROM '{i}.json'", 59, " UNION ALL "))
    visit.go("/lineage")
    expect(boxes).to_have_count(60)
    server.sql("CREATE TABLE u AS SELECT a FROM t")
    visit.go("/lineage")
    visit.sees("There are 61 datasets")
    visit.go("/lineage/lake.public.t")
    visit.sees("Only 30 datasets are drawn on each side")
    expect(boxes).to_have_count(30 + 2)


def test_the_history(visit: Visit) -> None:
    def kept() -> list[str]:
        stored = visit.page.evaluate("localStorage.getItem('freshet.history')")
        return [it["sql"] for it in json.loads(stored)]

    def text(n: int, letters: int = 20_000) -> str:
        return f"SELECT 'answer ' || {n} AS a --".ljust(letters, "x")

    full = json.dumps([{"sql": text(it), "at": "2026-01-01T00:00:00Z"} for it in range(100)])
    visit.page.evaluate("it => localStorage.setItem('freshet.history', it)", full)
    visit.go("/sql")
    for n, letters in (100, 20_000), (101, 20_001):
        visit.run(text(n, letters))
        visit.row(f"answer {n}")
        assert kept() == [text(100), *map(text, range(99))]
