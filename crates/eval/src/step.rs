//! The operators that look at one row at a time: projection, filter and `UNNEST`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_empty_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::prep_null_mask_filter;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::cast::as_boolean_array;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use freshet_core::batch::assemble;
use freshet_core::{Error, Result};
use freshet_sql::error::{planning, running};

use crate::unnest::Unnest;
use crate::{Reason, Rejects, Rows};

/// What a step makes of one batch, in pieces of bounded size.
pub type Pieces = Box<dyn Iterator<Item = Result<Rows>>>;

#[derive(Clone, Debug)]
pub struct Step(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Project(Vec<Arc<dyn PhysicalExpr>>, SchemaRef),
    Filter(Arc<dyn PhysicalExpr>),
    Unnest(Arc<Unnest>),
}

pub fn compile(
    expr: &Expr,
    input: &DFSchema,
    props: &ExecutionProps,
) -> Result<Arc<dyn PhysicalExpr>> {
    create_physical_expr(expr, input, props).map_err(planning)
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
                Self(Kind::Unnest(Arc::new(Unnest::new(it, nullable(it.schema.as_arrow())))))
            }
            _ => return Ok(None),
        }))
    }

    pub fn project(values: Vec<Arc<dyn PhysicalExpr>>, schema: &Schema) -> Self {
        Self(Kind::Project(values, nullable(schema)))
    }

    pub fn apply(&self, rows: Rows, rejects: &mut Rejects) -> Result<Pieces> {
        match &self.0 {
            Kind::Unnest(unnest) => Ok(unnest.clone().pieces(rows)),
            _ => Ok(Box::new(std::iter::once(Ok(self.apply_whole(rows, rejects)?)))),
        }
    }

    /// For a step that gives no more rows than it takes.
    pub(crate) fn apply_whole(&self, rows: Rows, rejects: &mut Rejects) -> Result<Rows> {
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
                let (rows, mask) =
                    isolate(rows, rejects, |batch| evaluate(predicate, batch, &DataType::Boolean))?;
                let mask = as_boolean_array(&mask).map_err(running)?;
                let mask =
                    if mask.null_count() > 0 { prep_null_mask_filter(mask) } else { mask.clone() };
                rows.filter(mask.into_parts().0)
            }
            Kind::Unnest(_) => Err(Error::internal("UNNEST gives its rows in pieces")),
        }
    }
}

/// DataFusion's idea of what can't be NULL is too often wrong to be enforced.
fn nullable(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter().map(|it| it.as_ref().clone().with_nullable(true));
    Arc::new(Schema::new(fields.collect::<Vec<Field>>()))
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
    let evaluate = || expr.evaluate(batch).and_then(|it| it.into_array(batch.num_rows()));
    match catch_unwind(AssertUnwindSafe(evaluate)) {
        Ok(result) => result.map_err(running),
        Err(_) => Err(Error::data("a function can't cope with one of this row's values")),
    }
}

/// Computes on the rows for which that succeeds, and rejects the others, found by bisection.
fn isolate<T>(
    mut rows: Rows,
    rejects: &mut Rejects,
    compute: impl Fn(&RecordBatch) -> Result<T>,
) -> Result<(Rows, T)> {
    loop {
        let error = match compute(&rows.batch) {
            Ok(result) => return Ok((rows, result)),
            Err(error) => error,
        };
        let mut keep = vec![true; rows.len()];
        let mut suspects = vec![(0..rows.len(), error.clone())];
        while let Some((range, error)) = suspects.pop() {
            if range.len() == 1 {
                keep[range.start] = false;
                rejects.row(&rows, range.start, Reason::Expression, error)?;
                continue;
            }
            let middle = range.start.midpoint(range.end);
            for half in
                [middle..range.end, range.start..middle].into_iter().filter(|it| !it.is_empty())
            {
                let error = compute(&rows.batch.slice(half.start, half.len())).err();
                suspects.extend(error.map(|error| (half, error)));
            }
        }
        if keep.iter().all(|it| *it) {
            return Err(error);
        }
        rows = rows.filter(BooleanBuffer::from(keep))?;
    }
}
