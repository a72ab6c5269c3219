//! Holds a table's edits, and adds them up: a key that changes again and again is written once.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take, take_record_batch};
use freshet_core::batch::assemble;
use freshet_core::journal::{Edits, Op};
use freshet_core::{Error, Result};
use hashbrown::HashMap;

use crate::fingerprint::fingerprints;

/// What adding up takes for each row.
const BYTES_PER_ROW: usize = 64;

#[derive(Default)]
pub(super) struct Buffer {
    batches: Vec<RecordBatch>,
    /// `None` for one that is ignored.
    ops: Vec<Option<Op>>,
    kept: Vec<(u32, u32)>,
    pub bytes: usize,
}

/// What edits come to.
pub(super) struct Sum {
    /// The keys that go before the rows come, and how many copies of each.
    pub gone: (RecordBatch, Vec<u64>),
    pub rows: (RecordBatch, Vec<i64>),
    /// In the form of a file of patches.
    pub patches: Option<RecordBatch>,
}

/// Where a row's kept values are.
#[derive(Clone, Default)]
struct Loan {
    /// Columns, each with the row in this buffer that has its value.
    near: Vec<(u32, u32)>,
    /// Columns that only the table has, in its row with the key of the row `origin`.
    far: Vec<u32>,
    origin: u32,
}

/// What a key stood for before an edit.
#[derive(Clone, Copy)]
enum Before {
    /// Whatever the table has for the key of this row.
    Stored(u32),
    Row(u32),
    Nothing,
}

impl Buffer {
    /// `treat` says what each operation counts as.
    pub fn push(&mut self, edits: Edits, treat: impl Fn(Op) -> Option<Op>) {
        let first = self.ops.len() as u32;
        self.kept.extend(edits.kept.iter().map(|(row, column)| (first + row, *column)));
        self.ops.extend(edits.ops.into_iter().map(treat));
        self.bytes += edits.rows.get_array_memory_size() + edits.rows.num_rows() * BYTES_PER_ROW;
        self.batches.push(edits.rows);
    }

    pub fn only_inserts(&self) -> bool {
        self.ops.iter().all(|it| *it == Some(Op::Insert))
    }

    pub fn into_batches(self) -> Vec<RecordBatch> {
        self.batches
    }

    /// There must be at least one batch.
    pub fn sum(mut self, identity: &[usize], has_key: bool) -> Result<Sum> {
        let all = concat_batches(&self.batches[0].schema(), &std::mem::take(&mut self.batches))?;
        let keys = all.project(identity)?;
        if has_key { self.by_key(&all, &keys) } else { self.by_value(&all, &keys) }
    }

    fn by_value(&self, all: &RecordBatch, keys: &RecordBatch) -> Result<Sum> {
        let (mut firsts, mut weights) = (HashMap::new(), vec![0_i64; self.ops.len()]);
        for (row, (print, op)) in fingerprints(keys)?.into_iter().zip(&self.ops).enumerate() {
            weights[*firsts.entry(print).or_insert(row)] += match op {
                Some(Op::Insert | Op::Replace) => 1,
                Some(Op::Delete | Op::Move) => -1,
                None => 0,
            };
        }
        let gone =
            (0..).zip(&weights).filter(|it| *it.1 < 0).map(|(row, it)| (row, it.unsigned_abs()));
        let (gone, counts): (Vec<u32>, _) = gone.unzip();
        Ok(Sum { gone: (pick(keys, gone)?, counts), rows: (all.clone(), weights), patches: None })
    }

    fn by_key(&self, all: &RecordBatch, keys: &RecordBatch) -> Result<Sum> {
        let mut latest = HashMap::with_capacity(self.ops.len());
        let (mut is_live, mut gone) = (vec![false; self.ops.len()], Vec::new());
        let (mut loans, mut moved, mut kept) = (HashMap::new(), None, self.kept.as_slice());
        for ((row, print), op) in (0..).zip(fingerprints(keys)?).zip(&self.ops) {
            let Some(op) = *op else { continue };
            let comes = matches!(op, Op::Insert | Op::Replace);
            let before =
                latest.insert(print, if comes { Before::Row(row) } else { Before::Nothing });
            match before {
                None if op != Op::Insert => gone.push(row),
                Some(Before::Row(old)) => is_live[old as usize] = false,
                _ => {}
            }
            let before = moved.take().or(before).unwrap_or(Before::Stored(row));
            (is_live[row as usize], moved) = (comes, (op == Op::Move).then_some(before));
            let own = kept
                .split_off(..kept.iter().take_while(|it| it.0 == row).count())
                .unwrap_or_default();
            if !own.is_empty() {
                let loan = borrow(own.iter().map(|it| it.1), before, &mut loans)?;
                loans.insert(row, loan);
            }
        }
        let live = (0..).zip(is_live).filter(|it| it.1).map(|it| it.0);
        let (whole, partial): (Vec<u32>, Vec<u32>) =
            live.partition(|row| loans.get(row).is_none_or(|it| it.far.is_empty()));
        let counts = vec![1; gone.len()];
        Ok(Sum {
            gone: (pick(keys, gone)?, counts),
            rows: (complete(all, &whole, &loans)?, vec![1; whole.len()]),
            patches: (!partial.is_empty())
                .then(|| patches(all, keys, &partial, &loans))
                .transpose()?,
        })
    }
}

fn borrow(
    columns: impl Iterator<Item = u32>,
    from: Before,
    loans: &mut HashMap<u32, Loan>,
) -> Result<Loan> {
    let lender = match from {
        Before::Stored(origin) => {
            return Ok(Loan { near: Vec::new(), far: columns.collect(), origin });
        }
        Before::Row(lender) => lender,
        Before::Nothing => {
            return Err(Error::data("an update keeps a value of a row that isn't there"));
        }
    };
    let earlier = loans.remove(&lender).unwrap_or_default();
    let (far, near): (Vec<_>, Vec<_>) = columns.partition(|it| earlier.far.contains(it));
    let near = near
        .into_iter()
        .map(|own| earlier.near.iter().copied().find(|it| it.0 == own).unwrap_or((own, lender)));
    Ok(Loan { near: near.collect(), far, origin: earlier.origin })
}

fn pick(rows: &RecordBatch, picked: Vec<u32>) -> Result<RecordBatch> {
    Ok(take_record_batch(rows, &UInt32Array::from(picked))?)
}

/// These rows, with the values that they have borrowed within the buffer.
fn complete(all: &RecordBatch, rows: &[u32], loans: &HashMap<u32, Loan>) -> Result<RecordBatch> {
    let column = |(column, values): (u32, &ArrayRef)| {
        let lender = |row: &u32| Some(loans.get(row)?.near.iter().find(|it| it.0 == column)?.1);
        let picked =
            UInt32Array::from_iter_values(rows.iter().map(|row| lender(row).unwrap_or(*row)));
        Ok(take(values, &picked, None)?)
    };
    assemble(
        all.schema_ref(),
        (0..).zip(all.columns()).map(column).collect::<Result<_>>()?,
        rows.len(),
    )
}

fn patches(
    all: &RecordBatch,
    keys: &RecordBatch,
    rows: &[u32],
    loans: &HashMap<u32, Loan>,
) -> Result<RecordBatch> {
    let origins = pick(keys, rows.iter().map(|it| loans[it].origin).collect())?;
    let mask = |row| {
        Vec::from_iter(
            (0..all.num_columns() as u32).map(|it| u8::from(loans[row].far.contains(&it))),
        )
    };
    let masks = Arc::new(BinaryArray::from_iter_values(rows.iter().map(mask))) as ArrayRef;
    let columns = [complete(all, rows, loans)?.columns(), origins.columns(), &[masks]].concat();
    let named = columns.into_iter().enumerate().map(|(at, it)| (at.to_string(), it, true));
    Ok(RecordBatch::try_from_iter_with_nullable(named)?)
}
