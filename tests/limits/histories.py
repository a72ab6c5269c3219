"""What piles up over time: the audit trail, lost races, a mirror's lag, and stored views that have grown."""

import base64
import hmac
import json
import socket
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.client import parse_headers

from harness import DEADLINE, until
from postgres import PASSWORD, Server
from served import Served

from .rig import KIB, Limit, Refused, Rig, accepted, listed

LONGEST_DETAIL = 4 * KIB


def stored(server: Served, script: str, file: str = "freshet.db") -> list[tuple[int, ...]]:
    """Gives the rows of its last line."""
    *changes, last = script.splitlines()
    with closing(sqlite3.connect(server.project.dir / ".freshet" / file, DEADLINE)) as db, db:
        return db.executescript("\n".join(changes)).execute(last).fetchall()


def chain(n: int, key: str, detail: str) -> Iterator[list[object]]:
    previous, now = "", time.time_ns() // 1000
    for sequence in range(1, n + 1):
        entry = [sequence, now, "admin", "http", "read", detail, "", "done", None, previous]
        text = json.dumps(entry, separators=(",", ":")).encode()
        digest = hmac.digest(key.encode(), text, "sha256")
        previous = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        yield [*entry, previous]


def recent_entries(rig: Rig, n: int, size: int) -> bool:
    """So many have gathered when the server starts, and looks whether they should move."""
    server, key = rig.own({"audit.read-percent": 0}, has_users=True), "known"
    with rig.stopped(server) as db:
        db.execute(
            "UPDATE access SET body = ? WHERE kind = 'key' AND name = 'audit'", [f"plain {key}"]
        )
        db.execute("DELETE FROM audit")
        db.executemany(f"INSERT INTO audit VALUES ({listed('?', 11)})", chain(n, key, "x" * size))
    if n >= 50_000:
        until(lambda: stored(server, "SELECT min(sequence) FROM audit") == [(n,)], "their move")
    [found] = server.sql("VERIFY AUDIT")
    assert (found["first_sequence"], found["entries"]) == (1, n)
    if moved := server.project.count("freshet.audit"):
        assert moved == n - 1
        raise Refused("they have moved to the lake")
    return True


def statuses(server: Served, paths: list[str]) -> Counter[int]:
    """Asks for each, without waiting for every answer before the next request."""
    head = f"HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: {server.http.headers['Authorization']}"
    seen = Counter[int]()
    client = socket.create_connection((server.host, server.ports["api"]), DEADLINE)
    with client, client.makefile("rb") as replies:
        for at in range(0, len(paths), 20):
            some = paths[at : at + 20]
            client.sendall("".join(f"GET /api/v1{it} {head}\r\n\r\n" for it in some).encode())
            for _ in some:
                seen[int(replies.readline().split()[1])] += 1
                replies.read(int(parse_headers(replies)["content-length"]))
    return seen


def unstored_entries(rig: Rig, n: int) -> bool:
    """Each look for another view is an entry. All are stored once the database takes them again."""
    server = rig.own(has_users=True)
    [(before,)] = stored(
        server,
        """CREATE TRIGGER refusing BEFORE INSERT ON audit BEGIN SELECT RAISE(FAIL, 'no room'); END;
        SELECT count(*) FROM audit""",
    )
    seen = statuses(server, [f"/views/v{it}/rows" for it in range(n - 1)])
    last = server.send("POST /sql", {"sql": "SELECT 1"})
    taken = min(n, 100_000)
    assert seen[404] + last.ok == taken and seen.keys() <= {404, 503}, seen
    until(lambda: "no room" in server.log.read_text())
    stored(server, "DROP TRIGGER refusing")
    until(lambda: stored(server, "SELECT max(sequence) FROM audit") == [(before + taken,)])
    assert server.sql("VERIFY AUDIT")[0]["entries"] == before + taken
    return bool(accepted(last)["rows"])


def races(rig: Rig, n: int) -> bool:
    """Another engine's commit, for which the catalog finds so many times that the table has changed."""
    (server := rig.own()).sql("CREATE TABLE t AS SELECT 1 AS a")
    losing = f"""CREATE TABLE races AS SELECT {n} AS due;
        CREATE TRIGGER losing BEFORE UPDATE ON iceberg_tables WHEN (SELECT due FROM races) > 0
        BEGIN UPDATE races SET due = due - 1; SELECT RAISE(IGNORE); END;
        SELECT 1"""
    stored(server, losing, "lake/catalog.db")
    folder = server.project.dir / ".freshet/lake/public/t/metadata"
    before = len(list(folder.iterdir()))
    reply = server.http.post(
        f"{server.url()}/iceberg/v1/namespaces/public/tables/t",
        json={"requirements": [], "updates": [{"action": "set-properties", "updates": {"a": "b"}}]},
        timeout=DEADLINE,
    )
    assert len(list(folder.iterdir())) == before + reply.ok
    assert ("a" in server.project.table("public.t").properties) == reply.ok
    if reply.status_code == 409:
        raise Refused(reply.json()["error"]["message"])
    return reply.ok


def rows_in_flight(rig: Rig, n: int) -> bool:
    """So many are written while the mirror is stopped."""
    server = rig.own()
    db = rig.hold(rig.hold(Server.started(18)).database(server.project))
    db.sql(
        "CREATE TABLE t (id int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (-1)"
    )
    server.sql(f"CREATE SECRET SHOP_PASSWORD AS '{PASSWORD}'")
    server.deploy(db.mirror())
    until(lambda: server.project.count("shop.t"))
    server.sql("STOP PIPELINE p")
    with db.connect() as connection:
        for first in range(0, n, 100_000):
            with connection.cursor().copy("COPY t FROM STDIN") as copy:
                copy.write("\n".join(map(str, range(first, min(first + 100_000, n)))))
    [found] = rig.sql("VERIFY PIPELINE p", on=server)
    return (found["result"], found["source_rows"], found["mirror_rows"]) == ("equal", n + 1, n + 1)


def grown_view(rig: Rig, n: int) -> bool:
    """It is made of so many uses of views, with its own. Each that it reads names the one before ten times."""

    def view(name: str, reads: list[int]) -> tuple[str, str]:
        unused = ", ".join(f"c{nth} AS (SELECT a FROM v{it})" for nth, it in enumerate(reads))
        return name, f"CREATE VIEW {name} AS WITH {unused} SELECT 1 AS a"

    levels = range(len(str(n)))
    views, reads, left = [view(f"v{it + 1}", [it] * 10) for it in levels], [], n - 1
    for level in reversed(levels):
        times, left = divmod(left, int("1" * (level + 1)))
        reads += [level] * times
    (server := rig.own()).sql("CREATE VIEW v0 AS SELECT 1 AS a")
    with rig.stopped(server) as db:
        insert = "INSERT INTO definitions (kind, name, sql) VALUES ('relation', ?, ?)"
        db.executemany(insert, [*views, view("last", reads)])
    return rig.sql("SELECT a FROM last", on=server) == [{"a": 1}]


MOVED = "moved to the lake"
LIMITS = [
    Limit(
        "recent entries",
        49_999,
        MOVED,
        partial(recent_entries, size=100),
        past=(50_000, 300_000),
        is_heavy=True,
    ),
    Limit(
        "longest recent entries",
        49_999,
        MOVED,
        partial(recent_entries, size=LONGEST_DETAIL),
        past=(50_000,),
        is_heavy=True,
    ),
    Limit(
        "unstored entries",
        100_000,
        "503: the audit trail can't be written",
        unstored_entries,
        past=(100_001,),
        is_heavy=True,
    ),
    Limit("races", 200, "200 times in a row", races, past=(201,), is_heavy=True),
    Limit(
        "rows in flight",
        10_000_000,
        "more than 10000000 rows behind",
        rows_in_flight,
        past=(10_000_001,),
        is_heavy=True,
    ),
    Limit(
        "uses of a stored view",
        1_000_000,
        "1000000 uses of views",
        grown_view,
        past=(1_000_001, 10**30),
        seconds=90,
        light=1000,
    ),
]
