//! What is known of the rows on an edge of the plan.

use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use freshet_core::{Error, Result};
use freshet_sql::Planner;
use freshet_state::ByteRows;
use itertools::Itertools;

use super::frontier::{Column, Frontier};
use super::lineage::Lineage;
use super::{NodeId, trace};

#[derive(Clone, Copy)]
pub(super) struct ReaderId {
    pub source: usize,
    pub nth: usize,
}

/// Something whose output has yet to be led somewhere.
#[derive(Clone, Copy)]
pub(super) enum Tail {
    Reader(ReaderId),
    Node(NodeId),
}

pub(super) struct Stream {
    pub tails: Vec<Tail>,
    pub schema: SchemaRef,
    /// Rows only come, and have no weights.
    pub only_appends: bool,
    /// Sets of columns in which no two rows are equal, at the end of any tick.
    pub keys: Vec<Vec<usize>>,
    /// All changes to a value of the first key are on one worker, in order.
    pub is_placed: bool,
    /// Columns in which a row that goes differs from each that comes in the same tick.
    pub settled_by: Option<Vec<usize>>,
    /// For each column.
    pub frontiers: Vec<Option<Frontier>>,
    pub lineage: Lineage,
    /// The sources, unless a join has mixed up their times.
    pub sources: Option<Vec<usize>>,
}

pub(super) fn names(schema: &Schema, columns: &[usize]) -> String {
    format!("({})", columns.iter().map(|it| schema.field(*it).name()).format(", "))
}

/// An expression that is computed again when a row goes must give what it gave when the row came.
pub(super) fn check_stable(expr: &Expr, place: &str) -> Result<()> {
    let Some(name) = trace::volatile_function(expr) else { return Ok(()) };
    Err(Error::invalid(format!(
        "`{name}()` can't be used {place}: it would give another value when a row goes"
    ))
    .with_help(
        "compute it in a subquery right on the source, or in a GENERATED column of the source",
    ))
}

impl Stream {
    pub fn width(&self) -> usize {
        self.schema.fields().len()
    }

    /// The same rows with other columns, each of which may be one of the old.
    pub fn rearrange(&mut self, schema: SchemaRef, from: &[Option<usize>]) {
        let moved = |key: &Vec<usize>| {
            key.iter().map(|old| from.iter().position(|it| *it == Some(*old))).collect()
        };
        let keys: Vec<Option<Vec<usize>>> = self.keys.iter().map(moved).collect();
        self.is_placed &= keys.first().is_some_and(Option::is_some);
        self.keys = keys.into_iter().flatten().collect();
        self.settled_by = self.settled_by.as_ref().and_then(moved);
        self.frontiers = from.iter().map(|it| self.frontiers[(*it)?].clone()).collect();
        for branch in &mut self.lineage.0 {
            branch.columns = from
                .iter()
                .map(|it| it.map_or("?".into(), |it| branch.columns[it].clone()))
                .collect();
        }
        self.schema = schema;
    }

    /// The frontier of an expression: that of its column, or of an edge that it is a fixed time from.
    pub fn frontier_of(&self, expr: &Expr, input: &DFSchema) -> Option<Frontier> {
        let (column, shift) = trace::shifted_column(expr, input)?;
        let frontier = self.frontiers[column].as_ref()?;
        match shift {
            0 => Some(frontier.clone()),
            _ => frontier
                .is_edge()
                .then(|| frontier.map(Column::Edge, move |it| it.saturating_add(shift))),
        }
    }

    /// Which of these columns is a window's edge to close groups by. An end says more than a start.
    pub fn closing_column(&self, columns: &[usize]) -> Option<usize> {
        let edges = columns
            .iter()
            .filter_map(|it| Some((*it, self.frontiers[*it].as_ref().filter(|it| it.is_edge())?)));
        let best = edges.min_by_key(|(_, it)| !matches!(it.column, Column::End(_)));
        best.filter(|_| self.only_appends).map(|(column, _)| column)
    }

    /// The frontiers of these columns past an operator that emits a row when `horizon` passes `time`.
    pub fn frontiers_past(&self, time: usize, past: &Frontier) -> Vec<Option<Frontier>> {
        let own = |(column, frontier): (usize, &Option<Frontier>)| match column == time {
            true => Some(past.clone()),
            false => past.start_of(frontier.as_ref()?),
        };
        self.frontiers.iter().enumerate().map(own).collect()
    }

    pub fn describe_changes(&self) -> String {
        match self.keys.first() {
            _ if self.only_appends => "append-only".to_owned(),
            Some(key) if key.is_empty() => "updating, one row".to_owned(),
            Some(key) => format!("updating, with the key {}", names(&self.schema, key)),
            None => "updating, without a key".to_owned(),
        }
    }

    pub fn check_storable(&self) -> Result<()> {
        let Some(field) =
            self.schema.fields().iter().find(|it| !ByteRows::supports(it.data_type()))
        else {
            return Ok(());
        };
        let (kind, help) = match field.data_type() {
            DataType::Union(..) => {
                ("JSON value".into(), "use `->>`, or a typed function such as `json_get_int`")
            }
            other => (Planner::type_name(other), "cast it to VARCHAR first"),
        };
        let message = format!("state can't hold `{}`, which is a {kind}", field.name());
        Err(Error::invalid(message).with_help(help))
    }
}

pub(super) fn is_time(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(arrow::datatypes::TimeUnit::Microsecond, _))
}
