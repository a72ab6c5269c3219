//! The `VALUES` of an `INSERT`.

use datafusion::sql::sqlparser::ast::{Expr, Query, SetExpr, Value, ValueWithSpan};

/// DataFusion would turn a quoted value among numbers into one of their type, and lose digits. With the
/// numbers quoted too, each goes straight to the type of the table's column.
pub(super) fn spare_quoted(query: &mut Query) {
    let SetExpr::Values(values) = &mut *query.body else { return };
    let is_at_risk = |cell: &Expr| match cell {
        Expr::Value(ValueWithSpan { value: Value::SingleQuotedString(text), .. }) => {
            !text.parse::<i32>().is_ok_and(|it| it.to_string() == *text)
        }
        _ => false,
    };
    for column in 0..values.rows.first().map_or(0, |it| it.content.len()) {
        if !values.rows.iter().filter_map(|it| it.content.get(column)).any(is_at_risk) {
            continue;
        }
        for cell in values.rows.iter_mut().filter_map(|it| it.content.get_mut(column)) {
            let text = cell.to_string();
            if text.parse::<f64>().is_ok() {
                *cell = Expr::value(Value::SingleQuotedString(text));
            }
        }
    }
}
