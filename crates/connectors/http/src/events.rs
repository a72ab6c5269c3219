//! Server-sent events as a feed. The cursor is the last event's id.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use eventsource_stream::{Event, EventStreamError, Eventsource};
use freshet_core::{Error, Result};
use freshet_messages::web::{Method, StatusCode, header};
use freshet_messages::{Feed, Intake, Keeping, Message, Metadata, fact};
use futures::{Stream, StreamExt, TryStreamExt, stream};

use crate::service::{Endpoint, failure};

const MAX_EVENT_BYTES: usize = 16 << 20;

/// Before it asks a server again that has ended its reply.
const PAUSE: Duration = Duration::from_millis(500);

pub struct Events(pub Endpoint);

/// The events in a reply's body.
pub fn events_of<B: AsRef<[u8]>>(
    chunks: impl Stream<Item = Result<B>>,
) -> impl Stream<Item = Result<Event>> {
    // The bytes of the event that is being read, but for those of the lines that keep the connection alive.
    let pending = Arc::new(AtomicUsize::new(0));
    // The parser takes neither a byte-order mark nor what isn't UTF-8.
    let (mut decoder, counted) =
        (encoding_rs::UTF_8.new_decoder_with_bom_removal(), pending.clone());
    let texts = chunks.map(move |chunk: Result<B>| -> Result<String> {
        let chunk = chunk?;
        let bytes: &[u8] = chunk.as_ref();
        let mut text =
            String::with_capacity(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        _ = decoder.decode_to_string(bytes, &mut text, false);
        match counted.fetch_add(if bytes.starts_with(b":") { 0 } else { bytes.len() }, Relaxed) {
            ..MAX_EVENT_BYTES => Ok(text),
            _ => Err(Error::failed("an event is larger than 16MiB")),
        }
    });
    // It would panic if its text began with a second mark, so an empty line comes first.
    let first: Result<String> = Ok("\n".into());
    stream::iter([first]).chain(texts).eventsource().map(move |event| {
        pending.store(0, Relaxed);
        event.map_err(|error| match error {
            EventStreamError::Transport(error) => error,
            _ => Error::unavailable("the events are garbled"),
        })
    })
}

/// Whether more of an event is to follow. What only keeps the connection alive is a comment, or ends with an empty line.
fn breaks_off(chunk: &[u8]) -> bool {
    let is_whole = ["\n\n", "\n\r\n", "\r\r"].iter().any(|it| chunk.ends_with(it.as_bytes()));
    !(is_whole || chunk.starts_with(b":") || chunk.trim_ascii().is_empty())
}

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
        let (web, url) = self.0.open()?;
        // An id that no header can hold would fail every attempt.
        let last =
            intake.cursor().filter(|it| header::HeaderValue::from_bytes(it.as_bytes()).is_ok());
        let request = web.request(Method::GET, url).header(header::ACCEPT, "text/event-stream");
        let response = web
            .begin(last.iter().fold(request, |it, id| it.header("last-event-id", id.as_bytes())))
            .await?;
        let kind = response.headers().get(header::CONTENT_TYPE);
        if response.status() == StatusCode::NO_CONTENT {
            return Err(Error::failed("the server says that it has no more events"));
        } else if !response.status().is_success() {
            return Err(failure(&web, &web.finish(response).await?, intake).await);
        } else if !kind.is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream")) {
            return Err(Error::failed("the reply is no stream of events")
                .with_help("leave out `mode = 'sse'`"));
        }
        intake.connected(last.is_some()).await?;
        let chunks = stream::try_unfold((response, web), |(mut response, web)| async move {
            let chunk = web.chunk(&mut response).await?;
            Ok::<_, Error>(chunk.map(|it| (it, (response, web))))
        });
        let is_arriving = AtomicBool::new(false);
        let chunks = chunks.inspect_ok(|it| _ = is_arriving.fetch_or(breaks_off(it), Relaxed));
        let mut events = events_of(chunks)
            .map(Some)
            .chain(stream::iter([None]))
            .chain(stream::pending())
            .boxed();
        let has_ended = AtomicBool::new(false);
        let take = |intake: &mut Intake, event: Option<Result<Event>>| {
            let Some(event) = event else {
                has_ended.store(true, Relaxed);
                return Ok(());
            };
            let Event { event, data, id, .. } = event?;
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
            let count = intake.gather(&mut events, take).await?;
            let is_quiet = !is_arriving.swap(false, Relaxed) && count == 0;
            if is_quiet || intake.follows() || has_ended.load(Relaxed) {
                intake.caught_up().await?;
            }
            if has_ended.load(Relaxed) {
                tokio::time::sleep(PAUSE).await;
                return Err(Error::unavailable("the server has ended its reply"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn what_keeps_a_connection_alive_is_no_part_of_an_event() {
        for chunk in [": ping\n", "\n", "\r\n", "event: ping\n\n", "retry: 1\r\n\r\n", "id\r\r"] {
            assert!(!breaks_off(chunk.as_bytes()), "{chunk:?}");
        }
        for chunk in ["data: a", "data: a\n", "data: a\r\n", "a\n\ndata: b"] {
            assert!(breaks_off(chunk.as_bytes()), "{chunk:?}");
        }
    }

    #[test]
    fn a_second_byte_order_mark_spoils_only_its_line() {
        let chunks = stream::iter([Ok("\u{feff}\u{feff}id: 1\ndata: a\n\n")]);
        let data = events_of(chunks).map(|it| it.unwrap().data);
        assert_eq!(data.collect::<Vec<_>>().now_or_never().unwrap(), ["a"]);
    }
}
