//! One client's messages, and the statements that it prepares.

mod portal;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use bytes::Bytes;
use freshet_control::{PgType, Shape};
use freshet_core::{Cause, Error, ErrorKind, Result};
use freshet_sql::parse::{self, Lines};
use pgwire::messages::PgWireFrontendMessage as Front;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{Bind, BindComplete, CloseComplete, Parse, ParseComplete};
use pgwire::messages::response::{EmptyQueryResponse, ReadyForQuery};
use tokio_util::sync::CancellationToken;

use self::portal::Portal;
use super::local::{Local, Settings};
use super::wire::{Wire, violation};
use super::{Running, decode, dialect, encode};
use crate::calls::{Ask, Caller};

const MAX_STATEMENTS: usize = 10_000;
const MAX_PORTALS: usize = 64;
/// Of the prepared statements' texts together.
const MAX_PREPARED_BYTES: usize = 64 << 20;
const FLUSH_BYTES: usize = 64 << 10;

pub struct Session {
    wire: Wire,
    caller: Caller,
    settings: Settings,
    running: Running,
    statements: HashMap<String, Statement>,
    portals: HashMap<String, Portal>,
    /// After an error, an extended query's messages are passed over until its `Sync`.
    is_skipping: bool,
    /// Where in the client's text the last error lies.
    position: Option<usize>,
}

#[derive(Clone)]
struct Statement {
    sql: Arc<str>,
    /// How many characters of the client's text come before it, unless it has been respelled.
    offset: Option<usize>,
    local: Option<Local>,
    /// If it has been respelled: how many parameters its client sends, and how many it still has.
    parameters: Option<(usize, usize)>,
    /// As the client gave them, with 0 for any that it left open.
    oids: Vec<u32>,
    /// Once it has been described.
    shape: Option<Shape>,
}

impl Session {
    pub fn new(wire: Wire, caller: Caller, settings: Settings, running: Running) -> Self {
        let (statements, portals) = Default::default();
        Self {
            wire,
            caller,
            settings,
            running,
            statements,
            portals,
            is_skipping: false,
            position: None,
        }
    }

    pub async fn serve(mut self, closing: &CancellationToken) {
        let ending = Error::unavailable("the server is shutting down").because(Cause::Paused);
        let mut outcome = async {
            self.reset().await?;
            self.ready().await
        }
        .await;
        while outcome.is_ok() {
            outcome = match closing
                .run_until_cancelled(self.wire.receive())
                .await
                .unwrap_or(Err(ending.clone()))
            {
                Ok(Front::Terminate(_)) => return,
                Ok(message) => self.handle(message).await,
                Err(error) => Err(error),
            };
        }
        if let Err(error) = outcome {
            self.wire.fatal(&error).await;
        }
    }

    /// Makes its settings those that it connected with.
    async fn reset(&mut self) -> Result<()> {
        self.caller.reset();
        match self.settings.reset() {
            Some(sql) => self.caller.gather(Ask::sql(sql, Vec::new())).await.map(drop),
            None => Ok(()),
        }
    }

    /// An error ends the connection.
    async fn handle(&mut self, message: Front) -> Result<()> {
        let is_simple = matches!(message, Front::Query(_));
        let outcome = match message {
            Front::Sync(_) => return self.ready().await,
            _ if self.is_skipping => return Ok(()),
            Front::Flush(_) => self.wire.flush().await,
            Front::Query(it) => self.simple(&it.query).await,
            Front::Parse(it) => self.parse(it),
            Front::Bind(it) => self.bind(it).await,
            Front::Describe(it) if it.target_type == b'S' => {
                self.describe_statement(&it.name.unwrap_or_default()).await
            }
            Front::Describe(it) => {
                self.with_portal(it.name, async |session, portal| session.describe(portal).await)
                    .await
            }
            Front::Execute(it) => {
                let limit =
                    usize::try_from(it.max_rows).ok().filter(|it| *it > 0).unwrap_or(usize::MAX);
                self.with_portal(it.name, async move |session, portal| {
                    session.execute(portal, limit).await
                })
                .await
            }
            Front::Close(it) => {
                match it.target_type {
                    b'S' => drop(self.statements.remove(&it.name.unwrap_or_default())),
                    _ => drop(self.portals.remove(&it.name.unwrap_or_default())),
                }
                self.wire.put(&CloseComplete::new());
                Ok(())
            }
            _ => Err(violation()),
        };
        match outcome {
            Err(error) if error.kind() == ErrorKind::Closed => return Err(error),
            Err(error) => {
                self.wire.report("ERROR", &error, self.position.take());
                self.is_skipping = true;
            }
            Ok(()) => {}
        }
        match is_simple {
            true => self.ready().await,
            false if self.is_skipping || self.wire.output.len() > FLUSH_BYTES => {
                self.wire.flush().await
            }
            false => Ok(()),
        }
    }

    async fn ready(&mut self) -> Result<()> {
        self.is_skipping = false;
        if self.settings.block.is_none() {
            self.portals.clear();
        }
        self.wire.put(&ReadyForQuery::new(self.settings.status()));
        self.wire.flush().await
    }

    fn statement(&self, text: &str, offset: usize, oids: Vec<u32>) -> Result<Statement> {
        let local = Local::parse(text)?;
        let respelled = local.is_none().then(|| dialect::respell(text, &self.settings)).flatten();
        let offset = respelled.is_none().then_some(offset);
        let parameters = respelled.as_ref().map(|it| it.parameters);
        let sql = respelled.map_or_else(|| text.into(), |it| it.sql.into());
        Ok(Statement { sql, offset, local, parameters, oids, shape: None })
    }

    async fn simple(&mut self, text: &str) -> Result<()> {
        let (places, mut counted) = (parse::split(text), (0, 0));
        if places.is_empty() {
            self.wire.put(&EmptyQueryResponse::new());
        }
        for place in places {
            counted = (place.start, counted.1 + text[counted.0..place.start].chars().count());
            let mut portal = Portal::new(
                self.statement(&text[place], counted.1, Vec::new())?,
                Vec::new(),
                Vec::new(),
            );
            self.start(&mut portal).await?;
            if let Some(columns) = &portal.columns {
                self.wire.put(&encode::description(columns, &[])?);
            }
            self.execute(&mut portal, usize::MAX).await?;
        }
        Ok(())
    }

    fn parse(&mut self, Parse { name, query, type_oids, .. }: Parse) -> Result<()> {
        let name = name.unwrap_or_default();
        if parse::split(&query).len() > 1 {
            return Err(Error::invalid("only one statement at a time can be prepared")
                .because(Cause::Syntax));
        }
        if !name.is_empty() && self.statements.contains_key(&name) {
            return Err(Error::invalid(format!("the prepared statement `{name}` exists"))
                .because(Cause::Conflict));
        }
        let bytes = || {
            self.statements
                .iter()
                .map(|(name, it)| name.len() + it.sql.len() + 4 * it.oids.len())
                .sum::<usize>()
        };
        if !name.is_empty()
            && (self.statements.len() >= MAX_STATEMENTS || bytes() > MAX_PREPARED_BYTES)
        {
            let message = format!(
                "a session has {MAX_STATEMENTS} prepared statements at most, of 64 MiB together"
            );
            return Err(Error::invalid(message).because(Cause::TooLarge));
        }
        self.statements.insert(name, self.statement(&query, 0, type_oids)?);
        self.wire.put(&ParseComplete::new());
        Ok(())
    }

    fn prepared(&self, name: &str) -> Result<Statement> {
        let missing = || Error::invalid(format!("there is no prepared statement `{name}`"));
        self.statements.get(name).cloned().ok_or_else(missing)
    }

    /// The prepared statement, described now if it hasn't been.
    async fn described(&mut self, name: &str) -> Result<(Statement, Shape)> {
        let mut statement = self.prepared(name)?;
        let shape = match (&statement.shape, &statement.local) {
            (Some(shape), _) => shape.clone(),
            (None, Some(local)) => Shape { parameters: Vec::new(), columns: local.columns() },
            (None, None) => {
                let types = statement.oids.iter().map(|it| decode::data_type(*it)).collect();
                let described = self.caller.describe(&statement.sql, types).await;
                described.inspect_err(|it| self.position = statement.position(it))?
            }
        };
        let count = statement.parameters.map_or(shape.parameters.len(), |it| it.0);
        statement.oids.resize(count.max(statement.oids.len()), 0);
        for (nth, oid) in statement.oids.iter_mut().enumerate().filter(|it| *it.1 == 0) {
            *oid =
                PgType::of(&shape.parameters.get(nth).cloned().flatten().unwrap_or(DataType::Utf8))
                    .oid();
        }
        statement.shape = Some(shape.clone());
        self.statements.insert(name.into(), statement.clone());
        Ok((statement, shape))
    }

    async fn describe_statement(&mut self, name: &str) -> Result<()> {
        let (statement, shape) = self.described(name).await?;
        self.wire.put(&ParameterDescription::new(statement.oids));
        self.put_columns(shape.columns.as_ref(), &[])
    }

    fn put_columns(&mut self, columns: Option<&SchemaRef>, formats: &[i16]) -> Result<()> {
        match columns {
            Some(columns) => self.wire.put(&encode::description(columns, formats)?),
            None => self.wire.put(&NoData::new()),
        }
        Ok(())
    }

    async fn bind(&mut self, bind: Bind) -> Result<()> {
        let (name, own) =
            (bind.statement_name.unwrap_or_default(), bind.portal_name.unwrap_or_default());
        let is_binary = encode::binary(&bind.parameter_format_codes, bind.parameters.len())?;
        let mut statement = self.prepared(&name)?;
        let oid = |statement: &Statement, nth: usize| statement.oids.get(nth).copied().unwrap_or(0);
        let lacks_type = |(nth, value): (usize, &Option<Bytes>)| {
            let is_needed =
                value.as_ref().is_some_and(|it| is_binary[nth] || decode::needs_its_type(it));
            is_needed && oid(&statement, nth) == 0
        };
        if bind.parameters.iter().enumerate().any(lacks_type) {
            statement = self.described(&name).await?.0;
        }
        let values =
            bind.parameters.iter().zip(is_binary).enumerate().map(|(nth, (value, is_binary))| {
                let value = decode::parameter(oid(&statement, nth), value.as_deref(), is_binary);
                value.map_err(|it| it.context(format!("the parameter ${}", nth + 1)))
            });
        let values = values
            .take(statement.parameters.map_or(usize::MAX, |it| it.1))
            .collect::<Result<_>>()?;
        let portal = Portal::new(statement, values, bind.result_column_format_codes);
        if self.portals.len() >= MAX_PORTALS && !self.portals.contains_key(&own) {
            return Err(Error::invalid(format!(
                "a session has {MAX_PORTALS} open portals at most"
            ))
            .because(Cause::TooLarge));
        }
        self.portals.insert(own, portal);
        self.wire.put(&BindComplete::new());
        Ok(())
    }
}

impl Statement {
    fn position(&self, error: &Error) -> Option<usize> {
        let start = Lines::new(&self.sql).range(error.span()?).start;
        Some(self.offset? + self.sql[..start].chars().count() + 1)
    }
}
