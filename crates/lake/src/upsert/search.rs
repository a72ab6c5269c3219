//! Finds the live rows that have some keys.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use freshet_core::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::bounds::Sought;
use super::index::Index;
use crate::Table;
use crate::deletes::{DeleteFile, Deleted, position};
use crate::fingerprint::{Fingerprint, fingerprints};
use crate::inventory::{Data, Inventory, Listed};
use crate::io::CONCURRENCY;
use crate::read::{Rows, Stored, conform};
use crate::sink::changed;
use crate::write::Removed;

/// Files up to this size are opened ahead, several at once, since their time is all waiting.
const SMALL_BYTES: u64 = 256 << 10;

pub(super) struct Search<'a> {
    pub table: &'a Table,
    pub inventory: &'a Inventory<'a>,
    /// The delete files that have been read.
    pub deleted: &'a mut HashMap<DeleteFile, Deleted>,
    /// For each data file, the rows that go now.
    pub found: Vec<RoaringBitmap>,
    /// The data files in which rows are looked for.
    pub within: Range<usize>,
}

/// The places and fields of the columns that have these ids.
pub(super) fn key_columns(table: &Table, ids: &[i32]) -> Result<(Vec<usize>, Vec<NestedFieldRef>)> {
    let metadata = table.metadata();
    let fields = metadata.current_schema().as_struct().fields();
    let column = |id: &i32| {
        let found = fields.iter().cloned().find_position(|it| it.id == *id);
        found.ok_or_else(|| {
            changed(metadata.schemas_iter().find_map(|it| it.name_by_field_id(*id)).unwrap_or("?"))
        })
    };
    ids.iter().map(column).collect()
}

impl<'a> Search<'a> {
    pub fn new(
        table: &'a Table,
        inventory: &'a Inventory<'a>,
        deleted: &'a mut HashMap<DeleteFile, Deleted>,
    ) -> Self {
        let current: HashSet<_> = inventory.data.iter().flat_map(Data::deletes).collect();
        deleted.retain(|file, _| current.contains(file));
        let files = inventory.data.len();
        Self {
            table,
            inventory,
            deleted,
            found: vec![RoaringBitmap::new(); files],
            within: 0..files,
        }
    }

    /// Takes out the rows that have the `removed` keys, and counts the keys that have too few.
    pub fn find(&mut self, removed: &Removed, index: &mut Index) -> Result<usize> {
        let mut missing = 0;
        for file in &removed.files {
            let (keys, counts) = self.table.wait(file.read(&self.table.version.files))?;
            let counts = counts.into_iter().map(|it| if removed.is_unique { u64::MAX } else { it });
            let left = self.take_out(&keys, counts, &removed.key, index)?;
            let unmet = if removed.is_unique { u64::MAX } else { 1 };
            missing += left.filter(|it| *it >= unmet).count();
        }
        Ok(missing)
    }

    /// Takes out so many rows of each of `keys`, the columns with these `ids`. Gives the counts that
    /// are left, in no order.
    pub fn take_out<C: Iterator<Item = u64>>(
        &mut self,
        keys: &RecordBatch,
        counts: C,
        ids: &[i32],
        index: &mut Index,
    ) -> Result<impl Iterator<Item = u64> + use<C>> {
        let mut keys: Vec<_> = self.prepare(keys, ids, index)?.into_iter().zip(counts).collect();
        keys.sort_unstable();
        let mut found = std::mem::take(&mut self.found);
        let searched = self.live(&mut keys, index, |_, file, row| found[file].insert(row));
        self.found = found;
        searched.map(|()| keys.into_iter().map(|it| it.1))
    }

    /// The file and the position of the row that has each of `keys`.
    pub fn locate(
        &mut self,
        keys: &RecordBatch,
        ids: &[i32],
        index: &mut Index,
    ) -> Result<Vec<Option<(usize, u32)>>> {
        let prints = self.prepare(keys, ids, index)?;
        let mut keys = prints.iter().map(|it| (*it, 1)).sorted_unstable().collect_vec();
        let mut places = HashMap::new();
        self.live(&mut keys, index, |print, file, row| {
            !self.found[file].contains(row) && places.insert(print, (file, row)).is_none()
        })?;
        Ok(prints.iter().map(|it| places.get(it).copied()).collect())
    }

    /// Makes the index ready for these keys, and gives their fingerprints.
    fn prepare(
        &mut self,
        keys: &RecordBatch,
        ids: &[i32],
        index: &mut Index,
    ) -> Result<Vec<Fingerprint>> {
        let (columns, fields) = key_columns(self.table, ids)?;
        index.use_key(fields);
        let keys = conform(keys, &Arc::new(self.table.schema().project(&columns)?))?;
        self.scan_new_files(&keys, ids, &columns, index)?;
        let data = &self.inventory.data[self.within.clone()];
        self.read_deletes(data.iter().filter(|it| index.has(it.listed.file().file_path())))?;
        fingerprints(&keys)
    }

    /// Offers each row of the sorted `keys` that no delete file names.
    fn live(
        &self,
        keys: &mut [(Fingerprint, u64)],
        index: &mut Index,
        mut take: impl FnMut(Fingerprint, usize, u32) -> bool,
    ) -> Result<()> {
        let Inventory { data, by_location, .. } = self.inventory;
        let mut earlier = vec![None; data.len()];
        index.find(keys, |print, location, row| {
            let Some(&file) = by_location.get(location).filter(|it| self.within.contains(it))
            else {
                return Ok(false);
            };
            let (row, deletes) = (position(row)?, &mut earlier[file]);
            let deletes: &Vec<_> =
                deletes.get_or_insert_with(|| self.earlier(&data[file]).collect());
            Ok(!deletes.iter().any(|it| it.contains(row)) && take(print, file, row))
        })
    }

    fn scan_new_files(
        &self,
        keys: &RecordBatch,
        ids: &[i32],
        columns: &[usize],
        index: &mut Index,
    ) -> Result<()> {
        let files = self.inventory.data[self.within.clone()].iter();
        let mut new: Vec<_> = files.filter(|it| !index.has(it.listed.file().file_path())).collect();
        if new.is_empty() {
            return Ok(());
        }
        let sought = Sought::new(keys, ids)?;
        new.retain(|it| sought.may_be_in(it.listed.file()));
        for (data, rows) in new.iter().zip(read_each(self.table, &new, columns)) {
            index.add(data.listed.file().file_path(), rows?.map(|rows| fingerprints(&rows?)))?;
        }
        Ok(())
    }

    pub fn read_deletes<'b>(&mut self, data: impl Iterator<Item = &'b Data<'b>>) -> Result<()> {
        let unread = data.flat_map(Data::deletes).filter(|it| !self.deleted.contains_key(it));
        let files = &self.table.version.files;
        let read = stream::iter(unread.unique())
            .map(|file| async move { Ok::<_, Error>((file.clone(), file.read(files).await?)) });
        let read: Vec<_> = self.table.wait(read.buffer_unordered(CONCURRENCY).try_collect())?;
        self.deleted.extend(read);
        Ok(())
    }

    /// What each of a file's delete files, which must have been read, deletes of it.
    pub fn earlier<'b>(&'b self, data: &'b Data) -> impl Iterator<Item = &'b RoaringBitmap> {
        data.deletes().filter_map(|it| self.deleted[it].get(data.listed.file().file_path()))
    }
}

/// All the rows of each file, deleted ones included.
pub(super) fn read_each(
    table: &Table,
    files: &[&Data],
    columns: &[usize],
) -> impl Iterator<Item = Result<impl Iterator<Item = Result<RecordBatch>>>> {
    let opened = stream::iter(files).map(|data| open(table, data.listed, columns));
    let mut opened = Box::pin(opened.buffered(CONCURRENCY));
    let blocking = move |mut rows: Rows| std::iter::from_fn(move || table.wait(rows.next()));
    std::iter::from_fn(move || Some(table.wait(opened.next())?.map(blocking)))
}

async fn open(table: &Table, listed: Listed<'_>, columns: &[usize]) -> Result<Rows> {
    let (file, mut rows) = (listed.file(), table.open(Stored::of(&listed)?, columns).await?.fuse());
    let first = if file.file_size_in_bytes() <= SMALL_BYTES { rows.next().await } else { None };
    Ok(stream::iter(first).chain(rows).boxed())
}
