//! Tumbling and hopping aggregates.
//!
//! Before the exchange, rows are aggregated by pane and key into *partials*: the accumulators'
//! mergeable states. After it, partials are only collected. They are merged when there are too
//! many, and when a window closes. The state is thus a list of immutable batches, and a checkpoint
//! writes just the new ones. When memory is short, they are put [aside](aside).
//!
//! A batch of partials has the pane's start, then the keys, then each call's partial columns.

mod aside;
mod gate;
mod merge;
mod panes;

use arrow::datatypes::{DataType, SchemaRef};
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_sql::window::{Window, floor};
pub(crate) use gate::Gate;
pub(crate) use merge::Merge;
pub(crate) use panes::starts;

use super::accumulator::Call;
use super::groups::{Fold, Groups};
use crate::plan::{Edge, Frontier};

pub(crate) struct WindowPlan {
    pub name: String,
    pub meaning: String,
    pub window: Window,
    pub pane_width: Micros,
    pub key_types: Vec<DataType>,
    pub calls: Vec<Call>,
    /// For each grouping column of the output: the edge that it is, or else it is the next key.
    pub edges: Vec<Option<Edge>>,
    pub schema: SchemaRef,
    /// Of the time that rows are put in windows by.
    pub frontier: Frontier,
}

impl WindowPlan {
    /// By a time, and then the keys.
    pub fn groups(&self) -> Result<Groups> {
        let types = [DataType::Int64].into_iter().chain(self.key_types.iter().cloned());
        let folds = self.calls.iter().map(|call| Fold::plain(call).map(Some));
        Groups::new(types.collect(), folds.collect::<Result<_>>()?)
    }

    /// The ends of the first and the last window that hold a pane.
    fn ends(&self, pane: Micros) -> (Micros, Micros) {
        let Window { slide, size } = self.window;
        let first =
            self.window.last_end(pane.saturating_add(self.pane_width - 1)).saturating_add(slide);
        (first, floor(pane, slide).unwrap_or(pane).saturating_add(size))
    }
}
