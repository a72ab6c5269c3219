//! One connection. Requests are read ahead of their answers, so that a producer's writes share a sync.

use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use freshet_core::{Error, ErrorKind, Result};
use futures::FutureExt;
use kafka_protocol::messages::ApiKey;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::apis::Answer;
use crate::login::{Login, Step};
use crate::{Call, Client, Kafka};

/// A request of up to so much takes no room, and is all that a stranger may send.
const SMALL_BYTES: usize = 64 << 10;
const MAX_UNANSWERED: usize = 32;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// Clients close their own idle connections a minute sooner.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// For the rest of a request once it has begun, and for taking an answer.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60);
/// For the next bytes of a request that holds room, which others may be waiting for.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

fn too_slow(_: tokio::time::error::Elapsed) -> Error {
    Error::new(ErrorKind::Closed, "the client is too slow")
}

impl Kafka {
    /// Answers a client until it leaves or errs, or until `closing`.
    pub async fn converse(
        self: &Arc<Self>,
        socket: impl AsyncRead + AsyncWrite,
        client: Client,
        closing: &CancellationToken,
    ) -> Result<()> {
        let ((input, mut output), client) = (tokio::io::split(socket), Arc::new(client));
        let ((queue, mut answers), ending) = (mpsc::channel(MAX_UNANSWERED), closing.child_token());
        let reading = async {
            let read = ending
                .run_until_cancelled(self.read_all(BufReader::new(input), &client, queue, &ending))
                .await;
            ending.cancel();
            read.unwrap_or(Ok(()))
        };
        let writing = async {
            let _ends = ending.drop_guard_ref();
            while let Some(answer) = answers.recv().await {
                if let Some(frame) = answer.await? {
                    let sent = async { output.write_all(&frame).await.and(output.flush().await) };
                    timeout(TRANSFER_TIMEOUT, sent)
                        .await
                        .map_err(too_slow)?
                        .map_err(|it| Error::new(ErrorKind::Closed, it))?;
                }
            }
            _ = timeout(LOGIN_TIMEOUT, output.shutdown()).await;
            Ok(())
        };
        let (read, written) = tokio::join!(reading, writing);
        written
            .and(read)
            .or_else(|it: Error| if it.kind() == ErrorKind::Closed { Ok(()) } else { Err(it) })
    }

    async fn read_all(
        self: &Arc<Self>,
        mut input: impl AsyncRead + Unpin,
        client: &Arc<Client>,
        queue: mpsc::Sender<Answer>,
        ending: &CancellationToken,
    ) -> Result<()> {
        let (mut login, began) = (Login::new(client), Instant::now());
        loop {
            let Ok(Ok(place)) = timeout(IDLE_TIMEOUT, queue.reserve()).await else { return Ok(()) };
            let (deadline, limit) = match login.is_done() {
                true => (Instant::now() + IDLE_TIMEOUT, self.max_request),
                false => (began + LOGIN_TIMEOUT, SMALL_BYTES),
            };
            let Ok(Ok(length)) = timeout_at(deadline, input.read_u32()).await else {
                return Ok(());
            };
            let length = length as usize;
            if length > limit {
                return Err(Error::invalid(format!(
                    "a request of {length} bytes is past the limit of {limit}; or only one side speaks TLS"
                )));
            }
            let (frame, room) = self.read_frame(&mut input, length).await?;
            let (request, broker) = match login.take(frame)? {
                Step::Request(request, broker) => (request, broker),
                Step::Answer(frame) => {
                    place.send(std::future::ready(Ok(frame)).boxed());
                    continue;
                }
                Step::Refusal(frame, error) => {
                    place.send(std::future::ready(Ok(frame)).boxed());
                    return Err(error);
                }
            };
            let (version, client_id) =
                (request.version(), request.header.client_id.clone().unwrap_or_default());
            let call = Call {
                kafka: self.clone(),
                client: client.clone(),
                broker,
                version,
                client_id,
                ending: ending.clone(),
            };
            let (api, answer) = (request.api, request.begin(call).await?);
            // A write's batches have room in the log by now. Any other large request may wait for long, so
            // it gives its room back too, and no more is read until its turn has come.
            place.send(answer);
            if room.is_some_and(|_| api != ApiKey::Produce) {
                drop(
                    timeout(IDLE_TIMEOUT, queue.reserve_many(MAX_UNANSWERED))
                        .await
                        .map_err(too_slow)?,
                );
            }
        }
    }

    /// Memory is taken only as bytes come, whatever `length` says.
    async fn read_frame(
        &self,
        input: &mut (impl AsyncRead + Unpin),
        length: usize,
    ) -> Result<(Bytes, Option<OwnedSemaphorePermit>)> {
        let (mut frame, mut room) = (Vec::new(), None);
        fill(input, &mut frame, length.min(SMALL_BYTES), TRANSFER_TIMEOUT).await?;
        if length > SMALL_BYTES {
            room = self.room.clone().acquire_many_owned(length as u32).await.ok();
            fill(input, &mut frame, length, STALL_TIMEOUT).await?;
        }
        Ok((frame.into(), room))
    }
}

async fn fill(
    input: &mut (impl AsyncRead + Unpin),
    frame: &mut Vec<u8>,
    length: usize,
    stall: Duration,
) -> Result<()> {
    let deadline = Instant::now() + TRANSFER_TIMEOUT;
    while frame.len() < length {
        let missing = length - frame.len();
        if frame.len() == frame.capacity() {
            frame.reserve_exact(missing.min((3 * frame.len()).max(4 << 10)));
        }
        let read = timeout_at(
            deadline.min(Instant::now() + stall),
            input.read_buf(&mut (&mut *frame).limit(missing)),
        )
        .await
        .map_err(too_slow)?;
        read.ok()
            .filter(|it| *it > 0)
            .ok_or_else(|| Error::new(ErrorKind::Closed, "the client has left"))?;
    }
    Ok(())
}
