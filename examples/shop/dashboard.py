"""Shows the shop's live views in a terminal, and draws them anew when they change.

It needs Freshet's Python client, and the server in `$FRESHET_URL`. With `--once`, it prints them and ends.
"""

import os
import sys
import threading
from contextlib import ExitStack, suppress
from operator import itemgetter

import freshet

# A view keeps no order, so each has the column to sort by, and whether the greatest come first.
PANELS = {"revenue": ("day", True), "best_sellers": ("units", True), "low_stock": ("stock", False)}
CLEAR = "\033[H\033[J" if sys.stdout.isatty() else ""


def panel(name: str, view: freshet.View) -> str:
    column, descending = PANELS[name]
    rows = sorted(view.rows(), key=lambda row: tuple(row.values()))
    rows.sort(key=itemgetter(column), reverse=descending)
    title = name.replace("_", " ").capitalize() + (" (stale)" if view.stale else "")
    return "\n".join([title, *("  {:<12}{:>8}".format(*row.values()) for row in rows)])


def main() -> None:
    client = freshet.Client(os.environ["FRESHET_URL"])
    changed = threading.Event()
    with ExitStack() as stack:
        views = {
            name: stack.enter_context(client.view(name, on_change=lambda _: changed.set()))
            for name in PANELS
        }
        for view in views.values():
            view.ready(timeout=30)
        shown = ""
        while True:
            changed.clear()
            screen = "\n".join(panel(name, view) for name, view in views.items())
            if screen != shown:
                print(CLEAR + screen, flush=True)
                shown = screen
            if "--once" in sys.argv:
                return
            changed.wait(1)  # A view goes stale without a change, so look each second too.


with suppress(KeyboardInterrupt):
    main()
