"""Independent readers of a view: of its events, of its syncs, and of its archive."""

import gzip
import json
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gateway import Reply, Request, as_json
from harness import Row, apply_changes, until
from served import Served

SALES = "CREATE STREAM sales (id BIGINT PRIMARY KEY, customer VARCHAR, amount INT);"
SPEND = "SELECT customer, sum(amount) AS total FROM sales GROUP BY customer"


def bag(rows: Iterable[Row]) -> Counter[str]:
    return Counter(map(json.dumps, rows))


def rows(server: Served, view: str, query: str = "") -> list[Row]:
    return list(server.call(f"GET /views/{view}/rows?{query}")["rows"])


def sell(server: Served, *sales: tuple[int, str | None, int]) -> str:
    """Gives the parameter with which a read waits for them."""
    body = json.dumps([dict(zip(["id", "customer", "amount"], it, strict=True)) for it in sales])
    return f"after=sales/0:{server.produce('sales', body)['offsets'][0]['last']}"


def status(server: Served, view: str, **wanted: object) -> Row:
    """Waits for these values."""
    seen: Row = {}
    try:
        until(
            lambda: seen.update(server.call(f"GET /views/{view}")) or wanted.items() <= seen.items()
        )
    except AssertionError as error:
        raise AssertionError(f"wanted {wanted}, but the status is {seen}") from error
    return seen


@dataclass
class Event:
    name: str
    id: str | None
    data: Row


@contextmanager
def following(
    server: Served, path: str, last: str | None = None, beats: bool = False
) -> Iterator[Iterator[Event]]:
    def events(lines: Iterable[bytes]) -> Iterator[Event]:
        fields: dict[str, str] = {}
        for line in lines:
            if line.strip():
                name, _, value = line.decode().rstrip("\n").partition(":")
                fields[name] = value.removeprefix(" ")
                continue
            if "event" in fields and (beats or fields["event"] != "heartbeat"):
                yield Event(fields["event"], fields.get("id"), json.loads(fields["data"]))
            fields = {}

    view, _, query = path.partition("?")
    with server.send(
        f"GET /views/{view}/changes?{query}", stream=True, headers={"Last-Event-ID": last}
    ) as response:
        assert response.ok, response.text
        yield events(iter(response.raw._fp.readline, b""))


@dataclass
class Copy:
    """A subscriber's rows."""

    rows: Counter[str] = field(default_factory=Counter)
    position: str | None = None
    snapshots: int = 0
    coming: Counter[str] | None = None

    def take(self, name: str, position: str | None, data: Row) -> None:
        if data.get("first"):
            self.coming = Counter()
        if name == "ready" and self.coming is not None:
            self.rows, self.coming, self.snapshots = self.coming, None, self.snapshots + 1
        apply_changes(self.rows if self.coming is None else self.coming, data.get("rows", []))
        self.position = position or self.position

    def follow(self, events: Iterator[Event], is_done: Callable[[Event], object]) -> None:
        for event in events:
            self.take(event.name, event.id, event.data)
            if is_done(event):
                return
        raise AssertionError("the events have ended")


@dataclass
class Receiver:
    """The other end of a sync, as the docs describe it. It fails at random, before and after it has taken a request."""

    failures: float = 0
    check: Callable[[Counter[str]], object] = len
    refuses: Callable[[Row], bool] = lambda _: False
    rows: Counter[str] = field(default_factory=Counter)
    open: Counter[str] = field(default_factory=Counter)
    last: str = ""
    baselines: int = 0
    mistakes: list[Exception] = field(default_factory=list)
    dice: random.Random = field(default_factory=lambda: random.Random(1))
    lock: threading.Lock = field(default_factory=threading.Lock)

    def answer(self, request: Request) -> Reply:
        changes = json.loads(request.body)["changes"]
        with self.lock:
            if self.dice.random() < self.failures:
                return as_json(503, {})
            if any(self.refuses(it["row"]) for it in changes if "row" in it):
                return as_json(422, {"error": "not this one"})
            try:
                for change in (it for it in changes if it["id"] > self.last):
                    self.take(change)
            except AssertionError as error:
                self.mistakes.append(error)
            return as_json(500 if self.dice.random() < self.failures else 200, {})

    def take(self, change: Row) -> None:
        self.last = change["id"]
        if change["op"] == "baseline":
            self.open, self.baselines = Counter(), self.baselines + 1
        elif change["op"] == "commit":
            self.rows = self.open.copy()
            self.check(self.rows)
        else:
            apply_changes(self.open, [change["row"] | {"_op": change["op"]}])


def archived(folder: Path) -> Iterator[tuple[Row, Counter[str]]]:
    """Each entry of an archive, with the rows that it leads to."""
    held: Counter[str] = Counter()
    for entry in json.loads((folder / "manifest.json").read_text())["entries"]:
        held = Counter() if entry["kind"] == "snapshot" else held.copy()
        for file in entry["files"]:
            apply_changes(
                held,
                map(json.loads, gzip.decompress((folder / file["name"]).read_bytes()).splitlines()),
            )
        yield entry, held
