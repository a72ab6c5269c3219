//! Serves HTTP on a listener: version 2 for Flight, and 1 for the others.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, Response, StatusCode};
use freshet_core::Error;
use futures::FutureExt;
use futures::future::BoxFuture;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Code;

use crate::listener::{self, Accepted, GREETING_TIMEOUT, Listener, Stream};

/// For a request's head, and so also for an HTTP/1 connection to stay idle.
pub const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_STREAMS: u32 = 256;

/// One connection's client.
#[derive(Clone)]
pub struct Peer {
    /// The name in its certificate.
    pub certified: Option<String>,
    /// What each of its requests gets, if the listener was full.
    pub refusal: Option<Error>,
    pub hang_up: HangUp,
}

/// Closes a connection, even while its client reads nothing.
#[derive(Clone, Default)]
pub struct HangUp(pub CancellationToken);

/// `connect` gives what answers one connection's requests.
pub async fn serve<H, F>(
    listener: Listener,
    is_http2: bool,
    (closing, connections): (CancellationToken, TaskTracker),
    connect: impl Fn(Peer) -> H + Clone + Send + 'static,
) where
    H: Fn(Request<Body>) -> F + Send + Sync + 'static,
    F: Future<Output = Response<Body>> + Send + 'static,
{
    while let Some(Accepted { socket, refusal, seat, .. }) =
        closing.run_until_cancelled(listener.accept()).await
    {
        let (tls, closing, connect) = (listener.tls.clone(), closing.clone(), connect.clone());
        connections.spawn(async move {
            let _seat = seat;
            // Only what comes first passes through its buffer.
            let mut socket = tokio::io::BufReader::with_capacity(1, socket);
            let first = tokio::io::AsyncBufReadExt::fill_buf(&mut socket);
            tokio::time::timeout(READ_TIMEOUT, closing.run_until_cancelled(first))
                .await
                .ok()??
                .ok()?;
            let (stream, certified) = match tls {
                Some(tls) => listener::secure(&tls, socket).await?,
                None => (Box::new(socket) as Box<dyn Stream>, None),
            };
            let mut builder = Builder::new(TokioExecutor::new());
            builder
                .http1()
                .timer(TokioTimer::new())
                .header_read_timeout(READ_TIMEOUT)
                .keep_alive(refusal.is_none());
            builder
                .http2()
                .timer(TokioTimer::new())
                .max_concurrent_streams(MAX_STREAMS)
                .keep_alive_interval(READ_TIMEOUT * 5);
            let builder = if is_http2 { builder.http2_only() } else { builder.http1_only() };
            // A seat is kept only by a client whose last request was let in.
            let (is_seated, is_known) = (refusal.is_none(), Arc::new(AtomicBool::new(false)));
            let hang_up = HangUp::default();
            let (handle, own) =
                (connect(Peer { certified, refusal, hang_up: hang_up.clone() }), is_known.clone());
            let handle = Box::new(move |request| {
                let own = own.clone();
                own.store(is_seated, Relaxed);
                handle(request)
                    .inspect(move |it| _ = own.fetch_and(!is_unauthenticated(it), Relaxed))
                    .boxed()
            });
            let mut conversation = std::pin::pin!(hang_up.0.run_until_cancelled(converse(
                builder,
                stream,
                handle,
                closing.child_token()
            )));
            let patience = if is_seated { READ_TIMEOUT } else { GREETING_TIMEOUT };
            while tokio::time::timeout(patience, &mut conversation).await.is_err()
                && is_known.load(Relaxed)
            {}
            Some(())
        });
    }
}

fn is_unauthenticated(response: &Response<Body>) -> bool {
    let grpc = response.headers().get("grpc-status").map(|it| Code::from_bytes(it.as_bytes()));
    response.status() == StatusCode::UNAUTHORIZED || grpc == Some(Code::Unauthenticated)
}

type Handle = dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + Sync;

fn converse(
    builder: Builder<TokioExecutor>,
    stream: Box<dyn Stream>,
    handle: Box<Handle>,
    closing: CancellationToken,
) -> BoxFuture<'static, ()> {
    let service = service_fn(move |request: Request<Incoming>| {
        handle(request.map(Body::new)).map(Ok::<_, Infallible>)
    });
    let mut connection =
        Box::pin(builder.serve_connection(TokioIo::new(stream), service).into_owned());
    let (mut closing, mut is_closing) = (Box::pin(closing.cancelled_owned()), false);
    Box::pin(std::future::poll_fn(move |context| {
        if !is_closing && closing.poll_unpin(context).is_ready() {
            is_closing = true;
            connection.as_mut().graceful_shutdown();
        }
        connection.poll_unpin(context).map(drop)
    }))
}
