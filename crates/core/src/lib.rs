//! The words that every part of Freshet shares: errors, time, secrets, options, and the traits
//! that sources and sinks implement.
//!
//! This crate knows no file format, no store, no connector and no SQL.

pub mod batch;
pub mod connector;
mod error;
pub mod options;
pub mod retry;
mod secret;
pub mod sink;
pub mod source;
pub mod time;

pub use error::{Error, ErrorKind, Result, Span, did_you_mean};
pub use secret::{Secret, Secrets};
