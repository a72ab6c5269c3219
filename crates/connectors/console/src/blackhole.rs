//! The `blackhole` connection takes every column of every row, and keeps none.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use freshet_core::connector::{Connection, TableRequest};
use freshet_core::options::{self, Options};
use freshet_core::sink::{Changes, Commit, Sink, SinkWriter, Target, WriteRequest};
use freshet_core::source::Source;
use freshet_core::{Error, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Delivery;

/// A table that discards its rows.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct BlackholeOptions {
    /// Always `at_least_once`.
    pub delivery: Option<Delivery>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Blackhole;

impl Connection for Blackhole {
    fn source(&self, _: &TableRequest) -> Result<Arc<dyn Source>> {
        Err(Error::invalid("a `blackhole` table can be written, but not read"))
    }

    fn sink(&self, columns: SchemaRef, options: &Options) -> Result<Arc<dyn Sink>> {
        options::parse::<BlackholeOptions>(options)?;
        Ok(Arc::new(Discard(columns)))
    }
}

#[derive(Clone)]
struct Discard(SchemaRef);

#[async_trait]
impl Sink for Discard {
    fn is_divisible(&self) -> bool {
        true
    }

    fn schema(&self) -> SchemaRef {
        self.0.clone()
    }

    fn describe(&self) -> String {
        "blackhole, which discards its rows".into()
    }

    fn accepts(&self, _: &Changes) -> Result<()> {
        Ok(())
    }

    async fn inspect(&self, _: &str) -> Result<Option<Target>> {
        Ok(None)
    }

    async fn open(&self, request: &WriteRequest) -> Result<Vec<Box<dyn SinkWriter>>> {
        Ok((0..request.writers).map(|_| Box::new(self.clone()) as _).collect())
    }

    async fn commit(&self, _: &Commit) -> Result<()> {
        Ok(())
    }
}

impl SinkWriter for Discard {
    fn write(&mut self, _: &RecordBatch) -> Result<()> {
        Ok(())
    }

    fn change(&mut self, _: &RecordBatch, _: &[i64]) -> Result<()> {
        Ok(())
    }
}
