"""Stand-ins for services that can't be had here, written from their specifications.

`Gateway` is what a hosted REST catalog has in front of it: OAuth2 or SigV4, a prefix, pages and vended
credentials. The catalog behind it is a real one. `Blobs` is the part of Google's XML API, and of
Azure's Blob service, that a warehouse needs.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import requests
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

PREFIX = "/v1/catalogs/arn%3Aone"
CLIENT = {"client_id": "app", "client_secret": "s3cr&t=", "scope": "PRINCIPAL_ROLE:ALL"}
KEYS = Credentials("signing-key-id", "signing-secret")


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self) -> str:
        return urlsplit(self.target).path

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.target).query))


Reply = tuple[int, dict[str, str], bytes]


@contextmanager
def listening(answer: Callable[[Request], Reply]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def respond(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, headers, body = answer(Request(self.command, self.path, self.headers, body))
            self.send_response(status)
            for name, value in (headers | {"content-length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = respond

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def as_json(status: int, body: object) -> Reply:
    return status, {"content-type": "application/json"}, json.dumps(body).encode()


def is_signed(request: Request, keys: Credentials, service: str) -> bool:
    given = request.headers.get("authorization", "")
    names = given.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    url = f"http://{request.headers['host']}{request.target}"
    own = AWSRequest(request.method, url, {it: request.headers[it] for it in names}, request.body)
    own.context["timestamp"] = request.headers["x-amz-date"]
    signer = SigV4Auth(keys, service, "eu-west-1")
    text = signer.string_to_sign(own, signer.canonical_request(own))
    return given.endswith(f"Signature={signer.signature(text, own)}")


def refusal(status: int, message: str) -> Reply:
    return as_json(status, {"error": {"message": message, "type": "Exception", "code": status}})


@dataclass
class Gateway:
    upstream: str
    is_signed: bool = False
    is_down: bool = False
    tokens: set[str] = field(default_factory=lambda: {"fixed-token"})
    # What becomes of the next commits: the reply is `lost`, or they are sent `twice`, `swallowed` or `redirected`.
    mishaps: list[str] = field(default_factory=list)
    # Each is done just before one of the next commits is passed on.
    rivals: list[Callable[[], object]] = field(default_factory=list)
    vend: Callable[[], dict[str, str]] | None = None

    def __call__(self, request: Request) -> Reply:
        if self.is_down:
            return refusal(503, "closed for repairs")
        if request.path == "/v1/oauth/tokens":
            if dict(parse_qsl(request.body.decode())) != CLIENT | {
                "grant_type": "client_credentials"
            }:
                return as_json(
                    401, {"error": "invalid_client", "error_description": "no such client"}
                )
            self.tokens.add(token := uuid.uuid4().hex)
            return as_json(200, {"access_token": token, "token_type": "bearer", "expires_in": 3600})
        if not self.admits(request):
            return refusal(401, f"not with {request.headers['authorization']}")
        if request.path == "/v1/config":
            assert request.query == {"warehouse": "arn:one"}
            return as_json(
                200, {"defaults": {}, "overrides": {"prefix": PREFIX.removeprefix("/v1/")}}
            )
        assert request.path.startswith(PREFIX)
        return self.forward(request)

    def admits(self, request: Request) -> bool:
        given = request.headers.get("authorization", "")
        if not self.is_signed:
            return given.removeprefix("Bearer ") in self.tokens
        return is_signed(request, KEYS, "glue")

    def forward(self, request: Request) -> Reply:
        url = f"{self.upstream}/v1{request.target.removeprefix(PREFIX)}"
        is_commit = request.method == "POST" and "/tables/" in request.path
        if is_commit and self.rivals:
            self.rivals.pop(0)()
        mishap = self.mishaps.pop(0) if is_commit and self.mishaps else None
        if mishap in ["redirected", "swallowed"]:
            return (
                (302, {"location": "/sign-in"}, b"")
                if mishap == "redirected"
                else (200, {}, b"<html>")
            )
        assert all(
            len(it.get("snapshot-ids", [])) <= 1
            for it in json.loads(request.body or "{}").get("updates", [])
        )
        with requests.Session() as http:
            http.trust_env = False
            for _ in range(2 if mishap == "twice" else 1):
                reply = http.request(request.method, url, data=request.body)
        if mishap == "lost":
            return refusal(504, "no answer in time")
        if not reply.content:
            return reply.status_code, {}, b""
        body: dict[str, Any] = reply.json()
        for key in body.keys() & {"namespaces", "identifiers"}:
            at = int(request.query.get("pageToken", "page/0").removeprefix("page/"))
            # Each page has one name, but the first, which has none.
            more = f"page/{at + 1}" if at < len(body[key]) else None
            body = {key: body[key][max(at - 1, 0) : at], "next-page-token": more}
        if self.vend and "metadata" in body and request.headers["x-iceberg-access-delegation"]:
            wrong = {
                "prefix": "s3://",
                "config": {"s3.access-key-id": "a", "s3.secret-access-key": "b"},
            }
            body["storage-credentials"] = [
                wrong,
                {"prefix": body["metadata"]["location"], "config": self.vend()},
            ]
        return as_json(reply.status_code, body)


@dataclass
class Blobs:
    """One bucket, or container, named `b`. Its credential is `open-sesame`."""

    objects: dict[str, tuple[bytes, float]] = field(default_factory=dict)

    def __call__(self, request: Request) -> Reply:
        key, query = unquote(request.path).removeprefix("/b").lstrip("/"), request.query
        if (
            request.headers["authorization"] != "Bearer open-sesame"
            and query.get("sig") != "open-sesame"
        ):
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        if "prefix" in query:
            return 200, {}, self.listing(query["prefix"], is_azure="comp" in query).encode()
        if query.get("comp") == "batch":
            return self.delete_all(request.body.decode())
        if request.method == "PUT":
            self.objects[key] = (request.body, time.time())
            return 201, {"etag": '"1"'}, b""
        if key not in self.objects:
            return 404, {}, b""
        if request.method == "DELETE":
            del self.objects[key]
            return 204, {}, b""
        content, written = self.objects[key]
        headers = {"etag": '"1"', "last-modified": formatdate(written, usegmt=True)}
        if wanted := request.headers["range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            headers["content-range"] = f"bytes {first}-{last}/{len(content)}"
            return 206, headers, content[first : last + 1]
        return 200, headers, content

    def delete_all(self, batch: str) -> Reply:
        parts = ""
        for nth, line in enumerate(it for it in batch.splitlines() if it.startswith("DELETE ")):
            found = self.objects.pop(
                unquote(urlsplit(line.split()[1]).path).removeprefix("/b/"), None
            )
            status = "202 Accepted" if found else "404 The specified blob does not exist."
            parts += f"--end\r\nContent-Type: application/http\r\nContent-ID: {nth}\r\n\r\nHTTP/1.1 {status}\r\nx-ms-version: 2023-11-03\r\n\r\n\r\n"
        return 202, {"content-type": "multipart/mixed; boundary=end"}, f"{parts}--end--".encode()

    def listing(self, prefix: str, is_azure: bool) -> str:
        found = [
            (escape(k), len(v[0]), v[1])
            for k, v in list(self.objects.items())
            if k.startswith(prefix)
        ]
        if is_azure:
            blobs = "".join(
                f"""<Blob><Name>{key}</Name><Properties><Last-Modified>{formatdate(at, usegmt=True)}</Last-Modified>
                <Content-Length>{size}</Content-Length><Content-Type>a/b</Content-Type></Properties></Blob>"""
                for key, size, at in found
            )
            return f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>"
        contents = "".join(
            f"""<Contents><Key>{key}</Key><Size>{size}</Size>
            <LastModified>{time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))}</LastModified></Contents>"""
            for key, size, at in found
        )
        return f"<ListBucketResult>{contents}</ListBucketResult>"
