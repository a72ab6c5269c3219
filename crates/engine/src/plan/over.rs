//! Lowers the functions of a partition's rows in order: `OVER` windows and sessions.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::{
    AggregateFunction, NullTreatment, WindowFunction, WindowFunctionDefinition,
};
use datafusion::logical_expr::{Expr, LogicalPlan, Window, WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;
use datafusion::physical_planner::create_window_expr;
use freshet_core::options::Period;
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_eval::nullable;
use freshet_sql::error::planning;
use freshet_sql::session::SessionNode;
use itertools::Itertools;

use super::aggregate::mode;
use super::frontier::{Column, Frontier};
use super::lineage::Branch;
use super::lower::Lowering;
use super::stateful::{Stateful, freed_by};
use super::stream::{Stream, check_stable, names};
use super::top::{Order, describe_order, numbering};
use super::{Horizon, trace};
use crate::operators::partition::{
    Function, Lookback, Mode, Over, PartitionPlan, Partitions, Running, RunningKind, Sessions,
};

pub(super) const ASCENDING: SortOptions = SortOptions { descending: false, nulls_first: true };

/// A function of partitions, and what it is run on.
pub(super) struct Partitioned<'a> {
    pub kind: &'static str,
    pub label: String,
    pub meaning: &'a dyn Fn(&Branch) -> String,
    pub keys: Vec<usize>,
    pub order: Order,
    /// The stream's leading columns that are kept, and then the function's.
    pub width: usize,
    pub schema: SchemaRef,
    pub function: Box<dyn Function>,
    pub mode: Mode,
    pub horizon: Option<Horizon>,
}

impl Lowering<'_> {
    pub fn partitioned(&mut self, stream: &mut Stream, it: Partitioned) -> Result<()> {
        let Partitioned { kind, label, keys, order, width, schema, function, horizon, .. } = it;
        self.exchange(stream, &keys);
        let meaning = stream.lineage.meaning(|branch| {
            let by = describe_order(&order, |column| branch.columns[column].clone());
            let (what, rows, keys) =
                ((it.meaning)(branch), branch.list(0..width), branch.list(keys.clone()));
            format!("{what} of {rows} by {by}, for each {keys}{}", mode(stream, &horizon))
        });
        let stateful = Stateful {
            kind,
            label,
            meaning,
            keyed_by: names(&stream.schema, &keys),
            freed: freed_by(horizon.as_ref()).map(|freed| match it.mode {
                Mode::InOrder { .. } if kind != "session" => {
                    freed + ", but for what each key's next row needs"
                }
                _ => freed,
            }),
            only_appends: horizon.is_some(),
            horizon,
            schema: schema.clone(),
            keys: stream
                .keys
                .iter()
                .filter(|key| key.iter().all(|it| *it < width))
                .cloned()
                .collect(),
        };
        let rows = nullable(&schema.fields()[..width]);
        let plan = Arc::new(PartitionPlan { keys, order, rows, schema, function, mode: it.mode });
        self.stateful(stream, stateful, move |site| Partitions::new(plan.clone(), site)).map(drop)
    }

    /// Gates the stream on the column `time`, for a function that emits rows in its order.
    pub fn in_order(
        &mut self,
        stream: &mut Stream,
        time: usize,
        frontier: Frontier,
        at_end: Micros,
    ) -> (Mode, Horizon) {
        let horizon = self.horizon(Some(frontier), Some(at_end));
        self.gate(stream, horizon.id, time, false);
        (Mode::InOrder { horizon: horizon.id, time }, horizon)
    }

    pub fn over(&mut self, window: &Window) -> Result<Stream> {
        let input = window.input.schema().as_ref();
        let call = |it: &Expr| match it.clone().unalias() {
            Expr::WindowFunction(call) => check_stable(it, "in an OVER window").map(|()| *call),
            _ => Err(Error::internal("a window has something other than a call")),
        };
        let calls = window.window_expr.iter().map(call).collect::<Result<Vec<_>>>()?;
        // DataFusion puts calls together that one sort would serve, though their partitions differ.
        let same = calls.iter().rev().take_while(|it| {
            let last = &calls[calls.len() - 1].params;
            (&it.params.partition_by, &it.params.order_by) == (&last.partition_by, &last.order_by)
        });
        if let first @ 1.. = calls.len() - same.count() {
            let below = Window::try_new(window.window_expr[..first].to_vec(), window.input.clone());
            let below = Arc::new(LogicalPlan::Window(below.map_err(planning)?));
            return self.over(
                &Window::try_new(window.window_expr[first..].to_vec(), below).map_err(planning)?,
            );
        }
        let mut stream = self.lower(&window.input)?;
        let (by, schema) = (
            (&calls[0].params.partition_by[..], &calls[0].params.order_by[..]),
            nullable(window.schema.fields()),
        );
        let wanted =
            self.wanted.iter().filter(|it| std::ptr::eq(it.0, window)).map(|it| it.1).min();
        if let Some((last, numbering)) = wanted.zip(numbering(&window.window_expr[0])) {
            return self.top(stream, input, by, numbering, last, schema);
        }
        let width = stream.width();
        let (mut keys, order) = self.partition_and_order(&mut stream, input, by)?;
        let (mut mode, mut lookbacks) = (Mode::Updating, Vec::new());
        let (mut horizon, mut frontiers) = self.close_by_edge(&mut stream, &mut keys).unzip();
        if let Some(horizon) = &horizon {
            mode = Mode::Closing(horizon.id);
        } else if let Some((time, frontier)) = event_time(&stream, &order, width)
            && let Some(all) =
                calls.iter().map(|it| self.lookback(it, &order, input)).collect::<Result<_>>()?
        {
            let in_order = self.in_order(&mut stream, time, frontier.clone(), 0);
            frontiers = Some(stream.frontiers_past(time, &frontier.past(in_order.1.id)));
            (mode, horizon, lookbacks) = (in_order.0, Some(in_order.1), all);
        }
        let calls = window
            .window_expr
            .iter()
            .map(|it| create_window_expr(it, input, &self.props).map_err(planning));
        let over = Partitioned {
            kind: "over",
            label: format!(
                "Over [{}]",
                schema.fields()[width..].iter().map(|it| it.name()).format(", ")
            ),
            meaning: &|branch| {
                format!(
                    "[{}]",
                    window.window_expr.iter().map(|it| branch.text(it, input)).format(", ")
                )
            },
            keys,
            order,
            width,
            function: Box::new(Over { calls: calls.collect::<Result<_>>()?, lookbacks }),
            schema,
            mode,
            horizon,
        };
        self.partitioned(&mut stream, over)?;
        stream.frontiers[..width]
            .iter_mut()
            .zip(frontiers.into_iter().flatten())
            .for_each(|(own, it)| *own = it);
        Ok(stream)
    }

    /// How far back a call looks, if it never looks ahead and what it has passed can be dropped.
    fn lookback(
        &self,
        call: &WindowFunction,
        order: &Order,
        input: &DFSchema,
    ) -> Result<Option<Lookback>> {
        let (params, frame) = (&call.params, &call.params.window_frame);
        let peers = order.iter().map(|it| it.0).collect_vec();
        let running = |kind, peers| Ok(Some(Lookback::Running(Running { kind, peers })));
        let count = |value: &ScalarValue| value.to_string().parse().ok();
        match call.fun.name() {
            "row_number" => return running(RunningKind::Rank, Vec::new()),
            "rank" => return running(RunningKind::Rank, peers),
            "dense_rank" => return running(RunningKind::DenseRank, peers),
            "lag" if params.null_treatment != Some(NullTreatment::IgnoreNulls) => {
                return Ok(params
                    .args
                    .get(1)
                    .map_or(Some(1), |it| count(it.as_literal()?))
                    .map(Lookback::Rows));
            }
            "lag" | "lead" | "ntile" | "percent_rank" | "cume_dist" => return Ok(None),
            _ => {}
        }
        let reach = match (&frame.start_bound, &frame.end_bound) {
            (_, WindowFrameBound::Following(_)) => return Ok(None),
            (WindowFrameBound::Preceding(reach), _) => reach,
            _ if frame.units == WindowFrameUnits::Rows => return Ok(Some(Lookback::Rows(0))),
            _ => return Ok(Some(Lookback::Time(0))),
        };
        match (&call.fun, frame.units) {
            (WindowFunctionDefinition::AggregateUDF(function), units)
                if reach.is_null() && frame.end_bound == WindowFrameBound::CurrentRow =>
            {
                let (args, filter) = (params.args.clone(), params.filter.clone());
                let plain = AggregateFunction::new_udf(
                    function.clone(),
                    args,
                    params.distinct,
                    filter,
                    vec![],
                    params.null_treatment,
                );
                let plain = Expr::AggregateFunction(plain);
                let lowered =
                    LoweredAggregateBuilder::new(&plain, input, input.as_arrow(), &self.props);
                let lowered = lowered.build().map_err(planning)?;
                let peers = if units == WindowFrameUnits::Rows { Vec::new() } else { peers };
                running(RunningKind::Aggregate(lowered.aggregate, lowered.filter), peers)
            }
            (_, WindowFrameUnits::Rows) => Ok(count(reach).map(Lookback::Rows)),
            (_, WindowFrameUnits::Range) => Ok(trace::fixed_interval(reach).map(Lookback::Time)),
            (_, WindowFrameUnits::Groups) => Ok(None),
        }
    }

    pub fn sessions(&mut self, node: &SessionNode, schema: &DFSchema) -> Result<Stream> {
        let (mut stream, input) = (self.lower(&node.input)?, node.input.schema());
        let (frontier, width) =
            (self.closing_frontier(&stream, &node.time, input)?, stream.width());
        if frontier.is_none() {
            self.window_gate(&mut stream, &node.time, input, None)?;
        }
        let keys = self.extend(&mut stream, &node.keys, std::slice::from_ref(&node.time), input)?;
        let (time, kept) = (stream.width() - 1, stream.width());
        let (mode, horizon) =
            frontier.map(|it| self.in_order(&mut stream, time, it, node.gap - 1)).unzip();
        let limit = node
            .max_length
            .map(|it| format!(" and at most {} long", Period::micros(it)))
            .unwrap_or_default();
        let what = format!("sessions with a gap of {}{limit}", Period::micros(node.gap));
        let end = horizon.as_ref().and_then(|it| Some(it.frontier.as_ref()?.past(it.id)));
        let sessions = Partitioned {
            kind: "session",
            label: format!("Assign {what}"),
            meaning: &|_| what.clone(),
            keys,
            order: vec![(time, ASCENDING)],
            width: kept,
            schema: nullable(stream.schema.fields().iter().chain(&schema.fields()[width..])),
            function: Box::new(Sessions { time, gap: node.gap, max_length: node.max_length }),
            mode: mode.unwrap_or(Mode::Updating),
            horizon,
        };
        self.partitioned(&mut stream, sessions)?;
        stream.frontiers[kept + 1] =
            end.map(|it| it.map(Column::Edge, |closed| closed.saturating_add(1)));
        self.select(
            &mut stream,
            &(0..width).chain([kept, kept + 1]).collect_vec(),
            schema.as_arrow(),
        );
        Ok(stream)
    }
}

/// The column that rows are first ordered by, if it is one of their own and follows a watermark.
fn event_time(stream: &Stream, order: &Order, width: usize) -> Option<(usize, Frontier)> {
    let &(time, how) =
        order.first().filter(|_| stream.only_appends && order.iter().all(|it| it.0 < width))?;
    let frontier = stream.frontiers[time].clone().filter(|it| it.is_timed && !how.descending)?;
    Some((time, frontier))
}
