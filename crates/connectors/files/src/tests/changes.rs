use super::*;

const LARGE: i64 = 200_000;

fn assert_refused(result: Result<&[i64]>, name: &str) {
    let error = result.map(<[i64]>::len).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Data, "{error}");
    assert!(error.to_string().starts_with(name), "{error}");
    assert!(told(error).contains("--reset"));
}

#[test]
fn reading_resumes_after_any_block() {
    let csv: String = (0..LARGE).map(|n| format!("{n}\n")).collect();
    for (name, bytes) in [
        ("a.json", lines(0..LARGE).into_bytes()),
        ("a.json.gz", gzip(&lines(0..LARGE))),
        ("a.csv", format!("n\n{csv}").into_bytes()),
        ("a.parquet", parquet(0..LARGE)),
    ] {
        let folder = Folder::with(&[]);
        folder.write(name, bytes);
        let mut progress = Progress::default();
        for _ in 0..40 {
            let source = folder.table(json!({"path": name}));
            progress.read_some(&*source, &source.list().unwrap()[0], 1).unwrap();
        }
        assert!(progress.is(0..LARGE) && (2..40).contains(&progress.blocks), "{name}");
    }
}

#[test]
fn an_unchanged_file_is_not_opened_and_a_touched_one_gives_one_empty_block() {
    for (name, bytes, rows) in [
        ("a.json", lines(0..3).into_bytes(), 3),
        ("a.parquet", parquet(0..3), 3),
        ("empty.csv", Vec::new(), 0),
        ("empty.parquet", Vec::new(), 0),
    ] {
        let folder = Folder::with(&[]);
        folder.write(name, &bytes);
        let source = folder.table(json!({"path": name}));
        let mut progress = Progress::default();
        progress.read(&*source).unwrap();
        folder.write("copy", &bytes);
        fs::rename(folder.path("copy"), folder.path(name)).unwrap();
        progress.read(&*source).unwrap();

        let listed = source.list().unwrap().remove(0);
        fs::remove_file(folder.path(name)).unwrap();
        progress.read_some(&*source, &listed, 9).unwrap();
        assert!(progress.is(0..rows) && progress.blocks == 2, "{name}");

        let error = Progress::default().read_some(&*source, &listed, 9).unwrap_err();
        assert_eq!(error.to_string(), format!("{name}: the file disappeared after it was listed"));
        let followed = folder.table(json!({"path": name, "follow": true}));
        Progress::default().read_some(&*followed, &listed, 9).unwrap();
    }
}

#[test]
fn an_append_is_read_on_and_any_other_change_is_refused() {
    let folder = Folder::with(&[("a.json", &lines(0..LARGE))]);
    let fresh = || folder.table(json!({"path": "a.json"}));
    let (source, mut progress) = (fresh(), Progress::default());
    progress.read(&*source).unwrap();
    folder.append("a.json", lines(LARGE..LARGE + 2));
    progress.read(&*source).unwrap();
    assert!(progress.is(0..LARGE + 2));

    let edited = lines(0..LARGE + 9).replacen("77777", "88888", 1);
    for text in [String::new(), lines(0..9), lines(1..LARGE + 9), edited.clone()] {
        folder.write("a.json", text);
        assert_refused(progress.clone().read(&*fresh()), "a.json");
    }
    folder.write("new", edited);
    fs::rename(folder.path("new"), folder.path("a.json")).unwrap();
    assert_refused(progress.read(&*source), "a.json");
}

#[test]
fn a_replaced_parquet_file_is_refused() {
    let folder = Folder::with(&[]);
    folder.write("a.parquet", parquet(1..4));
    let (source, mut progress) = (folder.table(json!({"path": "."})), Progress::default());
    progress.read(&*source).unwrap();
    for other in [parquet(4..7), parquet(1..9), Vec::new()] {
        folder.write("new", other);
        fs::rename(folder.path("new"), folder.path("a.parquet")).unwrap();
        assert_refused(progress.read(&*source), "a.parquet");
    }
}

#[test]
fn a_change_in_the_middle_of_a_read_is_noticed() {
    let read_across = |change: &dyn Fn(&Folder)| {
        let folder = Folder::with(&[("a.json", &lines(0..LARGE))]);
        let source = folder.table(json!({"path": "a.json"}));
        let request = ReadRequest { columns: [].into(), from: None, appetite: Appetite::Usual };
        let mut reader = source.open(&source.list()?[0], &request);
        let mut rows = (reader.next()?.unwrap().decode)()?.rows.num_rows();
        change(&folder);
        while let Some(block) = reader.next()? {
            rows += (block.decode)()?.rows.num_rows();
        }
        Ok::<_, Error>(rows as i64)
    };
    assert_eq!(read_across(&|it| it.append("a.json", lines(0..5))).unwrap(), LARGE);
    assert_eq!(read_across(&|it| fs::remove_file(it.path("a.json")).unwrap()).unwrap(), LARGE);
    for text in [lines(0..9), lines(7..LARGE + 7)] {
        let error = read_across(&|it| it.write("a.json", &text)).unwrap_err();
        assert_refused(Err(error), "a.json");
    }
}

#[test]
fn a_csv_line_that_was_read_unfinished_may_not_go_on() {
    let folder = Folder::with(&[("a.csv", "n\n1")]);
    let (source, mut progress) = (folder.table(json!({"path": "a.csv"})), Progress::default());
    progress.read(&*source).unwrap();
    folder.append("a.csv", "\n2");
    assert_eq!(progress.read(&*source).unwrap(), [1, 2]);
    folder.append("a.csv", "3\n");
    assert_refused(progress.read(&*source), "a.csv");
}

#[test]
fn a_position_of_an_unknown_form_is_refused() {
    let folder = Folder::with(&[("a.json", "")]);
    let mut progress = Progress { position: Some(Position([9; 40].into())), ..Progress::default() };
    let error = progress.read(&*folder.table(json!({"path": "a.json"}))).unwrap_err();
    assert!(error.to_string().starts_with("a.json: its saved position"));
}

#[test]
fn the_first_stored_form_still_resumes() {
    let stored = b"\x01\x02anything\x08\0\0\0\0\0\0\0\xa4\x7b\x7c\x84\x4e\x3b\xb5\x1b{\"offset\":8,\"line\":1}";
    let folder = Folder::with(&[("a.json", &lines(0..3))]);
    let mut progress =
        Progress { position: Some(Position((*stored).into())), ..Progress::default() };
    assert_eq!(progress.read(&*folder.table(json!({"path": "a.json"}))).unwrap(), [1, 2]);
}
