"""Running again, editing, resetting, and the cases in which going on would be wrong."""

import os
import shutil
import signal

from harness import Project, jsonl
from machine import of_threads

FAST = ["--set", "default-checkpoint-interval=20ms"]
SOURCE = "CREATE TABLE t (id BIGINT) WITH (path = 'in', format = 'json');\n"
FOLLOWED = SOURCE.replace("'json'", "'json', follow = true")
COPY = "CREATE TABLE lake.n.t AS SELECT id FROM t;\n"
WINDOW = """CREATE TABLE lake.n.w AS SELECT window_start, id % 1000 AS k, count(*) AS n
    FROM tumble(t, to_timestamp(0 * id), INTERVAL '1 hour') GROUP BY window_start, k;"""


def ids(*values: object) -> str:
    return jsonl({"id": value} for value in values)


def test_a_finished_pipeline_adds_only_what_is_new(project: Project) -> None:
    project.write("in/a.json", ids(1, 2))
    project.run(SOURCE + COPY)
    project.write("in/a.json", ids(1, 2))
    assert "0 rows read" in project.run(SOURCE + COPY).err
    assert len(project.table("n.t").snapshots()) == 1
    project.append("in/a.json", ids(3))
    project.write("in/b.json", ids(4))
    project.run(SOURCE + COPY)
    assert project.column("n.t", "id") == [1, 2, 3, 4]


def test_a_replaced_or_truncated_file_is_noticed(project: Project) -> None:
    project.write("in/a.json", ids(1, 2))
    project.run(SOURCE + COPY)
    for content in [ids(1), ids(7, 2), ids(7, 8, 9)]:
        project.write("in/a.json", content)
        assert "in/a.json" in project.run(SOURCE + COPY, code=1).err
    assert project.column("n.t", "id") == [1, 2]


def test_reset_replaces_its_tables_and_its_rejects_in_one_commit(project: Project) -> None:
    project.write("in/a.json", ids(1, "x", 2))
    project.run(SOURCE + COPY)
    reshaped = "CREATE TABLE lake.n.t PARTITIONED BY (label) AS SELECT 'n' || id AS label FROM t"
    assert "label" in project.run(SOURCE + reshaped, code=2).err
    project.run(SOURCE + reshaped, "--reset")
    assert project.column("n.t", "label") == ["n1", "n2"]
    assert len(project.table("n.t").snapshots()) == 2
    assert project.rejects() == [("in/a.json:2", "decode")]


def test_reset_refuses_to_lose_or_double_rows(project: Project) -> None:
    project.write("in/a.json", ids(1))
    project.write("in/b.json", ids(2))
    project.run(SOURCE + COPY)
    insert = SOURCE + "INSERT INTO lake.n.t SELECT -id FROM t"
    project.run(insert, file="other.sql")
    assert "append" in project.run(insert, "--reset", file="other.sql", code=2).err
    (project.dir / "in/a.json").unlink()
    for script in [SOURCE + COPY, (SOURCE + COPY).replace(" t", " renamed")]:
        assert "has not kept `in/a.json`" in project.run(script, "--reset", code=2).err
    project.run(SOURCE + COPY, "--reset", "--keep-rows")
    assert project.column("n.t", "id") == [-2, -1, 1, 2, 2]


def test_create_table_as_refuses_another_pipelines_table(project: Project) -> None:
    project.write("in/a.json", ids(1))
    project.run(SOURCE + COPY)
    for flags in [[], ["--reset"]]:
        assert "didn't create" in project.run(SOURCE + COPY, "--name", "q", *flags, code=2).err


def test_lost_or_older_checkpoints_and_an_older_catalog_are_refused(project: Project) -> None:
    data = project.dir / ".freshet"
    project.write("in/a.json", ids(1))
    project.run(SOURCE + COPY)
    shutil.copytree(data, project.dir / "old")
    project.write("in/b.json", ids(2))
    project.run(SOURCE + COPY)
    for url, refusal in [("none", "are gone"), ("old/checkpoints", "are older")]:
        assert refusal in project.run(SOURCE + COPY, "--set", f"checkpoint-url={url}", code=1).err
    assert project.column("n.t", "id") == [1, 2]
    shutil.copy(project.dir / "old/lake/catalog.db", data / "lake")
    assert "behind the checkpoint" in project.run(SOURCE + COPY, code=1).err


def test_two_scripts_of_one_name_cannot_share_checkpoints(project: Project) -> None:
    project.write("in/a.json", ids(1))
    project.run(SOURCE + COPY)
    for other in [SOURCE + COPY.replace("n.t", "n.u"), SOURCE.replace("'in'", "'in/*'") + COPY]:
        assert "of this name" in project.run(other, file="elsewhere/p.sql", code=2).err


def test_edits_keep_the_state_that_fits(project: Project) -> None:
    project.write("in/a.json", ids(1, 1001))
    project.write("more/a.json", ids(2001))
    project.run(SOURCE + WINDOW, "--until-caught-up")
    changed = project.run(SOURCE + WINDOW.replace("count(*)", "max(id)"), code=2).err
    assert "count(*)" in changed and "max(id)" in changed
    union = SOURCE.replace("TABLE t", "TABLE more").replace("'in'", "'more'")
    union += "CREATE VIEW v AS SELECT * FROM t UNION ALL SELECT * FROM more;"
    project.run(SOURCE + union + WINDOW.replace("(t,", "(v,"))
    assert project.column("n.w", "n") == [3]


def test_one_windows_state_never_goes_to_another(project: Project) -> None:
    project.write("in/a.json", ids(1, 2, 3))
    count = """SELECT count(DISTINCT id) FROM tumble(t, to_timestamp(id), INTERVAL '1 hour')
        WHERE id {} GROUP BY window_start;"""
    low, high = count.format("< 3"), count.format("> 2")
    project.run(SOURCE + low + high, "--until-caught-up")
    project.run(SOURCE + high, code=2)
    assert "of INT" in project.run(SOURCE.replace("BIGINT", "INT") + low + high, code=2).err
    swapped = project.run(SOURCE + high + low.replace("SELECT", "select"))
    assert sorted(n for row in swapped.rows for n in row.values()) == [1, 2]


def test_an_edit_that_cannot_start_is_harmless(project: Project) -> None:
    project.write("in/a.json", ids(1))
    project.run(SOURCE + WINDOW, "--until-caught-up")
    project.run(SOURCE.replace("'in'", "'nowhere'") + "SELECT * FROM t", code=2)
    assert "of this name" in project.run(SOURCE + "SELECT * FROM t", file="x/p.sql", code=2).err
    project.run(SOURCE + WINDOW)
    assert project.column("n.w", "n") == [1]


def test_the_working_directory_may_change(project: Project) -> None:
    project.write("in/a.json", ids(1))
    project.write("p.sql", SOURCE.replace("'in'", f"'{project.dir}/in'") + COPY)
    for id, folder in enumerate([".", "in", "elsewhere", "."], 2):
        project.append("in/a.json", ids(id))
        (project.dir / folder).mkdir(exist_ok=True)
        flags = ["--data-dir", project.dir / ".freshet"]
        Project(project.dir / folder).freshet("run", project.dir / "p.sql", *flags)
    assert project.column("n.t", "id") == [1, 2, 3, 4, 5]


def test_checkpoints_are_incremental_and_old_ones_are_cleaned(project: Project) -> None:
    folder = project.dir / ".freshet/checkpoints/p"
    script = SOURCE + WINDOW.replace("id % 1000", "id")

    def files() -> dict[str, int]:
        return {file.name: file.stat().st_size for file in (folder / "state").iterdir()}

    project.write("in/a.json", ids(*range(50_000)))
    project.run(script, "--until-caught-up", "--parallelism", 2)
    before = files()
    project.append("in/a.json", ids(*range(100)))
    project.run(script, "--until-caught-up", "--parallelism", 2)
    added = sum(size for name, size in files().items() if name not in before)
    assert 0 < added < sum(before.values()) / 20
    project.run(script, "--parallelism", 3)
    assert project.column("n.w", "n") == [1] * 49_900 + [2] * 100
    assert len(list((folder / "manifests").iterdir())) == 1
    assert sum(files().values()) < added


def test_a_stalled_run_that_wakes_is_fenced(project: Project) -> None:
    project.write("in/a.json", ids(1))
    with project.start(FOLLOWED + COPY, *FAST) as old:
        old.until(lambda: project.count("n.t") == 1)
        old.process.send_signal(signal.SIGSTOP)
        for id in range(2, 5):
            project.append("in/a.json", ids(id))
            project.run(FOLLOWED + COPY, "--until-caught-up")
        old.process.send_signal(signal.SIGCONT)
        done = old.wait()
    assert done.code == 1 and "fenced" in done.err
    assert project.column("n.t", "id") == [1, 2, 3, 4]
    assert project.freshet("pipeline", "list", "--format", "json").rows[0]["state"] == "stopped"


def test_an_idle_pipeline_sleeps_and_commits_nothing(project: Project) -> None:
    project.write("in/a.json", ids(1))
    with project.start(FOLLOWED + COPY + "SELECT * FROM t", *FAST) as running:
        running.until(lambda: project.count("n.t") == 1)
        project.append("in/a.json", '{"id": ')
        project.write("in/b.json", "\n")
        project.append("in/a.json", "2}\n")
        running.until(lambda: project.count("n.t") == 2)

        def states() -> set[str]:
            threads = of_threads(running.process.pid, "stat")
            return {it.rpartition(") ")[2][0] for it in threads if " (worker" in it}

        running.until(lambda: states() == {"S"})
        assert running.stop().rows == [{"id": 1}, {"id": 2}]
    assert len(project.table("n.t").snapshots()) == 2


def test_a_file_that_a_kill_left_half_written_goes_after_an_hour(project: Project) -> None:
    old, new = (project.write(f".freshet/checkpoints/p/state/.staged#{it}", "x") for it in (1, 2))
    os.utime(old, (0, 0))
    project.write("in/a.json", ids(1))
    project.run(SOURCE + COPY)
    assert (old.exists(), new.exists()) == (False, True)
    project.freshet("pipeline", "drop", "p")
    assert not new.exists()


def test_damaged_checkpoints_are_named_and_a_reset_gets_past_them(project: Project) -> None:
    project.write("in/a.json", ids(1))
    for folder in ["state", "manifests"]:
        project.run(SOURCE + COPY, "--reset")
        [file] = (project.dir / ".freshet/checkpoints/p" / folder).iterdir()
        file.write_bytes(file.read_bytes()[:-9])
        assert file.name in project.run(SOURCE + COPY, code=1).err
    project.run(SOURCE + COPY, "--reset")
    assert project.column("n.t", "id") == [1]


def test_pipeline_commands(project: Project) -> None:
    def status() -> dict[str, object]:
        return project.freshet("pipeline", "status", "p", "--format", "json").rows[0]

    project.write("in/a.json", ids(1, "x"))
    with project.start(FOLLOWED + COPY, *FAST) as running:
        running.until(lambda: project.count("n.t") == 1)
        assert status()["state"] == "running"
        assert "is running" in project.freshet("pipeline", "drop", "p", code=1).err
    assert status()["state"] == "failed"
    project.run(SOURCE + COPY)
    expected = {"state": "finished", "rows_read": 2, "rows_written": 1, "tables": "lake.n.t"}
    assert status().items() >= expected.items()

    project.freshet("pipeline", "reset", "p")
    assert (status()["rows_read"], project.count("n.t")) == (0, 1)
    assert "2 rows read" in project.run(SOURCE + COPY).err
    project.freshet("pipeline", "drop", "p")
    assert project.freshet("pipeline", "list", "--format", "json").rows == []
    assert not [it for it in (project.dir / ".freshet/checkpoints").rglob("*") if it.is_file()]
    assert project.column("n.t", "id") == [1]
    project.freshet("pipeline", "status", "p", code=2)


def test_edits_keep_an_updating_aggregate_that_fits(project: Project) -> None:
    total = "CREATE TABLE lake.n.sum AS SELECT id % 2 AS k, sum(id) AS n FROM t GROUP BY k;"
    project.write("in/a.json", ids(1, 2, 3))
    project.write("more/a.json", ids(10))
    project.run(SOURCE + total, "--parallelism", 3)
    changed = project.run(SOURCE + total.replace("sum(id)", "max(id)"), code=2).err
    assert "sum(" in changed and "max(" in changed
    more = SOURCE.replace("TABLE t", "TABLE more").replace("'in'", "'more'")
    more += "CREATE VIEW v AS SELECT * FROM t UNION ALL SELECT * FROM more;"
    project.run(SOURCE + more + total.replace("FROM t", "FROM v"), "--parallelism", 2)
    assert project.column("n.sum", "n") == [4, 12]


def test_with_a_ttl_the_state_of_a_join_levels_off(project: Project) -> None:
    join = "SELECT a.id FROM t a JOIN t b ON a.id = -b.id"
    for run in range(3):
        project.append("in/a.json", ids(*range(run * 2000 + 1, run * 2000 + 2001)))
        project.run(SOURCE + join, file="kept.sql")
        project.run(f"{SOURCE} SET state_ttl = '1ms'; {join}", file="freed.sql")
    kept, freed = (
        sum(it.stat().st_size for it in project.dir.glob(f".freshet/checkpoints/{name}/state/*"))
        for name in ("kept", "freed")
    )
    assert 0 < freed < kept / 2
