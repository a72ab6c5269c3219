"""Times commits that each update random keys of a large lake table, through the sink alone.

A commit's time runs from handing the writers their changes until the catalog has the snapshot.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import prepare
from workload import BENCH


def build() -> Path:
    prepare.cargo("build", "--workspace", "--example", "upserts")
    return BENCH.parent / os.environ.get("CARGO_TARGET_DIR", "target") / "release/examples/upserts"


def measure(binary: Path, version: int, kind: str, options: argparse.Namespace) -> str:
    with prepare.scratch() as folder:
        command = [binary, folder, version, kind, options.rows, options.keys, options.commits]
        environment = os.environ | {"TMPDIR": str(folder)}
        words = [str(word) for word in command]
        with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment) as process:
            lines = [json.loads(line) for line in process.stdout or []]
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            sys.exit(f"{' '.join(words)} failed")
    first, *warm = (line["commit"] for line in lines[1:])
    seconds = [first, statistics.median(warm), statistics.median(warm[-20:]), max(warm)]
    cells = [f"v{version}, {kind} keys", *(f"{each:.2f} s" for each in seconds)]
    return f"| {' | '.join(cells)} | {usage.ru_maxrss * 1024 / 1e6:.0f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000, help="in the table")
    parser.add_argument("--keys", type=int, default=10_000, help="updated by each commit")
    parser.add_argument("--commits", type=int, default=100, help="at least 2")
    parser.add_argument("--versions", type=int, nargs="+", choices=[2, 3], default=[2, 3])
    parser.add_argument("--kinds", nargs="+", choices=["number", "text"], default=["number"])
    parser.add_argument("--binary", type=Path, help="the `upserts` example, if it is built")
    options = parser.parse_args()
    if options.commits < 2:
        parser.error("--commits must be at least 2")
    binary = options.binary or build()
    print("| Table | First commit | Median of the rest | Of the last 20 | Slowest | Peak memory |")
    print("|---|---|---|---|---|---|")
    for kind in options.kinds:
        for version in options.versions:
            print(measure(binary, version, kind, options), flush=True)


if __name__ == "__main__":
    main()
