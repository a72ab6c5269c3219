//! One request's way through a server: it is noted in history, let in or refused, and counted.
//! Outside a server, none of this happens.

use std::cell::OnceCell;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_core::{Cause, Error, Result};
use freshet_engine::Ending;
use freshet_query::cancelled;
use freshet_sql::command::{Command, JobAction, PipelineAction};
use freshet_sql::parse::{Statement, hide_secrets};
use freshet_state::Totals;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::QueryRow;
use super::admission::Turn;
use crate::rows::At;
use crate::{Freshet, Reply, jobs};

const MAX_SQL_BYTES: usize = 10 << 10;

pub(crate) struct Visit {
    freshet: Arc<Freshet>,
    id: String,
    user: String,
    door: &'static str,
    cancel: CancellationToken,
    turn: OnceCell<Turn>,
}

impl Visit {
    pub fn new(
        freshet: &Arc<Freshet>,
        user: &str,
        door: &'static str,
        sql: &str,
        cancel: &CancellationToken,
    ) -> Self {
        let (id, user) = (Uuid::now_v7().to_string(), user.to_owned());
        if let Some(service) = &freshet.service {
            let mut sql = hide_secrets(sql);
            sql.truncate(sql.floor_char_boundary(MAX_SQL_BYTES));
            sql.shrink_to_fit();
            let (id, user_name, started_at) = (id.clone(), user.clone(), At(freshet.clock.now()));
            let query = QueryRow {
                id,
                user_name,
                door,
                sql,
                state: "queued",
                started_at,
                ..Default::default()
            };
            service.history.begin(query, cancel.clone());
        }
        Self {
            freshet: freshet.clone(),
            id,
            user,
            door,
            cancel: cancel.clone(),
            turn: OnceCell::new(),
        }
    }

    /// Waits for a turn, if any of the statements computes. Those that only look at the server or
    /// steer it need none, so that an operator can always see what fills it, and cancel that.
    pub fn admit<'a>(
        &self,
        statements: impl IntoIterator<Item = &'a Statement> + Clone,
    ) -> Result<()> {
        self.freshet.allow_writes(statements.clone().into_iter().any(is_write))?;
        let Some(service) = &self.freshet.service else { return Ok(()) };
        if statements.into_iter().any(computes) {
            let turn = service.admission.enter(&self.user, self.door == jobs::DOOR);
            let turn = self
                .freshet
                .wait(self.cancel.run_until_cancelled(turn))
                .ok_or_else(cancelled)??;
            self.turn.get_or_init(|| turn);
        }
        service.history.update(&self.id, |it| it.state = "running");
        Ok(())
    }

    /// That of the last query that it has begun.
    pub fn note_plan(&self, plan: &str) {
        self.freshet.service.as_ref().inspect(|it| it.history.note_plan(&self.id, plan));
    }

    /// Does the work, and notes how it went.
    pub fn record(
        &self,
        reply: &mut dyn Reply,
        work: impl FnOnce(&mut dyn Reply) -> Result<()>,
    ) -> Result<()> {
        let Some(service) = &self.freshet.service else { return work(reply) };
        let mut counted = Counted { reply, rows: 0 };
        let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&mut counted)));
        let done = done.unwrap_or_else(|panic| Err(Error::panicked(&*panic)));
        service.history.update(&self.id, |query| {
            query.state = match done.as_ref().map_err(Error::cause) {
                Ok(()) => "finished",
                Err(Some(Cause::Cancelled)) => "cancelled",
                Err(Some(Cause::Overloaded | Cause::Paused)) => "refused",
                Err(_) => "failed",
            };
            query.seconds = (self.freshet.clock.now() - query.started_at.0) as f64 / 1e6;
            (query.rows, query.error) = (counted.rows, done.as_ref().err().map(Error::to_string));
        });
        done
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.freshet.service.as_ref().inspect(|it| it.history.end(&self.id));
    }
}

fn computes(statement: &Statement) -> bool {
    match statement {
        Statement::Command(Command::Preview { .. }) => true,
        Statement::Command(Command::Pipeline(_, action)) => {
            matches!(action, PipelineAction::Verify(_) | PipelineAction::Replay(_))
        }
        Statement::Upkeep(_) => true,
        Statement::Decide { decision, .. } => {
            *decision == freshet_sql::parse::defined::Decision::Approve
        }
        other => other.query().is_some(),
    }
}

/// What an operator needs during maintenance is none.
fn is_write(statement: &Statement) -> bool {
    use PipelineAction::{Restart, Start, Stop};
    let steers = matches!(
        statement,
        Statement::Command(
            Command::Maintenance(_)
                | Command::CancelQuery(_)
                | Command::Pipeline(_, Stop | Start | Restart)
                | Command::Job(_, JobAction::Cancel)
        ) | Statement::Access(_)
    );
    !steers && !statement.only_reads()
}

struct Counted<'a> {
    reply: &'a mut dyn Reply,
    rows: u64,
}

impl Reply for Counted<'_> {
    fn rows(
        &mut self,
        schema: SchemaRef,
        batches: &mut dyn Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()> {
        let count = |it: &Result<RecordBatch>| {
            self.rows += it.as_ref().map_or(0, |it| it.num_rows() as u64)
        };
        self.reply.rows(schema, &mut batches.inspect(count))
    }

    fn text(&mut self, text: &str) -> Result<()> {
        self.reply.text(text)
    }

    fn notice(&mut self, text: &str) {
        self.reply.notice(text);
    }

    fn begin(&mut self, is_last: bool) {
        self.reply.begin(is_last);
    }

    fn done(&mut self, verb: &str, written: u64) {
        self.rows += written;
        self.reply.done(verb, written);
    }

    fn summary(&mut self, totals: Totals, ending: Option<Ending>) {
        self.reply.summary(totals, ending);
    }
}
