//! `/metrics`, `/health/live` and `/health/ready`, on a thread of their own. None of them waits for a
//! store, a database or a query.

mod catalogue;
mod metrics;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use axum::body::Body;
use axum::http::{HeaderValue, Method, Request, Response, StatusCode, header};
use freshet_config::Config;
use freshet_control::{Freshet, State};
use freshet_core::{Cause, Error, Result};

use crate::gate::Gate;
use crate::http::{self, Peer};
use crate::listener::{Door, Listener};
use crate::rest::{Problem, respond};

const TEXT: &str = "text/plain; charset=utf-8";

#[derive(Clone, Default)]
pub struct Admin {
    freshet: Arc<OnceLock<Arc<Freshet>>>,
    is_stopping: Arc<AtomicBool>,
    /// Unless it doesn't listen.
    pub port: Option<u16>,
}

impl Admin {
    /// It is live from now on.
    pub fn start(config: &Config) -> Result<Self> {
        let (admin, runtime) =
            (Self::default(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        let bound = runtime.block_on(async { Listener::bind(config, Door::Admin) });
        let Some(listener) = bound? else { return Ok(admin) };
        let admin = Self { port: Some(listener.port()), ..admin };
        let (own, gate) = (admin.clone(), listener.gate.clone());
        let connect = move |peer: Peer| {
            let (admin, gate) = (own.clone(), gate.clone());
            move |request| {
                let (admin, gate, peer) = (admin.clone(), gate.clone(), peer.clone());
                async move {
                    admin
                        .answer(&gate, peer, request)
                        .await
                        .unwrap_or_else(|it| Problem::new(&it).respond())
                }
            }
        };
        let serve =
            move || runtime.block_on(http::serve(listener, false, Default::default(), connect));
        std::thread::Builder::new().name("admin".into()).spawn(serve)?;
        Ok(admin)
    }

    /// A server is ready from now on, and a command whenever its pipeline runs.
    pub fn show(&self, freshet: Arc<Freshet>) {
        self.freshet.get_or_init(|| freshet);
    }

    pub fn stopping(&self) {
        self.is_stopping.store(true, SeqCst);
    }

    async fn answer(
        &self,
        gate: &Gate,
        peer: Peer,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        peer.refusal.map_or(Ok(()), Err)?;
        gate.check_browser(request.headers())?;
        let starting = || Error::unavailable("it is starting");
        match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                let error = Error::invalid("this listener only takes GET");
                let mut response =
                    Problem::with_status(&error, StatusCode::METHOD_NOT_ALLOWED).respond();
                response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
                Ok(response)
            }
            "/health/live" => Ok(respond(StatusCode::OK, TEXT, "live\n".into())),
            "/health/ready" if self.is_stopping.load(SeqCst) => {
                Err(Error::unavailable("it is stopping"))
            }
            "/health/ready" => {
                let is_ready = |it: &&Arc<Freshet>| {
                    it.is_server() || it.observe().iter().any(|it| it.state == State::Running)
                };
                self.freshet.get().filter(is_ready).ok_or_else(starting)?;
                Ok(respond(StatusCode::OK, TEXT, "ready\n".into()))
            }
            "/metrics" => {
                gate.admit_bearer(request.headers(), peer.certified.as_deref())?;
                let freshet = self.freshet.get().cloned().ok_or_else(starting)?;
                let text = tokio::task::spawn_blocking(move || metrics::render(&freshet)).await?;
                Ok(respond(
                    StatusCode::OK,
                    prometheus::TEXT_FORMAT,
                    text.map_err(Error::internal)?.into(),
                ))
            }
            _ => Err(Error::invalid("there are /metrics, /health/live and /health/ready")
                .because(Cause::Missing)),
        }
    }
}
