"""Measures users' functions beside the built-in expression, and vector search beside DuckDB's.

Usage: PYTHON bench/functions.py FRESHET [CASE...], with the Python that `scripts/setup` installs.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from on_freshet import Pipeline
from prepare import nexmark, scratch
from server import serving
from workload import queries

EVENTS, ROUNDS = 10_000_000, 5
VECTORS, DIMENSIONS, PARTS, SEARCHES = 1_000_000, 384, 10, 7
HEAD = "CREATE FUNCTION f(price BIGINT, auction BIGINT) RETURNS BIGINT"
FORMS = {
    "Built in": "",
    "SQL": f"{HEAD} LANGUAGE sql AS $$ price * 3 + auction $$;",
    "Rust": f"{HEAD} LANGUAGE rust AS $$ fn f(price: i64, auction: i64) -> i64 {{ price * 3 + auction }} $$;",
    "Python, by arrays": f"""{HEAD} LANGUAGE python AS $$
        import pyarrow as pa, pyarrow.compute as pc
        def f(price, auction): return pc.add_checked(pc.multiply_checked(price, THREE), auction)
        THREE = pa.scalar(3) $$;""",
    "Python, by rows": f"{HEAD} LANGUAGE python WITH (per_row = true) AS $$ def f(price, auction): return price * 3 + auction $$;",
}


def functions(binary: Path) -> None:
    """Each is a whole process, in a new data directory, but that Rust has been built."""
    source = (
        Pipeline(binary, queries()["q1"], nexmark(EVENTS)).script(stored=False).partition(";")[0]
    )
    seconds: dict[str, list[float]] = {it: [] for it in FORMS}
    with scratch() as folder:

        def run(form: str, rest: str, command: str = "run") -> bytes:
            value = "f(price, auction)" if FORMS[form] else "price * 3 + auction"
            (folder / "p.sql").write_text(f"{FORMS[form]} {source}; {rest.format(value)}")
            settings = [
                f"python.path={sys.executable}",
                f"compiler.build-dir={folder}/build",
                f"data-dir={folder}/{time.time_ns()}",
            ]
            flags = [f"--set={it}" for it in settings]
            return subprocess.run(
                [binary, command, folder / "p.sql", *flags], capture_output=True, check=True
            ).stdout

        assert len({run(it, "SELECT sum({}) AS total FROM bid", "sql") for it in FORMS}) == 1
        for form in [*FORMS] * ROUNDS:
            began = time.perf_counter()
            run(
                form,
                "CREATE TABLE answer (n BIGINT) WITH (connection = 'blackhole'); INSERT INTO answer SELECT {} FROM bid",
            )
            seconds[form].append(time.perf_counter() - began)
    for form, own in seconds.items():
        print(
            f"{form}: {min(own):.2f} s, {min(own) / min(seconds['Built in']):.2f}x the built-in's time"
        )


def vectors(binary: Path) -> None:
    random = np.random.default_rng(1)
    with scratch() as folder, serving(binary, folder) as server:
        for nth in range(PARTS):
            rows = VECTORS // PARTS
            items = random.standard_normal(rows * DIMENSIONS, dtype=np.float32)
            lists = pa.ListArray.from_arrays(
                np.arange(rows + 1, dtype=np.int32) * DIMENSIONS, items
            )
            part = pa.table({"id": np.arange(rows) + nth * rows, "v": lists})
            pq.write_table(
                part, folder / f"files/{nth}.parquet", row_group_size=20_000, use_dictionary=False
            )
        server.sql("CREATE TABLE docs AS SELECT * FROM '*.parquet'")
        server.sql("CREATE RETRIEVER near (v REAL[]) VECTOR v NEAR $v AS SELECT id, v FROM docs")
        peer, lake = (
            duckdb.connect(),
            f"read_parquet('{folder}/lake/public/docs/data/**/*.parquet')",
        )
        peer.sql(f"CREATE TABLE docs AS SELECT id, v::FLOAT[{DIMENSIONS}] AS v FROM {lake}")

        def by_freshet(sought: list[float]) -> list[int]:
            http = server.http()
            http.request(
                "POST", "/api/v1/retrievers/near/invoke", json.dumps({"params": {"v": sought}})
            )
            return [it["id"] for it in json.load(http.getresponse())["rows"]]

        def by_duckdb(table: str) -> Callable[[list[float]], list[int]]:
            kind = f"FLOAT[{DIMENSIONS}]"
            sql = f"SELECT id FROM {table} ORDER BY array_cosine_similarity(v::{kind}, $1::{kind}) DESC LIMIT 10"
            return lambda sought: [it[0] for it in peer.execute(sql, [sought]).fetchall()]

        ways = {
            "Freshet": by_freshet,
            "DuckDB, in memory": by_duckdb("docs"),
            "DuckDB, on the files": by_duckdb(lake),
        }
        seconds: dict[str, list[float]] = {it: [] for it in ways}
        for _ in range(SEARCHES + 1):
            sought, answers = random.standard_normal(DIMENSIONS, dtype=np.float32).tolist(), []
            for name, search in ways.items():
                began = time.perf_counter()
                answers.append(search(sought))
                seconds[name].append(time.perf_counter() - began)
            assert answers[0] == answers[1] == answers[2], answers
        for name, (first, *rest) in seconds.items():
            print(
                f"{name}: {first:.2f} s at first, then a median of {statistics.median(rest):.3f} s"
            )
        print(f"The server has {server.megabytes():.0f} MB")


def main() -> None:
    binary, *wanted = sys.argv[1:]
    for case in functions, vectors:
        if case.__name__ in wanted or not wanted:
            case(Path(binary).absolute())


if __name__ == "__main__":
    main()
