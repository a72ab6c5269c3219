//! Each fault at each step of creating, appending to and replacing a table.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use freshet_core::connector::Surroundings;
use freshet_core::options::Options;
use freshet_core::sink::{Changes, Commit, Stamp, WriteRequest};
use freshet_core::time::Clock;
use freshet_core::{Result, Secrets};
use freshet_faults::{Fault, Faults};
use freshet_lake::{Lake, Shape, SqliteCatalog, TableName};
use freshet_store::Stores;
use futures::StreamExt;
use iceberg::expr::Predicate;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

/// Whether each checkpoint replaces, and what the table holds after it. Each writes its own number.
const SCRIPT: [(bool, &[i64]); 3] = [(false, &[0]), (true, &[1]), (false, &[1, 2])];

fn lake(folder: &Path, faults: &Faults) -> Lake {
    let (working_dir, runtime) = (folder.into(), tokio::runtime::Handle::current());
    let around = Surroundings { working_dir, secrets: Secrets::new(|_| None), runtime };
    let catalog = faults.catalog(Arc::new(SqliteCatalog::new(folder.join("catalog.db"))));
    Lake::new(catalog, "lake".into(), faults.stores(Stores::new(around, vec![])), Clock::system())
}

fn name() -> TableName {
    TableName::new("test", "t")
}

/// A pipeline in miniature. `checkpoints` stands for its durable state.
async fn resume(lake: &Lake, checkpoints: &mut Vec<Commit>) -> Result<()> {
    let schema = Arc::new(Schema::new(vec![Field::new("n", DataType::Int64, true)]));
    // So short a history makes the last commit delete the files of the first.
    let options = [("keep_snapshots", "1"), ("keep_snapshots_for", "0s")];
    let options = Options::from_iter(options.map(|(key, value)| (key.into(), value.into())));
    let sink = lake.create_sink(name(), Shape::new(&schema, &[], &options)?);
    if let Some(last) = checkpoints.last() {
        sink.commit(last).await?;
    }
    for (number, (replace, _)) in SCRIPT.into_iter().enumerate().skip(checkpoints.len()) {
        let pipeline = Some("p".to_owned());
        let request = WriteRequest {
            pipeline: pipeline.clone(),
            changes: Changes::Appends,
            replace,
            writers: 1,
            memory: 0,
        };
        let mut writer = sink.open(&request).await?.remove(0);
        let column = Arc::new(Int64Array::from(vec![number as i64]));
        writer.write(&RecordBatch::try_new(schema.clone(), vec![column])?)?;
        let work = vec![writer.prepare()?.unwrap().await?];
        let stamp = Stamp { uuid: Default::default(), checkpoint: number as u64 };
        let previous = checkpoints.last().map(|it| it.stamp);
        checkpoints.push(Commit { pipeline, stamp, previous, replace, work });
        sink.commit(&checkpoints[number]).await?;
    }
    Ok(())
}

async fn rows(folder: &Path) -> Vec<i64> {
    let table = lake(folder, &Faults::new(None)).table(&name()).await.unwrap();
    let Some(table) = table else { return Vec::new() };
    let mut rows = Vec::new();
    for file in table.scan(&[0], Predicate::AlwaysTrue).await.unwrap().plain {
        let bytes = file.store.get("").await.unwrap().unwrap();
        for batch in ParquetRecordBatchReader::try_new(bytes, 16).unwrap() {
            rows.extend(batch.unwrap().column(0).as_primitive::<Int64Type>().values());
        }
    }
    rows
}

async fn survive(plan: Option<(u64, Fault)>) -> u64 {
    let (folder, faults) = (tempfile::tempdir().unwrap(), Faults::new(plan));
    let mut checkpoints = Vec::new();
    let first_life = resume(&lake(folder.path(), &faults), &mut checkpoints).await;
    let may_fail = matches!(plan, Some((_, Fault::Outage | Fault::PowerLoss)));
    assert!(may_fail || first_life.is_ok(), "{plan:?}: {first_life:?}");
    let steps = faults.steps();
    faults.power_off();

    let after = |count: usize| count.checked_sub(1).map_or(&[][..], |last| SCRIPT[last].1);
    let (found, count) = (rows(folder.path()).await, checkpoints.len());
    let is_pending = first_life.is_err() && found == after(count.saturating_sub(1));
    assert!(found == after(count) || is_pending, "{plan:?}: {found:?}");

    resume(&lake(folder.path(), &Faults::new(None)), &mut checkpoints).await.unwrap();
    assert_eq!(rows(folder.path()).await, after(SCRIPT.len()), "{plan:?}");
    steps
}

#[tokio::test(flavor = "multi_thread")]
async fn every_row_lands_once_whatever_fails() {
    let steps = survive(None).await;
    assert!(steps > 100);
    let plans = (0..steps).flat_map(|step| Fault::ALL.map(|fault| Some((step, fault))));
    let runs = futures::stream::iter(plans).map(|plan| tokio::spawn(survive(plan)));
    runs.buffer_unordered(16).for_each(async |run| _ = run.unwrap()).await;
}
