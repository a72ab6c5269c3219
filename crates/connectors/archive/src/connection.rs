//! A connection to archives, and the options of its tables.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use freshet_core::connector::{Connection, Connector, Surroundings, TableRequest};
use freshet_core::database::{Database, Follow, Selection, TableId};
use freshet_core::journal::Journal;
use freshet_core::options::{self, Options, Period, check_keys, joined, schema_of};
use freshet_core::sink::Sink;
use freshet_core::source::Source;
use freshet_core::{Error, Result};
use freshet_live::{Position, relay};
use freshet_store::{Access, S3Options, Store, Stores};
use itertools::Itertools;
use schemars::{JsonSchema, Schema};
use serde::Deserialize;

use crate::{follow, source};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Deserialize, JsonSchema)]
struct ConnectionOptions {
    /// The folder that has a folder for each table: on this machine or, with `bucket`, in that.
    root: Option<String>,
    /// Whether pipelines go on reading its tables as they are added to, or replaced.
    #[serde(default)]
    follow: bool,
    /// How often a table that is followed is looked at. By default, `5s`.
    poll_interval: Option<Period>,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct TableOptions {
    /// Like `public.orders`, or `orders`.
    pub table: String,
    /// Read it as it was here. `"orders$positions"` lists them. By default, the last.
    #[schemars(with = "Option<String>")]
    pub position: Option<Position>,
    /// In place of the connection's.
    pub follow: Option<bool>,
}

pub struct ArchiveConnector;

#[derive(Clone)]
pub struct Archives {
    options: ConnectionOptions,
    access: Option<Access>,
    pub(crate) around: Surroundings,
}

impl Connector for ArchiveConnector {
    fn kind(&self) -> &'static str {
        "archive"
    }

    fn connection_options(&self) -> Schema {
        let mut all = joined([schema_of::<ConnectionOptions>(), schema_of::<S3Options>()]);
        all.remove("required");
        all
    }

    fn table_options(&self) -> Schema {
        schema_of::<TableOptions>()
    }

    fn connect(&self, written: &Options, around: &Surroundings) -> Result<Arc<dyn Connection>> {
        check_keys(written, &self.connection_options())?;
        let mut rest = written.clone();
        let options: ConnectionOptions = options::take(&mut rest)?;
        let access =
            (!rest.is_empty()).then(|| options::parse(&rest).map(Access::S3)).transpose()?;
        access.iter().try_for_each(Access::check)?;
        if access.is_none() && options.root.is_none() {
            return Err(Error::invalid("archives need a `root`, or a `bucket`"));
        } else if options.root.as_ref().is_some_and(|it| it.contains("://")) {
            return Err(Error::invalid("option `root`: it is a folder, and no URL")
                .with_help("name a bucket with `bucket`"));
        } else if options.poll_interval.is_some_and(|it| it.0 < MIN_POLL_INTERVAL) {
            return Err(Error::invalid(format!(
                "option `poll_interval` must be at least {}",
                Period(MIN_POLL_INTERVAL)
            )));
        }
        Ok(Arc::new(Archives { options, access, around: around.clone() }))
    }
}

/// Of `orders`, `public.orders`, or `"public"."orders"`.
pub(crate) fn table_id(text: &str) -> Result<TableId> {
    let (schema, name) =
        match text.strip_prefix('"').and_then(|it| it.strip_suffix('"')?.split_once("\".\"")) {
            Some((schema, name)) => (schema.replace("\"\"", "\""), name.replace("\"\"", "\"")),
            None => text
                .split_once('.')
                .map_or(("public".into(), text.into()), |it| (it.0.into(), it.1.into())),
        };
    match [&schema, &name]
        .iter()
        .any(|it| it.is_empty() || it.contains(|it: char| it == '/' || it.is_control()))
        || schema.contains('.')
    {
        true => Err(Error::invalid(format!("{text:?} can't name an archive's table"))
            .with_help("write it like `public.orders`, without a slash")),
        false => Ok(TableId { schema, name }),
    }
}

impl Archives {
    fn root(&self) -> Result<Store> {
        let (around, root) = (
            &self.around,
            self.around.secrets.expand(self.options.root.as_deref().unwrap_or_default())?,
        );
        let stores = Stores::new(around.clone(), Vec::from_iter(self.access.clone()))
            .confined(around.confinement.clone());
        match &self.access {
            Some(access) => Ok(stores.open(&access.url(&around.secrets)?)?.child(&root)),
            None => stores.open(&around.working_dir.join(root).to_string_lossy()),
        }
    }

    pub(crate) fn folder(&self, table: &TableId) -> Result<Store> {
        Ok(self.root()?.child(&table.to_string()))
    }

    /// How often a table is looked at, if it is followed.
    pub(crate) fn following(&self, table: &TableOptions) -> Option<Duration> {
        table
            .follow
            .unwrap_or(self.options.follow && table.position.is_none())
            .then(|| self.options.poll_interval.map_or(POLL_INTERVAL, |it| it.0))
    }
}

impl Connection for Archives {
    fn source(&self, table: &TableRequest) -> Result<Arc<dyn Source>> {
        source::open(self, table)
    }

    fn sink(&self, _: SchemaRef, _: &Options) -> Result<Arc<dyn Sink>> {
        Err(Error::invalid("only a materialized view writes an archive")
            .with_help("give the view the option `archive`"))
    }

    fn test(&self) -> Result<String> {
        Ok(format!("{} archived tables", self.tables()?.len()))
    }

    fn database(&self) -> Option<Arc<dyn Database>> {
        Some(Arc::new(self.clone()))
    }
}

impl Database for Archives {
    fn tables(&self) -> Result<Vec<TableId>> {
        let names = self.around.runtime.block_on(self.root()?.list())?;
        Ok(names
            .iter()
            .filter_map(|it| it.strip_suffix("/manifest.json"))
            .filter(|it| it.contains('.'))
            .flat_map(table_id)
            .collect_vec())
    }

    fn follow(&self, follow: Follow) -> Result<Box<dyn Journal>> {
        let until_caught_up = follow.until_caught_up;
        relay::start(follow, &self.around.runtime, |lane| {
            follow::run(self.clone(), lane, until_caught_up)
        })
    }

    fn has_whole_copies(&self) -> bool {
        true
    }

    fn is_bounded(&self, selections: &[Selection]) -> bool {
        selections
            .iter()
            .all(|it| options::parse(&it.options).is_ok_and(|it| self.following(&it).is_none()))
    }
}
