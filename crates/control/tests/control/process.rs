//! One process, whose storage has faults. Whatever it left under way ends with it.

use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_config::{Config, Layers};
use freshet_control::{Freshet, Principal, Reply, Request, Session, Storage, Wiring};
use freshet_core::connector::Surroundings;
use freshet_core::time::Clock;
use freshet_core::{Result, Secrets};
use freshet_faults::Faults;
use freshet_files::FileConnector;
use tokio::runtime::Runtime;

#[derive(Default)]
struct Cells(Vec<String>);

impl Reply for Cells {
    fn rows(
        &mut self,
        _: SchemaRef,
        batches: &mut dyn Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()> {
        for batch in batches {
            self.0.extend(freshet_formats::encode::cells(batch?.column(0))?.into_iter().flatten());
        }
        Ok(())
    }

    fn text(&mut self, _: &str) -> Result<()> {
        Ok(())
    }
}

pub struct Process {
    freshet: Arc<Freshet>,
    pub runtime: Runtime,
}

impl Process {
    pub fn start(dir: &Path, faults: &Faults, set: Vec<String>) -> Result<Self> {
        let runtime = Runtime::new()?;
        let config = Config::load(&Layers { set, working_dir: dir.into(), ..Layers::default() })?;
        let around =
            Surroundings::new(dir.into(), Secrets::new(|_| None), runtime.handle().clone());
        let Storage { stores, catalog, meta } = Storage::new(&config, &around)?;
        let storage =
            Storage { stores: faults.stores(stores), catalog: faults.catalog(catalog), meta };
        let wiring = Wiring {
            connectors: vec![Arc::new(FileConnector)],
            outlets: Vec::new(),
            replicas: None,
        };
        let freshet = Freshet::new(config, around, wiring, storage, Clock::system())?;
        Ok(Self { freshet: freshet.into(), runtime })
    }

    pub fn session(&self) -> Session {
        Session::new(self.freshet.clone(), Principal::Local, "test")
    }

    /// The first column of each answer.
    pub fn ask(&self, request: Request) -> Result<Vec<String>> {
        let mut cells = Cells::default();
        self.session().execute(request, &mut cells).map(|()| cells.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.freshet.close_streams();
    }
}
