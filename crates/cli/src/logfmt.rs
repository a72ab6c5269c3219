//! Tidies the lines of `tracing-logfmt`, which gives a field once for each span that has it, and escapes `'`
//! as Rust does and no reader of logfmt expects.

use std::fmt;

use itertools::Itertools;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::registry::LookupSpan;

pub struct Tidy<F>(pub F);

impl<S, N, F> FormatEvent<S, N> for Tidy<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = String::new();
        self.0.format_event(context, Writer::new(&mut line), event)?;
        writeln!(writer, "{}", pairs(line.trim_end_matches('\n')).iter().unique().join(" "))
    }
}

/// Each `key=value` of a line.
fn pairs(line: &str) -> Vec<String> {
    let (mut pairs, mut pair, mut is_quoted) = (Vec::new(), String::new(), false);
    let mut chars = line.chars();
    while let Some(next) = chars.next() {
        match next {
            ' ' if !is_quoted => pairs.push(std::mem::take(&mut pair)),
            '\\' if is_quoted => match chars.next() {
                Some('\'') => pair.push('\''),
                escaped => pair.extend(std::iter::once('\\').chain(escaped)),
            },
            _ => {
                is_quoted ^= next == '"';
                pair.push(next);
            }
        }
    }
    pairs.push(pair);
    pairs
}
