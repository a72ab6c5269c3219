//! `MIRROR`: binding it, steering its tables, and comparing them with the database's.

mod digest;
mod schedule;
mod tables;
mod verify;

use std::sync::Arc;

use freshet_access::{Actor, Object, Privilege};
use freshet_config::OnError;
use freshet_core::connector::Surroundings;
use freshet_core::database::Selection;
use freshet_core::options::{self, Period, schema_of};
use freshet_core::{Error, Result};
use freshet_engine::Mirroring;
use freshet_lake::{HistoryOptions, LakeMirror, TableOptions};
use freshet_meta::PipelineRecord;
use freshet_sql::parse::{self, Mirror, Statement};
use schemars::JsonSchema;
use serde::Deserialize;

pub(crate) use self::digest::{Comparison, InFlight, MAX_IN_FLIGHT};
pub(crate) use self::schedule::Schedule;
pub(crate) use self::tables::{MirroredTable, rows as table_rows, steer, tables};
pub(crate) use self::verify::{DIFFERS, EQUAL, Verified, run as verify};
use crate::pipeline::script_of;
use crate::scope::{LAKE, Scope};
use crate::{Freshet, Script};

/// The options that every mirror has, whatever it reads and writes.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct MirrorOptions {
    /// What becomes of a value that has no form in its column's type. Unless the run fails, it is
    /// NULL in its row. By default `quarantine`.
    on_error: Option<OnError>,
    /// Compare each table with the database's once its copy is complete.
    verify_after_copy: Option<bool>,
    /// Compare all tables this often.
    verify_every: Option<Period>,
    /// What to do when one of those finds a difference. By default `warn`.
    on_mismatch: Option<OnMismatch>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum OnMismatch {
    #[default]
    Warn,
    Copy,
    Fail,
}

#[derive(Clone)]
pub(crate) struct Bound {
    pub mirroring: Mirroring,
    pub lake: LakeMirror,
    options: MirrorOptions,
}

impl Bound {
    pub fn name(&self) -> &str {
        &self.mirroring.selection.name
    }
}

impl Scope<'_> {
    pub fn mirror(&self, Mirror { from, into, with }: &Mirror) -> Result<Bound> {
        let (connection, schema, table) = match from.parts.as_slice() {
            [connection, schema] => (connection, schema, None),
            [connection, schema, table] => (connection, schema, Some(table)),
            _ => {
                let help = "write `connection.schema`, or `connection.schema.table`";
                return Err(Error::invalid(format!("`{from}` is no schema or table"))
                    .with_help(help)
                    .at(from.span));
            }
        };
        let catalog = into.parts.first().and_then(|it| self.catalog_named(it));
        let (namespace, renamed) = match into.parts.as_slice() {
            [_, namespace] if catalog.is_some() => (namespace, None),
            [_, namespace, name] if catalog.is_some() && table.is_some() => (namespace, Some(name)),
            _ => {
                let help =
                    "write `lake.namespace`; a single table may also go to `lake.namespace.table`";
                return Err(Error::invalid(format!("nothing can be mirrored into `{into}`"))
                    .with_help(help)
                    .at(into.span));
            }
        };
        let (connection, database) = self.database(connection).map_err(|it| it.at(from.span))?;
        let read = [&connection, schema].into_iter().chain(table);
        let written = [catalog.as_deref().unwrap_or(LAKE), namespace]
            .into_iter()
            .chain(renamed.or(table).map(String::as_str));
        self.actor()
            .check(Privilege::Select, &Object::table(read))
            .map_err(|it| it.at(from.span))?;
        self.actor()
            .check(Privilege::Create, &Object::table(written))
            .map_err(|it| it.at(into.span))?;
        let bind = || {
            let mut rest = with.options.clone();
            let options: MirrorOptions = options::take(&mut rest)?;
            if options.on_mismatch.is_some()
                && options.verify_every.is_none()
                && options.verify_after_copy != Some(true)
            {
                return Err(Error::invalid(
                    "option `on_mismatch` needs `verify_after_copy` or `verify_every`",
                ));
            }
            let (own, history) = (options::take(&mut rest)?, options::take(&mut rest)?);
            let (name, schema, table) =
                (format!("mirror of {from} in {into}"), schema.clone(), table.cloned());
            let claims = (name.as_str().into(), self.claims.clone());
            let lake = LakeMirror::new(
                &self.catalog(catalog.as_deref().unwrap_or(LAKE))?,
                namespace.clone(),
                renamed.cloned(),
                own,
                history,
                claims,
            )?;
            let selection = Selection { name, schema, table, options: rest, fixed: None };
            let ours = options::joined([
                schema_of::<MirrorOptions>(),
                schema_of::<TableOptions>(),
                schema_of::<HistoryOptions>(),
            ]);
            database.accepts(&selection).map_err(|it| it.among_options(options::keys(&ours)))?;
            let (mirror, on_error) = (Arc::new(lake.clone()), options.on_error);
            Ok(Bound {
                mirroring: Mirroring { connection, database, selection, mirror, on_error },
                lake,
                options,
            })
        };
        bind().map_err(|error| with.blame(error))
    }
}

/// The connections and the mirrors of a pipeline's script, without its queries, whose tables may be
/// gone. A script that is gone has none of its own.
pub(crate) fn declared<'a>(
    freshet: &'a Freshet,
    record: &PipelineRecord,
) -> Result<(Scope<'a>, Vec<Bound>)> {
    let (Script { text, age, .. }, around) = match script_of(freshet, record) {
        Err(_) if freshet.service.is_none() => {
            let working_dir = record.working_dir.clone().into();
            (Script::default(), Surroundings { working_dir, ..freshet.around.clone() })
        }
        found => found?,
    };
    let (mut scope, mut mirrors) =
        (Scope::load(freshet, around, false, &Actor::UNCHECKED)?, Vec::new());
    let mut bind = || {
        parse::script_of(&text, age)?.iter().try_for_each(|located| match &located.statement {
            Statement::CreateConnection(_) => scope.declare(located),
            Statement::Mirror(mirror) => scope.mirror(mirror).map(|it| mirrors.push(it)),
            _ => Ok(()),
        })
    };
    bind().map_err(|it| it.without_span().context(&record.script))?;
    Ok((scope, mirrors))
}
