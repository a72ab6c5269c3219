//! Changes as byte rows: what stateful operators collect, cancel and emit.

use std::collections::VecDeque;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, SchemaRef};
use freshet_core::Result;
use freshet_core::batch::assemble;
use freshet_core::time::Micros;
use freshet_eval::{BATCH_ROWS, Rows};
use freshet_state::{ByteRows, Distinct, Key, Keyed, Keys, decode};
use hashbrown::HashMap;

/// A batch of output is cut at this size, however few its rows.
pub(crate) const BATCH_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Changelog {
    pub rows: ByteRows,
    pub weights: Vec<i64>,
}

impl Changelog {
    pub fn len(&self) -> usize {
        self.weights.len()
    }

    pub fn bytes(&self) -> usize {
        self.rows.bytes() + size_of_val(self.weights.as_slice())
    }

    #[inline]
    pub fn push(&mut self, parts: &[&[u8]], weight: i64) {
        self.rows.push(parts);
        self.weights.push(weight);
    }

    fn cleared(mut self) -> Self {
        self.rows.clear();
        self.weights.clear();
        self
    }
}

/// Each distinct row with the sum of its weights, unless that is 0, in the order of first coming.
pub(crate) fn net<'a>(changes: impl Iterator<Item = (&'a [u8], i64)>) -> Vec<(&'a [u8], i64)> {
    let (mut places, mut sums) = (HashMap::with_capacity(changes.size_hint().0), Vec::new());
    for (row, weight) in changes {
        let place = *places.entry(row).or_insert_with(|| {
            sums.push((row, 0));
            sums.len() - 1
        });
        sums[place].1 += weight;
    }
    sums.retain(|(_, weight)| *weight != 0);
    sums
}

pub(crate) fn types_of(schema: &SchemaRef) -> Vec<DataType> {
    schema.fields().iter().map(|it| it.data_type().clone()).collect()
}

/// The timestamp that some bytes of a row start with. It must not be NULL.
#[inline]
pub(crate) fn leading_time(row: &[u8]) -> Micros {
    row[1..].first_chunk().map_or(Micros::MAX, |it| Micros::from_le_bytes(*it))
}

/// An operator's output. Of what is put in between two pulls, the rows that go leave first.
pub(crate) struct Outlet {
    schema: SchemaRef,
    types: Vec<DataType>,
    no_rows: RecordBatch,
    /// Rows leave without weights, each as often as its weight says.
    only_appends: bool,
    gone: Changelog,
    come: Changelog,
    leaving: VecDeque<Changelog>,
    /// Emptied, and kept for their room.
    spare: Vec<Changelog>,
    /// How many rows of the first of `leaving` have left.
    left: usize,
}

impl Outlet {
    pub fn new(schema: &SchemaRef, only_appends: bool) -> Self {
        Self {
            schema: schema.clone(),
            types: types_of(schema),
            no_rows: RecordBatch::new_empty(schema.clone()),
            only_appends,
            gone: Changelog::default(),
            come: Changelog::default(),
            leaving: VecDeque::new(),
            spare: Vec::new(),
            left: 0,
        }
    }

    #[inline]
    pub fn push(&mut self, parts: &[&[u8]], weight: i64) {
        match weight {
            0 => {}
            ..0 => self.gone.push(parts, weight),
            1.. => self.come.push(parts, weight),
        }
    }

    /// For an operator all of whose rows must leave in the order in which they are put in.
    #[inline]
    pub fn push_in_order(&mut self, row: &[u8], weight: i64) {
        self.come.push(&[row], weight);
    }

    /// Enough has been put in for now.
    pub fn is_full(&self) -> bool {
        self.gone.len() + self.come.len() >= BATCH_ROWS
            || self.gone.bytes() + self.come.bytes() >= BATCH_BYTES
    }

    /// As [`Self::pull`], but with no rows rather than nothing, for an operator that has more to do.
    pub fn pull_or_none(&mut self) -> Result<Rows> {
        Ok(self.pull()?.unwrap_or_else(|| self.no_rows.clone().into()))
    }

    pub fn pull(&mut self) -> Result<Option<Rows>> {
        for log in [&mut self.gone, &mut self.come].into_iter().filter(|it| it.len() > 0) {
            self.leaving.push_back(std::mem::replace(log, self.spare.pop().unwrap_or_default()));
        }
        let Some(Changelog { rows: all, weights: owed }) = self.leaving.front_mut() else {
            return Ok(None);
        };
        let (mut rows, mut weights, mut bytes) = (Vec::new(), Vec::new(), 0);
        while self.left < owed.len() && rows.len() < BATCH_ROWS && bytes < BATCH_BYTES {
            let (row, owed) = (all.get(self.left), &mut owed[self.left]);
            let weight = if self.only_appends { 1 } else { *owed };
            (*owed, bytes) = (*owed - weight, bytes + row.len());
            self.left += usize::from(*owed == 0 || (self.only_appends && *owed < 0));
            rows.push(row);
            weights.push(weight);
        }
        let batch = assemble(&self.schema, decode(&self.types, &mut rows)?, weights.len())?;
        if self.left == owed.len() {
            let done = self.leaving.pop_front().filter(|it| it.bytes() <= 2 * BATCH_BYTES);
            self.spare.extend(done.map(Changelog::cleared));
            self.left = 0;
        }
        Ok(Some(if self.only_appends { batch.into() } else { Rows::weighted(batch, weights) }))
    }
}

/// Items that wait for the end of a tick, so that each key's state is visited once. A *group* is the
/// number of a key.
#[derive(Default)]
pub(crate) struct Pending {
    distinct: Distinct,
    batches: Vec<Changelog>,
    bytes: usize,
    /// Once sorted: each item's batch and row, by group.
    order: Vec<(u32, u32)>,
    /// Where each group ends there.
    ends: Vec<u32>,
    /// How many groups have been taken.
    taken: usize,
}

impl Pending {
    pub fn push(&mut self, keys: &Keys, items: Changelog) {
        self.distinct.extend(keys);
        self.bytes += items.bytes();
        self.batches.push(items);
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.distinct.bytes()
    }

    /// Makes all items ready to be taken. None may be pushed until they have been.
    pub fn sort(&mut self) {
        let Distinct { keys, numbers, .. } = &self.distinct;
        (self.ends, self.order) = (vec![0; keys.len()], vec![(0, 0); numbers.len()]);
        numbers.iter().for_each(|it| self.ends[*it as usize] += 1);
        self.ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let places = (0..).zip(&self.batches);
        let places =
            places.flat_map(|(batch, it)| (0..it.len() as u32).map(move |row| (batch, row)));
        for (place, group) in places.zip(numbers) {
            let next = &mut self.ends[*group as usize];
            self.order[*next as usize] = place;
            *next += 1;
        }
    }

    /// The next group, which will be looked up in `state`.
    pub fn next_group(&mut self, state: &Keyed) -> Option<usize> {
        if self.taken == self.ends.len() {
            if self.taken > 0 {
                *self = Self::default();
            }
            return None;
        }
        state.warm(&self.distinct.keys, self.taken);
        self.taken += 1;
        Some(self.taken - 1)
    }

    pub fn key(&self, group: usize) -> Key<'_> {
        self.distinct.keys.get(group)
    }

    /// In the order in which they came.
    pub fn items(&self, group: usize) -> impl Iterator<Item = (&[u8], i64)> {
        let start = group.checked_sub(1).map_or(0, |it| self.ends[it]);
        self.order[start as usize..self.ends[group] as usize].iter().map(|&(batch, row)| {
            let items = &self.batches[batch as usize];
            (items.rows.get(row as usize), items.weights[row as usize])
        })
    }
}

pub(crate) fn pick(batch: &RecordBatch, columns: &[usize]) -> Vec<ArrayRef> {
    columns.iter().map(|it| batch.column(*it).clone()).collect()
}
