//! `OVER` windows, by DataFusion's own expressions, a partition at a time.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::compute::concat;
use datafusion::physical_expr::window::WindowExpr;
use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_sql::error::running;

use super::{Function, Progress, Running};

/// How far back a call looks, in event time.
pub(crate) enum Lookback {
    Rows(usize),
    Time(Micros),
    /// To the first row, with a value that stands for all that have passed.
    Running(Running),
}

impl Lookback {
    /// Keeps the final rows that later ones will look back to.
    fn keep(&self, it: &mut Progress, closed: Micros) {
        let first = match self {
            Self::Running(_) => it.ready,
            Self::Rows(rows) => it.ready.saturating_sub(*rows).max(it.rows.start),
            Self::Time(reach) => {
                let passed = &it.times[it.rows.start..it.ready];
                let spent = passed.partition_point(|it| it.saturating_add(*reach) < closed);
                // It must be looked at again, if only to be dropped.
                let last = passed[spent..].last().map(|it| it.saturating_add(*reach));
                it.next = it.next.into_iter().chain(last).min();
                it.rows.start + spent
            }
        };
        it.kept.start = first.min(it.kept.start);
    }
}

pub(crate) struct Over {
    pub calls: Vec<Arc<dyn WindowExpr>>,
    /// For each call, in event time.
    pub lookbacks: Vec<Lookback>,
}

fn evaluate(
    call: &dyn WindowExpr,
    rows: &RecordBatch,
    partitions: &[Range<usize>],
) -> Result<ArrayRef> {
    let pieces = partitions.iter().map(|it| call.evaluate(&rows.slice(it.start, it.len())));
    joined(&pieces.collect::<Result<Vec<_>, _>>().map_err(running)?)
}

fn joined(pieces: &[ArrayRef]) -> Result<ArrayRef> {
    Ok(concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?)
}

impl Function for Over {
    fn compute(&self, rows: &RecordBatch, partitions: &[Range<usize>]) -> Result<Vec<ArrayRef>> {
        self.calls.iter().map(|call| evaluate(call.as_ref(), rows, partitions)).collect()
    }

    fn advance(
        &self,
        rows: &RecordBatch,
        partitions: &mut [Progress],
        closed: Micros,
    ) -> Result<Vec<ArrayRef>> {
        let carried: Vec<_> =
            partitions.iter_mut().map(|it| std::mem::take(&mut it.carry)).collect();
        let mut carried: Vec<_> = carried.iter().map(Vec::as_slice).collect();
        let column = |(call, lookback): (&Arc<dyn WindowExpr>, &Lookback)| {
            let field = call.field().map_err(running)?;
            let (nulls, mut pieces) = (new_null_array(field.data_type(), rows.num_rows()), vec![]);
            for (it, carried) in partitions.iter_mut().zip(&mut carried) {
                let ready = rows.slice(it.rows.start, it.ready - it.rows.start);
                match lookback {
                    Lookback::Running(running) => {
                        pieces.push(nulls.slice(0, it.emitted - it.rows.start));
                        pieces.extend(running.advance(rows, it, carried)?);
                    }
                    _ if ready.num_rows() == 0 => {}
                    _ => pieces.push(call.evaluate(&ready).map_err(running)?),
                }
                pieces.push(nulls.slice(0, it.rows.end - it.ready));
                lookback.keep(it, closed);
            }
            joined(&pieces)
        };
        self.calls.iter().zip(&self.lookbacks).map(column).collect()
    }
}
