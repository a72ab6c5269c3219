"""The rows of a copy, their indexes, and how changes are applied to them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import zip_longest
from math import isnan
from typing import Any

from freshet.wire import FreshetError

Row = dict[str, Any]
Columns = Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Change:
    """An insert has no `old` row, and a delete no `new` one."""

    old: Row | None
    new: Row | None


def typed(rows: list[Row], columns: Columns) -> list[Row]:
    """Every fraction has been read as a `Decimal`, and these columns hold floats."""
    for name in (it["name"] for it in columns if it["type"] in ("DOUBLE", "REAL")):
        for row in rows:
            row[name] = row[name] if row[name] is None else float(row[name])
    return rows


def hashable(value: object) -> Hashable:
    if isinstance(value, list):
        return tuple(map(hashable, value))
    if isinstance(value, dict):
        return tuple((key, hashable(it)) for key, it in value.items())
    if isinstance(value, float):
        # So that 0.1 finds a DECIMAL, and a NaN finds itself.
        return "NaN" if isnan(value) else Decimal(repr(value))
    return value


class Rows:
    def __init__(
        self, columns: Columns, key: Sequence[str] | None, indexes: Iterable[Sequence[str]]
    ) -> None:
        self.columns, self.key, self.count = columns, key, 0
        self.position: str | None = None
        # By identity. Only a view without a key has several copies of a row.
        self._held: dict[str, list[Row]] = {}
        # By their columns, then by their values, and then by a row's `id`.
        self._indexes: dict[tuple[str, ...], dict[Hashable, dict[int, Row]]] = {
            tuple(sorted(it)): {} for it in [*indexes, *([] if key is None else [key])]
        }
        names = {it["name"] for it in columns}
        if missing := {name for it in self._indexes for name in it} - names:
            raise FreshetError(f"the view has no column {min(missing)!r} to index")

    def __iter__(self) -> Iterator[Row]:
        return (row for copies in self._held.values() for row in copies)

    def find(self, values: Mapping[str, object]) -> list[Row]:
        names = tuple(sorted(values))
        if names not in self._indexes:
            raise FreshetError(
                f"the copy has no index on {', '.join(names)}", help="add one with `indexes`"
            )
        return list(
            self._indexes[names].get(tuple(hashable(values[it]) for it in names), {}).values()
        )

    def apply(self, rows: list[Row]) -> list[Change]:
        gone: dict[str, list[Row]] = {}
        changes = []
        for row in typed(rows, self.columns):
            comes = row.pop("_op", None) != "delete"
            identity = repr([row[it] for it in (row if self.key is None else self.key)])
            copies = self._held.setdefault(identity, [])
            if comes:
                copies.append(row)
                changes.append(Change(gone[identity].pop() if gone.get(identity) else None, row))
            elif not copies:
                raise FreshetError("a change deletes a row that the copy lacks")
            else:
                row = copies.pop()
                gone.setdefault(identity, []).append(row)
            if not copies:
                del self._held[identity]
            self._index(row, comes)
        return [Change(it, None) for copies in gone.values() for it in copies] + changes

    def _index(self, row: Row, comes: bool) -> None:
        self.count += 1 if comes else -1
        for names, index in self._indexes.items():
            values = tuple(hashable(row[it]) for it in names)
            if comes:
                index.setdefault(values, {})[id(row)] = row
            elif index[values].pop(id(row)) and not index[values]:
                del index[values]

    def since(self, old: "Rows | None") -> list[Change]:
        """What leads from `old` to these, deletes first."""
        before = old._held if old else {}
        pairs = (
            it
            for identity in before | self._held
            for it in zip_longest(before.get(identity, []), self._held.get(identity, []))
        )
        return sorted(
            (Change(a, b) for a, b in pairs if repr(a) != repr(b)),
            key=lambda it: it.new is not None,
        )
