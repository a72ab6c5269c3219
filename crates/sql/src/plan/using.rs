//! Joins by `USING` or `NATURAL`. Their key, named alone or by `*`, is the value of whichever side
//! has one. DataFusion takes one side's, also where that side is padded with NULLs.
//!
//! So the key is added as a column, before the sides' own. DataFusion then finds its name ambiguous,
//! and is told which is meant. Of the columns that a `USING` join in the plan so far compares, `*` gives
//! only the one whose table sorts first. So each side's column is hidden by a *note*: such a join, with
//! nothing, that compares it with the key. Notes are removed once the query is planned.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::common::{
    Column, DFSchema, DataFusionError, NullEquality, Result, SchemaError, TableReference,
};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::utils::expand_wildcard;
use datafusion::logical_expr::{
    Expr, Join, JoinConstraint, JoinType, LogicalPlan, LogicalPlanBuilder,
};
use datafusion::sql::sqlparser::ast::{
    self, Ident, ObjectName, Spanned, TableFactor, TableWithJoins, VisitMut, visit_expressions_mut,
};
use freshet_core::{Error, did_you_mean};
use itertools::Itertools;

use super::spelling;
use crate::error::{external, span};
use crate::parse::joins::{by_name, is_under_star};

/// The columns of each key so far, in their order.
#[derive(Debug, Default)]
pub(super) struct Keys(Mutex<HashSet<Vec<Column>>>);

impl Keys {
    /// The column that `name` means on one `side` of a join.
    fn column(&self, name: &str, schema: &DFSchema, side: &str) -> Result<Column, Error> {
        let names = names(schema);
        let Some(found) = spelling::position(name, names.iter()) else {
            let error =
                Error::invalid(format!("the {side} side of the join has no column `{name}`"));
            return Err(error.or_help(did_you_mean(name, names)));
        };
        let mut alike = schema.columns_with_unqualified_name(names[found]);
        if alike.len() > 1 && !self.0.lock().is_ok_and(|it| it.contains(&alike)) {
            let message = format!("the {side} side of the join has several columns `{name}`");
            return Err(Error::invalid(message).with_help("say which is meant, with ON"));
        }
        Ok(alike.remove(0))
    }

    /// If `error` finds the name of a key ambiguous, writes the key's first column in its place.
    pub fn qualify(&self, node: &mut impl VisitMut, error: &DataFusionError) -> bool {
        let is_ambiguous = matches!(error.find_root(), DataFusionError::SchemaError(it, _)
            if matches!(**it, SchemaError::AmbiguousReference { .. }));
        let (Some(told), Ok(keys)) = (error.diagnostic().filter(|_| is_ambiguous), self.0.lock())
        else {
            return false;
        };
        let is_meant = |key: &&Vec<Column>| {
            let named = told.notes.iter().map(|it| it.message.strip_prefix("possible column "));
            named.map(|it| it.unwrap_or_default()).eq(key.iter().map(Column::flat_name))
        };
        let Some((key, place)) = keys.iter().find(is_meant).zip(told.span) else { return false };
        let Some(table) = &key[0].relation else { return false };
        let rewrite = |expr: &mut ast::Expr| match expr {
            ast::Expr::Identifier(word)
                if (word.span.start.line, word.span.start.column)
                    == (place.start.line, place.start.column) =>
            {
                let parts = table.to_vec().into_iter().chain([key[0].name.clone()]);
                let parts = parts.map(|it| Ident::with_quote_and_span('"', word.span, it));
                *expr = ast::Expr::CompoundIdentifier(parts.collect());
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        };
        visit_expressions_mut(node, rewrite).is_break()
    }
}

/// `from`, whose last join is by name.
pub(super) fn join(
    mut from: TableWithJoins,
    known: &Keys,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let last = from.joins.pop();
    let Some((last, (kind, constraint))) = last.as_ref().and_then(|it| Some((it, by_name(it)?)))
    else {
        return Err(external(Error::internal("this is no join by name")));
    };
    let left = TableFactor::NestedJoin { table_with_joins: Box::new(from), alias: None };
    let (left, right) = (context.plan(left)?, context.plan(last.relation.clone())?);
    let pair = |name: &str| {
        Ok([
            known.column(name, left.schema(), "left")?,
            known.column(name, right.schema(), "right")?,
        ])
    };
    let keys: Vec<[Column; 2]> = match constraint {
        ast::JoinConstraint::Using(names) => {
            let key = |name: &ObjectName| {
                let found = match &name.0[..] {
                    [only] if let Some(word) = only.as_ident() => {
                        pair(&context.normalize_ident(word.clone()))
                    }
                    _ => Err(Error::invalid("USING takes the names of columns, without a table")),
                };
                found.map_err(|it| external(it.at(span(name.span()))))
            };
            names.iter().map(key).try_collect()?
        }
        _ => {
            let shared = names(right.schema()).into_iter();
            let shared =
                shared.filter(|it| spelling::position(it, names(left.schema()).iter()).is_some());
            shared.map(pair).try_collect().map_err(external)?
        }
    };
    let keys = keys.into_iter().unique().collect_vec();
    let equal = |[left, right]: &[Column; 2]| Expr::from(left.clone()).eq(right.clone().into());
    let mut plan = LogicalPlanBuilder::from(left).join_on(right, kind, keys.iter().map(equal))?;
    for key in keys {
        let name = key[0].name.clone();
        plan = merge(plan, kind, key, is_under_star(last))?;
        if let Ok(mut known) = known.0.lock() {
            known.insert(plan.schema().columns_with_unqualified_name(&name));
        }
    }
    plan.build()
}

fn names(schema: &DFSchema) -> Vec<&str> {
    schema.fields().iter().map(|it| it.name().as_str()).unique().collect()
}

/// Makes one key of `left` and `right`.
fn merge(
    plan: LogicalPlanBuilder,
    kind: JoinType,
    [left, right]: [Column; 2],
    is_under_star: bool,
) -> Result<LogicalPlanBuilder> {
    let value = match kind {
        JoinType::Right => right.into(),
        JoinType::Full => coalesce(vec![left.clone().into(), right.into()]),
        _ if is_under_star => left.clone().into(),
        // The left's own column will do, and then `GROUP BY key` is also `GROUP BY left.key`.
        _ => return Ok(plan),
    };
    // A key from an earlier join gives way.
    let is_key = |it: &Column| it.relation.as_ref().is_some_and(|it| it.table().starts_with('('));
    let mut own = plan.schema().columns_with_unqualified_name(&left.name);
    own.retain(|it| !is_key(it));
    let tables = own.iter().filter_map(|it| it.relation.as_ref()).map(|it| it.table());
    let table = TableReference::bare(format!("({})", tables.format(", ")));
    let key = Column::new(Some(table), &left.name);
    let value = value.alias_qualified(key.relation.clone(), &key.name);
    let columns = plan.schema().columns().into_iter().flat_map(|it| match it == left {
        true if is_key(&it) => vec![value.clone()],
        true => vec![value.clone(), it.into()],
        false => vec![it.into()],
    });
    let plan = plan.project(columns.collect_vec())?.build()?;
    own.into_iter().try_fold(plan, |plan, it| note(plan, &key, it)).map(Into::into)
}

fn note(plan: LogicalPlan, key: &Column, hidden: Column) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Join(Join {
        schema: plan.schema().clone(),
        left: Arc::new(plan),
        right: Arc::new(LogicalPlanBuilder::empty(true).build()?),
        on: vec![(key.clone().into(), hidden.into())],
        filter: None,
        join_type: JoinType::Inner,
        join_constraint: JoinConstraint::Using,
        null_equality: NullEquality::NullEqualsNothing,
        null_aware: false,
    }))
}

/// Joins that are given a name of their own have each key once.
pub(super) fn as_star(plan: LogicalPlan) -> Result<LogicalPlan> {
    let columns = expand_wildcard(plan.schema(), &plan, None)?;
    LogicalPlanBuilder::from(plan).project(columns)?.build()
}

pub(super) fn remove_notes(plan: LogicalPlan) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|plan| match plan {
        LogicalPlan::Join(it)
            if it.join_constraint == JoinConstraint::Using
                && it.right.schema().fields().is_empty() =>
        {
            Ok(Transformed::yes(Arc::unwrap_or_clone(it.left)))
        }
        other => Ok(Transformed::no(other)),
    })
    .data()
}
