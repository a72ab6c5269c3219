//! What one call does: its preconditions, and then its statement or its request.

use datafusion::logical_expr::LogicalPlan;
use freshet_access::{Actor, Kind, Privilege};
use freshet_core::connector::ServiceRequest;
use freshet_core::{Error, ErrorKind, Result};
use freshet_lake::{Moment, TableName};
use freshet_meta::{ActionCall, CallState};
use freshet_sql::Parameter;
use freshet_sql::parse::defined::{Action, Defined, Effect, Http};
use freshet_sql::parse::{ObjectKind, Statement};
use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::{ActionOptions, CallRow, ledger};
use crate::batch::Batch;
use crate::scope::Scope;
use crate::target::Planned;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// An action, for one caller.
pub(super) struct Bound<'a> {
    pub defined: &'a Defined,
    pub own: &'a Action,
    pub options: ActionOptions,
    pub digest: String,
    pub owner: Actor,
    pub caller: Actor,
}

/// What the ledger has of an attempt before it is made.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Attempt {
    /// A table by its catalog, namespace and name.
    InLake([String; 3], Moment),
    Elsewhere,
    /// A body.
    Request(String),
}

/// The connection to the other system that it changes, if it changes one.
pub(super) fn outside(scope: &Scope, action: &Action) -> Option<freshet_access::Object> {
    let name = match &action.effect {
        Effect::Http(http) => &http.connection.text,
        Effect::Write(statement) => match &**statement {
            Statement::Insert { table, .. }
                if table.parts.len() == 3 && scope.catalog_named(&table.parts[0]).is_none() =>
            {
                &table.parts[0]
            }
            _ => return None,
        },
    };
    Some(Kind::Connection.named(&scope.named(name).map_or(name.clone(), |it| it.0)))
}

/// The rows that it writes or sends, and the lake table that they go to. It also checks its preconditions' types.
pub(super) fn plan(
    scope: &mut Scope,
    action: &Action,
) -> Result<(Option<LogicalPlan>, Option<freshet_lake::Table>)> {
    let planner = &scope.freshet.planner;
    for (query, text) in &action.preconditions {
        if *planner.columns(&planner.query(query, scope)?)?.field(0).data_type()
            != arrow::datatypes::DataType::Boolean
        {
            return Err(Error::invalid(format!("a precondition is no BOOLEAN: {text}")));
        }
    }
    let (plan, table) = match &action.effect {
        Effect::Write(statement) => match scope.authorize(statement).map(|()| &**statement)? {
            Statement::Modify(modify) => {
                let table = scope.modify(&modify.table)?;
                (Some(planner.modify(modify, &table.schema(), scope)?), Some(table))
            }
            Statement::Insert { table, columns, query } => {
                let write = scope.insert(table, columns, query, &Planned::new())?;
                let is_stream = scope
                    .get(ObjectKind::Table, table)
                    .is_some_and(|it| it.kind() == ObjectKind::Stream);
                // Other sinks send in parts, and again by themselves.
                if write.target.table.is_none() && !is_stream && outside(scope, action).is_none() {
                    return Err(Error::invalid("an action inserts into a lake table, a stream, or `connection.schema.table` of a database")
                        .with_help("to call a service, write `AS HTTP POST '/path' USING connection`")
                        .at(table.span));
                }
                (
                    Some(write.query),
                    write.target.table.map(|_| scope.lake_table(table)).transpose()?,
                )
            }
            _ => return Err(Error::internal("an action's statement writes nothing")),
        },
        Effect::Http(http) => {
            scope.service(&http.connection)?;
            (http.body.as_ref().map(|it| planner.query(it, scope)).transpose()?, None)
        }
    };
    outside(scope, action).iter().try_for_each(|it| scope.actor().check(Privilege::Call, it))?;
    plan.iter().try_for_each(|it| planner.columns(it).map(drop)).map(|()| (plan, table))
}

impl Bound<'_> {
    /// As its owner. One for whom a part of what it reads is hidden could learn that from what it does.
    fn prepare<'a>(
        &self,
        batch: &Batch<'a>,
        values: &[Parameter],
    ) -> Result<(Scope<'a>, Option<LogicalPlan>, Option<freshet_lake::Table>)> {
        let mut scope = batch.scope.anew(&self.owner, values)?;
        let within =
            |it: Error| it.without_span().context(format!("the action {}", self.defined.name.text));
        let (rows, table) = plan(&mut scope, self.own).map_err(within)?;
        self.tables_read()
            .try_for_each(|it| self.caller.check_nothing_is_hidden(&it))
            .map_err(within)?;
        Ok((scope, rows, table))
    }

    fn tables_read(&self) -> impl Iterator<Item = freshet_access::Object> {
        self.owner.used().into_iter().filter(|it| it.privilege == Privilege::Select).map(|it| it.on)
    }

    fn is_open_to_caller(&self) -> bool {
        self.tables_read().all(|it| self.caller.may(Privilege::Select, &it))
    }

    /// An error may quote a row that only its owner may read.
    fn discreet(&self, error: Error) -> Error {
        if self.is_open_to_caller() || error.cause().is_some() {
            return error;
        }
        tracing::warn!(action = self.defined.name.text, %error, "a call has failed");
        Error::new(error.kind(), "its error may quote what you can't read; the server's log has it")
    }

    /// The text of the first that doesn't hold.
    fn unmet(&self, batch: &Batch, values: &[Parameter]) -> Result<Option<String>> {
        let scope = batch.scope.anew(&self.owner, values)?;
        for (query, text) in &self.own.preconditions {
            if batch.one_row(&scope, query)? != [true.into()] {
                return Ok(Some(text.clone()));
            }
        }
        Ok(None)
    }

    fn body(
        batch: &Batch,
        scope: &Scope,
        rows: Option<LogicalPlan>,
        call: &ActionCall,
    ) -> Result<String> {
        let Some(rows) = rows else { return Ok(call.detail.arguments.clone()) };
        match batch.gather(scope, crate::command::first(rows, 2)?)? {
            row if row.num_rows() == 1 => ledger::json(&row),
            _ => Err(Error::failed("its BODY must give exactly one row")),
        }
    }

    fn path(http: &Http, values: &[Parameter]) -> Result<Vec<String>> {
        let text = |at: usize| {
            Ok(arrow::util::display::array_value_to_string(
                &values[at].to_array().map_err(Error::internal)?,
                0,
            )?)
        };
        http.path.iter().map(|it| it.clone().or_else(text)).collect()
    }

    /// Checks all that it can, and changes nothing.
    pub fn rehearse(
        &self,
        batch: &Batch,
        call: ActionCall,
        values: &[Parameter],
    ) -> Result<CallRow> {
        let (scope, rows, _) = self.prepare(batch, values)?;
        if let Some(text) = self.unmet(batch, values).map_err(|it| self.discreet(it))? {
            return Err(Error::failed(text));
        }
        let row = CallRow {
            id: None,
            state: "dry run".into(),
            ..ledger::row(batch.freshet, call.clone())
        };
        let rehearsed = match (&self.own.effect, rows) {
            (Effect::Http(http), rows) => Self::body(batch, &scope, rows, &call).and_then(|body| {
                let body =
                    if self.is_open_to_caller() { format!(" {body}") } else { String::new() };
                Ok(CallRow {
                    response: Some(format!(
                        "{} /{}{body}",
                        http.method,
                        Self::path(http, values)?
                            .iter()
                            .map(|it| utf8_percent_encode(it, ESCAPED))
                            .join("/")
                    )),
                    ..row
                })
            }),
            (_, Some(rows)) => {
                let count =
                    batch.scan(&scope, rows, |all| all.map_ok(|it| it.num_rows() as u64).sum());
                count.map(|it| CallRow { rows: Some(it), ..row })
            }
            (_, None) => Ok(row),
        };
        rehearsed.map_err(|it| self.discreet(it))
    }

    /// Makes one attempt, for one who has the call's turn, and gives the call as the ledger then has it.
    pub fn carry_out(&self, batch: &Batch, mut call: ActionCall) -> Result<ActionCall> {
        let (freshet, values, was_unknown) =
            (batch.freshet, ledger::values(&call)?, call.state == CallState::Unknown);
        let (scope, rows, table) = self.prepare(batch, &values)?;
        // They would only overtake each other.
        let is_checked = !self.own.preconditions.is_empty();
        let _turn = table
            .as_ref()
            .filter(|_| is_checked)
            .map(|it| freshet.take_turn(&it.name().to_string(), &batch.call.cancel))
            .transpose()?;
        let begin = |call: &mut ActionCall, attempt: &Attempt| {
            call.detail.attempt = serde_json::to_value(attempt).map_err(Error::internal)?;
            (call.state, call.attempts, call.changed_at) =
                (CallState::Running, call.attempts + 1, freshet.clock.now());
            freshet.put(call)
        };
        let (state, error) = match &self.own.effect {
            Effect::Write(statement) => {
                let attempt = table.map_or(Attempt::Elsewhere, |it| {
                    let TableName { catalog, namespace, name } = it.name().clone();
                    Attempt::InLake([catalog, namespace, name], it.moment())
                });
                begin(&mut call, &attempt)?;
                let unmet = std::cell::RefCell::new(None);
                let check = |own: &Batch| {
                    unmet.replace(self.unmet(own, &values)?);
                    unmet.borrow().iter().try_for_each(|it| Err(Error::failed(it)))
                };
                let scope = batch.scope.anew(&self.owner, &values)?;
                match (
                    batch.write_for(
                        scope,
                        statement,
                        (call.id, &call.user_name),
                        is_checked.then_some(check),
                    ),
                    unmet.take(),
                ) {
                    (Ok(rows), _) => {
                        call.detail.rows = Some(rows);
                        (CallState::Succeeded, None)
                    }
                    (Err(_), Some(text)) => (CallState::Failed, Some(text)),
                    (Err(error), None) => {
                        let state = match (freshet.has_landed(&call), error.kind()) {
                            (Ok(Some(true)), _) => CallState::Succeeded,
                            (Err(_), _) => CallState::Running,
                            // A commit whose reply was lost may yet land. The next attempt would find it.
                            (Ok(Some(false)), _) | (_, ErrorKind::Invalid | ErrorKind::Data) => {
                                CallState::Failed
                            }
                            _ => CallState::Unknown,
                        };
                        (
                            state,
                            Some(self.discreet(error).to_string())
                                .filter(|_| state != CallState::Succeeded),
                        )
                    }
                }
            }
            Effect::Http(http) => {
                // What may have arrived is sent again as it was, whatever has changed since.
                let body = match serde_json::from_value(call.detail.attempt.clone()) {
                    Ok(Attempt::Request(body)) if was_unknown => Ok(body),
                    _ => match self.unmet(batch, &values).map_err(|it| self.discreet(it))? {
                        Some(text) => Err(text),
                        None => Ok(Self::body(batch, &scope, rows, &call)
                            .map_err(|it| self.discreet(it))?),
                    },
                };
                match body {
                    Ok(body) => {
                        let (service, request) = (
                            scope.service(&http.connection)?,
                            ServiceRequest {
                                method: http.method.into(),
                                path: Self::path(http, &values)?,
                                idempotency_key: Some(call.id.to_string()),
                                json: body.clone().into(),
                                timeout: freshet.config.settings().actions.http_timeout.0,
                            },
                        );
                        begin(&mut call, &Attempt::Request(body))?;
                        let (is_open, error) = match freshet.wait(service.call(request)) {
                            Ok(reply) => {
                                // It may repeat a body that was read from the owner's tables.
                                let shown = Some(reply.shown)
                                    .filter(|_| http.body.is_none() || self.is_open_to_caller());
                                let error = format!(
                                    "the service answered {}{}",
                                    reply.status,
                                    shown.iter().map(|it| format!(": {it}")).join("")
                                );
                                call.detail.response = shown;
                                // The first two may lead to the result.
                                (
                                    matches!(reply.status, 302 | 303 | 500..),
                                    Some(error).filter(|_| !(200..300).contains(&reply.status)),
                                )
                            }
                            Err(error) => {
                                (error.kind() == ErrorKind::Unavailable, Some(error.to_string()))
                            }
                        };
                        match error {
                            None => (CallState::Succeeded, None),
                            // That this attempt has failed says nothing of the one before.
                            error => (
                                if is_open || was_unknown {
                                    CallState::Unknown
                                } else {
                                    CallState::Failed
                                },
                                error,
                            ),
                        }
                    }
                    Err(text) => (CallState::Failed, Some(text)),
                }
            }
        };
        (call.state, call.error, call.changed_at) = (state, error, freshet.clock.now());
        freshet.put(&call)?;
        Ok(if state == CallState::Running {
            ActionCall { state: CallState::Unknown, ..call }
        } else {
            call
        })
    }
}
