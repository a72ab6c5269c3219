//! Brings a pipeline's own table to the columns that its query now gives, before any row is written.

use arrow::array::RecordBatch;
use async_trait::async_trait;
use freshet_core::sink::{Prepared, SinkWriter};
use freshet_core::{Error, Result};
use futures::future::BoxFuture;
use iceberg::spec::{Schema, TableMetadata};

use crate::commit::{Change, Proposal, set_schema};
use crate::evolution::{OldValues, Projection, dropped_under_strict, evolve};
use crate::table::Version;
use crate::types::Numbering;
use crate::{Evolution, Shape};

impl Shape {
    /// The table's next schema, if it needs another. Columns are known by their names.
    pub(crate) fn evolved(&self, table: &TableMetadata) -> Result<Option<Schema>> {
        if let Some(difference) = self.other_difference(table) {
            return Err(Error::invalid(format!("the table exists, but {difference}"))
                .with_help("run with --reset to replace it, or write to another table"));
        }
        let (old, columns) = (table.current_schema().as_struct(), self.schema());
        let coming =
            columns.fields().iter().map(|it| (&**it, old.field_by_name(it.name()).map(|it| it.id)));
        let how = self.options().schema_evolution.unwrap_or_default();
        let numbering = &mut Numbering { last_id: table.last_column_id() };
        let new = evolve(old.fields(), &Vec::from_iter(coming), numbering, how, OldValues::Stay);
        let new = new.map_err(|it| it.with_kind(freshet_core::ErrorKind::Invalid))?;
        let gone = old.fields().iter().find(|it| !new.ids.contains(&Some(it.id)));
        if let Some(gone) = gone.filter(|_| how == Evolution::Strict) {
            return Err(dropped_under_strict(&gone.name));
        }
        Ok(Some(new.schema).filter(|it| it.as_struct().fields() != old.fields()))
    }
}

pub(super) struct Evolve<'a>(pub &'a Shape);

#[async_trait]
impl Change for Evolve<'_> {
    async fn propose(&self, table: &Version, _: &mut Vec<String>) -> Result<Option<Proposal>> {
        Ok(self.0.evolved(&table.metadata)?.map(|schema| {
            tracing::info!(table = %table.name, "its columns now follow those of the query");
            Proposal { updates: set_schema(schema).into(), ..Proposal::default() }
        }))
    }
}

pub(super) struct Projected {
    pub projection: Projection,
    pub writer: Box<dyn SinkWriter>,
}

impl SinkWriter for Projected {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.writer.write(&self.projection.apply(rows)?)
    }

    fn change(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        self.writer.change(&self.projection.apply(rows)?, weights)
    }

    fn prepare(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        self.writer.prepare()
    }
}
