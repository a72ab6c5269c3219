//! Tells statements apart, and parses the short ones.

use datafusion::sql::sqlparser::ast::Query;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use freshet_core::{Error, Result, Span, did_you_mean};
use serde_json::Value;

use super::{
    Age, Lines, Mirror, Name, ObjectKind, Statement, With, Word, bytea, joins, like, values,
};
use crate::error::{self, not_built};

/// The parser of one statement, the script that it stands in, its span there, and its age.
pub(crate) struct Grammar<'a>(pub Parser<'a>, pub &'a Lines<'a>, pub Option<Span>, pub Age);

/// Lets `?` carry the parser's errors.
pub(super) trait Syntax<T> {
    fn syntax(self) -> Result<T>;
}

impl<T> Syntax<T> for Result<T, ParserError> {
    fn syntax(self) -> Result<T> {
        self.map_err(error::syntax)
    }
}

const NO_STATEMENT_SETS: &str =
    "a statement set needs no words around it: all of a script's writes are one pipeline";
const STATEMENTS: [&str; 29] = [
    "SELECT", "WITH", "VALUES", "CREATE", "INSERT", "MIRROR", "SET", "DROP", "SHOW", "DESCRIBE",
    "EXPLAIN", "ALTER", "UPDATE", "DELETE", "MERGE", "TRUNCATE", "OPTIMIZE", "VACUUM", "COPY",
    "REGISTER", "WAIT", "GRANT", "DENY", "REVOKE", "CALL", "RETRIEVE", "APPROVE", "REJECT",
    "RESOLVE",
];

impl Grammar<'_> {
    pub fn statement(&mut self) -> Result<Statement> {
        let is_drop = self.is_at(&["DROP"]);
        let statement = match self.command()? {
            Some(command) => Statement::Command(command),
            None => match self.access()? {
                Some(access) => Statement::Access(access),
                None => self.other()?,
            },
        };
        if is_drop && self.0.consume_token(&Token::Comma) {
            return Err(Error::invalid("one object is dropped at a time")
                .with_help("write a `DROP` for each")
                .at(self.last_span()));
        }
        if self.0.peek_token_ref().token != Token::EOF {
            return Err(self.expected("the end of the statement").with_help(
                "look for a mistyped keyword or a missing `,` just before this, or a missing `;`",
            ));
        }
        Ok(statement)
    }

    pub(super) fn other(&mut self) -> Result<Statement> {
        if let Some(statement) = self.use_of_defined()? {
            return Ok(statement);
        }
        let first = self.0.next_token();
        Ok(match first.token.to_string().to_uppercase().as_str() {
            "SELECT" | "WITH" | "VALUES" | "FROM" | "(" => {
                self.0.prev_token();
                Statement::Query(self.query()?)
            }
            "CREATE" => self.create()?,
            "INSERT" => self.insert()?,
            "UPDATE" => self.update()?,
            "DELETE" => self.delete()?,
            "MERGE" => self.merge()?,
            "TRUNCATE" => {
                self.eat("TABLE");
                Statement::Overwrite { table: self.name()?, columns: Vec::new(), query: None }
            }
            "MIRROR" => {
                let (from, into) = (self.name()?, self.expect("INTO").and_then(|()| self.name())?);
                let with = if self.eat("WITH") { self.with()? } else { With::default() };
                Statement::Mirror(Mirror { from, into, with })
            }
            "EXPLAIN" => Statement::Explain { analyze: self.eat("ANALYZE"), query: self.query()? },
            "SET" => self.set()?,
            "DROP" => {
                let kind = self.kind("DROP", "")?;
                let if_exists = self.0.parse_keywords(&[Keyword::IF, Keyword::EXISTS]);
                Statement::Drop { kind, if_exists, name: self.name()? }
            }
            "SHOW" if self.eat("CREATE") => {
                Statement::ShowCreate { kind: self.kind("SHOW CREATE", "")?, name: self.name()? }
            }
            "SHOW" if self.eat("FUNCTIONS") => Statement::ShowFunctions,
            "SHOW" if self.eat("INDEXES") => Statement::Show(ObjectKind::Index),
            "SHOW" => Statement::Show(self.kind("SHOW", "S")?),
            "DESCRIBE" | "DESC"
                if let Token::SingleQuotedString(path) = self.0.peek_token().token =>
            {
                self.0.advance_token();
                Statement::DescribeFile(path)
            }
            // A table may be named as one of these kinds is.
            "DESCRIBE" | "DESC"
                if matches!(self.0.peek_nth_token_ref(1).token, Token::Word(_))
                    && let Some(kind) = self.defined_kind("") =>
            {
                Statement::DescribeDefined(kind, self.name()?)
            }
            "DESCRIBE" | "DESC" => Statement::Describe(self.name()?),
            "ALTER" => self.alter()?,
            "OPTIMIZE" => self.optimize()?,
            "VACUUM" => self.vacuum()?,
            "REGISTER" => self.register()?,
            "COPY" => self.copy()?,
            "WAIT" => {
                let view = self.expect("FOR").and_then(|()| self.word())?;
                let places = self
                    .eat("AFTER")
                    .then(|| self.0.parse_comma_separated(Parser::parse_literal_string));
                Statement::WaitFor {
                    view,
                    places: places.transpose().syntax()?.unwrap_or_default(),
                }
            }
            "REFRESH" => {
                let help = "`ALTER PIPELINE name RESET` computes one anew, and `WAIT FOR name` waits for its first result";
                return Err(Error::invalid("a materialized view is always kept current")
                    .with_help(help)
                    .at(error::span(first.span)));
            }
            word @ ("BEGIN" | "COMMIT" | "USE" | "PREPARE") => {
                return Err(not_built(word).at(error::span(first.span)));
            }
            word => {
                let message = format!("no statement starts with `{}`", first.token);
                let help = match word {
                    "EXECUTE" => Some(NO_STATEMENT_SETS.to_owned()),
                    _ => did_you_mean(word, STATEMENTS),
                };
                return Err(Error::invalid(message).or_help(help).at(error::span(first.span)));
            }
        })
    }

    fn insert(&mut self) -> Result<Statement> {
        let overwrites = self.eat("OVERWRITE");
        match overwrites {
            true => _ = self.eat("TABLE") || self.eat("INTO"),
            false => self.expect("INTO")?,
        }
        let table = self.name()?;
        let starts_query = matches!(
            self.0.peek_nth_token(1).token.to_string().to_uppercase().as_str(),
            "SELECT" | "WITH" | "VALUES" | "("
        );
        let has_columns = self.0.peek_token_ref().token == Token::LParen && !starts_query;
        let columns = if has_columns { self.list(Self::word)? } else { Vec::new() };
        let mut query = self.query()?;
        values::spare_quoted(&mut query);
        Ok(match overwrites {
            true => Statement::Overwrite { table, columns, query: Some(query) },
            false => Statement::Insert { table, columns, query },
        })
    }

    /// Keys hold dots and hyphens, so they are whatever stands before the `=`.
    fn set(&mut self) -> Result<Statement> {
        let mut key = String::new();
        while !self.0.consume_token(&Token::Eq) && !self.eat("TO") {
            match self.0.next_token().token {
                Token::Word(word) => key.push_str(&word.value.to_lowercase()),
                Token::SingleQuotedString(text) => key.push_str(&text),
                token @ (Token::Period | Token::Minus) => key.push_str(&token.to_string()),
                _ => return Err(Error::invalid("expected `SET key = value`").at(self.last_span())),
            }
        }
        Ok(Statement::Set { key, value: self.plain_value()? })
    }

    pub(super) fn plain_value(&mut self) -> Result<String> {
        Ok(match self.value()? {
            Value::String(text) => text,
            other => other.to_string(),
        })
    }

    pub fn kind(&mut self, verb: &str, plural: &str) -> Result<ObjectKind> {
        use ObjectKind::*;
        if let Some(kind) = self.defined_kind(plural) {
            return Ok(kind);
        }
        let is_next =
            |kind: &ObjectKind| self.eat_all(&Vec::from_iter(format!("{kind}{plural}").split(' ')));
        [Connection, Table, View, Stream, Materialized, Index].into_iter().find(is_next).ok_or_else(|| {
            let index = if plural.is_empty() { "INDEX" } else { "INDEXES" };
            self.expected(&format!("TABLE{plural}, VIEW{plural}, MATERIALIZED VIEW{plural}, {index}, STREAM{plural}, CONNECTION{plural}, FUNCTION{plural} or another kind of object after {verb}"))
        })
    }

    pub fn query(&mut self) -> Result<Box<Query>> {
        let query = self.0.parse_query().syntax()?;
        self.checked(query)
    }

    pub(super) fn checked(&self, mut query: Box<Query>) -> Result<Box<Query>> {
        self.check_tree(&query)?;
        joins::nest(&mut query);
        like::respell_escapes(&mut query);
        bytea::respell_hex(&mut query);
        Ok(query)
    }

    /// A string, a number, a bare word or a list of them. It is never echoed: it may be a secret.
    pub fn value(&mut self) -> Result<Value> {
        let sign = if self.0.consume_token(&Token::Minus) { "-" } else { "" };
        match self.0.next_token().token {
            Token::Number(digits, _) => {
                let text = format!("{sign}{digits}");
                Ok(serde_json::from_str(&text).unwrap_or(Value::String(text)))
            }
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text)
                if sign.is_empty() =>
            {
                Ok(text.into())
            }
            Token::Word(word) if sign.is_empty() => match word.keyword {
                Keyword::TRUE | Keyword::FALSE => Ok((word.keyword == Keyword::TRUE).into()),
                Keyword::ARRAY => self.values(),
                Keyword::INTERVAL => {
                    let amount = self.0.parse_literal_string().syntax()?;
                    let unit = self.0.next_token_is_temporal_unit().then(|| self.0.next_token());
                    let unit = unit.map(|it| it.token.to_string().to_lowercase());
                    Ok(format!("{amount}{}", unit.unwrap_or_default()).into())
                }
                _ => Ok(word.value.into()),
            },
            Token::LBracket | Token::LParen => {
                self.0.prev_token();
                self.values()
            }
            _ => {
                Err(Error::invalid("expected a value, such as 'text', 42 or true")
                    .at(self.last_span()))
            }
        }
    }

    fn values(&mut self) -> Result<Value> {
        let close = match self.0.next_token().token {
            Token::LBracket => Token::RBracket,
            Token::LParen => Token::RParen,
            _ => return Err(Error::invalid("expected a list of texts").at(self.last_span())),
        };
        let texts = self.0.parse_comma_separated(Parser::parse_literal_string).syntax()?;
        self.0.expect_token(&close).syntax()?;
        Ok(texts.into())
    }

    /// Items in parentheses, with commas between them and optionally after the last.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.0.expect_token(&Token::LParen).syntax()?;
        let mut items = Vec::new();
        while !self.0.consume_token(&Token::RParen) {
            items.push(item(self)?);
            if !self.0.consume_token(&Token::Comma)
                && self.0.peek_token_ref().token != Token::RParen
            {
                return Err(self.expected("`,` or `)`"));
            }
        }
        Ok(items)
    }

    pub fn word(&mut self) -> Result<Word> {
        let text = Word::of(&self.0.parse_identifier().syntax()?).text;
        // A name in single quotes comes without its span.
        Ok(Word { text, span: self.last_span() })
    }

    pub fn name(&mut self) -> Result<Name> {
        let Word { text, mut span } = self.word()?;
        let mut parts = vec![text];
        while self.0.consume_token(&Token::Period) {
            let word = self.word()?;
            parts.push(word.text);
            span = span.zip(word.span).map(|(all, last)| Span { end: last.end, ..all });
        }
        Ok(Name { parts, span })
    }

    /// Takes the next token if it is this word, whether or not the parser counts it a keyword.
    pub fn eat(&mut self, expected: &str) -> bool {
        self.eat_all(&[expected])
    }

    /// Takes all these words, or none.
    pub fn eat_all(&mut self, expected: &[&str]) -> bool {
        let found = self.is_at(expected);
        expected.iter().filter(|_| found).for_each(|_| self.0.advance_token());
        found
    }

    pub fn is_at(&self, expected: &[&str]) -> bool {
        expected.iter().enumerate().all(|(nth, expected)| {
            matches!(&self.0.peek_nth_token_ref(nth).token,
                Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(expected))
        })
    }

    pub fn expect(&mut self, word: &str) -> Result<()> {
        if self.eat(word) { Ok(()) } else { Err(self.expected(word)) }
    }

    pub fn expected(&self, what: &str) -> Error {
        let next = self.0.peek_token_ref();
        let found = match &next.token {
            Token::EOF => "the end".to_owned(),
            Token::SingleQuotedString(_) | Token::DollarQuotedString(_) => "a text".to_owned(),
            token => format!("`{token}`"),
        };
        Error::invalid(format!("expected {what}, found {found}")).at(error::span(next.span))
    }

    /// The statement as it was written, from `first` to its end. Its last token doesn't tell where that is, once an `AS OF`
    /// has been moved into a name.
    pub fn written_from(&self, first: Option<Span>) -> String {
        let rest = first.zip(self.2).map(|(first, whole)| Span { end: whole.end, ..first });
        rest.map_or("", |it| self.1.slice(it)).into()
    }

    pub fn last_span(&self) -> Option<Span> {
        error::span(self.0.get_current_token().span)
    }
}
