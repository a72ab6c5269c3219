"""What waits on disk, by its count. A real object is copied while the server is away, and the last few come as usual."""

import json
import os
import signal
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq

from gateway import Reply, Request
from harness import Row, until
from peers.base import PASSWORD
from peers.redis import Redis
from served import EVENTS, Served

from .connectors import service
from .rig import Limit, Refused, Rig

# A file system allows only so many to one file.
LINKS = 30_000
# So that all rows are of one length.
FIRST_ID = 10**6
OLD_RUN = "0" * 32


@contextmanager
def away(rig: Rig, server: Served, how: int = signal.SIGTERM) -> Iterator[None]:
    server.stop(how)
    yield
    server.launch()
    rig.watched(server).until_ready()
    server.until(state="running")


def copies(content: bytes, paths: Iterator[Path]) -> None:
    for original in paths:
        original.write_bytes(content)
        for path in islice(paths, LINKS):
            path.hardlink_to(original)


def sealed(content: bytes) -> bytes:
    return content + zlib.crc32(content).to_bytes(4, "little")


def shelf(server: Served, name: str) -> Path:
    return server.project.dir / ".freshet/checkpoints/.shelves/p" / name


def rows_read(server: Served) -> object:
    """In this run, whether or not a checkpoint has them."""
    return server.value("SELECT sum(rows) FROM system.graph WHERE kind = 'source'")


def writes(rig: Rig, n: int) -> bool:
    """No checkpoint makes room. The last write fits, the next message is a gap, and a stop deletes just what was read."""
    redis = rig.hold(Redis(rig.project().dir / "redis"))
    server = rig.own({"default-checkpoint-interval": "1h"})
    server.sql(f"CREATE SECRET PASSWORD AS '{PASSWORD}'")
    server.deploy(f"""{redis.declaration()}
        CREATE TABLE t (n BIGINT) WITH (connection = 'peer', channel = 'c', spool = true);
        CREATE TABLE out AS SELECT n FROM t""")
    until(lambda: redis.client.publish("c", '{"n": 1}'))
    until(lambda: rows_read(server) == 1)
    [part] = (parts := shelf(server, ".source t/parts")).iterdir()
    content, size = part.read_bytes(), part.name.rpartition("-")[2]
    with away(rig, server):
        # The gap between the two runs is a write too.
        copies(content, (parts / f"{OLD_RUN}-{it:012}-{size}" for it in range(n - 2)))
    until(lambda: redis.client.publish("c", '{"n": 2}'))
    # This run's own parts are the gap and that message.
    until(lambda: sum(not it.startswith((OLD_RUN, ".")) for it in os.listdir(parts)) == 2)
    redis.client.publish("c", '{"n": 3}')
    until(lambda: "1 messages were dropped" in server.log.read_text())
    server.sql("STOP PIPELINE p")
    left = sum(it.startswith(OLD_RUN) for it in os.listdir(parts))
    assert not server.value("SELECT count(*) FROM out WHERE n = 3")
    return left < n - 2 and server.value("SELECT count(*) FROM out WHERE n = 1") == n - 1 - left


def checkpoints(rig: Rig, n: int) -> bool:
    """The pipeline goes on with so many unsent, and waits with one more. It goes on again once the oldest are sent."""
    taken: list[int] = []
    wanted, real, numbered = 0, 20, 100

    def answer(request: Request) -> Reply:
        if len(taken) >= wanted:
            return 503, {}, b""
        taken.extend(it["id"] for it in json.loads(request.body))
        return 204, {}, b""

    def sink() -> Row:
        return server.sql("SELECT is_full, backlog_bytes FROM system.graph WHERE kind = 'sink'")[0]

    connection, server = service(rig, answer), rig.own()
    server.feed(range(FIRST_ID, FIRST_ID + 1))
    server.deploy(f"""{connection} {EVENTS}
        CREATE TABLE t WITH (connection = 'c', path = 'a', when_down = 'spool') AS SELECT id FROM events""")
    server.until(state="running")
    until(lambda: sink()["backlog_bytes"])
    with away(rig, server):
        [parcel] = (parcels := shelf(server, "t/parcels")).iterdir()
        letters, commits = parcel.read_bytes()[:-4], shelf(server, "t/commits")
        stamps = (commits / f"{0:020}_{uuid.UUID(int=it)}" for it in range(n - real))
        # Those after the numbered ones all name one parcel, since so many files of their own take minutes.
        for nth in range(numbered + 1):
            name = f"{0:014}-{nth:012}-{0:016}"
            own = letters.replace(b"%d" % FIRST_ID, b"%d" % (2 * FIRST_ID + nth))
            (parcels / name).write_bytes(sealed(own))
            work = {"format": 1, "parcels": [[name, len(letters)]], "reported": []}
            copies(sealed(json.dumps(work).encode()), islice(stamps, 1 if nth < numbered else None))

    for more in range(1, real + 1):
        assert not sink()["is_full"]
        server.feed(range(FIRST_ID + more, FIRST_ID + more + 1))
        size = (n - real + 1 + more) * len(letters)
        until(lambda size=size: sink()["backlog_bytes"] == size)
    until(lambda: sink()["is_full"])
    server.feed(range(FIRST_ID, FIRST_ID + 1))
    wanted = numbered
    server.until(rows_read=real + 2)
    until(lambda: len(taken) == numbered)
    return taken == [2 * FIRST_ID + it for it in range(numbered)]


def pieces(rig: Rig, n: int) -> bool:
    """They are all of one file, whose time is decades away."""
    server = rig.own()
    folder = server.project.dir / ".freshet/files/out"
    ledgers, staged = folder / "_freshet/p/ledger", folder / "_freshet/p/pieces"

    def waiting() -> int:
        """-1 at a moment between two ledgers."""
        try:
            ledger = json.loads(max(ledgers.glob("0*")).read_text())
        except (FileNotFoundError, ValueError):
            return -1
        return sum(len(it["pieces"]) for it in ledger["waiting"])

    server.feed(range(1))
    server.deploy(f"""{EVENTS} CREATE TABLE out WITH (path = 'out', format = 'parquet', roll_interval = '36500d')
        AS SELECT id FROM events""")
    until(lambda: waiting() == 1)
    # A run that ends would publish them.
    with away(rig, server, signal.SIGKILL):
        ledger = json.loads((last := max(ledgers.glob("0*"))).read_text())
        [group], names = ledger["waiting"], [str(uuid.uuid4()) for _ in range(n - 2)]
        copies((staged / group["pieces"][0]).read_bytes(), (staged / it for it in names))
        group |= {"pieces": group["pieces"] + names, "bytes": group["bytes"] * (n - 1)}
        last.write_text(json.dumps(ledger))
    server.feed(range(1, 2))
    until(lambda: waiting() == n or any(folder.glob("*.parquet")))
    is_early = any(folder.glob("*.parquet"))
    if not is_early:
        server.sql("STOP PIPELINE p")
    until(lambda: not any(staged.iterdir()))
    [file] = folder.glob("*.parquet")
    assert pq.read_table(file)["id"].to_pylist() == [0] * (n - 1) + [1]
    if is_early:
        raise Refused("the file has appeared before its time")
    return True


LIMITS = [
    Limit("spool's writes", 500_000, "", writes, past=(), seconds=40, is_heavy=True),
    Limit("spool's checkpoints", 200_000, "", checkpoints, past=(), seconds=30, is_heavy=True),
    Limit("pieces", 20_000, "before its time", pieces, past=(20_001,), is_heavy=True),
]
