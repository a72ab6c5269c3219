"""Changing lake tables by SQL, against DuckDB, and as PyIceberg and Spark read the results."""

import random
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

from harness import Project, Row, until
from served import EVENTS, Served
from spark import Spark

COLUMNS = "id BIGINT NOT NULL, k INT, s VARCHAR, d DECIMAL(10, 2)"
PARTITIONINGS = ["", "k", "bucket(3, id)", "bucket(2, id)", "truncate(1, s), k"]


def values(rng: random.Random) -> str:
    """Rows whose ids are unique."""
    rows = [
        f"({id}, {rng.choice(['NULL', 0, 1, 2])}, {rng.choice(['NULL', *map(repr, ['a', 'b/#', ''])])})"
        for id in rng.sample(range(30), rng.randint(1, 12))
    ]
    typed = "id::BIGINT AS id, k::INT AS k, s::VARCHAR AS s, (id * 0.25)::DECIMAL(10, 2) AS d"
    return f"SELECT {typed} FROM (VALUES {', '.join(rows)}) v (id, k, s)"


def condition(rng: random.Random) -> str:
    n = rng.randrange(30)
    return rng.choice([
        f"t.id < {n}", f"t.id % 3 = {n % 3}", f"t.k = {n % 3}", "t.k IS NULL", "t.s <> 'a'", "false",
        f"t.id IN (SELECT id FROM ({values(rng)}) x)",
        f"t.k NOT IN (SELECT k FROM ({values(rng)}) x WHERE id < 5)",
        f"EXISTS (SELECT 1 FROM t o WHERE o.id = t.id + {n % 4})",
        "t.d > (SELECT avg(d) FROM t)",
    ])  # fmt: skip


def merge(rng: random.Random) -> str:
    matched = [
        "UPDATE SET k = x.k, s = x.s || t.s",
        "UPDATE SET id = t.id + 1",
        "DELETE",
        "DO NOTHING",
    ]
    groups = [
        ("MATCHED", ["x.k = 1", "t.s IS NULL", "t.d < x.d + x.k"], matched),
        (
            "NOT MATCHED",
            ["x.id > 9"],
            [
                "INSERT VALUES (x.id, x.k, x.s, 1)",
                "INSERT (id, k) VALUES (id, DEFAULT)",
                "INSERT *",
            ],
        ),
        ("NOT MATCHED BY SOURCE", ["t.k = 2", "t.id > 20"], ["UPDATE SET d = d + 1", "DELETE"]),
    ]
    clauses = [
        f"WHEN {kind}{guard} THEN {rng.choice(actions)}"
        for kind, guards, actions in rng.sample(groups, rng.randint(1, 3))
        for guard in rng.choice(
            [[""], [f" AND {rng.choice(guards)}"], [f" AND {rng.choice(guards)}", ""]]
        )
    ]
    return f"MERGE INTO t USING ({values(rng)}) x ON t.id = x.id {' '.join(clauses)}"


def step(rng: random.Random) -> tuple[str, str | None]:
    """A statement, and DuckDB's if that is another."""
    assignment = rng.choice([
        "k = k + 1", "s = s || 'x', d = d + 1", "id = 29 - id", "k = NULL", "d = 3", "k = id % 2, id = id",
        "k = (SELECT count(*) FROM t o WHERE o.id < t.id) % 3",
    ])  # fmt: skip
    rows = values(rng)
    return rng.choices(
        [
            (f"INSERT INTO t {rows}", None),
            (f"DELETE FROM t WHERE {condition(rng)}", None),
            (f"DELETE FROM t USING ({rows}) x WHERE t.k = x.k AND t.id < x.id - 9", None),
            (f"UPDATE t SET {assignment} WHERE {condition(rng)}", None),
            (f"UPDATE t SET s = x.s FROM ({rows}) x WHERE t.id = x.id", None),
            (merge(rng), None),
            (f"INSERT OVERWRITE t {rows}", f"TRUNCATE t; INSERT INTO t {rows}"),
            ("TRUNCATE t", None),
            (f"ALTER TABLE t SET PARTITIONED BY ({rng.choice(PARTITIONINGS)})", "SELECT 1"),
            (
                f"ALTER TABLE t SET SORTED BY ({rng.choice(['', 's DESC, id', 'k NULLS FIRST'])})",
                "SELECT 1",
            ),
            (f"OPTIMIZE t {rng.choice(['', 'FULL'])}", "SELECT 1"),
            (
                "VACUUM t WITH (keep_snapshots = 1, keep_orphans_for = '0s', force = true)",
                "SELECT 1",
            ),
        ],
        [8, 3, 1, 5, 1, 6, 0.5, 0.3, 1, 1, 3, 2],
    )[0]


def bag(rows: list[Row]) -> list[str]:
    return sorted(
        repr([it["id"], it["k"], it["s"], None if it["d"] is None else float(it["d"])])
        for it in rows
    )


@pytest.mark.parametrize("format_version", [2, 3])
def test_sequences_equal_duckdb(
    server: Served, spark: Spark, pytestconfig: pytest.Config, format_version: int
) -> None:
    for seed in range(pytestconfig.getoption("--sequences")):
        rng, duck = random.Random(seed * 10 + format_version), duckdb.connect()
        duck.execute(f"CREATE TABLE t ({COLUMNS})").fetchall()
        server.sql(f"""DROP TABLE IF EXISTS t; CREATE TABLE t ({COLUMNS})
            WITH (format_version = {format_version}, keep_snapshots = 2, keep_snapshots_for = '1ms', maintenance = 'off')""")  # fmt: skip
        for _ in range(15):
            ours, theirs = step(rng)
            duck.execute(theirs or ours).fetchall()
            wanted = bag(duck.sql("FROM t").to_arrow_table().to_pylist())
            assert bag(server.sql(f"{ours}; SELECT * FROM t")) == wanted, (seed, ours)
        assert bag(server.project.rows("public.t")) == wanted, seed
        assert bag(spark.rows(server.project, "public.t")) == wanted, seed


@pytest.fixture
def three(server: Served) -> Served:
    server.sql(
        "CREATE TABLE t (id BIGINT NOT NULL, n INT); INSERT INTO t VALUES (1, 0), (2, 0), (3, 5)"
    )
    return server


def test_a_statement_that_fails_changes_nothing(three: Served) -> None:
    twice = "(VALUES (1, 7), (1, 8)) x (id, n)"
    for sql, status, cause in [
        (
            f"MERGE INTO t USING {twice} ON t.id = x.id WHEN MATCHED THEN UPDATE SET *",
            422,
            "more than once",
        ),
        (
            f"MERGE INTO t USING {twice} ON t.id = x.id WHEN MATCHED THEN DELETE",
            422,
            "more than once",
        ),
        (f"UPDATE t SET n = x.n FROM {twice} WHERE t.id = x.id", 422, "more than once"),
        ("UPDATE t SET id = nullif(id, 3)", 422, "NULL"),
        ("UPDATE t SET n = 10 / n", 422, "zero"),
        ("UPDATE t SET m = 1", 400, "no column `m`"),
        ("UPDATE t SET n = 1, n = 2", 400, "named twice"),
        ("UPDATE t SET n = sum(n)", 400, "aggregate"),
        (
            f"MERGE INTO t USING {twice} ON t.id = x.id WHEN NOT MATCHED BY SOURCE THEN UPDATE SET n = x.n",
            400,
            "`x` has no row",
        ),
        (
            f"MERGE INTO t USING {twice} ON t.id = x.id WHEN NOT MATCHED BY SOURCE THEN UPDATE SET *",
            400,
            "found *",
        ),
        ("WITH c AS (SELECT 1) DELETE FROM t", 400, "before a write"),
        ("DELETE FROM t RETURNING id", 400, "RETURNING"),
        ("CREATE VIEW v AS SELECT * FROM t; DELETE FROM v", 400, "anything but a lake table"),
        ("DELETE FROM lake.freshet.rejects", 400, "only Freshet"),
        ("CREATE PIPELINE p AS $$ DELETE FROM t $$", 400, "no place in a pipeline"),
    ]:
        assert cause in three.refusal(sql, status), sql
    assert three.value('SELECT count(*) FROM "t$snapshots"') == 1


def test_quoted_values_among_numbers_keep_their_digits(project: Project) -> None:
    project.sql("""CREATE TABLE t (x DOUBLE, s VARCHAR, n BIGINT);
        INSERT INTO t VALUES (-0.5, 1, 1.0), ('0.000000000001234', '007', '2'), ('Infinity', NULL, 3)""")
    rows = sorted(tuple(it.values()) for it in project.rows("public.t"))
    assert rows == [(-0.5, "1", 1), (1.234e-12, "007", 2), (float("inf"), None, 3)]


def test_clients_get_parameters_and_counts(three: Served) -> None:
    with three.postgres() as connection:
        guarded = "MERGE INTO t USING (SELECT %s AS top) x ON true WHEN MATCHED AND n > 0 THEN UPDATE SET n = top / n"
        assert connection.execute(guarded, [50]).rowcount == 1
        assert connection.execute("UPDATE t SET n = %s WHERE id < %s", ["4", 3]).rowcount == 2
        assert connection.execute("DELETE FROM t WHERE id = %s", ["1"]).rowcount == 1
    assert three.sql("SELECT * FROM t ORDER BY id") == [{"id": 2, "n": 4}, {"id": 3, "n": 10}]


def test_statements_that_race_lose_no_update(three: Served) -> None:
    three.feed(range(100, 101))
    three.deploy(f"SET checkpoint_interval = '10ms'; {EVENTS} INSERT INTO t SELECT * FROM events")
    count = """MERGE INTO t USING (SELECT {} AS id) x ON t.id = x.id
        WHEN MATCHED THEN UPDATE SET n = n + 1 WHEN NOT MATCHED THEN INSERT VALUES (x.id, 1)"""

    def client(nth: int) -> None:
        with three.postgres() as connection:
            for id in range(10, 16):
                three.feed(range(own := 1000 * nth + id, own + 1), str(nth))
                connection.execute(count.format(id))

    with ThreadPoolExecutor() as pool:
        list(pool.map(client, range(1, 4)))
    three.until(rows_written=19)
    three.sql("STOP PIPELINE p")
    counts = three.sql("SELECT id, n FROM t WHERE id BETWEEN 10 AND 99 ORDER BY id")
    assert counts == [{"id": id, "n": 3} for id in range(10, 16)]
    assert three.value("SELECT count(*) FROM t WHERE id >= 100") == 19


def test_columns_change_and_old_rows_follow(project: Project, spark: Spark) -> None:
    project.sql("""CREATE TABLE t (id INT NOT NULL, a VARCHAR, b VARCHAR) PARTITIONED BY (id);
        INSERT INTO t VALUES (1, 'a', 'b'), (2, 'a', 'b');
        ALTER TABLE t DROP COLUMN a; ALTER TABLE t RENAME COLUMN b TO a; ALTER TABLE t ADD COLUMN b DOUBLE;
        ALTER TABLE t ALTER id TYPE BIGINT; ALTER TABLE t ALTER id DROP NOT NULL;
        ALTER TABLE t SET (format_version = 3, keep_snapshots = 7);
        INSERT INTO t VALUES (NULL, 'new', 1), (5000000000, 'big', 2); UPDATE t SET b = 3 WHERE id = 2""")  # fmt: skip
    wanted = [(1, "b", None), (2, "b", 3), (5000000000, "big", 2), (None, "new", 1)]
    for rows in [
        project.sql("SELECT * FROM t").rows,
        project.rows("public.t"),
        spark.rows(project, "public.t"),
    ]:
        assert sorted((tuple(it.values()) for it in rows), key=str) == wanted
    table = project.table("public.t")
    assert (table.format_version, table.properties["history.expire.min-snapshots-to-keep"]) == (
        3,
        "7",
    )

    project.run("CREATE TABLE own AS SELECT 1 AS n")
    for sql, cause in [
        ("t DROP COLUMN id", "partitioned"),
        ('t ADD COLUMN "A" INT', "a column `a` already"),
        ("t ADD COLUMN c INT NOT NULL", "NOT NULL"),
        ("t ALTER id TYPE INT", "can't change"),
        ("t SET (format_version = 2)", "lowered"),
        ("t SET (keep_snapshot = 2)", "keep_snapshots"),
        ("own ADD COLUMN c INT", "the pipeline p"),
        ("t ADD COLUMN v VARIANT", "VARIANT"),
        ("own SET TBLPROPERTIES ('freshet.stamp.p' = '')", "can't be changed"),
    ]:
        assert cause in project.sql(f"ALTER TABLE {sql}", code=2).err, sql
    project.sql(
        "ALTER TABLE t SET TBLPROPERTIES ('a.b' = 1, c = 'd'); ALTER TABLE t UNSET TBLPROPERTIES ('c')"
    )
    assert [project.table("public.t").properties.get(it) for it in ["a.b", "c"]] == ["1", None]


def test_a_table_is_read_as_it_was(three: Served) -> None:
    three.sql("""ALTER TABLE t CREATE TAG first; DELETE FROM t WHERE id = 1;
        ALTER TABLE t RENAME n TO m; ALTER TABLE t ADD day DATE; ALTER TABLE t SET PARTITIONED BY (month(day));
        INSERT INTO t VALUES (4, 0, '2026-03-09')""")  # fmt: skip
    first, second, _ = three.sql('SELECT * FROM "t$snapshots"')
    assert three.project.table("public.t").refs()["first"].snapshot_id == first["snapshot_id"]
    assert (second["operation"], second["parent_id"]) == ("delete", first["snapshot_id"])
    three.sql(f"ALTER TABLE t CREATE TAG second FOR VERSION AS OF {second['snapshot_id']}")
    for clause, total in [
        ("t FOR VERSION AS OF 'first'", 6),
        ("lake.public.t VERSION AS OF 'second'", 5),
        (f"public.t FOR VERSION AS OF {first['snapshot_id']}", 6),
        (f"t FOR TIMESTAMP AS OF TIMESTAMP '{second['committed_at']}'", 5),
    ]:
        assert three.value(f"SELECT sum(t.id) FROM {clause} WHERE n >= 0") == total, clause
    gone = "SELECT old.id FROM t FOR VERSION AS OF 'first' old LEFT ANTI JOIN t ON old.id = t.id"
    assert three.value(gone) == 1

    partitions = three.sql(
        'SELECT "partition", record_count, delete_record_count FROM "t$partitions"'
    )
    assert [tuple(it.values()) for it in partitions] == [("", 3, 1), ("day_month=2026-03", 1, 0)]
    files = {it["file_path"] for it in three.sql('SELECT * FROM "t$files"')}
    tasks = three.project.table("public.t").scan().plan_files()
    assert files == {it.file_path for task in tasks for it in [task.file, *task.delete_files]}
    three.sql("ALTER TABLE t DROP TAG second")
    assert [it["name"] for it in three.sql('SELECT * FROM "t$refs"')] == ["first", "main"]
    for clause, cause in [
        ("t FOR VERSION AS OF 'frist'", "`first`"),
        ("t FOR VERSION AS OF 12", "no snapshot 12"),
        ("t FOR TIMESTAMP AS OF '1h'", "its history begins at"),
        ('"t$file"', "`files`"),
    ]:
        assert cause in three.refusal(f"SELECT * FROM {clause}"), clause


SLOW = "(SELECT max(value) - 29999999 AS id FROM generate_series(1, 30000000) WHERE value % 3 = 0)"


@pytest.mark.parametrize(
    ("slow", "quick", "wanted"),
    [
        (
            f"INSERT OVERWRITE t SELECT * FROM t UNION ALL SELECT * FROM {SLOW}",
            "INSERT INTO t VALUES (2)",
            [1, 2],
        ),
        (
            f"MERGE INTO t USING {SLOW} x ON t.id = x.id WHEN NOT MATCHED THEN INSERT *",
            "INSERT OVERWRITE t VALUES (1)",
            [1],
        ),
    ],
    ids=["overwrite", "merge"],
)
def test_a_statement_that_is_overtaken_is_computed_again(
    server: Served, slow: str, quick: str, wanted: list[int]
) -> None:
    server.sql("CREATE TABLE t (id BIGINT)")
    with ThreadPoolExecutor() as pool, server.postgres() as connection:
        done = pool.submit(connection.execute, slow)
        until(lambda: done.done() or server.metrics()["freshet_queries_running"])
        server.sql(quick)
        done.result()
    assert server.project.column("public.t", "id") == wanted


def test_a_pipelines_rollback_respects_tags_and_alterations(server: Served) -> None:
    server.sql(
        "CREATE TABLE t (id BIGINT, n BIGINT) WITH (keep_snapshots = 1, keep_snapshots_for = '1ms')"
    )
    server.feed(range(1))
    server.deploy(f"{EVENTS} INSERT INTO t (id) SELECT id FROM events")
    server.until(rows_written=1)
    server.sql("ALTER PIPELINE p SAVEPOINT s")
    server.feed(range(1, 2))
    server.until(rows_written=2)
    server.sql(
        "STOP PIPELINE p; ALTER TABLE t CREATE TAG two; ALTER PIPELINE p ROLLBACK TO SAVEPOINT s"
    )
    server.sql("ALTER TABLE t DROP COLUMN n")
    assert "altered since" in server.refusal("ALTER PIPELINE p ROLLBACK TO SAVEPOINT s", 409)
    server.sql("ALTER PIPELINE p DROP SAVEPOINT s" + "; INSERT INTO t VALUES (9)" * 6)
    assert server.value("SELECT count(*) FROM t FOR VERSION AS OF 'two'") == 2
    kept = server.value('SELECT count(*) FROM "t$snapshots"')
    server.sql("ALTER TABLE t DROP TAG two")
    assert server.value('SELECT count(*) FROM "t$snapshots"') == kept - 1 < 5
    assert server.project.column("public.t", "id") == [0] + [9] * 6
