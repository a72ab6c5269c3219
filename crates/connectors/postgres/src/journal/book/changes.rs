//! Gives each change in the stream to the feeds that lack it.

use freshet_core::Result;
use freshet_core::journal::Change;

use super::{Book, Lookout};
use crate::client::{Body, malformed};
use crate::journal::decode::{Decoder, fits};
use crate::journal::lsn::Lsn;
use crate::journal::state::Phase;
use crate::journal::stream::Message;

impl Book {
    #[inline]
    pub fn read(&mut self, message: Message, lookout: &mut dyn Lookout) -> Result<()> {
        match message {
            Message::Change(kind, oid, body) => {
                for feed in self.readers.get(&oid).cloned().iter().flat_map(|it| it.iter()) {
                    if let Some(commit) = self.takes(*feed)? {
                        self.change(*feed, kind, oid, body, commit, lookout)?;
                    }
                }
            }
            Message::Begin(commit) => {
                self.arrive(commit)?;
                self.transaction = Some(commit);
            }
            Message::Commit(end, time) => {
                (self.transaction, self.state.as_of) = (None, time);
                self.arrive(end)?;
            }
            Message::Keepalive(end) if self.transaction.is_none() => self.arrive(end)?,
            Message::Relation(oid, columns) => {
                for feed in self.readers.get(&oid).cloned().iter().flat_map(|it| it.iter()) {
                    if !self.state.feeds[*feed].facts.as_ref().is_some_and(|it| fits(it, &columns))
                    {
                        self.flush(*feed)?;
                        self.live[*feed].decoder = None;
                    }
                }
                self.described.insert(oid, columns.into());
            }
            Message::Truncate(oids) => {
                let readers = oids.iter().filter_map(|it| self.readers.get(it));
                for feed in Vec::from_iter(readers.flat_map(|it| it.iter().copied())) {
                    match self.takes(feed)? {
                        Some(_) if self.is_catching_up(feed) => self.start_over(feed),
                        Some(commit) => {
                            self.flush(feed)?;
                            self.tell(feed, Change::Truncated(commit.0 + 1), Vec::new());
                        }
                        None => {}
                    }
                }
            }
            Message::Keepalive(_) | Message::Other => {}
        }
        Ok(())
    }

    /// All transactions before `position` have been read.
    #[inline]
    fn arrive(&mut self, position: Lsn) -> Result<()> {
        if position > self.state.position {
            (self.state.position, self.is_dirty) = (position, true);
        }
        if self.is_resuming { self.resume_copies() } else { Ok(()) }
    }

    /// The current transaction's commit, if the feed takes its changes now.
    #[inline]
    fn takes(&mut self, feed: usize) -> Result<Option<Lsn>> {
        let commit = self.transaction.ok_or_else(malformed)?;
        if commit < self.state.feeds[feed].from {
            return Ok(None);
        }
        self.live[feed].is_behind |= !self.listens(feed);
        Ok((!self.live[feed].is_behind).then_some(commit))
    }

    #[inline]
    fn change(
        &mut self,
        feed: usize,
        kind: u8,
        oid: u32,
        body: Body,
        commit: Lsn,
        lookout: &mut dyn Lookout,
    ) -> Result<()> {
        if self.live[feed].decoder.is_none() {
            self.fit(feed, oid, lookout)?;
        }
        let (own, Some(decoder)) = (&mut self.state.feeds[feed], &mut self.live[feed].decoder)
        else {
            return Ok(());
        };
        if let Phase::Copying(progress) = &mut own.phase {
            progress.is_touched = true;
            decoder.push_removal(kind, body, commit)?;
        } else if !decoder.push(kind, body, commit)? {
            return self.copy_anew(feed, "a row came without one of its large values");
        }
        if decoder.is_full() { self.flush(feed) } else { Ok(()) }
    }

    /// Gives the feed a decoder, unless its changes are of no use after all.
    #[cold]
    fn fit(&mut self, feed: usize, oid: u32, lookout: &mut dyn Lookout) -> Result<()> {
        let sent = self.described.get(&oid).cloned().ok_or_else(malformed)?;
        let fitting =
            |book: &Self| book.state.feeds[feed].facts.clone().filter(|it| fits(it, &sent));
        if self.is_catching_up(feed) {
            // Without a key, there is no telling which of two equal rows has been copied.
            if fitting(self).is_none_or(|it| it.key.is_empty()) {
                self.start_over(feed);
            }
        } else if fitting(self).is_none() {
            let finding =
                lookout.find(self, self.live[feed].selection, &self.state.feeds[feed].table)?;
            self.looks += 1;
            match finding {
                Some(Ok(facts)) if !fits(&facts, &sent) && facts.oid == oid => {
                    self.copy_anew(feed, "it was altered again before its changes were read")?;
                }
                finding => self.judge(feed, finding.as_ref(), self.looks, lookout)?,
            }
        }
        self.live[feed].decoder = fitting(self).filter(|_| self.listens(feed)).map(Decoder::new);
        Ok(())
    }
}
