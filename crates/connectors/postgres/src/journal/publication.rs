//! The publication: what it sends and, if it is our own, keeping it to the wanted tables.
//!
//! Postgres refuses an application's updates and deletes once their table is published in a way
//! that its replica identity doesn't cover. So tables are published one by one, never by schema.

use std::collections::BTreeMap;

use freshet_core::database::Subscriber;
use freshet_core::{Error, Result};
use serde::Deserialize;

use super::wanted::own_name;
use crate::catalog::Relation;
use crate::client::Client;
use crate::sql::{self, identifier, literal};

#[derive(Default, Deserialize)]
pub(super) struct Publication {
    pub oid: u32,
    /// Changes whenever its options are set.
    pub version: u32,
    pub name: String,
    comment: Option<String>,
    sends_all_changes: bool,
    pub sends_partitions_as_root: bool,
    pub sends_generated: bool,
    has_all_tables: bool,
    /// Each with its row's oid.
    schemas: BTreeMap<String, u32>,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Default, Deserialize)]
pub(super) struct Entry {
    pub oid: Option<u32>,
    pub table_oid: u32,
    /// As SQL writes it.
    pub table_name: String,
    pub columns: Option<Vec<i16>>,
    pub filter: Option<String>,
}

fn mark(subscriber: &Subscriber) -> String {
    format!("Created by Freshet, and dropped with its pipeline ({})", own_name(subscriber))
}

impl Publication {
    pub fn read(client: &mut Client, name: &str) -> Result<Option<Self>> {
        let mut found = client.records(&format!(
            "SELECT p.oid::int8, pubname AS name, obj_description(p.oid, 'pg_publication') AS comment,
                 pubinsert AND pubupdate AND pubdelete AND pubtruncate AS sends_all_changes,
                 pubviaroot AS sends_partitions_as_root, puballtables AS has_all_tables,
                 coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false) AS sends_generated,
                 p.xmin::text::int8 AS version,
                 coalesce((
                     SELECT json_object_agg(nspname, s.oid::int8)
                     FROM pg_publication_namespace s JOIN pg_namespace n ON n.oid = pnnspid
                     WHERE pnpubid = p.oid
                 ), '{{}}') AS schemas,
                 coalesce((
                     SELECT json_agg(it) FROM (
                         SELECT r.oid::int8, prrelid::int8 AS table_oid, prattrs::int2[] AS columns,
                             format('%s.%I', relnamespace::regnamespace, relname) AS table_name,
                             pg_get_expr(prqual, prrelid) AS filter
                         FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid
                         WHERE prpubid = p.oid
                     ) AS it
                 ), '[]') AS entries
             FROM pg_publication p WHERE pubname = {}",
            literal(name)
        ))?;
        Ok(found.pop())
    }

    pub fn create(client: &mut Client, name: &str, subscriber: &Subscriber) -> Result<Self> {
        let generated =
            if client.version >= 18 { ", publish_generated_columns = stored" } else { "" };
        client.execute(&format!(
            "CREATE PUBLICATION {0} WITH (publish_via_partition_root = true{generated});
             COMMENT ON PUBLICATION {0} IS {1}",
            identifier(name),
            literal(&mark(subscriber))
        ))?;
        Self::read(client, name)?.ok_or_else(|| Error::unavailable("the publication was dropped"))
    }

    /// Drops those that were created for `subscriber`, but for one to `keep`.
    pub fn drop_own(
        client: &mut Client,
        subscriber: &Subscriber,
        keep: Option<&str>,
    ) -> Result<()> {
        let own = client.rows(&format!(
            "SELECT pubname FROM pg_publication WHERE obj_description(oid, 'pg_publication') = {}",
            literal(&mark(subscriber))
        ))?;
        let mut own = own.iter().flatten().flatten().filter(|it| Some(it.as_str()) != keep);
        own.try_for_each(|it| {
            client.execute(&format!("DROP PUBLICATION IF EXISTS {}", identifier(it)))
        })
    }

    pub fn is_of(&self, subscriber: &Subscriber) -> bool {
        self.comment == Some(mark(subscriber))
    }

    /// What is wrong with it as a whole.
    pub fn problem(&self) -> Option<String> {
        (!self.sends_all_changes).then(|| {
            format!(
                "the publication {} leaves out some kinds of change: ALTER PUBLICATION {} \
                 SET (publish = 'insert, update, delete, truncate');",
                self.name,
                identifier(&self.name)
            )
        })
    }

    pub fn entry(&self, relation: &Relation) -> Option<Entry> {
        match self.schemas.get(&relation.id.schema) {
            _ if self.has_all_tables => Some(Entry::default()),
            Some(oid) => Some(Entry { oid: Some(*oid), ..Entry::default() }),
            None => self.entries.iter().find(|it| it.table_oid == relation.oid).cloned(),
        }
    }

    /// The statements that take out the tables which aren't `wanted`.
    pub fn removals<T>(&self, wanted: &BTreeMap<u32, T>) -> impl Iterator<Item = String> {
        let others = self.entries.iter().filter(|it| !wanted.contains_key(&it.table_oid));
        others.map(|it| self.removal(&it.table_name))
    }

    pub fn removal(&self, table: &str) -> String {
        self.alter(&format!("DROP TABLE ONLY {table}"))
    }

    /// The statements that publish a table with `clause`, its columns and its filter. They fail if
    /// Postgres would then refuse the table's updates.
    pub fn addition(&self, relation: &Relation, clause: &str) -> String {
        let table = sql::table(&relation.id);
        let mut statements = Vec::new();
        if self.entry(relation).is_some() {
            statements.push(self.removal(&table));
        }
        statements.push(self.alter(&format!("ADD TABLE ONLY {table} {clause}")));
        if !clause.is_empty() || relation.columns.iter().any(|it| !it.generated.is_empty()) {
            let from = Relation::scanned(&relation.id, relation.is_partitioned());
            statements.push(format!("EXPLAIN DELETE FROM {from}"));
        }
        statements.join(";\n")
    }

    fn alter(&self, how: &str) -> String {
        format!("ALTER PUBLICATION {} {how}", identifier(&self.name))
    }
}
