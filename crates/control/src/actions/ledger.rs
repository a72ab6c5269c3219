//! The ledger's calls: whose turn it is with one, what became of one that a crash cut short, and how they are shown.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::time::Duration;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use base64::prelude::{BASE64_STANDARD, Engine};
use datafusion::sql::sqlparser::ast::{Expr as SqlExpr, visit_expressions};
use freshet_access::{Actor, Kind, Privilege};
use freshet_core::time::micros;
use freshet_core::{Error, Result};
use freshet_lake::TableName;
use freshet_meta::{ActionCall, CallDetail, CallState};
use freshet_sql::Parameter;
use freshet_sql::error::running;
use freshet_sql::parse::defined::{Defined, Invocation};
use parking_lot::{Condvar, Mutex};
use tokio_util::sync::CancellationToken;

use super::effect::Attempt;
use crate::Freshet;
use crate::locks::Lock;
use crate::rows::{At, rows};
use crate::scope::Scope;

/// Of the open calls, and of the others.
const MAX_LISTED: usize = 10_000;
/// Held by the one process that is making calls.
const LOCK: &str = ".actions";

rows! {
    pub struct CallRow {
        /// NULL for a dry run. An outside service gets it as the `Idempotency-Key`.
        id: Option<String>,
        action: String,
        /// `pending`, `running`, `succeeded`, `failed`, `rejected`, `expired`, `unknown` or `dry run`.
        state: String,
        user_name: String,
        /// As JSON.
        arguments: String,
        idempotency_key: Option<String>,
        /// How many it has changed. NULL if that isn't known.
        rows: Option<u64>,
        /// The start of the service's answer; for a dry run, the request.
        response: Option<String>,
        error: Option<String>,
        attempts: u64,
        /// Who has approved or rejected it.
        decided_by: Option<String>,
        comment: Option<String>,
        requested_at: At,
        changed_at: At,
    }
}

/// The calls and the tables whose turn someone has.
#[derive(Default)]
pub(crate) struct Underway {
    taken: Mutex<HashSet<String>>,
    freed: Condvar,
    /// This process's hold on [`LOCK`], while any turn is taken.
    lock: Mutex<Option<Lock>>,
    pub(super) defining: Mutex<()>,
}

pub(super) struct Turn<'a>(&'a Underway, String);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut taken = self.0.taken.lock();
        taken.remove(&self.1);
        if taken.is_empty() {
            self.0.lock.lock().take();
        }
        self.0.freed.notify_all();
    }
}

impl Freshet {
    /// `None` if another has it. Only one process at a time has any, so a call that runs without one has been cut short.
    fn try_turn(&self, name: &str) -> Result<Option<Turn<'_>>> {
        if self.config.is_cluster() {
            self.service()?;
        }
        let (mut taken, mut lock) = (self.calls.taken.lock(), self.calls.lock.lock());
        if lock.is_none() {
            *lock = Lock::exclusive(&self.config.settings().data_dir, LOCK)?;
        }
        Ok((lock.is_some() && taken.insert(name.into())).then(|| Turn(&self.calls, name.into())))
    }

    pub(super) fn take_turn(&self, name: &str, cancel: &CancellationToken) -> Result<Turn<'_>> {
        while !cancel.is_cancelled() {
            if let Some(turn) = self.try_turn(name)? {
                return Ok(turn);
            }
            self.calls.freed.wait_for(&mut self.calls.taken.lock(), Duration::from_millis(20));
        }
        Err(freshet_query::cancelled())
    }

    /// `None` if nothing can tell.
    pub(super) fn has_landed(&self, call: &ActionCall) -> Result<Option<bool>> {
        let Ok(Attempt::InLake([catalog, namespace, name], since)) =
            serde_json::from_value(call.detail.attempt.clone())
        else {
            return Ok(None);
        };
        let lake =
            Scope::load(self, self.around.clone(), false, &Actor::UNCHECKED)?.catalog(&catalog)?;
        Ok(self
            .wait(lake.table(&TableName::new(&namespace, &name).within(&catalog)))?
            .and_then(|it| it.has_landed(call.id, since)))
    }

    /// For one who has its turn. A commit that was taken for failed may have landed after all.
    pub(super) fn look_into(&self, call: ActionCall) -> Result<ActionCall> {
        let (state, error) = match (
            call.state,
            matches!(call.state, CallState::Running | CallState::Failed)
                .then(|| self.has_landed(&call))
                .transpose()?,
        ) {
            (_, Some(Some(true))) => (CallState::Succeeded, None),
            (CallState::Running, Some(Some(false))) => {
                (CallState::Failed, Some("it was cut short before it had any effect"))
            }
            (CallState::Running, _) => (CallState::Unknown, Some("it was cut short")),
            _ => return Ok(call),
        };
        let call = ActionCall {
            state,
            error: error.map(Into::into),
            changed_at: self.clock.now(),
            ..call
        };
        self.put(&call).map(|()| call)
    }

    /// As it is, unless it seems to run and nobody has its turn.
    pub(super) fn settled(&self, call: ActionCall) -> Result<ActionCall> {
        match (call.state == CallState::Running)
            .then(|| self.try_turn(&call.slot).ok().flatten())
            .flatten()
        {
            Some(_turn) => self.one(&call.slot)?.map_or(Ok(call), |it| self.look_into(it)),
            None => Ok(call),
        }
    }

    pub(super) fn has_lapsed(&self, call: &ActionCall) -> bool {
        self.clock.now() - call.requested_at
            > micros(self.config.settings().actions.approval_timeout.0)
    }

    /// For a server, now and then: while tables' histories still tell what became of calls.
    pub(crate) fn tend_calls(&self) {
        let tend = || {
            self.wait(self.meta.running_calls())?
                .into_iter()
                .try_for_each(|it| self.settled(it).map(drop))?;
            self.wait(self.meta.expire_calls(
                self.clock.now() - micros(self.config.settings().actions.retention.0),
            ))
        };
        if let Some(Err(error)) = self.is_server().then(tend) {
            tracing::warn!(%error, "could not look after the ledger of actions");
        }
    }
}

pub(super) fn is_visible(actor: &Actor, call: &ActionCall) -> bool {
    let may = |privilege| actor.may(privilege, &Kind::Action.named(&call.action));
    may(Privilege::Monitor)
        || may(Privilege::Approve)
        || (actor.user() == Some(&call.user_name) && may(Privilege::Execute))
}

pub(crate) fn list(scope: &Scope) -> Result<Vec<CallRow>> {
    let (freshet, actor) = (scope.freshet, scope.actor());
    let all = freshet
        .wait(freshet.meta.calls(MAX_LISTED))?
        .into_iter()
        .filter(|it| is_visible(&actor, it));
    Ok(all.map(|it| row(freshet, freshet.settled(it.clone()).unwrap_or(it))).collect())
}

pub(super) fn row(freshet: &Freshet, call: ActionCall) -> CallRow {
    let state = if call.state == CallState::Pending && freshet.has_lapsed(&call) {
        "expired".into()
    } else {
        call.state.to_string()
    };
    let CallDetail { idempotency_key, arguments, rows, response, comment, .. } = call.detail;
    CallRow {
        id: Some(call.id.to_string()),
        action: call.action,
        state,
        user_name: call.user_name,
        arguments,
        idempotency_key,
        rows,
        response,
        error: call.error,
        attempts: call.attempts,
        decided_by: call.decided_by,
        comment,
        requested_at: At(call.requested_at),
        changed_at: At(call.changed_at),
    }
}

/// Of one row.
pub(super) fn json(row: &RecordBatch) -> Result<String> {
    let mut text = Vec::new();
    freshet_formats::encode::json_lines(row, &mut text)?;
    Ok(if row.num_columns() == 0 {
        "{}".into()
    } else {
        String::from_utf8_lossy(text.trim_ascii_end()).into()
    })
}

pub(super) fn detail(
    action: &Defined,
    values: &[Parameter],
    idempotency_key: Option<String>,
) -> Result<CallDetail> {
    let fields = action
        .parameters
        .iter()
        .zip(values)
        .map(|(own, value)| Field::new(&own.name.text, value.data_type(), true));
    let columns = values.iter().map(|it| it.to_array().map_err(running)).collect::<Result<_>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(1));
    let row = RecordBatch::try_new_with_options(
        Schema::new(Vec::from_iter(fields)).into(),
        columns,
        &options,
    )?;
    let mut writer = StreamWriter::try_new(Vec::new(), row.schema_ref())?;
    writer.write(&row)?;
    Ok(CallDetail {
        idempotency_key,
        arguments: json(&row)?,
        values: BASE64_STANDARD.encode(writer.into_inner()?),
        ..CallDetail::default()
    })
}

pub(super) fn values(call: &ActionCall) -> Result<Vec<Parameter>> {
    let bytes = BASE64_STANDARD.decode(&call.detail.values).map_err(Error::data)?;
    let row = StreamReader::try_new(bytes.as_slice(), None)?
        .next()
        .ok_or_else(|| Error::data("a call's arguments are damaged"))??;
    row.columns().iter().map(|it| Parameter::try_from_array(it, 0).map_err(running)).collect()
}

/// Whether the arguments that `given` has are those of an earlier call.
pub(super) fn is_same_request(
    old: &ActionCall,
    new: &ActionCall,
    action: &Defined,
    given: &Invocation,
) -> bool {
    let (Ok(old), Ok(new)) = (values(old), values(new)) else { return false };
    let is_call = |it: &SqlExpr| {
        if matches!(it, SqlExpr::Function(_)) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    let is_given = |nth: usize| {
        let own = &action.parameters[nth];
        given.names.iter().enumerate().any(|(at, name)| {
            name.as_ref().map_or(at == nth, |it| it.text.eq_ignore_ascii_case(&own.name.text))
        }) || own.default.as_ref().is_some_and(|it| visit_expressions(it, is_call).is_continue())
    };
    old.len() == new.len()
        && old.iter().zip(&new).enumerate().all(|(nth, (old, new))| old == new || !is_given(nth))
}
