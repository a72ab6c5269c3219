//! The first rows of each partition, in some order: top-N, deduplication and `ORDER BY … LIMIT`.
//! Rows that tie are ordered by their bytes, so the result doesn't depend on their arrival.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use freshet_core::Result;
use freshet_eval::{BATCH_ROWS, Rows};
use freshet_state::{Keyed, Keys};
use itertools::{EitherOrBoth, Itertools};

use super::changes::{Outlet, Pending, leading_time, pick};
use super::ranked::{Item, Ranked, compare, head, sorted_items, split};
use super::timers::Timers;
use super::{Context, Operator, Site};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Numbering {
    /// Each row counts, and its number isn't shown. The first `skip` are left out.
    Hidden {
        skip: u64,
    },
    RowNumber,
    Rank,
    DenseRank,
}

pub(crate) struct TopPlan {
    pub input: SchemaRef,
    pub keys: Vec<usize>,
    pub order: Vec<(usize, SortOptions)>,
    /// How many leading columns of the input are kept.
    pub width: usize,
    pub numbering: Numbering,
    /// The greatest number that is wanted.
    pub last: u64,
    /// The kept columns and, unless hidden, the number.
    pub schema: SchemaRef,
    pub input_only_appends: bool,
    /// The first key is a window's edge, and a partition is emitted once, when this horizon passes it.
    pub horizon: Option<usize>,
}

/// A row's number, its item, and how many copies of it have that number.
type Numbered<'a> = (u64, &'a [u8], i64);

impl TopPlan {
    /// Whether a row with `last` others before it is never wanted.
    pub fn is_shortlisted(&self) -> bool {
        self.input_only_appends
            && self.numbering != Numbering::DenseRank
            && (1..BATCH_ROWS as u64).contains(&self.last)
    }

    /// How many of these items are wanted, if no further one could be.
    fn wanted(&self, items: &[Item]) -> Option<usize> {
        let mut passed = 0u64;
        match self.numbering {
            Numbering::Hidden { .. } | Numbering::RowNumber => {
                let last = items.iter().position(|it| {
                    passed += it.1 as u64;
                    passed >= self.last
                });
                last.map(|it| it + 1)
            }
            _ => {
                let count = self.number(items).count();
                (count < items.len()).then_some(count)
            }
        }
    }

    /// The wanted rows of sorted items, in order.
    fn number<'a>(&self, items: &[Item<'a>]) -> impl Iterator<Item = Numbered<'a>> {
        let (mut items, mut current) = (items.iter().copied(), (&[][..], 0i64));
        let (mut passed, mut rank, mut peer) = (0u64, 0, None);
        std::iter::from_fn(move || {
            if current.1 == 0 {
                current = items.next()?;
            }
            let (item, left) = current;
            let (before, mut is_tied) =
                (passed, || peer.replace(split(item).0) == Some(split(item).0));
            let copies = if self.numbering == Numbering::RowNumber { 1 } else { left };
            (passed, current.1) = (passed + copies as u64, left - copies);
            rank = match self.numbering {
                Numbering::Hidden { skip } => {
                    let shown = passed.min(self.last).saturating_sub(before.max(skip));
                    return (before < self.last).then_some((0, item, shown as i64));
                }
                Numbering::Rank | Numbering::DenseRank if is_tied() => rank,
                Numbering::DenseRank => rank + 1,
                Numbering::RowNumber | Numbering::Rank => before + 1,
            };
            (rank <= self.last).then_some((rank, item, copies))
        })
    }

    fn emit(&self, (number, item, _): Numbered, weight: i64, outlet: &mut Outlet) {
        match self.numbering {
            Numbering::Hidden { .. } => outlet.push(&[split(item).1], weight),
            _ => outlet.push(&[split(item).1, &[1], &number.to_le_bytes()], weight),
        }
    }

    fn emit_difference(&self, old: &[Item], new: &[Item], outlet: &mut Outlet) {
        let order = |a: &Numbered, b: &Numbered| a.0.cmp(&b.0).then_with(|| compare(a.1, b.1));
        for pair in self.number(old).merge_join_by(self.number(new), order) {
            match pair {
                EitherOrBoth::Left(old) => self.emit(old, -old.2, outlet),
                EitherOrBoth::Right(new) => self.emit(new, new.2, outlet),
                EitherOrBoth::Both(old, new) => self.emit(new, new.2 - old.2, outlet),
            }
        }
    }
}

pub(crate) struct Top {
    plan: Arc<TopPlan>,
    ranked: Ranked,
    pending: Pending,
    timers: Timers,
    outlet: Outlet,
}

impl Top {
    pub fn new(plan: Arc<TopPlan>, site: &Site) -> Result<Self> {
        let (ranked, mut timers) =
            (Ranked::new("first rows", plan.input_only_appends, site)?, Timers::default());
        if plan.horizon.is_some() {
            timers.set_by_key(&ranked.heads)?;
        }
        let outlet = Outlet::new(&plan.schema, plan.horizon.is_some());
        Ok(Self { plan, ranked, pending: Pending::default(), timers, outlet })
    }

    /// Does some of the work that is waiting. False if there is none.
    fn advance(&mut self, context: &Context) -> Result<bool> {
        let Self { plan, ranked, pending, timers, outlet } = self;
        let mut groups = 0;
        while groups < BATCH_ROWS
            && !outlet.is_full()
            && let Some(group) = pending.next_group(&ranked.heads)
        {
            let key = pending.key(group);
            let tell = |old: &[Item], new: &[Item]| match plan.horizon {
                Some(_) => timers.set(key, leading_time(key.bytes)),
                None => plan.emit_difference(old, new, outlet),
            };
            ranked.update(key, pending.items(group), |it| plan.wanted(it), tell)?;
            groups += 1;
        }
        let Some(horizon) = plan.horizon.filter(|_| groups == 0) else { return Ok(groups > 0) };
        let due = timers.take_before(context.closed[horizon], 1024);
        for key in due.iter() {
            let handle = ranked.heads.open(key)?;
            plan.emit_difference(&[], &head(ranked.heads.value(handle)).1.collect_vec(), outlet);
            ranked.heads.put(handle, &[])?;
        }
        Ok(!due.is_empty())
    }
}

impl Operator for Top {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        let keys = Keys::new(&pick(&rows.batch, &self.plan.keys), rows.len())?;
        let payload = rows.batch.project(&(0..self.plan.width).collect_vec())?;
        self.pending.push(&keys, sorted_items(&rows, &self.plan.order, &payload)?);
        if self.pending.bytes() > context.buffer_bytes {
            self.pending.sort();
        }
        Ok(())
    }

    fn end_tick(&mut self, _: &mut Context) -> Result<()> {
        self.pending.sort();
        Ok(())
    }

    fn pull(&mut self, context: &mut Context) -> Result<Option<Rows>> {
        match self.outlet.pull()? {
            None if self.advance(context)? => Ok(Some(self.outlet.pull_or_none()?)),
            rows => Ok(rows),
        }
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        self.ranked.tables().collect()
    }

    fn other_memory(&self) -> usize {
        self.timers.memory()
    }
}
