//! Rows for people and pipes: the `stdout` and `blackhole` connections, and the [`Printer`] that
//! also writes a batch query's result.
//!
//! This crate knows nothing of SQL or of checkpoints. What it is given, it sends at once.

mod blackhole;
mod changes;
mod printer;
mod stdout;
mod table;

use schemars::JsonSchema;
use serde::Deserialize;

pub use crate::blackhole::{Blackhole, BlackholeOptions};
pub use crate::printer::{OutputFormat, Printer};
pub use crate::stdout::{Stdout, StdoutFormat, StdoutOptions};

/// The one guarantee that a sink without transactions can give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    AtLeastOnce,
}
