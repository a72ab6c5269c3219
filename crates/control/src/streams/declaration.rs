//! Takes a `CREATE STREAM` apart.

use std::time::Duration;

use freshet_config::Config;
use freshet_core::options::{self, Options, Period, schema_of};
use freshet_core::{Error, Result};
use freshet_log::{Policy, PolicyOptions};
use freshet_meta::Definition;
use freshet_sql::parse::{self, ColumnValue, CreateTable, Statement};
use freshet_sql::{Planner, ReadOptions};
use freshet_streams::{Layout, PrimaryKey, StreamFormat, StreamOptions};

/// The option by which a table names the stream that it is over.
pub(crate) const STREAM: &str = "stream";

pub(crate) struct Declaration {
    pub policy: Policy,
    pub layout: Layout,
    /// Those that say how it is read and written.
    pub options: Options,
}

impl Declaration {
    pub fn of(stream: &CreateTable, config: &Config, planner: &Planner) -> Result<Self> {
        let mut options = stream.with.options.clone();
        let schemas = [
            schema_of::<PolicyOptions>(),
            schema_of::<StreamOptions>(),
            schema_of::<ReadOptions>(),
        ];
        options::check_keys(&options, &options::joined(schemas))?;
        let mut policy: PolicyOptions = options::take(&mut options)?;
        // A table's rows don't expire unasked.
        policy.retention_age =
            policy.retention_age.or((!stream.key.is_empty()).then_some(Period(Duration::ZERO)));
        let (asked, policy) = (policy.clone(), Policy::new(&policy, &config.settings().streams)?);
        if config.is_cluster() || policy.replicas.is_some() {
            policy.check_shared(&asked)?;
        }
        let own: StreamOptions = options::take(&mut options.clone())?;
        let has_columns = stream.columns.iter().any(|it| it.value == ColumnValue::Stored);
        let primary = Vec::from_iter(stream.key.iter().map(|it| it.text.clone()));
        let (format, key) =
            (own.format.unwrap_or_default(), own.key.clone().map_or(primary.clone(), |it| it.0));
        // What is wrong with the columns is told where they are bound.
        let field = |name: &String| {
            let column = stream.columns.iter().find(|it| it.name.text == *name)?;
            planner.stored_column(&column.name, column.data_type.as_ref()?).ok()
        };
        let fields = primary.iter().map(field).collect::<Option<Vec<_>>>();
        let fields = fields.filter(|it| !it.is_empty() && format == StreamFormat::Json);
        let layout =
            Layout { format, key, primary: fields.and_then(|it| PrimaryKey::new(it, &own).ok()) };
        let is_primary = |own: &[String]| {
            own.len() == primary.len()
                && own.iter().zip(&primary).all(|(a, b)| a.eq_ignore_ascii_case(b))
        };
        if !primary.is_empty() && !is_primary(&layout.key) {
            return Err(Error::invalid("option `key`: it must be the PRIMARY KEY, or be left out"));
        } else if !layout.key.is_empty() && (layout.format == StreamFormat::Raw || !has_columns) {
            return Err(Error::invalid(
                "option `key`: it names columns of JSON, and this stream has none",
            ));
        } else if layout.format == StreamFormat::DebeziumJson && !has_columns {
            return Err(Error::invalid("option `format`: change events need declared columns"));
        }
        Ok(Self { policy, layout, options })
    }
}

/// Refuses a replacement that leaves out an option by which the stream keeps its records.
pub(crate) fn check_replacement(old: &CreateTable, new: &CreateTable) -> Result<()> {
    let keeps =
        |key: &&String| key.starts_with("retention_") || *key == "compact" || *key == "replicas";
    let Some(key) =
        old.with.options.keys().filter(keeps).find(|it| !new.with.options.contains_key(*it))
    else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "{} has the option `{key}`, and without it may lose records",
        old.name
    ))
    .with_help(
        "repeat the options that `SHOW CREATE STREAM` gives, or `ALTER STREAM … RESET` them first",
    )
    .at(new.name.span))
}

/// The stream that a stored declaration is of, if it is of one.
pub(crate) fn of_definition(definition: &Definition) -> Option<CreateTable> {
    match parse::stored(&definition.sql).ok()?.pop()?.statement {
        Statement::CreateTable(table) if table.is_stream => Some(*table),
        _ => None,
    }
}
