//! Keyed state, and the checkpoints that make it last.
//!
//! A checkpoint is one [`Manifest`], which names immutable [`Run`]s of Arrow rows and holds the
//! sinks' prepared work. [`recovery`] decides what a starting pipeline may make of it.
//!
//! This crate knows no SQL, no operator and no connector: what a state's rows mean is its owner's
//! business.

mod checkpoints;
mod key_group;
mod key_index;
mod manifest;
pub mod recovery;
mod run;

pub use checkpoints::Checkpoints;
pub use key_group::{KEY_GROUPS, KeyGroups, key_groups};
pub use key_index::KeyIndex;
pub use manifest::{Manifest, SavedSink, SavedState, StateKind, Totals};
pub use run::Run;
