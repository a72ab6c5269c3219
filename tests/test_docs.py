"""Runs the examples in the README and the docs, and checks the flights against DuckDB.

A fenced block is one of these, and `test_each_block_is_run_or_is_no_example` fails on any other:

| Block | What becomes of it |
|---|---|
| Its first line is a comment with a file name | It is saved, for a `console` block that names it |
| `console` | Each `$` line is run, and must print what follows it |
| `sql`; `toml` | It is run; it is read as settings |
| One of `BY_OWN_TEST` | That test uses it |
| `text diagram`, `text output`, `text syntax` | It is no example |
| `sh`, if each line builds, installs or measures (`CHORE`) | It is not run |
"""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import quote

import duckdb
import pytest

import users
from broker import Broker
from conftest import Bucket
from gateway import CLIENT, KEYS, Gateway, Reply, Request, as_json, listening
from harness import ROOT, Project, Row, jsonl, until
from machine import free_port
from manual import (
    FILE_NAME,
    PAGES,
    after,
    block,
    blocks,
    check,
    check_on,
    follow,
    page,
    with_examples,
)
from peers.base import LIBRARIES, Peer, Start
from peers.clickhouse import Chdb, ClickHouse
from peers.kinesis import Kinesis
from peers.kubernetes import NAMESPACE, Kubelet, Kubernetes
from peers.mqtt import Mosquitto
from peers.nats import Nats
from peers.opcua import Plant
from peers.redis import Redis
from peers.registry import Registry
from postgres import OWNER, PASSWORD, Database, Server, on_18, programs
from served import PORTS, Served, serving
from spark import Spark
from test_safety import Authority
from views import status

# `follow` doesn't run these.
OTHER_PAGES = [
    ROOT / "ARCHITECTURE.md",
    ROOT / "console/README.md",
    *sorted(ROOT.glob("clients/*/README.md")),
    *sorted(ROOT.glob("crates/*/README.md")),
]
# Each page has one such block. The libraries' are run by `test_libraries.py`.
BY_OWN_TEST = [
    ("docs/catalogs.md", "properties"),
    ("docs/mcp.md", "json"),
    ("docs/mirrors.md", "postgresql"),
    ("docs/subscriptions.md", "json"),
    ("clients/python/README.md", "python"),
    ("clients/typescript/README.md", "typescript"),
    ("crates/client/README.md", "rust,no_run"),
]
NO_EXAMPLES = ["text diagram", "text output", "text syntax"]
CHORE = re.compile(r"(scripts/|cargo |npm |docker |sudo |(\S*python3? )?bench/)")

ON_A_SERVER = [
    "deploys",
    "durable-streams",
    "kafka",
    "kafka-connector",
    "archives",
    "metrics",
    "ontology",
    "clicks",
]
# Each with its usual port.
WITH_PEERS: dict[str, dict[int, type[Peer]]] = {
    "mqtt": {1883: Mosquitto},
    "nats": {4222: Nats},
    "opcua": {4840: Plant},
    "clickhouse": {8123: ClickHouse},
    "redis": {6379: Redis},
    "plant": {1883: Mosquitto, 8123: Chdb},
}


def unrun(path: Path, text: str) -> list[str]:
    found, name = blocks(text), str(path.relative_to(ROOT))
    fences = re.findall(r"^[ >]*(?:```|~~~)", text, re.MULTILINE)
    if len(fences) != 2 * len(found):
        return ["a fence is indented, open or of tildes"]
    commands = "".join(it for kind, it in found if kind == "console")

    def is_known(kind: str, content: str) -> bool:
        if path in PAGES.values():
            if file := FILE_NAME.match(content):
                # By its stem, since `clicks.test` runs `clicks.sql`.
                return f"{Path(file[1]).stem}." in commands
            if kind in ["sql", "toml"] or (kind == "console" and content.startswith("$ ")):
                return True
        if kind == "sh":
            return all(map(CHORE.match, content.splitlines()))
        is_alone = [own for own, _ in found].count(kind) == 1
        return kind in NO_EXAMPLES or ((name, kind) in BY_OWN_TEST and is_alone)

    return [content for kind, content in found if not is_known(kind, content)]


def test_each_block_is_run_or_is_no_example() -> None:
    # `ARCHITECTURE.md` has no examples, and its diagrams are plain `text`.
    texts = {it: it.read_text() for it in [*PAGES.values(), *OTHER_PAGES]}
    map_ = ROOT / "ARCHITECTURE.md"
    texts[map_] = texts[map_].replace("```text\n", "```text diagram\n")
    assert {path: own for path, text in texts.items() if (own := unrun(path, text))} == {}
    for new in [
        "```text\nSELECT 1\n```",
        "```\nSELECT 1\n```",
        "```sh\nfreshet serve\n```",
        "```python\n# unused.py\n```",
        "```json\n{}\n```",
        "  ```sql\n  SELECT 1\n  ```",
    ]:
        assert unrun(PAGES["mcp"], f"{page('mcp')}\n{new}\n")


def test_links_lead_to_files() -> None:
    for path in PAGES.values():
        for link in re.findall(r"\]\((?!http)([^)#]+)", path.read_text()):
            assert (path.parent / link).exists(), path


def test_the_readme_shows_the_demos_pipeline() -> None:
    def words(sql: str) -> list[str]:
        return re.sub("--.*", "", sql).split()

    demo = (ROOT / "examples/quickstart/sales.sql").read_text()
    assert words(block(page("README"), "sql")) == words(demo)


@pytest.mark.parametrize("name", ON_A_SERVER)
def test_page_on_a_server(name: str, server: Served) -> None:
    check_on(server, name, {8099: free_port()})


@pytest.mark.parametrize("name", WITH_PEERS)
def test_page_with_peers(name: str, project: Project, start: Start) -> None:
    ports = {4840: free_port(), 8099: free_port()}
    for usual, kind in WITH_PEERS[name].items():
        ports[usual] = (peer := start(kind)).port
        if kind is Nats:
            peer.ask(lambda it: it.jetstream().add_stream(name="ORDERS", subjects=["orders.>"]))
        if kind is Plant:
            shutil.copy(peer.folder / "server.der", project.dir)
    check(name, project, ports)


def test_files(project: Project, bucket: Bucket) -> None:
    project.env |= {"RAW_KEY_ID": project.env["KEY_ID"], "RAW_SECRET": project.env["SECRET"]}
    for name in "events.jsonl", "logs/a.json", "srv/a.json":
        project.write(name, '{"message": "up"}\n')
    project.write("bids/2024/03/a.json.gz", gzip.compress(b'{"auction": 1, "price": 5}\n'))
    project.sql("COPY (SELECT '/' AS page) TO 'clicks.parquet'")
    bucket.put("clicks/2024/a.parquet", (project.dir / "clicks.parquet").read_bytes())
    own = f"'{bucket.name}', endpoint = '{bucket.endpoint}'"
    text = page("files", {"/srv/archive": project.dir / "srv", "'raw-events'": own})
    follow(text, project)
    archived = "CREATE TABLE t WITH (connection = 'archive', path = 'a.json'); SELECT * FROM t"
    for having, query, rows in [
        ("TABLE bids", "SELECT * FROM bids", [{"message": "up"}, {"auction": 1, "price": 5}]),
        ("TABLE logs", "SELECT source_file, source_line FROM logs", [{"source_file": "logs/a.json", "source_line": 1}]),
        ("TYPE file", archived, [{"message": "up"}]),
        ("TYPE s3", "SELECT * FROM clicks", [{"page": "/"}]),
    ]:  # fmt: skip
        assert after(text, having, query, project) == rows


def test_formats(project: Project) -> None:
    project.write("flights.csv", "dep_delay\n2\nNA\n")
    check("formats", project)
    rows = after(page("formats"), "TABLE flights", "SELECT * FROM flights", project)
    assert rows == [{"dep_delay": 2}, {"dep_delay": None}]


def test_lake(project: Project) -> None:
    project.sql("""CREATE TABLE bids AS SELECT 1 AS auction, 5 AS price, TIMESTAMP '2026-03-01' AS ts;
        CREATE TABLE orders AS SELECT 'ann' AS customer, value AS total FROM range(4)""")
    check("lake", project)
    bids, spend = project.table("sales.bids"), project.table("sales.spend")
    assert [str(it.transform) for it in bids.spec().fields] == ["day", "bucket[16]"]
    assert (len(bids.sort_order().fields), project.column("sales.bids", "price")) == (2, [5])
    assert (spend.format_version, project.column("sales.spend", "total")) == (3, [6])


def test_following(project: Project) -> None:
    project.sql("CREATE TABLE web.clicks AS SELECT TIMESTAMP '2026-03-01' AS ts, '/' AS url")
    check("following", project)
    script = block(page("following"), "sql") + "SELECT url FROM clicks"
    assert project.run(script, "--until-caught-up").rows == [{"url": "/"}]


@on_18
def test_catalogs(db: Database, spark: Spark, tmp_path_factory: pytest.TempPathFactory) -> None:
    project = db.project
    project.env |= {"POLARIS_SECRET": CLIENT["client_secret"], "PASSWORD": PASSWORD}
    project.env |= {"AWS_ACCESS_KEY_ID": KEYS.access_key, "AWS_SECRET_ACCESS_KEY": KEYS.secret_key}
    project.sql("CREATE TABLE bids AS SELECT 5 AS price")
    # The warehouse is a folder, so they go unused.
    vended = {"s3.access-key-id": "a", "s3.secret-access-key": "b"}
    with (
        serving(Project(tmp_path_factory.mktemp("server"))) as server,
        listening(Gateway(server.url() + "/iceberg", vend=lambda: vended)) as polaris,
        listening(Gateway(server.url() + "/iceberg", is_signed=True)) as glue,
    ):
        server.sql("CREATE TABLE shop.orders AS SELECT 1 AS id, 'tea' AS product")
        swaps = {
            8000: server.ports["api"],
            "https://polaris.example/api/catalog": polaris,
            "https://glue.eu-west-1.amazonaws.com/iceberg": glue,
            "'analytics'": "'arn:one'",
            "'123456789012'": "'arn:one'",
            "db:5432/catalog?sslmode=require": f"127.0.0.1:{db.server.port}/{db.name}",
            "user = 'app'": f"user = '{db.name}'",
            "client_id = 'freshet'": "client_id = 'app'",
            "'s3://acme-lake/warehouse'": "'warehouse'",
        }
        text = page("catalogs", swaps)
        follow(text, project)
        connections = block(text, "sql").partition("CREATE TABLE")[0]
        copy = "CREATE TABLE shared.n.t AS SELECT * FROM glue.sales.bids; SELECT * FROM shared.n.t"
        assert project.batch(connections + copy).rows == [{"price": 5}]
        for setting in block(text, "properties").splitlines():
            spark.session.conf.set(*setting.split())
        assert spark.sql("SELECT * FROM lake.sales.bids") == [{"price": 5}]


def test_clients(server: Served) -> None:
    server.project.env["PATH"] = f"{programs(18)}:{os.environ['PATH']}"
    check_on(server, "clients", {5433: server.ports["pgwire"], 47470: server.ports["flight"]})


def noting(requests: list[Request], answer: object) -> Callable[[Request], Reply]:
    return lambda it: requests.append(it) or as_json(200, answer)


def test_subscriptions(server: Served) -> None:
    def without_ids(body: str | bytes) -> list[Row]:
        return [it | {"id": "…"} for it in json.loads(body)["changes"]]

    got: list[Request] = []
    with listening(noting(got, {})) as url:
        swaps = {"http://127.0.0.1:8099": url, 47470: server.ports["flight"]}
        check_on(server, "subscriptions", swaps)
        until(lambda: any(b"commit" in it.body for it in got), "the sync")
    sent = [change for it in got for change in without_ids(it.body)]
    shown = without_ids(block(page("subscriptions"), "json"))
    assert [it["op"] for it in sent] == [it["op"] for it in shown]
    assert all(it in sent for it in shown)


def test_retrievers(server: Served) -> None:
    server.sql("CREATE SECRET RERANK_KEY AS 'the-key'")
    got: list[Request] = []
    scores = [{"index": it, "relevance_score": 1 - it / 4} for it in range(3)]
    with listening(noting(got, {"results": scores})) as url:
        check_on(server, "retrievers", {"https://rerank.example": url})
        until(lambda: got, "the request")
    [request] = got
    assert (request.path, request.headers["authorization"]) == ("/v1/rerank", "Bearer the-key")
    assert json.loads(request.body)["model"] == "ms-marco-MiniLM-L6-v2"


def test_http(project: Project) -> None:
    got: list[Request] = []
    with (
        listening(noting([], {"data": [{"id": 1, "title": "Down"}]})) as status,
        listening(noting(got, {})) as chat,
    ):
        project.env |= {"STATUS_TOKEN": "the-token", "CHAT_WEBHOOK": chat}
        check("http", project, {"https://status.example": status})
        project.freshet("run", "outages.sql", "--until-caught-up")
    assert [json.loads(it.body) for it in got] == [{"text": "Down"}]


def test_opensearch(project: Project) -> None:
    """Against a stand-in, since `test_contract.py` already pays for starting the real one."""
    got: list[Request] = []
    project.env["SEARCH_PASSWORD"] = "the-password"
    project.write("reviews/a.json", jsonl({"product": "tea", "stars": it} for it in (4, 5)))
    with listening(noting(got, {"errors": False, "items": [{"index": {"status": 201}}]})) as url:
        check("opensearch", project, {"https://search.example:9200": url})
        project.freshet("run", "products.sql", "--until-caught-up")
    document = json.loads(got[-1].body.splitlines()[1])
    assert (got[-1].path, document) == ("/ratings/_bulk", {"product": "tea", "stars": 4.5})


def test_kinesis(project: Project, start: Start) -> None:
    s3 = (peer := start(Kinesis)).boto("s3")
    s3.create_bucket(
        Bucket="exports", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"}
    )
    exported = jsonl([{"id": 1, "name": "Ann"}, {"id": 2, "name": "Bo"}])
    s3.put_object(Bucket="exports", Key="people/a.jsonl", Body=exported)
    peer.client.create_stream(StreamName="people", ShardCount=1)
    peer.put("people", [(2, b'{"id": 2, "name": "Bob"}')])
    project.env |= {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": project.env["PASSWORD"]}
    own = f"endpoint = 'http://127.0.0.1:{peer.port}', s3_endpoint = '{peer.url}'"
    check("kinesis", project, {"WITH (region": f"WITH ({own}, region", "2026-03-01": "2020-03-01"})
    project.freshet("run", "people.sql", "--until-caught-up")
    assert project.column("crm.people", "name") == ["Ann", "Bob"]


def test_actions(server: Served) -> None:
    server.sql("CREATE TABLE orders AS SELECT 7 AS id, 20 AS total")
    server.sql("CREATE SECRET ERP_KEY AS 'the-key'")
    check_on(server, "actions", {"https://erp.example": f"http://127.0.0.1:{free_port()}"})
    assert "more than was paid" in server.cli("sql", "-e", "CALL refund(7, 21) DRY RUN", code=1).err


def test_mcp(server: Served) -> None:
    check_on(server, "mcp")
    server.stop()
    with users.administering(server.project) as admin:
        token = users.login(admin, "admin")["access_token"]
        text = page("mcp", {8000: admin.ports["api"], '"…"': f'"{token}"'})
        own = json.loads(block(text, "json"))["mcpServers"]["freshet"]
        assert own["command"] == "freshet"
        call = {"name": "run_sql", "arguments": {"sql": "SELECT 6 * 7 AS answer"}}
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
        done = Project(admin.project.dir, own["env"]).freshet(*own["args"], stdin=request + "\n")
    assert done.rows[0]["result"]["structuredContent"]["rows"] == [{"answer": 42}]


def test_operations(server: Served) -> None:
    project = server.project
    (project.dir / "backups").mkdir()
    server.sql("""CREATE STREAM clicks (page VARCHAR); INSERT INTO clicks VALUES ('/');
        CREATE PIPELINE archive AS CREATE TABLE archived AS SELECT * FROM clicks""")
    text = page("operations", {"/backups": project.dir / "backups"})
    watching, backing_up, restoring = re.split("## Backups|To restore it", text)
    follow(watching, Project(project.dir, {"FRESHET_URL": server.url()}))
    follow(backing_up, project)
    server.sql("INSERT INTO clicks VALUES ('/later')")
    server.stop()
    follow(restoring, project)
    server.start()
    assert server.sql("SELECT * FROM clicks") == [{"page": "/"}]
    until(lambda: project.count("public.archived"), "the pipeline")
    assert project.column("public.archived", "page") == ["/"]


def on_free_ports(project: Project) -> dict[int, int]:
    """For a page that starts a server without settings."""
    ports = {key: free_port() for key in PORTS}
    settings = ports | {"default-checkpoint-interval": "200ms"}
    for key, value in settings.items():
        project.env[f"FRESHET__{key.upper().replace('.', '__').replace('-', '_')}"] = str(value)
    return {8000: ports["api.http-port"]}


def follow_with_own_servers(text: str, project: Project) -> None:
    try:
        follow(text, project)
    except BaseException:
        for file in project.dir.glob("*.pid"):
            with suppress(ProcessLookupError):
                os.kill(int(file.read_text()), signal.SIGKILL)
        raise


def test_server(project: Project) -> None:
    check("server", project, on_free_ports(project))


def test_a_preview_has_the_cap_that_the_page_gives(server: Served) -> None:
    preview = "PREVIEW PIPELINE {} AS CREATE TABLE t AS SELECT * FROM range(10001)".format
    counts = [len(server.sql(preview(it))) for it in ("", "LIMIT 10000", "LIVE")]
    assert counts == [100, 10_000, 10_001]
    assert "10000 rows at most" in server.refusal(preview("LIMIT 10001"))


def test_quickstart(project: Project) -> None:
    follow_with_own_servers(page("quickstart", on_free_ports(project)), project)


@on_18
def test_cluster(db: Database) -> None:
    def share(db: Database) -> None:
        project.env |= {"PGDATABASE": db.name, "PGUSER": db.name, "PGPASSWORD": PASSWORD}
        project.env["SHARED"] = str(project.dir / db.name)
        (project.dir / db.name).mkdir()

    project, ports = db.project, {5432: db.server.port, 8001: free_port(), 8002: free_port()}
    running, importing = page("cluster", ports).split("## From a single node")
    share(db)
    follow_with_own_servers(running, project)

    with serving(project) as node:
        for it in "ab":
            node.sql(f"""CREATE STREAM {it} (n INT);
                CREATE PIPELINE {it} AS CREATE TABLE copy_{it} AS SELECT * FROM {it}""")
            node.until(it, state="running")
        assert node.stop() == 0
    with db.server.database(project) as unused:
        share(unused)
        follow(importing, project)


@on_18
def test_kubernetes(db: Database, bucket: Bucket) -> None:
    project, port = db.project, free_port()
    project.env["AWS_ENDPOINT_URL"] = bucket.endpoint
    (project.dir / "deploy").symlink_to(ROOT / "deploy")
    swaps = {
        # The stand-in for the kubelet starts one server, and there are no Services.
        "servers: 2": f"servers: 1\n  url: http://127.0.0.1:{port}",
        "s3://data": f"s3://{bucket.name}",
        "host: postgres, database-name: freshet, user: freshet": (
            f"host: 127.0.0.1, port: {db.server.port}, database-name: {db.name}, user: {db.name}"
        ),
    }
    with (
        Kubernetes(project.dir / "kubernetes") as api,
        closing(Kubelet(api, project, port)) as kubelet,
        ThreadPoolExecutor() as pool,
    ):
        api.run("kubectl", "create", "namespace", NAMESPACE)
        own = {"KUBECONFIG": str(api.config), "HOME": str(api.folder), "PGPASSWORD": PASSWORD}
        reader = Project(project.dir, project.env | own)
        reading = pool.submit(follow, page("kubernetes", swaps), reader)
        while wait([reading], 0.2).not_done:
            kubelet.sync()
        reading.result()
        assert api.all("freshetpipelines")["archive"]["status"]["parallelism"] == 2


def test_users(admin: Served) -> None:
    admin.project.env |= {"FRESHET_URL": admin.url(), "PASSWORD": users.PASSWORD}
    check("users", admin.project)


def test_sign_on(admin: Served) -> None:
    admin.sql("CREATE SECRET LDAP_PASSWORD AS 'word'")
    text = re.sub(r"\w+\.example\.com", f"127.0.0.1:{free_port()}", page("sign-on"))
    for kind, content in blocks(text):
        assert kind == "sql" and "no one can sign in" in admin.notices(content)
    assert [it["type"] for it in admin.sql("SHOW IDENTITY PROVIDERS")] == ["oidc", "saml", "ldap"]


@pytest.fixture
def shop(project: Project) -> Iterator[Server]:
    """A Postgres that is set up as the page on mirrors says."""
    with Server.started(18) as server:
        for statement in [
            "CREATE ROLE app",
            "CREATE DATABASE shop OWNER app",
            *block(page("mirrors"), "postgresql").splitlines(),
        ]:
            server.admin(statement)
        project.env["SHOP_URL"] = f"postgresql://freshet:change-me@127.0.0.1:{server.port}/shop"
        project.env["PATH"] = f"{programs(18)}:{os.environ['PATH']}"
        yield server


@pytest.mark.usefixtures("shop")
def test_mirrors(project: Project) -> None:
    check("mirrors", project)


def test_postgres(project: Project, shop: Server) -> None:
    certificate = Authority(project.dir, "ca").issue("postgres")
    for name in "server.crt", "server.key":
        shutil.chown(shutil.copy(certificate, shop.folder / "data" / name), OWNER, os.getgid())
    shop.admin("ALTER SYSTEM SET ssl = on")
    shop.control("restart")
    project.env["SHOP_PASSWORD"] = "change-me"
    text = page("postgres", {"db.example.com": "127.0.0.1", 5432: shop.port})
    follow(text, project)
    shop.admin("INSERT INTO orders VALUES (1001, 'cy', 119)", "shop")
    count = "SELECT count(*) AS n FROM shop.public.orders"
    assert after(text, "verify-full", count, project) == [{"n": 3}]
    rows = after(text, "TABLE big", "SELECT id, round(net) AS net FROM big", project)
    assert rows == [{"id": 1001, "net": 100}]


def reach(db: Database, project: Project) -> None:
    """For a page that has a database at `$SHOP_URL`, and `psql`."""
    login = f"{db.name}:{quote(PASSWORD, safe='')}"
    project.env["SHOP_URL"] = f"postgresql://{login}@127.0.0.1:{db.server.port}/{db.name}"
    project.env["PATH"] = f"{programs(18)}:{os.environ['PATH']}"


@on_18
def test_views(db: Database, server: Served) -> None:
    reach(db, server.project)
    check_on(server, "views")
    status(server, "orders", verified="equal", rows=1)


@on_18
def test_orders(project: Project, db: Database, start: Start) -> None:
    with listening(Registry()) as registry, ExitStack() as stack:
        stack.callback((broker := Broker()).stop)
        broker.create("orders", 2)
        project.env |= {"BROKER": broker.address(), "REGISTRY_URL": registry}
        project.env["LD_LIBRARY_PATH"] = LIBRARIES
        reach(db, project)
        check("orders", project, {6379: start(Redis).port})


@on_18
def test_shop(db: Database, server: Served) -> None:
    project = server.project
    reach(db, project)
    project.env |= {"FRESHET_URL": server.url(), "PYTHONPATH": str(ROOT / "clients/python/src")}
    walk, cleaning = page("shop").split("## Cleaning up")
    follow(walk, with_examples(project))

    # The page only shows the dashboard with `--once`.
    screen, command = project.dir / "screen", [sys.executable, "examples/shop/dashboard.py"]
    with screen.open("w") as out:
        dashboard = subprocess.Popen(
            command, cwd=project.dir, env=project.environment(), stdout=out
        )
    try:
        until(lambda: "Low stock" in screen.read_text(), "the dashboard")
        db.sql("UPDATE products SET stock = 50 WHERE name = 'mug'")
        until(lambda: screen.read_text().split()[-4:] == ["Low", "stock", "tea", "8"], "a change")
        server.stop()
        until(lambda: "Low stock (stale)" in screen.read_text(), "the warning")
    finally:
        dashboard.kill()
        dashboard.wait()

    server.start()
    project.env["FRESHET_URL"] = server.url()
    assert len(db.slots()) == 3
    follow(cleaning, project)
    assert db.slots() == []


def test_flights(tmp_path: Path) -> None:
    said = check("flights", Project(tmp_path))
    assert block(page("flights"), "text output").partition(": ")[2] in said
    project, database = Project(tmp_path / "examples/flights"), duckdb.connect()
    database.sql("SET TimeZone = 'UTC'")
    database.sql(f"""CREATE TABLE flights AS SELECT * REPLACE (time_hour::timestamp AS time_hour)
        FROM read_csv('{project.dir}/flights.csv', nullstr = 'NA')""")
    delays = """SELECT origin, time_hour, count(*), count(*) - count(dep_delay), avg(dep_delay),
        max(dep_delay) FROM flights GROUP BY ALL"""
    for table, query, rows in [("flights", "FROM flights", 336_776), ("delays", delays, 19_486)]:
        database.register("ours", project.table(f"nyc.{table}").scan().to_arrow())
        assert database.sql("SELECT count(*) FROM ours").fetchall() == [(rows,)]
        for left, right in [("FROM ours", query), (query, "FROM ours")]:
            assert database.sql(f"({left}) EXCEPT ALL ({right})").fetchall() == []
    assert project.table("nyc.flights").inspect.partitions().num_rows == 13 * 3


# Last, since it takes each page for which there is no `test_NAME` above.
@pytest.mark.parametrize(
    "name",
    sorted(
        PAGES.keys()
        - {it.removeprefix("test_").replace("_", "-") for it in globals() if it.startswith("test_")}
        - {*ON_A_SERVER, *WITH_PEERS}
    ),
)
def test_page(name: str, project: Project) -> None:
    check(name, project)
