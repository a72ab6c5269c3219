//! Reads the catalog for a subscription: each wanted table's facts, or what stands in its way.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use freshet_core::time::Micros;
use freshet_core::{Error, ErrorKind, Result};
use itertools::Itertools;
use serde::Deserialize;

use super::facts::{Column, Facts};
use super::lsn::Lsn;
use super::publication::Publication;
use super::state::Feed;
use super::wanted::{Plan, Wanted};
use crate::catalog::{self, Attribute, Partition, Relation};
use crate::client::Client;
use crate::sql::{self, identifier};

/// A table's facts, or each problem with the statement that mends it.
pub(super) type Finding = Result<Arc<Facts>, Arc<str>>;

/// A selection, and a table's name in it.
pub(super) type Subject = (usize, Arc<str>);

pub(super) type Findings = BTreeMap<Subject, Finding>;

/// The server's position and time.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Moment {
    pub lsn: Lsn,
    pub time: Micros,
}

impl Moment {
    pub fn now(client: &mut Client) -> Result<Self> {
        client.record(
            "SELECT pg_current_wal_flush_lsn() AS lsn,
                 (extract(epoch FROM clock_timestamp()) * 1000000)::int8 AS time",
        )
    }
}

/// The oid that each selection of a single table last meant.
pub(super) type Known = HashMap<usize, u32>;

pub(super) fn known(plan: &Plan, feeds: &[Feed]) -> Known {
    let own = |feed: &Feed| Some((plan.selection(&feed.selection)?, feed.facts.as_ref()?.oid));
    feeds.iter().filter_map(own).filter(|it| plan.wanted[it.0].table.is_some()).collect()
}

pub(super) struct Survey<'a> {
    plan: &'a Plan,
    known: &'a Known,
    pub relations: Vec<Relation>,
    pub publication: Publication,
    /// Why a table could not be published, by its oid.
    refusals: HashMap<u32, String>,
    /// One of those was only locked.
    pub is_held_up: bool,
}

impl<'a> Survey<'a> {
    /// Of all tables, or only of those that one selection might know by one name.
    pub fn take(
        client: &mut Client,
        plan: &'a Plan,
        known: &'a Known,
        only: Option<(usize, &str)>,
    ) -> Result<Self> {
        let alike = |(index, it): (usize, &Wanted)| {
            match only {
                Some((selection, table)) => (selection == index).then_some(Some(table)),
                None => Some(it.table.as_deref()),
            }
            .map(|table| format!("({})", catalog::alike(&it.schema, table)))
        };
        let renamed = format!("c.oid = ANY ({})", sql::oids(known.values().copied()));
        let condition =
            plan.wanted.iter().enumerate().filter_map(alike).chain([renamed]).join(" OR ");
        let relations = catalog::relations(client, &condition)?;
        let publication = Publication::read(client, &plan.publication)?.unwrap_or_default();
        Ok(Self {
            plan,
            known,
            relations,
            publication,
            refusals: HashMap::new(),
            is_held_up: false,
        })
    }

    pub fn picked(&self) -> impl Iterator<Item = (usize, String, &Relation)> {
        self.plan.wanted.iter().enumerate().flat_map(|(index, wanted)| {
            let own = wanted.pick(&self.relations, self.known.get(&index).copied());
            own.into_iter().map(move |(name, relation)| (index, name, relation))
        })
    }

    fn is_own(&self) -> bool {
        self.publication.oid == 0 || self.publication.is_of(&self.plan.subscriber)
    }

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
            let (relation, clause) = (readers[0].1, clause(readers));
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
                    refusals.insert(*oid, refusal(relation, &error));
                }
            }
        }
        (self.refusals, self.is_held_up) = (refusals, is_held_up);
        Ok(is_altered)
    }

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

    /// What keeps a table from being followed, whether or not it is published yet.
    pub fn obstacles(&self, wanted: &Wanted, relation: &Relation) -> Vec<String> {
        let (name, table) = (&relation.id, sql::table(&relation.id));
        let role = identifier(&self.plan.address.user);
        if !matches!(relation.kind, 'r' | 'p') {
            return vec![format!("{name} is no table, so Postgres sends none of its changes")];
        }
        let mut problems = Vec::new();
        if !relation.is_logged {
            problems.push(format!("{name} is unlogged: ALTER TABLE {table} SET LOGGED;"));
        }
        let is_full = relation.identity == 'f';
        if !is_full && (relation.key.is_empty() || relation.identity == 'n') {
            problems.push(format!(
                "{name} has no replica identity, so publishing it would break the application's \
                 updates and deletes. Give it a primary key, or: \
                 ALTER TABLE {table} REPLICA IDENTITY FULL;"
            ));
        }
        let needs_full = is_full || !problems.is_empty();
        for Partition { name, is_logged, is_full, has_key, .. } in &relation.partitions {
            if !is_logged {
                problems.push(format!("the partition {name} is unlogged or foreign"));
            } else if !is_full && (needs_full || !has_key) {
                problems.push(format!(
                    "the partition {name} needs its table's replica identity: \
                     ALTER TABLE {name} REPLICA IDENTITY FULL;"
                ));
            }
        }
        if !relation.can_use_schema {
            let schema = identifier(&name.schema);
            problems
                .push(format!("{name} is out of reach: GRANT USAGE ON SCHEMA {schema} TO {role};"));
        }
        // A copy goes by `ctid`, which no grant on single columns covers.
        if !relation.can_select {
            problems.push(format!("{name} can't be read: GRANT SELECT ON {table} TO {role};"));
        }
        if relation.hides_rows {
            problems.push(format!(
                "row-level security hides rows of {name}: ALTER ROLE {role} BYPASSRLS;"
            ));
        }
        match relation.taken(&wanted.read) {
            Ok(taken)
                if !is_full
                    && !relation.key.iter().all(|key| taken.iter().any(|it| it.number == *key)) =>
            {
                problems.push(format!("option `columns` must name the key of {name}"));
            }
            Ok(_) => {}
            Err(error) => problems.push(format!("option `columns`: {error}")),
        }
        problems.extend(self.publishing_obstacle(wanted, relation));
        problems
    }

    fn publishing_obstacle(&self, wanted: &Wanted, relation: &Relation) -> Option<String> {
        let (name, table) = (&relation.id, sql::table(&relation.id));
        let (own, publication) = (&self.publication.name, identifier(&self.publication.name));
        let is_published = self.publication.entry(relation).is_some();
        Some(match self.is_own() {
            true if is_published || relation.is_owned => return None,
            true => format!(
                "only the owner of {name} can publish it: GRANT {} TO {}; or have its owner create \
                 a publication, and name that in the option `publication`",
                identifier(&relation.owner),
                identifier(&self.plan.address.user)
            ),
            false if !is_published => {
                format!(
                    "{name} is not in {own}: ALTER PUBLICATION {publication} ADD TABLE {table};"
                )
            }
            false if relation.is_partitioned() && !self.publication.sends_partitions_as_root => {
                format!(
                    "{own} sends the partitions of {name} one by one: \
                 ALTER PUBLICATION {publication} SET (publish_via_partition_root = true);"
                )
            }
            false if wanted.read.filter.is_some() => {
                format!("option `where`: Freshet doesn't alter {own}, so the filter belongs there")
            }
            false => return None,
        })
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
            filter: entry.filter,
        })
    }
}

pub(super) fn unsent(relation: &Relation, column: &Attribute) -> String {
    let why = match column.generated.as_str() {
        "" => "it is not published",
        "s" => "it is generated, and only a publication of Postgres 18 or later can send that",
        _ => "it is virtual",
    };
    format!("Postgres doesn't send the column `{}` of {}: {why}", column.name, relation.id)
}

/// The columns and the filter to publish a table with, for all who read it.
fn clause(readers: &[(&Wanted, &Relation)]) -> Result<String> {
    let relation = readers[0].1;
    let filter = readers.iter().map(|it| &it.0.read.filter).all_equal_value();
    let filter =
        filter.map_err(|_| Error::invalid("it is read twice, under different `where`s"))?;
    let mut clause = Vec::new();
    // No list covers a full identity.
    if relation.identity != 'f' && readers.iter().all(|it| it.0.read.columns.is_some()) {
        let taken: Vec<_> =
            readers.iter().map(|it| relation.taken(&it.0.read)).flatten_ok().try_collect()?;
        let names = taken.iter().filter(|it| it.generated.is_empty()).map(|it| &it.name);
        clause.push(format!("({})", sql::identifiers(names.sorted().dedup())));
    }
    clause.extend(filter.iter().map(|it| format!("WHERE {}", sql::enclosed(it))));
    Ok(clause.join(" "))
}

fn refusal(relation: &Relation, error: &Error) -> String {
    match error.to_string().contains("cannot delete from table") {
        true => format!(
            "publishing {} like this would break the application's updates and deletes: {error}. \
             A `where` may name only the key, unless: ALTER TABLE {} REPLICA IDENTITY FULL;",
            relation.id,
            sql::table(&relation.id)
        ),
        false => format!("{} can't be published: {error}", relation.id),
    }
}

/// Whether all rows of a new partition were written after it became one, and so were sent.
pub(super) fn came_empty(client: &mut Client, facts: &Facts, partition: &Partition) -> bool {
    let Partition { name, attached_by, is_born_attached, .. } = partition;
    let unsent = if *is_born_attached { format!("xmin = '{attached_by}'") } else { "true".into() };
    // A role may have been granted the table alone, or the partition alone.
    let through_table = format!("{} WHERE tableoid = {} AND", facts.scanned(), partition.oid);
    let ask = |from| client.is(&format!("SELECT NOT EXISTS (SELECT FROM {from} {unsent})")).ok();
    [format!("{name} WHERE"), through_table].into_iter().find_map(ask).unwrap_or(false)
}
