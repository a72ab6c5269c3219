"""What tests share of the machine: its ports, and what `/proc` says of a process."""

import random
import socket
from contextlib import suppress
from pathlib import Path

CLAIMS: list[socket.socket] = []


def free_port() -> int:
    """One that stays free: it is below those that the system hands out, and no other test gets it."""
    while True:
        port, claim = random.SystemRandom().randrange(12_000, 32_000), socket.socket(socket.AF_UNIX)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            claim.bind(f"\0freshet-test-port-{port}")
            CLAIMS.append(claim)
            return port
        claim.close()


def of_threads(pid: int, name: str) -> list[str]:
    """The file of that name, of each thread that lives long enough to be asked."""
    found = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            found.append((thread / name).read_text())
    return found


def children(pid: int) -> list[int]:
    return [int(child) for it in of_threads(pid, "children") for child in it.split()]
