//! A stream of JetStream as a feed, through a consumer that lasts as long as its connection and takes no
//! acknowledgements. The cursor is when the stream was created, and the next sequence number.

use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, PullConsumer, pull};
use async_nats::jetstream::context::GetStreamErrorKind;
use async_nats::jetstream::stream::{self, RetentionPolicy};
use async_nats::jetstream::{self, ErrorCode};
use async_trait::async_trait;
use freshet_core::{Error, Result};
use freshet_messages::{Feed, Intake, Keeping, Lane, Message, Metadata, Resuming, Start};
use futures::StreamExt;

use crate::client::{Client, METADATA, Servers, headers};

const PULL: (usize, usize) = (4096, 8 << 20);
/// How often a reader that gets nothing moves past other subjects' messages.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(5);

pub struct Stream {
    servers: Servers,
    name: String,
    subject: Option<String>,
    start: Start,
    keeping: Keeping,
}

pub async fn find(own: &Client, name: &str, timeout: Duration) -> Result<stream::Stream> {
    if !own.client.server_info().jetstream && own.client.server_info().cluster.is_none() {
        return Err(Error::failed("the server has no JetStream"));
    }
    let mut context = jetstream::new(own.client.clone());
    context.set_timeout(timeout);
    let found = async {
        context.get_stream(name).await.map_err(|error| match error.kind() {
            GetStreamErrorKind::JetStream(it) if it.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                Error::failed(format!("the server has no stream {name}"))
                    .with_help("create it, with `nats stream add`")
            }
            _ => Error::unavailable(error),
        })
    };
    own.watching(found).await
}

fn cursor(stream: &stream::Stream, next: u64) -> String {
    format!("{} {next}", stream.cached_info().created.unix_timestamp())
}

/// `None` if the cursor is of another stream of that name.
fn next_in(stream: &stream::Stream, own: &str) -> Option<u64> {
    let next = own.split_once(' ')?.1.parse().ok()?;
    Some(next).filter(|it| {
        cursor(stream, *it) == own && *it <= stream.cached_info().state.last_sequence + 1
    })
}

impl Stream {
    pub fn new(
        servers: Servers,
        name: String,
        subject: Option<String>,
        resuming: Resuming,
    ) -> Result<Self> {
        Ok(Self { servers, name, subject, start: resuming.start()?, keeping: resuming.keeping() })
    }

    async fn open(&self) -> Result<(Client, stream::Stream)> {
        let own = self.servers.connect().await?;
        let stream = find(&own, &self.name, self.servers.net.timeout).await?;
        match stream.cached_info().config.retention {
            RetentionPolicy::Limits => Ok((own, stream)),
            _ => Err(Error::failed(
                "the stream drops what has been read, so it can't be read from a position",
            )
            .with_help("read one whose retention is `limits`, such as a mirror of it")),
        }
    }

    async fn consumer(
        &self,
        own: &Client,
        stream: &stream::Stream,
        deliver_policy: DeliverPolicy,
    ) -> Result<PullConsumer> {
        let config = pull::Config {
            deliver_policy,
            ack_policy: AckPolicy::None,
            filter_subject: self.subject.clone().unwrap_or_default(),
            inactive_threshold: Duration::from_secs(60),
            ..Default::default()
        };
        let create = async {
            stream.create_consumer(config).await.map_err(|error| match error.kind() {
                stream::ConsumerErrorKind::JetStream(it) if it.code() < 500 => Error::failed(error),
                _ => Error::unavailable(error),
            })
        };
        own.watching(create).await
    }
}

/// Tells of what has been deleted from `next` on, and gives where to go on.
fn after_gap(next: u64, first: u64, intake: &mut Intake) -> Result<u64> {
    if first > next {
        intake.gap(format!(
            "messages {next} to {} have been deleted before they were read",
            first - 1
        ))?;
    }
    Ok(next.max(first))
}

#[async_trait]
impl Feed for Stream {
    fn describe(&self) -> String {
        format!(
            "JetStream's {}{}",
            self.name,
            self.subject.as_ref().map_or(String::new(), |it| format!(" at {it}"))
        )
    }

    fn keeping(&self) -> Keeping {
        self.keeping
    }

    fn metadata(&self) -> &'static [(&'static str, Metadata)] {
        METADATA
    }

    async fn lanes(&self, is_first: bool) -> Result<Vec<Lane>> {
        let (own, stream) = self.open().await?;
        let state = &stream.cached_info().state;
        let wanted = match self.start {
            Start::Latest if is_first => u64::MAX,
            Start::Offset(sequence) if is_first => sequence.unsigned_abs(),
            Start::At(time) if is_first => {
                let start_time =
                    (std::time::UNIX_EPOCH + Duration::from_millis(time.unsigned_abs())).into();
                let consumer =
                    self.consumer(&own, &stream, DeliverPolicy::ByStartTime { start_time }).await?;
                _ = stream.delete_consumer(&consumer.cached_info().name).await;
                consumer.cached_info().delivered.stream_sequence + 1
            }
            _ => 1,
        };
        Ok(vec![Lane::only(Some(cursor(
            &stream,
            wanted.max(state.first_sequence).clamp(1, state.last_sequence + 1),
        )))])
    }

    async fn read(&self, intake: &mut Intake) -> Result<()> {
        let (own, mut stream) = self.open().await?;
        let next = intake.cursor().and_then(|it| next_in(&stream, &it)).ok_or_else(|| {
            Error::failed("the stream was made anew, or has lost its last messages")
                .with_help("start the pipeline over, with a reset")
        })?;
        let (state, timeout) = (stream.cached_info().state.clone(), self.servers.net.timeout);
        let mut next = after_gap(next, state.first_sequence, intake)?;
        intake.move_to(&cursor(&stream, next));
        let mut consumer = self
            .consumer(&own, &stream, DeliverPolicy::ByStartSequence { start_sequence: next })
            .await?;
        let pulls = consumer
            .stream()
            .max_messages_per_batch(PULL.0)
            .max_bytes_per_batch(PULL.1.max(2 * own.client.max_payload()));
        let pulls = pulls.heartbeat((timeout / 2).min(Duration::from_secs(10))).messages();
        let mut messages = pulls.await.map_err(Error::unavailable)?.ready_chunks(512);
        intake.connected(true).await?;
        let (mut taken, mut pending, mut looked_at) =
            (0, consumer.cached_info().num_pending, Instant::now());
        loop {
            if pending == 0 || next > state.last_sequence {
                intake.caught_up().await?;
            }
            own.check()?;
            let chunk = tokio::time::timeout(Duration::from_millis(250), messages.next()).await;
            let Ok(chunk) = chunk else {
                if looked_at.elapsed() > CATCH_UP_INTERVAL || pending > 0 {
                    let last = stream.info().await.map_err(Error::unavailable)?.state.last_sequence;
                    let seen = consumer.info().await.map_err(Error::unavailable)?;
                    (pending, looked_at) = (
                        seen.num_pending + seen.delivered.consumer_sequence.saturating_sub(taken),
                        Instant::now(),
                    );
                    next = if pending == 0 { next.max(last + 1) } else { next };
                    intake.move_to(&cursor(&stream, next));
                }
                continue;
            };
            let mut first = None;
            for message in chunk.ok_or_else(|| Error::unavailable("the consumer has ended"))? {
                let message = message.map_err(Error::unavailable)?;
                let info = message.info().map_err(Error::unavailable)?;
                if info.consumer_sequence != taken + 1 {
                    return Err(Error::unavailable("a message was lost on its way"));
                } else if info.stream_sequence > next && first.is_none() {
                    // Other subjects' messages lie between, or else retention has overtaken the reader.
                    let kept = *first.insert(
                        stream.info().await.map_err(Error::unavailable)?.state.first_sequence,
                    );
                    after_gap(next, kept.min(info.stream_sequence), intake)?;
                }
                let (id, time) = (
                    info.stream_sequence.to_string(),
                    (info.published.unix_timestamp_nanos() / 1_000_000) as i64,
                );
                let (value, headers) = (Some(&message.payload[..]), &headers(&message));
                intake.push(Message {
                    address: &message.subject,
                    id: Some(&id),
                    value,
                    time: Some(time),
                    headers,
                    ..Message::default()
                });
                (taken, next, pending) = (taken + 1, info.stream_sequence + 1, info.pending);
                intake.move_to(&cursor(&stream, next));
            }
            intake.flush().await?;
        }
    }

    async fn has_lost(&self, after: Option<&str>) -> Result<bool> {
        let (_, stream) = self.open().await?;
        Ok(after
            .map_or(Some(1), |it| next_in(&stream, it))
            .is_none_or(|it| it < stream.cached_info().state.first_sequence))
    }
}
