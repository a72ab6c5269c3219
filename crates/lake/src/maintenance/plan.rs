//! Decides which data files `OPTIMIZE` rewrites.

use std::hash::Hash;

use itertools::Itertools;

use crate::TableOptions;
use crate::inventory::{Inventory, Partition, reached_by};
use crate::order::Keys;
use crate::table::Version;

/// Fewer deleted rows than this are no need.
const MANY_DELETED: u64 = 1 << 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Only what has got bad enough, by the table's options.
    Due,
    /// All that isn't as it should be.
    Untidy,
    All,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Candidate<P> {
    pub partition: P,
    pub bytes: u64,
    pub rows: u64,
    /// As far as its own delete files tell.
    pub deleted: u64,
    /// It is in the reach of delete files that are shared with others.
    pub shares_deletes: bool,
    /// It is partitioned or sorted otherwise than the table is.
    pub is_outdated: bool,
}

impl<P> Candidate<P> {
    pub fn live_bytes(&self) -> u64 {
        (self.bytes as f64 * self.rows.saturating_sub(self.deleted) as f64
            / self.rows.max(1) as f64) as u64
    }
}

#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub target_bytes: u64,
    small_files: usize,
    deleted_ratio: f64,
}

impl Policy {
    pub fn of(options: &TableOptions) -> Self {
        Self {
            target_bytes: options.target_file_size().0,
            small_files: options.optimize_small_files.unwrap_or(16) as usize,
            deleted_ratio: options.optimize_deleted_ratio.unwrap_or(0.05),
        }
    }

    pub fn is_small(&self, bytes: u64) -> bool {
        bytes < self.target_bytes / 4
    }

    /// Groups of `files` by index, each of one partition, and the most pressing first.
    pub fn groups<P: Hash + Eq>(&self, files: &[Candidate<P>], extent: Extent) -> Vec<Vec<usize>> {
        let partitions =
            (0..files.len()).into_group_map_by(|it| &files[*it].partition).into_values();
        let groups = partitions.map(|own| match extent {
            Extent::Due => self.due(files, own),
            Extent::Untidy => self.untidy(files, own),
            Extent::All => own,
        });
        groups
            .filter(|it| !it.is_empty())
            .sorted_by_key(|it| (usize::MAX - it.len(), it[0]))
            .collect()
    }

    fn untidy<P>(&self, files: &[Candidate<P>], mut own: Vec<usize>) -> Vec<usize> {
        let is_wrong = |it: &Candidate<P>| {
            it.deleted > 0
                || it.shares_deletes
                || it.is_outdated
                || it.bytes / 2 > self.target_bytes.max(LEAST_SPLIT)
        };
        own.retain(|it| is_wrong(&files[*it]) || self.is_small(files[*it].bytes));
        // One small file alone can't be helped.
        if matches!(own[..], [only] if !is_wrong(&files[only])) { Vec::new() } else { own }
    }

    /// A small file is merged only with as much again, so that no row is rewritten often.
    fn due<P>(&self, files: &[Candidate<P>], own: Vec<usize>) -> Vec<usize> {
        let is_worn = |it: &usize| {
            let Candidate { deleted, rows, shares_deletes, .. } = files[*it];
            shares_deletes || deleted >= MANY_DELETED.max((rows as f64 * self.deleted_ratio) as u64)
        };
        let (mut chosen, mut small): (Vec<_>, Vec<_>) = own.into_iter().partition(is_worn);
        small.retain(|it| self.is_small(files[*it].live_bytes()));
        if chosen.is_empty() && small.len() < self.small_files {
            return chosen;
        }
        small.sort_by_key(|it| files[*it].live_bytes());
        let mut bytes: u64 = chosen.iter().chain(&small).map(|it| files[*it].live_bytes()).sum();
        let least = if chosen.is_empty() { 2 } else { 0 };
        while let Some(largest) = small.last().map(|it| files[*it].live_bytes())
            && small.len() > least
            && 2 * largest > bytes
        {
            (_, bytes) = (small.pop(), bytes - largest);
        }
        chosen.extend(small);
        chosen.sort_unstable();
        chosen
    }
}

/// Files are closed between row groups, so below this one may well be twice its target.
const LEAST_SPLIT: u64 = 64 << 20;

/// In the order of the inventory's data files.
pub(super) fn candidates<'a>(
    table: &Version,
    inventory: &Inventory<'a>,
    extent: Extent,
) -> Vec<Candidate<Partition>> {
    let (metadata, policy) =
        (&*table.metadata, Policy::of(&TableOptions::from_properties(table.metadata.properties())));
    let order = Keys::of(metadata).map(|_| metadata.default_sort_order_id() as i32);
    // Shared delete files go only once all that they reach is rewritten, so that waits until there are enough.
    let rows = |all: &mut dyn Iterator<Item = u64>| all.fold(0, u64::saturating_add) as f64;
    let are_many = inventory.shared.len() >= policy.small_files
        || rows(&mut inventory.shared.iter().map(|it| it.file().record_count()))
            >= policy.deleted_ratio
                * rows(&mut inventory.data.iter().map(|it| it.listed.file().record_count()));
    let is_reached =
        reached_by(inventory.shared.iter().copied().filter(|_| are_many || extent != Extent::Due));
    let candidate = |data: &crate::inventory::Data<'a>| Candidate {
        partition: data.listed.partition(),
        bytes: data.listed.file().file_size_in_bytes(),
        rows: data.listed.file().record_count(),
        deleted: data
            .own_deletes
            .iter()
            .map(|it| it.1.file().record_count())
            .fold(0, u64::saturating_add),
        shares_deletes: is_reached(&data.listed),
        is_outdated: data.listed.spec_id() != metadata.default_partition_spec_id()
            || order.is_some_and(|it| data.listed.file().sort_order_id() != Some(it)),
    };
    inventory.data.iter().map(candidate).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(mib: u64, deleted_in_100: u64) -> Candidate<u8> {
        Candidate {
            bytes: mib << 20,
            rows: mib << 16,
            deleted: (mib << 16) * deleted_in_100 / 100,
            ..Candidate::default()
        }
    }

    fn groups(files: &[Candidate<u8>], extent: Extent) -> Vec<Vec<usize>> {
        Policy::of(&TableOptions::default()).groups(files, extent)
    }

    #[test]
    fn a_tidy_table_is_left_alone() {
        let files =
            [file(256, 0), file(100, 0), file(3, 0), Candidate { partition: 1, ..file(1, 0) }];
        assert!(groups(&files, Extent::Untidy).is_empty());
        assert_eq!(groups(&files, Extent::All), [vec![0, 1, 2], vec![3]]);
    }

    #[test]
    fn by_need_only_worn_files_are_rewritten_with_the_small_ones() {
        let files = [file(256, 4), file(256, 6), file(256, 0), file(1, 0)];
        assert_eq!(groups(&files, Extent::Due), [[1, 3]]);
        assert_eq!(groups(&files, Extent::Untidy), [[0, 1, 3]]);
    }

    #[test]
    fn a_trickle_of_small_files_is_rewritten_only_a_few_times() {
        let (mut files, mut rewritten) = (Vec::new(), 0);
        for _ in 0..20_000 {
            files.push(Candidate { bytes: 20_000, rows: 1000, ..Candidate::default() });
            for group in groups(&files, Extent::Due) {
                let bytes = group.iter().rev().map(|it| files.remove(*it).bytes).sum();
                files.push(Candidate { bytes, rows: 1000, ..Candidate::default() });
                rewritten += bytes;
            }
            assert!(files.len() < 24);
        }
        assert!(rewritten < 10 * 20_000 * 20_000, "{rewritten}");
    }
}
