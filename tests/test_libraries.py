"""Each client library, installed from its built package outside the checkout.

It runs its README's example, and then the program in `libraries/`. That begins with an archive while the server is down,
prints what its copy has after each change, and ends when the view is dropped.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

import pytest

from harness import DEADLINE, ROOT, Project
from machine import free_port
from served import serving
from views import rows, status

BUILD_DEADLINE = 1200
PROGRAMS = ROOT / "tests/libraries"

# A README, and the commands that run its example and the program.
Installed = tuple[Path, list[object], list[object]]


def call(*command: object, cwd: Path, **env: str) -> str:
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=BUILD_DEADLINE,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def example(readme: Path) -> str:
    return re.findall(r"^```\S+\n(.*?)^```", readme.read_text(), re.DOTALL | re.MULTILINE)[0]


def python(folder: Path) -> Installed:
    source, own = ROOT / "clients/python", folder / "venv/bin/python"
    call(sys.executable, "-m", "pip", "wheel", "--wheel-dir", folder, source, cwd=folder)
    call(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        own,
        "install",
        "--no-index",
        *folder.glob("*.whl"),
        cwd=folder,
    )
    (folder / "example.py").write_text(example(source / "README.md"))
    return source / "README.md", [own, folder / "example.py"], [own, PROGRAMS / "follow.py"]


def typescript(folder: Path) -> Installed:
    source = ROOT / "clients/typescript"
    call("npm", "pack", "--pack-destination", folder, cwd=source)
    (folder / "package.json").write_text('{"type": "module"}')
    call(
        "npm",
        "install",
        "--no-audit",
        "--no-fund",
        *folder.glob("*.tgz"),
        "@types/node@20",
        cwd=folder,
    )
    (folder / "example.ts").write_text(example(source / "README.md"))
    shutil.copy(PROGRAMS / "follow.ts", folder)
    call(
        source / "node_modules/.bin/tsc",
        "--strict",
        "--skipLibCheck",
        "--module",
        "nodenext",
        "--types",
        "node",
        "example.ts",
        "follow.ts",
        cwd=folder,
    )
    return source / "README.md", ["node", folder / "example.js"], ["node", folder / "follow.js"]


def rust(folder: Path) -> Installed:
    call(
        "cargo",
        "package",
        "--offline",
        "--allow-dirty",
        "--no-verify",
        "-p",
        "freshet-client",
        "--target-dir",
        folder,
        cwd=ROOT,
    )
    with tarfile.open(next(folder.glob("package/*.crate"))) as package:
        package.extractall(folder, filter="data")
    [unpacked] = folder.glob("freshet-client-*")
    (folder / "Cargo.toml").write_text(f"""[package]
        name = "application"
        edition = "2024"
        [dependencies]
        freshet-client.path = "{unpacked.name}"
        serde = {{ version = "1", features = ["derive"] }}
        serde_json = "1"
        tokio = {{ version = "1", features = ["full"] }}
        [profile.dev]
        debug = false""")
    shutil.copy(unpacked / "Cargo.lock", folder)
    (folder / "src/bin").mkdir(parents=True)
    (folder / "src/bin/example.rs").write_text(example(unpacked / "README.md"))
    shutil.copy(ROOT / "crates/client/examples/follow.rs", folder / "src/bin")
    call(
        "cargo",
        "build",
        "--offline",
        "--target-dir",
        "target",
        cwd=folder,
        CARGO_BUILD_BUILD_DIR="{cargo-cache-home}/build/freshet-client",
    )
    return (
        unpacked / "README.md",
        [folder / "target/debug/example"],
        [folder / "target/debug/follow"],
    )


@pytest.mark.parametrize("install", [python, typescript, rust])
def test_library(install: Callable[[Path], Installed], project: Project) -> None:
    readme, run_example, follow = install(project.dir)
    with serving(project, {"api.http-port": free_port()}) as server:
        assert (
            f"It prints `{call(*run_example, cwd=project.dir, FRESHET_URL=server.url()).strip()}`"
            in readme.read_text()
        )

        def tag(*changes: tuple[int, str]) -> str:
            last = server.produce(
                "tags", json.dumps([{"id": 2**60 + id, "tag": it} for id, it in changes])
            )["offsets"][0]["last"]
            return str(server.call(f"GET /views/v/rows?after=tags/0:{last}")["position"])

        create = "CREATE OR REPLACE MATERIALIZED VIEW v WITH (archive = 'old', archive_interval = '100ms') AS SELECT"
        server.sql(f"""CREATE STREAM tags (id BIGINT PRIMARY KEY, tag VARCHAR); CREATE CONNECTION old TYPE archive WITH (root = '.');
            {create} * FROM tags""")
        for change in (1, "a"), (2, "b"), (3, "a"):
            status(server, "v", archived_position=tag(change))
        server.stop()
        with subprocess.Popen(
            [*map(str, follow), server.url(), project.dir / ".freshet/files/public.v"],
            stdout=subprocess.PIPE,
            text=True,
        ) as program:
            try:

                def expect(inserts: int, updates: int, deletes: int, *tagged: int) -> None:
                    said = json.loads(program.stdout.readline())
                    assert said == {
                        "changes": [inserts, updates, deletes],
                        "a": [str(2**60 + it) for it in tagged],
                    }

                expect(3, 0, 0, 1, 3)
                server.start()
                tag((1, "b"), (4, "a"))
                expect(1, 1, 0, 3, 4)
                server.until("v", rows_read=5)
                server.restart()
                tag((2, "a"))
                expect(0, 1, 0, 2, 3, 4)
                server.sql(f"{create} * FROM tags WHERE id <> {2**60 + 3}")
                expect(0, 0, 1, 2, 4)
                assert len(rows(server, "v")) == 3
                server.sql("DROP MATERIALIZED VIEW v")
                assert (program.stdout.read(), program.wait(DEADLINE)) == ("404\n", 0)
            finally:
                program.kill()
