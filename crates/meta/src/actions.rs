//! Whose rights each action has, and the ledger of their calls.

use freshet_core::Result;
use freshet_core::time::Micros;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::records::as_json;
use crate::{Meta, Record};

/// It is written before its action is, and names that one's text. So no text ever runs with the rights of another's author.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActionOwner {
    pub action: String,
    pub digest: String,
    /// One that was made while there were no users has none.
    pub owner: Option<String>,
}

impl Record for ActionOwner {
    const TABLE: &str = "action_owners";
    const KEY: &[&str] = &["action", "digest"];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CallState {
    /// It waits for an approval.
    Pending,
    /// It may be taking effect. One that a crash has left so is yet to be looked into.
    Running,
    Succeeded,
    /// It has had no effect.
    Failed,
    Rejected,
    Unknown,
}

impl std::fmt::Display for CallState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActionCall {
    /// The same for calls of one action by one user with one idempotency key.
    pub slot: String,
    pub id: Uuid,
    pub action: String,
    /// Of the action's text and, if it needs an approval, of what that uses.
    pub digest: String,
    pub user_name: String,
    pub state: CallState,
    /// All that may quote a record.
    #[serde(with = "as_json")]
    pub detail: CallDetail,
    pub error: Option<String>,
    pub attempts: u64,
    /// Who has approved or rejected it.
    pub decided_by: Option<String>,
    pub requested_at: Micros,
    pub changed_at: Micros,
}

impl Record for ActionCall {
    const TABLE: &str = "action_calls";
    const KEY: &[&str] = &["slot"];
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallDetail {
    pub idempotency_key: Option<String>,
    /// As JSON, to be shown and compared.
    pub arguments: String,
    /// The same as an Arrow stream, in base64.
    pub values: String,
    /// What tells after a crash whether it took effect, or what to send again.
    pub attempt: Value,
    pub rows: Option<u64>,
    pub response: Option<String>,
    pub comment: Option<String>,
}

const OPEN: &str = "state IN ('pending', 'running', 'unknown')";

impl Meta {
    pub async fn call(&self, id: Uuid) -> Result<Option<ActionCall>> {
        Ok(self.read("SELECT * FROM action_calls WHERE id = ?", &[json!(id)]).await?.pop())
    }

    /// The last so many of those that someone may have to see to, and as many of the others.
    pub async fn calls(&self, most: usize) -> Result<Vec<ActionCall>> {
        let last = |which: &str| {
            format!(
                "SELECT * FROM (SELECT * FROM action_calls WHERE {which} {OPEN} ORDER BY changed_at DESC LIMIT {most}) it"
            )
        };
        self.read(&format!("{} UNION ALL {} ORDER BY requested_at", last(""), last("NOT")), &[])
            .await
    }

    pub async fn running_calls(&self) -> Result<Vec<ActionCall>> {
        self.read("SELECT * FROM action_calls WHERE state = 'running'", &[]).await
    }

    pub async fn count_pending(&self, user: &str, since: Micros) -> Result<u64> {
        let sql = "SELECT id FROM action_calls WHERE state = 'pending' AND user_name = ? AND requested_at > ?";
        Ok(self.0.read(sql, &[json!(user), json!(since)]).await?.len() as u64)
    }

    /// One whose outcome is open stays until someone has resolved it.
    pub async fn expire_calls(&self, before: Micros) -> Result<()> {
        let sql =
            "DELETE FROM action_calls WHERE changed_at < ? AND state NOT IN ('running', 'unknown')";
        self.0.write(sql, &[json!(before)]).await
    }
}
