//! Declares and drops connections, tables and views. Each is checked before it is kept.

use std::sync::Arc;

use freshet_core::{Error, Result};
use freshet_meta::Definition;
use freshet_sql::Relations;
use freshet_sql::error::not_built;
use freshet_sql::parse::{CreateTable, IfExists, Located, Name, ObjectKind, Statement};

use super::{Declared, Scope, lake_name, space};

impl Scope<'_> {
    /// Keeps a declaration that is neither a lake table nor a write.
    pub fn declare(&mut self, located: &Located) -> Result<()> {
        let (name, span, if_exists) = match &located.statement {
            Statement::CreateConnection(it) => (it.name.text.as_str(), it.name.span, it.if_exists),
            Statement::CreateView(it) => (it.name.text.as_str(), it.name.span, it.if_exists),
            Statement::CreateTable(it) => (connected_name(it)?, it.name.span, it.if_exists),
            _ => return Err(Error::internal("this statement declares nothing")),
        };
        let new = Declared { located: located.clone(), is_stored: false };
        let (kind, key) = (new.kind(), (space(new.kind()), name.to_owned()));
        if kind == ObjectKind::Connection && self.is_built_in(name) {
            return Err(Error::invalid(format!("the connection {name} is built in")).at(span));
        }
        match self.declared.get(&key) {
            Some(_) if if_exists == IfExists::Keep => return Ok(()),
            // A script may hide a stored object, for its own length.
            Some(old) if old.is_stored && !self.is_lasting => {}
            Some(old) if old.located.fingerprint == located.fingerprint => return Ok(()),
            Some(old) if if_exists == IfExists::Refuse || old.kind() != kind => {
                let error = Error::invalid(format!(
                    "the {} {name} exists, and is declared otherwise",
                    old.kind()
                ));
                return Err(error
                    .with_help("drop it first, or write `CREATE OR REPLACE`")
                    .at(span));
            }
            _ => {}
        }
        self.sources.get_mut().remove(name);
        let old = self.declared.insert(key.clone(), new);
        let kept = self.check(&key).and_then(|()| {
            let definition =
                Definition { kind: key.0.into(), name: name.into(), sql: located.text.clone() };
            if self.is_lasting {
                self.freshet.wait(self.freshet.meta.define(&definition))
            } else {
                Ok(())
            }
        });
        if kept.is_err() {
            self.declared.remove(&key);
            self.declared.extend(old.map(|old| (key, old)));
        }
        kept
    }

    fn check(&self, key: &(&'static str, String)) -> Result<()> {
        let (name, declared) = (&key.1, &self.declared[key]);
        let checked = match &declared.located.statement {
            Statement::CreateConnection(it) => {
                self.connect(&it.kind.text, &it.with.options).map(drop)
            }
            Statement::CreateTable(it) if self.is_outlet(it) => {
                let (connection, options) = self.connection_of(it)?;
                let columns = self.freshet.planner.stored_columns(it)?;
                connection.sink(Arc::new(columns), &options).map(drop)
            }
            // One that is to be written needn't exist yet.
            Statement::CreateTable(it) if self.is_written_first(it) => Ok(()),
            _ => self.find(&Name { parts: vec![name.clone()], span: None }).map(drop),
        };
        checked.map_err(|error| declared.locate(name, error))
    }

    fn is_written_first(&self, table: &CreateTable) -> bool {
        let Ok((connection, options)) = self.connection_of(table) else { return false };
        let columns = self.freshet.planner.stored_columns(table).map(Arc::new);
        connection.database().is_some()
            && columns.and_then(|it| connection.sink(it, &options)).is_ok()
    }

    pub fn drop(&mut self, kind: ObjectKind, name: &Name, if_exists: bool) -> Result<()> {
        let freshet = self.freshet;
        let was_there = match self.get(kind, name) {
            Some(declared) if declared.kind() != kind => {
                return Err(
                    Error::invalid(format!("{name} is a {}", declared.kind())).at(name.span)
                );
            }
            Some(declared) => {
                self.refuse_if_used(kind, name)?;
                if declared.is_stored || self.is_lasting {
                    freshet.wait(freshet.meta.undefine(space(kind), &name.to_string()))?;
                }
                self.declared.remove(&(space(kind), name.to_string())).is_some()
            }
            None if self.in_database(name)?.is_some() => {
                return Err(not_built("dropping a database's table").at(name.span));
            }
            None if kind == ObjectKind::Table => {
                freshet.wait(freshet.lake.drop_table(&lake_name(name)?))?
            }
            None => false,
        };
        if was_there || if_exists {
            return Ok(());
        }
        Err(Error::invalid(format!("no {kind} is declared as `{name}`")).at(name.span))
    }

    fn refuse_if_used(&self, kind: ObjectKind, name: &Name) -> Result<()> {
        let uses = |declared: &Declared| {
            let Statement::CreateTable(table) = &declared.located.statement else { return false };
            let connection = table.with.options.get("connection").and_then(|it| it.as_str());
            connection.is_some_and(|it| it.eq_ignore_ascii_case(&name.to_string()))
        };
        match self.all().find(|(_, it)| kind == ObjectKind::Connection && uses(it)) {
            Some((table, _)) => {
                Err(Error::invalid(format!("the table {table} uses this connection")).at(name.span))
            }
            None => Ok(()),
        }
    }
}

/// The name of a table that lies behind a connection.
pub(crate) fn connected_name(table: &CreateTable) -> Result<&str> {
    if let Some(partition) = table.partitioned_by.first() {
        return Err(Error::invalid("only a lake table is partitioned").at(partition.column.span));
    }
    table.name.bare().ok_or_else(|| {
        Error::invalid("a table with a connection or a path has a name of one word")
            .with_help("a lake table takes neither: fill it with `AS SELECT`")
            .at(table.name.span)
    })
}
