//! Before a top-N of rows that only come: drops those that enough others of their own batch beat.
//! They then need not be sent to their key's worker, nor turned into bytes.

use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use freshet_core::Result;
use freshet_eval::Rows;
use freshet_state::{ByteRows, KeyIndex};

use super::changes::pick;
use super::ranked::{compare, sort_keys};
use super::top::TopPlan;
use super::{Context, Operator};

/// A batch that loses less than one row in so many wasn't worth the look.
const WORTH_IT: usize = 4;
/// So many then pass unseen.
const REST_BATCHES: usize = 30;

pub(crate) struct Shortlist {
    plan: Arc<TopPlan>,
    /// Without keys there is none, and one partition.
    index: Option<KeyIndex>,
    rests: usize,
    output: Option<Rows>,
}

impl Shortlist {
    pub fn new(plan: Arc<TopPlan>) -> Result<Self> {
        let types = plan.keys.iter().map(|it| plan.input.field(*it).data_type().clone());
        let index = (!plan.keys.is_empty()).then(|| KeyIndex::new(types.collect())).transpose()?;
        Ok(Self { plan, index, rests: 0, output: None })
    }

    fn shorten(&mut self, rows: Rows) -> Result<Rows> {
        let mut partitions = vec![0; rows.len()];
        if let Some(index) = &mut self.index {
            index.intern(&pick(&rows.batch, &self.plan.keys), &mut partitions)?;
            index.drain()?;
        }
        let keep =
            unbeaten(&partitions, &sort_keys(&rows, &self.plan.order)?, self.plan.last as usize);
        if (rows.len() - keep.count_set_bits()) * WORTH_IT < rows.len() {
            self.rests = REST_BATCHES;
            return Ok(rows);
        }
        rows.filter(keep)
    }
}

/// The rows that have fewer than `last` others before them in their partition. Those that tie stay together.
fn unbeaten(partitions: &[usize], order: &ByteRows, last: usize) -> BooleanBuffer {
    let mut ends = vec![0; partitions.iter().max().map_or(0, |it| it + 1)];
    partitions.iter().for_each(|it| ends[*it] += 1);
    ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    let mut sorted = vec![(&[][..], 0); partitions.len()];
    for (row, (partition, key)) in partitions.iter().zip(order.iter()).enumerate() {
        sorted[ends[*partition]] = (key, row);
        ends[*partition] += 1;
    }
    let (mut keep, mut start) = (BooleanBufferBuilder::new(partitions.len()), 0);
    keep.append_n(partitions.len(), true);
    for end in ends {
        let own = &mut sorted[std::mem::replace(&mut start, end)..end];
        if own.len() > last {
            let (_, bar, rest) = own.select_nth_unstable_by(last - 1, |a, b| compare(a.0, b.0));
            rest.iter().for_each(|(key, row)| keep.set_bit(*row, compare(key, bar.0).is_eq()));
        }
    }
    keep.finish()
}

impl Operator for Shortlist {
    fn push(&mut self, rows: Rows, _: &mut Context) -> Result<()> {
        self.rests = self.rests.saturating_sub(1);
        let is_due = self.rests == 0 && rows.len() as u64 > self.plan.last;
        self.output = Some(if is_due { self.shorten(rows)? } else { rows });
        Ok(())
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        Ok(self.output.take())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_stays_unless_enough_of_its_partition_come_before_it() {
        let rows = Vec::from_iter((0..400usize).map(|it| (it * it % 23, [(it * 7 % 13) as u8])));
        let (partitions, mut order) =
            (Vec::from_iter(rows.iter().map(|it| it.0)), ByteRows::default());
        rows.iter().for_each(|it| order.push(&[&it.1]));
        for last in [1, 2, 5, 17, 400] {
            let expected = rows
                .iter()
                .map(|own| rows.iter().filter(|it| it.0 == own.0 && it.1 < own.1).count() < last);
            assert!(unbeaten(&partitions, &order, last).iter().eq(expected), "{last}");
        }
    }
}
