"""The SQL cases in `cases/`, all run by `freshet test`. A `*.test` file is run as it is.

In a `*.sql` file, each query must give DuckDB's answer: as a batch, as a stream, and as a stream that
is stopped twice and restored at other parallelisms. A case starts with `-- case: NAME`. If DuckDB
spells it otherwise, that follows `-- duckdb:`. The queries in `cases/time/` wait for event time, and
are compared once the input has ended. The others are compared after each step. Those in
`cases/updating/` also run on a table whose rows are updated and deleted.
"""

import json
import random
import zlib
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import duckdb
import pytest

from harness import ROOT, Project, Row, jsonl

CASES = Path(__file__).parent / "cases"
COLUMNS = {
    "id": "BIGINT",
    "ts": "TIMESTAMP",
    "kind": "VARCHAR",
    "n": "INT",
    "price": "DECIMAL(10, 2)",
    "ratio": "DOUBLE",
    "ok": "BOOLEAN",
    "tags": "VARCHAR[]",
    "grid": "INT[][]",
    "user": "STRUCT(name VARCHAR, age INT)",
    "doc": "VARCHAR",
}
DECLARED = ", ".join(f'"{name}" {kind}' for name, kind in COLUMNS.items()).replace(
    "STRUCT(name VARCHAR, age INT)", "STRUCT<name VARCHAR, age INT>"
)
SOURCE = f"""CREATE TABLE events ({DECLARED}, WATERMARK FOR ts AS ts - INTERVAL '5 seconds')
WITH (path = 'in', format = 'json');
"""
CHANGING = (
    f"CREATE TABLE events ({DECLARED} {{key}}) WITH (path = 'in', format = 'debezium_json');\n"
)
MACROS = """
-- The windows of `slide` and `size` seconds that hold each event, by plain arithmetic.
CREATE MACRO windows(slide, size) AS TABLE
SELECT events.*, make_timestamp(s * 1000000) AS window_start,
       make_timestamp((s + size) * 1000000) AS window_end
FROM events, range(-1200, 1200) AS starts(s)
WHERE s % slide = 0 AND s <= epoch(ts) AND epoch(ts) < s + size;

CREATE MACRO sessions(gap, key) AS TABLE
WITH keyed AS (SELECT *, key AS k FROM events),
marked AS (SELECT *, ts >= lag(ts) OVER (PARTITION BY k ORDER BY ts) + to_seconds(gap) AS starts FROM keyed),
numbered AS (SELECT *, count(*) FILTER (starts) OVER (PARTITION BY k ORDER BY ts) AS nth FROM marked)
SELECT *, min(ts) OVER own AS window_start, max(ts) OVER own + to_seconds(gap) AS window_end
FROM numbered WINDOW own AS (PARTITION BY k, nth);

-- From an instant in UTC to what a zone's clocks show, and back.
CREATE MACRO local(t, zone) AS timezone(zone, timezone('UTC', t));
CREATE MACRO instant(t, zone) AS timezone('UTC', timezone(zone, t::timestamp));
"""


def events() -> list[Row]:
    """They straddle 1970, and are out of order by less than the watermark's delay."""
    rng = random.Random(7)

    def maybe(value: object) -> object:
        return None if rng.random() < 0.15 else value

    return [
        {
            "id": id,
            "ts": str(
                datetime(1969, 12, 31, 23, 58) + timedelta(seconds=id / 3 - rng.random() * 4)
            ),
            "kind": maybe(rng.choice(["a", "b", "çé", ""])),
            "n": maybe(rng.randint(-5, 20)),
            "price": maybe(rng.randint(0, 99_999) / 100),
            "ratio": maybe(rng.random()),
            "ok": maybe(rng.random() < 0.5),
            "tags": maybe([maybe(rng.choice("xyz")) for _ in range(rng.randint(0, 3))]),
            "grid": [[rng.randint(0, 9)] * rng.randint(0, 2) for _ in range(rng.randint(0, 2))],
            "user": maybe({"name": rng.choice(["p", "q"]), "age": maybe(rng.randint(1, 90))}),
            "doc": json.dumps({"a": {"b": rng.randint(0, 3)}, "c": rng.choice(["u", "v"])}),
        }
        for id in range(900)
    ]


def cases(pattern: str) -> list[Any]:
    found = []
    for file in sorted(CASES.glob(pattern)):
        for case in file.read_text().split("-- case: ")[1:]:
            name, _, queries = case.partition("\n")
            ours, _, theirs = queries.partition("-- duckdb:")
            found.append(pytest.param(ours, theirs or ours, id=f"{file.stem}: {name}"))
    return found


def command(head: str, rows: list[Row]) -> str:
    return head + "\n" + "".join(f"  {json.dumps(row, default=str)}\n" for row in rows)


def answer(project: Project, oracle: str, rows: list[Row]) -> list[Row]:
    path = project.write("oracle.json", jsonl(rows))
    with duckdb.connect() as database:
        database.sql(f"CREATE TABLE events AS FROM read_json('{path}', columns={COLUMNS})")
        database.sql(MACROS)
        found = database.sql(oracle)
        return [dict(zip(found.columns, row, strict=True)) for row in found.fetchall()]


def insert(rows: list[Row]) -> str:
    """One step, in two partitions."""
    return "and ".join(command(f"insert into events partition {it}", rows[it::2]) for it in (0, 1))


def check(project: Project, script: str, tests: str) -> None:
    project.write("case.sql", script)
    project.write("case.test", tests)
    done = project.freshet("test", code=None)
    assert done.code == 0, done.out + done.err


def check_appended(project: Project, query: str, oracle: str, waits: bool) -> None:
    rows, steps = events(), ""
    for end in (300, 600):
        steps += insert(rows[end - 300 : end])
        steps += "" if waits else command("expect", answer(project, oracle, rows[:end]))
    expected = answer(project, oracle, rows)
    assert expected
    last = "and end\n" + command("expect", expected)
    in_steps = f"test in steps\n{steps}{insert(rows[600:])}{last}"
    check(project, SOURCE + query, f"{in_steps}test at once\n{insert(rows)}{last}expect batch\n")


@pytest.mark.parametrize(("query", "oracle"), cases("*.sql") + cases("updating/*.sql"))
def test_after_each_step(project: Project, query: str, oracle: str) -> None:
    check_appended(project, query, oracle, waits=False)


@pytest.mark.parametrize(("query", "oracle"), cases("updating/*.sql"))
def test_on_changing_rows(project: Project, query: str, oracle: str) -> None:
    """The query seeds the changes, and decides whether the table has a key."""
    rng, rows = random.Random(zlib.crc32(query.encode())), events()
    has_key = rng.random() < 0.5
    table = {row["id"]: row for row in rows[:450]}
    test = "test changing\n" + command("insert into events", rows[:450])
    for added, updates, deletes in [(rows[450:], 100, 50), ([], 150, 400)]:
        test += command("expect", answer(project, oracle, list(table.values())))
        old = rng.sample(list(table.values()), updates + deletes)
        new = [rng.choice(rows) | {"id": row["id"]} for row in old[:updates]]
        if has_key:
            test += command("delete from events", [{"id": row["id"]} for row in old[updates:]])
            test += command("and update events", new + added)
        else:
            test += command("delete from events", old)
            test += command("and insert into events", new + added)
        for row in old:
            del table[row["id"]]
        table |= {row["id"]: row for row in new + added}
    test += command("expect", answer(project, oracle, list(table.values()))) + "expect batch\n"
    check(project, CHANGING.format(key=", PRIMARY KEY (id)" * has_key) + query, test)


@pytest.mark.parametrize(("query", "oracle"), cases("time/*.sql"))
def test_at_the_end(project: Project, query: str, oracle: str) -> None:
    check_appended(project, query, oracle, waits=True)


@pytest.mark.parametrize(
    "file",
    sorted([*CASES.rglob("*.test"), *(ROOT / "examples").rglob("*.test")]),
    ids=lambda it: it.name,
)
def test_file(project: Project, file: Path) -> None:
    done = project.freshet("test", file, code=None)
    assert done.code == 0, done.out + done.err
