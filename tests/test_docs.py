"""Runs the examples in the README and the docs, and checks the flights against DuckDB.

On each page, a block whose first line is a comment with a file name is saved under that name.
In a `console` block, each `$` line is run, and must print what follows it.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from harness import BINARY, DEADLINE, ROOT, Project
from postgres import Server, programs
from served import Served

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_POSTGRES = ["mirrors", "postgres"]
ON_A_SERVER = [
    "server",
    "deploys",
    "clients",
    "operations",
    "durable-streams",
    "kafka",
    "kafka-connector",
]


def follow(page: Path, project: Project) -> None:
    shutil.copytree(
        ROOT / "examples", project.dir / "examples", ignore=shutil.ignore_patterns(".*")
    )
    env, cwd = project.environment(), project.dir
    env["PATH"] = f"{BINARY.parent}:{Path(sys.executable).parent}:{env['PATH']}"
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    ):
        if name := re.match(r"(?:--|#) (\S+\.\w+)\n", block):
            (cwd / name[1]).write_text(block)
        elif language == "sql":
            script = project.write("block.sql", block)
            subprocess.run([BINARY, "sql", script], cwd=cwd, env=env, check=True)
        elif language == "console":
            for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, expected = re.split(r"\n(?!    )", step, maxsplit=1)
                if command.startswith("cd "):
                    cwd /= command[3:]
                    continue
                done = subprocess.run(
                    command,
                    shell=True,
                    cwd=cwd,
                    env=env,
                    capture_output=True,
                    timeout=DEADLINE,
                    check=False,
                )
                assert (done.returncode, done.stdout.decode()) == (0, expected), done.stderr


@pytest.mark.parametrize(
    "page",
    [it for it in PAGES if it.stem not in ["flights", *ON_POSTGRES, *ON_A_SERVER]],
    ids=lambda it: it.name,
)
def test_page(page: Path, project: Project) -> None:
    follow(page, project)
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("name", ON_A_SERVER)
def test_page_on_a_server(name: str, server: Served) -> None:
    server.project.env |= {"FRESHET_URL": server.url(), "BROKER": server.kafka()}
    test_page(ROOT / f"docs/{name}.md", server.project)


@pytest.mark.parametrize("name", ON_POSTGRES)
def test_page_on_postgres(name: str, project: Project) -> None:
    (set_up,) = re.findall(
        r"```postgresql\n(.*?)```", (ROOT / "docs/mirrors.md").read_text(), re.DOTALL
    )
    with Server.started(18) as server:
        for statement in [
            "CREATE ROLE app",
            "CREATE DATABASE shop OWNER app",
            *set_up.splitlines(),
        ]:
            server.admin(statement)
        project.env["SHOP_URL"] = f"postgresql://freshet:change-me@127.0.0.1:{server.port}/shop"
        project.env["PATH"] = f"{programs(18)}:{os.environ['PATH']}"
        test_page(ROOT / f"docs/{name}.md", project)


def test_the_flights_equal_duckdbs_answer(tmp_path: Path) -> None:
    follow(ROOT / "docs/flights.md", Project(tmp_path))
    project, database = Project(tmp_path / "examples/flights"), duckdb.connect()
    database.sql("SET TimeZone = 'UTC'")
    database.sql(f"""CREATE TABLE flights AS SELECT * REPLACE (time_hour::timestamp AS time_hour)
        FROM read_csv('{project.dir}/flights.csv', nullstr = 'NA')""")
    delays = """SELECT origin, time_hour, count(*), count(*) - count(dep_delay), avg(dep_delay),
        max(dep_delay) FROM flights GROUP BY ALL"""
    for table, query, rows in [("flights", "FROM flights", 336_776), ("delays", delays, 19_486)]:
        database.register("ours", project.table(f"nyc.{table}").scan().to_arrow())
        assert database.sql("SELECT count(*) FROM ours").fetchall() == [(rows,)]
        for left, right in [("FROM ours", query), (query, "FROM ours")]:
            assert database.sql(f"({left}) EXCEPT ALL ({right})").fetchall() == []
    assert project.table("nyc.flights").inspect.partitions().num_rows == 13 * 3
