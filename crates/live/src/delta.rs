//! Rows that come and go.

use freshet_state::ByteRows;

use crate::order::Order;

/// Each row with how many copies of it come or, if that is negative, go.
#[derive(Clone, Default)]
pub struct Delta {
    rows: ByteRows,
    weights: Vec<i64>,
}

impl Delta {
    /// In order, with each row once, and without what cancels.
    pub(crate) fn net<'a>(
        order: Order,
        changes: impl IntoIterator<Item = (&'a [u8], i64)>,
    ) -> Self {
        let (mut changes, mut net) = (Vec::from_iter(changes), Self::default());
        changes.sort_by(|a, b| order.compare(a.0, b.0));
        for same in changes.chunk_by(|a, b| a.0 == b.0) {
            net.push(&[same[0].0], same.iter().map(|it| it.1).sum());
        }
        net.rows.shrink_to_fit();
        net
    }

    pub(crate) fn push(&mut self, parts: &[&[u8]], weight: i64) {
        if weight != 0 {
            self.rows.push(parts);
            self.weights.push(weight);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], i64)> + Clone {
        self.rows.iter().zip(self.weights.iter().copied())
    }

    pub fn len(&self) -> usize {
        self.weights.len()
    }

    pub fn is_empty(&self) -> bool {
        self.weights.is_empty()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.rows.bytes() + size_of_val(self.weights.as_slice())
    }
}
