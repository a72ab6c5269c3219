//! Takes out of a query whatever reads a table of `pg_catalog` that never has a row.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::*;

use super::own_name;

const VACANT: &str = "pg_am pg_attrdef pg_collation pg_constraint pg_depend pg_description pg_enum pg_event_trigger
    pg_extension pg_foreign_server pg_foreign_table pg_index pg_indexes pg_inherits pg_matviews pg_opclass pg_partitioned_table
    pg_policy pg_proc pg_publication pg_publication_namespace pg_publication_rel pg_range pg_rewrite pg_sequence pg_sequences
    pg_shdescription pg_statistic_ext pg_tablespace pg_trigger";

/// Those that a query's body is made of.
pub fn selects(body: &mut SetExpr) -> Vec<&mut Select> {
    match body {
        SetExpr::Select(select) => vec![select],
        SetExpr::SetOperation { left, right, .. } => {
            selects(left).into_iter().chain(selects(right)).collect()
        }
        _ => Vec::new(),
    }
}

fn is_vacant(table: &TableFactor) -> bool {
    match table {
        TableFactor::Table { name, .. } => {
            own_name(name).is_some_and(|name| VACANT.split_whitespace().any(|it| it == name))
        }
        TableFactor::Derived { subquery, .. } => gives_no_row(&subquery.body),
        TableFactor::NestedJoin { table_with_joins, .. } => joins_no_row(table_with_joins),
        _ => false,
    }
}

fn is_left(join: &Join) -> bool {
    matches!(join.join_operator, JoinOperator::Left(_) | JoinOperator::LeftOuter(_))
}

fn joins_no_row(from: &TableWithJoins) -> bool {
    from.joins.iter().fold(is_vacant(&from.relation), |so_far, join| match join.join_operator {
        _ if is_left(join) => so_far,
        JoinOperator::Right(_) | JoinOperator::RightOuter(_) => is_vacant(&join.relation),
        JoinOperator::FullOuter(_) => so_far && is_vacant(&join.relation),
        _ => so_far || is_vacant(&join.relation),
    })
}

fn reads_no_row(select: &Select) -> bool {
    select.from.iter().any(joins_no_row)
}

fn is_count(item: &SelectItem) -> bool {
    matches!(item, SelectItem::UnnamedExpr(Expr::Function(it)) | SelectItem::ExprWithAlias { expr: Expr::Function(it), .. }
        if own_name(&it.name).is_some_and(|it| it == "count"))
}

/// Of nothing, there is still a count.
fn counts(select: &Select) -> bool {
    matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty())
        && select.projection.iter().any(is_count)
}

fn gives_no_row(body: &SetExpr) -> bool {
    match body {
        SetExpr::Select(select) => reads_no_row(select) && !counts(select),
        SetExpr::SetOperation { left, right, .. } => gives_no_row(left) && gives_no_row(right),
        SetExpr::Query(query) => gives_no_row(&query.body),
        _ => false,
    }
}

pub fn fold_subquery(expr: &mut Expr) {
    let value = match expr {
        Expr::Subquery(it) if gives_no_row(&it.body) => Value::Null,
        Expr::Function(Function { args: FunctionArguments::Subquery(it), .. })
            if gives_no_row(&it.body) =>
        {
            Value::Null
        }
        Expr::Exists { subquery, negated } | Expr::InSubquery { subquery, negated, .. }
            if gives_no_row(&subquery.body) =>
        {
            Value::Boolean(*negated)
        }
        _ => return,
    };
    *expr = Expr::value(value);
}

pub fn take_out(query: &mut Query) {
    if gives_no_row(&query.body) {
        query.order_by = None;
    }
    let mut gone = Vec::new();
    for select in selects(&mut query.body) {
        if reads_no_row(select) {
            empty(select);
        }
        let joins = select
            .from
            .iter_mut()
            .flat_map(|it| it.joins.extract_if(.., |it| is_left(it) && is_vacant(&it.relation)));
        gone.extend(joins.filter_map(|it| match it.relation {
            TableFactor::Table { alias: Some(alias), .. }
            | TableFactor::Derived { alias: Some(alias), .. } => Some(alias.name.value),
            TableFactor::Table { name, .. } => own_name(&name),
            _ => None,
        }));
    }
    // A left join with nothing gives NULLs.
    let is_gone = |it: &Expr| matches!(it, Expr::CompoundIdentifier(names) if matches!(names.as_slice(), [.., table, _] if gone.contains(&table.value)));
    for item in selects(&mut query.body).into_iter().flat_map(|it| &mut it.projection) {
        if let SelectItem::UnnamedExpr(expr) = item
            && is_gone(expr)
        {
            *item = SelectItem::ExprWithAlias {
                alias: Ident::with_quote('"', super::column_name(expr)),
                expr: expr.clone(),
            };
        }
    }
    _ = visit_expressions_mut(query, |expr| {
        if is_gone(expr) {
            *expr = Expr::value(Value::Null);
        }
        ControlFlow::<()>::Continue(())
    });
}

/// Keeps only its columns' names.
fn empty(select: &mut Select) {
    let has_row = Expr::value(Value::Boolean(counts(select)));
    for item in &mut select.projection {
        let value = Expr::value(if is_count(item) {
            Value::Number("0".into(), false)
        } else {
            Value::Null
        });
        let alias = match item {
            SelectItem::UnnamedExpr(expr) => Ident::with_quote('"', super::column_name(expr)),
            SelectItem::ExprWithAlias { alias, .. } => alias.clone(),
            _ => Ident::new("oid"),
        };
        *item = SelectItem::ExprWithAlias { expr: value, alias };
    }
    (select.from, select.distinct, select.having) = (Vec::new(), None, None);
    (select.selection, select.group_by) =
        (Some(has_row), GroupByExpr::Expressions(Vec::new(), Vec::new()));
}
