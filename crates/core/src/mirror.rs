//! A mirror keeps a table equal to each of a selection's, by applying a journal's changes.
//!
//! It commits in two phases, as a sink does. But its tables come and go, and each takes only the
//! checkpoints that change it. So checkpoints hold a *ledger* for it, in its own words.

use async_trait::async_trait;
use futures::future::BoxFuture;
use serde_json::Value;

use crate::Result;
use crate::journal::Change;
use crate::sink::Stamp;

#[async_trait]
pub trait Mirror: Send + Sync {
    /// What is written and with what guarantee, in a line.
    fn describe(&self) -> String;

    /// A writer that goes on from `ledger`, which is null at first and has been committed. Also
    /// gives the tables that aren't as the ledger says, and must be copied anew.
    async fn open(
        &self,
        pipeline: &str,
        ledger: &Value,
        memory: usize,
    ) -> Result<(Box<dyn MirrorWriter>, Vec<String>)>;

    /// Makes visible what `ledger` owes. Doing it again is harmless. When `is_recovering`, a table
    /// that can no longer take its part is left for [`Self::open`] to find.
    async fn commit(&self, pipeline: &str, ledger: &Value, is_recovering: bool) -> Result<()>;
}

/// Called on a worker's own thread.
pub trait MirrorWriter: Send {
    /// A table that can't take a change is set aside, which the next ledger says.
    fn apply(&mut self, table: &str, change: Change) -> Result<()>;

    /// Hands over all changes since the last call. The future resolves once they are durable.
    fn prepare(&mut self) -> Result<BoxFuture<'static, Result<Entry>>>;
}

/// Makes the ledger of the checkpoint that has this stamp.
pub type Entry = Box<dyn FnOnce(Stamp) -> Result<Value> + Send>;
