//! What each statement needs of the object that it names.

use freshet_access::Privilege::{self, *};
use freshet_access::{Actor, Kind, Object, denied};
use freshet_core::{Cause, Error, Result};
use freshet_lake::LAKE;
use freshet_lake::served::Call;
use freshet_meta::{Job, StoredSecret};
use freshet_sql::command::{Command, JobAction, PipelineAction};
use freshet_sql::parse::{Action, IfExists, LakeAlteration, ObjectKind, Statement, Upkeep};

use crate::Freshet;
use crate::scope::{Scope, declared_object, table_object};

impl Scope<'_> {
    pub fn authorize(&self, statement: &Statement) -> Result<()> {
        let actor = self.actor();
        let on_table = |privilege, name| self.check_table(privilege, name);
        match statement {
            _ if actor.identity().is_none() => Ok(()),
            // Each of these is checked where its names are bound, or its rows are listed.
            Statement::Query(_)
            | Statement::Explain { .. }
            | Statement::Insert { .. }
            | Statement::Copy { .. }
            | Statement::Mirror(_) => Ok(()),
            Statement::CreateConnection(_)
            | Statement::CreateTable(_)
            | Statement::CreateView(_)
            | Statement::CreateIndex(_) => Ok(()),
            Statement::Define(_) | Statement::DescribeDefined(..) | Statement::Retrieve(_) => {
                Ok(())
            }
            Statement::Call { .. } | Statement::Decide { .. } => Ok(()),
            Statement::ShowCreate { kind: ObjectKind::Function, .. } => Ok(()),
            Statement::Describe(_)
            | Statement::DescribeFile(_)
            | Statement::Show(_)
            | Statement::Access(_) => Ok(()),
            Statement::Set { .. } | Statement::ShowFunctions => Ok(()),
            Statement::WaitFor { view, .. } => actor.check(Select, &declared_object(&view.text)),
            Statement::Overwrite { table, query, .. } => query
                .iter()
                .try_for_each(|_| on_table(Insert, table))
                .and_then(|()| on_table(Delete, table)),
            Statement::Modify(modify) => {
                let needs = modify.actions.iter().map(|it| match it {
                    Action::Delete => Delete,
                    Action::Update(_) => Update,
                    Action::Insert(_) => Insert,
                });
                needs.chain([Select]).try_for_each(|it| on_table(it, &modify.table))
            }
            Statement::Drop { kind, name, .. } | Statement::Alter { kind, name, .. } => {
                let is_drop =
                    matches!(statement, Statement::Drop { .. }) && *kind != ObjectKind::Index;
                match self.is_local(*kind, name) {
                    true => Ok(()),
                    false => {
                        actor.check(if is_drop { Drop } else { Alter }, &self.object(*kind, name)?)
                    }
                }
            }
            Statement::ShowCreate { kind, name } => match self.object(*kind, name)? {
                it if self.is_local(*kind, name) || actor.sees(&it) => Ok(()),
                it => actor.check(it.kind.privileges()[0], &it),
            },
            Statement::AlterInLake { name, change } => {
                on_table(Alter, name)?;
                let (object, directory) =
                    (self.object(ObjectKind::Table, name)?, self.freshet.registry()?.directory());
                match (change, directory.policies.values().find(|it| it.on == object)) {
                    (LakeAlteration::RenameColumn(..), Some(it)) => Err(Error::invalid(format!(
                        "the {} {} knows this table's columns by their names",
                        it.noun(),
                        it.name
                    ))
                    .with_help("drop it first, and make it anew afterwards")
                    .because(Cause::Conflict)),
                    _ => Ok(()),
                }
            }
            Statement::Upkeep(Upkeep::Optimize { table, .. } | Upkeep::Vacuum { table, .. }) => {
                on_table(Alter, table)
            }
            // Its files may be any other table's.
            Statement::Upkeep(Upkeep::Register { .. } | Upkeep::RegisterAll { .. }) => {
                actor.check_admin()
            }
            Statement::Command(command) => self.freshet.authorize_command(&actor, command),
        }
    }
}

/// To make one, or to put it in the place of another.
pub(crate) fn to_put(replaces: bool) -> Privilege {
    if replaces { Alter } else { Create }
}

impl Freshet {
    pub(crate) fn authorize_command(&self, actor: &Actor, command: &Command) -> Result<()> {
        use {JobAction as J, PipelineAction as P};
        let all = |privileges: &[Privilege], kind: Kind, name: &str| {
            privileges.iter().try_for_each(|it| actor.check(*it, &kind.named(name)))
        };
        match command {
            // Each of these is checked where its script is bound, or its rows are listed.
            Command::Deploy(_)
            | Command::Validate(_)
            | Command::Preview { .. }
            | Command::List(_) => Ok(()),
            Command::Pipeline(name, action) => {
                let needs: &[_] = match action {
                    P::Status
                    | P::ShowCreate
                    | P::Versions
                    | P::Savepoints
                    | P::Logs(_)
                    | P::Tables => &[Monitor],
                    P::Verify(_) => &[Operate, Monitor],
                    P::Stop
                    | P::Start
                    | P::Restart
                    | P::Rescale(_)
                    | P::Savepoint(_)
                    | P::Steer(..) => &[Operate],
                    P::Reset(_) | P::Rollback(_) | P::DropSavepoint(_) => &[Alter],
                    P::Replay(_) => &[Alter, Monitor],
                    P::Drop { .. } if self.stored_view(name)?.is_some() => {
                        return actor.check(Drop, &declared_object(name));
                    }
                    P::Drop { .. } => &[Drop],
                };
                all(needs, Kind::Pipeline, name)
            }
            Command::CreateJob(_) if actor.is_narrowed() => Err(denied(
                "a job has all its owner's rights, so a limited key or token makes none",
            )),
            Command::CreateJob(job) => {
                let replaces =
                    job.if_exists == IfExists::Replace && self.one::<Job>(&job.name)?.is_some();
                all(&[to_put(replaces)], Kind::Job, &job.name)
            }
            Command::Job(name, action) => {
                let need = match action {
                    J::Status | J::ShowCreate | J::Runs | J::Result(_) | J::Logs(_) => Monitor,
                    J::Run | J::Cancel | J::Pause | J::Resume => Operate,
                    J::Drop { .. } => Drop,
                };
                all(&[need], Kind::Job, name)
            }
            Command::SetSecret { name, if_exists, .. } => {
                let replaces = *if_exists == Some(IfExists::Replace)
                    && self.one::<StoredSecret>(name)?.is_some();
                all(&[to_put(replaces || if_exists.is_none())], Kind::Secret, name)
            }
            Command::DropSecret { name, .. } => all(&[Drop], Kind::Secret, name),
            Command::TestConnection(name) => all(&[Usage], Kind::Connection, name),
            Command::CancelQuery(id)
                if actor.user().is_some_and(|user| {
                    self.service().is_ok_and(|it| it.history.is_of(id, user))
                }) =>
            {
                Ok(())
            }
            Command::CancelQuery(_) | Command::Maintenance(_) => {
                actor.check(Operate, &Object::SYSTEM)
            }
        }
    }
}

fn namespace_in(body: &serde_json::Value) -> String {
    itertools::join(
        body["namespace"].as_array().into_iter().flatten().filter_map(|it| it.as_str()),
        ".",
    )
}

/// Another engine's call. It gets a table's files, and may commit any of the lake's as its own.
pub(crate) fn of_catalog(actor: &Actor, call: &Call) -> Result<()> {
    let named = |namespace: &str, body: &serde_json::Value| {
        Object::table([LAKE, namespace, body["name"].as_str().unwrap_or_default()])
    };
    let (privileges, object): (&[_], _) = match call {
        Call::Namespaces { .. } | Call::Namespace(_) | Call::Tables(_) => return Ok(()),
        Call::Load(table) => return actor.check(Select, &table_object(table)),
        Call::Drop { table, .. } => return actor.check(Drop, &table_object(table)),
        // A policy stays with its name.
        Call::Rename(body) => {
            actor.check_admin()?;
            let mut ends = [&body["source"], &body["destination"]].into_iter();
            return ends.try_for_each(|it| actor.check(Alter, &named(&namespace_in(it), it)));
        }
        Call::CreateNamespace(body) => {
            return actor.check(Create, &Object::table([LAKE, &namespace_in(body)]));
        }
        Call::ChangeNamespace(name, _) => (&[Alter], Object::table([LAKE, name])),
        Call::DropNamespace(name) => return actor.check(Drop, &Object::table([LAKE, name])),
        Call::Create(namespace, body) | Call::Register(namespace, body) => {
            (&[Create], named(namespace, body))
        }
        Call::Commit(table, _) => (&[Insert, Update, Delete, Create, Alter], table_object(table)),
    };
    privileges.iter().try_for_each(|it| actor.check(*it, &object))?;
    let everything = actor
        .check(Select, &Object::table([LAKE]))
        .and_then(|()| actor.check(Monitor, &Object::SYSTEM));
    everything.map_err(|it| {
        it.with_help("an engine that writes through the catalog can name any of the lake's files")
    })
}
