"""What holds for each of the console's pages."""

import re
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import Browser, expect

from browser import CONSOLE, Visit, visiting
from harness import DEADLINE, Project, until
from served import Served, serving
from users import PASSWORD

# Each name, row and error that can have markup has this.
MARKUP = "<img src=x onerror=alert(1)>"
TABLE = f"lake.shop.{MARKUP}"
SET_UP = f"""CREATE STREAM s ("{MARKUP}" VARCHAR, n INT); INSERT INTO s VALUES ('{MARKUP}', 1);
    CREATE MATERIALIZED VIEW v AS SELECT * FROM s; CREATE CONNECTION c TYPE file WITH (root = '{MARKUP}');
    CREATE TABLE lake.shop."{MARKUP}" AS SELECT * FROM s; INSERT INTO lake.shop."{MARKUP}" SELECT * FROM s;
    OPTIMIZE lake.shop."{MARKUP}"; CREATE SECRET word AS 'sesame'; CREATE JOB j AS SELECT '{MARKUP}'::INT;
    CREATE SEMANTIC VIEW m COMMENT '{MARKUP}' TABLES (s) DIMENSIONS (s."{MARKUP}") METRICS (s.total AS sum(n));
    CREATE ACTION a (text VARCHAR) WITH (approval = true) AS INSERT INTO s VALUES ($text, 1); CALL a('{MARKUP}');
    CREATE PIPELINE p AS CREATE TABLE copy AS SELECT * FROM s"""
# With a text that each shows.
PAGES = {
    "/": MARKUP,
    "/sql": MARKUP,
    "/pipelines": "running",
    "/pipelines/p": MARKUP,
    "/pipelines/p/lag": "Lag",
    "/pipelines/p/checkpoints": "Taken",
    "/pipelines/p/rejects": MARKUP,
    "/pipelines/p/logs": "Level",
    "/pipelines/p/versions": "Version 1",
    "/pipelines/p/sql": "CREATE TABLE copy",
    "/connections": "word",
    "/connections/c": MARKUP,
    "/new-connection": "Kafka",
    "/new-connection/postgres": "more options",
    "/streams": "Records",
    "/streams/s": MARKUP,
    "/views": "current",
    "/views/v": MARKUP,
    "/lake": MARKUP,
    f"/lake/{quote(TABLE)}": "Files over time",
    f"/lake/{quote(TABLE)}/rows": "2 rows",
    f"/lake/{quote(TABLE)}/schema": "VARCHAR",
    f"/lake/{quote(TABLE)}/snapshots": "append",
    f"/lake/{quote(TABLE)}/maintenance": "2 → 1",
    "/lineage": MARKUP,
    f"/lineage/{quote(TABLE)}": "Where its columns come from",
    "/definitions": MARKUP,
    "/definitions/semantic-views/m": MARKUP,
    "/definitions/actions/a": "pending",
    "/calls": "Take back",
    "/queries": MARKUP,
    "/queries/QUERY": "TableScan",
    "/jobs": "failed",
    "/jobs/j": MARKUP,
    "/admin/users": "administrators",
    "/admin/grants": "Row filters",
    "/admin/providers": "No identity providers",
    "/admin/audit": MARKUP,
    "/admin/cluster": "on its own",
    "/admin/settings": "api.auth-mode",
    "/nowhere": "There is no such page",
}
CONTROLS = ":is(a[href], button:enabled, input, select, textarea, summary)"
# How many of those in sight the Tab key can't reach.
UNREACHED = f"[...document.querySelectorAll('{CONTROLS}')].filter(it => it.checkVisibility() && (it.tabIndex < 0 || it.closest('[inert]'))).length"


@pytest.mark.parametrize(("scheme", "width"), [("light", 1360), ("dark", 390)])
def test_each_page_has_a_path_passes_axe_and_keeps_markup_as_text(
    chromium: Browser, admin: Served, scheme: str, width: int
) -> None:
    admin.sql(SET_UP)
    admin.produce("s", f'{{"n": "{MARKUP}"}}')
    admin.sql("SELECT n FROM copy")
    query = admin.value("SELECT id FROM system.queries WHERE sql = 'SELECT n FROM copy'")
    admin.until(rows_rejected=1)
    until(lambda: admin.call("GET /jobs/j")["state"] == "failed")
    with visiting(chromium, admin) as visit:
        page = visit.page
        visit.go("/")
        visit.sees("Password")
        assert not visit.violations()
        visit.sign_in("admin")
        page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
        page.set_viewport_size({"width": width, "height": 860})
        for path, text in PAGES.items():
            visit.go(path.replace("QUERY", str(query)))
            visit.sees(text)
            visit.settle()
            visit.faults += [f"{path}: {it}" for it in visit.violations()]
            assert not page.locator("img[src], style, script:not([src])").count(), path
            assert page.evaluate("document.documentElement.scrollWidth") <= width, path
            assert page.evaluate(UNREACHED) == 0, path
            assert not re.search(f"sesame|{PASSWORD}", page.content()), path


def test_it_works_by_keyboard(visit: Visit) -> None:
    page, keys = visit.page, visit.page.keyboard

    def choose(name: str, key: str = "Enter") -> None:
        wanted = page.get_by_role("link", name=name, exact=True).or_(
            page.get_by_role("button", name=name, exact=True)
        )
        expect(wanted.first).to_be_visible()
        for _ in range(80):
            keys.press("Tab")
            if wanted.and_(page.locator(":focus-visible")).count():
                return keys.press(key)
        raise AssertionError(f"the Tab key doesn't reach {name}")

    visit.go("/")
    choose("Start the demo")
    choose("Drop")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert not visit.violations()
    keys.press("Escape")
    expect(visit.find("button", "Drop")).to_be_focused()
    page.go_back()
    choose("SQL")
    choose("Run", "Tab")
    keys.type("SELECT 41 + 1 AS answer ")
    keys.press("Control+Enter")
    choose("CSV", "Tab")
    keys.press("ArrowDown")
    keys.press("Enter")
    expect(page.get_by_role("dialog", name="answer")).to_contain_text("42")


def test_it_recovers_from_a_restart(visit: Visit) -> None:
    server = visit.server
    server.sql("CREATE STREAM s (n INT); INSERT INTO s VALUES (1001)")
    visit.go("/streams/s")
    visit.row("1001")
    server.settings["api.http-port"] = server.ports["api"]
    server.stop()
    visit.sees("The server can't be reached", "1001")
    server.start()
    server.produce("s", '{"n": 1002}')
    visit.sees("The server has restarted")
    visit.row("1002")
    expect(visit.page.get_by_text("can't be reached")).to_have_count(0)


def test_maintenance_mode(visit: Visit) -> None:
    visit.go("/admin")
    visit.page.get_by_label("Search settings").fill("http-port")
    visit.row("api.http-port", "--set")
    visit.press("Enter maintenance mode")
    visit.press("Enter")
    visit.sees("Maintenance mode is on")
    visit.server.refusal("CREATE TABLE t (n INT)", 503)
    visit.press("End maintenance mode")
    expect(visit.page.get_by_text("Maintenance mode is on")).to_have_count(0)


def test_a_server_with_a_key_asks_for_it(chromium: Browser, project: Project) -> None:
    with (
        serving(
            project, {"api.auth-mode": "static-api-key", "api.api-key": "a long enough key"}
        ) as server,
        visiting(chromium, server) as visit,
    ):
        visit.go("/admin")
        visit.fill(Key="another")
        visit.press("Sign in")
        visit.sees("The key is wrong")
        visit.fill(Key="a long enough key")
        visit.press("Sign in")
        visit.row("api.api-key")
        assert "long enough" not in visit.page.content()


def test_all_its_files_are_under_500_kb_and_a_strict_policy(server: Served) -> None:
    paths = ["/pipelines", *(f"/assets/{it.name}" for it in (CONSOLE / "dist").iterdir())]
    responses = [server.http.get(server.url() + it, timeout=DEADLINE) for it in paths]
    assert all(it.ok for it in responses)
    assert sum(int(it.headers["content-length"]) for it in responses) < 500_000
    policy = responses[0].headers["content-security-policy"]
    assert set(re.findall("'[^']+'", policy)) == {"'none'", "'self'"}
    assert policy.startswith("default-src 'none'")


def test_its_types_are_those_of_the_api(server: Served, tmp_path: Path) -> None:
    (spec := tmp_path / "openapi.json").write_text(server.send("GET /openapi.json").text)
    made = subprocess.check_output(
        ["npm", "run", "--silent", "types", "--", spec], cwd=CONSOLE, text=True
    )
    assert made == (CONSOLE / "src/api/schema.d.ts").read_text(), (
        "console/README.md says how to make them anew"
    )
