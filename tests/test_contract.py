"""What every connector of messages must do, with its real server and an independent client on the other side."""

import itertools
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from harness import Project, Row, Running, jsonl, until
from peers.base import PASSWORD, Feed, Outlet, Peer
from peers.clickhouse import Chdb, ClickHouse
from peers.http import Service
from peers.kinesis import Kinesis
from peers.mqtt import Mosquitto, Mosquitto3
from peers.nats import Nats
from peers.opcua import Plant
from peers.opensearch import OpenSearch
from peers.redis import Redis

SOURCES = [
    (Mosquitto, 1),
    (Mosquitto3, 2),
    (Mosquitto, 0),
    (Nats, False),
    (Nats, True),
    (Plant, None),
    (Redis, "channel"),
    (Redis, "stream"),
    (Service, "poll"),
    (Service, "events"),
    (Kinesis, None),
]
SINKS = [
    (Mosquitto, 1),
    (Mosquitto3, 2),
    (Nats, False),
    (Nats, True),
    (Plant, None),
    (ClickHouse, None),
    (Chdb, None),
    (Redis, "channel"),
    (Redis, "stream"),
    (Redis, "keys"),
    (Service, None),
    (Kinesis, None),
]
WRONG = "wrong-password"
# Numbers that only show that messages get through.
PROBES = itertools.count(-1000, -1)


def projects(folder: Path) -> Iterator[Project]:
    for nth in itertools.count():
        (folder / str(nth)).mkdir()
        yield Project(folder / str(nth), {"PASSWORD": PASSWORD})


def check_refusals(peer: Peer, project: Project, script: str) -> None:
    """Wrong credentials, and a server that isn't trusted, fail a run, and nothing shows the password."""
    for declaration, password, words in [
        (peer.declaration(), WRONG, ["credentials", "password", "uthentication", "Denied"]),
        (peer.secure_declaration(False), PASSWORD, ["certificate"]),
    ]:
        project.env["PASSWORD"] = password
        said = project.run(declaration + script, code=1).err
        assert any(it in said for it in words) and password not in said, said
        assert "restarting" not in said, said


@contextmanager
def failing(peer: Peer, fault: str) -> Iterator[None]:
    """What is sent meanwhile reaches the server, and not Freshet."""
    if fault == "restart":
        peer.stop()
        time.sleep(0.3)
        peer.start()
        yield
    elif fault == "cut":
        with peer.relay.down():
            yield
    else:
        peer.relay.delay = 0.02
        yield
        time.sleep(0.5)
        peer.relay.delay = 0


def check_guarantee(guarantee: str, got: list[int], sent: range) -> None:
    counts = Counter(it for it in got if it >= 0)
    assert set(counts) <= set(sent)
    assert guarantee == "at most once" or set(counts) == set(sent)
    assert guarantee == "at least once" or set(counts.values()) == {1}, counts.most_common(3)


class Reading:
    def __init__(self, project: Project, feed: Feed) -> None:
        self.project, self.feed = project, feed
        self.script = f"""SET checkpoint_interval = '100ms';
            CREATE TABLE t {feed.columns} WITH (connection = 'peer', {feed.options});
            CREATE TABLE copy AS SELECT n FROM t"""

    def got(self) -> list[int]:
        return self.project.column("public.copy", "n") if self.project.count("public.copy") else []

    def settle(self, running: Running) -> None:
        """Returns once it is connected, and has all that it will get."""
        first = next(PROBES)

        def is_through() -> bool:
            self.feed.put([next(PROBES)])
            time.sleep(0.15)
            return any(it < first for it in self.got())

        running.until(is_through)

    def send(self, running: Running, ns: range) -> None:
        self.feed.put([*ns])
        running.until(lambda: set(ns) <= set(self.got()))


def check_source(peer: Peer, feeds: Callable[[], Feed], new: Iterator[Project]) -> None:
    own = Reading(project := next(new), feed := feeds())
    project.write("p.sql", peer.declaration() + own.script)
    assert f"read {feed.guarantee}" in project.freshet("explain", "p.sql").out
    with project.start(peer.declaration() + own.script) as running:
        own.settle(running)
        feed.put([None])
        own.send(running, range(100))
        assert running.stop().code == 0
    check_guarantee("exactly once", own.got(), range(100))
    assert [it[1] for it in project.rejects()] == ["decode"]

    for fault in "kill", "cut", "slow", "restart":
        own = Reading(project := next(new), feed := feeds())
        with project.start(peer.declaration() + own.script) as running:
            own.settle(running)
            feed.put([*range(100)])
            if fault == "kill":
                running.stop(signal.SIGKILL)
                feed.put([*range(100, 200)])
            else:
                with failing(peer, fault):
                    feed.put([*range(100, 200)])
                own.settle(running)
                assert running.stop().code == 0
        with project.start(peer.declaration() + own.script) as running:
            own.settle(running)
            own.send(running, range(200, 300))
            if feed.guarantee != "at most once" or fault == "slow":
                running.until(lambda own=own: set(range(300)) <= set(own.got()))
        got = [*set(own.got())] if feed.repeats_last else own.got()
        check_guarantee(feed.guarantee, got, range(300))
        assert set(range(300)) <= set(got) or "gap" in {it[1] for it in project.rejects()}

    own = Reading(project := next(new), feeds())
    check_refusals(peer, project, own.script)
    with project.start(peer.secure_declaration(True) + own.script) as running:
        own.settle(running)


class Writing:
    def __init__(self, project: Project, outlet: Outlet, options: str = "") -> None:
        self.project, self.outlet = project, outlet
        self.script = f"""SET checkpoint_interval = '100ms';
            CREATE TABLE rows (n BIGINT, pad VARCHAR) WITH (path = 'in.json', follow = true);
            CREATE TABLE t WITH (connection = 'peer', {outlet.options}{options});
            INSERT INTO t SELECT {outlet.columns} FROM rows;
            CREATE TABLE copy AS SELECT n FROM rows"""
        self.add([])

    def add(self, rows: range | list[Row]) -> None:
        own = rows if isinstance(rows, list) else [{"n": it} for it in rows]
        self.project.append("in.json", jsonl(own))

    def wait(self, running: Running, ns: range) -> None:
        running.until(lambda: set(ns) <= set(self.outlet.got()) or time.sleep(0.05))


def check_sink(peer: Peer, outlets: Callable[[], Outlet], new: Iterator[Project]) -> None:
    own = Writing(project := next(new), outlet := outlets())
    for rows in range(50), [outlet.bad] if outlet.bad else [], range(50, 100):
        own.add(rows)
    project.run(peer.declaration() + own.script, "--until-caught-up")
    assert outlet.guarantee in project.freshet("explain", "p.sql").out.split("Write: ")[1]
    until(lambda: len(outlet.got()) >= 100)
    assert sorted(outlet.got()) == [*range(100)]
    assert not outlet.bad or project.rejects() == [("t", "refused")]
    project.batch(f"""{peer.declaration()} CREATE TABLE t WITH (connection = 'peer', {outlet.options});
        INSERT INTO t SELECT {outlet.columns} FROM (SELECT 100::BIGINT AS n, NULL::VARCHAR AS pad)""")
    until(lambda: 100 in outlet.got())

    # One run after another, so that each also shows that the last has left all in order.
    own = Writing(project := next(new), outlet := outlets(), ", when_down = 'spool'")
    script, sent = peer.declaration() + own.script, 0
    for fault in "lost reply", "kill", "cut", "slow", "down at a stop", "restart":
        phases, sent = [range(it, it + 50) for it in range(sent, sent + 150, 50)], sent + 150
        with project.start(script) as running:
            own.add(phases[0])
            own.wait(running, phases[0])
            if fault in ("kill", "lost reply"):
                peer.relay.loses_reply_to = outlet.write
                own.add(phases[1])
                running.until(lambda: not peer.relay.loses_reply_to)
                if fault == "kill":
                    running.stop(signal.SIGKILL)
            elif fault == "down at a stop":
                with peer.relay.down():
                    own.add(phases[1])
                    running.until(lambda end=phases[1].stop: project.count("public.copy") == end)
                    assert running.stop().code == 0
            else:
                with failing(peer, fault):
                    own.add(phases[1])
                    time.sleep(0.3)
            if running.process.poll() is None:
                if not (fault == "restart" and outlet.is_fleeting):
                    own.wait(running, phases[1])
                assert running.stop().code == 0
        if fault == "restart" and outlet.is_fleeting:
            check_guarantee(
                outlet.guarantee,
                [it for it in outlet.got() if it < phases[1][0]],
                range(phases[1][0]),
            )
            break
        own.add(phases[2])
        project.run(script, "--until-caught-up")
        until(lambda sent=sent: len(set(outlet.got())) >= sent)
        check_guarantee(outlet.guarantee, outlet.got(), range(sent))

    own = Writing(project := next(new), outlet := outlets())
    own.add(range(10))
    check_refusals(peer, project, own.script)
    project.run(peer.secure_declaration(True) + own.script, "--until-caught-up")
    until(lambda: outlet.is_fleeting or sorted(outlet.got()) == [*range(10)])


def name(value: object) -> str:
    return getattr(value, "__name__", str(value))


@pytest.mark.parametrize(("kind", "variant"), SOURCES, ids=name)
def test_source(kind: Any, variant: object, tmp_path: Path) -> None:  # noqa: ANN401
    with kind(tmp_path / "peer") as peer:
        check_source(peer, lambda: peer.feed(variant), projects(tmp_path))


@pytest.mark.parametrize(("kind", "variant"), SINKS, ids=name)
def test_sink(kind: Any, variant: object, tmp_path: Path) -> None:  # noqa: ANN401
    with kind(tmp_path / "peer") as peer:
        check_sink(peer, lambda: peer.outlet(variant), projects(tmp_path))


def test_opensearch(tmp_path: Path) -> None:
    """It is slow to start, so this also has its own cases."""
    new = projects(tmp_path)
    with OpenSearch(tmp_path / "peer") as peer:
        check_sink(peer, lambda: peer.outlet(None), new)
        project = next(new)
        script = f"""{peer.declaration()} CREATE TABLE rows (k VARCHAR) WITH (path = 'in.json', follow = true);
            CREATE TABLE rare WITH (connection = 'peer', index = 'rare') AS
            SELECT k, count(*) AS n FROM rows GROUP BY k HAVING count(*) < 3"""
        for keys in ["a", "b/ü", "c"], ["a", "a", "c", "x" * 513]:
            project.append("in.json", jsonl({"k": it} for it in keys))
            project.run(script, "--until-caught-up")
        assert {it["_id"]: it["n"] for it in peer.documents("rare")} == {"b/ü": 1, "c": 2}
        assert project.rejects() == [("rare", "refused")]

        def block(is_on: bool) -> None:
            peer.ask("PUT", "rare/_settings", json={"index.blocks.write": is_on}).raise_for_status()

        block(True)
        project.append("in.json", jsonl([{"k": "d"}]))
        with project.start(script, "--until-caught-up") as running:
            running.until(lambda: "cluster_block_exception" in running.err.read_text())
            block(False)
            assert running.wait().code == 0
        assert len(peer.documents("rare")) == 3
