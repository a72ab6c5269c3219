//! A subscription, with its options read.

use std::sync::Arc;

use freshet_core::database::{Fixed, Selection, Subscriber, Subscription};
use freshet_core::options::{self, Names};
use freshet_core::{Error, Result, did_you_mean};
use globset::{Glob, GlobMatcher};
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use crate::address::Address;
use crate::catalog::{self, OWN_PREFIX, Relation};
use crate::connector::Postgres;
use crate::options::{MirrorOptions, ReadOptions, SlotOptions};

pub(super) struct Plan {
    pub address: Address,
    pub subscriber: Subscriber,
    pub options: SlotOptions,
    pub wanted: Vec<Wanted>,
    pub slot: String,
    pub publication: String,
}

impl Plan {
    pub fn new(postgres: &Postgres, subscription: &Subscription) -> Result<Self> {
        let wanted: Vec<_> = subscription.selections.iter().map(Wanted::new).try_collect()?;
        let options = postgres.slot_options().with(wanted.iter().map(|it| &it.slot))?;
        let name = |given: &Option<String>| {
            given.clone().unwrap_or_else(|| own_name(&subscription.subscriber))
        };
        Ok(Self {
            address: postgres.address()?,
            subscriber: subscription.subscriber.clone(),
            slot: name(&options.slot),
            publication: name(&options.publication),
            options,
            wanted,
        })
    }

    pub fn selection(&self, name: &str) -> Option<usize> {
        self.wanted.iter().position(|it| &*it.name == name)
    }
}

/// The default name of a subscriber's slot and publication, and that of its connections.
pub(super) fn own_name(Subscriber { pipeline, uuid, connection }: &Subscriber) -> String {
    let plain = |it: char| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '_' };
    let pipeline: String = pipeline.chars().take(24).map(plain).collect();
    format!("freshet_{pipeline}_{:012x}", xxh3_64(format!("{uuid}{connection}").as_bytes()) >> 16)
}

pub(crate) struct Wanted {
    pub(super) name: Arc<str>,
    pub(super) schema: String,
    pub(super) table: Option<String>,
    pub(super) read: ReadOptions,
    pub(super) fixed: Option<Fixed>,
    include: Option<Vec<GlobMatcher>>,
    exclude: Option<Vec<GlobMatcher>>,
    slot: SlotOptions,
}

impl Wanted {
    pub(crate) fn new(selection: &Selection) -> Result<Self> {
        let MirrorOptions { include, exclude, read, slot } = options::parse(&selection.options)?;
        slot.check()?;
        let read = ReadOptions { computes: selection.fixed.is_some(), ..read };
        let (misplaced, scope) = match selection.table {
            Some(_) => {
                ([("include", include.is_some()), ("exclude", exclude.is_some())], "a schema")
            }
            None => (
                [("where", read.filter.is_some()), ("columns", read.columns.is_some())],
                "one table",
            ),
        };
        if let Some((key, _)) = misplaced.into_iter().find(|it| it.1) {
            return Err(Error::invalid(format!("option `{key}` is for a mirror of {scope}")));
        }
        Ok(Self {
            name: selection.name.as_str().into(),
            schema: selection.schema.clone(),
            table: selection.table.clone(),
            fixed: selection.fixed.clone(),
            include: patterns("include", include)?,
            exclude: patterns("exclude", exclude)?,
            read,
            slot,
        })
    }

    /// A warning for each pattern that no table matches, which may be a typo.
    pub(super) fn idle_patterns(&self, all: &[Relation]) -> Vec<String> {
        let names = || catalog::within(all, &self.schema).map(|it| &it.id.name);
        let options = [("include", &self.include), ("exclude", &self.exclude)];
        let patterns = options
            .into_iter()
            .flat_map(|(key, all)| all.iter().flatten().map(move |it| (key, it)));
        let warn = |(key, pattern): (&str, &GlobMatcher)| {
            let hint = did_you_mean(pattern.glob().glob(), names()).map(|it| format!("; {it}"));
            format!(
                "`{}` in `{key}` matches no table of {}{}",
                pattern.glob(),
                self.schema,
                hint.unwrap_or_default()
            )
        };
        patterns.filter(|it| !names().any(|name| it.1.is_match(name))).map(warn).collect()
    }

    /// Its tables among `all`, each with the name that it is known by. A single table that has been
    /// renamed is still that table, if nothing has taken its name.
    pub(super) fn pick<'a>(
        &self,
        all: &'a [Relation],
        was: Option<u32>,
    ) -> Vec<(String, &'a Relation)> {
        let within = catalog::within(all, &self.schema);
        if let Some(table) = &self.table {
            let renamed = || all.iter().find(|it| Some(it.oid) == was);
            let found = catalog::named(within, table, |it| &it.id.name).or_else(renamed);
            return found.map(|it| (table.clone(), it)).into_iter().collect();
        }
        let is_taken = |it: &&Relation| {
            let name = &it.id.name;
            matches!(it.kind, 'r' | 'p')
                && it.ancestors.is_empty()
                && !name.starts_with(OWN_PREFIX)
                && self.include.as_ref().is_none_or(|it| it.iter().any(|it| it.is_match(name)))
                && !self.exclude.as_ref().is_some_and(|it| it.iter().any(|it| it.is_match(name)))
        };
        within.filter(is_taken).map(|it| (it.id.name.clone(), it)).collect()
    }
}

fn patterns(key: &str, names: Option<Names>) -> Result<Option<Vec<GlobMatcher>>> {
    let compile = |names: Names| {
        names
            .0
            .iter()
            .map(|it| Glob::new(it).map(|it| it.compile_matcher()))
            .collect::<Result<_, _>>()
    };
    names.map(compile).transpose().map_err(|it| Error::invalid(format!("option `{key}`: {it}")))
}
