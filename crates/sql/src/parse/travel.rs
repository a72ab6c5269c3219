//! `t FOR VERSION AS OF 7` and `t FOR TIMESTAMP AS OF '…'`. DataFusion would pass over such a clause, so it
//! is moved into the name, in place of the table's namespace.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Whitespace};
use freshet_core::{Error, Result};

use super::Name;
use crate::error::{self, not_built};

/// No user's name begins so.
const PREFIX: &str = "\0as of\0";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AsOf {
    /// A snapshot's id, a tag or a branch.
    Version(String),
    Time(String),
}

impl Name {
    /// The name as it was written, if it asks for a table as of some moment.
    pub fn travel(&self) -> Option<(Name, AsOf)> {
        let [moved, table] = self.parts.as_slice() else { return None };
        let mut words = moved.strip_prefix(PREFIX)?.split('\0').map(String::from);
        let (kind, value) = (words.next()?, words.next()?);
        let as_of = if kind == "version" { AsOf::Version(value) } else { AsOf::Time(value) };
        Some((Name { parts: words.chain([table.clone()]).collect(), span: self.span }, as_of))
    }
}

pub(super) fn respell(mut tokens: Vec<TokenWithSpan>) -> Result<Vec<TokenWithSpan>> {
    let words = Vec::from_iter(
        (0..tokens.len()).filter(|it| !matches!(tokens[*it].token, Token::Whitespace(_))),
    );
    for at in 2..words.len() {
        let token = |nth: usize| words.get(nth).map(|it| &tokens[*it].token);
        let is = |nth: usize, text: &str| matches!(token(nth), Some(Token::Word(it)) if it.quote_style.is_none() && it.value.eq_ignore_ascii_case(text));
        if !is(at + 1, "AS") || !is(at + 2, "OF") {
            continue;
        }
        let kinds = [
            ("VERSION", "version"),
            ("SYSTEM_VERSION", "version"),
            ("TIMESTAMP", "time"),
            ("SYSTEM_TIME", "time"),
        ];
        let Some((_, kind)) = kinds.into_iter().find(|it| is(at, it.0)) else { continue };
        let end = at + 3 + usize::from(is(at + 3, "TIMESTAMP") || is(at + 3, "TIMESTAMPTZ"));
        let value = match token(end) {
            Some(Token::Number(value, _) | Token::SingleQuotedString(value))
                if !value.contains('\0') =>
            {
                value
            }
            _ if !is(at - 1, "FOR") => continue,
            _ => {
                return Err(not_built("`AS OF` with anything but a number or a text")
                    .with_help("write a time like '2026-03-01T12:00:00', or '15m' for so long ago; `ASOF JOIN` finds the row that was current at another row's time")
                    .at(error::span(tokens[words[at]].span)));
            }
        };
        let table = at - 1 - usize::from(is(at - 1, "FOR"));
        if !matches!(token(table), Some(Token::Word(_))) {
            return Err(Error::invalid("`AS OF` follows a lake table's name")
                .at(error::span(tokens[words[at]].span)));
        }
        let (mut first, mut namespace) = (table, String::new());
        while first >= 2
            && let (Some(Token::Word(word)), Some(Token::Period)) =
                (token(first - 2), token(first - 1))
        {
            let text = if word.quote_style.is_some() {
                word.value.clone()
            } else {
                word.value.to_ascii_lowercase()
            };
            (first, namespace) = (first - 2, format!("\0{text}{namespace}"));
        }
        let moved = Token::make_word(&format!("{PREFIX}{kind}\0{value}{namespace}"), Some('"'));
        let (span, name) = (tokens[words[table]].span, tokens[words[table]].token.clone());
        let mut new = [moved, Token::Period, name].into_iter();
        for old in &words[first..=end] {
            let blank = || Token::Whitespace(Whitespace::Space);
            tokens[*old] = TokenWithSpan::new(new.next().unwrap_or_else(blank), span);
        }
    }
    Ok(tokens)
}
