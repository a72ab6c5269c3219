//! Expressions as text. DataFusion's own has its names for constants, such as `Int64(1)`.

use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::Expr;
use freshet_sql::Planner;

/// For `explain` and for messages.
pub(super) fn shown(expr: &Expr) -> String {
    let plain = expr.clone().transform_up(|expr| {
        Ok(match expr {
            Expr::Literal(value, _) => verbatim(constant(&value)),
            other => Transformed::no(other),
        })
    });
    plain.as_ref().map_or(expr, |it| &it.data).human_display().to_string()
}

/// For comparing: without aliases, and with the types and the parentheses that `shown` leaves out.
pub(super) fn spell(expr: Expr) -> String {
    let plain = expr.clone().transform_up(|expr| {
        Ok(match expr {
            Expr::Alias(alias) => Transformed::yes(*alias.expr),
            Expr::BinaryExpr(it) => verbatim(format!("({it})")),
            call if let Some(digest) = freshet_sql::digest_of(&call) => {
                verbatim(format!("{call} as of {digest}"))
            }
            Expr::Literal(value, _) => verbatim(match value.data_type() {
                DataType::Int64 | DataType::Utf8 if !value.is_null() => constant(&value),
                other => format!("{}::{}", constant(&value), Planner::type_name(&other)),
            }),
            other => Transformed::no(other),
        })
    });
    plain.map_or(expr, |it| it.data).to_string()
}

fn verbatim(text: String) -> Transformed<Expr> {
    Transformed::yes(Expr::Column(Column::new_unqualified(text)))
}

fn constant(value: &ScalarValue) -> String {
    let text = value.to_array().ok().and_then(|it| array_value_to_string(&it, 0).ok());
    match (text, value.data_type()) {
        _ if value.is_null() => "NULL".to_owned(),
        (Some(text), kind) if kind.is_numeric() || kind == DataType::Boolean => text,
        (Some(text), kind) if !kind.is_nested() => format!("'{}'", text.replace('\'', "''")),
        _ => format!("{value:?}"),
    }
}
