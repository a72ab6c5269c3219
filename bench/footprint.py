"""Measures a copy's memory on awkward input, a followed line's latency, and the cost of idling.

Usage: python3 bench/footprint.py [FRESHET]. Without FRESHET, it builds the release binary.
"""

import ctypes
import itertools
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import prepare
from on_freshet import Pipeline
from prepare import scratch
from workload import queries

EVENTS = 10_000_000
FOLLOW = """CREATE TABLE t (n BIGINT) WITH (path = 'in', format = 'json', follow = true);
CREATE TABLE lake.bench.t AS SELECT * FROM t;
SELECT * FROM t;"""
IDLE_SECONDS = 30


@dataclass(frozen=True)
class Partitioned(Pipeline):
    def script(self, stored: bool) -> str:
        clause = " PARTITIONED BY (bucket(1000, bidder)) AS\n"
        return super().script(stored).replace(" AS\n", clause)


def measure(title: str, pipeline: Pipeline) -> None:
    with scratch() as folder:
        seconds, peak = pipeline.run(folder, stored=True)
        files = sum(1 for _ in folder.rglob("*.parquet"))
        summary = (folder / "log").read_text().splitlines()[-1].rpartition(": ")[2]
    print(f"{title}: {peak / 1e6:.0f} MB, {seconds:.1f} s, {files:,} data files; {summary}")


def memory(binary: Path) -> None:
    copy = Pipeline(binary, queries()["copy"], prepare.nexmark(EVENTS))
    bids = sorted((copy.data / "bid").iterdir())
    measure("A copy", copy)
    measure("Into 1,000 partitions", Partitioned(binary, copy.query, copy.data))
    with scratch() as data:
        (data / "bid").mkdir()
        for number, file in enumerate(bids * 10):
            (data / "bid" / f"{number}.json").symlink_to(file)
        measure("Ten times the input", replace(copy, data=data))
    with scratch() as data, bids[0].open("rb") as lines:
        (data / "bid").mkdir()
        for number in range(100_000):
            (data / "bid" / f"{number}.json").write_bytes(b"".join(itertools.islice(lines, 10)))
        measure("100,000 small files", replace(copy, data=data))


def processor_seconds(pid: int) -> float:
    """Also those of its threads that have ended."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def following(binary: Path) -> None:
    with scratch() as folder:
        (folder / "follow.sql").write_text(FOLLOW)
        (folder / "in").mkdir()
        command = [str(binary), "run", "follow.sql", "--format", "json"]
        process = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert process.stdout is not None
        delays = []
        with (folder / "in/log.json").open("wb", buffering=0) as log:
            # Long enough to span a checkpoint. The first line also waits for the start.
            for number in range(601):
                began = time.perf_counter()
                log.write(line := b'{"n":%d}\n' % number)
                assert process.stdout.readline() == line
                delays.append(1000 * (time.perf_counter() - began))
                time.sleep(0.02)
        median, worst = statistics.median(delays[1:]), max(delays[1:])
        print(f"An appended line is printed in {median:.1f} ms, and {worst:.1f} ms at worst")

        # The last lines are committed within one interval, and idle threads end within another.
        time.sleep(22)
        files, used = set(folder.rglob("*")), processor_seconds(process.pid)
        time.sleep(IDLE_SECONDS)
        share = (processor_seconds(process.pid) - used) / IDLE_SECONDS
        print(f"Idle: {share:.3%} of a core, {len(set(folder.rglob('*')) - files)} files written")
        process.terminate()
        process.wait()


if __name__ == "__main__":
    freshet = Path(sys.argv[1]).absolute() if sys.argv[1:] else prepare.freshet()
    following(freshet)
    memory(freshet)
