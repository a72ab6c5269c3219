//! Server-sent events as a feed. The cursor is the last event's id.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use eventsource_stream::{Event, EventStreamError, Eventsource};
use freshet_core::{Error, Result};
use freshet_messages::web::{Method, StatusCode, header};
use freshet_messages::{Feed, Intake, Keeping, Message, Metadata, fact};
use futures::{StreamExt, stream};

use crate::service::{Endpoint, failure};

const MAX_EVENT_BYTES: usize = 16 << 20;

/// Before it asks a server again that has ended its reply.
const PAUSE: Duration = Duration::from_millis(500);

pub struct Events(pub Endpoint);

#[async_trait]
impl Feed for Events {
    fn describe(&self) -> String {
        format!("events from {}", self.0.describe())
    }

    fn keeping(&self) -> Keeping {
        Keeping::Forgets
    }

    fn metadata(&self) -> &'static [(&'static str, Metadata)] {
        &[
            ("event", Metadata::Text(fact::ADDRESS)),
            ("id", Metadata::Text(fact::ID)),
            ("timestamp", Metadata::Timestamp),
            ("offset", Metadata::Offset),
        ]
    }

    async fn read(&self, intake: &mut Intake) -> Result<()> {
        let ((web, url), last) = (self.0.open()?, intake.cursor());
        let request = web.request(Method::GET, url).header(header::ACCEPT, "text/event-stream");
        let response = web
            .begin(last.iter().fold(request, |it, id| it.header("last-event-id", id.as_bytes())))
            .await?;
        let kind = response.headers().get(header::CONTENT_TYPE);
        if response.status() == StatusCode::NO_CONTENT {
            return Err(Error::failed("the server says that it has no more events"));
        } else if !response.status().is_success() {
            return Err(failure(&web, &web.finish(response).await?).await);
        } else if !kind.is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream")) {
            return Err(Error::failed("the reply is no stream of events")
                .with_help("leave out `mode = 'sse'`"));
        }
        intake.connected(last.is_some()).await?;
        // The bytes of the event that is being read, but for those of the lines that keep the connection alive.
        let pending = Arc::new(AtomicUsize::new(0));
        let state =
            (response, encoding_rs::UTF_8.new_decoder_with_bom_removal(), web, pending.clone());
        let chunks =
            stream::try_unfold(state, |(mut response, mut decoder, web, pending)| async move {
                let Some(chunk) = web.chunk(&mut response).await? else { return Ok(None) };
                // The parser takes neither a byte-order mark nor what isn't UTF-8.
                let mut text = String::with_capacity(
                    decoder.max_utf8_buffer_length(chunk.len()).unwrap_or_default(),
                );
                _ = decoder.decode_to_string(&chunk, &mut text, false);
                match pending
                    .fetch_add(if chunk.starts_with(b":") { 0 } else { chunk.len() }, Relaxed)
                {
                    ..MAX_EVENT_BYTES => Ok(Some((text, (response, decoder, web, pending)))),
                    _ => Err(Error::failed("an event is larger than 16MiB")),
                }
            });
        let mut events = chunks
            .eventsource()
            .map(Some)
            .chain(stream::iter([None]))
            .chain(stream::pending())
            .boxed();
        let has_ended = AtomicBool::new(false);
        let take = |intake: &mut Intake, event: Option<Result<Event, EventStreamError<Error>>>| {
            let Some(event) = event else {
                has_ended.store(true, Relaxed);
                return Ok(());
            };
            let Event { event, data, id, .. } = event.map_err(|error| match error {
                EventStreamError::Transport(error) => error,
                _ => Error::unavailable("the events are garbled"),
            })?;
            pending.store(0, Relaxed);
            let id = Some(id.as_str()).filter(|it| !it.is_empty());
            intake.push(Message {
                address: &event,
                id,
                value: Some(data.as_bytes()),
                ..Message::default()
            });
            id.inspect(|it| intake.move_to(it));
            Ok(())
        };
        loop {
            intake.wait_for_room().await?;
            if intake.gather(&mut events, take).await? == 0
                || intake.follows()
                || has_ended.load(Relaxed)
            {
                intake.caught_up().await?;
            }
            if has_ended.load(Relaxed) {
                tokio::time::sleep(PAUSE).await;
                return Err(Error::unavailable("the server has ended its reply"));
            }
        }
    }
}
