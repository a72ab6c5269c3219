"""The whole product at once, against a model: under `--faults N` seeded faults, and under `--steady SECONDS` of load.

The seed fixes the data, the faults and their lengths. Where in the server's work each lands is up to the machine.
`-n0 -s` shows the progress.
"""

import time
from collections import Counter

import pytest

from postgres import Database, on_18
from whole import gauges
from whole.checks import check_exactly, check_in_passing, check_logs
from whole.disks import LimitedFiles, Tmpfs
from whole.faults import KINDS, schedule
from whole.model import Model
from whole.system import PIPELINES, running

# In a run of fewer seconds, caches, journals and histories still fill in its middle.
LONG_ENOUGH = 600


@on_18
def test_every_result_is_exact_after_faults(db: Database, pytestconfig: pytest.Config) -> None:
    seed, length = pytestconfig.getoption("seed"), pytestconfig.getoption("faults") or len(KINDS)
    struck, began, last = Counter[str](), time.monotonic(), "none"
    has_tmpfs = pytestconfig.getoption("tmpfs")
    disk = Tmpfs(db.project.dir / ".freshet") if has_tmpfs else LimitedFiles()
    try:
        with running(db, Model(seed, is_bounded=False), disk, {}) as system:
            for nth, (fault, dice) in enumerate(schedule(seed, length), 1):
                last = f"number {nth}, {fault.__name__}"
                pause, may_recover = dice.uniform(0, 0.15), dice.random() < 0.25
                fault(system, dice)
                struck[fault.__name__] += 1
                # Most faults come while the system recovers from those before.
                if may_recover or nth % len(KINDS) == 0:
                    system.until_recovered()
                if nth % len(KINDS) == 0:
                    check_in_passing(system)
                if nth % 200 == 0 and nth < length:
                    check_exactly(system)
                    print(f"exact after {nth} faults and {time.monotonic() - began:.0f} s")
                time.sleep(pause)
            system.until_recovered()
            system.until(lambda: system.janitor.acknowledged, "maintenance")
            check_exactly(system)
        check_logs(system)
    except BaseException as error:
        error.add_note(f"The last fault was {last}. The server's logs are in {db.project.dir}.")
        options = f"--faults {length} --seed {seed}" + " --tmpfs" * has_tmpfs
        error.add_note(f"Repeat: scripts/test tests/test_whole.py {options}")
        raise
    print(f"exact after {dict(struck)}, in {time.monotonic() - began:.0f} s: {system.summary()}")
    assert len(struck) == len(KINDS)


@on_18
def test_steady_load_levels_off(db: Database, pytestconfig: pytest.Config) -> None:
    seconds, model = pytestconfig.getoption("steady"), Model(pytestconfig.getoption("seed"), True)
    tenths: list[list[gauges.Sample]] = [[] for _ in range(10)]
    with running(db, model, LimitedFiles(), {"default-checkpoint-interval": "1s"}) as system:
        print("\n" + gauges.line("tenth", [it.name for it in gauges.GAUGES]))
        for nth, samples in enumerate(tenths, 1):
            end = time.monotonic() + seconds / 10
            while not samples or time.monotonic() < end:
                time.sleep(min(1, seconds / 30))
                system.check()
                samples.append(gauges.sample(system.server))
            print(gauges.line(nth, [f"{it:.1f}" for it in gauges.medians(samples)]), flush=True)
        check_exactly(system)
        assert [system.server.status(it)["restarts"] for it in PIPELINES] == [0] * len(PIPELINES)
    check_logs(system)
    print(f"exact after {seconds} s: {system.summary()}")
    assert seconds < LONG_ENOUGH or gauges.growth(tenths) == []


def test_growth_is_told_from_warming_up() -> None:
    warming = [[(min(nth, 3) * 100, 20, 30, 8)] for nth in range(10)]
    leaking = [[(100 + nth * 10, 20 + nth * 2, 30, 8)] for nth in range(10)]
    assert gauges.growth(warming) == []
    assert gauges.growth(leaking) == [
        "memory (MB) grew from 145.0 to 185.0",
        "open files grew from 29.0 to 37.0",
    ]
