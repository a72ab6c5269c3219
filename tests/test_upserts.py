"""Updating queries into lake tables, as PyIceberg, Spark and Freshet itself read them."""

import json
import random
import time
from collections import Counter
from collections.abc import Iterable

import pytest
from pyiceberg.manifest import DataFileContent, FileFormat

from harness import Project, Row, jsonl
from spark import Spark

SOURCE = """CREATE TABLE t (id BIGINT PRIMARY KEY, k BIGINT, v BIGINT)
WITH (path = 'in.json', format = 'debezium_json', follow = true);
"""

# By their key: the source's, one that may be NULL, one of no columns, and none.
QUERIES = {
    "copy": ("PARTITIONED BY (truncate(2, v))", "SELECT id, k, v FROM t"),
    "groups": ("", "SELECT k, count(*) AS n, sum(v) AS total FROM t GROUP BY k"),
    "total": ("", "SELECT count(*) AS n FROM t"),
    "keyless": ("", "SELECT k, v FROM t"),
}


def bag(rows: Iterable[Row]) -> Counter[str]:
    return Counter(json.dumps(row, sort_keys=True) for row in rows)


def delete_files(project: Project, name: str) -> set[tuple[DataFileContent, FileFormat]]:
    """The kinds of delete file that any snapshot has had."""
    table = project.table(name)
    manifests = {it for snapshot in table.snapshots() for it in snapshot.manifests(table.io)}
    files = (entry.data_file for it in manifests for entry in it.fetch_manifest_entry(table.io))
    return {(it.content, it.file_format) for it in files if it.content != DataFileContent.DATA}


class Feed:
    """Appends changes to a file, and knows what each query must give."""

    def __init__(self, project: Project, version: int, seed: int) -> None:
        self.project, self.version, self.rng = project, version, random.Random(seed)
        self.rows: dict[int, Row] = {}
        self.script = SOURCE + "".join(
            f"CREATE TABLE lake.n.{name} {by} WITH (format_version = {version}) AS {query};\n"
            for name, (by, query) in QUERIES.items()
        )
        self.add(600)

    def add(self, changes: int) -> None:
        self.project.append("in.json", jsonl(self.event() for _ in range(changes)))

    def event(self) -> Row:
        rng = self.rng
        key = rng.randrange(500)
        before = self.rows.pop(key, None)
        if before and rng.random() < 0.3:
            return {"op": "d", "before": before, "after": None}
        self.rows[key] = {"id": key, "k": rng.choice([None, *range(60)]), "v": rng.randrange(4)}
        return {"op": "u" if before else "c", "before": before, "after": self.rows[key]}

    def catch_up(self, *args: object) -> None:
        self.project.run(self.script, "--until-caught-up", *args)

    def expected(self) -> dict[str, list[Row]]:
        rows = list(self.rows.values())
        groups: dict[int | None, list[int]] = {}
        for row in rows:
            groups.setdefault(row["k"], []).append(row["v"])
        return {
            "copy": rows,
            "groups": [{"k": k, "n": len(vs), "total": sum(vs)} for k, vs in groups.items()],
            "total": [{"n": len(rows)}],
            "keyless": [{"k": row["k"], "v": row["v"]} for row in rows],
        }

    def check(self, spark: Spark | None) -> None:
        project = self.project
        for name, rows in self.expected().items():
            assert bag(project.rows(f"n.{name}")) == bag(rows), f"PyIceberg, {name}"
            assert not spark or bag(spark.rows(project, f"n.{name}")) == bag(rows), f"Spark, {name}"
            *found, count = project.sql(
                f"SELECT * FROM lake.n.{name}; SELECT count(*) AS n FROM lake.n.{name}"
            ).rows
            assert (bag(found), count["n"]) == (bag(rows), len(rows)), f"Freshet, {name}"


@pytest.fixture(params=[2, 3], ids=["v2", "v3"])
def feed(request: pytest.FixtureRequest, project: Project) -> Feed:
    return Feed(project, request.param, request.config.getoption("seed"))


def test_every_engine_reads_the_current_result(feed: Feed, spark: Spark) -> None:
    for parallelism in [2, 1, 3, 4, 2, 3]:
        feed.add(25)
        feed.catch_up("--parallelism", parallelism)
    feed.check(spark)
    kind = FileFormat.PARQUET if feed.version == 2 else FileFormat.PUFFIN
    for name in ["copy", "groups", "keyless"]:
        assert delete_files(feed.project, f"n.{name}") == {(DataFileContent.POSITION_DELETES, kind)}

    feed.catch_up("--reset")
    feed.check(spark)
    assert feed.project.table("n.copy").current_snapshot().summary["total-delete-files"] == "0"


def test_updates_go_on_in_a_bucket(feed: Feed, request: pytest.FixtureRequest) -> None:
    request.getfixturevalue("bucket").hold(feed.project)
    for _ in range(3):
        feed.add(25)
        feed.catch_up()
    feed.check(None)


def test_updates_go_on_after_spark_has_compacted_and_deleted(feed: Feed, spark: Spark) -> None:
    project = feed.project
    for _ in range(2):
        feed.add(25)
        feed.catch_up()
    for table in ["n.copy", "n.keyless"]:
        with spark.changing(project, table) as name:
            options = "options => map('rewrite-all', 'true')"
            spark.sql(f"CALL own.system.rewrite_data_files(table => '{name}', {options})")
    gone = sorted(feed.rows)[::9]
    with spark.changing(project, "n.copy") as name:
        spark.sql(f"ALTER TABLE {name} SET TBLPROPERTIES ('write.delete.mode' = 'merge-on-read')")
        spark.sql(f"DELETE FROM {name} WHERE id IN {tuple(gone)}")
    count = project.sql("SELECT count(id) AS n FROM lake.n.copy").rows
    assert count == [{"n": len(feed.rows) - len(gone)}]
    project.append("in.json", jsonl({"op": "d", "before": feed.rows.pop(key)} for key in gone))
    feed.add(50)
    feed.catch_up()
    feed.check(spark)


def test_older_snapshots_and_tags_read_after_a_middle_one_expires(project: Project) -> None:
    feed, states = Feed(project, version=2, seed=1), {}
    for turn in range(5):
        feed.add(25)
        feed.catch_up()
        table = project.table("n.copy")
        states[table.current_snapshot().snapshot_id] = bag(feed.rows.values())
        if turn == 2:
            first, middle, _ = states
            table.manage_snapshots().create_tag(first, "first").commit()
            table.maintenance.expire_snapshots().by_id(middle).commit()
            del states[middle]
            short = "keep_snapshots = 1, keep_snapshots_for = '0s'"
            feed.script = feed.script.replace("format_version = 2", short)
    kept = {it.snapshot_id for it in table.snapshots()}
    assert {first, table.current_snapshot().snapshot_id} < kept
    for snapshot in kept:
        assert bag(table.scan(snapshot_id=snapshot).to_arrow().to_pylist()) == states[snapshot]


@pytest.mark.parametrize("version", [2, 3])
def test_other_engines_filter_awkward_rows(project: Project, spark: Spark, version: int) -> None:
    script = f"""CREATE TABLE t (id BIGINT PRIMARY KEY, place VARCHAR, note VARCHAR)
    WITH (path = 'in.json', format = 'json', follow = true);
    CREATE TABLE lake.n.t PARTITIONED BY (place, bucket(3, id)) WITH (format_version = {version})
    AS SELECT *, [id, NULL] AS list, named_struct('n', [note]) AS pair FROM t;"""
    rows = {}
    for turn, keys in enumerate([range(40), range(0, 40, 3), range(0, 40, 5)]):
        place = ["a/b#c", "é %20?", None][turn]
        new = {it: {"id": it, "place": place, "note": f"{'x' * 70}{it}.{turn}"} for it in keys}
        project.append("in.json", jsonl(new.values()))
        project.run(script, "--until-caught-up")
        rows |= {k: it | {"list": [k, None], "pair": {"n": [it["note"]]}} for k, it in new.items()}
    for column, key in [("id", 3), ("id", 7), ("note", 6), ("note", 15), ("place", 1)]:
        where = f"{column} = {rows[key][column]!r}"
        expected = bag(row for row in rows.values() if row[column] == rows[key][column])
        assert bag(project.table("n.t").scan(where).to_arrow().to_pylist()) == expected, where
        assert bag(spark.rows(project, "n.t", where)) == expected, where
    assert spark.rows(project, "n.t", f"note = '{'x' * 70}6.0'") == []


def test_every_change_lands_once(feed: Feed, spark: Spark, pytestconfig: pytest.Config) -> None:
    """`--kills N` sets the length."""
    project, rng = feed.project, feed.rng
    feed.script = "SET checkpoint_interval = '15ms';\n" + feed.script
    feed.catch_up()
    feed.add(25)
    began = time.monotonic()
    feed.catch_up()
    # Kills are spread over start-up, recovery and a few checkpoints, however fast the build is.
    cycle, before = time.monotonic() - began, len(project.table("n.copy").snapshots())
    for _ in range(pytestconfig.getoption("kills")):
        with project.start(feed.script, "--parallelism", rng.randint(1, 4)) as running:
            for _ in range(rng.randint(1, 12)):
                feed.add(rng.randint(1, 10))
                time.sleep(rng.random() * cycle / 3)
            assert running.process.poll() is None, running.err.read_text()
        assert "another writer" not in running.err.read_text()
    assert len(project.table("n.copy").snapshots()) > before, "no killed run got to a commit"
    feed.catch_up()
    feed.check(spark)
