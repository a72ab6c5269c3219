//! Scripts, as statements. Freshet's own are parsed here, with `sqlparser`'s public methods;
//! queries and expressions are left to it whole.

pub mod access;
mod alter;
pub(crate) mod asof;
mod bytea;
mod check;
mod create;
pub mod defined;
mod dialect;
pub(crate) mod joins;
mod lake;
mod like;
pub(crate) mod modify;
mod named;
mod patterns;
mod size;
mod statement;
mod syntax;
pub mod template;
#[cfg(test)]
mod tests;
mod text;
mod travel;
mod values;

pub use alter::spell_options;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use freshet_core::{Cause, Error, Result, Span};
pub use modify::{Action, FILE, MODIFIED, Modify, POSITION, ROW_ID};
pub use named::tables_named;
pub(crate) use statement::Grammar;
pub use syntax::*;
pub use text::{
    Lines, hide_secrets, is_complete, literal, mentions, short_names, split, with_user, words,
};
pub use travel::AsOf;

use crate::error;

pub const MAX_SCRIPT_BYTES: usize = 16 << 20;
pub(crate) const MAX_NESTING: usize = 200;
/// As many as the Postgres wire can count.
const MAX_PARAMETERS: usize = 65_535;

/// Stored SQL was accepted once, perhaps by an earlier release, and must go on meaning what it did. So only new SQL is held to
/// the limits on size, and only in stored SQL is the inside of a `/*! … */` read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Age {
    #[default]
    New,
    Stored,
}

/// A statement, and where in its script it stands.
#[derive(Clone, Debug)]
pub struct Located {
    pub statement: Statement,
    pub span: Span,
    /// As it was written.
    pub text: String,
    /// Equal for two declarations that differ only in layout, letter case or how they meet an
    /// existing object.
    pub fingerprint: String,
    /// The highest `$n` in it.
    pub parameters: usize,
}

impl Located {
    /// A statement that stands in no text.
    pub fn of(statement: Statement) -> Self {
        let span = Span { start: (0, 0), end: (0, 0) };
        Self { statement, span, text: String::new(), fingerprint: String::new(), parameters: 0 }
    }

    /// How it begins, like `CREATE TABLE`.
    pub fn verb(&self) -> String {
        let mut words = self.fingerprint.split(' ');
        match (&self.statement, words.next().unwrap_or_default()) {
            (Statement::Query(_), _) => "select".into(),
            (Statement::CreateIndex(_), _) => "create index".into(),
            (Statement::Define(it), _) => format!("create {}", it.kind()),
            (Statement::Drop { kind, .. }, _) if kind.is_defined() => format!("drop {kind}"),
            (_, verb) if self.fingerprint.split(' ').nth(1) == Some("materialized") => {
                format!("{verb} materialized view")
            }
            (_, verb @ ("create" | "alter" | "drop")) => {
                format!("{verb} {}", words.next().unwrap_or_default())
            }
            (_, verb) => verb.to_owned(),
        }
        .to_uppercase()
    }
}

pub fn script(text: &str) -> Result<Vec<Located>> {
    script_of(text, Age::New)
}

pub fn stored(text: &str) -> Result<Vec<Located>> {
    script_of(text, Age::Stored)
}

pub fn script_of(text: &str, age: Age) -> Result<Vec<Located>> {
    if text.len() > MAX_SCRIPT_BYTES {
        return Err(Error::invalid("the script is larger than the limit of 16 MiB"));
    }
    let lines = Lines::new(text);
    let all = tokenize(text, age).and_then(|mut tokens| {
        number_parameters(&mut tokens);
        let statements = tokens.split(|token| token.token == Token::SemiColon);
        statements.filter_map(|tokens| statement_of(tokens, &lines, age).transpose()).collect()
    });
    all.map_err(|it| it.because(Cause::Syntax))
}

/// Makes the first `?` a `$1`, and so on.
fn number_parameters(tokens: &mut [TokenWithSpan]) {
    let marks =
        tokens.iter_mut().filter(|it| matches!(&it.token, Token::Placeholder(it) if it == "?"));
    for (nth, mark) in marks.enumerate() {
        mark.token = Token::Placeholder(format!("${}", nth + 1));
    }
}

fn tokenize(text: &str, age: Age) -> Result<Vec<TokenWithSpan>> {
    let tokens = match age {
        Age::New => {
            size::text(text)?;
            Tokenizer::new(&dialect::Freshet::new(0), text).tokenize_with_location()
        }
        Age::Stored => Tokenizer::new(&GenericDialect, text).tokenize_with_location(),
    };
    tokens.map_err(|it| error::syntax(it.into()))
}

/// What `rule` makes of some tokens. If they are a statement, `whole` is its span.
fn parsed<T>(
    tokens: Vec<TokenWithSpan>,
    lines: &Lines,
    whole: Option<Span>,
    age: Age,
    rule: impl FnOnce(&mut Grammar) -> Result<T>,
) -> Result<T> {
    let dialect = dialect::Freshet::new(if age == Age::New { tokens.len() } else { usize::MAX });
    let parser =
        Parser::new(&dialect).with_recursion_limit(MAX_NESTING).with_tokens_with_locations(tokens);
    let tree = rule(&mut Grammar(parser, lines, whole, age));
    // The parser may have taken the refusal for a reason to read a keyword as a name.
    if dialect.has_given_up() {
        Err(error::syntax(ParserError::RecursionLimitExceeded))
    } else {
        tree
    }
}

fn statement_of(tokens: &[TokenWithSpan], lines: &Lines, age: Age) -> Result<Option<Located>> {
    check::if_new(tokens, age)?;
    let words: Vec<_> =
        tokens.iter().filter(|it| !matches!(it.token, Token::Whitespace(_))).collect();
    let Some((first, last)) = words.first().zip(words.last()) else { return Ok(None) };
    let Some(span) = error::span(first.span.union(&last.span)) else { return Ok(None) };
    check::tokens(&words)?;
    let tokens = travel::respell(asof::respell(tokens)?)?;
    let statement = parsed(tokens, lines, Some(span), age, |it| it.statement());
    let statement = statement.map_err(|it| it.at(error::span(last.span)))?;
    let text = lines.slice(span).to_owned();
    let numbers = words.iter().filter_map(|it| match &it.token {
        Token::Placeholder(name) => name.strip_prefix('$')?.parse().ok(),
        _ => None,
    });
    let parameters = numbers.max().unwrap_or(0);
    if parameters > MAX_PARAMETERS {
        return Err(
            Error::invalid(format!("a statement has {MAX_PARAMETERS} parameters at most")).at(span)
        );
    }
    Ok(Some(Located { statement, span, text, fingerprint: fingerprint(&words), parameters }))
}

fn fingerprint(words: &[&TokenWithSpan]) -> String {
    let spelled = words.iter().map(|it| match &it.token {
        Token::Word(word) if word.quote_style.is_none() => word.value.to_lowercase(),
        token => token.to_string(),
    });
    // Digests of this are stored, so its form is fixed.
    let text = itertools::join(spelled, " ");
    text.replacen("create or replace ", "create ", 1).replacen(" if not exists ", " ", 1)
}
