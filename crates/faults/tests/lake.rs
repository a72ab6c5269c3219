//! Each fault at each step of creating, appending to, replacing and updating a table.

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
use freshet_lake::{Lake, Shape, SqlCatalog, TableName};
use freshet_store::Stores;
use futures::{StreamExt, TryStreamExt};

/// Whether a checkpoint replaces, the rows that come, those that go, and what is there after it.
type Step = (bool, &'static [i64], &'static [i64], &'static [i64]);

struct Script {
    changes: Changes,
    version: u8,
    steps: &'static [Step],
}

static APPENDS: Script = Script {
    changes: Changes::Appends,
    version: 2,
    steps: &[(false, &[0], &[], &[0]), (true, &[1], &[], &[1]), (false, &[2], &[], &[1, 2])],
};

/// Without a key, a delete that landed twice would take a second copy.
static UPDATES: Script = Script {
    changes: Changes::Unkeyed,
    version: 3,
    steps: &[
        (false, &[0, 0, 0], &[], &[0, 0, 0]),
        (false, &[1], &[0], &[0, 0, 1]),
        (false, &[], &[0, 1], &[0]),
    ],
};

fn lake(folder: &Path, faults: &Faults) -> Lake {
    let (working_dir, runtime) = (folder.into(), tokio::runtime::Handle::current());
    let around = Surroundings::new(working_dir, Secrets::new(|_| None), runtime);
    let catalog = faults.catalog(Arc::new(SqlCatalog::sqlite(folder.join("catalog.db"))));
    Lake::new(catalog, "lake".into(), faults.stores(Stores::new(around, vec![])), Clock::system())
}

fn name() -> TableName {
    TableName::new("test", "t")
}

/// A pipeline in miniature. `checkpoints` stands for its durable state.
async fn resume(script: &Script, lake: &Lake, checkpoints: &mut Vec<Commit>) -> Result<()> {
    let schema = Arc::new(Schema::new(vec![Field::new("n", DataType::Int64, true)]));
    // So short a history makes the last commit delete the files of the first.
    let version = script.version.to_string();
    let options =
        [("keep_snapshots", "1"), ("keep_snapshots_for", "0s"), ("format_version", &version)];
    let options = Options::from_iter(options.map(|(key, value)| (key.into(), value.into())));
    let sink = lake.create_sink(name(), Shape::new(&schema, &[], &options)?);
    if let Some(last) = checkpoints.last() {
        sink.commit(last).await?;
    }
    for (number, &(replace, come, go, _)) in script.steps.iter().enumerate().skip(checkpoints.len())
    {
        let pipeline = Some("p".to_owned());
        let request = WriteRequest {
            pipeline: pipeline.clone(),
            changes: script.changes.clone(),
            replace,
            writers: 1,
            is_first: true,
            memory: 0,
        };
        let mut writer = sink.open(&request).await?.remove(0);
        let batch = |rows: &[i64]| {
            RecordBatch::try_new(schema.clone(), vec![Arc::new(Int64Array::from(rows.to_vec()))])
        };
        writer.write(&batch(come)?)?;
        if !go.is_empty() {
            writer.change(&batch(go)?, &vec![-1; go.len()])?;
        }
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
    let batches: Vec<_> = table.read_all(&[0]).await.unwrap().try_collect().await.unwrap();
    batches.iter().flat_map(|it| it.column(0).as_primitive::<Int64Type>()).flatten().collect()
}

async fn survive(script: &Script, plan: Option<(u64, Fault)>) -> u64 {
    let (folder, faults) = (tempfile::tempdir().unwrap(), Faults::new(plan));
    let mut checkpoints = Vec::new();
    let first_life = resume(script, &lake(folder.path(), &faults), &mut checkpoints).await;
    let may_fail = matches!(plan, Some((_, Fault::Outage | Fault::PowerLoss)));
    assert!(may_fail || first_life.is_ok(), "{plan:?}: {first_life:?}");
    let steps = faults.steps();
    faults.power_off();

    let after = |count: usize| count.checked_sub(1).map_or(&[][..], |last| script.steps[last].3);
    let (found, count) = (rows(folder.path()).await, checkpoints.len());
    let is_pending = first_life.is_err() && found == after(count.saturating_sub(1));
    assert!(found == after(count) || is_pending, "{plan:?}: {found:?}");

    resume(script, &lake(folder.path(), &Faults::new(None)), &mut checkpoints).await.unwrap();
    assert_eq!(rows(folder.path()).await, after(script.steps.len()), "{plan:?}");
    steps
}

async fn survive_each_fault(script: &'static Script, stride: usize) {
    let steps = survive(script, None).await;
    assert!(steps > 100);
    let plans = Fault::ALL.into_iter().zip(0..).flat_map(|(fault, offset)| {
        (offset % stride as u64..steps).step_by(stride).map(move |step| Some((step, fault)))
    });
    let runs = futures::stream::iter(plans).map(|plan| tokio::spawn(survive(script, plan)));
    runs.buffer_unordered(16).for_each(async |run| _ = run.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_row_lands_once_whatever_fails() {
    survive_each_fault(&APPENDS, 1).await;
}

/// `FRESHET_FAULT_STRIDE=1` tries every step; by default, each kind of fault tries every fourth.
#[tokio::test(flavor = "multi_thread")]
async fn every_row_goes_once_whatever_fails() {
    let stride = std::env::var("FRESHET_FAULT_STRIDE").map_or(4, |it| it.parse().unwrap());
    survive_each_fault(&UPDATES, stride).await;
}
