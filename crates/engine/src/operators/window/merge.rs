//! Collects the partials of this worker's keys, and emits each window once, when it closes.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take_arrays};
use arrow::datatypes::{Int64Type, Schema, TimestampMicrosecondType};
use freshet_core::options::Size;
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_eval::{BATCH_ROWS, Rows};
use freshet_state::{KeyGroups, key_groups};
use serde::{Deserialize, Serialize};

use super::panes::{Panes, starts};
use super::{Groups, WindowPlan};
use crate::checkpoint::{Handover, Restored, RunLog};
use crate::operators::{Context, Operator};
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
    max_bytes: usize,
    saved: Panes,
    unsaved: Panes,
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
        owned: KeyGroups,
        max_bytes: usize,
        restored: Option<&Restored>,
        context: &mut Context,
    ) -> Result<Self> {
        let mut saved = Panes::default();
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
        let log = RunLog::new(plan.name.clone(), owned, restored);
        let (groups, due) = (Groups::new(&plan)?, context.closed[id]);
        Ok(Self {
            id,
            plan,
            max_bytes,
            saved,
            unsaved: Panes::default(),
            log,
            groups,
            due,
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
        let earliest = self.batches().map(|batch| self.plan.ends(starts(batch)[0]).0).min()?;
        let first =
            earliest.max(closed.saturating_add(if closed == Micros::MIN { 0 } else { slide }));
        let overlap = (self.plan.window.size - self.plan.pane_width) / slide + 1;
        let last_of = |windows: Micros| first.saturating_add((windows - 1).saturating_mul(slide));
        let fits = |windows: Micros| {
            let rows: usize =
                self.batches().map(|it| self.due_rows(it, last_of(windows)).len()).sum();
            rows * overlap.min(windows) as usize <= ROWS_AT_ONCE
        };
        let mut windows = 1;
        while last_of(windows) < self.due && windows < 1 << 62 && fits(2 * windows) {
            windows *= 2;
        }
        (first <= self.due).then(|| first..=last_of(windows).min(self.due))
    }

    /// Merges each pane into each of its windows that end within `ends`.
    fn close(&mut self, ends: &RangeInclusive<Micros>) -> Result<RecordBatch> {
        let plan = self.plan.clone();
        let due: Vec<_> =
            self.batches().map(|it| it.slice(0, self.due_rows(it, *ends.end()).len())).collect();
        for batch in due.iter().filter(|it| it.num_rows() > 0) {
            let (mut rows, mut windows) = (Vec::new(), Vec::new());
            let mut first_row = 0;
            for pane in starts(batch).chunk_by(|a, b| a == b) {
                let (first, last) = plan.ends(pane[0]);
                let own = first.max(*ends.start())..=last.min(*ends.end());
                for end in own.step_by(plan.window.slide as usize) {
                    rows.extend(first_row..first_row + pane.len() as u32);
                    windows.resize(rows.len(), end);
                }
                first_row += pane.len() as u32;
            }
            // Every row is in at least one of the windows, so equal counts mean one each.
            let mut columns = match rows.len() == batch.num_rows() {
                true => batch.columns().to_vec(),
                false => take_arrays(batch.columns(), &UInt32Array::from(rows), None)?,
            };
            columns[0] = Arc::new(Int64Array::from(windows));
            self.groups.merge(&plan, &columns)?;
        }
        let (grouping, results) = self.groups.drain_results()?;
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

impl Operator for Merge {
    fn push(&mut self, rows: Rows, _: &mut Context) -> Result<()> {
        self.unsaved.add(rows.batch, &self.plan)
    }

    fn end_tick(&mut self, context: &mut Context) -> Result<()> {
        let mark = self.plan.frontier.mark(context);
        self.due = self.due.max(self.plan.window.last_end(mark.time()));
        let latest = context.latest[self.id];
        if matches!(mark, Mark::Ended(_)) && latest != Micros::MIN {
            self.due = self.due.max(self.plan.ends(latest).1);
        }
        if self.batches().map(RecordBatch::get_array_memory_size).sum::<usize>() > self.max_bytes {
            let limit = Size(self.max_bytes as u64 >> 10 << 10);
            return Err(Error::failed(format!(
                "{} needs more than its share of memory, {limit} for each worker",
                self.plan.name
            ))
            .with_help(
                "raise `pipeline.max-memory`, or declare a watermark so that windows close",
            ));
        }
        Ok(())
    }

    fn pull(&mut self, context: &mut Context) -> Result<Option<Rows>> {
        let closed = &mut context.closed[self.id];
        while self.output.is_none() && *closed < self.due {
            let ends = self.next_ends(*closed);
            self.output = ends.as_ref().map(|ends| self.close(ends)).transpose()?;
            *closed = ends.map_or(self.due, |ends| *ends.end());
            let is_live = |pane| self.plan.ends(pane).1 > *closed;
            self.saved.trim(is_live);
            self.unsaved.trim(is_live);
        }
        let Some(all) = self.output.take() else { return Ok(None) };
        let now = all.num_rows().min(BATCH_ROWS);
        self.output = Some(all.slice(now, all.num_rows() - now)).filter(|rest| rest.num_rows() > 0);
        Ok(Some(all.slice(0, now).into()))
    }

    fn save(&mut self, handover: &mut Handover, context: &Context) -> Result<()> {
        let changed = self.unsaved.drain(&self.plan)?;
        if let Some(changed) = &changed {
            self.saved.add(changed.clone(), &self.plan)?;
        }
        let (closed, latest) = (context.closed[self.id], context.latest[self.id]);
        let header = Header { partials: PARTIALS_FORMAT, closed, latest };
        let all = || Ok(self.saved.batches().to_vec());
        handover.states.push(self.log.save(&header, changed, self.saved.rows(), all)?);
        Ok(())
    }
}
