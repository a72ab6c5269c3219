use std::os::unix::fs::symlink;

use arrow::datatypes::TimestampMicrosecondType;

use super::*;

#[test]
fn a_folder_gives_its_data_in_natural_order() {
    let names = "p10.json p2.json sub/a.jsonl part-0 _SUCCESS .p2.json.crc p3.json.tmp README.md \
                 other.csv _temporary/x.json";
    let folder = Folder::with(&[]);
    names.split(' ').for_each(|name| folder.write(&format!("in/{name}"), ""));
    symlink(folder.path("in"), folder.path("in/sub/loop")).unwrap();
    let listed = keys(&*folder.table(json!({"path": "in", "format": "json"})));
    assert_eq!(listed, ["in/p2.json", "in/p10.json", "in/part-0", "in/sub/a.jsonl"]);
    assert_eq!(keys(&*folder.table(json!({"path": "*/p*.json"}))), ["in/p2.json", "in/p10.json"]);

    let mixed = folder.request(&declared(json!({"path": "in"}))).err().unwrap();
    assert!(told(mixed).contains("several formats"));
    fs::remove_file(folder.path("in/other.csv")).unwrap();
    assert_eq!(keys(&*folder.table(json!({"path": "in/"}))).len(), 3);
}

#[test]
fn a_key_does_not_depend_on_the_spelling() {
    let folder = Folder::with(&[("d[1]/a[1].json", ""), ("d[1]/a1.json", "")]);
    let outside = Folder::with(&[("x.json", "")]);
    symlink(folder.path(""), outside.path("link")).unwrap();
    let text = |path: PathBuf| path.to_str().unwrap().to_owned();
    for path in [
        "d[1]/a[1].json".into(),
        ".//d[1]/../d[1]/a?1?.json".into(),
        text(folder.path("d[1]/a[1].json")),
        text(outside.path("link/d[1]/a[1].json")),
    ] {
        assert_eq!(keys(&*folder.table(json!({"path": path}))), ["d[1]/a[1].json"], "{path}");
    }
    let source = folder.table(json!({"path": outside.path("*.json")}));
    assert_eq!(keys(&*source), [text(outside.path("x.json"))]);
    assert!(source.still_has("d[1]/a1.json").unwrap() && !source.still_has("b.json").unwrap());
}

#[test]
fn mistakes_say_what_was_meant() {
    let folder = Folder::with(&[("events/a.csv", "n\n1\n")]);
    for (options, expected) in [
        (json!({"path": "evnets/*.csv"}), "no file matches `evnets/*.csv` in /"),
        (json!({"path": "evnets/*.csv"}), " / did you mean `events`?"),
        (json!({"path": "events/*.json"}), "the folder holds a.csv"),
        (json!({"path": "events", "format": "json"}), "holds no json file"),
        (json!({"path": "a", "format": "protobuf"}), "needs the option `schema_file`"),
        (json!({"path": "a.csv", "folow": true}), "did you mean `follow`?"),
        (json!({"path": "a.csv", "poll_interval": "1s"}), "only with `follow = true`"),
        (json!({"path": "a.json", "delimiter": ";"}), "delimiter"),
        (json!({"path": "s3://b/a.csv"}), "CREATE CONNECTION"),
        (json!({"path": "/dev/null", "format": "csv"}), "not a regular file"),
    ] {
        let error = folder.request(&declared(options)).and_then(|it| it.list()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(told(error.clone()).contains(expected), "{}", told(error));
    }
    fs::create_dir(folder.path("empty")).unwrap();
    assert!(keys(&*folder.table(json!({"path": "empty", "format": "csv"}))).is_empty());
    assert!(keys(&*folder.table(json!({"path": "later/*.csv", "follow": true}))).is_empty());
}

#[test]
fn columns_are_inferred_from_the_first_files_and_followed_by_metadata() {
    let folder = Folder::with(&[
        ("0.json", ""),
        ("1.json", "{\"a\":1}\n{\"a\":2}\n"),
        ("2.json", "{\"b\":true}"),
    ]);
    let metadata = ["offset", "file", "line", "modified_at"].map(String::from).to_vec();
    let table = TableRequest { columns: None, metadata, ..declared(json!({"path": "."})) };
    let source = folder.request(&table).unwrap();
    let names: Vec<_> = source.schema().fields().iter().map(|it| it.name().clone()).collect();
    assert_eq!(names, ["a", "b", "offset", "file", "line", "modified_at"]);

    let file = &source.list().unwrap()[1];
    let read = |columns: &[usize]| {
        let request =
            ReadRequest { columns: columns.into(), from: None, appetite: Appetite::Usual };
        (source.open(file, &request).next().unwrap().unwrap().decode)().unwrap().rows
    };
    let rows = read(&[2, 3, 4, 5]);
    assert_eq!(rows.column(0).as_primitive::<Int64Type>().values(), &[0, 8]);
    assert_eq!(rows.column(1).as_string::<i32>().value(1), "1.json");
    assert_eq!(rows.column(2).as_primitive::<Int64Type>().values(), &[1, 2]);
    assert_eq!(rows.column(3).as_primitive::<TimestampMicrosecondType>().value(0), file.modified);
    assert_eq!(read(&[]).num_rows(), 2);
}
