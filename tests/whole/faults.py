"""Each kind of fault. One returns only once it has seen its own effect, and has been mended."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from itertools import count, islice

from machine import of_threads
from whole.clients import PATIENCE
from whole.system import System
from whole.tears import tear

Fault = Callable[[System, random.Random], None]
# How a replica's report of its position begins. The reply is whatever Postgres sends next.
STANDBY_STATUS = b"d\0\0\0\x26r"


def crash(system: System) -> None:
    assert system.server.stop(signal.SIGKILL) == -signal.SIGKILL


def kill(system: System, _: random.Random) -> None:
    crash(system)
    system.server.start()


def torn_write(system: System, dice: random.Random) -> None:
    crash(system)
    tear(dice, system.project.dir / ".freshet")
    system.server.start()
    assert system.logged("cut off a write that a crash left unfinished"), "it met no torn write"


def freeze(system: System, dice: random.Random) -> None:
    process = system.server.process
    process.send_signal(signal.SIGSTOP)
    system.until(
        lambda: all("\tT (stopped)" in it for it in of_threads(process.pid, "status")), "a freeze"
    )
    time.sleep(PATIENCE * 1.2 if dice.random() < 0.08 else dice.uniform(0.02, 0.3))
    process.send_signal(signal.SIGCONT)


def full_disk(system: System, dice: random.Random) -> None:
    disk, server = system.disk, system.server
    refusals = system.logged(disk.error)
    disk.fill(server.process.pid, dice.choice([0, dice.randrange(1000), dice.randrange(8000)]))
    system.until(lambda: system.logged(disk.error) > refusals, "a write to be refused")
    time.sleep(dice.uniform(0, 0.3))
    # It may be killed before it has had any room again.
    if dice.random() < 0.2:
        server.process.send_signal(signal.SIGSTOP)
        disk.clear(server.process.pid)
        kill(system, dice)
    else:
        disk.clear(server.process.pid)


def lose_reply(system: System, name: str, request: bytes) -> None:
    """The next such request arrives, and its connection is cut in place of the reply."""
    relay = system.relays[name]
    relay.loses_reply_to = request
    system.until(lambda: relay.loses_reply_to is None, f"a request through the {name} relay")


def lost_http_reply(system: System, _: random.Random) -> None:
    writer, duplicates = system.http, system.http.duplicates

    def has_lost_an_acknowledgement() -> bool:
        """The reply may also be a refusal, after a full disk."""
        lose_reply(system, "http", b"POST ")
        sent = writer.events.count
        system.until(lambda: writer.acknowledged >= sent, "the write to be repeated")
        return writer.duplicates > duplicates

    system.until(has_lost_an_acknowledgement, "a write to be known as a duplicate")


def lost_kafka_reply(system: System, _: random.Random) -> None:
    relay, writer = system.relays["kafka"], system.kafka
    accepted = relay.accepted
    lose_reply(system, "kafka", b'"writer": "kafka"')
    sent = writer.events.count
    system.until(
        lambda: relay.accepted > accepted and writer.acknowledged >= sent, "the producer's retry"
    )


def lost_postgres_reply(system: System, _: random.Random) -> None:
    """It goes on until a reader resumes in place. One that was amid a transaction restarts its pipeline."""
    relay, cuts = system.relays["postgres"], system.logged("connecting again")

    def has_cut_a_reader_off() -> bool:
        is_noticed = system.logged("connecting again") > cuts
        relay.loses_reply_to = None if is_noticed else STANDBY_STATUS
        return is_noticed

    system.until(has_cut_a_reader_off, "a reader of Postgres to be cut off")


def lost_view_reply(system: System, _: random.Random) -> None:
    """All subscribers are cut off, and the first to resume loses what it had missed."""
    relay = system.relays["view"]
    relay.loses_reply_to = b"/changes"
    relay.cut()
    system.until(lambda: relay.loses_reply_to is None, "a subscriber to resume")


KINDS: list[Fault] = [
    kill,
    torn_write,
    freeze,
    full_disk,
    lost_http_reply,
    lost_kafka_reply,
    lost_postgres_reply,
    lost_view_reply,
]


def schedule(seed: int, length: int) -> Iterator[tuple[Fault, random.Random]]:
    """Rounds of every kind. Each fault has its own dice, so that none depends on what an earlier one found."""
    dice = random.Random(seed)
    faults = (it for _ in count() for it in dice.sample(KINDS, len(KINDS)))
    return ((it, random.Random(dice.random())) for it in islice(faults, length))
