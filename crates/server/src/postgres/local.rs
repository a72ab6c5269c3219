//! The statements that are about a Postgres session itself: its settings, and its transactions.
//!
//! Freshet has no transactions: each statement commits on its own. Clients open one all the same, so a
//! block is let through, and only a `ROLLBACK` that would have to undo something is an error.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use freshet_core::options::Period;
use freshet_core::{Error, Result};
use freshet_sql::error::not_built;
use freshet_sql::parse::{self, literal};
use pgwire::messages::response::TransactionStatus;
use pgwire::messages::startup::ParameterStatus;

use super::wire::Wire;

/// The release whose `pg_catalog` clients may expect.
pub const VERSION: &str = "15.0";

/// Each with its value, and the others that mean the same here. Any value fits one whose list is empty,
/// since all give the same answers.
const KNOWN: [(&str, &str, &[&str]); 17] = [
    ("server_version", VERSION, &[VERSION]),
    ("server_encoding", "UTF8", &["utf8"]),
    ("client_encoding", "UTF8", &["utf8", "utf-8", "unicode", "'utf-8'", "sql_ascii"]),
    ("DateStyle", "ISO, MDY", &["iso", "iso, mdy", "iso,mdy", "iso, dmy", "iso, ymd"]),
    ("IntervalStyle", "postgres", &["postgres"]),
    ("TimeZone", "UTC", &["utc", "etc/utc", "gmt", "etc/gmt"]),
    ("integer_datetimes", "on", &["on"]),
    ("standard_conforming_strings", "on", &["on"]),
    ("application_name", "", &[]),
    ("extra_float_digits", "1", &[]),
    ("client_min_messages", "notice", &[]),
    ("bytea_output", "hex", &["hex"]),
    ("search_path", "public", &["public"]),
    ("server_version_num", "150000", &["150000"]),
    ("transaction_isolation", "read committed", &["read committed"]),
    ("default_transaction_isolation", "read committed", &["read committed"]),
    ("max_identifier_length", "255", &["255"]),
];
/// So many of the first are told to a client unasked.
const REPORTED: usize = 9;
const TIMEOUT: &str = "statement_timeout";

#[derive(Clone)]
pub enum Local {
    Begin {
        is_read_only: Option<bool>,
    },
    /// Whether it only reads, if that is said; for the open block, or for those to come.
    SetTransaction {
        is_read_only: Option<bool>,
        is_lasting: bool,
    },
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// Without a value, it is reset.
    Set(String, Option<String>),
    Show(String),
    /// Without a name, all.
    Deallocate(Option<String>),
    /// Pools send these between two users of a connection.
    CloseAll,
    UnlistenAll,
    ResetAll,
    DiscardAll,
}

impl Local {
    /// `None` for a statement that is Freshet's.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let tokens = if text.len() < 1 << 10 {
            Tokenizer::new(&PostgreSqlDialect {}, text).tokenize().ok()
        } else {
            None
        };
        let tokens = tokens
            .into_iter()
            .flatten()
            .filter(|it| !matches!(it, Token::Whitespace(_) | Token::SemiColon));
        let words = Vec::from_iter(tokens.map(|token| match token {
            Token::SingleQuotedString(text) => text,
            Token::Word(word) if word.quote_style.is_some() => word.value,
            other => other.to_string().to_lowercase(),
        }));
        let words = Vec::from_iter(words.iter().map(String::as_str));
        let is_known = |name: &str| name == TIMEOUT || find(name).is_some();
        Ok(Some(match words.as_slice() {
            ["begin", modes @ ..] | ["start", "transaction", modes @ ..] => {
                Self::Begin { is_read_only: access(modes)? }
            }
            ["set", "transaction", modes @ ..]
            | ["set", "session", "characteristics", modes @ ..] => Self::SetTransaction {
                is_read_only: access(modes)?,
                is_lasting: words[1] == "session",
            },
            ["close", "all"] => Self::CloseAll,
            ["unlisten", "*"] => Self::UnlistenAll,
            ["reset", "all"] => Self::ResetAll,
            ["discard", "all"] => Self::DiscardAll,
            ["rollback", rest @ .., name] if rest.contains(&"to") => {
                Self::RollbackTo((*name).into())
            }
            ["commit" | "end"] | ["commit" | "end", "work" | "transaction"] => Self::Commit,
            ["rollback" | "abort"] | ["rollback" | "abort", "work" | "transaction"] => {
                Self::Rollback
            }
            ["savepoint", name] => Self::Savepoint((*name).into()),
            ["release", .., name] => Self::Release((*name).into()),
            ["deallocate", .., "all"] => Self::Deallocate(None),
            ["deallocate", .., name] => Self::Deallocate(Some((*name).into())),
            ["show", "transaction", "isolation", "level"] => {
                Self::Show("transaction_isolation".into())
            }
            ["show", "time", "zone"] => Self::Show("timezone".into()),
            ["show", name] if find(name).is_some() => Self::Show((*name).into()),
            ["reset", name] if is_known(name) => Self::Set((*name).into(), None),
            ["set", "session", rest @ ..] | ["set", rest @ ..] => match rest {
                ["time", "zone", value] => Self::Set("timezone".into(), Some((*value).into())),
                [name, "=" | "to", "default"] if is_known(name) => Self::Set((*name).into(), None),
                [name, "=" | "to", value @ ..] if is_known(name) => {
                    Self::Set((*name).into(), Some(value.concat()))
                }
                _ => return Ok(None),
            },
            _ => return Ok(None),
        }))
    }

    pub fn columns(&self) -> Option<SchemaRef> {
        let Self::Show(name) = self else { return None };
        Some(Schema::new([Arc::new(Field::new(find(name)?.0, DataType::Utf8, false))]).into())
    }
}

/// Whether a transaction's modes make it read-only, if they say.
fn access(modes: &[&str]) -> Result<Option<bool>> {
    if modes.iter().any(|it| ["serializable", "repeatable"].contains(it)) {
        return Err(not_built("an isolation level above READ COMMITTED"));
    }
    Ok(modes.iter().rfind(|it| ["only", "write"].contains(it)).map(|it| *it == "only"))
}

/// A `statement_timeout` in Freshet's SQL.
fn set_timeout(value: &str) -> String {
    let value = match value {
        "0" => "100years".into(),
        millis if millis.parse::<u64>().is_ok() => format!("{millis}ms"),
        other => other.to_owned(),
    };
    format!("SET query.timeout = {}", literal(&value))
}

fn find(name: &str) -> Option<&'static (&'static str, &'static str, &'static [&'static str])> {
    KNOWN.iter().find(|it| it.0.eq_ignore_ascii_case(name))
}

/// Between `BEGIN` and its end.
pub struct Block {
    is_read_only: bool,
    writes: usize,
    /// How many there were at each savepoint.
    savepoints: BTreeMap<String, usize>,
}

pub struct Settings {
    pub user: String,
    changed: BTreeMap<&'static str, String>,
    /// What its client connected with.
    first: BTreeMap<&'static str, String>,
    /// The server's `query.timeout`.
    timeout: Option<Period>,
    /// Unless a block says otherwise.
    is_read_only: bool,
    pub block: Option<Block>,
}

pub struct Done {
    pub verb: &'static str,
    pub rows: Option<RecordBatch>,
    /// What it is in Freshet's SQL, which has yet to run.
    pub sql: Option<String>,
}

impl Settings {
    pub fn new(user: &str, timeout: Option<Period>) -> Self {
        let (changed, first) = Default::default();
        Self { user: user.into(), changed, first, timeout, is_read_only: false, block: None }
    }

    /// Gives the SQL that a new session of Freshet's needs, to agree.
    pub fn reset(&mut self) -> Option<String> {
        (self.changed, self.is_read_only) = (self.first.clone(), false);
        self.first.get(TIMEOUT).map(|it| set_timeout(it))
    }

    pub fn get(&self, name: &str) -> Option<String> {
        find(name).map(|it| self.changed.get(it.0).cloned().unwrap_or(it.1.into()))
    }

    pub fn all(&self) -> impl Iterator<Item = (&'static str, String)> {
        KNOWN.iter().filter_map(|it| Some((it.0, self.get(it.0)?)))
    }

    pub fn reported(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.all().take(REPORTED)
    }

    /// Drivers send their machine's zone unasked, and go by the one that they are told.
    pub fn at_startup(&mut self, name: &str, value: &str) -> Result<()> {
        match name.to_lowercase().as_str() {
            "timezone" => {}
            "options" => {
                for option in value.split_whitespace().filter(|it| *it != "-c") {
                    let option =
                        option.strip_prefix("-c").or(option.strip_prefix("--")).unwrap_or(option);
                    let (name, value) = option.split_once('=').unwrap_or((option, ""));
                    self.at_startup(name, value)?;
                }
            }
            TIMEOUT => _ = self.changed.insert(TIMEOUT, value.into()),
            _ => _ = self.set(name, Some(value))?,
        }
        self.first.clone_from(&self.changed);
        Ok(())
    }

    fn set(&mut self, name: &str, value: Option<&str>) -> Result<&'static str> {
        let (name, own, same) =
            find(name).ok_or_else(|| not_built(format!("the setting `{name}` in a connection")))?;
        match value {
            Some(value) if same.is_empty() => _ = self.changed.insert(name, value.into()),
            Some(value) if !same.contains(&value.to_lowercase().as_str()) => {
                return Err(Error::invalid(format!("`{name}` is always {own} here")));
            }
            _ => _ = self.changed.remove(name),
        }
        Ok(name)
    }

    pub fn status(&self) -> TransactionStatus {
        if self.block.is_some() { TransactionStatus::Transaction } else { TransactionStatus::Idle }
    }

    pub fn check_access(&self, sql: &str) -> Result<()> {
        let writes =
            || parse::script(sql).is_ok_and(|all| all.iter().any(|it| !it.statement.only_reads()));
        match self.block.as_ref().map_or(self.is_read_only, |it| it.is_read_only) && writes() {
            true => Err(Error::invalid("this transaction is read-only")),
            false => Ok(()),
        }
    }

    /// A statement has ended well.
    pub fn note(&mut self, has_written: bool) {
        self.block.iter_mut().for_each(|it| it.writes += usize::from(has_written));
    }

    fn open_block(&mut self) -> Result<&mut Block> {
        self.block.as_mut().ok_or_else(|| Error::invalid("this needs a BEGIN first"))
    }

    pub fn carry_out(&mut self, local: &Local, wire: &mut Wire) -> Result<Done> {
        let lasting = || {
            Error::failed(
                "nothing was rolled back: each statement commits on its own, and some have written",
            )
            .with_help("turn on the client's autocommit, or end with COMMIT")
        };
        let (mut rows, mut sql) = (None, None);
        let verb = match local {
            Local::Begin { is_read_only } => {
                let is_read_only = is_read_only.unwrap_or(self.is_read_only);
                self.block.get_or_insert(Block {
                    is_read_only,
                    writes: 0,
                    savepoints: BTreeMap::new(),
                });
                "BEGIN"
            }
            Local::SetTransaction { is_read_only, is_lasting } => {
                let own = match is_lasting {
                    true => &mut self.is_read_only,
                    false => &mut self.open_block()?.is_read_only,
                };
                *own = is_read_only.unwrap_or(*own);
                "SET"
            }
            Local::Commit | Local::Rollback => match (self.block.take(), local) {
                (_, Local::Commit) => "COMMIT",
                (Some(Block { writes: 1.., .. }), _) => return Err(lasting()),
                _ => "ROLLBACK",
            },
            Local::Savepoint(name) => {
                let block = self.open_block()?;
                block.savepoints.insert(name.clone(), block.writes);
                "SAVEPOINT"
            }
            Local::Release(name) => {
                self.open_block()?.savepoints.remove(name);
                "RELEASE"
            }
            Local::RollbackTo(name) => match self.open_block()? {
                block if block.savepoints.get(name) == Some(&block.writes) => "ROLLBACK",
                _ => return Err(lasting()),
            },
            Local::Set(name, value) if name == TIMEOUT => {
                let server = self.timeout.map_or("0".into(), |it| it.0.as_millis().to_string());
                sql = Some(set_timeout(
                    value.as_ref().or(self.first.get(TIMEOUT)).unwrap_or(&server),
                ));
                "SET"
            }
            Local::Set(name, value) => {
                let name = self.set(name, value.as_deref())?;
                self.reported()
                    .filter(|it| it.0 == name)
                    .for_each(|it| wire.put(&ParameterStatus::new(it.0.into(), it.1)));
                if value.is_some() { "SET" } else { "RESET" }
            }
            Local::Show(name) => {
                let value: ArrayRef = Arc::new(StringArray::from_iter_values(self.get(name)));
                rows =
                    local.columns().map(|it| RecordBatch::try_new(it, vec![value])).transpose()?;
                "SHOW"
            }
            Local::Deallocate(Some(_)) => "DEALLOCATE",
            Local::Deallocate(None) => "DEALLOCATE ALL",
            Local::CloseAll => "CLOSE CURSOR ALL",
            Local::UnlistenAll => "UNLISTEN",
            Local::ResetAll => "RESET",
            Local::DiscardAll => "DISCARD ALL",
        };
        Ok(Done { verb, rows, sql })
    }
}
