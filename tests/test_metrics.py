"""Semantic views: over TPC-H against SQL written by hand for DuckDB, and over tables that are not so tidy."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import duckdb
import pytest

from harness import Project, until
from served import Served, serving
from test_tpch import KEYS, SCALE
from views import bag, rows

SALES = """CREATE SEMANTIC VIEW sales
    TABLES (lineitem, orders, customer, part, partsupp, supplier, home AS nation, origin AS nation, region)
    RELATIONSHIPS (
        lineitem (l_orderkey) REFERENCES orders (o_orderkey), orders (o_custkey) REFERENCES customer (c_custkey),
        customer (c_nationkey) REFERENCES home (n_nationkey), home (n_regionkey) REFERENCES region (r_regionkey),
        lineitem (l_partkey, l_suppkey) REFERENCES partsupp (ps_partkey, ps_suppkey),
        partsupp (ps_partkey) REFERENCES part (p_partkey), partsupp (ps_suppkey) REFERENCES supplier (s_suppkey),
        supplier (s_nationkey) REFERENCES origin (n_nationkey))
    DIMENSIONS (
        region.region AS r_name, customer.segment AS c_mktsegment, orders.year AS extract(year FROM o_orderdate),
        lineitem.mode AS l_shipmode, part.maker AS p_mfgr, origin.origin AS n_name)
    METRICS (
        lineitem.revenue AS sum(l_extendedprice * (1 - l_discount)), lineitem.sold AS sum(l_quantity),
        orders.total AS sum(o_totalprice), orders.order_count AS count(*), orders.buyers AS count(DISTINCT o_custkey),
        customer.balance AS sum(c_acctbal), customer.customers AS count(*), partsupp.stock AS sum(ps_availqty),
        basket AS revenue / order_count, reach AS buyers / customers, turnover AS sold / stock)"""
REVENUE = "sum(l_extendedprice * (1 - l_discount))"
LINES = "lineitem JOIN orders ON l_orderkey = o_orderkey"
HOME = "customer JOIN nation ON c_nationkey = n_nationkey JOIN region ON n_regionkey = r_regionkey"
QUESTIONS = {
    "METRICS revenue, total, balance, stock, basket": f"""SELECT *, r / (SELECT count(*) FROM orders) FROM (SELECT (SELECT {REVENUE} FROM lineitem) r,
        (SELECT sum(o_totalprice) FROM orders), (SELECT sum(c_acctbal) FROM customer), (SELECT sum(ps_availqty) FROM partsupp))""",
    "DIMENSIONS region, segment METRICS revenue, total, balance, basket, reach": f"""
        WITH l AS (SELECT o_custkey, {REVENUE} r FROM {LINES} GROUP BY 1), o AS (SELECT o_custkey, sum(o_totalprice) t, count(*) n FROM orders GROUP BY 1)
        SELECT r_name, c_mktsegment, sum(r), sum(t), sum(c_acctbal), sum(r) / sum(n), count(n) / count(*)
        FROM {HOME} LEFT JOIN l ON l.o_custkey = c_custkey LEFT JOIN o ON o.o_custkey = c_custkey GROUP BY ALL""",
    "DIMENSIONS year METRICS buyers WHERE region = 'ASIA'": f"""SELECT year(o_orderdate), count(DISTINCT o_custkey)
        FROM {HOME} JOIN orders ON o_custkey = c_custkey WHERE r_name = 'ASIA' GROUP BY 1""",
    "DIMENSIONS mode METRICS total, buyers": """SELECT mode, sum(o_totalprice), count(DISTINCT o_custkey)
        FROM orders, (SELECT DISTINCT l_shipmode AS mode FROM lineitem)
        WHERE EXISTS (FROM lineitem WHERE l_orderkey = o_orderkey AND l_shipmode = mode) GROUP BY 1""",
    "DIMENSIONS year METRICS balance": """SELECT y, sum(c_acctbal) FROM customer
        LEFT JOIN (SELECT DISTINCT o_custkey, year(o_orderdate) y FROM orders) ON o_custkey = c_custkey GROUP BY 1""",
    "DIMENSIONS maker, origin METRICS sold, stock, turnover": """
        SELECT p_mfgr, n_name, sum(sold), sum(stock), sum(sold) / sum(stock)
        FROM (SELECT l_partkey p, l_suppkey s, l_quantity sold, NULL stock FROM lineitem UNION ALL SELECT ps_partkey, ps_suppkey, NULL, ps_availqty FROM partsupp)
        JOIN part ON p_partkey = p JOIN supplier ON s_suppkey = s JOIN nation ON s_nationkey = n_nationkey GROUP BY ALL""",
    "METRICS order_count WHERE maker = 'Manufacturer#1' OR segment = 'BUILDING'": """SELECT count(*) FROM orders JOIN customer ON o_custkey = c_custkey
        WHERE c_mktsegment = 'BUILDING' OR o_orderkey IN (SELECT l_orderkey FROM lineitem JOIN part ON l_partkey = p_partkey WHERE p_mfgr = 'Manufacturer#1')""",
    "DIMENSIONS region, year WHERE year < 1994": f"SELECT DISTINCT r_name, year(o_orderdate) y FROM {HOME} JOIN orders ON o_custkey = c_custkey WHERE y < 1994",
}
SHOP = """CREATE STREAM people (id BIGINT, "Town" VARCHAR); CREATE STREAM sales (id BIGINT PRIMARY KEY, buyer BIGINT, amount BIGINT);
    INSERT INTO people VALUES (1, 'a'), (1, 'a'), (2, 'it''s'), (3, 'idle'); INSERT INTO sales VALUES (1, 1, 10), (2, 1, 5), (3, 2, 7), (4, NULL, 1), (5, 9, 2);
    CREATE SEMANTIC VIEW shop TABLES (people, sales) RELATIONSHIPS (sales (buyer) REFERENCES people (id))
        DIMENSIONS (people.town COMMENT 'Where') METRICS (sales.total AS sum(amount), sales.n AS count(*), people.heads AS count(DISTINCT id), mean AS total / n)"""


@pytest.fixture(scope="module")
def tpch(
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[tuple[Served, duckdb.DuckDBPyConnection]]:
    with serving(Project(tmp_path_factory.mktemp("tpch"))) as server:
        folder, peer = server.project.dir / ".freshet/files", duckdb.connect()
        subprocess.run(
            [Path(sys.executable).parent / "tpchgen-cli", "parquet", "-s", SCALE, "-o", folder],
            check=True,
        )
        for table in KEYS:
            server.sql(f"CREATE TABLE {table} AS SELECT * FROM '{table}.parquet'")
            peer.sql(f"CREATE TABLE {table} AS FROM '{folder}/{table}.parquet'")
        server.sql(SALES)
        yield server, peer


def test_metrics_equal_sql_written_by_hand(tpch: tuple[Served, duckdb.DuckDBPyConnection]) -> None:
    server, peer = tpch
    for question, by_hand in QUESTIONS.items():
        with server.postgres() as connection:
            ours = connection.execute(f"SELECT * FROM SEMANTIC_VIEW(sales {question})").fetchall()
        wanted = peer.sql(by_hand).fetchall()
        assert len(ours) == len(wanted) > 0, question
        for own, other in zip(
            *(sorted(it, key=lambda row: str(row[:2])) for it in (ours, wanted)), strict=True
        ):
            assert own == tuple(
                pytest.approx(it, rel=1e-12) if isinstance(it, float) else it for it in other
            ), question


def test_keys_that_repeat_or_are_missing_count_no_row_twice(server: Served) -> None:
    server.sql(SHOP)
    body = {"dimensions": ["town"], "metrics": ["total", "n", "heads", "mean"]}
    assert [
        list(it.values()) for it in server.call("POST /semantic-views/shop/query", body)["rows"]
    ] == [
        ["a", 15, 2, 1, 7.5],
        ["idle", None, 0, 1, None],
        ["it's", 7, 1, 1, 7.0],
        [None, 3, 2, 0, 1.5],
    ]
    body |= {
        "filters": [{"field": "town", "op": "not_in", "value": ["idle"]}],
        "order_by": ["-total"],
        "limit": 1,
    }
    answer = server.call("POST /semantic-views/shop/query", body)
    assert (answer["rows"][0]["town"], answer["truncated"]) == ("a", True)
    hidden = "WITH sales AS (SELECT 1) SELECT shop.total FROM SEMANTIC_VIEW(shop METRICS sales.total WHERE town = $1)"
    assert server.value(hidden, "it's") == 7
    with server.postgres() as connection:
        assert connection.execute(hidden.replace("$1", "%s"), ["a"], prepare=True).fetchall() == [
            (15,)
        ]
    assert server.sql("DESCRIBE SEMANTIC VIEW shop")[0] == {
        "name": "town",
        "role": "dimension",
        "type": "VARCHAR",
        "default": None,
        "comment": "Where",
    }
    server.call("POST /semantic-views/none/query", body, 404)


def test_one_is_kept_current(server: Served) -> None:
    query = "SELECT * FROM SEMANTIC_VIEW(shop DIMENSIONS town METRICS total, heads, mean)"
    server.sql(f"{SHOP}; CREATE MATERIALIZED VIEW kept AS {query}; WAIT FOR kept")
    for change in ["sales VALUES (1, 3, 100)", "people VALUES (9, 'a')", "sales VALUES (4, 2, 1)"]:
        server.sql(f"INSERT INTO {change}")
        wanted = bag(server.sql(query))
        until(lambda it=wanted: bag(rows(server, "kept")) == it)
    assert rows(server, "kept", "town=a") == [{"town": "a", "total": 7, "heads": 2, "mean": 3.5}]
    assert "the pipeline kept uses this semantic view" in server.refusal(
        "DROP SEMANTIC VIEW shop", 409
    )


def test_what_has_no_one_answer_is_refused(server: Served) -> None:
    server.sql(f"""{SHOP}; CREATE SEMANTIC VIEW two TABLES (people, a AS sales, b AS sales, c AS sales)
        RELATIONSHIPS (a (buyer) REFERENCES people (id), a (id) REFERENCES people (id), b (buyer) REFERENCES people (id), c (buyer) REFERENCES people (id))
        DIMENSIONS (people.town, c.amount) METRICS (a.n AS count(*), b.m AS count(*))""")
    ask, create = (
        "SELECT * FROM SEMANTIC_VIEW({})",
        "CREATE SEMANTIC VIEW v TABLES (sales, people) {}",
    )
    for sql, words in [
        (ask.format("two DIMENSIONS town METRICS n"), "more than one way leads from a to people"),
        (ask.format("two DIMENSIONS amount METRICS m"), "no relationship leads from b to c"),
        (ask.format("shop METRICS totl"), "did you mean `total`"),
        (ask.format("shop METRICS total WHERE total > 1"), "after the closing parenthesis"),
        ("SELECT * FROM shop", "FROM SEMANTIC_VIEW(shop"),
        (
            create.format(
                "RELATIONSHIPS (sales (id) REFERENCES people (town)) DIMENSIONS (sales.id)"
            ),
            "of BIGINT to one of VARCHAR",
        ),
        (ask.format("shop"), "no dimension and no metric"),
        (create.format("METRICS (a AS b, b AS a)"), "made of itself"),
        (create.format("METRICS (sales.a AS amount)"), "outside an aggregate"),
        (create.format("METRICS (a AS sum(amount))"), "of no table"),
        (create.format("DIMENSIONS (sales.town)"), "no column `town`"),
        (create.format("DIMENSIONS (sales.id, people.id)"), "declared twice"),
        (
            create.format("RELATIONSHIPS (sales (x) REFERENCES people (id)) DIMENSIONS (sales.id)"),
            "no column `x`",
        ),
    ]:
        assert words in server.refusal(sql), sql
