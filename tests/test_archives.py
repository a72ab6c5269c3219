"""Archives of views: what they hold, and reading them as tables."""

import json
import shutil
from collections import Counter
from pathlib import Path

import duckdb
import pytest

from conftest import Bucket
from harness import Project, until
from served import Served, serving
from views import SALES, SPEND, Copy, archived, bag, following, rows, sell, status

ARCHIVES = "CREATE CONNECTION old TYPE archive WITH (root = 'archives');"
LOCAL = "CREATE CONNECTION old TYPE archive WITH (root = '.freshet/files/archives', poll_interval = '20ms');"


def keep(server: Served, query: str = SPEND, options: str = "archive_interval = '100ms'") -> Path:
    server.sql(
        f"{SALES} {ARCHIVES} CREATE MATERIALIZED VIEW spend WITH (archive = 'old', {options}) AS {query}"
    )
    return server.project.dir / ".freshet/files/archives/public.spend"


def archive(server: Served, *sales: tuple[int, str | None, int]) -> str:
    position = server.call(f"GET /views/spend/rows?{sell(server, *sales)}")["position"]
    status(server, "spend", archived_position=position)
    return str(position)


@pytest.mark.parametrize("query", [SPEND, "SELECT amount % 3 AS rest FROM sales"])
def test_each_position_reads_back_as_the_view_was(server: Served, query: str) -> None:
    folder = keep(
        server,
        query,
        """archive_interval = '100ms', archive_snapshot_interval = '700ms', archive_keep = 100, archive_metadata = '{"team": "sales"}'""",
    )
    was: dict[str | None, Counter[str]] = {}
    with following(server, "spend") as events:
        copy = Copy()
        copy.follow(
            events, lambda it: was.setdefault(it.id, copy.rows.copy()) is None or it.name == "ready"
        )
        for step in range(12):
            for nth in range(3):
                sell(server, *((it * step % 23, f"c{it % 7}", step + nth) for it in range(20)))
            last = archive(server, (100 + step, "last", 1))
        copy.follow(
            events, lambda it: was.setdefault(it.id, copy.rows.copy()) is None or it.id == last
        )
    server.stop()
    entries = list(archived(folder))
    assert min(Counter(it["kind"] for it, _ in entries).values()) > 1
    for entry, held in entries:
        table = f"CREATE TABLE t WITH (connection = 'old', table = 'spend', position = '{entry['position']}');"
        assert (
            bag(server.project.batch(f"{LOCAL} {table} SELECT * FROM t").rows)
            == held
            == was[entry["position"]]
        )
    listed = server.project.batch(
        f'{LOCAL} SELECT position, metadata FROM old.public."spend$positions"'
    ).rows
    assert listed == [
        {"position": it["position"], "metadata": '{"team":"sales"}'} for it, _ in entries
    ]
    snapshot = [it for it, _ in entries if it["kind"] == "snapshot"][-1]
    assert duckdb.sql(
        f"SELECT count(*) FROM '{folder / snapshot['files'][0]['name']}'"
    ).fetchall() == [(was[snapshot["position"]].total(),)]


def test_every_type_reads_back(server: Served) -> None:
    values = """SELECT 9007199254740993 AS n, 12345678901234567890.0123456789 AS d, 0.1::REAL AS r, 'NaN'::DOUBLE AS f, '1e300'::DOUBLE AS g,
        'a"\n é' AS s, '' AS e, X'00ff' AS b, DATE '0001-01-01' AS day, TIME '01:02:03.5' AS time, TIMESTAMP '1969-12-31 23:59:59.000001' AS at,
        TIMESTAMPTZ '2026-01-01 00:00:00Z' AS zoned, [1, NULL] AS list, {'a': 1, 'b': ['x']} AS nested, MAP {1: 'x'} AS pairs, NULL AS nothing, to_timestamp_millis(1500) AS millis, 1 AS "N" """
    keep(server, values)
    server.until("spend", state="finished")
    assert (
        server.sql("SELECT * FROM old.public.spend") == rows(server, "spend") == server.sql(values)
    )
    assert "can't hold INTERVAL" in server.refusal(
        "CREATE MATERIALIZED VIEW v WITH (archive = 'old') AS SELECT INTERVAL '1 day' AS i"
    )


def test_a_missing_or_damaged_diff_is_named(server: Served) -> None:
    folder, project = keep(server), server.project
    for step in range(3):
        archive(server, (step, "ann", 1))
    server.stop()
    manifest = json.loads((folder / "manifest.json").read_text())
    diff = folder / manifest["entries"][-2]["files"][0]["name"]
    script = f"{LOCAL} SELECT * FROM old.public.spend"
    diff.write_bytes(diff.read_bytes()[:-3])
    for cause in "damaged", "missing":
        for done in project.batch(script, code=1), project.run(script, code=1):
            assert diff.name in done.err and cause in done.err and not done.out
        diff.unlink(missing_ok=True)
    lost = manifest["entries"].pop(-2)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert f"follows {lost['position']}, which it lacks" in project.batch(script, code=1).err
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format": 2}))
    assert "newer version" in project.batch(script, code=1).err


def test_it_is_written_at_shutdown_and_old_snapshots_go(server: Served) -> None:
    folder = keep(
        server,
        options="archive_interval = '1h', archive_snapshot_interval = '1ms', archive_keep = 2",
    )
    until((folder / "manifest.json").exists)
    (folder / "notes.txt").write_text("mine")
    for step in range(6):
        expected = bag(rows(server, "spend", sell(server, (step, "ann", 1))))
        assert server.stop() == 0
        assert [*archived(folder)][-1][1] == expected
        server.start()
    server.stop()
    entries = [it for it, _ in archived(folder)]
    assert [it["kind"] for it in entries].count("snapshot") == 2
    assert {it.name for it in folder.iterdir()} == {"manifest.json", "notes.txt"} | {
        it["name"] for own in entries for it in own["files"]
    }


def test_a_lost_file_is_made_up_for_and_a_later_writer_takes_over(server: Served) -> None:
    folder = keep(server)
    archive(server, (1, "ann", 1))
    next(folder.glob("*.gz")).unlink()
    archive(server, (2, "bo", 1))
    until(lambda: list(folder.glob("*-snapshot-*")))
    archive(server, (3, "bo", 1))
    assert server.value("SELECT sum(total) FROM old.public.spend") == 3

    other = Project(server.project.dir / "other")
    other.dir.mkdir()
    with serving(other, {"files.roots": folder.parent}) as second:
        second.sql(f"""{SALES} CREATE CONNECTION old TYPE archive WITH (root = '{folder.parent}');
            CREATE MATERIALIZED VIEW spend WITH (archive = 'old', archive_interval = '100ms') AS {SPEND}""")
        archive(second, (1, "cy", 7))
        sell(server, (4, "ann", 1))
        until(lambda: "taken over" in str(status(server, "spend")["error"]))
    assert server.sql("SELECT * FROM old.public.spend") == [{"customer": "cy", "total": 7}]


def test_the_same_sql_follows_a_group_through_a_replacement(server: Served) -> None:
    folder, project = keep(server), server.project
    server.sql("""CREATE MATERIALIZED VIEW names WITH (archive = 'old', archive_table = 'crm.people') AS
        SELECT * FROM (VALUES ('ann', 'Ann'), ('bo', 'Bo'), ('cy', 'Cy')) AS t (customer, name)""")
    server.until("names", state="finished")
    archive(server, (1, "ann", 1), (2, "bo", 2))
    shutil.copytree(folder, project.dir / "earlier")
    query = "SELECT name, total FROM old.public.spend JOIN old.crm.people USING (customer)"
    first = [{"name": "Ann", "total": 1}, {"name": "Bo", "total": 2}]
    assert bag(project.batch(LOCAL + query).rows) == bag(first)
    project.run(f"{LOCAL} CREATE TABLE once AS {query}", file="once.sql")
    assert bag(project.rows("public.once")) == bag(first)

    with project.start(LOCAL.replace(");", ", follow = true);") + query) as running:
        running.until(lambda: len(running.rows()) == 2)
        archive(server, (3, "cy", 3))
        running.until(lambda: len(running.rows()) == 3)
        server.stop()
        shutil.rmtree(folder)
        (project.dir / "earlier").rename(folder)
        running.until(lambda: len(running.rows()) > 3)
        assert running.stop().rows[2:] == [
            {"name": "Cy", "total": 3, "_op": it} for it in ("insert", "delete")
        ]
    assert (
        "did you mean `public.spend`"
        in project.batch(f"{LOCAL} SELECT * FROM old.public.spent", code=2).err
    )
    assert (
        "not built"
        in project.run(f"{LOCAL} MIRROR old.public INTO lake.m", code=2, file="m.sql").err
    )


def test_on_s3_and_never_over_another_view_s(project: Project, bucket: Bucket) -> None:
    project.env |= {f"FRESHET_SECRET_{it}": project.env[it] for it in ("KEY_ID", "SECRET")}
    connection = bucket.connection().replace(
        "bucket TYPE s3 WITH (", "old TYPE archive WITH (root = 'a/b', "
    )
    with serving(project) as server:
        server.sql(
            f"{SALES} {connection} CREATE MATERIALIZED VIEW spend WITH (archive = 'old', archive_interval = '100ms') AS {SPEND}"
        )
        archive(server, (1, "ann", 1))
        server.sql(
            f"CREATE MATERIALIZED VIEW other WITH (archive = 'old', archive_table = 'spend') AS {SPEND}"
        )
        until(
            lambda: (
                "is the archive of the view spend"
                in str(status(server, "other", state="current")["error"])
            )
        )
    assert "a/b/public.spend/manifest.json" in bucket.keys("a/b/")
    assert project.batch(f"{connection} SELECT * FROM old.public.spend").rows == [
        {"customer": "ann", "total": 1}
    ]
