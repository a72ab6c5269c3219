//! What all operators that keep state share: a name, a meaning, and the horizon that frees it.

use arrow::datatypes::SchemaRef;
use freshet_core::Result;
use freshet_core::options::Period;
use freshet_sql::order_column;

use super::frontier::Frontier;
use super::lineage::Lineage;
use super::lower::Lowering;
use super::stream::Stream;
use super::{Horizon, NodeId, StatePlan};
use crate::operators::{Operator, Site, TimeGate};

/// An operator that keeps state.
pub(super) struct Stateful {
    /// What it is called in the name of its state.
    pub kind: &'static str,
    pub label: String,
    pub meaning: String,
    pub horizon: Option<Horizon>,
    /// What its state is keyed by, and when that is freed, if ever.
    pub keyed_by: String,
    pub freed: Option<String>,
    pub schema: SchemaRef,
    pub only_appends: bool,
    pub keys: Vec<Vec<usize>>,
}

impl Lowering<'_> {
    /// A new horizon that follows `frontier`.
    pub fn horizon(&mut self, frontier: Option<Frontier>, at_end: Option<i64>) -> Horizon {
        for reader in frontier.iter().flat_map(|it| &it.readers) {
            self.reader(*reader).is_timed = true;
        }
        self.horizons += 1;
        Horizon { id: self.horizons - 1, frontier, at_end }
    }

    /// Keeps out the rows whose `column` is behind a horizon.
    pub fn gate(&mut self, stream: &mut Stream, horizon: usize, column: usize, admits_null: bool) {
        self.has_gates = true;
        self.operator(stream, None, move |_| {
            Ok(TimeGate { horizon, column, admits_null, output: None })
        });
    }

    /// If one of `keys` is a window's edge: puts it first, and gates on it. Gives the horizon, and the
    /// frontiers of the stream's columns once that has passed them.
    pub fn close_by_edge(
        &mut self,
        stream: &mut Stream,
        keys: &mut [usize],
    ) -> Option<(Horizon, Vec<Option<Frontier>>)> {
        let edge = stream.closing_column(keys)?;
        let frontier = stream.frontiers[edge].clone()?;
        let horizon = self.horizon(Some(frontier.clone()), Some(0));
        keys.sort_by_key(|it| *it != edge);
        self.gate(stream, horizon.id, edge, false);
        let frontiers = stream.frontiers_past(edge, &frontier.past(horizon.id));
        Some((horizon, frontiers))
    }

    /// Adds an operator that keeps state, and makes `stream` its output.
    pub fn stateful<O: Operator + 'static>(
        &mut self,
        stream: &mut Stream,
        it: Stateful,
        build: impl Fn(&Site) -> Result<O> + Send + Sync + 'static,
    ) -> Result<NodeId> {
        stream.check_storable()?;
        let (name, width) = (self.name(it.kind), it.schema.fields().len());
        // A state that has forgotten a row would take away what it never gave when that row goes, and
        // a changing table would never delete it.
        let is_log = stream.schema.fields().iter().any(|it| *it.name() == order_column(0));
        let can_expire = stream.only_appends && !is_log;
        let node = self.operator(stream, None, build);
        (stream.schema, stream.only_appends, stream.keys) = (it.schema, it.only_appends, it.keys);
        (stream.is_placed, stream.settled_by) = (false, None);
        (stream.frontiers, stream.lineage) = (vec![None; width], Lineage::of_state(&name, width));
        stream.check_storable()?;
        if it.horizon.is_none() {
            stream.sources = None;
        }
        let grows = it.freed.is_none() && can_expire;
        let freed = it.freed.unwrap_or_else(|| self.growth(&name, can_expire));
        let (label, keyed_by, changes) = (it.label, it.keyed_by, stream.describe_changes());
        let keyed =
            if keyed_by == "()" { "on one worker".into() } else { format!("keyed by {keyed_by}") };
        self.nodes[node].label =
            Some(format!("{label}\nstate: `{name}`, {keyed}, {freed}\noutput: {changes}"));
        self.nodes[node].state =
            Some(StatePlan { name, meaning: it.meaning, grows, horizon: it.horizon });
        Ok(node)
    }

    /// What becomes of a state that nothing frees.
    fn growth(&mut self, name: &str, can_expire: bool) -> String {
        if !can_expire {
            return "as large as the changing rows that it reads".to_owned();
        }
        if let Some(ttl) = self.options.state_ttl {
            return format!("freed {} after a key's last change", Period::micros(ttl));
        }
        let how =
            "with each new key; bound it by a window or an interval, or set `pipeline.state-ttl`";
        self.warn_of_growth(name, how);
        "grows for ever".to_owned()
    }

    pub fn warn_of_growth(&mut self, name: &str, how: &str) {
        if !self.followed.is_empty() || self.sources.iter().any(|it| !it.0.source.is_bounded()) {
            self.warnings.push(format!("`{name}` grows for ever, {how}"));
        }
    }
}

/// When a state that follows a horizon is freed.
pub(super) fn freed_by(horizon: Option<&Horizon>) -> Option<String> {
    Some(match horizon?.frontier.as_ref()?.is_timed {
        true => "freed as the watermark passes".to_owned(),
        false => "freed only when the input ends".to_owned(),
    })
}
