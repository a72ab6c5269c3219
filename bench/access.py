"""Measures what a check of access adds to a query, and what encryption adds to streams and pipelines.

Usage: PYTHON bench/access.py FRESHET [CASE...], with the Python that `scripts/setup` installs, and `kcat` on the path.
"""

import base64
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import psycopg

from prepare import scratch
from server import milliseconds, serving
from streams import RECORDS, by_hand

ROUNDS, QUERIES, USERS, GRANTS = 5, 3000, 1000, 200
PASSWORD = "a password"
COUNTS = (
    "SELECT value * 2654435761 % 1000000007 AS k, count(*) AS n FROM range(10000000) GROUP BY 1"
)
ON = ["encryption.enabled=true", f"secrets.master-key={base64.b64encode(os.urandom(32)).decode()}"]


def check(binary: Path) -> None:
    """The two servers take turns, query by query."""
    iam = ["api.auth-mode=iam", f"iam.admin-password={PASSWORD}"]
    with (
        scratch() as folder,
        serving(binary, folder / "a") as plain,
        serving(binary, folder / "b", *iam) as guarded,
    ):

        def connect(port: int, user: str) -> psycopg.Connection:
            return psycopg.connect(
                f"host=127.0.0.1 port={port} dbname=lake",
                user=user,
                password=PASSWORD,
                autocommit=True,
                prepare_threshold=None,
            )

        anyone, admin = (connect(it.ports["pgwire"], "admin") for it in (plain, guarded))
        for own in anyone, admin:
            own.execute("CREATE TABLE t AS SELECT value AS n FROM range(1000)")
        admin.execute(
            f"CREATE USER ann PASSWORD '{PASSWORD}'; CREATE GROUP staff; GRANT staff TO ann"
        )
        admin.execute(";".join(f"CREATE USER u{n}" for n in range(USERS)))
        admin.execute(
            ";".join(
                f"GRANT SELECT ON {it} TO staff" for it in [*(f"a{n}" for n in range(GRANTS)), "t"]
            )
        )
        ann = connect(guarded.ports["pgwire"], "ann")
        for query in "SELECT 1", "SELECT max(n) FROM t":
            times = [
                [milliseconds(partial(it.execute, query)) for it in (anyone, ann)]
                for _ in range(QUERIES)
            ]
            before, after = map(statistics.median, zip(*times, strict=True))
            print(
                f"{query}: {before:.3f} ms without users, {after:.3f} ms as one ({after - before:+.3f} ms)"
            )


def on_streams(binary: Path, settings: list[str]) -> dict[str, float]:
    with scratch() as folder, serving(binary, folder, *settings) as server:
        server.sql("CREATE STREAM s (id BIGINT, pad VARCHAR)")
        read = [
            "kcat",
            "-Ceq",
            "-b",
            f"127.0.0.1:{server.ports['kafka']}",
            "-t",
            "s",
            "-f",
            "",
            "-Xqueued.min.messages=10000000",
            "-Xfetch.wait.max.ms=10",
        ]
        times = {
            "Writing a stream over Kafka": milliseconds(
                partial(by_hand, server.ports["kafka"], "s")
            )
        }
        times["Reading it by kcat"] = milliseconds(partial(subprocess.run, read, check=True))
        count = "SELECT count(id) AS n FROM s"
        times["Reading it by SQL"] = milliseconds(lambda: server.sql(count))
        assert server.sql(count) == [{"n": RECORDS}]
        return times


def on_pipelines(binary: Path, settings: list[str], inputs: Path) -> dict[str, float]:
    times = {}
    for name, memory in ("An aggregate", "4GiB"), ("The same, spilling", "128MiB"):
        with scratch() as folder:
            (
                script := folder / "p.sql"
            ).write_text(f"""CREATE TABLE out WITH (connection = 'blackhole');
                INSERT INTO out SELECT k, sum(n) FROM '{inputs}' GROUP BY k""")
            every = [*settings, f"pipeline.max-memory={memory}", "default-checkpoint-interval=1s"]
            command = [
                str(binary),
                "run",
                str(script),
                f"--data-dir={folder}",
                *(f"--set={it}" for it in every),
            ]
            times[name] = milliseconds(
                partial(subprocess.run, command, check=True, capture_output=True)
            )
    return times


def encryption(binary: Path) -> None:
    times: dict[str, list[list[float]]] = defaultdict(lambda: [[], []])
    with scratch() as folder:
        copy = f"COPY ({COUNTS}) TO '{folder}/in.parquet'"
        subprocess.run(
            [binary, "sql", f"--data-dir={folder}", "-e", copy], check=True, capture_output=True
        )
        for nth in range(ROUNDS):
            for is_on in nth % 2, 1 - nth % 2:
                settings = ON if is_on else []
                os.sync()
                for name, time in (
                    on_streams(binary, settings)
                    | on_pipelines(binary, settings, folder / "in.parquet")
                ).items():
                    times[name][is_on].append(time)
    for name, own in times.items():
        plain, encrypted = map(statistics.median, own)
        print(
            f"{name}: {plain:.0f} ms, and {encrypted:.0f} ms encrypted ({encrypted / plain - 1:+.1%})",
        )


if __name__ == "__main__":
    CASES = {it.__name__: it for it in (check, encryption)}
    for case in sys.argv[2:] or CASES:
        CASES[case](Path(sys.argv[1]).absolute())
