//! Where rows also go, a join holds its input, and applies what goes first. An old row then never
//! meets a new one that it wasn't there with, and on which an expression could fail.

use std::collections::VecDeque;

use arrow::buffer::BooleanBuffer;
use freshet_core::Result;
use freshet_eval::Rows;
use freshet_state::ByteRows;
use hashbrown::HashMap;

#[derive(Default)]
pub(super) struct Held {
    sides: [Vec<Rows>; 2],
    pub bytes: usize,
}

impl Held {
    pub fn push(&mut self, side: usize, rows: Rows) {
        self.bytes += rows.batch.get_array_memory_size();
        self.sides[side].push(rows);
    }

    /// Gives up all batches, each with its side. A batch's rows all go, or all come.
    pub fn release(&mut self, ready: &mut VecDeque<(usize, Rows)>) -> Result<()> {
        let mut sides = std::mem::take(self).sides;
        sides.iter_mut().try_for_each(|it| cancel(it))?;
        for sign in [-1, 1] {
            for (side, rows) in (0..2).flat_map(|side| sides[side].iter().map(move |it| (side, it)))
            {
                let own = BooleanBuffer::collect_bool(rows.len(), |row| {
                    rows.weight(row).signum() == sign
                });
                ready.extend(Some((side, rows.clone().filter(own)?)).filter(|it| !it.1.is_empty()));
            }
        }
        Ok(())
    }
}

/// A row that came and went while it was held would otherwise go before it came. Its weights are
/// moved to where it first goes.
fn cancel(batches: &mut [Rows]) -> Result<()> {
    let goes = |rows: &Rows| rows.weights.iter().flatten().any(|it| *it < 0);
    if !batches.iter().any(goes) {
        return Ok(());
    }
    let bytes = batches.iter().map(|it| ByteRows::encode(it.batch.columns(), it.len()));
    let bytes = bytes.collect::<Result<Vec<_>>>()?;
    let all = || bytes.iter().flat_map(ByteRows::iter).enumerate();
    let mut weights =
        Vec::from_iter(batches.iter().flat_map(|it| (0..it.len()).map(|row| it.weight(row))));
    let mut gone = HashMap::new();
    all()
        .filter(|(at, _)| weights[*at] < 0)
        .for_each(|(at, row)| _ = gone.entry(row).or_insert(at));
    for (at, first) in all().filter_map(|(at, row)| Some((at, *gone.get(row)?))) {
        weights[first] += std::mem::take(&mut weights[at]);
    }
    let mut weights = weights.into_iter();
    batches.iter_mut().for_each(|it| it.weights = Some(weights.by_ref().take(it.len()).collect()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{AsArray, Int64Array, RecordBatch};
    use arrow::datatypes::Int64Type;

    use super::*;

    #[test]
    fn what_goes_is_first_but_never_before_it_came() {
        let mut held = Held::default();
        for (values, weights) in [([1, 2], [1, 2]), ([1, 3], [-1, -1]), ([2, 4], [-1, 1])] {
            let values = Arc::new(Int64Array::from(values.to_vec()));
            held.push(
                0,
                Rows::weighted(
                    RecordBatch::try_from_iter([("v", values as _)]).unwrap(),
                    weights.to_vec(),
                ),
            );
        }
        let mut ready = VecDeque::new();
        held.release(&mut ready).unwrap();
        let changes = ready.iter().flat_map(|(_, rows)| {
            let values = rows.batch.column(0).as_primitive::<Int64Type>();
            (0..rows.len()).map(move |row| (values.value(row), rows.weight(row)))
        });
        assert_eq!(Vec::from_iter(changes), [(3, -1), (2, 1), (4, 1)]);
    }
}
