//! Cuts a lane's queue into blocks.

use std::sync::Arc;
use std::time::Duration;

use freshet_core::source::{Block, Gap, PartitionReader};
use freshet_core::{Error, Result};
use freshet_log::Records;
use freshet_streams::{Decoder, Stretch};
use futures::future::try_join_all;

use super::queue::{Content, Part, Queue};
use super::task::{Ending, Run};

const BLOCK_BYTES: u64 = 512 << 10;
/// Of the parts that are only on the shelf. One by one, a bucket would take hours to give a full spool.
const READS_AT_ONCE: usize = 32;
const WAIT: Duration = Duration::from_millis(20);

pub struct Reader {
    pub run: Arc<Run>,
    pub queue: Arc<Queue>,
    pub decoder: Arc<Decoder>,
    pub is_peek: bool,
    /// A query's reader has a run of its own.
    pub _ending: Option<Ending>,
    pub gaps: Vec<String>,
}

impl Reader {
    /// The parts at the front, which stay there. `None` if it has caught up.
    fn front(&mut self) -> Result<Option<Vec<Part>>> {
        let mut state = self.queue.state.lock();
        if state.parts.is_empty() && state.outcome.is_none() && !self.run.follows {
            self.queue.changed.wait_for(&mut state, WAIT);
        }
        if state.dropped > 0 && !self.is_peek {
            let count = std::mem::take(&mut state.dropped);
            self.gaps.push(format!(
                "{count} messages were dropped, since the pipeline was too far behind"
            ));
        }
        match &state.outcome {
            _ if !state.parts.is_empty() || !self.gaps.is_empty() => {}
            Some(outcome) => return outcome.clone().map(|()| None),
            None if self.run.follows => return Ok(None),
            None => {}
        }
        let mut bytes = 0;
        let fits = |part: &&Part| {
            bytes += part.bytes;
            bytes - part.bytes < BLOCK_BYTES
        };
        Ok(Some(state.parts.iter().take_while(fits).cloned().collect()))
    }

    fn contents(&self, parts: &[Part]) -> Result<Vec<Content>> {
        if let Some(held) = parts.iter().map(|it| it.content.clone()).collect::<Option<Vec<_>>>() {
            return Ok(held);
        }
        let mut all = Vec::new();
        for some in parts.chunks(READS_AT_ONCE) {
            let reads = try_join_all(some.iter().map(|it| self.content(it)));
            all.extend(self.run.runtime.block_on(reads)?);
        }
        Ok(all)
    }

    async fn content(&self, part: &Part) -> Result<Content> {
        match (&part.content, part.spooled.as_ref().zip(self.run.kept.get())) {
            (Some(content), _) => Ok(content.clone()),
            (_, Some((part, spool))) => spool.get(part).await,
            _ => Err(Error::internal("messages are neither in memory nor spooled")),
        }
    }

    fn next(&mut self) -> Result<Option<Block>> {
        let Some(parts) = self.front()? else { return Ok(None) };
        let contents = self.contents(&parts)?;
        let (mut place, mut batches) = (self.queue.state.lock().place.clone(), Vec::new());
        for (Part { spooled, .. }, content) in parts.iter().zip(contents) {
            batches
                .push((Records::packed(content.records).moved_by(place.offset), content.heard_at));
            self.gaps.extend(content.gaps.into_iter().filter(|_| !self.is_peek));
            place.spooled.extend(spooled.iter().map(|it| (it.run.clone(), it.number)));
            (place.offset, place.heard_at) = (place.offset + content.count, Some(content.heard_at));
            (place.cursor, place.has_ended) = (content.cursor.or(place.cursor), content.is_last);
        }
        let (end, name, decoder) = (place.position(), &self.queue.name, self.decoder.clone());
        let number =
            name.rsplit(|it: char| !it.is_ascii_digit()).next().and_then(|it| it.parse().ok());
        let stretch = Stretch {
            stream: name.clone(),
            partition: number.unwrap_or(0),
            batches,
            offsets: 0..place.offset,
        };
        if self.run.life.is_none() {
            self.gaps.drain(..).for_each(|what| tracing::warn!("there is a gap: {what}"));
        }
        if !self.is_peek {
            let mut state = self.queue.state.lock();
            parts.iter().for_each(|_| state.pop());
            state.place = place;
            self.queue.has_room.notify_one();
        }
        Ok(Some(Block { end, decode: Box::new(move || decoder.decode(stretch)) }))
    }
}

/// Its first read tells of a failure to open it.
pub struct Opened(pub Result<Reader>);

impl PartitionReader for Opened {
    fn next(&mut self) -> Result<Option<Block>> {
        self.0.as_mut().map_err(|it| it.clone())?.next()
    }

    fn bytes_done(&self) -> u64 {
        self.0.as_ref().map_or(0, |it| it.queue.state.lock().bytes.1)
    }

    fn is_cheap_to_reopen(&self) -> bool {
        self.0.as_ref().is_ok_and(|it| it.run.life.is_some())
    }

    fn gaps(&mut self) -> Vec<Gap> {
        let Ok(Reader { gaps, run, .. }) = &mut self.0 else { return Vec::new() };
        gaps.drain(..).map(|what| Gap { partition: run.feed.describe(), what }).collect()
    }
}
