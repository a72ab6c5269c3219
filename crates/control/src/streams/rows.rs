//! What `system` tables, routes and metrics tell of streams.

use std::sync::Arc;

use freshet_core::Result;
use freshet_log::{Extent, Stream};

use super::Open;
use crate::Freshet;
use crate::rows::{At, rows};

rows! {
    pub struct StreamRow {
        name: String,
        partitions: u64,
        records: u64,
        /// On the disk and in the tier.
        bytes: u64,
        tiered_bytes: u64,
        /// All that it has ever taken.
        records_written: u64,
        read_only: bool,
        last_arrived_at: Option<At>,
        /// Why it is out of use.
        error: Option<String>,
    }

    pub struct PartitionRow {
        stream: String,
        partition: i32,
        start_offset: i64,
        /// That of the next record.
        end_offset: i64,
        bytes: u64,
        tiered_bytes: u64,
        segments: u64,
        paused: bool,
        last_arrived_at: Option<At>,
    }

    pub struct CursorRow {
        stream: String,
        cursor: String,
        partition: i32,
        /// The next to be read, unless the cursor has never been moved here.
        next_offset: Option<i64>,
        end_offset: i64,
        /// The offsets that are kept, and have yet to be read.
        lag: u64,
        moved_at: At,
    }
}

impl Freshet {
    /// Without opening the log. Each stream, and each cursor with its lag in all partitions.
    pub fn observe_streams(&self) -> (Vec<StreamRow>, Vec<CursorRow>) {
        let Some(open) = self.streams.open.get() else { return Default::default() };
        let add = |all: CursorRow, it: CursorRow| CursorRow { lag: all.lag + it.lag, ..all };
        let sums = |stream: &Arc<dyn Stream>| {
            let (extents, cursors) =
                (stream.extents().unwrap_or_default(), stream.cursors().unwrap_or_default());
            Vec::from_iter(cursors.iter().filter_map(|(name, it)| {
                CursorRow::of(stream.name(), name, it, &extents).reduce(add)
            }))
        };
        (open.rows(), open.log.streams().iter().flat_map(sums).collect())
    }

    /// `None` if there never have been any.
    fn streams_to_list(&self) -> Result<Option<&Open>> {
        self.has_streams().then(|| self.open_streams().and_then(|()| self.opened())).transpose()
    }
}

impl Open {
    fn rows(&self) -> Vec<StreamRow> {
        let row = |name: String| {
            let found = self.get(&name);
            let stream = found.as_ref().ok().and_then(|it| Some(it.as_ref()?.0.clone()));
            let extents = stream.as_ref().and_then(|it| it.extents().ok()).unwrap_or_default();
            let sum = |of: fn(&Extent) -> u64| extents.iter().map(of).sum();
            StreamRow {
                name,
                partitions: extents.len() as u64,
                records: sum(|it| it.records),
                bytes: sum(|it| it.bytes),
                tiered_bytes: sum(|it| it.tiered_bytes),
                records_written: sum(|it| it.end.unsigned_abs()),
                read_only: stream.is_some_and(|it| it.policy().read_only),
                last_arrived_at: extents.iter().filter_map(|it| it.arrived).max().map(At),
                error: found.err().map(|it| it.to_string()),
            }
        };
        let names = Vec::from_iter(self.layouts.read().keys().cloned());
        names.into_iter().map(row).collect()
    }
}

impl PartitionRow {
    pub fn of(stream: &dyn Stream) -> Result<Vec<Self>> {
        let row = |(partition, it): (i32, Extent)| Self {
            stream: stream.name().into(),
            partition,
            start_offset: it.start,
            end_offset: it.end,
            bytes: it.bytes,
            tiered_bytes: it.tiered_bytes,
            segments: it.segments as u64,
            paused: it.is_paused,
            last_arrived_at: it.arrived.map(At),
        };
        Ok((0..).zip(stream.extents()?).map(row).collect())
    }
}

impl CursorRow {
    /// For each partition.
    pub fn of(
        stream: &str,
        name: &str,
        cursor: &freshet_log::Cursor,
        extents: &[Extent],
    ) -> impl Iterator<Item = Self> {
        (0..).zip(extents).map(move |(partition, it): (u32, _)| Self {
            stream: stream.into(),
            cursor: name.into(),
            partition: partition as i32,
            next_offset: cursor.offset(partition),
            end_offset: it.end,
            lag: it.end.abs_diff(cursor.offset(partition).unwrap_or(0).clamp(it.start, it.end)),
            moved_at: At(cursor.moved_at),
        })
    }
}

pub(crate) fn streams(freshet: &Freshet) -> Result<Vec<StreamRow>> {
    Ok(freshet.streams_to_list()?.map(Open::rows).unwrap_or_default())
}

pub(crate) fn partitions(freshet: &Freshet) -> Result<Vec<PartitionRow>> {
    let all = freshet.streams_to_list()?.map(|it| it.log.streams()).unwrap_or_default();
    Ok(all.iter().flat_map(|it| PartitionRow::of(it.as_ref()).unwrap_or_default()).collect())
}

pub(crate) fn cursors(freshet: &Freshet) -> Result<Vec<CursorRow>> {
    let mut rows = Vec::new();
    for stream in freshet.streams_to_list()?.map(|it| it.log.streams()).unwrap_or_default() {
        let (extents, cursors) =
            (stream.extents().unwrap_or_default(), stream.cursors().unwrap_or_default());
        cursors
            .iter()
            .for_each(|(name, it)| rows.extend(CursorRow::of(stream.name(), name, it, &extents)));
    }
    Ok(rows)
}
