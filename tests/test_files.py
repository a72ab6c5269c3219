"""Sources of every kind, on disk and on S3, and the limits on what they may hold."""

import csv
import gzip
import io
import re
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from conftest import SECRET, Bucket
from harness import BINARY, Project, jsonl

ROWS = [{"id": id, "text": f'line {id}\n"quoted", é'} for id in range(30_000)]


def encoded(name: str) -> bytes:
    if name.endswith(".gz"):
        return gzip.compress(encoded(name[:-3]))
    if name.endswith(".zst"):
        return pa.compress(encoded(name[:-4]), "zstd", asbytes=True)
    if name.endswith(".json"):
        return jsonl(ROWS).encode()
    if name.endswith(".csv"):
        text = io.StringIO()
        csv.writer(text).writerows([["id", "text"], *(row.values() for row in ROWS)])
        return text.getvalue().encode()
    pq.write_table(pa.Table.from_pylist(ROWS), file := io.BytesIO(), row_group_size=7_000)
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.csv", "a.csv.zst", "a.parquet"])
def test_each_format_locally_and_on_s3(project: Project, bucket: Bucket, name: str) -> None:
    project.write(name, encoded(name))
    bucket.put(f"in/{name}", encoded(name))
    assert project.sql(f"SELECT * FROM '{name}'").rows == ROWS
    script = f"""{bucket.connection()} CREATE TABLE t WITH (connection = 'bucket', path = 'in/');
        CREATE TABLE lake.n.t AS SELECT * FROM t UNION ALL SELECT * FROM '{name}'"""
    project.run(script)
    project.run(script)
    assert sorted(project.rows("n.t"), key=lambda row: row["id"])[::2] == ROWS


def test_a_virtual_hosted_endpoint_names_its_bucket(project: Project, bucket: Bucket) -> None:
    bucket.put("in.json", jsonl([{"id": 1}]))
    own = f"{bucket.endpoint}/{bucket.name}', virtual_hosted = 'true"
    table = "CREATE TABLE t WITH (connection = 'bucket', path = 'in.json'); SELECT * FROM t"
    connection = bucket.connection().replace(bucket.endpoint, own)
    assert project.batch(connection + table).rows == [{"id": 1}]


def test_following_a_bucket_into_a_bucket(project: Project, bucket: Bucket) -> None:
    bucket.hold(project)
    script = f"""SET checkpoint_interval = '50ms'; {bucket.connection()}
        CREATE TABLE t (id INT) WITH (
            connection = 'bucket', path = 'in/*.json', follow = true, poll_interval = '50ms');
        CREATE TABLE lake.n.t AS SELECT * FROM t"""
    with project.start(script) as running:
        for id in range(3):
            bucket.put(f"in/{id}.json", jsonl([{"id": id}]))
            running.until(lambda id=id: project.count("n.t") == id + 1)
        assert running.stop().code == 0
    assert project.sql("SELECT sum(id) AS total FROM lake.n.t").rows == [{"total": 3}]
    assert len(bucket.keys("checkpoints/p/manifests/")) == 1


def test_secrets_are_shown_nowhere(project: Project, bucket: Bucket) -> None:
    wrong = SECRET + "-wrong"
    literal = bucket.connection().replace("${SECRET}", wrong)
    table = "CREATE TABLE t (id INT) WITH (connection = 'bucket', path = 'a.json'); SELECT * FROM t"
    project.write(
        "c.toml",
        f"[connections.c]\ntype='s3'\nbucket='b'\naccess_key_id='k'\nsecret_access_key='{wrong}'",
    )
    outputs = [
        project.run(literal + table, "--set", "logging.level=trace", code=1),
        project.run(literal.replace("secret_access_key", "secret_key") + table, code=2),
        project.run(literal.replace("key =", "key") + table, code=2),
        project.sql(literal + "SHOW CREATE CONNECTION bucket"),
        project.freshet("pipeline", "status", "p"),
        project.freshet("config", "show", "--config", "c.toml"),
    ]
    assert all(SECRET not in done.out + done.err for done in outputs)
    assert "${KEY_ID}" in outputs[3].out
    del project.env["SECRET"]
    assert "${SECRET}" in project.batch(bucket.connection() + table, code=2).err


def test_generated_and_metadata_columns(project: Project) -> None:
    project.write("data/in/a.csv", "N;other\n\n2;x\n")
    done = project.run("""CREATE CONNECTION data TYPE file WITH (root = 'data');
        CREATE TABLE t (
            twice BIGINT GENERATED ALWAYS AS (n * 2), n INT, more AS twice + 1,
            path VARCHAR METADATA FROM 'file', line INT METADATA, at BIGINT METADATA FROM 'offset'
        ) WITH (connection = 'data', path = 'in/*.csv'); SELECT * FROM t""")
    assert done.out == '{"twice":4,"n":2,"more":5,"path":"in/a.csv","line":3,"at":9}\n'


def test_inferred_names_keep_their_spelling_and_are_found_in_any_case(project: Project) -> None:
    project.write("a.json", jsonl([{"userId": 1, "Home": {"ZipCode": "007"}}]))
    query = (
        "SELECT userid, home.zipcode AS zip, a.USERID + 1 AS userid2 FROM 'a.json' WHERE userId = 1"
    )
    assert project.sql(query).rows == [{"userId": 1, "zip": "007", "userid2": 2}]


def test_a_column_that_is_only_in_a_folders_name_is_not_read_as_null(project: Project) -> None:
    project.write("in/k=7/a.parquet", encoded("a.parquet"))
    script = "CREATE TABLE t (id INT, {}) WITH (path = 'in'); SELECT k FROM t WHERE id = 0"
    advice = re.findall("`(.*?)`", project.run(script.format("k INT"), code=2).err)[1:]
    assert project.run(script.format(", ".join(advice))).rows == [{"k": "7"}]


def test_an_empty_file_has_no_rows(project: Project) -> None:
    project.write("a.json", "")
    assert project.sql("SELECT count(*) AS n FROM 'a.json'").rows == [{"n": 0}]


@pytest.mark.parametrize("version", [2, 3])
def test_every_type_reaches_the_lake_and_comes_back(project: Project, version: int) -> None:
    record = {
        "tiny": 1, "real": 0.5, "price": 1.25, "day": "1969-12-31", "at": "9999-12-31T23:59:59.000001",
        "list": [{"a": 1, "b": ["x", None]}], "map": {"k": 2}, "part": "a/b#c",
    }  # fmt: skip
    project.write("a.json", jsonl([record]))
    project.run(f"""CREATE TABLE t (tiny TINYINT, real REAL, price DECIMAL(5, 2), day DATE, at TIMESTAMP,
            list STRUCT<a INT, b VARCHAR[]>[], map MAP(VARCHAR, INT), part VARCHAR) WITH (path = 'a.json');
        CREATE TABLE lake.n.t PARTITIONED BY (part, year(at), truncate(10, tiny))
        WITH (format_version = {version}) AS SELECT * FROM t""")
    assert project.sql("SELECT * FROM lake.n.t WHERE part = 'a/b#c'").rows == [record]
    typed = {"price": Decimal("1.25"), "day": date(1969, 12, 31), "map": [("k", 2)]}
    assert project.rows("n.t") == [record | typed | {"at": datetime.fromisoformat(record["at"])}]


def test_lake_scans_skip_the_files_that_a_filter_rules_out(project: Project) -> None:
    project.sql("""CREATE TABLE lake.n.t PARTITIONED BY (bucket(8, id)) AS
        SELECT value AS id, repeat('long ', 20) || value AS text FROM range(100)""")
    table = project.table("n.t")
    wanted = {task.file.file_path for task in table.scan("id = 42").plan_files()}
    assert table.scan(f"text = '{'long ' * 20}42'").to_arrow()["id"].to_pylist() == [42]
    for task in table.scan().plan_files():
        if task.file.file_path not in wanted:
            table.io.delete(task.file.file_path)
    assert project.sql("SELECT id FROM lake.n.t WHERE id = 42").rows == [{"id": 42}]
    project.sql("SELECT max(text) FROM lake.n.t", code=1)


def test_a_truncated_compressed_file_is_an_error_that_names_it(project: Project) -> None:
    project.write("a.json.gz", encoded("a.json.gz")[:-2000])
    script = """CREATE TABLE t (id INT) WITH (path = 'a.json.gz');
        CREATE TABLE lake.n.t AS SELECT * FROM t"""
    assert "a.json.gz" in project.run(script, code=1).err


OVERSIZED = {
    "endless.json": lambda: b'{"id": "' + b"x" * (64 << 20),
    "endless.csv": lambda: b'id\n"' + b"x" * (64 << 20),
    "deep.json": lambda: b'{"id": ' + b"[" * 1_000_000 + b"\n",
    "bomb.json.gz": lambda: gzip.compress(bytes(1 << 24)) * 512,
}
# A child's peak starts at its parent's size, so a small process stands between.
MEASURE = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"""


@pytest.mark.parametrize("name", OVERSIZED)
@pytest.mark.parametrize("columns", ["", "(id VARCHAR)"])
def test_oversized_input_is_refused_in_bounded_memory(
    project: Project, name: str, columns: str
) -> None:
    project.write(name, OVERSIZED[name]())
    project.write("p.sql", f"CREATE TABLE t {columns} WITH (path = '{name}'); SELECT * FROM t")
    command = [sys.executable, "-c", MEASURE, BINARY, "run", "p.sql"]
    done = subprocess.run(command, cwd=project.dir, capture_output=True, text=True, check=False)
    code, megabytes = map(int, done.stdout.split()[-2:])
    assert code == 1 and name in done.stderr
    assert megabytes < 300
