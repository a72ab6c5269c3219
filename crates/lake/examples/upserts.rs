//! Times commits that update random keys of a large table. `bench/upserts.py` runs it.
//!
//! Arguments: a folder, the format version, `number` or `text` keys, and the numbers of rows, of
//! keys in a commit, and of commits. It prints a line of JSON for the load, and for each commit.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use freshet_core::connector::Surroundings;
use freshet_core::sink::{Changes, Commit, Sink, SinkWriter, Stamp, WriteRequest};
use freshet_core::time::Clock;
use freshet_core::{Error, Result, Secrets};
use freshet_lake::{Lake, Shape, SqlCatalog, TableName};
use freshet_store::Stores;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use tokio::runtime::Runtime;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What a pipeline gives its writers by default, and how often it takes a checkpoint.
const MEMORY: usize = 192 << 20;
const INTERVAL_MICROS: i64 = 10_000_000;

const WRITERS: usize = 2;
const LOADED_AT_ONCE: u64 = 5_000_000;

/// Each row in the state after so many updates. Keys are scattered, so that no bound helps.
fn rows(states: &[(u64, i64)], has_text_keys: bool) -> Result<RecordBatch> {
    let keys = || states.iter().map(|(row, _)| row.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let key: ArrayRef = match has_text_keys {
        true => Arc::new(StringArray::from_iter_values(keys().map(|it| format!("user-{it:016x}")))),
        false => Arc::new(Int64Array::from_iter_values(keys().map(u64::cast_signed))),
    };
    let updates = Int64Array::from_iter_values(states.iter().map(|(_, updates)| *updates));
    let amounts = Float64Array::from_iter_values(keys().map(|it| (it >> 44) as f64 / 100.0));
    let cities = StringArray::from_iter_values(keys().map(|it| format!("city {}", it >> 54)));
    Ok(RecordBatch::try_from_iter([
        ("key", key),
        ("updates", Arc::new(updates)),
        ("amount", Arc::new(amounts)),
        ("city", Arc::new(cities)),
    ])?)
}

struct Pipeline {
    runtime: Runtime,
    now: Arc<AtomicI64>,
    sink: Arc<dyn Sink>,
    writers: Vec<Box<dyn SinkWriter>>,
    stamp: Option<Stamp>,
}

impl Pipeline {
    fn new(folder: &str, shape: Shape) -> Result<Self> {
        let (runtime, working_dir) = (Runtime::new()?, std::path::absolute(folder)?);
        let catalog = Arc::new(SqlCatalog::sqlite(working_dir.join("catalog.db")));
        let (secrets, handle) = (Secrets::new(|_| None), runtime.handle().clone());
        let stores = Stores::new(Surroundings::new(working_dir, secrets, handle), vec![]);
        let now = Arc::new(AtomicI64::new(Clock::system().now()));
        let time = now.clone();
        let clock = Clock::new(move || time.load(Ordering::Relaxed));
        let lake = Lake::new(catalog, "lake".into(), stores, clock);
        let sink = lake.create_sink(TableName::new("bench", "t"), shape);
        let writers = runtime.block_on(sink.open(&WriteRequest {
            pipeline: Some("bench".into()),
            replace: false,
            changes: Changes::Keyed(vec![0]),
            writers: WRITERS,
            is_first: true,
            memory: MEMORY,
        }))?;
        Ok(Self { runtime, now, sink, writers, stamp: None })
    }

    fn checkpoint(&mut self) -> Result<()> {
        let mut work = Vec::new();
        for writer in &mut self.writers {
            work.extend(writer.prepare()?);
        }
        let work = self.runtime.block_on(futures::future::try_join_all(work))?;
        let checkpoint = self.stamp.map_or(1, |it| it.checkpoint + 1);
        let stamp = Stamp { uuid: Default::default(), checkpoint };
        let (pipeline, previous) = (Some("bench".into()), self.stamp.replace(stamp));
        self.now.fetch_add(INTERVAL_MICROS, Ordering::Relaxed);
        let commit = Commit { pipeline, stamp, previous, replace: false, work };
        self.runtime.block_on(self.sink.commit(&commit))
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, version, kind, size, keys, commits] = arguments.as_slice() else {
        return Err(Error::invalid("usage: upserts FOLDER 2|3 number|text ROWS KEYS COMMITS"));
    };
    let number = |text: &String| text.parse::<u64>().map_err(Error::invalid);
    let (size, keys, has_text_keys) = (number(size)?, number(keys)?, kind == "text");
    let options = [("format_version".into(), number(version)?.into())].into_iter().collect();
    let shape = Shape::new(&rows(&[], has_text_keys)?.schema(), &[], &options)?;
    let mut pipeline = Pipeline::new(folder, shape)?;
    let share = |states: &[(u64, i64)], writer| {
        let own = states.iter().filter(|(row, _)| *row as usize % WRITERS == writer);
        rows(&Vec::from_iter(own.copied()), has_text_keys)
    };

    let began = Instant::now();
    for start in (0..size).step_by(10_000) {
        let end = size.min(start + 10_000);
        let states: Vec<_> = (start..end).map(|row| (row, 0)).collect();
        for (index, writer) in pipeline.writers.iter_mut().enumerate() {
            let rows = share(&states, index)?;
            writer.change(&rows, &vec![1; rows.num_rows()])?;
        }
        if end % LOADED_AT_ONCE == 0 || end == size {
            pipeline.checkpoint()?;
        }
    }
    println!("{}", json!({"load": began.elapsed().as_secs_f64()}));

    let (mut random, mut updates) = (StdRng::seed_from_u64(1), HashMap::<u32, u32>::new());
    for _ in 0..number(commits)? {
        let mut chosen = HashSet::new();
        while (chosen.len() as u64) < keys.min(size) {
            chosen.insert(random.random_range(0..size));
        }
        let update = |row: u64| {
            let count = updates.entry(row as u32).or_default();
            *count += 1;
            ((row, i64::from(*count) - 1), (row, i64::from(*count)))
        };
        let (old, new): (Vec<_>, Vec<_>) = chosen.into_iter().map(update).unzip();
        let began = Instant::now();
        for (index, writer) in pipeline.writers.iter_mut().enumerate() {
            for (rows, weight) in [(share(&old, index)?, -1), (share(&new, index)?, 1)] {
                writer.change(&rows, &vec![weight; rows.num_rows()])?;
            }
        }
        pipeline.checkpoint()?;
        println!("{}", json!({"commit": began.elapsed().as_secs_f64()}));
    }
    Ok(())
}
