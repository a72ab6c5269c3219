//! One batch of one side, on its way past the other side's rows. Its rows all come, or all go. It
//! stops after each batch of output, in the middle of a key if need be.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, UInt32Array};
use arrow::compute::take_arrays;
use arrow::datatypes::UInt32Type;
use freshet_core::batch::assemble;
use freshet_core::{Error, Result};
use freshet_eval::{BATCH_ROWS, Rejects, Rows};
use freshet_state::bag::Items;
use freshet_state::{ByteRows, Distinct, Handle, Keyed, Keys, decode};

use super::{JoinPlan, Tables};
use crate::operators::changes::{BATCH_BYTES, leading_time, pick, types_of};

pub(super) struct Probe {
    side: usize,
    rows: Rows,
    keys: Keys,
    distinct: Distinct,
    /// Empty if this side isn't kept.
    items: ByteRows,
    /// For each row: the weight of its matches so far.
    matches: Vec<i64>,
    /// Where matches are counted by key: whether each row flips all that the other side has of it.
    flips: Vec<bool>,
    cursor: Cursor,
    is_done: bool,
}

#[derive(Default)]
struct Cursor {
    row: usize,
    /// The other side's bag for that row, and how many of its bytes have been passed.
    within: Option<(Handle, usize)>,
}

/// One of the probe's rows, and an item of the other side with its weight.
type Pair<'a> = (u32, &'a [u8], i64);

impl Probe {
    pub fn new(plan: &JoinPlan, side: usize, rows: Rows, tables: &mut Tables) -> Result<Self> {
        let own = &plan.sides[side];
        let keys = Keys::new(&pick(&rows.batch, &own.keys), rows.len())?;
        let columns = rows.batch.columns();
        let time = columns.last().filter(|_| plan.horizon.is_some());
        let stored: Vec<_> =
            time.into_iter().chain(&columns[..own.schema.fields().len()]).cloned().collect();
        let items = match plan.keeps(side) {
            true => ByteRows::encode(&stored, rows.len())?,
            false => ByteRows::default(),
        };
        let (mut matches, mut flips) = (vec![0; rows.len()], vec![false; rows.len()]);
        if !plan.compares_rows() && plan.sides.iter().any(|it| it.preserve.is_some()) {
            for (row, key) in keys.iter().enumerate() {
                let old = tables.matches.add_to_key(side, key, rows.weight(row))?;
                matches[row] = old[1 - side];
                flips[row] = plan.sides[1 - side].preserve.is_some()
                    && (old[side] > 0) != (old[side] + rows.weight(row) > 0);
            }
        }
        Ok(Self {
            side,
            rows,
            distinct: Distinct::of(&keys),
            keys,
            items,
            matches,
            flips,
            cursor: Cursor::default(),
            is_done: false,
        })
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn is_amid_a_key(&self) -> bool {
        self.cursor.within.is_some()
    }

    /// Takes one step, and gives the pairs that it found, if pairs are emitted.
    pub fn advance(
        &mut self,
        plan: &JoinPlan,
        tables: &mut Tables,
        rejects: &mut Rejects,
    ) -> Result<Option<Rows>> {
        let other = 1 - self.side;
        let meets_all = plan.emits_pairs || plan.compares_rows();
        let stretches = self.next_stretches(plan, &mut tables.rows[other], meets_all)?;
        let mut pairs: Vec<Pair> = Vec::new();
        for (row, handle, bytes) in stretches {
            let items = Items(&tables.rows[other].value(handle)[bytes]);
            pairs.extend(items.map(|(item, weight)| (row, item, weight)));
        }
        let found = match meets_all && !pairs.is_empty() {
            true => Some(self.compare(plan, &mut pairs, rejects)?),
            false => None,
        };
        for &(row, item, weight) in &pairs {
            let (row, own_weight) = (row as usize, self.rows.weight(row as usize));
            if !plan.compares_rows() {
                if self.flips[row] {
                    tables.lone.flip(other, item, own_weight > 0, weight);
                }
                continue;
            }
            self.matches[row] += weight;
            if plan.sides[other].preserve.is_some() {
                let added = [0, weight * own_weight];
                let [copies, old] =
                    tables.matches.add_to_row(other, self.keys.get(row), item, added)?;
                if plan.horizon.is_none() && (old > 0) != (old + added[1] > 0) {
                    tables.lone.flip(other, item, own_weight > 0, copies);
                }
            }
        }
        if self.cursor.row == self.rows.len() {
            self.finish(plan, tables)?;
        }
        Ok(found.filter(|_| plan.emits_pairs))
    }

    /// The next stretches of the other side's bags, with about a batch of items in all. Only a bag
    /// that is more than a batch by itself is cut, since nothing can spill until it has been passed.
    fn next_stretches(
        &mut self,
        plan: &JoinPlan,
        other: &mut Keyed,
        meets_all: bool,
    ) -> Result<Vec<(u32, Handle, std::ops::Range<usize>)>> {
        let (mut stretches, mut count, mut bytes) = (Vec::new(), 0, 0);
        // Each key is looked up once, until a handle may have gone stale.
        let mut found = vec![None; self.distinct.keys.len()];
        let has_room = |count, bytes| count < BATCH_ROWS && bytes < BATCH_BYTES;
        while self.cursor.row < self.rows.len() && has_room(count, bytes) {
            let (row, was_cut) = (self.cursor.row, self.cursor.within.is_some());
            let within = match self.cursor.within.take() {
                None if meets_all || self.flips[row] => {
                    let nth = self.distinct.numbers[row] as usize;
                    if found[nth].is_none() {
                        other.warm(&self.distinct.keys, nth);
                        found[nth] = Some(other.find(self.keys.get(row))?);
                    }
                    found[nth].flatten().map(|it| (it, 0))
                }
                within => within,
            };
            if let Some((handle, start)) = within {
                let bag = other.value(handle);
                let mut rest = Items(&bag[start..]);
                let own = if plan.keeps(self.side) { self.items.get(row).len() } else { 0 };
                let before = (count, bytes);
                while has_room(count - before.0, bytes - before.1)
                    && let Some((item, _)) = rest.next()
                {
                    (count, bytes) = (count + 1, bytes + item.len() + own);
                }
                let end = bag.len() - rest.0.len();
                stretches.push((row as u32, handle, start..end));
                self.cursor.within = (end < bag.len()).then_some((handle, end));
            }
            self.cursor.row += usize::from(self.cursor.within.is_none());
            if was_cut {
                break;
            }
        }
        Ok(stretches)
    }

    /// Keeps the pairs that meet the condition, and gives them as rows.
    fn compare(
        &self,
        plan: &JoinPlan,
        pairs: &mut Vec<Pair>,
        rejects: &mut Rejects,
    ) -> Result<Rows> {
        let own = &self.rows.batch.columns()[..plan.sides[self.side].schema.fields().len()];
        let own = take_arrays(own, &pairs.iter().map(|it| it.0).collect::<UInt32Array>(), None)?;
        let mut items: Vec<_> = pairs.iter().map(|it| &it.1[plan.time_bytes()..]).collect();
        let other = decode(&types_of(&plan.sides[1 - self.side].schema), &mut items)?;
        let mut columns = if self.side == 0 { [own, other] } else { [other, own] }.concat();
        columns.push(Arc::new(UInt32Array::from_iter_values(0..pairs.len() as u32)) as ArrayRef);
        let mut rows = Rows::from(assemble(&plan.pairs, columns, pairs.len())?);
        if !plan.only_appends {
            let weights = pairs.iter().map(|it| it.2.checked_mul(self.rows.weight(it.0 as usize)));
            let too_many = || Error::failed("a join gives one row more than 2^63 times");
            rows.weights = Some(weights.collect::<Option<_>>().ok_or_else(too_many)?);
        }
        if let Some(condition) = &plan.condition {
            rows = condition.apply_whole(rows, rejects)?;
        }
        let places = rows.batch.remove_column(rows.batch.num_columns() - 1);
        if places.len() < pairs.len() {
            let places = places.as_primitive::<UInt32Type>().values();
            *pairs = places.iter().map(|it| pairs[*it as usize]).collect();
        }
        Ok(rows)
    }

    /// Adds the rows to their own side.
    fn finish(&mut self, plan: &JoinPlan, tables: &mut Tables) -> Result<()> {
        self.is_done = true;
        let (side, own) = (self.side, &plan.sides[self.side]);
        if plan.keeps(side) {
            tables.rows[side].add_all(&self.distinct, &self.items, |row| self.rows.weight(row))?;
        }
        if own.preserve.is_none() && plan.horizon.is_none() {
            return Ok(());
        }
        for (row, (key, item)) in self.keys.iter().zip(self.items.iter()).enumerate() {
            let (weight, matches) = (self.rows.weight(row), self.matches[row]);
            if own.preserve.is_some() && plan.compares_rows() {
                tables.matches.add_to_row(side, key, item, [weight, weight * matches])?;
            }
            match plan.horizon {
                Some(_) => {
                    tables.timers[side].set(key, leading_time(item).saturating_add(own.reach))
                }
                None => tables.lone.push(side, item, matches > 0, weight),
            }
        }
        Ok(())
    }
}
