//! Whole answers over HTTP, for the `freshet` command: one Arrow stream after another. A result is a
//! stream of its rows. Anything else is an [`Event`]: a stream of no columns, with JSON in its metadata.

use std::io::Read;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Schema;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use freshet_control::answers::{PlanLine, Row};
use freshet_control::{Reply, Totals};
use freshet_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::calls::Part;
pub use crate::rest::Problem;

pub const MEDIA_TYPE: &str = "application/vnd.freshet.arrow-streams";
const EVENT: &str = "freshet.event";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Event {
    Notice(String),
    Summary(Totals),
    /// Follows each result, unless an error has cut that short.
    Whole,
    /// The last. Without it, the answer was cut short.
    End(Option<Problem>),
}

#[derive(Default)]
pub(crate) struct Encoder {
    result: Option<StreamWriter<Vec<u8>>>,
}

impl Encoder {
    pub fn part(&mut self, part: Part) -> Result<Bytes> {
        match (part, &mut self.result) {
            (Part::Rows(rows), Some(result)) => {
                result.write(&rows)?;
                Ok(std::mem::take(result.get_mut()).into())
            }
            (Part::Whole, _) => self.event(&Event::Whole),
            (Part::Columns(schema), _) => {
                let result = self.result.insert(StreamWriter::try_new(Vec::new(), &schema)?);
                Ok(std::mem::take(result.get_mut()).into())
            }
            (Part::Notice(text), _) => self.event(&Event::Notice(text)),
            (Part::Summary(totals), _) => self.event(&Event::Summary(totals)),
            _ => Ok(Bytes::new()),
        }
    }

    pub fn end(&mut self, error: Option<&Error>) -> Result<Bytes> {
        self.event(&Event::End(error.map(Problem::new)))
    }

    fn event(&mut self, event: &Event) -> Result<Bytes> {
        let json = serde_json::to_string(event).map_err(Error::internal)?;
        let schema = Schema::empty().with_metadata([(EVENT.to_owned(), json)].into());
        Ok(StreamWriter::try_new(self.finish_result()?, &schema)?.into_inner()?.into())
    }

    fn finish_result(&mut self) -> Result<Vec<u8>> {
        Ok(self.result.take().map(StreamWriter::into_inner).transpose()?.unwrap_or_default())
    }
}

/// Gives an answer to `reply`, as the session that made it did.
pub fn read(mut input: impl Read, reply: &mut dyn Reply) -> Result<()> {
    loop {
        let mut stream = StreamReader::try_new(&mut input, None).map_err(cut)?;
        let schema = stream.schema();
        let mut event = None;
        if schema.metadata().contains_key(EVENT) {
            event = event_of(stream)?;
        } else {
            // Only the event that follows a result says whether it is whole.
            let mut has_ended = false;
            let mut next = || match stream.next() {
                Some(batch) => batch.map(Some).map_err(cut),
                None if std::mem::replace(&mut has_ended, true) => Ok(None),
                None => {
                    event = event_of(StreamReader::try_new(stream.get_mut(), None).map_err(cut)?)?;
                    Ok(None)
                }
            };
            let mut batches = std::iter::from_fn(|| next().transpose());
            match schema == PlanLine::schema() {
                true => batches.try_for_each(|it| reply.text(&lines(&it?)))?,
                false => reply.rows(schema, &mut batches)?,
            }
            batches.try_for_each(|it| it.map(drop))?;
        }
        match event {
            Some(Event::Notice(text)) => reply.notice(&text),
            Some(Event::Summary(totals)) => reply.summary(totals, None),
            Some(Event::End(_)) => return Ok(()),
            Some(Event::Whole) | None => {}
        }
    }
}

/// An end that tells of an error is that error. `None` is an event that only a newer server knows.
fn event_of(mut stream: StreamReader<impl Read>) -> Result<Option<Event>> {
    stream.try_for_each(|it| it.map(drop)).map_err(cut)?;
    match stream.schema().metadata().get(EVENT).and_then(|it| serde_json::from_str(it).ok()) {
        Some(Event::End(Some(problem))) => Err(problem.into()),
        event => Ok(event),
    }
}

fn cut(error: ArrowError) -> Error {
    Error::unavailable(format!("the server's answer was cut short: {error}"))
}

fn lines(plan: &RecordBatch) -> String {
    plan.column(0).as_string::<i32>().iter().flatten().map(|it| format!("{it}\n")).collect()
}
