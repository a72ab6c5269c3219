//! Acts on what the catalog says, and on what people ask for.
//!
//! The catalog is of now, and the stream of the past. So a survey is applied to a table that is
//! being followed only once the stream has come to where it was taken.

use std::sync::Arc;

use freshet_core::Result;
use freshet_core::database::Wishes;
use freshet_core::journal::Change;
use itertools::Itertools;

use super::{Book, Live};
use crate::catalog::Partition;
use crate::journal::drift;
use crate::journal::facts::Facts;
use crate::journal::state::{Feed, Phase, State};
use crate::journal::survey::{Finding, Findings};

/// What the book asks of the server.
pub(in crate::journal) trait Lookout {
    /// One table of a selection, as it is now.
    fn find(&mut self, book: &Book, selection: usize, table: &str) -> Result<Option<Finding>>;

    fn is_empty(&mut self, facts: &Facts, partition: &Partition) -> bool;
}

impl Book {
    fn finding<'a>(&self, feed: usize, findings: &'a Findings) -> Option<&'a Finding> {
        findings.get(&(self.live[feed].selection, self.state.feeds[feed].table.clone()))
    }

    /// Does at once what doesn't depend on the stream. Gives the number of this look.
    pub fn notice(&mut self, findings: &Findings, wishes: &Wishes) -> Result<u64> {
        let known =
            self.all().map(|it| (self.live[it].selection, self.state.feeds[it].table.clone()));
        let known: std::collections::BTreeSet<_> = known.collect();
        for (selection, table) in findings.keys().filter(|it| !known.contains(it)).cloned() {
            let name = self.plan.wanted[selection].name.clone();
            let asked =
                wishes.get(&(name.to_string(), table.to_string())).map_or(0, |it| it.copies);
            let (from, phase) = (self.state.position, Phase::Dropped);
            self.state.feeds.push(Feed {
                selection: name,
                table,
                phase,
                from,
                facts: None,
                asked,
                copies: 0,
            });
            self.live.push(Live { selection, ..Live::default() });
        }
        for feed in self.all() {
            let Feed { phase, copies, .. } = &self.state.feeds[feed];
            match (phase, self.finding(feed, findings)) {
                (Phase::Following | Phase::Paused { .. }, _) | (Phase::Dropped, None) => {}
                (Phase::Dropped | Phase::SetAside { is_in_catalog: true, .. }, Some(Ok(facts))) => {
                    let reason = if *copies == 0 { "it is new" } else { "it is back" };
                    self.enter(feed, Phase::Due(reason.into()))?;
                    self.state.feeds[feed].facts = Some(facts.clone());
                }
                (_, Some(Ok(_))) => {}
                (_, Some(Err(problem))) => self.set_aside(feed, problem, true)?,
                (_, None) => self.lose_table(feed)?,
            }
        }
        self.find_readers();
        self.looks += 1;
        Ok(self.looks)
    }

    /// Applies a look that the stream has come to. True if it has left every feed up to date.
    pub fn review(
        &mut self,
        findings: &Findings,
        look: u64,
        lookout: &mut dyn Lookout,
    ) -> Result<bool> {
        let mut is_settled = true;
        for feed in self.all() {
            if self.state.feeds[feed].phase == Phase::Following {
                match self.live[feed].is_behind || self.live[feed].look > look {
                    true => is_settled = false,
                    false => self.judge(feed, self.finding(feed, findings), look, lookout)?,
                }
            }
            is_settled &=
                !matches!(self.state.feeds[feed].phase, Phase::Due(_) | Phase::Copying(_));
        }
        Ok(is_settled)
    }

    pub(super) fn judge(
        &mut self,
        feed: usize,
        finding: Option<&Finding>,
        look: u64,
        lookout: &mut dyn Lookout,
    ) -> Result<()> {
        self.live[feed].look = look;
        let (old, new) = match (self.state.feeds[feed].facts.clone(), finding) {
            (Some(old), Some(Ok(new))) if old != *new => (old, new),
            (_, Some(Ok(_))) => return Ok(()),
            (_, Some(Err(problem))) => return self.set_aside(feed, problem, true),
            (_, None) => return self.lose_table(feed),
        };
        let added = new.partitions.iter().filter(|it| !old.partitions.contains(it));
        let added = added.filter(|it| !drift::was_always_sent(&old, it));
        let empty = added.filter(|it| lookout.is_empty(new, it)).map(|it| it.oid).collect_vec();
        if let Some(reason) = drift::needs_copy(&old, new, |it| empty.contains(&it.oid)) {
            return self.copy_anew(feed, &reason);
        }
        self.flush(feed)?;
        if old.layout() != new.layout() {
            self.tell(feed, Change::Reshaped(new.layout()), Vec::new());
        }
        (self.state.feeds[feed].facts, self.live[feed].decoder) = (Some(Arc::clone(new)), None);
        self.is_dirty = true;
        Ok(())
    }

    fn lose_table(&mut self, feed: usize) -> Result<()> {
        if self.is_query(feed) {
            return self.set_aside(feed, "it was dropped", true);
        }
        let table = &*self.state.feeds[feed].table;
        tracing::warn!(table, "it was dropped, renamed or excluded; its mirror stays as it is");
        self.enter(feed, Phase::Dropped)?;
        self.tell(feed, Change::Dropped, Vec::new());
        Ok(())
    }

    /// Pauses, resumes and copies as asked. A paused table holds back only so much of the log.
    pub fn grant(&mut self, wishes: &Wishes) -> Result<()> {
        for feed in self.all() {
            let State { feeds, position, warn_retained_wal, .. } = &mut self.state;
            let own = &mut feeds[feed];
            let wish = wishes.get(&(own.selection.to_string(), own.table.to_string()));
            let wish = wish.copied().unwrap_or_default();
            let wants_copy = std::mem::replace(&mut own.asked, wish.copies) < wish.copies;
            let is_far = position.bytes_past(own.from) > *warn_retained_wal;
            self.is_dirty |= wants_copy;
            match (&own.phase, wish.is_paused) {
                (Phase::Dropped, _) => {}
                (Phase::Paused { is_held: true }, true) if wants_copy || is_far => {
                    self.enter(feed, Phase::Paused { is_held: false })?;
                }
                (Phase::Paused { .. }, true) => {}
                (phase, true) => {
                    let is_held = *phase == Phase::Following && !wants_copy;
                    self.enter(feed, Phase::Paused { is_held })?;
                }
                _ if wants_copy => self.copy_anew(feed, "that was asked for")?,
                (Phase::Paused { is_held: true }, _) => self.enter(feed, Phase::Following)?,
                (Phase::Paused { .. }, _) => self.copy_anew(feed, "it was paused")?,
                _ => {}
            }
        }
        Ok(())
    }
}
