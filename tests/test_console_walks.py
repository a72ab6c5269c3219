"""What people come to the console for, from the first click to the last."""

import re

import pytest
from playwright.sync_api import Browser, expect

import postgres
from browser import Visit, visiting
from harness import until
from peers.base import PASSWORD, Start
from peers.identity import Oidc
from postgres import Database, on_18
from served import EVENTS, Served
from users import member

WINDOWS = "tumble(t, at, INTERVAL '1 minute')"


def test_the_demo(visit: Visit) -> None:
    visit.go("/")
    visit.press("Start the demo")
    visit.row("North")
    # The generator's rate, on the edge that leaves it.
    visit.page.get_by_role("button", name=re.compile(r"^[1-9]\S*s from Read")).click()
    visit.sees("Latest rows from orders", "placed_at")
    visit.follow("Checkpoints")
    visit.row("just now")
    visit.follow("Lag")
    expect(visit.find("img", "Lag over time")).to_be_visible()
    visit.follow("Lake")
    visit.follow("lake.demo.sales")
    visit.follow("Rows")
    visit.row("West")


@on_18
def test_from_a_new_connection_to_a_mirrored_table(visit: Visit, db: Database) -> None:
    db.sql(
        "CREATE TABLE people (id INT PRIMARY KEY, name TEXT); INSERT INTO people VALUES (1, 'ann')"
    )
    visit.go("/")
    visit.follow("Connect your data")
    visit.page.get_by_role("link", name="Postgres").click()
    visit.fill(Name="shop", host="127.0.0.1", port=db.server.port, user=db.name, password="wrong")
    visit.press("Test")
    expect(visit.page.get_by_role("alert")).to_contain_text("password")
    visit.fill(password=postgres.PASSWORD)
    visit.press("Test")
    visit.sees("It works")
    assert "shop" not in str(visit.server.sql("SHOW CONNECTIONS"))
    visit.press("Create")
    visit.row("public.people").get_by_role("button", name="Sample").click()
    visit.row("ann")
    visit.sees("CREATE CONNECTION")
    assert postgres.PASSWORD not in visit.page.content() + str(visit.page.context.storage_state())

    visit.press("Mirror into the lake")
    visit.press("Start mirroring")
    visit.row("lake.shop.people", "following")
    db.sql("INSERT INTO people VALUES (2, 'bo')")
    until(lambda: visit.server.value("SELECT count(*) FROM lake.shop.people") == 2)
    visit.follow("lake.shop.people")
    visit.follow("Rows")
    visit.row("bo")
    assert postgres.PASSWORD not in str(visit.server.sql("SELECT * FROM system.queries"))


def test_finding_and_replaying_a_reject(visit: Visit) -> None:
    server = visit.server
    server.write("events/a.json", '{"id": 1, "n": 1}\n{"id": 2, "n": "two"}\n')
    server.deploy(f"{EVENTS} CREATE TABLE copy AS SELECT * FROM events")
    server.until(rows_rejected=1)
    visit.go("/")
    visit.row("rejected 1 record").get_by_role("link").click()
    visit.row("a.json", "two").get_by_role("button", name="Replay").click()
    visit.fill(Record='{"id": 2, "n": 2}')
    visit.press("Replay")
    expect(visit.page.get_by_role("dialog")).to_have_count(0)
    until(lambda: server.value("SELECT sum(n) FROM copy") == 3)


def test_finding_why_a_window_is_stuck(visit: Visit) -> None:
    server = visit.server
    server.write("t/fast.json", '{"at": "2026-01-01T10:00:10"}\n{"at": "2026-01-01T10:30:00"}\n')
    server.write("t/slow.json", '{"at": "2026-01-01T10:00:20"}\n')
    server.deploy("""CREATE TABLE t (at TIMESTAMP, WATERMARK FOR at AS at - INTERVAL '1 second')
        WITH (path = 't/*.json', follow = true, idle_timeout = '1h');
        CREATE TABLE counts AS SELECT window_start, count(*) AS n FROM tumble(t, at, INTERVAL '1 minute')
        GROUP BY window_start, window_end""")
    visit.go("/pipelines/p")
    visit.sees("slow.json of t holds the watermark back", "30 min before")
    visit.row("slow.json", "sets the watermark", "10:00:20")
    server.write("t/slow.json", '{"at": "2026-01-01T10:30:00"}\n', "a")
    visit.row("10:00:00", "2")
    expect(visit.page.get_by_text("holds the watermark back")).to_have_count(0)


@pytest.mark.parametrize(
    ("query", "said"),
    [
        (
            f"SELECT count(*) AS c FROM {WINDOWS} WHERE n > 9 GROUP BY window_start, window_end",
            "No row has got past Filter",
        ),
        (
            f"SELECT count(*) AS c FROM {WINDOWS} GROUP BY window_start, window_end",
            "that is at 2026-01-01 10:00:09",
        ),
        (
            "SELECT a.n FROM t a JOIN t b ON a.n = b.n + 1 AND a.at BETWEEN b.at AND b.at + INTERVAL '1 minute'",
            "No row has got past Join",
        ),
        ("SELECT 1 / (n - 1) AS n FROM t", "Every record has been rejected"),
        ("SELECT n FROM t", "It is caught up"),
    ],
)
def test_why_no_output_comes(visit: Visit, query: str, said: str) -> None:
    visit.server.write("t/a.json", '{"at": "2026-01-01T10:00:10", "n": 1}\n')
    visit.server.deploy(f"""CREATE TABLE t (at TIMESTAMP, n INT, WATERMARK FOR at AS at - INTERVAL '1 second')
        WITH (path = 't/*.json', follow = true); CREATE TABLE out AS {query}""")
    visit.go("/pipelines/p")
    visit.sees(said)


def test_steering_a_pipeline(visit: Visit) -> None:
    server = visit.server
    server.feed(range(10))
    visit.go("/sql")
    visit.write(f"{EVENTS}\nSELECT id, n FROM events WHERE n > 99")
    visit.press("Create pipeline")
    visit.fill(Name="p")
    visit.press("Create and start")
    visit.sees("No row has got past")

    visit.page.get_by_label("Parts of this page").get_by_role("link", name="SQL").click()
    visit.sees("n > 99")
    visit.write(f"{EVENTS} CREATE TABLE lake.public.p AS SELECT id, n FROM events WHERE n > 4")
    visit.press("Deploy and start over")
    visit.press("Deploy and start over")
    server.until(version=2, rows_written=5)
    visit.sees("Deployed")
    visit.press("Rescale")
    visit.fill(Workers=3)
    visit.press("Rescale")
    server.until(parallelism=3, state="running")
    expect(visit.page.get_by_role("dialog")).to_have_count(0)
    visit.follow("Versions")
    visit.press("Roll back")
    visit.press("Roll back")
    server.until(version=1, state="running")
    expect(visit.page.get_by_role("dialog")).to_have_count(0)
    assert server.value("SELECT count(*) FROM p") == 0
    visit.press("Stop")
    server.until(state="stopped")
    visit.press("Start")
    server.until(state="running")


def test_streams_and_views_are_live(visit: Visit) -> None:
    server = visit.server
    server.sql(
        "CREATE STREAM s (url VARCHAR); CREATE MATERIALIZED VIEW v AS SELECT url, count(*) AS n FROM s GROUP BY url"
    )
    visit.go("/streams/s")
    visit.sees("Waiting for records")
    server.produce("s", '{"url": "/first", "twice": 1, "twice": 2}')
    visit.row("/first")
    visit.follow("Views")
    visit.follow("v")
    visit.row("/first")
    server.produce("s", '{"url": "/second"}')
    visit.row("/second")


def test_a_restricted_users_visit(chromium: Browser, admin: Served) -> None:
    admin.sql("""CREATE TABLE lake.crm.people AS SELECT * FROM (VALUES ('ann', 'eu', '4111'), ('bo', 'us', '5500')) t(name, region, card);
        CREATE TABLE lake.hr.salaries AS SELECT 1 AS n; CREATE STREAM s (n INT);
        CREATE PIPELINE payroll AS CREATE TABLE lake.hr.copy AS SELECT * FROM s""")
    member(admin, "analyst")
    admin.sql("""CREATE POLICY eu ON lake.crm.people TO analyst USING (region = 'eu');
        CREATE MASK hide ON lake.crm.people (card) TO analyst USING ('***')""")
    with visiting(chromium, admin) as visit:
        visit.go("/admin/grants")
        visit.sign_in("admin")
        visit.press("Add")
        visit.fill(Named="lake.crm.*")
        visit.page.get_by_label("To", exact=True).select_option("analyst")
        visit.press("Add")
        visit.row("analyst", "SELECT")
        visit.press("Sign out")

        visit.fill(User="analyst", Password="not the one")
        visit.press("Sign in")
        expect(visit.page.get_by_role("alert")).to_contain_text("wrong")
        visit.sign_in("analyst")
        visit.sees("There is no pipeline that you may watch")
        for page in ["/lake", "/streams", "/lineage", "/queries", "/pipelines", "/admin", "/sql"]:
            visit.go(page)
            visit.settle()
            assert not re.search("salaries|payroll|4111|Start the demo", visit.page.content()), page
        visit.press("people")
        visit.press("Run")
        visit.row("ann", "***")
        visit.sees("1 row")
        visit.run("SELECT * FROM lake.hr.salaries")
        visit.sees("You have no access to this")
        admin.sql("""DROP POLICY eu ON lake.crm.people; DROP MASK hide ON lake.crm.people;
            GRANT MONITOR, DROP ON PIPELINE payroll TO analyst""")
        visit.go("/pipelines/payroll")
        expect(
            visit.page.get_by_role("main").get_by_role("button", name=re.compile("^(Stop|Drop)$"))
        ).to_have_text(["Drop"])
        visit.go("/admin/audit")
        visit.sees("You have no access to this")
        admin.sql("ALTER USER analyst DISABLE")
        expect(visit.find("heading", "Sign in")).to_be_visible()
        visit.sign_in("admin")
        until(lambda: "salaries" not in str(visit.page.context.storage_state()), "no drafts")


def test_single_sign_on(chromium: Browser, admin: Served, start: Start) -> None:
    oidc = start(
        type("Oidc", (Oidc,), {"callback": f"{admin.url()}/api/v1/auth/sso/corp/callback"})
    )
    admin.sql("CREATE GROUP analysts")
    with visiting(chromium, admin, oidc.issuer, "https://fonts.") as visit:
        # The provider's own pages ask for a font from outside.
        visit.page.route("https://**", lambda it: it.abort())
        visit.go("/admin/providers")
        visit.sign_in("admin")
        visit.press("Add a provider")
        visit.fill(
            Name="corp",
            issuer=oidc.issuer,
            client_id="freshet",
            client_secret=PASSWORD,
            base_url=admin.url(),
        )
        visit.press("Create")
        visit.sees("Its redirect URI")
        assert PASSWORD not in visit.page.content()
        visit.press("Sign out")
        expect(visit.find("heading", "Sign in")).to_be_visible()

        visit.go("/sign-in#mark=planted&token=another")
        visit.sees("didn't begin in this tab")
        visit.go("/lake")
        visit.press("Continue with corp")
        visit.page.locator("[name=login]").fill("ann")
        visit.page.locator("[name=password]").fill("any")
        visit.press("Sign-in")
        visit.press("Continue")
        expect(visit.find("heading", "Lake")).to_be_visible()
        expect(visit.page.get_by_role("banner")).to_contain_text("ann")
