//! The connector, and a connection as a catalog of tables.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use freshet_core::connector::{Connection, Connector, Surroundings, TableRequest};
use freshet_core::database::{
    Audit, Database, Follow, GoesOn, Health, Outlook, Selection, Standing, Subscriber,
    Subscription, TableId,
};
use freshet_core::journal::Journal;
use freshet_core::options::{self, Options, schema_of};
use freshet_core::sink::Sink;
use freshet_core::source::Source;
use freshet_core::{Error, Result};
use schemars::Schema;
use serde_json::Value;

use crate::address::Address;
use crate::client::{Client, Purpose, Stop};
use crate::options::{ConnectionOptions, SlotOptions, TableOptions};
use crate::scan::Scan;
use crate::sink::TableSink;
use crate::{catalog, journal};

pub struct PostgresConnector;

impl Connector for PostgresConnector {
    fn kind(&self) -> &'static str {
        "postgres"
    }

    fn connection_options(&self) -> Schema {
        schema_of::<ConnectionOptions>()
    }

    fn table_options(&self) -> Schema {
        schema_of::<TableOptions>()
    }

    fn connect(&self, options: &Options, around: &Surroundings) -> Result<Arc<dyn Connection>> {
        let options: ConnectionOptions = options::parse(options)?;
        options.slot.check()?;
        if options.url.is_none() && options.user.is_none() {
            return Err(Error::invalid("missing option `user`").with_help("give it, or a `url`"));
        }
        Ok(Arc::new(Postgres { options: Arc::new(options), around: around.clone() }))
    }
}

#[derive(Clone)]
pub(crate) struct Postgres {
    options: Arc<ConnectionOptions>,
    around: Surroundings,
}

impl Postgres {
    pub fn address(&self) -> Result<Address> {
        Address::new(&self.options, &self.around)
    }

    pub fn slot_options(&self) -> &SlotOptions {
        &self.options.slot
    }

    pub fn runtime(&self) -> &tokio::runtime::Handle {
        &self.around.runtime
    }

    pub fn connect(&self) -> Result<Client> {
        Client::connect(&self.address()?, Purpose::Queries, &Stop::default())
    }

    pub fn with_client<T>(&self, work: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
        work(&mut self.connect()?)
    }
}

/// Reads the option `table`.
pub(crate) fn table_id(text: &str) -> Result<TableId> {
    let (mut parts, mut is_quoted) = (vec![String::new()], false);
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' if !is_quoted || characters.next_if_eq(&'"').is_none() => is_quoted = !is_quoted,
            '.' if !is_quoted => parts.push(String::new()),
            other => parts.last_mut().into_iter().for_each(|part| part.push(other)),
        }
    }
    match parts.as_slice() {
        _ if is_quoted || parts.iter().any(String::is_empty) => None,
        [name] => Some(TableId { schema: "public".into(), name: name.clone() }),
        [schema, name] => Some(TableId { schema: schema.clone(), name: name.clone() }),
        _ => None,
    }
    .ok_or_else(|| Error::invalid("option `table`: write it as 'schema.table'"))
}

impl Connection for Postgres {
    fn source(&self, table: &TableRequest) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(Scan::new(self, table)?))
    }

    fn test(&self) -> Result<String> {
        Ok(format!("signed in to Postgres {}", self.connect()?.version))
    }

    fn sink(&self, columns: SchemaRef, options: &Options) -> Result<Arc<dyn Sink>> {
        let TableOptions { table, .. } = options::parse(options)?;
        if let Some(key) = options.keys().find(|it| *it != "table") {
            return Err(Error::invalid(format!("option `{key}` is only for a table that is read")));
        }
        Ok(Arc::new(TableSink::new(self, table_id(&table)?, columns)?))
    }

    fn database(&self) -> Option<Arc<dyn Database>> {
        Some(Arc::new(self.clone()))
    }
}

impl Database for Postgres {
    fn tables(&self) -> Result<Vec<TableId>> {
        self.with_client(catalog::tables)
    }

    fn insert_sink(&self, table: &TableId, named: &[String]) -> Result<Arc<dyn Sink>> {
        Ok(Arc::new(TableSink::existing(self, table, named)?))
    }

    fn accepts(&self, selection: &Selection) -> Result<()> {
        journal::Wanted::new(selection).map(drop)
    }

    fn check(&self, subscription: &Subscription) -> Result<Outlook> {
        journal::check(self, subscription)
    }

    fn follow(&self, follow: Follow) -> Result<Box<dyn Journal>> {
        journal::follow(self, follow)
    }

    fn standings(&self, saved: &Value) -> Result<Vec<Standing>> {
        journal::standings(saved)
    }

    fn health(&self, saved: &Value) -> Result<Health> {
        journal::health(self, saved)
    }

    fn release(&self, subscriber: &Subscriber, saved: &Value) -> Result<()> {
        journal::release(self, subscriber, saved)
    }

    fn audit<'a>(
        &self,
        subscription: &Subscription,
        saved: &Value,
        goes_on: GoesOn<'a>,
    ) -> Result<Box<dyn Audit + 'a>> {
        journal::audit(self, subscription, saved, goes_on)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_dots_and_quotes() {
        let id = table_id(r#""a.b"."c""d""#).unwrap();
        assert_eq!((id.schema.as_str(), id.name.as_str()), ("a.b", "c\"d"));
        assert_eq!(table_id("orders").unwrap().to_string(), "public.orders");
        assert!(["a.b.c", "a.", "\"a"].iter().all(|it| table_id(it).is_err()));
    }
}
