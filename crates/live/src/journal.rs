//! A view's latest changes, from which a subscriber resumes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use bytes::Bytes;
use freshet_core::Result;
use freshet_core::time::{Micros, micros};
use freshet_formats::encode::json_lines;
use itertools::Itertools;

use crate::{Delta, Filter, Layout, Limits, Position};

/// What a step takes besides its rows.
const STEP_BYTES: usize = 400;

/// Whole transactions, which take a view from one position to another.
pub struct Step {
    pub from: Position,
    pub to: Position,
    pub layout: Arc<Layout>,
    pub delta: Arc<Delta>,
    pub(crate) time: Micros,
    /// What it counts for in the journal.
    pub(crate) size: usize,
    /// The bytes of all steps so far, up to and with this one.
    pub(crate) end: usize,
    json: OnceLock<Result<Bytes>>,
    /// The bytes that all steps have as JSON.
    cached: Arc<AtomicUsize>,
}

#[derive(Default)]
pub struct Journal {
    steps: VecDeque<Arc<Step>>,
    bytes: usize,
    cached: Arc<AtomicUsize>,
    /// The bytes of all steps so far.
    pub end: usize,
}

impl Step {
    /// With the column `_op`. The rows that go come first.
    pub fn batches(&self) -> impl Iterator<Item = Result<RecordBatch>> {
        self.layout.changes(&self.delta)
    }

    /// The same as JSON objects, with commas between them. All subscribers share it.
    pub fn json(&self) -> Result<Bytes> {
        let encode = || {
            let mut text = Vec::new();
            self.batches().try_for_each(|it| json_lines(&it?, &mut text))?;
            text.pop();
            text.iter_mut().filter(|it| **it == b'\n').for_each(|it| *it = b',');
            self.cached.fetch_add(text.len(), Relaxed);
            Ok(text.into_boxed_slice().into())
        };
        self.json.get_or_init(encode).clone()
    }

    /// `None` if it changes none of those rows.
    pub(crate) fn filtered(self: &Arc<Self>, filter: &Filter) -> Option<Arc<Self>> {
        let mut delta = Delta::default();
        let own = self.delta.iter().filter(|it| filter.admits(&self.layout, it.0));
        if filter.is_empty() {
            return Some(self.clone()).filter(|it| !it.delta.is_empty());
        }
        own.for_each(|(row, weight)| delta.push(&[row], weight));
        let (layout, cached) = (self.layout.clone(), self.cached.clone());
        (!delta.is_empty()).then(|| {
            Arc::new(Self { layout, delta: delta.into(), json: OnceLock::new(), cached, ..**self })
        })
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.cached.fetch_sub(self.json.get().into_iter().flatten().map(Bytes::len).sum(), Relaxed);
    }
}

impl Journal {
    pub fn bytes(&self) -> usize {
        self.bytes + self.cached.load(Relaxed)
    }

    pub fn clear(&mut self) {
        (self.steps, self.bytes) = Default::default();
    }

    pub fn push(
        &mut self,
        (from, to): (Position, Position),
        layout: Arc<Layout>,
        delta: Arc<Delta>,
        time: Micros,
    ) {
        // A subscriber gets each copy of a row.
        let copies = delta
            .iter()
            .map(|(row, weight)| row.len().saturating_mul(weight.unsigned_abs() as usize - 1));
        let size = copies.fold(STEP_BYTES + delta.bytes(), |sum, it| {
            sum.saturating_add(it).min(usize::MAX >> 16)
        });
        (self.bytes, self.end) = (self.bytes + size, self.end.wrapping_add(size));
        let step = Step {
            from,
            to,
            layout,
            delta,
            time,
            size,
            end: self.end,
            json: OnceLock::new(),
            cached: self.cached.clone(),
        };
        self.steps.push_back(step.into());
    }

    pub fn trim(&mut self, limits: &Limits, now: Micros) {
        while let Some(step) = self.steps.front() {
            // The JSON of the last one may alone be more than the limit, and its readers still need it.
            let bytes = if self.steps.len() == 1 { self.bytes } else { self.bytes() };
            if bytes <= limits.journal_size
                && now.saturating_sub(step.time) <= micros(limits.journal_age)
            {
                break;
            }
            self.bytes -= step.size;
            self.steps.pop_front();
        }
    }

    /// The steps after a position, up to about so many bytes. `None` if no step begins there.
    pub fn since(&self, position: Position, mut bytes: usize) -> Option<Vec<Arc<Step>>> {
        let first = self.steps.partition_point(|it| it.from.step < position.step);
        self.steps.get(first).filter(|it| it.from == position)?;
        let own = self.steps.range(first..).take_while_inclusive(|it| {
            bytes = bytes.saturating_sub(it.size);
            bytes > 0
        });
        Some(own.cloned().collect())
    }
}
