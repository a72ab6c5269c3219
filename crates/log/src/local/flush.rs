//! Moves the tails to segments, and stores the state, so that the WAL behind it can go.
//!
//! The state in memory changes only once all that is durable. So after a failure the next flush writes the
//! same bytes again, and relies on nothing that a failed sync may have lost.

use std::sync::mpsc;
use std::time::Duration;

use freshet_core::Result;

use super::segment::{self, SegmentWriter};
use super::{Shared, wal};

/// How long a change stays only in the WAL, if too few follow it to call for a flush.
const INTERVAL: Duration = Duration::from_secs(5);
const AFTER_FAILURE: Duration = Duration::from_millis(200);

impl Shared {
    pub(super) fn keep_flushing(&self, calls: &mpsc::Receiver<()>) {
        loop {
            _ = calls.recv_timeout(INTERVAL);
            if self.is_closed() {
                return;
            } else if self.flush().is_err() {
                std::thread::sleep(AFTER_FAILURE);
            }
        }
    }

    pub(super) fn flush(&self) -> Result<()> {
        self.settle()?;
        if self.wal.lock().is_flushed() {
            return Ok(());
        }
        let _still = (self.keep_still)()?;
        let _alone = self.flushing.lock();
        let flushed = self.flush_alone();
        self.note_failure(1, flushed.as_ref().err());
        flushed
    }

    fn flush_alone(&self) -> Result<()> {
        let (files, mut wal) = (&self.files, self.wal.lock());
        wal.roll();
        let (mut snapshot, room) = (self.state.lock().snapshot(), wal.room_taken);
        drop(wal);

        let (mut writers, mut written) = (Vec::new(), Vec::new());
        for (id, stream) in &mut snapshot.streams {
            let policy = self.handle(&stream.name).map(|it| it.policy());
            let mut own = Vec::new();
            for (number, partition) in
                (0..).zip(&mut stream.partitions).filter(|it| !it.1.tail.is_empty())
            {
                let open = partition.open_segment().cloned();
                let mut writer = SegmentWriter::new(files, (*id, number), policy.as_deref(), open);
                partition.tail.iter().try_for_each(|it| writer.push(it).map(drop))?;
                let segments = writer.finish()?;
                partition.flushed(&segments);
                own.push((number, segments));
                writers.push(writer);
            }
            written.push((*id, own));
        }
        // Syncs come after all the writes, so that the first takes most of the others' work with it.
        written
            .iter()
            .try_for_each(|(id, own)| segment::sync(files, *id, own.iter().flat_map(|it| &it.1)))?;
        snapshot.keys.store(files)?;
        writers.into_iter().for_each(SegmentWriter::keep);
        files.store_state(&snapshot)?;

        let (mut wal, mut state) = (self.wal.lock(), self.state.lock());
        for (id, own) in written {
            own.iter().for_each(|(number, it)| {
                state.partition_mut(id, *number).into_iter().for_each(|own| own.flushed(it))
            });
        }
        state.keys.flushed(&snapshot.keys);
        (wal.room_taken, wal.flushed) = (wal.room_taken - room, snapshot.next_frame);
        drop((state, wal));
        self.room.add_permits(room);
        wal::delete_before(files, snapshot.next_frame)?;
        snapshot.keys.delete_others(files)
    }
}
