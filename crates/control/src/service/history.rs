//! The statements that are under way, and the last that ended. They are kept in memory only.

use std::collections::{BTreeMap, VecDeque};

use freshet_core::{Cause, Error, Result};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::rows::{At, rows};

rows! {
    pub struct QueryRow {
        id: String,
        user_name: String,
        /// `rest`, `flight`, `pgwire` or `job`.
        door: &'static str,
        /// Its first 10 KiB, with literal credentials hidden, and without its parameters' values.
        sql: String,
        /// `queued`, `running`, `finished`, `failed`, `cancelled` or `refused`.
        state: &'static str,
        started_at: At,
        seconds: f64,
        /// Those that it gave or wrote.
        rows: u64,
        error: Option<String>,
    }

    pub struct PlanRow {
        id: String,
        user_name: String,
        /// The first 16 KiB of that of its last query.
        plan: String,
    }
}

pub(crate) struct History {
    size: usize,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    going: BTreeMap<String, (QueryRow, CancellationToken)>,
    ended: VecDeque<QueryRow>,
    plans: BTreeMap<String, String>,
    sums: BTreeMap<(&'static str, &'static str), (u64, f64)>,
}

impl History {
    pub(super) fn new(size: usize) -> Self {
        Self { size, kept: Mutex::default() }
    }

    pub(super) fn begin(&self, query: QueryRow, cancel: CancellationToken) {
        self.kept.lock().going.insert(query.id.clone(), (query, cancel));
    }

    pub(super) fn update(&self, id: &str, change: impl FnOnce(&mut QueryRow)) {
        if let Some((query, _)) = self.kept.lock().going.get_mut(id) {
            change(query);
        }
    }

    pub(super) fn end(&self, id: &str) {
        let Kept { going, ended, plans, sums } = &mut *self.kept.lock();
        let Some((query, _)) = going.remove(id) else { return };
        let (count, seconds) = sums.entry((query.door, query.state)).or_default();
        (*count, *seconds) = (*count + 1, *seconds + query.seconds);
        ended.push_back(query);
        ended
            .drain(..ended.len().saturating_sub(self.size))
            .for_each(|it| _ = plans.remove(&it.id));
    }

    pub(super) fn note_plan(&self, id: &str, plan: &str) {
        self.kept.lock().plans.insert(id.into(), plan.into());
    }

    pub fn plans(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<PlanRow> {
        let kept = self.kept.lock();
        let all = kept
            .ended
            .iter()
            .chain(kept.going.values().map(|it| &it.0))
            .filter(|it| is_wanted(&it.id));
        all.filter_map(|it| {
            Some(PlanRow {
                id: it.id.clone(),
                user_name: it.user_name.clone(),
                plan: kept.plans.get(&it.id)?.clone(),
            })
        })
        .collect()
    }

    /// Oldest first.
    pub fn list(&self, now: At) -> Vec<QueryRow> {
        let kept = self.kept.lock();
        let so_far = |(it, _): &(QueryRow, _)| QueryRow {
            seconds: (now.0 - it.started_at.0) as f64 / 1e6,
            ..it.clone()
        };
        let mut all =
            Vec::from_iter(kept.ended.iter().cloned().chain(kept.going.values().map(so_far)));
        all.sort_by_key(|it| it.started_at.0);
        all
    }

    pub fn is_of(&self, id: &str, user: &str) -> bool {
        self.kept.lock().going.get(id).is_some_and(|it| it.0.user_name == user)
    }

    pub fn cancel(&self, id: &str) -> Result<()> {
        let cancelled = self.kept.lock().going.get(id).map(|it| it.1.cancel());
        cancelled.ok_or_else(|| {
            Error::invalid(format!("no query `{id}` is under way")).because(Cause::Missing)
        })
    }

    pub(super) fn cancel_all(&self) {
        self.kept.lock().going.values().for_each(|it| it.1.cancel());
    }

    pub(super) fn is_idle(&self) -> bool {
        self.kept.lock().going.is_empty()
    }

    pub(super) fn sums(&self) -> Vec<(&'static str, &'static str, u64, f64)> {
        self.kept.lock().sums.iter().map(|(key, sum)| (key.0, key.1, sum.0, sum.1)).collect()
    }
}
