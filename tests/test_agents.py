"""The ontology; MCP, with its official client; and what a masked user gets by each way."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from gateway import Reply, Request, as_json, listening
from harness import BINARY, Project, Row
from served import EVENTS, Served, serving
from users import administering, login, member

CRM = """CREATE TABLE lake.crm.people AS SELECT id, name, region, card, v::REAL[] AS v FROM (VALUES (1, 'Ann', 'eu', 'planted-1', [1, 0]),
        (2, 'Bo', 'eu', 'planted-2', [0, 1]), (3, 'planted', 'us', 'planted-3', [1, 1])) AS t (id, name, region, card, v);
    CREATE TABLE lake.crm.orders AS SELECT * FROM (VALUES (10, 1, 5), (11, 1, 7), (12, 2, 1), (13, 3, 100)) AS t (id, buyer, total);
    CREATE SEMANTIC VIEW sales COMMENT 'Revenue' TABLES (lake.crm.people, lake.crm.orders) RELATIONSHIPS (orders (buyer) REFERENCES people (id))
        DIMENSIONS (people.name, people.card) METRICS (orders.revenue AS sum(total), people.top AS max(card));
    CREATE OBJECT TYPE person FROM lake.crm.people KEY (id) PROPERTIES (name, card);
    CREATE OBJECT TYPE "order" FROM lake.crm.orders KEY (id) PROPERTIES (buyer, total);
    CREATE LINK TYPE placed FROM person (id) TO "order" (buyer);
    CREATE RETRIEVER find (q VARCHAR DEFAULT NULL, v REAL[] DEFAULT NULL) KEYWORD card MATCHES $q VECTOR v NEAR $v AS SELECT * FROM lake.crm.people;
    CREATE ACTION charge (buyer BIGINT) AS INSERT INTO lake.crm.orders VALUES (99, $buyer, 1)"""
TRICKS = [
    "' OR '1'='1",
    '" OR true --',
    "\\' OR true --",
    "$$; DROP TABLE lake.crm.people; --",
    "$1",
    'x") UNION SELECT 1 --',
]


@asynccontextmanager
async def connected(
    server: Served, how: str, token: str = "", mode: str = "auto"
) -> AsyncIterator[Client]:
    async with httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {token}"} if token else {}, trust_env=False, timeout=None
    ) as http:
        command = StdioServerParameters(
            command=str(BINARY), args=["mcp", "--url", server.url()], env={"FRESHET_TOKEN": token}
        )
        transport = (
            command
            if how == "stdio"
            else streamable_http_client(f"{server.url()}/mcp", http_client=http)
        )
        async with Client(transport, mode=mode) as client:
            yield client


async def use(client: Client, tool: str, **arguments: object) -> Row:
    result = await client.call_tool(tool, arguments)
    return {"error": result.content[0].text} if result.is_error else dict(result.structured_content)


def test_objects_are_filtered_and_links_followed_within_a_ceiling(project: Project) -> None:
    with serving(project, {"ontology.max-rows": 3}) as server:
        server.sql(CRM)

        def ids(path: str = "object-types/order/query", **body: object) -> tuple[list[int], bool]:
            answer = server.call(f"POST /{path}", body)
            return [it["id"] for it in answer["rows"]], answer["truncated"]

        assert [
            ids(limit=99),
            ids(offset=3),
            ids(order_by=["-total"], limit=2, properties=["id"]),
        ] == [([10, 11, 12], True), ([13], False), ([13, 11], True)]
        for op, value, wanted in [
            ("<=", 5, [10, 12]),
            ("in", [7, "100"], [11, 13]),
            ("in", [], []),
            ("is_null", None, []),
            (">", 6.5, [11, 13]),
        ]:
            assert ids(filters=[{"field": "total", "op": op, "value": value}]) == (wanted, False)
        assert ids(
            "object-types/person/query", filters=[{"field": "name", "op": "contains", "value": "n"}]
        )[0] == [1, 3]
        links = "link-types/placed/traverse"
        assert [ids(links, keys=[1, 2, 3]), ids(links, keys=[10, 11], reverse=True)] == [
            ([10, 11, 12], True),
            ([1], False),
        ]
        assert ids(
            links,
            keys=[10],
            reverse=True,
            then=["placed"],
            filters=[{"field": "total", "op": "!=", "value": 5}],
        )[0] == [11]
        assert (
            "ends at order"
            in server.call(f"POST /{links}", {"keys": [1], "then": ["placed"]}, 400)["detail"]
        )
        server.call("POST /object-types/person/query", {"properties": ["region"]}, 400)
        assert (
            "value for id is no"
            in server.call(
                "POST /object-types/person/query", {"filters": [{"field": "id", "value": "x"}]}, 400
            )["detail"]
        )
        files = [
            {
                "name": "a.sql",
                "sql": ";".join(it for it in CRM.split(";")[2:] if "TYPE person" not in it),
            }
        ]
        assert (
            "link type placed uses it"
            in server.call("POST /apply", {"files": files, "prune": True}, 400)["detail"]
        )
        assert "link type placed uses" in server.refusal("DROP OBJECT TYPE person", 409)
        assert "no property `x`" in server.refusal(
            "CREATE LINK TYPE l FROM person (x) TO person (id)"
        )


@pytest.mark.parametrize("how", ["http", "stdio"])
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_an_agent_lists_describes_and_queries(admin: Served, how: str, mode: str) -> None:
    admin.sql(CRM)
    member(
        admin,
        "agent",
        "SELECT ON lake.crm.*",
        "SELECT ON SEMANTIC VIEW *",
        "EXECUTE ON ACTION charge",
    )

    async def ask_who_spends_most() -> None:
        async with connected(admin, how, login(admin, "agent")["access_token"], mode) as client:
            tools = (await client.list_tools()).tools
            assert [it.name for it in tools if not it.annotations.read_only_hint] == ["call_action"]
            listed = (await use(client, "list_data"))["rows"]
            assert [it["name"] for it in listed] == [
                "charge",
                "sales",
                "lake.crm.orders",
                "lake.crm.people",
            ]
            [view] = (await use(client, "list_data", search="REVENUE"))["rows"]
            parts = (await use(client, "describe", name=view["name"], kind=view["kind"]))["rows"]
            dimension, metric = (
                next(it["name"] for it in parts if it["role"] == role)
                for role in ("dimension", "metric")
            )
            top = await use(
                client,
                "query_metrics",
                name="sales",
                metrics=[metric],
                dimensions=[dimension],
                order_by=[f"-{metric}"],
                limit=1,
            )
            assert top["rows"] == [{"name": "planted", "revenue": 100}]
            assert len((await use(client, "describe", name="lake.crm.orders"))["rows"]) == 3
            for _ in range(2):
                [call] = (
                    await use(
                        client,
                        "call_action",
                        name="charge",
                        params={"buyer": 2},
                        idempotency_key="k",
                    )
                )["rows"]
            assert (await use(client, "get_action_call", id=call["id"]))["rows"] == [call]
            assert (
                await use(
                    client,
                    "run_sql",
                    sql="SELECT count(*) AS n FROM lake.crm.orders WHERE buyer = $1",
                    params=[2],
                )
            )["rows"] == [{"n": 2}]
            assert (
                "as a text"
                in (
                    await use(
                        client, "call_action", name="charge", params={"buyer": 1234567890123456.7}
                    )
                )["error"]
            )
            assert "lacks EXECUTE" in (await use(client, "retrieve", name="find"))["error"]

    asyncio.run(ask_who_spends_most())
    assert (
        admin.value("SELECT count(DISTINCT user_name) FROM system.queries WHERE door = 'mcp'") == 1
    )
    assert (
        admin.http.post(f"{admin.url()}/mcp", json={}, headers={"Authorization": None}).status_code
        == 401
    )


def test_sql_only_reads_results_are_bounded_and_a_pipeline_is_diagnosed(server: Served) -> None:
    server.sql(CRM)
    server.feed(range(3))
    server.write("events/b.json", "broken\n")
    server.deploy(f"{EVENTS} CREATE TABLE copy AS SELECT * FROM events")
    server.until(rows_rejected=1, rows_written=3)

    async def talk() -> None:
        async with connected(server, "http") as client:
            for sql in [
                "DELETE FROM lake.crm.people",
                "SELECT 1; DROP TABLE copy",
                "CALL charge(1)",
                "SET timeout = '1d'",
                "COPY (SELECT 1) TO 'a.csv'",
                "PREVIEW PIPELINE AS SELECT 1",
                "CREATE VIEW v AS SELECT 1",
            ]:
                assert "must only read" in (await use(client, "run_sql", sql=sql))["error"]
            many = await use(client, "run_sql", sql="SELECT * FROM range(0, 1000000000)")
            wide = await use(client, "run_sql", sql="SELECT repeat('x', 30000) FROM range(0, 9)")
            assert [(len(it["rows"]), it["truncated"]) for it in (many, wide)] == [
                (200, True),
                (3, True),
            ]
            found = await use(client, "diagnose_pipeline", name="p")
            assert [part for part, rows in found.items() if isinstance(rows, str)] == [], str(found)
            assert (found["status"][0]["state"], found["rejects"][0]["reason"]) == (
                "running",
                "decode",
            )
            assert "error" in await use(client, "diagnose_pipeline", name="none")

    asyncio.run(talk())


def test_a_masked_user_sees_only_masked_values_and_no_parameter_becomes_sql(
    project: Project,
) -> None:
    sent = []

    def service(request: Request) -> Reply:
        sent.append(request.body.decode())
        return as_json(500, {})

    with (
        listening(service) as url,
        administering(
            project, {"functions.allow-code": "true", "python.path": sys.executable}
        ) as admin,
    ):
        admin.sql(f"""{CRM}; CREATE CONNECTION out TYPE http WITH (url = '{url}');
            CREATE FUNCTION same(x VARCHAR) RETURNS VARCHAR LANGUAGE python AS $$ def same(x): print(x); return x $$;
            CREATE RETRIEVER best (q VARCHAR) RERANK card FOR $q USING out AS SELECT card FROM lake.crm.people WHERE name <> $q;
            CREATE ACTION tell (id BIGINT) AS HTTP POST '/' USING out BODY SELECT card FROM lake.crm.people WHERE id = $id;
            CREATE ACTION remark (text VARCHAR) REQUIRE $text <> '' AS INSERT INTO lake.crm.orders VALUES (length($text), 0, 0);
            CALL remark('planted')""")
        kinds = ["SEMANTIC VIEW", "OBJECT TYPE", "LINK TYPE", "RETRIEVER", "ACTION"]
        ann = member(
            admin,
            "ann",
            "SELECT ON lake.crm.*",
            "CALL ON CONNECTION out",
            *(f"ALL ON {it} *" for it in kinds),
        )
        admin.sql(
            "CREATE POLICY eu ON lake.crm.people TO ann USING (region = 'eu'); CREATE MASK hide ON lake.crm.people (card) TO ann USING ('***')"
        )
        # What is in memory for one user must not serve another.
        assert "planted" in str(admin.sql("RETRIEVE find('planted', [1, 1])"))
        by_card = [{"field": "card", "op": "starts_with", "value": "planted"}]
        masked = [
            ("query_metrics", "sales", {"dimensions": ["card"], "metrics": ["revenue", "top"]}),
            ("query_objects", "person", {}),
            ("traverse_links", "placed", {"keys": [10, 13], "reverse": True}),
            ("retrieve", "find", {"params": {"v": [1, 1]}}),
            *(("retrieve", "best", {"params": {"q": it}}) for it in TRICKS),
        ]
        empty = [
            ("query_metrics", "sales", {"dimensions": ["name"], "filters": by_card}),
            ("query_objects", "person", {"filters": by_card}),
            ("traverse_links", "placed", {"keys": [3]}),
            ("retrieve", "find", {"params": {"q": "planted"}}),
            *(
                ("query_objects", "person", {"filters": [{"field": "name", "value": it}]})
                for it in TRICKS
            ),
            *(
                (
                    "query_metrics",
                    "sales",
                    {
                        "dimensions": ["name"],
                        "filters": [{"field": "name", "op": "in", "value": [it]}],
                    },
                )
                for it in TRICKS
            ),
        ]
        refused = [
            ("call_action", "tell", {"params": {"id": 1}}),
            ("call_action", "tell", {"params": {"id": 1}, "dry_run": True}),
            *(
                ("query_objects", "person", body)
                for it in TRICKS
                for body in ({"properties": [it]}, {"order_by": [it]})
            ),
            *(("query_metrics", "sales", {"metrics": [it]}) for it in TRICKS),
            *(("retrieve", "find", {"params": {it: 1}}) for it in TRICKS),
            *(("traverse_links", "placed", {"keys": [1], "then": [it]}) for it in TRICKS),
        ]
        routes = {
            "query_metrics": "semantic-views/{}/query",
            "query_objects": "object-types/{}/query",
            "traverse_links": "link-types/{}/traverse",
            "retrieve": "retrievers/{}/invoke",
            "call_action": "actions/{}/invoke",
        }

        async def by_both_doors() -> None:
            async with connected(admin, "http", login(admin, "ann")["access_token"]) as client:
                for case in masked + empty + refused:
                    tool, name, body = case
                    for answer in (
                        await use(client, tool, name=name, **body),
                        ann.send(f"POST /{routes[tool].format(name)}", body).json(),
                    ):
                        assert "planted" not in json.dumps(answer), case
                        assert (answer.get("rows") is None) == (case in refused), (case, answer)
                        assert case in refused or (
                            "***" in str(answer) if case in masked else not answer["rows"]
                        ), (case, answer)
                assert (
                    await use(
                        client,
                        "run_sql",
                        sql="SELECT DISTINCT same(card) AS c FROM lake.crm.people",
                    )
                )["rows"] == [{"c": "***"}]

        asyncio.run(by_both_doors())
        for trick in TRICKS:
            assert json.loads(
                ann.call(
                    "POST /actions/remark/invoke",
                    {"params": {"text": trick}, "idempotency_key": trick},
                )["arguments"]
            ) == {"text": trick}
        assert admin.value("SELECT sum(id) FROM lake.crm.orders WHERE buyer = 0") == len(
            "planted"
        ) + len("".join(TRICKS))
        seen = [
            *sent,
            *(it["message"] for it in admin.lines() if "function" in it),
            ann.sql("SELECT * FROM system.action_calls"),
        ]
        assert sent and "planted" not in str(seen)
