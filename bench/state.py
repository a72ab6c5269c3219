"""Measures state that is larger than memory, the size of a checkpoint, fan-out and skew.

Usage: python3 bench/state.py [FRESHET [PART…]], where a part is aggregate, join, checkpoint, fan-out
or skew. Without FRESHET, it builds the release binary. It needs 25 GB of disk and 12 GB of memory.
"""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import prepare
from prepare import output, scratch
from workload import literal

LIMIT_BYTES = 512 << 20
UNLIMITED = "64GiB"
# Multiplying by a prime scatters consecutive numbers, and repeats none below the modulus.
SCATTERED = "(range * 2654435761 % {})"
TEXT = "lpad(range::VARCHAR, 72, 'x')"


@dataclass(frozen=True)
class Ran:
    seconds: float
    peak_bytes: int
    # The files of the last checkpoint, with their sizes.
    state: dict[Path, int]

    @property
    def state_bytes(self) -> int:
        return sum(self.state.values())


def write(file: Path, columns: str, rows: int) -> None:
    file.parent.mkdir(exist_ok=True)
    copy = f"COPY (SELECT {columns} FROM range({rows})) TO {literal(file)} (COMPRESSION zstd)"
    python = prepare.python("venv", "requirements.txt")
    output(python, "-c", "import duckdb, sys; duckdb.sql(sys.argv[1])", copy)


def run(binary: Path, inputs: Path, query: str, memory: str, data_dir: Path) -> Ran:
    tables = [it for it in inputs.iterdir() if it.is_dir()]
    script = "".join(
        f"CREATE TABLE {it.name} WITH (path = {literal(it)}, format = 'parquet');\n"
        for it in tables
    )
    script += f"CREATE TABLE answer WITH (connection = 'blackhole');\nINSERT INTO answer {query};"
    (data_dir / "state.sql").write_text(script)
    command = [
        binary,
        "run",
        "state.sql",
        "--data-dir",
        ".",
        "--set",
        f"pipeline.max-memory={memory}",
    ]
    with (data_dir / "log").open("w") as log:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=data_dir, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"Freshet failed on:\n\n{script}\n{(data_dir / 'log').read_text()}")
    state = {file: file.stat().st_size for file in data_dir.rglob("*.keyed")}
    return Ran(seconds, usage.ru_maxrss * 1024, state)


def afresh(binary: Path, inputs: Path, query: str, memory: str) -> Ran:
    with scratch() as data_dir:
        return run(binary, inputs, query, memory, data_dir)


def past_memory(title: str, binary: Path, inputs: Path, query: str) -> None:
    limited, free = (afresh(binary, inputs, query, it) for it in (f"{LIMIT_BYTES}B", UNLIMITED))
    print(
        f"{title}, with {limited.state_bytes / LIMIT_BYTES:.1f}× its limit as state: "
        f"{limited.peak_bytes / LIMIT_BYTES:.2f}× the limit in memory, and {limited.seconds:.0f} s, "
        f"{limited.seconds / free.seconds:.2f}× the {free.seconds:.0f} s without one "
        f"({free.peak_bytes / 1e9:.1f} GB)"
    )


def aggregate(binary: Path, inputs: Path) -> None:
    write(inputs / "t/0.parquet", f"{SCATTERED.format(27_000_000)} AS k, {TEXT} AS v", 40_000_000)
    past_memory("An aggregate", binary, inputs, "SELECT k, count(*), max(v) FROM t GROUP BY k")


def join(binary: Path, inputs: Path) -> None:
    rows = 26_000_000
    write(inputs / "a/0.parquet", f"{SCATTERED.format(rows)} AS k, {TEXT} AS v", rows)
    write(inputs / "b/0.parquet", f"range * 40503 % {rows} AS k, {TEXT} AS w", rows)
    past_memory("A join", binary, inputs, "SELECT a.k, v, w FROM a JOIN b ON a.k = b.k")


def checkpoint(binary: Path, inputs: Path) -> None:
    keys, query = 50_000_000, "SELECT k, count(*) FROM t GROUP BY k"
    write(inputs / "t/0.parquet", "range AS k", keys)
    with scratch() as data_dir:
        before = run(binary, inputs, query, UNLIMITED, data_dir)
        write(inputs / "t/1.parquet", f"{SCATTERED.format(keys)} AS k", keys // 100)
        after = run(binary, inputs, query, UNLIMITED, data_dir)
    added = sum(size for file, size in after.state.items() if file not in before.state)
    print(
        f"After 1% of {keys:,} keys changed, a checkpoint wrote {added / before.state_bytes:.1%} "
        f"of the state's {before.state_bytes / 1e6:.0f} MB; the run took {after.seconds:.1f} s"
    )


def fan_out(binary: Path, inputs: Path) -> None:
    write(inputs / "a/0.parquet", f"0 AS k, range AS id, {TEXT} AS v", 1_000_000)
    write(inputs / "b/0.parquet", "0 AS k, range AS n", 100)
    pairs = "SELECT id + n AS sum, v FROM a JOIN b ON a.k = b.k"
    query = f"SELECT count(DISTINCT v) FROM ({pairs}) GROUP BY sum % 2"
    ran = afresh(binary, inputs, query, f"{LIMIT_BYTES}B")
    print(
        f"100 rows with a million matches each, into an exchange: {ran.seconds:.0f} s, and "
        f"{ran.peak_bytes / LIMIT_BYTES:.2f}× the limit in memory"
    )


def skew(binary: Path, inputs: Path) -> None:
    # An odd number of keys, so that the odd rows still have all of them.
    query, even = "SELECT k, count(*), sum(v) FROM t GROUP BY k", SCATTERED.format(100_001)
    seconds = []
    for key in (even, f"if(range % 2 = 0, 0, {even})"):
        write(inputs / "t/0.parquet", f"{key} AS k, range AS v", 50_000_000)
        seconds.append(min(afresh(binary, inputs, query, UNLIMITED).seconds for _ in range(3)))
    print(
        f"With half of all rows on one key, an aggregate has {seconds[0] / seconds[1]:.0%} of its "
        f"speed: {seconds[1]:.1f} s against {seconds[0]:.1f} s"
    )


def main() -> None:
    parts = {
        it.__name__.replace("_", "-"): it for it in (aggregate, join, checkpoint, fan_out, skew)
    }
    if not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    binary = Path(sys.argv[1]).absolute() if len(sys.argv) > 1 else prepare.freshet()
    for name in sys.argv[2:] or parts:
        with scratch() as inputs:
            parts[name](binary, inputs)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
