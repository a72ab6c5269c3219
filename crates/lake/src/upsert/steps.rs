//! Applies a mirror's work, which may be far larger than memory, as a sequence of steps. Each takes
//! out rows that were there before it, those of earlier steps included, and then adds its own. All
//! of it becomes one snapshot.

use std::ops::Range;

use arrow::compute::concat_batches;
use freshet_core::Result;
use iceberg::spec::{
    DataFile, ManifestContentType, ManifestEntry, ManifestMetadata, ManifestStatus,
};
use roaring::RoaringBitmap;

use super::index::Index;
use super::search::{Search, key_columns, read_each};
use super::{Amount, Cache, Edit, edit, patch};
use crate::Table;
use crate::deletes::live_rows;
use crate::inventory::{self, Inventory, Manifests};
use crate::shape::Layout;
use crate::write::{KeyFile, Removed};

/// How many keys of a merged copy are looked up at once.
const MERGED_KEYS: usize = 1 << 18;

pub(crate) enum Step {
    Rows {
        layout: Layout,
        files: Vec<DataFile>,
        removed: Option<Removed>,
        patches: Vec<KeyFile>,
    },
    /// The steps from here to `Merge` are a copy of their own, and take out no other rows.
    Begin,
    /// Each row of the copy takes the place of an older one that is equal in these fields.
    Merge(Vec<i32>),
}

pub(crate) struct Replayed {
    pub added: Vec<DataFile>,
    pub edit: Edit,
    /// The steps' files that the snapshot does without.
    pub unused: Vec<String>,
}

impl Cache {
    pub(super) fn replay(
        &mut self,
        table: &Table,
        steps: Vec<Step>,
        replace: bool,
        memory: usize,
        drafts: &mut Vec<String>,
    ) -> Result<Option<Replayed>> {
        let Self { manifests, deleted, index } = self;
        match replace {
            true => manifests.clear(),
            false => table.wait(inventory::refresh(manifests, &table.version))?,
        }
        let (metadata, manifests) = (table.metadata(), &*manifests);
        let layout = ManifestMetadata {
            schema: metadata.current_schema().clone(),
            schema_id: metadata.current_schema_id(),
            partition_spec: metadata.default_partition_spec().as_ref().clone(),
            format_version: metadata.format_version(),
            content: ManifestContentType::Data,
        };
        let old = Inventory::without_equality_deletes(manifests)?;
        index.memory = memory / 4 * 3;
        index.retain(|location| old.by_location.contains_key(location));
        let (mut new, mut found, mut floor) = (Vec::new(), Vec::new(), 0);
        for step in steps {
            let count = old.data.len() + new.len();
            let mut files = Vec::new();
            match step {
                Step::Begin => floor = count,
                Step::Rows { files: own, removed: None, .. } => files = own,
                step => {
                    let inventory = with_new(manifests, &new, &layout)?;
                    let mut search = Search::new(table, &inventory, deleted);
                    found.resize(count, RoaringBitmap::new());
                    (search.found, search.within) = (found, floor..count);
                    if let Step::Rows { layout, files: own, removed: Some(removed), patches } = step
                    {
                        let patched = patch::resolve(
                            &mut search,
                            index,
                            &layout,
                            &removed.key,
                            &patches,
                            memory / 4,
                            drafts,
                        );
                        let Some(patched) = patched? else { return Ok(None) };
                        search.find(&removed, index)?;
                        files = [own, patched].concat();
                    } else if let Step::Merge(key) = step {
                        merge(&mut search, index, &key, std::mem::take(&mut floor)..count)?;
                    }
                    found = search.found;
                }
            }
            let entry =
                |it| ManifestEntry::builder().status(ManifestStatus::Added).data_file(it).build();
            new.extend(files.into_iter().map(entry));
        }
        let inventory = with_new(manifests, &new, &layout)?;
        let mut search = Search::new(table, &inventory, deleted);
        found.resize(inventory.data.len(), RoaringBitmap::new());
        search.found = found;
        let added = Amount {
            files: new.len() as u64,
            rows: new.iter().map(ManifestEntry::record_count).sum(),
        };
        let mut edit = edit::write(search, added, memory / 4, drafts)?;
        let (unused, mut added): (Vec<_>, Vec<_>) =
            new.iter().map(|it| it.data_file.clone()).partition(|it| edit.removes_file(it));
        added.append(&mut edit.rewritten);
        Ok(Some(Replayed {
            added,
            edit,
            unused: unused.iter().map(|it| it.file_path().into()).collect(),
        }))
    }
}

fn with_new<'a>(
    manifests: &'a Manifests,
    new: &'a [ManifestEntry],
    layout: &'a ManifestMetadata,
) -> Result<Inventory<'a>> {
    let mut inventory = Inventory::without_equality_deletes(manifests)?;
    new.iter().for_each(|entry| inventory.push(entry, layout));
    Ok(inventory)
}

/// Takes out one older row for each live row in the files of a `copy`.
fn merge(search: &mut Search, index: &mut Index, key: &[i32], copy: Range<usize>) -> Result<()> {
    search.within = 0..copy.start;
    let (table, (columns, _)) = (search.table, key_columns(search.table, key)?);
    let files = Vec::from_iter(&search.inventory.data[copy.clone()]);
    for (file, batches) in copy.zip(read_each(table, &files, &columns)) {
        let (mut batches, mut keys, mut start) = (batches?.peekable(), Vec::new(), 0);
        while let Some(rows) = batches.next().transpose()? {
            let count = rows.num_rows() as u64;
            keys.push(live_rows(rows, start, &search.found[file])?);
            start += count;
            if batches.peek().is_none()
                || keys.iter().map(|it| it.num_rows()).sum::<usize>() >= MERGED_KEYS
            {
                let keys = concat_batches(&keys[0].schema(), &std::mem::take(&mut keys))?;
                drop(search.take_out(&keys, std::iter::repeat(1), key, index)?);
            }
        }
    }
    Ok(())
}
