"""The built-in catalog as other engines use it, and Freshet on others' catalogs and stores."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import exceptions
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.types import StringType

import seaweed
from conftest import KEY_ID, SECRET, Bucket
from gateway import CLIENT, KEYS, Blobs, Gateway, listening
from harness import Project, jsonl, until
from postgres import PASSWORD, Database
from served import EVENTS, Served, serving
from spark import Spark

UPSERTS = """SET checkpoint_interval = '15ms';
CREATE TABLE s (id BIGINT PRIMARY KEY, n BIGINT) WITH (path = 'in.json', follow = true);
CREATE TABLE ice.n.latest PARTITIONED BY (bucket(2, id)) AS SELECT * FROM s;
CREATE TABLE events (n BIGINT) WITH (path = 'in.json', follow = true);
CREATE TABLE ice.n.log AS SELECT n FROM events;"""
WORK = """CREATE TABLE {0} PARTITIONED BY (k) SORTED BY (id) AS SELECT value AS id, 'a/b#c' AS k FROM range(3);
    INSERT INTO {0} VALUES (3, 'x'); ALTER TABLE {0} ADD COLUMN n INT; ALTER TABLE {0} SET PARTITIONED BY (bucket(2, id));
    UPDATE {0} SET n = 1 WHERE id = 2; DELETE FROM {0} WHERE id = 0"""
TIDY = "OPTIMIZE {0}; VACUUM {0} WITH (keep_snapshots = 1, keep_snapshots_for = '0s', keep_orphans_for = '0s', force = true)"  # fmt: skip
WORKED = [{"id": 1, "k": "a/b#c", "n": None}, {"id": 2, "k": "a/b#c", "n": 1}, {"id": 3, "k": "x", "n": None}]  # fmt: skip


def work_on(project: Project, table: str) -> None:
    project.sql(f"{WORK}; {TIDY}".format(table))
    assert project.sql(f"SELECT * FROM {table} ORDER BY id").rows == WORKED


def test_pyiceberg_needs_only_the_url(project: Project) -> None:
    with serving(
        project, {"api.auth-mode": "static-api-key", "api.api-key": (key := "k" * 32)}
    ) as server:
        server.http.headers["authorization"] = f"Bearer {key}"
        with pytest.raises(exceptions.UnauthorizedError):
            RestCatalog("c", uri=server.url() + "/iceberg")
        catalog = RestCatalog("c", uri=server.url() + "/iceberg", token=key)
        catalog.create_namespace(("a", "b"), {"owner": "me"})
        assert (catalog.list_namespaces(), catalog.list_namespaces("a")) == ([("a",)], [("a", "b")])
        assert catalog.update_namespace_properties("a.b", {"gone"}, {"x": "1"}).missing == ["gone"]
        assert catalog.load_namespace_properties("a.b") == {"owner": "me", "x": "1"}

        rows = pa.table({"id": [1, 2]})
        table, stale = catalog.create_table("a.b.t", rows.schema), catalog.load_table("a.b.t")
        table.append(rows)
        table.update_schema().add_column("s", StringType()).commit()
        with pytest.raises(exceptions.CommitFailedException):
            stale.update_schema().add_column("other", StringType()).commit()
        with catalog.create_table_transaction("a.b.staged", rows.schema) as staged:
            staged.append(rows)
        server.sql("""INSERT INTO "a.b".t SELECT id + 2, 'ours' FROM "a.b".staged; DELETE FROM "a.b".t WHERE id = 1""")  # fmt: skip
        catalog.rename_table("a.b.t", "a.b.u")
        assert sorted(catalog.load_table("a.b.u").scan().to_arrow()["id"].to_pylist()) == [2, 3, 4]
        assert catalog.create_table("a.b.t", rows.schema).location() != table.location()

        for error, call in [
            (exceptions.TableAlreadyExistsError, lambda: catalog.create_table("a.b.t", rows.schema)),
            (exceptions.NoSuchNamespaceError, lambda: catalog.list_tables("c")),
            (exceptions.NoSuchTableError, lambda: catalog.load_table("a.b.c")),
            (exceptions.NamespaceNotEmptyError, lambda: catalog.drop_namespace("a.b")),
            (exceptions.BadRequestError, lambda: catalog.create_table("a.v", rows.schema, str(project.dir))),
            (exceptions.BadRequestError, lambda: catalog.register_table("a.v", f"{project.dir}/0.metadata.json")),
        ]:  # fmt: skip
            with pytest.raises(error):
                call()
        kept = catalog.load_table("a.b.u").metadata_location
        catalog.drop_table("a.b.u")
        catalog.purge_table("a.b.staged")
        assert not catalog.table_exists("a.b.u") and not any(
            (project.dir / ".freshet/lake/a.b/staged").rglob("*.*")
        )
        assert len(catalog.register_table("a.v", kept).scan().to_arrow()) == 3
        server.sql("ALTER SYSTEM MAINTENANCE ON")
        with pytest.raises(exceptions.ServiceUnavailableError):
            catalog.create_namespace("c")


@pytest.mark.parametrize("format_version", [2, 3])
def test_spark_needs_only_the_url(server: Served, spark: Spark, format_version: int) -> None:
    catalog = spark.attach(server.url() + "/iceberg")
    modes = ", ".join(f"'write.{it}.mode' = 'merge-on-read'" for it in ["delete", "update"])
    for statement in [
        "CREATE NAMESPACE {0}.n",
        f"""CREATE TABLE {{0}}.n.t USING iceberg PARTITIONED BY (bucket(2, id))
            TBLPROPERTIES ('format-version' = {format_version}, {modes}) AS SELECT id, 0 AS n FROM range(6)""",
        "DELETE FROM {0}.n.t WHERE id = 1",
        "ALTER TABLE {0}.n.t RENAME COLUMN n TO m",
        "UPDATE {0}.n.t SET m = 7 WHERE id = 2",
        "ALTER TABLE {0}.n.t WRITE ORDERED BY truncate(2, id) DESC",
        "CREATE OR REPLACE TABLE {0}.n.u USING iceberg AS SELECT 1 AS a",
        "CREATE OR REPLACE TABLE {0}.n.u USING iceberg AS SELECT 'x' AS b",
    ]:
        spark.sql(statement.format(catalog))
    assert server.sql("SELECT * FROM n.u") == [{"b": "x"}]
    server.sql("UPDATE n.t SET m = m + 1 WHERE id IN (2, 3); DELETE FROM n.t WHERE id = 5")
    wanted = [{"id": 0, "m": 0}, {"id": 2, "m": 8}, {"id": 3, "m": 1}, {"id": 4, "m": 0}]
    for tidy in ["SELECT 1", TIDY.format("n.t")]:
        assert server.sql(f"{tidy}; SELECT * FROM n.t ORDER BY id") == wanted
        assert spark.sql(f"SELECT * FROM {catalog}.n.t ORDER BY id") == wanted
    assert {it["tableName"] for it in spark.sql(f"SHOW TABLES IN {catalog}.n")} == {"t", "u"}


def run_with_kills(project: Project, kills: int) -> tuple[list[tuple[int, int]], list[int]]:
    """What the two tables of `UPSERTS` must then hold."""
    rng, latest, log = random.Random(1), {}, []

    def feed() -> None:
        rows = [{"id": rng.randrange(50), "n": len(log) + it} for it in range(20)]
        latest.update((it["id"], it["n"]) for it in rows)
        log.extend(it["n"] for it in rows)
        project.append("in.json", jsonl(rows))

    feed()
    began = time.monotonic()
    project.run(UPSERTS, "--until-caught-up")
    cycle = time.monotonic() - began
    for _ in range(kills):
        with project.start(UPSERTS) as running:
            for _ in range(rng.randint(1, 8)):
                feed()
                time.sleep(rng.random() * cycle / 3)
            assert running.process.poll() is None, running.err.read_text()
    project.run(UPSERTS, "--until-caught-up")
    return sorted(latest.items()), log


def check(catalog: RestCatalog | SqlCatalog, latest: list[tuple[int, int]], log: list[int]) -> None:
    rows = catalog.load_table("n.latest").scan().to_arrow().to_pylist()
    assert sorted(tuple(it.values()) for it in rows) == latest
    assert sorted(catalog.load_table("n.log").scan().to_arrow()["n"].to_pylist()) == log


def test_a_pipeline_writes_once_through_seaweedfs(project: Project, tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config) -> None:  # fmt: skip
    with seaweed.started(tmp_path_factory.mktemp("weed")) as weed:
        project.sql(weed.connection())
        check(weed.catalog(), *run_with_kills(project, pytestconfig.getoption("kills") // 2))
        work_on(project, "ice.m.t")
        assert (
            sorted(weed.catalog().load_table("m.t").scan().to_arrow().to_pylist(), key=str)
            == WORKED
        )
        project.sql("DROP TABLE ice.m.t")
        assert [it["name"] for it in project.sql("SHOW TABLES").rows] == [
            "ice.n.latest",
            "ice.n.log",
            "lake.freshet.rejects",
        ]


@pytest.mark.parametrize("version", [18])
def test_a_catalog_in_postgres_is_shared_with_pyiceberg(db: Database) -> None:
    project, place = db.project, f"127.0.0.1:{db.server.port}/{db.name}"
    project.sql(f"""CREATE CONNECTION ice TYPE iceberg WITH (uri = 'postgres://{place}',
        user = '{db.name}', password = '${{SHOP_PASSWORD}}', warehouse = 'house')""")  # fmt: skip
    assert "0 tables" in project.sql("TEST CONNECTION ice").rows[0]["result"]
    wanted = run_with_kills(project, 5)
    catalog = SqlCatalog("ice", uri=f"postgresql+psycopg://{db.name}:{quote(PASSWORD, safe='')}@{place}", warehouse=f"file://{project.dir}/house")  # fmt: skip
    check(catalog, *wanted)
    catalog.create_table("n.theirs", pa.schema({"id": pa.int64()})).append(pa.table({"id": [7]}))
    assert project.sql("SELECT * FROM ice.n.theirs").rows == [{"id": 7}]
    work_on(project, "ice.m.t")

    db.sql("CREATE TABLE orders (id INT PRIMARY KEY); INSERT INTO orders VALUES (1)")
    project.run(
        db.connection() + "MIRROR shop.public.orders INTO ice.shop",
        "--until-caught-up",
        file="m.sql",
    )
    assert catalog.load_table("shop.orders").scan().to_arrow().to_pylist() == [{"id": 1}]


@pytest.fixture
def behind(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Served]:
    with serving(Project(tmp_path_factory.mktemp("behind"))) as server:
        yield server


def declared(url: str, options: str) -> str:
    return f"CREATE OR REPLACE CONNECTION ice TYPE iceberg WITH (uri = '{url}', warehouse = 'arn:one', {options})"


OAUTH = ", ".join(f"{key} = '{value}'" for key, value in CLIENT.items())
SIGNED = f"signing_name = 'glue', region = 'eu-west-1', access_key_id = '{KEYS.access_key}', secret_access_key = '{KEYS.secret_key}'"  # fmt: skip


@pytest.mark.parametrize(
    "options", ["token = 'fixed-token'", OAUTH, SIGNED], ids=["token", "oauth2", "sigv4"]
)
def test_a_hosted_catalog_lets_in_only_the_right_credentials(project: Project, behind: Served, options: str) -> None:  # fmt: skip
    with listening(Gateway(behind.url() + "/iceberg", is_signed=options == SIGNED)) as url:
        project.sql(declared(url, options))
        work_on(project, 'ice."a.b"."t 1/é"')
        behind.sql(
            "CREATE TABLE a.t (id INT); CREATE TABLE a.u (id INT); CREATE TABLE z.t (id INT)"
        )
        names = [it["name"] for it in project.sql("SHOW TABLES").rows]
        assert names == ["ice.a.b.t 1/é", "ice.a.t", "ice.a.u", "ice.z.t"]
        project.sql(declared(url, options.removesuffix("'") + "-wrong'"))
        error = project.sql("SELECT * FROM ice.a.t", code=1).err
        assert "401" in error and "-wrong" not in error


def test_a_pipeline_outlasts_a_catalogs_mishaps(project: Project, behind: Served) -> None:
    gateway = Gateway(
        behind.url() + "/iceberg", mishaps=["lost", "twice", "swallowed", "twice", "lost"]
    )
    with listening(gateway) as url, serving(project, {"files.roots": behind.project.dir}) as server:
        server.feed(range(1))
        server.deploy(
            f"{declared(url, OAUTH)}; {EVENTS} CREATE TABLE ice.n.t AS SELECT * FROM events"
        )
        for count in range(1, 6):
            until(lambda count=count: behind.project.count("n.t") >= count)
            gateway.tokens.clear()
            server.feed(range(count, count + 1))
        server.sql(f"{declared(url, OAUTH)}; ALTER PIPELINE p SAVEPOINT s")
        assert len(behind.project.table("n.t").refs()) == 2

        gateway.is_down = True
        server.feed(range(6, 7))
        own, other = server.sql("CREATE TABLE mine AS SELECT 1; SELECT * FROM system.catalogs")
        assert (own["is_available"], other["is_available"]) == (True, False) and "repairs" in other[
            "reason"
        ]
        assert "the catalog is unavailable" in server.refusal("SELECT * FROM ice.n.t", 503)
        assert "lake.public.mine" in [it["name"] for it in server.sql("SHOW TABLES")]
        gateway.is_down = False
        until(lambda: behind.project.count("n.t") >= 7)
        assert behind.project.column("n.t", "id") == list(range(7))
        server.sql("ALTER PIPELINE p DROP SAVEPOINT s")
        assert len(behind.project.table("n.t").refs()) == 1
        gateway.mishaps.append("redirected")
        assert "302" in server.refusal("INSERT INTO ice.n.t VALUES (9, 9)", 422)


@pytest.mark.parametrize("format_version", [2, 3])
def test_a_delete_that_lands_during_a_compaction_holds(project: Project, behind: Served, format_version: int) -> None:  # fmt: skip
    behind.sql(f"CREATE TABLE n.t (id BIGINT) WITH (format_version = {format_version})")
    for first in [0, 3, 6]:
        behind.sql(f"INSERT INTO n.t SELECT * FROM range({first}, {first + 3})")
    behind.sql("DELETE FROM n.t WHERE id = 0")
    gateway = Gateway(behind.url() + "/iceberg")
    gateway.rivals.append(lambda: behind.sql("DELETE FROM n.t WHERE id IN (1, 4)"))
    gateway.rivals.append(lambda: behind.sql("UPDATE n.t SET id = 70 WHERE id = 7"))
    with listening(gateway) as url:
        project.sql(f"{declared(url, OAUTH)}; OPTIMIZE ice.n.t")
    assert gateway.rivals == []
    assert behind.project.column("n.t", "id") == [2, 3, 5, 6, 8, 70]
    assert behind.project.table("n.t").current_snapshot().summary.operation.value == "replace"


def test_a_servers_catalogs_reach_only_its_files(server: Served, behind: Served) -> None:
    behind.sql("CREATE TABLE t AS SELECT 1 AS n")
    server.sql(f"CREATE CONNECTION ice TYPE iceberg WITH (uri = '{behind.url()}/iceberg')")
    for sql in ["SELECT * FROM ice.public.t", f"REGISTER TABLES FROM '{behind.project.dir}'"]:
        assert "outside the server's files" in server.refusal(sql, 403)

    server.sql("CREATE TABLE t (n BIGINT)")
    pq.write_table(pa.table({"n": [1]}), outside := behind.project.dir / "a.parquet")
    server.project.table("public.t").add_files([str(outside)])
    assert "outside the server's files" in server.refusal("SELECT * FROM t", 403)
    metadata = server.project.table("public.t").metadata
    moved = metadata.model_copy(update={"location": str(server.project.dir / ".freshet/files")})
    server.write("a/metadata/1-a.metadata.json", moved.model_dump_json())
    assert "elsewhere" in server.refusal("REGISTER TABLE u FROM 'a'")
    assert "lake.public.t's" in server.refusal(f"REGISTER TABLE u FROM '{metadata.location}'", 409)


def test_vended_credentials_are_renewed(
    bucket: Bucket, tmp_path_factory: pytest.TempPathFactory
) -> None:
    sts = boto3.client("sts", "us-east-1", endpoint_url=bucket.endpoint, aws_access_key_id=KEY_ID, aws_secret_access_key=SECRET)  # fmt: skip
    vended = []

    def vend() -> dict[str, str]:
        keys = sts.assume_role(RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="test")[
            "Credentials"
        ]
        vended.append(keys)
        return {
            "s3.access-key-id": keys["AccessKeyId"],
            "s3.secret-access-key": keys["SecretAccessKey"],
            "s3.session-token": keys["SessionToken"],
            "s3.session-token-expires-at-ms": str(int(time.time() * 1000) + 200),
            "s3.endpoint": bucket.endpoint,
        }

    theirs, ours = (Project(tmp_path_factory.mktemp(it)) for it in ["theirs", "ours"])
    bucket.hold(theirs)
    with serving(theirs) as behind, listening(Gateway(behind.url() + "/iceberg", vend=vend)) as url:
        ours.sql(declared(url, "token = 'fixed-token', vended_credentials = true"))
        work_on(ours, "ice.n.t")
        vended.clear()
        slow = "SELECT max(value), 'x', 0 FROM range(30000000) WHERE value % 3 = 0"
        ours.sql(f"INSERT INTO ice.n.t {slow}")
        assert len(theirs.rows("n.t")) == 4 and len(vended) > 3


@pytest.mark.parametrize(
    ("warehouse", "options"),
    [
        ("gs://b/lake", {"type": "gcs", "bucket": "b", "token": "open-sesame"}),
        ("abfss://b@acme.dfs.core.windows.net/lake", {"type": "azure", "account": "acme", "container": "b", "sas_token": "?sv=1&sig=open-sesame"}),
    ],
    ids=["gcs", "azure"],
)  # fmt: skip
def test_a_warehouse_in_another_cloud(
    project: Project, warehouse: str, options: dict[str, str]
) -> None:
    with listening(blobs := Blobs()) as url:
        project.env = {
            f"FRESHET__CONNECTIONS__B__{k.upper()}": v
            for k, v in (options | {"endpoint": url}).items()
        }
        project.env["FRESHET__LAKE__WAREHOUSE"] = warehouse
        blobs.objects["lake/public/t/data/orphan"] = (b"", 0)
        work_on(project, "t")
        assert all(
            it["file_path"].startswith(warehouse)
            for it in project.sql('SELECT * FROM "t$files"').rows
        )
        copied = "COPY t TO 'x/t.json' WITH (connection = 'b'); CREATE TABLE f WITH (connection = 'b', path = 'x/t.json')"
        assert project.sql(f"{copied}; SELECT count(*) AS n FROM f; DROP TABLE t").rows == [
            {"n": 3}
        ]
        assert list(blobs.objects) == ["x/t.json"]
    assert "sesame" not in project.sql("CREATE TABLE t AS SELECT 1", code=1).err


def test_a_lost_catalog_is_filled_again_from_the_warehouse(project: Project) -> None:
    work_on(project, '"a b"."t/1"')
    project.write("in.json", jsonl([{"id": 1}]))
    script = "CREATE TABLE s (id BIGINT) WITH (path = 'in.json', follow = true); CREATE TABLE copy AS SELECT * FROM s"  # fmt: skip
    project.run(script, "--until-caught-up")
    project.sql("CREATE TABLE torn AS SELECT 1")
    newest = Path(project.table("public.torn").metadata_location.removeprefix("file://"))
    newest.with_name("00001-rival.metadata.json").write_bytes(newest.read_bytes())
    (project.dir / ".freshet/lake/catalog.db").unlink()

    errors = {it["table_name"]: it["error"] for it in project.sql("REGISTER TABLES").rows}
    assert "any of these" in errors.pop("lake.public.torn") and set(errors.values()) == {None}
    assert project.sql('SELECT * FROM "a b"."t/1" ORDER BY id').rows == WORKED
    project.append("in.json", jsonl([{"id": 2}]))
    project.run(script, "--until-caught-up")
    assert project.column("public.copy", "id") == [1, 2]
    project.sql(f"REGISTER TABLE mended FROM '{newest}'")
    assert project.sql("REGISTER TABLES").rows == []
    assert "no Iceberg table" in project.sql("REGISTER TABLES FROM 'nowhere'", code=2).err


def test_two_folders_for_one_name_are_left_to_choose_from(project: Project) -> None:
    project.sql("CREATE TABLE a AS SELECT 1 AS n")
    project.catalog().rename_table("public.a", "public.old")
    project.sql("CREATE TABLE a AS SELECT 2 AS n")
    (project.dir / ".freshet/lake/catalog.db").unlink()
    [row] = project.sql("REGISTER TABLES").rows
    assert row["metadata_location"] is None and row["error"].count("/public/a") == 2


def test_a_connections_options_are_checked(project: Project) -> None:
    for options, cause in [
        ("uri = 'http://catalog.example'", "plain http"),
        ("uri = 'https://a', token = 't', signing_name = 'glue'", "not both"),
        ("uri = 'https://a', scope = 's'", "needs `client_id`"),
        ("uri = 'https://a', user = 'u'", "for a SQL catalog"),
        ("uri = 'postgres://h/db', user = 'u'", "`warehouse`"),
        ("uri = 'postgres://u:p@h/db', user = 'u', warehouse = 'w'", "options of their own"),
    ]:
        assert (
            cause in project.sql(f"CREATE CONNECTION c TYPE iceberg WITH ({options})", code=2).err
        )
