//! One connection's messages, in and out.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::{BufMut, BytesMut};
use freshet_core::{Cause, Error, ErrorKind, Result};
use pgwire::messages::response::{ErrorResponse, NoticeResponse};
use pgwire::messages::{DecodeContext, Message, PgWireFrontendMessage, ProtocolVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::listener::Stream;
use crate::status;

/// For any message of a client that is not yet known.
const GREETING_BYTES: usize = 10_000;
/// libpq gives up on an error that is longer than 30,000 bytes in all.
const MAX_FIELD_BYTES: usize = 8 << 10;
const READ_BYTES: usize = 8 << 10;

pub struct Wire {
    stream: Box<dyn Stream>,
    pub context: DecodeContext,
    /// Of one message.
    pub limit: usize,
    input: BytesMut,
    pub output: BytesMut,
}

pub fn violation() -> Error {
    Error::new(ErrorKind::Closed, "the client broke the protocol")
}

fn gone() -> Error {
    Error::new(ErrorKind::Closed, "the client has gone")
}

impl Wire {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        let (input, output) = Default::default();
        Self {
            stream,
            context: DecodeContext::new(ProtocolVersion::PROTOCOL3_0),
            limit: GREETING_BYTES,
            input,
            output,
        }
    }

    /// `None` if more has been sent: it would pass for a part of what is encrypted.
    pub fn into_stream(self) -> Option<Box<dyn Stream>> {
        self.input.is_empty().then_some(self.stream)
    }

    /// Nothing is lost if it is dropped unfinished.
    pub async fn receive(&mut self) -> Result<PgWireFrontendMessage> {
        loop {
            let at = usize::from(!self.context.awaiting_frontend_startup);
            let length = self
                .input
                .get(at..)
                .and_then(|it| it.first_chunk())
                .map(|it| u32::from_be_bytes(*it) as usize);
            if length.is_some_and(|it| it > self.limit) {
                return Err(Error::invalid("the message is larger than `api.max-body-size`")
                    .because(Cause::TooLarge));
            }
            if let Some(whole) = length.map(|it| at + it).filter(|it| *it <= self.input.len()) {
                // The library trusts a message's inner lengths, so it is shown one message and no more.
                let mut message = self.input.split_to(whole);
                // It would also replace what isn't UTF-8.
                if at > 0 && sql_of(&message).is_some_and(|it| std::str::from_utf8(it).is_err()) {
                    return Err(Error::invalid("the SQL is not in UTF-8"));
                }
                let decoded = catch_unwind(AssertUnwindSafe(|| {
                    PgWireFrontendMessage::decode(&mut message, &self.context)
                }));
                // One that only says that there is no negotiation takes nothing.
                if self.context.awaiting_frontend_ssl && message.len() == whole {
                    message.unsplit(self.input.split());
                    self.input = message;
                }
                return decoded.ok().and_then(Result::ok).flatten().ok_or_else(violation);
            }
            self.read().await?;
        }
    }

    async fn read(&mut self) -> Result<()> {
        self.input.reserve(READ_BYTES);
        self.stream
            .read_buf(&mut self.input)
            .await
            .ok()
            .filter(|it| *it > 0)
            .map(drop)
            .ok_or_else(gone)
    }

    /// Ends only if the client goes away. What it sends meanwhile is kept.
    pub async fn hangup(&mut self) -> Error {
        while self.input.len() < self.limit {
            if let Err(error) = self.read().await {
                return error;
            }
        }
        std::future::pending().await
    }

    pub fn put(&mut self, message: &impl Message) {
        let start = self.output.len();
        if let Err(error) = message.encode(&mut self.output) {
            self.output.truncate(start);
            self.report(
                "ERROR",
                &Error::failed(format!("the answer doesn't fit the protocol: {error}")),
                None,
            );
        }
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.stream
            .write_all_buf(&mut self.output)
            .await
            .and(self.stream.flush().await)
            .map_err(|_| gone())
    }

    pub async fn answer_negotiation(&mut self, answer: u8) -> Option<()> {
        self.output.put_u8(answer);
        self.flush().await.ok()
    }

    /// `position` counts characters from 1.
    pub fn report(&mut self, severity: &str, error: &Error, position: Option<usize>) {
        let mut fields = fields(severity, status::of(error).sqlstate, &error.to_string());
        fields.extend(error.help().map(|it| (b'H', field(it))));
        fields.extend(position.map(|it| (b'P', it.to_string())));
        self.put(&ErrorResponse::new(fields));
    }

    pub fn notice(&mut self, text: &str) {
        self.put(&NoticeResponse::new(fields("NOTICE", "00000", text)));
    }

    /// The connection's last words.
    pub async fn fatal(&mut self, error: &Error) -> Option<()> {
        self.report("FATAL", error, None);
        self.flush().await.ok()?;
        self.stream.shutdown().await.ok()
    }
}

/// Of a `Query`, or of a `Parse`, where a name comes first.
fn sql_of(message: &[u8]) -> Option<&[u8]> {
    let nth = b"QP".iter().position(|it| message.first() == Some(it))?;
    message.get(5..)?.split(|it| *it == 0).nth(nth)
}

fn field(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_FIELD_BYTES)].replace('\0', " ")
}

fn fields(severity: &str, code: &str, message: &str) -> Vec<(u8, String)> {
    [(b'S', severity), (b'V', severity), (b'C', code), (b'M', message)]
        .map(|(tag, text)| (tag, field(text)))
        .into()
}
