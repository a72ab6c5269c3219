"""Writers that retry, while their server is killed. `--stream-kills N` sets how often."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import kafka
import pyarrow as pa
import pytest
import requests
from confluent_kafka import Producer

from harness import DEADLINE, Project, jsonl, until
from machine import free_port
from served import Served, serving

BATCH = 20
SCRIPT = """
    CREATE TABLE copy AS SELECT writer, n, _partition, _offset FROM "s$records";
    INSERT INTO second SELECT writer, n FROM "s$records";"""


def over_http(server: Served, writer: int, done: threading.Event) -> int:
    url, sent = f"{server.url()}/api/v1/streams/s/records", 0
    while not done.is_set():
        body, key = (
            jsonl({"writer": writer, "n": n} for n in range(sent, sent + BATCH)),
            f"{writer} {sent}",
        )

        def is_stored(body: str = body, key: str = key) -> bool:
            with suppress(requests.RequestException):
                return requests.post(
                    url, body, headers={"Idempotency-Key": key}, timeout=DEADLINE
                ).ok
            return False

        until(is_stored)
        sent += BATCH
    return sent


def by_librdkafka(server: Served, writer: int, done: threading.Event) -> int:
    quick = {"reconnect.backoff.max.ms": 100, "retry.backoff.max.ms": 100, "log_level": 0}
    producer, errors, sent = (
        Producer({"bootstrap.servers": server.kafka(), "enable.idempotence": True} | quick),
        [],
        0,
    )
    while not done.is_set():
        for n in range(sent, sent := sent + BATCH):
            producer.produce(
                "s",
                json.dumps({"writer": writer, "n": n}),
                str(n),
                on_delivery=lambda it, _: errors.append(it),
            )
        producer.poll(0)
        done.wait(0.005)
    assert producer.flush(DEADLINE) == 0
    assert set(errors) == {None}
    return sent


def by_kafka_python(server: Served, writer: int, done: threading.Event) -> int:
    producer, sent = (
        kafka.KafkaProducer(bootstrap_servers=server.kafka(), reconnect_backoff_max_ms=100),
        0,
    )
    while not done.is_set():
        records = (
            json.dumps({"writer": writer, "n": n}).encode() for n in range(sent, sent + BATCH)
        )
        for pending in [producer.send("s", it, partition=0) for it in records]:
            pending.get(DEADLINE)
        sent += BATCH
    producer.close()
    return sent


def test_each_acknowledged_record_is_there_once_and_in_order(
    project: Project, request: pytest.FixtureRequest
) -> None:
    rng, done = random.Random(request.config.getoption("seed")), threading.Event()
    settings = {
        "api.http-port": free_port(),
        "kafka.port": free_port(),
        "streams.max-buffer": "1MiB",
        "streams.cleaner-interval": "200ms",
        "streams.tier-url": str(project.dir / "tier"),
    }
    with serving(project, settings) as server, ThreadPoolExecutor() as pool:
        server.sql("""CREATE STREAM s (writer INT, n BIGINT) WITH (partitions = 4, key = 'n', segment_bytes = '256KiB', tier_age = '1s');
            CREATE STREAM second (writer INT, n BIGINT) WITH (partitions = 2, key = 'n')""")
        server.deploy(SCRIPT)
        ways = [over_http, over_http, by_librdkafka, by_kafka_python]
        writers = [pool.submit(way, server, nth, done) for nth, way in enumerate(ways)]
        try:
            for _ in range(request.config.getoption("stream_kills")):
                time.sleep(rng.uniform(0.3, 1.2))
                server.restart()
        finally:
            done.set()
        counts = [it.result() for it in writers]
        assert min(counts) > 0
        server.until(rows_read=sum(counts), restarts=0)
        server.sql("STOP PIPELINE p")
        with server.flight() as connection, connection.cursor() as cursor:
            tables = [
                cursor.execute(
                    f'SELECT writer, n, _partition, _offset FROM "{it}$records"'
                ).fetch_arrow_table()
                for it in ("s", "second")
            ]
    stream, second = map(in_order, tables)
    assert in_order(project.table("public.copy").scan().to_arrow()) == stream
    for writer, count in enumerate(counts):
        own = [[(p, n) for w, n, p, _ in it if w == writer] for it in (stream, second)]
        assert [sorted(n for _, n in it) for it in own] == [list(range(count))] * 2
        assert own[0] == sorted(own[0])


def in_order(table: pa.Table) -> list[tuple[int, ...]]:
    ordered = table.sort_by([("_partition", "ascending"), ("_offset", "ascending")])
    return list(zip(*(it.to_pylist() for it in ordered.columns), strict=True))
