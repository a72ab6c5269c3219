//! `ALTER` of a connection, a table or a view, which makes a new declaration of the old.

use freshet_core::{Error, Result, did_you_mean};
use itertools::Itertools;
use serde_json::Value;

use super::statement::Grammar;
use super::{Alteration, Lines, Located, ObjectKind, Statement, literal};
use crate::Planner;
use crate::error::{self, not_built};

impl Grammar<'_> {
    pub fn alter(&mut self) -> Result<Statement> {
        let (kind, name) = (self.kind("ALTER", "")?, self.name()?);
        let change = if kind == ObjectKind::View {
            self.expect("AS")?;
            let first = error::span(self.0.peek_token_ref().span);
            self.query()?;
            let all = first
                .zip(self.last_span())
                .map(|(it, last)| freshet_core::Span { end: last.end, ..it });
            Alteration::Query(all.map_or("", |it| self.1.slice(it)).into())
        } else if self.eat("SET") {
            Alteration::Set(self.with()?.options)
        } else if self.eat("RESET") {
            Alteration::Reset(self.list(|it| Ok(it.word()?.text))?)
        } else {
            return Err(not_built(format!("this change of a {kind}"))
                .with_help(
                    "write `SET (option = value)` or `RESET (option)`, or use `CREATE OR REPLACE`",
                )
                .at(error::span(self.0.peek_token_ref().span)));
        };
        Ok(Statement::Alter { kind, name, change })
    }
}

impl Alteration {
    /// The declaration that `old`, which is a script of its own, becomes.
    pub fn apply(&self, old: &Located) -> Result<String> {
        let with = match (&old.statement, self) {
            (Statement::CreateView(view), Self::Query(query)) => {
                let names = view.columns.iter().map(|it| Planner::quoted(&it.text)).join(", ");
                let names = if names.is_empty() { names } else { format!(" ({names})") };
                return Ok(format!(
                    "CREATE VIEW {}{names} AS {query}",
                    Planner::quoted(&view.name.text)
                ));
            }
            (Statement::CreateConnection(it), _) => &it.with,
            (Statement::CreateTable(it), _) => &it.with,
            _ => return Err(Error::internal("this statement can't be altered")),
        };
        let mut options = with.options.clone();
        match self {
            Self::Set(new) => options.extend(new.clone()),
            Self::Reset(keys) => {
                for key in keys {
                    options.shift_remove(key).ok_or_else(|| {
                        Error::invalid(format!("the option `{key}` is not set"))
                            .or_help(did_you_mean(key, with.options.keys()))
                    })?;
                }
            }
            Self::Query(_) => return Err(Error::internal("only a view has a query")),
        }
        let options =
            options.iter().map(|(key, it)| format!("{} = {}", Planner::quoted(key), spell(it)));
        let (options, mut text) = (format!("({})", { options }.join(", ")), old.text.clone());
        match with.span {
            Some(span) => text.replace_range(Lines::new(&old.text).range(span), &options),
            None => text += &format!(" WITH {options}"),
        }
        Ok(text)
    }
}

fn spell(value: &Value) -> String {
    match value {
        Value::String(text) => literal(text),
        Value::Array(items) => format!("[{}]", items.iter().map(spell).join(", ")),
        other => other.to_string(),
    }
}
