"""Where tables and columns come from: in `system.lineage`, and as OpenLineage's events."""

import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from openlineage.client import event_v2, facet_v2
from openlineage.client.serde import Serde

from harness import DEADLINE, Project, Row, until
from postgres import Database, on_18
from served import Served, serving
from users import member

TABLES = """CREATE TABLE a AS SELECT 1 AS id, 2 AS x, 3 AS y, [1] AS list, TIMESTAMP '2026-01-01' AS ts;
    CREATE TABLE b AS SELECT 1 AS id, 4 AS z; CREATE VIEW plain AS SELECT id, x + y AS total FROM a;
    CREATE TABLE g (n INT, twice INT GENERATED ALWAYS AS (n * 2)) WITH (path = 'in.csv');
    CREATE TABLE out (id BIGINT NOT NULL, v BIGINT)"""
# Each edge is its target's column, or `*` for the rows; its source; and its relation.
CASES = {
    "INSERT INTO out SELECT id, x * y FROM a WHERE ts < now()": "id a.id identity, v a.x transformation, v a.y transformation, * a.ts filter",
    "INSERT INTO out (v, id) SELECT total, id FROM plain": "id a.id identity, v a.x transformation, v a.y transformation",
    "INSERT INTO out SELECT a.id, sum(z) FROM a JOIN b ON a.x = b.id GROUP BY 1": "id a.id identity, v b.z aggregation, * a.id group_by, * a.x join, * b.id join",
    "INSERT INTO out SELECT id, x FROM a UNION ALL SELECT id, z FROM b": "id a.id identity, id b.id identity, v a.x identity, v b.z identity",
    "INSERT INTO out SELECT 1, CASE WHEN x > 0 THEN y END FROM a": "v a.x conditional, v a.y transformation",
    "INSERT INTO out SELECT 1, (SELECT max(z) FROM b WHERE b.id = a.x) FROM a": "v b.z aggregation, v a.x conditional, v b.id conditional",
    "INSERT INTO out SELECT 1, sum(x) OVER (PARTITION BY id) FROM a ORDER BY y LIMIT 1": "v a.x aggregation, v a.id window, * a.y sort",
    "INSERT INTO out WITH c AS (SELECT unnest(list) AS n, id FROM a) SELECT id, n FROM c": "id a.id identity, v a.list transformation",
    "INSERT INTO out SELECT hour, n FROM (SELECT date_part('hour', window_start) AS hour, count(x) AS n FROM tumble(a, ts, INTERVAL '1 hour') GROUP BY window_start, window_end)": "id a.ts transformation, v a.x aggregation, * a.ts group_by, * a.ts window",
    "INSERT INTO out SELECT 1, sum(x) FROM a GROUP BY ROLLUP (id, y)": "v a.x aggregation, * a.id group_by, * a.y group_by",
    "INSERT OVERWRITE out SELECT id, z FROM b": "id b.id identity, v b.z identity",
    "UPDATE out SET v = v + id": "v out.id transformation, v out.v transformation",
    "UPDATE out SET v = CASE WHEN id = 1 THEN 0 END": "v out.id conditional",
    "INSERT INTO out SELECT 1, twice FROM g": "v local:in.csv.n transformation",
    "MERGE INTO out USING b ON out.id = b.id WHEN MATCHED THEN UPDATE SET v = z": "v b.z identity, * b.id join, * out.id join",
    "DELETE FROM out WHERE id IN (SELECT z FROM b)": "* out.id filter, * b.z filter",
}


def edges(rows: list[Row]) -> set[str]:
    own = (it for it in rows if it["relation"] != "table")
    return {
        f"{it['target_column'] or '*'} {it['source'].removeprefix('lake.public.')}.{it['source_column']} {it['relation']}"
        for it in own
    }


def test_each_kind_of_statement(server: Served) -> None:
    server.write("in.csv", "n\n1\n")
    server.sql(TABLES)
    found = {}
    for statement in CASES:
        server.sql(statement)
        found[statement] = edges(
            server.sql(
                "SELECT * FROM system.lineage WHERE seen_at = (SELECT max(seen_at) FROM system.lineage)"
            )
        )
    assert found == {statement: set(wanted.split(", ")) for statement, wanted in CASES.items()}
    count = server.value("SELECT count(*) FROM system.lineage")
    server.sql("; ".join(CASES) + "; INSERT INTO out VALUES (1, 2)")
    server.refusal("INSERT INTO out SELECT y, y / 0 FROM a", 422)
    assert server.value("SELECT count(*) FROM system.lineage") == count


@on_18
def test_a_path_leads_through_mirrors_streams_views_and_files(server: Served, db: Database) -> None:
    db.sql("CREATE TABLE orders (id int PRIMARY KEY, total int); INSERT INTO orders VALUES (1, 2)")
    server.sql(f"""CREATE SECRET SHOP_PASSWORD AS '{db.project.env["SHOP_PASSWORD"]}'; {db.connection()} CREATE STREAM s (n BIGINT);
        CREATE PIPELINE m AS MIRROR shop.public INTO lake.shop;
        CREATE TABLE named WITH (connection = 'shop', table = 'Orders');
        CREATE MATERIALIZED VIEW v AS SELECT id, total AS amount FROM named; WAIT FOR v;
        CREATE PIPELINE p AS INSERT INTO s SELECT amount FROM changes(v);
        COPY (SELECT n AS m FROM s) TO 'out.csv'""")
    query = "SELECT target, target_column, source, source_column, pipeline FROM system.lineage WHERE target_column IS NOT NULL"
    until(lambda: len(server.sql(query)) == 6)
    assert {tuple(it.values()) for it in server.sql(query)} == {
        ("lake.shop.orders", "id", "shop.public.orders", "id", "m"),
        ("lake.shop.orders", "total", "shop.public.orders", "total", "m"),
        ("lake.public.v", "id", "shop.public.orders", "id", "v"),
        ("lake.public.v", "amount", "shop.public.orders", "total", "v"),
        ("lake.public.s", "n", "lake.public.v", "amount", "p"),
        ("local:out.csv", "m", "lake.public.s", "n", None),
    }
    server.sql("DROP PIPELINE m; DROP PIPELINE p; DROP MATERIALIZED VIEW v")
    assert len(server.sql(query)) == 1


def test_a_user_sees_only_edges_between_tables_that_are_wholly_readable(admin: Served) -> None:
    admin.write("in.csv", "n\n1\n")
    admin.sql(f"{TABLES}; INSERT INTO out SELECT x, z FROM a, b")
    user = member(admin, "ann", "SELECT ON out", "SELECT ON a")
    assert edges(user.sql("SELECT * FROM system.lineage")) == {"id a.x identity"}
    admin.sql("CREATE MASK hide ON a (y) TO ann USING (0)")
    assert user.sql("SELECT * FROM system.lineage") == []


class Receiver(ThreadingHTTPServer):
    def __init__(self) -> None:
        self.events: list[Row] = []
        self.statuses, self.may_answer, receiver = [503], threading.Event(), self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                event = json.loads(self.rfile.read(int(self.headers["content-length"])))
                assert (
                    receiver.may_answer.wait(DEADLINE)
                    and self.headers["authorization"] == "Bearer word"
                )
                status = receiver.statuses.pop() if receiver.statuses else 201
                receiver.events += [event] * (status == 201)
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        super().__init__(("127.0.0.1", 0), Handler)


@pytest.fixture
def receiver(project: Project) -> Iterator[Receiver]:
    with Receiver() as own:
        threading.Thread(target=own.serve_forever, args=[0.02]).start()
        project.env |= {
            "FRESHET__LINEAGE__URL": f"http://127.0.0.1:{own.server_port}/api/v1/lineage",
            "FRESHET__LINEAGE__API_KEY": "word",
            "FRESHET__LINEAGE__TIMEOUT": f"{DEADLINE}s",
        }
        yield own
        own.may_answer.set()
        own.shutdown()


def rebuilt(event: Row) -> Row:
    """Through the classes that OpenLineage generates from its schema, which refuse what is unknown, missing or malformed."""
    columns = facet_v2.column_lineage_dataset

    def inputs(own: list[Row]) -> list[object]:
        return [
            columns.InputField(
                **it
                | {
                    "transformations": [
                        columns.Transformation(**step) for step in it["transformations"]
                    ]
                }
            )
            for it in own
        ]

    def facet(kind: type, own: Row, **parts: object) -> object:
        return kind(
            **{name: value for name, value in own.items() if name[0] != "_"} | parts,
            producer=own["_producer"],
        )

    def output(own: Row) -> object:
        schema, lineage = own["facets"]["schema"], own["facets"]["columnLineage"]
        fields = {
            name: columns.Fields(inputs(it["inputFields"]))
            for name, it in lineage["fields"].items()
        }
        types = [
            facet_v2.schema_dataset.SchemaDatasetFacetFields(**it, fields=None)
            for it in schema["fields"]
        ]
        facets = {
            "schema": facet(facet_v2.schema_dataset.SchemaDatasetFacet, schema, fields=types),
            "columnLineage": facet(
                columns.ColumnLineageDatasetFacet,
                lineage,
                fields=fields,
                dataset=inputs(lineage["dataset"]),
            ),
        }
        return event_v2.OutputDataset(**own | {"facets": facets}, outputFacets=None)

    job = {
        "jobType": facet(facet_v2.job_type_job.JobTypeJobFacet, event["job"]["facets"]["jobType"])
    }
    return dict(
        Serde.to_dict(
            event_v2.RunEvent(
                eventTime=event["eventTime"],
                producer=event["producer"],
                eventType=event_v2.RunState(event["eventType"]),
                run=event_v2.Run(**event["run"], facets=None),
                job=event_v2.Job(**event["job"] | {"facets": job}),
                inputs=[
                    event_v2.InputDataset(**it, facets=None, inputFacets=None)
                    for it in event["inputs"]
                ],
                outputs=[output(it) for it in event["outputs"]],
            )
        )
    )


def test_events_are_valid_and_hold_up_nothing(project: Project, receiver: Receiver) -> None:
    with serving(project) as server:
        server.write("in.csv", "n,m\n1,2\n")
        server.sql("CREATE TABLE t AS SELECT n, m + 1 AS k FROM 'in.csv' WHERE m > 0")
        server.refusal("INSERT INTO t SELECT n, n / 0 FROM t", 422)
        server.deploy("CREATE TABLE u AS SELECT n FROM t")
        server.until(rows_written=1)
        assert receiver.events == []
        receiver.may_answer.set()
        server.stop()
    project.run("CREATE TABLE w AS SELECT n FROM u", "--name=once", "--until-caught-up")
    project.sql("COPY (SELECT * FROM w) TO 'w.csv'")
    ends = {
        "CREATE TABLE lake.public.t": "COMPLETE",
        "INSERT lake.public.t": "FAIL",
        "p": "ABORT",
        "once": "COMPLETE",
        "COPY local:w.csv": "COMPLETE",
    }
    events = receiver.events
    assert [(it["job"]["name"], it["eventType"]) for it in events] == [
        (job, it) for job, end in ends.items() for it in ("START", end)
    ]
    assert (
        len({(it["job"]["name"], it["run"]["runId"]) for it in events})
        == len({it["run"]["runId"] for it in events})
        == 5
    )
    assert [rebuilt(it) for it in events] == events
    assert events[1]["inputs"] == [source := {"namespace": "freshet", "name": "local:in.csv"}]
    lineage = events[1]["outputs"][0]["facets"]["columnLineage"]
    for found, kind, subtype in (
        (lineage["fields"]["k"]["inputFields"], "DIRECT", "TRANSFORMATION"),
        (lineage["dataset"], "INDIRECT", "FILTER"),
    ):
        assert found == [
            source | {"field": "m", "transformations": [{"type": kind, "subtype": subtype}]}
        ]
