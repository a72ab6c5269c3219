//! Shows an error: its message, the line of the script with a caret, and the likely fix.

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
    let bug = (error.kind() == ErrorKind::Internal).then_some("this is a bug in Freshet");
    let help = error.help().or(bug);
    let file =
        script.and_then(|it| it.file.as_ref()).map_or("<sql>".into(), |it| it.to_string_lossy());
    let place = error.span().map(|span| format!("{file}:{}:{}", span.start.0, span.start.1));
    if is_structured {
        tracing::error!(target: OUTCOME, place, help, "{error}");
        return;
    }
    let mut diagnostic = MietteDiagnostic::new(printable(&error.to_string()));
    diagnostic.help = help.map(printable);
    let source = script.map(|it| printable(&hide_secrets(&it.text))).unwrap_or_default();
    match error.span().and_then(|span| carets(span, &source)) {
        Some(label) => diagnostic.labels = Some(vec![label]),
        None => diagnostic.message.extend(place.map(|it| format!(" (at {it})"))),
    }
    let mut theme = if has_colour() { GraphicalTheme::ascii() } else { GraphicalTheme::none() };
    theme.characters.error = "error:".into();
    let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
    let report = Report::new(diagnostic).with_source_code(NamedSource::new(file, source));
    let mut text = String::new();
    if handler.render_report(&mut text, report.as_ref()).is_err() {
        text = format!("error: {error}\n");
    }
    let _ = std::io::stderr().write_all(text.trim_start().as_bytes());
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
