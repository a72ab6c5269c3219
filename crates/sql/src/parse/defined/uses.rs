//! Parses the statements that use retrievers and actions.

use datafusion::sql::sqlparser::ast::Value;
use datafusion::sql::sqlparser::tokenizer::Token;
use freshet_core::{Error, Result};

use super::{Decision, Invocation};
use crate::parse::{Grammar, SqlExpr, Statement, template};

impl Grammar<'_> {
    /// Takes nothing if the statement is none of these.
    pub(in crate::parse) fn use_of_defined(&mut self) -> Result<Option<Statement>> {
        let decisions = [
            ("SHOW", Decision::Show),
            ("APPROVE", Decision::Approve),
            ("REJECT", Decision::Reject),
            ("RESOLVE", Decision::Resolve(true)),
        ];
        Ok(Some(if self.eat("RETRIEVE") {
            Statement::Retrieve(self.invocation(&["LIMIT"])?)
        } else if self.eat("CALL") {
            Statement::Call {
                call: self.invocation(&["IDEMPOTENCY", "KEY"])?,
                is_dry_run: self.eat_all(&["DRY", "RUN"]),
            }
        } else if let Some((_, mut decision)) =
            decisions.into_iter().find(|it| self.eat_all(&[it.0, "CALL"]))
        {
            let id = self.text()?;
            if let Decision::Resolve(has_succeeded) = &mut decision {
                self.expect("AS")?;
                let said = self.one_of([("SUCCEEDED", true), ("FAILED", false)]);
                *has_succeeded = said.ok_or_else(|| self.expected("SUCCEEDED or FAILED"))?;
            }
            let comment = if decision == Decision::Show { None } else { self.comment()? };
            Statement::Decide { id, decision, comment }
        } else {
            return Ok(None);
        }))
    }

    /// `last` are the words before its one further value.
    fn invocation(&mut self, last: &[&str]) -> Result<Invocation> {
        let (name, mut names) = (self.word()?, Vec::new());
        let mut values = self.list(|it| {
            let own = (it.0.peek_nth_token_ref(1).token == Token::RArrow)
                .then(|| it.word())
                .transpose()?;
            if own.is_some() {
                it.0.advance_token();
            } else if names.iter().any(Option::is_some) {
                return Err(Error::invalid("an argument without a name follows one that has one")
                    .at(it.last_span()));
            }
            names.push(own);
            it.expression()
        })?;
        values.push(if self.eat_all(last) {
            self.expression()?
        } else {
            SqlExpr::value(Value::Null)
        });
        Ok(Invocation { name, names, query: template::select(values)? })
    }
}
