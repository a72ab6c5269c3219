"""Sources whose rows change, and `changes(…)`. The oracle is a Python dict or Counter."""

import base64
import json
import random
from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import Project, Row, apply_changes, jsonl

KEYED = "id BIGINT PRIMARY KEY, name VARCHAR NOT NULL, n BIGINT"
KEYLESS = "id BIGINT, name VARCHAR, n BIGINT"


def table(columns: str, more: str = "", format: str = "debezium_json") -> str:
    columns = f"({columns})" if columns else ""
    return f"CREATE TABLE t {columns} WITH (path = 'in', format = '{format}'{more});"


def event(op: str, before: Row | None = None, after: Row | None = None) -> Row:
    return {"before": before, "after": after, "source": {"table": "t"}, "op": op, "ts_ms": 1}


def row(id: int, name: str | None = "a", n: int | None = 1) -> Row:
    return {"id": id, "name": name, "n": n}


def bag(rows: Iterable[Row]) -> Counter[str]:
    return Counter(map(json.dumps, rows))


def answer(project: Project, script: str) -> list[Row]:
    """The rows of a batch, which a stream must end with too."""
    rows = project.batch(script).rows
    streamed: Counter[str] = Counter()
    apply_changes(streamed, project.run(script, "--reset").rows)
    assert streamed == bag(rows)
    return sorted(rows, key=json.dumps)


def test_a_key_has_its_last_row(project: Project) -> None:
    first = [event("r", None, row(id)) for id in (1, 2, 3, 4)]
    second = [
        event("u", None, row(1, "b")),
        event("u", row(2), row(5, "moved")),
        event("d", {"id": 3}),
        None,
        {"schema": None, "payload": event("d", row(4, None, None))},
        {"schema": None, "payload": None},
        event("c", None, row(4, "again", None)),
        event("d", {"id": 99}),
    ]
    project.write("in/part-9.json", jsonl(first))
    project.write("in/part-10.json", jsonl(second))
    rows = answer(project, table(KEYED) + "SELECT * FROM t")
    assert rows == [row(1, "b"), row(4, "again", None), row(5, "moved")]
    assert answer(project, table(KEYED) + "SELECT id FROM t WHERE name = 'a'") == []
    assert answer(project, table(KEYED) + "SELECT t.name FROM t WHERE id = 1") == [{"name": "b"}]
    assert answer(project, table(KEYED) + "SELECT count(*) AS n FROM t") == [{"n": 3}]
    joined = "SELECT count(*) AS n FROM t a JOIN t b USING (id)"
    assert answer(project, table(KEYED) + joined) == [{"n": 3}]
    described = project.batch(table(KEYED) + "DESCRIBE t").rows
    assert [(it["name"], it["nullable"]) for it in described] == [
        ("id", False),
        ("name", False),
        ("n", True),
    ]


def test_a_batch_computes_nothing_from_a_replaced_row(project: Project) -> None:
    events = [event("c", None, row(id, "1", 0)) for id in (1, 2)]
    events += [event("u", None, row(id, "1", id)) for id in (1, 2)]
    project.write("in/a.json", jsonl(events[::2] + events[1::2] + [event("c", None, row(3))]))
    query = "SELECT id FROM t WHERE 2 / n = 1"
    assert project.batch(table(KEYED) + query).rows == [{"id": 2}]


def test_without_a_key_rows_are_counted(project: Project) -> None:
    events = [event("c", None, row(1, None))] * 3 + [event("c", None, row(2))]
    events += [event("d", row(1, None)), event("u", row(2), row(2, "b")), event("d", row(9))]
    project.write("in/a.json", jsonl(events))
    script = table(KEYLESS)
    assert answer(project, script + "SELECT * FROM t") == [row(1, None)] * 2 + [row(2, "b")]
    assert answer(project, script + "SELECT DISTINCT * FROM t") == [row(1, None), row(2, "b")]
    assert answer(project, script + "SELECT n FROM t") == [{"n": 1}] * 3
    assert answer(project, script + "SELECT count(*) AS n FROM t") == [{"n": 3}]


@pytest.mark.parametrize("format", ["json", "csv", "parquet"])
@pytest.mark.parametrize("columns", [KEYLESS + ",", ""], ids=["declared", "inferred"])
def test_any_source_can_have_a_key(project: Project, format: str, columns: str) -> None:
    files = {"2": [row(1), row(1, "b"), row(1, "a", 2)], "10": [row(1, "b", 3), row(2)]}
    for name, rows in files.items():
        lines = ["id,name,n", *(",".join(map(str, it.values())) for it in rows)]
        path = project.write(f"in/{name}", jsonl(rows) if format == "json" else "\n".join(lines))
        if format == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
    script = table(columns + "PRIMARY KEY (id, name) NOT ENFORCED", format=format)
    assert answer(project, script + "SELECT * FROM t") == [row(1, "a", 2), row(1, "b", 3), row(2)]


def test_generated_and_metadata_columns(project: Project) -> None:
    events = [event("c", None, row(id, n=5)) for id in (1, 2, 3)]
    project.write("in/a.json", jsonl([*events, event("d", row(1, "", 0)), event("d", {"id": 2})]))
    columns = f"{KEYLESS}, k AS (id * 2) PRIMARY KEY, r AS (10 / n) NOT NULL, line METADATA"
    rows = answer(project, table(columns) + "SELECT * FROM t")
    assert rows == [row(3, n=5) | {"k": 6, "r": 2, "line": 3}]


@pytest.mark.parametrize("columns", [KEYED, KEYLESS], ids=["keyed", "keyless"])
def test_restarts_and_parallelism_change_nothing(project: Project, columns: str) -> None:
    chance, rows, printed = random.Random(1), dict[int, Row](), Counter[str]()
    script = table(columns, ", follow = true") + "SELECT * FROM t"
    for step, parallelism in enumerate([2, 1, 4, 3]):
        events = []
        for _ in range(12_000):
            id = chance.randrange(500)
            old, new = rows.pop(id, None), row(id, chance.choice("abc"), chance.randrange(3))
            if old and chance.random() < 0.3:
                events.append(event("d", old))
            else:
                events.append(event("u" if old else "c", old, new))
                rows[id] = new
        project.append(f"in/{step * 4}.json", jsonl(events[:9_000]))
        project.append(f"in/{step * 4 + 4}.json", jsonl(events[9_000:]))
        done = project.run(script, "--until-caught-up", "--parallelism", parallelism)
        apply_changes(printed, done.rows)
        assert printed == bag(rows.values())
    assert bag(project.batch(script).rows) == printed


def test_a_file_that_comes_late_keeps_its_place(project: Project) -> None:
    script, printed = table(KEYED, ", follow = true") + "SELECT * FROM t", Counter[str]()
    project.write("in/x/2.json", jsonl([event("d", row(1)), event("u", None, row(2, "b"))]))
    apply_changes(printed, project.run(script, "--until-caught-up").rows)
    project.write("in/x/1.json", jsonl(event("c", None, row(id)) for id in (1, 2, 3)))
    apply_changes(printed, project.run(script, "--until-caught-up").rows)
    assert printed == bag([row(2, "b"), row(3)])
    moved = project.run(script.replace("'in'", "'in/x'"), "--until-caught-up", code=2)
    assert "starts in another folder" in moved.err


def test_the_changes_of_a_log_are_its_images(project: Project) -> None:
    events = [event("c", None, row(1)), event("u", row(1), row(1, "b")), event("d", {"id": 1})]
    project.write("in/a.json", jsonl(events))
    images = [row(1), row(1), row(1, "b"), row(1, None, None)]
    expected = [it | {"_op": op} for it, op in zip(images, ["insert", "delete"] * 2, strict=True)]
    script = table(KEYED) + "SELECT * FROM changes(t)"
    assert project.batch(script).rows == project.run(script).rows == expected
    script = table(KEYED) + "SELECT c.id FROM changes(t) c WHERE c._op = 'delete'"
    assert project.batch(script).rows == project.run(script, "--reset").rows == [{"id": 1}] * 2


def test_the_changes_of_other_relations(project: Project) -> None:
    project.write("in/a.json", jsonl([row(1), row(2)]))
    plain = table(KEYLESS, format="json")
    script = plain + "SELECT t.id, _op FROM changes(t)"
    inserts = [{"id": id, "_op": "insert"} for id in (1, 2)]
    assert project.batch(script).rows == project.run(script).rows == inserts

    script = plain + "CREATE VIEW v AS SELECT name, count(*) AS n FROM t GROUP BY name;"
    script += "SELECT name, _op FROM changes(v)"
    assert project.run(script, "--reset").rows == [{"name": "a", "_op": "insert"}]
    project.write("in/b.json", jsonl([row(3)]))
    assert [it["_op"] for it in project.run(script).rows] == ["delete", "insert"]
    assert project.batch(script).rows == [{"name": "a", "_op": "insert"}]


def test_an_edit_cant_leave_a_row_that_came_without_its_going(project: Project) -> None:
    script = """CREATE TABLE t (id INT, name VARCHAR) WITH (path = 'in/');
        CREATE VIEW v AS SELECT name FROM (SELECT name, max(id) AS id FROM t GROUP BY name) WHERE id < 5;
        CREATE TABLE told AS SELECT name, _op AS op FROM changes(v)"""
    project.write("in/a.json", jsonl([row(1)]))
    project.run(script)
    project.write("in/b.json", jsonl([row(9)]))
    assert "changes 1 of" in project.run(script.replace("< 5", "< 1"), code=2).err
    project.run(script.replace("_op AS", "upper(_op) AS"))
    assert sorted(project.column("public.told", "op")) == ["DELETE", "insert"]


def test_printed_envelopes_read_back(project: Project) -> None:
    columns = "id INT PRIMARY KEY, d DECIMAL(20, 2), b BYTEA, day DATE, at TIMESTAMP, l BYTEA[]"
    values = {"d": 1234, "b": "00ff", "day": "2024-03-10", "at": "2024-03-10 01:02:03", "l": ["01"]}
    source = f"CREATE TABLE s ({columns}) WITH (path = 'rows', format = 'json');"
    script = f"""{source} CREATE TABLE o WITH (connection = 'stdout', format = 'debezium_json');
        INSERT INTO o SELECT * FROM s"""
    for step in range(2):
        project.write(f"rows/{step}.json", jsonl([{"id": 1} | values | {"d": step}]))
        done = project.run(script, file="out.sql")
        assert [it["op"] for it in done.rows] == ["cu"[step]]
        project.append("in/a.json", done.out)
    expected = project.batch(source + "SELECT * FROM s").rows
    for columns_read in (columns, columns.replace("PRIMARY KEY", "")):
        assert answer(project, table(columns_read) + "SELECT * FROM t") == expected


def test_columns_are_inferred_from_the_schema(project: Project) -> None:
    decimal = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    fields = [
        {"field": "id", "type": "int32"},
        {"field": "price", "type": "bytes"} | decimal,
        {"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
    ]
    schema = {"fields": [{"field": it, "fields": fields} for it in ("before", "after")]}
    price = base64.b64encode((-1250).to_bytes(2, signed=True)).decode()
    after = {"id": 1, "price": price, "at": 1529507596945104}
    project.write("in/a.json", jsonl([{"schema": schema, "payload": event("c", None, after)}]))
    expected = [{"id": 1, "price": -12.5, "at": "2018-06-20T15:13:16.945104"}]
    for columns in ("", "PRIMARY KEY (id)"):
        assert answer(project, table(columns) + "SELECT * FROM t") == expected


@pytest.mark.parametrize(
    ("columns", "bad", "message"),
    [
        (KEYED, event("t"), "truncate"),
        (KEYED, event("d", {"name": "a"}), "column `id`"),
        (KEYED, event("u", row(1), row(1, None)), "column `name`"),
        (KEYED, row(1), "no `op`"),
        (KEYLESS, event("u", None, row(1)), "PRIMARY KEY"),
        (KEYLESS, event("d", {"id": 1}), "`before` has no `name`"),
    ],
)
def test_a_bad_event_fails_the_run(project: Project, columns: str, bad: Row, message: str) -> None:
    project.write("in/a.json", jsonl([event("c", None, row(1)), bad]))
    write = "CREATE TABLE lake.n.o AS SELECT * FROM changes(t)"
    for run in (project.batch, project.run):
        error = run(table(columns) + write, code=1).err
        assert "in/a.json:2" in error and message in error
    skipping = table(columns, ", on_error = 'skip'") + "SELECT * FROM t"
    assert answer(project, skipping) == [row(1)]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (table("id INT, PRIMARY KEY (di)"), "no column `di`"),
        (table("a INT PRIMARY KEY, b INT PRIMARY KEY"), "one PRIMARY KEY at most"),
        (table("a INT, PRIMARY KEY (a, a)"), "named twice"),
        (table("ts TIMESTAMP, WATERMARK FOR ts AS ts"), "can't have a WATERMARK"),
        (table("a INT, line METADATA"), "`line` differs"),
        (table("a INT", ", decimal_format = 'text'", "json"), "doesn't apply to json"),
        ("CREATE TABLE lake.n.t (a INT PRIMARY KEY)", "only a source has a PRIMARY KEY"),
        (table(KEYED) + "SELECT * FROM changes(t, 1)", "takes one table"),
        (table("_op INT") + "SELECT * FROM changes(t)", "`_op` already"),
        (table(KEYED) + 'SELECT "(is deleted)" FROM t', "(is deleted)"),
    ],
)
def test_refusals(project: Project, script: str, message: str) -> None:
    assert message in project.batch(script, code=2).err
