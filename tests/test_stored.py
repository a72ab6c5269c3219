"""What each released format stored must open in this version.

A fixture is a pipeline that was killed between a checkpoint and its commit, with windows open and a
stored view. Its tables and checkpoints are a bucket's, since only those locations can be moved.
"""

import json
import shutil
from pathlib import Path

import pytest

from conftest import Bucket
from harness import ROOT, Project, jsonl


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/stored").iterdir()), ids=lambda it: it.name
)
def test_a_stored_pipeline_goes_on(project: Project, bucket: Bucket, fixture: Path) -> None:
    bucket.name = f"stored-{fixture.name}"
    bucket.client.create_bucket(Bucket=bucket.name)
    bucket.hold(project)
    for file in (fixture / "bucket").rglob("*"):
        if file.is_file():
            bucket.put(str(file.relative_to(fixture / "bucket")), file.read_bytes())
    shutil.copytree(fixture / "project", project.dir, dirs_exist_ok=True)
    (project.dir / "data").rename(project.dir / ".freshet")
    assert project.column("n.copy", "n") == [1, 2]

    project.append("in/a.json", jsonl([{"ts": "2026-01-01T00:00:50", "k": "a", "n": 10}]))
    assert "1 rows read" in project.freshet("run", "p.sql", "--parallelism", 3).err
    assert project.column("n.copy", "n") == [1, 2, 3, 4, 10]
    expected = json.loads((fixture / "expected.json").read_text())
    assert project.sql("SELECT * FROM windows").rows == expected
