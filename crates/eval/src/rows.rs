//! A batch that can lead each of its rows back to the record it came from.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, UInt32Array};
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use arrow::compute::filter_record_batch;
use freshet_core::Result;
use freshet_core::source::Records;
use freshet_core::time::Micros;

use crate::Feed;

#[derive(Clone)]
pub struct Rows {
    pub batch: RecordBatch,
    /// How many copies of each row come or, if negative, go. Without weights, each comes once.
    pub weights: Option<ScalarBuffer<i64>>,
    /// Lost past an aggregate, where a row has no single record.
    pub(crate) origin: Option<Origin>,
}

#[derive(Clone)]
pub(crate) struct Origin {
    pub block: Rc<Block>,
    /// Each row's place in the block, unless that is its own index.
    places: Option<ScalarBuffer<u32>>,
    /// By place in the block.
    late: Option<Rc<HashSet<u32>>>,
}

pub(crate) struct Block {
    pub feed: Arc<Feed>,
    pub records: Box<dyn Records>,
    /// A record that several writes read is still rejected once: for its time, or for an error.
    pub rejected: RefCell<HashSet<(u32, bool)>>,
}

impl Origin {
    pub fn place(&self, row: usize) -> u32 {
        self.places.as_ref().map_or(row as u32, |places| places[row])
    }

    fn select(&self, rows: impl Iterator<Item = usize>) -> Self {
        let places = Some(rows.map(|row| self.place(row)).collect());
        Self { block: self.block.clone(), places, late: self.late.clone() }
    }
}

impl From<RecordBatch> for Rows {
    fn from(batch: RecordBatch) -> Self {
        Self { batch, weights: None, origin: None }
    }
}

impl Rows {
    pub(crate) fn of_block(batch: RecordBatch, feed: Arc<Feed>, records: Box<dyn Records>) -> Self {
        let block = Rc::new(Block { feed, records, rejected: RefCell::default() });
        Self { batch, weights: None, origin: Some(Origin { block, places: None, late: None }) }
    }

    pub fn weighted(batch: RecordBatch, weights: impl Into<ScalarBuffer<i64>>) -> Self {
        Self { batch, weights: Some(weights.into()), origin: None }
    }

    #[inline]
    pub fn weight(&self, row: usize) -> i64 {
        self.weights.as_ref().map_or(1, |weights| weights[row])
    }

    /// The weights, also of rows that have none.
    pub fn all_weights(&self) -> ScalarBuffer<i64> {
        self.weights.clone().unwrap_or_else(|| vec![1; self.len()].into())
    }

    /// `batch`, whose rows stand for these of ours.
    fn select(&self, batch: RecordBatch, rows: impl Iterator<Item = usize> + Clone) -> Self {
        let weights = self.weights.as_ref().map(|it| rows.clone().map(|row| it[row]).collect());
        Self { batch, weights, origin: self.origin.as_ref().map(|origin| origin.select(rows)) }
    }

    pub fn len(&self) -> usize {
        self.batch.num_rows()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The same rows, with other columns.
    pub fn with_columns(&self, batch: RecordBatch) -> Self {
        Self { batch, weights: self.weights.clone(), origin: self.origin.clone() }
    }

    pub fn filter(self, keep: BooleanBuffer) -> Result<Self> {
        if keep.count_set_bits() == self.len() {
            return Ok(self);
        }
        let origin = self.origin.map(|origin| origin.select(keep.set_indices()));
        let weights = self.weights.map(|it| keep.set_indices().map(|row| it[row]).collect());
        Ok(Self {
            batch: filter_record_batch(&self.batch, &BooleanArray::new(keep, None))?,
            weights,
            origin,
        })
    }

    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        self.select(self.batch.slice(rows.start, rows.len()), rows)
    }

    /// `batch`, each of whose rows was made from the row that `parents` names.
    pub(crate) fn descend(&self, batch: RecordBatch, parents: &UInt32Array) -> Self {
        self.select(batch, parents.values().iter().map(|row| *row as usize))
    }

    /// When each row's record arrived, if its source knows.
    pub fn arrivals(&self) -> Option<Vec<Micros>> {
        let origin = self.origin.as_ref()?;
        let all = origin.block.records.arrivals()?;
        Some((0..self.len()).map(|row| all[origin.place(row) as usize]).collect())
    }

    /// Marks rows that are behind their partition's watermark. The mark follows them downstream.
    #[must_use]
    pub fn with_late(mut self, rows: &[usize]) -> Self {
        if let Some(origin) = self.origin.as_mut().filter(|_| !rows.is_empty()) {
            origin.late = Some(Rc::new(rows.iter().map(|row| origin.place(*row)).collect()));
        }
        self
    }

    /// These rows, less those marked late.
    pub fn on_time(self) -> Result<Self> {
        let Some((origin, late)) =
            self.origin.as_ref().and_then(|it| Some((it, it.late.as_ref()?)))
        else {
            return Ok(self);
        };
        let keep =
            BooleanBuffer::collect_bool(self.len(), |row| !late.contains(&origin.place(row)));
        self.filter(keep)
    }
}
