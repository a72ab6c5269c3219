"""A mirror's files under later columns, and its columns under another engine's changes."""

from contextlib import closing

import pytest
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import LongType, StringType

from harness import Project
from postgres import Database, Proxy, on_15

pytestmark = on_15
TABLE = (
    "CREATE TABLE t (id int PRIMARY KEY, x int, y int); INSERT INTO t VALUES (1, 1, 1), (2, 2, 2)"
)


@pytest.mark.parametrize("renames", [["a TO z"], ["a TO z", "b TO a", "z TO b"]])
def test_a_renamed_key_finds_its_rows(db: Database, project: Project, renames: list[str]) -> None:
    db.sql("""CREATE TABLE t (a int, b int, v int, PRIMARY KEY (b, a));
        INSERT INTO t VALUES (1, 2, 10), (2, 1, 20), (3, 4, 30)""")
    db.catch_up()
    db.sql(";".join(f"ALTER TABLE t RENAME {it}" for it in renames))
    db.sql("DELETE FROM t WHERE v = 10; UPDATE t SET v = 31 WHERE v = 30")
    db.catch_up()
    assert db.is_mirrored("t") and project.column("shop.t", "v") == [20, 31]
    project.freshet("verify", "p")


def test_history_is_matched_and_found_after_migrations(db: Database, project: Project) -> None:
    script = db.mirror("ignore_deletes = true")
    db.sql(f"{TABLE}; CREATE TABLE log AS TABLE t; ALTER TABLE log REPLICA IDENTITY FULL")
    db.catch_up(script)
    db.sql("DELETE FROM t WHERE id = 2; DELETE FROM log WHERE id = 2")
    db.catch_up(script)
    db.sql("ALTER TABLE t ALTER id TYPE bigint; ALTER TABLE log ADD five int DEFAULT 5")
    db.catch_up(script)
    assert project.column("shop.t", "id") == [1, 2]
    assert sorted((it["id"], it["five"]) for it in project.rows("shop.log")) == [(1, 5), (2, None)]
    for where in ["id = 2", "id > 1", "id IN (2, 7, 8, 9, 10)"]:
        found = project.sql(f"SELECT x FROM lake.shop.t WHERE {where}")
        assert found.rows == [{"x": 2}], where

    db.sql("ALTER TABLE t ADD id_dropped_1 int; ALTER TABLE t ALTER id TYPE text")
    assert "stay beside them" in db.catch_up(script)
    keys = {(it["id_dropped_1_"], it["id"]) for it in project.rows("shop.t")}
    assert keys == {(1, None), (2, None), (None, "1")}


def test_no_two_columns_differ_only_in_case(db: Database, project: Project) -> None:
    db.sql(TABLE)
    db.catch_up()
    db.sql('ALTER TABLE t DROP x, ADD "X" int; INSERT INTO t VALUES (3, 3, 3)')
    db.catch_up()
    assert project.table("shop.t").schema().column_names == ["id", "x_dropped_2", "y", "X"]


def test_another_engines_columns_are_not_undone(db: Database, project: Project) -> None:
    db.sql(TABLE)
    db.catch_up()
    with project.start(db.mirror()) as running:
        db.sql("INSERT INTO t VALUES (3, 3, 3)")
        running.until(lambda: db.is_mirrored("t"))
        with project.table("shop.t").update_schema() as schema:
            schema.update_column("x", LongType())
            schema.add_column("note", StringType())
        db.sql("ALTER TABLE t RENAME y TO z; INSERT INTO t VALUES (4, 4, 4)")
        running.until(lambda: project.count("shop.t") == 4)
    schema = project.table("shop.t").schema()
    assert db.is_mirrored("t") and "note" in schema.column_names
    assert 2 not in schema.field_ids, "the promoted field can't become an int again"


def test_a_resumed_copy_takes_no_id_that_another_engine_took(
    db: Database, project: Project
) -> None:
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, pad char(1000)) WITH (fillfactor = 10);
        INSERT INTO t SELECT n, '' FROM generate_series(1, 12000) AS n""")
    script = db.script("MIRROR shop.public INTO lake.shop", "copy_connections = 1")
    db.catch_up(script)
    db.sql("ALTER TABLE t ADD seven int DEFAULT 7")
    with closing(Proxy(db.server)) as proxy:
        proxy.limit = 5_000_000
        with project.start(script.replace(str(db.server.port), str(proxy.port))) as running:
            running.until(lambda: db.percent_copied("t") >= 25)
    with project.table("shop.t").update_schema() as schema:
        schema.add_column("note", StringType())
    db.catch_up(script)
    fields = project.table("shop.t").schema().fields
    assert [(it.field_id, it.name) for it in fields[2:]] == [(3, "note"), (4, "seven")]
    assert db.is_mirrored("t")


def test_a_replaced_column_may_be_one_that_another_engine_sorts_or_partitions_by(
    db: Database, project: Project
) -> None:
    db.sql(f"{TABLE}; CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t")
    db.catch_up()
    with project.table("shop.t").update_sort_order() as order:
        order.asc("x", IdentityTransform())
    with project.table("shop.u").update_spec() as spec:
        spec.add_identity("x")
    db.sql("ALTER TABLE t ALTER x TYPE text; ALTER TABLE u ALTER x TYPE text")
    assert "the lake table is partitioned by it" in db.catch_up()
    assert db.is_mirrored("t") and db.state("u") == "set aside"
    project.sql("DROP TABLE lake.shop.u")
    db.catch_up()
    assert db.is_mirrored("t", "u")


def test_the_format_version_rises_and_never_falls(db: Database, project: Project) -> None:
    db.sql(f"{TABLE}; INSERT INTO t SELECT n, n, n FROM generate_series(3, 100) AS n")
    db.catch_up()
    for version in [2, 3]:
        db.sql(f"DELETE FROM t WHERE id = {version}")
        db.catch_up(db.mirror(f"format_version = {version}"))
        assert project.table("shop.t").format_version == version and db.is_mirrored("t")
    assert "can't be lowered" in db.catch_up(db.mirror("format_version = 2"), code=2)
