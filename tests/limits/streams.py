"""Durable streams, over HTTP and for Kafka clients."""

import gzip
import socket
import struct
import time
from contextlib import ExitStack, suppress

from confluent_kafka import Producer
from kafka.record.default_records import DefaultRecordBatchBuilder

from harness import DEADLINE, until
from machine import free_port
from served import Served
from test_replicas import Node
from test_replicas import settings as on_nats

from .rig import GIB, KIB, MIB, Limit, Refused, Rig, accepted


def stream(rig: Rig, options: str = "partitions = 1") -> str:
    rig.sql(f"CREATE STREAM {(name := rig.name())} WITH ({options})")
    return name


def write(rig: Rig, body: bytes, headers: dict[str, str] | None = None, to: str = "") -> int:
    line = f"POST /streams/{to or stream(rig)}/records"
    return int(rig.call(line, data=body, headers=headers)["records"])


def record(n: int) -> bytes:
    return b'"'.ljust(n - 2, b"x") + b'"\n'


def body(rig: Rig, n: int) -> bool:
    return write(rig, record(MIB) * (n // MIB) + b" " * (n % MIB)) == n // MIB


def compressed_body(rig: Rig, n: int) -> bool:
    return write(rig, gzip.compress(record(MIB)) * n, {"Content-Encoding": "gzip"}) == n


def named(rig: Rig, n: int) -> bool:
    rig.sql(f"CREATE STREAM {'s' * n}")
    return write(rig, b"1", to="s" * n) == 1


def partitions(rig: Rig, n: int) -> bool:
    name = stream(rig, f"partitions = {n}")
    written = rig.call(f"POST /streams/{name}/records?partition={n - 1}", data=b"1")
    rig.sql(f"DROP STREAM {name}")
    return written["offsets"][0]["partition"] == n - 1


def all_partitions(rig: Rig, n: int) -> bool:
    """The stream of the server's activity has one."""
    for at in range(1, n, 10_000):
        rig.sql(
            f"CREATE STREAM IF NOT EXISTS s{at}_{(size := min(10_000, n - at))} WITH (partitions = {size})"
        )
    return len(rig.sql("SHOW STREAMS")) >= n // 10_000


def page(rig: Rig, query: str) -> bool:
    write(rig, b"1", to=(name := stream(rig)))
    return len(rig.call(f"GET /streams/{name}/records?{query}")["records"]) == 1


def cursors(rig: Rig, names: list[str]) -> bool:
    path = f"/streams/{stream(rig)}/cursors"
    return all(rig.call(f"PUT {path}/{it}", {"offsets": {"0": 0}})["name"] == it for it in names)


def remembered_keys(rig: Rig, n: int) -> bool:
    server = rig.serve({"streams.max-idempotency-keys": 10})
    server.sql("CREATE STREAM s")
    for key in range(n):
        response = server.send("POST /streams/s/records", 1, headers={"Idempotency-Key": str(key)})
        accepted(response)
    return server.value("SELECT count(*) FROM s") == n


def produce(rig: Rig, n: int, codec: str = "none") -> bool:
    settings = {"bootstrap.servers": rig.server.kafka(), "message.max.bytes": 10**9}
    producer, errors = Producer(settings | {"compression.type": codec, "retries": 0}), []
    producer.produce(stream(rig), bytes(n), on_delivery=lambda error, _: errors.append(error))
    assert producer.flush(DEADLINE) == 0
    if errors[0]:
        raise Refused(errors[0].str())
    return True


def text(value: bytes) -> bytes:
    return struct.pack(">h", len(value)) + value


def ask(rig: Rig, api: int, version: int, request: bytes, on: Served | None = None) -> bytes:
    """The protocol can only hang up on a request as a whole, and the log has the reason."""
    server = on or rig.server
    frame, seen = struct.pack(">hhih", api, version, 7, -1) + request, len(server.lines())
    with (
        socket.create_connection(("127.0.0.1", server.ports["kafka"]), DEADLINE) as client,
        client.makefile("rb") as answers,
        suppress(ConnectionError),
    ):
        client.sendall(struct.pack(">i", len(frame)) + frame)
        if length := answers.read(4):
            return answers.read(int.from_bytes(length))[4:]
    until(lambda: server.lines()[seen:], "the reason")
    raise Refused(str(server.lines()[seen:]))


def kafka_request(rig: Rig, n: int) -> bool:
    """A produce request, whose records are no batch."""
    head = struct.pack(">hhii", -1, 1, 1000, 1) + text(stream(rig).encode())
    size = n - len(head) - 22
    return bool(ask(rig, 0, 3, head + struct.pack(">iii", 1, 0, size) + bytes(size)))


def kafka_connections(rig: Rig, n: int) -> bool:
    """Each asks for the versions of the protocol."""
    server, versions = rig.own(), struct.pack(">ihhih", 10, 18, 0, 7, -1)
    with ExitStack() as stack:
        for _ in range(n - 1):
            client = socket.create_connection(("127.0.0.1", server.ports["kafka"]), DEADLINE)
            stack.enter_context(client).sendall(versions)
            assert client.recv(KIB)
        return is_granted(ask(rig, 18, 0, b"", server)[:2])


def fetch_wait(rig: Rig, seconds: int) -> bool:
    """For a record that never comes."""
    topic = text(stream(rig).encode()) + struct.pack(">iiqi", 1, 0, 0, MIB)
    began = time.monotonic()
    ask(rig, 1, 4, struct.pack(">iiiibi", -1, seconds * 1000, 1, MIB, 0, 1) + topic)
    if (waited := time.monotonic() - began) < seconds:
        assert waited >= 30
        raise Refused("it answers sooner")
    return True


def replicas(rig: Rig, n: int) -> bool:
    folder, routes = rig.project().dir, [free_port() for _ in range(5)]
    nodes = [rig.hold(Node(folder / f"n{it}", route=it, routes=routes)) for it in routes]
    server = rig.own(on_nats(nodes))
    rig.sql(f"CREATE STREAM s (a INT) WITH (replicas = {n}); INSERT INTO s VALUES (1)", on=server)
    return server.value("SELECT sum(a) FROM s") == 1


def kafka_items(rig: Rig, n: int) -> bool:
    """Asks for a group's offsets in so many partitions, less the one topic."""
    topic = text(stream(rig).encode()) + struct.pack(f">{n}i", n - 1, *range(n - 1))
    return len(ask(rig, 9, 1, text(b"g") + struct.pack(">i", 1) + topic)) > n


def is_granted(code: bytes) -> bool:
    if int.from_bytes(code):
        raise Refused(f"code {int.from_bytes(code)}.")
    return True


def offset_note(rig: Rig, n: int) -> bool:
    group = text(b"g") + struct.pack(">ihq", -1, 0, -1)
    topic = text(stream(rig).encode()) + struct.pack(">iiq", 1, 0, 0) + text(b"x" * n)
    return is_granted(ask(rig, 8, 2, group + struct.pack(">i", 1) + topic)[-2:])


def join(rig: Rig, session: int = 10_000, protocols: int = 1, subscription: int = 0) -> bool:
    """From version 4 on, a member that fits is told at once to come back with an id: code 79."""
    head = text(rig.name().encode()) + struct.pack(">ii", session, 1000) + text(b"")
    each = text(b"range") + struct.pack(">i", subscription) + bytes(subscription)
    request = head + text(b"consumer") + struct.pack(">i", protocols) + each * protocols
    code = ask(rig, 11, 4, request)[4:6]
    return int.from_bytes(code) == 79 or is_granted(code)


def pipelined(server: Served, api: int, version: int, requests: list[bytes]) -> list[bytes]:
    """Thirty at a time, over one connection."""
    frames, given = [struct.pack(">hhih", api, version, 7, -1) + it for it in requests], []
    with (
        socket.create_connection(("127.0.0.1", server.ports["kafka"]), DEADLINE) as client,
        client.makefile("rb") as answers,
    ):
        for some in (frames[at : at + 30] for at in range(0, len(frames), 30)):
            client.sendall(b"".join(struct.pack(">i", len(it)) + it for it in some))
            given += [answers.read(int.from_bytes(answers.read(4)))[4:] for _ in some]
    return given


def invited(rig: Rig, groups: list[str]) -> bool:
    """One who has been told to come back with an id counts as a member for its session."""
    rest = struct.pack(">ii", 3_600_000, 1000) + text(b"") + text(b"consumer")
    rest += struct.pack(">i", 1) + text(b"range") + struct.pack(">i", 0)
    answers = pipelined(rig.own(), 11, 4, [text(it.encode()) + rest for it in groups])
    assert {int.from_bytes(it[4:6]) for it in answers[:10_000]} == {79}
    return int.from_bytes(code := answers[-1][4:6]) == 79 or is_granted(code)


def many_cursors(rig: Rig, n: int) -> bool:
    """All but the last are the offsets of Kafka groups."""
    (server := rig.own()).sql("CREATE STREAM s")
    rest = (
        struct.pack(">ihqi", -1, 0, -1, 1) + text(b"s") + struct.pack(">iiq", 1, 0, 0) + text(b"")
    )
    answers = pipelined(server, 8, 2, [text(b"g%d" % it) + rest for it in range(n - 1)])
    assert {it[-2:] for it in answers} == {bytes(2)}
    return bool(accepted(server.send("PUT /streams/s/cursors/last", {"offsets": {"0": 0}})))


def producers(rig: Rig, n: int) -> bool:
    """Each writes a batch, and then the first sends its own again."""
    (server := rig.own()).sql("CREATE STREAM s")

    def request(producer: int) -> bytes:
        builder = DefaultRecordBatchBuilder(2, 0, False, producer, 0, 0, KIB)
        builder.append(0, None, None, b"1", [])
        head, batch = struct.pack(">hhii", -1, -1, 1000, 1) + text(b"s"), builder.build()
        return head + struct.pack(">iii", 1, 0, len(batch)) + batch

    given = pipelined(server, 22, 0, [struct.pack(">hi", -1, 1000)] * n)
    first, *others = [request(int.from_bytes(it[6:14])) for it in given]
    for writes in [first], others, [first]:
        pipelined(server, 0, 3, writes)
    if (stored := server.value("SELECT count(*) FROM s")) == n + 1:
        raise Refused("the retry is taken for a new batch")
    return stored == n


def fetched(rig: Rig, megabytes: int) -> bool:
    """Of a stream each, since what one partition gives also ends with its segment, wherever a flush ended that."""
    request = struct.pack(">iiiibi", -1, 0, 0, GIB, 0, megabytes)
    for _ in range(megabytes):
        write(rig, record(MIB - KIB), to=(name := stream(rig)))
        request += text(name.encode()) + struct.pack(">iiqi", 1, 0, 0, GIB)
    size = len(ask(rig, 1, 4, request))
    if (got := round(size / MIB)) < megabytes:
        raise Refused(f"an answer of {got} MiB")
    return True


def before_signing_in(rig: Rig, n: int) -> bool:
    """Asks for the versions, with a long name of the client's software."""
    name = n - 17
    software = bytes([0, (name + 1) & 127 | 128, (name + 1) >> 7 & 127 | 128, (name + 1) >> 14])
    return bool(ask(rig, 18, 3, software + b"x" * name + b"\x021\0", rig.admin))


BODY, TOO_LARGE = "`api.max-body-size`, 32MiB", "Message size too large"
LIMITS = [
    Limit(
        "record",
        16 * MIB,
        "16",
        lambda rig, n: write(rig, record(n)),
        16 * MIB - 2 * KIB,
        (16 * MIB + 2, 32 * MIB),
    ),
    Limit("body", 32 * MIB, BODY, body, past=(32 * MIB + 1, 128 * MIB)),
    Limit("compressed body", 32, BODY, compressed_body, past=(33, 10_000)),
    Limit(
        "tiny records",
        16 * MIB,
        "more than 96MiB of memory",
        lambda rig, n: write(rig, b"1\n" * n) == n,
        4 * MIB,
        (16 * MIB,),
        is_heavy=True,
    ),
    Limit("name", 249, "up to 249", named),
    Limit("partitions", 10_000, "from 1 to 10000", partitions),
    Limit(
        "all partitions",
        100_000,
        "100000 partitions together",
        all_partitions,
        past=(100_001,),
        is_heavy=True,
    ),
    Limit(
        "idempotency key",
        KIB,
        "1 to 1024 bytes",
        lambda rig, n: write(rig, b"1", {"Idempotency-Key": "k" * n}),
    ),
    Limit("idempotency keys", 10, "streams.max-idempotency-keys", remembered_keys, past=(11,)),
    Limit("page", 100_000, "from 1 to 100000", lambda rig, n: page(rig, f"limit={n}")),
    Limit("wait", 50, "at most 50s", lambda rig, n: page(rig, f"wait={n}s")),
    Limit("cursor name", KIB, "1 to 1024 bytes", lambda rig, n: cursors(rig, ["c" * n])),
    Limit("kafka batch", 16 * MIB, TOO_LARGE, produce, 16 * MIB - KIB, (16 * MIB, 31 * MIB)),
    *(
        Limit(
            f"kafka {codec} batch",
            64 * MIB,
            TOO_LARGE,
            lambda rig, n, codec=codec: produce(rig, n, codec),
            64 * MIB - KIB,
            (64 * MIB,),
            is_heavy=codec != "zstd",
        )
        for codec in ["gzip", "snappy", "lz4", "zstd"]
    ),
    Limit(
        "kafka request", 32 * MIB, "past the limit of 33554432", kafka_request, past=(32 * MIB + 1,)
    ),
    Limit("kafka items", 250_000, "too many items", kafka_items),
    Limit("kafka offset note", 4 * KIB, "code 12.", offset_note, past=(4 * KIB + 1, 32_000)),
    Limit("kafka session", 3_600_000, "code 26.", lambda rig, n: join(rig, session=n)),
    Limit("kafka assignors", 32, "code 23.", lambda rig, n: join(rig, protocols=n)),
    Limit("kafka subscription", MIB, "code 23.", lambda rig, n: join(rig, subscription=n)),
    Limit("kafka stranger", 64 * KIB, "past the limit of 65536", before_signing_in),
    Limit("kafka fetch", 8, "an answer of 8 MiB", fetched, past=(9,)),
    Limit(
        "kafka groups",
        10_000,
        "code 81.",
        lambda rig, n: invited(rig, [f"g{it}" for it in range(n)]),
        past=(10_001,),
    ),
    Limit(
        "kafka members",
        10_000,
        "code 81.",
        lambda rig, n: invited(rig, ["g"] * n),
        past=(10_001, 20_000),
        is_heavy=True,
    ),
    Limit("kafka producers", 10_000, "a new batch", producers, past=(10_001,), is_heavy=True),
    Limit("cursors", 10_000, "10000 cursors", many_cursors, past=(10_001,), is_heavy=True),
    Limit(
        "kafka connections",
        1024,
        "`kafka` takes 1024 at once",
        kafka_connections,
        past=(1025,),
        is_heavy=True,
    ),
    Limit("kafka fetch seconds", 30, "it answers sooner", fetch_wait, 2, (60,), is_heavy=True),
    Limit("replicas", 5, "from 1 to 5", replicas, past=(6,), is_heavy=True),
]
