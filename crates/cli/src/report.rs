//! Shows an error: its message, the line of the script with a caret, and the likely fix.

use std::borrow::Cow;
use std::io::Write;

use freshet_control::Script;
use freshet_core::{Error, ErrorKind, Span};
use freshet_sql::parse::{Lines, hide_secrets};
use miette::{
    GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, NamedSource, Report,
};

use crate::logging::{OUTCOME, has_colour};

/// A longer line is named, but not shown.
const MAX_LINE_BYTES: usize = 2_000;

pub fn error(error: &Error, script: Option<&Script>, is_structured: bool) {
    if is_structured {
        tracing::error!(target: OUTCOME, place = place(error, script), help = help(error), "{error}");
        return;
    }
    let _ = std::io::stderr().write_all(render(error, script, has_colour()).as_bytes());
}

fn help(error: &Error) -> Option<&str> {
    error.help().or((error.kind() == ErrorKind::Internal).then_some("this is a bug in Freshet"))
}

fn file(script: Option<&Script>) -> Cow<'_, str> {
    script.and_then(|it| it.file.as_ref()).map_or("<sql>".into(), |it| it.to_string_lossy())
}

fn place(error: &Error, script: Option<&Script>) -> Option<String> {
    error.span().map(|span| format!("{}:{}:{}", file(script), span.start.0, span.start.1))
}

pub fn render(error: &Error, script: Option<&Script>, has_colour: bool) -> String {
    let mut diagnostic = MietteDiagnostic::new(printable(&error.to_string()));
    diagnostic.help = help(error).map(printable);
    let source = script.map(|it| printable(&hide_secrets(&it.text))).unwrap_or_default();
    match error.span().and_then(|span| carets(span, &source)) {
        Some(label) => diagnostic.labels = Some(vec![label]),
        None => diagnostic.message.extend(place(error, script).map(|it| format!(" (at {it})"))),
    }
    let mut theme = if has_colour { GraphicalTheme::ascii() } else { GraphicalTheme::none() };
    theme.characters.error = "error:".into();
    let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
    let report = Report::new(diagnostic).with_source_code(NamedSource::new(file(script), source));
    let mut text = String::new();
    if handler.render_report(&mut text, report.as_ref()).is_err() {
        text = format!("error: {error}\n");
    }
    text.trim_start().to_owned()
}

/// Messages quote data, which must not be able to drive the terminal. Columns stay where they are.
pub fn printable(text: &str) -> String {
    text.replace(['\t', '\r'], " ").replace(|it: char| it.is_control() && it != '\n', "\u{fffd}")
}

/// Marks the first line of `span`.
fn carets(span: Span, source: &str) -> Option<LabeledSpan> {
    let line = source.lines().nth(span.start.0.checked_sub(1)? as usize)?;
    let end = span.end.min((span.start.0, line.chars().count() as u64 + 1));
    (line.len() <= MAX_LINE_BYTES)
        .then(|| LabeledSpan::underline(Lines::new(source).range(Span { end, ..span })))
}
