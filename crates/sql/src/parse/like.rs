//! `LIKE … ESCAPE`. DataFusion knows only the backslash, so the pattern is respelled with that.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Query, visit_expressions_mut};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

/// Stands for the pattern in the respelling.
const PATTERN: &str = "pattern";

pub(super) fn respell_escapes(query: &mut Query) {
    _ = visit_expressions_mut(query, |expr| {
        if let Expr::Like { pattern, escape_char, .. } | Expr::ILike { pattern, escape_char, .. } =
            expr
            && let Some(escape) = escape_char.clone().and_then(|it| it.into_string())
            && let Some(respelled) = respelled(pattern, &escape)
        {
            (**pattern, *escape_char) = (respelled, None);
        }
        ControlFlow::<()>::Continue(())
    });
}

/// What is escaped, and each backslash, gets a backslash.
fn respelled(pattern: &Expr, escape: &str) -> Option<Expr> {
    let escape = escape.parse::<char>().ok().filter(|it| *it != '\\')?;
    let sql = format!(
        r"regexp_replace({PATTERN}, '(?s)\x{{{:x}}}(.)|(\\)', '\${{1}}${{2}}', 'g')",
        u32::from(escape)
    );
    let mut call = Parser::new(&GenericDialect).try_with_sql(&sql).ok()?.parse_expr().ok()?;
    _ = visit_expressions_mut(&mut call, |expr| {
        if matches!(expr, Expr::Identifier(it) if it.value == PATTERN) {
            *expr = pattern.clone();
        }
        ControlFlow::<()>::Continue(())
    });
    Some(call)
}
