//! The data files that a scan may need, each with the delete files that apply to it.
//!
//! With a filter they come from the `iceberg` crate, which skips manifests and files by it. Otherwise they
//! come from the [`Inventory`], whose manifests are cached.

use std::sync::Arc;

use freshet_core::{Error, Result};
use futures::TryStreamExt;
use iceberg::expr::Predicate;
use iceberg::scan::FileScanTask;
use iceberg::spec::{DataContentType, DataFileFormat};
use itertools::Itertools;

use crate::Table;
use crate::commit::cleanup::file_name;
use crate::deletes::DeleteFile;
use crate::inventory::{self, Inventory, Listed};
use crate::io::explain;
use crate::read::{Stored, check_readable};

pub(crate) struct Task {
    pub file: Stored,
    pub positions: Vec<DeleteFile>,
    pub equalities: Vec<Arc<Equalities>>,
}

/// A file of equality deletes, and the ids of its columns.
pub(crate) type Equalities = (Stored, Vec<i32>);

impl Table {
    /// In the order in which they were written. The last plan for each filter is kept, for as long as its
    /// snapshot is the one that is read.
    pub(crate) async fn tasks(&self, filter: Predicate) -> Result<Arc<Vec<Task>>> {
        let (cache, key) = (&self.version.files.cache, format!("{} {filter:?}", self.name()));
        if let Some(known) =
            cache.get::<(String, Arc<Vec<Task>>)>(&key).filter(|it| it.0 == self.identity())
        {
            return Ok(known.1.clone());
        }
        let mut tasks = if filter != Predicate::AlwaysTrue && self.can_filter() {
            let scan = self.version.iceberg()?.scan().select_empty().with_filter(filter).build();
            let found: iceberg::Result<Vec<_>> =
                async { scan?.plan_files().await?.try_collect().await }.await;
            found.map_err(explain)?.iter().map(of_scan).try_collect()?
        } else {
            of_inventory(&Inventory::new(&inventory::read(&self.version).await?))?
        };
        tasks.sort_by_cached_key(|it| (it.file.lineage.1, file_name(&it.file.location).to_owned()));
        let bytes =
            tasks.iter().map(|it| 500 + 400 * it.positions.len() + 8 * it.equalities.len()).sum();
        Ok(cache.put(&key, (self.identity(), Arc::new(tasks)), bytes).1.clone())
    }

    /// The crate looks names up in the snapshot's schema, where they may mean other columns. And it pairs no
    /// file with the deletes of its partition, if that one's column was promoted in between.
    fn can_filter(&self) -> bool {
        let metadata = self.metadata();
        let is_promoted = |id| {
            !metadata
                .schemas_iter()
                .filter_map(|it| it.field_by_id(id))
                .map(|it| &it.field_type)
                .all_equal()
        };
        metadata
            .current_snapshot()
            .and_then(|it| it.schema_id())
            .is_none_or(|it| it == metadata.current_schema_id())
            && !metadata
                .partition_specs_iter()
                .flat_map(|it| it.fields())
                .any(|it| is_promoted(it.source_id))
    }
}

fn check(location: &str, format: DataFileFormat, key: Option<&[u8]>) -> Result<()> {
    let format = if format == DataFileFormat::Puffin { DataFileFormat::Parquet } else { format };
    check_readable(format, key).map_err(|it| it.context(location))
}

fn of_scan(task: &FileScanTask) -> Result<Task> {
    check(task.data_file_path(), task.data_file_format(), task.key_metadata())?;
    let file = Stored {
        location: task.data_file_path().into(),
        bytes: task.file_size_in_bytes(),
        rows: task.record_count().ok_or_else(|| Error::internal("a file was split"))?,
        lineage: (task.first_row_id(), task.data_sequence_number()),
        partition: task.partition().cloned().zip(task.partition_spec().cloned()),
        nested: Vec::new(),
    };
    let mut own = Task { file, positions: Vec::new(), equalities: Vec::new() };
    for it in task.deletes() {
        check(&it.file_path, it.file_format, it.key_metadata.as_deref())?;
        if it.file_type == DataContentType::PositionDeletes {
            own.positions.push(it.into());
        } else {
            let (location, bytes, rows) =
                (it.file_path.clone(), it.file_size_in_bytes, it.record_count.unwrap_or_default());
            let file = Stored { location, bytes, rows, ..Stored::default() };
            own.equalities.push(Arc::new((file, it.equality_ids.clone().unwrap_or_default())));
        }
    }
    Ok(own)
}

fn of_inventory(inventory: &Inventory) -> Result<Vec<Task>> {
    let own = inventory.data.iter().flat_map(|it| &it.own_deletes).map(|it| &it.1);
    own.chain(&inventory.shared)
        .map(Listed::file)
        .try_for_each(|it| check(it.file_path(), it.file_format(), it.key_metadata()))?;
    let equalities = inventory.shared.iter().filter(|it| it.is_equality()).map(|it| {
        let file = (
            Stored { partition: None, ..Stored::of(it)? },
            it.file().equality_ids().unwrap_or_default(),
        );
        Ok::<_, Error>((it.reach(), (it.applies_until(), Arc::new(file))))
    });
    let equalities = equalities.process_results(|all| all.into_group_map())?;
    let task = |data: &inventory::Data| {
        let reaching = [None, Some(data.listed.partition())]
            .into_iter()
            .filter_map(|it| equalities.get(&it))
            .flatten();
        Ok(Task {
            file: Stored::of(&data.listed)?,
            positions: data.deletes().cloned().collect(),
            equalities: reaching
                .filter(|it| it.0 >= data.listed.sequence())
                .map(|it| it.1.clone())
                .collect(),
        })
    };
    inventory.data.iter().map(task).collect()
}
