//! A source as SQL sees it: its declared columns, its watermark and what it does with bad records.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, TableScan, TableSource};
use freshet_config::OnError;
use freshet_core::Span;
use freshet_core::options::Period;
use freshet_core::source::Source;
use freshet_core::time::Micros;
use schemars::JsonSchema;
use serde::Deserialize;

/// The options that every source table has, whatever its connection.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct ReadOptions {
    /// What becomes of a record that can't be decoded, or on which an expression fails. The default
    /// is `quarantine` if the script writes somewhere and the table's rows don't change, and
    /// otherwise `fail`.
    pub on_error: Option<OnError>,
    /// Fail once more than this share of the recent records, from 0 to 1, has been rejected. Late
    /// rows don't count.
    pub max_reject_ratio: Option<f64>,
    /// How long a partition that has been read to its end holds the watermark back while nothing is
    /// added to it. The default is one minute.
    pub idle_timeout: Option<Period>,
    /// Let the clock move the watermark once every partition is idle.
    pub idle_advance: Option<bool>,
    /// A time further than this ahead of the clock is a reject. The default is one day.
    pub max_future: Option<Period>,
}

#[derive(Clone, Copy, Debug)]
pub struct Watermark {
    pub column: usize,
    pub delay: Micros,
    pub idle_timeout: Micros,
    pub idle_advance: bool,
    pub max_future: Micros,
}

#[derive(Clone)]
pub struct SourceTable {
    pub name: String,
    /// Its declaration, if the script at hand holds it.
    pub span: Option<Span>,
    pub source: Arc<dyn Source>,
    /// The source's own columns, under the names that `values` know them by.
    pub inputs: DFSchema,
    pub schema: SchemaRef,
    /// How each column of `schema` comes from `inputs`.
    pub values: Vec<Expr>,
    pub watermark: Option<Watermark>,
    pub on_error: Option<OnError>,
    pub max_reject_ratio: Option<f64>,
}

impl SourceTable {
    /// The table that `scan` reads, if it is one of these.
    pub fn of(scan: &TableScan) -> Option<Arc<Self>> {
        (scan.source.clone() as Arc<dyn std::any::Any + Send + Sync>).downcast().ok()
    }
}

impl TableSource for SourceTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

impl fmt::Debug for SourceTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
