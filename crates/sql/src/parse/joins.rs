//! Puts each join that Freshet plans itself in parentheses with all that is to its left, so that the
//! planner is asked about it as one relation.

use std::ops::ControlFlow;

use datafusion::logical_expr::JoinType;
use datafusion::sql::sqlparser::ast::{
    Join, JoinConstraint, JoinOperator, Query, Select, SelectItem, TableFactor, TableWithJoins,
    VisitMut, VisitorMut,
};

pub(crate) fn is_asof(join: &Join) -> bool {
    matches!(join.join_operator, JoinOperator::AsOf { .. })
}

/// The kind and the condition of a join by `USING` or `NATURAL` that gives both sides' columns.
pub(crate) fn by_name(join: &Join) -> Option<(JoinType, &JoinConstraint)> {
    let (kind, constraint) = match &join.join_operator {
        JoinOperator::Join(it) | JoinOperator::Inner(it) => (JoinType::Inner, it),
        JoinOperator::Left(it) | JoinOperator::LeftOuter(it) => (JoinType::Left, it),
        JoinOperator::Right(it) | JoinOperator::RightOuter(it) => (JoinType::Right, it),
        JoinOperator::FullOuter(it) => (JoinType::Full, it),
        _ => return None,
    };
    let is_lateral = matches!(
        join.relation,
        TableFactor::Derived { lateral: true, .. }
            | TableFactor::Function { lateral: true, .. }
            | TableFactor::UNNEST { .. }
    );
    let is_by_name = matches!(constraint, JoinConstraint::Using(_) | JoinConstraint::Natural);
    (is_by_name && !is_lateral).then_some((kind, constraint))
}

/// Whether the join's `SELECT` has a `*`. That is noted in a flag which means nothing here otherwise.
pub(crate) fn is_under_star(join: &Join) -> bool {
    join.global
}

pub(super) fn nest(query: &mut Query) {
    let _ = query.visit(&mut Nest);
}

struct Nest;

impl Nest {
    fn joins(from: &mut TableWithJoins, has_star: bool) {
        let within = |factor: &mut TableFactor| {
            if let TableFactor::NestedJoin { table_with_joins, alias } = factor {
                Self::joins(table_with_joins, has_star || alias.is_some());
            }
        };
        within(&mut from.relation);
        for mut join in std::mem::take(&mut from.joins) {
            within(&mut join.relation);
            let ends_group = is_asof(&join) || by_name(&join).is_some();
            from.joins.push(Join { global: has_star && ends_group, ..join });
            if ends_group {
                let joins = std::mem::take(&mut from.joins);
                let group = Box::new(TableWithJoins { relation: from.relation.clone(), joins });
                from.relation = TableFactor::NestedJoin { table_with_joins: group, alias: None };
            }
        }
    }
}

impl VisitorMut for Nest {
    type Break = ();

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let has_star = select.projection.iter().any(|it| matches!(it, SelectItem::Wildcard(_)));
        select.from.iter_mut().for_each(|it| Self::joins(it, has_star));
        ControlFlow::Continue(())
    }
}
