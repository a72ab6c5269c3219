//! Looks for all that would stop a new subscription, before anything is changed.

use std::collections::BTreeMap;

use freshet_core::database::{Outlook, Subscription, TableId};
use freshet_core::{Error, Result, did_you_mean};
use itertools::Itertools;
use serde::Deserialize;

use super::publication::Publication;
use super::slot::Slot;
use super::survey::{Known, Survey, unsent};
use super::wanted::Plan;
use crate::catalog;
use crate::client::Client;
use crate::connector::Postgres;
use crate::sql::identifier;

/// More would bury the first.
const MAX_SHOWN: usize = 50;

#[derive(Deserialize)]
struct Server {
    is_standby: bool,
    wal_level: String,
    can_replicate: bool,
    can_create: bool,
    max_slots: i64,
    slots: i64,
    max_senders: i64,
    senders: i64,
    keeps_all_wal: bool,
}

impl Server {
    fn read(client: &mut Client) -> Result<Self> {
        client.record(
            "SELECT pg_is_in_recovery() AS is_standby, current_setting('wal_level') AS wal_level,
                 EXISTS (
                     SELECT FROM pg_roles WHERE rolname = current_user AND (rolsuper OR rolreplication)
                         OR rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER')
                 ) AS can_replicate,
                 has_database_privilege(current_database(), 'CREATE') AS can_create,
                 current_setting('max_replication_slots')::int AS max_slots,
                 (SELECT count(*) FROM pg_replication_slots) AS slots,
                 current_setting('max_wal_senders')::int AS max_senders,
                 (SELECT count(*) FROM pg_stat_replication) AS senders,
                 coalesce(current_setting('max_slot_wal_keep_size', true), '-1') = '-1' AS keeps_all_wal",
        )
    }

    fn problems(&self, plan: &Plan, has_slot: bool, has_publication: bool) -> Vec<String> {
        let (role, database) = (identifier(&plan.address.user), identifier(&plan.address.database));
        let set = |what: &str, key: &str, value: &dyn std::fmt::Display| {
            format!("{what}: ALTER SYSTEM SET {key} = {value}; and restart Postgres")
        };
        // A copy takes one more of each, for a moment.
        let (slots, senders) = (self.slots + 1 + i64::from(!has_slot), self.senders + 2);
        let level = format!("wal_level is {}", self.wal_level);
        let all = [
            (self.wal_level != "logical", set(&level, "wal_level", &"logical")),
            (
                self.max_slots < slots,
                set("too few replication slots are free", "max_replication_slots", &(slots + 2)),
            ),
            (
                self.max_senders < senders,
                set("too few WAL senders are free", "max_wal_senders", &(senders + 2)),
            ),
            (
                !self.can_replicate,
                format!("the role may not replicate: ALTER ROLE {role} REPLICATION;"),
            ),
            (
                !self.can_create && !has_publication,
                format!(
                    "the role may not create a publication: GRANT CREATE ON DATABASE {database} TO {role};"
                ),
            ),
        ];
        all.into_iter().filter(|it| it.0).map(|it| it.1).collect()
    }
}

pub(crate) fn check(postgres: &Postgres, subscription: &Subscription) -> Result<Outlook> {
    let (plan, known) = (Plan::new(postgres, subscription)?, Known::new());
    let mut client = postgres.connect()?;
    let server = Server::read(&mut client)?;
    if client.version < 15 {
        return Err(Error::invalid("following the changes of Postgres before 15 is not supported"));
    }
    if server.is_standby {
        return Err(Error::invalid("following the changes of a standby is not supported")
            .with_help("connect to the primary"));
    }
    let mut survey = Survey::take(&mut client, &plan, &known, None)?;
    check_names(&mut client, &plan, &survey)?;
    let slot = Slot::read(&mut client, &plan.slot)?;
    let has_publication = survey.publication.oid != 0;
    let mut problems = server.problems(&plan, slot.is_some(), has_publication);
    problems.extend(slot.and_then(|it| it.problem(&plan)));
    problems.extend(survey.publication.problem().filter(|_| has_publication));
    problems.extend(survey.picked().flat_map(|it| survey.obstacles(&plan.wanted[it.0], it.2)));
    if problems.is_empty() {
        rehearse(&mut client, &plan, &mut survey)?;
        problems
            .extend(survey.findings().into_values().filter_map(|it| Some(it.err()?.to_string())));
    }
    if !problems.is_empty() {
        let problems = problems.into_iter().unique().collect_vec();
        let mut list = problems.iter().take(MAX_SHOWN).map(|it| format!("\n- {it}")).join("");
        list.extend(
            (problems.len() > MAX_SHOWN)
                .then(|| format!("\n- and {} more", problems.len() - MAX_SHOWN)),
        );
        return Err(Error::invalid(format!(
            "it can't be followed yet, and nothing was changed:{list}"
        ))
        .with_help("mend each of these, as an administrator where it is a statement; or, from a mirror, `exclude` the table"));
    }
    let mut outlook = Outlook { tables: vec![Vec::new(); plan.wanted.len()], warnings: Vec::new() };
    if server.keeps_all_wal && !plan.options.is_temporary() {
        outlook.warnings.push(
            "while the pipeline is stopped, its slot retains WAL without limit, and can fill the \
             server's disk: ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf()"
                .into(),
        );
    }
    let findings = survey.findings();
    for (index, name, relation) in survey.picked() {
        let wanted = &plan.wanted[index];
        if let (Some(Ok(facts)), None) =
            (findings.get(&(index, name.as_str().into())), &wanted.fixed)
        {
            let taken = relation.taken(&wanted.read)?.into_iter();
            let left_out = taken.filter(|it| !facts.taken().any(|taken| taken.number == it.number));
            outlook
                .warnings
                .extend(left_out.map(|it| unsent(relation, it) + ", so the mirror lacks it"));
        }
        if relation.is_partitioned() && relation.identity != 'd' {
            outlook.warnings.push(format!(
                "{} has no primary key as its identity, and a new partition inherits no other. Give \
                 each one its replica identity as you create it, or Postgres refuses its updates",
                relation.id
            ));
        }
        outlook.tables[index].push(name);
    }
    outlook.warnings.extend(plan.wanted.iter().flat_map(|it| it.idle_patterns(&survey.relations)));
    let empty = plan.wanted.iter().zip(&outlook.tables).filter(|it| it.1.is_empty());
    let empty =
        empty.map(|(it, _)| format!("no table of {} is selected yet", it.schema)).collect_vec();
    outlook.warnings.extend(empty);
    Ok(outlook)
}

fn check_names(client: &mut Client, plan: &Plan, survey: &Survey) -> Result<()> {
    for (index, wanted) in plan.wanted.iter().enumerate() {
        let tables = survey.picked().filter(|it| it.0 == index).map(|it| it.2).collect_vec();
        if !tables.is_empty() {
            catalog::check_as_text(&wanted.read, &tables)?;
            tables[0].taken(&wanted.read).map_err(|it| it.context("option `columns`"))?;
            continue;
        }
        let schemas = client.rows("SELECT nspname FROM pg_namespace")?;
        let schemas = schemas.iter().flatten().flatten();
        if catalog::named(schemas.clone(), &wanted.schema, |it| it).is_none() {
            return Err(Error::invalid(format!("Postgres has no schema {}", wanted.schema))
                .or_help(did_you_mean(&wanted.schema, schemas)));
        }
        if let Some(name) = wanted.table.clone() {
            return Err(catalog::missing(
                client,
                &TableId { schema: wanted.schema.clone(), name },
            )?);
        }
    }
    Ok(())
}

/// Publishes the tables in a transaction that is rolled back, since only Postgres can judge a filter.
fn rehearse(client: &mut Client, plan: &Plan, survey: &mut Survey) -> Result<()> {
    client
        .execute("BEGIN; SET LOCAL lock_timeout = '10s'; SET LOCAL client_min_messages = error")?;
    if survey.publication.oid == 0 {
        survey.publication = Publication::create(client, &plan.publication, &plan.subscriber)?;
    }
    survey.publish(&mut BTreeMap::new(), |statements| {
        let done = client.execute(&format!("SAVEPOINT one; {statements}; RELEASE one"));
        done.or_else(|error| client.execute("ROLLBACK TO one").and(Err(error)))
    })?;
    survey.publication = Publication::read(client, &plan.publication)?.unwrap_or_default();
    client.execute("ROLLBACK")
}
