//! The rows of a preserved side on their own: whether they have matches, and what is emitted of them.

use freshet_core::Result;
use freshet_eval::Rows;
use freshet_state::{ByteRows, Key, Keyed};
use xxhash_rust::xxh3::xxh3_128;

use super::JoinPlan;
use crate::operators::Site;
use crate::operators::changes::Outlet;

/// Which rows of a side are emitted without a partner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Preserve {
    Unmatched,
    Matched,
    /// All, with a column that says which they are.
    Marked,
}

pub(super) struct Lone {
    preserve: [Option<Preserve>; 2],
    widths: [usize; 2],
    /// For each side, the NULLs that stand in for it.
    padding: [Vec<u8>; 2],
    pub outlet: Outlet,
}

impl Lone {
    pub fn new(plan: &JoinPlan) -> Self {
        let widths = plan.sides.each_ref().map(|it| it.schema.fields().len());
        Self {
            preserve: plan.sides.each_ref().map(|it| it.preserve),
            widths,
            padding: widths.map(|width| vec![0; if plan.emits_pairs { width } else { 0 }]),
            outlet: Outlet::new(&plan.schema, plan.only_appends),
        }
    }

    pub fn push(&mut self, side: usize, row: &[u8], is_matched: bool, weight: i64) {
        match (self.preserve[side], is_matched) {
            (Some(Preserve::Marked), _) => {
                self.outlet.push(&[row, &[1 + u8::from(is_matched)]], weight)
            }
            (Some(Preserve::Matched), true) => self.outlet.push(&[row], weight),
            (Some(Preserve::Unmatched), false) if side == 0 => {
                self.outlet.push(&[row, &self.padding[1]], weight);
            }
            (Some(Preserve::Unmatched), false) => {
                self.outlet.push(&[&self.padding[0], row], weight)
            }
            _ => {}
        }
    }

    pub fn flip(&mut self, side: usize, row: &[u8], is_matched_now: bool, copies: i64) {
        self.push(side, row, !is_matched_now, -copies);
        self.push(side, row, is_matched_now, copies);
    }

    pub fn never_matched(&mut self, side: usize, rows: &Rows) -> Result<()> {
        let bytes = ByteRows::encode(&rows.batch.columns()[..self.widths[side]], rows.len())?;
        bytes.iter().enumerate().for_each(|(row, it)| self.push(side, it, false, rows.weight(row)));
        Ok(())
    }
}

/// Two counts under each name. For a row, they are its copies, and the matches of all those together.
/// For a side's key, the first is its rows.
pub(super) struct Matches {
    pub table: Keyed,
    name: Vec<u8>,
}

impl Matches {
    pub fn new(site: &Site) -> Result<Self> {
        Ok(Self { table: site.table("matches")?, name: Vec::new() })
    }

    /// Adds to a side's rows of a key, and gives how many each side had. Only its own side writes a
    /// count, so that under a TTL it expires with the rows that it counts.
    pub fn add_to_key(&mut self, side: usize, key: Key, weight: i64) -> Result<[i64; 2]> {
        let mut old = [0, 0];
        for (counted, old) in old.iter_mut().enumerate() {
            self.name.clear();
            self.name.extend(key.bytes);
            self.name.push(counted as u8);
            let name = Key::new(key.group(), &self.name);
            *old = match counted == side {
                true => add(&mut self.table, name, |old| [old[0] + weight, 0])?[0],
                false => self.table.find(name)?.map_or(0, |it| counts(self.table.value(it))[0]),
            };
        }
        Ok(old)
    }

    /// Adds to a row's counts, and gives what they were.
    pub fn add_to_row(
        &mut self,
        side: usize,
        key: Key,
        item: &[u8],
        added: [i64; 2],
    ) -> Result<[i64; 2]> {
        self.change_row(side, key, item, |old| [0, 1].map(|it| old[it] + added[it]))
    }

    /// Takes copies of a row away, and says whether it had a match.
    pub fn forget(&mut self, side: usize, key: Key, item: &[u8], copies: i64) -> Result<bool> {
        let rest = |[all, matches]: [i64; 2]| [all - copies, matches];
        Ok(self.change_row(side, key, item, rest)?[1] > 0)
    }

    fn change_row(
        &mut self,
        side: usize,
        key: Key,
        item: &[u8],
        change: impl Fn([i64; 2]) -> [i64; 2],
    ) -> Result<[i64; 2]> {
        self.name.clear();
        self.name.extend(key.bytes);
        self.name.push(side as u8);
        self.name.extend(xxh3_128(item).to_le_bytes());
        let without_row = |old| Some(change(old)).filter(|new| new[0] > 0).unwrap_or_default();
        add(&mut self.table, Key::new(key.group(), &self.name), without_row)
    }
}

fn counts(value: &[u8]) -> [i64; 2] {
    match value.as_chunks() {
        ([first, second], _) => [first, second].map(|it| i64::from_le_bytes(*it)),
        _ => [0, 0],
    }
}

fn add(table: &mut Keyed, key: Key, change: impl Fn([i64; 2]) -> [i64; 2]) -> Result<[i64; 2]> {
    let handle = table.open(key)?;
    let old = counts(table.value(handle));
    // Below 0 only if what goes had expired.
    match change(old).map(|it| it.max(0)) {
        [0, 0] => table.put(handle, &[])?,
        new => table.put(handle, &[new.map(i64::to_le_bytes).as_flattened()])?,
    }
    Ok(old)
}
