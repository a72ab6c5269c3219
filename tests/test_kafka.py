"""The Kafka listener, against kcat, confluent-kafka (librdkafka) and kafka-python."""

import json
import socket
import struct
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import kafka
import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
)

from harness import DEADLINE, Project, jsonl, until
from served import Served, serving
from test_safety import Authority

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]


def kcat(server: Served, *args: object, stdin: str = "", check: bool = True) -> str:
    command = ["kcat", "-b", server.kafka(), *map(str, args)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=DEADLINE, check=False
    )
    assert (done.returncode == 0) == check, done.stderr
    return done.stdout if check else done.stderr


@contextmanager
def consuming(server: Served, settings: dict[str, object] | None = None) -> Iterator[Consumer]:
    consumer = Consumer(
        {"bootstrap.servers": server.kafka(), "group.id": "g", "auto.offset.reset": "earliest"}
        | (settings or {})
    )
    try:
        yield consumer
    finally:
        consumer.close()


def take(consumer: Consumer, count: int) -> list[Message]:
    messages: list[Message] = []
    until(
        lambda: (
            messages.extend(consumer.consume(count - len(messages), 0.1)) or len(messages) == count
        )
    )
    assert [it.error() for it in messages if it.error()] == []
    return messages


def deliver(
    server: Served, topic: str, settings: dict[str, object] | None = None
) -> KafkaError | None:
    producer, errors = Producer({"bootstrap.servers": server.kafka()} | (settings or {})), []
    producer.produce(topic, b"1", on_delivery=lambda error, _: errors.append(error))
    assert producer.flush(DEADLINE) == 0
    return errors[0]


def test_each_client_reads_what_each_has_written_with_each_codec(server: Served) -> None:
    server.sql("CREATE STREAM s (n BIGINT, pad VARCHAR) WITH (partitions = 3)")
    records = [json.dumps({"n": n, "pad": "x" * 500}) for n in range(15 * 200)]
    parts = (records[it : it + 200] for it in range(0, len(records), 200))
    for codec in CODECS:
        kcat(
            server,
            "-P",
            "-t",
            "s",
            *["-z", codec] * (codec != "none"),
            stdin="\n".join(next(parts)),
        )
        producer = Producer(
            {
                "bootstrap.servers": server.kafka(),
                "compression.type": codec,
                "enable.idempotence": codec == "lz4",
            }
        )
        for record in next(parts):
            producer.produce("s", record)
        assert producer.flush(DEADLINE) == 0
        other = kafka.KafkaProducer(
            bootstrap_servers=server.kafka(), compression_type=None if codec == "none" else codec
        )
        for sent in [other.send("s", it.encode()) for it in next(parts)]:
            sent.get(DEADLINE)
        other.close()
    assert server.value("SELECT bytes FROM system.streams WHERE name = 's'") < 0.35 * len(
        "".join(records)
    )
    for _ in "in the tail", "in segments":
        assert sorted(kcat(server, "-C", "-t", "s", "-e").splitlines()) == sorted(records)
        server.restart(15)
    with consuming(server) as consumer:
        consumer.subscribe(["s"])
        assert sorted(it.value().decode() for it in take(consumer, len(records))) == sorted(records)
    other = kafka.KafkaConsumer(
        "s", bootstrap_servers=server.kafka(), group_id="other", auto_offset_reset="earliest"
    )
    assert sorted(next(other).value.decode() for _ in records) == sorted(records)
    other.close()
    assert sorted(kcat(server, "-G", "third", "-o", "beginning", "-e", "s").splitlines()) == sorted(
        records
    )
    assert server.value("SELECT sum(n) FROM s") == sum(range(len(records)))
    assert server.sql("SELECT DISTINCT lag FROM system.cursors") == [{"lag": 0}]


def test_keys_headers_times_and_partitions_are_those_of_http(server: Served) -> None:
    server.sql("CREATE STREAM s (id VARCHAR) WITH (partitions = 7, key = 'id')")
    keys = [f"user-{n}" for n in range(50)]
    server.produce("s", jsonl({"id": it} for it in keys))
    producer = kafka.KafkaProducer(bootstrap_servers=server.kafka())
    for n, key in enumerate(keys):
        producer.send(
            "s", b"{}", key.encode(), [("a", b"b")], timestamp_ms=4_000_000_000_000 + n
        ).get(DEADLINE)
    producer.close()
    assert server.value('SELECT count(DISTINCT (_key, _partition)) FROM "s$records"') == 50
    record = server.call("GET /streams/s/records?partition=2&time=4000000000020&limit=1")[
        "records"
    ][0]
    with consuming(server) as consumer:
        [found, none] = consumer.offsets_for_times(
            [TopicPartition("s", 2, 4_000_000_000_020), TopicPartition("s", 3, 5 * 10**12)]
        )
        assert (found.offset, none.offset) == (record["offset"], -1)
        consumer.assign([found])
        [message] = take(consumer, 1)
    assert (message.key().decode(), message.headers(), record["headers"]) == (
        record["key"],
        [("a", b"b")],
        {"a": "b"},
    )


@pytest.mark.parametrize("assignor", ["range,roundrobin", "cooperative-sticky"])
def test_three_consumers_share_a_group_while_members_come_and_go(
    server: Served, assignor: str
) -> None:
    server.sql("CREATE STREAM s (n BIGINT) WITH (partitions = 6, key = 'n')")
    settings = {
        "bootstrap.servers": server.kafka(),
        "group.id": "g",
        "auto.offset.reset": "earliest",
        "partition.assignment.strategy": assignor,
        "heartbeat.interval.ms": 200,
    }
    members: list[Consumer] = []
    seen, sent = Counter[int](), 0

    def is_settled() -> bool:
        for member in members:
            seen.update(json.loads(it.value())["n"] for it in member.consume(100, 0.02))
        shares = [[it.partition for it in member.assignment()] for member in members]
        is_even = all(len(it) == 6 // len(members) for it in shares)
        return (
            is_even
            and sorted(n for it in shares for n in it) == list(range(6))
            and len(seen) == sent
        )

    for comes in True, True, True, False, True, False, False:
        server.produce("s", jsonl({"n": n} for n in range(sent, sent + 100)))
        sent += 100
        if comes:
            members.append(Consumer(settings))
            members[-1].subscribe(["s"])
        else:
            members.pop(0).close()
        until(is_settled)
    admin = AdminClient({"bootstrap.servers": server.kafka()})
    group = admin.describe_consumer_groups(["g"])["g"].result()
    assert (group.state.name, len(group.members[0].assignment.topic_partitions)) == ("STABLE", 6)
    with pytest.raises(KafkaException, match="NON_EMPTY_GROUP"):
        admin.delete_consumer_groups(["g"])["g"].result()
    members.pop().close()
    assert set(seen.values()) == {1}
    assert server.call("GET /streams/s/cursors/g")["lag"] == 0
    assert [it.group_id for it in admin.list_consumer_groups().result().valid] == ["g"]
    admin.delete_consumer_groups(["g"])["g"].result()
    assert server.sql("SELECT * FROM system.cursors") == []


def test_a_killed_members_partitions_go_to_another_client(server: Served) -> None:
    server.sql("CREATE STREAM s WITH (partitions = 2)")
    quick = ["-X", "session.timeout.ms=2000", "-X", "heartbeat.interval.ms=200"]
    consumer = kafka.KafkaConsumer(
        "s", bootstrap_servers=server.kafka(), group_id="g", heartbeat_interval_ms=200
    )
    with subprocess.Popen(["kcat", "-q", "-b", server.kafka(), *quick, "-G", "g", "s"]) as member:
        try:
            until(lambda: consumer.poll(50) is not None and len(consumer.assignment()) == 1)
        finally:
            member.kill()
    until(lambda: consumer.poll(50) is not None and len(consumer.assignment()) == 2)
    consumer.close()


def test_a_cursor_is_a_committed_offset(server: Served) -> None:
    server.sql("CREATE STREAM s")
    server.produce("s", "0 1 2 3 4")
    server.call("PUT /streams/s/cursors/g", {"offsets": {"0": 2}})
    with consuming(server, {"enable.auto.commit": False}) as consumer:
        consumer.subscribe(["s"])
        [message] = take(consumer, 1)
        consumer.commit(message, asynchronous=False)
    server.restart()
    assert (
        message.value(),
        server.call("GET /streams/s/cursors/g")["partitions"][0]["next_offset"],
    ) == (b"2", 3)


def test_a_compacted_topic_is_read_to_its_end(project: Project) -> None:
    with serving(project, {"streams.cleaner-interval": "50ms"}) as server:
        server.sql(
            "CREATE STREAM s WITH (compact = true, segment_age = '10ms', tombstone_age = '0s')"
        )
        lines = [f"{n % 3}:{str(n) * 100}" for n in range(30)]
        kcat(
            server,
            "-P",
            "-t",
            "s",
            "-K:",
            "-z",
            "zstd",
            "-Z",
            stdin="\n".join([*lines, "0:", "1:"]),
        )
        server.restart(15)
        until(
            lambda: (
                kcat(server, "-C", "-t", "s", "-e", "-f", "%o %k %S\\n") == "29 2 200\n31 1 -1\n"
            )
        )
        consumer = kafka.KafkaConsumer(
            "s", bootstrap_servers=server.kafka(), auto_offset_reset="earliest"
        )
        assert [next(consumer).offset for _ in range(2)] == [29, 31]
        consumer.close()


def test_topics_are_created_described_changed_and_deleted(server: Served) -> None:
    admin, name = AdminClient({"bootstrap.servers": server.kafka()}), "Orders.v1-eu"
    resource = ConfigResource("topic", name)

    def configs() -> dict[str, str]:
        return {
            key: it.value
            for key, it in admin.describe_configs([resource])[resource].result().items()
        }

    admin.create_topics([NewTopic(name, 1)], validate_only=True)[name].result()
    admin.create_topics(
        [NewTopic(name, 2, 1, config={"cleanup.policy": "compact", "retention.ms": "1000"})]
    )[name].result()
    refusals = [
        (NewTopic(name, 1), "TOPIC_ALREADY_EXISTS"),
        (NewTopic("a", 1, 3), "INVALID_REPLICATION_FACTOR"),
        (NewTopic("a b", 1), "TOPIC_EXCEPTION"),
        (NewTopic("a", 1, config={"preallocate": "true"}), "`preallocate` is not supported"),
        (NewTopic("a", 1, config={"segment.bytes": "1"}), "at least 1KiB"),
    ]
    for topic, words in refusals:
        with pytest.raises(KafkaException, match=words):
            admin.create_topics([topic])[topic.topic].result()
    assert configs().items() >= {"cleanup.policy": "compact", "retention.ms": "-1"}.items()
    changes = [
        ("retention.ms", "60000", AlterConfigOpType.SET),
        ("cleanup.policy", None, AlterConfigOpType.DELETE),
    ]
    change = ConfigResource(
        "topic",
        name,
        incremental_configs=[ConfigEntry(k, v, incremental_operation=op) for k, v, op in changes],
    )
    admin.incremental_alter_configs([change])[change].result()
    assert configs().items() >= {"cleanup.policy": "delete", "retention.ms": "60000"}.items()
    admin.create_partitions([NewPartitions(name, 3)])[name].result()
    assert len(admin.list_topics().topics[name].partitions) == 3
    assert len(admin.describe_cluster().result().nodes) == 1

    kcat(server, "-P", "-t", name, "-p", 0, stdin="old\nnew")
    [deleted] = admin.delete_records([TopicPartition(name, 0, 1)]).values()
    assert deleted.result().low_watermark == 1
    assert server.sql(f'SELECT * FROM "{name}"') == [{"value": "new"}]
    admin.delete_topics([name])[name].result()
    assert list(admin.list_topics().topics) == ["__activity"]

    other = kafka.KafkaAdminClient(bootstrap_servers=server.kafka())
    other.create_topics({"b": {"num_partitions": 2, "replication_factor": 1}})
    assert len(other.describe_topics(["b"])[0]["partitions"]) == 2
    other.delete_topics(["b"])
    other.close()


def test_what_cannot_be_written_is_refused_by_name(project: Project) -> None:
    with serving(project) as server:
        server.sql("CREATE STREAM closed WITH (read_only = true)")
        assert deliver(server, "closed").name() == "POLICY_VIOLATION"
        assert deliver(server, "__activity").name() == "TOPIC_AUTHORIZATION_FAILED"
        assert (
            deliver(server, "new", {"topic.metadata.propagation.max.ms": 1}).name()
            == "UNKNOWN_TOPIC_OR_PART"
        )
        with pytest.raises(KafkaException, match="transactions are not supported"):
            Producer(
                {"bootstrap.servers": server.kafka(), "transactional.id": "t"}
            ).init_transactions(DEADLINE)
    with serving(project, {"kafka.auto-create": True}) as server:
        assert deliver(server, "new") is None
        assert deliver(server, "new", {"acks": 0}) is None
        until(lambda: server.value("SELECT count(*) FROM new") == 2)


def test_tls_and_sasl(project: Project) -> None:
    authority = Authority(project.dir, "ours")
    file = authority.issue("server")
    tls: dict[str, object] = {
        "kafka.tls.enabled": True,
        "tls.cert-file": file,
        "tls.key-file": file,
        "tls.enabled": False,
    }
    with serving(
        project, tls | {"api.auth-mode": "static-api-key", "api.api-key": "sesame-123"}
    ) as server:
        server.http.headers["Authorization"] = "Bearer sesame-123"
        server.sql("CREATE STREAM s")
        trusting = ["-X", f"ssl.ca.location={authority.file}", "-m", 1, "-L"]
        login = [
            "-X",
            "security.protocol=sasl_ssl",
            "-X",
            "sasl.mechanism=PLAIN",
            "-X",
            "sasl.username=ann",
            *trusting,
        ]
        assert 'topic "s"' in kcat(server, *login, "-X", "sasl.password=sesame-123")
        assert "the key is wrong" in kcat(server, *login, "-X", "sasl.password=wrong", check=False)
        kcat(server, "-X", "security.protocol=ssl", *trusting, check=False)
        kcat(server, "-m", 1, "-L", check=False)
        producer = kafka.KafkaProducer(
            bootstrap_servers=server.kafka(),
            security_protocol="SASL_SSL",
            ssl_cafile=str(authority.file),
            sasl_mechanism="PLAIN",
            sasl_plain_username="ann",
            sasl_plain_password="sesame-123",
        )
        assert producer.send("s", b"1").get(DEADLINE).offset == 0
        producer.close()
        assert "sesame" not in server.log.read_text()
    with serving(
        project,
        tls | {"tls.enabled": True, "api.auth-mode": "mtls", "api.ca-cert-file": authority.file},
    ) as server:
        trusting, own = ["-X", "security.protocol=ssl", *trusting], authority.issue("carol")
        kcat(server, *trusting, check=False)
        assert 'topic "s"' in kcat(
            server,
            *trusting,
            "-X",
            f"ssl.certificate.location={own}",
            "-X",
            f"ssl.key.location={own}",
        )


def test_false_lengths_end_their_connection_and_no_other(server: Served) -> None:
    def answer(frame: bytes, length: int | None = None) -> bytes:
        with (
            socket.create_connection(("127.0.0.1", server.ports["kafka"]), DEADLINE) as client,
            suppress(ConnectionResetError),
        ):
            client.sendall(struct.pack(">I", length or len(frame)) + frame)
            return client.recv(65536)
        return b""

    def request(api: int, version: int, body: bytes) -> bytes:
        return struct.pack(">hhih", api, version, 7, -1) + body

    server.sql("CREATE STREAM s")
    assert answer(b"", 2**31 - 1) == answer(b"\0") == b""
    assert (
        answer(request(3, 1, struct.pack(">i", 2**31 - 1)))
        == answer(request(3, 9, b"\0\xff\xff\xff\xff\x07"))
        == b""
    )
    assert answer(request(999, 0, b"")) == answer(request(3, 99, b"")) == b""
    assert answer(request(18, 99, b"\0"))[4:10] == struct.pack(">ih", 7, 35)
    old = struct.pack(">hiih1siii", 1, 1000, 1, 1, b"s", 1, 0, 26) + bytes(26)
    assert answer(request(0, 0, old))[4:] == struct.pack(">iih1siihq", 7, 1, 1, b"s", 1, 0, 43, -1)
    assert deliver(server, "s") is None
