"""The 22 TPC-H queries as streams over Debezium's events, against DuckDB.

The tables go through several versions, each with other rows missing or altered, and end as they were
generated. After each, every pipeline resumes at another parallelism. `FRESHET_TPCH_SCALE=0.1` sets
another scale.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
import pytest

from harness import ROOT, Project, apply_changes

SCALE = os.environ.get("FRESHET_TPCH_SCALE", "0.003")
QUERIES = re.findall(r"-- \d+\n(.*?);", (ROOT / "tests/tpch/queries.sql").read_text(), re.DOTALL)
# For each version of the tables.
PARALLELISM = [2, 1, 3, 2]
KEYS = {
    "region": "r_regionkey",
    "nation": "n_nationkey",
    "supplier": "s_suppkey",
    "customer": "c_custkey",
    "part": "p_partkey",
    "partsupp": "ps_partkey, ps_suppkey",
    "orders": "o_orderkey",
    "lineitem": "l_orderkey, l_linenumber",
}
# Declared without its key, and so read by counting rows.
KEYLESS = "supplier"
# Its updates have no `before`, and its deletes hold only the key.
TERSE = "orders"

Rows = list[list[Any]]


@dataclass
class Workload:
    declarations: str
    # A folder of events for each version, with a subfolder for each table.
    versions: list[Path]
    # By query, and then by version.
    answers: list[list[Rows]]


def advance(database: duckdb.DuckDBPyConnection, table: str, version: int, file: Path) -> None:
    """Makes the next version of `table`, and writes the events that lead to it."""
    key, columns = KEYS[table], database.table(f"whole_{table}").columns
    is_last = version == len(PARALLELISM) - 1
    # An altered row takes its other columns from the row after it.
    values = [
        it if it in key.split(", ") else f"if(altered, lead({it}, 1, {it}) OVER w, {it}) AS {it}"
        for it in columns
    ]
    database.sql(f"""CREATE TABLE new AS SELECT {", ".join(values)}
        FROM (SELECT *, {"99" if is_last else f"hash({key}, {version}) % 100"} AS luck,
            luck < 10 AS altered FROM whole_{table})
        WHERE luck >= 5 WINDOW w AS (ORDER BY {key})""")
    before = "o"
    if table == TERSE:
        before = f"if(n.{key} IS NULL, json_object('{key}', o.{key}), NULL)"
    old, new = f"o.{columns[0]} IS NOT NULL", f"n.{columns[0]} IS NOT NULL"
    file.parent.mkdir(parents=True)
    database.sql(f"""COPY (
        SELECT if({old}, {before}, NULL) AS before, if({new}, n, NULL) AS after,
            if({old}, if({new}, 'u', 'd'), '{"c" if version else "r"}') AS op
        FROM {table} o FULL JOIN new n USING ({key})
        WHERE o IS DISTINCT FROM n ORDER BY hash({key})) TO '{file}'""")
    database.sql(f"DROP TABLE {table}; ALTER TABLE new RENAME TO {table}")


@pytest.fixture(scope="module")
def workload(tmp_path_factory: pytest.TempPathFactory) -> Workload:
    folder, database = tmp_path_factory.mktemp("tpch"), duckdb.connect()
    generator = Path(sys.executable).parent / "tpchgen-cli"
    subprocess.run([generator, "parquet", "-s", SCALE, "-o", folder], check=True)
    workload = Workload("", [], [[] for _ in QUERIES])
    for table, key in KEYS.items():
        # At a small scale, the generator repeats some keys of partsupp.
        database.sql(f"""CREATE TABLE whole_{table} AS
            SELECT DISTINCT ON ({key}) * FROM '{folder}/{table}.parquet' ORDER BY ALL""")
        database.sql(f"CREATE TABLE {table} AS FROM whole_{table} LIMIT 0")
        columns = [f"{it[0]} {it[1]} NOT NULL" for it in database.sql(f"DESC {table}").fetchall()]
        columns += [f"PRIMARY KEY ({key})"] * (table != KEYLESS)
        workload.declarations += f"""CREATE TABLE {table} ({", ".join(columns)})
            WITH (path = 'in/{table}', format = 'debezium_json');\n"""
    for version in range(len(PARALLELISM)):
        workload.versions.append(folder / str(version))
        for table in KEYS:
            advance(database, table, version, folder / f"{version}/{table}/{version}.json")
        for query, answers in zip(QUERIES, workload.answers, strict=True):
            answers.append(in_order(database.sql(query).fetchall()))
    return workload


def in_order(rows: Iterable[Iterable[Any]]) -> Rows:
    """Rows in the types that JSON has, sorted with their quotients, which may differ a bit, last."""

    def plain(value: object) -> object:
        if isinstance(value, date):
            return value.isoformat()
        return float(value) if isinstance(value, Decimal) else value

    plain_rows = [list(map(plain, row)) for row in rows]
    return sorted(plain_rows, key=lambda row: sorted(row, key=lambda it: isinstance(it, float)))


def check(found: Iterable[dict[str, Any]], expected: Rows) -> None:
    def near(value: object) -> object:
        """A quotient of decimals has six digits after the point here, and is a float in DuckDB."""
        return pytest.approx(value, rel=1e-12, abs=2e-6) if isinstance(value, float) else value

    assert in_order(row.values() for row in found) == [list(map(near, row)) for row in expected]


@pytest.mark.parametrize("number", range(1, 23))
def test_query(project: Project, workload: Workload, number: int) -> None:
    script, answers = workload.declarations + QUERIES[number - 1], workload.answers[number - 1]
    printed: Counter[str] = Counter()
    for events, parallelism, expected in zip(workload.versions, PARALLELISM, answers, strict=True):
        for file in events.glob("*/*"):
            link = project.dir / "in" / file.relative_to(events)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(file)
        done = project.run(script, "--until-caught-up", "--parallelism", parallelism)
        apply_changes(printed, done.rows)
        check(map(json.loads, printed.elements()), expected)
    assert any(it != answers[0] for it in answers), "the changes don't touch this query"
