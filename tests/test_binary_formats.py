"""Avro and Protobuf, against fastavro and Google's own compiler and library."""

import io
import json
import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import fastavro
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from google.protobuf import descriptor_pb2, message_factory, proto

from broker import Broker
from gateway import listening
from harness import DEADLINE, Project, Row
from peers.registry import Registry


def record(name: str = "Order", /, **fields: object) -> Row:
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": k, "type": v} for k, v in fields.items()],
    }


def logical(kind: str, meaning: str, **rest: object) -> Row:
    return {"type": kind, "logicalType": meaning} | rest


ALL = record(
    id="long",
    price=logical("bytes", "decimal", precision=12, scale=2),
    wide=logical("fixed", "decimal", name="Wide", size=16, precision=38, scale=0),
    day=[logical("int", "date"), "null"],
    at=["null", logical("long", "timestamp-micros")],
    opens=logical("int", "time-millis"),
    state={"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]},
    blob="bytes",
    ratio="double",
    items={"type": "array", "items": record("Item", name="string", weight="float")},
    tags={"type": "map", "values": ["null", "boolean"]},
)
ROWS: list[Row] = [
    {
        "id": id,
        "price": Decimal(price),
        "wide": Decimal(wide),
        "day": day,
        "at": day and datetime(1969, 12, 31, 23, 59, 59, 999999, UTC),
        "opens": time(8, 30),
        "state": "PAID",
        "blob": b"\0\xff",
        "ratio": ratio,
        "items": [{"name": 'a "b"\n ü', "weight": 1.5}] * (id % 3),
        "tags": {"x": None, "y": True},
    }
    for id, price, wide, day, ratio in [
        (-(2**63), "-0.01", 1 - 10**38, date(1901, 2, 3), float("-inf")),
        (0, "1.28", 0, None, 1e-300),
        (2**63 - 1, "9999999999.99", 10**38 - 1, date(9999, 12, 31), 0.1),
    ]
]


def container(schema: Row, rows: list[Row], codec: str = "null") -> bytes:
    fastavro.writer(out := io.BytesIO(), schema, rows, codec, sync_interval=100)
    return out.getvalue()


def datum(schema: object, row: object) -> bytes:
    fastavro.schemaless_writer(out := io.BytesIO(), schema, row)
    return out.getvalue()


def test_avro_files_give_what_was_written_in_every_codec(project: Project) -> None:
    for codec in "null", "deflate", "snappy", "zstandard":
        project.write(f"in/{codec}.avro", container(ALL, ROWS, codec))
    project.write("in/none.avro", container(ALL, []))
    project.run("CREATE TABLE copy AS SELECT * FROM 'in/'")
    got = sorted(project.rows("public.copy"), key=lambda it: it["id"])
    assert [it | {"tags": dict(it["tags"])} for it in got] == [it for it in ROWS for _ in range(4)]


def test_a_followed_avro_file_is_read_once_and_a_damaged_one_is_named(project: Project) -> None:
    whole = container(record(n="long"), [{"n": n} for n in range(300)])
    script = """CREATE TABLE t (n INT, later VARCHAR) WITH (path = 'a.avro', follow = true);
        CREATE TABLE copy AS SELECT * FROM t"""
    for length in len(whole) // 2, len(whole):
        project.write("a.avro", whole[:length])
        project.run(script, "--until-caught-up")
    assert project.column("public.copy", "n") == [*range(300)]
    for content, said in [
        (whole[:-3], "truncated"),
        (whole[:-1] + b"\0\0", "damaged"),
        (b"{}\n\n\n", "no Avro"),
    ]:
        project.write("b.avro", content)
        error = project.sql("SELECT * FROM 'b.avro'", code=1).err
        assert said in error and "b.avro" in error


def test_each_line_of_a_raw_file_is_a_value(project: Project) -> None:
    project.write("a.log", b'\xef\xbb\xbf21.5\r\n{"a"\n\xff\n7')
    read = "CREATE TABLE t {} WITH (path = 'a.log', format = 'raw', on_error = 'skip'); SELECT * FROM t"
    assert [it["value"] for it in project.batch(read.format("")).rows] == ["21.5", '{"a"', "7"]
    assert project.batch(read.format("(x DOUBLE)")).rows == [{"x": 21.5}, {"x": 7}]


SHARED = 'syntax = "proto3"; package shop; message Item { string name = 1; }'
ORDERS = """syntax = "proto3"; package shop;
import "shared.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";
message Other { map<string, string> first = 1; message Inner { int64 id = 1; } }
message Order {
  enum State { NEW = 0; PAID = 1; }
  sint64 id = 1; optional string note = 2; State state = 3; repeated Item items = 4; map<int32, bool> flags = 5;
  google.protobuf.Timestamp placed_at = 6; google.protobuf.DoubleValue weight = 7;
}"""
COLUMNS = """(id BIGINT, note VARCHAR, state VARCHAR, items STRUCT<name VARCHAR>[], flags VARCHAR,
    placed_at TIMESTAMP, weight DOUBLE)"""
EXPECTED = [
    dict.fromkeys(["note", "placed_at", "weight"])
    | {"id": 0, "state": "NEW", "items": [], "flags": "{}"},
    {
        "id": -7,
        "note": "",
        "state": "PAID",
        "items": [{"name": "ü"}],
        "flags": '{"3":true}',
        "placed_at": "1970-01-01T00:00:01.000002",
        "weight": 0,
    },
]


@pytest.fixture
def orders(project: Project) -> list[Any]:
    project.write("protos/shared.proto", SHARED)
    project.write("protos/orders.proto", ORDERS)
    options = ["-Iprotos", "--include_imports", "--descriptor_set_out=orders.desc", "orders.proto"]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", *options], cwd=project.dir, check=True
    )
    files = descriptor_pb2.FileDescriptorSet.FromString((project.dir / "orders.desc").read_bytes())
    order = message_factory.GetMessages(files.file)["shop.Order"]
    own = {"items": [{"name": "ü"}], "flags": {3: True}, "weight": {"value": 0}}
    return [order(), order(id=-7, note="", state=1, placed_at={"seconds": 1, "nanos": 2000}, **own)]


@pytest.mark.parametrize("schema", ["protos/orders.proto", "orders.desc"])
def test_protobuf_files(project: Project, orders: list[Any], schema: str) -> None:
    with (project.dir / "a.bin").open("wb") as out:
        for order in orders:
            proto.serialize_length_prefixed(order, out)
    script = f"""CREATE TABLE t {COLUMNS} WITH (path = 'a.bin', format = 'protobuf', schema_file = '{schema}' {{}});
        SELECT * FROM t"""
    assert project.batch(script.format(", message = 'Order'")).rows == EXPECTED
    described = project.batch(
        script.format(", message = 'Order'")
        .replace(COLUMNS, "")
        .replace("SELECT * FROM", "DESCRIBE")
    ).rows
    assert [it["type"] for it in described][-3:] == ["MAP(INT, BOOLEAN)", "TIMESTAMPTZ", "DOUBLE"]
    assert "shop.Other, shop.Order" in project.batch(script.format(""), code=2).err


class Cluster:
    def __init__(self, url: str, registry: Registry) -> None:
        self.broker, self.registry = Broker(), registry
        self.broker.create("t", 1)
        self.settings = {"bootstrap.servers": self.broker.address()}
        self.connection = f"""CREATE CONNECTION k TYPE kafka WITH (brokers = '{self.broker.address()}',
            schema_registry_url = '{url}');"""

    def send(self, *records: bytes | tuple[bytes, None]) -> None:
        producer = Producer(self.settings)
        for own in records:
            key, value = own if isinstance(own, tuple) else (None, own)
            producer.produce("t", value, key)
        assert producer.flush(DEADLINE) == 0

    def script(self, columns: str, format: str, rest: str) -> str:
        table = (
            f"CREATE TABLE t {columns} WITH (connection = 'k', topic = 't', format = '{format}')"
        )
        return f"{self.connection} {table}; {rest}"


@pytest.fixture
def cluster() -> Iterator[Cluster]:
    with listening(registry := Registry()) as url:
        yield (cluster := Cluster(url, registry))
        cluster.broker.stop()


def test_a_new_writer_schema_midstream_is_resolved_against_the_table(
    project: Project, cluster: Cluster
) -> None:
    price, day = logical("bytes", "decimal", precision=9, scale=2), [logical("int", "date"), "null"]
    old, new = record(id="int", price=price, gone="string"), record(day=day, price=price, id="long")
    first, second, key = (cluster.registry.add("t", json.dumps(it)) for it in (old, new, "long"))
    cluster.send(
        *(first + datum(old, {"id": it, "price": Decimal("-0.05"), "gone": "x"}) for it in (1, 3)),
        b"\0\0\0\0\x63unknown",
        b'{"id": 9}',
        first + b"\2",
        second + datum(new, {"id": 2, "price": Decimal(300), "day": date(2026, 3, 1)}),
        (key + datum("long", 3), None),
    )
    cluster.registry.outages = 2
    columns = "(id BIGINT PRIMARY KEY, price DECIMAL(12, 3), day DATE)"
    script = cluster.script(
        columns, "avro', on_error = 'quarantine", "CREATE TABLE copy AS SELECT * FROM t"
    )
    project.run(script, "--until-caught-up")
    assert sorted(tuple(it.values()) for it in project.rows("public.copy")) == [
        (1, Decimal("-0.05"), None),
        (2, Decimal(300), date(2026, 3, 1)),
    ]
    assert project.errors("decode") == [
        "field `price`: it ends before its Avro schema does",
        "it doesn't begin with a zero and a schema's id",
        "schema 99: the schema registry: it has no such schema",
    ]


def test_avro_is_written_as_fastavro_reads_it(project: Project, cluster: Cluster) -> None:
    project.write("a.avro", container(ALL, ROWS))
    project.run(
        cluster.connection
        + """
        CREATE TABLE t WITH (connection = 'k', topic = 't', format = 'avro') AS SELECT * FROM 'a.avro'"""
    )
    consumer = Consumer(cluster.settings | {"group.id": "g"})
    consumer.assign([TopicPartition("t", 0, 0)])
    values = [it.value() for it in consumer.consume(3, DEADLINE)]
    ((subject, schema),) = (it.values() for it in cluster.registry.schemas)
    assert (subject, {it[:5] for it in values}) == ("t-value", {b"\0\0\0\0\1"})
    assert [
        fastavro.schemaless_reader(io.BytesIO(it[5:]), json.loads(schema)) for it in values
    ] == ROWS


def test_protobuf_from_a_registry(project: Project, cluster: Cluster, orders: list[Any]) -> None:
    cluster.registry.add("shop/shared", SHARED, schemaType="PROTOBUF")
    references = [{"name": "shared.proto", "subject": "shop/shared", "version": 1}]
    head = cluster.registry.add("t-value", ORDERS, schemaType="PROTOBUF", references=references)
    cluster.send(
        *(head + b"\2\2" + it.SerializeToString() for it in orders), head + b"\4\0\0\x08\5"
    )
    rows = project.batch(cluster.script(COLUMNS, "protobuf", "SELECT * FROM t")).rows
    assert rows == [*EXPECTED, dict.fromkeys(EXPECTED[0]) | {"id": 5}]
