//! The way from a metric's table to a dimension's.

use freshet_core::{Error, Result};
use itertools::Itertools;

/// Of all ways that are tried.
const MAX_STEPS: usize = 100_000;

/// Over a relationship, by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    pub relationship: usize,
    /// To the one row that is referred to, and not to the many that refer.
    pub is_up: bool,
    pub to: usize,
}

pub struct Graph<'a> {
    pub names: Vec<&'a str>,
    /// Each from the table that refers.
    pub relationships: Vec<(usize, usize)>,
}

/// A way up is better than one down, and that than one down and then up. A single step is better than several.
pub fn rank(way: &[Step]) -> (usize, usize) {
    match way.iter().filter(|it| it.is_up).count() {
        ups if ups == way.len() => (0, way.len().min(2)),
        0 => (1, way.len().min(2)),
        _ => (2, way.len()),
    }
}

impl Graph<'_> {
    /// No way goes up and then down: two rows that merely refer to the same one say nothing of each other.
    pub fn way(&self, from: usize, to: usize) -> Result<Vec<Step>> {
        let (mut open, mut found, mut tried) = (vec![Vec::<Step>::new()], Vec::new(), 0..MAX_STEPS);
        while let Some(way) = open.pop() {
            tried
                .next()
                .ok_or_else(|| Error::invalid("its tables are related in too many ways"))?;
            let (at, may_descend) = way.last().map_or((from, true), |it| (it.to, !it.is_up));
            if at == to {
                found.push(way);
                continue;
            }
            for (relationship, &(many, one)) in self.relationships.iter().enumerate() {
                let (is_up, next) = if many == at { (true, one) } else { (false, many) };
                if (is_up || (one == at && may_descend))
                    && next != from
                    && way.iter().all(|it| it.to != next)
                {
                    open.push([&way[..], &[Step { relationship, is_up, to: next }]].concat());
                }
            }
        }
        let (from, to) = (self.names[from], self.names[to]);
        let spelled = |way: &[Step]| {
            [from].into_iter().chain(way.iter().map(|it| self.names[it.to])).join(" → ")
        };
        match found.into_iter().min_set_by_key(|it| rank(it)).as_mut_slice() {
            [only] => Ok(std::mem::take(only)),
            [] => Err(Error::invalid(format!("no relationship leads from {from} to {to}"))
                .with_help(
                    "rows that only refer to the same table are not related; ask in two queries",
                )),
            [first, second, ..] => Err(Error::invalid(format!(
                "more than one way leads from {from} to {to}: {}, and {}",
                spelled(first),
                spelled(second)
            ))
            .with_help(format!(
                "list {to} in TABLES once for each of its roles, under different names"
            ))),
        }
    }
}
