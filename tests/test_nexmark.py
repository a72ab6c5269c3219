"""Each query of `nexmark.sql` runs as a stream, and ends up with the batch answer.

`FRESHET_NEXMARK_EVENTS` sets the size of the input. Ten thousand events are one second.
"""

import json
import os
import re
import subprocess
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from harness import BINARY, ROOT, Project, apply_changes

EVENTS = os.environ.get("FRESHET_NEXMARK_EVENTS", "25000")
TEXT = (ROOT / "tests/nexmark.sql").read_text()
QUERIES = dict(re.findall(r"^-- (q\d+): .*\n([^;]*;)", TEXT, re.MULTILINE))


@pytest.fixture(scope="module")
def tables(tmp_path_factory: pytest.TempPathFactory) -> str:
    data: Path = tmp_path_factory.mktemp("nexmark")
    subprocess.run([BINARY.with_name("freshet-nexmark"), EVENTS, data], check=True)
    return "".join(
        f"""CREATE TABLE {table} (
          {", ".join(f"{name} {kind}" for name, kind in columns.items())},
          ts TIMESTAMP GENERATED ALWAYS AS (to_timestamp_millis(date_time)),
          WATERMARK FOR ts AS ts - INTERVAL '4 seconds'
        ) WITH (path = '{data / table}', format = 'json');
        """
        for table, columns in tomllib.loads((ROOT / "bench/tables.toml").read_text()).items()
    )


@pytest.mark.parametrize("name", [f"q{n}" for n in range(23) if n not in (10, 12)])
def test_a_stream_gives_the_batch_answer(project: Project, tables: str, name: str) -> None:
    streamed: Counter[str] = Counter()
    apply_changes(streamed, project.run(tables + QUERIES[name]).rows)
    assert streamed
    assert streamed == Counter(map(json.dumps, project.batch(tables + QUERIES[name]).rows))


def test_q10_writes_a_partitioned_table(project: Project, tables: str) -> None:
    project.run(f"{tables} CREATE TABLE lake.n.log PARTITIONED BY (dt, hm) AS {QUERIES['q10']}")
    stored = project.sql("SELECT * FROM lake.n.log").rows
    expected = project.batch(tables + QUERIES["q10"]).rows
    assert Counter(map(json.dumps, stored)) == Counter(map(json.dumps, expected))
    assert project.count("n.log") == len(expected)
