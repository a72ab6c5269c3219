"""A Kafka broker with transactions, written from the protocol's guide. It speaks one old version of each request.

Its log outlives its connections, so a test can stop and start it, and can lose a request or its answer.
"""

import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.util import calc_crc32c

PRODUCE, FETCH, END_TXN = 0, 1, 26
OUT_OF_RANGE, UNKNOWN_TOPIC, UNSUPPORTED_VERSION, OUT_OF_ORDER, STALE_EPOCH = 1, 3, 35, 45, 47
TRANSACTIONAL, CONTROL = 0x10, 0x20
Place = tuple[str, int]


class Fields:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, form: str) -> tuple[int, ...]:
        self.at += (size := struct.calcsize(">" + form))
        return struct.unpack(">" + form, self.data[self.at - size : self.at])

    def raw(self, length: str) -> bytes:
        size = max(self.take(length)[0], 0)
        self.at += size
        return self.data[self.at - size : self.at]

    def text(self) -> str:
        return self.raw("h").decode()

    def each(self) -> range:
        return range(self.take("i")[0])

    def by_topic(self, answer: Callable[[Place], bytes]) -> bytes:
        """Reads the usual array of topics and partitions, and gives the same one of answers."""
        topics = []
        for _ in self.each():
            name, partitions = self.text(), []
            for _ in self.each():
                (number,) = self.take("i")
                partitions.append(pack("i", number) + answer((name, number)))
            topics.append(text(name) + array(partitions))
        return array(topics)


def pack(form: str, *values: int) -> bytes:
    return struct.pack(">" + form, *values)


def text(value: str) -> bytes:
    return pack("h", len(value.encode())) + value.encode()


def array(items: list[bytes]) -> bytes:
    return pack("i", len(items)) + b"".join(items)


@dataclass
class Log:
    start: int = 0
    end: int = 0
    # Each after its end.
    batches: list[tuple[int, bytes]] = field(default_factory=list)
    # By producer, the first offset of its open transaction.
    open: dict[int, int] = field(default_factory=dict)
    # A producer, its first offset, and its marker's.
    aborted: list[tuple[int, int, int]] = field(default_factory=list)
    # By producer and epoch: for each first sequence number its offset, and the next number.
    sequences: dict[tuple[int, int], tuple[dict[int, int], int]] = field(default_factory=dict)

    def stable(self) -> int:
        return min(self.open.values(), default=self.end)

    def append(self, batch: bytes) -> int:
        first, self.end = self.end, self.end + struct.unpack_from(">i", batch, 23)[0] + 1
        self.batches.append((self.end, pack("q", first) + batch[8:]))
        return first

    def mark(self, producer: int, epoch: int, commits: bool) -> None:
        if (first := self.open.pop(producer, None)) is None:
            return
        builder = DefaultRecordBatchBuilder(2, 0, True, producer, epoch, 0, 1 << 10)
        builder.append(0, None, pack("hh", 0, commits), pack("hi", 0, 0), [])
        batch = builder.build()
        batch[22] |= CONTROL
        batch[17:21] = pack("I", calc_crc32c(memoryview(batch)[21:]))
        marker = self.append(bytes(batch))
        self.aborted += [] if commits else [(producer, first, marker)]


class Broker:
    def __init__(self) -> None:
        self.logs: dict[Place, Log] = {}
        self.offsets: dict[tuple[str, Place], tuple[int, str]] = {}
        self.pending: dict[int, dict[tuple[str, Place], tuple[int, str]]] = {}
        self.ids: dict[str, int] = {}
        self.epochs: list[int] = []
        # Told each request's key before it is carried out, and after. If it says so, the connection is cut.
        self.cuts: Callable[[int, bool], bool] = lambda _key, _is_done: False
        self.changed, self.port = threading.Condition(), 0
        self.sockets: list[socket.socket] = []
        self.handlers: dict[int, tuple[int, Callable[[Fields], bytes]]] = {
            PRODUCE: (3, self.produce),
            FETCH: (4, self.fetch),
            2: (2, self.list_offsets),
            3: (4, self.metadata),
            8: (2, self.commit_offsets),
            9: (1, self.fetch_offsets),
            10: (1, lambda _: pack("ihhi", 0, 0, -1, 0) + text("127.0.0.1") + pack("i", self.port)),
            22: (0, self.init_producer),
            24: (0, self.add_partitions),
            25: (0, lambda asked: pack("ih", 0, self.fence(asked)[1])),
            END_TXN: (0, self.end_transaction),
            28: (0, self.commit_in_transaction),
        }
        self.start()

    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def create(self, topic: str, partitions: int) -> None:
        with self.changed:
            self.logs = {(topic, it): Log() for it in range(partitions)} | self.logs

    def start(self) -> None:
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port, self.sockets = listener.getsockname()[1], [listener]

        def accept() -> None:
            with suppress(OSError), listener:
                while True:
                    self.sockets.append(client := listener.accept()[0])
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self.converse, args=[client], daemon=True).start()

        self.accepting = threading.Thread(target=accept, daemon=True)
        self.accepting.start()

    def stop(self) -> None:
        for it in self.sockets:
            with suppress(OSError):
                it.shutdown(socket.SHUT_RDWR)
            self.accepting.join()

    def converse(self, client: socket.socket) -> None:
        with suppress(OSError), client, client.makefile("rb") as stream:
            while len(frame := stream.read(int.from_bytes(stream.read(4)))) >= 10:
                asked = Fields(frame)
                (key, version, number), _ = asked.take("hhi"), asked.text()
                if self.cuts(key, False):
                    return
                with self.changed:
                    answer = self.versions(version) if key == 18 else self.handlers[key][1](asked)
                    if key != FETCH:
                        self.changed.notify_all()
                if self.cuts(key, True):
                    return
                client.sendall(pack("ii", len(answer) + 4, number) + answer)

    def versions(self, version: int) -> bytes:
        # Clients tell what a broker can do by whether it has the oldest versions.
        known = [pack("hhh", key, 0, it[0]) for key, it in self.handlers.items()]
        return pack("h", UNSUPPORTED_VERSION if version else 0) + array(
            [*known, pack("hhh", 18, 0, 0)]
        )

    def metadata(self, asked: Fields) -> bytes:
        count = asked.take("i")[0]
        names = [asked.text() for _ in range(count)] if count >= 0 else {it[0] for it in self.logs}
        topics = []
        for name in names:
            own = [
                pack("hii", 0, n, 0) + array([pack("i", 0)]) * 2 for t, n in self.logs if t == name
            ]
            topics.append(pack("h", 0 if own else UNKNOWN_TOPIC) + text(name) + b"\0" + array(own))
        node = pack("i", 0) + text("127.0.0.1") + pack("ih", self.port, -1)
        return pack("i", 0) + array([node]) + text("mock") + pack("i", 0) + array(topics)

    def produce(self, asked: Fields) -> bytes:
        asked.text(), asked.take("hi")

        def store(place: Place) -> bytes:
            batch, log = asked.raw("i"), self.logs[place]
            producer, epoch, sequence, count = struct.unpack_from(">qhii", batch, 43)
            if producer >= 0:
                seen, expected = log.sequences.get((producer, epoch), ({}, 0))
                if epoch < self.epochs[producer]:
                    return pack("hqq", STALE_EPOCH, -1, -1)
                if sequence != expected:
                    return pack(
                        "hqq", 0 if sequence in seen else OUT_OF_ORDER, seen.get(sequence, -1), -1
                    )
                log.sequences[producer, epoch] = seen | {sequence: log.end}, sequence + count
            if batch[22] & TRANSACTIONAL:
                log.open.setdefault(producer, log.end)
            return pack("hqq", 0, log.append(batch), -1)

        return asked.by_topic(store) + pack("i", 0)

    def fetch(self, asked: Fields) -> bytes:
        _, wait, _, _, is_committed = asked.take("iiiib")
        at, deadline, found = asked.at, time.monotonic() + wait / 1000, []

        def read(place: Place) -> bytes:
            (offset, _), log = asked.take("qi"), self.logs[place]
            code = 0 if log.start <= offset <= log.end else OUT_OF_RANGE
            until = log.stable() if is_committed else log.end
            records = b"".join(
                [it for end, it in log.batches if offset < end <= until and not code][:20]
            )
            found.extend([place] if records or code else [])
            aborted = [pack("qq", it[0], it[1]) for it in log.aborted if it[2] >= offset]
            return (
                pack("hqq", code, log.end, log.stable())
                + array(aborted)
                + pack("i", len(records))
                + records
            )

        while True:
            asked.at = at
            answer = pack("i", 0) + asked.by_topic(read)
            if found or time.monotonic() > deadline:
                return answer
            self.changed.wait(deadline - time.monotonic())

    def list_offsets(self, asked: Fields) -> bytes:
        _, is_committed = asked.take("ib")

        def find(place: Place) -> bytes:
            log = self.logs[place]
            ends = {-2: log.start, -1: log.stable() if is_committed else log.end}
            return pack("hqq", 0, -1, ends[asked.take("q")[0]])

        return pack("i", 0) + asked.by_topic(find)

    def store_offsets(
        self, asked: Fields, group: str, into: dict[tuple[str, Place], tuple[int, str]], code: int
    ) -> bytes:
        def store(place: Place) -> bytes:
            into[group, place] = asked.take("q")[0], asked.text()
            return pack("h", code)

        return asked.by_topic(store)

    def commit_offsets(self, asked: Fields) -> bytes:
        group, *_ = asked.text(), asked.take("i"), asked.text(), asked.take("q")
        return self.store_offsets(asked, group, self.offsets, 0)

    def fetch_offsets(self, asked: Fields) -> bytes:
        group = asked.text()

        def find(place: Place) -> bytes:
            offset, note = self.offsets.get((group, place), (-1, ""))
            return pack("q", offset) + text(note) + pack("h", 0)

        return asked.by_topic(find)

    def init_producer(self, asked: Fields) -> bytes:
        name = asked.text() or f"\0{len(self.epochs)}"
        producer = self.ids.setdefault(name, len(self.epochs))
        self.epochs += [-1] * (producer == len(self.epochs))
        self.settle(producer, False)
        self.epochs[producer] += 1
        return pack("ihqh", 0, 0, producer, self.epochs[producer])

    def fence(self, asked: Fields, texts: int = 1) -> tuple[int, int, str]:
        """A request's producer, the error if its epoch is over, and its last name."""
        names, (producer, epoch) = [asked.text() for _ in range(texts)], asked.take("qh")
        return producer, STALE_EPOCH * (epoch < self.epochs[producer]), names[-1]

    def add_partitions(self, asked: Fields) -> bytes:
        code = self.fence(asked)[1]
        return pack("i", 0) + asked.by_topic(lambda _: pack("h", code))

    def commit_in_transaction(self, asked: Fields) -> bytes:
        producer, code, group = self.fence(asked, 2)
        into = {} if code else self.pending.setdefault(producer, {})
        return pack("i", 0) + self.store_offsets(asked, group, into, code)

    def end_transaction(self, asked: Fields) -> bytes:
        producer, code, _ = self.fence(asked)
        if not code:
            self.settle(producer, bool(asked.take("b")[0]))
        return pack("ih", 0, code)

    def settle(self, producer: int, commits: bool) -> None:
        for log in self.logs.values():
            log.mark(producer, self.epochs[producer], commits)
        offsets = self.pending.pop(producer, {})
        self.offsets |= offsets if commits else {}
