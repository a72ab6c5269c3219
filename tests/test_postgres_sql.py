"""Postgres's tables in queries and as targets, and signing in."""

import os
import random
import shutil
import subprocess
import time
from contextlib import closing
from urllib.parse import quote

import pytest

from harness import Project, jsonl
from postgres import OWNER, PASSWORD, Database, Proxy, Server, on_15, on_18

ORDERS = """CREATE TABLE orders (id int PRIMARY KEY, customer text, total numeric(8, 2), day date);
    INSERT INTO orders SELECT n, 'c' || n % 3, n, '2026-01-01'::date + n FROM generate_series(1, 9) AS n"""


@on_15
def test_a_scan_fetches_only_the_rows_and_columns_it_needs(db: Database, project: Project) -> None:
    db.sql("""CREATE TABLE t AS SELECT n::int8 AS id, n % 2 = 0 AS even, 'k' || n % 10 AS kind,
        '2026-01-01'::date + n AS day, repeat('x', 1000) AS wide FROM generate_series(1, 20000) AS n;
        CREATE VIEW few AS SELECT id FROM t WHERE id < 3""")
    with closing(Proxy(db.server)) as proxy:
        for condition in [
            "id BETWEEN 5 AND 9",
            "id IN (1, 2, 3, 4, 5) OR day > DATE '2080-10-01'",
            "kind = 'k3' AND id < 99 AND NOT even AND md5(kind) <> ''",
            "kind IS NULL OR kind = 'it''s'",
        ]:
            query = f"SELECT count(*) AS n, min(wide) AS w FROM shop.public.t WHERE {condition}"
            proxy.received = 0
            (row,) = project.batch(db.connection(port=proxy.port) + query).rows
            assert row["n"] == db.value(query.replace("shop.", "")) and proxy.received < 200_000
        proxy.received = 0
        rows = project.batch(
            db.connection(port=proxy.port) + "SELECT sum(id) AS s FROM shop.public.t"
        )
        assert rows.rows == [{"s": 200_010_000}] and proxy.received < 1_000_000
    shown = project.batch(
        db.connection() + "SHOW TABLES; SELECT count(*) AS n FROM shop.public.few"
    )
    assert shown.rows[0]["name"] == "shop.public.few" and shown.rows[-1] == {"n": 2}
    assert "`few`" in project.batch(db.connection() + "SELECT * FROM shop.public.fex", code=2).err


def test_a_table_changes_under_any_query(db: Database, project: Project) -> None:
    script = db.script("""
        CREATE TABLE big (id BIGINT PRIMARY KEY, total DOUBLE, half AS (total / 2))
            WITH (connection = 'shop', table = 'orders');
        CREATE TABLE lake.n.big AS SELECT * FROM big WHERE total > 5;
        CREATE TABLE lake.n.all AS SELECT * FROM shop.public.orders;
        CREATE TABLE lake.n.log AS SELECT _op, id, total FROM changes(shop.public.orders);
        CREATE TABLE lake.n.spend AS SELECT customer, sum(total) FROM shop.public.orders GROUP BY 1;""")
    db.sql(ORDERS)
    db.catch_up(script)
    db.sql("""UPDATE orders SET total = 1 WHERE id = 9; UPDATE orders SET total = 2 WHERE id = 9;
        DELETE FROM orders WHERE customer = 'c1'; ALTER TABLE orders ADD COLUMN later int DEFAULT 1;
        INSERT INTO orders VALUES (10, NULL, 10)""")
    db.catch_up(script, "--parallelism", 3)
    for table, query in [
        ("big", "SELECT id, total::float8, total::float8 / 2 AS half FROM orders WHERE total > 5"),
        ("all", "SELECT id, customer, total, day FROM orders"),
    ]:
        assert not db.difference("", query, f"n.{table}")
    spend = sorted((tuple(row.values()) for row in project.rows("n.spend")), key=str)
    assert spend == sorted(db.sql("SELECT customer, sum(total) FROM orders GROUP BY 1"), key=str)
    log = [(row["_op"], row["total"]) for row in project.rows("n.log") if row["id"] == 9]
    assert sorted(log) == [
        ("delete", 1),
        ("delete", 9),
        ("insert", 1),
        ("insert", 2),
        ("insert", 9),
    ]
    assert len(db.slots()) == 1


@on_18
def test_a_query_says_when_its_column_is_gone(db: Database, project: Project) -> None:
    db.sql(ORDERS)
    with project.start(db.script("SELECT sum(total) AS s FROM shop.public.orders")) as running:
        running.until(lambda: {"_op": "insert", "s": 45} in running.rows())
        db.sql("ALTER TABLE orders DROP COLUMN total")
        assert running.wait().code == 1 and "no column `total`" in running.err.read_text()


@on_15
def test_the_sink_takes_every_change_once(
    db: Database, project: Project, pytestconfig: pytest.Config
) -> None:
    rng, rows = random.Random(pytestconfig.getoption("seed")), []
    script = db.script("""
        CREATE TABLE t (id BIGINT, k INT) WITH (path = 'in.json', follow = true);
        CREATE TABLE shop.out.copy AS SELECT * FROM t;
        CREATE TABLE shop.out.keyed AS SELECT k, count(*) AS n FROM t GROUP BY k HAVING count(*) % 3 > 0;
        CREATE TABLE shop.out.unkeyed AS SELECT count(*) % 4 AS n FROM t GROUP BY k;""")

    def add() -> None:
        new = [{"id": len(rows) + n, "k": rng.choice([None, *range(9)])} for n in range(20)]
        rows.extend(new)
        project.append("in.json", jsonl(new))

    add()
    began = time.monotonic()
    db.catch_up(script)
    cycle = time.monotonic() - began
    for _ in range(pytestconfig.getoption("kills") // 2):
        with project.start(script, "--parallelism", rng.randint(1, 3)) as running:
            for _ in range(rng.randint(1, 8)):
                add()
                time.sleep(rng.random() * cycle / 2)
            assert running.process.poll() is None, running.err.read_text()
    add()
    db.catch_up(script)
    assert db.sql("SELECT * FROM out.copy ORDER BY id") == [tuple(it.values()) for it in rows]
    for table, query in [
        ("keyed", "SELECT k, count(*) FROM out.copy GROUP BY k HAVING count(*) % 3 > 0"),
        ("unkeyed", "SELECT count(*) % 4 FROM out.copy GROUP BY k"),
    ]:
        assert sorted(db.sql(f"TABLE out.{table}"), key=str) == sorted(db.sql(query), key=str)
    db.catch_up(script, "--reset")
    assert db.value("SELECT count(*) FROM out.copy") == len(rows)


@on_15
def test_a_batch_writes_values_as_they_are(db: Database, project: Project) -> None:
    db.sql("CREATE DOMAIN inner_domain AS varchar(3); CREATE DOMAIN outer_domain AS inner_domain")
    db.sql(
        "CREATE TABLE t (id serial, short outer_domain, ip inet, tags text[], doc jsonb, raw bytea)"
    )
    values = """'a"\\', '192.0.2.1', ['x"\\', NULL, 'NULL'], '{"a": 1}', X'00ff'"""
    insert = db.connection() + "INSERT INTO shop.public.t (short, ip, tags, doc, raw) VALUES "
    project.batch(insert + f"({values})")
    assert db.sql("SELECT id, short, host(ip), tags, doc, raw FROM t") == [
        (1, 'a"\\', "192.0.2.1", ['x"\\', None, "NULL"], {"a": 1}, b"\x00\xff")
    ]
    assert "too long" in project.batch(insert + "('long', NULL, NULL, NULL, NULL)", code=1).err
    create = """CREATE TABLE shop.public."a;b" AS SELECT {'x': [1]} AS s, INTERVAL '1 day' AS i,
        TIMESTAMPTZ '2026-03-09 10:00:00+02' AS at, 1.50 AS d"""
    project.batch(db.connection() + create)
    assert db.sql("""SELECT s, i::text, at = '2026-03-09 08:00Z', d::text FROM "a;b" """) == [
        ({"x": [1]}, "1 day", True, "1.50")
    ]
    assert "exists" in project.batch(db.connection() + create, code=2).err
    missing = db.connection("database = 'nowhere'") + create
    assert "does not exist" in project.batch(missing, code=1).err


def test_tls_is_checked_as_libpq_checks_it(project: Project) -> None:
    def openssl(arguments: str) -> None:
        subprocess.run(
            ["openssl", *arguments.split()], cwd=project.dir, check=True, capture_output=True
        )

    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for name in ["ca", "other"]:
        openssl(f"req -x509 {new_key} -subj /CN={name} -keyout {name}.key -out {name}.pem")
    openssl(f"req {new_key} -subj /CN=server -keyout server.key -out server.csr")
    project.write("names", "subjectAltName = DNS:localhost")
    openssl("x509 -req -in server.csr -CA ca.pem -CAkey ca.key -extfile names -out server.crt")
    with Server.started(15) as server, server.database(project) as db:

        def is_encrypted(host: str, parameters: str) -> bool | str:
            project.env["URL"] = (
                f"postgresql://{db.name}:{quote(PASSWORD, safe='')}@{host}:{server.port}?{parameters}"
            )
            script = """CREATE CONNECTION shop TYPE postgres WITH (url = '${URL}');
                SELECT ssl FROM shop.public.own"""
            project.write("p.sql", script)
            done = project.freshet("sql", "p.sql", "--format", "json", code=None)
            assert "wörd" not in done.err and "w%C3" not in done.err
            return bool(done.rows[0]["ssl"]) if done.code == 0 else " ".join(done.err.split())

        db.sql("CREATE VIEW own AS SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
        assert is_encrypted("localhost", "") is False
        assert "asks for TLS" in str(is_encrypted("localhost", "sslmode=require"))
        for name in ["server.crt", "server.key"]:
            shutil.chown(
                shutil.copy(project.dir / name, server.folder / "data"), OWNER, os.getgid()
            )
        server.admin("ALTER SYSTEM SET ssl = on")
        server.control("restart")
        for host, parameters, expected in [
            ("localhost", "sslmode=disable", False),
            ("localhost", "sslmode=allow", False),
            ("localhost", "", True),
            ("localhost", "sslmode=require&channel_binding=require", True),
            ("127.0.0.1", "sslmode=verify-ca&sslrootcert=ca.pem", True),
            ("localhost", "sslmode=verify-full&sslrootcert=ca.pem", True),
        ]:
            assert is_encrypted(host, parameters) is expected, parameters
        for host, parameters, cause in [
            ("127.0.0.1", "sslmode=verify-full&sslrootcert=ca.pem", "not valid for name"),
            ("localhost", "sslmode=require&sslrootcert=other.pem", "UnknownIssuer"),
            ("localhost", "sslmode=verify-full", "UnknownIssuer"),
            ("localhost", "sslmode=disable&channel_binding=require", "channel_binding"),
            ("localhost", "password=wrong", "authentication failed"),
        ]:
            assert cause in str(is_encrypted(host, parameters)).replace("│ ", ""), parameters
