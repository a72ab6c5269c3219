"""Those who write, tidy and subscribe. Each goes on through any fault, as an application would."""

import http.client
import json
import random
import threading
import time
from collections.abc import Callable
from contextlib import closing

import requests
from confluent_kafka import KafkaError, Message, Producer

from freshet import Change, Client, FreshetError
from harness import DEADLINE, jsonl, until
from peers.base import Relay
from postgres import Database
from served import Served
from whole.disks import LimitedFiles, Tmpfs
from whole.model import BATCH, BATCH_SPAN, Bank, Events, Rows

# Seconds after which a writer sends again, while its first request may still be under way.
PATIENCE = 1.5
# How the system and SQLite speak of one.
FULL_DISK = (LimitedFiles.error, Tmpfs.error, "disk I/O error", "disk is full")


class Worker:
    """Takes a step each `period`, unless someone holds its `turn`."""

    period = BATCH_SPAN.total_seconds()

    def __init__(self) -> None:
        self.turn, self.is_over, self.acknowledged = threading.Lock(), threading.Event(), 0

    def step(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Waits until all its steps are acknowledged."""

    def run(self) -> None:
        due = time.monotonic()
        with closing(self):
            while not self.is_over.wait(due - time.monotonic()):
                with self.turn:
                    self.step()
                # It makes up for up to a second, so that the writers' times stay together.
                due = max(due + self.period, time.monotonic() - 1)

    def close(self) -> None:
        pass


class PostgresWriter(Worker):
    def __init__(self, db: Database, bank: Bank) -> None:
        super().__init__()
        self.connection, self.bank = db.connect(), bank

    def step(self) -> None:
        self.connection.execute(self.bank.transaction())
        self.acknowledged += 1

    def close(self) -> None:
        self.connection.close()


class HttpWriter(Worker):
    def __init__(self, relay: Relay, events: Events) -> None:
        super().__init__()
        self.connection = http.client.HTTPConnection("127.0.0.1", relay.port, timeout=PATIENCE)
        self.events, self.duplicates = events, 0

    def step(self) -> None:
        batch = self.events.batch()
        body = jsonl({"value": it.record(), "partition": it.partition} for it in batch)
        until(lambda: self.is_over.is_set() or self.is_stored(body, batch[0].n), "an HTTP write")
        self.acknowledged += BATCH

    def is_stored(self, body: str, first: int) -> bool:
        path, key = "/api/v1/streams/events/records?envelope=true", {"Idempotency-Key": str(first)}
        try:
            self.connection.request("POST", path, body.encode(), key)
            response = self.connection.getresponse()
            answer = json.loads(response.read())
        except (OSError, http.client.HTTPException):
            self.connection.close()
            return False
        if response.status in (429, 503):
            return False
        assert response.status == 200, answer
        self.duplicates += answer["duplicate"]
        assert all(it["first"] == first // 2 for it in answer["offsets"]), (first, answer)
        return True

    def close(self) -> None:
        self.connection.close()


class KafkaWriter(Worker):
    def __init__(self, relay: Relay, events: Events) -> None:
        super().__init__()
        self.events = events
        self.producer = Producer(
            {
                "bootstrap.servers": f"127.0.0.1:{relay.port}",
                "enable.idempotence": True,
                "message.timeout.ms": 0,
                "reconnect.backoff.ms": 20,
                "reconnect.backoff.max.ms": 50,
                "retry.backoff.ms": 20,
                "retry.backoff.max.ms": 50,
                "log_level": 0,
            }
        )

    def step(self) -> None:
        for it in self.events.batch():
            value = json.dumps(it.record())
            self.producer.produce("events", value, partition=it.partition, on_delivery=self.note)
        self.producer.poll(0)

    def note(self, error: KafkaError | None, message: Message) -> None:
        assert error is None, error
        # The answer to a repeated batch need not have its offset.
        offset, n = message.offset(), json.loads(message.value())["n"]
        assert offset in (None, n // 2), f"Kafka's event {n} is at the offset {offset}"
        self.acknowledged += 1

    def finish(self) -> None:
        assert self.producer.flush(DEADLINE) == 0, "gave up waiting for a Kafka write"

    def close(self) -> None:
        # Its threads end with it.
        del self.producer


class Janitor(Worker):
    """Asks for maintenance, beside that which runs by itself."""

    period = 0.5

    def __init__(self, server: Served, tables: list[str], seed: int) -> None:
        super().__init__()
        self.server, self.tables, self.dice = server, tables, random.Random(f"{seed} janitor")

    def step(self) -> None:
        # What a killed run leaves is swept within a long test, and no file takes so long to be committed.
        sweep = "VACUUM {} WITH (keep_orphans_for = '2m', force = true)"
        chore = self.dice.choice(["OPTIMIZE {}", "OPTIMIZE {} FULL", sweep])
        sql = chore.format(f"lake.{self.dice.choice(self.tables)}")
        try:
            response = self.server.send("POST /sql", {"sql": sql})
        except requests.RequestException:
            return
        assert response.ok or any(it in response.text for it in FULL_DISK), (sql, response.text)
        self.acknowledged += response.ok


class Subscriber:
    """After each change, its copy of `books` must be what Postgres had after some transaction."""

    def __init__(self, relay: Relay, transaction_of: Callable[[str, Rows], int]) -> None:
        self.transaction_of, self.txn, self.states = transaction_of, -1, 0
        self.rows: Rows = []
        self.mistakes: list[Exception] = []
        self.view = Client(f"http://127.0.0.1:{relay.port}").view("books", on_change=self.take)

    def take(self, changes: list[Change]) -> None:
        try:
            for it in changes:
                if it.old:
                    self.rows.remove(tuple(it.old.values()))
                if it.new:
                    self.rows.append(tuple(it.new.values()))
            self.txn, self.states = self.transaction_of("books", self.rows), self.states + 1
        except (AssertionError, LookupError, ValueError) as error:
            self.mistakes.append(error)

    def check(self) -> None:
        if self.mistakes:
            raise self.mistakes[0]
        error = self.view.error
        assert error is None or (isinstance(error, FreshetError) and error.may_pass), error

    def close(self) -> None:
        self.view.close()
