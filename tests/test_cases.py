"""Each query in `cases/` must give DuckDB's answer: as a batch, as a stream, and as a stream that is
stopped twice and restored at other parallelisms.

A case starts with `-- case: NAME`. If DuckDB spells it otherwise, that follows `-- duckdb:`.
"""

import json
import random
import re
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
import pytest

from harness import Project, Row, jsonl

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
# The windows of `slide` and `size` seconds that hold each event, by plain arithmetic.
WINDOWS = """CREATE MACRO windows(slide, size) AS TABLE
SELECT events.*, make_timestamp(s * 1000000) AS window_start,
       make_timestamp((s + size) * 1000000) AS window_end
FROM events, range(-1200, 1200) AS starts(s)
WHERE s % slide = 0 AND s <= epoch(ts) AND epoch(ts) < s + size"""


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


def cases() -> list[Any]:
    found = []
    for file in sorted((Path(__file__).parent / "cases").glob("*.sql")):
        for case in file.read_text().split("-- case: ")[1:]:
            name, _, queries = case.partition("\n")
            ours, _, theirs = queries.partition("-- duckdb:")
            found.append(pytest.param(ours, theirs or ours, id=f"{file.stem}: {name}"))
    return found


def plain(value: object) -> object:
    match value:
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case list():
            return [plain(item) for item in value]
        case bool() | None:
            return value
        case int() | float() | Decimal():
            return f"{float(value) + 0.0:.9g}"
        case str() if re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+", value):
            return str(datetime.fromisoformat(value))
        case _:
            return str(value)


def bag(rows: list[Row]) -> list[str]:
    return sorted(json.dumps(plain(row)) for row in rows)


@pytest.mark.parametrize(("query", "oracle"), cases())
def test_case(project: Project, query: str, oracle: str) -> None:
    rows, streamed = events(), []
    for part, workers in enumerate([3, 1, 2]):
        for file in range(2):
            project.append(f"in/{file}.json", jsonl(rows[part * 300 + file : (part + 1) * 300 : 2]))
        flags = ["--until-caught-up"] if part < 2 else []
        streamed += project.run(SOURCE + query, "--parallelism", workers, *flags).rows

    database = duckdb.connect()
    database.sql(f"CREATE VIEW events AS FROM read_json('{project.dir}/in/*', columns={COLUMNS})")
    database.sql(WINDOWS)
    answer = database.sql(oracle)
    expected = bag([dict(zip(answer.columns, row, strict=True)) for row in answer.fetchall()])

    assert expected
    assert bag(project.batch(SOURCE + query).rows) == expected
    assert bag(project.run(SOURCE + query, "--name", "whole").rows) == expected
    assert bag(streamed) == expected
