//! `changes(relation)`: each copy of a row that comes or goes, as a new row with `_op`.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::SchemaRef;
use freshet_core::Result;
use freshet_eval::Rows;
use freshet_sql::changes::{DELETE, INSERT};
use freshet_state::ByteRows;

use super::changes::Outlet;
use super::{Context, Operator};

pub(crate) struct ChangesAsRows {
    outlet: Outlet,
}

impl ChangesAsRows {
    pub fn new(schema: &SchemaRef) -> Self {
        Self { outlet: Outlet::new(schema, true) }
    }
}

impl Operator for ChangesAsRows {
    fn push(&mut self, rows: Rows, _: &mut Context) -> Result<()> {
        let weights = rows.all_weights();
        let ops = weights.iter().map(|weight| if *weight < 0 { DELETE } else { INSERT });
        let mut columns = rows.batch.columns().to_vec();
        columns.push(Arc::new(StringArray::from_iter_values(ops)) as ArrayRef);
        for (row, weight) in ByteRows::encode(&columns, rows.len())?.iter().zip(&weights) {
            self.outlet.push(&[row], weight.abs());
        }
        Ok(())
    }

    fn pull(&mut self, _: &mut Context) -> Result<Option<Rows>> {
        self.outlet.pull()
    }
}
