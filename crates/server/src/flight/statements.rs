//! Prepared statements and tickets, by their random handles. A client may come back for one on another
//! connection, or never, so those that go unused expire.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use freshet_control::Principal;
use freshet_core::{Cause, Error, Result};
use freshet_sql::Parameter;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::calls::Caller;

const LIFETIME: Duration = Duration::from_secs(3600);
const MAX_STATEMENTS: usize = 10_000;
const MAX_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Statement {
    pub caller: Caller,
    pub sql: Arc<str>,
    /// It runs once for each.
    pub bindings: Arc<[Vec<Parameter>]>,
    /// What a ticket's holder has been told of.
    pub columns: Option<SchemaRef>,
    pub cancel: CancellationToken,
}

struct Kept {
    statement: Statement,
    owner: Principal,
    bytes: usize,
    used_at: Instant,
}

#[derive(Default)]
pub struct Statements(Mutex<HashMap<Bytes, Kept>>);

impl Statements {
    /// Under a new handle, unless one is given. Those longest unused make room.
    pub fn put(&self, handle: Option<Bytes>, owner: &Principal, statement: Statement) -> Bytes {
        let handle = handle.unwrap_or_else(|| Uuid::new_v4().to_string().into());
        let bytes = statement.sql.len()
            + statement.bindings.iter().flatten().map(Parameter::size).sum::<usize>();
        let mut all = self.0.lock();
        all.retain(|own, it| *own != handle && it.used_at.elapsed() < LIFETIME);
        while all.len() >= MAX_STATEMENTS
            || all.values().map(|it| it.bytes).sum::<usize>() + bytes > MAX_BYTES
        {
            let Some(oldest) = all.iter().min_by_key(|it| it.1.used_at).map(|it| it.0.clone())
            else {
                break;
            };
            all.remove(&oldest);
        }
        all.insert(
            handle.clone(),
            Kept { statement, owner: owner.clone(), bytes, used_at: Instant::now() },
        );
        handle
    }

    pub fn get(&self, handle: &Bytes, owner: &Principal) -> Result<Statement> {
        let mut all = self.0.lock();
        let kept = all.get_mut(handle).filter(|it| it.owner == *owner).ok_or_else(|| {
            Error::invalid("the statement or ticket is unknown: it has been used, closed or unused for an hour").because(Cause::Missing)
        })?;
        kept.used_at = Instant::now();
        Ok(kept.statement.clone())
    }

    pub fn remove(&self, handle: &Bytes, owner: &Principal) {
        let mut all = self.0.lock();
        if all.get(handle).is_some_and(|it| it.owner == *owner) {
            all.remove(handle);
        }
    }
}
