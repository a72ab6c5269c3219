"""Watermarks, late rows, and when windows close."""

import random
import signal
from datetime import UTC, datetime, timedelta

import pytest

from harness import Project, Row, jsonl

FAST = ["--set", "default-checkpoint-interval=50ms"]


def source(options: str = "", delay: int = 0) -> str:
    return f"""CREATE TABLE t (s BIGINT, pad VARCHAR, ts TIMESTAMP GENERATED ALWAYS AS (to_timestamp(s)),
        WATERMARK FOR ts AS ts - INTERVAL '{delay} seconds') WITH (path = 'in', format = 'json' {options});"""


COUNTS = """SELECT CAST(extract(epoch FROM window_start) AS BIGINT) AS start, count(*) AS n
    FROM tumble(t, ts, INTERVAL '10 seconds') GROUP BY window_start, window_end;"""


def at(*seconds: int | None) -> str:
    return jsonl({"s": second} for second in seconds)


def counts(rows: list[Row]) -> list[tuple[int, int]]:
    return sorted((row["start"], row["n"]) for row in rows)


def test_a_late_row_is_left_out_of_windows_only_and_rejected_once(project: Project) -> None:
    project.write("in/a.json", at(1, 25, 3, 26, 19, 31))
    done = project.run(f"""{source(delay=6)} {COUNTS}
        CREATE TABLE lake.n.copy AS SELECT s FROM t; CREATE TABLE lake.n.counts AS {COUNTS}""")
    assert counts(done.rows) == counts(project.rows("n.counts")) == [(0, 1), (20, 2), (30, 1)]
    assert project.column("n.copy", "s") == [1, 3, 19, 25, 26, 31]
    assert project.rejects() == [("in/a.json:3", "late"), ("in/a.json:5", "late")]
    assert project.column("freshet.rejects", "payload") == ['{"s": 19}', '{"s": 3}']
    assert "2 late" in done.err
    assert counts(project.batch(source() + COUNTS).rows) == [(0, 2), (10, 1), (20, 2), (30, 1)]


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_lateness_does_not_depend_on_blocks_or_workers(project: Project, workers: int) -> None:
    rng, late, expected = random.Random(3), [], {}
    for file, offset in [("in/a.json", 0), ("in/b.json", 700)]:
        times = [offset + row // 10 - rng.choice([0, 0, 0, 4, 6, 300]) for row in range(12_000)]
        project.write(file, jsonl({"s": time, "pad": "x" * 200} for time in times))
        greatest = times[0]
        for line, time in enumerate(times, 1):
            if time < greatest - 5:
                late.append((f"{file}:{line}", "late"))
            else:
                expected[time // 10 * 10] = expected.get(time // 10 * 10, 0) + 1
            greatest = max(greatest, time)
    done = project.run(source(delay=5) + COUNTS, "--parallelism", workers, *FAST)
    assert counts(done.rows) == sorted(expected.items())
    assert project.rejects() == sorted(late)


def test_a_time_from_the_future_is_a_reject_and_moves_nothing(project: Project) -> None:
    year_2099 = int(datetime(2099, 1, 1, tzinfo=UTC).timestamp())
    project.write("in/a.json", at(year_2099, 1, year_2099, 2, None))
    project.write("in/b.json", at(3))
    assert counts(project.run(source() + COUNTS).rows) == [(0, 3)]
    reasons = [("in/a.json:1", "future"), ("in/a.json:3", "future"), ("in/a.json:5", "no_time")]
    assert project.rejects() == reasons


def test_one_fast_clock_makes_no_other_file_late(project: Project) -> None:
    now = int(datetime.now(UTC).timestamp())
    project.write("in/fast.json", at(now + int(timedelta(hours=20).total_seconds())))
    project.write("in/right.json", at(now))
    with project.start(source(", follow = true") + COUNTS + "SELECT s FROM t;") as running:
        running.until(lambda: len(running.rows()) == 2)
        project.append("in/right.json", at(now + 20))
        running.until(lambda: any("n" in row for row in running.rows()))
        assert "0 rejected, 0 late" in running.stop().err


def test_the_end_of_input_closes_the_open_windows_and_no_later_ones(project: Project) -> None:
    project.write("in/a.json", at(1, 12))
    assert counts(project.run(source(delay=60) + COUNTS).rows) == [(0, 1), (10, 1)]
    project.write("in/b.json", at(19, 20))
    assert counts(project.run(source(delay=60) + COUNTS).rows) == [(20, 1)]
    assert project.rejects() == [("in/b.json:1", "late")]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_windows_open(project: Project, how: int) -> None:
    project.write("in/a.json", at(1, 12))
    script = source(", follow = true") + COUNTS
    with project.start(script, "--parallelism", 4) as running:
        running.until(running.rows)
        done = running.stop(how)
    assert (done.code, counts(done.rows)) == (0, [(0, 1)])
    project.append("in/a.json", at(15, 20))
    assert counts(project.run(script, "--until-caught-up").rows) == [(10, 2)]


def test_a_silent_file_holds_the_watermark_until_it_is_idle(project: Project) -> None:
    project.write("in/quiet.json", at(1))
    project.write("in/busy.json", at(2, 35))
    script = source(", follow = true, idle_timeout = '1h'") + COUNTS
    assert project.run(script, "--until-caught-up").rows == []
    with project.start(script.replace("1h", "300ms")) as running:
        running.until(running.rows)
        assert counts(running.stop().rows) == [(0, 2)]


def test_idle_advance_lets_the_clock_close_the_last_window(project: Project) -> None:
    project.write("in/a.json", at(1, 2))
    options = ", follow = true, idle_timeout = '100ms', idle_advance = true"
    with project.start(source(options) + COUNTS) as running:
        running.until(running.rows)
        assert counts(running.stop().rows) == [(0, 2)]


def test_a_union_waits_for_its_slowest_source(project: Project) -> None:
    project.write("in/a.json", at(1, 50))
    project.write("other/a.json", at(2, 11))
    first = source(", follow = true")
    second = first.replace("TABLE t", "TABLE u").replace("'in'", "'other'")
    both = "CREATE VIEW v AS SELECT ts FROM t UNION ALL SELECT ts FROM u;"
    done = project.run(first + second + both + COUNTS.replace("(t,", "(v,"), "--until-caught-up")
    assert counts(done.rows) == [(0, 2)]


def test_windows_that_could_never_close_are_refused(project: Project) -> None:
    script = "CREATE TABLE t (ts TIMESTAMP) WITH (path = 'in', format = 'json', follow = true);"
    assert "WATERMARK FOR" in project.run(script + COUNTS, code=2).err


@pytest.mark.parametrize("mode", ["run", "batch"])
def test_a_random_filter_samples_a_session_without_cutting_it(project: Project, mode: str) -> None:
    times = (f"2026-01-01 10:{it // 60:02}:{it % 60:02}" for it in range(200))
    project.append("in/a.json", jsonl({"ts": it} for it in times))
    script = """CREATE TABLE t (ts TIMESTAMP) WITH (path = 'in', format = 'json');
        SELECT window_start FROM session(t, ts, INTERVAL '2 seconds') WHERE random() < 0.5"""
    rows = getattr(project, mode)(script).rows
    assert 0 < len(rows) < 200
    assert {row["window_start"] for row in rows} == {"2026-01-01T10:00:00"}
