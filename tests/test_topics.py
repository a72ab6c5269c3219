"""Connections of type `kafka`, against a mock with transactions and against Freshet's own listener."""

import json
import random
import signal
import subprocess
import threading
import time
from collections.abc import Iterator

import pytest
from confluent_kafka import Producer

from broker import END_TXN, FETCH, PRODUCE, Broker
from harness import DEADLINE, Project, jsonl, until
from served import Served, serving
from test_safety import Authority

NUMBERS = """CREATE CONNECTION g TYPE generator;
CREATE TABLE numbers (n BIGINT METADATA FROM 'sequence', k INT) WITH (connection = 'g', {});"""
COPY = "CREATE TABLE copy AS SELECT * FROM t"


@pytest.fixture
def broker() -> Iterator[Broker]:
    broker = Broker()
    broker.create("t", 2)
    yield broker
    broker.stop()


def script(
    address: str, rest: str, options: str = "", table: str = "(n BIGINT)", connection: str = ""
) -> str:
    topic = "" if "topic" in options else ", topic = 't'"
    return f"""SET checkpoint_interval = '50ms';
        CREATE CONNECTION k TYPE kafka WITH (brokers = '{address}'{connection});
        CREATE TABLE t {table} WITH (connection = 'k'{topic}{options}); {rest}"""


def send(address: str, ns: range, partition: int = 0, topic: str = "t") -> None:
    command = ["kcat", "-b", address, "-P", "-t", topic, "-p", str(partition)]
    subprocess.run(
        command, input=jsonl({"n": n} for n in ns).encode(), check=True, timeout=DEADLINE
    )


def committed(address: str) -> list[tuple[str, str]]:
    command = [
        "kcat",
        "-b",
        address,
        "-CeqZ",
        "-t",
        "t",
        "-f",
        r"%k\t%s\n",
        "-Xisolation.level=read_committed",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=DEADLINE)
    return [(key, value) for key, value in (it.split("\t") for it in done.stdout.splitlines())]


def numbers(address: str) -> list[int]:
    return sorted(json.loads(value)["n"] for _, value in committed(address))


def copied(project: Project) -> list[int]:
    return sorted(project.column("public.copy", "n"))


def test_a_read_ends_at_a_marker_and_sees_only_what_is_committed(
    project: Project, broker: Broker
) -> None:
    producer = Producer({"bootstrap.servers": broker.address(), "transactional.id": "x"})
    producer.init_transactions(DEADLINE)
    for n, end in enumerate([producer.commit_transaction, producer.abort_transaction] * 2):
        producer.begin_transaction()
        producer.produce("t", json.dumps({"n": n}), partition=0)
        producer.flush()
        end()
    producer.begin_transaction()
    producer.produce("t", '{"n": 9}', partition=1)
    producer.flush()
    twice = "SELECT a.n FROM t a JOIN t b USING (n) ORDER BY n"
    assert project.batch(script(broker.address(), twice)).rows == [{"n": 0}, {"n": 2}]
    project.run(script(broker.address(), COPY, ", follow = false"))
    assert copied(project) == [0, 2]
    producer.commit_transaction()
    # Retention takes the markers after the last record, and that is no gap.
    following = script(broker.address(), COPY, ", poll_interval = '50ms'")
    with project.start(following) as running:
        running.until(lambda: broker.offsets.get(("freshet-p", ("t", 0)), [0])[0] == 8)
    broker.logs["t", 0].start = 8
    project.run(following, "--until-caught-up")
    assert copied(project) == [0, 2, 9]


def test_new_partitions_and_topics_are_read_from_their_beginning(
    project: Project, broker: Broker
) -> None:
    address = broker.address()
    text = script(
        address, COPY, ", topic_pattern = 't.?', start = 'latest', poll_interval = '50ms'"
    )
    send(address, range(2))
    project.run(text, "--until-caught-up")
    broker.create("t", 3)
    send(address, range(2, 4), 2)
    send(address, range(4, 5), 0)
    with project.start(text) as running:
        running.until(lambda: project.count("public.copy") == 3)
        for n, topic in (6, "t-not"), (5, "t2"):
            broker.create(topic, 1)
            send(address, range(n, n + 1), topic=topic)
        running.until(lambda: project.count("public.copy") == 4)
    assert copied(project) == [2, 3, 4, 5]


def test_start_is_settled_for_all_partitions_at_once(project: Project, broker: Broker) -> None:
    broker.create("t", 4)
    address = broker.address()
    for partition in range(4):
        send(address, range(10), partition)
    broker.cuts = lambda key, is_done: key == FETCH and is_done and bool(time.sleep(0.5))
    text = script(address, COPY, ", start = 8")
    with project.start(text, "--parallelism", 1) as running:
        running.until(lambda: broker.offsets)
    broker.cuts = lambda *_: False
    project.run(text, "--until-caught-up")
    assert copied(project) == [8] * 4 + [9] * 4

    later = script(address, "SELECT * FROM t", ", topic_pattern = 'o', start = 'latest'")
    project.run(later, "--until-caught-up", "--name", "q")
    broker.create("o", 1)
    send(address, range(1), topic="o")
    assert project.run(later, "--until-caught-up", "--name", "q").rows == [{"n": 0}]


def test_a_test_stands_in_for_topics(project: Project) -> None:
    out = "CREATE TABLE o (n BIGINT) WITH (connection = 'k', topic = 'o'); INSERT INTO o SELECT 2 * n FROM t"
    project.write("p.sql", script("${NOWHERE}", out, ", group = 'g'"))
    project.write("p.test", "test it doubles\ninsert into t\n  n\n  2\nexpect\n  n\n  4\n")
    project.freshet("test")


def test_a_gap_is_named_or_skipped(project: Project, broker: Broker) -> None:
    address = broker.address()
    send(address, range(2))
    project.run(script(address, COPY), "--until-caught-up")
    send(address, range(2, 5))
    send(address, range(5, 6))
    broker.logs["t", 0].start = 5
    refusal = project.run(script(address, COPY), "--until-caught-up", code=1).err
    assert "partition 0 of t: there is a gap" in refusal and "offsets 2 to 4" in refusal
    project.run(script(address, COPY, ", on_gap = 'skip'"), "--until-caught-up")
    assert copied(project) == [0, 1, 5]
    del broker.logs["t", 0]
    broker.create("t", 2)
    assert "made anew" in project.run(script(address, COPY), "--until-caught-up", code=1).err


@pytest.mark.parametrize(("key", "is_done"), [(PRODUCE, True), (END_TXN, False), (END_TXN, True)])
def test_a_crash_within_a_commit_leaves_each_row_once(
    project: Project, broker: Broker, key: int, is_done: bool
) -> None:
    text = script(
        broker.address(),
        f"{NUMBERS.format('rows = 3000, rate = 1000')} INSERT INTO t SELECT n FROM numbers",
    )
    reached = threading.Event()

    def cuts(*now: object) -> bool:
        if now == (key, is_done):
            reached.set()
        return reached.is_set()

    for _ in range(2):
        broker.cuts = cuts
        with project.start(text) as running:
            running.until(reached.is_set)
        reached.clear()
    broker.cuts = lambda *_: False
    project.run(text)
    assert numbers(broker.address()) == list(range(3000))
    assert list(project.dir.glob(".freshet/checkpoints/.shelves/p/t/parts/*")) == []


@pytest.mark.parametrize("delivery", ["exactly_once", "at_least_once"])
def test_topic_to_topic_through_kills_cuts_outages_and_slowness(
    project: Project, broker: Broker, delivery: str
) -> None:
    broker.create("in", 3)
    address, chance = broker.address(), random.Random(1)
    rest = """CREATE TABLE source (n BIGINT) WITH (connection = 'k', topic = 'in', poll_interval = '200ms');
        INSERT INTO t SELECT * FROM source"""
    text = script(address, rest, f", delivery = '{delivery}'", connection=", timeout = '2s'")
    for turn in range(6):
        with project.start(text) as running:

            def is_past(count: int) -> bool:
                return sum(broker.logs["t", it].end for it in (0, 1)) > count

            send(address, range(turn * 1000, turn * 1000 + 1000), turn % 3, "in")
            running.until(lambda turn=turn: is_past(turn * 1000 + 100))
            if turn == 2:
                running.until(lambda: broker.offsets.get(("freshet-p", ("in", 2))) == (1000, ""))
                broker.stop()
                running.until(lambda: "restarting" in running.err.read_text())
                broker.start()
            elif turn == 5:
                running.until(lambda: broker.offsets.get(("freshet-p", ("in", 2))) == (2000, ""))
                send(address, range(6000, 9000), 0, "in")
                broker.cuts = lambda *_: time.sleep(0.02) or chance.random() < 0.05
                running.until(lambda: broker.offsets.get(("freshet-p", ("in", 0))) == (5000, ""))
                broker.cuts = lambda *_: False
    project.run(text, "--until-caught-up")
    found = numbers(address)
    assert (found if delivery == "exactly_once" else sorted(set(found))) == list(range(9000))


def test_a_changing_result_goes_through_keys_and_tombstones(
    project: Project, broker: Broker
) -> None:
    address = broker.address()
    totals = """CREATE TABLE f (k VARCHAR, n BIGINT) WITH (path = 'in.json', follow = true);
        INSERT INTO t SELECT k, sum(n) FROM f GROUP BY k HAVING sum(n) > 0"""
    for rows in [("a", 1), ("b", 2)], [("a", -1), ("b", 3)]:
        project.append("in.json", jsonl({"k": k, "n": n} for k, n in rows))
        project.run(script(address, totals, table="(k VARCHAR, n BIGINT)"), "--until-caught-up")
    assert dict(committed(address)) == {"a": "NULL", "b": '{"k":"b","n":5}'}
    keyed = script(address, "SELECT * FROM t", table="(k VARCHAR PRIMARY KEY, n BIGINT)")
    assert project.batch(keyed).rows == [{"k": "b", "n": 5}]


def test_what_is_too_large_or_does_not_fit_is_a_reject(project: Project, broker: Broker) -> None:
    address = broker.address()
    project.write("in.json", jsonl({"n": it} for it in ["1", "x" * 2000, "two"]))
    insert = script(
        address,
        "INSERT INTO t SELECT * FROM 'in.json'",
        ", max_message_size = '1KiB'",
        "(n VARCHAR)",
    )
    project.run(insert)
    assert (
        "past `max_message_size`"
        in project.batch(insert.replace("'in.json'", "'in.json' WHERE n > 'u'"), code=1).err
    )
    project.run(script(address, COPY, ", follow = false"), "--name", "q")
    assert copied(project) == [1]
    assert sorted(it["reason"] for it in project.rows("freshet.rejects")) == ["decode", "refused"]


def test_metadata_times_windows_and_codecs(server: Served, project: Project) -> None:
    server.sql("CREATE STREAM t WITH (partitions = 3)")
    producer = Producer({"bootstrap.servers": server.kafka(), "compression.type": "zstd"})
    for n in range(9):
        value = json.dumps({"n": n, "pad": "x" * 500})
        producer.produce("t", value, f"k{n}", n % 3, timestamp=1000 * (n + 1), headers={"h": "v"})
    producer.flush()
    elsewhere = Project(project.dir / "client")
    columns = """(n BIGINT, at TIMESTAMPTZ METADATA FROM 'timestamp', key VARCHAR METADATA FROM 'key',
        topic VARCHAR METADATA FROM 'topic', h METADATA FROM 'headers', WATERMARK FOR at AS at)"""
    query = "SELECT n, key, topic, h['h'] AS h FROM t"
    late = script(server.kafka(), query, ", start = '1970-01-01T00:00:09Z'", columns)
    elsewhere.dir.mkdir()
    assert elsewhere.batch(late).rows == [{"n": 8, "key": "k8", "topic": "t", "h": "v"}]
    windows = "SELECT sum(n) AS n FROM tumble(t, at, INTERVAL '3 seconds') GROUP BY window_start, window_end"
    sums = elsewhere.run(script(server.kafka(), windows, "", columns), "--until-caught-up").rows
    assert sorted(it["n"] for it in sums) == [1, 9]
    assert server.call("GET /streams/t/cursors/freshet-p")["lag"] == 0
    insert = script(
        server.kafka(), f"{NUMBERS.format('rows = 1')} INSERT INTO t SELECT n FROM numbers"
    )
    assert "at_least_once" in elsewhere.run(insert, "--name", "q", code=1).err


def test_tls_and_passwords(project: Project) -> None:
    ours, other = Authority(project.dir, "ours"), Authority(project.dir, "other")
    file, client = ours.issue("server"), Project(project.dir / "client")
    settings = {
        "kafka.tls.enabled": True,
        "tls.cert-file": file,
        "tls.key-file": file,
        "tls.enabled": False,
    }
    client.dir.mkdir()
    with serving(
        project, settings | {"api.auth-mode": "static-api-key", "api.api-key": "sesame-123"}
    ) as server:
        server.http.headers["Authorization"] = "Bearer sesame-123"
        server.sql("CREATE STREAM t")

        def attempt(password: str, authority: Authority, code: int) -> str:
            login = f", username = 'ann', password = '${{WORD}}', ca_cert_file = '{authority.file}'"
            client.env["WORD"] = password
            done = client.batch(
                script(
                    server.kafka(), "INSERT INTO t VALUES (1); SELECT * FROM t", connection=login
                ),
                code=code,
            )
            assert password not in done.err
            return done.out + done.err

        assert '{"n":1}' in attempt("sesame-123", ours, 0)
        assert "the key is wrong" in attempt("sesame-456", ours, 1)
        assert "certificate" in attempt("sesame-123", other, 1)


def test_a_password_goes_in_the_clear_only_to_loopback(project: Project, broker: Broker) -> None:
    text = script(
        f"0.0.0.0:{broker.port}", "SELECT * FROM t", connection=", username = 'a', password = 'b'"
    )
    assert "in the clear" in project.batch(text, code=2).err


def test_a_stop_does_not_wait_for_a_broker_that_is_down(project: Project, broker: Broker) -> None:
    send(broker.address(), range(1))
    with project.start(script(broker.address(), COPY)) as running:
        until(lambda: project.count("public.copy") == 1)
        broker.stop()
        running.stop(signal.SIGTERM)


@pytest.mark.parametrize(
    ("options", "connection", "words"),
    [
        (", topic = 'a b'", "", "can't be a topic's name"),
        (", topic_pattern = '('", "", "`topic_pattern`"),
        (", topic = 'missing'", "", "no topic missing"),
        (", start = 'soon'", "", "`start`"),
        ("", ", username = 'ann'", "go together"),
    ],
)
def test_mistakes_are_named(
    project: Project, broker: Broker, options: str, connection: str, words: str
) -> None:
    project.write(
        "p.sql", script(broker.address(), "SELECT * FROM t", options, connection=connection)
    )
    assert words in project.freshet("sql", "p.sql", code=None).err
