"""What connectors take from other systems and hold for them, against stand-ins."""

import json
import threading
from collections.abc import Callable
from functools import partial

from gateway import Reply, Request, as_json, listening
from harness import Row, until
from peers.base import PASSWORD
from peers.http import Service
from peers.redis import Redis

from .rig import GIB, KIB, MIB, Limit, Refused, Rig


def service(rig: Rig, answer: Callable[[Request], Reply]) -> str:
    return f"CREATE CONNECTION c TYPE http WITH (url = '{rig.hold(listening(answer))}', timeout = '5m');"


def read(rig: Rig, answer: Callable[[Request], Reply], options: str = "") -> list[Row]:
    table = (
        f"CREATE TABLE t (a INT) WITH (connection = 'c', path = 'a', on_error = 'fail'{options})"
    )
    return rig.script(f"{service(rig, answer)} {table}; SELECT sum(a) AS n FROM t")


def record(n: int) -> bytes:
    return b'{"a": 1, "b": "'.ljust(n - 2, b"x") + b'"}'


def reply(rig: Rig, n: int) -> bool:
    body = (record(MIB - 1) + b"\n") * (n // MIB) + b" " * (n % MIB)
    return read(rig, lambda _: (200, {}, body)) == [{"n": n // MIB}]


def message(rig: Rig, n: int) -> bool:
    return read(rig, lambda _: (200, {}, record(n))) == [{"n": 1}]


def event(rig: Rig, n: int) -> bool:
    answer = 200, {"content-type": "text/event-stream"}, b"data: %s\n\n" % record(n)
    return read(rig, lambda _: answer, ", mode = 'sse'") == [{"n": 1}]


def pages(rig: Rig, n: int) -> bool:
    def answer(request: Request) -> Reply:
        page = int(request.query.get("page", 1))
        return 200, {"link": f"</a?page={page + 1}>; rel=next"} if page < n else {}, record(20)

    return read(rig, answer) == [{"n": n}]


def requests_for(rig: Rig, rows: str, options: str = "") -> list[bytes]:
    bodies = []

    def answer(request: Request) -> Reply:
        bodies.append(request.body)
        return 204, {}, b""

    table = f"CREATE TABLE t WITH (connection = 'c', path = 'a'{options})"
    rig.script(f"{service(rig, answer)} {table} AS {rows}")
    return bodies


def batch_size(rig: Rig, n: int) -> bool:
    bodies = requests_for(rig, "SELECT * FROM range(2000)", f", batch_size = {n}")
    return [len(json.loads(it)) for it in bodies] == [2000]


def request_size(rig: Rig, megabytes: int) -> bool:
    rows = megabytes * 16
    bodies = requests_for(rig, f"SELECT repeat('x', {63 * KIB}) AS a FROM range({rows})")
    assert sum(len(json.loads(it)) for it in bodies) == rows and max(map(len, bodies)) <= 4 * MIB
    if bodies[1:]:
        raise Refused("several requests")
    return True


def backlog(rig: Rig, megabytes: int, options: str, is_down: bool) -> bool:
    """Its target is down, or hangs. All is read, or else the pipeline says that it waits."""
    ended, rows = threading.Event(), megabytes * KIB
    connection = service(rig, lambda _: (is_down or ended.wait()) and (503, {}, b""))
    rig.caps.callback(ended.set)
    server = rig.own()
    server.deploy(f"""{connection} CREATE CONNECTION g TYPE generator;
        CREATE TABLE many (k BIGINT) WITH (connection = 'g', rows = {rows});
        CREATE TABLE t WITH (connection = 'c', path = 'a', {options}) AS SELECT repeat('x', 1000) AS a FROM many""")

    def is_settled() -> bool:
        sinks = (
            "SELECT is_full, backlog_bytes FROM system.graph WHERE is_full OR backlog_bytes > $1"
        )
        found = server.sql(sinks, rows * 1000)
        if any(it["is_full"] for it in found):
            raise Refused(f"it waits, with {found[0]['backlog_bytes'] // MIB} MiB")
        return bool(found) and server.status()["rows_read"] == rows

    until(is_settled)
    return True


def unread(rig: Rig, megabytes: int) -> bool:
    """Messages that their server doesn't keep come while the pipeline waits for its sink."""
    project = rig.project()
    redis, web = rig.hold(Redis(project.dir / "redis")), rig.hold(Service(project.dir / "web"))
    server, outlet, web.relay.is_down = rig.own(), web.outlet(None), True
    server.sql(f"CREATE SECRET PASSWORD AS '{PASSWORD}'")
    server.deploy(f"""{redis.declaration()} {web.declaration().replace("peer", "web", 1)}
        CREATE TABLE t (n BIGINT) WITH (connection = 'peer', channel = 'c');
        CREATE TABLE out WITH (connection = 'web', {outlet.options}) AS SELECT n, '' AS pad FROM t""")
    until(lambda: redis.client.publish("c", "{}"))
    until(lambda: server.sql("SELECT 1 FROM system.graph WHERE is_full"))
    for _ in range(megabytes):
        redis.client.publish("c", record(MIB - KIB))
        until(lambda: not any(int(it["omem"]) for it in redis.client.client_list("pubsub")))
    web.relay.is_down = False

    def dropped() -> int:
        return sum(int(it.split()[0]) for it in server.project.errors("gap"))

    until(lambda: len(outlet.got()) + dropped() == megabytes + 1)
    if dropped():
        raise Refused(f"a gap after {len(outlet.got()) - 1} MiB")
    return True


def keyed(rig: Rig, connection: str, options: str, n: int) -> None:
    rig.script(f"""CREATE CONNECTION c TYPE {connection};
        CREATE TABLE t WITH (connection = 'c', {options}, key = 'k') AS SELECT repeat('x', {n}) AS k""")


def opensearch_key(rig: Rig, n: int) -> bool:
    sent = []

    def answer(request: Request) -> Reply:
        sent.extend(request.body.splitlines())
        return as_json(200, {"errors": False, "items": [{"index": {"status": 201}}]})

    keyed(rig, f"opensearch WITH (url = '{rig.hold(listening(answer))}')", "index = 'i'", n)
    return json.loads(sent[0])["index"]["_id"] == "x" * n


def kinesis_key(rig: Rig, n: int) -> bool:
    sent = []

    def answer(request: Request) -> Reply:
        sent.extend(json.loads(request.body).get("Records", []))
        summary = {"StreamCreationTimestamp": 1, "StreamStatus": "ACTIVE"}
        return as_json(200, {"StreamDescriptionSummary": summary, "Records": [{"ShardId": "a"}]})

    place = f"endpoint = '{rig.hold(listening(answer))}', region = 'eu-west-1'"
    keyed(
        rig,
        f"kinesis WITH ({place}, access_key_id = 'a', secret_access_key = 'b')",
        "stream = 's'",
        n,
    )
    return [it["PartitionKey"] for it in sent] == ["x" * n]


def topic_partitions(rig: Rig, n: int) -> bool:
    """Of two topics, which are streams of a server."""
    server = rig.own()
    server.sql(f"""CREATE STREAM s1 (a INT) WITH (partitions = {n // 2}); INSERT INTO s1 VALUES (1);
        CREATE STREAM s2 (a INT) WITH (partitions = {n - n // 2}); INSERT INTO s2 VALUES (1)""")
    return (
        rig.script(f"""CREATE CONNECTION k TYPE kafka WITH (brokers = '{server.kafka()}');
        CREATE TABLE t (a INT) WITH (connection = 'k', topic = ['s1', 's2']); SELECT sum(a) AS n FROM t""")
        == [{"n": 2}]
    )


def catalog(rig: Rig, tables: int = 1, size: int = 0) -> bool:
    """They are in one namespace. `size` is that of its first answer."""

    def answer(request: Request) -> Reply:
        if request.path.endswith("/config"):
            return 200, {}, b'{"defaults": {}, "overrides": {}}'.ljust(size)
        if request.path.endswith("/tables"):
            names = [{"namespace": ["a"], "name": f"t{it}"} for it in range(tables)]
            return as_json(200, {"identifiers": names})
        return as_json(200, {"namespaces": [] if request.query.get("parent") else [["a"]]})

    connection = f"CREATE CONNECTION c TYPE iceberg WITH (uri = '{rig.hold(listening(answer))}')"
    return f"has {tables} tables" in str(rig.script(f"{connection}; TEST CONNECTION c"))


def documents(rig: Rig, n: int) -> bool:
    counts = []

    def answer(request: Request) -> Reply:
        counts.append(request.body.count(b"\n") // 2)
        return as_json(200, {"errors": False, "items": [{"create": {"status": 201}}] * counts[-1]})

    rig.script(f"""CREATE CONNECTION c TYPE opensearch WITH (url = '{rig.hold(listening(answer))}');
        CREATE TABLE t WITH (connection = 'c', index = 'i') AS SELECT * FROM range({n})""")
    assert sum(counts) == n
    if max(counts) < n:
        raise Refused(f"requests of up to {max(counts)}.")
    return True


SPOOL = "when_down = 'spool', max_spool_size = '{}MiB'"
LIMITS = [
    Limit("reply", 64 * MIB, "larger than 64MiB", reply, past=(64 * MIB + 1, 256 * MIB), light=MIB),
    Limit(
        "message", 16 * MIB, "larger than 16MiB", message, past=(16 * MIB + 1, 60 * MIB), light=MIB
    ),
    Limit(
        "event",
        16 * MIB,
        "larger than 16MiB",
        event,
        16 * MIB - KIB,
        (16 * MIB + 1, 160 * MIB),
        is_heavy=True,
    ),
    Limit("pages", 10_000, "more than 10,000 pages", pages, past=(10_001,), is_heavy=True),
    Limit("batch_size", 100_000, "from 1 to 100000", batch_size),
    Limit("request MiB", 4, "several requests", request_size, 3, (5,)),
    Limit(
        "sink's spool",
        8,
        "it waits",
        partial(backlog, options=SPOOL.format(8), is_down=True),
        7,
        (9, 10**6),
    ),
    Limit(
        "sink's spool past memory",
        512,
        "it waits",
        partial(backlog, options=SPOOL.format(512), is_down=True),
        480,
        (10**6,),
        memory=GIB // 2,
        is_heavy=True,
    ),
    Limit(
        "slow target",
        128,
        "it waits",
        partial(backlog, options="when_down = 'wait'", is_down=False),
        120,
        (140, 10**6),
        is_heavy=True,
    ),
    Limit("unread MiB", 64, "a gap after 6", unread, 60, (70, 640), memory=GIB // 2, is_heavy=True),
    Limit("opensearch key", 512, "from 1 to 512 bytes", opensearch_key),
    Limit("kinesis key", 256, "from 1 to 256 characters", kinesis_key),
    Limit(
        "topics' partitions",
        10_000,
        "10000 partitions",
        topic_partitions,
        past=(10_001, 20_000),
        is_heavy=True,
    ),
    Limit(
        "catalog's answer",
        256 * MIB,
        "limit of 256 MiB",
        lambda rig, n: catalog(rig, size=n),
        past=(256 * MIB + 1,),
        is_heavy=True,
    ),
    Limit(
        "catalog's names",
        10**6,
        "a million names",
        lambda rig, n: catalog(rig, tables=n - 1),
        past=(10**6 + 1,),
        is_heavy=True,
    ),
    Limit("opensearch documents", 5000, "up to 5000.", documents, past=(5001,)),
]
