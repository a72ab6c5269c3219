"""Bad records never panic, and never vanish uncounted. Both modes treat them alike."""

from collections.abc import Callable
from decimal import Decimal

import pytest

from harness import Done, Project, jsonl

Execute = Callable[..., Done]
RECORDS = """{"id": 1, "text": "10"}
{"id": 1.5, "text": "20"}
{"id": 3, "text": "thirty"}
{"id": 4, "text":
{"text": "50"}
{"id": 6, "text": "60"}
"""
COPY = "CREATE TABLE lake.n.t AS SELECT id, CAST(text AS INT) AS n FROM t;"


@pytest.fixture(params=["run", "batch"])
def execute(request: pytest.FixtureRequest, project: Project) -> Execute:
    return getattr(project, request.param)


def source(options: str = "") -> str:
    return f"CREATE TABLE t (id BIGINT NOT NULL, text VARCHAR) WITH (path = 'in.json' {options});\n"


def test_a_script_that_writes_quarantines(project: Project, execute: Execute) -> None:
    project.write("in.json", RECORDS)
    assert "4 rejected" in execute(source() + COPY + COPY.replace("n.t", "n.u")).err
    assert project.column("n.t", "n") == project.column("n.u", "n") == [10, 60]
    rejects = sorted(project.rows("freshet.rejects"), key=lambda row: row["position"])
    assert [row["position"] for row in rejects] == [f"in.json:{line}" for line in (2, 3, 4, 5)]
    assert [row["reason"] for row in rejects] == ["decode", "expression", "decode", "decode"]
    assert [row["payload"] for row in rejects] == RECORDS.splitlines()[1:5]
    assert {(row["pipeline"], row["source"]) for row in rejects} == {("p", "t")}
    assert "id" in rejects[0]["error"] and "thirty" in rejects[1]["error"]


def test_skip_counts_and_keeps_nothing(project: Project, execute: Execute) -> None:
    project.write("in.json", RECORDS)
    said = execute(source(", on_error = 'skip'") + COPY).err
    assert "4 rejected" in said and said.count("skipped a row") == 3 and "in.json:" in said
    assert [row["name"] for row in project.sql("SHOW TABLES").rows] == ["lake.n.t"]


def test_a_script_that_only_prints_fails_at_the_file_and_line(
    project: Project, execute: Execute
) -> None:
    project.write("in.json", RECORDS)
    assert "in.json:2" in execute(source() + "SELECT * FROM t", code=1).err
    project.write("in.json", jsonl([{"id": 1, "text": "1"}, {"id": 2, "text": "x"}]))
    assert "in.json:2" in execute(source() + "SELECT CAST(text AS INT) FROM t", code=1).err


def test_fail_commits_nothing(project: Project, execute: Execute) -> None:
    project.write("in.json", RECORDS)
    execute(source(", on_error = 'fail'") + COPY, code=1)
    assert project.count("n.t") == 0


def test_a_record_is_bad_in_both_modes_or_in_neither(project: Project, execute: Execute) -> None:
    project.write("in.json", jsonl([{"a": 1, "b": "x"}, {"a": 2, "ts": "x"}, {"a": 3, "c": "x"}]))
    execute("""CREATE TABLE t (a INT, b INT, c INT, ts TIMESTAMP, WATERMARK FOR ts AS ts)
            WITH (path = 'in.json');
        CREATE TABLE lake.n.a AS SELECT a FROM t; CREATE TABLE lake.n.b AS SELECT b FROM t""")
    assert project.column("n.a", "a") == [3]
    assert project.rejects() == [("in.json:1", "decode"), ("in.json:2", "decode")]


def test_integers_never_wrap(project: Project, execute: Execute) -> None:
    project.write("in.json", jsonl({"id": id} for id in [1, 2**63 - 1, 2**62, 2**62]))
    execute(source() + "CREATE TABLE lake.n.t AS SELECT id + 1 AS next FROM t")
    assert project.column("n.t", "next") == [2, 2**62 + 1, 2**62 + 1]
    assert project.rejects() == [("in.json:2", "expression")]
    project.sql("SELECT sum(id) FROM 'in.json'", code=1)
    project.sql("SELECT sum(id) OVER () FROM 'in.json'", code=1)
    project.sql(f"SELECT sum(CAST('{'9' * 38}' AS DECIMAL(38, 0)) - id) FROM 'in.json'", code=1)


def test_a_failure_past_an_aggregate_has_the_row_as_its_payload(project: Project) -> None:
    project.write("in.json", jsonl([{"id": 0}, {"id": 1}, {"id": 60}]))
    project.run(f"""{source()} CREATE TABLE lake.n.t AS SELECT 10 / (count(*) - 1) AS share
        FROM tumble(t, to_timestamp(id), INTERVAL '1 minute') GROUP BY window_start""")
    assert project.column("n.t", "share") == [10]
    [reject] = project.rows("freshet.rejects")
    assert (reject["source"], reject["reason"]) == (None, "expression")
    assert ":1}" in reject["payload"]


def test_null_for_a_required_column_is_a_reject(project: Project, execute: Execute) -> None:
    project.write("in.json", jsonl([{"id": 1}, {"id": 2, "text": "b"}]))
    execute(f"""{source()} CREATE TABLE lake.n.t (text VARCHAR NOT NULL, id INT, spare DATE);
        INSERT INTO lake.n.t (id, text) SELECT * FROM t""")
    assert project.rows("n.t") == [{"text": "b", "id": 2, "spare": None}]
    assert project.rejects() == [("in.json:1", "expression")]


@pytest.mark.parametrize("records", [3, 5000])
def test_a_declaration_that_fits_nothing_fails(
    project: Project, execute: Execute, records: int
) -> None:
    project.write("in.json", jsonl({"id": "x"} for _ in range(records)))
    error = execute(source() + COPY, code=1).err
    assert "none of the first" in error and "p.sql:1:14" in error


def test_max_reject_ratio(project: Project, execute: Execute) -> None:
    project.write("in.json", jsonl({"id": id if id % 10 else "x"} for id in range(1, 3001)))
    assert "max_reject_ratio" in execute(source(", max_reject_ratio = 0.05") + COPY, code=1).err
    execute(source(", max_reject_ratio = 0.2") + COPY)
    assert project.count("n.t") == 2700


def test_exact_numbers_reach_the_lake_and_the_output(project: Project, execute: Execute) -> None:
    record = '{"big":1627668684594000001,"exact":12345678901234567890.0123456789}\n'
    project.write("in.json", record)
    done = execute("""CREATE TABLE t (big BIGINT, exact DECIMAL(38, 10)) WITH (path = 'in.json');
        CREATE TABLE lake.n.t AS SELECT * FROM t; SELECT * FROM t""")
    assert done.out == record
    exact = Decimal("12345678901234567890.0123456789")
    assert project.rows("n.t") == [{"big": 1627668684594000001, "exact": exact}]
