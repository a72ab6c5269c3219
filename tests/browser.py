"""The console in Chromium. A visit fails on any error of the page's, and on any request that leaves the server."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from harness import DEADLINE
from peers.base import DEBIAN, LIBRARIES
from served import Served
from users import PASSWORD

CONSOLE = Path(__file__).parents[1] / "console"
QUIET = ["background-networking", "component-update", "sync", "quic", "gpu"]


@contextmanager
def launched(folder: Path) -> Iterator[Browser]:
    unpacked = DEBIAN / "usr/lib/chromium/chromium"
    program = unpacked if unpacked.exists() else shutil.which("chromium")
    assert program, "the tests need Chromium"
    fonts = folder / "fonts.conf"
    fonts.write_text(
        f"<fontconfig><dir>{DEBIAN}/usr/share/fonts</dir><cachedir>{folder}</cachedir></fontconfig>"
    )
    libraries = ":".join([LIBRARIES, *map(str, DEBIAN.glob("usr/lib/*-gnu/pulseaudio"))])
    expect.set_options(timeout=DEADLINE * 1000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program,
            args=[f"--disable-{it}" for it in QUIET],
            env=os.environ | {"LD_LIBRARY_PATH": libraries, "FONTCONFIG_FILE": str(fonts)},
        )


@dataclass
class Visit:
    server: Served
    page: Page
    faults: list[str] = field(default_factory=list)

    def go(self, path: str) -> None:
        self.page.goto(self.server.url() + path)

    def find(self, role: str, name: str) -> Locator:
        """In the dialog, if one is open."""
        within = self.page.locator("dialog[open], body:not(:has(dialog[open]))")
        return within.get_by_role(role, name=name, exact=True).first

    def press(self, name: str) -> None:
        asks = self.find("button", name).get_attribute("aria-haspopup")
        self.find("button", name).click()
        if asks:
            expect(self.page.get_by_role("dialog")).to_be_visible()

    def follow(self, name: str) -> None:
        self.find("link", name).click()

    def fill(self, **values: object) -> None:
        for label, value in values.items():
            self.page.get_by_label(label, exact=True).fill(str(value))

    def sees(self, *texts: str) -> None:
        for text in texts:
            expect(self.page.get_by_text(text).filter(visible=True).first).to_be_visible()

    def row(self, *texts: str) -> Locator:
        found = self.page.get_by_role("row")
        for text in texts:
            found = found.filter(has_text=text)
        expect(found.first).to_be_visible()
        return found.first

    def write(self, sql: str) -> None:
        self.find("textbox", "SQL").press("Control+a")
        self.page.keyboard.insert_text(sql)

    def run(self, sql: str) -> None:
        self.write(sql)
        self.press("Run")

    def sign_in(self, user: str) -> None:
        self.fill(User=user, Password=PASSWORD)
        self.press("Sign in")
        expect(self.find("button", "Sign out")).to_be_visible()

    def settle(self) -> None:
        expect(self.page.get_by_role("heading", level=1)).to_be_visible()
        expect(self.page.get_by_label("Loading")).to_have_count(0)

    def violations(self) -> list[str]:
        """Those that axe finds."""
        self.page.evaluate((CONSOLE / "node_modules/axe-core/axe.min.js").read_text())
        found = self.page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")[
            "violations"
        ]
        return [f"{it['id']}: {node['html'][:200]}" for it in found for node in it["nodes"][:2]]


@contextmanager
def visiting(browser: Browser, server: Served, *others: str) -> Iterator[Visit]:
    """`others` are addresses that it may go to as well."""
    with browser.new_context(viewport={"width": 1360, "height": 860}) as context:
        visit = Visit(server, context.new_page())
        page, own = visit.page, (server.url(), "blob:", *others)
        page.set_default_timeout(DEADLINE * 1000)
        page.on("pageerror", lambda it: visit.faults.append(it.stack or it.message))
        page.on("dialog", lambda it: visit.faults.append(f"a script has run: {it.message}"))
        page.on("request", lambda it: it.url.startswith(own) or visit.faults.append(it.url))
        page.on("console", lambda it: "Security Policy" in it.text and visit.faults.append(it.text))
        yield visit
        assert not visit.faults
