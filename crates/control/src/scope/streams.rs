//! Streams as tables: a stream itself, a table that names one, and `"stream$records"`.

use std::borrow::Cow;
use std::sync::LazyLock;

use arrow::datatypes::Schema;
use freshet_core::options::Options;
use freshet_core::{Cause, Error, Result};
use freshet_sql::parse::{ColumnDef, ColumnValue, CreateTable, Name, ObjectKind, Statement, Word};
use freshet_streams::{METADATA, StreamTable, raw_column};

use super::{Declared, Scope};
use crate::streams::{self, ACTIVITY, Declaration, STREAM};

/// How many of the metadata keys `$records` has as columns.
const RECORD_COLUMNS: usize = 5;

pub(super) fn built_in(name: &str) -> Option<&'static Declared> {
    static OWN: LazyLock<Option<Declared>> =
        LazyLock::new(|| Some(Declared { located: streams::activity()?.clone(), is_stored: true }));
    (name == ACTIVITY).then(|| OWN.as_ref()).flatten()
}

/// The name of the stream that a table is, or is over.
pub(crate) fn stream_of(table: &CreateTable) -> Option<String> {
    let options = &table.with.options;
    let named = options.get(STREAM).filter(|_| !options.contains_key("connection"));
    table
        .is_stream
        .then(|| table.name.to_string())
        .or(named.map(|it| it.as_str().map_or(it.to_string(), String::from)))
}

fn has_columns(table: &CreateTable) -> bool {
    table.columns.iter().any(|it| it.value == ColumnValue::Stored)
}

impl Scope<'_> {
    fn table(&self, name: &str) -> Option<&CreateTable> {
        match &self
            .get(ObjectKind::Table, &Name { parts: vec![name.into()], span: None })?
            .located
            .statement
        {
            Statement::CreateTable(table) => Some(table),
            _ => None,
        }
    }

    fn stream(&self, name: &str) -> Result<&CreateTable> {
        let missing = || {
            Error::invalid(format!("option `{STREAM}`: no stream is named {name}"))
                .because(Cause::Missing)
        };
        self.table(name).filter(|it| it.is_stream).ok_or_else(missing)
    }

    /// The stream behind a declared name.
    pub fn stream_behind(&self, name: &str) -> Option<String> {
        stream_of(self.table(name).or_else(|| self.table(name.strip_suffix("$records")?))?)
    }

    /// A table over a stream has the stream's columns, key and watermark, unless it has stored columns itself.
    pub(super) fn with_stream_columns<'t>(
        &self,
        table: &'t CreateTable,
    ) -> Result<Cow<'t, CreateTable>> {
        let Some(name) = stream_of(table).filter(|_| !table.is_stream && !has_columns(table))
        else {
            return Ok(Cow::Borrowed(table));
        };
        let (stream, own) = (self.stream(&name)?.clone(), table.clone());
        let mut columns = stream.columns;
        columns.retain(|it| own.columns.iter().all(|own| own.name.text != it.name.text));
        columns.extend(own.columns);
        let key = if own.key.is_empty() { stream.key } else { own.key };
        Ok(Cow::Owned(CreateTable {
            columns,
            key,
            watermark: own.watermark.or(stream.watermark),
            ..own
        }))
    }

    /// What stands for a connection, and the table's options over those that it takes from its stream.
    pub(super) fn stream_table(
        &self,
        table: &CreateTable,
        name: String,
    ) -> Result<(StreamTable, Options)> {
        let freshet = self.freshet;
        let stream = if table.is_stream { table } else { self.stream(&name)? };
        let Declaration { layout, mut options, .. } = freshet.declaration(stream)?;
        if !table.is_stream {
            if table.with.options.contains_key("key") {
                return Err(Error::invalid(
                    "option `key`: only the stream itself says what its key is",
                ));
            }
            let keeps_watermark = table.watermark.is_some() || !has_columns(table);
            options.retain(|key, _| {
                keeps_watermark
                    || !["idle_timeout", "idle_advance", "max_future"].contains(&key.as_str())
            });
            options.extend(table.with.options.clone().into_iter().filter(|it| it.0 != STREAM));
        }
        let own = StreamTable {
            table: table.name.to_string(),
            layout,
            has_columns: has_columns(table) || has_columns(stream),
            find: freshet.stream_finder(&name),
            stream: name,
            staging: freshet.stream_staging()?,
            clock: freshet.clock.clone(),
            runtime: freshet.around.runtime.clone(),
        };
        Ok((own, options))
    }

    /// The columns that are written, if a table is over a stream or a topic, and so may be read too.
    pub fn stream_columns(&self, table: &CreateTable) -> Result<Option<Schema>> {
        let name = stream_of(table);
        let is_topic = || {
            table.key.is_empty()
                && has_columns(table)
                && self.connection_of(table).is_ok_and(|it| it.0.is_endless())
        };
        if name.is_none() && !is_topic() {
            return Ok(None);
        } else if name.as_deref() == Some(ACTIVITY) {
            return Err(
                Error::invalid(format!("only Freshet writes {ACTIVITY}")).because(Cause::Denied)
            );
        }
        let mut table = self.with_stream_columns(table)?.into_owned();
        table.columns.retain(|it| it.value == ColumnValue::Stored);
        table
            .columns
            .iter_mut()
            .for_each(|it| it.nullable &= table.key.iter().all(|key| key.text != it.name.text));
        let columns = self.freshet.planner.stored_columns(&CreateTable {
            key: Vec::new(),
            watermark: None,
            ..table
        })?;
        Ok(Some(if columns.fields().is_empty() {
            Schema::new(vec![raw_column()])
        } else {
            columns
        }))
    }

    pub(super) fn check_stream(&self, stream: &CreateTable) -> Result<()> {
        self.freshet.check_stream(stream)?;
        self.stream_columns(stream)?.map_or(Ok(()), |it| self.sink_of(stream, it).map(drop))
    }

    /// `"stream$records"` has a row for each record, with its partition, offset, timestamp, key and headers.
    pub(super) fn records_of(&self, name: &Name) -> Option<CreateTable> {
        let stream = self.stream(name.bare()?.strip_suffix("$records")?).ok()?;
        let mut table = super::undeclared(
            name.clone(),
            Options::from_iter([(STREAM.into(), stream.name.to_string().into())]),
        );
        table.columns = stream.columns.clone();
        table.columns.extend(METADATA[..RECORD_COLUMNS].iter().map(|(key, _)| ColumnDef {
            name: Word { text: format!("_{key}"), span: None },
            data_type: None,
            nullable: true,
            value: ColumnValue::Metadata((*key).into()),
        }));
        Some(table)
    }
}
