"""Following a view: as server-sent events, over Flight, with `freshet watch`, and as an HTTP sync."""

import json
import os
import pty
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pyarrow.flight
import pytest

from gateway import listening
from harness import BINARY, DEADLINE, Project, until
from served import Served, serving
from views import SALES, SPEND, Copy, Receiver, bag, following, rows, sell, status

ANN, BO = {"customer": "ann", "total": 30}, {"customer": "bo", "total": 5}
COMES, GOES = {"_op": "insert"}, {"_op": "delete"}


@pytest.fixture
def spend(server: Served) -> Served:
    server.sql(
        f"{SALES} CREATE MATERIALIZED VIEW spend WITH (heartbeat_interval = '100ms') AS {SPEND}"
    )
    rows(server, "spend", sell(server, (1, "ann", 30), (2, "bo", 5)))
    return server


def test_a_snapshot_is_followed_by_changes_and_resumed(spend: Served) -> None:
    with following(spend, "spend") as events, following(spend, "spend?total.gte=10") as large:
        snapshot, ready = next(events), next(events)
        columns = [{"name": "customer", "type": "VARCHAR"}, {"name": "total", "type": "BIGINT"}]
        assert (snapshot.name, snapshot.id, snapshot.data) == (
            "snapshot",
            "",
            {"columns": columns, "key": ["customer"], "first": True, "rows": [ANN, BO]},
        )
        assert (ready.name, ready.id) == (
            "ready",
            status(spend, "spend", subscribers=2)["position"],
        )
        assert next(large).data["rows"] == [ANN] and next(large).name == "ready"
        sell(spend, (3, "bo", 1))
        first = next(events)
        assert (first.name, first.data["rows"]) == (
            "changes",
            [BO | GOES, BO | {"total": 6} | COMES],
        )
        sell(spend, (1, "bo", 30))
        second = next(events)
        assert next(large).data["rows"] == [ANN | GOES, BO | {"total": 36} | COMES]
    status(spend, "spend", subscribers=0)
    with following(spend, "spend", ready.id, beats=True) as events:
        assert [
            (it.name, it.id, it.data.get("stale")) for it in (next(events) for _ in range(4))
        ] == [
            ("ready", ready.id, True),
            ("changes", first.id, None),
            ("changes", second.id, None),
            ("heartbeat", second.id, False),
        ]
    spend.restart(signal.SIGTERM)
    for last, expected in {
        second.id: "ready",
        "nonsense": "snapshot",
        "1-00000000000000ff": "snapshot",
    }.items():
        with following(spend, "spend", last) as events:
            assert next(events).name == expected
    assert "no column" in spend.call("GET /views/spend/changes?limit=1", status=400)["detail"]


def test_a_position_that_a_crash_undid_or_the_journal_lost_gets_a_snapshot(
    project: Project,
) -> None:
    with serving(
        project, {"default-checkpoint-interval": "1h", "views.journal-size": "1MiB"}
    ) as server:
        server.sql(f"{SALES} CREATE MATERIALIZED VIEW v AS SELECT * FROM sales; WAIT FOR v")
        server.until("v", checkpoint=2)

        def first_event(last: str) -> str:
            with following(server, "v", last) as events:
                return next(events).name

        undone = server.call(f"GET /views/v/rows?{sell(server, (1, 'ann', 1))}")["position"]
        server.restart()
        early = server.call(f"GET /views/v/rows?{sell(server, (2, 'bo', 1))}")["position"]
        assert (first_event(undone), first_event(early)) == ("snapshot", "ready")
        for step in range(3):
            rows(server, "v", sell(server, *((it, "x" * 1000, step) for it in range(300))))
        assert first_event(early) == "snapshot"
        assert status(server, "v")["journal_bytes"] <= 1 << 20


def test_a_stalled_client_is_dropped_and_delays_no_other(server: Served) -> None:
    server.sql(
        f"{SALES} CREATE MATERIALIZED VIEW v WITH (max_clients = 2, client_buffer = '1MiB') AS SELECT * FROM sales; WAIT FOR v"
    )
    with socket.socket() as stalled, following(server, "v") as events:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", server.ports["api"]))
        stalled.sendall(b"GET /api/v1/views/v/changes HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        status(server, "v", subscribers=2)
        assert "max_clients" in server.call("GET /views/v/changes", status=429)["detail"]
        copy, step = Copy(), 0
        while not status(server, "v")["subscribers_dropped"]:
            step += 1
            assert step < 500
            position = server.call(
                f"GET /views/v/rows?id=0&{sell(server, (1, 'x' * 200_000, step))}"
            )["position"]
            copy.follow(events, lambda it, position=position: it.id == position)
        assert (copy.rows, copy.snapshots) == (bag(rows(server, "v")), 1)
        status(server, "v", subscribers=1, subscribers_dropped=1)
        stalled.settimeout(DEADLINE)
        while stalled.recv(1 << 20):
            pass


def test_a_large_transaction_is_one_event_that_no_client_holds_whole(server: Served) -> None:
    server.sql(
        "CREATE TABLE t (n BIGINT, text VARCHAR); CREATE MATERIALIZED VIEW v AS SELECT * FROM t; WAIT FOR v"
    )
    ticket = pyarrow.flight.Ticket(json.dumps({"view": "v", "where": {"n.lt": 9000}}))
    with ExitStack() as stack:
        for stalled in (stack.enter_context(socket.socket()) for _ in range(30)):
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            stalled.connect(("127.0.0.1", server.ports["api"]))
            stalled.sendall(b"GET /api/v1/views/v/changes HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        flight = stack.enter_context(
            pyarrow.flight.connect(f"grpc://127.0.0.1:{server.ports['flight']}")
        )
        events, batches = stack.enter_context(following(server, "v?n.ne=7")), flight.do_get(ticket)
        stack.callback(batches.cancel)
        status(server, "v", subscribers=32)
        server.sql("INSERT INTO t SELECT value, repeat('x', 1000) FROM range(20000)")
        changes = next(it for it in events if it.name == "changes")
        assert [it["n"] for it in changes.data["rows"]] == [it for it in range(20_000) if it != 7]
        count = 0
        for batch, metadata in batches:
            count += batch.num_rows
            if json.loads(metadata.to_pybytes()).get("position") == changes.id:
                break
        assert count == 9000
        held = Path(f"/proc/{server.process.pid}/status").read_text().partition("RssAnon:")[2]
        assert int(held.split()[0]) < 400_000
        with pytest.raises(pyarrow.ArrowInvalid, match="needs a value"):
            flight.do_get(pyarrow.flight.Ticket('{"view": "v", "where": {"n": []}}')).read_chunk()


def test_flight_gives_the_same_events_as_batches(spend: Served) -> None:
    def events(**ticket: object) -> pyarrow.flight.FlightStreamReader:
        return client.do_get(pyarrow.flight.Ticket(json.dumps(ticket)))

    def take(reader: pyarrow.flight.FlightStreamReader) -> tuple[dict[str, object], list[object]]:
        chunks = ((json.loads(it.app_metadata.to_pybytes()), it.data.to_pylist()) for it in reader)
        return next(it for it in chunks if it[0]["event"] != "heartbeat")

    with pyarrow.flight.connect(f"grpc://127.0.0.1:{spend.ports['flight']}") as client:
        reader = events(view="spend", where={"customer": ["bo", "cy"]})
        assert take(reader) == ({"event": "snapshot", "first": True}, [BO | COMES])
        ready = take(reader)[0]
        position = spend.call(f"GET /views/spend/rows?{sell(spend, (3, 'cy', 1))}")["position"]
        changes = (
            {"event": "changes", "position": position},
            [{"customer": "cy", "total": 1} | COMES],
        )
        resumed = events(view="spend", position=ready["position"])
        assert (take(reader), take(resumed)[0]["event"], take(resumed)) == (
            changes,
            "ready",
            changes,
        )
        with pytest.raises(KeyError, match="no materialized view"):
            events(view="other")
        reader.cancel()
        resumed.cancel()
    status(spend, "spend", subscribers=0)


def test_watch_prints_changes_and_on_a_terminal_draws_a_table(spend: Served) -> None:
    with ExitStack() as stack:

        def watch(output: int, *args: str) -> subprocess.Popen[bytes]:
            process = stack.enter_context(
                subprocess.Popen(
                    [BINARY, "watch", "spend", *args],
                    cwd=spend.project.dir,
                    env=spend.project.environment(),
                    stdout=output,
                )
            )
            stack.callback(process.kill)
            return process

        terminal, screen = pty.openpty()
        piped, drawing, drawn = (
            watch(subprocess.PIPE, "customer=bo"),
            watch(screen, "--sort", "-total"),
            bytearray(),
        )
        assert json.loads(piped.stdout.readline()) == BO | COMES
        sell(spend, (3, "bo", 100), (4, "\x1b[31m", 1))
        assert [json.loads(piped.stdout.readline()) for _ in range(2)] == [
            BO | GOES,
            BO | {"total": 105} | COMES,
        ]
        until(
            lambda: (
                drawn.extend(os.read(terminal, 1 << 16))
                or b"3 rows, current" in drawn
                and drawn.endswith(b"\x1b[J")
            )
        )
        frame = drawn.decode().rsplit("\x1b[H")[-1]
        assert frame.index("105") < frame.index("ann") < frame.index("\\u{1b}[31m")
        assert [it.count("|") for it in frame.splitlines()[2:7]] == [1, 0, 1, 1, 1]
        drawing.send_signal(signal.SIGINT)
        assert drawing.wait(DEADLINE) == 0
    assert "did you mean" in spend.cli("watch", "spent", code=2).err


def test_a_sync_sends_a_baseline_and_then_transactions_and_rejects_what_is_refused(
    spend: Served,
) -> None:
    receiver = Receiver(failures=0.2, refuses=lambda it: it["customer"] == "eve")
    with listening(receiver.answer) as url:
        sync = "CREATE TABLE copy WITH (connection = 'service', sync = true, flush_interval = '20ms', batch_size = 3) AS"
        spend.sql(
            f"CREATE CONNECTION service TYPE http WITH (url = '{url}'); CREATE PIPELINE p WITH (parallelism = 2) AS {sync} SELECT * FROM spend"
        )
        until(lambda: receiver.rows == bag([ANN, BO]))
        after = sell(
            spend, (1, "bo", 1), (3, "eve", 1), *((it, f"c{it}", it) for it in range(10, 20))
        )
        expected = bag(rows(spend, "spend", f"customer.ne=eve&{after}"))
        until(lambda: receiver.rows == expected)
        until(lambda: spend.project.errors("refused"))
        spend.sql("ALTER PIPELINE p SAVEPOINT s")
        assert "RESET" in spend.refusal("ALTER PIPELINE p ROLLBACK TO SAVEPOINT s", 409)
        receiver.rows = bag([])
        spend.sql("ALTER PIPELINE p RESET")
        until(lambda: receiver.rows == expected)
        assert (receiver.baselines, receiver.mistakes) == (2, [])
        assert "only materialized views" in spend.refusal(f"CREATE PIPELINE q AS {sync} {SPEND}")


def test_a_sync_has_one_writer(spend: Served) -> None:
    assert "by one statement" in spend.refusal("""CREATE CONNECTION service TYPE http WITH (url = 'http://127.0.0.1:1');
        CREATE PIPELINE p AS $$ CREATE TABLE copy WITH (connection = 'service', sync = true);
        INSERT INTO copy SELECT * FROM spend; INSERT INTO copy SELECT * FROM spend $$""")
