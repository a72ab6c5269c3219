//! `ASOF JOIN`, which `sqlparser` knows only as Snowflake spells it, and DataFusion not at all.
//!
//! DuckDB's spelling is given a `MATCH_CONDITION` that no user can write, which says the kind of the
//! join.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use freshet_core::{Error, Result};

use crate::error::{self, not_built};

/// The placeholders that stand for the `MATCH_CONDITION` of an inner and of a left join.
pub(crate) const INNER: &str = "inner";
pub(crate) const LEFT: &str = "left";
const MAX_JOINS: usize = 32;

fn keyword(token: &TokenWithSpan) -> Keyword {
    match &token.token {
        Token::Word(word) if word.quote_style.is_none() => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// A statement's tokens, with each `ASOF JOIN` as `sqlparser` reads it.
pub(super) fn respell(tokens: &[TokenWithSpan]) -> Result<Vec<TokenWithSpan>> {
    use Keyword as K;
    let mut tokens = tokens.to_vec();
    let mut joins = 0;
    // From the back, so that an edit shifts nothing that is still to come.
    for at in (0..tokens.len()).rev() {
        if keyword(&tokens[at]) != K::ASOF || !follows_relation(&tokens[..at]) {
            continue;
        }
        let span = tokens[at].span;
        let before = tokens[..at].iter().rfind(|it| !is_blank(it)).map(keyword);
        let after = tokens[at + 1..].iter().find(|it| !is_blank(it)).map(keyword);
        if matches!((before, after), (Some(K::LEFT | K::OUTER), Some(K::JOIN))) {
            let error = Error::invalid("ASOF comes before the kind of the join");
            return Err(error.with_help("write `ASOF LEFT JOIN`").at(error::span(span)));
        }
        let words = (at + 1..tokens.len()).filter(|it| !is_blank(&tokens[*it]));
        let words: Vec<_> = words.take(3).collect();
        let (kind, join) = match words.iter().map(|it| keyword(&tokens[*it])).collect::<Vec<_>>()[..]
        {
            [K::JOIN, ..] => (INNER, words[0]),
            [K::INNER, K::JOIN, ..] => (INNER, words[1]),
            [K::LEFT, K::JOIN, ..] => (LEFT, words[1]),
            [K::LEFT, K::OUTER, K::JOIN] => (LEFT, words[2]),
            [K::RIGHT | K::FULL | K::SEMI | K::ANTI, K::JOIN | K::OUTER, ..] => {
                let error = not_built(format!("ASOF {} JOIN", tokens[words[0]].token));
                let help = "there are `ASOF JOIN` and `ASOF LEFT JOIN`";
                return Err(error.with_help(help).at(error::span(span)));
            }
            _ => continue,
        };
        joins += 1;
        if joins > MAX_JOINS {
            let message = format!("a statement may have at most {MAX_JOINS} ASOF joins");
            return Err(Error::invalid(message).at(error::span(span)));
        }
        let Some(condition) = condition(&tokens[join..]).map(|it| join + it) else {
            let help = "write `ASOF JOIN b ON a.key = b.key AND a.time >= b.time`";
            let error = Error::invalid("this ASOF JOIN has no condition").with_help(help);
            return Err(error.at(error::span(span)));
        };
        if keyword(&tokens[condition]) != K::MATCH_CONDITION {
            let name = Token::make_keyword("MATCH_CONDITION");
            let added = [name, Token::LParen, Token::Placeholder(kind.into()), Token::RParen];
            tokens.splice(condition..condition, added.map(|it| TokenWithSpan::new(it, span)));
        } else if keyword(&tokens[words[0]]) == K::INNER {
            let error = Error::invalid("with MATCH_CONDITION, a left row without a match is kept");
            let help = "for an inner join, put the comparison in `ON`";
            return Err(error.with_help(help).at(error::span(span)));
        }
        tokens.drain(at + 1..join);
    }
    Ok(tokens)
}

fn is_blank(token: &TokenWithSpan) -> bool {
    matches!(token.token, Token::Whitespace(_))
}

/// Whether a join may come after `tokens`. Elsewhere, `asof` is a name.
fn follows_relation(tokens: &[TokenWithSpan]) -> bool {
    use Keyword as K;
    tokens.iter().rfind(|it| !is_blank(it)).is_some_and(|last| match last.token {
        Token::Word(_) => {
            !matches!(keyword(last), K::FROM | K::JOIN | K::AS | K::ON | K::AND | K::OR | K::NOT)
        }
        Token::RParen | Token::RBracket | Token::SingleQuotedString(_) | Token::Number(..) => true,
        _ => false,
    })
}

/// Where the condition begins, of the join whose `JOIN` is the first of `tokens`.
fn condition(tokens: &[TokenWithSpan]) -> Option<usize> {
    let mut depth = 0_usize;
    for (at, token) in tokens.iter().enumerate().skip(1) {
        match (&token.token, keyword(token)) {
            (Token::LParen, _) => depth += 1,
            (Token::RParen, _) => depth = depth.checked_sub(1)?,
            _ if depth > 0 || tokens[at - 1].token == Token::Period => {}
            (_, Keyword::ON | Keyword::USING | Keyword::MATCH_CONDITION) => return Some(at),
            (Token::Comma, _) | (_, Keyword::JOIN | Keyword::SELECT) => return None,
            _ => {}
        }
    }
    None
}
