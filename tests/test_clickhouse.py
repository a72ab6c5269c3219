"""ClickHouse's tables: their types, their keys, and whether they tell a repeat."""

import pytest

from harness import Project, jsonl
from peers.base import Start
from peers.clickhouse import Chdb, ClickHouse
from test_brokers import RARE, change_keys

VALUES = r"""-9223372036854775807 AS big, 1234567890123456789012.34 AS exact, 'NaN'::DOUBLE AS odd, true AS flag,
    DATE '2026-03-01' AS day, TIMESTAMP '2026-03-01 10:00:00.123456' AS at, 'a`''\ ü' AS "te`xt", NULL::INT AS none,
    [1, NULL] AS list"""


@pytest.mark.parametrize("kind", [ClickHouse, Chdb])
def test_tables_are_created_and_rows_replaced(project: Project, start: Start, kind: type) -> None:
    peer, is_new = start(kind), kind is Chdb
    shape = (
        "order_by = 'big', partition_by = 'toYYYYMM(at)'"
        + ", ttl = 'day + INTERVAL 70 YEAR'" * is_new
    )
    nested = ", named_struct('a', 1) AS pair, MAP {'k': 2} AS tags" * is_new
    create = f"""CREATE TABLE t WITH (connection = 'peer', table = 'a `b''c', {shape}) AS SELECT {VALUES}{nested}"""
    said = project.run(peer.declaration() + create).err
    assert ("at least once" in said, "fractions" in said) == (not is_new, not is_new)
    (row,) = peer.sql(
        r"SELECT *, exact = toDecimal128('1234567890123456789012.34', 2) AS is_exact, toString(odd) AS word FROM `a \`b'c`"
    )
    assert row | {"exact": 0} == {
        "big": -(2**63) + 1,
        "exact": 0,
        "is_exact": 1,
        "odd": None,
        "word": "nan",
        "flag": 1,
        "day": "2026-03-01",
        "at": "2026-03-01 10:00:00" + ".123456" * is_new,
        "te`xt": "a`'\\ ü",
        "none": None,
        "list": [1, None],
    } | ({"pair": {"a": 1}, "tags": {"k": 2}} if is_new else {})

    project.freshet("pipeline", "drop", "p")
    change_keys(project, peer.declaration() + RARE.format("table = 'rare'"))
    current = (
        "SELECT k, n FROM rare FINAL" + " WHERE NOT _is_deleted" * (not is_new) + " ORDER BY k"
    )
    assert peer.sql(current) == [{"k": "b", "n": 1}, {"k": "c", "n": 2}]


def test_a_table_that_does_not_fit_is_refused(project: Project, start: Start) -> None:
    peer = start(Chdb)
    peer.sql("CREATE TABLE plain (k String, n Int64) ENGINE = MergeTree ORDER BY k")
    project.write("in.json", jsonl([{"k": "a", "n": 1}, {"k": "a", "n": 1}, {"k": "b", "n": None}]))

    def run(options: str, query: str = "k, n", code: int = 2, connection: str = "") -> str:
        create = (
            f"CREATE TABLE t WITH (connection = 'peer', {options}) AS SELECT {query} FROM 'in.json'"
        )
        return project.run(
            (connection or peer.declaration()) + create + " GROUP BY k" * ("max" in query),
            code=code,
        ).err

    assert "doesn't deduplicate" in run("table = 'plain'")
    assert "ReplacingMergeTree" in run("table = 'plain'", "k, max(n) AS n")
    assert "option `order_by`" in run("table = 'new', order_by = 'n'", "k, max(n) AS n")
    assert "no column `m`" in run("table = 'plain', delivery = 'at_least_once'", "n AS m")
    assert "doesn't exist" in run("table = 'missing', create_table = false")
    elsewhere = peer.declaration().replace("database = 'default'", "database = 'missing'")
    assert "missing" in run("table = 'x'", code=1, connection=elsewhere)
    run("table = 'plain', delivery = 'at_least_once'", code=0)
    assert peer.sql("SELECT * FROM plain") == [{"k": "a", "n": 1}] * 2
    assert project.errors("refused") == ["column `n` can't be NULL there"]
    peer.sql(
        "CREATE TABLE seen (k String) ENGINE = MergeTree ORDER BY k SETTINGS non_replicated_deduplication_window = 9"
    )
    peer.sql("CREATE MATERIALIZED VIEW v ENGINE = Memory AS SELECT toInt32(k) AS k FROM seen")
    project.freshet("pipeline", "drop", "p")
    for _ in range(2):
        assert "pushing to view" in run("table = 'seen'", "k", code=1)
    assert len(peer.sql("SELECT * FROM seen")) <= 3
