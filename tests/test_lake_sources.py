"""Lake tables as the sources of pipelines."""

import random
import time
from collections import Counter

import pytest

from harness import Project, apply_changes, jsonl
from served import Served
from spark import Spark
from test_dml import COLUMNS, bag, step

CHANGES = "SELECT * FROM changes(t)"


def caught_up(project: Project, script: str = CHANGES) -> list[tuple[object, ...]]:
    return [tuple(it.values()) for it in project.run(script, "--until-caught-up").rows]


@pytest.mark.parametrize("format_version", [2, 3])
def test_a_copy_follows_every_kind_of_change(project: Project, format_version: int) -> None:
    rng, printed = random.Random(format_version), Counter[str]()
    project.sql(f"CREATE TABLE t ({COLUMNS}) WITH (format_version = {format_version})")
    script = "CREATE TABLE copy AS SELECT * FROM t; SELECT count(*) AS n, sum(id) AS total FROM t"
    for _ in range(12):
        steps = (step(rng)[0] for _ in range(4))
        project.sql(";".join(it for it in steps if not it.startswith("VACUUM")))
        apply_changes(printed, project.run(script, "--until-caught-up", f"--parallelism={rng.randint(1, 3)}").rows)  # fmt: skip
        assert bag(project.rows("public.copy")) == bag(project.rows("public.t"))
        assert list(printed) == jsonl(project.sql(script.split(";")[1]).rows).splitlines()


def test_rewritten_rows_are_no_changes(project: Project, spark: Spark) -> None:
    project.sql("CREATE TABLE t (id BIGINT, n BIGINT);" + "".join(f"INSERT INTO t VALUES ({it}, 0), ({it}, 0);" for it in range(9)))  # fmt: skip
    assert len(caught_up(project)) == 18
    project.sql("DELETE FROM t WHERE id = 0; ALTER TABLE t CREATE TAG before; OPTIMIZE t FULL")
    assert caught_up(project) == [(0, 0, "delete")] * 2
    with spark.changing(project, "public.t") as name:
        spark.sql(f"UPDATE {name} SET n = 1 WHERE id = 4")
    assert caught_up(project) == [(4, 0, "delete")] * 2 + [(4, 1, "insert")] * 2
    project.sql("ALTER TABLE t ROLLBACK TO VERSION 'before'")
    assert caught_up(project) == [(4, 1, "delete")] * 2 + [(4, 0, "insert")] * 2


def test_a_query_outlasts_changes_to_the_columns_that_it_leaves_alone(project: Project) -> None:
    script = "SELECT k, count(*) AS n FROM t WHERE id > 0 GROUP BY k"
    project.sql("CREATE TABLE t AS SELECT value AS id, 'a' AS k, 1 AS old FROM range(3)")
    assert caught_up(project, script) == [("a", 2, "insert")]
    project.sql(
        "ALTER TABLE t DROP COLUMN old; ALTER TABLE t ADD COLUMN new INT; DELETE FROM t WHERE id = 1"
    )
    assert caught_up(project, script) == [("a", 2, "delete"), ("a", 1, "insert")]
    project.sql("ALTER TABLE t DROP COLUMN k; ALTER TABLE t ADD COLUMN k VARCHAR; DELETE FROM t")
    assert "`k` is another column" in project.run(script, "--until-caught-up", code=1).err


def test_a_start_that_has_expired_is_an_error(project: Project) -> None:
    project.sql("CREATE TABLE t AS SELECT 1 AS id")
    start = project.table("public.t").current_snapshot().snapshot_id
    caught_up(project)
    project.sql(
        "UPDATE t SET id = 2; VACUUM t WITH (keep_snapshots = 1, keep_snapshots_for = '0s')"
    )
    error = project.run(CHANGES, "--until-caught-up", code=1).err
    assert f"snapshot {start}" in error and "expired" in error
    assert project.run(CHANGES, "--until-caught-up", "--reset").rows == [{"id": 2, "_op": "insert"}]


def test_a_table_that_only_grows_has_event_time(project: Project) -> None:
    project.sql("CREATE TABLE t (ts TIMESTAMP, note VARCHAR); INSERT INTO t VALUES ('2026-01-01 00:00:01', 'old')")  # fmt: skip
    script = """CREATE TABLE s (ts TIMESTAMP, WATERMARK FOR ts AS ts)
        WITH (connection = 'lake', table = 'public.t', append_only = true, start = 'latest', poll_interval = '10ms');
        SELECT count(*) AS n FROM tumble(s, ts, INTERVAL '1 minute') GROUP BY window_start"""
    assert caught_up(project, script) == []
    with project.start(script) as running:
        project.sql("INSERT INTO t (ts) VALUES ('2026-01-01 00:00:02'), ('2026-01-01 00:00:03'); OPTIMIZE t")  # fmt: skip
        project.sql("ALTER TABLE t DROP COLUMN note; INSERT INTO t VALUES ('2026-01-01 00:01:00')")
        running.until(lambda: running.rows() == [{"n": 2}])
        project.sql("TRUNCATE t")
        done = running.wait()
    assert done.code == 1 and "append_only" in done.err


@pytest.mark.parametrize("kills", [0, 3])
def test_a_commits_rows_make_only_later_commits_late(project: Project, kills: int) -> None:
    project.sql("""CREATE TABLE t (ts TIMESTAMP);
        INSERT INTO t SELECT to_timestamp((value * 7919) % 3600000 / 100) FROM range(3600000)""")
    script = """CREATE TABLE s (ts TIMESTAMP, WATERMARK FOR ts AS ts)
        WITH (connection = 'lake', table = 'public.t', append_only = true);
        SET checkpoint_interval = '10ms';
        CREATE TABLE hours AS SELECT count(*) AS n FROM tumble(s, ts, INTERVAL '1 hour') GROUP BY window_start"""
    for nth in range(kills):
        with project.start(script):
            time.sleep(0.3 + nth / 10)
    caught_up(project, script)
    project.sql("INSERT INTO t VALUES ('1970-01-01 10:00:00'), ('1970-01-01 09:59:59'), ('1970-01-01 09:59:58')")  # fmt: skip
    caught_up(project, script)
    assert sorted(it["n"] for it in project.rows("public.hours")) == [360000] * 9 + [360001]
    assert [it["reason"] for it in project.rows("freshet.rejects")] == ["late"]


def test_no_rollback_leads_to_a_snapshot_that_has_expired(server: Served) -> None:
    server.sql("CREATE TABLE t AS SELECT 1 AS n")
    server.deploy("CREATE TABLE copy AS SELECT * FROM t")
    server.until(rows_read=1)
    server.sql("ALTER PIPELINE p SAVEPOINT s; INSERT INTO t VALUES (2); INSERT INTO t VALUES (3)")
    server.until(rows_read=3)
    server.sql("STOP PIPELINE p; VACUUM t WITH (keep_snapshots = 1, keep_snapshots_for = '0s')")
    assert "leave a gap" in server.refusal("ALTER PIPELINE p ROLLBACK TO SAVEPOINT s", 409)
    assert server.value("SELECT count(*) FROM copy") == 3


def test_a_long_read_goes_on_where_it_was_killed(project: Project) -> None:
    project.sql("CREATE TABLE t WITH (target_file_size = '256KiB') AS SELECT value AS id FROM range(1500000)")  # fmt: skip
    project.sql("DELETE FROM t WHERE id % 10 = 0")
    script = """SET checkpoint_interval = '5ms';
        CREATE TABLE s WITH (connection = 'lake', table = 't', version = 'latest');
        CREATE TABLE copy AS SELECT id FROM s"""
    with project.start(script, "--parallelism=1") as running:
        running.until(lambda: project.count("public.copy"))
    project.sql("DELETE FROM t WHERE id > 5")
    project.run(script)
    [row] = project.sql("SELECT count(*) AS n, count(DISTINCT id) AS ids FROM copy").rows
    assert row == {"n": 1350000, "ids": 1350000}


def test_what_cannot_be_followed_is_refused(project: Project) -> None:
    project.sql("CREATE TABLE t AS SELECT 1 AS id")
    declared = "CREATE TABLE s {} WITH (connection = 'lake', table = 't'{}); SELECT * FROM s"
    for script, cause in [
        ("INSERT INTO t SELECT * FROM t", "which it writes"),
        (declared.format("(idd BIGINT)", ""), "`id`"),
        (declared.format("(id DATE)", ""), "is long"),
        (declared.format("", ", version = 'latest', start = 1"), "don't apply"),
    ]:
        assert cause in project.run(script, code=2).err, script
    assert project.run("SELECT * FROM t FOR TIMESTAMP AS OF '0s'").rows == [{"id": 1}]
