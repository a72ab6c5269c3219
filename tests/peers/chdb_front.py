"""Gives chDB the part of ClickHouse's HTTP interface that Freshet uses. Takes a port and a password."""

import base64
import re
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from chdb.session import Session

port, password = sys.argv[1:]
session, turn = Session("data"), threading.Lock()


def run(query: str, settings: dict[str, str]) -> bytes:
    session.query(f"USE {settings.pop('database', 'default')}")
    settings.pop("wait_end_of_query", None)
    for name, value in settings.items():
        session.query(f"SET {name} = '{value}'")
    try:
        text, _, form = query.rpartition(" FORMAT ") if query[:6] == "SELECT" else ("", "", "")
        return session.query(text or query, form if text else "TSV").bytes()
    finally:
        for name in settings:
            session.query(f"SET {name} = DEFAULT")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        query = self.rfile.read(int(self.headers["content-length"])).decode()
        login = base64.b64decode(self.headers.get("authorization", " ").split(" ")[1]).decode()
        status, body = 403, b"Code: 516. DB::Exception: default: Authentication failed"
        if login == f"default:{password}":
            try:
                with turn:
                    status, body = 200, run(query, dict(parse_qsl(urlsplit(self.path).query)))
            except RuntimeError as error:
                status, body = 500, re.sub(r"^.*?(?=Code: )", "", str(error), count=1).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


signal.signal(signal.SIGTERM, lambda *_: sys.exit(turn.acquire() and session.close()))
ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
