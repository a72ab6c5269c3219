//! Takes a `CREATE STREAM` apart.

use freshet_config::Settings;
use freshet_core::options::{self, Options, schema_of};
use freshet_core::{Error, Result, did_you_mean};
use freshet_log::{Policy, PolicyOptions};
use freshet_meta::Definition;
use freshet_sql::ReadOptions;
use freshet_sql::parse::{self, ColumnValue, CreateTable, Statement};
use freshet_streams::{Layout, StreamFormat, StreamOptions};

/// The option by which a table names the stream that it is over.
pub(crate) const STREAM: &str = "stream";

pub(crate) struct Declaration {
    pub policy: Policy,
    pub layout: Layout,
    /// Those that say how it is read and written.
    pub options: Options,
}

impl Declaration {
    pub fn of(stream: &CreateTable, settings: &Settings) -> Result<Self> {
        let mut options = stream.with.options.clone();
        let schemas = [
            schema_of::<PolicyOptions>(),
            schema_of::<StreamOptions>(),
            schema_of::<ReadOptions>(),
        ];
        let known = Vec::from_iter(schemas.iter().flat_map(options::keys));
        if let Some(key) = options.keys().find(|it| !known.contains(&it.as_str())) {
            let all = format!("the options are {}", known.join(", "));
            return Err(Error::invalid(format!("unknown option `{key}`"))
                .with_help(did_you_mean(key, known).unwrap_or(all)));
        }
        let policy = Policy::new(&options::take(&mut options)?, &settings.streams)?;
        let StreamOptions { format, key, .. } = options::take(&mut options.clone())?;
        let has_columns = stream.columns.iter().any(|it| it.value == ColumnValue::Stored);
        let primary = Vec::from_iter(stream.key.iter().map(|it| it.text.clone()));
        let layout = Layout {
            format: format.unwrap_or_default(),
            key: key.map_or(primary.clone(), |it| it.0),
        };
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

/// The stream that a stored declaration is of, if it is of one.
pub(crate) fn of_definition(definition: &Definition) -> Option<CreateTable> {
    match parse::script(&definition.sql).ok()?.pop()?.statement {
        Statement::CreateTable(table) if table.is_stream => Some(*table),
        _ => None,
    }
}
