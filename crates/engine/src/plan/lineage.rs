//! Says what a stream's rows are, in terms of sources and states alone. Aliases, views and the layout
//! of the SQL leave no trace in it, so it is what a saved state is compared by after an edit.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::Expr;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use super::spelling::spell;

/// Views on views could double a text each time.
const MAX_TEXT: usize = 400;

/// One branch for each input of a `UNION ALL`.
#[derive(Clone)]
pub(super) struct Lineage(pub Vec<Branch>);

#[derive(Clone)]
pub(super) struct Branch {
    /// The name of a state.
    origin: String,
    pub columns: Vec<String>,
    pub conditions: Vec<String>,
}

impl Lineage {
    pub fn new(origin: &str, columns: Vec<String>) -> Self {
        Self(vec![Branch { origin: origin.to_owned(), columns, conditions: Vec::new() }])
    }

    /// Of an operator's output, whose columns its own meaning explains.
    pub fn of_state(name: &str, width: usize) -> Self {
        Self::new(name, (1..=width).map(|nth| format!("column {nth}")).collect())
    }

    /// A line for each branch, in the form that recovery reads.
    pub fn meaning(&self, what: impl Fn(&Branch) -> String) -> String {
        let line = |branch: &Branch| {
            let conditions = branch.conditions.iter().sorted().map(|it| format!(", where {it}"));
            freshet_state::recovery::line(
                &branch.origin,
                &(what(branch) + &conditions.format("").to_string()),
            )
        };
        self.0.iter().map(line).join("\n")
    }
}

impl Branch {
    pub fn text(&self, expr: &Expr, schema: &DFSchema) -> String {
        let named = expr.clone().transform_up(|expr| {
            Ok(match expr {
                Expr::Column(column) if let Some(index) = schema.maybe_index_of_column(&column) => {
                    Transformed::yes(Expr::Column(Column::new_unqualified(&self.columns[index])))
                }
                other => Transformed::no(other),
            })
        });
        let text = spell(named.map_or_else(|_| expr.clone(), |it| it.data));
        let text = text.replace("count(1)", "count(*)");
        match text.len() > MAX_TEXT {
            true => format!(
                "{}… ({:016x})",
                &text[..text.floor_char_boundary(80)],
                xxh3_64(text.as_bytes())
            ),
            false => text,
        }
    }

    pub fn list(&self, columns: impl IntoIterator<Item = usize>) -> String {
        format!("[{}]", columns.into_iter().map(|it| &self.columns[it]).format(", "))
    }
}
