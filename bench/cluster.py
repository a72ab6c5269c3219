"""Measures what it costs to spread a pipeline over processes, and to lose one, on one machine and one Postgres.

Usage: PYTHON bench/cluster.py FRESHET [CASE...], with the Python that `scripts/setup` installs.
"""

import json
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from footprint import processor_seconds
from mirror import Bench, started
from on_freshet import Pipeline
from prepare import CACHE, nexmark, scratch
from server import Server, serving
from workload import queries

EVENTS, ROUNDS, COUNTS = 10_000_000, 2, [1, 2, 4, 8, 16]
NEXMARK = ["q1", "q2", "q3", "q4", "q5", "q17", "q18", "q19", "q20"]
TRICKLE = """CREATE CONNECTION made_up TYPE generator;
    CREATE TABLE events (n BIGINT) WITH (connection = 'made_up', rate = 50, rows = 500);
    CREATE TABLE answer (n BIGINT, rows BIGINT) WITH (connection = 'blackhole');
    INSERT INTO answer SELECT n, count(*) FROM events GROUP BY n"""

STEADY = """CREATE PIPELINE p WITH (parallelism = 1) AS $$CREATE CONNECTION made_up TYPE generator;
    CREATE TABLE events (n BIGINT) WITH (connection = 'made_up', rate = 1000);
    CREATE TABLE copy AS SELECT * FROM events$$"""


@dataclass(frozen=True)
class Cluster:
    server: Server
    workers: list[subprocess.Popen[bytes]]
    folder: Path
    slots: int

    def run(self, script: str) -> tuple[float, float]:
        """Gives the seconds from the deploy to the end, and the workers' processor seconds."""
        used, began = self.processor_seconds(), time.perf_counter()
        self.server.sql(f"CREATE PIPELINE p WITH (parallelism = {self.slots}) AS $${script}$$")
        while True:
            status: Any = self.server.sql("SHOW PIPELINE p")[0]
            assert status["restarts"] == 0 and status["state"] != "failed", status
            if status["state"] == "finished":
                break
            time.sleep(0.1)
        taken = time.perf_counter() - began, self.processor_seconds() - used
        self.server.sql("DROP PIPELINE p")
        return taken

    def processor_seconds(self) -> float:
        return sum(processor_seconds(it.pid) for it in self.workers)


def shared(bench: Bench, folder: Path) -> list[str]:
    """The settings of a new cluster."""
    name = f"c{uuid.uuid4().hex}"
    bench.psql(f"CREATE DATABASE {name}")
    database = {"host": "127.0.0.1", "port": bench.port, "user": "bench", "database-name": name}
    return [
        "database.type=postgres",
        *(f"database.postgres.{key}={it}" for key, it in database.items()),
        f"checkpoint-url=file://{folder}/checkpoints",
        f"lake.warehouse=file://{folder}/lake",
        f"files.roots={CACHE / 'nexmark'}",
    ]


@contextmanager
def cluster(bench: Bench, processes: int, threads: int) -> Iterator[Cluster]:
    with scratch() as folder, ExitStack() as stack:
        settings = [
            *shared(bench, folder),
            "controller.scheduler=node",
            f"worker.task-slots={threads}",
        ]
        server, workers = (
            stack.enter_context(serving(bench.binary, folder / "server", *settings)),
            [],
        )
        settings += ["logging.format=json", "logging.level=debug"]
        for nth in range(processes):
            flags = [f"--data-dir={folder}/{nth}", *(f"--set={it}" for it in settings)]
            log = stack.enter_context((folder / f"{nth}.log").open("w"))
            workers.append(
                stack.enter_context(subprocess.Popen([bench.binary, "worker", *flags], stderr=log))
            )
            stack.callback(workers[-1].kill)
        while len(server.sql("SELECT 1 FROM system.workers")) <= processes:
            time.sleep(0.1)
        yield Cluster(server, workers, folder, processes * threads)


def script(bench: Bench, name: str) -> str:
    return Pipeline(bench.binary, queries()[name], nexmark(EVENTS)).script(stored=False)


def speed(bench: Bench) -> None:
    """Each query gets new processes, which take turns."""
    ratios = []
    for name in NEXMARK:
        seconds: dict[int, list[float]] = {1: [], 2: []}
        for count in [*seconds] * ROUNDS:
            with cluster(bench, count, 2 // count) as own:
                seconds[count].append(own.run(script(bench, name))[0])
        one, two = map(min, seconds.values())
        ratios.append(one / two)
        print(
            f"{name}: {one:.2f} s in one process, {two:.2f} s in two: {one / two:.2f}x", flush=True
        )
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x")


def costs(bench: Bench) -> None:
    for count in COUNTS:
        with cluster(bench, count, 1) as own:
            used = own.run(TRICKLE)[1]
            lines = (
                line for log in own.folder.glob("*.log") for line in log.read_text().splitlines()
            )
            last = [it for it in map(json.loads, lines) if it["message"] == "has ticked"][-1]
            tick, each = last["seconds"] / last["ticks"] * 1e3, used / last["ticks"] / count * 1e3
            heavy = own.run(script(bench, "q17"))[1]
        print(
            f"{count} processes: a tick takes {tick:.2f} ms, and {each:.2f} ms of each one's processor;",
            f"q17 takes {heavy:.1f} processor seconds",
            flush=True,
        )


def takeover(bench: Bench) -> None:
    """The leader, which also runs the pipeline, is killed."""
    with scratch() as folder:
        settings = shared(bench, folder)
        with serving(bench.binary, folder / "a", *settings) as leader:
            leader.sql(STEADY)
            time.sleep(12)
            with serving(bench.binary, folder / "b", *settings) as other:
                count = "SELECT count(*) FROM copy"
                before, began = other.sql(count), time.perf_counter()
                leader.process.kill()
                leader.process.wait()
                while other.sql(count) == before:
                    time.sleep(0.1)
                print(
                    f"A dead leader's pipeline commits again after {time.perf_counter() - began:.1f} s"
                )


def drain(bench: Bench) -> None:
    with cluster(bench, 2, 1) as own:
        own.server.sql(STEADY)
        time.sleep(3)
        host: Any = own.server.sql("SELECT address FROM system.workers WHERE pipelines = 'p'")[0]
        logs = [own.folder / f"{nth}.log" for nth in range(2)]
        nth = [f'"{host["address"]}"' in it.read_text() for it in logs].index(True)
        began = time.perf_counter()
        own.workers[nth].terminate()
        while "resuming" not in logs[1 - nth].read_text():
            time.sleep(0.01)
        print(f"A drained worker's pipeline resumes after {time.perf_counter() - began:.2f} s")


def main() -> None:
    binary, *wanted = sys.argv[1:]
    with started(Path(binary).absolute()) as bench:
        for case in speed, costs, takeover, drain:
            if case.__name__ in wanted or not wanted:
                case(bench)


if __name__ == "__main__":
    main()
