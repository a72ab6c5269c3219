//! Row-wise evaluation and the one reject path, shared by streams and batch queries.
//!
//! A [`Feed`] turns a decoded block into [`Rows`] that remember their records. [`Step`]s project,
//! filter and unnest them. A row on which one fails is set aside alone, and [`Rejects`] deals with
//! it as its source says. This crate holds no state between batches, and knows no thread or tick.

mod feed;
mod rejects;
mod rows;
mod step;
mod time_cast;
mod unnest;

pub use feed::Feed;
pub use rejects::{Reason, RejectPolicy, Rejects, payload};
pub use rows::Rows;
pub use step::{Pieces, Step, compile, nullable};

/// How many rows an operator emits at a time, where it has the choice.
pub const BATCH_ROWS: usize = 8192;
