//! Keeps a publication of our own to the tables that can be followed.

use std::collections::{BTreeMap, HashMap};

use freshet_core::{Error, ErrorKind, Result};
use itertools::Itertools;

use super::Survey;
use crate::catalog::Relation;
use crate::journal::wanted::Wanted;
use crate::sql;

impl Survey<'_> {
    /// Makes a publication of our own have just the tables that can be followed. `clauses` says how
    /// each was put in. `alter` runs statements as one transaction.
    pub fn publish(
        &mut self,
        clauses: &mut BTreeMap<u32, String>,
        mut alter: impl FnMut(&str) -> Result<()>,
    ) -> Result<bool> {
        if !self.is_own() {
            return Ok(false);
        }
        let sound =
            self.picked().filter(|it| self.obstacles(&self.plan.wanted[it.0], it.2).is_empty());
        let sound = sound.map(|(index, _, it)| (it.oid, (&self.plan.wanted[index], it)));
        let sound: BTreeMap<_, _> = sound.into_group_map().into_iter().collect();
        let (mut is_altered, mut is_held_up, mut refusals) = (false, false, HashMap::new());
        let mut alter = |statements: &str| alter(statements).inspect(|()| is_altered = true);
        self.publication.removals(&sound).try_for_each(|it| alter(&it))?;
        clauses.retain(|oid, _| sound.contains_key(oid));
        for (oid, readers) in &sound {
            let (relation, clause) = (readers[0].1, clause(readers, self.version));
            // What a clause may name depends on the replica identity.
            let signed = clause.clone().map(|it| match it.is_empty() {
                true => it,
                false => format!("{it} {}{:?}", relation.identity, relation.key),
            });
            let was = clauses.get(oid).map_or("", String::as_str);
            let entry = self.publication.entry(relation);
            let is_plain = entry.as_ref().map(|it| it.filter.is_none() && it.columns.is_none());
            if signed.as_ref().is_ok_and(|it| it == was && is_plain == Some(it.is_empty())) {
                continue;
            }
            match clause.and_then(|it| alter(&self.publication.addition(relation, &it))).and(signed)
            {
                Ok(signed) if signed.is_empty() => drop(clauses.remove(oid)),
                Ok(signed) => drop(clauses.insert(*oid, signed)),
                Err(error) if error.kind() == ErrorKind::Closed => return Err(error),
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && readers.iter().any(|it| it.0.fixed.is_some()) =>
                {
                    return Err(error);
                }
                Err(error) => {
                    is_held_up |= error.kind() == ErrorKind::Unavailable;
                    // As it is, it may be breaking the application's writes.
                    if entry.is_some() && error.kind() != ErrorKind::Unavailable {
                        alter(&self.publication.removal(&sql::table(&relation.id)))?;
                    }
                    refusals.insert(*oid, refusal(relation, readers[0].0, &error));
                }
            }
        }
        (self.refusals, self.is_held_up) = (refusals, is_held_up);
        Ok(is_altered)
    }
}

/// The columns and the filter to publish a table with, for all who read it.
fn clause(readers: &[(&Wanted, &Relation)], version: u32) -> Result<String> {
    let relation = readers[0].1;
    let filter = readers.iter().map(|it| &it.0.read.filter).all_equal_value();
    let filter =
        filter.map_err(|_| Error::invalid("it is read twice, under different `where`s"))?;
    let mut clause = Vec::new();
    // No list covers a full identity.
    if relation.identity != 'f' && readers.iter().all(|it| it.0.read.columns.is_some()) {
        let taken: Vec<_> =
            readers.iter().map(|it| relation.taken(&it.0.read)).flatten_ok().try_collect()?;
        let names = taken
            .iter()
            .filter(|it| it.generated.is_empty() || (it.generated == "s" && version >= 18))
            .map(|it| &it.name);
        clause.push(format!("({})", sql::identifiers(names.sorted().dedup())));
    }
    clause.extend(filter.iter().map(|it| format!("WHERE {}", sql::enclosed(it))));
    Ok(clause.join(" "))
}

fn refusal(relation: &Relation, wanted: &Wanted, error: &Error) -> String {
    let hint = format!(
        ". A `where` may name only the key, or it would break the application's updates and \
         deletes, unless: ALTER TABLE {} REPLICA IDENTITY FULL;",
        sql::table(&relation.id)
    );
    let is_due = wanted.read.filter.is_some()
        && relation.identity != 'f'
        && error.kind() == ErrorKind::Failed;
    format!("{} can't be published: {error}{}", relation.id, if is_due { &hint } else { "" })
}
