"""Compares a system with its model. PyIceberg reads the lake."""

import json
from collections import Counter
from collections.abc import Callable

import pyarrow as pa

from whole.clients import FULL_DISK
from whole.model import PARTITIONS, Rows
from whole.system import PIPELINES, System


def as_rows(table: pa.Table) -> Rows:
    return list(zip(*(it.to_pylist() for it in table.columns), strict=True))


def lake(system: System, name: str) -> Rows:
    return as_rows(system.project.table(name).scan().to_arrow())


def query(system: System, sql: str) -> Rows:
    with system.server.flight() as connection, connection.cursor() as cursor:
        return as_rows(cursor.execute(sql).fetch_arrow_table())


def until_equal(system: System, name: str, read: Callable[[], Rows], rows: Rows) -> None:
    wanted, found = Counter(rows), Counter[object]()

    def is_equal() -> bool:
        nonlocal found
        found = Counter(read())
        return found == wanted

    try:
        system.until(is_equal, f"{name} to equal the model")
    except AssertionError as error:
        for verb, these in ("lacks", wanted - found), ("has besides", found - wanted):
            error.add_note(f"{name} {verb} {these.total()} rows: {list(these)[:5]}")
        raise


def check_in_passing(system: System) -> None:
    """What holds at any moment, however far behind a table is."""
    model = system.model
    model.bank.transaction_of("accounts", lake(system, "shop.accounts"))
    windows = lake(system, "public.seconds")
    for writer, events in model.events.items():
        own = sorted((start, tuple(sums)) for start, whose, *sums in windows if whose == writer)
        assert own == list(events.windows.items())[: len(own)], f"the windows of {writer}: {own}"
    keys = Counter((writer, account) for writer, _, account, *_ in lake(system, "public.latest"))
    assert keys.total() == len(keys), f"latest has a key twice: {keys.most_common(5)}"


def check_exactly(system: System) -> None:
    """Rests the writers, until every result is the model's. Maintenance goes on."""
    model, server = system.model, system.server
    with system.at_rest():
        ends = [
            (it, own.count // 2) for own in model.events.values() for it in PARTITIONS[own.writer]
        ]
        sql = "SELECT partition, end_offset FROM system.stream_partitions WHERE stream = 'events'"
        assert sorted(found := query(system, sql)) == ends, f"the stream ends at {found}: {ends}"
        if not model.is_bounded:
            sql = 'SELECT _partition, _offset, writer, n, account, amount, at FROM "events$records"'
            until_equal(system, "events", lambda: query(system, sql), model.records())
        for name, rows in model.tables().items():
            until_equal(system, name, lambda name=name: lake(system, name), rows)
        books = model.bank.books()
        until_equal(system, "books", lambda: query(system, "SELECT * FROM books"), books)
        for subscriber in system.subscribers:
            until_equal(system, "a subscriber", subscriber.rows.copy, books)
    assert system.project.count("freshet.rejects") == 0, system.project.rejects()
    for name in PIPELINES:
        server.until(name, state="running")
    # A new copy would mend a mirror that had lost its place, and so hide that.
    copies = [it["copies"] for it in server.sql("SHOW TABLES OF PIPELINE mirror")]
    assert set(copies) == {1}, f"the mirror's tables were copied {copies} times"


def check_logs(system: System) -> None:
    """Of all the server's lives. It prints the errors that were overcome, but for those that name a fault."""
    others, known = Counter[str](), (*FULL_DISK, "closed the connection", "Connection reset")
    for log in system.project.dir.glob(".*.log"):
        text = log.read_text()
        assert "bug in Freshet" not in text and "panicked" not in text, f"see {log}"
        for line in map(json.loads, text.split("\n")[:-1]):
            if "error" in line and not any(it in line["error"] for it in known):
                others[f"{line['message']}: {line['error']}"] += 1
    for error, count in others.most_common(20):
        print(f"{count} times: {error}")
