//! The streaming plan: for each write, a tree of operators that leads to its sink. The trees share
//! their sources, so that each is read once.

mod explain;
mod lower;
mod trace;
mod window;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use freshet_config::OnError;
use freshet_core::sink::Sink;
use freshet_core::{Result, Span};
use freshet_eval::{Feed, Step};
use freshet_sql::Planner;
use freshet_state::StateKind;

pub(crate) use self::trace::Edge;
use crate::operators::window::WindowPlan;

/// A query, and where its rows go.
pub struct Write {
    /// The target. It also names the write's state.
    pub name: String,
    pub query: LogicalPlan,
    pub sink: Arc<dyn Sink>,
    pub span: Option<Span>,
    /// Of the statement's text.
    pub fingerprint: String,
}

pub struct Plan {
    pub(crate) sources: Vec<SourcePlan>,
    /// A node comes after the one that it feeds.
    pub(crate) nodes: Vec<Node>,
    pub(crate) windows: Vec<Arc<WindowPlan>>,
    /// The most exchanges that a row passes.
    pub(crate) depth: usize,
}

pub(crate) struct SourcePlan {
    pub name: String,
    pub kind: StateKind,
    pub feed: Arc<Feed>,
    /// Where the feed has the column that the watermark follows.
    pub time: Option<usize>,
    pub readers: Vec<Reader>,
}

/// One place at which a query reads a source.
#[derive(Clone)]
pub(crate) struct Reader {
    /// Its columns, by their place in the feed.
    pub columns: Vec<usize>,
    pub next: NodeId,
    /// It leads to a window on the source's event time.
    pub is_timed: bool,
}

pub(crate) type NodeId = usize;

pub(crate) struct Node {
    pub operator: OperatorPlan,
    pub next: Option<NodeId>,
    /// The most exchanges between a source and this node. It ends a tick at that level.
    pub level: usize,
    /// Its line in `explain`. Nodes that only serve another have none.
    pub label: Option<String>,
}

pub(crate) enum OperatorPlan {
    Step(Step),
    /// Holds back the rows that can't count in a window. Their time is the last column, which it
    /// removes.
    Gate {
        window: Option<usize>,
    },
    PreAggregate {
        window: usize,
    },
    /// Sends each row to the worker that owns these columns' key group.
    Exchange {
        keys: Vec<usize>,
    },
    Merge {
        window: usize,
    },
    /// An index into the writes.
    Sink(usize),
}

impl SourcePlan {
    pub fn is_timed(&self) -> bool {
        self.readers.iter().any(|reader| reader.is_timed)
    }
}

impl Plan {
    /// Lowers the writes, or refuses by name what can't be computed as a stream.
    pub fn new(planner: &Planner, writes: &[Write]) -> Result<Self> {
        lower::lower(planner, writes)
    }

    /// What is kept in checkpoints: each state's kind and meaning, by name.
    pub fn states(&self) -> BTreeMap<String, (StateKind, String)> {
        let sources = self
            .sources
            .iter()
            .map(|it| (it.name.clone(), (it.kind, it.feed.table.source.describe())));
        let windows = self
            .windows
            .iter()
            .map(|it| (it.name.clone(), (StateKind::Operator, it.meaning.clone())));
        sources.chain(windows).collect()
    }

    /// Whether any row may be kept as a reject, given the pipeline's own `on_error`.
    pub fn keeps_rejects(&self, on_error: OnError) -> bool {
        let mut tables = self.sources.iter().map(|it| &it.feed.table);
        self.nodes.iter().any(|it| matches!(it.operator, OperatorPlan::Gate { .. }))
            || tables.any(|it| {
                it.watermark.is_some() || it.on_error.unwrap_or(on_error) == OnError::Quarantine
            })
    }

    /// The columns that are decoded, by source table.
    pub fn columns_read(&self) -> HashMap<String, Vec<usize>> {
        self.sources
            .iter()
            .map(|it| (it.feed.table.name.clone(), it.feed.columns.clone()))
            .collect()
    }

    pub fn is_bounded(&self) -> bool {
        self.sources.iter().all(|it| it.feed.table.source.is_bounded())
    }
}
