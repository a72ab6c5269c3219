"""A mirror under load, migrations, `kill -9`, restarts and cut connections. `--kills N` sets the length."""

import math
import random
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest

from harness import Project, Running
from postgres import Database, Proxy, Server, on_15, on_18

TABLES = ["pgbench_accounts", "pgbench_branches", "pgbench_history", "pgbench_tellers", "docs"]
LARGE = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 100))"
# Its keys change, and its large values are left alone.
DOCS = f"""\\set a random(1, 300)
\\set b random(1, 300)
BEGIN;
LOCK docs IN EXCLUSIVE MODE;
DELETE FROM docs WHERE id = :b AND :a % 4 = 0;
UPDATE docs SET id = :b, n = n + 1 WHERE id = :a AND NOT EXISTS (SELECT FROM docs WHERE id = :b);
INSERT INTO docs (id, n, body) VALUES (:a, 0, {LARGE}) ON CONFLICT (id) DO UPDATE SET n = docs.n + 1;
COMMIT;
"""


@contextmanager
def repeating(work: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            with suppress(psycopg.OperationalError):
                work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def migration(rng: random.Random, db: Database) -> str:
    table, new = rng.choice(TABLES[1:] * 3 + TABLES[:1]), f"x{rng.getrandbits(32)}"
    own = f"attrelid = '{table}'::regclass AND attname ~ '^x\\d' AND NOT attisdropped"
    added = [name for (name,) in db.sql(f"SELECT attname FROM pg_attribute WHERE {own}")]
    steps = [f"ADD COLUMN {new} int", f"ADD COLUMN {new} int DEFAULT 5"] * (len(added) < 4)
    for old in rng.sample(added, min(len(added), 1)):
        steps += [f"DROP COLUMN {old}", f"RENAME {old} TO {new}"]
        steps += [f"ALTER COLUMN {old} TYPE bigint USING coalesce({old}, 0) + 1"]
    return f"ALTER TABLE {table} {rng.choice(steps)}"


def test_the_lake_has_exactly_the_databases_rows(
    version: int, project: Project, pytestconfig: pytest.Config
) -> None:
    rng, kills = random.Random(pytestconfig.getoption("seed")), pytestconfig.getoption("kills")
    with (
        Server.started(version) as server,
        server.database(project) as db,
        closing(Proxy(server)) as proxy,
    ):
        scale = 1 + kills // 20
        subprocess.run(db.pgbench("-i", "-s", scale), check=True, capture_output=True)
        db.sql("""ALTER TABLE pgbench_history REPLICA IDENTITY FULL;
            CREATE TABLE docs (id int PRIMARY KEY, n int, body text)""")
        script = db.script("MIRROR shop.public INTO lake.shop", port=proxy.port)
        load = db.pgbench("-n", "-T", 1, "-R", 150, "-c", 2, "-b", "tpcb-like")
        load[1:1] = ["-f", str(project.write("docs.sql", DOCS)), "-s", str(scale)]
        while_copying = 0
        with repeating(lambda: subprocess.run(load, capture_output=True, check=False)):
            for kill in range(kills):
                with project.start(script, "--parallelism", rng.randint(1, 3)) as running:
                    running.until(lambda: "ing" in running.err.read_text())
                    # The first copy is held up until it has been killed a few times.
                    is_held = kill < kills // 5
                    proxy.limit = proxy.received + 5_000_000 if is_held else math.inf
                    if is_held:
                        running.until(lambda: db.state("pgbench_accounts") == "copying")
                    for _ in range(rng.randint(1, 4)):
                        time.sleep(rng.random() * 0.5)
                        match rng.choice(["migrate", "migrate", "cut", "restart", "", "", ""]):
                            case "migrate":
                                # A copy that is held up keeps its table's lock.
                                patience = f"SET lock_timeout = '{2 if is_held else 0}s'"
                                with suppress(psycopg.errors.LockNotAvailable):
                                    db.sql(f"{patience}; {migration(rng, db)}")
                            case "cut" if not is_held:
                                proxy.cut()
                            case "restart" if not is_held:
                                server.control("restart", rng.choice(["fast", "immediate"]))
                    assert running.process.poll() is None, running.err.read_text()
                while_copying += any(it["state"] == "copying" for it in db.tables().values())
        db.catch_up(script)
        assert {table: db.difference(table) for table in TABLES} == {table: [] for table in TABLES}
        assert while_copying > 0 and "anew because" not in str(db.status()["warning"])
        print(f"{while_copying} of {kills} kills came during a copy")


@on_15
def test_a_copy_goes_on_from_where_it_was_cut(db: Database, project: Project) -> None:
    db.sql(f"""CREATE TABLE t (id int PRIMARY KEY, n int, pad char(1000), body text) WITH (fillfactor = 10);
        INSERT INTO t SELECT n, 0, '', CASE WHEN n % 100 = 0 THEN n || {LARGE} END
        FROM generate_series(1, 12000) AS n""")
    script = db.script(
        """MIRROR shop.public INTO lake.shop;
        CREATE TABLE lake.n.query AS SELECT id, n, body FROM shop.public.t;""",
        "copy_connections = 1",
    )
    with closing(Proxy(db.server)) as proxy:
        # The mirror's copy stalls a third of the way, however fast the build is.
        proxy.limit = 5_000_000
        with project.start(script.replace(str(db.server.port), str(proxy.port))) as running:
            running.until(lambda: db.percent_copied("t") >= 25)
    assert project.rows("shop.t") == []
    db.sql("""UPDATE t SET n = 1 WHERE id % 50 = 0; UPDATE t SET id = -id WHERE id % 300 = 0;
        DELETE FROM t WHERE id % 70 = 0; INSERT INTO t (id, body) VALUES (300, 'new')""")
    db.sql("VACUUM t")
    db.sql("UPDATE t SET n = 2, pad = repeat('y', 1000) WHERE id > 11000")
    assert "resuming its copy" in db.catch_up(script)
    assert db.is_mirrored("t") and not db.difference("", "SELECT id, n, body FROM t", "n.query")
    assert db.tables()["t"]["copies"] == 1


@on_18
def test_no_commit_shows_half_a_transaction(db: Database, project: Project) -> None:
    db.sql("""CREATE TABLE a (id int PRIMARY KEY, money int); CREATE TABLE b (LIKE a INCLUDING ALL);
        INSERT INTO a SELECT n, 10 FROM generate_series(1, 5000) AS n; INSERT INTO b TABLE a""")
    script = db.script("""CREATE TABLE lake.n.total WITH (keep_snapshots = 10000) AS
        SELECT a + b AS total, a FROM (SELECT sum(money) AS a FROM shop.public.a),
            (SELECT sum(money) AS b FROM shop.public.b)""").replace("100ms", "10ms", 1)
    rng = random.Random(1)

    def move() -> None:
        rows = rng.choice(["id = 1", "id = 2", "id < 100", "true"])
        db.sql(
            f"UPDATE a SET money = money - 1 WHERE {rows}; UPDATE b SET money = money + 1 WHERE {rows}"
        )
        time.sleep(0.05)

    def commits() -> int:
        return len(project.table("n.total").snapshots())

    def await_commits(running: Running) -> None:
        seen = commits()
        running.until(lambda: commits() > seen + 2)

    with repeating(move):
        db.catch_up(script)
        first = commits()
        for fault in ["", "ALTER TABLE b ALTER money TYPE int USING money + 0", ""]:
            with project.start(script, "--parallelism", rng.randint(1, 3)) as running:
                await_commits(running)
                if fault:
                    db.sql(fault)
                    running.until(lambda: "copying it anew" in running.err.read_text())
                await_commits(running)
    table = project.table("n.total")
    for snapshot in sorted(table.snapshots(), key=lambda it: it.sequence_number)[first - 1 :]:
        assert table.scan(snapshot_id=snapshot.snapshot_id).to_arrow()["total"].to_pylist() == [
            100_000
        ]
