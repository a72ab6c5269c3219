//! Turns DataFusion's and the parser's errors into ours, keeping where they point.

use datafusion::arrow::error::ArrowError;
use datafusion::common::{DataFusionError, SchemaError};
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer;
use freshet_core::{Error, ErrorKind, Span, did_you_mean};

use crate::hints::hint_for;

/// An error met while planning: the SQL is wrong.
pub fn planning(error: DataFusionError) -> Error {
    convert(&error, ErrorKind::Invalid)
}

/// An error met while computing.
pub fn running(error: DataFusionError) -> Error {
    convert(&error, ErrorKind::Failed)
}

/// Lets one of our errors pass through DataFusion unchanged.
pub fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// The refusal of something that a later version may have.
pub fn not_built(what: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{what} is not supported yet"))
}

fn convert(error: &DataFusionError, kind: ErrorKind) -> Error {
    let error = error.iter().next().unwrap_or(error);
    let converted = match error.find_root() {
        DataFusionError::External(inner) => match inner.downcast_ref::<Error>() {
            Some(ours) => ours.clone(),
            None => Error::new(kind, inner),
        },
        DataFusionError::SchemaError(inner, _) => match inner.as_ref() {
            SchemaError::FieldNotFound { field, valid_fields } => {
                let names = || valid_fields.iter().map(|column| column.name());
                let all = || format!("the columns are {}", itertools::join(names().take(50), ", "));
                let help = did_you_mean(field.name(), names())
                    .or_else(|| (!valid_fields.is_empty()).then(all));
                Error::invalid(format!("there is no column `{}`", field.flat_name())).or_help(help)
            }
            other => Error::invalid(other),
        },
        DataFusionError::SQL(inner, _) => syntax(inner.as_ref().clone()),
        DataFusionError::NotImplemented(message) if is_of_a_subquery(message) => {
            not_built("a subquery of this form").with_help(SUBQUERY_HELP)
        }
        DataFusionError::NotImplemented(message) => {
            Error::invalid(format!("not supported: {}", abridge(message)))
        }
        DataFusionError::ResourcesExhausted(message) if message.contains("DiskManager is disabled") => {
            Error::failed("the query needs more memory than it may have, and can't spill while encryption is on")
                .with_help("raise `query.max-memory`, or set `encryption.query-spill-dir` to a folder on an encrypted volume")
        }
        DataFusionError::ResourcesExhausted(message) => {
            Error::failed(message).with_help("raise `query.max-memory`")
        }
        DataFusionError::ArrowError(inner, _) => match inner.as_ref() {
            ArrowError::CastError(message) | ArrowError::ParseError(message) => {
                Error::new(kind, message)
            }
            other => Error::new(kind, other),
        },
        other if let Some(own) = misfit_of_a_function(&other.message()) => Error::new(kind, own),
        other => with_suggestion_as_help(kind, &other.message()),
    };
    let converted = match hint_for(&error.find_root().message()) {
        Some(hint) => converted.with_help(hint),
        None => converted,
    };
    let Some(diagnostic) = error.diagnostic() else { return converted };
    let span = diagnostic.span.map(|span| Span {
        start: (span.start.line, span.start.column),
        end: (span.end.line, span.end.column),
    });
    let hints = diagnostic.helps.iter().map(|it| &it.message);
    let hint = hints.chain(diagnostic.notes.iter().map(|it| &it.message)).next();
    converted.at(span).or_help(hint.cloned())
}

/// What to write for a subquery that can't be made a join.
pub const SUBQUERY_HELP: &str =
    "move the subquery to a WHERE or among the columns, or write it as a join";

fn is_of_a_subquery(message: &str) -> bool {
    let left_over = message.strip_prefix("Physical plan does not support logical expression ");
    let kinds = ["ScalarSubquery", "OuterReferenceColumn", "Exists", "InSubquery", "SetComparison"];
    left_over.is_some_and(|rest| kinds.iter().any(|it| rest.starts_with(it)))
}

/// What a user's function has said of its arguments, out of all that DataFusion puts around it.
fn misfit_of_a_function(message: &str) -> Option<String> {
    let said = message.split_once("user-defined coercion failed with")?.1;
    Some(said[said.find("the function ")?..].split(". No function matches").next()?.into())
}

/// DataFusion puts the name of the nearest function in its message.
fn with_suggestion_as_help(kind: ErrorKind, message: &str) -> Error {
    let Some((said, rest)) = message.split_once(".\nDid you mean '") else {
        return Error::new(kind, abridge(message));
    };
    let help = rest.split_once('\'').map(|(name, _)| format!("did you mean `{name}`?"));
    Error::new(kind, abridge(said)).or_help(help)
}

/// Some messages end in a dump of a whole syntax tree.
fn abridge(message: &str) -> String {
    match message.char_indices().nth(600) {
        Some((end, _)) => format!("{}…", &message[..end]),
        None => message.trim_end().to_owned(),
    }
}

pub(crate) fn syntax(error: ParserError) -> Error {
    let (ParserError::TokenizerError(message) | ParserError::ParserError(message)) = error else {
        return Error::invalid("the statement is nested too deeply")
            .with_help(format!("the limit is {} levels", crate::parse::MAX_NESTING));
    };
    // The parser gives the place only as part of the text.
    let located = message.rsplit_once(" at Line: ").and_then(|(text, place)| {
        let (line, column) = place.split_once(", Column: ")?;
        Some((text, line.parse::<u64>().ok()?, column.parse::<u64>().ok()?))
    });
    let tidy =
        |text: &str| text.replacen("Expected:", "expected", 1).replacen("found:", "found", 1);
    match located {
        Some((text, line, column)) => {
            Error::invalid(tidy(text)).at(Span { start: (line, column), end: (line, column + 1) })
        }
        None => Error::invalid(tidy(&message).replace("found EOF", "found the end")),
    }
}

pub fn span(span: tokenizer::Span) -> Option<Span> {
    (span.start.line > 0).then_some(Span {
        start: (span.start.line, span.start.column),
        end: (span.end.line, span.end.column),
    })
}
