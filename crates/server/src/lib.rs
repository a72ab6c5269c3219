//! The doors to a running Freshet: REST, Flight SQL, the Postgres wire, Kafka, and metrics with probes.
//!
//! Each turns what it is sent into a request to `freshet-control`, under the principal that it has
//! authenticated, and turns the answer back. It decides nothing else. The doors have threads of their
//! own, and the probes another, so that neither waits for a query or a pipeline.

mod admin;
mod calls;
mod flight;
mod gate;
mod http;
mod kafka;
mod listener;
mod parameters;
mod postgres;
pub mod relay;
mod rest;
mod status;
mod subscribers;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use freshet_config::Config;
use freshet_control::{Freshet, STACK_BYTES};
use freshet_core::{Error, Result};
use tokio::runtime::{Builder, Runtime};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use crate::admin::Admin;
use crate::listener::{Door, Listener};
pub use crate::rest::Follow;

/// Each request under way holds one, also while it waits for its turn.
const MAX_REQUEST_THREADS: usize = 4096;
/// For answers that are complete, but not yet sent, when the server ends.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// What all connections share.
#[derive(Clone)]
struct Shared {
    freshet: Arc<Freshet>,
    /// Connections end once they are idle.
    closing: CancellationToken,
    connections: TaskTracker,
}

/// The doors to SQL and to streams, listening but not yet answering.
pub struct Doors {
    runtime: Runtime,
    api: Listener,
    flight: Option<Listener>,
    pgwire: Option<Listener>,
    kafka: Option<Listener>,
}

/// The same, once they answer.
pub struct Open {
    runtime: Runtime,
    shared: Shared,
}

impl Doors {
    pub fn bind(config: &Config) -> Result<Self> {
        let mut runtime = Builder::new_multi_thread();
        runtime
            .thread_name("door")
            .thread_stack_size(STACK_BYTES)
            .max_blocking_threads(MAX_REQUEST_THREADS);
        let runtime = runtime.enable_all().build()?;
        let _inside = runtime.enter();
        let api = Listener::bind(config, Door::Api)?
            .ok_or_else(|| Error::internal("the API has no listener"))?;
        let (flight, pgwire) =
            (Listener::bind(config, Door::Flight)?, Listener::bind(config, Door::Pgwire)?);
        let kafka = Listener::bind(config, Door::Kafka)?;
        Ok(Self { runtime, api, flight, pgwire, kafka })
    }

    /// That of the API, for a client on this machine.
    pub fn url(&self) -> String {
        self.api.local_url()
    }

    pub fn open(self, freshet: Arc<Freshet>) -> Open {
        let Self { runtime, api, flight, pgwire, kafka } = self;
        let shared =
            Shared { freshet, closing: CancellationToken::new(), connections: TaskTracker::new() };
        runtime.spawn(rest::serve(api, shared.clone()));
        flight.into_iter().for_each(|it| _ = runtime.spawn(flight::serve(it, shared.clone())));
        pgwire.into_iter().for_each(|it| _ = runtime.spawn(postgres::serve(it, shared.clone())));
        kafka.into_iter().for_each(|it| _ = runtime.spawn(kafka::serve(it, shared.clone())));
        Open { runtime, shared }
    }
}

impl Open {
    /// Ends every connection, once what it has been answered is sent.
    pub fn close(self) {
        let Shared { closing, connections, .. } = &self.shared;
        closing.cancel();
        connections.close();
        self.runtime
            .block_on(async { _ = tokio::time::timeout(LAST_WORDS, connections.wait()).await });
        self.runtime.shutdown_background();
    }
}
