"""What each released format stored must open in this version.

A fixture is a pipeline's project and its bucket, which has the tables and checkpoints, since only
those locations can be moved.
"""

import json
import shutil
from pathlib import Path

from conftest import Bucket
from harness import ROOT, Project, jsonl
from served import serving
from views import rows, sell


def restore(name: str, project: Project, bucket: Bucket) -> Path:
    fixture = ROOT / "tests/stored" / name
    bucket.name = f"stored-{name}"
    bucket.client.create_bucket(Bucket=bucket.name)
    bucket.hold(project)
    for file in (fixture / "bucket").rglob("*"):
        if file.is_file():
            bucket.put(str(file.relative_to(fixture / "bucket")), file.read_bytes())
    shutil.copytree(fixture / "project", project.dir, dirs_exist_ok=True)
    (project.dir / "data").rename(project.dir / ".freshet")
    return fixture


def test_open_windows_and_a_commit_that_a_kill_left_undone(
    project: Project, bucket: Bucket
) -> None:
    fixture = restore("1", project, bucket)
    assert project.column("n.copy", "n") == [1, 2]

    project.append("in/a.json", jsonl([{"ts": "2026-01-01T00:00:50", "k": "a", "n": 10}]))
    assert "1 rows read" in project.freshet("run", "p.sql", "--parallelism", 3).err
    assert project.column("n.copy", "n") == [1, 2, 3, 4, 10]
    expected = json.loads((fixture / "expected.json").read_text())
    assert project.sql("SELECT * FROM windows").rows == expected


def test_the_state_of_each_keyed_operator(project: Project, bucket: Bucket) -> None:
    fixture = restore("1-keyed", project, bucket)
    project.append("in/a.json", (fixture / "more.json").read_text())
    assert "10 rows read" in project.freshet("run", "p.sql", "--parallelism", 3).err

    views = (project.dir / "p.sql").read_text().partition("CREATE TABLE lake.")[0]
    for table, columns in ("results", "*"), ("latest", "n, id"):
        expected = project.batch(f"{views} SELECT {columns} FROM {table}").rows
        assert sorted(map(str, project.rows(f"n.{table}"))) == sorted(map(str, expected))


def test_streams_with_segments_and_a_write_ahead_log(project: Project) -> None:
    shutil.copytree(ROOT / "tests/stored/1-streams", project.dir / ".freshet")
    with serving(project) as server:
        assert server.sql("SELECT * FROM s ORDER BY id") == [
            {"id": 2, "v": "b"},
            {"id": 3, "v": "c"},
        ]
        assert server.call("GET /streams/s/cursors/reader")["lag"] == 3


def test_a_view_s_checkpoint_and_its_archive(project: Project) -> None:
    shutil.copytree(ROOT / "tests/stored/1-views", project.dir / ".freshet")
    ann, bo = {"customer": "ann", "total": 12}, {"customer": "bo", "total": 5}
    with serving(project) as server:
        assert rows(server, "spend", "total.gt=0") == [bo, ann]
        assert server.sql("SELECT * FROM old.public.spend ORDER BY customer") == [ann, bo]
        server.sql("START PIPELINE spend")
        assert rows(server, "spend", sell(server, (3, "bo", 1))) == [ann, bo | {"total": 6}]
