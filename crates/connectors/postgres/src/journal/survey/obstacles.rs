//! What stands in the way of following a table, in words, with the statement that mends it.

use super::Survey;
use crate::catalog::{Attribute, Partition, Relation};
use crate::journal::wanted::Wanted;
use crate::sql::{self, identifier};

impl Survey<'_> {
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
                 updates and deletes. Give it a primary key that isn't DEFERRABLE, or: \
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
        let is_unsent =
            |it: &&Attribute| it.generated == "v" && (is_full || relation.key.contains(&it.number));
        if let Some(column) = relation.columns.iter().find(is_unsent) {
            problems.push(format!(
                "the replica identity of {name} has the virtual column `{}`, which Postgres can't \
                 send, so publishing it would break the application's updates and deletes. Make it \
                 STORED, or give the table a primary key and: ALTER TABLE {table} REPLICA IDENTITY DEFAULT;",
                column.name
            ));
        }
        let is_sent_as = |it: &&Relation| relation.ancestors.contains(&it.oid);
        let is_published_above = self.publication.sends_partitions_as_root
            && !self.is_own()
            && !relation.ancestors.is_empty()
            && self.publication.entry(relation).is_none_or(|it| it.table_oid == 0);
        if is_published_above
            || self.publication.entries.iter().any(|it| relation.ancestors.contains(&it.table_oid))
            || (!relation.ancestors.is_empty()
                && self.picked().map(|it| it.2).any(|it| is_sent_as(&it)))
        {
            problems.push(format!(
                "{name} is a partition, whose changes are sent as those of its table: read that one"
            ));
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
}
