//! Rewrites a partition's first segments with only each key's last record. Offsets stay as they are.
//!
//! A record without a key is kept. So is the last of all, by which a Kafka consumer sees that it is at the end.

use std::collections::HashMap;

use freshet_core::Result;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_128;

use super::entry::Change;
use super::reader::SegmentReader;
use super::retention::Outlook;
use super::segment::{self, Segment, SegmentWriter};
use super::{Shared, closed};
use crate::{Offset, Policy, Record};

/// With more new keys than this, about 50 MB of them, the rest waits for the next round.
const MAX_KEYS: usize = 1_500_000;

impl Shared {
    pub(super) fn compact(
        &self,
        (stream, partition): (Uuid, u32),
        outlook: &Outlook,
    ) -> Result<()> {
        let (mut old, start) = (outlook.to_compact(), outlook.partition.start);
        let reader = |segment| SegmentReader { files: &self.files, stream, segment };
        let hash = |key: &[u8]| xxh3_128(key).to_le_bytes();
        let (mut last, mut compacted) = (HashMap::<_, Offset>::new(), outlook.partition.compacted);
        for segment in old.iter().filter(|it| it.end > outlook.partition.compacted) {
            let has_room = reader(segment).scan(compacted, |batch| {
                for record in batch.records()?.iter() {
                    let Record { key, offset, .. } = record?;
                    last.extend(key.map(|it| (hash(it), offset)));
                }
                compacted = batch.end();
                if self.is_closed() { Err(closed()) } else { Ok(last.len() < MAX_KEYS) }
            })?;
            if !has_room {
                old = &old[..old.partition_point(|it| it.end <= segment.end)];
                break;
            }
        }
        let Some(end) = old.last().map(|it| it.end) else { return Ok(()) };

        // Segments that have shrunk are merged, however far apart in time, unless retention goes by that.
        let is_timed = outlook.policy.retention_age.is_some();
        let segment_age =
            if is_timed { outlook.policy.segment_age } else { std::time::Duration::MAX };
        let policy = Policy { segment_age, ..outlook.policy.clone() };
        let mut writer = SegmentWriter::new(&self.files, (stream, partition), Some(&policy), None);
        let mut buried = 0;
        for segment in old {
            reader(segment).scan(start, |batch| {
                let mut tombstone = None;
                let kept = batch.retain(|&Record { key, value, offset, .. }| {
                    let Some(key) = key.filter(|_| offset < compacted && offset + 1 < end) else {
                        return true;
                    };
                    if last.get(&hash(key)).is_some_and(|it| *it > offset) {
                        return false;
                    }
                    let is_kept =
                        value.is_some() || !outlook.is_tombstone_due(batch.arrived, offset);
                    tombstone = tombstone
                        .or((is_kept && value.is_none()).then_some((batch.arrived, offset)));
                    buried = if is_kept { buried } else { offset + 1 };
                    is_kept
                })?;
                if let Some(kept) = kept {
                    let segment = writer.push(&kept)?;
                    segment.tombstone = segment.tombstone.or(tombstone);
                }
                if self.is_closed() { Err(closed()) } else { Ok(true) }
            })?;
        }
        let new = Vec::from_iter(
            writer.finish()?.into_iter().map(|it| Segment { is_sealed: true, ..it }),
        );
        segment::sync(&self.files, stream, &new)?;
        writer.keep();
        let _alone = self.flushing.lock();
        self.record(stream, Change::Replace { partition, old: old.into(), new, compacted, buried })
    }
}
