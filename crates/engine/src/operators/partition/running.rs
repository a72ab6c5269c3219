//! The `OVER` calls that look back to a partition's first row, in event time. The rows that have
//! passed are not kept, only a *carry*: a count, or an accumulator's partial.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::compute::{filter, partition};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use freshet_core::Result;
use freshet_sql::error::running;
use freshet_state::{ByteRows, decode};

use super::Progress;

pub(crate) struct Running {
    pub kind: RunningKind,
    /// Rows that are equal in these share a result. Without any, each row has its own.
    pub peers: Vec<usize>,
}

pub(crate) enum RunningKind {
    /// One more than the rows before this one's peers.
    Rank,
    DenseRank,
    Aggregate(Arc<AggregateFunctionExpr>, Option<Arc<dyn PhysicalExpr>>),
}

impl Running {
    /// The results of the rows that are newly ready, if any. It takes its old carry from the front of
    /// `carried`, and adds its new one to the partition's.
    pub fn advance(
        &self,
        all: &RecordBatch,
        it: &mut Progress,
        carried: &mut &[u8],
    ) -> Result<Option<ArrayRef>> {
        let rows = all.slice(it.emitted, it.ready - it.emitted);
        let peers = match self.peers.is_empty() {
            true => (0..rows.num_rows()).map(|row| row..row + 1).collect(),
            false => partition(rows.project(&self.peers)?.columns())?.ranges(),
        };
        let mut take_carry = |types: &[DataType]| match carried.is_empty() {
            true => Ok(None),
            false => decode(types, std::slice::from_mut(carried)).map(Some),
        };
        let (results, carry): (Vec<ScalarValue>, Vec<ArrayRef>) = match &self.kind {
            RunningKind::Aggregate(function, guard) => {
                let mut sum = function.create_accumulator().map_err(running)?;
                let types: Vec<_> = function
                    .state_fields()
                    .map_err(running)?
                    .iter()
                    .map(|it| it.data_type().clone())
                    .collect();
                if let Some(partial) = take_carry(&types)? {
                    sum.merge_batch(&partial).map_err(running)?;
                }
                let column =
                    |it: &Arc<dyn PhysicalExpr>| it.evaluate(&rows)?.into_array(rows.num_rows());
                let mut compute = || {
                    let values =
                        function.expressions().iter().map(column).collect::<Result<Vec<_>, _>>()?;
                    let (guard, mut results) =
                        (guard.as_ref().map(column).transpose()?, Vec::new());
                    for peers in &peers {
                        let own = |it: &ArrayRef| it.slice(peers.start, peers.len());
                        let values = values.iter().map(|it| match &guard {
                            Some(guard) => filter(&own(it), own(guard).as_boolean()),
                            None => Ok(own(it)),
                        });
                        sum.update_batch(&values.collect::<Result<Vec<_>, _>>()?)?;
                        results.resize(peers.end, sum.evaluate()?);
                    }
                    let partial = sum
                        .state()?
                        .into_iter()
                        .zip(&types)
                        .map(|(it, to)| it.cast_to(to)?.to_array());
                    Ok((results, partial.collect::<datafusion::common::Result<_>>()?))
                };
                compute().map_err(running)?
            }
            kind => {
                let carry = take_carry(&[DataType::UInt64])?;
                let mut passed = carry
                    .map_or(0, |it| it[0].as_primitive::<arrow::datatypes::UInt64Type>().value(0));
                let mut results = Vec::new();
                for peers in &peers {
                    results.resize(peers.end, ScalarValue::from(passed + 1));
                    passed +=
                        if matches!(kind, RunningKind::Rank) { peers.len() as u64 } else { 1 };
                }
                (results, vec![Arc::new(UInt64Array::from(vec![passed]))])
            }
        };
        it.carry.extend(ByteRows::encode(&carry, 1)?.get(0));
        (!results.is_empty())
            .then(|| ScalarValue::iter_to_array(results).map_err(running))
            .transpose()
    }
}
