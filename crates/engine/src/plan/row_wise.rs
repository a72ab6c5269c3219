//! Lowers what takes each row by itself: projections, filters, `UNNEST` and `UNION ALL`.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, ExprSchemable, Filter, LogicalPlan, Union};
use freshet_core::{Error, Result};
use freshet_eval::{Step, compile, nullable};
use freshet_sql::error::planning;
use freshet_sql::reads_clock;
use itertools::Itertools;

use super::lineage::Lineage;
use super::lower::Lowering;
use super::spelling::shown;
use super::stream::{Stream, check_stable};
use super::trace;

impl Lowering<'_> {
    /// Adds the projection or the `UNNEST` that is the top node of `plan`.
    pub fn row_wise(
        &mut self,
        stream: &mut Stream,
        plan: &LogicalPlan,
        label: Option<String>,
    ) -> Result<()> {
        if let Some(step) = Step::before(plan) {
            self.step(stream, step, None);
        }
        let step =
            Step::of(plan, &self.props)?.ok_or_else(|| Error::internal("a node is no step"))?;
        self.step(stream, step, label);
        let schema = nullable(plan.schema().fields());
        let LogicalPlan::Unnest(unnest) = plan else {
            return self.projected(stream, &plan.expressions(), plan.inputs()[0].schema(), schema);
        };
        let from = (0..schema.fields().len()).map(|it| trace::passed_on(plan, it)).collect_vec();
        let mut lineage = stream.lineage.clone();
        for branch in &mut lineage.0 {
            let lists = branch.list(unnest.list_type_columns.iter().map(|it| it.0));
            branch.conditions.push(format!("{lists} is unnested"));
            let column = |(nth, (from, parent)): (usize, (&Option<usize>, &usize))| match from {
                Some(from) => branch.columns[*from].clone(),
                None => format!("unnest({}) #{}", branch.columns[*parent], nth + 1),
            };
            branch.columns =
                from.iter().zip(&unnest.dependency_indices).enumerate().map(column).collect();
        }
        stream.keys.clear();
        stream.rearrange(schema, &from);
        (stream.lineage, stream.settled_by) = (lineage, None);
        Ok(())
    }

    pub fn filter(&mut self, filter: &Filter) -> Result<Stream> {
        let (on_clock, plain): (Vec<_>, Vec<_>) =
            split_conjunction(&filter.predicate).into_iter().partition(|it| reads_clock(it));
        self.wanted.extend(super::top::wanted(&plain, &filter.input));
        let (mut stream, input) = (self.lower(&filter.input)?, filter.input.schema());
        if let Some(predicate) = conjunction(plain.into_iter().cloned()) {
            self.keep(
                &mut stream,
                &predicate,
                input,
                Some(format!("Filter {}", shown(&predicate))),
            )?;
        }
        on_clock.into_iter().try_for_each(|it| self.filter_on_clock(&mut stream, it, input))?;
        Ok(stream)
    }

    pub fn keep(
        &mut self,
        stream: &mut Stream,
        predicate: &Expr,
        input: &DFSchema,
        label: Option<String>,
    ) -> Result<()> {
        if !stream.only_appends {
            check_stable(predicate, "on rows that change")?;
        }
        for branch in &mut stream.lineage.0 {
            let conditions = split_conjunction(predicate)
                .into_iter()
                .map(|it| branch.text(it, input))
                .collect_vec();
            branch.conditions.extend(conditions);
        }
        self.step(stream, Step::filter(compile(predicate, input, &self.props)?), label);
        Ok(())
    }

    pub fn union(&mut self, union: &Union) -> Result<Stream> {
        let mut inputs =
            union.inputs.iter().map(|it| self.lower(it)).collect::<Result<Vec<_>>>()?;
        let schema = nullable(union.schema.fields());
        for input in &mut inputs {
            if !input
                .schema
                .fields()
                .iter()
                .map(|it| it.data_type())
                .eq(schema.fields().iter().map(|it| it.data_type()))
            {
                self.select(input, &(0..input.width()).collect_vec(), &schema);
            }
        }
        let frontier = |column: usize| {
            inputs.iter().find(|it| it.frontiers[column].is_some())?;
            let all =
                inputs.iter().map(|it| it.frontiers[column].clone().or_else(|| self.until_end(it)));
            all.reduce(|a, b| Some(a?.meet(&b?)))?
        };
        let sources: Option<Vec<_>> = inputs.iter().map(|it| it.sources.clone()).collect();
        Ok(Stream {
            frontiers: (0..schema.fields().len()).map(frontier).collect(),
            tails: inputs.iter().flat_map(|it| it.tails.clone()).collect(),
            schema,
            only_appends: inputs.iter().all(|it| it.only_appends),
            keys: Vec::new(),
            is_placed: false,
            settled_by: None,
            lineage: Lineage(inputs.iter().flat_map(|it| it.lineage.0.clone()).collect()),
            sources: sources.map(|it| it.concat()),
        })
    }

    /// Keeps these columns, under the names of `schema`.
    pub fn select(&mut self, stream: &mut Stream, columns: &[usize], schema: &Schema) {
        let schema = nullable(schema.fields());
        let column = |it: &usize| {
            Arc::new(datafusion::physical_expr::expressions::Column::new("", *it)) as _
        };
        self.step(stream, Step::project(columns.iter().map(column).collect(), &schema), None);
        stream.rearrange(schema, &columns.iter().copied().map(Some).collect_vec());
    }

    /// Computes `exprs`, which know the stream's leading columns as `input`.
    pub fn project(
        &mut self,
        stream: &mut Stream,
        exprs: &[Expr],
        input: &DFSchema,
        label: Option<String>,
    ) -> Result<()> {
        let fields = exprs.iter().map(|it| Ok(it.to_field(input).map_err(planning)?.1));
        let schema = nullable(&fields.collect::<Result<Vec<_>>>()?);
        let values = exprs.iter().map(|it| compile(it, input, &self.props));
        self.step(stream, Step::project(values.collect::<Result<_>>()?, &schema), label);
        self.projected(stream, exprs, input, schema)
    }

    /// Notes that the stream's columns are now `exprs`.
    pub fn projected(
        &self,
        stream: &mut Stream,
        exprs: &[Expr],
        input: &DFSchema,
        schema: SchemaRef,
    ) -> Result<()> {
        for expr in exprs.iter().filter(|_| !stream.only_appends) {
            check_stable(expr, "on rows that change")?;
        }
        let frontiers = exprs.iter().map(|it| stream.frontier_of(it, input)).collect();
        let texts = stream
            .lineage
            .0
            .iter()
            .map(|branch| exprs.iter().map(|it| branch.text(it, input)).collect());
        let texts: Vec<Vec<String>> = texts.collect();
        stream
            .rearrange(schema, &exprs.iter().map(|it| trace::one_to_one(it, input)).collect_vec());
        stream.lineage.0.iter_mut().zip(texts).for_each(|(branch, texts)| branch.columns = texts);
        stream.frontiers = frontiers;
        Ok(())
    }

    /// Gives the column of each of `exprs`. Those that aren't one of `input` yet are added after it,
    /// and then all of `last`.
    pub fn extend(
        &mut self,
        stream: &mut Stream,
        exprs: &[Expr],
        last: &[Expr],
        input: &DFSchema,
    ) -> Result<Vec<usize>> {
        let mut all = input.columns().into_iter().map(Expr::Column).collect_vec();
        let column = |expr: &Expr| match expr.clone().unalias() {
            Expr::Column(it) if let Some(index) = input.maybe_index_of_column(&it) => index,
            computed => {
                all.push(computed);
                all.len() - 1
            }
        };
        let columns = exprs.iter().map(column).collect();
        all.extend_from_slice(last);
        if all.len() > input.fields().len() {
            self.project(stream, &all, input, None)?;
        }
        Ok(columns)
    }
}
