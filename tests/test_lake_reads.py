"""What makes reading lake tables fast and must not make it wrong, and `COPY`."""

import json
import random
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

from conftest import Bucket
from harness import Project
from served import Served
from test_tpch import KEYS, QUERIES


def test_a_filter_skips_pages(project: Project) -> None:
    project.sql("CREATE TABLE t SORTED BY (id) AS SELECT value AS id, md5(value::text) AS s FROM range(300000); OPTIMIZE t")  # fmt: skip

    def scanned(condition: str) -> float:
        plan = project.freshet(
            "sql", "-e", f"EXPLAIN ANALYZE SELECT max(s) FROM t WHERE {condition}"
        ).out
        amount, unit = re.findall(r"bytes_scanned=([\d.]+) ?([KM]?)", plan)[0]
        return float(amount) * {"": 1, "K": 1e3, "M": 1e6}[unit]

    assert scanned("id = 150000") < scanned("id % 2 = 0") / 5
    project.sql("DELETE FROM t WHERE id IN (5, 149999, 150001)")
    rows = project.sql("SELECT id FROM t WHERE id BETWEEN 149998 AND 150002 ORDER BY id").rows
    assert [it["id"] for it in rows] == [149998, 150000, 150002]


def test_a_kept_result_is_never_stale(server: Served) -> None:
    server.sql("CREATE TABLE t AS SELECT 1 AS n; CREATE VIEW v AS SELECT n FROM t")
    query = "SELECT (SELECT sum(n) FROM v) + $1 AS total"
    assert [server.value(query, it) for it in [0, 0, 10]] == [1, 1, 11]
    server.project.table("public.t").append(pa.table({"n": [2]}))
    assert server.value(query, 0) == 3
    server.sql("CREATE OR REPLACE VIEW v AS SELECT -n AS n FROM t")
    assert server.value(query, 0) == -3
    for varying in ["now()", "random()", "(SELECT max(started_at) FROM system.queries)"]:
        assert len({server.value(f"SELECT {varying} FROM t LIMIT 1") for _ in range(2)}) == 2

    for file in (server.project.dir / ".freshet/lake/public/t/data").glob("*.parquet"):
        file.unlink()
    assert server.value(query, 0) == -3
    assert ".parquet" in server.refusal(
        "SET query.use-cache = false; SELECT (SELECT sum(n) FROM v)", 422
    )


def test_the_disk_cache_outlasts_a_process_and_survives_damage(
    project: Project, bucket: Bucket
) -> None:
    bucket.hold(project)
    project.env["FRESHET__CACHE__DATA_SIZE"] = "8MiB"
    for name in "ab":
        project.sql(f"CREATE TABLE {name} AS SELECT md5(value::text) AS s FROM range(300000)")
    query, cache = "SELECT count(DISTINCT s) AS n FROM ", project.dir / ".freshet/cache"
    for name in "abb":
        assert project.sql(query + name).rows == [{"n": 300000}]
        assert 0 < sum(it.stat().st_size for it in cache.iterdir()) <= 8 << 20
    for block in cache.iterdir():
        block.write_bytes(block.read_bytes()[:-9])
    assert project.sql(query + "b").rows == [{"n": 300000}]
    for key in bucket.keys("lake/public/b/data"):
        bucket.client.delete_object(Bucket=bucket.name, Key=key)
    assert project.sql(query + "b").rows == [{"n": 300000}]


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "sub/a.csv.gz", "a.jsonl.zst"])
def test_copy_writes_a_file_that_duckdb_reads(project: Project, name: str) -> None:
    query = """SELECT value AS id, 'a,"' || value AS s FROM range(20000) ORDER BY id DESC"""
    project.sql(f"COPY ({query}) TO '{name}'")
    wanted = [(it, f'a,"{it}') for it in reversed(range(20000))]
    assert duckdb.sql(f"FROM '{project.dir / name}'").fetchall() == wanted
    assert "overwrite" in project.sql(f"COPY (SELECT 1) TO '{name}'", code=2).err
    project.sql(f"COPY (SELECT 1 / (19999 - value) FROM range(20000)) TO '{name}' WITH (overwrite = true)", code=1)  # fmt: skip
    assert duckdb.sql(f"FROM '{project.dir / name}'").fetchall() == wanted


def test_copy_reaches_buckets_but_not_beyond_a_servers_files(
    server: Served, bucket: Bucket
) -> None:
    server.project.sql(f"CREATE TABLE t (id INT); {bucket.connection()} COPY t TO 'x/t.csv' WITH (connection = 'bucket')")  # fmt: skip
    assert bucket.client.get_object(Bucket=bucket.name, Key="x/t.csv")["Body"].read() == b"id\n"
    assert "outside the server's files" in server.refusal("COPY t TO '../t.csv'", 403)


def test_tpch_on_lake_tables_equals_duckdb(project: Project) -> None:
    generator, duck = Path(sys.executable).parent / "tpchgen-cli", duckdb.connect()
    subprocess.run([generator, "parquet", "-s", "0.01", "-o", project.dir], check=True)
    for table in KEYS:
        duck.sql(f"CREATE TABLE {table} AS FROM '{project.dir}/{table}.parquet'")
    project.sql(";".join(f"CREATE TABLE {it} AS SELECT * FROM '{it}.parquet'" for it in KEYS))
    for number, query in enumerate(QUERIES, 1):
        theirs = json.loads(json.dumps(duck.sql(query).fetchall(), default=lambda it: float(it) if isinstance(it, Decimal) else str(it)))  # fmt: skip
        ours = [list(it.values()) for it in project.sql(query).rows]
        assert ours == [pytest.approx(it, abs=1e-5) for it in theirs], number


def joins(rng: random.Random) -> str:
    """Tables of different sizes, joined in any order and way."""

    def source() -> str:
        table = rng.choice("abcd")
        return rng.choice([
            table, table, f"(SELECT * FROM {table} WHERE id < {rng.randrange(9)})",
            f"(SELECT k AS id, min(id) AS k, count(*) AS v FROM {table} GROUP BY k)",
            f"(SELECT k AS id, k, max(v) AS v FROM {table} GROUP BY k HAVING count(*) > 1)",
        ])  # fmt: skip

    count, text = rng.randint(2, 5), f"{source()} t0"
    for nth in range(1, count):
        one, other = (f"t{rng.randrange(nth)}" for _ in range(2))
        key = f"t{nth}.id {rng.choice(['=', '=', '=', 'IS NOT DISTINCT FROM'])} {one}.{rng.choice(['id', 'k'])}"
        more = rng.choice(["", "", f" AND t{nth}.v <= {other}.v", f" AND t{nth}.k = {other}.k", f" AND t{nth}.v = {one}.v + {other}.v"])  # fmt: skip
        text += f" {rng.choice(['', '', '', '', 'LEFT', 'RIGHT', 'FULL'])} JOIN {source()} t{nth} ON {key}{more}"
    own = f"t{rng.randrange(count)}"
    condition = rng.choice([
        "true", f"{own}.k {rng.choice(['', '', 'NOT'])} IN (SELECT id FROM {source()} s)",
        f"{rng.choice(['', 'NOT'])} EXISTS (SELECT 1 FROM {source()} s WHERE s.k = {own}.id AND s.v <> t0.v)",
        f"{own}.v >= (SELECT min(v) FROM d WHERE d.k = t0.id)",
    ])  # fmt: skip
    return f"SELECT count(*) AS n, sum({own}.v) AS total, count(t1.k) AS ks FROM {text} WHERE {condition}"


def test_joins_in_any_order_equal_duckdb(server: Served, pytestconfig: pytest.Config) -> None:
    rng, duck = random.Random(pytestconfig.getoption("seed")), duckdb.connect()
    for name, rows in zip("abcd", [3, 12, 70, 500], strict=True):
        create = f"CREATE TABLE {name} AS SELECT i AS id, nullif(i * 7 % {rows // 4 + 2}, 1) AS k, i % 3 AS v FROM range({rows}) r (i)"  # fmt: skip
        server.sql(create)
        duck.sql(create)
    for query in (joins(rng) for _ in range(30 * pytestconfig.getoption("sequences"))):
        assert [tuple(it.values()) for it in server.sql(query)] == duck.sql(query).fetchall(), query


def test_a_join_too_large_for_memory_sorts_instead(project: Project) -> None:
    project.sql("CREATE TABLE t AS SELECT value AS id, md5(value::text) AS s FROM range(500000)")
    query = "SELECT count(a.s || b.s) AS n FROM t a JOIN t b ON a.s = b.s"
    assert project.sql(query, "--set=query.max-memory=24MiB").rows == [{"n": 500000}]


def test_a_join_with_no_equality_holds_its_smaller_side_or_fails(project: Project) -> None:
    project.sql("""CREATE TABLE t AS SELECT nullif(value, 0) AS id, md5(value::text) AS s FROM range(500000);
        CREATE TABLE few AS SELECT * FROM (VALUES (1), (2), (NULL)) v (id)""")
    small = "--set=query.max-memory=8MiB"
    for rest, wanted in [
        ("WHERE id NOT IN (SELECT id FROM few WHERE id > 0)", 499997),
        ("WHERE id NOT IN (SELECT id FROM few WHERE id > 2)", 500000),
        ("WHERE id NOT IN (SELECT id FROM few)", 0),
        ("WHERE id = 9 OR EXISTS (SELECT 1 FROM few WHERE few.id >= t.id)", 3),
        ("LEFT JOIN few ON few.id >= t.id", 500001),
        ("FULL JOIN few ON few.id >= t.id", 500002),
    ]:
        query = f"SELECT count(s) + count(*) FILTER (WHERE s IS NULL) AS n FROM t {rest}"
        assert project.sql(query, small).rows == [{"n": wanted}], rest
    query = "SELECT count(a.s) FROM t a LEFT JOIN t b ON a.s < b.s"
    assert "query.max-memory" in project.sql(query, small, code=1).err
