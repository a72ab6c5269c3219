//! Writes the files that take rows out of a table, and says which others they replace.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use freshet_core::Result;
use futures::{TryStreamExt, stream};
use iceberg::spec::{DataFile, FormatVersion, ManifestEntry, ManifestFile};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::merging::{self, Amount, Candidate};
use super::search::{Search, read_each};
use crate::TableOptions;
use crate::commit::Removal;
use crate::deletes::{self, DeleteFile, Deleted, live_rows};
use crate::inventory::{Data, Listed};
use crate::io::CONCURRENCY;
use crate::shape::Layout;
use crate::write::{Destination, Writer};

/// A new file of positions takes in its data file's earlier ones, but for those that are longer
/// than this and several times its own length. Rewriting a long list at every commit would cost
/// too much, and this leaves only a few.
const SHORT_LIST: u64 = 8192;
const LIST_RATIO: u64 = 4;

#[derive(Default)]
pub(crate) struct Edit {
    /// The live rows of data files that are removed, in the table's current layout.
    pub rewritten: Vec<DataFile>,
    /// By the ids of their schema and their partitioning.
    pub deletes: HashMap<(i32, i32), (Layout, Vec<DataFile>)>,
    /// Locations, with the offset of a vector.
    removed: HashSet<(String, Option<i64>)>,
    manifests: HashSet<String>,
}

impl Removal for Edit {
    fn may_touch(&self, manifest: &ManifestFile) -> bool {
        self.manifests.contains(&manifest.manifest_path)
    }

    fn removes(&self, entry: &ManifestEntry) -> bool {
        self.removes_file(entry.data_file())
    }
}

impl Edit {
    pub fn removes_file(&self, file: &DataFile) -> bool {
        self.removed.contains(&(file.file_path().into(), file.content_offset()))
    }

    pub fn is_empty(&self) -> bool {
        self.removed.is_empty()
    }

    pub fn remove(&mut self, listed: &Listed) {
        self.removed.insert((listed.file().file_path().into(), listed.file().content_offset()));
        self.manifests.insert(listed.manifest.into());
    }

    pub fn remove_data(&mut self, data: &Data) {
        self.remove(&data.listed);
        data.own_deletes.iter().for_each(|(_, listed)| self.remove(listed));
    }
}

pub(super) fn write(
    mut search: Search,
    added: Amount,
    memory: usize,
    drafts: &mut Vec<String>,
) -> Result<Edit> {
    let (data, mut edit) = (&search.inventory.data, Edit::default());
    search.inventory.dangling.iter().for_each(|listed| edit.remove(listed));
    let is_empty = |file: &usize| {
        let rows = data[*file].listed.file().record_count();
        !search.found[*file].is_empty() && all_deleted(&search, *file).len() == rows
    };
    let (empty, left): (Vec<_>, Vec<_>) = (0..data.len()).partition(is_empty);
    empty.iter().for_each(|file| edit.remove_data(&data[*file]));

    let groups = groups_to_rewrite(&search, &left, added);
    search.read_deletes(groups.iter().flatten().map(|file| &data[*file]))?;
    if !groups.is_empty() {
        edit.rewritten = rewrite(&search, &groups, memory, drafts)?;
    }
    let rewritten: HashSet<_> = groups.into_iter().flatten().collect();
    rewritten.iter().for_each(|file| edit.remove_data(&data[*file]));

    let marked =
        left.into_iter().filter(|it| !search.found[*it].is_empty() && !rewritten.contains(it));
    let marked = marked.collect_vec();
    mark(&mut search, marked, &mut edit, drafts)?;
    Ok(edit)
}

/// The rows of a file that were deleted before, or are now.
fn all_deleted(search: &Search, file: usize) -> RoaringBitmap {
    let data = &search.inventory.data[file];
    let mut rows = search.earlier(data).fold(search.found[file].clone(), |all, more| all | more);
    // Positions past the end of a file mean nothing.
    if let Ok(end) = u32::try_from(data.listed.file().record_count()) {
        rows.remove_range(end..);
    }
    rows
}

/// Only files that we wrote, in the table's current layout, are rewritten.
fn groups_to_rewrite(search: &Search, files: &[usize], added: Amount) -> Vec<Vec<usize>> {
    if search.inventory.has_equality_deletes() {
        return Vec::new();
    }
    let metadata = search.table.metadata();
    let (suffix, spec_id) = (&search.table.own_suffix, metadata.default_partition_spec_id());
    let candidate = |index: &usize| {
        let Data { listed, own_deletes, .. } = &search.inventory.data[*index];
        let file = listed.file();
        let earlier = own_deletes.iter().map(|(_, it)| it.file().record_count());
        let candidate = Candidate {
            partition: file.partition(),
            rows: file.record_count(),
            deleted: earlier.fold(search.found[*index].len(), u64::saturating_add),
            bytes: file.file_size_in_bytes(),
        };
        (file.file_path().ends_with(suffix) && listed.spec_id() == spec_id)
            .then_some((*index, candidate))
    };
    let (indices, candidates): (Vec<_>, Vec<_>) = files.iter().filter_map(candidate).unzip();
    let target = TableOptions::from_properties(metadata.properties()).target_file_size();
    let mut groups = merging::plan(&candidates, added, target.0);
    groups.iter_mut().flatten().for_each(|file| *file = indices[*file]);
    groups
}

fn rewrite(
    search: &Search,
    groups: &[Vec<usize>],
    memory: usize,
    drafts: &mut Vec<String>,
) -> Result<Vec<DataFile>> {
    let table = &search.table.with_lineage();
    let destination = Destination::for_moved_rows(&table.version)?;
    // Rows come a partition at a time, so the half of a writer's memory for its backlog is unused.
    let mut writer = Writer::new(Arc::new(destination), 2 * memory)?;
    let columns = Vec::from_iter(0..table.schema().fields().len());
    let files = groups.iter().flatten().map(|file| &search.inventory.data[*file]).collect_vec();
    let mut files = read_each(table, &files, &columns);
    for group in groups {
        for (file, batches) in group.iter().zip(&mut files) {
            let (deleted, mut start) = (all_deleted(search, *file), 0);
            for rows in batches? {
                let rows = rows?;
                let count = rows.num_rows() as u64;
                writer.take(&live_rows(rows, start, &deleted)?)?;
                start += count;
            }
        }
        writer.close_files()?;
    }
    let (files, uploaded) = writer.take_files();
    drafts.extend(files.iter().map(|it| it.file_path().to_owned()));
    table.wait(uploaded)?;
    Ok(files)
}

/// Gives each of `files` a new delete file.
fn mark(
    search: &mut Search,
    files: Vec<usize>,
    edit: &mut Edit,
    drafts: &mut Vec<String>,
) -> Result<()> {
    let (table, mut written) = (search.table, Vec::new());
    let encoded = files.into_iter().map(|index| {
        let Data { listed, .. } = &search.inventory.data[index];
        let rows = take_in_earlier(search, index, edit);
        let (file, bytes) =
            deletes::encode(table.metadata(), listed.file(), listed.spec_id(), &rows)?;
        let store = table.version.files.open(file.file_path())?;
        drafts.push(file.file_path().into());
        let deleted = Deleted::from([(listed.file().file_path().into(), rows)]);
        written.push((DeleteFile::from(&file), deleted));
        let layout = edit.deletes.entry((listed.layout.schema.schema_id(), listed.spec_id()));
        layout.or_insert_with(|| (listed.layout(), Vec::new())).1.push(file);
        Ok(async move { store.put("", bytes).await })
    });
    table.wait(stream::iter(encoded).try_buffer_unordered(CONCURRENCY).try_collect::<()>())?;
    search.deleted.extend(written);
    Ok(())
}

/// The rows for a data file's new delete file. Earlier ones that it takes the place of are removed.
fn take_in_earlier(search: &Search, file: usize, edit: &mut Edit) -> RoaringBitmap {
    let data = &search.inventory.data[file];
    if search.table.metadata().format_version() == FormatVersion::V3 {
        data.own_deletes.iter().for_each(|(_, listed)| edit.remove(listed));
        return all_deleted(search, file);
    }
    let mut rows = search.found[file].clone();
    for (earlier, listed) in data.own_deletes.iter().sorted_by_key(|it| it.1.file().record_count())
    {
        if listed.file().record_count() <= SHORT_LIST.max(LIST_RATIO * rows.len())
            && let Some(deleted) = search.deleted.get(earlier)
        {
            deleted.values().for_each(|more| rows |= more);
            edit.remove(listed);
        }
    }
    rows
}
