"""One server with everything running on it, its clients, and a relay on each of their connections."""

import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from harness import BINARY, until
from machine import free_port
from peers.base import Relay
from postgres import Database
from served import Served
from whole.clients import HttpWriter, Janitor, KafkaWriter, PostgresWriter, Subscriber
from whole.disks import Disk
from whole.model import Model

# The log goes through `cat`, so that a full disk doesn't hide it, and a file that can't grow gives an error and no signal.
COMMAND = ["bash", "-c", """trap '' XFSZ; exec "$@" 2> >(cat >&2)""", "bash", BINARY, "serve"]
SETTINGS = {
    "default-checkpoint-interval": "200ms",
    # So every fault must count as an outage.
    "pipeline.allowed-restarts": 0,
    "maintenance.interval": "500ms",
    "maintenance.vacuum-interval": "5s",
    "streams.cleaner-interval": "500ms",
    # These are small, so that they are full early in a run.
    "streams.max-buffer": "1MiB",
    "views.journal-size": "1MiB",
    "cache.metadata-size": "4MiB",
    "query.history-size": 100,
    "maintenance.history-size": 10,
}
KEPT = "keep_snapshots = 3, keep_snapshots_for = '20s', optimize_small_files = 4"
STREAM = """CREATE STREAM events (writer VARCHAR, n BIGINT, account INT, amount INT, at TIMESTAMP,
    WATERMARK FOR at AS at - INTERVAL '1 second')
    WITH (partitions = 4, idle_timeout = '1 day', segment_bytes = '256KiB', retention_age = '{}')"""
VIEW = """CREATE MATERIALIZED VIEW books AS
    SELECT b.id, b.booked, sum(a.balance) AS held, count(*) AS accounts, b.txn
    FROM shop.public.accounts a JOIN shop.public.branches b ON b.id = a.branch
    GROUP BY b.id, b.booked, b.txn"""
MIRROR = f"MIRROR shop.public INTO lake.shop WITH ({KEPT})"
WINDOWS = f"""CREATE TABLE seconds WITH ({KEPT}) AS
    SELECT window_start, writer, count(*) AS events, sum(amount) AS amount
    FROM tumble(events, at, INTERVAL '1 second') GROUP BY window_start, window_end, writer;
    CREATE TABLE latest WITH (format_version = 3, {KEPT}) AS
    SELECT writer, n, account, amount, at FROM (
        SELECT *, row_number() OVER (PARTITION BY writer, account ORDER BY n DESC) AS nth FROM events
    ) WHERE nth = 1;"""
SPEND = f"""CREATE TABLE spend WITH ({KEPT}) AS
    SELECT id, branch, events, amount
    FROM (SELECT account, count(*) AS events, sum(amount) AS amount FROM events GROUP BY account)
    JOIN shop.public.accounts ON id = account;"""
# Its state and its table grow with the stream.
RECEIPTS = f"""CREATE TABLE receipts WITH ({KEPT}) AS
    SELECT writer, n, amount, name FROM events e JOIN shop.public.owners o ON o.account = e.account;"""
PIPELINES = ["mirror", "windows", "joins", "books"]
SUBSCRIBERS = 3


class System:
    def __init__(
        self, stack: ExitStack, db: Database, model: Model, disk: Disk, settings: dict[str, object]
    ) -> None:
        self.model, self.project, self.disk = model, db.project, disk
        api, kafka = free_port(), free_port()
        ports = {"http": api, "view": api, "kafka": kafka, "postgres": db.server.port}
        self.relays = {name: stack.enter_context(closing(Relay(it))) for name, it in ports.items()}
        own = {"api.http-port": api, "kafka.port": kafka}
        own |= {"kafka.advertised-address": f"127.0.0.1:{self.relays['kafka'].port}"}
        self.project.env["FRESHET_SECRET_SHOP_PASSWORD"] = self.project.env["SHOP_PASSWORD"]
        self.server = Served(self.project, SETTINGS | own | settings, command=COMMAND)
        self.subscribers: list[Subscriber] = []
        self.running: list[Future[None]] = []
        # It is left after the server has ended, and so waits for no request.
        pool = stack.enter_context(ThreadPoolExecutor(4))
        self.server.launch()
        stack.callback(lambda: self.server.stop(signal.SIGKILL))
        self.server.until_ready()
        self.declare(db)

        for _ in range(SUBSCRIBERS):
            subscriber = Subscriber(self.relays["view"], model.bank.transaction_of)
            self.subscribers.append(stack.enter_context(closing(subscriber)))
        self.http = HttpWriter(self.relays["http"], model.events["http"])
        self.kafka = KafkaWriter(self.relays["kafka"], model.events["kafka"])
        self.writers = [self.http, self.kafka, PostgresWriter(db, model.bank)]
        self.janitor = Janitor(self.server, list(model.tables()), model.seed)
        for worker in [*self.writers, self.janitor]:
            self.running.append(pool.submit(worker.run))
            stack.callback(worker.is_over.set)
        self.until_recovered()

    def declare(self, db: Database) -> None:
        server, is_bounded = self.server, self.model.is_bounded
        db.sql(self.model.bank.schema())
        server.sql(db.connection(port=self.relays["postgres"].port))
        server.sql("ALTER CONNECTION shop SET (poll_interval = '1s')")
        server.sql(STREAM.format("30s" if is_bounded else "0s"))
        server.sql(VIEW)
        server.deploy(MIRROR, "mirror")
        server.deploy(WINDOWS, "windows", parallelism=2)
        server.deploy(SPEND + ("" if is_bounded else RECEIPTS), "joins", parallelism=2)
        self.until(lambda: self.project.count("shop.accounts"), "the mirror's copy")
        for name in self.model.tables():
            self.until(lambda name=name: self.project.catalog().table_exists(name), name)

    def check(self) -> None:
        """Raises whatever has gone wrong in the background."""
        assert self.server.process.poll() is None, f"the server has ended; see {self.server.log}"
        for it in self.running:
            if it.done():
                it.result()
        for it in self.subscribers:
            it.check()

    def until(self, condition: Callable[[], object], what: str) -> None:
        until(lambda: self.check() or condition(), what)

    def until_recovered(self) -> None:
        """Waits until each writer, subscriber and pipeline has got further than it is now."""
        now, txn = time.time(), self.model.bank.txn
        marks = [(it, it.acknowledged) for it in self.writers]
        for writer, mark in marks:
            self.until(lambda it=writer, mark=mark: it.acknowledged > mark, type(writer).__name__)
        self.until(lambda: all(it.txn > txn for it in self.subscribers), "the subscribers")
        for name in PIPELINES:
            key = f'freshet_checkpoint_last_timestamp_seconds{{pipeline="{name}"}}'
            self.until(
                lambda key=key: self.server.metrics().get(key, 0) > now, f"a checkpoint of {name}"
            )

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """All that the model has is acknowledged, and no more is written."""
        with ExitStack() as stack:
            for writer in self.writers:
                stack.enter_context(writer.turn)
                writer.finish()
            yield

    def logged(self, text: str) -> int:
        """How often the server has said so since it started."""
        return self.server.log.read_text().count(text)

    def summary(self) -> str:
        return (
            f"{self.http.acknowledged} events over HTTP, {self.kafka.acknowledged} over Kafka, "
            f"{self.model.bank.txn} transactions, {self.janitor.acknowledged} runs of maintenance, "
            f"{sum(it.states for it in self.subscribers)} states that subscribers saw"
        )


@contextmanager
def running(
    db: Database, model: Model, disk: Disk, settings: dict[str, object]
) -> Iterator[System]:
    with ExitStack() as stack:
        yield System(stack, db, model, disk, settings)
