"""`MIRROR`: rows, keys and transactions, against real servers and read back with PyIceberg."""

import pytest

from harness import Project
from postgres import Database, on_15, on_18

# Too long, and too random, to stay in its row.
LARGE = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 300))"


def test_a_schema_is_copied_and_then_followed(db: Database, project: Project) -> None:
    db.sql("""CREATE TABLE orders (id int PRIMARY KEY, total numeric(8, 2), note text);
        INSERT INTO orders SELECT n, n / 4.0, 'n' || n FROM generate_series(1, 1000) AS n;
        CREATE TABLE "Mixed ""Case" ("Id" int PRIMARY KEY, "a.b" text);
        INSERT INTO "Mixed ""Case" VALUES (1, 'x');
        CREATE TABLE idle (id int PRIMARY KEY); CREATE TABLE tmp_1 (id int)""")
    with project.start(db.mirror("exclude = 'tmp_*'")) as running:
        running.until(lambda: db.is_mirrored("orders"))
        db.sql("""UPDATE orders SET total = total * 2 WHERE id % 3 = 0;
            DELETE FROM orders WHERE id % 5 = 0; UPDATE orders SET id = -id WHERE id < 9;
            INSERT INTO orders VALUES (5, NULL, NULL);
            CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)""")
        running.until(lambda: db.is_mirrored("orders", "later"))
        assert running.stop().code == 0
    assert project.rows('shop.Mixed "Case') == [{"Id": 1, "a.b": "x"}]
    assert len(project.table("shop.idle").snapshots()) == 1
    assert {name: row["copies"] for name, row in db.tables().items()} == dict.fromkeys(
        ['Mixed "Case', "idle", "later", "orders"], 1
    )


@pytest.mark.parametrize(("version", "format_version"), [(15, 2), (18, 3)])
def test_a_large_value_that_an_update_leaves_alone_is_kept(
    db: Database, format_version: int
) -> None:
    script = db.mirror(f"format_version = {format_version}") + (
        "CREATE TABLE lake.n.query AS SELECT * FROM shop.public.docs;"
    )
    db.sql(f"""CREATE TABLE docs (id int PRIMARY KEY, n int, body text, other text);
        INSERT INTO docs SELECT n, 0, n || {LARGE}, n || {LARGE} FROM generate_series(1, 40) AS n""")
    db.catch_up(script)
    for changes in [
        "UPDATE docs SET n = 1 WHERE id % 2 = 0",
        f"INSERT INTO docs VALUES (99, 0, {LARGE}, {LARGE}); UPDATE docs SET n = 2 WHERE id = 99",
        "UPDATE docs SET id = 100 WHERE id = 1; UPDATE docs SET id = 101, n = 3 WHERE id = 100",
        f"UPDATE docs SET other = {LARGE} WHERE id = 2; UPDATE docs SET n = 4 WHERE id = 2",
        """UPDATE docs SET id = 0 WHERE id = 3; UPDATE docs SET id = 3 WHERE id = 4;
            UPDATE docs SET id = 4 WHERE id = 0""",
    ]:
        db.sql(changes)
        db.catch_up(script)
        assert not db.difference("docs") and not db.difference("docs", mirror="n.query"), changes
    assert db.tables()["docs"]["copies"] == 1


@on_15
def test_a_table_without_a_key_keeps_its_duplicates(db: Database) -> None:
    script = db.mirror() + "CREATE TABLE lake.n.query AS SELECT * FROM shop.public.log;"
    db.sql(f"""CREATE TABLE log (n int, body text); ALTER TABLE log REPLICA IDENTITY FULL;
        INSERT INTO log VALUES (1, 'a'), (1, 'a'), (1, 'a'), (NULL, NULL), (NULL, NULL), (2, {LARGE})""")
    db.catch_up(script)
    db.sql("""DELETE FROM log WHERE ctid IN ('(0,1)', '(0,4)'); UPDATE log SET n = 3 WHERE n = 2;
        UPDATE log SET body = 'b' WHERE ctid = '(0,2)'; INSERT INTO log VALUES (7, 'c'), (7, 'c')""")
    db.catch_up(script)
    assert not db.difference("log") and not db.difference("log", mirror="n.query")


def test_a_truncate_clears_in_order_and_is_retracted(db: Database, project: Project) -> None:
    script = db.mirror() + "CREATE TABLE lake.n.sum AS SELECT sum(id) AS s FROM shop.public.t;"
    db.sql("""CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE t_low PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE t_high PARTITION OF t DEFAULT; INSERT INTO t VALUES (1), (20);
        CREATE TABLE plain (id int PRIMARY KEY); INSERT INTO plain VALUES (1)""")
    db.catch_up(script)
    assert list(db.tables()) == ["plain", "t"]
    db.sql("UPDATE t SET id = 30 WHERE id = 1")
    db.catch_up(script)
    assert project.column("shop.t", "id") == [20, 30]
    db.sql("""INSERT INTO t VALUES (2); INSERT INTO plain VALUES (2); TRUNCATE t, plain;
        INSERT INTO t VALUES (3), (40); INSERT INTO plain VALUES (3)""")
    db.catch_up(script)
    assert project.column("shop.t", "id") == [3, 40] and project.rows("n.sum") == [{"s": 43}]
    assert db.is_mirrored("plain") and db.tables()["plain"]["copies"] == 1


@on_18
def test_transactions_that_overlap_the_copy_and_each_other(db: Database, project: Project) -> None:
    db.sql("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL")
    with db.connect(False) as first, db.connect(False) as second:
        first.execute("INSERT INTO t VALUES (1)")
        with project.start(db.mirror()) as running:
            running.until(lambda: "creating a slot" in running.err.read_text())
            db.sql("INSERT INTO t VALUES (2)")
            first.commit()
            running.until(lambda: db.is_mirrored("t"))
            first.execute("INSERT INTO t VALUES (3)")
            with second.cursor().copy("COPY t FROM STDIN") as copy:
                copy.write("4\n" * 1000)
            second.commit()
            running.until(lambda: db.is_mirrored("t"))
        first.commit()
    db.catch_up()
    assert project.column("shop.t", "n") == [1, 2, 3] + [4] * 1000


def test_filters_and_columns_go_into_the_publication(db: Database, project: Project) -> None:
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, n int, secret text);
        INSERT INTO t SELECT n, n, 's' FROM generate_series(1, 20) AS n""")
    mirror = "MIRROR shop.public.t INTO lake.shop.low WITH (where = '{}', columns = 'id, n');"
    refusal = db.catch_up(db.script(mirror.format("n < 10")), code=2)
    assert "would break the application" in refusal and not db.slots()
    script = db.script(mirror.format("id < 10"))
    db.catch_up(script)
    published = db.sql("SELECT attnames, rowfilter FROM pg_publication_tables")
    assert published == [(["id", "n"], "(id < 10)")]
    db.sql("UPDATE t SET id = 50 WHERE id = 1; UPDATE t SET id = 0 WHERE id = 15")
    db.catch_up(script)
    assert not db.difference("", "SELECT id, n FROM t WHERE id < 10", "shop.low")
    assert project.table("shop.low").schema().column_names == ["id", "n"]
    db.catch_up(db.script(mirror.format("id < 5")))
    assert project.column("shop.low", "id") == [0, 2, 3, 4]


@on_15
def test_history_outlives_deletes_truncates_and_new_copies(db: Database, project: Project) -> None:
    script = db.mirror("ignore_deletes = true, ignore_truncates = true")
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3);
        CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL; INSERT INTO log VALUES (1), (1)""")
    db.catch_up(script)
    db.sql("""DELETE FROM t WHERE id = 1; TRUNCATE t; INSERT INTO t VALUES (2, 20), (4, 4);
        DELETE FROM log WHERE ctid = '(0,1)'; INSERT INTO log VALUES (2), (2)""")
    for _ in range(2):
        db.catch_up(script)
        assert project.column("shop.t", "n") == [1, 3, 4, 20]
        assert project.column("shop.log", "n") == [1, 1, 2, 2]
        project.freshet("verify", "p")
        project.freshet("pipeline", "recopy", "p", "t", "log")
    assert db.tables()["t"]["copies"] == 2


@on_15
def test_one_table_is_steered_without_the_others(db: Database, project: Project) -> None:
    db.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)")
    with project.start(db.mirror()) as running:
        running.until(lambda: db.state("a") == "following")
        project.freshet("pipeline", "pause", "p", "a")
        running.until(lambda: db.state("a") == "paused")
        db.sql("INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)")
        running.until(lambda: db.is_mirrored("b"))
        assert project.rows("shop.a") == []
        project.freshet("pipeline", "resume", "p", "a")
        running.until(lambda: db.is_mirrored("a"))
        project.freshet("pipeline", "recopy", "p", "shop.public.b")
        running.until(lambda: db.tables()["b"]["copies"] == 2)
        db.sql("INSERT INTO a VALUES (2); INSERT INTO b VALUES (2)")
        running.until(lambda: db.is_mirrored("a", "b"))
    assert db.tables()["a"]["copies"] == 1
    assert "mirrors no table c" in project.freshet("pipeline", "pause", "p", "c", code=2).err


@on_18
def test_a_table_that_fails_is_set_aside_until_it_is_mended(db: Database, project: Project) -> None:
    db.sql("CREATE TABLE good (id int PRIMARY KEY); CREATE TABLE unkeyed (id int PRIMARY KEY)")
    with project.start(db.mirror()) as running:
        running.until(lambda: db.state("unkeyed") == "following")
        db.sql("""CREATE TABLE bare (n int); INSERT INTO bare VALUES (1);
            CREATE TABLE dated (day date PRIMARY KEY); INSERT INTO dated VALUES ('infinity');
            ALTER TABLE unkeyed DROP CONSTRAINT unkeyed_pkey""")
        failing = ["bare", "dated", "unkeyed"]
        running.until(lambda: all(db.state(it) == "set aside" for it in failing))
        db.sql("UPDATE bare SET n = 2; DELETE FROM unkeyed; INSERT INTO good VALUES (1)")
        running.until(lambda: db.is_mirrored("good"))
        assert 'ALTER TABLE "public"."bare" REPLICA IDENTITY FULL' in db.status()["warning"]
        assert "as_text" in db.tables()["dated"]["detail"]
        db.sql("ALTER TABLE bare REPLICA IDENTITY FULL")
        running.until(lambda: db.is_mirrored("bare"))


@on_15
def test_a_mirror_takes_no_table_of_anothers_and_mends_its_own(
    db: Database, project: Project
) -> None:
    db.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    project.sql("CREATE TABLE lake.shop.t AS SELECT 7 AS id")
    assert "didn't create it" in db.catch_up(code=2) and not db.slots()
    for _ in range(2):
        project.sql("DROP TABLE lake.shop.t")
        db.catch_up()
        assert db.is_mirrored("t")
    db.sql("CREATE SCHEMA other; CREATE TABLE other.t (id int PRIMARY KEY)")
    assert "would be written by" in db.catch_up(db.mirror() + "MIRROR shop.other INTO lake.shop")
    assert db.is_mirrored("t")


@on_15
def test_a_transaction_larger_than_memory_is_one_commit(db: Database, project: Project) -> None:
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, n int, body text);
        INSERT INTO t VALUES (0, 0, {LARGE})""")
    db.admin(f"ALTER ROLE {db.name} SET wal_sender_timeout = '2s'")
    db.catch_up()
    db.sql("""INSERT INTO t SELECT n, 0, repeat('x', 100) FROM generate_series(1, 60000) AS n;
        UPDATE t SET n = 1 WHERE id % 2 = 0; DELETE FROM t WHERE id % 3 = 1;
        UPDATE t SET id = -1 - id WHERE id % 5 = 0""")
    log = db.catch_up(None, "--set", "pipeline.max-memory=16MiB")
    assert db.is_mirrored("t") and len(project.table("shop.t").snapshots()) == 2
    assert "again" not in log and "restarting" not in log
    assert not list((project.dir / ".freshet/lake/shop/t/data/_prepared").iterdir())
