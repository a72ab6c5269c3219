//! What a checkpoint keeps of a journal.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use freshet_core::journal::{Place, Reach};
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::facts::Facts;
use super::lsn::Lsn;
use super::wanted::Plan;

const VERSION: u64 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct State {
    version: u64,
    /// Set once the slot exists.
    pub anchor: Option<Anchor>,
    /// How often the slot was lost. Positions from before a loss mean nothing after it.
    pub losses: u32,
    pub last_loss: Option<String>,
    /// The stream has given all transactions before this.
    pub position: Lsn,
    /// The server's time at that position.
    pub as_of: Micros,
    pub warn_retained_wal: u64,
    /// How each table was put into a publication of our own, by its oid.
    pub clauses: Arc<BTreeMap<u32, String>>,
    /// The tables that queries read have all been at one position, and must be at each checkpoint.
    pub has_been_whole: bool,
    pub feeds: Vec<Feed>,
}

/// What the positions are positions in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Anchor {
    pub system: String,
    pub timeline: u32,
    pub slot: String,
    pub owns_slot: bool,
    pub is_temporary: bool,
    pub publication: String,
    /// Its oid and its version. What it didn't send under another can't be known.
    pub publication_id: (u32, u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Feed {
    pub selection: Arc<str>,
    pub table: Arc<str>,
    pub phase: Phase,
    /// It has all transactions before this, and no other.
    pub from: Lsn,
    /// The table as it was there.
    pub facts: Option<Arc<Facts>>,
    /// The count of wishes for a new copy, when they were last seen to.
    pub asked: u64,
    pub copies: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    /// It waits for a copy, for this reason.
    Due(Arc<str>),
    Copying(Progress),
    Following,
    /// While it `is_held`, the slot keeps its changes, and it needs no new copy.
    Paused {
        is_held: bool,
    },
    /// Unless the cause `is_in_catalog`, where its end will show, it stays so until asked.
    SetAside {
        cause: Arc<str>,
        is_in_catalog: bool,
    },
    Dropped,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The pages that have been copied, in order.
    pub done: Vec<Range<u32>>,
    pub pages: u32,
    /// The oldest transaction that the copy's first snapshot didn't see.
    pub since: u32,
    /// The table was written between two of the copy's snapshots.
    pub is_touched: bool,
}

impl Progress {
    pub fn add(&mut self, pages: Range<u32>) {
        let all = self.done.drain(..).chain([pages]).sorted_by_key(|it| it.start);
        let join = |a: Range<u32>, b: Range<u32>| match a.end >= b.start {
            true => Ok(a.start..a.end.max(b.end)),
            false => Err((a, b)),
        };
        self.done = all.coalesce(join).collect();
    }

    pub fn left(&self) -> impl Iterator<Item = Range<u32>> {
        let starts = [0].into_iter().chain(self.done.iter().map(|it| it.end));
        let ends = self.done.iter().map(|it| it.start).chain([self.pages]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|it| !it.is_empty())
    }
}

impl Feed {
    /// Whether it will want the transactions from its position on.
    pub fn holds(&self) -> bool {
        use Phase::*;
        matches!(self.phase, Due(_) | Copying(_) | Following | Paused { is_held: true })
    }
}

impl State {
    pub fn load(saved: &Value) -> Result<Self> {
        if saved.is_null() {
            return Ok(Self { version: VERSION, ..Self::default() });
        }
        if saved["version"].as_u64().is_some_and(|version| version > VERSION) {
            return Err(Error::failed("the checkpoint was written by a newer version of Freshet"));
        }
        Self::deserialize(saved)
            .map_err(|it| Error::data(format!("the checkpoint's journal is damaged: {it}")))
    }

    /// The slot must keep all that comes from here on.
    pub fn floor(&self) -> Lsn {
        self.feeds.iter().filter(|it| it.holds()).map(|it| it.from).fold(self.position, Lsn::min)
    }

    /// Fits it to the script of a new run, which also tries again what had failed.
    pub fn restart(&mut self, plan: &Plan, lost: &[(usize, String)]) {
        self.warn_retained_wal = plan.options.warn_retained_wal().0;
        self.feeds.retain(|it| plan.selection(&it.selection).is_some());
        for feed in &mut self.feeds {
            let selection = plan.selection(&feed.selection);
            let is_lost = lost.iter().any(|it| Some(it.0) == selection && it.1 == *feed.table);
            feed.phase = match feed.phase {
                Phase::Paused { .. } if is_lost => Phase::Paused { is_held: false },
                Phase::Copying(_) | Phase::Following if is_lost => {
                    Phase::Due("its mirror is not as it was left".into())
                }
                Phase::SetAside { is_in_catalog: false, .. } => Phase::Due("it had failed".into()),
                _ => continue,
            };
            feed.from = self.position;
        }
    }

    /// Starts from `position` of a slot that doesn't go on from the old one.
    pub fn lose(&mut self, cause: String, position: Lsn) {
        for feed in &mut self.feeds {
            feed.phase = match feed.phase {
                Phase::Paused { .. } => Phase::Paused { is_held: false },
                _ if feed.holds() => Phase::Due(cause.as_str().into()),
                _ => continue,
            };
            feed.from = position;
        }
        (self.losses, self.last_loss, self.position) = (self.losses + 1, Some(cause), position);
    }
}

impl Place for State {
    fn save(&self) -> Result<Value> {
        serde_json::to_value(self).map_err(Error::internal)
    }

    fn is_complete(&self) -> bool {
        self.has_been_whole
    }

    fn reaches(&self, connection: &str) -> Option<Vec<(Arc<str>, Reach)>> {
        Some(vec![(connection.into(), Reach::Log(self.feeds.iter().map(|it| it.from.0).min()?))])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_left_until_they_are_done_in_any_order() {
        let mut progress = Progress { pages: 10, ..Progress::default() };
        [6..8, 0..2, 2..4].into_iter().for_each(|it| progress.add(it));
        assert_eq!(progress.done, [0..4, 6..8]);
        assert_eq!(progress.left().collect_vec(), [4..6, 8..10]);
    }

    #[test]
    fn the_stored_form_is_fixed_and_a_newer_one_is_refused() {
        let stored: Value = serde_json::from_str(include_str!("state-1.json")).unwrap();
        assert_eq!(State::load(&stored).unwrap().save().unwrap(), stored);
        let newer = State::load(&serde_json::json!({"version": 2}));
        assert!(newer.unwrap_err().to_string().contains("newer version"));
    }
}
