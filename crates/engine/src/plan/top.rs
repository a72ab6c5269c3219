//! Lowers what wants only the first rows of an order: `LIMIT`, and a filter on a row's number or rank.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{
    BinaryExpr, Expr, FetchType, Limit, LogicalPlan, Operator, SkipType, Sort, SortExpr, Window,
};
use freshet_core::{Error, Result};
use freshet_eval::nullable;
use freshet_sql::error::planning;
use freshet_state::ByteRows;
use itertools::Itertools;

use super::aggregate::mode;
use super::lineage::Branch;
use super::lower::{Lowering, batch_only};
use super::stateful::{Stateful, freed_by};
use super::stream::{Stream, names};
use super::trace;
use crate::operators;
use crate::operators::top::{Numbering, Top, TopPlan};

pub(super) type Order = Vec<(usize, SortOptions)>;

pub(super) fn numbering(call: &Expr) -> Option<Numbering> {
    let Expr::WindowFunction(call) = call.clone().unalias() else { return None };
    match call.fun.name() {
        "row_number" => Some(Numbering::RowNumber),
        "rank" => Some(Numbering::Rank),
        "dense_rank" => Some(Numbering::DenseRank),
        _ => None,
    }
}

/// The window under `input` whose only call numbers rows, and the greatest number that `conditions`
/// let pass.
pub(super) fn wanted(conditions: &[&Expr], input: &LogicalPlan) -> Option<(*const Window, u64)> {
    let bound = |condition: &&Expr| {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
        let (number, op, last) = match left.as_literal() {
            Some(last) => (right, op.swap()?, last),
            None => (left, *op, right.as_literal()?),
        };
        let ScalarValue::Int64(Some(last)) = last.cast_to(&DataType::Int64).ok()? else {
            return None;
        };
        let is_whole = number.as_ref().try_as_col().is_some();
        let last = match op {
            Operator::Lt if is_whole => last.saturating_sub(1),
            Operator::Lt | Operator::LtEq | Operator::Eq => last,
            _ => return None,
        };
        let (mut plan, mut column) = (input, trace::one_to_one(number, input.schema())?);
        while let LogicalPlan::Projection(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Filter(_) = plan
        {
            (column, plan) = (trace::passed_on(plan, column)?, plan.inputs()[0]);
        }
        let LogicalPlan::Window(window) = plan else { return None };
        let [call] = window.window_expr.as_slice() else { return None };
        numbering(call).filter(|_| column == window.input.schema().fields().len())?;
        Some((std::ptr::from_ref(window), last.max(0) as u64))
    };
    conditions.iter().filter_map(bound).min_by_key(|it| it.1)
}

pub(super) fn describe_order(order: &Order, name: impl Fn(usize) -> String) -> String {
    let key = |(column, how): &(usize, SortOptions)| {
        let nulls = match (how.descending, how.nulls_first) {
            (false, true) => " NULLS FIRST",
            (true, false) => " NULLS LAST",
            _ => "",
        };
        format!("{}{}{nulls}", name(*column), if how.descending { " DESC" } else { "" })
    };
    format!("[{}]", order.iter().map(key).format(", "))
}

impl Lowering<'_> {
    pub fn sort(&mut self, sort: &Sort) -> Result<Stream> {
        let Some(last) = sort.fetch else {
            self.warnings.push(
                "a stream's rows have no order, so ORDER BY needs a LIMIT to have an effect".into(),
            );
            return self.lower(&sort.input);
        };
        self.first_rows(&sort.input, &sort.expr, 0, last as u64)
    }

    pub fn limit(&mut self, limit: &Limit) -> Result<Stream> {
        let (skip, fetch) =
            (limit.get_skip_type().map_err(planning)?, limit.get_fetch_type().map_err(planning)?);
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) = (skip, fetch) else {
            return Err(batch_only("a LIMIT or OFFSET that isn't a constant"));
        };
        let last = fetch.map_or(u64::MAX, |it| (skip as u64).saturating_add(it as u64));
        // A limit keeps the order of a sort below its projections.
        let (mut below, mut projections) = (limit.input.as_ref(), Vec::new());
        while let LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) = below {
            projections.extend(Some(below).filter(|it| matches!(it, LogicalPlan::Projection(_))));
            below = below.inputs()[0];
        }
        let LogicalPlan::Sort(sort) = below else {
            return match (skip, fetch) {
                (0, None) => self.lower(&limit.input),
                _ => self.first_rows(&limit.input, &[], skip as u64, last),
            };
        };
        let last = sort.fetch.map_or(last, |it| last.min(it as u64));
        let mut stream = self.first_rows(&sort.input, &sort.expr, skip as u64, last)?;
        projections.into_iter().rev().try_for_each(|it| self.row_wise(&mut stream, it, None))?;
        Ok(stream)
    }

    fn first_rows(
        &mut self,
        input: &LogicalPlan,
        order: &[SortExpr],
        skip: u64,
        last: u64,
    ) -> Result<Stream> {
        let (mut stream, schema) = (self.lower(input)?, nullable(input.schema().fields()));
        if !(order.is_empty() && stream.only_appends) {
            return self.top(
                stream,
                input.schema(),
                (&[], order),
                Numbering::Hidden { skip },
                last,
                schema,
            );
        }
        self.exchange(&mut stream, &[]);
        let stateful = Stateful {
            kind: "limit",
            label: format!("Limit: rows {} to {last}, as they arrive", skip + 1),
            meaning: stream.lineage.meaning(|_| format!("rows {} to {last}", skip + 1)),
            horizon: None,
            keyed_by: "()".to_owned(),
            freed: Some("a count".to_owned()),
            schema,
            only_appends: true,
            keys: stream.keys.clone(),
        };
        self.stateful(&mut stream, stateful, move |site| {
            operators::Limit::new(skip..last.max(skip), site)
        })?;
        Ok(stream)
    }

    /// The columns that rows are partitioned and ordered by, added to the stream where need be.
    pub fn partition_and_order(
        &mut self,
        stream: &mut Stream,
        input: &DFSchema,
        (keys, order): (&[Expr], &[SortExpr]),
    ) -> Result<(Vec<usize>, Order)> {
        let exprs = keys.iter().chain(order.iter().map(|it| &it.expr)).cloned().collect_vec();
        let mut columns = self.extend(stream, &exprs, &[], input)?;
        let how =
            order.iter().map(|it| SortOptions { descending: !it.asc, nulls_first: it.nulls_first });
        let order: Order = columns.split_off(keys.len()).into_iter().zip(how).collect();
        let no_rows = arrow::array::RecordBatch::new_empty(stream.schema.clone());
        let by =
            order.iter().map(|(column, how)| (no_rows.column(*column).clone(), *how)).collect_vec();
        ByteRows::sort_keys(&by, 0)
            .map_err(|it: Error| it.with_help("order by its parts instead"))?;
        Ok((columns, order))
    }

    pub fn top(
        &mut self,
        mut stream: Stream,
        input: &DFSchema,
        by: (&[Expr], &[SortExpr]),
        numbering: Numbering,
        last: u64,
        schema: SchemaRef,
    ) -> Result<Stream> {
        let (width, inherited) = (stream.width(), stream.keys.clone());
        let (mut keys, order) = self.partition_and_order(&mut stream, input, by)?;
        let (horizon, frontiers) = self.close_by_edge(&mut stream, &mut keys).unzip();
        let what = match numbering {
            Numbering::Hidden { skip } if last == u64::MAX => {
                format!("all but the first {skip} rows")
            }
            Numbering::Hidden { skip } => format!("rows {} to {last}", skip + 1),
            Numbering::RowNumber => format!("row numbers up to {last}"),
            Numbering::Rank => format!("ranks up to {last}"),
            Numbering::DenseRank => format!("dense ranks up to {last}"),
        };
        let meaning = |it: &Branch| {
            let (rows, by) =
                (it.list(0..width), describe_order(&order, |column| it.columns[column].clone()));
            format!(
                "{what} of {rows} by {by}, for each {}{}",
                it.list(keys.clone()),
                mode(&stream, &horizon)
            )
        };
        let own_key = match numbering {
            _ if keys.iter().any(|it| *it >= width) => None,
            Numbering::RowNumber if last > 1 => Some(keys.iter().copied().chain([width]).collect()),
            Numbering::RowNumber => Some(keys.clone()),
            Numbering::Hidden { skip } if last.saturating_sub(skip) <= 1 => Some(Vec::new()),
            _ => None,
        };
        let is_placed = own_key.is_some() || (keys.is_empty() && !inherited.is_empty());
        let is_small = keys.is_empty() && stream.only_appends && last < u64::MAX;
        let stateful = Stateful {
            kind: "top",
            label: format!(
                "Top: {what}, by {}",
                describe_order(&order, |it| stream.schema.field(it).name().clone())
            ),
            meaning: stream.lineage.meaning(meaning),
            keyed_by: names(&stream.schema, &keys),
            freed: freed_by(horizon.as_ref()).or(is_small.then(|| "only those rows".to_owned())),
            schema: schema.clone(),
            only_appends: horizon.is_some(),
            keys: own_key.into_iter().chain(inherited).collect(),
            horizon: horizon.clone(),
        };
        let (input_only_appends, horizon) = (stream.only_appends, horizon.map(|it| it.id));
        let plan = Arc::new(TopPlan {
            input: stream.schema.clone(),
            keys,
            order,
            width,
            numbering,
            last,
            schema,
            input_only_appends,
            horizon,
        });
        if plan.is_shortlisted() {
            let plan = plan.clone();
            self.operator(&mut stream, None, move |_| operators::Shortlist::new(plan.clone()));
        }
        self.exchange(&mut stream, &plan.keys);
        self.stateful(&mut stream, stateful, move |site| Top::new(plan.clone(), site))?;
        // If only the first is wanted, the number says nothing.
        let telling = if last <= 1 { width } else { stream.width() };
        (stream.is_placed, stream.settled_by) = (is_placed, Some((0..telling).collect()));
        stream.frontiers[..width]
            .iter_mut()
            .zip(frontiers.into_iter().flatten())
            .for_each(|(own, it)| *own = it);
        Ok(stream)
    }
}
