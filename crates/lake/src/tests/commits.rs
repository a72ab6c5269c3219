use arrow::array::{StringArray, TimestampMicrosecondArray, new_null_array};
use freshet_core::ErrorKind;
use freshet_core::sink::Target;
use iceberg::spec::Operation;

use super::*;
use crate::write::MICROS_PER_DAY;

#[test]
fn reading_an_empty_lake_creates_nothing() {
    let world = World::new();
    assert_eq!(world.wait(world.lake().tables()).unwrap(), []);
    assert!(!world.wait(world.lake().drop_table(&name())).unwrap());
    assert_eq!(world.wait(world.plain_sink().inspect("p")).unwrap(), Some(Target::default()));
    assert_eq!(world.folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_commit_lands_once_also_from_a_process_that_never_opened_the_sink() {
    let world = World::new();
    let commit = world.prepare(&*world.plain_sink(), "p", false, &[ids(0..3)]).unwrap();
    assert_eq!(world.ids(), [0; 0]);
    let commit: Commit = serde_json::from_str(&serde_json::to_string(&commit).unwrap()).unwrap();
    for _ in 0..2 {
        world.wait(world.plain_sink().commit(&commit)).unwrap();
        assert_eq!(world.ids(), [0, 1, 2]);
    }
    let found = world.wait(world.plain_sink().inspect("p")).unwrap().unwrap();
    let stamp = Some(commit.stamp);
    assert_eq!(found, Target { exists: true, created_here: true, has_rows: true, stamp });
    assert!(!world.wait(world.plain_sink().inspect("q")).unwrap().unwrap().created_here);
    assert_eq!(world.files_in(crate::write::PREPARED).len(), 0);
}

#[test]
fn a_statement_lands_once_and_leaves_no_stamp() {
    let world = World::new();
    world.wait(world.lake().create(&name(), &shape(&ids([]), &[], json!({})).unwrap())).unwrap();
    let sink = world.lake().insert_sink(&world.wait(world.lake().table(&name())).unwrap().unwrap());
    let commit =
        Commit { pipeline: None, ..world.prepare(&*sink, "", false, &[ids([1])]).unwrap() };
    (0..2).for_each(|_| world.wait(sink.commit(&commit)).unwrap());
    assert_eq!(world.ids(), [1]);
    assert!(
        !world.version().metadata.properties().keys().any(|key| key.starts_with("freshet.stamp"))
    );
    let replace = world.prepare(&*sink, "p", true, &[]).unwrap();
    assert!(world.wait(sink.commit(&replace)).unwrap_err().to_string().contains("didn't create"));
}

#[test]
fn racing_pipelines_all_get_through_and_leave_no_drafts() {
    let world = World::new();
    std::thread::scope(|scope| {
        for pipeline in 0..8 {
            let world = &world;
            scope.spawn(move || {
                let (sink, name) = (world.plain_sink(), pipeline.to_string());
                (0..3).for_each(|turn| world.append(&*sink, &name, ids([pipeline * 3 + turn])));
            });
        }
    });
    assert_eq!(world.ids(), Vec::from_iter(0..24));
    assert_eq!(world.summary("total-records"), "24");
    assert!(world.wait(world.lake().drop_table(&name())).unwrap());
    assert_eq!(world.files_in(""), Vec::<PathBuf>::new());
}

#[test]
fn copies_of_a_pipeline_racing_with_one_commit_land_it_once() {
    let world = World::new();
    let commit = world.prepare(&*world.plain_sink(), "p", false, &[ids([1])]).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| world.wait(world.plain_sink().commit(&commit)).unwrap());
        }
    });
    assert_eq!(world.ids(), [1]);
}

#[test]
fn a_replace_changes_rows_and_shape_in_one_step() {
    let world = World::new();
    let texts = Arc::new(StringArray::from(vec!["a", "b"]));
    let old = batch([("id", texts.clone()), ("gone", texts.clone())]);
    world.append(&*world.sink(&old, &[by("identity", "id", None)], json!({})), "p", old);

    let new = batch([("id", ids([5, 6]).column(0).clone()), ("note", texts)]);
    let sink = || world.sink(&new, &[by("identity", "id", None)], json!({"format_version": 3}));
    let same_version = world.sink(&new, &[by("identity", "id", None)], json!({}));
    for (sink, cause) in [
        (sink(), "its format_version is 2"),
        (same_version, "the column `id` was Utf8, and is now Int64"),
    ] {
        let refusal = world.prepare(&*sink, "p", false, &[]).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Invalid);
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }

    let commit = world.prepare(&*sink(), "p", true, std::slice::from_ref(&new)).unwrap();
    assert_eq!(world.column(&name(), 0).unwrap().len(), 2, "the old rows stay until the commit");
    world.wait(sink().commit(&commit)).unwrap();
    assert_eq!(world.ids(), [5, 6]);
    assert_eq!([world.summary("deleted-records"), world.summary("total-data-files")], ["2", "2"]);
    world.append(&*sink(), "p", new.clone());
    assert_eq!(world.ids(), [5, 5, 6, 6]);

    let empty = world.prepare(&*world.plain_sink(), "p", true, &[]).unwrap();
    world.wait(world.plain_sink().commit(&empty)).unwrap();
    let table = world.wait(world.lake().table(&name())).unwrap().unwrap();
    assert_eq!((table.schema(), table.describe_partitioning()), (ids([]).schema(), vec![]));
    assert_eq!(table.metadata().current_snapshot().unwrap().summary().operation, Operation::Delete);
    assert_eq!([world.summary("total-records"), world.summary("total-files-size")], ["0", "0"]);
}

#[test]
fn rows_written_for_another_table_or_other_columns_are_refused() {
    let world = World::new();
    let stale = world.prepare(&*world.plain_sink(), "q", false, &[ids([1])]).unwrap();
    let refusal = || world.wait(world.plain_sink().commit(&stale)).unwrap_err().to_string();

    let texts = world.sink(&batch([("id", Arc::new(StringArray::new_null(0)))]), &[], json!({}));
    world.wait(texts.commit(&world.prepare(&*texts, "p", true, &[]).unwrap())).unwrap();
    assert!(refusal().contains("the column `id` has changed"));
    world.wait(world.lake().drop_table(&name())).unwrap();
    assert!(refusal().contains("was dropped"));
    world.append(&*world.plain_sink(), "p", ids([2]));
    assert!(refusal().contains("dropped and made anew"));
    assert_eq!(world.ids(), [2]);
}

#[test]
fn rejects_are_reset_by_pipeline_and_kept_for_30_days() {
    let world = World::new();
    let sink = world.lake().rejects_sink();
    let reject = |pipeline: &str| {
        let schema = sink.schema();
        let mut columns: Vec<_> =
            schema.fields().iter().map(|it| new_null_array(it.data_type(), 1)).collect();
        columns[0] = Arc::new(StringArray::from(vec![pipeline]));
        columns[6] =
            Arc::new(TimestampMicrosecondArray::from(vec![world.pass(0)]).with_timezone_utc());
        world.append(&*sink, pipeline, RecordBatch::try_new(schema, columns).unwrap());
    };
    let pipelines = || {
        let files = world.column(&TableName::rejects(), 0).unwrap();
        files.iter().map(|it| it.as_string::<i32>().value(0)).collect::<String>()
    };
    assert!(world.wait(sink.inspect("a")).unwrap().unwrap().created_here);
    ["a", "b", "a"].into_iter().for_each(reject);
    world.wait(sink.commit(&world.prepare(&*sink, "a", true, &[]).unwrap())).unwrap();
    assert_eq!(pipelines(), "b");
    world.pass(30 * MICROS_PER_DAY);
    reject("c");
    assert_eq!(pipelines(), "bc");
    world.pass(MICROS_PER_DAY);
    reject("d");
    assert_eq!(pipelines(), "cd");
}
