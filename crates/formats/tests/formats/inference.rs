use std::io::Cursor;

use freshet_core::Result;
use freshet_formats::{Format, Inference};
use serde_json::{Value, json};

use crate::table::{Table, assert_has, columns, options};

fn infer(format: Format, given: Value, files: &[&str]) -> Result<Table> {
    let mut inference = Inference::new(format, &options(&given));
    for file in files {
        inference.add("f", Box::new(Cursor::new(file.to_string())), false)?;
    }
    Ok(Table { options: inference.options(), ..Table::new(format, inference.finish()?) })
}

/// Checks what is inferred, and that it reads the files.
#[track_caller]
fn check(format: Format, files: &[&str], expected: &str) {
    let table = infer(format, json!({}), files).unwrap();
    assert_eq!(table.columns, columns(expected), "{files:?}");
    files.iter().for_each(|file| assert_eq!(table.read(file).bad, []));
}

#[test]
fn values_widen_to_a_type_that_holds_them_all() {
    for (values, expected) in [
        (&["2e-06"][..], "Float64"),
        (&["1", "1.5"], "Float64"),
        (&["\"007\""], "Utf8"),
        (&["1", "-2"], "Int64"),
        (&["1", "9223372036854775808"], "Decimal128(38, 0)"),
        (&["1234567890123456789012345678901234567890"], "Utf8"),
        (&["9007199254740993", "0.5"], "Utf8"),
        (&["1e999"], "Utf8"),
        (&["true", "false"], "Boolean"),
        (&["true", "1"], "Utf8"),
        (&["\"2024-03-10\"", "\"10 Mar 2024\""], "Date32"),
        (&["\"2024-03-10\"", "\"2024-03-10 10:00\""], "Timestamp"),
        (&["\"2024-03-10T10:00:00Z\""], "Timestamptz"),
        (&["\"01/02/2024\""], "Utf8"),
        (&["\"10:00:00\""], "Time64(µs)"),
    ] {
        let json: String =
            values.iter().map(|it| format!("{{\"v\":{it}}}\n{{\"v\":null}}\n")).collect();
        check(Format::Json, &[&json], &format!("v {expected}"));
        check(Format::Csv, &[&format!("v\n{}", values.join("\n"))], &format!("v {expected}"));
    }
    check(Format::Json, &[r#"{"v":"42"}"#], "v Utf8");
    check(Format::Csv, &["phone\n+4930123"], "phone Utf8");
}

#[test]
fn json_nests_and_merges_across_files() {
    let files = [
        r#"{"Id":1,"s":{"a":[]},"e":{},"x":[1]}"#,
        r#"[{"ID":2,"s":{"a":[1,2.5],"b":true},"x":{},"n":null}]"#,
    ];
    check(
        Format::Json,
        &files,
        r#"Id Int64; s Struct("a": List(Float64), "b": Boolean); e Utf8; x Utf8; n Utf8"#,
    );
}

#[test]
fn broken_records_are_ignored_unless_all_are() {
    let inferred = |format, file| infer(format, json!({}), &[file]).map(|it| it.columns);
    assert_eq!(
        inferred(Format::Json, "{\"a\":\"x\",\"b\":\n{\"a\":1}\n7").unwrap(),
        columns("a Int64")
    );
    assert_eq!(
        inferred(Format::Csv, "a,b\n1,2\nx,y,z\n\"q,r\n3,4\n(2 rows)").unwrap(),
        columns("a Int64; b Int64")
    );
    assert_has(
        &inferred(Format::Json, "a,b\n").unwrap_err().to_string(),
        &["f: ", "no record can be read"],
    );
    assert!(inferred(Format::Json, "\n").unwrap().fields().is_empty());
}

#[test]
fn csv_headers_are_found_and_named() {
    for file in [
        "a;b\n1;x,y,z\n2;z\n",
        "My report,\n,\na,b\n1,x\n2,y\n",
        "# one, two\n# three\na\tb\n1\tx\n",
        "Sales\na, b\n1, x\n",
        "a,b,\n1,x,\n,,\n",
        "sep=|\r\na|b\r\n1|x\r\n",
    ] {
        check(Format::Csv, &[file], "a Int64; b Utf8");
    }
    check(Format::Csv, &[",a,A,\n0,1,2,3\n"], "column_1 Int64; a Int64; A_3 Int64; column_4 Int64");
    check(Format::Csv, &["tags\na;b\nc;d\n"], "tags Utf8");
    check(Format::Csv, &["a,b\n1,2\n", "B;c\n3;4\n"], "a Int64; b Int64; c Int64");
    let headless = infer(Format::Csv, json!({"header": false}), &["1,x\n"]).unwrap();
    assert_eq!(headless.columns, columns("column_1 Int64; column_2 Utf8"));
}

#[test]
fn na_among_numbers_is_null() {
    let file = "delay,tail\n5,N1\nNA,NA\n";
    infer(Format::Csv, json!({}), &[file])
        .unwrap()
        .read(file)
        .is(&[r#"{"delay":5,"tail":"N1"}"#, r#"{"delay":null,"tail":null}"#], &[]);
    let file = "country\nDE\nNA\n";
    assert_eq!(
        infer(Format::Csv, json!({}), &[file]).unwrap().read(file).rows[1],
        r#"{"country":"NA"}"#
    );
}

#[test]
fn decimal_commas_are_inferred_only_where_they_are_plain() {
    check(Format::Csv, &["a;b\n1,5;1,234\nNA;2\n"], "a Float64; b Float64");
    check(Format::Csv, &["a;b\n1;1,234\n"], "a Int64; b Utf8");
    check(Format::Csv, &["a;b\n1,5;0.5\n"], "a Utf8; b Float64");
    check(Format::Csv, &["a\tb\n1,5\t1\n"], "a Utf8; b Int64");
}

#[test]
fn options_guide_inference() {
    let given = json!({"date_format": "%d.%m.%Y", "decimal_separator": ",", "null_values": "-"});
    let table = infer(Format::Csv, given, &["d;p\n01.02.2024;1,5\n-;-\n"]).unwrap();
    assert_eq!(table.columns, columns("d Date32; p Float64"));
}

#[test]
fn width_and_depth_are_limited() {
    let object =
        |keys: usize| Value::Object((0..keys).map(|key| (format!("k{key}"), json!(1))).collect());
    check(Format::Json, &[&json!({"v": object(300)}).to_string()], "v Utf8");
    let error = infer(Format::Json, json!({}), &[&object(10_001).to_string()]).err().unwrap();
    assert_has(&error.to_string(), &["more than 10000 columns"]);
    let deep = format!("{{\"v\":{}1{}}}", "[".repeat(100), "]".repeat(100));
    check(Format::Json, &[&deep], &format!("v {}Utf8{}", "List(".repeat(15), ")".repeat(15)));
}
