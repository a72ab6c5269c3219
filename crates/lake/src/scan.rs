//! Finds the files that a query must read, which of their rows are live, and how each can be read.
//!
//! Iceberg knows columns by id, and Parquet readers by name. A *plain* file is one where that comes
//! to the same: any reader will do that can skip the deleted rows. An *indirect* file goes through
//! [`Table::read`].

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewArray, UInt32Array, UInt64Array};
use arrow::compute::take;
use freshet_core::batch::assemble;
use freshet_core::{Error, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::expr::Predicate;
use itertools::Itertools;
use parquet::arrow::arrow_reader::{RowSelection, RowSelector};
use roaring::RoaringBitmap;

use crate::deletes::{equality, live_rows};
use crate::io::CONCURRENCY;
use crate::read::{Stored, miscounted};
use crate::tasks::Task;
use crate::{ParquetFile, Table};

/// A selection takes 32 bytes for each deleted row, for as long as the query runs. Files that would
/// bring a scan past this many are read indirectly.
const MAX_SKIPPED: u64 = 1 << 20;

/// Where more than one row in so many is deleted, and there is nothing to prune, dropping those rows once
/// they are read is quicker than skipping them.
const DENSE: u64 = 100;

/// Both lists are in the order in which the files were written.
#[derive(Debug, Default)]
pub struct Scan {
    pub plain: Vec<PlainFile>,
    pub indirect: Vec<IndirectFile>,
}

#[derive(Debug)]
pub struct PlainFile {
    pub file: ParquetFile,
    /// Not counting deleted ones.
    pub rows: u64,
    /// The live rows of each row group, if any row of the file is deleted.
    pub live: Option<Vec<RowSelection>>,
}

/// To be read with [`Table::read`].
#[derive(Clone, Debug)]
pub struct IndirectFile {
    pub(crate) stored: Stored,
    pub(crate) deleted: Arc<RoaringBitmap>,
    pub(crate) is_by_name: bool,
    /// If only one row group is meant: its number, and the position of its first row.
    pub(crate) group: Option<(usize, u64)>,
}

impl IndirectFile {
    pub(crate) fn live(&self) -> RoaringBitmap {
        let mut all = RoaringBitmap::new();
        all.insert_range(0..u32::try_from(self.stored.rows).unwrap_or(u32::MAX));
        all - &*self.deleted
    }
}

impl Table {
    /// The files that may hold rows for which `filter` is true, to be read for `columns`.
    pub async fn scan(&self, columns: &[usize], filter: Predicate) -> Result<Scan> {
        let is_whole = filter == Predicate::AlwaysTrue;
        let scan = async {
            self.sort_out(self.plan(columns, filter, &|_| true).await?, columns, is_whole).await
        };
        scan.await.map_err(|error| error.context(self.name()))
    }

    /// Every live row, a file at a time.
    pub async fn read_all(
        &self,
        columns: &[usize],
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        self.read(&self.files(columns, Predicate::AlwaysTrue).await?, columns)
    }

    /// As [`Self::scan`], but all to be read indirectly.
    pub async fn files(&self, columns: &[usize], filter: Predicate) -> Result<Vec<IndirectFile>> {
        self.plan(columns, filter, &|_| true).await.map_err(|error| error.context(self.name()))
    }

    /// Those of the data files at these locations that it has.
    pub(crate) async fn files_at(
        &self,
        columns: &[usize],
        locations: &HashSet<&str>,
    ) -> Result<Vec<IndirectFile>> {
        self.plan(columns, Predicate::AlwaysTrue, &|it| locations.contains(it)).await
    }

    async fn plan(
        &self,
        columns: &[usize],
        filter: Predicate,
        is_wanted: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Vec<IndirectFile>> {
        let tasks = self.tasks(filter).await?;
        let tasks = tasks.iter().filter(|it| is_wanted(&it.file.location)).collect_vec();
        let mut deleted = self.deleted_positions(&tasks).await?;
        let keys = equality::Keys::read(self, &tasks).await?;
        let files = tasks.iter().map(|task| {
            let deleted = deleted.remove(&*task.file.location).unwrap_or_default();
            self.check(task, columns, deleted, &keys)
        });
        stream::iter(files.collect_vec()).buffered(CONCURRENCY).try_collect().await
    }

    /// By the location of their data file.
    async fn deleted_positions<'a>(
        &self,
        tasks: &[&'a Task],
    ) -> Result<HashMap<&'a str, RoaringBitmap>> {
        let pairs = tasks
            .iter()
            .flat_map(|task| task.positions.iter().map(|it| (it, task.file.location.as_str())));
        let subjects = pairs.into_group_map();
        let reads = subjects.keys().map(|file| file.cached(&self.version.files)).collect_vec();
        let (mut reads, mut all) = (stream::iter(reads).buffered(CONCURRENCY), HashMap::new());
        for locations in subjects.values() {
            let deleted = reads.try_next().await?.unwrap_or_default();
            for location in locations {
                let rows: &mut RoaringBitmap = all.entry(*location).or_default();
                deleted.get(*location).into_iter().for_each(|more| *rows |= more);
            }
        }
        Ok(all)
    }

    async fn check(
        &self,
        task: &Task,
        columns: &[usize],
        mut deleted: RoaringBitmap,
        keys: &equality::Keys,
    ) -> Result<IndirectFile> {
        let mut stored = task.file.clone();
        deleted |= keys.matches(self, task).await?;
        if let Ok(end) = u32::try_from(stored.rows) {
            deleted.remove_range(end..);
        }
        let is_by_name = self.examine(&mut stored, columns).await?;
        Ok(IndirectFile { stored, deleted: Arc::new(deleted), is_by_name, group: None })
    }

    async fn sort_out(
        &self,
        files: Vec<IndirectFile>,
        columns: &[usize],
        is_whole: bool,
    ) -> Result<Scan> {
        let mut skipped = 0;
        let (plain, indirect): (Vec<_>, _) = files.into_iter().partition(|file| {
            let is_dense =
                is_whole && !columns.is_empty() && file.deleted.len() > file.stored.rows / DENSE;
            let is_plain =
                file.is_by_name && !is_dense && skipped + file.deleted.len() <= MAX_SKIPPED;
            skipped += if is_plain { file.deleted.len() } else { 0 };
            is_plain
        });
        let plain = plain.iter().map(|file| self.as_plain(file)).collect_vec();
        let groups = indirect.iter().map(|file| self.in_groups(file, columns)).collect_vec();
        Ok(Scan {
            plain: stream::iter(plain).buffered(CONCURRENCY).try_collect().await?,
            indirect: stream::iter(groups).buffered(CONCURRENCY).try_concat().await?,
        })
    }

    /// Its row groups, if they can be read apart, and so side by side.
    async fn in_groups(&self, file: &IndirectFile, columns: &[usize]) -> Result<Vec<IndirectFile>> {
        if !file.is_by_name || columns.is_empty() {
            return Ok(vec![file.clone()]);
        }
        let firsts = self
            .group_sizes(&file.stored)
            .await?
            .into_iter()
            .scan(0, |next, rows| Some(std::mem::replace(next, *next + rows)));
        Ok(firsts
            .enumerate()
            .map(|group| IndirectFile { group: Some(group), ..file.clone() })
            .collect())
    }

    async fn group_sizes(&self, file: &Stored) -> Result<Vec<u64>> {
        let groups = self
            .footer(file)
            .await?
            .row_groups()
            .iter()
            .map(|it| it.num_rows() as u64)
            .collect_vec();
        match groups.iter().fold(0u64, |sum, rows| sum.saturating_add(*rows)) {
            rows if rows == file.rows => Ok(groups),
            rows => Err(miscounted(rows, file.rows).context(&file.location)),
        }
    }

    async fn as_plain(&self, file: &IndirectFile) -> Result<PlainFile> {
        let IndirectFile { stored, deleted, .. } = file;
        let (file, mut live) = (self.parquet(&stored.location, stored.bytes)?, None);
        if !deleted.is_empty() {
            live = Some(selections(&self.group_sizes(stored).await?, deleted));
        }
        Ok(PlainFile { file, rows: stored.rows - deleted.len(), live })
    }

    /// The live rows of `files`, in the table's types. It must be polled on the runtime.
    pub fn read(
        &self,
        files: &[IndirectFile],
        columns: &[usize],
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (table, columns, name) = (self.clone(), columns.to_vec(), self.name().clone());
        let schema = Arc::new(self.schema().project(&columns)?);
        let open = move |IndirectFile { stored, deleted, group, .. }| {
            if columns.is_empty() {
                let (rows, schema) = ((stored.rows - deleted.len()) as usize, schema.clone());
                let batch = move |start| assemble(&schema, vec![], usize::min(rows - start, 8192));
                return Ok(stream::iter((0..rows).step_by(8192).map(batch)).boxed());
            }
            let (rows, mut end) = match group {
                Some((nth, first)) => (table.rows_of_group(&stored, nth, schema.clone())?, first),
                None => (table.rows_of(&stored, &columns)?, 0),
            };
            let live = rows.map(move |rows| {
                let (rows, start) = (rows?, end);
                end += rows.num_rows() as u64;
                live_rows(rows, start, &deleted)
            });
            Ok::<_, Error>(live.boxed())
        };
        let rows = stream::iter(files.to_vec()).map(open).try_flatten();
        Ok(rows.map_err(move |error| error.context(&name)).boxed())
    }

    /// The live rows of a file, each followed by the file's location and its own position.
    pub fn read_placed(
        &self,
        file: IndirectFile,
        columns: &[usize],
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (whole, name) = (
            IndirectFile { deleted: Arc::default(), ..file.clone() },
            StringViewArray::from_iter_values([&file.stored.location]),
        );
        let mut end = 0;
        let place = move |rows: Result<RecordBatch>| {
            let (rows, start) = (rows?, end);
            end += rows.num_rows() as u64;
            let places: [ArrayRef; 2] = [
                take(&name, &UInt32Array::from_value(0, rows.num_rows()), None)?,
                Arc::new(UInt64Array::from_iter_values(start..end)),
            ];
            let columns = rows.columns().iter().cloned().chain(places).map(|it| ("", it, true));
            live_rows(RecordBatch::try_from_iter_with_nullable(columns)?, start, &file.deleted)
        };
        Ok(self.read(&[whole], columns)?.map(place).boxed())
    }
}

/// The rows that are left of row groups of these sizes.
fn selections(groups: &[u64], deleted: &RoaringBitmap) -> Vec<RowSelection> {
    let (mut deleted, mut next) = (deleted.iter().map(u64::from).peekable(), 0);
    let select = |rows: &u64| {
        let (end, mut selectors) = (next + rows, Vec::new());
        while let Some(row) = deleted.next_if(|row| *row < end) {
            selectors.extend([RowSelector::select((row - next) as usize), RowSelector::skip(1)]);
            next = row + 1;
        }
        selectors.push(RowSelector::select((end - next) as usize));
        next = end;
        RowSelection::from_iter(selectors)
    };
    groups.iter().map(select).collect()
}
