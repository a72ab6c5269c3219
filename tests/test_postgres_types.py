"""Every built-in type has one mapping, and the same in a scan, a copy and the stream."""

import math
from datetime import UTC, date, datetime, time
from decimal import Decimal

from harness import Project
from postgres import Database, on_15

# A type, a value as Postgres reads it, and as PyIceberg does.
NATIVE = [
    ("boolean", "t", True),
    ("smallint", "-32768", -32768),
    ("integer", "-2147483648", -(2**31)),
    ("bigint", "-9223372036854775808", -(2**63)),
    ("oid", "4294967295", 2**32 - 1),
    ("real", "-Infinity", -math.inf),
    ("double precision", "0.1234567890123456789", 0.12345678901234568),
    ("numeric(38, 10)", "-" + "9" * 28 + ".0000000001", Decimal("-" + "9" * 28 + ".0000000001")),
    ("numeric(9, 5)", "0.00012", Decimal("0.00012")),
    ("numeric(9, 1)", "10000000", Decimal("10000000.0")),
    ("numeric(3, -2)", "12345", Decimal(12300)),
    ("date", "1999-12-31", date(1999, 12, 31)),
    ("time", "23:59:59.25", time(23, 59, 59, 250000)),
    ("timestamp", "0001-01-01 00:00:00.000001", datetime.min.replace(microsecond=1)),
    ("timestamptz", "2026-03-09 10:00+02", datetime(2026, 3, 9, 8, tzinfo=UTC)),
    ("bytea", "\\x00ff", b"\x00\xff"),
    ("char(3)", "é", "é  "),
    ("integer[]", "{1,NULL,3}", [1, None, 3]),
    ("text[]", '{"a,b","",NULL,"NULL","\\\\"}', ["a,b", "", None, "NULL", "\\"]),
    ("numeric(4, 1)[]", "{1.5}", [Decimal("1.5")]),
    ("timestamptz[]", '{"2026-03-09 08:00Z"}', [datetime(2026, 3, 9, 8, tzinfo=UTC)]),
    ("bytea[]", '{"\\\\x01"}', [b"\x01"]),
    ("box[]", "{(1,1),(0,0);(2,2),(1,1)}", ["(1,1),(0,0)", "(2,2),(1,1)"]),
    ("boolean[]", "{}", []),
    ("mood[]", "{fine}", ["fine"]),
    ("price", "1.5", Decimal("1.50")),
    ("price[]", "{2}", [Decimal("2.00")]),
]
PRINTED = {
    "text": "a\ttab",
    "varchar(9)": "ü",
    "name": "n",
    '"char"': "c",
    "numeric": "-123456789012345678901234567890123456789012345.6700",
    "numeric(50, 2)": "NaN",
    "money": "$1.50",
    "uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    "json": '{"b":  1}',
    "jsonb": '{"a": [1, 2]}',
    "jsonpath": '$."a"',
    "xml": "<a/>",
    "interval": "1 year 2 mons 3 days 04:05:06.7",
    "timetz": "01:02:03+04",
    "inet": "192.0.2.1",
    "cidr": "192.0.2.0/24",
    "macaddr": "08:00:2b:01:02:03",
    "macaddr8": "08:00:2b:01:02:03:04:05",
    "bit(3)": "101",
    "varbit": "10",
    "point": "(1.5,2)",
    "line": "{1,2,3}",
    "lseg": "[(0,0),(1,1)]",
    "box": "(1,1),(0,0)",
    "path": "[(0,0),(1,1)]",
    "polygon": "((0,0),(1,1),(1,0))",
    "circle": "<(0,0),1>",
    "tsvector": "'a' 'b'",
    "tsquery": "'a' & 'b'",
    "int4range": "[1,3)",
    "tstzrange": '["2026-01-01 00:00:00+00",)',
    "int8multirange": "{[1,2),[5,6)}",
    "pg_lsn": "1/A",
    "pg_snapshot": "10:20:12",
    "xid8": "7",
    "tid": "(1,2)",
    "regtype": "integer",
    "int2vector": "1 2",
    "integer[][]": "{{1,2},{3,NULL}}",
    "mood": "fine",
    "pair": "(,)",
}
UNFIT = {
    "numeric(5, 2)": "NaN",
    "date": "infinity",
    "timestamp": "-infinity",
    "timestamptz": "infinity",
    "time": "24:00:00",
    "integer[]": "[0:1]={7,8}",
    "bigint[]": "{{1},{2}}",
    "date[]": "{2026-01-01,infinity}",
}


def insert(db: Database, key: int, values: list[str | None]) -> None:
    with db.connect() as connection:
        connection.execute(f"INSERT INTO t VALUES (%s{', %s' * len(values)})", [key, *values])


def create(db: Database, types: list[str]) -> None:
    columns = ", ".join(f"c{nth} {it}" for nth, it in enumerate(types))
    db.sql(f"""CREATE TYPE mood AS ENUM ('fine'); CREATE DOMAIN price AS numeric(6, 2);
        CREATE TYPE pair AS (a int, b text); CREATE TABLE t (id int PRIMARY KEY, {columns})""")


def test_every_type_is_the_same_in_scan_copy_and_stream(db: Database, project: Project) -> None:
    cases = NATIVE + [(kind, text, text) for kind, text in PRINTED.items()]
    create(db, [it[0] for it in cases])
    insert(db, 1, [it[1] for it in cases])
    insert(db, 2, [None] * len(cases))
    for setting in ["DateStyle = 'German'", "TimeZone = 'Asia/Tokyo'", "bytea_output = escape"]:
        db.admin(f"ALTER DATABASE {db.name} SET {setting}")
    db.catch_up()
    db.sql("CREATE TEMP TABLE u AS TABLE t; UPDATE u SET id = id + 2; INSERT INTO t TABLE u")
    db.catch_up()
    assert db.tables()["t"]["copies"] == 1
    numerics = ", ".join(
        f"c{nth}" for nth, it in enumerate(cases) if it[0] in ["numeric", "numeric(50, 2)"]
    )
    project.batch(f"""{db.connection()}
        CREATE TABLE t WITH (connection = 'shop', table = 't', as_text = '{numerics}');
        CREATE TABLE lake.n.scan AS SELECT * FROM t""")
    rows = project.rows("shop.t") + project.rows("n.scan")
    assert len(rows) == 8
    for row in rows:
        for nth, (kind, _, expected) in enumerate(cases):
            assert row[f"c{nth}"] == (expected if row["id"] % 2 else None), (kind, row["id"])


@on_15
def test_a_value_without_a_form_is_a_reject_or_text(db: Database, project: Project) -> None:
    names = [f"c{nth}" for nth in range(len(UNFIT))]
    script = (
        db.mirror() + f"MIRROR shop.public INTO lake.text WITH (as_text = '{','.join(names)}');"
    )
    create(db, list(UNFIT))
    for key in [1, 2]:
        insert(db, key, list(UNFIT.values()))
        db.catch_up(script)
    assert sorted(project.rows("shop.t"), key=str) == [
        {"id": key} | dict.fromkeys(names) for key in [1, 2]
    ]
    rejects = sorted((row["position"], row["payload"]) for row in project.rows("freshet.rejects"))
    assert rejects == sorted((f"public.t (id={n})", it) for n in [1, 2] for it in UNFIT.values())
    assert all(list(row.values())[1:] == list(UNFIT.values()) for row in project.rows("text.t"))
    project.freshet("verify", "p")
    refusal = project.batch(db.connection() + "SELECT c1 FROM shop.public.t", code=1).err
    assert "can't be infinite" in refusal and "as_text" in refusal


@on_15
def test_a_query_computes_with_a_bare_numeric(db: Database, project: Project) -> None:
    fit = ["9.99", "100", "-0.000000000001", "10.5400000000000000", "9" * 26]
    unfit = ["0.0000000000001", "1" + "0" * 26, "Infinity"]
    script = db.script("CREATE TABLE lake.n.t AS SELECT * FROM shop.public.t WHERE c0 <> 10.0")
    create(db, ["numeric"])
    for first in [0, 10]:
        for key, value in enumerate(fit + unfit, first):
            insert(db, key, [value])
        db.catch_up(script)
    assert project.column("n.t", "c0") == sorted(map(Decimal, fit * 2))
    payloads = sorted(Decimal(row["payload"]) for row in project.rows("freshet.rejects"))
    assert payloads == sorted(map(Decimal, unfit * 2))
