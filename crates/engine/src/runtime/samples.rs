//! A few recent rows of each source and operator, as text. One is taken each second while someone looks, and else seldom.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use arrow::util::display::{ArrayFormatter, FormatOptions};
use freshet_core::time::Micros;
use freshet_eval::Rows;
use freshet_sql::changes::{DELETE, INSERT, OP};
use parking_lot::Mutex;

const ROWS: usize = 10;
const MAX_COLUMNS: usize = 100;
const MAX_CELL_BYTES: usize = 200;
const OFTEN: Micros = 1_000_000;
const SELDOM: Micros = 30_000_000;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Sample {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Option<String>>>,
}

pub(super) struct Samples {
    /// For each node, and then for each source: when it was last taken, and that one.
    all: Vec<(AtomicI64, Mutex<Option<Sample>>)>,
    looked_at: AtomicI64,
}

impl Samples {
    pub fn new(count: usize) -> Self {
        Self { all: (0..count).map(|_| Default::default()).collect(), looked_at: 0.into() }
    }

    pub fn offer(&self, place: usize, rows: &Rows, now: Micros) {
        let (taken_at, sample) = &self.all[place];
        let rest = if now - self.looked_at.load(Relaxed) < SELDOM { OFTEN } else { SELDOM };
        if !rows.is_empty() && now - taken_at.load(Relaxed) >= rest {
            taken_at.store(now, Relaxed);
            *sample.lock() = Some(last_of(rows));
        }
    }

    pub fn get(&self, place: usize, now: Micros) -> Option<(Micros, Sample)> {
        self.looked_at.store(now, Relaxed);
        let (taken_at, sample) = &self.all[place];
        sample.lock().clone().map(|it| (taken_at.load(Relaxed), it))
    }
}

fn last_of(rows: &Rows) -> Sample {
    let (batch, options) = (&rows.batch, FormatOptions::default().with_display_error(true));
    let shown = batch.columns().iter().take(MAX_COLUMNS);
    let shown = Vec::from_iter(
        shown.map(|it| (it.logical_nulls(), ArrayFormatter::try_new(it, &options).ok())),
    );
    let cells = |row: usize| {
        let cells = shown.iter().map(move |(nulls, format)| {
            let text = format
                .as_ref()
                .filter(|_| nulls.as_ref().is_none_or(|it| it.is_valid(row)))?
                .value(row)
                .try_to_string()
                .ok()?;
            let kept = &text[..text.floor_char_boundary(MAX_CELL_BYTES)];
            Some(format!("{kept}{}", if kept.len() < text.len() { "…" } else { "" }))
        });
        cells
            .chain(
                rows.weights
                    .as_ref()
                    .map(|it| Some(if it[row] < 0 { DELETE } else { INSERT }.into())),
            )
            .collect()
    };
    let names = batch.schema_ref().fields().iter().take(MAX_COLUMNS).map(|it| it.name().clone());
    let columns = names.chain(rows.weights.as_ref().map(|_| OP.into())).collect();
    Sample { columns, rows: (rows.len().saturating_sub(ROWS)..rows.len()).map(cells).collect() }
}
