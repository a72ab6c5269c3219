//! The entry function, and the life of a pipeline.
//!
//! Every request, from any command or protocol, goes through [`Session::execute`] with its
//! principal. That call blocks, so it is made on a thread of its own.
//!
//! This crate knows no terminal and no protocol, and gets its connectors from whoever starts it.

mod access;
mod actions;
mod backup;
mod batch;
mod catalogs;
mod cluster;
mod command;
mod definitions;
mod deploy;
mod encryption;
mod excerpt;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod inspect;
mod jobs;
mod lineage;
mod locks;
mod logs;
mod maintenance;
mod mirror;
mod moment;
mod ownership;
mod pipeline;
mod retrievers;
mod rows;
mod scope;
mod script;
mod service;
mod session;
mod streams;
mod system;
mod target;
mod testing;
mod usage;
mod vault;
mod views;

/// The rows of answers, for those who describe them.
pub mod answers {
    pub use crate::actions::CallRow;
    pub use crate::catalogs::{CatalogAnswer, CatalogRow};
    pub use crate::definitions::DefinitionRow;
    pub use crate::deploy::{ChangeRow, SavepointRow, VersionRow};
    pub use crate::inspect::{ConnectionTest, Named};
    pub use crate::jobs::{JobRow, JobRunRow};
    pub use crate::logs::LogLine;
    pub use crate::maintenance::{HealthRow, MaintenanceRow};
    pub use crate::pipeline::{PipelineRow, PipelineStatus};
    pub use crate::retrievers::RERANK;
    pub use crate::rows::{DESCRIPTION, Declaration, Row};
    pub use crate::service::QueryRow;
    pub use crate::session::PlanLine;
    pub use crate::streams::{CursorRow, PartitionRow, StreamRow};
    pub use crate::vault::SecretRow;
    pub use crate::views::ViewRow;
}

use std::sync::Arc;

use freshet_config::{Config, Settings};
use freshet_core::Result;
use freshet_core::connector::{Connection, Connector, Surroundings};
use freshet_core::time::Clock;
pub use freshet_engine::{Ending, Metrics, Monitor, Progress};
pub use freshet_lake::TableName;
pub use freshet_lake::served::Call as CatalogCall;
use freshet_lake::{CacheSizes, Catalog, Lake, SqlCatalog, TableOptions};
pub use freshet_log::Intent;
use freshet_meta::{Definition, Meta, Record};
pub use freshet_meta::{Role, Start, State};
use freshet_sql::Planner;
pub use freshet_sso::{Departure, Return};
pub use freshet_state::Totals;
use freshet_store::{Access, Stores};
use serde_json::{Value, json};

pub use access::provider_options;
pub use actions::ActionOptions;
pub use backup::restore;
pub use cluster::{Clients, Office, import};
pub use deploy::Apply;
pub use locks::server_of;
pub use logs::Recorder;
pub use mirror::MirrorOptions;
pub use ownership::{explain_denial, owner_of, ownership_warning};
pub use pipeline::{Observed, Run};
pub use retrievers::RetrieverOptions;
pub use script::Script;
pub use service::Load;
pub use session::{Principal, Reply, Request, Session, Shape};
pub use streams::{Event, Opened, Place, Produce, Produced, Tail, Written};
pub use system::{PgType, system_tables};
pub use testing::{Cell, Difference, Failure, Reject, Verdict};

/// For a thread that plans, which recurses as deep as a statement may be. Untouched stack costs no memory.
pub const STACK_BYTES: usize = 64 << 20;

/// The connectors of a build.
#[derive(Clone)]
pub struct Wiring {
    /// One must be of the kind `file`, which the built-in connection `local` has.
    pub connectors: Vec<Arc<dyn Connector>>,
    /// Built-in connections that can only be written. A bare `SELECT` goes to `stdout`.
    pub outlets: Vec<(&'static str, Arc<dyn Connection>)>,
    /// Reaches the JetStream of a `nats` connection, given its options and its monitoring URLs.
    pub replicas: Option<OpenReplicas>,
}

pub type OpenReplicas = fn(
    &freshet_core::options::Options,
    &Surroundings,
    &[String],
) -> Result<Arc<dyn freshet_log::Replicas>>;

/// Where tables and checkpoints are kept.
pub struct Storage {
    pub stores: Stores,
    pub catalog: Arc<dyn Catalog>,
    pub meta: Meta,
}

impl Storage {
    /// A bucket's connection in the settings also gives the keys to it for checkpoints and the lake.
    pub fn new(config: &Config, around: &Surroundings) -> Result<Self> {
        let settings = config.settings();
        let buckets = settings.connections.iter().filter_map(|(name, options)| {
            let mut options = options.clone();
            let access = Access::parse(options.remove("type")?.as_str()?, &options)?;
            Some(access.map_err(|it| it.context(format!("connections.{name}"))))
        });
        let meta = Meta::new(config);
        let (one, other) = (meta.clone(), meta.clone());
        let catalog = match config.is_cluster() {
            true => SqlCatalog::postgres(move || one.postgres_options(), move || other.licence()),
            false => SqlCatalog::sqlite(catalog_file(settings)),
        };
        Ok(Self {
            stores: Stores::new(around.clone(), buckets.collect::<Result<_>>()?),
            catalog: Arc::new(catalog),
            meta,
        })
    }
}

fn catalog_file(settings: &Settings) -> std::path::PathBuf {
    settings.data_dir.join("lake").join("catalog.db")
}

fn cache_dir(settings: &Settings) -> std::path::PathBuf {
    settings.cache.data_dir.clone().unwrap_or_else(|| settings.data_dir.join("cache"))
}

/// One data directory, and all that works on it. Making one touches nothing.
pub struct Freshet {
    config: Config,
    /// What statements' connections are made in.
    around: Surroundings,
    /// The process's own.
    process: Surroundings,
    wiring: Wiring,
    clock: Clock,
    planner: Planner,
    stores: Stores,
    lake: Lake,
    catalogs: catalogs::Catalogs,
    health: maintenance::Board,
    meta: Meta,
    vault: vault::Vault,
    stored: scope::Stored,
    streams: Arc<streams::Streams>,
    views: Arc<views::Registry>,
    logs: logs::Logs,
    live: pipeline::Registry,
    /// Only in a server.
    service: Option<service::Service>,
    /// Only once it has joined one.
    cluster: std::sync::OnceLock<cluster::Cluster>,
    /// Only while a script is being tested.
    stand_ins: Option<Arc<testing::StandIns>>,
    governance: access::Governance,
    tracking: lineage::Tracking,
    functions: Arc<freshet_functions::Host>,
    calls: actions::Underway,
}

impl Freshet {
    pub fn new(
        config: Config,
        around: Surroundings,
        wiring: Wiring,
        storage: Storage,
        clock: Clock,
    ) -> Result<Self> {
        let (settings, Storage { stores, catalog, meta }) = (config.settings(), storage);
        cluster::refuse_imported(&config)?;
        let vault = vault::Vault::new(&config);
        let cipher = encryption::cipher(&config, &meta, &around.runtime, &clock);
        let (stores, meta) = (stores.with_cipher(cipher.clone()), meta.under(cipher));
        Ok(Self {
            lake: Lake::new(
                catalog,
                settings.lake.warehouse.clone(),
                stores.clone(),
                clock.clone(),
            )
            .with_caches(&CacheSizes {
                memory: settings.cache.metadata_size.0,
                disk: Some((cache_dir(settings), settings.cache.data_size.0)).filter(|it| it.1 > 0),
            })
            .with_defaults(TableOptions {
                format_version: settings.lake.format_version,
                target_file_size: settings.lake.target_file_size,
                keep_snapshots: settings.lake.keep_snapshots,
                keep_snapshots_for: settings.lake.keep_snapshots_for,
                ..TableOptions::default()
            })
            .map_err(|it| it.context("the settings under `lake`"))?,
            catalogs: Default::default(),
            health: Default::default(),
            meta,
            planner: Planner::with_clock(clock.clone())?,
            stand_ins: None,
            governance: Default::default(),
            tracking: Default::default(),
            functions: freshet_functions::Host::new(settings, stores.clone()),
            calls: Default::default(),
            service: None,
            cluster: Default::default(),
            streams: Default::default(),
            views: Default::default(),
            logs: Default::default(),
            live: Default::default(),
            config,
            around: Surroundings { secrets: vault.for_commands(&around.secrets), ..around.clone() },
            process: around,
            vault,
            stored: scope::Stored::default(),
            wiring,
            clock,
            stores,
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// The records whose keys begin with these values.
    fn all<T: Record>(&self, key: &[Value]) -> Result<Vec<T>> {
        self.wait(self.meta.list(key))
    }

    fn one<T: Record>(&self, name: &str) -> Result<Option<T>> {
        self.wait(self.meta.get(&[json!(name)]))
    }

    fn put(&self, record: &impl Record) -> Result<()> {
        self.wait(self.meta.put(record))
    }

    /// The stored connections, tables and views, decrypted.
    fn definitions(&self) -> Result<Vec<Definition>> {
        let open =
            |it: Definition| Ok(Definition { sql: self.vault.unprotect(&it.name, &it.sql)?, ..it });
        self.all(&[])?.into_iter().map(open).collect()
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.around.runtime.block_on(future)
    }
}
