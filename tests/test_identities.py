"""Users: signing in, sessions, keys and tokens, and the audit trail."""

import re
import signal
import sqlite3
import subprocess
from contextlib import closing

import adbc_driver_manager
import psycopg
import pytest

from harness import BINARY, Project, until
from served import PORTS, Served, serving
from users import IAM, PASSWORD, administering, bearing, login, member, signed_in

ANY_PORTS = [f"--set={it}=0" for it in PORTS]


def stored(project: Project, sql: str) -> list[tuple[str, ...]]:
    with closing(sqlite3.connect(project.dir / ".freshet/freshet.db", timeout=10)) as db, db:
        return db.execute(sql).fetchall()


def test_the_first_password_is_shown_once_and_a_local_command_resets_it(project: Project) -> None:
    assert "no users" in project.freshet("reset-admin-password", code=2).err
    with subprocess.Popen(
        [BINARY, "serve", "--set=api.auth-mode=iam", *ANY_PORTS],
        cwd=project.dir,
        env=project.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as first:
        shown = first.stdout.readline()
        first.kill()
        [password] = re.findall(r"only now: (\S+)", shown)
        assert password not in first.stderr.read()
    with serving(project, {"api.auth-mode": "iam"}) as server:
        session = bearing(server, login(server, "admin", password)["access_token"])
        new = project.freshet("reset-admin-password").out.strip()
        login(server, "admin", new)
        login(server, "admin", password, 401)
        session.refusal("SELECT 1", 401)


def test_without_users_their_statements_and_settings_are_refused(server: Served) -> None:
    assert "auth-mode = iam" in server.refusal("CREATE USER ann")
    assert "no users" in login(server, "admin", status=400)["detail"]
    server.stop()
    assert (
        "needs `api.auth-mode"
        in server.project.freshet("serve", "--set=iam.admin-password=x", *ANY_PORTS, code=2).err
    )


def test_a_session_is_refreshed_once_expires_and_ends(project: Project) -> None:
    with serving(project, IAM | {"iam.access-token-lifetime": "2s"}) as server:
        first = login(server, "admin")
        bearing(server, first["refresh_token"]).refusal("SELECT 1", 401)
        bearing(server, first["access_token"][:-2] + "__").refusal("SELECT 1", 401)
        server.call("POST /auth/refresh", {"refresh_token": first["access_token"]}, 401)
        until(lambda: bearing(server, first["access_token"]).send("GET /jobs").status_code == 401)
        server.settings["iam.access-token-lifetime"] = "15m"
        server.restart()
        second = server.call("POST /auth/refresh", {"refresh_token": first["refresh_token"]})
        server.call("POST /auth/refresh", {"refresh_token": first["refresh_token"]}, 401)
        session = bearing(server, second["access_token"])
        token = bearing(server, session.sql("CREATE TOKEN")[0]["token"])
        session.sql("CREATE JOB j AS CREATE TOKEN")
        until(lambda: "makes no key" in str(session.call("GET /jobs/j/runs")))
        session.call("POST /auth/logout")
        for ended in session, token:
            ended.refusal("SELECT 1", 401)
        server.call("POST /auth/refresh", {"refresh_token": second["refresh_token"]}, 401)


def test_passwords_are_hashed_anew_never_shown_and_throttled(admin: Served) -> None:
    ann, project = member(admin, "ann"), admin.project
    assert "old one" in ann.refusal("ALTER USER ann PASSWORD 'hunter2'", 403)
    ann.refusal("ALTER USER ann PASSWORD 'hunter2' REPLACE 'hunter3'", 403)
    ann.refusal("ALTER USER admin PASSWORD 'hunter2'", 403)
    assert "hunter" not in admin.refusal("CREATE USER bo PASSWORD hunter2")
    ann.sql(f"ALTER USER ann PASSWORD 'hunter2' REPLACE '{PASSWORD}'")
    ann.refusal("SELECT 1", 401)
    assert "hunter" not in str(
        admin.sql("SELECT sql FROM system.queries UNION ALL SELECT detail FROM system.audit")
    )
    admin.settings["iam.password-iterations"] = 3
    admin.restart()
    for cost in 2, 3:
        assert (
            f"$argon2id$v=19$m=1024,t={cost},"
            in stored(project, "SELECT body FROM access WHERE name = 'ann'")[0][0]
        )
        login(admin, "ann", "hunter2")
    for user in "ann", "nobody":
        assert {login(admin, user, it, 401)["detail"] for it in ["", *"abcd"]} == {
            "the user or the password is wrong"
        }
        login(admin, user, "hunter2", 429)
    until(lambda: admin.send("POST /auth/login", {"username": "ann", "password": "hunter2"}).ok)
    admin.stop()
    assert not [
        it for it in project.dir.rglob("*") if it.is_file() and b"hunter2" in it.read_bytes()
    ]


def test_keys_and_tokens_only_narrow_rights_and_end_with_what_made_them(admin: Served) -> None:
    admin.sql(
        "CREATE TABLE a AS SELECT 1 AS n; CREATE TABLE b AS SELECT 2 AS n; CREATE TABLE c AS SELECT 3 AS n"
    )
    ann = member(admin, "ann", "SELECT, INSERT ON a", "SELECT ON b", "ALL ON JOB *")
    key = bearing(
        admin, ann.sql("CREATE ACCESS KEY ci ONLY (SELECT ON *, ALL ON JOB *)")[0]["token"]
    )
    token = bearing(
        admin, key.sql("CREATE TOKEN EXPIRES IN '10m' ONLY (ALL ON a, SELECT ON c)")[0]["token"]
    )
    assert [key.value("SELECT * FROM b"), token.value("SELECT * FROM a")] == [2, 1]
    wider = bearing(admin, token.sql("CREATE TOKEN")[0]["token"])
    for statement in "SELECT * FROM b", "SELECT * FROM c", "INSERT INTO a VALUES (1)":
        token.refusal(statement, 403)
        wider.refusal(statement, 403)
    for statement in (
        "CREATE ACCESS KEY more",
        "CREATE JOB j AS SELECT 1",
        f"ALTER USER ann PASSWORD 'x' REPLACE '{PASSWORD}'",
    ):
        key.refusal(statement, 403)
    bearing(admin, admin.sql("CREATE TOKEN ONLY (SELECT ON a)")[0]["token"]).refusal(
        "CREATE USER bo", 403
    )
    assert "24h" in ann.refusal("CREATE TOKEN EXPIRES IN '25h'").replace("1d", "24h")
    assert [it["name"] for it in admin.sql("SHOW ACCESS KEYS")] == ["ci"]
    ann.sql("DROP ACCESS KEY ci")
    for ended in key, token, wider:
        ended.refusal("SELECT 1", 401)

    key = bearing(admin, admin.sql("CREATE ACCESS KEY ci FOR ann")[0]["token"])
    admin.sql("ALTER USER ann SIGN OUT")
    ann.refusal("SELECT 1", 401)
    assert key.value("SELECT 1") == 1
    admin.sql("ALTER USER ann DISABLE")
    key.refusal("SELECT 1", 401)
    login(admin, "ann", status=401)
    admin.sql("DROP USER ann")
    member(admin, "ann").refusal("SELECT * FROM a", 403)
    key.refusal("SELECT 1", 401)
    for statement in (
        "DROP USER admin",
        "ALTER USER admin DISABLE",
        "REVOKE administrators FROM admin",
    ):
        admin.refusal(statement)


def test_open_connections_end_with_their_password(admin: Served) -> None:
    token = member(admin, "ann").sql("CREATE TOKEN")[0]["token"]
    with pytest.raises(psycopg.OperationalError, match="password is wrong"):
        admin.postgres(password="wrong")
    with (
        admin.postgres(password=PASSWORD) as first,
        admin.postgres(password=token, user="anyone") as second,
        admin.flight(username="ann", password=PASSWORD) as flight,
    ):
        assert [it.execute("SELECT current_user").fetchall() for it in (first, second)] == [
            [("ann",)]
        ] * 2
        with flight.cursor() as cursor:
            assert cursor.execute("SELECT 1").fetchall() == [(1,)]
        admin.sql("ALTER USER ann PASSWORD 'another'")
        for connection in first, second:
            with pytest.raises(psycopg.errors.InvalidPassword):
                connection.execute("SELECT * FROM range(1)")
        with pytest.raises(adbc_driver_manager.Error, match="revoked"), flight.cursor() as cursor:
            cursor.execute("SELECT 2")


def test_the_trail_has_what_was_done_across_a_kill_and_shows_tampering(project: Project) -> None:
    with administering(project, {"audit.read-percent": 0}) as admin:
        ann = member(admin, "ann", "CREATE ON t")
        login(admin, "ann", "wrong", 401)
        ann.sql("SELECT 1")
        ann.sql("CREATE TABLE t (n INT)")
        ann.refusal("SELECT * FROM t", 403)
        ann.refusal("SELECT * FROM system.audit", 403)
        admin.restart(signal.SIGKILL)
        trail = admin.sql(
            "SELECT kind, detail, rights, outcome FROM system.audit WHERE user_name = 'ann' ORDER BY sequence"
        )
        assert [tuple(it.values()) for it in trail] == [
            ("sign-in", "password", "", "done"),
            ("sign-in", "password", "", "denied"),
            ("change", "CREATE TABLE t (n INT)", "CREATE ON lake.public.t", "done"),
            ("read", "SELECT * FROM t", "", "denied"),
            ("read", "SELECT * FROM system.audit", "", "denied"),
        ]
        assert admin.sql("VERIFY AUDIT")[0]["entries"] == 7
        for change, cause in {
            "UPDATE audit SET outcome = 'done' WHERE sequence = 4": "entry 4 doesn't fit",
            "DELETE FROM audit WHERE sequence = 4": "entry 5 doesn't follow 3",
            "DELETE FROM audit WHERE sequence > 3": "after 3 have gone",
        }.items():
            stored(project, change)
            assert cause in admin.refusal("VERIFY AUDIT", 422)


def test_the_trail_moves_to_the_lake_and_expires(project: Project) -> None:
    with administering(project, {"audit.tier-after": "1ms"}) as admin:
        admin.sql("SELECT 'first'")
        for _ in range(2):
            signed_in(admin, "admin")
            [(last,)] = stored(project, "SELECT max(sequence) FROM audit")
            admin.restart()
            until(lambda last=last: stored(project, "SELECT min(sequence) FROM audit") == [(last,)])
            assert sorted(project.column("freshet.audit", "sequence")) == list(range(1, int(last)))
        assert (
            admin.value("SELECT sequence FROM system.audit WHERE detail = $1", "SELECT 'first'")
            == 2
        )
        assert admin.sql("VERIFY AUDIT")[0]["first_sequence"] == 1
        for statement in "DELETE FROM lake.freshet.audit", "DROP TABLE lake.freshet.audit":
            assert "only Freshet" in admin.refusal(statement, 403)
        admin.settings["audit.retention"] = "1ms"
        admin.restart()
        until(lambda: not project.count("freshet.audit"))
        until(lambda: admin.sql("VERIFY AUDIT")[0]["first_sequence"] > int(last))
