//! Takes down each log line that is of a pipeline or a job: by its own field, or by a span's.

use std::fmt::{self, Write};
use std::sync::Arc;

use freshet_core::time::Clock;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::{Line, Subject};

/// Further lines are dropped until these have been stored.
const MAX_WAITING: usize = 10_000;
const MAX_MESSAGE_BYTES: usize = 4 << 10;

#[derive(Clone, Default)]
pub struct Recorder {
    lines: Arc<Mutex<Vec<(Subject, Line)>>>,
    pub(super) has_lines: Arc<Notify>,
}

impl Recorder {
    pub(super) fn take(&self) -> Vec<(Subject, Line)> {
        std::mem::take(&mut self.lines.lock())
    }
}

#[derive(Default)]
struct Fields {
    subject: Option<Subject>,
    message: String,
    others: String,
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "pipeline" => self.subject = Some(Subject::Pipeline(format!("{value:?}"))),
            "job" => self.subject = Some(Subject::Job(format!("{value:?}"))),
            "message" => self.message = format!("{value:?}"),
            name => _ = write!(self.others, " {name}={value:?}"),
        }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some((span, subject)) = context.span(id).zip(fields.subject) {
            span.extensions_mut().insert(subject);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let of_span = || context.event_scope(event)?.find_map(|it| it.extensions().get().cloned());
        let Some(subject) = fields.subject.or_else(of_span) else { return };
        let mut message = fields.message + &fields.others;
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let mut lines = self.lines.lock();
        if lines.len() + 1 == MAX_WAITING {
            message += " (later lines were dropped, since the logs could not be stored in time)";
        }
        if lines.len() < MAX_WAITING {
            let level = event.metadata().level().as_str().to_lowercase();
            lines.push((subject, Line { time: Clock::system().now(), level, message }));
            self.has_lines.notify_one();
        }
    }
}
