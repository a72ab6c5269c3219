"""What at first had no version now states one, and a newer one is refused.

`test_stored.py` opens the same without a version.
"""

import json
from pathlib import Path

import pyarrow as pa
import pytest

from broker import Broker
from harness import Project, until
from peers.base import Start, message
from peers.http import Service
from peers.mqtt import Mosquitto
from postgres import Database, on_15
from served import Served

NEWER = "written by a newer version of Freshet"


def shelved(project: Project, name: str) -> list[Path]:
    return sorted(project.dir.glob(f".freshet/checkpoints/.shelves/**/{name}"))


def test_each_shelf_a_session_and_a_marker_in_kafka(project: Project, start: Start) -> None:
    mqtt, service, kafka = start(Mosquitto), start(Service), Broker()
    script = f"""{mqtt.declaration()} {service.declaration().replace(" peer ", " http ")}
        CREATE CONNECTION kafka TYPE kafka WITH (brokers = '{kafka.address()}');
        CREATE TABLE t (n BIGINT) WITH (connection = 'peer', topic = 'in');
        CREATE TABLE to_kafka WITH (connection = 'kafka', topic = 'out') AS SELECT * FROM t;
        CREATE TABLE to_http WITH (connection = 'http', path = '/rows/out')
          AS SELECT n, '' AS pad FROM t"""

    def run(code: int = 0) -> str:
        return project.run(script, "--until-caught-up", code=code).err

    try:
        kafka.create("out", 1)
        mqtt.publish([("in", message(0))], retain=True)
        run()
        versions = shelved(project, "version")
        assert [it.read_text() for it in versions] == ["1"] * 3
        for file in versions:
            file.write_text("2")
            assert NEWER in run(1)
            file.write_text("1")

        [cursor] = shelved(project, "cursor")
        whole = cursor.read_bytes()
        cursor.write_bytes(whole[:-1])
        assert "its stored position is damaged" in run(1)
        cursor.write_bytes(whole)

        [(marker, (offset, note))] = kafka.offsets.items()
        assert offset == 0
        kafka.offsets[marker] = (1, note)
        mqtt.publish([("in", message(1))])
        assert NEWER in run(1)
    finally:
        kafka.stop()


@pytest.mark.parametrize("damage", [b"{", b"\xff"])
def test_a_reset_forgets_a_damaged_session(project: Project, start: Start, damage: bytes) -> None:
    mqtt = start(Mosquitto)
    script = f"""{mqtt.declaration()}
        CREATE TABLE t (n BIGINT) WITH (connection = 'peer', topic = 'in');
        CREATE TABLE copy AS SELECT * FROM t"""
    project.run(script, "--until-caught-up")
    [cursor] = shelved(project, "cursor")
    cursor.write_bytes(damage)
    for _ in range(2):
        said = project.run(script, "--until-caught-up", code=1).err
        assert "its stored position is damaged" in said
    mqtt.publish([("in", message(1))])
    project.run(script, "--until-caught-up", "--reset")
    mqtt.publish([("in", message(2))])
    project.run(script, "--until-caught-up")
    assert sorted(project.column("public.copy", "n")) == [1, 2]


@on_15
def test_a_mirror_and_a_sink_s_tables_in_postgres(project: Project, db: Database) -> None:
    db.sql("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)")
    script = db.script("""MIRROR shop.public INTO lake.shop;
        CREATE TABLE shop.report.copy AS SELECT * FROM shop.public.items""")
    db.catch_up(script)
    stamps = "report._freshet_stamps"
    assert db.value(f"SELECT obj_description('{stamps}'::regclass)") == "freshet.version 1"
    db.sql(f"COMMENT ON TABLE {stamps} IS 'freshet.version 2'")
    assert NEWER in db.catch_up(script, code=1)
    db.sql(f"COMMENT ON TABLE {stamps} IS 'what its owner has to say'")
    db.catch_up(script)

    mirror = project.table("shop.items")
    assert mirror.properties["freshet.version"] == "1"
    mirror.transaction().set_properties({"freshet.version": "2"}).commit_transaction()
    assert NEWER in db.catch_up(script, code=1)
    assert project.sql("SELECT * FROM lake.shop.items").rows == [{"id": 1}]


def test_a_job_s_result_and_its_log(server: Served, project: Project) -> None:
    server.sql("CREATE JOB answer AS SELECT 42 AS n")
    until(lambda: server.send("POST /sql", {"sql": "SHOW RESULT OF JOB answer"}).ok)
    with server.flight() as connection, connection.cursor() as cursor:
        cursor.execute("SHOW RESULT OF JOB answer")
        assert not cursor.fetch_arrow_table().schema.metadata

    logs = project.dir / ".freshet/logs"
    result = logs / "results/answer/1.arrows"
    table = pa.ipc.open_stream(result.read_bytes()).read_all()
    assert table.schema.metadata == {b"freshet.version": b"1"}
    table = table.replace_schema_metadata({"freshet.version": "2"})
    with pa.ipc.new_stream(result, table.schema) as writer:
        writer.write(table)
    assert NEWER in server.send("POST /sql", {"sql": "SHOW RESULT OF JOB answer"}).text

    assert len(server.sql("SHOW LOGS OF JOB answer")) == 2
    [segment] = logs.glob("jobs/answer/*.jsonl")
    assert [json.loads(it).get("version") for it in segment.read_text().splitlines()] == [1, None]
    segment.write_text('{"version": 2}\nin another form')
    assert NEWER in server.send("POST /sql", {"sql": "SHOW LOGS OF JOB answer"}).text
