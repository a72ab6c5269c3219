//! Whatever is a function of a partition's rows in order: `OVER` windows, sessions and `ASOF` joins.
//! Each gives every row some more columns. The operator keeps the rows, and decides when to ask.
//!
//! Rows that tie are ordered by their bytes, so the result doesn't depend on their arrival.

mod asof;
mod over;
mod running;
mod session;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{SchemaRef, TimestampMicrosecondType};
use freshet_core::Result;
use freshet_core::batch::assemble;
use freshet_core::time::Micros;
use freshet_eval::{BATCH_ROWS, Rows};
use freshet_state::bag::{self, Items};
use freshet_state::{ByteRows, Keyed, Keys, decode};

pub(crate) use self::asof::Asof;
pub(crate) use self::over::{Lookback, Over};
pub(crate) use self::running::{Running, RunningKind};
pub(crate) use self::session::Sessions;
use super::changes::{Outlet, Pending, leading_time, net, pick, types_of};
use super::ranked::{Item, settle, sorted_items, split};
use super::timers::Timers;
use super::{Context, Operator, Site};

pub(crate) trait Function: Send + Sync {
    /// The further columns of `rows`, which are these partitions, one after the other.
    fn compute(&self, rows: &RecordBatch, partitions: &[Range<usize>]) -> Result<Vec<ArrayRef>>;

    /// In event time: the further columns of the rows that are newly final, and anything for others.
    fn advance(
        &self,
        rows: &RecordBatch,
        partitions: &mut [Progress],
        closed: Micros,
    ) -> Result<Vec<ArrayRef>>;

    /// In event time: how long after its time a row is first worth looking at.
    fn delay(&self) -> Micros {
        0
    }
}

/// One partition in event time. All places are rows of the whole batch.
pub(crate) struct Progress<'a> {
    pub rows: Range<usize>,
    /// The times of all rows of the batch.
    pub times: &'a [Micros],
    /// The rows before this have been emitted.
    pub emitted: usize,
    /// The rows before this are final. It starts as those whose time has passed.
    pub ready: usize,
    /// Those of the final rows that are still needed. It starts as none, at `ready`.
    pub kept: Range<usize>,
    /// What stands for the rows that were dropped, in the function's own words.
    pub carry: Vec<u8>,
    /// When more is final. It starts as the time of the first row that isn't ready.
    pub next: Option<Micros>,
}

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    /// A partition that changes is computed as it was and as it is, and the difference is emitted.
    Updating,
    /// The first key is a window's edge. A partition is computed once, when this horizon passes it.
    Closing(usize),
    /// Rows are in order of the column `time`, and each is emitted once, when it is final.
    InOrder { horizon: usize, time: usize },
}

pub(crate) struct PartitionPlan {
    pub keys: Vec<usize>,
    pub order: Vec<(usize, SortOptions)>,
    /// The leading columns of the input, which are kept.
    pub rows: SchemaRef,
    /// Those, and the function's.
    pub schema: SchemaRef,
    pub function: Box<dyn Function>,
    pub mode: Mode,
}

pub(crate) struct Partitions {
    plan: Arc<PartitionPlan>,
    rows: Keyed,
    /// In event time, `rows` has only those that wait, and this has each partition's [`Note`].
    notes: Keyed,
    pending: Pending,
    timers: Timers,
    outlet: Outlet,
}

/// Some partitions' sorted items, each as often as it is there.
#[derive(Default)]
struct Gathered {
    items: ByteRows,
    partitions: Vec<Range<usize>>,
}

impl Gathered {
    fn push(&mut self, items: &mut Vec<Item>) {
        settle(items);
        let first = self.items.len();
        for (item, weight) in items {
            (0..*weight).for_each(|_| self.items.push(&[item]));
        }
        self.partitions.push(first..self.items.len());
    }

    fn decode(&self, schema: &SchemaRef) -> Result<RecordBatch> {
        let mut rows: Vec<_> = self.items.iter().map(|it| split(it).1).collect();
        assemble(schema, decode(&types_of(schema), &mut rows)?, self.items.len())
    }

    /// Each row of output.
    fn compute(&self, plan: &PartitionPlan) -> Result<ByteRows> {
        let mut rows = ByteRows::default();
        if !self.items.is_empty() {
            let partitions: Vec<_> =
                self.partitions.iter().filter(|it| !it.is_empty()).cloned().collect();
            let more =
                plan.encode(plan.function.compute(&self.decode(&plan.rows)?, &partitions)?)?;
            self.items
                .iter()
                .zip(more.iter())
                .for_each(|(item, more)| rows.push(&[split(item).1, more]));
        }
        Ok(rows)
    }
}

impl PartitionPlan {
    fn encode(&self, columns: Vec<ArrayRef>) -> Result<ByteRows> {
        let fields = &self.schema.fields()[self.rows.fields().len()..];
        let cast = columns
            .iter()
            .zip(fields)
            .map(|(it, field)| arrow::compute::cast(it, field.data_type()));
        ByteRows::encode(&cast.collect::<Result<Vec<_>, _>>()?, columns[0].len())
    }
}

/// What a partition keeps of the rows that it has emitted.
struct Note<'a> {
    next: Option<Micros>,
    carry: &'a [u8],
    rows: Items<'a>,
}

impl<'a> Note<'a> {
    /// It is a bag whose first item is the carry, with `next` for its weight.
    fn read(note: &'a [u8]) -> Self {
        let mut rows = Items(note);
        let (carry, next) = rows.next().unwrap_or((&[], Micros::MAX));
        Self { next: (next < Micros::MAX).then_some(next), carry, rows }
    }

    fn write(it: &Progress, items: &ByteRows, out: &mut Vec<u8>) {
        if !it.kept.is_empty() || !it.carry.is_empty() {
            bag::push(out, &it.carry, it.next.unwrap_or(Micros::MAX));
            it.kept.clone().for_each(|row| bag::push(out, items.get(row), 1));
        }
    }
}

impl Partitions {
    pub fn new(plan: Arc<PartitionPlan>, site: &Site) -> Result<Self> {
        let (rows, notes) = (site.table("rows")?, site.table("progress")?);
        let mut timers = Timers::default();
        notes.scan_restored(|key, note| {
            Note::read(note).next.inspect(|next| timers.set(key, *next));
            Ok(())
        })?;
        match plan.mode {
            Mode::Updating => {}
            Mode::Closing(_) => timers.set_by_key(&rows)?,
            // Looking at a partition sets its timer rightly.
            Mode::InOrder { .. } => rows.scan_restored(|key, _| {
                timers.set(key, Micros::MIN);
                Ok(())
            })?,
        }
        let outlet = Outlet::new(&plan.schema, !matches!(plan.mode, Mode::Updating));
        Ok(Self { plan, rows, notes, pending: Pending::default(), timers, outlet })
    }

    fn update(&mut self) -> Result<bool> {
        let (mut old, mut new) = (Gathered::default(), Gathered::default());
        while old.items.len() + new.items.len() < BATCH_ROWS
            && let Some(group) = self.pending.next_group(&self.rows)
        {
            let handle = self.rows.open(self.pending.key(group))?;
            let mut items: Vec<Item> = self.rows.items(handle).collect();
            old.push(&mut items);
            items.extend(self.pending.items(group));
            new.push(&mut items);
            for (item, weight) in net(self.pending.items(group)) {
                self.rows.add(self.pending.key(group), item, weight)?;
            }
        }
        let (gone, come) = (old.compute(&self.plan)?, new.compute(&self.plan)?);
        for (row, weight) in
            net(gone.iter().map(|it| (it, -1)).chain(come.iter().map(|it| (it, 1))))
        {
            self.outlet.push(&[row], weight);
        }
        Ok(!new.partitions.is_empty())
    }

    /// The partitions whose timers are due, up to about a batch of rows.
    fn gather_due(&mut self, closed: Micros) -> Result<(Keys, Gathered)> {
        let (mut keys, mut gathered) = (Keys::default(), Gathered::default());
        while gathered.items.len() < BATCH_ROWS {
            let due = self.timers.take_before(closed, 16);
            if due.is_empty() {
                break;
            }
            for key in due.iter() {
                let (waiting, note) = (self.rows.open(key)?, self.notes.open(key)?);
                let emitted = Note::read(self.notes.value(note)).rows;
                gathered.push(&mut emitted.chain(self.rows.items(waiting)).collect());
                keys.push(key);
            }
        }
        Ok((keys, gathered))
    }

    fn close(&mut self, closed: Micros) -> Result<bool> {
        let (keys, gathered) = self.gather_due(closed)?;
        gathered.compute(&self.plan)?.iter().for_each(|row| self.outlet.push(&[row], 1));
        keys.iter().try_for_each(|key| self.rows.remove(key))?;
        Ok(!keys.is_empty())
    }

    fn advance(&mut self, closed: Micros, time: usize) -> Result<bool> {
        let (keys, gathered) = self.gather_due(closed)?;
        if gathered.items.is_empty() {
            return Ok(!keys.is_empty());
        }
        let batch = gathered.decode(&self.plan.rows)?;
        let times = batch.column(time).as_primitive::<TimestampMicrosecondType>().values();
        let (notes, mut all) = (self.notes.open_all(&keys)?, Vec::new());
        for (rows, note) in gathered.partitions.iter().cloned().zip(&notes) {
            let Note { carry, rows: emitted, .. } = Note::read(self.notes.value(*note));
            let emitted = emitted.count();
            let ready = rows.start + times[rows.clone()].partition_point(|it| *it < closed);
            let (emitted, next) = (rows.start + emitted, times[ready..rows.end].first().copied());
            all.push(Progress {
                rows,
                times,
                emitted,
                ready,
                kept: ready..ready,
                carry: carry.to_vec(),
                next,
            });
        }
        let more = self.plan.encode(self.plan.function.advance(&batch, &mut all, closed)?)?;
        let (items, mut kept) = (&gathered.items, Vec::new());
        for ((key, note), it) in keys.iter().zip(notes).zip(all) {
            for row in it.emitted..it.ready {
                self.outlet.push(&[split(items.get(row)).1, more.get(row)], 1);
            }
            if it.ready > it.emitted {
                kept.clear();
                (it.ready..it.rows.end).for_each(|row| bag::push(&mut kept, items.get(row), 1));
                let handle = self.rows.open(key)?;
                self.rows.put(handle, &[&kept])?;
            }
            kept.clear();
            Note::write(&it, items, &mut kept);
            self.notes.put(note, &[&kept])?;
            it.next.inspect(|next| self.timers.set(key, closed.max(*next)));
        }
        Ok(true)
    }
}

impl Operator for Partitions {
    fn push(&mut self, rows: Rows, context: &mut Context) -> Result<()> {
        let plan = &self.plan;
        let keys = Keys::new(&pick(&rows.batch, &plan.keys), rows.len())?;
        let payload = rows.batch.project(&(0..plan.rows.fields().len()).collect::<Vec<_>>())?;
        let items = sorted_items(&rows, &plan.order, &payload)?;
        let times = match plan.mode {
            Mode::Updating => {
                self.pending.push(&keys, items);
                if self.pending.bytes() > context.buffer_bytes {
                    self.pending.sort();
                }
                return Ok(());
            }
            Mode::Closing(_) => None,
            Mode::InOrder { time, .. } => {
                Some(rows.batch.column(time).as_primitive::<TimestampMicrosecondType>())
            }
        };
        for (row, (key, item)) in keys.iter().zip(items.rows.iter()).enumerate() {
            self.rows.add(key, item, 1)?;
            let due = times.map(|it| it.value(row).saturating_add(plan.function.delay()));
            self.timers.set(key, due.unwrap_or_else(|| leading_time(key.bytes)));
        }
        Ok(())
    }

    fn end_tick(&mut self, _: &mut Context) -> Result<()> {
        self.pending.sort();
        Ok(())
    }

    fn pull(&mut self, context: &mut Context) -> Result<Option<Rows>> {
        if let Some(rows) = self.outlet.pull()? {
            return Ok(Some(rows));
        }
        let has_worked = match self.plan.mode {
            Mode::Updating => self.update()?,
            Mode::Closing(horizon) => self.close(context.closed[horizon])?,
            Mode::InOrder { horizon, time } => self.advance(context.closed[horizon], time)?,
        };
        has_worked.then(|| self.outlet.pull_or_none()).transpose()
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        vec![&mut self.rows, &mut self.notes]
    }

    fn other_memory(&self) -> usize {
        self.timers.memory()
    }
}
