"""`OPTIMIZE`, `VACUUM` and health, as asked for and by themselves."""

import os
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyiceberg.table.statistics import StatisticsFile

from harness import Project, jsonl, until
from served import EVENTS, Served, serving
from spark import Spark

AT_ONCE = "keep_snapshots = 1, keep_snapshots_for = '0s', keep_orphans_for = '0s', force = true"


def numbers(ids: range) -> str:
    return f"SELECT value AS id, value % 7 AS n FROM range({ids.start}, {ids.stop})"


def fill(project: Project, clauses: str = "", inserts: int = 4) -> None:
    each = (f"INSERT INTO t {numbers(range(100 * i, 100 * i + 100))};" for i in range(inserts))
    project.sql(f"CREATE TABLE t (id BIGINT, n BIGINT) {clauses}; {''.join(each)}")


def on_disk(project: Project, table: str = "t") -> set[Path]:
    return {it for it in (project.dir / ".freshet/lake/public" / table).rglob("*") if it.is_file()}


def age(paths: set[Path], days: int = 4) -> None:
    for path in paths:
        os.utime(path, (then := time.time() - days * 86400, then))


@pytest.mark.parametrize("format_version", [2, 3])
def test_optimize_leaves_few_files_and_the_same_rows(project: Project, format_version: int) -> None:
    fill(project, f"WITH (format_version = {format_version})")
    project.sql("DELETE FROM t WHERE n = 3; ALTER TABLE t SET PARTITIONED BY (bucket(2, id))")
    [run] = project.sql("OPTIMIZE t").rows
    assert [run[f"{it}_files_{when}"] for it in ["data", "delete"] for when in ["before", "after"]] == [4, 2, 4, 0]  # fmt: skip
    assert project.column("public.t", "id") == [it for it in range(400) if it % 7 != 3]
    snapshot = project.table("public.t").current_snapshot()
    assert snapshot.summary.operation.value == "replace"

    project.sql("OPTIMIZE t")
    assert project.table("public.t").current_snapshot() == snapshot
    assert (
        project.sql("SELECT action FROM system.maintenance_runs").rows
        == [{"action": "optimize"}] * 2
    )


def test_optimize_sorts_past_its_memory(project: Project) -> None:
    project.sql("""CREATE TABLE t SORTED BY (n DESC, s) WITH (target_file_size = '1MiB') AS
        SELECT nullif(value % 5, 2) AS n, md5(value::text) AS s FROM range(400000)""")  # fmt: skip
    assert "SORTED BY (n DESC, s)" in project.sql("SHOW CREATE TABLE t").rows[0]["sql"]
    project.sql("OPTIMIZE t", "--set=query.max-memory=24MiB")
    table = project.table("public.t")
    files = sorted((it.file for it in table.scan().plan_files()), key=lambda it: it.file_path)
    assert len(files) > 2 and {it.sort_order_id for it in files} == {table.sort_order().order_id}
    rows = [it for file in files for it in pq.read_table(file.file_path).to_pylist()]
    assert len(rows) == 400000
    assert rows == sorted(rows, key=lambda it: (it["n"] is not None, -(it["n"] or 0), it["s"]))


def test_rows_keep_their_lineage(project: Project, spark: Spark) -> None:
    def lineage() -> dict[int, tuple[int, int]]:
        with spark.changing(project, "public.t") as name:
            rows = spark.sql(f"SELECT id, _row_id, _last_updated_sequence_number FROM {name}")
        return {it["id"]: (it["_row_id"], it["_last_updated_sequence_number"]) for it in rows}

    fill(project, "WITH (format_version = 3)", inserts=9)
    wanted = lineage()
    # With so many small files, the update also merges some.
    project.sql("""UPDATE t SET n = -1 WHERE id % 100 = 5; ALTER TABLE t SET SORTED BY (n); OPTIMIZE t;
        MERGE INTO t USING (VALUES (7), (1000)) x (id) ON t.id = x.id
        WHEN MATCHED THEN UPDATE SET n = 0 WHEN NOT MATCHED THEN INSERT (id) VALUES (x.id)""")  # fmt: skip
    wanted |= {it: (wanted[it][0], 10) for it in range(5, 900, 100)} | {7: (wanted[7][0], 12)}
    found = lineage()
    assert found.pop(1000)[0] not in {it[0] for it in wanted.values()}
    assert found == wanted


def test_sparks_equality_deletes_and_changed_columns(project: Project, spark: Spark) -> None:
    project.sql("""CREATE TABLE t (id INT, k VARCHAR, x INT);
        INSERT INTO t VALUES (1, 'a', 1), (2, NULL, 2), (3, 'b', 3), (4, 'c', 4)""")  # fmt: skip
    with spark.changing(project, "public.t") as name:
        spark.delete_equal(name, "k", ["a", None])
        spark.sql(f"ALTER TABLE {name} RENAME COLUMN x TO y")
        spark.sql(f"ALTER TABLE {name} ALTER COLUMN id TYPE BIGINT")
        spark.sql(f"ALTER TABLE {name} ADD COLUMN x STRING")
        spark.sql(f"INSERT INTO {name} VALUES (5, 'a', 5, 'new'), (6, NULL, 6, 'new')")
    wanted = [(3, "b", 30, None), (4, "c", 4, None), (5, "a", 5, "new"), (6, None, 6, "new")]
    rows = project.sql("UPDATE t SET y = 30 WHERE id <= 3; SELECT * FROM t ORDER BY id").rows
    assert [tuple(it.values()) for it in rows] == wanted
    assert project.sql("OPTIMIZE t").rows[0]["delete_files_after"] == 0
    for rows in [project.rows("public.t"), spark.rows(project, "public.t")]:
        assert sorted(tuple(it.values()) for it in rows) == wanted


def test_deletes_reach_a_partition_whose_column_was_promoted(
    project: Project, spark: Spark
) -> None:
    project.sql("""CREATE TABLE t (k INT, s VARCHAR) PARTITIONED BY (k);
        INSERT INTO t VALUES (1, 'a'), (1, 'b'); ALTER TABLE t ALTER k TYPE BIGINT""")  # fmt: skip
    with spark.changing(project, "public.t") as name:
        spark.delete_equal(name, "s", ["a"], in_first_partition=True)
    assert "equality deletes" in project.sql("ALTER TABLE t DROP COLUMN s", code=2).err
    for _ in range(2):
        assert (
            project.sql("SELECT s FROM t; SELECT s FROM t WHERE s >= 'a'").rows == [{"s": "b"}] * 2
        )
        project.sql("OPTIMIZE t")


def test_files_of_rows_that_compress_well_reach_their_size(project: Project) -> None:
    project.sql("""CREATE TABLE t WITH (target_file_size = '256KiB') AS
        SELECT repeat('x', 60) || value AS s FROM range(400000); OPTIMIZE t""")  # fmt: skip
    [health] = project.sql("SELECT * FROM system.table_health").rows
    assert health["data_files"] > 1 and health["small_files"] <= 2


def test_sparks_changes_inside_columns(project: Project, spark: Spark) -> None:
    project.sql("""CREATE TABLE t AS SELECT id, s, [s, NULL] AS l, map(['k'], [s]) AS m FROM (
        SELECT value AS id, CASE WHEN value > 0 THEN named_struct('a', value::INT, 'b', 'b', 'c', 1.5) END AS s
        FROM range(3))""")  # fmt: skip
    with spark.changing(project, "public.t") as name:
        for struct in ["s", "l.element", "m.value"]:
            for change in ["DROP COLUMN {}.b", "RENAME COLUMN {}.c TO b", "ADD COLUMN {}.c INT", "ALTER COLUMN {}.a TYPE BIGINT"]:  # fmt: skip
                spark.sql(f"ALTER TABLE {name} {change.format(struct)}")
    one = {"a": 1, "b": 1.5, "c": None}
    for before in [
        "",
        "DELETE FROM t WHERE s.a = 2; ALTER TABLE t SET SORTED BY (id); OPTIMIZE t;",
    ]:
        rows = project.sql(f"{before} SELECT * FROM t WHERE id < 2 ORDER BY id").rows[-2:]
        assert rows == [
            {"id": id, "s": it, "l": [it, None], "m": {"k": it}}
            for id, it in enumerate([None, one])
        ]
    assert [it["s"] for it in spark.rows(project, "public.t")] == [None, one]


def test_vacuum_keeps_what_tags_and_branches_need(project: Project) -> None:
    fill(project)
    table = project.table("public.t")
    ids = [it.snapshot_id for it in sorted(table.snapshots(), key=lambda it: it.sequence_number)]
    table.manage_snapshots().create_branch(ids[1], "side").create_tag(ids[0], "first").commit()
    project.sql(f"OPTIMIZE t; TRUNCATE t; ALTER TABLE t ROLLBACK TO VERSION {ids[2]}; DELETE FROM t WHERE id < 200")  # fmt: skip
    before = on_disk(project)
    assert project.sql("VACUUM t DRY RUN").rows == []
    doomed = project.sql(f"VACUUM t DRY RUN WITH ({AT_ONCE})").rows
    assert on_disk(project) == before
    [run] = project.sql(f"VACUUM t WITH ({AT_ONCE})").rows
    files = {Path(it["name"].removeprefix("file://")) for it in doomed if it["kind"] != "snapshot"}
    assert before - on_disk(project) == files
    assert (run["snapshots_before"], run["snapshots_after"], run["files_deleted"]) == (
        7,
        3,
        len(files),
    )
    assert sum(it.suffix == ".parquet" for it in on_disk(project)) == 3
    table = project.table("public.t")
    for ref, count in [("first", 100), ("side", 200), ("main", 100)]:
        assert len(table.scan(snapshot_id=table.refs()[ref].snapshot_id).to_arrow()) == count


def test_vacuum_deletes_only_old_orphans(project: Project) -> None:
    fill(project)
    table, folder = project.table("public.t"), ".freshet/lake/public/t"
    statistics = project.write(f"{folder}/metadata/a.stats", "PFA1")
    about = {"file_size_in_bytes": 4, "file_footer_size_in_bytes": 0, "blob_metadata": []}
    own = StatisticsFile(snapshot_id=table.current_snapshot().snapshot_id, statistics_path=str(statistics), **about)  # fmt: skip
    table.update_statistics().set_statistics(own).commit()
    orphans = {project.write(f"{folder}/{it}", "x") for it in ["data/a/b.parquet", "data/.staged#1", "metadata/x.avro"]}  # fmt: skip
    project.write(f"{folder}/notes.txt", "not Iceberg's")
    age(on_disk(project))
    project.write(f"{folder}/data/young.parquet", "x")
    before = on_disk(project)
    assert "being written" in project.sql("VACUUM t WITH (keep_orphans_for = '1m')", code=2).err
    project.sql("VACUUM t")
    assert before - on_disk(project) == orphans

    project.sql("CREATE TABLE other AS SELECT 1 AS n")
    stranger = Path(project.table("public.other").metadata_location.removeprefix("file://"))
    project.write(f"{folder}/metadata/{stranger.name}", stranger.read_bytes())
    age(before := on_disk(project))
    assert "another table" in project.sql("VACUUM t").err
    assert on_disk(project) == before


def test_vacuum_keeps_the_files_of_a_commit_that_is_owed(project: Project) -> None:
    script = """SET checkpoint_interval = '10ms';
        CREATE TABLE s (id BIGINT PRIMARY KEY, n BIGINT) WITH (path = 'in.json', follow = true);
        CREATE TABLE t AS SELECT * FROM s;"""
    project.write("in.json", jsonl([{"id": 1, "n": 1}]))
    with project.start(script) as running:
        running.until(lambda: project.count("public.t"))
        with project.catalog_locked():
            checkpoints = set((project.dir / ".freshet/checkpoints/p/manifests").glob("*.json"))
            project.append("in.json", jsonl([{"id": 1, "n": 2}]))
            folder = project.dir / ".freshet/checkpoints/p/manifests"
            running.until(lambda: set(folder.glob("*.json")) - checkpoints)
            running.process.kill()
            running.wait()
    assert any(it.parent.name == "_prepared" for it in on_disk(project))
    age({it for it in on_disk(project) if it.parent.name == "data"}, days=400)
    project.sql(f"VACUUM t WITH ({AT_ONCE})")
    project.run(script, "--until-caught-up")
    assert project.rows("public.t") == [{"id": 1, "n": 2}]


def test_a_short_run_tidies_up_before_it_ends(project: Project) -> None:
    def run(options: str) -> int:
        for _ in range(4):
            project.append("in.json", jsonl([{"id": 1}]))
            script = f"""CREATE TABLE s (id BIGINT) WITH (path = 'in.json', follow = true);
                CREATE TABLE t WITH (optimize_small_files = 4, {options}) AS SELECT * FROM s"""
            project.run(script, "--until-caught-up")
        return len(project.table("public.t").scan().plan_files())

    assert run("maintenance = 'auto'") == 1
    assert run("maintenance = 'off'") == 5
    assert project.count("public.t") == 8


def test_a_server_looks_after_its_tables(project: Project) -> None:
    often = {
        f"maintenance.{it}": "100ms"
        for it in ["interval", "health-interval", "deep-health-interval"]
    }
    with serving(project, often | {"maintenance.vacuum-interval": "1s"}) as server:

        def health(table: str) -> dict[str, object]:
            return server.sql("SELECT * FROM system.table_health WHERE table_name = $1", f"lake.public.{table}")[0]  # fmt: skip

        for table, when in [("t", "auto"), ("idle", "off"), ("timed", "* * * * * *")]:
            server.sql(f"CREATE TABLE {table} (id BIGINT) WITH (maintenance = '{when}')")
            server.sql(f"INSERT INTO {table} VALUES (1);" * (3 if table == "timed" else 16))
        age({orphan := project.write(".freshet/lake/public/t/data/orphan.parquet", "x")})
        until(lambda: health("t")["data_files"] == health("timed")["data_files"] == 1)
        until(lambda: not orphan.exists())
        assert (health("t")["status"], health("t")["rows"]) == ("healthy", 16)
        idle = health("idle")
        assert (idle["status"], idle["small_files"], idle["files_gained_last_hour"]) == ("needs maintenance", 16, 16)  # fmt: skip
        assert str(idle["advice"]).startswith("OPTIMIZE lake.public.idle")
        until(
            lambda: (
                server.metrics().get('freshet_table_small_files{table="lake.public.idle"}') == 16
            )
        )
        server.sql("DROP TABLE idle")
        until(lambda: not any("public.idle" in it for it in server.metrics()))


def test_snapshots_past_the_most_expire_early_but_keep_their_rows(project: Project) -> None:
    fill(project, "WITH (keep_snapshots = 1, max_snapshots = 2)")
    began = project.table("public.t").scan().plan_files()
    project.sql("TRUNCATE t;" + "INSERT INTO t VALUES (1, 1);" * 4)
    assert len(project.table("public.t").snapshots()) == 3
    assert all(pq.read_table(it.file.file_path).num_rows == 100 for it in began)


def test_a_pipeline_is_rolled_back_past_maintenance(server: Served) -> None:
    server.feed(range(3))
    server.deploy(f"{EVENTS} CREATE TABLE t AS SELECT * FROM events")
    server.until(rows_written=3)
    server.sql("ALTER PIPELINE p SAVEPOINT s")
    server.feed(range(3, 5))
    server.until(rows_written=5)
    server.sql(f"STOP PIPELINE p; OPTIMIZE t; VACUUM t WITH ({AT_ONCE}); ALTER PIPELINE p ROLLBACK TO SAVEPOINT s")  # fmt: skip
    assert server.project.column("public.t", "id") == [0, 1, 2]


def test_a_rewrite_that_fails_with_a_file_open_ends(project: Project) -> None:
    project.sql("CREATE TABLE t (n BIGINT)")
    for _ in range(3):
        project.sql("INSERT INTO t SELECT value FROM generate_series(1, 300000)")
    files = [
        Path(it.file.file_path.removeprefix("file://"))
        for it in project.table("public.t").scan().plan_files()
    ]
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[:-100])
        assert file.name in project.sql("OPTIMIZE t", code=1).err.replace("\n", "")
        file.write_bytes(whole)
