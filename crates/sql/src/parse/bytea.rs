//! `'\x00ff'::BYTEA` is two bytes, as in Postgres. DataFusion would take the six characters.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{DataType, Expr, Query, Value, visit_expressions_mut};

pub(super) fn respell_hex(query: &mut Query) {
    _ = visit_expressions_mut(query, |expr| {
        if let Expr::Cast { expr, data_type: DataType::Bytea, .. } = expr
            && let Expr::Value(literal) = expr.as_mut()
            && let Value::SingleQuotedString(text) = &literal.value
            && let Some(digits) = text.strip_prefix("\\x")
        {
            literal.value = Value::HexStringLiteral(digits.into());
        }
        ControlFlow::<()>::Continue(())
    });
}
