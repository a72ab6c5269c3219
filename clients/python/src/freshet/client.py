"""SQL, streams, and the way to views."""

import json
import ssl
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import date
from datetime import time as time_of_day
from decimal import Decimal
from os import PathLike
from typing import Any
from urllib.parse import quote, urlsplit

from freshet.archive import Fetch
from freshet.rows import Change, Row, typed
from freshet.view import View
from freshet.wire import FreshetError, Server, delay, parse, reaching

PUBLISH_ATTEMPTS = 10
PUBLISH_TIMEOUT = 60


def spelled(value: object) -> str:
    """What JSON has no form for, as the text that Freshet reads it from."""
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, Decimal | date | time_of_day | uuid.UUID):
        return str(value)
    raise TypeError(f"a {type(value).__name__} can't be sent")


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value) if isinstance(value, int | float) else spelled(value)


class Client:
    """`url` is like `http://127.0.0.1:8000`, and `token` is the server's key. Threads may share it."""

    def __init__(
        self, url: str, token: str | None = None, ssl_context: ssl.SSLContext | None = None
    ) -> None:
        self._server = Server(urlsplit(url), token, ssl_context)
        if self._server.url.scheme not in ("http", "https") or not self._server.url.hostname:
            raise FreshetError("the server's URL must be like http://127.0.0.1:8000")

    def _post(self, path: str, body: object, headers: dict[str, str], timeout: float | None) -> Any:  # noqa: ANN401
        data = json.dumps(body, default=spelled, allow_nan=False).encode()
        with closing(self._server.connection(timeout)) as connection, reaching():
            return parse(
                self._server.send(
                    connection, path, {"content-type": "application/json"} | headers, data
                ).read()
            )

    def sql(self, sql: str, *params: object) -> list[Row]:
        """Runs SQL, with values for `$1` and so on. It is not sent again if it fails."""
        answer = self._post("sql", {"sql": sql, "params": params}, {}, None)
        return typed(answer["rows"], answer["columns"])

    def publish(self, stream: str, records: Iterable[Mapping[str, object]]) -> dict[str, Any]:
        """Stores records, all or none. It tries again for about half a minute, and never stores them twice."""
        path, rows = f"streams/{quote(stream, safe='')}/records", [dict(it) for it in records]
        headers, failures = {"idempotency-key": str(uuid.uuid4())}, 0
        while True:
            try:
                return dict(self._post(path, rows, headers, PUBLISH_TIMEOUT))
            except FreshetError as error:
                failures += 1
                if not error.may_pass or failures == PUBLISH_ATTEMPTS:
                    raise
            time.sleep(delay(failures - 1))

    def view(
        self,
        name: str,
        *,
        indexes: Iterable[str | Sequence[str]] = (),
        where: Mapping[str, object] | None = None,
        on_change: Callable[[list[Change]], object] | None = None,
        archive: str | PathLike[str] | Fetch | None = None,
        silence_timeout: float = 30,
    ) -> View:
        """Starts a local copy of a materialized view. The README explains each argument."""
        if where and archive:
            raise FreshetError("a copy that has a filter can't begin with an archive")
        wanted = {
            key: value if isinstance(value, list | tuple) else [value]
            for key, value in (where or {}).items()
        }
        for key, values in wanted.items():
            if not values or None in values:
                raise FreshetError(
                    f"the condition on {key} needs a value",
                    help=f'for NULL, write "{key}.is": "null"',
                )
        pairs = [(key, as_text(it)) for key, values in wanted.items() for it in values]
        columns = [[it] if isinstance(it, str) else it for it in indexes]
        return View(self._server, name, columns, pairs, on_change, archive, silence_timeout)
