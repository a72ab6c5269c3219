"""Pipelines and queries on a cluster's workers."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest

from cluster import Cluster, said
from harness import jsonl, until
from machine import children
from served import Served
from test_cases import DECLARED, cases, events
from test_cluster import COPY, SUMS
from test_tpch import KEYS, QUERIES
from users import IAM, bearing, login, member

NODE = {"controller.scheduler": "node", "worker.task-slots": 2}
WRITES = {
    "windows": """SELECT n, window_start, count(*) AS rows FROM tumble(bids, ts, INTERVAL '10 seconds')
        GROUP BY n, window_start, window_end""",
    "top": """SELECT n, id FROM (SELECT *, row_number() OVER (PARTITION BY n ORDER BY id DESC) AS r
        FROM bids) WHERE r <= 2""",
    "pairs": "SELECT a.id, b.note FROM bids a JOIN bids b ON a.id = b.id + 1",
}

# What DataFusion's encoding of plans loses, and last one that it doesn't.
MISREAD = [
    "SELECT id, sum(n) FILTER (WHERE ok) OVER (PARTITION BY kind) AS s FROM events",
    "SELECT id, lag(n) IGNORE NULLS OVER (PARTITION BY kind ORDER BY id) AS a FROM events",
    """SELECT id, lag(n) OVER (PARTITION BY kind ORDER BY id) AS a,
        lag(n) OVER (PARTITION BY kind ORDER BY id DESC) AS b FROM events""",
    "SELECT kind, first_value(n ORDER BY id) AS a, first_value(n ORDER BY id DESC) AS b FROM events GROUP BY 1",
    "SELECT kind, array_agg(n ORDER BY id DESC) AS a, string_agg(doc, '' ORDER BY id) AS b FROM events GROUP BY 1",
    "SELECT count(*) AS n FROM (SELECT DISTINCT * FROM (SELECT a.id FROM events a JOIN events b USING (id) LIMIT 10))",
    "SELECT count(*) AS n FROM events a JOIN events b USING (n)",
    "SELECT count(*) AS n FROM events WHERE id NOT IN (SELECT n FROM events)",
    "SELECT kind, count(*) AS n FROM events GROUP BY 1",
]


@pytest.mark.parametrize("has_tls", [False, True])
def test_one_pipeline_on_several_workers_gives_the_batch_answer(
    cluster: Cluster, has_tls: bool
) -> None:
    cluster.settings |= NODE
    if has_tls:
        cluster.secure()
    [server], _ = cluster.add("serve"), cluster.add("worker", 3)
    folder = cluster.project.dir / "shared/files"
    for nth in range(5):
        rows = (
            {"id": i, "n": i % 7, "t": i * 10, "note": f"a note of some length: {i}"}
            for i in range(nth, 6000, 5)
        )
        cluster.project.write(f"shared/files/bids/{nth}.json", jsonl(rows) + "broken\n")
    bids = f"""CREATE TABLE bids (id BIGINT, n BIGINT, t BIGINT, note VARCHAR,
        ts TIMESTAMP GENERATED ALWAYS AS (to_timestamp_millis(t)), WATERMARK FOR ts AS ts)
        WITH (path = '{folder}/bids/*.json', on_error = '%s');"""
    writes = "".join(f"CREATE TABLE {name} AS {query};" for name, query in WRITES.items())
    # Only one process can write files.
    writes += f"""CREATE TABLE out (id BIGINT) WITH (path = '{folder}/out', format = 'json');
        INSERT INTO out SELECT id FROM bids"""
    server.deploy(bids % "quarantine" + writes, parallelism=6)
    server.until(state="finished", rows_read=6005, rows_rejected=5, rows_late=0, restarts=0)
    server.sql(bids % "skip")
    for name, query in WRITES.items():
        assert Counter(map(str, server.sql(f"SELECT * FROM {name}"))) == Counter(
            map(str, server.sql(query))
        )
    assert duckdb.sql(
        f"SELECT count(*), count(DISTINCT id) FROM '{folder}/out/*.json'"
    ).fetchall() == [(6000, 6000)]
    server.deploy(bids % "fail" + "CREATE TABLE other AS SELECT id FROM bids", "q", parallelism=4)
    until(lambda: ".json:1201" in str(server.status("q")["error"]), "the cause, and not its echo")


def test_a_pipeline_is_rescaled_and_outlasts_its_workers(cluster: Cluster) -> None:
    cluster.settings |= NODE
    [server] = cluster.add("serve")
    server.deploy(f"{cluster.events()} {COPY}; {SUMS}", parallelism=3)
    until(lambda: "waits for 3 slots" in str(server.status()["error"]))
    cluster.add("worker", 4)
    fed = 0

    def goes_on(hosts: int) -> list[Served]:
        nonlocal fed
        for name in "abc":
            cluster.feed(range(fed, fed := fed + 10), name)
        cluster.until_ids("copy", fed)
        until(lambda: [it["rows"] for it in cluster.rows("sums")] == [fed // 10] * 10)
        until(lambda: len(cluster.hosts(server)) == hosts)
        return cluster.hosts(server)

    hosts, restarts = goes_on(2), server.until(parallelism=4)["restarts"]
    until(
        lambda: (
            server.value("SELECT count(*) FROM system.source_partitions WHERE lag_bytes = 0") == 3
        )
    )
    assert hosts[1].stop() == 0
    hosts = goes_on(2)
    assert server.status()["restarts"] == restarts, "draining is no failure"
    hosts[0].stop(signal.SIGKILL)
    goes_on(2)
    server.call("POST /pipelines/p/rescale", {"parallelism": 1})
    goes_on(1)
    until(lambda: server.value("SELECT count(*) FROM system.graph WHERE pipeline = 'p'"))
    server.sql("DROP PIPELINE p")
    assert server.value("SELECT sum(slots_used) FROM system.workers") == 0


def test_the_leader_starts_processes_that_end_with_their_run(cluster: Cluster) -> None:
    cluster.settings |= {"controller.scheduler": "process", "worker.task-slots": 1}
    [server] = cluster.add("serve")
    server.sql("CREATE STREAM events (id BIGINT, n BIGINT) WITH (partitions = 3)")
    server.sql("CREATE STREAM passed (id BIGINT, n BIGINT) WITH (partitions = 2)")
    server.deploy("INSERT INTO passed SELECT * FROM events", parallelism=2)

    for end in (30, 60):
        for i in range(end - 30, end, 10):
            server.produce("events", jsonl({"id": id, "n": 0} for id in range(i, i + 10)))
        server.until(rows_written=end)
        assert [it["id"] for it in server.sql("SELECT id FROM passed ORDER BY id")] == list(
            range(end)
        )
        if end == 30:
            assert server.value("SELECT count(*) FROM system.workers WHERE pipelines = 'p'") == 2
            os.kill(children(server.process.pid)[0], signal.SIGKILL)
    server.sql("ALTER PIPELINE p STOP")
    until(lambda: server.value("SELECT count(*) FROM system.workers WHERE state = 'alive'") == 1)


def is_spread(server: Served) -> bool:
    plans = "system.query_plans p JOIN system.queries q ON p.id = q.id WHERE q.state = 'finished'"
    return str(
        server.value(f"SELECT plan FROM {plans} ORDER BY started_at DESC LIMIT 1")
    ).startswith("On up to")


def test_tpch_on_three_workers_gives_one_servers_answers(cluster: Cluster) -> None:
    folder, scale = (
        cluster.project.dir / "shared/files",
        os.environ.get("FRESHET_TPCH_SCALE", "0.003"),
    )
    subprocess.run(
        [Path(sys.executable).parent / "tpchgen-cli", "parquet", "-s", scale, "-o", folder],
        check=True,
    )
    cluster.settings |= {
        "query.use-cache": "false",
        "query.bytes-per-worker": "0B",
        "maintenance.enabled": "false",
    }
    [server] = cluster.add("serve")
    for table in KEYS:
        server.sql(f"CREATE TABLE {table} AS SELECT * FROM '{folder}/{table}.parquet'")
    server.sql("DELETE FROM lineitem WHERE l_orderkey % 997 = 1")
    answers = [sorted(map(str, server.sql(it))) for it in QUERIES]
    workers = cluster.add("worker", 3)
    until(
        lambda: (
            server.sql(QUERIES[0])
            and "up to 3" in str(server.sql("SELECT * FROM system.query_plans"))
        )
    )
    spread = 0
    for query, answer in zip(QUERIES, answers, strict=True):
        assert sorted(map(str, server.sql(query))) == answer, query
        spread += is_spread(server)
    assert spread == len(QUERIES)
    assert (
        "overflow"
        in server.refusal(
            "SELECT l_linenumber, max(l_orderkey * 9223372036854775807) FROM lineitem GROUP BY 1",
            422,
        ).lower()
    )

    with ThreadPoolExecutor(2) as pool:
        again = pool.map(lambda it: sorted(map(str, server.sql(it))), QUERIES[:10])
        assert next(again) == answers[0]
        workers[1].stop(signal.SIGKILL)
        assert list(again) == answers[1:10]
    assert said(server, "has lost a worker")


def test_policies_hold_on_workers(cluster: Cluster) -> None:
    cluster.settings |= IAM | {"query.bytes-per-worker": "0B", "query.use-cache": "false"}
    _, [server] = cluster.add("worker", 2), cluster.add("serve")
    admin = bearing(server, login(server, "admin")["access_token"])
    admin.sql(
        "CREATE TABLE t AS SELECT value AS id, value % 3 AS n, 'card' AS card FROM range(9000)"
    )
    ann = member(admin, "ann", "SELECT ON t")
    admin.sql(
        "CREATE POLICY p ON t TO ann USING (n = 1); CREATE MASK m ON t (card) TO ann USING ('*')"
    )
    query = "SELECT card, count(*) AS rows, min(10 / n) AS safe FROM t GROUP BY card"
    assert ann.sql(query) == [{"card": "*", "rows": 3000, "safe": 10}]
    for clause, count in (
        ("OFFSET 10", 8990),
        (f"LIMIT {2**32 + 5}", 9000),
        (f"LIMIT 5 OFFSET {2**32}", 0),
    ):
        rows = admin.sql(f"SELECT id FROM (SELECT id FROM t WHERE n < 3 {clause}) GROUP BY id")
        assert len(rows) == count, "limits past 32 bits"
        assert is_spread(admin) == ("LIMIT" not in clause)
    assert admin.value("SELECT count(DISTINCT id) FROM t") == 9000
    assert is_spread(admin)


def test_the_sql_cases_give_one_servers_answers(cluster: Cluster) -> None:
    cluster.settings |= {"query.bytes-per-worker": "0B", "query.use-cache": "false"}
    [server], file = (
        cluster.add("serve"),
        cluster.project.write("shared/files/in.json", jsonl(events())),
    )
    server.sql(f"""CREATE TABLE raw ({DECLARED}) WITH (path = '{file}');
        CREATE TABLE events AS SELECT * FROM raw WHERE id % 2 = 0;
        INSERT INTO events SELECT * FROM raw WHERE id % 2 = 1""")
    queries = [it.values[0] for it in cases("*.sql") + cases("updating/*.sql")] + MISREAD

    def answer(query: str) -> Counter[str]:
        response = server.send("POST /sql", {"sql": query})
        body = json.loads(response.text, parse_float=lambda it: f"{float(it):.9g}")
        return Counter(map(str, body["rows"] if response.ok else [body["detail"]]))

    alone, spread = list(map(answer, queries)), 0
    cluster.add("worker", 2)
    until(lambda: answer(queries[-1]) and is_spread(server))
    for query, expected in zip(queries, alone, strict=True):
        assert answer(query) == expected, query
        spread += is_spread(server)
    assert spread > len(queries) / 3
