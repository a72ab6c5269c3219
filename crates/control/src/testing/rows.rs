//! The rows under a command: JSON objects, or a table with `|` between its cells. A table's rows
//! become JSON too, so that the decoder of JSON files gives all values their types.

use freshet_core::{Error, Result, Span, did_you_mean};
use freshet_sql::Planner;
use itertools::Itertools;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

use super::file::Line;

#[derive(Clone, Default)]
pub(super) struct Rows {
    /// A table's column names, and where they stand.
    pub header: Option<(Vec<String>, Span)>,
    /// Each row's line, and its text.
    pub objects: Vec<(u64, String)>,
}

impl Rows {
    pub fn parse(body: &[Line]) -> Result<Self> {
        let is_rule =
            |text: &str| text.contains("--") && text.chars().all(|it| "|-+: ".contains(it));
        let mut lines = (body.iter().map(|line| (*line, line.text.trim_start())))
            .filter(|(_, text)| !(text.starts_with("--") || is_rule(text)))
            .peekable();
        let Some((head, text)) = lines.next_if(|(_, text)| !text.starts_with('{')) else {
            let objects = lines.map(|(line, text)| (line.number, text.to_owned())).collect();
            return Ok(Self { header: None, objects });
        };
        let is_framed = text.starts_with('|');
        let name = |cell: &str| serde_json::from_str(cell).unwrap_or_else(|_| cell.to_owned());
        let names: Vec<String> = cells(text, is_framed).into_iter().map(name).collect();
        if let Some(name) = names.iter().duplicates().next() {
            return Err(head.wrong(format!("the column `{name}` is named twice")));
        }
        let object = |(line, text): (Line, &str)| {
            let cells = cells(text, is_framed);
            if cells.len() != names.len() {
                let (cells, names) = (cells.len(), names.len());
                let error = line.wrong(format!("this row has {cells} cells, for {names} columns"));
                return Err(error.with_help("put text that holds a `|` in double quotes"));
            }
            let member = |(name, cell): (&String, &str)| {
                format!("{}:{}", Value::from(name.as_str()), json(cell))
            };
            Ok((line.number, format!("{{{}}}", names.iter().zip(cells).map(member).join(","))))
        };
        let objects = lines.map(object).collect::<Result<_>>()?;
        Ok(Self { header: Some((names, head.span())), objects })
    }
}

/// Which of the `columns` of `table` a test means by `name`.
pub(super) fn column(name: &str, table: &str, columns: &[String]) -> Result<usize> {
    Planner::position(name, columns.iter()).ok_or_else(|| {
        let all = format!("the columns are {}", columns.join(", "));
        Error::invalid(format!("{table} has no column `{name}`"))
            .with_help(did_you_mean(name, columns).unwrap_or(all))
    })
}

/// An object may have keys that are no columns, as a file's may. One that is nearly a column which the
/// object lacks is a mistake.
pub(super) fn check_keys(object: &str, table: &str, columns: &[String]) -> Result<()> {
    let object: Map<String, Value> = serde_json::from_str(object).unwrap_or_default();
    let lacking = || columns.iter().filter(|it| Planner::position(it, object.keys()).is_none());
    let mut unknown = object.keys().filter(|it| Planner::position(it, columns.iter()).is_none());
    match unknown.find_map(|key| Some((key, did_you_mean(key, lacking())?))) {
        Some((key, help)) => {
            Err(Error::invalid(format!("{table} has no column `{key}`")).with_help(help))
        }
        None => Ok(()),
    }
}

/// A cell that starts as JSON does may hold a `|`.
fn cells(mut rest: &str, is_framed: bool) -> Vec<&str> {
    if is_framed {
        rest = rest.strip_prefix('|').unwrap_or(rest);
        rest = rest.strip_suffix('|').unwrap_or(rest);
    }
    let mut cells = Vec::new();
    loop {
        rest = rest.trim_start();
        let value = Deserializer::from_str(rest).into_iter::<&RawValue>().next();
        let whole = value.and_then(Result::ok).map_or(0, |it| it.get().len());
        let end = rest[whole..].find('|').map(|it| whole + it);
        cells.push(rest[..end.unwrap_or(rest.len())].trim_end());
        let Some(end) = end else { return cells };
        rest = &rest[end + 1..];
    }
}

fn json(cell: &str) -> String {
    match cell {
        "" | "NULL" => "null".to_owned(),
        _ if serde_json::from_str::<&RawValue>(cell).is_ok() => cell.to_owned(),
        _ => Value::from(cell).to_string(),
    }
}
