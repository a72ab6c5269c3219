//! A lake table in a statement: as it is, as it was, by its metadata, or as the one that is changed.

use std::cell::Cell;

use datafusion::datasource::provider_as_source;
use freshet_core::options::Options;
use freshet_core::{Cause, Error, Result, did_you_mean};
use freshet_lake::{Alteration, ColumnChange, Table};
use freshet_sql::error::not_built;
use freshet_sql::parse::{AsOf, LakeAlteration, Name, ObjectKind, Word};
use freshet_sql::{Planner, Relation};

use super::{Scope, lake_name};
use crate::target::{partitions, writable};
use crate::{moment, pipeline, system, usage};

/// The table that the statement at hand changes.
pub(super) struct Modified {
    table: Table,
    /// Whether a query has named it too, as it is now.
    is_read: Cell<bool>,
}

impl Scope<'_> {
    /// A table whose own name has a `$` comes before another's metadata.
    pub(super) fn in_lake(&self, name: &Name, as_of: Option<&AsOf>) -> Result<Relation> {
        let back = |table: Table| self.as_of(table, as_of);
        let (mut base, found) = (name.clone(), self.lake_table(name));
        let last = base.parts.pop().unwrap_or_default();
        let provider = match (found, last.rsplit_once('$')) {
            (Err(error), Some((table, kind))) if error.cause() == Some(Cause::Missing) => {
                base.parts.push(table.into());
                system::of_lake_table(self.freshet, &back(self.lake_table(&base)?)?, kind)?
            }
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
        Ok(Relation::Table(provider_as_source(provider)))
    }

    fn as_of(&self, table: Table, as_of: Option<&AsOf>) -> Result<Table> {
        match as_of {
            Some(AsOf::Version(version)) => table.at_version(version),
            Some(AsOf::Time(time)) => table.at_time(moment::parse(time, &self.freshet.clock)?),
            None => Ok(table),
        }
    }

    /// Refuses a name that means anything but a lake table.
    pub(super) fn only_in_lake(&self, name: &Name, what: &str) -> Result<()> {
        match self.get(ObjectKind::Table, name).is_some() || self.in_database(name)?.is_some() {
            true => Err(not_built(format!("{what} anything but a lake table")).at(name.span)),
            false => Ok(()),
        }
    }

    fn to_change(&self, name: &Name, what: &str) -> Result<Table> {
        if name.travel().is_some() {
            return Err(Error::invalid("a table can't be changed as of another time").at(name.span));
        }
        self.only_in_lake(name, what)?;
        writable(&lake_name(name)?, name)?;
        self.lake_table(name)
    }

    pub(super) fn set_options(&self, name: &Name, options: &Options) -> Result<()> {
        let table = self.to_change(name, "this change of")?;
        self.freshet.wait(self.freshet.lake.alter(&table, Alteration::Set(options.clone())))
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
            A::CreateTag(tag, as_of) => {
                let snapshot =
                    self.as_of(table.clone(), as_of.as_ref())?.metadata().current_snapshot_id();
                let none = || Error::invalid(format!("{} has no snapshot yet", table.name()));
                Alteration::Tag(tag.clone(), Some(snapshot.ok_or_else(none)?))
            }
            A::DropTag(tag) => Alteration::Tag(tag.clone(), None),
        };
        if !matches!(alteration, Alteration::Tag(..)) {
            usage::refuse_if_written(freshet, &table.name().to_string())?;
            if let Some(creator) = table.creator().filter(|it| pipeline::find(freshet, it).is_ok())
            {
                return Err(Error::invalid(format!(
                    "{} has the shape that the pipeline {creator} gives it",
                    table.name()
                ))
                .with_help("edit that pipeline's SQL, or drop the pipeline first")
                .because(Cause::Conflict));
            }
        }
        freshet.wait(freshet.lake.alter(&table, alteration))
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
        Ok(Relation::Table(provider_as_source(freshet_query::provider_with_places(
            modified.table.clone(),
        ))))
    }
}
