"""REST, the Postgres wire, Flight SQL and MCP; and the turns that queries wait for."""

import json
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection

import adbc_driver_manager
import psycopg
import pyarrow

from harness import DEADLINE, Row, until

from .rig import GIB, KIB, MIB, Limit, Refused, Rig, accepted, listed
from .sql import DEEP, NESTED


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except (psycopg.Error, adbc_driver_manager.Error) as error:
        raise Refused(str(error)[:2000]) from None


def rest_body(rig: Rig, n: int) -> bool:
    body = json.dumps({"sql": "SELECT 1 AS n"}).ljust(n)
    return rig.call("POST /sql", data=body)["rows"] == [{"n": 1}]


def rest_nesting(rig: Rig, n: int) -> bool:
    body = f'{{"sql": "SELECT $1 IS NULL AS n", "params": [{"[" * n}1{"]" * n}]}}'
    return rig.call("POST /sql", data=body)["rows"] == [{"n": False}]


def list_items(rig: Rig, n: int) -> bool:
    return rig.sql("SELECT cardinality($1) AS n", [1] * n) == [{"n": n}]


def parameters(rig: Rig, n: int) -> bool:
    return rig.sql(f"SELECT ${n} AS n", *range(1, n + 1)) == [{"n": n}]


def sign_in_body(rig: Rig, n: int) -> bool:
    body = json.dumps({"username": "admin", "password": "correct horse"}).ljust(n)
    return "access_token" in accepted(rig.admin.send("POST /auth/login", data=body))


def by_postgres(rig: Rig, query: str, *params: object) -> object:
    with refusing(), rig.server.postgres() as connection:
        return connection.execute(query, params or None).fetchall()[0][0]


def by_flight(rig: Rig, query: str, *params: object) -> object:
    options = {"adbc.flight.sql.client_option.with_max_msg_size": str(GIB)}
    with refusing(), rig.server.flight(**options) as connection, connection.cursor() as cursor:
        return cursor.execute(query, params or None).fetchall()[0][0]


def by_each(rig: Rig, query: str) -> bool:
    """All doors take it, or all refuse it in the same words."""
    refusals = []
    for door in (lambda rig, query: rig.sql(query)[0]["n"], by_postgres, by_flight):
        try:
            assert door(rig, query) == 1
        except Refused as refusal:
            refusals.append(str(refusal))
    if refusals:
        assert [NESTED in it or DEEP in it for it in refusals] == [True] * 3, refusals
        raise Refused(refusals[0])
    return True


def message(kind: bytes, body: bytes) -> bytes:
    return kind + struct.pack(">i", len(body) + 4) + body


def extended(rig: Rig, messages: list[bytes]) -> bytes:
    """Gives the kinds of the answers. No driver names its portals, or sends so much at once."""
    with (
        socket.create_connection(("127.0.0.1", rig.server.ports["pgwire"]), DEADLINE) as client,
        client.makefile("rb") as answers,
    ):
        client.sendall(b"".join([GREETING, *messages, message(b"S", b"")]))
        kinds = b""
        while kinds.count(b"Z") < 2:
            kind, length = struct.unpack(">ci", answers.read(5))
            kinds, body = kinds + kind, answers.read(length - 4)
            if kind == b"E":
                raise Refused(body.decode())
        return kinds


def parse(name: object, query: str = "SELECT 1") -> bytes:
    return message(b"P", f"{name}\0{query}\0\0\0".encode())


def prepared(rig: Rig, n: int, query: str = "SELECT 1") -> bool:
    return extended(rig, [parse(i, query) for i in range(n)]).count(b"1") == n


def postgres_message(rig: Rig, n: int) -> bool:
    """Binds a parameter. Of one that is too large only the start is sent, as no more is read."""
    size = min(n, 32 * MIB) - 16
    bind = b"B" + struct.pack(">ihhhi", n, 0, 0, 1, size) + b"x" * size * (n <= 32 * MIB) + bytes(2)
    return b"2" in extended(rig, [parse("", "SELECT $1::TEXT"), bind])


def portals(rig: Rig, n: int) -> bool:
    binds = [message(b"B", f"{i}\0s\0".encode() + bytes(6)) for i in range(n)]
    return extended(rig, [parse("s"), *binds]).count(b"2") == n


def flight_rows(rig: Rig, n: int) -> bool:
    with refusing(), rig.server.flight() as connection, connection.cursor() as cursor:
        rows = pyarrow.record_batch({"n": range(n)})
        return len(cursor.execute("SELECT $1::BIGINT", rows).fetchall()) == n


def connections(rig: Rig, n: int) -> bool:
    server = rig.serve({})
    with refusing(), ExitStack() as stack:
        opened = [stack.enter_context(server.postgres()) for _ in range(n)]
        return opened[-1].execute("SELECT 1").fetchall() == [(1,)]


def flight_connections(rig: Rig, n: int) -> bool:
    """Their process ends without closing them: for ADBC, to close one takes longer the more are open."""
    clients = f"""import os, adbc_driver_flightsql.dbapi as adbc
uri = "grpc://127.0.0.1:{rig.own().ports["flight"]}"
held = []
try:
    for _ in range({n}):
        held.append(cursor := adbc.connect(uri, autocommit=True).cursor())
        assert cursor.execute("SELECT 1").fetchall() == [(1,)]
    print("answered", flush=True)
except Exception as error:
    print(repr(error), flush=True)
os._exit(0)"""
    said = subprocess.check_output([sys.executable, "-c", clients], text=True, timeout=DEADLINE)
    if said != "answered\n":
        raise Refused(said)
    return True


def columns(rig: Rig, n: int) -> bool:
    return by_postgres(rig, f"VALUES ({listed('1', n)})") == 1


def by_mcp(rig: Rig, query: str, size: int = 0) -> list[Row]:
    call = {"name": "run_sql", "arguments": {"sql": query}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    response = rig.server.http.post(
        rig.server.url() + "/mcp", body.ljust(size), headers=headers, timeout=DEADLINE
    )
    result = accepted(response)["result"]
    if result.get("isError"):
        raise Refused(str(result["content"])[:2000])
    if (answer := result["structuredContent"])["truncated"]:
        raise Refused(f"truncated after {len(answer['rows'])} rows")
    return list(answer["rows"])


def mcp_bytes(rig: Rig, thousands: int) -> bool:
    """As JSON, each row has 999 bytes and a comma."""
    return len(by_mcp(rig, f"SELECT repeat('x', 991) AS a FROM range({thousands})")) == thousands


def queries(rig: Rig, n: int, settings: dict[str, object]) -> bool:
    """Each keeps its turn while its answer is not read."""
    server = rig.own(settings | {"query.queue-timeout": "10ms"})
    for _ in range(n):
        response = rig.hold(server.send("POST /sql", {"sql": ENDLESS}, stream=True))
        assert response.ok or accepted(response)
    return server.metrics()["freshet_queries_running"] == n


def queue(rig: Rig, n: int) -> bool:
    server = rig.own({"query.max-concurrent": 1, "query.queue-timeout": "1h"})
    clients = [HTTPConnection("127.0.0.1", server.ports["api"], DEADLINE) for _ in range(n)]
    with server.send("POST /sql", {"sql": ENDLESS}, stream=True):
        for at, client in enumerate(clients):
            rig.caps.callback(client.close)
            if at == 1000:
                until(lambda: server.metrics()["freshet_queries_queued"] == 1000)
            client.request("POST", "/api/v1/sql", json.dumps({"sql": "SELECT 1"}))
            if at == 1000:
                raise Refused(
                    f"{(last := client.getresponse()).status}: {json.load(last)['detail']}"
                )
        until(lambda: server.metrics()["freshet_queries_queued"] == n)
    return all(it.getresponse().status == 200 for it in clients)


def http_connections(rig: Rig, n: int, listener: str, path: str) -> bool:
    server = rig.own()
    with ExitStack() as stack:
        for _ in range(n):
            client = HTTPConnection("127.0.0.1", server.ports[listener], DEADLINE)
            stack.enter_context(closing(client)).request("GET", path)
            body = (response := client.getresponse()).read()
            if response.status != 200:
                break
    until(lambda: server.admin("/health/ready").ok)
    if response.status != 200:
        raise Refused(body.decode())
    return True


def silence(rig: Rig, seconds: int, listener: str, begun: bytes, rest: bytes) -> bool:
    """Sends the rest after so long, unless the server has ended the connection by then."""
    with socket.create_connection(("127.0.0.1", rig.server.ports[listener]), seconds) as client:
        client.sendall(begun)
        with suppress(TimeoutError):
            while client.recv(KIB):
                pass
            raise Refused("the connection has ended")
        client.settimeout(DEADLINE)
        client.sendall(rest)
        return bool(client.recv(1))


def patience(name: str, seconds: int, listener: str, whole: bytes, sent: int) -> Limit:
    attempt = partial(silence, listener=listener, begun=whole[:sent], rest=whole[sent:])
    return Limit(name, seconds, "has ended", attempt, 5, (seconds + 30,), is_heavy=True)


ENDLESS = "SELECT * FROM range(1000000000000)"
GREETING = message(b"", struct.pack(">i", 3 << 16) + b"user\0ann\0database\0lake\0\0")
REQUEST = (
    b'POST /api/v1/sql HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 18\r\n\r\n{"sql":"SELECT 1"}'
)
MCP_HEADERS = b"Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
BODY = "api.max-body-size"
LIMITS = [
    Limit("rest body", 32 * MIB, BODY, rest_body, past=(32 * MIB + 1, 128 * MIB)),
    Limit("rest nesting", 1, "or a list of one of those", rest_nesting, past=(2, 10**6)),
    Limit("rest list", 100_000, "up to 100000 parameters", list_items, 99_999),
    Limit("rest parameters", 65_535, "65535 parameters", parameters, past=(65_536,)),
    Limit("sign-in body", 64 * KIB, "64KiB", sign_in_body),
    Limit(
        "parentheses",
        200,
        NESTED,
        lambda rig, n: by_each(rig, f"SELECT {'(' * n}1{')' * n} AS n"),
        195,
    ),
    Limit(
        "operators",
        1000,
        DEEP,
        lambda rig, n: by_each(rig, f"SELECT 1{' * 1' * (n - 1)} AS n"),
        light=100,
    ),
    Limit("postgres message", 32 * MIB, BODY, postgres_message, past=(32 * MIB + 1, 320 * MIB)),
    Limit(
        "postgres list",
        100_000,
        "that Freshet can hold",
        lambda rig, n: by_postgres(rig, "SELECT cardinality(%s)", [1] * n) == n,
        99_999,
        is_heavy=True,
    ),
    Limit("postgres columns", 32_767, "32,767 columns", columns, past=(32_768,), is_heavy=True),
    Limit("postgres portals", 64, "64 open portals", portals),
    Limit(
        "postgres statements",
        10_000,
        "10000 prepared statements",
        prepared,
        past=(10_001,),
        is_heavy=True,
    ),
    Limit(
        "postgres prepared MiB",
        64,
        "64 MiB together",
        lambda rig, n: prepared(rig, n, f"SELECT 1 /*{'x' * (MIB - 20)}*/"),
        63,
        (66,),
        is_heavy=True,
    ),
    Limit(
        "postgres connections",
        1024,
        "too many connections",
        connections,
        past=(1025,),
        is_heavy=True,
    ),
    Limit(
        "flight message",
        32 * MIB,
        "too large",
        lambda rig, n: by_flight(rig, "SELECT octet_length($1::TEXT)", "x" * n) == n,
        32 * MIB - KIB,
        (32 * MIB,),
    ),
    Limit("flight rows", 10_000, "limited to 10000 rows", flight_rows, light=10),
    Limit(
        "mcp rows",
        200,
        "truncated after 200 rows",
        lambda rig, n: len(by_mcp(rig, f"SELECT * FROM range({n})")) == n,
        past=(201, 10**12),
    ),
    Limit("mcp kilobytes", 100, "truncated after 100 rows", mcp_bytes, past=(101, 10**9)),
    Limit(
        "mcp body",
        32 * MIB,
        BODY,
        lambda rig, n: by_mcp(rig, "SELECT 1 AS n", n) == [{"n": 1}],
        past=(32 * MIB + 1, 128 * MIB),
    ),
    Limit(
        "a user's queries",
        32,
        "the user anonymous is at the limit of 32",
        partial(queries, settings={}),
        past=(33,),
        is_heavy=True,
    ),
    Limit(
        "queries",
        100,
        "the server is at the limit of 100",
        partial(queries, settings={"query.max-concurrent-per-user": 1000}),
        past=(101,),
        is_heavy=True,
    ),
    Limit(
        "waiting queries",
        1000,
        "429: too many queries: 1000 are waiting",
        queue,
        past=(1001,),
        is_heavy=True,
    ),
    Limit(
        "rest connections",
        1024,
        "too many connections",
        partial(http_connections, listener="api", path="/api/v1/pipelines"),
        past=(1025,),
        is_heavy=True,
    ),
    Limit(
        "admin connections",
        256,
        "too many connections",
        partial(http_connections, listener="admin", path="/health/ready"),
        past=(257,),
    ),
    patience("seconds to sign in", 10, "pgwire", GREETING, 4),
    patience("seconds for a head", 60, "api", REQUEST, 4),
    patience(
        "seconds for an agent's body",
        60,
        "api",
        REQUEST.replace(b"api/v1/sql", b"mcp").replace(b"Content-L", MCP_HEADERS + b"Content-L"),
        -4,
    ),
    patience("seconds for a body", 60, "api", REQUEST, -4),
    Limit(
        "flight connections",
        1024,
        "`flight` takes 1024 at once",
        flight_connections,
        past=(1025,),
        is_heavy=True,
    ),
]
