"""Servers that ask for long pauses, take little at once or give it slowly, under the caps of the limits' tests."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from email.utils import formatdate
from pathlib import Path

import pytest

from gateway import Reply, Request
from harness import until
from limits.connectors import service
from limits.plants import Tree, is_read_whole
from limits.rig import Rig
from served import EVENTS

HOUR = 3600


@pytest.fixture
def rig(tmp_path: Path) -> Iterator[Rig]:
    with ExitStack() as stack:
        rig = Rig(tmp_path, stack)
        with rig.caps:
            yield rig


def test_retry_after_is_cut_off_at_an_hour_and_holds_up_no_stop(rig: Rig) -> None:
    cases = [(HOUR // 2, HOUR // 2), (HOUR, HOUR), (HOUR + 1, HOUR), (10**30, HOUR)]
    asked = [*cases, (formatdate(time.time() + 10 * HOUR, usegmt=True), HOUR)]
    seen = []

    def answer(request: Request) -> Reply:
        seen.append(request.path)
        return 429, {"retry-after": str(asked[int(request.path[-1])][0])}, b""

    server, expected = rig.server, {}
    server.sql(service(rig, answer))
    server.feed(range(1))
    for nth, (_, seconds) in enumerate(asked):
        for mode in "poll", "sse":
            server.deploy(
                f"""CREATE TABLE t (a INT) WITH (connection = 'c', path = '{mode}{nth}', mode = '{mode}');
                CREATE TABLE {mode}{nth} AS SELECT a FROM t""",
                f"{mode}{nth}",
            )
        server.deploy(
            f"""{EVENTS} CREATE TABLE t WITH (connection = 'c', path = 'sink{nth}', delivery = 'at_least_once')
            AS SELECT id FROM events""",
            f"sink{nth}",
        )
        expected |= {f"{it}{nth}": seconds for it in ("poll", "sse", "sink")}

    def delays() -> dict[str, str]:
        return {it["span"]["pipeline"]: it["delay"] for it in server.lines() if "delay" in it}

    until(lambda: len(delays()) == len(expected))
    for name, delay in delays().items():
        # A sink tells what is left of it.
        assert expected[name] - 600 < float(delay.removesuffix("s")) <= expected[name], name
    server.sql("STOP PIPELINE poll1")
    assert server.stop() == 0
    assert sorted(seen) == sorted(f"/{it}" for it in expected)


@pytest.mark.parametrize("statement", ["SELECT * FROM t", "INSERT INTO t VALUES (1)"])
def test_a_statement_heeds_retry_after_until_its_time_is_up(rig: Rig, statement: str) -> None:
    replies: list[Reply] = [(429, {"retry-after": "0"}, b""), (200, {}, b'{"a": 1}')]
    connection = service(
        rig, lambda _: replies.pop(0) if replies else (429, {"retry-after": str(HOUR)}, b"")
    )
    server = rig.server
    server.sql(f"{connection} CREATE TABLE t (a INT) WITH (connection = 'c', path = 'a')")
    server.sql(statement)
    assert not replies
    assert "timed out after 1s" in server.refusal(f"SET timeout = '1s'; {statement}", 408)


def test_a_query_awaits_an_event_that_is_on_its_way(rig: Rig) -> None:
    listener = rig.hold(socket.create_server(("127.0.0.1", 0)))

    def trickle() -> None:
        with listener.accept()[0] as client, suppress(ConnectionError):
            client.recv(65536)
            client.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
            for part in b'data: {"a": 1, "b": "', *[b"x"] * 60, b'"}\n\n':
                client.sendall(part)
                time.sleep(0.05)
            while True:
                client.sendall(b": alive\n")
                time.sleep(0.05)

    threading.Thread(target=trickle, daemon=True).start()
    rows = rig.script(f"""CREATE CONNECTION c TYPE http WITH (url = 'http://127.0.0.1:{listener.getsockname()[1]}');
        CREATE TABLE t (a INT) WITH (connection = 'c', path = 'a', mode = 'sse'); SELECT a FROM t""")
    assert rows == [{"a": 1}]


def test_an_opc_ua_server_that_takes_few_nodes_at_once_is_browsed_whole(rig: Rig) -> None:
    assert is_read_whole(rig, Tree(500, width=5, nodes_at_once=8, points=2, page=3))


def test_present_values_are_awaited_for_as_long_as_they_keep_coming(rig: Rig) -> None:
    assert is_read_whole(rig, Tree(60, width=60, changes_at_once=1, publish_seconds=0.1), "5s")
