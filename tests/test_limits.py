"""Tries each limit just inside, just past and far past, under caps on memory and time.

`--heavy-limits` adds those that need a release binary. Their names end in `in_full`.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pytest

from harness import ROOT
from limits import (
    backlogs,
    connectors,
    counts,
    declarations,
    doors,
    files,
    histories,
    identities,
    plants,
    records,
    servers,
    sql,
    streams,
)
from limits.rig import Limit, Refused, Rig
from limits.stated import STATED

AREAS = {"sql": sql, "files": files, "streams": streams, "doors": doors, "declared": declarations}
AREAS |= {"counts": counts, "servers": servers, "identities": identities, "connectors": connectors}
AREAS |= {"records": records}
AREAS |= {"backlogs": backlogs, "plants": plants}
AREAS |= {"histories": histories}
LIMITS = {f"{area}-{it.name}": it for area, module in AREAS.items() for it in module.LIMITS}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "limit" not in metafunc.fixturenames:
        return
    chosen = {}
    for name, it in LIMITS.items():
        if not it.is_heavy:
            chosen[name] = replace(it, inside=it.light or it.inside)
        if (it.is_heavy or it.light) and metafunc.config.getoption("--heavy-limits"):
            chosen[f"{name} in full"] = replace(it, is_heavy=True)
    metafunc.parametrize("limit", chosen.values(), ids=[re.sub(r"\W", "_", it) for it in chosen])


@pytest.fixture(scope="module")
def shared(tmp_path_factory: pytest.TempPathFactory) -> Iterator[list[Rig]]:
    """The last of them is in use."""
    with ExitStack() as stack:
        yield [Rig(tmp_path_factory.mktemp("limits"), stack)]


@pytest.fixture
def rig(limit: Limit, shared: list[Rig], tmp_path: Path) -> Iterator[Rig]:
    """A heavy limit may fill its servers, and one that failed may have left them dead."""
    if limit.is_heavy:
        with ExitStack() as stack:
            yield Rig(tmp_path, stack)
        return
    if any(it.process.poll() is not None for it in shared[-1].servers):
        shared.append(Rig(tmp_path, shared[-1].stack))
    yield shared[-1]


def test_it_works_inside_and_is_refused_past(rig: Rig, limit: Limit) -> None:
    assert rig.attempt(limit, limit.inside or limit.most)
    for n in (limit.most + 1, limit.most * 10) if limit.past is None else limit.past:
        with pytest.raises(Refused, match=re.escape(limit.says)):
            rig.attempt(limit, n)
    for server in rig.servers:
        assert server.value("SELECT 1") == 1


def test_each_row_of_the_manual_s_tables_is_tried() -> None:
    section = (ROOT / "docs/guarantees.md").read_text().partition("\n## Limits\n")[2]
    tables = re.findall(r"^\| What .*\n.*\n((?:\|.*\n)+)", section, re.MULTILINE)
    rows = [it.split("|")[1].strip() for it in "".join(tables).splitlines()]
    assert [re.sub(r"\[(.*?)]\(.*?\)", r"\1", it) for it in rows] == list(STATED)
    for case in chain(*STATED.values()):
        file, _, test = case.partition("::")
        assert f" {test}(" in (ROOT / file).read_text() if test else case in LIMITS, case
