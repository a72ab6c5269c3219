"""Folders as sinks, read back by DuckDB and PyArrow."""

import random
import signal
import time
from pathlib import Path

import duckdb
import pyarrow.dataset
import pytest

from conftest import Bucket
from harness import Project, jsonl, until

NUMBERS = """CREATE CONNECTION g TYPE generator;
CREATE TABLE numbers (n BIGINT METADATA FROM 'sequence', k INT, note VARCHAR)
WITH (connection = 'g', distinct = 20, {});"""
FOLLOWED = "CREATE TABLE t (n BIGINT) WITH (path = 'in', format = 'json', follow = true);"
FORMS = [
    ("format = 'json'", "json"),
    ("format = 'json', compression = 'zstd'", "json.zst"),
    ("format = 'csv', compression = 'gzip'", "csv.gz"),
    ("format = 'parquet'", "parquet"),
]


def files(project: Project) -> list[Path]:
    found = (it for it in (project.dir / "out").rglob("*") if it.is_file())
    return sorted(it for it in found if "_freshet" not in it.parts and it.name[0] != ".")


def numbers(project: Project, extension: str = "json") -> list[int]:
    query = f"SELECT n FROM '{project.dir}/out/**/*.{extension}' ORDER BY n"
    return [it for (it,) in duckdb.sql(query).fetchall()] if files(project) else []


def staged(project: Project) -> list[Path]:
    return list(project.dir.glob("out/_freshet/*/pieces/*"))


@pytest.mark.parametrize("rolling", ["", ", roll_interval = '300ms'"])
@pytest.mark.parametrize(("form", "extension"), FORMS)
def test_each_row_is_there_once_through_kills(
    project: Project, form: str, extension: str, rolling: str
) -> None:
    script = f"""SET checkpoint_interval = '30ms'; {NUMBERS.format("rows = 15000, rate = 3000")}
        CREATE TABLE copy PARTITIONED BY (k) WITH (path = 'out', {form}{rolling}) AS SELECT n, k % 3 AS k, note FROM numbers"""
    chance = random.Random(form + rolling)
    for _ in range(4):
        before = len(files(project))
        with project.start(script, "--parallelism", chance.randint(1, 3)) as running:
            until(
                lambda before=before: (
                    len(files(project)) > before or running.process.poll() is not None
                )
            )
            time.sleep(chance.random() * 0.1)
        seen = numbers(project, extension)
        assert len(seen) == len(set(seen))
    project.run(script)
    assert numbers(project, extension) == list(range(15000))
    assert staged(project) == []
    assert project.sql("SELECT count(DISTINCT n) AS n FROM 'out'").rows == [{"n": 15000}]


def test_any_value_makes_a_folder_that_others_read_back(project: Project) -> None:
    keys = ["eu", "a/b", "../up", "x=y%20 z", "Köln", ".hidden", "a.tmp", None]
    project.write(
        "in.json", jsonl({"k": k, "at": "1969-12-31T23:30:00-01:00"} for k in [*keys, "é" * 300])
    )
    project.batch("""CREATE TABLE t (k VARCHAR, at TIMESTAMPTZ) WITH (path = 'in.json');
        CREATE TABLE out PARTITIONED BY (k, hour(at)) WITH (path = 'out', format = 'parquet') AS SELECT * FROM t""")
    assert {it.parent.name for it in files(project)} == {"at_hour=1970-01-01-00"}
    by_folder = pyarrow.dataset.dataset(project.dir / "out", partitioning="hive").to_table(
        columns=["k"]
    )
    assert set(by_folder["k"].to_pylist()) > set(keys)
    assert {it["k"] for it in project.sql("SELECT k FROM 'out'").rows} == {*keys, "é" * 300}


def test_many_folders_in_little_memory(project: Project) -> None:
    table = "CREATE TABLE out PARTITIONED BY (k) WITH (path = 'out', format = 'csv') AS"
    project.batch(
        f"{NUMBERS.format('rows = 600000')} {table} SELECT n, k, note FROM numbers",
        "--set=query.max-memory=64MiB",
    )
    assert numbers(project, "csv") == list(range(600_000))
    assert len(files(project)) < 200
    many = f"{NUMBERS.format('rows = 30000')} {table.replace('out', 'many')} SELECT n AS k FROM numbers"
    assert "more than 10000 folders" in project.batch(many, code=1).err
    assert list(project.dir.glob("many/k=*")) == []


def test_files_roll_by_size(project: Project) -> None:
    project.run(f"""{NUMBERS.format("rows = 20000")}
        CREATE TABLE copy WITH (path = 'out', format = 'json', roll_size = '64KiB') AS SELECT * FROM numbers""")
    sizes = sorted(it.stat().st_size for it in files(project))
    assert 64 << 10 <= sizes[len(sizes) // 2] <= sizes[-1] < 96 << 10
    assert numbers(project) == list(range(20000))


def test_rows_wait_unseen_for_their_time_or_for_the_end(project: Project) -> None:
    script = f"""SET checkpoint_interval = '20ms'; {FOLLOWED}
        CREATE TABLE copy WITH (path = 'out', format = 'csv', roll_interval = '{{}}') AS SELECT * FROM t"""
    with project.start(script.format("1000d")) as running:
        for n in range(3):
            project.append("in/a.json", jsonl([{"n": n}]))
            running.until(lambda n=n: len(staged(project)) > n)
        assert files(project) == []
        running.stop(signal.SIGTERM)
    assert [it.read_text() for it in files(project)] == ["n\n0\n1\n2\n"]
    # Neither a row nor a checkpoint comes to remind it.
    with project.start(script.format("200ms").replace("20ms", "1h")) as running:
        project.append("in/a.json", jsonl([{"n": 3}]))
        running.until(lambda: numbers(project, "csv") == [0, 1, 2, 3])


def test_a_reset_replaces_only_its_own_files(project: Project) -> None:
    script = f"""{NUMBERS.format("rows = 3")}
        CREATE TABLE copy WITH (path = 'out', format = 'json') AS SELECT n + {{}} AS n FROM numbers"""
    project.run(script.format(0))
    assert "didn't create it" in project.run(script.format(0), "--name", "other", code=2).err
    project.write("out/p-mine.json", jsonl([{"n": 99}]))
    [old] = project.dir.glob("out/p-*0.json")
    kept = [
        project.write(it, old.read_text())
        for it in (f"out/_old/{old.name}", f"out/_old/k=1/{old.name}", f"out/{old.name}.bak")
    ]
    project.run(script.format(10), "--reset")
    for it in kept:
        it.unlink()
    assert numbers(project) == [10, 11, 12, 99]


def test_rows_that_wait_are_not_lost_in_silence(project: Project) -> None:
    other = f"SET checkpoint_interval = '20ms'; {FOLLOWED} CREATE TABLE other AS SELECT * FROM t;"
    script = f"{other} CREATE TABLE copy WITH (path = 'out', format = 'csv', roll_interval = '1000d') AS SELECT * FROM t WHERE n = 1"
    with project.start(script) as running:
        for n in 1, 2:
            project.append("in/a.json", jsonl([{"n": n}]))
            running.until(lambda n=n: project.count("public.other") == n)
    assert "may still owe it rows" in project.run(other, "--until-caught-up", code=2).err
    staged(project)[0].unlink()
    assert "are gone" in project.run(script, "--until-caught-up", code=1).err


def test_in_a_bucket(project: Project, bucket: Bucket) -> None:
    script = f"""SET checkpoint_interval = '50ms'; {NUMBERS.format("rows = 4000, rate = 1000")} {bucket.connection()}
        CREATE TABLE copy PARTITIONED BY (k) WITH (connection = 'bucket', path = 'out', format = 'parquet', roll_interval = '500ms')
        AS SELECT n, k % 2 AS k FROM numbers"""
    with project.start(script) as running:
        running.until(lambda: bucket.keys("out/k="))
    project.run(script)
    assert bucket.keys("out/_freshet/p/pieces") == []
    for key in bucket.keys("out/k="):
        project.write(key, bucket.client.get_object(Bucket=bucket.name, Key=key)["Body"].read())
    assert numbers(project, "parquet") == list(range(4000))


@pytest.mark.parametrize(
    ("clause", "words"),
    [
        ("WITH (path = 'out')", "must be 'json', 'csv' or 'parquet'"),
        ("WITH (path = 'out.json')", "must be a folder"),
        ("WITH (path = 'out', format = 'csv', delimiter = ';')", "only `header`"),
        ("WITH (path = 'out', format = 'parquet', compression = 'gzip')", "always compressed"),
        ("WITH (path = 'out', format = 'json', roll_size = '3GiB')", "from 1KiB to 2GiB"),
        ("PARTITIONED BY (day(n)) WITH (path = 'out', format = 'json')", "in this way"),
        ("PARTITIONED BY (n, n) WITH (path = 'out', format = 'json')", "`n` twice"),
        ("PARTITIONED BY (m) WITH (path = 'out', format = 'json')", "no column `m`"),
        (
            "PARTITIONED BY (n) WITH (connection = 'blackhole')",
            "only a lake table, or one of files",
        ),
        (
            "WITH (path = './out/', format = 'csv') AS SELECT 1 AS n; CREATE TABLE b WITH (path = 'out', format = 'json')",
            "two of the script's tables",
        ),
    ],
)
def test_what_cannot_be_written_is_refused(project: Project, clause: str, words: str) -> None:
    assert (
        words in project.run(f"{FOLLOWED} CREATE TABLE a {clause} AS SELECT * FROM t", code=2).err
    )
