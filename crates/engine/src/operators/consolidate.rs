//! Cancels what came against what went, and emits the rest: for each key, first what goes.

use std::collections::BTreeSet;

use arrow::datatypes::SchemaRef;
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_eval::Rows;
use freshet_state::{ByteRows, Key, Keyed, Keys};

use super::changes::{Outlet, net, pick};
use super::{Context, Operator, Site};

/// Rows that don't fit in memory are put aside in this many buckets for each key group.
const BUCKETS: u64 = 16;

pub(crate) struct ConsolidatePlan {
    pub schema: SchemaRef,
    pub keys: Vec<usize>,
    /// How long changes are held. Without it, until the end of the tick.
    pub interval: Option<Micros>,
}

pub(crate) struct Consolidate {
    keys: Vec<usize>,
    interval: Option<Micros>,
    held: Vec<(Rows, ByteRows)>,
    bytes: usize,
    /// A bag for each bucket. An item is a weight, and then its row.
    aside: Keyed,
    buckets: BTreeSet<[u8; 2]>,
    next_due: Micros,
    is_emitting: bool,
    outlet: Outlet,
}

impl Consolidate {
    pub fn new(plan: &ConsolidatePlan, site: &Site) -> Result<Self> {
        let (aside, mut buckets) = (site.table("held changes")?, BTreeSet::new());
        aside.scan_restored(|key, _| {
            buckets.extend(key.bytes.first_chunk());
            Ok(())
        })?;
        Ok(Self {
            keys: plan.keys.clone(),
            interval: plan.interval,
            held: Vec::new(),
            bytes: 0,
            aside,
            buckets,
            next_due: Micros::MIN,
            is_emitting: false,
            outlet: Outlet::new(&plan.schema, false),
        })
    }

    fn put_aside(&mut self) -> Result<()> {
        let mut item = Vec::new();
        for (rows, bytes) in self.held.drain(..) {
            let keys = Keys::new(&pick(&rows.batch, &self.keys), rows.len())?;
            for (row, key) in keys.iter().enumerate() {
                let bucket = [key.group(), ((key.hash() >> 32) % BUCKETS) as u8];
                item.clear();
                item.extend(rows.weight(row).to_le_bytes());
                item.extend(bytes.get(row));
                self.aside.add(Key::new(bucket[0], &bucket), &item, 1)?;
                self.buckets.insert(bucket);
            }
        }
        self.bytes = 0;
        Ok(())
    }

    fn take_bucket(&mut self, bucket: [u8; 2]) -> Result<()> {
        let handle = self.aside.open(Key::new(bucket[0], &bucket))?;
        let items = self.aside.items(handle).filter_map(|(item, _)| item.split_first_chunk());
        for (row, weight) in net(items.map(|(weight, row)| (row, i64::from_le_bytes(*weight)))) {
            self.outlet.push(&[row], weight);
        }
        self.aside.put(handle, &[])
    }
}

impl Operator for Consolidate {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        let bytes = ByteRows::encode(rows.batch.columns(), rows.len())?;
        self.bytes += 2 * bytes.bytes();
        self.held.push((rows, bytes));
        if self.bytes > context.buffer_bytes { self.put_aside() } else { Ok(()) }
    }

    fn end_tick(&mut self, context: &mut Context) -> Result<()> {
        if self.held.is_empty() && self.buckets.is_empty() {
            return Ok(());
        }
        if let Some(interval) = self.interval.filter(|_| !context.tick.is_last) {
            if context.tick.now < self.next_due {
                context.wake_by(self.next_due);
                return if context.tick.checkpoints { self.put_aside() } else { Ok(()) };
            }
            self.next_due = context.tick.now.saturating_add(interval);
        }
        if !self.buckets.is_empty() {
            self.is_emitting = true;
            return self.put_aside();
        }
        let changes = self.held.iter().flat_map(|(rows, bytes)| {
            bytes.iter().enumerate().map(|(row, it)| (it, rows.weight(row)))
        });
        net(changes).into_iter().for_each(|(row, weight)| self.outlet.push(&[row], weight));
        (self.held, self.bytes) = (Vec::new(), 0);
        Ok(())
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        loop {
            let rows = self.outlet.pull()?;
            if rows.is_some() || !self.is_emitting {
                return Ok(rows);
            }
            while self.is_emitting && !self.outlet.is_full() {
                match self.buckets.pop_first() {
                    Some(bucket) => self.take_bucket(bucket)?,
                    None => self.is_emitting = false,
                }
            }
        }
    }

    fn owes_rows(&self) -> bool {
        !self.buckets.is_empty()
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        vec![&mut self.aside]
    }
}
