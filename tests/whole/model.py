"""Seeded input, and in plain Python the rows that it must lead to.

A writer sends what it takes from here until that is acknowledged. So whenever the writers rest, the model is of just
what was acknowledged.
"""

import random
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

ACCOUNTS, OPEN_ACCOUNTS, BRANCHES = 120, 100, 6
# Each writer has its own, in which time never goes back, so that no event is late.
PARTITIONS = {"http": (0, 1), "kafka": (2, 3)}
EPOCH, SECOND = datetime(2026, 1, 1), timedelta(seconds=1)
BATCH, BATCH_SPAN = 10, timedelta(milliseconds=50)

Rows = list[tuple[object, ...]]


def digest(rows: Iterable[tuple[object, ...]]) -> int:
    return hash(tuple(sorted(rows)))


class Account(NamedTuple):
    id: int
    branch: int
    balance: int
    txn: int


class Bank:
    """The tables in Postgres. A transaction leaves its number in the rows that it writes, so any whole state names itself."""

    def __init__(self, seed: int) -> None:
        self.dice, self.txn = random.Random(f"{seed} bank"), 0
        self.accounts = {id: Account(id, id % BRANCHES, 0, 0) for id in range(OPEN_ACCOUNTS)}
        self.owners = dict.fromkeys(range(ACCOUNTS), "nobody")
        self.branch_txns = dict.fromkeys(range(BRANCHES), 0)
        # The digests after each transaction.
        self.history: dict[str, list[int]] = {"accounts": [], "books": []}
        self.remember()

    def schema(self) -> str:
        return f"""CREATE TABLE accounts (id int PRIMARY KEY, branch int, balance int, txn int);
            CREATE TABLE branches (id int PRIMARY KEY, booked int, txn int);
            CREATE TABLE owners (account int PRIMARY KEY, name text);
            INSERT INTO accounts SELECT n, n % {BRANCHES}, 0, 0 FROM generate_series(0, {OPEN_ACCOUNTS - 1}) n;
            INSERT INTO branches SELECT n, 0, 0 FROM generate_series(0, {BRANCHES - 1}) n;
            INSERT INTO owners SELECT n, 'nobody' FROM generate_series(0, {ACCOUNTS - 1}) n"""

    def transaction(self) -> str:
        """A transfer, whose payee may also move to another branch or take another id."""
        dice, txn = self.dice, self.txn + 1
        # The first account of each branch stays in it, so that the join has every branch.
        payer, payee = dice.sample([it for it in self.accounts.values() if it.id >= BRANCHES], 2)
        amount = dice.randrange(1, 100)
        paid = payee._replace(balance=payee.balance + amount, txn=txn)
        if dice.random() < 0.2:
            paid = paid._replace(branch=dice.randrange(BRANCHES))
        if dice.random() < 0.2:
            paid = paid._replace(id=dice.choice(sorted(self.owners.keys() - self.accounts.keys())))
        steps = self.replace(payer, payer._replace(balance=payer.balance - amount, txn=txn))
        steps += self.replace(payee, paid)
        if dice.random() < 0.05:
            self.owners[payer.id] = f"owner {txn}"
            steps.append(f"UPDATE owners SET name = 'owner {txn}' WHERE account = {payer.id}")
        self.remember()
        self.txn = txn
        return "; ".join(steps)

    def replace(self, old: Account, new: Account) -> list[str]:
        del self.accounts[old.id]
        self.accounts[new.id] = new
        steps = [f"UPDATE accounts SET (id, branch, balance, txn) = {(*new,)} WHERE id = {old.id}"]
        if self.dice.random() < 0.2:
            steps = [
                f"DELETE FROM accounts WHERE id = {old.id}",
                f"INSERT INTO accounts VALUES {(*new,)}",
            ]
        for branch, amount in (old.branch, -old.balance), (new.branch, new.balance):
            self.branch_txns[branch] = new.txn
            steps.append(
                f"UPDATE branches SET booked = booked + {amount}, txn = {new.txn} WHERE id = {branch}"
            )
        return steps

    def books(self) -> Rows:
        """Each branch, what it has booked, what its accounts hold, how many they are, and its last transaction."""
        held, counts = Counter[int](), Counter[int]()
        for it in self.accounts.values():
            held[it.branch] += it.balance
            counts[it.branch] += 1
        return [(id, held[id], held[id], counts[id], txn) for id, txn in self.branch_txns.items()]

    def remember(self) -> None:
        self.history["accounts"].append(digest(self.accounts.values()))
        self.history["books"].append(digest(self.books()))

    def transaction_of(self, name: str, rows: Rows) -> int:
        """The one after which `accounts` or `books` had just these rows."""
        txn = max((it[-1] for it in rows), default=0)
        assert self.history[name][txn] == digest(rows), f"{name} never were {sorted(rows)}"
        return txn


class Event(NamedTuple):
    writer: str
    n: int
    account: int
    amount: int
    at: datetime

    @property
    def partition(self) -> int:
        return PARTITIONS[self.writer][self.n % 2]

    def record(self) -> dict[str, object]:
        return self._asdict() | {"at": self.at.isoformat()}


class Events:
    """What one writer has put into the stream."""

    def __init__(self, seed: int, writer: str, keeps_all: bool) -> None:
        self.dice, self.writer = random.Random(f"{seed} {writer}"), writer
        self.count, self.keeps_all = 0, keeps_all
        self.all: list[Event] = []
        self.latest: dict[int, Event] = {}
        self.counts, self.amounts = Counter[int](), Counter[int]()
        self.windows: dict[datetime, tuple[int, int]] = {}
        self.watermark = EPOCH

    def batch(self) -> list[Event]:
        at, dice = EPOCH + self.count // BATCH * BATCH_SPAN, self.dice
        batch = [
            Event(self.writer, n, dice.randrange(ACCOUNTS), dice.randrange(1, 1000), at)
            for n in range(self.count, self.count + BATCH)
        ]
        for it in batch:
            self.latest[it.account] = it
            self.counts[it.account] += 1
            self.amounts[it.account] += it.amount
        count, amount = self.windows.get(start := at.replace(microsecond=0), (0, 0))
        self.windows[start] = count + BATCH, amount + sum(it.amount for it in batch)
        self.all += batch if self.keeps_all else []
        self.count, self.watermark = self.count + BATCH, at - SECOND
        return batch


class Model:
    """One that `is_bounded` has no result with a row for each event."""

    def __init__(self, seed: int, is_bounded: bool) -> None:
        self.seed, self.is_bounded, self.bank = seed, is_bounded, Bank(seed)
        self.events = {it: Events(seed, it, not is_bounded) for it in PARTITIONS}

    def tables(self) -> dict[str, Rows]:
        bank, writers = self.bank, self.events.values()
        counts = sum((it.counts for it in writers), Counter())
        amounts = sum((it.amounts for it in writers), Counter())
        watermark = min(it.watermark for it in writers)
        tables: dict[str, Rows] = {
            "shop.accounts": list(bank.accounts.values()),
            "shop.branches": [(id, booked, txn) for id, booked, _, _, txn in bank.books()],
            "shop.owners": list(bank.owners.items()),
            "public.spend": [
                (id, it.branch, counts[id], amounts[id])
                for id, it in bank.accounts.items()
                if counts[id]
            ],
            "public.seconds": [
                (start, own.writer, *sums)
                for own in writers
                for start, sums in own.windows.items()
                if start + SECOND <= watermark
            ],
            "public.latest": [it for own in writers for it in own.latest.values()],
        }
        if not self.is_bounded:
            tables["public.receipts"] = [
                (it.writer, it.n, it.amount, bank.owners[it.account])
                for own in writers
                for it in own.all
            ]
        return tables

    def records(self) -> Rows:
        """Each event after its partition and offset."""
        return [(it.partition, it.n // 2, *it) for own in self.events.values() for it in own.all]
