"""What the contract suite asks of a server, and the relay that stands before each."""

import os
import select
import socket
import ssl
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from harness import Row, until
from machine import free_port
from test_safety import Authority

PASSWORD = "pass/w0rd-1"
DEBIAN = Path(os.environ.get("FRESHET_DEBIAN", "/"))
LIBRARIES = ":".join(map(str, [*DEBIAN.glob("usr/lib/*-gnu"), *DEBIAN.glob("lib/*-gnu")]))


def fresh_name() -> str:
    return f"t{uuid.uuid4().hex[:10]}"


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Relay:
    """Passes TCP on to a port, until it is told to fail. With a certificate, it speaks TLS in front."""

    def __init__(self, port: int, certificate: Path | None = None) -> None:
        self.listener, self.target = socket.create_server(("127.0.0.1", 0)), port
        self.port, self.tls = self.listener.getsockname()[1], None
        self.sockets: list[socket.socket] = []
        self.is_down, self.delay, self.accepted = False, 0.0, 0
        # The reply to the next request that has these bytes is lost, with its connection.
        self.loses_reply_to: bytes | None = None
        if certificate:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(certificate)
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                self.accepted += 1
                threading.Thread(target=self.serve, args=[near], daemon=True).start()

    def serve(self, near: socket.socket) -> None:
        with suppress(OSError), ExitStack() as stack:
            stack.enter_context(near).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.is_down:
                return
            if self.tls:
                near = stack.enter_context(self.tls.wrap_socket(near, server_side=True))
            far = stack.enter_context(socket.create_connection(("127.0.0.1", self.target)))
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.sockets += [near, far]
            is_doomed = False
            while True:
                for own in select.select([near, far], [], [])[0]:
                    data = own.recv(1 << 16)
                    if not data or (own is far and is_doomed):
                        return
                    if own is near and self.loses_reply_to and self.loses_reply_to in data:
                        is_doomed, self.loses_reply_to = True, None
                    time.sleep(self.delay)
                    (far if own is near else near).sendall(data)

    def cut(self) -> None:
        while self.sockets:
            with suppress(OSError):
                socket.socket.shutdown(self.sockets.pop(), socket.SHUT_RDWR)

    @contextmanager
    def down(self) -> Iterator[None]:
        self.is_down = True
        self.cut()
        yield
        self.is_down = False

    def close(self) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()


@dataclass
class Feed:
    """A source's table, with rows that have a number `n`."""

    options: str
    guarantee: str
    # Sends each as a message; `None` is one that can't be decoded.
    put: Callable[[list[int | None]], object]
    columns: str = "(n BIGINT)"
    # Each connection begins with the last value again.
    repeats_last: bool = False


@dataclass
class Outlet:
    """A sink's table, of the rows `n` and `pad`."""

    options: str
    guarantee: str
    got: Callable[[], list[int]]
    # One that the server refuses.
    bad: Row | None = None
    columns: str = "n, pad"
    # What a request that writes has in it.
    write: bytes | None = None
    # It gives a message only to those who are subscribed at that moment.
    is_fleeting: bool = False


@dataclass
class Peer:
    """A server in a folder of its own."""

    folder: Path
    port: int = field(default_factory=free_port)
    process: subprocess.Popen[bytes] | None = None
    stack: ExitStack = field(default_factory=ExitStack)

    def __enter__(self) -> Self:
        self.folder.mkdir(exist_ok=True)
        self.authority = Authority(self.folder, "authority")
        self.certificate = self.authority.issue("server")
        self.stack.callback(self.stop)
        try:
            self.set_up()
            self.start()
        except BaseException:
            self.stack.close()
            raise
        self.relay = self.stack.enter_context(closing(Relay(self.port)))
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def set_up(self) -> None:
        pass

    def command(self) -> list[Any]:
        raise NotImplementedError

    def launch_options(self) -> dict[str, Any]:
        return {"env": os.environ | {"LD_LIBRARY_PATH": LIBRARIES}}

    def is_ready(self) -> bool:
        return is_listening(self.port)

    def start(self) -> None:
        log = self.folder / "server.log"
        with log.open("a") as out:
            options = {"cwd": self.folder, "stdout": out, "stderr": out} | self.launch_options()
            process = self.process = subprocess.Popen(self.command(), **options)
        until(lambda: process.poll() is not None or self.is_ready(), type(self).__name__)
        assert process.poll() is None, log.read_text()

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            self.process.wait()

    def tls_port(self) -> int:
        return self.stack.enter_context(closing(Relay(self.port, self.certificate))).port

    def connection(self, address: str, has_tls: bool) -> str:
        """Its type and options, with the secret `PASSWORD`, and without the closing bracket."""
        raise NotImplementedError

    def declaration(self, options: str = "", port: int | None = None) -> str:
        own = self.connection(f"127.0.0.1:{port or self.relay.port}", False)
        return f"CREATE CONNECTION peer TYPE {own}{options});"

    def secure_declaration(self, is_trusted: bool) -> str:
        authority = self.authority if is_trusted else Authority(self.folder, "stranger")
        own = self.connection(f"127.0.0.1:{self.tls_port()}", True)
        return f"CREATE CONNECTION peer TYPE {own}, ca_cert_file = '{authority.file}');"


# The fixture `start`.
Start = Callable[[type[Peer]], Any]


def message(n: int | None) -> bytes:
    return b'{"n": "oops"}' if n is None else b'{"n": %d}' % n


HUGE: Row = {"n": -1, "pad": "x" * 1_100_000}
