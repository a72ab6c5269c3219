//! The rows that one snapshot has and another hasn't, as positions in files.
//!
//! A commit may write rows again that it doesn't change, so those that both go and come are left out.
//! The answer is the same each time, which lets a reader stop in the middle of it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use freshet_core::Result;
use futures::StreamExt;
use iceberg::spec::{DataContentType, ManifestStatus, Operation, SnapshotRef};
use itertools::Itertools;
use roaring::RoaringBitmap;

use crate::inventory::{self, Data, Inventory, Listed, reached_by};
use crate::read::Stored;
use crate::{IndirectFile, Table, fingerprints};

/// Each takes about 40 bytes while rows are matched. If more go in one commit, none is left out.
const MAX_MATCHED: u64 = 10_000_000;
/// A file is read whole unless fewer than one row in so many is wanted.
const SPARSE: u64 = 64;

pub(super) type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// Some rows of a file.
pub(super) struct Part {
    file: IndirectFile,
    pub rows: RoaringBitmap,
    pub is_deleted: bool,
}

impl Part {
    /// Blocks.
    pub fn read(&self, table: &Table, columns: &[usize]) -> Result<Batches> {
        let (IndirectFile { stored, .. }, schema) =
            (&self.file, Arc::new(table.schema().project(columns)?));
        if self.file.is_by_name && !columns.is_empty() && self.rows.len() < stored.rows / SPARSE {
            let fields = table.metadata().current_schema().as_struct().fields();
            let wanted = columns
                .iter()
                .zip(schema.fields())
                .map(|(at, it)| (fields[*at].id, it.data_type()))
                .collect_vec();
            let rows = table.take(stored, &wanted, &Vec::from_iter(&self.rows))?;
            return Ok(Box::new(
                rows.map(move |it| Ok(RecordBatch::try_new(schema.clone(), it?)?)),
            ));
        }
        let others =
            IndirectFile { deleted: Arc::default(), ..self.file.clone() }.live() - &self.rows;
        let (table, mut rows) = (
            table.clone(),
            table.read(&[IndirectFile { deleted: others.into(), ..self.file.clone() }], columns)?,
        );
        Ok(Box::new(std::iter::from_fn(move || table.wait(rows.next()))))
    }

    /// Keeps the rows for whose fingerprints `keeps` holds.
    fn retain(
        &mut self,
        table: &Table,
        columns: &[usize],
        mut keeps: impl FnMut(u128) -> bool,
    ) -> Result<()> {
        let (mut positions, mut kept) = (self.rows.iter(), RoaringBitmap::new());
        for rows in self.read(table, columns)? {
            kept.extend(
                fingerprints(&rows?)?
                    .into_iter()
                    .zip(&mut positions)
                    .filter(|it| keeps(it.0))
                    .map(|it| it.1),
            );
        }
        self.rows = kept;
        Ok(())
    }
}

/// `to`, if it only adds to `from` or rewrites it. The way there can then be told without `from`, which may
/// have expired.
pub(super) fn plain_child(
    table: &Table,
    from: Option<i64>,
    to: Option<i64>,
) -> Option<&SnapshotRef> {
    let child = table
        .metadata()
        .snapshot_by_id(to?)
        .filter(|it| from.is_some() && it.parent_snapshot_id() == from);
    child.filter(|it| matches!(it.summary().operation, Operation::Append | Operation::Replace))
}

/// Rows are compared by `compared`, and will be read for `columns`. Those that go come first. Blocks.
pub(super) fn between(
    table: &Table,
    from: Option<i64>,
    to: Option<i64>,
    compared: &[usize],
    columns: &[usize],
) -> Result<Vec<Part>> {
    let all = compared.iter().chain(columns).copied().sorted().dedup().collect_vec();
    let mut parts = match plain_child(table, from, to) {
        Some(child) if child.summary().operation == Operation::Replace => Vec::new(),
        Some(child) => table.wait(appended(table, child, &all))?,
        None => table.wait(changed(table, from, to, &all))?,
    };
    parts.retain(|it| !it.rows.is_empty());
    parts.sort_by_cached_key(|it| {
        (!it.is_deleted, it.file.stored.lineage.1, it.file.stored.location.clone())
    });
    let first_added = parts.partition_point(|it| it.is_deleted);
    let (gone, come) = parts.split_at_mut(first_added);
    if !come.is_empty() && (1..=MAX_MATCHED).contains(&gone.iter().map(|it| it.rows.len()).sum()) {
        let mut counts = HashMap::<_, u32>::new();
        let mut count = |print| {
            *counts.entry(print).or_default() += 1;
            true
        };
        gone.iter_mut().try_for_each(|it| it.retain(table, compared, &mut count))?;
        let mut take =
            |print| counts.get_mut(&print).filter(|it| **it > 0).map(|it| *it -= 1).is_some();
        let before: u64 = come.iter().map(|it| it.rows.len()).sum();
        come.iter_mut().try_for_each(|it| it.retain(table, compared, |print| !take(print)))?;
        if come.iter().map(|it| it.rows.len()).sum::<u64>() < before {
            gone.iter_mut().try_for_each(|it| it.retain(table, compared, &mut take))?;
        }
    }
    parts.retain(|it| !it.rows.is_empty());
    Ok(parts)
}

async fn appended(table: &Table, snapshot: &SnapshotRef, columns: &[usize]) -> Result<Vec<Part>> {
    let (id, mut parts) = (snapshot.snapshot_id(), Vec::new());
    for file in table
        .version
        .manifests(snapshot)
        .await?
        .iter()
        .filter(|it| it.added_snapshot_id == id && it.has_added_files())
    {
        let manifest = table.version.manifest(file).await?;
        for entry in manifest.entries() {
            if entry.status() == ManifestStatus::Added
                && entry.snapshot_id == Some(id)
                && entry.content_type() == DataContentType::Data
            {
                let mut stored =
                    Stored::of(&Listed { entry, manifest: "", layout: manifest.metadata() })?;
                let is_by_name = table.examine(&mut stored, columns).await?;
                let file =
                    IndirectFile { stored, deleted: Arc::default(), is_by_name, group: None };
                parts.push(Part { rows: file.live(), file, is_deleted: false });
            }
        }
    }
    Ok(parts)
}

async fn changed(
    table: &Table,
    from: Option<i64>,
    to: Option<i64>,
    columns: &[usize],
) -> Result<Vec<Part>> {
    let (mut sides, mut manifests) = (Vec::new(), [Default::default(), Default::default()]);
    for (snapshot, own) in [from, to].into_iter().zip(&mut manifests) {
        sides.push(snapshot.map(|it| table.at(it, false)).transpose()?);
        if let Some(Some(side)) = sides.last() {
            *own = inventory::read(&side.version).await?;
        }
    }
    let [old, new] = manifests.each_ref().map(Inventory::new);
    let locations = touched(&old, &new);
    let mut files = HashMap::<_, [Option<IndirectFile>; 2]>::new();
    for (nth, side) in sides.iter().enumerate() {
        let Some(side) = side else { continue };
        for file in side.files_at(columns, &locations).await? {
            let location = file.stored.location.clone();
            files.entry(location).or_default()[nth] = Some(file);
        }
    }
    let parts = files.into_values().flat_map(|sides| {
        let [was, is] =
            sides.each_ref().map(|it| it.as_ref().map(IndirectFile::live).unwrap_or_default());
        let parts = sides.into_iter().zip([(&was - &is, true), (is - was, false)]);
        parts.filter_map(|(file, (rows, is_deleted))| Some(Part { file: file?, rows, is_deleted }))
    });
    Ok(parts.collect())
}

/// The data files that only one side has, or whose deletes may differ.
fn touched<'a>(old: &Inventory<'a>, new: &Inventory<'a>) -> HashSet<&'a str> {
    let shared = old.shared.iter().chain(&new.shared).into_group_map_by(|it| it.file().file_path());
    let is_reached = reached_by(
        shared.into_values().filter_map(|it| it.into_iter().copied().exactly_one().ok()),
    );
    let deletes = |it: &Data| HashSet::<_>::from_iter(it.own_deletes.iter().map(|it| it.0.clone()));
    let sides = [(old, new), (new, old)].into_iter().flat_map(|(own, other)| {
        own.data.iter().map(move |it| {
            (it, other.by_location.get(it.listed.file().file_path()).map(|at| &other.data[*at]))
        })
    });
    let differing = sides.filter(|(own, other)| {
        other.is_none_or(|it| deletes(it) != deletes(own)) || is_reached(&own.listed)
    });
    differing.map(|it| it.0.listed.file().file_path()).collect()
}
