//! A symmetric hash join. Each side keeps a bag of rows for each key. A change to one side meets the
//! other's bag, and weights multiply.
//!
//! A *preserved* side (of an outer, semi, anti or mark join) must also know whether each of its rows
//! has a match. Without a further condition, that is whether the other side has rows of the key,
//! which is counted. With one, each row's matches are counted. When a count comes to 0 or leaves it,
//! the row *flips*: its old form goes, and its new one comes.
//!
//! In event time, rows are dropped once nothing can match them any more, and only then does a
//! preserved side say how they fared. So nothing is ever taken back.

mod held;
mod lone;
mod probe;

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::Array;
use arrow::buffer::NullBuffer;
use arrow::datatypes::SchemaRef;
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_eval::{Rows, Step};
use freshet_state::bag::{self, Items};
use freshet_state::{Keyed, Keys};

use self::held::Held;
pub(crate) use self::lone::Preserve;
use self::lone::{Lone, Matches};
use self::probe::Probe;
use super::changes::{leading_time, pick};
use super::timers::Timers;
use super::{Context, Operator, Site};

pub(crate) struct JoinPlan {
    pub sides: [SidePlan; 2],
    pub null_equals_null: bool,
    /// Over the left columns and then the right.
    pub condition: Option<Step>,
    /// The left columns and then the right, and then one for the place of a pair.
    pub pairs: SchemaRef,
    pub emits_pairs: bool,
    pub schema: SchemaRef,
    pub only_appends: bool,
    /// In event time. Each side's last column, which is no part of its rows, is then its time.
    pub horizon: Option<usize>,
}

pub(crate) struct SidePlan {
    /// The leading columns of the input, which are its rows.
    pub schema: SchemaRef,
    pub keys: Vec<usize>,
    pub only_appends: bool,
    pub preserve: Option<Preserve>,
    /// In event time: how much later than a row a match of it can be.
    pub reach: Micros,
}

impl JoinPlan {
    /// Whether matches are found row by row, and not just counted by key.
    fn compares_rows(&self) -> bool {
        self.condition.is_some() || self.horizon.is_some()
    }

    fn keeps(&self, side: usize) -> bool {
        self.emits_pairs || self.compares_rows() || self.sides[side].preserve.is_some()
    }

    /// The bytes of time that an item starts with.
    fn time_bytes(&self) -> usize {
        if self.horizon.is_some() { 9 } else { 0 }
    }
}

/// What probes read and change.
struct Tables {
    rows: [Keyed; 2],
    matches: Matches,
    timers: [Timers; 2],
    lone: Lone,
}

pub(crate) struct Join {
    plan: Arc<JoinPlan>,
    tables: Tables,
    held: Held,
    ready: VecDeque<(usize, Rows)>,
    probe: Option<Probe>,
}

impl Join {
    pub fn new(plan: Arc<JoinPlan>, site: &Site) -> Result<Self> {
        let rows = [site.table("left rows")?, site.table("right rows")?];
        let mut timers = <[Timers; 2]>::default();
        for side in (0..2).filter(|_| plan.horizon.is_some()) {
            rows[side].scan_restored(|key, items| {
                let first = Items(items).map(|(item, _)| leading_time(item)).min();
                first
                    .inspect(|it| timers[side].set(key, it.saturating_add(plan.sides[side].reach)));
                Ok(())
            })?;
        }
        let tables = Tables { rows, matches: Matches::new(site)?, timers, lone: Lone::new(&plan) };
        let (held, ready) = Default::default();
        Ok(Self { plan, tables, held, ready, probe: None })
    }

    fn take(&mut self, side: usize, rows: Rows, context: &Context) -> Result<()> {
        if self.plan.sides.iter().all(|it| it.only_appends) {
            self.ready.push_back((side, rows));
            return Ok(());
        }
        self.held.push(side, rows);
        if self.held.bytes > context.buffer_bytes {
            self.held.release(&mut self.ready)
        } else {
            Ok(())
        }
    }

    /// Rows with a NULL key or time match nothing, so they needn't be kept.
    fn start(&mut self, side: usize, rows: Rows) -> Result<()> {
        let (plan, own) = (&self.plan, &self.plan.sides[side]);
        let mut needed = if plan.null_equals_null { vec![] } else { pick(&rows.batch, &own.keys) };
        needed.extend(rows.batch.columns().last().filter(|_| plan.horizon.is_some()).cloned());
        let present = needed.iter().fold(None, |all: Option<NullBuffer>, column| {
            NullBuffer::union(all.as_ref(), column.logical_nulls().as_ref())
        });
        let rows = match present.map(NullBuffer::into_inner) {
            Some(present) => {
                if own.preserve.is_some() {
                    self.tables.lone.never_matched(side, &rows.clone().filter(!&present)?)?;
                }
                rows.filter(present)?
            }
            None => rows,
        };
        self.probe = Some(Probe::new(plan, side, rows, &mut self.tables)?);
        Ok(())
    }

    /// Drops some rows that nothing can match any more. False if there are none.
    fn expire(&mut self, closed: Micros) -> Result<bool> {
        let Tables { rows, matches, timers, lone } = &mut self.tables;
        let mut kept = Vec::new();
        for (side, plan) in self.plan.sides.iter().enumerate() {
            let due: Keys = timers[side].take_before(closed, 1024);
            for key in due.iter() {
                let handle = rows[side].open(key)?;
                kept.clear();
                for (item, weight) in rows[side].items(handle) {
                    let last_chance = leading_time(item).saturating_add(plan.reach);
                    if last_chance >= closed {
                        bag::push(&mut kept, item, weight);
                        timers[side].set(key, last_chance);
                    } else if plan.preserve.is_some() {
                        let is_matched = matches.forget(side, key, item, weight)?;
                        lone.push(side, &item[self.plan.time_bytes()..], is_matched, weight);
                    }
                }
                rows[side].put(handle, &[&kept])?;
            }
            if !due.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Operator for Join {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        self.take(0, rows, context)
    }

    fn push_right(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        self.take(1, rows, context)
    }

    fn end_tick(&mut self, _: &mut Context) -> Result<()> {
        self.held.release(&mut self.ready)
    }

    fn pull(&mut self, context: &mut Context) -> Result<Option<Rows>> {
        if let Some(rows) = self.tables.lone.outlet.pull()? {
            return Ok(Some(rows));
        }
        if let Some(probe) = &mut self.probe {
            let pairs = probe.advance(&self.plan, &mut self.tables, &mut context.rejects)?;
            self.probe.take_if(|it| it.is_done());
            if pairs.is_some() {
                return Ok(pairs);
            }
        } else if let Some((side, rows)) = self.ready.pop_front() {
            self.start(side, rows)?;
        } else if !self.plan.horizon.map_or(Ok(false), |it| self.expire(context.closed[it]))? {
            return Ok(None);
        }
        self.tables.lone.outlet.pull_or_none().map(Some)
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        let Tables { rows: [left, right], matches, .. } = &mut self.tables;
        vec![left, right, &mut matches.table]
    }

    fn is_amid_a_key(&self) -> bool {
        self.probe.as_ref().is_some_and(Probe::is_amid_a_key)
    }

    fn other_memory(&self) -> usize {
        self.tables.timers.iter().map(Timers::memory).sum()
    }
}
