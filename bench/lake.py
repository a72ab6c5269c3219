"""Measures lake tables: TPC-H and compaction beside DuckDB, and a table that is updated for long.

Usage: PYTHON bench/lake.py [--binary FRESHET] [CASE...], with the Python that `scripts/setup` installs.
"""

import argparse
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

import prepare
from workload import BENCH

TABLES = ["region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem"]
QUERIES = re.findall(
    r"-- \d+\n(.*?);", (BENCH.parent / "tests/tpch/queries.sql").read_text(), re.DOTALL
)
UPSERTS = """SET checkpoint_interval = '1ms';
CREATE TABLE s (id BIGINT PRIMARY KEY, updates BIGINT, amount DOUBLE, city VARCHAR)
WITH (path = 'in.csv', follow = true);
CREATE TABLE aged WITH (format_version = {version}) AS SELECT * FROM s"""
SCAN = "SELECT count(*), sum(id), sum(updates), sum(amount), max(city) FROM {}"


@dataclass
class Lake:
    binary: Path
    folder: Path

    def sql(self, text: str, *settings: str) -> list[dict[str, Any]]:
        command = [
            str(self.binary),
            "sql",
            "--format=json",
            "-e",
            text,
            *(f"--set={it}" for it in settings),
        ]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stderr)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def files(self, table: str) -> list[str]:
        rows = self.sql(f'SELECT file_path FROM "{table}$files"')
        return [it["file_path"].removeprefix("file://") for it in rows]


def best(work: Callable[[], object], runs: int = 3) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(once() for _ in range(runs))


def generated(binary: Path, scale: float) -> Lake:
    lake = Lake(binary, prepare.CACHE / "tpch" / str(scale))
    if not (lake.folder / "done").exists():
        prepare.say(f"Writing TPC-H at scale {scale} to {lake.folder}")
        shutil.rmtree(lake.folder, ignore_errors=True)
        raw = lake.folder / "raw"
        raw.mkdir(parents=True)
        prepare.output(
            Path(sys.executable).with_name("tpchgen-cli"),
            "parquet",
            "-s",
            scale,
            "--output-dir",
            raw,
        )
        lake.sql(
            ";".join(f"CREATE TABLE {it} AS SELECT * FROM 'raw/{it}.parquet'" for it in TABLES)
        )
        shutil.rmtree(raw)
        (lake.folder / "done").touch()
    return lake


def is_near(ours: object, theirs: object) -> bool:
    if isinstance(ours, int | float):
        return abs(ours - float(str(theirs))) <= 1e-5 + 1e-9 * abs(ours)
    return str(ours) == str(theirs)


def tpch(binary: Path, options: argparse.Namespace) -> None:
    lake, duck = generated(binary, options.scale), duckdb.connect()

    def answer(query: str) -> list[tuple[object, ...]]:
        return duck.execute(query).fetchall()

    for table in TABLES:
        duck.execute(f"CREATE VIEW {table} AS FROM read_parquet({lake.files(table)})")
    print("| Query | Freshet | Within 1 GB | DuckDB |\n|---|---|---|---|")
    totals = [0.0, 0.0, 0.0]
    for number, query in enumerate(QUERIES, 1):
        began, ours = time.perf_counter(), lake.sql(query, "query.max-memory=1GB")
        limited, theirs = time.perf_counter() - began, answer(query)
        cells = (
            it for a, b in zip(ours, theirs, strict=True) for it in zip(a.values(), b, strict=True)
        )
        if not all(is_near(*it) for it in cells):
            sys.exit(f"query {number} gives another answer than DuckDB's")
        free = best(partial(lake.sql, query), options.runs)
        times = [free, limited, best(partial(answer, query), options.runs)]
        totals = [sum(it) for it in zip(totals, times, strict=True)]
        print(f"| {number} | {' | '.join(f'{it:.2f} s' for it in times)} |", flush=True)
    print(
        f"| All | {' | '.join(f'{it:.1f} s' for it in totals)} |\n\n{totals[0] / totals[2]:.2f} times DuckDB's time\n"
    )


def compaction(binary: Path, options: argparse.Namespace) -> None:
    source = generated(binary, options.scale).files("lineitem")
    with prepare.scratch() as folder:
        lake, duck = Lake(binary, folder), duckdb.connect()
        duck.execute(
            f"COPY (FROM read_parquet({source}) LIMIT 20000000) TO '{folder}/rows.parquet'"
        )
        lake.sql("""CREATE TABLE t WITH (target_file_size = '2MiB') AS SELECT * FROM 'rows.parquet';
            ALTER TABLE t SET (target_file_size = '256MiB'); ALTER TABLE t CREATE TAG small""")
        files, ours = lake.files("t"), []
        for _ in range(options.runs):
            ours.append(best(partial(lake.sql, "OPTIMIZE t"), 1))
            after = len(lake.files("t"))
            lake.sql("ALTER TABLE t ROLLBACK TO VERSION 'small'")
        how = "COMPRESSION zstd, COMPRESSION_LEVEL 1, FILE_SIZE_BYTES '256MiB', PER_THREAD_OUTPUT, OVERWRITE"
        duck.execute("SET preserve_insertion_order = false")
        rewrite = f"COPY (FROM read_parquet({files})) TO '{folder}/duck' (FORMAT parquet, {how})"
        theirs = best(partial(duck.execute, rewrite), options.runs)
    print(
        f"{len(files)} files into {after}: {min(ours):.1f} s, and DuckDB {theirs:.1f} s: {theirs / min(ours):.2f} times its speed\n"
    )


def age(lake: Lake, version: int, options: argparse.Namespace) -> str:
    def row(key: int, updates: int) -> str:
        mixed = key * 0x9E3779B97F4A7C15 % 2**64
        return f"{key * 0x9E3779B97F % 2**39},{updates},{(mixed >> 44) / 100},city {mixed >> 54}\n"

    def scan_ratio() -> float:
        lake.sql(
            "CREATE OR REPLACE TABLE fresh WITH (keep_snapshots = 1, keep_snapshots_for = '0s') AS SELECT * FROM aged"
        )
        if lake.sql("SELECT count(*) AS n FROM fresh") != [{"n": options.rows}]:
            sys.exit("the table has gained or lost rows")
        return best(partial(lake.sql, SCAN.format("aged")), 5) / best(
            partial(lake.sql, SCAN.format("fresh")), 5
        )

    (lake.folder / "p.sql").write_text(UPSERTS.format(version=version))
    rng, times, ratios, catalog = random.Random(1), [], [], lake.folder / ".freshet/lake/catalog.db"
    with (lake.folder / "in.csv").open("w") as file:
        file.write("id,updates,amount,city\n")
        file.writelines(row(it, 0) for it in range(options.rows))
        file.flush()
        run = [str(lake.binary), "run", "p.sql", "--set=logging.level=warn"]
        subprocess.run(
            [*run, "--until-caught-up", "--set=maintenance.enabled=false"],
            cwd=lake.folder,
            check=True,
        )
        lake.sql("OPTIMIZE aged")
        with subprocess.Popen(run, cwd=lake.folder) as pipeline:
            # The first commit of a run also reads the table's keys, and is not counted.
            for commit in range(-1, options.commits):
                text = "".join(row(it, commit + 2) for it in rng.sample(range(options.rows), 1000))
                began, before = time.perf_counter(), catalog.stat().st_mtime_ns
                file.write(text)
                file.flush()
                while catalog.stat().st_mtime_ns == before and pipeline.poll() is None:
                    time.sleep(0.0005)
                times.append(time.perf_counter() - began)
                if commit > 0 and (commit + 1) % (options.commits // 20) == 0:
                    ratios.append(scan_ratio())
                    prepare.say(
                        f"{commit + 1}: {statistics.median(times[-100:]) * 1000:.1f} ms, scan {ratios[-1]:.2f}"
                    )
            pipeline.terminate()
    medians = [statistics.median(times[it : it + 100]) for it in range(1, len(times), 100)]
    commits = [medians[0], medians[-1], max(medians), statistics.mean(times[1:]), max(times[1:])]
    return f"| v{version} | {' | '.join(f'{it * 1000:.0f} ms' for it in commits)} | {ratios[-1]:.2f} | {max(ratios):.2f} |"


def aging(binary: Path, options: argparse.Namespace) -> None:
    print(
        "| Table | First 100 commits | Last 100 | Slowest 100 | Mean of all | Slowest one | Scan at the end | At worst |"
    )
    print("|---" * 8 + "|")
    for version in options.versions:
        with prepare.scratch() as folder:
            print(age(Lake(binary, folder), version, options), flush=True)


def main() -> None:
    cases = {it.__name__: it for it in [tpch, compaction, aging]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--binary", type=Path, help="by default the release binary is built")
    parser.add_argument("--scale", type=int, default=10, help="of TPC-H")
    parser.add_argument("--runs", type=int, default=3, help="of which the best counts")
    parser.add_argument("--rows", type=int, default=10_000_000, help="in the table that ages")
    parser.add_argument("--commits", type=int, default=10_000, help="at least 100")
    parser.add_argument("--versions", type=int, nargs="+", choices=[2, 3], default=[2, 3])
    options = parser.parse_args()
    binary = (options.binary or prepare.freshet()).absolute()
    for name in options.cases or cases:
        cases[name](binary, options)


if __name__ == "__main__":
    main()
