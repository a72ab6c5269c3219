"""What the API tells of a server at work: live previews, and the `system` tables by their routes."""

import json
from collections.abc import Iterator

from harness import until
from served import EVENTS, Served
from users import member


def previewed(server: Served, sql: str, **more: object) -> Iterator[tuple[str, object]]:
    with server.send("POST /preview/live", {"sql": sql, **more}, stream=True) as response:
        assert response.ok, response.text
        name = ""
        for line in response.iter_lines(1, decode_unicode=True):
            if line.startswith("event: "):
                name = line[7:]
            elif line.startswith("data: "):
                yield name, json.loads(line[6:])


def test_a_live_preview_follows_a_stream_and_leaves_no_trace(server: Served) -> None:
    server.sql("CREATE STREAM s (n INT); INSERT INTO s VALUES (1)")
    events = previewed(server, "CREATE TABLE out AS SELECT n * 2 AS n FROM s", limit=2)
    assert next(events) == (
        "columns",
        {"columns": [{"name": "n", "type": "BIGINT"}], "is_updating": False},
    )
    assert next(events) == ("rows", [{"n": 2}])
    server.produce("s", '{"n": "bad"}\n{"n": 2}')
    assert list(events) == [("rows", [{"n": 4}]), ("end", {})]
    assert not server.sql("SELECT * FROM system.cursors") + server.sql(
        "SELECT * FROM system.table_health"
    )


def test_a_graph_has_each_step_with_its_counts_and_rows(server: Served) -> None:
    server.feed(range(100))
    server.deploy(
        f"{EVENTS} CREATE TABLE sums AS SELECT n, sum(id) AS total FROM events WHERE n < 2 GROUP BY n"
    )
    server.until(rows_read=100)
    graph = server.call("GET /system/graph?pipeline=p")["rows"]
    assert [it["inputs"] for it in graph] == ["", *(it["id"] for it in graph[:-1])]
    steps = {it["label"].split()[0]: it for it in graph}
    assert [steps[it]["rows"] for it in ("Read", "Filter", "Aggregate")] == [100, 20, 2]
    assert sorted(json.loads(steps["Aggregate"]["sample"])["rows"]) == [
        ["0", "450", "insert"],
        ["1", "460", "insert"],
    ]
    assert server.call("GET /system/graph?pipeline=q")["rows"] == []
    assert "no column" in server.call("GET /system/graph?pipline=p", status=400)["detail"]


def test_max_rows_ends_a_query(server: Served) -> None:
    asked = {"sql": "SELECT value FROM range(100000000000000)", "max_rows": 3}
    assert len(server.call("POST /sql", asked)["rows"]) == 3


def test_samples_and_plans_are_only_for_those_who_may_watch(admin: Served) -> None:
    admin.sql(
        "CREATE STREAM s (word VARCHAR); INSERT INTO s VALUES ('planted'); CREATE PIPELINE p AS CREATE TABLE t AS SELECT * FROM s"
    )
    admin.sql("SELECT * FROM s WHERE word = 'planted'")
    watcher, other = (
        member(admin, "ann", "MONITOR ON PIPELINE p", "MONITOR ON SYSTEM"),
        member(admin, "bo", "SELECT ON s"),
    )
    for table in "graph", "query_plans":
        until(lambda table=table: "planted" in watcher.send(f"GET /system/{table}").text)
    for table in "graph", "query_plans", "source_partitions", "pipeline_trends":
        assert other.call(f"GET /system/{table}")["rows"] == []


def test_lake_tables_are_those_of_table_health(server: Served) -> None:
    server.sql(
        "CREATE TABLE a AS SELECT 1 AS n; CREATE TABLE b AS SELECT 1 AS n; SELECT * FROM system.lake_tables; DROP TABLE b"
    )
    assert server.sql("SELECT table_name, rows FROM system.lake_tables") == [
        {"table_name": "lake.public.a", "rows": 1}
    ]
