//! `LIMIT` and `OFFSET` without an order, on rows that only come: the first to arrive are the result.

use std::ops::Range;

use freshet_core::Result;
use freshet_eval::Rows;
use freshet_state::{Keyed, Keys};

use super::{Context, Operator, Site};

pub(crate) struct Limit {
    wanted: Range<u64>,
    /// How many rows have come, under the empty key.
    seen: Keyed,
    output: Option<Rows>,
}

impl Limit {
    pub fn new(wanted: Range<u64>, site: &Site) -> Result<Self> {
        Ok(Self { wanted, seen: site.table("count")?, output: None })
    }
}

impl Operator for Limit {
    fn push(&mut self, rows: Rows, _: &mut Context) -> Result<()> {
        let handle = self.seen.open(Keys::new(&[], 1)?.get(0))?;
        let before = self.seen.value(handle).first_chunk().map_or(0, |it| u64::from_le_bytes(*it));
        let place = |nth: u64| nth.saturating_sub(before).min(rows.len() as u64) as usize;
        let (first, end) = (place(self.wanted.start), place(self.wanted.end));
        self.output = Some(rows.batch.slice(first, end - first).into());
        self.seen.put(handle, &[&(before + rows.len() as u64).to_le_bytes()])
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        Ok(self.output.take())
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        vec![&mut self.seen]
    }
}
