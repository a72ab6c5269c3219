use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use freshet_config::{Config, Layers};
use freshet_core::connector::Surroundings;
use freshet_core::time::Clock;
use freshet_core::{Result, Secrets, options};
use freshet_log::{
    Append, Appended, BatchBuilder, LocalLog, Log, Offset, Policy, Read, Setup, Stream,
};
use freshet_store::{Stores, SystemDisk};
use serde_json::Value;
use tokio::runtime::Runtime;

/// A record's offset, key and value.
pub type Seen = (Offset, String, Option<String>);

/// A log with one stream.
pub struct Bench {
    pub log: LocalLog,
    pub stream: Arc<dyn Stream>,
    pub runtime: Runtime,
    options: Value,
    now: Arc<AtomicI64>,
    pub dir: tempfile::TempDir,
}

impl Bench {
    pub fn new(options: Value) -> Self {
        Self::open(tempfile::tempdir().unwrap(), options, 1_800_000_000_000_000).unwrap()
    }

    fn open(dir: tempfile::TempDir, options: Value, now: i64) -> Result<Self> {
        let (runtime, now) = (Runtime::new()?, Arc::new(AtomicI64::new(now)));
        let set = [
            "streams.cleaner-interval=1d",
            "streams.tier-url=tier",
            "streams.max-buffer=1MiB",
            "streams.max-idempotency-keys=3",
        ];
        let layers = Layers {
            set: set.map(String::from).into(),
            working_dir: dir.path().into(),
            ..Layers::default()
        };
        let (settings, own) = (Config::load(&layers)?.settings().streams.clone(), now.clone());
        let policy = Policy::new(&options::parse(options.as_object().unwrap())?, &settings)?;
        let log = LocalLog::open(Setup {
            folder: dir.path().join("log"),
            settings,
            disk: Arc::new(SystemDisk),
            stores: Stores::new(
                Surroundings::new(
                    dir.path().into(),
                    Secrets::new(|_| None),
                    runtime.handle().clone(),
                ),
                Vec::new(),
            ),
            clock: Clock::new(move || own.load(SeqCst)),
            keep_still: Box::new(|| Ok(Box::new(()))),
        })?;
        let stream = runtime.block_on(log.declare("s", policy))?;
        Ok(Self { log, stream, runtime, options, now, dir })
    }

    /// Opens a copy of the files as they are, which is what a kill leaves, once `harm` has changed it.
    pub fn crashed(&self, harm: impl FnOnce(&Path)) -> Result<Self> {
        let copy = tempfile::tempdir()?;
        for file in files(self.dir.path(), "") {
            let to = copy.path().join(file.strip_prefix(self.dir.path()).unwrap());
            std::fs::create_dir_all(to.parent().unwrap())
                .and_then(|()| std::fs::copy(&file, to))?;
        }
        harm(copy.path());
        Self::open(copy, self.options.clone(), self.now.load(SeqCst))
    }

    pub fn pass(&self, hours: i64) {
        self.now.fetch_add(hours * 3_600_000_000, SeqCst);
        self.log.tidy().unwrap();
    }

    pub fn append(&self, append: Append) -> Result<Appended> {
        self.runtime.block_on(async { self.stream.append(append).await?.await })
    }

    pub fn write(&self, records: &[(&str, Option<&str>)]) {
        self.append(batch(0, 0, records)).unwrap();
    }

    /// So many records of a kilobyte, one by one.
    pub fn fill(&self, count: usize) {
        (0..count).for_each(|_| self.write(&[("k", Some(&"x".repeat(1000)))]));
    }

    pub fn read_from(&self, partition: u32, mut from: Option<Offset>) -> Result<Vec<Seen>> {
        let (mut all, text) = (Vec::new(), |it: &[u8]| String::from_utf8_lossy(it).into_owned());
        loop {
            let page = self
                .runtime
                .block_on(self.stream.read(Read { from, ..Read::new(partition, 3000) }))?;
            for batch in &page.batches {
                let records = batch.records()?;
                let records =
                    records.iter().map(Result::unwrap).filter(|it| it.offset >= page.from);
                all.extend(
                    records.map(|it| {
                        (it.offset, text(it.key.unwrap_or_default()), it.value.map(text))
                    }),
                );
            }
            if page.next == page.from {
                return Ok(all);
            }
            from = Some(page.next);
        }
    }

    pub fn offsets(&self) -> Vec<Offset> {
        self.read_from(0, None).unwrap().iter().map(|it| it.0).collect()
    }

    pub fn start(&self) -> Offset {
        self.stream.extent(0).unwrap().start
    }
}

pub fn batch(partition: u32, time: i64, records: &[(&str, Option<&str>)]) -> Append {
    let mut builder = BatchBuilder::default();
    for (key, value) in records {
        builder
            .push(
                time,
                Some(key.as_bytes()).filter(|it| !it.is_empty()),
                value.map(str::as_bytes),
                &[],
            )
            .unwrap();
    }
    let batches = builder.finish().into_iter().map(|it| (partition, it)).collect();
    Append { batches, patience: Duration::from_secs(60), ..Append::default() }
}

/// Those below a folder whose paths have `part` in them, in order.
pub fn files(folder: &Path, part: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().map(|it| it.unwrap().path());
    let mut all =
        Vec::from_iter(entries.flat_map(|it| if it.is_dir() { files(&it, "") } else { vec![it] }));
    all.retain(|it| it.strip_prefix(folder).unwrap().to_string_lossy().contains(part));
    all.sort();
    all
}
