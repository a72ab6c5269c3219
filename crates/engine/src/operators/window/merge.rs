//! Collects the partials of this worker's keys, and emits each window once, when it closes.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take_arrays};
use arrow::datatypes::{Int64Type, Schema, TimestampMicrosecondType};
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_eval::{BATCH_ROWS, Rows};
use freshet_state::{KeyGroups, Keyed, key_groups};
use serde::{Deserialize, Serialize};

use super::WindowPlan;
use super::aside::Aside;
use super::panes::{Panes, starts};
use crate::checkpoint::{Handover, Restored, RunLog};
use crate::operators::groups::Groups;
use crate::operators::{Context, Operator, Site};
use crate::plan::Edge;
use crate::sources::Mark;

/// Windows are closed together while they hold about this many partials, and otherwise one by one.
const ROWS_AT_ONCE: usize = 16 * 1024;
/// Raised when an accumulator's partial changes its layout or meaning.
const PARTIALS_FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    partials: u32,
    closed: Micros,
    latest: Micros,
}

pub(crate) struct Merge {
    id: usize,
    plan: Arc<WindowPlan>,
    owned: KeyGroups,
    /// Past this, all that `saved` and `unsaved` have is put aside.
    max_bytes: usize,
    saved: Panes,
    unsaved: Panes,
    aside: Aside,
    is_putting_aside: bool,
    /// The key groups that have yet to be emitted, of a window that is closed from what is aside.
    groups_left: Vec<u8>,
    log: RunLog,
    groups: Groups,
    /// Windows that end by then are due.
    due: Micros,
    /// Results that haven't been pulled.
    output: Option<RecordBatch>,
}

impl Merge {
    pub fn new(
        id: usize,
        plan: Arc<WindowPlan>,
        site: &Site,
        max_bytes: usize,
        restored: Option<&Restored>,
        context: &mut Context,
    ) -> Result<Self> {
        let (owned, mut saved) = (site.owned.clone(), Panes::default());
        if let Some(restored) = restored {
            let header: Header = restored.header()?;
            if header.partials != PARTIALS_FORMAT {
                return Err(
                    Error::failed("it was saved by a newer version of Freshet").context(&plan.name)
                );
            }
            (context.closed[id], context.latest[id]) = (header.closed, header.latest);
            for batch in restored.batches(&owned) {
                let groups =
                    key_groups(&batch.columns()[1..=plan.key_types.len()], batch.num_rows())?;
                let is_ours = |(group, pane)| {
                    Some(owned.contains(group) && plan.ends(pane).1 > header.closed)
                };
                let ours: BooleanArray =
                    groups.into_iter().zip(starts(batch).iter().copied()).map(is_ours).collect();
                saved.add(filter_record_batch(batch, &ours)?, &plan)?;
            }
        }
        Ok(Self {
            id,
            max_bytes,
            saved,
            unsaved: Panes::default(),
            aside: Aside::new(&plan, site)?,
            is_putting_aside: false,
            groups_left: Vec::new(),
            log: RunLog::new(plan.name.clone(), owned.clone(), restored),
            owned,
            groups: plan.groups()?,
            plan,
            due: context.closed[id],
            output: None,
        })
    }

    fn batches(&self) -> impl Iterator<Item = &RecordBatch> {
        self.saved.batches().iter().chain(self.unsaved.batches())
    }

    /// The rows of a batch that belong to a window ending by `last`. All have one still to close.
    fn due_rows(&self, batch: &RecordBatch, last: Micros) -> Range<usize> {
        0..starts(batch).partition_point(|pane| self.plan.ends(*pane).0 <= last)
    }

    /// The ends of the next windows to emit, if any that are due have rows.
    fn next_ends(&self, closed: Micros) -> Option<RangeInclusive<Micros>> {
        let slide = self.plan.window.slide;
        let panes = self.batches().map(|batch| &starts(batch)[0]).chain(self.aside.panes.first());
        let earliest = self.plan.ends(*panes.min()?).0;
        let first =
            earliest.max(closed.saturating_add(if closed == Micros::MIN { 0 } else { slide }));
        let overlap = (self.plan.window.size - self.plan.pane_width) / slide + 1;
        let last_of = |windows: Micros| first.saturating_add((windows - 1).saturating_mul(slide));
        let fits = |windows: Micros| {
            let rows: usize =
                self.batches().map(|it| self.due_rows(it, last_of(windows)).len()).sum();
            rows * overlap.min(windows) as usize <= ROWS_AT_ONCE && !self.is_aside(last_of(windows))
        };
        let mut windows = 1;
        while last_of(windows) < self.due && windows < 1 << 62 && fits(2 * windows) {
            windows *= 2;
        }
        (first <= self.due).then(|| first..=last_of(windows).min(self.due))
    }

    /// Whether any window that ends by `last` has partials aside.
    fn is_aside(&self, last: Micros) -> bool {
        self.aside.panes.first().is_some_and(|pane| self.plan.ends(*pane).0 <= last)
    }

    /// Puts some partials aside. False if there are none.
    fn put_aside(&mut self) -> Result<bool> {
        let Some(some) = self.saved.pop().or_else(|| self.unsaved.pop()) else { return Ok(false) };
        self.log.is_outdated = true;
        self.aside.add(&some, &self.plan).map(|()| true)
    }

    /// Takes a step towards closing the windows that are due, which may give output.
    fn close_some(&mut self, closed: &mut Micros) -> Result<()> {
        let plan = self.plan.clone();
        match self.next_ends(*closed) {
            None => *closed = self.due,
            Some(ends) if !self.is_aside(*ends.end()) => {
                let due =
                    self.batches().map(|it| it.slice(0, self.due_rows(it, *ends.end()).len()));
                for batch in due.filter(|it| it.num_rows() > 0).collect::<Vec<_>>() {
                    merge_into_windows(&batch, &ends, &plan, &mut self.groups)?;
                }
                *closed = *ends.end();
            }
            Some(_) if self.put_aside()? => {}
            Some(ends) => {
                if self.groups_left.is_empty() {
                    self.groups_left = self.owned.iter().collect();
                }
                self.aside.read(
                    self.groups_left.remove(0),
                    |pane| plan.ends(pane).0 <= *ends.end(),
                    |batch| merge_into_windows(batch, &ends, &plan, &mut self.groups),
                )?;
                if self.groups_left.is_empty() {
                    *closed = *ends.end();
                }
            }
        }
        self.output = (self.groups.len() > 0).then(|| self.results()).transpose()?;
        let is_live = |pane| plan.ends(pane).1 > *closed;
        self.saved.trim(is_live);
        self.unsaved.trim(is_live);
        self.aside.trim(is_live, &self.owned)
    }

    fn results(&mut self) -> Result<RecordBatch> {
        let (plan, grouping) = (&self.plan, self.groups.drain_keys()?);
        let results = self.groups.drain_results()?.into_iter().flatten();
        let ends = grouping[0].as_primitive::<Int64Type>();
        let mut keys = grouping[1..].iter().cloned();
        let columns = plan.edges.iter().zip(plan.schema.fields()).filter_map(|(edge, field)| {
            let Some(edge) = edge else { return keys.next() };
            let back = if *edge == Edge::Start { plan.window.size } else { 0 };
            let times = ends.unary::<_, TimestampMicrosecondType>(|end| end - back);
            Some(Arc::new(times.with_data_type(field.data_type().clone())) as ArrayRef)
        });
        let columns: Vec<_> = columns.chain(results).collect();
        let fields = plan.schema.fields().iter().zip(&columns).map(|(field, column)| {
            field.as_ref().clone().with_nullable(true).with_data_type(column.data_type().clone())
        });
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns)?)
    }
}

/// Merges each pane into each of its windows that end within `ends`. Every pane has one.
fn merge_into_windows(
    partials: &RecordBatch,
    ends: &RangeInclusive<Micros>,
    plan: &WindowPlan,
    groups: &mut Groups,
) -> Result<()> {
    let (mut rows, mut windows, mut first_row) = (Vec::new(), Vec::new(), 0);
    for pane in starts(partials).chunk_by(|a, b| a == b) {
        let (first, last) = plan.ends(pane[0]);
        let own = first.max(*ends.start())..=last.min(*ends.end());
        for end in own.step_by(plan.window.slide as usize) {
            rows.extend(first_row..first_row + pane.len() as u32);
            windows.resize(rows.len(), end);
        }
        first_row += pane.len() as u32;
    }
    let mut columns = match rows.len() == partials.num_rows() {
        true => partials.columns().to_vec(),
        false => take_arrays(partials.columns(), &UInt32Array::from(rows), None)?,
    };
    columns[0] = Arc::new(Int64Array::from(windows));
    groups.merge(&columns)
}

impl Operator for Merge {
    fn push(&mut self, rows: Rows, _: &mut Context) -> Result<()> {
        self.unsaved.add(rows.batch, &self.plan)?;
        self.is_putting_aside = self.other_memory() > self.max_bytes;
        Ok(())
    }

    fn end_tick(&mut self, context: &mut Context) -> Result<()> {
        let mark = self.plan.frontier.mark(context);
        self.due = self.due.max(self.plan.window.last_end(mark.time()));
        let latest = context.latest[self.id];
        if matches!(mark, Mark::Ended(_)) && latest != Micros::MIN {
            self.due = self.due.max(self.plan.ends(latest).1);
        }
        Ok(())
    }

    fn pull(&mut self, context: &mut Context) -> Result<Option<Rows>> {
        let closed = &mut context.closed[self.id];
        if self.is_putting_aside {
            self.is_putting_aside = self.put_aside()?;
        } else if self.output.is_none() && *closed < self.due {
            self.close_some(closed)?;
        } else if self.output.is_none() {
            return Ok(None);
        }
        let no_rows = || RecordBatch::new_empty(self.plan.schema.clone());
        let all = self.output.take().unwrap_or_else(no_rows);
        let now = all.num_rows().min(BATCH_ROWS);
        self.output = Some(all.slice(now, all.num_rows() - now)).filter(|rest| rest.num_rows() > 0);
        Ok(Some(all.slice(0, now).into()))
    }

    fn tables(&mut self) -> Vec<&mut Keyed> {
        vec![&mut self.aside.table]
    }

    fn other_memory(&self) -> usize {
        self.batches().map(RecordBatch::get_array_memory_size).sum()
    }

    fn save(&mut self, handover: &mut Handover, context: &Context) -> Result<()> {
        let changed = self.unsaved.drain(&self.plan)?;
        if let Some(changed) = &changed {
            self.saved.add(changed.clone(), &self.plan)?;
        }
        let (closed, latest) = (context.closed[self.id], context.latest[self.id]);
        let header = Header { partials: PARTIALS_FORMAT, closed, latest };
        let all = || Ok(self.saved.batches().to_vec());
        let change = self.log.save(&header, changed, self.saved.rows(), all)?;
        handover.states.push(change.with_tables(self.tables(), context.tick)?);
        Ok(())
    }
}
