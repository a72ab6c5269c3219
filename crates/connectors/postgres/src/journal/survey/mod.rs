//! Reads the catalog for a subscription: each wanted table's facts, or what stands in its way.

mod findings;
mod obstacles;
mod publishing;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use freshet_core::Result;
use itertools::Itertools;

pub(super) use self::findings::unsent;
use super::facts::Facts;
use super::publication::Publication;
use super::state::Feed;
use super::wanted::{Plan, Wanted};
use crate::catalog::{self, Partition, Relation};
use crate::client::Client;
use crate::sql;

/// A table's facts, or each problem with the statement that mends it.
pub(super) type Finding = Result<Arc<Facts>, Arc<str>>;

/// A selection, and a table's name in it.
pub(super) type Subject = (usize, Arc<str>);

pub(super) type Findings = BTreeMap<Subject, Finding>;

/// The oid that each selection of a single table last meant.
pub(super) type Known = HashMap<usize, u32>;

pub(super) fn known(plan: &Plan, feeds: &[Feed]) -> Known {
    let own = |feed: &Feed| Some((plan.selection(&feed.selection)?, feed.facts.as_ref()?.oid));
    feeds.iter().filter_map(own).filter(|it| plan.wanted[it.0].table.is_some()).collect()
}

pub(super) struct Survey<'a> {
    plan: &'a Plan,
    known: &'a Known,
    /// The server's major one.
    version: u32,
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
            version: client.version,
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
}

/// Whether a partition has no rows, and so brought none that weren't sent.
pub(super) fn is_empty(client: &mut Client, facts: &Facts, partition: &Partition) -> bool {
    // A role may have been granted the table alone, or the partition alone.
    let through_table = format!("{} WHERE tableoid = {}", facts.scanned(), partition.oid);
    let ask = |from| client.is(&format!("SELECT NOT EXISTS (SELECT FROM {from})")).ok();
    [partition.name.clone(), through_table].into_iter().find_map(ask).unwrap_or(false)
}
