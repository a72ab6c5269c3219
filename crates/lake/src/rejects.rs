//! `lake.freshet.rejects`. It is partitioned by pipeline and day, so that a pipeline's reset and
//! the passing of time each remove whole files.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, Schema};
use freshet_core::options::Options;
use freshet_core::time::{Micros, timestamptz};
use freshet_core::{Error, Result};
use iceberg::spec::{
    DataFile, DataFileBuilder, Literal, ManifestEntry, ManifestFile, PrimitiveLiteral, SnapshotRef,
};
use uuid::Uuid;

use crate::commit::Removal;
use crate::io::explain;
use crate::pin::Pin;
use crate::table::Version;
use crate::write::MICROS_PER_DAY;
use crate::{PartitionBy, Shape};

const KEPT_DAYS: i64 = 30;

pub(crate) fn shape() -> Shape {
    let texts = ["pipeline", "source", "position", "reason", "error", "payload"];
    let mut columns = texts.map(|name| Field::new(name, DataType::Utf8, true)).to_vec();
    columns.push(Field::new("rejected_at", timestamptz(), true));
    let partitions =
        [("identity", "pipeline"), ("day", "rejected_at")].map(|(transform, column)| PartitionBy {
            transform: transform.into(),
            column: column.into(),
            width: None,
        });
    Shape::new(&Schema::new(columns), &partitions, &Options::new())
        .expect("a constant, valid shape")
}

/// The files that a commit takes out of the table.
pub(crate) struct Outdated<'a> {
    /// The partitioning in which a file's values are its pipeline and its day.
    pub spec_id: i32,
    /// The pipeline that starts over or goes back, if one does, and the sequence number up to which
    /// its files stay.
    pub reset: Option<(&'a str, i64)>,
    pub now: Micros,
}

fn is_old(day: i32, now: Micros) -> bool {
    i64::from(day) < now.div_euclid(MICROS_PER_DAY) - KEPT_DAYS
}

impl Removal for Outdated<'_> {
    fn may_touch(&self, manifest: &ManifestFile) -> bool {
        let first_day = || {
            let bound = manifest.partitions.as_ref()?.get(1)?.lower_bound.as_ref()?;
            Some(i32::from_le_bytes(bound.as_slice().try_into().ok()?))
        };
        manifest.partition_spec_id == self.spec_id
            && (self.reset.is_some() || first_day().is_none_or(|day| is_old(day, self.now)))
    }

    fn removes(&self, entry: &ManifestEntry) -> bool {
        let reset = self.reset.filter(|it| entry.sequence_number > Some(it.1)).map(|it| it.0);
        entry.data_file.partition().iter().any(|value| match value {
            Some(Literal::Primitive(PrimitiveLiteral::String(name))) => reset == Some(name),
            Some(Literal::Primitive(PrimitiveLiteral::Int(day))) => is_old(*day, self.now),
            _ => false,
        })
    }
}

/// Copies of the pipeline's files that `pin` has, and that a reset or a rollback has taken out since.
/// The files themselves go when the pin does.
pub(crate) async fn restore(
    table: &Version,
    pin: &Pin,
    pipeline: &str,
    now: Micros,
    drafts: &mut Vec<String>,
) -> Result<Vec<DataFile>> {
    let pinned = pin.snapshot.filter(|_| pin.is_of(table));
    let Some(pinned) = pinned.and_then(|it| table.metadata.snapshot_by_id(it)) else {
        return Ok(Vec::new());
    };
    let mut missing = files_of(table, pinned, pipeline, now).await?;
    if let Some(current) = table.metadata.current_snapshot() {
        let present = files_of(table, current, pipeline, now).await?;
        missing.retain(|path, _| !present.contains_key(path));
    }
    let (io, mut copies) = (table.files.io(), Vec::new());
    for (path, file) in missing {
        let own = format!("{}/data/{}.parquet", table.metadata.location(), Uuid::new_v4());
        let bytes = io.new_input(&path).map_err(explain)?.read().await.map_err(explain)?;
        drafts.push(own.clone());
        io.new_output(&own).map_err(explain)?.write(bytes).await.map_err(explain)?;
        let copy = DataFileBuilder::default()
            .content(file.content_type())
            .file_path(own)
            .file_format(file.file_format())
            .partition(file.partition().clone())
            .partition_spec_id(table.metadata.default_partition_spec_id())
            .record_count(file.record_count())
            .file_size_in_bytes(file.file_size_in_bytes())
            .build();
        copies.push(copy.map_err(Error::internal)?);
    }
    Ok(copies)
}

/// Those that are not too old, by path.
async fn files_of(
    table: &Version,
    snapshot: &SnapshotRef,
    pipeline: &str,
    now: Micros,
) -> Result<HashMap<String, DataFile>> {
    let is_own = |file: &DataFile| match file.partition().fields() {
        [
            Some(Literal::Primitive(PrimitiveLiteral::String(name))),
            Some(Literal::Primitive(PrimitiveLiteral::Int(day))),
        ] => name == pipeline && !is_old(*day, now),
        _ => false,
    };
    let mut files = HashMap::new();
    for file in table.manifests(snapshot).await? {
        let manifest = table.manifest(&file).await?;
        let own = manifest.entries().iter().filter(|it| it.is_alive() && is_own(&it.data_file));
        files.extend(own.map(|it| (it.file_path().into(), it.data_file.clone())));
    }
    Ok(files)
}
