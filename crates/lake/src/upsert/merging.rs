//! Decides which data files a commit rewrites.
//!
//! Each commit adds files, and any file may need a new delete file at every later commit. Left
//! alone, commits would slow down for ever. So small files are merged like the digits of a counter,
//! and a file that is mostly deleted is written anew. The number of files then follows the size of
//! the table, and not its age.

use std::cmp::Reverse;
use std::hash::Hash;

use itertools::Itertools;

const MERGED_AT_ONCE: usize = 8;

/// The live rows at which each class of small files ends.
const CLASSES: [u64; 3] = [1 << 12, 1 << 15, 1 << 17];
const SMALL_BYTES: u64 = 4 << 20;

/// Fewer deleted rows than this aren't worth a rewrite.
const MANY_DELETED: u64 = 1 << 13;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Amount {
    pub files: u64,
    pub rows: u64,
}

pub(super) struct Candidate<P> {
    pub partition: P,
    pub rows: u64,
    pub deleted: u64,
    pub bytes: u64,
}

impl<P> Candidate<P> {
    fn live(&self) -> u64 {
        self.rows.saturating_sub(self.deleted)
    }

    fn class(&self, target_bytes: u64) -> Option<usize> {
        let live_bytes = self.bytes.saturating_mul(self.live()) / self.rows.max(1);
        let is_small = live_bytes < SMALL_BYTES.min(target_bytes / MERGED_AT_ONCE as u64);
        CLASSES.iter().position(|end| is_small && self.live() < *end)
    }
}

/// Groups of `files`, by index, each to be written as one. A commit takes on some times as much as
/// it has `added`, which is enough to keep up, and leaves the rest to the next.
pub(super) fn plan<P: Hash + Eq>(
    files: &[Candidate<P>],
    added: Amount,
    target_bytes: u64,
) -> Vec<Vec<usize>> {
    let class = |index: usize| Some((&files[index].partition, files[index].class(target_bytes)?));
    let classes = (0..files.len()).filter_map(|it| Some((class(it)?, it))).into_group_map();
    let groups = classes.values().flat_map(|alike| alike.chunks_exact(MERGED_AT_ONCE));
    let mut groups: Vec<_> = groups.map(<[_]>::to_vec).sorted().collect();

    let mut is_taken = vec![false; files.len()];
    groups.iter().flatten().for_each(|index| is_taken[*index] = true);
    let is_worn = |it: &usize| files[*it].deleted >= files[*it].live().max(MANY_DELETED);
    let worn = (0..files.len()).filter(|it| !is_taken[*it]).filter(is_worn);
    groups.extend(worn.sorted_by_key(|it| Reverse(files[*it].deleted)).map(|it| vec![it]));

    let mut left = Amount { files: 64 + 4 * added.files, rows: (1 << 18) + 4 * added.rows };
    let is_affordable = |group: &Vec<usize>| {
        let has_room = left.files > 0 && left.rows > 0;
        left.files = left.files.saturating_sub(group.len() as u64);
        left.rows = left.rows.saturating_sub(group.iter().map(|it| files[*it].live()).sum());
        has_room
    };
    groups.into_iter().take_while(is_affordable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: u64 = 256 << 20;

    fn file(partition: u64, rows: u64, deleted: u64) -> Candidate<u64> {
        Candidate { partition, rows, deleted, bytes: 1000 + rows * 10 }
    }

    #[test]
    fn only_files_of_one_partition_and_size_are_merged() {
        let mut files: Vec<_> = (0..14).map(|it| file(it % 2, 10, 0)).collect();
        files.extend([file(0, 5000, 0), file(1, 5000, 4000)]);
        assert_eq!(plan(&files, Amount::default(), TARGET), [[1, 3, 5, 7, 9, 11, 13, 15]]);
    }

    #[test]
    fn large_files_that_are_half_deleted_are_rewritten_one_at_a_time() {
        let files = [4, 5, 6].map(|tenths| file(0, 10_000_000, tenths * 1_000_000));
        assert_eq!(plan(&files, Amount::default(), TARGET), [[2]]);
        assert!(plan(&files[..1], Amount::default(), TARGET).is_empty());
    }

    #[test]
    fn merging_keeps_up_with_many_partitions() {
        let mut files: Vec<Candidate<u64>> = Vec::new();
        for _ in 0..300 {
            let groups = plan(&files, Amount { files: 100, rows: 100_000 }, TARGET);
            for group in groups {
                let rows = group.iter().map(|it| std::mem::take(&mut files[*it].rows)).sum();
                files.push(file(files[group[0]].partition, rows, 0));
            }
            files.retain(|it| it.rows > 0);
            files.extend((0..100).map(|partition| file(partition, 1000, 0)));
            assert!(files.len() <= 100 * 24);
        }
    }
}
