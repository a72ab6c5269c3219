//! A worker's side: it runs the parts that servers send, and gives their rows to them and to other workers.

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion_distributed::{DistributedExt, WorkerQueryContext};
use freshet_core::{Error, Result};
use freshet_lake::Lake;
use freshet_sql::error::external;
use freshet_sql::{Planner, of_code};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;

use super::codec::{Codec, FUNCTIONS};
use super::{Connection, PING, Party};
use crate::{Resources, session};

#[derive(Clone)]
pub struct Worker(datafusion_distributed::Worker);

impl Worker {
    /// All parts together keep within `resources`.
    pub fn new(
        planner: &Planner,
        lake: &Lake,
        functions: &Arc<freshet_functions::Host>,
        resources: &Resources,
    ) -> Result<Self> {
        let fleet =
            resources.fleet.clone().ok_or_else(|| Error::internal("a worker has no peers"))?;
        let (state, codec) =
            (session(planner, resources)?, Codec::new(planner, Some(lake.clone())));
        let runtime = state.runtime_env().clone();
        let host = functions.clone();
        let build = move |WorkerQueryContext { mut builder, headers }| {
            let (state, codec, fleet, host) =
                (state.clone(), codec.clone(), fleet.clone(), host.clone());
            async move {
                let named = headers
                    .get(FUNCTIONS)
                    .and_then(|it: &http::HeaderValue| it.to_str().ok())
                    .unwrap_or_default();
                let mut functions = Vec::from_iter(state.scalar_functions().values().cloned());
                for name in named.split(' ') {
                    functions.extend(match name.strip_prefix('#') {
                        Some(digest) => {
                            Some(of_code(host.published(digest).await.map_err(external)?))
                        }
                        None => Planner::inner_function(name),
                    });
                }
                let mut config = builder.config().take().unwrap_or_default();
                config.options_mut().execution = state.config_options().execution.clone();
                let mut own = SessionStateBuilder::new_from_existing(state)
                    .with_config(config)
                    .with_scalar_functions(functions)
                    .with_distributed_user_codec(codec)
                    .with_distributed_channel_resolver(Party {
                        fleet,
                        ids: Vec::new(),
                        channels: Arc::default(),
                    });
                let passed = headers
                    .get(FUNCTIONS)
                    .map(|it| (http::HeaderName::from_static(FUNCTIONS), it.clone()));
                own.set_distributed_passthrough_headers(passed.into_iter().collect())
                    .map(|()| own.build())
            }
        };
        Ok(Self(
            datafusion_distributed::Worker::from_session_builder(build).with_runtime_env(runtime),
        ))
    }

    /// Until the other end hangs up, or stops answering.
    pub async fn serve(self, connection: Box<dyn Connection>) {
        let mut http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new())
            .keep_alive_interval(PING)
            .keep_alive_timeout(PING * 4)
            .max_concurrent_streams(None);
        _ = http
            .serve_connection(
                TokioIo::new(connection),
                TowerToHyperService::new(self.0.into_worker_server()),
            )
            .await;
    }
}
