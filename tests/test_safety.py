"""What a server lets in, and what it never lets out."""

import ipaddress
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg
import pytest
import requests
from adbc_driver_manager import Error as FlightError
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from harness import Project, until
from postgres import Database, on_15
from served import EVENTS, PORTS, Served, serving

KEY = "the-key-of-the-tests"
FLIGHT = "adbc.flight.sql."


class Authority:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.key = folder, name, ec.generate_private_key(ec.SECP256R1())
        self.file = self.issue(name, self.key)

    def issue(self, name: str, key: ec.EllipticCurvePrivateKey | None = None) -> Path:
        """Writes a certificate and its key into one file."""
        key, now = key or ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN={it}") for it in (name, self.name))
        address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        span = (now - timedelta(1), now + timedelta(1))
        certificate = (
            x509.CertificateBuilder(
                issuer, subject, key.public_key(), x509.random_serial_number(), *span
            )
            .add_extension(x509.BasicConstraints(key is self.key, None), critical=True)
            .add_extension(
                x509.SubjectAlternativeName([address, x509.DNSName("freshet")]), critical=False
            )
            .sign(self.key, hashes.SHA256())
        )
        private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        file = self.folder / f"{name}.pem"
        file.write_bytes(
            certificate.public_bytes(pem.Encoding.PEM) + private * (key is not self.key)
        )
        file.chmod(0o600)
        return file


def doors(
    server: Served, postgres: dict[str, object], flight: dict[str, str]
) -> list[Callable[[], object]]:
    """Each asks its door who it is, and fails if it isn't let in."""
    who = "SELECT user_name FROM system.queries ORDER BY started_at DESC LIMIT 1"

    def by_postgres() -> object:
        with server.postgres(**postgres) as connection:
            return connection.execute(who).fetchall()[0][0]

    def by_flight() -> object:
        with server.flight(**flight) as connection, connection.cursor() as cursor:
            return cursor.execute(who).fetchall()[0][0]

    return [lambda: server.value(who), by_postgres, by_flight]


def assert_shut(*all_doors: Callable[[], object]) -> None:
    for door in all_doors:
        with pytest.raises(
            (AssertionError, requests.RequestException, psycopg.OperationalError, FlightError)
        ):
            door()


def test_a_key_guards_every_door(project: Project) -> None:
    project.env["KEY"] = KEY
    settings: dict[str, object] = {"api.auth-mode": "static-api-key", "api.api-key": "${KEY}"}
    with serving(
        project, settings | {"admin.auth-mode": "static-api-key", "admin.api-key": "another"}
    ) as server:
        for line in ["POST /sql", "GET /openapi.json", "GET /nothing"]:
            response = server.send(line)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        assert_shut(*doors(server, {}, {}))
        for key in [KEY[:-1], KEY]:
            server.http.headers["authorization"] = f"Bearer {key}"
            opened = doors(
                server, {"password": key}, {FLIGHT + "authorization_header": f"Bearer {key}"}
            )
            opened += doors(server, {}, {"username": "ann", "password": key})[2:]
            if key == KEY:
                assert [door() for door in opened] == ["api-key"] * 4
            else:
                assert_shut(*opened)
        assert "needs a key" in server.cli("pipeline", "list", code=1).err
        server.cli("pipeline", "list", "--token", KEY)
        assert (
            server.admin("/metrics").status_code,
            server.admin("/health/ready").status_code,
        ) == (401, 200)
        server.http.headers["authorization"] = "Bearer another"
        assert server.admin("/metrics").ok


def test_tls_is_spoken_and_its_certificate_is_reloaded(project: Project) -> None:
    old, new = Authority(project.dir, "old"), Authority(project.dir, "new")
    file = old.issue("server")
    settings: dict[str, object] = {
        "tls.enabled": True,
        "tls.cert-file": file,
        "tls.key-file": file,
        "admin.tls.enabled": False,
    }
    with serving(project, settings) as server:
        assert server.admin("/health/live").ok
        assert_shut(doors(server, {}, {})[0])
        server.scheme = "https"

        def trusting(authority: Authority) -> list[Callable[[], object]]:
            server.http = requests.Session()
            server.http.verify, server.http.trust_env = str(authority.file), False
            postgres = {"sslmode": "verify-full", "sslrootcert": authority.file}
            return doors(
                server,
                dict(postgres),
                {FLIGHT + "client_option.tls_root_certs": authority.file.read_text()},
            )

        assert all(door() for door in trusting(old))
        assert doors(server, {"sslmode": "disable"}, {})[1]() == "ann"
        file.write_text("half written")
        assert all(door() for door in trusting(old))
        new.issue("server")
        assert_shut(*trusting(old))
        assert all(door() for door in trusting(new))
        server.cli("pipeline", "list", "--ca-cert", new.file)


def test_mutual_tls_names_the_user(project: Project) -> None:
    ours, theirs = Authority(project.dir, "ours"), Authority(project.dir, "theirs")
    file = ours.issue("server")
    settings: dict[str, object] = {"tls.enabled": True, "tls.cert-file": file, "tls.key-file": file}
    with serving(
        project, settings | {"api.auth-mode": "mtls", "api.ca-cert-file": ours.file}
    ) as server:
        server.scheme = "https"

        def showing(client: Path | None) -> list[Callable[[], object]]:
            server.http = requests.Session()
            server.http.verify, server.http.cert, server.http.trust_env = (
                str(ours.file),
                client and str(client),
                False,
            )
            flight = {"tls_root_certs": ours.file} | dict.fromkeys(
                ["mtls_cert_chain", "mtls_private_key"] * bool(client), client
            )
            options = {
                f"{FLIGHT}client_option.{key}": it.read_text() for key, it in flight.items() if it
            }
            return doors(server, {"sslcert": client, "sslkey": client}, options)

        assert_shut(*showing(None), doors(server, {"sslmode": "disable"}, {})[1])
        assert_shut(*showing(theirs.issue("mallory")))
        assert [door() for door in showing(ours.issue("carol"))] == ["carol"] * 3
        server.cli(
            "pipeline", "list", "--ca-cert", ours.file, "--client-cert", project.dir / "carol.pem"
        )


@pytest.mark.parametrize(
    ("setting", "refusal"),
    [
        *(
            (f"{it}.bind-address=0.0.0.0", "without authentication")
            for it in ["api", "admin", "flight", "pgwire", "kafka"]
        ),
        ("api.auth-mode=static-api-key", "go together"),
        ("api.api-key=unused", "go together"),
        ("api.auth-mode=mtls", "needs `tls.enabled`"),
        ("tls.cert-file=a.pem", "needs `tls.enabled`"),
        ("flight.tls.enabled=true", "needs `tls.cert-file`"),
    ],
)
def test_unsafe_settings_are_refused(project: Project, setting: str, refusal: str) -> None:
    assert (
        refusal
        in project.freshet(
            "serve", *(f"--set={it}=0" for it in PORTS), "--set", setting, code=2
        ).err
    )


def test_a_web_page_cannot_drive_the_server(project: Project) -> None:
    with serving(
        project, {"api.allowed-origins": "https://app.test", "api.allowed-hosts": "db.test"}
    ) as server:
        own = server.url().removeprefix("http://")
        cases = [
            ({"origin": "http://other.test"}, 403),
            ({"origin": "null"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"sec-fetch-site": "cross-site"}, 403),
            ({"host": "other.test", "origin": "http://other.test"}, 403),
            ({"host": "localhost.other.test"}, 403),
            ({"origin": f"http://{own}"}, 200),
            ({"host": "localhost:1"}, 200),
            ({"host": "DB.test:8000"}, 200),
            ({"origin": "https://app.test"}, 200),
        ]
        for headers, status in cases:
            assert (
                server.send("POST /sql", {"sql": "SELECT 1"}, headers=headers).status_code == status
            ), headers
        asked = server.send("OPTIONS /sql", headers={"origin": "https://app.test"})
        assert asked.headers["access-control-allow-origin"] == "https://app.test"
        assert (
            server.http.get(
                server.url("admin") + "/metrics", headers={"host": "other.test"}
            ).status_code
            == 403
        )


def test_files_are_confined(project: Project) -> None:
    for name in ["outside/a.csv", "listed/a.csv", "operators/a.csv"]:
        project.write(name, f"text\n{name}\n")
    settings: dict[str, object] = {
        "files.roots": "listed",
        "connections.own.type": "file",
        "connections.own.root": "operators",
    }
    with serving(project, settings) as server:
        files, outside = (
            server.write("inside/a.csv", "text\ninside\n").parent.parent,
            project.dir / "outside",
        )
        (files / "folder").symlink_to(outside)
        (files / "inside/link.csv").symlink_to(outside / "a.csv")
        (files / "listed").symlink_to(project.dir / "listed")
        paths = [
            "../../outside/a.csv",
            "../../outside/none.csv",
            "../freshet.db",
            "inside/../../master.key",
            "../*/*.csv",
        ]
        paths += [
            f"{outside}/a.csv",
            f"file://{outside}/a.csv",
            "folder/a.csv",
            "folder/*.csv",
            "inside",
            "*/a.csv",
        ]
        for path in paths:
            assert "outside the server's files" in server.refusal(f"SELECT * FROM '{path}'", 403), (
                path
            )
        assert "in single quotes" not in server.refusal(f'SELECT * FROM "{outside}/a.csv"')
        server.sql(f"""CREATE CONNECTION rooted TYPE file WITH (root = '{outside}');
            CREATE CONNECTION keyed TYPE postgres WITH (host = '127.0.0.1', port = {server.ports["pgwire"]},
                user = 'u', sslrootcert = '{outside}/a.csv')""")
        for refused in [
            "TEST CONNECTION rooted",
            "TEST CONNECTION keyed",
            "CREATE TABLE t WITH (connection = 'own', path = '../outside')",
        ]:
            server.refusal(refused, 403)

        server.sql("CREATE TABLE t WITH (connection = 'own', path = 'a.csv')")
        readable = ["t", "'inside/../inside/a.csv'", f"'{project.dir}/listed'", "'listed/a.csv'"]
        assert [server.value(f"SELECT * FROM {it}") for it in readable] == [
            "operators/a.csv",
            "inside",
            *["listed/a.csv"] * 2,
        ]

        server.feed(range(1))
        server.deploy(
            f"SET allowed_restarts = 0; {EVENTS} CREATE TABLE copy AS SELECT * FROM events"
        )
        (files / "events/b.json").symlink_to(project.write("outside/b.json", '{"id": 5}\n'))
        assert "outside the server's files" in server.until(state="failed")["error"]


def test_bodies_and_connections_are_limited(project: Project) -> None:
    settings: dict[str, object] = {
        "api.max-body-size": "1MiB",
        "api.max-connections": 2,
        "pgwire.max-connections": 1,
    }
    with (
        serving(project, settings) as server,
        server.postgres() as connection,
        ExitStack() as others,
    ):
        large = f"SELECT '{'x' * (2 << 20)}'"
        assert "api.max-body-size" in server.refusal(large, 413)
        with pytest.raises(psycopg.OperationalError, match="too many connections"):
            server.postgres()
        with pytest.raises(psycopg.OperationalError):
            connection.execute(large)
        with (
            server.flight() as flight,
            flight.cursor() as cursor,
            pytest.raises(FlightError, match="too large"),
        ):
            cursor.execute(large)
        for _ in range(2):
            others.enter_context(socket.create_connection(("127.0.0.1", server.ports["api"])))
        assert "too many connections" in server.cli("pipeline", "list", code=1).err
        assert server.value("SELECT 1") == 1


@on_15
def test_a_planted_secret_appears_nowhere(project: Project, db: Database) -> None:
    planted = "planted_hunter2"
    db.admin(f"ALTER ROLE {db.name} PASSWORD '{planted}'")
    db.admin(f"CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t OWNER TO {db.name}")
    project.env |= {"FRESHET_SECRET_OUTER": planted, "KEY": planted}
    settings: dict[str, object] = {
        "logging.level": "trace",
        "api.auth-mode": "static-api-key",
        "api.api-key": planted,
    }
    login = f"host = '127.0.0.1', port = {db.server.port}, user = '{db.name}'"
    literal = f"CREATE CONNECTION own TYPE postgres WITH ({login}, password = '{planted}')"
    statements = [
        f"CREATE SECRET INNER AS '{planted}'",
        f"CREATE OR REPLACE SECRET INNER AS '{planted}'",
        f"CREATE SECRET BROKEN {planted}",
        f"CREATE SECRET BROKEN AS '{planted}",
        f"CREATE CONNECTION shop TYPE postgres WITH ({login}, password = '${{INNER}}')",
        literal.replace("own", "plain"),
        literal.replace("password =", "password"),
        f"ALTER CONNECTION plain SET (url = 'postgres://u:{planted}@127.0.0.1:x')",
        f"CREATE CONNECTION wrong TYPE postgres WITH ({login.replace(db.name, '${OUTER}')}, password = 'x')",
        "CREATE CONNECTION folder TYPE file WITH (root = '${INNER}')",
        *(
            f"{verb} CONNECTION {it}"
            for verb in ["TEST", "SHOW CREATE"]
            for it in ["shop", "plain", "wrong", "folder"]
        ),
        f"CREATE PIPELINE p AS $$ {literal}; MIRROR own.public INTO lake.own $$",
        "CREATE PIPELINE q AS CREATE TABLE q AS SELECT * FROM shop.public.t",
        "CREATE PIPELINE r AS MIRROR wrong.public INTO lake.wrong",
        f"VALIDATE PIPELINE AS $$ {literal}; SELECT * FROM own.public.t $$",
        f"CREATE JOB j AS $$ {literal}; SELECT * FROM wrong.public.t $$",
        "EXPLAIN ANALYZE SELECT * FROM shop.public.t",
        "SELECT '${INNER}', '${OUTER}', '${KEY}'",
        *(
            f"SHOW {it}"
            for it in [
                "CREATE PIPELINE p",
                "VERSIONS OF PIPELINE p",
                "PIPELINE p",
                "LOGS OF PIPELINE p",
            ]
        ),
        *(f"SHOW {it}" for it in ["CREATE JOB j", "LOGS OF JOB j", "SECRETS", "TABLES"]),
    ]
    with serving(project, settings) as server:
        server.http.headers["authorization"] = f"Bearer {planted}"
        seen = [server.send("POST /sql", {"sql": it}).text for it in statements]
        assert sum("signed in" in it for it in seen) == 2 and any(
            'user \\"${OUTER}' in it for it in seen
        )
        until(lambda: server.call("GET /jobs/j")["state"] == "failed")
        with server.postgres(password=planted) as connection:
            for statement in statements:
                try:
                    cursor = connection.execute(statement)
                    seen.append(str(cursor.description and cursor.fetchall()))
                except psycopg.Error as error:
                    seen.append(f"{error.diag.message_primary} {error.diag.message_hint}")
        project.write(
            "app.sql",
            literal.replace("own", "plain").replace("password", "sslmode = 'disable', password"),
        )
        project.write("broken.sql", literal + " oops")
        for file in ["app.sql", "broken.sql"]:
            seen.append(str(project.freshet("apply", file, "--token", planted, code=None)))
        seen += [
            server.send("PUT /secrets/K", body).text
            for body in [{"value": planted}, {"value": [planted]}]
        ]
        own = "SELECT table_schema || '.' || table_name AS name FROM information_schema.tables"
        seen += [
            server.send("POST /sql", {"sql": f"SELECT * FROM {it['name']}"}).text
            for it in server.sql(own)
        ]
        seen += [
            server.admin("/metrics").text,
            str(project.freshet("config", "show", f"--set=api.api-key={planted}")),
        ]
        server.stop(signal.SIGTERM)
    assert [it for it in seen if planted in it] == []
    written = [server.log, *(it for it in (project.dir / ".freshet").rglob("*") if it.is_file())]
    assert [it for it in written if planted.encode() in it.read_bytes()] == []
