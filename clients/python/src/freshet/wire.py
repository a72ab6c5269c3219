"""Requests to a server, and its errors."""

import http.client
import json
import random
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any
from urllib.parse import SplitResult


class FreshetError(Exception):
    """`status` is the HTTP status, if the server answered, and `help` the likely fix."""

    def __init__(self, detail: str, status: int | None = None, help: str | None = None) -> None:
        super().__init__(f"{detail}; {help}" if help else detail)
        self.detail, self.status, self.help = detail, status, help

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (408, 429, 502, 503, 504) or isinstance(self, UnreachableError)


class UnreachableError(FreshetError):
    pass


def parse(text: str | bytes) -> Any:  # noqa: ANN401
    return json.loads(text, parse_float=Decimal)


def problem(text: bytes, status: int | None = None) -> FreshetError:
    try:
        said = json.loads(text)
        return FreshetError(said["detail"], said["status"], said.get("help"))
    except (ValueError, LookupError, TypeError):
        return FreshetError(f"the server answered {status}", status)


def delay(failures: int) -> float:
    return min(0.1 * 2.0 ** min(failures, 8), 5) * random.uniform(1, 2)


@contextmanager
def reaching() -> Iterator[None]:
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise FreshetError(str(error)) from error
    except (OSError, http.client.HTTPException) as error:
        raise UnreachableError(f"could not reach the server: {error}") from error


@dataclass(frozen=True)
class Server:
    url: SplitResult
    token: str | None = field(repr=False)
    context: ssl.SSLContext | None

    def connection(self, timeout: float | None) -> http.client.HTTPConnection:
        if self.url.scheme == "http":
            return http.client.HTTPConnection(self.url.netloc, timeout=timeout)
        return http.client.HTTPSConnection(self.url.netloc, timeout=timeout, context=self.context)

    def send(
        self,
        connection: http.client.HTTPConnection,
        path: str,
        headers: dict[str, str],
        body: bytes | None = None,
    ) -> http.client.HTTPResponse:
        key = {"authorization": f"Bearer {self.token}"} if self.token else {}
        with reaching():
            connection.request(
                "GET" if body is None else "POST",
                f"{self.url.path.rstrip('/')}/api/v1/{path}",
                body,
                headers | key,
            )
            response = connection.getresponse()
            if response.status != 200:
                raise problem(response.read(), response.status)
        return response
