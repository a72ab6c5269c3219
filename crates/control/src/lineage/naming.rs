//! A dataset is named by where its rows are, and not by what a script calls it, so that its writers and readers meet.

use std::sync::Arc;

use datafusion::logical_expr::TableSource;
use freshet_lake::{PUBLIC, TableName};
use freshet_sql::Relation;
use freshet_sql::parse::CreateTable;

use crate::scope::{Scope, stream_of};

/// The options that say which of a connection's places a table is. None holds a credential.
const PLACES: [&str; 10] = [
    "path",
    "table",
    "topic",
    "topic_pattern",
    "subject",
    "channel",
    "stream",
    "index",
    "nodes",
    "key_prefix",
];

impl Scope<'_> {
    pub fn dataset(&self, table: &CreateTable) -> String {
        if let Some(stream) = stream_of(table) {
            return TableName::new(PUBLIC, &stream).to_string();
        }
        let (connection, options) =
            (self.connection_name(table).unwrap_or_default(), &table.with.options);
        let text = |it: &serde_json::Value| match it.as_array() {
            Some(all) => itertools::join(all.iter().filter_map(|it| it.as_str()), ","),
            None => it.as_str().map_or(it.to_string(), String::from),
        };
        let Some(place) = PLACES.iter().find_map(|it| options.get(*it)).map(text) else {
            return connection;
        };
        let is_database = || self.connection(&connection).is_ok_and(|it| it.database().is_some());
        match self.catalog_named(&connection) {
            Some(catalog) => TableName::parse(&place).within(&catalog).to_string(),
            None if options.contains_key("table") && is_database() => {
                // As Postgres reads a name: folded, unless it is quoted.
                let parts = place
                    .split('"')
                    .enumerate()
                    .map(|it| if it.0 % 2 == 0 { it.1.to_lowercase() } else { it.1.into() });
                let name = String::from_iter(parts);
                format!("{connection}.{}{name}", if name.contains('.') { "" } else { "public." })
            }
            // A query may have a token.
            None if self.named(&connection).is_some_and(|it| it.1 == "http") => {
                in_connection(&connection, place.split('?').next().unwrap_or_default())
            }
            None => in_connection(&connection, &place),
        }
    }

    /// Takes note of the dataset that a table was bound to.
    pub fn of_dataset(&self, dataset: String, table: Arc<dyn TableSource>) -> Relation {
        self.origins.borrow_mut().push((table.clone(), dataset));
        Relation::Table(table)
    }
}

pub(crate) fn in_connection(connection: &str, place: &str) -> String {
    format!("{connection}:{}", place.trim_start_matches("./"))
}
