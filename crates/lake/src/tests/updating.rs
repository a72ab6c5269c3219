//! A pipeline in miniature whose rows come and go, and which knows what its table must hold.

use std::collections::BTreeMap;

use arrow::util::display::{ArrayFormatter, FormatOptions};
use freshet_core::sink::SinkWriter;
use iceberg::spec::DataContentType;
use itertools::Itertools;

use super::*;

pub(super) struct Updating<'a> {
    pub world: &'a World,
    new_sink: Box<dyn Fn() -> Arc<dyn Sink> + 'a>,
    pub sink: Arc<dyn Sink>,
    request: WriteRequest,
    writers: Vec<Box<dyn SinkWriter>>,
    stamp: Option<Stamp>,
    pub expected: BTreeMap<String, i64>,
}

/// Rows of `id` and `value`.
pub(super) fn pairs(rows: impl IntoIterator<Item = (i64, i64)>) -> RecordBatch {
    let (keys, values): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    batch([("id", ids(keys).column(0).clone()), ("value", ids(values).column(0).clone())])
}

fn show(rows: &RecordBatch) -> Vec<String> {
    let options = FormatOptions::new().with_null("NULL");
    let columns = rows.columns().iter().map(|it| ArrayFormatter::try_new(it, &options).unwrap());
    let columns = columns.collect_vec();
    (0..rows.num_rows()).map(|row| columns.iter().map(|it| it.value(row)).join("|")).collect()
}

impl<'a> Updating<'a> {
    /// It has two writers, with the least memory.
    pub fn new(
        world: &'a World,
        like: RecordBatch,
        by: &[PartitionBy],
        options: Value,
        changes: Changes,
    ) -> Self {
        let by = by.to_vec();
        let new_sink = Box::new(move || world.sink(&like, &by, options.clone()));
        let request =
            WriteRequest { pipeline: Some("p".into()), changes, writers: 2, ..Default::default() };
        let (sink, (writers, stamp, expected)) = (new_sink(), Default::default());
        let mut this = Self { world, new_sink, sink, request, writers, stamp, expected };
        this.restart();
        this
    }

    pub fn of_pairs(world: &'a World, version: u8) -> Self {
        let options = json!({"format_version": version});
        Self::new(world, pairs([]), &[], options, Changes::Keyed(vec![0]))
    }

    /// Forgets all that the sink has cached.
    pub fn restart(&mut self) {
        self.sink = (self.new_sink)();
        self.sink.accepts(&self.request.changes).unwrap();
        self.writers = self.world.wait(self.sink.open(&self.request)).unwrap();
    }

    pub fn reset(&mut self) {
        self.request.replace = true;
        self.expected.clear();
        self.restart();
    }

    pub fn change_at(&mut self, writer: usize, rows: &RecordBatch, weights: &[i64]) {
        self.writers[writer].change(rows, weights).unwrap();
        for (row, weight) in show(rows).into_iter().zip(weights) {
            *self.expected.entry(row).or_default() += weight;
        }
    }

    pub fn change(&mut self, rows: &RecordBatch, weight: i64) {
        self.change_at(0, rows, &vec![weight; rows.num_rows()]);
    }

    /// Takes `pairs` from one value to another.
    pub fn update(&mut self, keys: impl IntoIterator<Item = i64> + Clone, old: i64, new: i64) {
        self.change(&pairs(keys.clone().into_iter().map(|key| (key, old))), -1);
        self.change(&pairs(keys.into_iter().map(|key| (key, new))), 1);
    }

    pub fn prepare(&mut self) -> Commit {
        let work = self.writers.iter_mut().filter_map(|it| it.prepare().unwrap());
        let work = work.map(|it| self.world.wait(it).unwrap()).collect();
        let checkpoint = self.stamp.map_or(1, |it| it.checkpoint + 1);
        let stamp = Stamp { uuid: Uuid::nil(), checkpoint };
        let replace = std::mem::take(&mut self.request.replace);
        let previous = self.stamp.replace(stamp);
        Commit { pipeline: self.request.pipeline.clone(), stamp, previous, replace, work }
    }

    pub fn commit(&mut self) {
        let commit = self.prepare();
        self.world.wait(self.sink.commit(&commit)).unwrap();
    }

    #[track_caller]
    pub fn commit_and_check(&mut self) {
        self.commit();
        self.check();
    }

    #[track_caller]
    pub fn check(&mut self) {
        self.expected.retain(|_, copies| *copies != 0);
        let found = self.world.rows().iter().flat_map(show).counts();
        let found = BTreeMap::from_iter(found.into_iter().map(|(row, n)| (row, n as i64)));
        let rows = found.keys().chain(self.expected.keys());
        let wrong = rows.map(|row| (row, found.get(row), self.expected.get(row)));
        assert_eq!(wrong.filter(|it| it.1 != it.2).take(5).collect_vec(), []);
    }
}

impl World {
    pub fn rows(&self) -> Vec<RecordBatch> {
        let rows = self.wait(async {
            let table = self.lake().table(&name()).await?.unwrap();
            let columns = Vec::from_iter(0..table.schema().fields().len());
            table.read_all(&columns).await?.try_collect().await
        });
        rows.unwrap()
    }

    /// The sorted row counts of the data files, and of the delete files.
    pub fn file_rows(&self) -> (Vec<u64>, Vec<u64>) {
        let files = self.data_files().into_iter().sorted_by_key(DataFile::record_count);
        files.partition_map(|it| match it.content_type() {
            DataContentType::Data => itertools::Either::Left(it.record_count()),
            _ => itertools::Either::Right(it.record_count()),
        })
    }
}
