"""What the connectors of messages share, beyond their contract: waiting, spooling, gaps, and their options."""

import json
import re
import signal
import time
from typing import Any

import pytest

from gateway import Reply, Request, listening
from harness import Project, jsonl, until
from peers.base import Start
from peers.http import Service
from peers.redis import Redis
from served import Served

QUICK = "SET checkpoint_interval = '100ms';"
ROWS = "CREATE TABLE rows (n BIGINT, pad VARCHAR) WITH (path = 'in.json', follow = true);"


def numbers(ns: range) -> str:
    return jsonl({"n": it} for it in ns)


def test_while_a_sink_is_down_the_pipeline_waits_and_no_row_is_late(
    project: Project, start: Start
) -> None:
    outlet = (peer := start(Service)).outlet(None)
    for name in "a", "b":
        project.write(f"in/{name}.json", jsonl([{"n": 0, "at": "2026-01-01T00:00:00"}]))
    script = f"""{QUICK} {peer.declaration()}
        CREATE TABLE rows (n BIGINT, pad VARCHAR, at TIMESTAMP, WATERMARK FOR at AS at)
        WITH (path = 'in/', follow = true, idle_timeout = '2s');
        CREATE TABLE t WITH (connection = 'peer', {outlet.options}) AS SELECT n, pad FROM rows;
        CREATE TABLE counts AS SELECT count(*) AS n FROM tumble(rows, at, INTERVAL '1 hour') GROUP BY window_start;
        CREATE TABLE copy AS SELECT n FROM rows"""
    peer.relay.is_down = True
    with project.start(script) as running:
        running.until(lambda: "trying again" in running.err.read_text())
        for name, hours in ("a", [2, 9]), ("b", [1, 9]):
            project.append(
                f"in/{name}.json", jsonl({"n": it, "at": f"2026-01-01T0{it}:00:00"} for it in hours)
            )
        running.until(lambda: project.count("public.copy"))
        # Long enough for both files to seem idle.
        time.sleep(2.5)
        assert project.count("public.copy") == 2
        peer.relay.is_down = False
        running.until(lambda: len(outlet.got()) == 6 and project.count("public.counts") == 3)
    assert project.errors("late") == []


def test_a_spool_keeps_through_a_kill_what_no_checkpoint_has(
    project: Project, start: Start
) -> None:
    feed = (peer := start(Redis)).feed("channel")
    script = f"""SET checkpoint_interval = '1h'; {peer.declaration()}
        CREATE TABLE t (n BIGINT) WITH (connection = 'peer', {feed.options}, spool = true);
        CREATE TABLE copy AS SELECT * FROM t; SELECT * FROM t"""
    with project.start(script) as running:
        running.until(lambda: peer.client.pubsub_numpat())
        feed.put([*range(500)])
        running.until(lambda: len(running.rows()) == 500)
        running.stop(signal.SIGKILL)
    for _ in range(2):
        project.run(script, "--until-caught-up")
    assert project.column("public.copy", "n") == [*range(500)]
    assert not [it for it in project.dir.glob(".freshet/checkpoints/.shelves/**/parts/*")]
    assert "can no longer give" in project.run(script, "--reset", code=2).err


def test_what_finds_no_room_is_counted_in_a_gap(project: Project, start: Start) -> None:
    peer, outlet = start(Redis), (service := start(Service)).outlet(None)
    script = f"""{QUICK} {peer.declaration()} {service.declaration().replace("peer", "web", 1)}
        CREATE TABLE t (n BIGINT, pad VARCHAR) WITH (connection = 'peer', channel = 'c', spool = true, max_spool_size = '10kB');
        CREATE TABLE out WITH (connection = 'web', {outlet.options}) AS SELECT * FROM t"""
    service.relay.is_down = True
    with project.start(script) as running:
        running.until(lambda: peer.client.publish("c", '{"n": -1}'))
        running.until(lambda: "trying again" in running.err.read_text())
        for n in range(2000):
            peer.client.publish("c", json.dumps({"n": n}))
        service.relay.is_down = False

        def dropped() -> int:
            return sum(int(it.split()[0]) for it in project.errors("gap"))

        running.until(lambda: len(outlet.got()) + dropped() == 2001)
        assert dropped() > 0


def test_a_backlog_larger_than_memory_is_sent_in_order_after_a_kill(
    project: Project, start: Start
) -> None:
    outlet = (peer := start(Redis)).outlet("stream")
    project.write("in.json", numbers(range(6000)))
    script = f"""{QUICK} {peer.declaration()} {ROWS}
        CREATE TABLE t WITH (connection = 'peer', {outlet.options}, when_down = 'spool', delivery = '{{}}')
        AS SELECT n, repeat('x', 7000) AS pad FROM rows; CREATE TABLE copy AS SELECT n FROM rows"""
    with (
        peer.relay.down(),
        project.start(script.replace("{}", "at_least_once"), "--parallelism", 1) as running,
    ):
        running.until(lambda: project.count("public.copy") == 6000)
    project.append("in.json", numbers(range(6000, 6010)))
    project.run(script.replace("{}", "exactly_once"), "--until-caught-up")
    assert outlet.got() == [*range(6010)]
    assert not [it for it in project.dir.glob(".freshet/checkpoints/.shelves/**/parcels/*")]


def test_a_refusal_fails_a_run_until_on_error_says_otherwise(
    project: Project, start: Start
) -> None:
    outlet = (peer := start(Service)).outlet(None)
    project.write("in.json", numbers(range(5)) + jsonl([outlet.bad]))
    script = f"""{peer.declaration()} CREATE TABLE t WITH (connection = 'peer', {outlet.options})
        AS SELECT * FROM 'in.json'; CREATE TABLE total AS SELECT count(*) AS n FROM 'in.json'"""
    for _ in range(2):
        assert "a bad pad" in project.run(script, "--set", "pipeline.on-error=fail", code=1).err
    for _ in range(2):
        project.run(script)
    assert (outlet.got(), project.rejects()) == ([*range(5)], [("t", "refused")])
    assert project.rows("public.total") == [{"n": 6}]


def test_a_server_shows_a_sink_that_is_down_and_hides_its_secrets(
    server: Served, start: Start
) -> None:
    outlet = (peer := start(Service)).outlet(None)
    peer.relay.is_down = True
    server.sql(peer.declaration(", headers = 'X-Key: hunter22'").replace("${PASSWORD}", "hunter22"))
    server.deploy(f"""{QUICK} CREATE TABLE t WITH (connection = 'peer', {outlet.options})
        AS SELECT 1 AS n, 'a' AS pad""")
    labels = '{pipeline="p",sink="t"}'
    until(lambda: server.metrics().get(f"freshet_sink_down{labels}") == 1)
    assert server.metrics()[f"freshet_sink_backlog_bytes{labels}"] > 0
    peer.relay.is_down = False
    until(lambda: "401" in (server.status()["error"] or ""))
    shown = [server.sql("SHOW CREATE CONNECTION peer"), server.status(), server.lines()]
    assert "hunter22" not in str(shown)


@pytest.mark.parametrize(
    ("connection", "fix"),
    [
        ("mqtt WITH (host = '{}', username = 'a', password = 'b'", "allow_plaintext"),
        ("nats WITH (urls = 'nats://a:b@{}'", "allow_plaintext"),
        ("redis WITH (url = 'redis://:b@{}'", "allow_plaintext"),
        (
            "opcua WITH (endpoint = 'opc.tcp://{}', username = 'a', password = 'b'",
            "allow_plaintext",
        ),
        ("clickhouse WITH (url = 'http://{}', password = 'b'", "allow_http"),
        ("http WITH (url = 'http://{}', headers = 'X-Key: b'", "allow_http"),
        ("opensearch WITH (url = 'http://a:b@{}'", "allow_http"),
    ],
)
def test_credentials_go_in_the_clear_only_where_that_is_written(
    project: Project, connection: str, fix: str
) -> None:
    # A spelling of this machine that the rule doesn't know for one, and a port of the test's own.
    with listening(lambda request: pytest.fail(request.target)) as url:
        port = url.rsplit(":")[-1]
        own = (
            connection.format("0.0.0.0") + f", port = {port}"
            if "host" in connection
            else connection.format(f"0.0.0.0:{port}")
        )
        assert fix in project.sql(f"CREATE CONNECTION c TYPE {own}); TEST CONNECTION c", code=2).err


@pytest.mark.parametrize(
    ("kind", "options", "query", "said"),
    [
        (
            "mqtt WITH (host = 'localhost')",
            "topic = 'a', retian = true",
            "n",
            "did you mean `retain`",
        ),
        ("mqtt WITH (host = 'localhost')", "topic = 'a/#'", "n", "without wildcards"),
        (
            "mqtt WITH (host = 'localhost')",
            "topic = 'a', delivery = 'exactly_once'",
            "n",
            "can't tell a repeat",
        ),
        ("mqtt WITH (host = 'localhost')", "topic = 'a'", "DISTINCT max(n)", "topic_column"),
        ("nats WITH (urls = 'localhost')", "subject = 'a', format = 'protobuf'", "n", "not built"),
        ("redis WITH (url = 'redis://localhost')", "key_prefix = 'a'", "n", "option `key`"),
        ("http WITH (url = 'http://localhost')", "body_column = 'm'", "n", "no stored column `m`"),
    ],
)
def test_a_mistake_is_named_before_anything_is_reached(
    project: Project, kind: str, options: str, query: str, said: str
) -> None:
    project.write(
        "p.sql",
        f"""CREATE CONNECTION c TYPE {kind}; {ROWS}
        CREATE TABLE t WITH (connection = 'c', {options}) AS SELECT {query} FROM rows""",
    )
    assert said in project.freshet("explain", "p.sql", code=2).err


def test_requests_keep_to_their_rate_and_to_retry_after(project: Project) -> None:
    seen: list[tuple[float, Request]] = []

    def answer(request: Request) -> Reply:
        seen.append((time.monotonic(), request))
        return (429, {"retry-after": "1"}, b"") if len(seen) == 2 else (200, {}, b"")

    with listening(answer) as url:
        project.run(f"""CREATE CONNECTION c TYPE http WITH (url = '{url}/v1?a=1', headers = ['X-A: b: c']);
            CREATE TABLE t WITH (connection = 'c', path = 'x?b=2', method = 'PUT', body_column = 'b', rate_limit = 5)
            AS SELECT * FROM (VALUES (1, 'one'), (2, 'two'), (3, NULL), (4, 'four')) AS v (n, b)""")
    times, requests = zip(*seen, strict=True)
    assert [it.body for it in requests] == [b"one", b"two", b"two", b"four"]
    assert {(it.method, it.target, it.headers["x-a"]) for it in requests} == {
        ("PUT", "/v1/x?a=1&b=2", "b: c")
    }
    keys = [it.headers["idempotency-key"] for it in requests]
    assert keys[1] == keys[2] and len(set(keys)) == 3
    assert times[2] - times[1] >= 1 and times[3] - times[1] >= 1.2
    assert project.errors("refused") == ["its body is NULL"]


def test_a_row_that_always_fails_its_server_is_refused_after_max_retries(project: Project) -> None:
    taken: list[int] = []

    def answer(request: Request) -> Reply:
        sent = [int(it) for it in re.findall(rb"\d+", request.body)]
        taken.extend([] if 2 in sent else sent)
        return (500 if 2 in sent else 200, {}, b"")

    with listening(answer) as url:
        project.run(f"""CREATE CONNECTION c TYPE http WITH (url = '{url}');
            CREATE TABLE t WITH (connection = 'c', max_retries = 1)
            AS SELECT * FROM (VALUES (1), (2), (3), (4)) AS v (n)""")
    assert taken == [1, 3, 4]
    assert project.errors("refused") == ["the server answered 500 Internal Server Error"]


def test_a_poll_follows_pages_and_heeds_its_tag(project: Project) -> None:
    def answer(request: Request) -> Reply:
        pages: dict[str, tuple[dict[str, str], Any]] = {
            "/a": ({"link": '</z>; rel="last", </a?p=2,3>; rel="next"', "etag": '"1"'}, [{"n": 1}]),
            "/a?p=2,3": ({}, [{"n": 2}, {"n": 2**63 - 1}]),
            "/b": ({"etag": '"1"'}, {"n": 4}),
            "/c": ({"link": f"<http://localhost:{url.rsplit(':')[-1]}/a>; rel=next"}, []),
        }
        headers, rows = pages[request.target]
        is_known = request.headers["if-none-match"] == '"1"'
        return (
            (304, {}, b"")
            if is_known
            else (200, headers, json.dumps({"d/e": rows}, indent=1).encode())
        )

    def polled(path: str, code: int = 0) -> Any:  # noqa: ANN401
        done = project.run(
            f"""CREATE CONNECTION c TYPE http WITH (url = '{url}');
            CREATE TABLE t (n BIGINT) WITH (connection = 'c', path = '{path}', records_path = '/d~1e');
            SELECT * FROM t""",
            "--until-caught-up",
            "--name",
            path,
            code=code,
        )
        return done.err if code else sorted(it["n"] for it in done.rows)

    with listening(answer) as url:
        assert polled("a") == polled("a") == [1, 2, 2**63 - 1]
        assert (polled("b"), polled("b")) == ([4], [])
        assert "another server" in polled("c", 1)


def test_two_statements_write_one_table(project: Project, start: Start) -> None:
    outlet = (peer := start(Redis)).outlet("stream")
    project.write("in.json", numbers(range(2)))
    project.run(f"""{peer.declaration()} CREATE TABLE t (n BIGINT) WITH (connection = 'peer', {outlet.options});
        INSERT INTO t SELECT n FROM 'in.json'; INSERT INTO t SELECT n + 2 FROM 'in.json'""")
    assert sorted(outlet.got()) == [*range(4)]


def test_a_row_that_failed_a_run_is_offered_again(project: Project) -> None:
    statuses, taken = [400], []

    def answer(request: Request) -> Reply:
        if statuses and b"1" in request.body:
            return statuses.pop(), {}, b""
        taken.append(json.loads(request.body)["n"])
        return 200, {}, b""

    project.write("in.json", numbers(range(3)))
    with listening(answer) as url:
        script = f"""CREATE CONNECTION c TYPE http WITH (url = '{url}'); SET pipeline.on_error = 'fail';
            CREATE TABLE t WITH (connection = 'c', batch_format = 'object') AS SELECT * FROM 'in.json'"""
        project.run(script, code=1)
        project.run(script)
    assert set(taken) == {0, 1, 2} and taken.count(1) == 1


def test_a_conflict_with_an_earlier_attempt_splits_no_batch(project: Project) -> None:
    seen: list[Request] = []
    project.write("in.json", numbers(range(4)))
    with listening(lambda it: seen.append(it) or ([504, 409, 200][len(seen) - 1], {}, b"")) as url:
        project.run(f"""CREATE CONNECTION c TYPE http WITH (url = '{url}');
            CREATE TABLE t WITH (connection = 'c') AS SELECT * FROM 'in.json'""")
    assert [(it.headers["idempotency-key"], it.body) for it in seen] == [
        (seen[0].headers["idempotency-key"], seen[0].body)
    ] * 3


def test_events_may_be_oddly_encoded_and_a_query_ends_with_them(project: Project) -> None:
    body = b"\xef\xbb\xbfdata: a\n\ndata: \xff\n\n: note\nevent: e\ndata: b\ndata: c\n\n"
    with listening(lambda _: (200, {"content-type": "text/event-stream"}, body)) as url:
        rows = project.batch(f"""CREATE CONNECTION c TYPE http WITH (url = '{url}');
            CREATE TABLE t WITH (connection = 'c', mode = 'sse'); SELECT * FROM t""").rows
    assert [it["value"] for it in rows] == ["a", "\ufffd", "b\nc"]


def test_a_run_that_waits_for_its_sink_notices_that_it_is_fenced(
    project: Project, start: Start
) -> None:
    outlet = (peer := start(Service)).outlet(None)
    project.write("in.json", numbers(range(8)))
    script = f"""{QUICK} {peer.declaration()} {ROWS}
        CREATE TABLE t WITH (connection = 'peer', {outlet.options}) AS SELECT * FROM rows"""
    peer.relay.is_down = True
    with project.start(script) as old:
        old.until(lambda: "trying again" in old.err.read_text())
        with project.start(script) as new:
            assert "fenced" in old.wait().err
            peer.relay.is_down = False
            new.until(lambda: outlet.got() == [*range(8)])


def test_where_a_source_began_outlasts_an_early_crash(project: Project, start: Start) -> None:
    stream, channel = (peer := start(Redis)).feed("stream"), peer.feed("channel")
    script = f"""SET checkpoint_interval = '1h'; {peer.declaration()}
        CREATE TABLE a (n BIGINT) WITH (connection = 'peer', {stream.options}, start = 'latest');
        CREATE TABLE b (n BIGINT) WITH (connection = 'peer', {channel.options});
        CREATE TABLE copy AS SELECT * FROM a UNION ALL SELECT * FROM b"""
    with project.start(script) as running:
        running.until(lambda: [*project.dir.glob(".freshet/checkpoints/p/manifests/*2.json")])
    stream.put([1, 2])
    project.run(script, "--until-caught-up")
    assert (project.column("public.copy", "n"), len(project.errors("gap"))) == ([1, 2], 1)


def test_edits_that_point_elsewhere(project: Project, start: Start) -> None:
    peer = start(Redis)
    for stream, n in ("b", 1), ("a", 2), ("b", 3):
        peer.client.xadd(stream, {"n": n})
    script = f"""{peer.declaration()} CREATE TABLE t (n BIGINT) WITH (connection = 'peer', stream = '%s');
        CREATE TABLE o WITH (connection = 'peer', key_prefix = '%s') AS SELECT n, count(*) AS c FROM t GROUP BY n"""
    for stream in "ab":
        project.run(script % (stream, "k"), "--until-caught-up")
    assert sorted(peer.client.keys("k*")) == ["k1", "k2", "k3"]
    assert "--reset" in project.run(script % ("b", "other"), "--until-caught-up", code=2).err
    assert (
        "will see rows again"
        in project.run(script % ("b", "other"), "--until-caught-up", "--reset").err
    )
