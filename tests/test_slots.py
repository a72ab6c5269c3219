"""Slots and publications: the check, their lives, their loss, and the connection under them."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import pytest

from harness import Project, until
from postgres import PASSWORD, Database, Proxy, Server, on_15, on_18

TABLE = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)"


def publications(db: Database) -> list[str]:
    return [name for (name,) in db.sql("SELECT pubname FROM pg_publication")]


def test_the_check_names_all_that_is_missing_and_changes_nothing(project: Project) -> None:
    with Server.started(15, "wal_level = replica") as server, server.database(project) as db:
        db.sql("CREATE TABLE bare (n int); INSERT INTO bare VALUES (1)")
        db.admin(f"""CREATE TABLE theirs (id int PRIMARY KEY); ALTER ROLE {db.name} NOREPLICATION;
            ALTER TABLE theirs ENABLE ROW LEVEL SECURITY""")
        refusal = " ".join(db.catch_up(code=2).replace("│", "").split())
        for statement in [
            "ALTER SYSTEM SET wal_level = logical",
            f'ALTER ROLE "{db.name}" REPLICATION',
            'ALTER TABLE "public"."bare" REPLICA IDENTITY FULL',
            f'GRANT SELECT ON "public"."theirs" TO "{db.name}"',
            f'ALTER ROLE "{db.name}" BYPASSRLS',
            "only the owner of public.theirs",
        ]:
            assert statement in refusal
        assert not db.slots() and not publications(db)
        db.sql("UPDATE bare SET n = 2")


def test_a_pipeline_drops_what_it_created(db: Database, project: Project) -> None:
    db.sql(TABLE)
    project.write("p.sql", db.mirror("exclude = 'tt'"))
    plan = project.freshet("explain", "p.sql").out
    assert "max_slot_wal_keep_size" in plan and "`tt` in `exclude` matches no table" in plan
    assert not db.slots() and not publications(db)
    db.catch_up(db.mirror() + "CREATE TABLE lake.n.n AS SELECT count(*) FROM shop.public.t;")
    (first,) = db.slots()
    if db.server.version >= 17:
        assert db.value(f"SELECT failover FROM pg_replication_slots WHERE slot_name = '{first}'")
    db.catch_up(None, "--reset")
    assert db.slots() == publications(db) != [first] and len(db.slots()) == 1
    project.freshet("pipeline", "reset", "p")
    assert not db.slots() and not publications(db)
    db.catch_up()
    project.env["SHOP_PASSWORD"] = "wrong"
    assert "--force" in project.freshet("pipeline", "drop", "p", code=1).err
    project.env["SHOP_PASSWORD"] = PASSWORD
    project.freshet("pipeline", "drop", "p")
    assert not db.slots() and not publications(db) and db.is_mirrored("t")


@on_15
def test_what_was_there_is_used_by_a_role_that_owns_nothing(db: Database, project: Project) -> None:
    db.admin(f"""{TABLE}; GRANT SELECT ON t TO {db.name};
        CREATE PUBLICATION "their's" FOR TABLE t WHERE (id > 1)""")
    db.admin("SELECT pg_create_logical_replication_slot('theirs', 'pgoutput')")
    script = db.mirror("slot = 'theirs', publication = 'their''s'")
    db.catch_up(script)
    db.admin("INSERT INTO t VALUES (0), (3)")
    db.catch_up(script)
    assert project.column("shop.t", "id") == [2, 3]
    project.freshet("pipeline", "drop", "p")
    assert (db.slots(), publications(db)) == (["theirs"], ["their's"])


@on_18
def test_a_temporary_slot_leaves_nothing(db: Database, project: Project) -> None:
    db.sql(TABLE)
    db.catch_up()
    for row in [3, 4]:
        with project.start(db.mirror("temporary = true")) as running:
            running.until(lambda copies=row - 1: db.tables()["t"]["copies"] == copies)
            project.freshet("pipeline", "pause", "p", "t")
            running.until(lambda: db.state("t") == "paused")
            db.sql(f"INSERT INTO t VALUES ({row})")
            project.freshet("pipeline", "resume", "p", "t")
            running.until(lambda: db.is_mirrored("t"))
            assert running.stop().code == 0
        own = "SELECT FROM pg_replication_slots WHERE database = current_database()"
        until(lambda own=own: not db.sql(own))
        assert not publications(db)
        db.sql("DELETE FROM t WHERE id < 3")


@on_15
def test_the_slot_advances_when_only_others_are_written(db: Database, project: Project) -> None:
    db.sql(TABLE)
    with project.start(db.mirror("warn_retained_wal = '1MiB'")) as running:
        running.until(lambda: db.is_mirrored("t"))
        db.server.admin(f"CREATE TABLE {db.name} AS SELECT generate_series(1, 1000)")
        written = db.value("SELECT pg_current_wal_lsn()")
        slot = f"FROM pg_replication_slots WHERE slot_name = '{db.slots()[0]}'"
        running.until(lambda: db.value(f"SELECT confirmed_flush_lsn >= '{written}' {slot}"))
        assert running.stop().code == 0
    assert len(project.table("shop.t").snapshots()) == 1
    db.sql("INSERT INTO t SELECT generate_series(3, 30000)")
    status = db.status()
    assert status["lag_bytes"] > 1 << 20 and status["lag_seconds"] > 0
    assert "MiB of WAL" in status["warning"] and status["mirrored"] == "1 following"


def drop(db: Database, slot: str) -> None:
    db.sql(f"SELECT pg_drop_replication_slot('{slot}')")


def create_anew(db: Database, slot: str) -> None:
    drop(db, slot)
    db.sql(f"SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")


def invalidate(db: Database, slot: str) -> None:
    db.admin("ALTER SYSTEM SET max_slot_wal_keep_size = 0")
    db.admin("SELECT pg_reload_conf()")

    def is_lost() -> bool:
        db.admin("SELECT pg_logical_emit_message(true, 'x', ''), pg_switch_wal(); CHECKPOINT")
        status = f"SELECT wal_status FROM pg_replication_slots WHERE slot_name = '{slot}'"
        return bool(db.value(status) == "lost")

    until(is_lost)
    db.admin("ALTER SYSTEM RESET max_slot_wal_keep_size")
    db.admin("SELECT pg_reload_conf()")


@on_15
def test_a_gap_in_the_publication_leads_to_a_new_copy(db: Database) -> None:
    db.sql(TABLE)
    db.catch_up()
    for publish in ["", "insert, update, delete, truncate"]:
        db.sql("INSERT INTO t SELECT max(id) + 1 FROM t")
        db.sql(f"ALTER PUBLICATION {publications(db)[0]} SET (publish = '{publish}')")
    assert "its options were set" in db.catch_up() and db.is_mirrored("t")


@pytest.mark.parametrize(
    ("version", "lose"), [(15, drop), (18, create_anew), (15, invalidate), (18, invalidate)]
)
def test_a_lost_slot_is_shown_and_leads_to_a_new_copy(
    db: Database, project: Project, lose: Callable[[Database, str], None]
) -> None:
    query = "CREATE TABLE lake.n.sum AS SELECT sum(id) AS s FROM shop.public.t;"
    db.sql(TABLE)
    db.catch_up(db.mirror() + query)
    db.sql("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (5)")
    lose(db, db.slots()[0])
    assert "changes are lost" in db.status()["warning"]
    assert "changes were lost" in db.catch_up(db.mirror("on_slot_lost = 'fail'") + query, code=1)
    db.catch_up(db.mirror() + query)
    assert "last copied anew because the slot" in db.status()["warning"]
    for name, column, versions in [("shop.t", "id", [[1, 2], [2, 5]]), ("n.sum", "s", [[3], [7]])]:
        table = project.table(name)
        scans = (table.scan(snapshot_id=it.snapshot_id).to_arrow() for it in table.snapshots())
        seen = sorted(
            sorted(it[column].to_pylist(), key=str) for it in scans if it[column].drop_null()
        )
        assert seen == versions


@on_15
def test_a_dropped_publication_and_another_server_are_noticed(
    db: Database, project: Project, servers: Callable[[int], Server]
) -> None:
    db.sql(TABLE)
    with project.start(db.mirror()) as running:
        running.until(lambda: db.is_mirrored("t"))
        db.sql(f"DROP PUBLICATION {publications(db)[0]}; DELETE FROM t WHERE id = 1")
        running.until(lambda: db.is_mirrored("t"))
    with servers(18).database(project) as other:
        other.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (9)")
        assert "the server is another one" in other.catch_up()
        assert other.is_mirrored("t")


@on_15
def test_a_cut_or_silent_connection_is_made_anew(db: Database, project: Project) -> None:
    db.sql(TABLE)
    with closing(Proxy(db.server)) as proxy:
        mirror = "MIRROR shop.public INTO lake.shop"
        with project.start(db.script(mirror, "silence_timeout = '1s'", proxy.port)) as running:
            for row, fault in enumerate([proxy.cut, proxy.silence], 3):
                running.until(lambda: db.is_mirrored("t"))
                fault()
                db.sql(f"INSERT INTO t VALUES ({row})")
            running.until(lambda: db.is_mirrored("t"))
            assert running.err.read_text().count("connecting again") >= 2
        assert db.tables()["t"]["copies"] == 1


def test_a_slot_survives_a_failover(project: Project) -> None:
    with Server.started(18) as primary, primary.database(project) as db:
        db.sql(TABLE)
        primary.admin("SELECT pg_create_physical_replication_slot('standby', true)")
        settings = "primary_slot_name = standby\nhot_standby_feedback = on\n"
        settings += "sync_replication_slots = on\n"
        with Server.started(18, settings, copy_of=primary) as standby:
            hosts = f"127.0.0.1:{standby.port}, 127.0.0.1:{primary.port}"
            script = db.mirror().replace("'127.0.0.1'", f"'{hosts}'")
            with project.start(script) as running:
                running.until(lambda: db.is_mirrored("t"))

                def is_synced() -> bool:
                    db.sql("UPDATE t SET id = id")
                    primary.admin("SELECT pg_log_standby_snapshot()")
                    return bool(
                        standby.admin("SELECT FROM pg_replication_slots WHERE NOT temporary")
                    )

                running.until(is_synced)
                primary.control("stop")
                standby.control("promote")
                promoted = replace(db, server=standby)
                promoted.sql("INSERT INTO t VALUES (3)")
                running.until(lambda: promoted.is_mirrored("t"))
                assert db.tables()["t"]["copies"] == 1, running.err.read_text()
