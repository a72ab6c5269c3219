"""A local copy of a view, and the thread that keeps it current."""

import http.client
import logging
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlencode

from freshet.archive import Fetch, load
from freshet.rows import Change, Row, Rows
from freshet.wire import FreshetError, Server, UnreachableError, delay, parse, problem, reaching

log = logging.getLogger("freshet")


def events(response: http.client.HTTPResponse) -> Iterator[tuple[bytes, bytes]]:
    """Each with its name. The server writes each field on one line."""
    fields: dict[bytes, bytes] = {}
    with closing(response), reaching():
        while line := response.readline():
            if line == b"\n":
                yield fields.pop(b"event", b""), fields.pop(b"data", b"")
            else:
                name, _, value = line.rstrip(b"\n").partition(b": ")
                fields[name] = value
    raise UnreachableError("the server has closed the connection")


class View:
    """Made by `Client.view`. Any thread may read it, and must not change its rows."""

    def __init__(
        self,
        server: Server,
        name: str,
        indexes: Sequence[Sequence[str]],
        conditions: list[tuple[str, str]],
        on_change: Callable[[list[Change]], object] | None,
        archive: str | PathLike[str] | Fetch | None,
        silence_timeout: float,
    ) -> None:
        #: True unless it is connected to a view that is current.
        self.stale = True
        #: Why it isn't connected.
        self.error: Exception | None = None
        self._server, self._indexes, self._on_change = server, indexes, on_change
        self._name = name
        self._path = f"views/{quote(name, safe='')}/changes?{urlencode(conditions)}"
        self._connection = server.connection(silence_timeout)
        self._rows: Rows | None = None
        self._lock, self._settled, self._closed = (
            threading.RLock(),
            threading.Event(),
            threading.Event(),
        )
        self._thread = threading.Thread(
            target=self._run, args=[archive], name=f"freshet {name}", daemon=True
        )
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops following. The rows stay."""
        self._closed.set()
        if open_socket := self._connection.sock:
            with suppress(OSError):
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)

    def ready(self, timeout: float | None = None) -> Self:
        """Waits until it has its first rows. It raises if it never will, or has none in time."""
        if not self._settled.wait(timeout):
            raise TimeoutError(f"the copy is not ready: {self.error or 'it is loading'}")
        self._ready_rows()
        return self

    def _ready_rows(self) -> Rows:
        if self._rows is None:
            raise self.error or FreshetError("the copy is not ready", help="call `ready` first")
        return self._rows

    def frozen(self) -> AbstractContextManager[object]:
        """Within this, all reads see the same position. Changes wait meanwhile."""
        return self._lock

    @property
    def position(self) -> str | None:
        with self._lock:
            return self._rows.position if self._rows else None

    def __len__(self) -> int:
        with self._lock:
            return self._ready_rows().count

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows())

    def rows(self) -> list[Row]:
        with self._lock:
            return list(self._ready_rows())

    def find(self, /, **values: object) -> list[Row]:
        """The rows that have these values, in the columns of the view's key or of one index."""
        with self._lock:
            return self._ready_rows().find(values) if values else self.rows()

    def get(self, /, **values: object) -> Row | None:
        return next(iter(self.find(**values)), None)

    def _run(self, archive: str | PathLike[str] | Fetch | None) -> None:
        try:
            if archive:
                self._replace(
                    load(
                        archive if callable(archive) else lambda it: Path(archive, it).read_bytes(),
                        self._name,
                        self._indexes,
                    )
                )
            self._follow()
        except Exception as error:
            self.error = error
            if self._rows:
                log.exception("a copy of a view has stopped")
        finally:
            self.stale = True
            self._settled.set()

    def _follow(self) -> None:
        failures = 0
        while not self._closed.is_set():
            try:
                with closing(self._connection):
                    self._listen()
            except FreshetError as error:
                if not error.may_pass:
                    raise
                failures = 0 if self.error is None else failures + 1
                self.stale, self.error = True, None if self._closed.is_set() else error
            self._closed.wait(delay(failures))

    def _listen(self) -> None:
        headers = {"last-event-id": position} if (position := self.position) else {}
        coming: Rows | None = None
        for name, text in events(self._server.send(self._connection, self._path, headers)):
            if self._closed.is_set():
                return
            if name == b"error":
                raise problem(text)
            if name in (b"snapshot", b"ready", b"changes", b"heartbeat"):
                coming = self._take(name, parse(text), coming)

    def _take(self, name: bytes, data: dict[str, Any], coming: Rows | None) -> Rows | None:
        """`coming` is the snapshot so far, if one is coming."""
        if data.get("first"):
            coming = Rows(data["columns"], data["key"], self._indexes)
        if coming and name == b"snapshot":
            coming.apply(data["rows"])
            return coming
        if coming:
            coming.position, self.stale = data["position"], data["stale"]
            self._replace(coming)
        elif self._rows and data["position"]:
            with self._lock:
                changes, self._rows.position = (
                    self._rows.apply(data.get("rows", [])),
                    data["position"],
                )
            self._tell(changes)
        if "stale" in data:
            self.stale, self.error = data["stale"], None
        return None

    def _replace(self, rows: Rows) -> None:
        changes = rows.since(self._rows) if self._on_change else []
        with self._lock:
            self._rows = rows
        self._tell(changes)
        self._settled.set()

    def _tell(self, changes: list[Change]) -> None:
        if changes and self._on_change:
            try:
                self._on_change(changes)
            except Exception:
                log.exception("`on_change` has failed")
