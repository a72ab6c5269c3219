//! A lake table in a statement: as it is, as it was, by its metadata, or as the one that is changed.

use std::cell::Cell;

use datafusion::datasource::provider_as_source;
use freshet_access::Privilege;
use freshet_core::options::Options;
use freshet_core::{Cause, Error, Result, did_you_mean};
use freshet_lake::{Alteration, ColumnChange, Lake, Table, TableName};
use freshet_sql::error::not_built;
use freshet_sql::parse::{AsOf, LakeAlteration, Name, ObjectKind, Word};
use freshet_sql::{Planner, Relation};

use super::{LAKE, PUBLIC, Scope, declared_object, table_object, undeclared};
use crate::target::{partitions, sort_terms, writable};
use crate::{moment, pipeline, system, usage};

/// The table that the statement at hand changes.
pub(super) struct Modified {
    table: Table,
    /// Whether a query has named it too, as it is now.
    is_read: Cell<bool>,
}

pub(crate) fn reads_own(table: &TableName) -> Error {
    Error::invalid(format!("a pipeline can't read {table}, which it writes"))
        .with_help("make its query a view, and read that")
}

impl Scope<'_> {
    pub fn lake_name(&self, name: &Name) -> Result<TableName> {
        Ok(match name.parts.as_slice() {
            [table] => TableName::new(PUBLIC, table),
            [catalog, _] if catalog == LAKE => {
                let error = Error::invalid(format!("`{name}` lacks a namespace"));
                return Err(error.with_help("write `lake.namespace.table`").at(name.span));
            }
            [namespace, table] => TableName::new(namespace, table),
            [catalog, namespace, table] if let Some(catalog) = self.catalog_named(catalog) => {
                TableName::new(namespace, table).within(&catalog)
            }
            _ => {
                return Err(Error::invalid(format!("`{name}` is in no catalog"))
                    .with_help("write `lake.namespace.table`, or `connection.schema.table` for another catalog's or a database's")
                    .at(name.span));
            }
        })
    }

    /// The same, with its catalog.
    pub fn lake_of(&self, name: &Name) -> Result<(Lake, TableName)> {
        let name = self.lake_name(name)?;
        Ok((self.catalog(&name.catalog)?, name))
    }

    /// The lake table of this name, or an error that suggests what was meant.
    pub fn lake_table(&self, name: &Name) -> Result<Table> {
        let (freshet, (lake, lake_name)) = (self.freshet, self.lake_of(name)?);
        if let Some(table) = freshet.wait(lake.table(&lake_name))? {
            return Ok(table);
        }
        if self.to_write.contains(&lake_name.to_string()) {
            return Err(reads_own(&lake_name).at(name.span));
        }
        let typed = name.to_string();
        let (actor, mut in_lake) = (self.actor(), freshet.wait(lake.probe()).unwrap_or_default());
        in_lake.retain(|it| actor.sees(&table_object(it)));
        let same = in_lake
            .iter()
            .find(|it| it.name == lake_name.name)
            .map(|it| format!("did you mean `{it}`?"));
        let declared = self
            .all()
            .filter(|(name, it)| it.is_relation() && actor.sees(&declared_object(name)))
            .map(|(name, _)| name.to_owned());
        let file = self.around.working_dir.join(&typed);
        let help = match actor.is_admin()
            && self.around.confinement.check(&file).is_ok()
            && file.is_file()
        {
            true => Some(format!("to read the file, put its path in single quotes: '{typed}'")),
            false => same.or_else(|| {
                let in_public =
                    in_lake.iter().filter(|it| it.namespace == PUBLIC).map(|it| it.name.clone());
                did_you_mean(
                    &typed,
                    declared.chain(in_public).chain(in_lake.iter().map(TableName::to_string)),
                )
            }),
        };
        let error = Error::invalid(format!("there is no table `{typed}`")).because(Cause::Missing);
        Err(error.or_help(help).at(name.span))
    }

    /// A table as a pipeline reads it, by its name alone.
    fn as_source(&self, table: Table, as_of: Option<&AsOf>) -> Result<Relation> {
        let (name, mut key) = (table.name().clone(), table.name().to_string());
        let mut options = Options::from_iter([
            ("connection".into(), name.catalog.clone().into()),
            ("table".into(), name.as_option().into()),
        ]);
        if let Some(own @ (AsOf::Version(written) | AsOf::Time(written))) = as_of {
            let snapshot = self.as_of(table, Some(own))?.metadata().current_snapshot_id();
            options.insert("version".into(), snapshot.into());
            key += &format!(" as of {written}");
        }
        self.source(key.clone(), &undeclared(Name { parts: vec![key], span: None }, options), false)
    }

    /// A table whose own name has a `$` comes before another's metadata.
    pub(super) fn in_lake(&self, name: &Name, as_of: Option<&AsOf>) -> Result<Relation> {
        match self.lake_table(name) {
            Err(missing) if missing.cause() == Some(Cause::Missing) => {
                self.lake_relation(name, Err(missing), as_of)
            }
            found => self
                .guarded(&table_object(&self.lake_name(name)?), || {
                    self.lake_relation(name, found, as_of)
                })
                .map_err(|it| it.at(name.span)),
        }
    }

    fn lake_relation(
        &self,
        name: &Name,
        found: Result<Table>,
        as_of: Option<&AsOf>,
    ) -> Result<Relation> {
        let (back, mut base) = (|table: Table| self.as_of(table, as_of), name.clone());
        let last = base.parts.pop().unwrap_or_default();
        let provider = match (found, last.rsplit_once('$')) {
            (Err(error), Some((table, kind))) if error.cause() == Some(Cause::Missing) => {
                base.parts.push(table.into());
                self.actor()
                    .check(Privilege::Select, &table_object(&self.lake_name(&base)?))
                    .map_err(|it| it.at(name.span))?;
                system::of_lake_table(self.freshet, &back(self.lake_table(&base)?)?, kind)?
            }
            (found, _) if self.followed.is_some() => return self.as_source(found?, as_of),
            (found, _) => {
                let table = found?;
                let modified = self
                    .modified
                    .iter()
                    .filter(|it| as_of.is_none() && it.table.name() == table.name());
                modified.for_each(|it| it.is_read.set(true));
                freshet_query::provider(back(table)?)
            }
        };
        Ok(self.of_dataset(self.lake_name(name)?.to_string(), provider_as_source(provider)))
    }

    fn as_of(&self, table: Table, as_of: Option<&AsOf>) -> Result<Table> {
        match as_of {
            Some(AsOf::Version(version)) => table.at_version(version),
            Some(AsOf::Time(time)) => table.at_time(moment::parse(time, &self.freshet.clock)?),
            None => Ok(table),
        }
    }

    /// Refuses a name that means anything but a lake table.
    pub fn only_in_lake(&self, name: &Name, what: &str) -> Result<()> {
        match self.get(ObjectKind::Table, name).is_some() || self.in_database(name)?.is_some() {
            true => Err(not_built(format!("{what} anything but a lake table")).at(name.span)),
            false => Ok(()),
        }
    }

    pub fn to_change(&self, name: &Name, what: &str) -> Result<Table> {
        if name.travel().is_some() {
            return Err(Error::invalid("a table can't be changed as of another time").at(name.span));
        }
        self.only_in_lake(name, what)?;
        writable(&self.lake_name(name)?, name)?;
        self.lake_table(name)
    }

    pub(super) fn set_options(&self, name: &Name, options: &Options) -> Result<()> {
        let table = self.to_change(name, "this change of")?;
        self.freshet.wait(self.lake_of(name)?.0.alter(&table, Alteration::Set(options.clone())))
    }

    pub fn alter_in_lake(&self, name: &Name, change: &LakeAlteration) -> Result<()> {
        use LakeAlteration as A;
        let (freshet, table) = (self.freshet, self.to_change(name, "this change of")?);
        let columns = table.schema();
        let place = |word: &Word| {
            let names = || columns.fields().iter().map(|it| it.name());
            Planner::position(&word.text, names()).ok_or_else(|| {
                Error::invalid(format!("the table has no column `{}`", word.text))
                    .or_help(did_you_mean(&word.text, names()))
                    .at(word.span)
            })
        };
        let of = |word, change| Ok::<_, Error>(Alteration::Column(place(word)?, change));
        let snapshot = |as_of| {
            let none = || Error::invalid(format!("{} has no snapshot yet", table.name()));
            self.as_of(table.clone(), as_of)?.metadata().current_snapshot_id().ok_or_else(none)
        };
        let alteration = match change {
            A::AddColumn(word, own) => {
                Alteration::AddColumn(freshet.planner.stored_column(word, own)?)
            }
            A::DropColumn(word) => of(word, ColumnChange::Drop)?,
            A::RenameColumn(word, new) => of(word, ColumnChange::Rename(new.text.clone()))?,
            A::SetType(word, own) => {
                of(word, ColumnChange::Promote(freshet.planner.stored_column(word, own)?))?
            }
            A::DropNotNull(word) => of(word, ColumnChange::AllowNull)?,
            A::Partition(terms) => Alteration::Partition(partitions(terms, &columns)),
            A::Order(terms) => Alteration::Order(sort_terms(terms, &columns)),
            A::Properties(all) => Alteration::Properties(all.clone()),
            A::Rollback(as_of) => Alteration::Rollback(snapshot(Some(as_of))?),
            A::CreateTag(tag, as_of) => {
                Alteration::Tag(tag.clone(), Some(snapshot(as_of.as_ref())?))
            }
            A::DropTag(tag) => Alteration::Tag(tag.clone(), None),
        };
        if !matches!(alteration, Alteration::Tag(..) | Alteration::Properties(_)) {
            usage::refuse_if_written(freshet, &table.name().to_string())?;
            if let Some(creator) = table.creator().filter(|it| pipeline::find(freshet, it).is_ok())
            {
                return Err(Error::invalid(format!(
                    "{} has the shape and the rows that the pipeline {creator} gives it",
                    table.name()
                ))
                .with_help("edit that pipeline's SQL, or drop the pipeline first")
                .because(Cause::Conflict));
            }
        }
        freshet.wait(self.lake_of(name)?.0.alter(&table, alteration))
    }

    /// Makes this the table that the statement at hand changes.
    pub fn modify(&mut self, name: &Name) -> Result<Table> {
        let table = self.to_change(name, "changing the rows of")?;
        self.modified = Some(Modified { table: table.clone(), is_read: false.into() });
        Ok(table)
    }

    pub fn has_read_modified(&self) -> bool {
        self.modified.as_ref().is_some_and(|it| it.is_read.get())
    }

    pub(super) fn modified(&self) -> Result<Relation> {
        let modified =
            self.modified.as_ref().ok_or_else(|| Error::invalid("no table is being changed"))?;
        let provider = freshet_query::provider_with_places(modified.table.clone());
        Ok(self.of_dataset(modified.table.name().to_string(), provider_as_source(provider)))
    }
}
