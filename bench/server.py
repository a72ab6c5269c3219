"""Measures a server: its start, idling, latency, a large result, and its probes under load.

Usage: PYTHON bench/server.py [FRESHET [CASE...]], with the Python that `scripts/setup` installs.
Without FRESHET, it builds the release binary.
"""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import adbc_driver_flightsql.dbapi
import psycopg

import prepare
from footprint import IDLE_SECONDS, processor_seconds
from prepare import scratch

PORTS = ["api.http-port", "admin.http-port", "flight.port", "pgwire.port", "kafka.port"]
COUNTING = """CREATE TABLE t (id BIGINT, n BIGINT) WITH (path = '{folder}/*.json', follow = true);
CREATE TABLE lake.bench.{name} AS SELECT n, count(DISTINCT id) AS ids FROM t GROUP BY n"""
LARGE = """CREATE TABLE lake.bench.large AS SELECT value AS id, value * 7919 % 1000003 AS customer,
to_timestamp(1700000000 + value / 100) AS ts, value % 9973 * 1e-2::DOUBLE AS price,
md5(value::TEXT) AS token, 'https://shop.example/products/' || (value % 50021) AS url
FROM generate_series(1, 47000000)"""
SCAN = "SELECT * FROM lake.bench.large"
HEAVY = "SELECT max(md5(value::TEXT)) FROM generate_series(1, 1000000)"


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    ports: dict[str, int]
    seconds_to_ready: float

    def http(self, listener: str = "api") -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.ports[listener])

    def sql(self, text: str) -> list[object]:
        status, answer = post(self.http(), text)
        assert status == 200, answer
        return list(answer["rows"])

    def flight(self) -> adbc_driver_flightsql.dbapi.Connection:
        uri = f"grpc://127.0.0.1:{self.ports['flight']}"
        return adbc_driver_flightsql.dbapi.connect(uri, autocommit=True)

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    def idle(self) -> str:
        used = processor_seconds(self.process.pid)
        time.sleep(IDLE_SECONDS)
        share = (processor_seconds(self.process.pid) - used) / IDLE_SECONDS
        return f"{self.megabytes():.0f} MB and {share:.2%} of a core"

    def deploy(self, name: str, folder: str) -> None:
        self.sql(f"CREATE PIPELINE {name} AS $${COUNTING.format(name=name, folder=folder)}$$")


def post(connection: HTTPConnection, sql: str) -> tuple[int, Any]:
    body, headers = json.dumps({"sql": sql}).encode(), {"Content-Type": "application/json"}
    connection.request("POST", "/api/v1/sql", body, headers)
    response = connection.getresponse()
    return response.status, json.load(response)


def probe(server: Server) -> None:
    connection = server.http("admin")
    connection.request("GET", "/health/ready")
    assert connection.getresponse().status == 200


@contextmanager
def serving(binary: Path, folder: Path, *settings: str) -> Iterator[Server]:
    every = [*(f"{port}=0" for port in PORTS), "logging.format=json", *settings]
    command = [str(binary), "serve", f"--data-dir={folder}", *(f"--set={it}" for it in every)]
    began, ports = time.perf_counter(), {}
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr is not None
        try:
            while (line := json.loads(process.stderr.readline()))["message"] != "ready":
                if line["message"] == "listening":
                    ports[line["listener"]] = int(line["address"].rpartition(":")[2])
            threading.Thread(target=process.stderr.read, daemon=True).start()
            probe(Server(process, ports, 0))
            yield Server(process, ports, time.perf_counter() - began)
        finally:
            process.kill()


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - began)


def lines(ids: range) -> str:
    return "".join(f'{{"id":{it},"n":{it % 100}}}\n' for it in ids)


def start(binary: Path) -> None:
    times = []
    for _ in range(10):
        with scratch() as folder, serving(binary, folder) as server:
            times.append(1000 * server.seconds_to_ready)
    print(f"Ready in a new folder: {statistics.median(times):.0f} ms, {max(times):.0f} ms at worst")
    with scratch() as folder, serving(binary, folder) as server:
        print(f"Idle: {server.idle()}")


def pipelines(binary: Path, count: int = 100) -> None:
    with scratch() as folder:
        with serving(binary, folder) as server:
            for number in range(count):
                (source := folder / f"files/{number}").mkdir(parents=True)
                (source / "a.json").write_text(lines(range(1000)))
                server.deploy(f"p{number}", str(number))
            unfinished = (
                "SELECT 1 FROM system.pipelines WHERE state <> 'running' OR rows_written = 0"
            )
            while server.sql(unfinished):
                time.sleep(1)
            # Threads that were started for I/O end within this.
            time.sleep(12)
            print(f"{count} idle pipelines: {server.idle()}")
        with serving(binary, folder) as server:
            began = time.perf_counter()
            while server.sql(unfinished):
                time.sleep(0.1)
            ready, rest = 1000 * server.seconds_to_ready, time.perf_counter() - began
            print(f"Restarted with them: ready in {ready:.0f} ms, all running {rest:.1f} s later")


def latency(binary: Path) -> None:
    with scratch() as folder, serving(binary, folder) as server:
        dsn, http = f"postgresql://bench@127.0.0.1:{server.ports['pgwire']}/lake", server.http()
        with (
            psycopg.connect(dsn, autocommit=True, prepare_threshold=None) as postgres,
            server.flight() as flight,
            flight.cursor() as cursor,
        ):

            def over_flight() -> None:
                cursor.execute("SELECT 1")
                cursor.fetch_arrow_table()

            doors: dict[str, Callable[[], object]] = {
                "REST": lambda: post(http, "SELECT 1"),
                "the Postgres wire": lambda: postgres.execute("SELECT 1").fetchall(),
                "Flight SQL": over_flight,
            }
            for door, action in doors.items():
                median = statistics.median(milliseconds(action) for _ in range(2000))
                print(f"SELECT 1 over {door}: {median:.2f} ms")


def stream(server: Server) -> int:
    with server.flight() as client, client.cursor() as cursor:
        cursor.execute(SCAN)
        return sum(batch.nbytes for batch in cursor.fetch_record_batch())


def flight(binary: Path) -> None:
    every = os.sched_getaffinity(0)
    own = set(sorted(every)[: len(every) // 2])
    with scratch() as folder:
        local = [binary, "sql", f"--data-dir={folder}"]
        prepare.output(*local, "-e", LARGE)
        (script := folder / "scan.sql").write_text(
            f"CREATE TABLE sink WITH (connection = 'blackhole') AS {SCAN}"
        )
        for title, ours, theirs in [("shares", every, every), ("has its own", own, every - own)]:
            confine(ours)
            scan = min(milliseconds(lambda: prepare.output(*local, script)) for _ in range(3))
            with serving(binary, folder) as server:
                confine(theirs)
                size = stream(server)
                sent = min(milliseconds(partial(stream, server)) for _ in range(3))
                print(
                    f"{size / 1e9:.1f} GB to a client that {title} cores: {sent / 1000:.1f} s and "
                    f"{server.megabytes('VmHWM'):.0f} MB; the local scan takes {scan / 1000:.1f} s, "
                    f"so {scan / sent:.2f}x"
                )
    confine(every)


def confine(cores: set[int]) -> None:
    """Holds for this process's threads, and for the processes that it starts."""
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), cores)


def load(binary: Path) -> None:
    limits = ["query.max-concurrent=4", "query.queue-timeout=1s"]
    with scratch() as folder, serving(binary, folder, *limits) as server:
        (source := folder / "files/in").mkdir(parents=True)
        (folder / "files/block").write_text(lines(range(1_000_000)))
        for number in range(500):
            (source / f"{number}.json").hardlink_to(folder / "files/block")
        for number in range(4):
            server.deploy(f"p{number}", "in")
        began, used = time.perf_counter(), processor_seconds(server.process.pid)
        answers, delays = Counter[str](), []

        def ask() -> None:
            while time.perf_counter() - began < 30:
                status, answer = post(server.http(), HEAVY)
                answers[f"{status} {answer.get('detail', '')}"] += 1

        with ThreadPoolExecutor(8) as clients:
            asking = [clients.submit(ask) for _ in range(8)]
            while time.perf_counter() - began < 30:
                delays.append(milliseconds(lambda: probe(server)))
                time.sleep(0.02)
            cores = (processor_seconds(server.process.pid) - used) / (time.perf_counter() - began)
            for number in range(4):
                server.sql(f"STOP PIPELINE p{number}")
        for it in asking:
            it.result()
        median, worst = statistics.median(delays), max(delays)
        print(
            f"With {cores:.1f} cores busy, a probe takes {median:.1f} ms, {worst:.0f} ms at worst"
        )
        for answer, count in answers.items():
            print(f"  {count} queries: {answer}")


if __name__ == "__main__":
    freshet = Path(sys.argv[1]).absolute() if sys.argv[1:] else prepare.freshet()
    for case in [start, pipelines, latency, flight, load]:
        if case.__name__ in sys.argv[2:] or not sys.argv[2:]:
            case(freshet)
