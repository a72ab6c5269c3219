"""Runs the examples in the README and the docs, and checks the flights against DuckDB.

On each page, a block whose first line is a comment with a file name is saved under that name.
Other SQL is run, and other TOML is read as settings.
In a `console` block, each `$` line is run, and must print what follows it.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote

import duckdb
import pytest

import users
from broker import Broker
from cluster import Cluster
from gateway import listening
from harness import BINARY, DEADLINE, ROOT, Project, until
from machine import free_port
from peers.base import LIBRARIES, Peer, Start
from peers.clickhouse import Chdb, ClickHouse
from peers.mqtt import Mosquitto
from peers.nats import Nats
from peers.opcua import Plant
from peers.redis import Redis
from peers.registry import Registry
from postgres import PASSWORD, Database, Server, on_18, programs
from served import PORTS, Served

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_POSTGRES = ["mirrors", "postgres"]
ON_A_SERVER = [
    "server",
    "deploys",
    "clients",
    "operations",
    "durable-streams",
    "kafka",
    "kafka-connector",
    "views",
    "subscriptions",
    "archives",
    "metrics",
    "retrievers",
    "ontology",
    "actions",
    "mcp",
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


def follow(page: Path, project: Project, ports: dict[int, int] | None = None) -> None:
    """`ports` take the place of the usual ones."""

    def moved(file: Path) -> str:
        def port(found: re.Match[str]) -> str:
            return str((ports or {}).get(int(found[0]), found[0]))

        return re.sub(r"\b[1-9]\d{3}\b", port, file.read_text())

    shutil.copytree(
        ROOT / "examples", project.dir / "examples", ignore=shutil.ignore_patterns(".*")
    )
    for file in (project.dir / "examples" / page.stem).glob("*.[ps]*") if ports else []:
        file.write_text(moved(file))
    env, cwd = project.environment(), project.dir
    env["PATH"] = f"{BINARY.parent}:{Path(sys.executable).parent}:{env['PATH']}"
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", moved(page), re.DOTALL | re.MULTILINE
    ):
        if name := re.match(r"(?:--|#) (\S+\.\w+)\n", block):
            (cwd / name[1]).write_text(block)
        elif language == "toml":
            show = [BINARY, "config", "show", "--config", project.write("block.toml", block)]
            secrets = dict.fromkeys(re.findall(r"\$\{(\w+)}", block), "a-secret-of-some-length")
            subprocess.run(show, env=env | secrets, stdout=subprocess.DEVNULL, check=True)
        elif language == "sql":
            script = project.write("block.sql", block)
            subprocess.run([BINARY, "sql", script], cwd=cwd, env=env, check=True)
        elif language == "console":
            for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, expected = re.split(r"\n(?!    )", step, maxsplit=1)
                if command.startswith("cd "):
                    cwd /= command[3:]
                    continue
                if command.startswith("export "):
                    env |= dict(it.split("=") for it in command.split()[1:])
                    continue
                done = subprocess.run(
                    command,
                    shell=True,
                    cwd=cwd,
                    env=env,
                    capture_output=True,
                    timeout=DEADLINE,
                    check=False,
                )
                assert (done.returncode, done.stdout.decode()) == (0, expected), done.stderr


@pytest.mark.parametrize(
    "page",
    [
        it
        for it in PAGES
        if it.stem
        not in [
            "cluster",
            "flights",
            "orders",
            "quickstart",
            "shop",
            "users",
            "sign-on",
            *ON_POSTGRES,
            *ON_A_SERVER,
            *WITH_PEERS,
        ]
    ],
    ids=lambda it: it.name,
)
def test_page(page: Path, project: Project) -> None:
    check(page, project)


def check(page: Path, project: Project, ports: dict[int, int] | None = None) -> None:
    follow(page, project, ports)
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("name", ON_A_SERVER)
def test_page_on_a_server(name: str, server: Served) -> None:
    server.project.env |= {"FRESHET_URL": server.url(), "BROKER": server.kafka()}
    check(ROOT / f"docs/{name}.md", server.project, {8099: free_port()})


def test_the_page_on_a_cluster(cluster: Cluster) -> None:
    project, db = cluster.project, cluster.db
    project.env |= {"SHARED": str(project.dir / "shared"), "PGDATABASE": db.name, "PGUSER": db.name}
    project.env["PGPASSWORD"] = PASSWORD
    ports = {5432: db.server.port, 8001: free_port(), 8002: free_port()}
    check_with_own_servers("cluster", project, ports)


def test_the_quickstart(project: Project) -> None:
    ports = {key: free_port() for key in PORTS}
    settings = ports | {"default-checkpoint-interval": "200ms"}
    for key, value in settings.items():
        project.env[f"FRESHET__{key.upper().replace('.', '__').replace('-', '_')}"] = str(value)
    check_with_own_servers("quickstart", project, {8000: ports["api.http-port"]})


def check_with_own_servers(name: str, project: Project, ports: dict[int, int]) -> None:
    try:
        check(ROOT / f"docs/{name}.md", project, ports)
    except BaseException:
        for file in project.dir.glob("*.pid"):
            with suppress(ProcessLookupError):
                os.kill(int(file.read_text()), signal.SIGKILL)
        raise


def test_the_page_on_users(admin: Served) -> None:
    admin.project.env |= {"FRESHET_URL": admin.url(), "PASSWORD": users.PASSWORD}
    check(ROOT / "docs/users.md", admin.project)


def test_the_page_on_single_sign_on(admin: Served) -> None:
    admin.sql("CREATE SECRET LDAP_PASSWORD AS 'word'")
    page = re.sub(
        r"\w+\.example\.com", f"127.0.0.1:{free_port()}", (ROOT / "docs/sign-on.md").read_text()
    )
    for block in re.findall(r"^```sql\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        assert "no one can sign in" in admin.notices(block)
    assert [it["type"] for it in admin.sql("SHOW IDENTITY PROVIDERS")] == ["oidc", "saml", "ldap"]


@pytest.mark.parametrize("name", ON_POSTGRES)
def test_page_on_postgres(name: str, project: Project) -> None:
    (set_up,) = re.findall(
        r"```postgresql\n(.*?)```", (ROOT / "docs/mirrors.md").read_text(), re.DOTALL
    )
    with Server.started(18) as server:
        for statement in [
            "CREATE ROLE app",
            "CREATE DATABASE shop OWNER app",
            *set_up.splitlines(),
        ]:
            server.admin(statement)
        project.env["SHOP_URL"] = f"postgresql://freshet:change-me@127.0.0.1:{server.port}/shop"
        project.env["PATH"] = f"{programs(18)}:{os.environ['PATH']}"
        test_page(ROOT / f"docs/{name}.md", project)


@pytest.mark.parametrize("name", WITH_PEERS)
def test_page_with_peers(name: str, project: Project, start: Start) -> None:
    ports = {4840: free_port(), 8099: free_port()}
    for usual, kind in WITH_PEERS[name].items():
        ports[usual] = (peer := start(kind)).port
        if kind is Nats:
            peer.ask(lambda it: it.jetstream().add_stream(name="ORDERS", subjects=["orders.>"]))
    check(ROOT / f"docs/{name}.md", project, ports)


@on_18
def test_the_orders_example(project: Project, db: Database, start: Start) -> None:
    with listening(Registry()) as registry, ExitStack() as stack:
        stack.callback((broker := Broker()).stop)
        broker.create("orders", 2)
        project.env |= {"BROKER": broker.address(), "REGISTRY_URL": registry}
        login = f"{db.name}:{quote(PASSWORD, safe='')}"
        project.env["SHOP_URL"] = f"postgresql://{login}@127.0.0.1:{db.server.port}/{db.name}"
        project.env["LD_LIBRARY_PATH"] = LIBRARIES
        project.env["PATH"] = f"{programs(18)}:{os.environ['PATH']}"
        check(ROOT / "docs/orders.md", project, {6379: start(Redis).port})


@on_18
def test_the_shop_example(db: Database, server: Served) -> None:
    project, login = server.project, f"{db.name}:{quote(PASSWORD, safe='')}"
    project.env |= {
        "FRESHET_URL": server.url(),
        "SHOP_URL": f"postgresql://{login}@127.0.0.1:{db.server.port}/{db.name}",
        "PATH": f"{programs(18)}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "clients/python/src"),
    }
    check(ROOT / "docs/shop.md", project)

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


def test_the_flights_equal_duckdbs_answer(tmp_path: Path) -> None:
    follow(ROOT / "docs/flights.md", Project(tmp_path))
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
