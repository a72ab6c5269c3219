//! The thread that looks after the partitions: retention, sealing, compaction, tiering and pausing.

use std::collections::HashSet;
use std::sync::{Arc, mpsc};

use freshet_core::{Error, Result};
use object_store::buffered::BufWriter;
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

use super::entry::{Change, Entry};
use super::reader::SegmentReader;
use super::retention::Outlook;
use super::segment::{ENTRY_BYTES, KINDS, Segment};
use super::state::Partition;
use super::stream::Handle;
use super::{Shared, closed, wal};

const PART_BYTES: u64 = 8 << 20;

impl Shared {
    pub(super) fn keep_cleaning(&self, calls: &mpsc::Receiver<()>) {
        let mut last = None;
        loop {
            _ = calls.recv_timeout(self.settings.cleaner_interval.0);
            let failure = self.clean().err().map(|it| it.to_string());
            if self.is_closed() {
                return;
            } else if let Some(error) = failure.as_ref().filter(|_| failure != last) {
                tracing::warn!(error, "could not look after a stream");
            }
            last = failure;
        }
    }

    /// One round. A partition's failure holds up no other.
    pub(super) fn clean(&self) -> Result<()> {
        let _round = self.cleaning.lock();
        let streams = Vec::from_iter(self.handles.read().values().cloned());
        self.forget(&streams);
        let mut outcome = self.trim(&streams).and(self.collect_garbage());
        for stream in &streams {
            let due = self.survey(stream, |it| {
                (!it.to_compact().is_empty() || it.to_tier().is_some()).then_some(())
            });
            for (number, ()) in due.into_iter().take_while(|_| !self.is_closed()) {
                let moved = self.rewrite(stream, number);
                outcome = outcome.and(moved.map_err(|it| {
                    it.context(format_args!("partition {number} of {}", stream.name))
                }));
            }
        }
        outcome.and(self.collect_garbage())
    }

    fn forget(&self, streams: &[Arc<Handle>]) {
        let now = self.clock.now();
        streams.iter().for_each(|it| it.pause_idle(now));
        let mut state = self.state.lock();
        state.keys.expire(now);
        state
            .streams
            .values_mut()
            .flat_map(|it| &mut it.partitions)
            .for_each(|it| it.producers.expire(now));
    }

    /// What `decide` makes of each partition that has records.
    fn survey<T>(&self, stream: &Handle, decide: impl Fn(&Outlook) -> Option<T>) -> Vec<(u32, T)> {
        let (policy, now, state) = (&stream.policy(), self.clock.now(), self.state.lock());
        let Ok(own) = state.stream(stream.id) else { return Vec::new() };
        let partitions = (0..).zip(&own.partitions).filter(|it| it.1.end > 0);
        let of = |(number, partition)| {
            Some((
                number,
                decide(&Outlook {
                    partition,
                    policy,
                    held_from: own.held_from(number),
                    has_grown: own.has_grown,
                    now,
                })?,
            ))
        };
        partitions.filter_map(of).collect()
    }

    /// Applies retention, and seals old segments.
    fn trim(&self, streams: &[Arc<Handle>]) -> Result<()> {
        let (_alone, mut wal) = (self.flushing.lock(), self.wal.lock());
        let (mut seals, mut trims) = (wal::new_frame(0), Vec::new());
        for stream in streams {
            let entry = |change| Entry { stream: stream.id, change };
            for (partition, ()) in self.survey(stream, |it| it.is_seal_due().then_some(())) {
                entry(Change::Seal { partition }).write(&mut seals, |_| {})?;
            }
            let due = self.survey(stream, |it| it.new_start()).into_iter();
            trims.extend(due.map(|(partition, before)| entry(Change::Trim { partition, before })));
        }
        if !trims.is_empty() {
            self.record_deletions(&mut wal, trims)?;
        }
        if wal::has_entries(&seals) { self.store(&mut wal, seals) } else { Ok(()) }
    }

    fn rewrite(&self, stream: &Handle, number: u32) -> Result<()> {
        let look = |work: &dyn Fn(&Outlook) -> Result<bool>| {
            let state = self.state.lock();
            let Partition { start, end, compacted, segments, .. } =
                state.partition(stream.id, number)?;
            let partition = Partition {
                start: *start,
                end: *end,
                compacted: *compacted,
                segments: segments.clone(),
                ..Partition::default()
            };
            let own = state.stream(stream.id)?;
            let (held_from, has_grown) = (own.held_from(number), own.has_grown);
            drop(state);
            work(&Outlook {
                partition: &partition,
                policy: &stream.policy(),
                held_from,
                has_grown,
                now: self.clock.now(),
            })
        };
        look(&|it| self.compact((stream.id, number), it).map(|()| true))?;
        while look(&|it| {
            it.to_tier().map_or(Ok(false), |it| self.tier((stream.id, number), it).map(|()| true))
        })? {}
        Ok(())
    }

    fn tier(&self, (stream, partition): (Uuid, u32), segment: &Segment) -> Result<()> {
        let url = self
            .settings
            .tier_url
            .as_deref()
            .ok_or_else(|| Error::invalid("`streams.tier-url` is not set"))?;
        let url = self.files.stores.open(url)?.url();
        let (store, runtime) = (self.files.in_tier(&url, stream)?, self.files.stores.runtime());
        let reader = SegmentReader { files: &self.files, stream, segment };
        for (kind, length) in KINDS.into_iter().zip([segment.bytes, segment.chunks * ENTRY_BYTES]) {
            let name = format!("{}.{kind}", segment.name);
            let failed = |error: std::io::Error| {
                Error::unavailable(error).context(store.child(&name).location())
            };
            let mut upload = BufWriter::with_capacity(
                store.objects().clone(),
                store.path(&name),
                PART_BYTES as usize,
            )
            .with_max_concurrency(2);
            let sent = (0..length).step_by(PART_BYTES as usize).try_for_each(|start| {
                let part = reader.bytes(kind, start..length.min(start + PART_BYTES))?;
                runtime.block_on(upload.put(part)).map_err(|it| store.explain(&name, it))?;
                if self.is_closed() { Err(closed()) } else { Ok(()) }
            });
            sent.inspect_err(|_| _ = runtime.block_on(upload.abort()))?;
            runtime.block_on(upload.shutdown()).map_err(failed)?;
        }
        let (old, new) =
            (vec![segment.clone()], vec![Segment { tier: Some(url), ..segment.clone() }]);
        let _alone = self.flushing.lock();
        self.record(stream, Change::Replace { partition, old, new, compacted: 0, buried: 0 })
    }

    /// What is in a tier waits while the log is being closed, since that may be out of reach.
    pub(super) fn collect_garbage(&self) -> Result<()> {
        let mut all = self.state.lock().garbage.clone();
        if all.is_empty() {
            return Ok(());
        }
        all.sort_by_key(|it| it.tier.is_some());
        let (_still, mut gone) = ((self.keep_still)()?, HashSet::new());
        let mut due = all.iter().filter(|it| it.tier.is_none() || !self.is_closed());
        let outcome = due.try_for_each(|it| self.files.delete(it).map(|()| _ = gone.insert(it)));
        self.state.lock().garbage.retain(|it| !gone.contains(it));
        outcome
    }
}
