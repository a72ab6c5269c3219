//! Takes feeds through their copies.
//!
//! A copy that was cut off goes on under a later snapshot. First, each row that was updated or
//! deleted between the two is taken out of what has been copied. What is left is then as the new
//! snapshot has it, and where it was. The pages that were done are searched for newer rows, and the
//! others are copied.

use std::sync::Arc;

use freshet_core::journal::{Change, Edits, Op};
use freshet_core::{ErrorKind, Result};

use super::{Book, Copy};
use crate::client::Stop;
use crate::journal::copy::{Chunk, Job, Outset, Piece};
use crate::journal::state::{Phase, Progress};
use crate::journal::survey::Subject;

impl Book {
    fn waits_for_copy(&self, feed: usize) -> bool {
        matches!(self.state.feeds[feed].phase, Phase::Due(_) | Phase::Copying(_))
            && self.live[feed].copy.is_none()
    }

    /// The selections and the names of the feeds that the next round is for.
    pub fn waiting(&self) -> Vec<Subject> {
        let waiting = self.all().filter(|it| self.waits_for_copy(*it));
        waiting.map(|it| (self.live[it].selection, self.state.feeds[it].table.clone())).collect()
    }

    pub fn is_copying(&self) -> bool {
        self.live.iter().any(|it| it.copy.is_some())
    }

    /// `tables` are those that the round was started for. It gives false if one of them is not
    /// there to be copied, which a survey must look into.
    pub fn set_out(&mut self, outset: &Outset, tables: &[Subject]) -> Result<bool> {
        let mut has_all = true;
        self.looks += 1;
        for feed in self.all() {
            let key = (self.live[feed].selection, self.state.feeds[feed].table.clone());
            if !self.waits_for_copy(feed)
                || !tables.contains(&key)
                || self.state.feeds[feed].from > outset.at
            {
                continue;
            }
            let Some(Ok(facts)) = outset.findings.get(&key) else {
                has_all = false;
                continue;
            };
            let (own, live) = (&mut self.state.feeds[feed], &mut self.live[feed]);
            let is_same = own.facts.as_ref() == Some(facts);
            let resumes =
                is_same && matches!(&own.phase, Phase::Copying(it) if !it.done.is_empty());
            // The stream may have been watched for another table.
            live.is_behind |= own.facts.as_ref().is_none_or(|it| it.oid != facts.oid);
            (own.facts, live.look) = (Some(facts.clone()), self.looks);
            live.copy = Some(Copy {
                job: Arc::new(Job { feed, facts: facts.clone(), abandoned: Stop::default() }),
                extent: outset.extents.get(&facts.oid).copied().unwrap_or_default(),
                at: outset.at,
                since: outset.since,
                chunks: None,
            });
            if resumes {
                tracing::info!(table = &*key.1, "resuming its copy");
                self.is_resuming = true;
            } else {
                self.start_over(feed);
            }
        }
        self.find_readers();
        Ok(has_all)
    }

    /// Copies a feed of this round from nothing.
    pub(super) fn start_over(&mut self, feed: usize) {
        let live = &mut self.live[feed];
        let Some(Copy { job, at, since, .. }) = &live.copy else { return };
        let (layout, own) = (job.facts.layout(), &mut self.state.feeds[feed]);
        (own.phase, own.from) =
            (Phase::Copying(Progress { since: *since, ..Progress::default() }), *at);
        live.is_behind &= self.state.position > *at;
        live.decoder = None;
        self.tell(feed, Change::CopyBegins(layout), Vec::new());
        self.order(feed);
    }

    /// Goes on with the resumed copies that the stream has brought up to their snapshot.
    pub(super) fn resume_copies(&mut self) -> Result<()> {
        for feed in self.all() {
            let Some(Copy { at, chunks: None, .. }) = self.live[feed].copy else { continue };
            if !self.live[feed].is_behind && self.state.position >= at {
                self.flush(feed)?;
                (self.state.feeds[feed].from, self.live[feed].decoder) = (at, None);
                self.order(feed);
            }
        }
        self.is_resuming = self.all().any(|it| self.is_catching_up(it));
        Ok(())
    }

    fn order(&mut self, feed: usize) {
        let (Phase::Copying(progress), Some(copy)) =
            (&mut self.state.feeds[feed].phase, &mut self.live[feed].copy)
        else {
            return;
        };
        progress.pages = copy.extent.pages;
        let done = progress.done.iter().filter(|_| progress.is_touched);
        let parts = done.map(|it| (it.clone(), Some(progress.since)));
        let parts = parts.chain(progress.left().map(|it| (it, None)));
        let chunks =
            parts.flat_map(|(pages, since)| copy.extent.chunks(pages).map(move |it| (it, since)));
        let mut chunks = Vec::from_iter(chunks);
        // Even an empty table must be seen to be what the snapshot has.
        chunks.extend(chunks.is_empty().then_some((0..0, None)));
        let chunks =
            chunks.into_iter().map(|(pages, since)| Chunk { job: copy.job.clone(), pages, since });
        let chunks = Vec::from_iter(chunks);
        (copy.chunks, self.is_dirty) = (Some(chunks.len()), true);
        self.orders.extend(chunks);
    }

    /// Takes a piece of a chunk, between transactions. False once the chunk has no more.
    pub fn copied(&mut self, chunk: &Chunk, piece: Piece) -> Result<bool> {
        let feed = chunk.job.feed;
        let own = self.live[feed].copy.as_mut().filter(|it| Arc::ptr_eq(&it.job, &chunk.job));
        let Some(Copy { at, chunks: Some(left), .. }) = own else { return Ok(false) };
        match piece {
            Piece::Rows(rows, unfit) => {
                let op = if chunk.since.is_some() { Op::Replace } else { Op::Insert };
                let edits = Edits::all(op, rows, at.0);
                self.tell(feed, Change::Edits(edits), unfit);
                return Ok(true);
            }
            Piece::End => {
                *left -= 1;
                let (is_last, at, own) = (*left == 0, *at, &mut self.state.feeds[feed]);
                if let Phase::Copying(progress) = &mut own.phase {
                    progress.add(chunk.pages.clone());
                }
                self.is_dirty = true;
                if is_last {
                    own.copies += 1;
                    tracing::debug!(table = &*own.table, %at, "copied");
                    self.enter(feed, Phase::Following)?;
                    self.tell(feed, Change::CopyEnds(at.0), Vec::new());
                }
            }
            Piece::Changed => self.copy_anew(feed, "it was altered while it was being copied")?,
            Piece::Failed(error)
                if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Closed) =>
            {
                return Err(error);
            }
            Piece::Failed(error) => {
                self.set_aside(feed, &format!("its copy failed: {error}"), false)?
            }
        }
        Ok(false)
    }
}
