"""SQL that an earlier release stored goes on meaning what it did, though it would be refused as new."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

import pytest

from harness import Project, until
from served import Served, serving
from users import administering, member

# Each is `a + 1`, and takes the place of PLAIN in the database.
PLAIN = "(a + 1 + 0)"
REFUSED = {
    "strftime": "(a + (length(to_char(DATE '2026-01-01', 'yy')) - 1) + 0)",
    "MySQL would run it": "(a /*! + 1 */ + 0)",
}


@contextmanager
def edited(server: Served) -> Iterator[sqlite3.Connection]:
    assert server.stop() == 0
    with closing(sqlite3.connect(server.project.dir / ".freshet/freshet.db")) as db, db:
        yield db
    server.start()


@pytest.mark.parametrize("says", REFUSED)
def test_stored_sql_that_is_now_refused_still_runs(project: Project, says: str) -> None:
    with administering(project) as admin:
        ann = member(admin, "ann", "SELECT ON s")
        admin.sql(f"""CREATE STREAM s (a BIGINT); CREATE STREAM sums (n BIGINT);
            CREATE VIEW v AS SELECT {PLAIN} AS n FROM s;
            CREATE FUNCTION f(a BIGINT) RETURNS BIGINT LANGUAGE sql AS $$ {PLAIN} $$;
            CREATE MATERIALIZED VIEW m AS SELECT {PLAIN} AS n FROM s;
            CREATE POLICY one ON s TO ann USING ({PLAIN} = 2);
            CREATE JOB j AS INSERT INTO sums SELECT 100 * {PLAIN} FROM s;
            CREATE PIPELINE p AS INSERT INTO sums SELECT {PLAIN} + n FROM (SELECT n AS a, n FROM v)""")
        for new in [
            "CREATE VIEW w AS SELECT {} FROM s",
            "CREATE POLICY q ON s TO ann USING ({} = 2)",
        ]:
            assert says in admin.refusal(new.format(REFUSED[says]))
        admin.sql("ALTER PIPELINE p STOP")

        with edited(admin) as db:
            for place in [
                "definitions.sql",
                "versions.sql",
                "versions.uses",
                "jobs.sql",
                "access.body",
            ]:
                table, column = place.split(".")
                change = f"UPDATE {table} SET {column} = replace({column}, :old, :new) WHERE instr({column}, :old)"
                assert db.execute(change, {"old": PLAIN, "new": REFUSED[says]}).rowcount, place
        ann.ports = admin.ports

        admin.sql("INSERT INTO s VALUES (1), (2); ALTER PIPELINE p START; ALTER JOB j RUN")
        assert admin.value("SELECT sum(n) FROM v") == admin.value("SELECT sum(f(a)) FROM s") == 5
        assert ann.sql("SELECT a FROM s") == [{"a": 1}]
        until(lambda: admin.value("SELECT sum(n) FROM sums") == 5 + 7 + 500)
        until(
            lambda: admin.send("GET /views/m/rows").ok and admin.value("SELECT sum(n) FROM m") == 5
        )
        admin.sql("DROP MATERIALIZED VIEW m; CREATE OR REPLACE VIEW v AS SELECT 1 AS n")


def test_stored_declarations_may_be_past_the_limits_on_size(project: Project) -> None:
    def unused(query: str, n: int) -> str:
        return f"WITH {', '.join(f'c{i} AS ({query})' for i in range(n))} SELECT 1 AS a"

    head = "(x BIGINT) RETURNS BIGINT LANGUAGE sql AS"
    cube = f"SELECT 1 FROM v0 GROUP BY CUBE({', '.join(f'a + {i}' for i in range(17))})"
    views = {
        "v0": "SELECT 1 AS a",
        "v1": unused("SELECT a FROM v0", 45),
        "v2": unused("SELECT a FROM v1", 45),
        "cubed": unused(cube, 1),
        "deep": f"SELECT {'coalesce(' * 14}a{')' * 14} AS a FROM v0",
    }
    functions = {
        "f0": f"greatest({', '.join('x' * 2100)})",
        "f1": f"greatest({', '.join(['f0(x)'] * 100)})",
    }
    stored = [("relation", name, f"CREATE VIEW {name} AS {it}") for name, it in views.items()]
    for name, body in functions.items():
        stored.append(("function", name, f"CREATE FUNCTION {name}{head} $$ {body} $$"))
    with serving(project) as server:
        with edited(server) as db:
            db.executemany("INSERT INTO definitions (kind, name, sql) VALUES (?, ?, ?)", stored)
        assert server.value("SELECT a FROM v2") == server.value("SELECT a FROM cubed") == 1
        assert server.value("SELECT f1(1) AS a") == 1
        assert "16 keys" in server.refusal(f"CREATE VIEW w AS {views['cubed']}")
        assert "repeat more than" in server.refusal(f"CREATE VIEW w AS {views['deep']}")
        assert "2000 uses of views" in server.refusal("CREATE VIEW w AS SELECT a FROM v2")
        assert "200000 expressions" in server.refusal(f"CREATE FUNCTION g{head} $$ f1(x) $$")


def test_a_timeout_ends_the_planning_of_a_view_that_has_grown(project: Project) -> None:
    twice = "CREATE VIEW v{1} AS SELECT a FROM v{0} UNION ALL SELECT a FROM v{0}"
    stored = [(f"v{i + 1}", twice.format(i, i + 1)) for i in range(18)]
    with serving(project) as server:
        server.sql("CREATE VIEW v0 AS SELECT 1 AS a")
        with edited(server) as db:
            insert = "INSERT INTO definitions (kind, name, sql) VALUES ('relation', ?, ?)"
            db.executemany(insert, stored)
        asked = {"sql": "SET timeout = '100ms'; SELECT a FROM v18"}
        assert "timed out" in server.send("POST /sql", asked).json()["detail"]


def test_a_name_in_another_letter_case_is_no_further_use_of_a_view(project: Project) -> None:
    views = (f"CREATE VIEW v{i + 1} AS SELECT userId, itemId FROM v{i}" for i in range(20))
    first = 'CREATE VIEW v0 AS SELECT 1 AS "userId", 2 AS "itemId"'
    last = "SELECT a.userId, b.itemId FROM v20 a, v20 b"
    assert project.sql("; ".join([first, *views, last])).rows == [{"userId": 1, "itemId": 2}]


@pytest.mark.parametrize(
    ("sql", "help"),
    [
        ("CREATE TABLE t (a TIMESTAMP_LTZ(3))", "write `TIMESTAMPTZ`"),
        ("SELECT NULL::timestamp_ltz", "write `TIMESTAMPTZ`"),
        ("SELECT DATE_FORMAT(now(), 'yyyy-MM-dd')", "%Y-%m-%d"),
    ],
)
def test_new_sql_in_flink_s_spelling_is_told_ours(project: Project, sql: str, help: str) -> None:
    assert help in project.sql(sql, code=2).err
