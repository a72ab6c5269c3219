//! What a query reads, as far as its text tells.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Query, TableFactor, Visit, Visitor};

#[derive(Default)]
struct Named {
    tables: Vec<String>,
    /// Those after a `WITH`, in lower case.
    queries: HashSet<String>,
}

impl Visitor for Named {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let own = query.with.iter().flat_map(|it| &it.cte_tables);
        self.queries.extend(own.map(|it| it.alias.name.value.to_lowercase()));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, args: None, .. } = factor
            && let [only] = name.0.as_slice()
            && let Some(word) = only.as_ident()
        {
            match word.quote_style {
                None => self.tables.push(word.value.to_ascii_lowercase()),
                Some('\'') => {}
                Some(_) => self.tables.push(word.value.clone()),
            }
        }
        ControlFlow::Continue(())
    }
}

/// Each single word that names a table or a view, as often as it does. One that a `WITH` may hide is left out.
pub fn tables_named(query: &Query) -> Vec<String> {
    let mut named = Named::default();
    _ = query.visit(&mut named);
    let Named { mut tables, queries } = named;
    tables.retain(|it| !queries.contains(&it.to_lowercase()));
    tables
}
