"""The edges of Freshet's own SQL, and of what it mends in DataFusion's."""

import pytest

from harness import Project

T = "CREATE VIEW t (id, ts) AS VALUES (1, TIMESTAMP '2024-03-31 12:00:00'), (2, NULL);\n"
DAY = "INTERVAL '1 day'"


@pytest.mark.parametrize(
    ("relation", "said"),
    [
        ("session(t, ts)", "not the arguments of session"),
        (f"session(t, ts, {DAY}, zone => 'UTC')", "not the arguments of session"),
        (f"session(t, ts, {DAY}, id, {DAY})", "max_length =>"),
        ("session(t, ts, INTERVAL '0 seconds')", "positive interval"),
        (f"session(t, ts, {DAY}, max_length => INTERVAL '1 month')", "fixed length"),
        (f"tumble(t, ts, {DAY}, max_length => {DAY})", "not the arguments of tumble"),
        (f"tumble(t, ts, {DAY}, zone => 'Europe/Bern')", "no time zone 'Europe/Bern'"),
        (f"tumble(t, ts, {DAY}, zone => id)", "no time zone id"),
        (f"tumble(t, ts::date, {DAY}, zone => 'UTC')", "needs a timestamp"),
        ("tumble(t, ts, INTERVAL '24 hours', zone => 'UTC')", "not INTERVAL '24 hours'"),
        ("tumble(t, ts, INTERVAL '1 month 1 day', zone => 'UTC')", "whole days or whole months"),
        (f"hop(t, ts, {DAY}, INTERVAL '1 month', zone => 'UTC')", "both be days"),
        (f"hop(t, ts, INTERVAL '2 days', {DAY}, zone => 'UTC')", "slide comes first"),
        ("t a ASOF JOIN t b", "no condition"),
        ("t a ASOF JOIN t b ON a.id = b.id", "exactly one of"),
        ("t a ASOF JOIN t b ON a.id > b.id AND a.ts > b.ts", "exactly one of"),
        ("t a ASOF JOIN t b ON a.ts > b.ts AND b.id = 1", "only compares its two sides"),
        ("t a ASOF JOIN t b ON a.ts > b.ts OR a.id = b.id", "only compares its two sides"),
        ("t a ASOF JOIN t b ON a.ts > b.tss", "did you mean `ts`"),
        ("t a ASOF JOIN t b ON a.ts > (b.id = 1)", "Timestamp"),
        ("t a ASOF JOIN t b USING (id, ts)", "USING"),
        ("t a ASOF FULL JOIN t b ON a.ts > b.ts", "ASOF FULL JOIN"),
        ("t a ASOF INNER JOIN t b MATCH_CONDITION (a.ts > b.ts)", "without a match is kept"),
        ("t a LEFT ASOF JOIN t b ON a.ts > b.ts", "write `ASOF LEFT JOIN`"),
        ("t a JOIN t b USING (idd)", "left side of the join has no column `idd`"),
        ("t a JOIN t b USING (a.id)", "without a table"),
        ("t a JOIN t FOR SYSTEM_TIME AS OF a.ts b ON true", "ASOF JOIN"),
        (f"t GROUP BY tumble(ts, {DAY})", "a window is written in FROM"),
        (f"TABLE(TUMBLE(TABLE t, DESCRIPTOR(ts), {DAY}))", "a window is written in FROM"),
        ("t a WHERE EXISTS (SELECT 1 FROM t WHERE id = a.id GROUP BY CUBE (ts))", "grouping sets"),
        ("t a WHERE id = (SELECT max(a.id) FROM t)", "outer columns alone"),
        ("t a LEFT JOIN t b ON EXISTS (SELECT 1 FROM t WHERE id = a.id + b.id)", "both sides"),
        ("t a JOIN t b USING (id) JOIN t c ON true WHERE id = 1", "Ambiguous"),
        ("changes(SELECT * FROM t)", "changes((SELECT"),
        ("t WHERE (id, ts) IN (SELECT id, ts FROM t)", "EXISTS"),
        ("t" + " ASOF JOIN t b ON t.ts > b.ts" * 33, "at most 32"),
    ],
    ids=lambda text: text[:60],
)
def test_what_has_no_clear_meaning_is_refused(project: Project, relation: str, said: str) -> None:
    assert said in project.batch(f"{T}SELECT * FROM {relation}", code=2).err


@pytest.mark.parametrize(
    ("window", "start", "end"),
    [
        (f"session(t, ts, {DAY})", "2024-03-31T12:00:00", "2024-04-01T12:00:00"),
        (
            f"tumble(t, ts, {DAY}, zone => 'Europe/Berlin')",
            "2024-03-30T23:00:00",
            "2024-03-31T22:00:00",
        ),
    ],
)
def test_a_row_without_a_time_is_in_no_window(
    project: Project, window: str, start: str, end: str
) -> None:
    rows = project.batch(f"{T}SELECT id, window_start, window_end FROM {window}").rows
    assert rows == [{"id": 1, "window_start": start, "window_end": end}]


def test_asof_is_still_a_name(project: Project) -> None:
    query = """WITH asof AS (SELECT id AS asof FROM t)
        SELECT count(*) AS n FROM asof JOIN t a ON a.id = asof LEFT JOIN t b ON b.id = asof.asof"""
    assert project.batch(T + query).rows == [{"n": 2}]


def test_an_asof_join_stands_wherever_a_join_does(project: Project) -> None:
    query = """SELECT x.id, (SELECT count(*) FROM t a ASOF JOIN t b ON a.ts >= b.ts::date) AS n
        FROM (t x JOIN t y ON x.id = y.id ASOF LEFT JOIN t z ON y.id > z.id) JOIN t w ON w.id = z.id"""
    assert project.batch(T + query).rows == [{"id": 2, "n": 1}]


def test_an_asof_join_of_one_key_is_not_quadratic(project: Project) -> None:
    query = """SELECT sum(a.value - b.value) AS behind
        FROM range(300000) a ASOF JOIN range(0, 300000, 2) b ON a.value >= b.value"""
    assert project.batch(query).rows == [{"behind": 150_000}]


@pytest.mark.parametrize(
    "query",
    [
        """SELECT array_agg(id ORDER BY id DESC) AS down, string_agg(k, '' ORDER BY id) AS up,
           string_agg(k, '' ORDER BY id % 2, k) AS other FROM u GROUP BY id / 9""",
        """SELECT array_agg(DISTINCT id ORDER BY id DESC) AS down, string_agg(k, '' ORDER BY id) AS up,
           string_agg(k, '' ORDER BY id % 2, k) AS other FROM (SELECT * FROM u ORDER BY id DESC)""",
        """SELECT array_agg(id) OVER (ORDER BY id DESC ROWS BETWEEN 9 PRECEDING AND 9 FOLLOWING) AS down,
           string_agg(k, '') OVER (ORDER BY id) AS up, 'bac' AS other FROM u ORDER BY id DESC LIMIT 1""",
    ],
    ids=["groups", "sorted input", "over"],
)
def test_each_aggregate_keeps_its_own_order(project: Project, query: str) -> None:
    rows = "CREATE VIEW u (id, k) AS VALUES (1, 'a'), (3, 'c'), (2, 'b');"
    assert project.batch(rows + query).rows == [{"down": [3, 2, 1], "up": "abc", "other": "bac"}]


def test_a_field_is_read_above_an_unnest(project: Project) -> None:
    project.write("in.json", '{"id": 1, "l": [1, 2]}\n')
    query = "SELECT s['a'] AS a FROM (SELECT named_struct('a', id) AS s, unnest(l) FROM 'in.json')"
    assert project.batch(query).rows == [{"a": 1}, {"a": 1}]


@pytest.mark.parametrize("mode", ["run", "batch"])
def test_subqueries_on_tables_of_one_name_are_not_taken_for_equal(
    project: Project, mode: str
) -> None:
    project.write("a/x.csv", "n\n1\n")
    project.write("b/x.csv", "n\n1\n2\n")
    counted = ["'a/x.csv'", "'b/x.csv'", "'b/x.csv' WHERE n > 2", "range(3)", "range(4)"]
    digits = " || ".join(f"(SELECT count(*) FROM {it})::VARCHAR" for it in counted)
    assert getattr(project, mode)(f"SELECT {digits} AS counts").rows[-1]["counts"] == "12034"


@pytest.mark.parametrize("mode", ["run", "batch"])
def test_a_random_filter_samples_groups_and_not_their_rows(project: Project, mode: str) -> None:
    groups = "SELECT value % 50 AS k, count(*) AS n FROM range(500) GROUP BY k"
    query = f"SELECT * FROM ({groups}) WHERE random() < 0.5"
    if mode == "run":
        assert "`random()` can't be used" in project.run(query, code=2).err
    else:
        assert {row["n"] for row in project.batch(query).rows} == {10}


def test_using_in_a_subquery_hides_no_column_outside_it(project: Project) -> None:
    inner = "SELECT * FROM range(3) a JOIN range(2) b USING (value)"
    query = f"SELECT * FROM ({inner}) a JOIN range(2) b ON a.value = b.value + 1"
    assert project.freshet("sql", "--format", "csv", "-e", query).out == "value,value\n1,0\n"


def test_stacked_correlated_subqueries_have_a_limit(project: Project) -> None:
    rows = "range(3)"
    for _ in range(30):
        rows = f"(SELECT (SELECT count(*) FROM range(3) WHERE value < x.value) value FROM {rows} x)"
    assert "more than 250 correlated" in project.sql(f"SELECT * FROM {rows}", code=2).err


def test_a_recursive_query_keeps_the_columns_that_only_its_recursion_reads(
    project: Project,
) -> None:
    recursion = "SELECT 1 a, 5 b UNION ALL SELECT b, a + 100 FROM r WHERE a < 3"
    for name in "r", "r (a, b)":
        done = project.sql(f"WITH RECURSIVE {name} AS ({recursion}) SELECT a FROM r")
        assert done.rows == [{"a": 1}, {"a": 5}]
