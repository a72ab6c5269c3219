//! The entry function, and the life of a pipeline.
//!
//! Every request, from any command or protocol, goes through [`Session::execute`] with its
//! principal. That call blocks, so it is made on a thread of its own.
//!
//! This crate knows no terminal and no protocol, and gets its connectors from whoever starts it.

mod batch;
mod inspect;
mod mirror;
mod pipeline;
mod scope;
mod session;
mod target;
mod testing;

use std::sync::Arc;

use freshet_config::Config;
use freshet_core::Result;
use freshet_core::connector::{Connection, Connector, Surroundings};
use freshet_core::options;
use freshet_core::time::Clock;
pub use freshet_engine::{Ending, Monitor, Progress};
use freshet_lake::{Catalog, Lake, SqliteCatalog};
use freshet_meta::Meta;
use freshet_sql::Planner;
pub use freshet_state::Totals;
use freshet_store::{S3Options, Stores};
pub use mirror::{MirrorOptions, Steering};
pub use pipeline::{Run, Start};
pub use session::{Principal, Reply, Request, Script, Session};
pub use testing::{Cell, Difference, Failure, Reject, Verdict};

/// The connectors of a build.
#[derive(Clone)]
pub struct Wiring {
    /// One must be of the kind `file`, which the built-in connection `local` has.
    pub connectors: Vec<Arc<dyn Connector>>,
    /// Built-in connections that can only be written. A bare `SELECT` goes to `stdout`.
    pub outlets: Vec<(&'static str, Arc<dyn Connection>)>,
}

/// Where tables and checkpoints are kept.
pub struct Storage {
    pub stores: Stores,
    pub catalog: Arc<dyn Catalog>,
}

impl Storage {
    /// An `s3` connection in the settings also gives the keys to its bucket for checkpoints and
    /// the lake.
    pub fn new(config: &Config, around: &Surroundings) -> Result<Self> {
        let settings = config.settings();
        let buckets = settings
            .connections
            .iter()
            .filter(|(_, it)| it.get("type").is_some_and(|it| it == "s3"));
        let buckets = buckets.map(|(name, options)| {
            let mut options = options.clone();
            options.remove("type");
            options::parse::<S3Options>(&options)
                .map_err(|it| it.context(format!("connections.{name}")))
        });
        Ok(Self {
            stores: Stores::new(around.clone(), buckets.collect::<Result<_>>()?),
            catalog: Arc::new(SqliteCatalog::new(
                settings.data_dir.join("lake").join("catalog.db"),
            )),
        })
    }
}

/// One data directory, and all that works on it. Making one touches nothing.
pub struct Freshet {
    config: Config,
    around: Surroundings,
    wiring: Wiring,
    clock: Clock,
    planner: Planner,
    stores: Stores,
    lake: Lake,
    meta: Meta,
    /// Only while a script is being tested.
    stand_ins: Option<Arc<testing::StandIns>>,
}

impl Freshet {
    pub fn new(
        config: Config,
        around: Surroundings,
        wiring: Wiring,
        storage: Storage,
        clock: Clock,
    ) -> Result<Self> {
        let (settings, Storage { stores, catalog }) = (config.settings(), storage);
        Ok(Self {
            lake: Lake::new(
                catalog,
                settings.lake.warehouse.clone(),
                stores.clone(),
                clock.clone(),
            ),
            meta: Meta::new(&settings.data_dir),
            planner: Planner::with_clock(clock.clone())?,
            stand_ins: None,
            config,
            around,
            wiring,
            clock,
            stores,
        })
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.around.runtime.block_on(future)
    }
}
