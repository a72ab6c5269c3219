//! For each key, a bag of items of which only the least few are wanted, as by a top-N or a `min`.
//!
//! Those, and some more, are the key's *head*: sorted, and rewritten on each change. All greater
//! items are its *tail*, which is added to without being read. Only a head that has lost too many
//! reads its tail, and then takes enough to last for a while: about the root of the tail's length.
//! Where items never go, there is no tail.

use std::cmp::Ordering;

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use freshet_core::Result;
use freshet_eval::Rows;
use freshet_state::bag::{self, Items};
use freshet_state::{ByteRows, Key, Keyed};

use super::Site;
use super::changes::Changelog;

pub(crate) type Item<'a> = (&'a [u8], i64);

pub(crate) fn sort_keys(rows: &Rows, order: &[(usize, SortOptions)]) -> Result<ByteRows> {
    let by: Vec<_> = order.iter().map(|(it, how)| (rows.batch.column(*it).clone(), *how)).collect();
    ByteRows::sort_keys(&by, rows.len())
}

/// Items that sort as `order` says: a sort key, then the row, then the sort key's length.
pub(crate) fn sorted_items(
    rows: &Rows,
    order: &[(usize, SortOptions)],
    payload: &RecordBatch,
) -> Result<Changelog> {
    let (keys, weights) = (sort_keys(rows, order)?, rows.all_weights().into());
    Ok(Changelog { rows: ByteRows::encode_after(&keys, payload.columns())?, weights })
}

/// An item's sort key and its row.
#[inline]
pub(crate) fn split(item: &[u8]) -> (&[u8], &[u8]) {
    let (both, len) = item.split_last_chunk().unwrap_or((&[], &[0; 4]));
    both.split_at(u32::from_le_bytes(*len) as usize)
}

/// As their bytes compare. The first 16 mostly decide, and take no call.
#[inline]
pub(crate) fn compare(a: &[u8], b: &[u8]) -> Ordering {
    match a.first_chunk().zip(b.first_chunk()) {
        Some((a, b)) if a != b => u128::from_be_bytes(*a).cmp(&u128::from_be_bytes(*b)),
        _ => a.cmp(b),
    }
}

/// Sorts items, sums the weights of equal ones, and drops those that aren't there.
pub(crate) fn settle(items: &mut Vec<Item>) {
    items.sort_by(|a, b| compare(a.0, b.0));
    items.dedup_by(|next, kept| {
        let is_equal = compare(next.0, kept.0).is_eq();
        kept.1 += if is_equal { next.1 } else { 0 };
        is_equal
    });
    items.retain(|it| it.1 > 0);
}

pub(crate) struct Ranked {
    /// The weight of the tail, and then the head.
    pub heads: Keyed,
    tails: Option<Keyed>,
    scratch: Vec<u8>,
}

/// The head in a value of [`Ranked::heads`].
pub(crate) fn head(value: &[u8]) -> (i64, Items<'_>) {
    let (tail, head) = value.split_first_chunk().unwrap_or((&[0; 8], &[]));
    (i64::from_le_bytes(*tail), Items(head))
}

impl Ranked {
    pub fn new(name: &str, only_appends: bool, site: &Site) -> Result<Self> {
        let tails =
            (!only_appends).then(|| site.table(&format!("{name}, the rest"))).transpose()?;
        Ok(Self { heads: site.table(name)?, tails, scratch: Vec::new() })
    }

    pub fn tables(&mut self) -> impl Iterator<Item = &mut Keyed> {
        [&mut self.heads].into_iter().chain(&mut self.tails)
    }

    /// Applies one key's changes. `wanted` says how many of some sorted items are wanted, if it is
    /// sure that no greater one is. `tell` is given the wanted items, before and after.
    pub fn update<'a>(
        &mut self,
        key: Key,
        changes: impl Iterator<Item = Item<'a>>,
        wanted: impl Fn(&[Item]) -> Option<usize>,
        tell: impl FnOnce(&[Item], &[Item]),
    ) -> Result<()> {
        let handle = self.heads.open(key)?;
        let (mut tail_weight, old) = head(self.heads.value(handle));
        let old: Vec<Item> = old.collect();
        let mut new = Vec::with_capacity(old.len() + changes.size_hint().0);
        new.extend_from_slice(&old);
        // Where items never go, one that is beaten now is beaten for good.
        let bar = wanted(&old).and_then(|count| Some(old.get(count.checked_sub(1)?)?.0));
        for (item, weight) in changes {
            match &mut self.tails {
                Some(tails) if tail_weight > 0 && old.last().is_some_and(|it| item > it.0) => {
                    tails.add(key, item, weight)?;
                    tail_weight += weight;
                }
                None if bar.is_some_and(|it| compare(item, it).is_gt()) => {}
                _ => new.push((item, weight)),
            }
        }
        settle(&mut new);
        let refill;
        if let Some(tails) =
            self.tails.as_mut().filter(|_| tail_weight > 0 && wanted(&new).is_none())
        {
            let tail = tails.open(key)?;
            refill = tails.value(tail).to_vec();
            tails.put(tail, &[])?;
            new.extend(Items(&refill));
            settle(&mut new);
            tail_weight = 0;
        }
        let count = wanted(&new).unwrap_or(new.len());
        tell(&old[..wanted(&old).unwrap_or(old.len())], &new[..count]);

        let spare = 4 + (tail_weight.max(0) as usize + new.len()).isqrt();
        match &mut self.tails {
            Some(tails) if new.len() > count + 2 * spare => {
                for (item, weight) in new.drain(count + spare..) {
                    tails.add(key, item, weight)?;
                    tail_weight += weight;
                }
            }
            Some(_) => {}
            None => new.truncate(count),
        }
        self.scratch.clear();
        if !new.is_empty() {
            self.scratch.extend(tail_weight.to_le_bytes());
            new.iter().for_each(|(item, weight)| bag::push(&mut self.scratch, item, *weight));
        }
        if self.scratch == self.heads.value(handle) {
            return self.heads.touch(handle);
        }
        self.heads.put(handle, &[&self.scratch])
    }
}
