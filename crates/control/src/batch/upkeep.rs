//! `OPTIMIZE`, `VACUUM` and `REGISTER`.

use arrow::datatypes::SchemaRef;
use freshet_core::{Error, Result, options};
use freshet_lake::{Extent, Found, LAKE, Swept, VacuumOptions};
use freshet_sql::parse::{Upkeep, Word};

use super::Batch;
use crate::Reply;
use crate::maintenance::{Chore, MaintenanceRow};
use crate::rows::{Row, rows, send};
use crate::target::writable;

rows! {
    /// One thing that a `VACUUM` would take away.
    struct Doomed {
        /// `reference`, `snapshot`, `expired file` or `orphan`.
        kind: &'static str,
        name: String,
        bytes: Option<u64>,
    }

    struct Registered {
        table_name: String,
        metadata_location: Option<String>,
        error: Option<String>,
    }
}

pub(super) fn columns(upkeep: &Upkeep) -> SchemaRef {
    match upkeep {
        Upkeep::Vacuum { is_dry_run: true, .. } => Doomed::schema(),
        Upkeep::Optimize { .. } | Upkeep::Vacuum { .. } => MaintenanceRow::schema(),
        Upkeep::Register { .. } | Upkeep::RegisterAll { .. } => Registered::schema(),
    }
}

impl Batch<'_> {
    pub(super) fn upkeep(&mut self, upkeep: &Upkeep, reply: &mut dyn Reply) -> Result<()> {
        let (freshet, scope) = (self.freshet, &self.scope);
        match upkeep {
            Upkeep::Optimize { table, is_full } => {
                let (found, (lake, _)) =
                    (scope.to_change(table, "OPTIMIZE of")?, scope.lake_of(table)?);
                let extent = if *is_full { Extent::All } else { Extent::Untidy };
                let chore = Chore { freshet, lake: &lake, table: &found, is_automatic: false };
                send([chore.optimize(extent, u64::MAX, &self.resources())?], reply)
            }
            Upkeep::Vacuum { table, with, is_dry_run } => {
                scope.only_in_lake(table, "VACUUM of")?;
                let (found, (lake, name)) = (scope.lake_table(table)?, scope.lake_of(table)?);
                let options: VacuumOptions =
                    options::parse(&with.options).map_err(|it| with.blame(it))?;
                options.check().map_err(|it| with.blame(it))?;
                if *is_dry_run {
                    let swept = freshet.wait(lake.vacuum(&name, &options, true))?;
                    swept.notice.iter().for_each(|it| reply.notice(it));
                    return send(doomed(swept), reply);
                }
                let (run, notice) =
                    Chore { freshet, lake: &lake, table: &found, is_automatic: false }
                        .vacuum(&options)?;
                notice.iter().for_each(|it| reply.notice(it));
                send([run], reply)
            }
            Upkeep::Register { table, location } => {
                scope.only_in_lake(table, "registering")?;
                let (lake, name) = scope.lake_of(table)?;
                let table_name = writable(&name, table)?;
                let file = freshet.wait(lake.register(&name, &self.absolute(location)))?;
                send([Registered { table_name, metadata_location: Some(file), error: None }], reply)
            }
            Upkeep::RegisterAll { warehouse, catalog } => {
                send(self.register_all(warehouse.as_deref(), catalog.as_ref())?, reply)
            }
        }
    }

    fn register_all(
        &self,
        warehouse: Option<&str>,
        catalog: Option<&Word>,
    ) -> Result<Vec<Registered>> {
        let (freshet, lake) =
            (self.freshet, self.scope.catalog(catalog.map_or(LAKE, |it| &it.text))?);
        let unknown = || {
            Error::invalid("only the catalog knows its warehouse")
                .with_help("add `FROM 'location'`")
        };
        let warehouse = self.absolute(warehouse.or(lake.warehouse()).ok_or_else(unknown)?);
        let register = |Found { name, metadata }| {
            let file = metadata.and_then(|it| freshet.wait(lake.adopt(&name, it)));
            Registered {
                table_name: name.to_string(),
                error: file.as_ref().err().map(Error::to_string),
                metadata_location: file.ok(),
            }
        };
        Ok(freshet.wait(lake.discover(&warehouse))?.into_iter().map(register).collect())
    }

    fn absolute(&self, location: &str) -> String {
        match location.contains("://") {
            true => location.into(),
            false => self.scope.around.working_dir.join(location).display().to_string(),
        }
    }
}

fn doomed(Swept { refs, snapshots, files, orphans, .. }: Swept) -> impl Iterator<Item = Doomed> {
    let of = |kind| move |name| Doomed { kind, name, bytes: None };
    let snapshots = snapshots.into_iter().map(|it| it.to_string()).map(of("snapshot"));
    let orphans = orphans.into_iter().map(|(name, bytes)| Doomed {
        kind: "orphan",
        name,
        bytes: Some(bytes),
    });
    refs.into_iter()
        .map(of("reference"))
        .chain(snapshots)
        .chain(files.into_iter().map(of("expired file")))
        .chain(orphans)
}
