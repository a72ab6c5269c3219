//! Stores a commit that is too large for the WAL. Its batches go straight to new segments, which one entry
//! then adopts. The caller has shut the stream's gate, so its partitions' ends stay where they are.

use std::collections::BTreeMap;

use freshet_core::Result;
use freshet_core::sink::Stamp;

use super::Shared;
use super::entry::Change;
use super::frame::{End, read_frames};
use super::segment::{self, SegmentWriter};
use super::stream::Handle;
use crate::Batch;

/// What all the partitions' writers may hold together.
const BUFFER_BYTES: usize = 16 << 20;

impl Shared {
    pub(super) fn load(
        &self,
        stream: &Handle,
        stamp: Option<(String, Stamp)>,
        batches: impl Iterator<Item = Result<(u32, Batch)>>,
    ) -> Result<()> {
        self.flush()?;
        let (policy, now) = (stream.policy(), self.clock.now().max(self.state.lock().arrived));
        let (mut writers, mut buffered) = (BTreeMap::<u32, (End, SegmentWriter)>::new(), 0);
        for batch in batches {
            let ((number, batch), mut frame) = (batch?, Vec::new());
            let first = self
                .state
                .lock()
                .partition(stream.id, number)
                .map(|it| End { offset: it.end, written: it.written })?;
            let new = || {
                (first, SegmentWriter::new(&self.files, (stream.id, number), Some(&policy), None))
            };
            let (end, writer) = writers.entry(number).or_insert_with(new);
            end.append(&batch, now, &mut frame);
            buffered += frame.len();
            read_frames(frame.into()).try_for_each(|it| writer.push(&it?).map(drop))?;
            if buffered > BUFFER_BYTES {
                writers.values_mut().try_for_each(|it| it.1.write_out(false))?;
                buffered = 0;
            }
        }
        let finished = writers
            .iter_mut()
            .map(|(number, (end, writer))| Ok((*number, end.written, writer.finish()?)));
        let partitions = finished.collect::<Result<Vec<_>>>()?;
        segment::sync(&self.files, stream.id, partitions.iter().flat_map(|it| &it.2))?;
        for (number, (_, writer)) in writers {
            writer.keep();
            stream.wake(number, now);
        }
        let _alone = self.flushing.lock();
        self.record(stream.id, Change::Adopt { partitions, stamp })?;
        stream.changed.send_replace(());
        Ok(())
    }
}
