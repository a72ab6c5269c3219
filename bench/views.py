"""Measures live views: from a Postgres commit to a subscriber, and lookups beside `pgbench -S`.

Usage: PYTHON bench/views.py FRESHET [CASE...], with the Python and the Postgres that `scripts/setup`
installs, and `wrk` on the path. `cargo build --release --bins --example lookups` builds both programs.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from footprint import processor_seconds
from mirror import Bench, programs, started
from server import Server, serving

SECONDS, ROUNDS, CLIENTS = 10, 3, 32
CUSTOMERS, ACCOUNTS, CLIENT_ROWS = 10_000, 10_000_000, 1_000_000
SHOP = f"""CREATE TABLE customers AS SELECT n AS id, 'name ' || n AS name FROM generate_series(1, {CUSTOMERS}) n;
    ALTER TABLE customers ADD PRIMARY KEY (id);
    CREATE TABLE orders (id bigserial PRIMARY KEY, customer int, total int, at bigint)"""
# The time is taken before the commit, so the commit's own sync counts.
ORDER = f"""\\set customer random(1, {CUSTOMERS})
INSERT INTO orders (customer, total, at) VALUES (:customer, 7, extract(epoch FROM clock_timestamp()) * 1e6);"""
SPEND = """SELECT name, sum(total) AS total, max(at) AS at
    FROM shop.public.orders JOIN shop.public.customers c ON c.id = customer GROUP BY name"""
DEPOSIT = f"""\\set aid random(1, {ACCOUNTS})
UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :aid;"""
LOOKUP = f"""request = function()
  return "GET /api/v1/views/accounts/rows?aid=" .. math.random({ACCOUNTS}) .. " HTTP/1.1\\r\\nHost: 127.0.0.1\\r\\n\\r\\n"
end"""


def output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout.decode()


def figure(pattern: str, text: str) -> float:
    found = re.search(pattern, text)
    assert found, text
    return float(found[1])


@contextmanager
def writing(bench: Bench, script: str, rate: int) -> Iterator[None]:
    (file := bench.folder / "write.sql").write_text(script)
    command = [str(programs() / "pgbench"), "-nMprepared", "-c4", "-T3600", f"-R{rate}"]
    with subprocess.Popen([*command, f"-f{file}", bench.url], stdout=subprocess.DEVNULL) as writer:
        try:
            yield
            assert writer.poll() is None
        finally:
            writer.kill()


@contextmanager
def viewing(bench: Bench, name: str, query: str) -> Iterator[Server]:
    with serving(bench.binary, bench.folder / name, "views.wait=10m") as server:
        began = time.perf_counter()
        server.sql(f"""CREATE CONNECTION shop TYPE postgres WITH (url = '{bench.url}');
            CREATE MATERIALIZED VIEW {name} AS {query}; WAIT FOR {name}""")
        print(f"The view {name} has loaded after {time.perf_counter() - began:.1f} s")
        yield server


def latency(bench: Bench) -> None:
    bench.psql(SHOP)
    with viewing(bench, "spend", SPEND) as server, writing(bench, ORDER, 1000):
        (connection := server.http()).request("GET", "/api/v1/views/spend/changes")
        events, end, times = connection.getresponse(), time.time() + ROUNDS * SECONDS, []
        used = processor_seconds(server.process.pid)
        while time.time() < end:
            if (line := events.readline()).startswith(b'data: {"position"'):
                now, rows = time.time(), json.loads(line[6:]).get("rows", [])
                times += [1000 * now - it["at"] / 1000 for it in rows if it["_op"] == "insert"]
        share = (processor_seconds(server.process.pid) - used) / (ROUNDS * SECONDS)
        cuts = statistics.quantiles(times, n=100)
        print(
            f"From a commit to a subscriber, at {len(times) / ROUNDS / SECONDS:.0f} a second: a median of",
            f"{cuts[49]:.1f} ms, 99% within {cuts[98]:.1f} ms, {max(times):.0f} ms at worst; {share:.0%} of a core",
        )


def lookups(bench: Bench) -> None:
    output(programs() / "pgbench", "-i", f"-s{ACCOUNTS // 100_000}", bench.url)
    bench.psql("CHECKPOINT")
    (script := bench.folder / "lookup.lua").write_text(LOOKUP)
    with viewing(bench, "accounts", "SELECT * FROM shop.public.pgbench_accounts") as server:
        url, rates = f"http://127.0.0.1:{server.ports['api']}", dict[str, list[float]]()
        with writing(bench, DEPOSIT, 1000):
            time.sleep(SECONDS)
            for _ in range(ROUNDS):
                said = output("wrk", "-t1", f"-c{CLIENTS}", f"-d{SECONDS}", f"-s{script}", url)
                assert "Non-2xx" not in said and "errors" not in said, said
                rates.setdefault("HTTP", []).append(figure(r"Requests/sec: *([\d.]+)", said))
                for mode in "simple", "prepared":
                    options = ["-nS", f"-M{mode}", f"-c{CLIENTS}", f"-T{SECONDS}", bench.url]
                    said = output(programs() / "pgbench", *options)
                    rates.setdefault(f"pgbench -S -M {mode}", []).append(
                        figure(r"tps = ([\d.]+)", said)
                    )
        for name, each in rates.items():
            ratio = statistics.median(rates["HTTP"]) / statistics.median(each)
            print(f"{name}: {statistics.median(each):,.0f} a second; HTTP is {ratio:.1f}x")
        held = json.loads(json.dumps(server.sql("SELECT memory_bytes FROM system.views")))[0]
        resident = server.megabytes()
        with server.flight() as flight, flight.cursor() as cursor:
            cursor.execute("SELECT * FROM accounts")
            arrow = sum(it.nbytes for it in cursor.fetch_record_batch())
        print(
            f"As Arrow, {arrow / 1e6:.0f} MB; the view, {held['memory_bytes'] / 1e6:.0f} MB;",
            f"the server, {resident:.0f} MB, and {server.megabytes('VmHWM'):.0f} MB at most",
        )
        server.sql(f"""CREATE MATERIALIZED VIEW first AS
            SELECT aid, abalance FROM accounts WHERE aid <= {CLIENT_ROWS}; WAIT FOR first""")
        for view, rows in ("first", CLIENT_ROWS), ("accounts", ACCOUNTS):
            said = output(bench.binary.parent / "examples/lookups", url, view)
            print(f"A lookup in the Rust client, of {rows:,} rows: {said.strip()} ns")


CASES = {it.__name__: it for it in (latency, lookups)}

if __name__ == "__main__":
    for case in sys.argv[2:] or CASES:
        with started(Path(sys.argv[1]).resolve()) as own:
            CASES[case](own)
