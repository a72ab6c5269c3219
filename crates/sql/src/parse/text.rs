//! A script as text: where a span lies in it, whether it is finished, and how to show it safely.

use std::ops::Range;

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use freshet_core::{Secret, Span};

use crate::error;

/// Finds bytes by line and column.
pub struct Lines<'a> {
    text: &'a str,
    starts: Vec<usize>,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Self {
        let after_newlines = text.match_indices('\n').map(|(at, _)| at + 1);
        Self { text, starts: std::iter::once(0).chain(after_newlines).collect() }
    }

    pub fn range(&self, span: Span) -> Range<usize> {
        self.offset(span.start)..self.offset(span.end.max(span.start))
    }

    pub fn slice(&self, span: Span) -> &'a str {
        &self.text[self.range(span)]
    }

    fn offset(&self, (line, column): (u64, u64)) -> usize {
        let start = self.starts.get(line.saturating_sub(1) as usize);
        let found = start.and_then(|start| {
            let nth = self.text[*start..].char_indices().nth(column.saturating_sub(1) as usize);
            Some(start + nth?.0)
        });
        found.unwrap_or(self.text.len())
    }
}

/// Whether a shell should run `text` now, or wait for more.
pub fn is_complete(text: &str) -> bool {
    match super::tokenize(text) {
        Ok(tokens) => {
            let last = tokens.iter().rfind(|it| !matches!(it.token, Token::Whitespace(_)));
            last.is_none_or(|it| it.token == Token::SemiColon)
        }
        Err(error) => !["Unterminated", "EOF"].iter().any(|it| error.to_string().contains(it)),
    }
}

/// Stars out the literal credentials in each `CREATE CONNECTION`, leaving every other character
/// where it is. The text need not parse: that is when it gets shown.
pub fn hide_secrets(text: &str) -> String {
    let mut tokens = Vec::new();
    let broken = Tokenizer::new(&GenericDialect, text).tokenize_with_location_into_buf(&mut tokens);
    let lines = Lines::new(text);
    let mut hidden: Vec<Range<usize>> = Vec::new();
    let (mut in_connection, mut in_secret, mut previous) = (false, false, String::new());
    for token in tokens.iter().filter(|it| !matches!(it.token, Token::Whitespace(_))) {
        let spelled = token.token.to_string().to_lowercase();
        match &token.token {
            Token::SemiColon => (in_connection, in_secret) = (false, false),
            Token::Comma | Token::LParen | Token::RParen => in_secret = false,
            Token::Eq => {}
            Token::SingleQuotedString(value) if in_secret => {
                if Secret::new(value).to_string() == Secret::HIDDEN {
                    hidden.extend(
                        error::span(token.span)
                            .map(|it| lines.range(it))
                            .map(|it| it.start + 1..it.end - 1),
                    );
                }
            }
            _ if in_secret => hidden.extend(error::span(token.span).map(|it| lines.range(it))),
            _ if in_connection => {
                in_secret = previous != "connection" && Secret::is_named_by(&spelled)
            }
            _ => {
                in_connection =
                    spelled == "connection" && matches!(&*previous, "create" | "replace")
            }
        }
        previous = spelled;
    }
    // A quote that is missing shifts every later one, so anything from there on may be a secret.
    if broken.is_err() && text.to_lowercase().contains("connection") {
        let lower = text.to_ascii_lowercase();
        let mut start = 0;
        for line in lower.split_inclusive('\n') {
            let key =
                line.match_indices('=').map(|it| it.0).find(|at| Secret::is_named_by(&line[..*at]));
            hidden.extend(key.map(|at| start + at + 1..start + line.len()));
            start += line.len();
        }
    }
    let is_hidden = |at: usize| hidden.iter().any(|range| range.contains(&at));
    text.char_indices().map(|(at, c)| if c != '\n' && is_hidden(at) { '*' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literal_credentials_are_hidden_even_in_broken_sql() {
        let shown = hide_secrets(
            "CREATE CONNECTION keys TYPE s3 WITH (bucket = 'b', access_key_id = '${ID}', \
             secret_access_key 'hunter2'); SELECT key = 'k'",
        );
        assert!(shown.contains("keys TYPE s3 WITH (bucket = 'b', access_key_id = '${ID}'"));
        assert!(shown.ends_with("secret_access_key '*******'); SELECT key = 'k'"));
        let unclosed = "CREATE CONNECTION c TYPE s3 WITH (bucket = 'b,\n password = 'hunter2')";
        assert!(!hide_secrets(unclosed).contains("hunter2"));
    }

    #[test]
    fn a_shell_waits_for_the_semicolon() {
        assert!(is_complete("SELECT 1; -- done") && is_complete(""));
        assert!(!is_complete("SELECT 1") && !is_complete("SELECT ';") && !is_complete("/* ;"));
    }
}
