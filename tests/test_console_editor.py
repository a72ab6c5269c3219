"""The console's SQL editor, and what becomes of a result."""

import csv
from pathlib import Path

from playwright.sync_api import expect

from browser import Visit
from harness import until
from served import EVENTS


def downloaded(visit: Visit) -> list[list[str]]:
    with visit.page.expect_download() as download:
        visit.press("CSV")
    with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_completion_errors_and_history(visit: Visit) -> None:
    visit.server.sql("CREATE TABLE lake.shop.orders AS SELECT 7 AS quantity")
    visit.go("/sql")
    visit.sees("orders")
    editor, keys = visit.find("textbox", "SQL"), visit.page.keyboard
    editor.press_sequentially("SELECT 1 FROM lake.shop.or")
    visit.page.get_by_role("option", name="orders").click()
    editor.press_sequentially(" WHERE quan")
    visit.page.get_by_role("option", name="quantity").click()
    expect(editor).to_have_text("SELECT 1 FROM lake.shop.orders WHERE quantity")

    visit.write("SELECT 1;\nSELECT '🌊', quantiy FROM lake.shop.orders")
    keys.press("Control+Enter")
    expect(visit.page.locator(".cm-lintRange-error")).to_have_text("quantiy")
    visit.run("CREATE SECRET word AS 'sesame'")
    visit.sees("Done")
    assert "sesame" not in str(visit.page.context.storage_state())
    visit.page.reload()
    visit.press("History")
    visit.row("quantiy").get_by_role("button").click()
    expect(editor).to_contain_text("quantiy")


def test_cancelling_ends_the_query_on_the_server(visit: Visit) -> None:
    def states() -> list[object]:
        return [it["state"] for it in visit.server.sql("SHOW QUERIES") if "max(" in str(it["sql"])]

    visit.go("/sql")
    visit.run("SELECT max(value % 7) FROM range(100000000000000)")
    until(lambda: states() == ["running"])
    visit.press("Cancel")
    visit.sees("Cancelled")
    until(lambda: states() == ["cancelled"])


def test_a_hundred_thousand_rows(visit: Visit) -> None:
    visit.go("/sql")
    visit.run("SELECT value AS n, 'row ' || value AS name FROM range(150000) ORDER BY 1")
    visit.sees("100,000 rows", "the first 100,000 of more")
    visit.page.locator(".grid").press("End")
    visit.row("row 99999")
    assert visit.page.get_by_role("row").count() < 100
    assert len(downloaded(visit)) == 100_001
    visit.press("Chart")
    expect(visit.find("img", "n by name")).to_be_visible()


def test_numbers_are_exact_and_formulas_stay_text(visit: Visit) -> None:
    numbers = [
        "9007199254740993",
        "-9223372036854775807",
        "12345678901234567890.1234567890",
        "1.50",
    ]
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", " =1", "=1\n+1"]
    values = [
        *numbers[:2],
        f"'{numbers[2]}'::DECIMAL(38, 10)",
        "1.50::DECIMAL(5, 2)",
        *(f"'{it}'" for it in formulas),
    ]
    visit.go("/sql")
    visit.run("SELECT " + ", ".join(f'{it} AS "=c{nth}"' for nth, it in enumerate(values)))
    expect(visit.row(numbers[0]).get_by_role("cell")).to_contain_text(numbers)
    header, row = downloaded(visit)
    assert header[0] == "'=c0"
    assert row == [*numbers, *(f"'{it}" for it in formulas)]


def test_a_streaming_query_is_previewed_live(visit: Visit) -> None:
    server = visit.server
    server.feed(range(10))
    visit.go("/sql")
    visit.write(f"{EVENTS} SELECT count(*) + 7000 AS events FROM events")
    visit.press("Live")
    visit.row("7010")
    server.feed(range(10, 15))
    visit.row("7015")
    visit.sees("1 row")
    visit.press("Stop")
    until(lambda: all(it["state"] != "running" for it in server.sql("SHOW QUERIES")[:-1]))
    assert not server.sql("SHOW PIPELINES")
