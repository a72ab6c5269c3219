//! Names and values as they are written into statements.

use freshet_core::database::TableId;
use itertools::Itertools;
pub(crate) use postgres_protocol::escape::{
    escape_identifier as identifier, escape_literal as literal,
};

pub(crate) fn table(table: &TableId) -> String {
    format!("{}.{}", identifier(&table.schema), identifier(&table.name))
}

pub(crate) fn identifiers<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    names.into_iter().map(|it| identifier(it.as_ref())).join(", ")
}

pub(crate) fn oids(oids: impl IntoIterator<Item = u32>) -> String {
    format!("'{{{}}}'::oid[]", oids.into_iter().join(","))
}

/// A condition that someone wrote, which may end in a comment.
pub(crate) fn enclosed(condition: &str) -> String {
    format!("({condition}\n)")
}
