//! Which snapshots and references have outlived their retention, by the rules of Iceberg's specification.
//!
//! One rule is more careful: a snapshot's age counts from when it stopped being the one that readers
//! start from.

use std::collections::{HashMap, HashSet};

use freshet_core::Result;
use freshet_core::time::Micros;
use iceberg::spec::{MAIN_BRANCH, SnapshotRef, SnapshotRetention};
use itertools::Itertools;

use crate::TableOptions;
use crate::table::Version;

/// Iceberg's, for a table that states none.
const DEFAULT_AGE_MS: i64 = 5 * 86_400_000;

#[derive(Default)]
pub(super) struct Expired {
    pub refs: Vec<String>,
    /// Oldest first.
    pub snapshots: Vec<SnapshotRef>,
}

pub(super) fn expired(table: &Version, options: &TableOptions, now: Micros) -> Result<Expired> {
    let (metadata, now) = (&*table.metadata, now / 1000);
    let age = options
        .keep_snapshots_for
        .map_or(DEFAULT_AGE_MS, |it| it.0.as_millis().try_into().unwrap_or(i64::MAX));
    let ref_age = table.property("history.expire.max-ref-age-ms").and_then(|it| it.parse().ok());
    let followed =
        metadata.snapshots().filter_map(|it| Some((it.parent_snapshot_id()?, it.timestamp_ms())));
    let replaced = metadata.history().windows(2).map(|it| (it[0].snapshot_id, it[1].timestamp_ms));
    let ended: HashMap<_, _> = followed.chain(replaced).into_grouping_map().max();
    let is_older = |it: &SnapshotRef, age: i64| {
        now - ended
            .get(&it.snapshot_id())
            .map_or(it.timestamp_ms(), |end| it.timestamp_ms().max(*end))
            >= age
    };
    let (mut expired, mut kept, mut in_branch) =
        (Expired::default(), HashSet::new(), HashSet::new());
    for (name, reference) in table.refs()? {
        let (SnapshotRetention::Branch { max_ref_age_ms, .. }
        | SnapshotRetention::Tag { max_ref_age_ms }) = reference.retention;
        let made =
            metadata.snapshot_by_id(reference.snapshot_id).map_or(now, |it| it.timestamp_ms());
        if name != MAIN_BRANCH && max_ref_age_ms.or(ref_age).is_some_and(|it| now - made > it) {
            expired.refs.push(name);
            continue;
        }
        kept.insert(reference.snapshot_id);
        if let SnapshotRetention::Branch { min_snapshots_to_keep, max_snapshot_age_ms, .. } =
            reference.retention
        {
            let count = min_snapshots_to_keep
                .map(i64::from)
                .or(options.keep_snapshots.map(i64::from))
                .unwrap_or(1);
            let line = || table.ancestry(Some(reference.snapshot_id));
            let is_kept = |it: &(i64, &SnapshotRef)| {
                it.0 < count || !is_older(it.1, max_snapshot_age_ms.unwrap_or(age))
            };
            kept.extend((0..).zip(line()).take_while(is_kept).map(|it| it.1.snapshot_id()));
            in_branch.extend(line().map(|it| it.snapshot_id()));
        }
    }
    let is_due = |it: &&SnapshotRef| {
        !kept.contains(&it.snapshot_id())
            && (in_branch.contains(&it.snapshot_id()) || is_older(it, age))
    };
    expired.snapshots = metadata
        .snapshots()
        .filter(is_due)
        .cloned()
        .sorted_by_key(|it| it.sequence_number())
        .collect();
    Ok(expired)
}
