//! `lake.freshet.rejects`. It is partitioned by pipeline and day, so that a pipeline's reset and
//! the passing of time each remove whole files.

use arrow::datatypes::{DataType, Field, Schema};
use freshet_core::options::Options;
use freshet_core::time::{Micros, timestamptz};
use iceberg::spec::{Literal, ManifestEntry, ManifestFile, PrimitiveLiteral};

use crate::commit::Removal;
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

impl Outdated<'_> {
    fn is_old(&self, day: i32) -> bool {
        i64::from(day) < self.now.div_euclid(MICROS_PER_DAY) - KEPT_DAYS
    }
}

impl Removal for Outdated<'_> {
    fn may_touch(&self, manifest: &ManifestFile) -> bool {
        let first_day = || {
            let bound = manifest.partitions.as_ref()?.get(1)?.lower_bound.as_ref()?;
            Some(i32::from_le_bytes(bound.as_slice().try_into().ok()?))
        };
        manifest.partition_spec_id == self.spec_id
            && (self.reset.is_some() || first_day().is_none_or(|day| self.is_old(day)))
    }

    fn removes(&self, entry: &ManifestEntry) -> bool {
        let reset = self.reset.filter(|it| entry.sequence_number > Some(it.1)).map(|it| it.0);
        entry.data_file.partition().iter().any(|value| match value {
            Some(Literal::Primitive(PrimitiveLiteral::String(name))) => reset == Some(name),
            Some(Literal::Primitive(PrimitiveLiteral::Int(day))) => self.is_old(*day),
            _ => false,
        })
    }
}
