//! A statement with its parameters, as it runs and gives its rows.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_core::{Error, Result};
use freshet_sql::{Parameter, parse};
use pgwire::messages::extendedquery::PortalSuspended;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse};

use super::{FLUSH_BYTES, Session, Statement};
use crate::calls::{Answer, Ask, Part, conform};
use crate::postgres::encode;
use crate::postgres::local::Local;

pub(super) struct Portal {
    statement: Statement,
    values: Vec<Parameter>,
    formats: Vec<i16>,
    answer: Option<Answer>,
    pub columns: Option<SchemaRef>,
    /// Those that are next.
    rows: Option<RecordBatch>,
    verb: Option<(String, u64)>,
    has_started: bool,
}

impl Portal {
    pub fn new(statement: Statement, values: Vec<Parameter>, formats: Vec<i16>) -> Self {
        Self {
            statement,
            values,
            formats,
            answer: None,
            columns: None,
            rows: None,
            verb: None,
            has_started: false,
        }
    }
}

impl Session {
    /// A portal that fails is gone.
    pub(super) async fn with_portal(
        &mut self,
        name: Option<String>,
        work: impl AsyncFnOnce(&mut Self, &mut Portal) -> Result<()>,
    ) -> Result<()> {
        let name = name.unwrap_or_default();
        let mut portal = self
            .portals
            .remove(&name)
            .ok_or_else(|| Error::invalid(format!("there is no portal `{name}`")))?;
        work(self, &mut portal).await.map(|()| _ = self.portals.insert(name, portal))
    }

    /// One that only reads is started for it, so that it is planned once.
    pub(super) async fn describe(&mut self, portal: &mut Portal) -> Result<()> {
        let statement = &portal.statement;
        let gives_rows = |it: &parse::Located| {
            it.statement.only_reads() && !matches!(it.statement, parse::Statement::Set { .. })
        };
        let may_start = match &statement.local {
            Some(local) => local.columns().is_some(),
            None => parse::script(&statement.sql).is_ok_and(|all| all.iter().all(gives_rows)),
        };
        if may_start {
            self.start(portal).await?;
        }
        self.put_columns(portal.columns.as_ref(), &portal.formats)
    }

    /// Runs it until its columns are known, or it has ended.
    pub(super) async fn start(&mut self, portal: &mut Portal) -> Result<()> {
        if std::mem::replace(&mut portal.has_started, true) {
            return Ok(());
        }
        let statement = &portal.statement;
        let sql = match &statement.local {
            Some(local) => {
                match local {
                    Local::Deallocate(Some(name)) => drop(self.statements.remove(name)),
                    Local::Deallocate(None) => self.statements.clear(),
                    Local::CloseAll => self.portals.clear(),
                    Local::ResetAll => self.reset().await?,
                    Local::DiscardAll => {
                        (self.statements, self.portals) = Default::default();
                        self.reset().await?;
                    }
                    _ => {}
                }
                let done = self.settings.carry_out(local, &mut self.wire)?;
                portal.columns = done.rows.as_ref().map(RecordBatch::schema);
                (portal.rows, portal.verb) = (done.rows, Some((done.verb.into(), 0)));
                let Some(sql) = done.sql else { return Ok(()) };
                sql
            }
            None => statement.sql.to_string(),
        };
        self.settings.check_access(&sql)?;
        portal.answer = Some(self.caller.ask(Ask::sql(sql, std::mem::take(&mut portal.values))));
        while portal.columns.is_none() && self.advance(portal).await? {}
        Ok(())
    }

    /// Takes the next part of its answer. False at the end.
    async fn advance(&mut self, portal: &mut Portal) -> Result<bool> {
        let Some(answer) = &mut portal.answer else { return Ok(false) };
        *self.running.lock() = answer.cancel.clone();
        let part =
            tokio::select! { part = answer.next() => part, gone = self.wire.hangup() => Err(gone) };
        let told = portal.statement.shape.as_ref().and_then(|it| it.columns.as_ref());
        match part.inspect_err(|it| self.position = portal.statement.position(it))? {
            Some(Part::Columns(own)) => portal.columns = Some(encode::agreed(own, told)?),
            Some(Part::Rows(rows)) if let Some(columns) = &portal.columns => {
                portal.rows = Some(conform(&rows, columns)?)
            }
            Some(Part::Notice(text)) => self.wire.notice(&text),
            Some(Part::Summary(totals)) if totals.rejected > 0 => {
                self.wire.notice(&format!("{} records were rejected", totals.rejected))
            }
            Some(Part::Done(verb, written)) => {
                self.settings.note(portal.columns.is_none() && verb != "SET");
                portal.verb = Some((verb, written));
            }
            Some(_) => {}
            None => portal.answer = None,
        }
        Ok(portal.answer.is_some())
    }

    pub(super) async fn execute(&mut self, portal: &mut Portal, limit: usize) -> Result<()> {
        self.start(portal).await?;
        let mut sent = 0;
        while portal.rows.is_some() || self.advance(portal).await? {
            let Some(rows) = portal.rows.take() else { continue };
            let count = rows.num_rows().min(limit - sent);
            encode::rows(&rows.slice(0, count), &portal.formats, &mut self.wire.output)?;
            sent += count;
            if self.wire.output.len() > FLUSH_BYTES {
                self.wire.flush().await?;
            }
            if count < rows.num_rows() {
                portal.rows = Some(rows.slice(count, rows.num_rows() - count));
                self.wire.put(&PortalSuspended::new());
                return Ok(());
            }
        }
        match &portal.verb {
            None => self.wire.put(&EmptyQueryResponse::new()),
            Some((verb, written)) => self.wire.put(&CommandComplete::new(match verb.as_str() {
                "SELECT" => format!("SELECT {sent}"),
                "INSERT" => format!("INSERT 0 {written}"),
                "UPDATE" | "DELETE" | "MERGE" => format!("{verb} {written}"),
                other => other.into(),
            })),
        }
        Ok(())
    }
}
