//! A view in its pipeline's checkpoints: a *base* of all its rows, and then a *diff* for each checkpoint.
//!
//! Each is some runs of the view's columns and a weight. Many diffs are folded into one, and a base takes their place once
//! they would double the work of restoring. The last ones go into the journal again, so a reader of checkpointed changes
//! resumes across a restart.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use freshet_core::batch::assemble;
use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_state::{Checkpoints, KeyGroups, Run, SavedState};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use crate::head::{Head, Pending};
use crate::order::Edge;
use crate::table::Table;
use crate::{Delta, Layout, Position, View};

const FORMAT: u64 = 1;
/// What the runs go by among their state's tables.
const TABLE: &str = "view";
const RUN_BYTES: usize = 16 << 20;
const MAX_DIFFS: usize = 48;
const FOLDED: usize = 16;
/// The last so many diffs are never folded.
const SPARED: usize = 8;
/// So many rows of diffs are never worth a new base.
const SLACK_ROWS: u64 = 100_000;

#[derive(Serialize, Deserialize)]
struct Header {
    format: u64,
    #[serde(with = "Layout")]
    layout: Arc<Layout>,
    /// The rows may be shown.
    is_whole: bool,
    /// They will never change.
    is_final: bool,
    /// The base, and then the diffs.
    parts: Vec<Part>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Part {
    /// What it leads to.
    position: Position,
    time: Micros,
    /// How many of the state's runs are its own.
    runs: usize,
}

impl Header {
    fn of(state: &SavedState) -> Result<Option<Self>> {
        if state.header["format"].as_u64().is_some_and(|it| it > FORMAT) {
            return Err(Error::failed("the view was saved by a newer version of Freshet"));
        }
        let header = Option::<Self>::deserialize(&state.header)
            .map_err(|it| Error::data(format!("the saved view is damaged: {it}")))?;
        match &header {
            Some(it)
                if it.parts.is_empty()
                    || it.parts.iter().map(|it| it.runs).sum::<usize>() != state.runs.len() =>
            {
                Err(Error::data("the saved view lacks some of its files"))
            }
            _ => Ok(header),
        }
    }

    fn position(&self) -> Position {
        self.parts.last().map(|it| it.position).unwrap_or_default()
    }

    fn split(&self, mut runs: &[Run]) -> Vec<(Part, Vec<Run>)> {
        self.parts
            .iter()
            .map(|it| (it.clone(), runs.split_off(..it.runs).unwrap_or_default().into()))
            .collect()
    }
}

fn encode(layout: &Layout, changes: &[(&[u8], i64)]) -> Result<RecordBatch> {
    let (_, mut columns, rows) = layout.decode(changes.iter().map(|it| it.0))?.into_parts();
    columns.push(Arc::new(Int64Array::from_iter_values(changes.iter().map(|it| it.1))));
    let fields = layout.schema.fields().iter().cloned().chain([Field::new(
        crate::OP,
        DataType::Int64,
        false,
    )
    .into()]);
    assemble(&Schema::new(fields.collect_vec()).into(), columns, rows)
}

fn decode(layout: &Layout, batches: &[RecordBatch], into: &mut Delta) -> Result<()> {
    for batch in batches {
        let weights = batch
            .columns()
            .get(layout.schema.fields().len())
            .and_then(|it| it.as_primitive_opt::<Int64Type>());
        let weights = weights.ok_or_else(|| Error::data("the saved view has other columns"))?;
        layout
            .encode(batch)?
            .iter()
            .zip(weights.values())
            .for_each(|(row, weight)| into.push(&[row], *weight));
    }
    Ok(())
}

/// A view's part of one checkpoint.
pub struct Saving {
    view: Arc<View>,
    table: Table,
    position: Position,
    /// Since the last one, unless they were too many.
    changes: Option<Vec<Arc<Delta>>>,
    is_whole: bool,
    is_final: bool,
}

/// Where a checkpoint's runs go.
#[derive(Clone, Copy)]
struct Folder<'a>(&'a Checkpoints, u64);

impl Folder<'_> {
    async fn write(self, batch: RecordBatch) -> Result<Run> {
        Ok(Run {
            table: TABLE.into(),
            ..self.0.write_run(self.1, KeyGroups::ALL, vec![batch]).await?
        })
    }

    async fn write_base(self, table: &Table) -> Result<Vec<Run>> {
        let (mut runs, mut next) =
            (Vec::new(), Some(Edge::before([])).filter(|_| table.rows.rows > 0));
        while let Some(from) = next.take() {
            let table = table.clone();
            let cut = move || {
                let (mut rows, mut bytes) = (Vec::new(), 0);
                let rest = table.rows.walk(from.cut(), table.layout.order(), |(row, count)| {
                    if bytes >= RUN_BYTES {
                        return std::ops::ControlFlow::Break(Edge::before(row));
                    }
                    rows.push((row, count as i64));
                    bytes += row.len() + 16;
                    std::ops::ControlFlow::Continue(())
                });
                encode(&table.layout, &rows).map(|it| (it, rest))
            };
            let batch;
            (batch, next) = spawn_blocking(cut).await??;
            runs.push(self.write(batch).await?);
        }
        Ok(runs)
    }

    async fn write_diff(self, layout: &Arc<Layout>, deltas: Vec<Arc<Delta>>) -> Result<Vec<Run>> {
        let layout = layout.clone();
        let cut = move || {
            let net = layout.net(deltas.iter().map(|it| &**it));
            let rows = net.iter().collect_vec();
            rows.chunks(rows.len().div_ceil(net.bytes().div_ceil(RUN_BYTES).max(1)).max(1))
                .map(|it| encode(&layout, it))
                .collect::<Result<Vec<_>>>()
        };
        stream::iter(spawn_blocking(cut).await??).then(|it| self.write(it)).try_collect().await
    }

    /// Makes one of those neighbouring diffs that are smallest together.
    async fn fold(self, layout: &Arc<Layout>, parts: &mut Vec<(Part, Vec<Run>)>) -> Result<()> {
        let bytes = |first: &usize| {
            parts[*first..][..FOLDED].iter().flat_map(|it| &it.1).map(|it| it.bytes).sum::<u64>()
        };
        let first = (1..parts.len() - SPARED - FOLDED).min_by_key(bytes).unwrap_or(1);
        let (mut all, old) = (Delta::default(), parts.drain(first..first + FOLDED).collect_vec());
        for run in old.iter().flat_map(|it| &it.1) {
            decode(layout, &self.0.read_run(run).await?, &mut all)?;
        }
        parts.insert(
            first,
            (old[FOLDED - 1].0.clone(), self.write_diff(layout, vec![all.into()]).await?),
        );
        Ok(())
    }
}

impl Saving {
    pub(crate) fn new(view: &Arc<View>, head: &mut Head, is_final: bool) -> Result<Self> {
        let table = head.table.clone().ok_or_else(|| Error::failed("the view has been dropped"))?;
        Ok(Self {
            view: view.clone(),
            table,
            position: head.seal(),
            changes: head.unsaved.take(),
            is_whole: head.is_whole,
            is_final,
        })
    }

    /// Stores what `state` lacks, for the checkpoint numbered `sequence`. What it gives is called once that counts.
    pub async fn write(
        self,
        checkpoints: &Checkpoints,
        sequence: u64,
        state: &mut SavedState,
    ) -> Result<impl FnOnce() + Send + use<>> {
        let Self { view, table, position, changes, is_whole, is_final } = self;
        let (folder, layout, old) =
            (Folder(checkpoints, sequence), table.layout.clone(), Header::of(state)?);
        let rows = state
            .runs
            .iter()
            .map(|it| it.rows)
            .chain(changes.iter().flatten().map(|it| it.len() as u64))
            .sum::<u64>();
        let (part, is_worth_a_base) = (
            Part { position, time: view.clock.now(), runs: 0 },
            rows > 2 * table.rows.rows + SLACK_ROWS,
        );
        let mut parts = old.as_ref().map(|it| it.split(&state.runs)).unwrap_or_default();
        match old.zip(changes) {
            Some((old, _)) if old.position() == position => {}
            Some((_, changes)) if !is_worth_a_base => {
                drop(table);
                parts.push((part, folder.write_diff(&layout, changes).await?));
            }
            _ => parts = vec![(part, folder.write_base(&table).await?)],
        }
        if parts.len() > MAX_DIFFS {
            folder.fold(&layout, &mut parts).await?;
        }
        state.runs = parts.iter().flat_map(|it| it.1.clone()).collect();
        let parts =
            parts.into_iter().map(|(part, runs)| Part { runs: runs.len(), ..part }).collect();
        state.header =
            serde_json::to_value(Header { format: FORMAT, layout, is_whole, is_final, parts })
                .map_err(Error::internal)?;
        Ok(move || {
            view.history.lock().settled.insert(position.epoch, position.step);
            view.moved.send_replace(());
        })
    }
}

impl View {
    /// The columns and the key of the rows in a checkpoint.
    pub fn saved_layout(state: &SavedState) -> Result<Option<Arc<Layout>>> {
        Ok(Header::of(state)?.map(|it| it.layout))
    }

    /// Whether no run has begun, and nothing has been restored.
    pub fn is_blank(&self) -> bool {
        self.head.lock().table.is_none()
    }

    /// Goes back to what a checkpoint has, unless it is there. For a run, which then begins, `layout` is its query's. It
    /// blocks, and no run may be going.
    ///
    /// While the checkpoint has nothing to show, or violates a unique index, readers keep the rows that they have, unless those were never saved.
    pub fn restore(
        &self,
        (checkpoints, state): (&Checkpoints, Option<&SavedState>),
        layout: Option<&Arc<Layout>>,
        runtime: &Handle,
    ) -> Result<()> {
        let (_alone, saved) = (self.building.lock(), state.map(Header::of).transpose()?.flatten());
        let saved = saved.zip(state).filter(|it| it.0.is_whole || layout.is_some());
        let is_there = |(header, _): &(Header, _)| {
            let head = self.head.lock();
            let is_alike =
                head.table.as_ref().is_some_and(|it| layout.is_none_or(|own| it.layout == *own));
            is_alike
                && head.position == header.position()
                && !head.has_changed
                && head.gathered.is_empty()
        };
        let (epoch, mut steps) = (rand::random(), Vec::new());
        match &saved {
            Some(saved) if is_there(saved) => {}
            Some((header, state)) => {
                self.head.lock().begin(None, Position::default(), false);
                let table = self.load(
                    checkpoints,
                    header,
                    state,
                    layout.unwrap_or(&header.layout),
                    (runtime, &mut steps),
                )?;
                let table = self.with_indexes(table)?;
                self.head.lock().begin(Some(table), header.position(), header.is_whole);
            }
            None => {
                let table =
                    layout.map(|it| self.with_indexes(Table::new(it.clone()))).transpose()?;
                let step = self.snapshot().map_or(0, |it| it.position.step + 1);
                self.head.lock().begin(table, Position { step, epoch }, false);
            }
        }
        let (mut head, header) = (self.head.lock(), saved.map(|it| it.0));
        (head.epoch, head.unsaved) = (epoch, Pending::default());
        // The same rows under other names are others to a subscriber.
        if layout.zip(header.as_ref()).is_some_and(|(own, it)| *own != it.layout) {
            (head.has_changed, head.unsaved, head.unshown) =
                (true, Pending::lost(), Pending::lost());
            steps.clear();
        }
        let mut history = self.history.lock();
        history.settled.extend(
            header.iter().flat_map(|it| &it.parts).map(|it| (it.position.epoch, it.position.step)),
        );
        history.size = head.table.as_ref().map_or((0, 0), |it| (it.rows.rows, it.bytes()));
        let is_kept = self.snapshot().is_some_and(|it| {
            let is_held = it.table.violation().is_none()
                && head.table.as_ref().is_some_and(|it| it.violation().is_some());
            if head.is_whole && !is_held {
                it.position == head.position
            } else {
                history.is_settled(it.position)
            }
        });
        if !is_kept {
            history.journal.clear();
            let shown = head.table.clone().filter(|_| head.is_whole && !head.has_changed);
            for (positions, delta, time) in steps {
                shown.iter().for_each(|it| {
                    history.journal.push(positions, it.layout.clone(), Arc::clone(&delta), time)
                });
            }
            self.shown.store(shown.map(|table| {
                Arc::new(crate::Snapshot { table, position: head.position, reaches: None })
            }));
        }
        drop(history);
        self.expected.store(
            layout.cloned().or(self.layout()).or(header.as_ref().map(|it| it.layout.clone())),
        );
        let is_final = layout.is_none() && header.is_some_and(|it| it.is_final);
        self.stale_at.store(if is_final { Micros::MAX } else { Micros::MIN }, SeqCst);
        self.show(&mut head);
        self.announce();
        Ok(())
    }

    /// Also gives as many of the last diffs as the journal has room for.
    fn load(
        &self,
        checkpoints: &Checkpoints,
        header: &Header,
        state: &SavedState,
        layout: &Arc<Layout>,
        (runtime, steps): (&Handle, &mut Vec<SavedStep>),
    ) -> Result<Table> {
        let (mut table, mut before, room) =
            (Table::new(layout.clone()), None, self.limits.load().journal_size);
        for (part, runs) in header.split(&state.runs) {
            let mut whole = before.map(|_| Delta::default());
            for run in &runs {
                let (batches, mut delta) =
                    (runtime.block_on(checkpoints.read_run(run))?, Delta::default());
                decode(layout, &batches, &mut delta)?;
                table = table.with(&layout.net([&delta]))?;
                whole.take_if(|it| it.bytes() + delta.bytes() > room);
                whole.iter_mut().for_each(|whole| {
                    delta.iter().for_each(|(row, weight)| whole.push(&[row], weight))
                });
                self.history.lock().size = (table.rows.rows, table.bytes());
            }
            match before.replace(part.position).zip(whole) {
                Some((from, whole)) => steps.push(((from, part.position), whole.into(), part.time)),
                None => steps.clear(),
            }
            while steps.iter().map(|it| it.1.bytes()).sum::<usize>() > room {
                steps.remove(0);
            }
        }
        Ok(table)
    }
}

type SavedStep = ((Position, Position), Arc<Delta>, Micros);
