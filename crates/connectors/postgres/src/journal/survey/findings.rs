//! Turns what the catalog says of a table into the facts that a feed goes by.

use std::sync::Arc;

use freshet_core::{Error, Result};
use itertools::Itertools;

use super::{Findings, Survey};
use crate::catalog::{Attribute, Relation};
use crate::journal::facts::{Column, Facts};
use crate::journal::wanted::Wanted;

impl Survey<'_> {
    pub fn findings(&self) -> Findings {
        let finding = |(index, name, relation): (usize, String, &Relation)| {
            let wanted = &self.plan.wanted[index];
            let mut problems = self.obstacles(wanted, relation);
            problems.extend(self.refusals.get(&relation.oid).cloned());
            let facts = match problems.is_empty() {
                true => self.facts(wanted, relation).map_err(|it| it.to_string()),
                false => Err(problems.join("\n")),
            };
            ((index, name.into()), facts.map(Arc::new).map_err(Arc::from))
        };
        self.picked().map(finding).collect()
    }

    fn facts(&self, wanted: &Wanted, relation: &Relation) -> Result<Facts> {
        let name = &relation.id;
        let entry = self.publication.entry(relation);
        let entry = entry.ok_or_else(|| Error::failed(format!("{name} is not published")))?;
        let is_sent = |it: &&Attribute| match &entry.columns {
            Some(listed) => listed.contains(&it.number),
            None => {
                it.generated.is_empty() || (it.generated == "s" && self.publication.sends_generated)
            }
        };
        let column = |it: &Attribute| Column {
            number: it.number,
            name: it.name.clone(),
            type_oid: it.type_oid,
            modifier: it.modifier,
            kind: relation.kind_of(it, &wanted.read),
            version: it.version,
            identifies: relation.identity == 'f' || relation.key.contains(&it.number),
            fills_old_rows: it.fills_old_rows,
            spelling: it.spelling.clone(),
            labels: it.labels.clone(),
        };
        let columns = relation.columns.iter().filter(is_sent).map(column).collect_vec();
        let place = |number: i16| columns.iter().position(|it| it.number == number);
        let taken: Vec<usize> = match &wanted.fixed {
            None => {
                relation.taken(&wanted.read)?.iter().filter_map(|it| place(it.number)).collect()
            }
            Some(fixed) => {
                let own = fixed.columns.fields().iter().map(|field| {
                    let (column, found) = (field.name(), relation.column(field.name())?);
                    match place(found.number) {
                        Some(at) if columns[at].kind.data_type() == *field.data_type() => Ok(at),
                        Some(_) => Err(Error::failed(format!(
                            "the column `{column}` of {name} has another type now"
                        ))),
                        None => Err(Error::failed(unsent(relation, found))),
                    }
                });
                own.try_collect()?
            }
        };
        let in_taken = |number: &i16| taken.iter().position(|it| columns[*it].number == *number);
        let key = match relation.key.iter().map(in_taken).collect::<Option<Vec<_>>>() {
            _ if wanted.fixed.as_ref().is_some_and(|it| it.key.is_empty())
                && relation.identity == 'f' =>
            {
                Vec::new()
            }
            None if relation.identity != 'f' => {
                return Err(Error::failed(format!(
                    "the key of {name} is not among the columns that are sent"
                )));
            }
            key => key.unwrap_or_default(),
        };
        if wanted.fixed.as_ref().is_some_and(|it| it.key != key) {
            return Err(Error::failed(format!("the key of {name} has changed")));
        }
        if taken.is_empty() {
            return Err(Error::failed(format!("{name} has no columns")));
        }
        Ok(Facts {
            oid: relation.oid,
            id: name.clone(),
            filenode: relation.filenode,
            partitions: relation.partitions.clone(),
            columns,
            taken,
            key,
            entry: entry.oid,
            is_listed: entry.table_oid != 0,
            filter: entry.filter,
        })
    }
}

pub(in crate::journal) fn unsent(relation: &Relation, column: &Attribute) -> String {
    let why = match column.generated.as_str() {
        "" => "it is not published",
        "s" => "it is generated, and only a publication of Postgres 18 or later can send that",
        _ => "it is virtual",
    };
    format!("Postgres doesn't send the column `{}` of {}: {why}", column.name, relation.id)
}
