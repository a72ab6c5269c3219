//! Each value is tried as a JSON string and as a CSV field, which must agree.

use freshet_formats::Format;
use serde_json::{Value, json};

use crate::table::{Table, assert_has, options};

/// Each case is a text, and the JSON that it becomes or a part of the error after `!`.
#[track_caller]
fn check(data_type: &str, given: Value, cases: &[(&str, &str)]) {
    let declaration = format!("v {data_type}");
    for (text, expected) in cases {
        let json =
            Table::json(&declaration).with(given.clone()).read(json!({"v": text}).to_string());
        let csv = Table::csv(&declaration).with(given.clone()).read(format!("v\n\"{text}\""));
        for (outcome, line) in [(json, 1), (csv, 2)] {
            match expected.strip_prefix('!') {
                Some(part) => outcome.is(&[], &[(line, part)]),
                None if data_type.starts_with("Time") || data_type.starts_with("Date") => {
                    outcome.is(&[&format!(r#"{{"v":"{expected}"}}"#)], &[]);
                }
                None => outcome.is(&[&format!(r#"{{"v":{expected}}}"#)], &[]),
            }
        }
    }
}

#[test]
fn integers_fit_exactly_or_not_at_all() {
    check(
        "Int64",
        json!({}),
        &[
            ("42", "42"),
            (" +42 ", "42"),
            ("42.0", "42"),
            ("4.2e1", "42"),
            ("4200e-2", "42"),
            ("-0", "0"),
            ("0e99999999999999999999", "0"),
            ("1627668684594000001", "1627668684594000001"),
            ("-9223372036854775808", "-9223372036854775808"),
            ("9223372036854775808", "!out of range"),
            ("1e99999999999", "!out of range"),
            ("1.5", "!decimal places"),
            ("-1e-400", "!decimal places"),
            ("true", "!not a valid BIGINT"),
            ("1,000", "!not a valid"),
            (".", "!not a valid"),
            ("1e", "!not a valid"),
        ],
    );
    check(
        "Int8",
        json!({}),
        &[("-128", "-128"), ("127", "127"), ("128", "!TINYINT"), ("-129", "!TINYINT")],
    );
    check(
        "UInt64",
        json!({}),
        &[
            ("18446744073709551615", "18446744073709551615"),
            ("18446744073709551616", "!range"),
            ("-1", "!range"),
        ],
    );
}

#[test]
fn decimals_never_pass_through_a_float() {
    let exact = "12345678901234567890.0123456789";
    check("Decimal128(38, 10)", json!({}), &[(exact, exact), ("-.5", "-0.5000000000")]);
    check(
        "Decimal128(4, 2)",
        json!({}),
        &[
            ("1.2500", "1.25"),
            ("1.251", "!DECIMAL(4, 2)"),
            ("-99.99", "-99.99"),
            ("100", "!range"),
            ("NaN", "!valid"),
        ],
    );
    let nines = "9".repeat(38);
    check("Decimal128(38, 0)", json!({}), &[(&nines, &nines), (&"9".repeat(39), "!range")]);
}

#[test]
fn floats_booleans_and_bytes() {
    check(
        "Float64",
        json!({}),
        &[("2e-06", "2e-6"), ("NaN", "\"NaN\""), ("-inf", "\"-Infinity\""), ("1e999", "!range")],
    );
    check("Float32", json!({}), &[("0.1", "0.1"), ("1e39", "!range")]);
    check(
        "Boolean",
        json!({}),
        &[("TRUE", "true"), ("f", "false"), ("1", "true"), ("2", "!BOOLEAN")],
    );
    check(
        "Binary",
        json!({}),
        &[("00fF", "\"00ff\""), ("\\x1a", "\"1a\""), ("abc", "!hexadecimal")],
    );
}

#[test]
fn timestamps_that_can_mean_one_thing_need_no_format() {
    let spellings = [
        "2024-03-10T14:05:00",
        "2024-03-10 14:05",
        "2024-03-10t14:05:00z",
        "2024-03-10T19:35:00+05:30",
        "2024-03-10T09:05:00-0500",
        "2024-03-10 15:05:00+01",
        "2024-03-10 14:05:00 UTC",
        "20240310T140500Z",
        "2024/3/10 2:05 PM",
        "10 Mar 2024 14:05:00",
        "March 10, 2024, 2:05pm",
        "Sun, 10 Mar 2024 14:05:00 GMT",
        "10/Mar/2024:14:05:00 +0000",
        "2024-03-10 14:05:00 +0000 UTC",
        "2024-03-10 14:05:00,0000009",
    ];
    check("Timestamp", json!({}), &spellings.map(|it| (it, "2024-03-10T14:05:00")));
    check(
        "Timestamptz",
        json!({}),
        &[
            ("1969-12-31T23:59:59.9999999", "1969-12-31T23:59:59.999999Z"),
            ("9999-12-31", "9999-12-31T00:00:00Z"),
            ("+10000-01-01T00:00:00.5Z", "+10000-01-01T00:00:00.500Z"),
            ("2016-12-31T23:59:60Z", "2017-01-01T00:00:00Z"),
            ("01/02/2024", "!ambiguous date; set `timestamp_format`"),
            ("31.01.2024 10:00", "!`timestamp_format`"),
            ("1710079500", "!set `timestamp_format` to 'epoch_seconds'"),
            ("2024-02-30", "!not a valid"),
            ("2024-03-10 14:05 EST", "!not a valid"),
            ("2024-03-10 25:00", "!not a valid"),
        ],
    );
}

#[test]
fn dates_and_times() {
    check(
        "Date32",
        json!({}),
        &[
            ("2024/03/10", "2024-03-10"),
            ("10-MAR-2024", "2024-03-10"),
            ("20240310", "2024-03-10"),
            ("2024-03-10T00:00:00Z", "2024-03-10"),
            ("2024-03-10 00:00:01", "!time of day"),
            ("3/10/24", "!`date_format`"),
            ("45361", "!`date_format`"),
        ],
    );
    check(
        "Time64(µs)",
        json!({}),
        &[
            ("9:05", "09:05:00"),
            ("12:00:01.25 am", "00:00:01.250"),
            ("24:00", "!TIME"),
            ("1200", "!TIME"),
        ],
    );
}

#[test]
fn formats_settle_the_rest() {
    let format = |it| json!({"timestamp_format": it});
    check(
        "Timestamp",
        format("%d/%m/%Y %H:%M:%S.%f%z"),
        &[
            ("01/02/2024 10:00:00.5+0100", "2024-02-01T09:00:00.500"),
            ("01/02/2024 10:00:00Z", "2024-02-01T10:00:00"),
            ("2024-02-01", "2024-02-01T00:00:00"),
            ("01/02/24 10:00:00Z", "!`timestamp_format`"),
        ],
    );
    check(
        "Timestamp",
        format("epoch_seconds"),
        &[("-1.5", "1969-12-31T23:59:58.500"), ("1710079500000", "!`timestamp_format`")],
    );
    check("Timestamp", format("epoch_millis"), &[("1710079500123", "2024-03-10T14:05:00.123")]);
    check(
        "Timestamp",
        format("epoch_nanos"),
        &[("1999", "1970-01-01T00:00:00.000001"), ("-1", "1969-12-31T23:59:59.999999")],
    );
    check(
        "Date32",
        json!({"date_format": "%Y-%d-%m"}),
        &[("2024-01-02", "2024-02-01"), ("2024-01-31", "!`date_format`")],
    );
    check("Date32", json!({"date_format": "%m/%d/%y"}), &[("3/10/24", "2024-03-10")]);
}

#[test]
fn wrong_options_are_refused_by_name() {
    for (format, given) in [
        (Format::Json, json!({"delimiter": ";"})),
        (Format::Parquet, json!({"encoding": "latin1"})),
        (Format::Csv, json!({"delimiter": "::"})),
        (Format::Csv, json!({"delimiter": "\""})),
        (Format::Csv, json!({"encoding": "klingon"})),
        (Format::Csv, json!({"timestamp_format": "yyyy-MM-dd"})),
        (Format::Csv, json!({"timestamp_format": "%F %I:%M"})),
        (Format::Csv, json!({"date_format": "%F %Q"})),
        (Format::Csv, json!({"max_record_size": "2GiB"})),
    ] {
        let name = given.as_object().unwrap().keys().next().unwrap();
        assert_has(&options(&given).check(format).unwrap_err().to_string(), &[name]);
    }
    assert_eq!(Format::of_path("a.b/c.JSONL.gz"), Some(Format::Json));
    assert_eq!(Format::of_path("a.csv/c.gz"), None);
    assert_has(&Table::json("v Duration(s)").refuse(""), &["column `v`"]);
}
