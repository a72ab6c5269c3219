"""Migrations under a mirror, and `schema_evolution` for any table that a pipeline creates."""

import pytest

from harness import Project, jsonl
from postgres import Database, on_15, on_18

TABLE = """CREATE TYPE mood AS ENUM ('sad', 'fine');
    CREATE TABLE t (id int PRIMARY KEY, a int, b varchar(5), m mood);
    INSERT INTO t VALUES (1, 10, 'x', 'sad'), (2, 20, 'y', 'fine')"""

# Each with whether it takes a new copy.
MIGRATIONS = [
    ("ALTER TABLE t ADD COLUMN c text", False),
    ("ALTER TABLE t RENAME COLUMN a TO renamed", False),
    ("ALTER TABLE t ALTER COLUMN b TYPE text", False),
    ("ALTER TYPE mood ADD VALUE 'glad'", False),
    ("VACUUM FULL t", False),
    ("ALTER TABLE t DROP COLUMN c", False),
    ("ALTER TABLE t ADD COLUMN c int", False),
    ("ALTER TABLE t ADD COLUMN five int DEFAULT 5", True),
    ("ALTER TABLE t ADD COLUMN serial serial", True),
    ("ALTER TABLE t ALTER COLUMN renamed TYPE int USING renamed + 1", True),
    ("ALTER TABLE t ALTER COLUMN id TYPE bigint", True),
    ("ALTER TABLE t ALTER COLUMN renamed TYPE text USING 'was ' || renamed", True),
    ("ALTER TYPE mood RENAME VALUE 'sad' TO 'low'", True),
    (
        """ALTER TYPE mood ADD VALUE 'typo' --;
        UPDATE t SET m = 'typo' --; ALTER TYPE mood RENAME VALUE 'typo' TO 'mended'""",
        True,
    ),
    ("ALTER TABLE t DROP COLUMN five, ADD COLUMN five int", True),
    ("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, serial)", True),
    ("CREATE TABLE u (LIKE t INCLUDING INDEXES); DROP TABLE t; ALTER TABLE u RENAME TO t", True),
]


@pytest.mark.parametrize(("version", "is_written"), [(15, True), (18, False)])
def test_no_migration_leaves_a_difference(db: Database, is_written: bool) -> None:
    db.sql(TABLE)
    db.catch_up()
    copies = 1
    for migration, takes_copy in MIGRATIONS:
        if is_written:
            db.sql("UPDATE t SET b = b || '.' WHERE id = 2 AND length(b) < 5")
        for transaction in migration.split("--;"):
            db.sql(transaction)
        if is_written:
            db.sql("UPDATE t SET m = 'fine' WHERE id = 2")
        log = db.catch_up()
        copies += takes_copy
        assert not db.difference("t"), migration
        assert db.tables()["t"]["copies"] == copies, migration + log


@on_18
def test_what_is_dropped_stays_and_what_is_renamed_is_kept(db: Database, project: Project) -> None:
    db.sql(TABLE + "; CREATE TABLE gone (id int PRIMARY KEY); INSERT INTO gone VALUES (1)")
    script = db.mirror() + "MIRROR shop.public.t INTO lake.single;"
    db.catch_up(script)
    field = project.table("shop.t").schema().find_field("b").field_id
    db.sql("""ALTER TABLE t DROP COLUMN a; ALTER TABLE t RENAME b TO c; INSERT INTO t VALUES (3);
        INSERT INTO gone VALUES (2); DROP TABLE gone""")
    db.catch_up(script)
    assert {row["id"]: row["a"] for row in project.rows("shop.t")} == {1: 10, 2: 20, 3: None}
    assert project.table("shop.t").schema().find_field("c").field_id == field
    assert project.column("shop.gone", "id") == [1, 2] and db.state("gone") == "dropped"
    assert project.table("shop.gone").properties["freshet.mirror.dropped"] == "true"
    db.sql(
        "ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (4); CREATE TABLE gone (id int PRIMARY KEY)"
    )
    db.catch_up(script)
    assert db.is_mirrored("u", "gone") and not db.difference("u", mirror="single.t")
    assert "freshet.mirror.dropped" not in project.table("shop.gone").properties


def test_partitions_come_and_go(db: Database) -> None:
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, n serial) PARTITION BY LIST (id);
        CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); INSERT INTO t VALUES (1)""")
    db.catch_up()
    brief = "CREATE TABLE t4 PARTITION OF t FOR VALUES IN (4); INSERT INTO t VALUES (4)"
    for migration, copies in [
        ("CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2); INSERT INTO t VALUES (2)", 1),
        (
            """CREATE TABLE t3 (n int NOT NULL, id int NOT NULL); INSERT INTO t3 VALUES (0, 3);
            ALTER TABLE t ATTACH PARTITION t3 FOR VALUES IN (3)""",
            2,
        ),
        ("UPDATE t SET n = 9; ALTER TABLE t ADD COLUMN five int DEFAULT 5", 3),
        ("TRUNCATE t1", 4),
        ("DROP TABLE t2", 5),
        ("ALTER TABLE t DETACH PARTITION t3", 6),
        (f"{brief}; DROP TABLE t4", 7),
        (f"{brief}; COMMIT; BEGIN; TRUNCATE t4", 8),
        (
            """CREATE TABLE t5 (LIKE t); SAVEPOINT s; INSERT INTO t5 VALUES (5, 5); RELEASE s;
            ALTER TABLE t ATTACH PARTITION t5 FOR VALUES IN (5)""",
            9,
        ),
        (
            """CREATE TABLE mid (LIKE t) PARTITION BY LIST (id);
            CREATE TABLE t6 PARTITION OF mid DEFAULT; INSERT INTO mid VALUES (6, 6);
            ALTER TABLE t ATTACH PARTITION mid FOR VALUES IN (6)""",
            10,
        ),
    ]:
        db.sql(f"BEGIN; {migration}; COMMIT")
        db.catch_up()
        assert not db.difference("t", "SELECT * FROM t"), migration
        assert db.tables()["t"]["copies"] == copies, migration


@on_18
def test_what_would_hide_changes_or_break_writes_is_not_published(db: Database) -> None:
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, e int NOT NULL) PARTITION BY LIST (id);
        CREATE TABLE t1 PARTITION OF t DEFAULT; CREATE UNIQUE INDEX by_e ON t1 (e);
        CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL""")
    beside = db.mirror() + "MIRROR shop.public.t1 INTO lake.part"
    assert "t1 is a partition" in db.catch_up(beside, code=2)
    db.catch_up()
    db.sql("""ALTER TABLE t1 REPLICA IDENTITY USING INDEX by_e;
        ALTER TABLE log ADD COLUMN next int GENERATED ALWAYS AS (n + 1)""")
    db.catch_up()
    assert db.state("t") == db.state("log") == "set aside"
    db.sql("UPDATE log SET n = 1")


@on_15
def test_a_transaction_that_is_broken_off_is_not_committed(db: Database, project: Project) -> None:
    db.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 100), (2, 100)")
    db.catch_up()
    db.sql("""UPDATE t SET n = 50 WHERE id = 1; ALTER TABLE t ADD COLUMN z int;
        UPDATE t SET n = 150 WHERE id = 2""")
    db.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
    db.catch_up()
    assert db.state("t") == "set aside" and project.column("shop.t", "n") == [100, 100]


def test_a_generated_column_is_the_same_in_copy_and_stream(db: Database, project: Project) -> None:
    db.sql("""CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED);
        INSERT INTO t VALUES (1)""")
    log = db.catch_up()
    db.sql("INSERT INTO t VALUES (2)")
    db.catch_up()
    if db.server.version >= 18:
        assert db.is_mirrored("t")
    else:
        assert "doesn't send the column `twice`" in log
        assert sorted(project.rows("shop.t"), key=str) == [{"id": 1}, {"id": 2}]


@on_15
def test_a_mirror_can_keep_its_columns_or_insist_on_them(db: Database, project: Project) -> None:
    db.sql(TABLE)
    none, strict = (db.mirror(f"schema_evolution = '{it}'") for it in ["none", "strict"])
    db.catch_up(none)
    db.sql(
        "ALTER TABLE t ADD COLUMN c int; ALTER TABLE t RENAME a TO z; INSERT INTO t VALUES (3, 30)"
    )
    db.catch_up(none)
    assert project.table("shop.t").schema().column_names == ["id", "a", "b", "m"]
    assert project.column("shop.t", "a") == [10, 20, 30]
    db.catch_up(strict, "--reset")
    assert db.is_mirrored("t")
    db.sql("ALTER TABLE t DROP COLUMN c")
    assert "`c` is gone, and `schema_evolution` is 'strict'" in db.catch_up(strict, code=2)


def test_a_querys_table_follows_its_files(project: Project) -> None:
    def run(columns: str, evolution: str = "add", code: int = 0) -> str:
        script = f"""CREATE TABLE t ({columns}) WITH (path = 'in', format = 'json');
            CREATE TABLE lake.n.t WITH (schema_evolution = '{evolution}') AS SELECT * FROM t"""
        return project.run(script, code=code).err

    project.write("in/1.json", jsonl([{"id": 1, "old": "a"}]))
    run("id INT, old VARCHAR")
    project.write("in/2.json", jsonl([{"id": 2, "new": True}]))
    assert "`new` is new" in run("id INT, old VARCHAR, new BOOLEAN", "strict", 2)
    run("id INT, old VARCHAR, new BOOLEAN", "none")
    project.write("in/3.json", jsonl([{"id": 2**40, "new": True}]))
    assert "was Int32, and is now Utf8" in run("id VARCHAR", code=2)
    run("new BOOLEAN, id BIGINT")
    assert sorted(project.rows("n.t"), key=lambda it: it["id"]) == [
        {"id": 1, "old": "a", "new": None},
        {"id": 2, "old": None, "new": None},
        {"id": 2**40, "old": None, "new": True},
    ]
