"""Rows that are made up."""

import itertools

import pytest

from harness import Project

GENERATOR = "CREATE CONNECTION g TYPE generator;"


def test_values_fit_their_types_and_follow_the_seed(project: Project) -> None:
    columns = """i TINYINT, d DECIMAL(3, 2), f DOUBLE, b BOOLEAN, s VARCHAR, y BYTEA, day DATE, clock TIME,
        at TIMESTAMP, l INT[], o STRUCT<x INT, t VARCHAR>"""
    script = f"""{GENERATOR} CREATE TABLE t ({columns})
        WITH (connection = 'g', rows = 500, rate = 10, start = '2020-01-01', distinct = 1000, seed = {{}}); SELECT * FROM t"""
    rows = project.batch(script.format(1)).rows
    assert (
        rows
        == project.run(script.format(1), "--parallelism", 1).rows
        != project.batch(script.format(2)).rows
    )
    assert all(
        None not in row.values() and 0 <= row["i"] < 128 and 0 <= float(row["d"]) < 10
        for row in rows
    )
    assert {len(row["l"]) for row in rows} == {0, 1, 2, 3}
    assert (len(rows), rows[10]["at"], rows[0]["day"]) == (500, "2020-01-01T00:00:01", "2020-01-01")


def test_a_pipeline_goes_on_in_number_and_time(project: Project) -> None:
    script = f"""SET checkpoint_interval = '20ms'; {GENERATOR}
        CREATE TABLE t (n BIGINT METADATA FROM 'sequence', at TIMESTAMPTZ) WITH (connection = 'g', rate = 200);
        CREATE TABLE copy AS SELECT * FROM t"""
    for least in 250, 350:
        with project.start(script) as running:
            running.until(lambda least=least: project.count("public.copy") > least)
    rows = sorted(project.rows("public.copy"), key=lambda it: it["n"])
    assert [it["n"] for it in rows] == list(range(len(rows)))
    assert {(b["at"] - a["at"]).total_seconds() for a, b in itertools.pairwise(rows)} == {0.005}


def test_nexmarks_tables_belong_together(project: Project) -> None:
    tables = "".join(
        f"CREATE TABLE {it} WITH (connection = 'g', nexmark = '{it}', rows = 50000, start = '2020-01-01');"
        for it in ("person", "auction", "bid")
    )
    [counts] = project.batch(f"""{GENERATOR} {tables} SELECT
        (SELECT count(DISTINCT id) FROM person) AS persons, (SELECT count(DISTINCT id) FROM auction) AS auctions,
        (SELECT count(*) FROM bid) AS bids, (SELECT count(*) FROM bid b JOIN auction a
            ON a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires) AS in_time""").rows
    assert counts.pop("in_time") > 30_000
    assert counts == {"persons": 1000, "auctions": 3000, "bids": 46_000}


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ("", "rate = 1", "needs declared columns"),
        ("(a INT)", "rate = 0", "`rate`"),
        ("(a INTERVAL)", "rate = 1", "makes no values"),
        ("(prise INT)", "nexmark = 'bid'", "did you mean `price`"),
        ("(a INT PRIMARY KEY)", "rate = 1", "no PRIMARY KEY"),
    ],
)
def test_wrong_tables_are_refused(project: Project, columns: str, options: str, words: str) -> None:
    table = f"CREATE TABLE t {columns} WITH (connection = 'g', {options})"
    assert words in project.batch(f"{GENERATOR} {table}; SELECT * FROM t", code=2).err
