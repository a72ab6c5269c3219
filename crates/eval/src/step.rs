//! The operators that look at one row at a time: projection, filter and `UNNEST`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_empty_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat, prep_null_mask_filter};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::cast::as_boolean_array;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use freshet_core::batch::assemble;
use freshet_core::{Error, Result};
use freshet_sql::error::{planning, running};

use crate::time_cast::with_quick_times;
use crate::unnest::Unnest;
use crate::{BATCH_ROWS, Reason, Rejects, Rows};

/// What a step makes of one batch, in pieces of bounded size.
pub type Pieces = Box<dyn Iterator<Item = Result<Rows>>>;

#[derive(Clone, Debug)]
pub struct Step(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Project(Vec<Arc<dyn PhysicalExpr>>, SchemaRef),
    Filter(Arc<dyn PhysicalExpr>),
    Unnest(Arc<Unnest>),
    /// Cuts batches to this many rows, ahead of a step that makes much of each.
    Slice(usize),
}

pub fn compile(
    expr: &Expr,
    input: &DFSchema,
    props: &ExecutionProps,
) -> Result<Arc<dyn PhysicalExpr>> {
    create_physical_expr(expr, input, props).and_then(with_quick_times).map_err(planning)
}

impl Step {
    /// The step that does what the top node of `plan` does, if that node is one.
    pub fn of(plan: &LogicalPlan, props: &ExecutionProps) -> Result<Option<Self>> {
        Ok(Some(match plan {
            LogicalPlan::Projection(it) => {
                let values = it.expr.iter().map(|expr| compile(expr, it.input.schema(), props));
                Self::project(values.collect::<Result<_>>()?, it.schema.as_arrow())
            }
            LogicalPlan::Filter(it) => {
                Self(Kind::Filter(compile(&it.predicate, it.input.schema(), props)?))
            }
            LogicalPlan::Unnest(it) => {
                Self(Kind::Unnest(Arc::new(Unnest::new(it, nullable(it.schema.fields())))))
            }
            _ => return Ok(None),
        }))
    }

    /// The step that must come before that of `plan`, so that a hop's windows fit in memory.
    pub fn before(plan: &LogicalPlan) -> Option<Self> {
        const WINDOWS_AT_ONCE: usize = 32 * BATCH_ROWS;
        let LogicalPlan::Projection(projection) = plan else { return None };
        let overlap = projection.expr.iter().filter_map(freshet_sql::window::overlap).max()?;
        Some(Self(Kind::Slice(WINDOWS_AT_ONCE.div_ceil(overlap))))
    }

    pub fn project(values: Vec<Arc<dyn PhysicalExpr>>, schema: &Schema) -> Self {
        Self(Kind::Project(values, nullable(schema.fields())))
    }

    pub fn filter(predicate: Arc<dyn PhysicalExpr>) -> Self {
        Self(Kind::Filter(predicate))
    }

    pub fn apply(&self, rows: Rows, rejects: &mut Rejects) -> Result<Pieces> {
        match &self.0 {
            Kind::Unnest(unnest) => Ok(unnest.clone().pieces(rows)),
            &Kind::Slice(most) => {
                let firsts = (0..rows.len()).step_by(most);
                Ok(Box::new(
                    firsts.map(move |first| Ok(rows.slice(first..rows.len().min(first + most)))),
                ))
            }
            _ => Ok(Box::new(std::iter::once(Ok(self.apply_whole(rows, rejects)?)))),
        }
    }

    /// For a step that gives no more rows than it takes.
    pub fn apply_whole(&self, rows: Rows, rejects: &mut Rejects) -> Result<Rows> {
        match &self.0 {
            Kind::Project(values, schema) => {
                let all = |batch: &RecordBatch| {
                    let fields = values.iter().zip(schema.fields());
                    fields.map(|(value, field)| evaluate(value, batch, field.data_type())).collect()
                };
                let (rows, columns) = isolate(rows, rejects, all)?;
                Ok(rows.with_columns(assemble(schema, columns, rows.len())?))
            }
            Kind::Filter(predicate) => {
                let (rows, mask) = isolate(rows, rejects, |batch| {
                    Ok(vec![evaluate(predicate, batch, &DataType::Boolean)?])
                })?;
                let mask = as_boolean_array(&mask[0]).map_err(running)?;
                let mask =
                    if mask.null_count() > 0 { prep_null_mask_filter(mask) } else { mask.clone() };
                rows.filter(mask.into_parts().0)
            }
            _ => Err(Error::internal("this step gives its rows in pieces")),
        }
    }
}

/// DataFusion's idea of what can't be NULL is too often wrong to be enforced.
pub fn nullable<'a>(fields: impl IntoIterator<Item = &'a Arc<Field>>) -> SchemaRef {
    let fields = fields.into_iter().map(|it| it.as_ref().clone().with_nullable(true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

fn evaluate(
    expr: &Arc<dyn PhysicalExpr>,
    batch: &RecordBatch,
    data_type: &DataType,
) -> Result<ArrayRef> {
    // An expression that fails on every row may fail on none too.
    if batch.num_rows() == 0 {
        return Ok(new_empty_array(data_type));
    }
    let evaluate = || {
        let values = expr.evaluate(batch)?;
        // Folding a function's arguments can change its type from the one that was planned.
        values.cast_to(data_type, None)?.into_array(batch.num_rows())
    };
    match catch_unwind(AssertUnwindSafe(evaluate)) {
        Ok(result) => result.map_err(running),
        Err(_) => Err(Error::data("a function can't cope with one of this row's values")),
    }
}

/// Computes columns for the rows on which that succeeds, and rejects the others, found by bisection.
///
/// A batch can fail where none of its rows would: in `x <> 0 AND 1 / x > 0`, DataFusion skips the
/// division only if no row needs it. So the result is put together from the pieces that succeed.
fn isolate(
    rows: Rows,
    rejects: &mut Rejects,
    compute: impl Fn(&RecordBatch) -> Result<Vec<ArrayRef>>,
) -> Result<(Rows, Vec<ArrayRef>)> {
    match compute(&rows.batch) {
        Ok(columns) => return Ok((rows, columns)),
        // Only a user's function has errors with a cause, for which no row is to blame.
        Err(error) if error.cause().is_some() => return Err(error),
        Err(_) => {}
    }
    let (mut keep, mut pieces) = (vec![true; rows.len()], vec![compute(&rows.batch.slice(0, 0))?]);
    let mut pending = vec![(0, rows.len())];
    while let Some((first, count)) = pending.pop() {
        match compute(&rows.batch.slice(first, count)) {
            Ok(columns) => pieces.push(columns),
            Err(error) if error.cause().is_some() => return Err(error),
            Err(error) if count == 1 => {
                keep[first] = false;
                rejects.row(&rows, first, Reason::Expression, error)?;
            }
            Err(_) => pending.extend([(first + count / 2, count - count / 2), (first, count / 2)]),
        }
    }
    let whole =
        |column: usize| concat(&pieces.iter().map(|it| it[column].as_ref()).collect::<Vec<_>>());
    let columns = (0..pieces[0].len()).map(whole).collect::<Result<_, _>>()?;
    Ok((rows.filter(BooleanBuffer::from(keep))?, columns))
}
