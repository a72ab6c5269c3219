use serde_json::json;

use crate::table::{Table, assert_has};

const ROWS: [&str; 2] = [r#"{"id":1,"name":"x"}"#, r#"{"id":2,"name":"y z"}"#];

fn table() -> Table {
    Table::csv("id Int64; name Utf8")
}

#[test]
fn ordinary_variants_read_alike() {
    for file in [
        "id,name\n1,x\n2,y z",
        "\u{feff}id,name\r\n1,x\r\n2,\"y z\"\r\n",
        "id,name\r1,x\r2,y z\r",
        "id,name\r\r\n1,x\r\r\n2,y z\n",
        "NAME ;Id ;other,\nx;1;a,b\ny z;2;\n",
        "id\tname\n1\tx\n2\ty z\n",
        "sep=:\nid:name\n1:x\n2:y z\n",
        "\"id\", \"name\"\n\"1\", \"x\"\n2, y z\n",
        "Report,\n,\n# by \"me\n\"open\nid,name\n1,x\n\n  \n,\n2,y z\n,,,\n",
        "id,name,\n1,x,\n 2 ,y z,,\n",
    ] {
        table().read(file).is(&ROWS, &[]);
    }
    table().with(json!({"header": false})).read("1;x\n2;y z").is(&ROWS, &[]);
    table()
        .with(json!({"delimiter": "~", "quote": "'"}))
        .read("id~name\n1~x\n2~'y z'")
        .is(&ROWS, &[]);
    for empty in ["", "\n\n", "id,name", "id,name\n"] {
        table().read(empty).is(&[], &[]);
    }
}

#[test]
fn quoted_line_breaks_stay_whole_and_are_counted() {
    let outcome = table().read("id,name\n1,\"a\r\n\"\"b\"\",\nc\"\nx,y\n2,5\" disk\n");
    outcome.is(
        &[r#"{"id":1,"name":"a\r\n\"b\",\nc"}"#, r#"{"id":2,"name":"5\" disk"}"#],
        &[(5, "column `id`")],
    );
    assert_eq!(outcome.offsets, [8, 28]);
}

#[test]
fn empty_is_null_unless_it_is_quoted_text() {
    let null = r#"{"id":1,"name":null}"#;
    table().read("id,name\n1,\n1\n\"\",\"\"").is(&[null, null, r#"{"id":null,"name":""}"#], &[]);
    Table::csv("id Int64; name! Utf8")
        .wanting(&[0])
        .read("id,name\n1,\n")
        .is(&[], &[(2, "column `name`")]);
}

#[test]
fn null_values_are_hinted_at_and_obeyed() {
    let flights = Table::csv("dep_time Int64; tailnum Utf8; time_hour Timestamp");
    let file = "dep_time,tailnum,time_hour\nNA,NA,2013-01-01T10:00:00Z\n";
    flights.read(file).is(&[], &[(2, "`null_values = 'NA'`")]);
    for words in [json!("NA"), json!("n/a, NA"), json!(["NA"])] {
        let row = r#"{"dep_time":null,"tailnum":null,"time_hour":"2013-01-01T10:00:00"}"#;
        flights.with(json!({"null_values": words})).read(file).is(&[row], &[]);
    }
    let outcome = table().with(json!({"null_values": -999})).read("id,name\n-999,\"-999\"");
    outcome.is(&[r#"{"id":null,"name":"-999"}"#], &[]);
}

#[test]
fn extra_fields_reject_the_row() {
    table().read("id,name\n1,x\n3,a,b\n2,y z").is(&ROWS, &[(3, "3 fields")]);
    table().wanting(&[]).read("id,name,\n3,a,b,\n").is(&[], &[(2, "4 fields")]);
}

#[test]
fn a_stray_quote_costs_one_line() {
    table().read("id,name\n3,\"open\n1,x\n2,y z\n").is(&ROWS, &[(2, "quote")]);
    table().read("id,name\n3,\"open\n1,x\n2,\"y z\"\n").is(&ROWS, &[(2, "quote")]);
    table().read("id,name\n1,x\n3,\"a\"b\n2,y z\n").is(&ROWS, &[(3, "quote")]);
    table().read("id,name\n\"3,a\n4,b\"\n1,x\n2,y z\n").is(&ROWS, &[(2, "joins 2 lines")]);
    let long = table()
        .with(json!({"max_record_size": 64}))
        .read(format!("id,name\n3,\"open\n{}", "1,x\n".repeat(99)));
    long.is(&[ROWS[0]; 99], &[(2, "quote")]);
    table()
        .with(json!({"quote": ""}))
        .read("id,name\n1,\"x")
        .is(&[r#"{"id":1,"name":"\"x"}"#], &[]);
}

#[test]
fn a_column_that_the_header_lacks_is_named_with_its_near_miss() {
    assert_has(
        &table().refuse("id;names\n1;x\n"),
        &["f: ", "no column `name`", "did you mean `names`?"],
    );
    assert_has(&table().refuse("1,x\n2,y\n"), &["header = false"]);
    assert_has(&table().refuse(b"i\0d\0,\0n\0\n\0"), &["`encoding`"]);
    assert!(table().open(b"id,nom\n", None, true).is_err());
    let lenient = table().with(json!({"allow_missing_columns": true}));
    lenient.read("id,other\n1,x").is(&[r#"{"id":1,"name":null}"#], &[]);
}

#[test]
fn decimal_commas_need_their_option() {
    let (table, file) = (
        Table::csv("p Decimal128(6, 2); f Float64; l List(Float64)"),
        "p;f;l\n12,5;1,5e1;[0.5]\n1.234;;\n",
    );
    table.read(file).is(&[], &[(2, "`decimal_separator`"), (3, "`p`")]);
    table
        .with(json!({"decimal_separator": ","}))
        .read(file)
        .is(&[r#"{"p":12.50,"f":15.0,"l":[0.5]}"#], &[(3, "`p`")]);
}

#[test]
fn thousands_separators_need_their_option_and_their_place() {
    let (table, file) = (Table::csv("p Float64"), "p\n\"\u{2212}1,234.5\"\n\"12,5\"\n\"0,125\"");
    assert_has(&table.read(file).bad[0].error, &["`thousands_separator`"]);
    table
        .with(json!({"thousands_separator": ","}))
        .read(file)
        .is(&[r#"{"p":-1234.5}"#], &[(3, "`p`"), (4, "`p`")]);
    for (mark, number) in [(".", "1.234,5"), (" ", "1\u{a0}234,5")] {
        let table = table.with(json!({"thousands_separator": mark, "decimal_separator": ","}));
        table.read(format!("p\n{number}")).is(&[r#"{"p":1234.5}"#], &[]);
    }
}

#[test]
fn nested_columns_hold_json() {
    let outcome = Table::csv("m Map; id Int64").read("m,id\n\"{\"\"k\"\": 1}\",1\n{,2\n{} x,3\n,4");
    outcome.is(&[r#"{"m":{"k":1},"id":1}"#, r#"{"m":null,"id":4}"#], &[(3, "`m`"), (4, "`m`")]);
}
