//! A pipeline's mirrored tables, one by one: where each stands, and pausing, resuming and copying it.
//!
//! What is asked for is stored, and the pipeline looks there. So it also holds for one that is stopped.

use freshet_core::database::Stage;
use freshet_core::{Error, Result, did_you_mean};
use freshet_lake::LakeMirror;
use freshet_meta::{Request, TableRecord};
use freshet_sql::command::Steering;
use freshet_state::Manifest;
use itertools::Itertools;

use super::{Bound, declared};
use crate::Freshet;
use crate::pipeline::last_run;
use crate::rows::At;

crate::rows::rows! {
    pub(crate) struct MirroredTable {
        source: String,
        table: String,
        state: String,
        detail: Option<String>,
        copies: u64,
        verified: Option<String>,
        verified_at: Option<At>,
    }
}

/// A table, as of a checkpoint.
pub(crate) struct Row<'a> {
    pub mirror: &'a Bound,
    /// Its name in the database.
    pub name: String,
    pub stage: Stage,
    pub detail: Option<String>,
    pub copies: u64,
    pub record: TableRecord,
}

impl Row<'_> {
    pub fn source(&self) -> String {
        let mirroring = &self.mirror.mirroring;
        format!("{}.{}.{}", mirroring.connection, mirroring.selection.schema, self.name)
    }

    fn is_called(&self, name: &str) -> bool {
        let is_end_of = |full: &str| {
            full.strip_suffix(name).is_some_and(|it| it.is_empty() || it.ends_with('.'))
        };
        is_end_of(&self.source()) || self.mirror.lake.target(&self.name).to_string() == name
    }
}

pub(crate) fn rows<'a>(
    freshet: &Freshet,
    pipeline: &str,
    mirrors: &'a [Bound],
    manifest: &Manifest,
) -> Result<Vec<Row<'a>>> {
    let (records, mut rows) = (freshet.wait(freshet.meta.tables(pipeline))?, Vec::new());
    for mirror in mirrors {
        let Some(saved) = manifest.journals.get(&mirror.mirroring.connection) else { continue };
        let problems = manifest.mirrors.get(mirror.name()).map(LakeMirror::problems).transpose()?;
        let standings = mirror.mirroring.database.standings(&saved.place)?.into_iter();
        for it in standings
            .filter(|it| it.selection == mirror.name())
            .sorted_by(|a, b| a.table.cmp(&b.table))
        {
            let problem = problems.iter().flatten().find(|own| own.0 == it.table);
            let (stage, detail) = match problem {
                Some((_, cause)) if it.stage == Stage::Following => {
                    (Stage::SetAside, Some(cause.clone()))
                }
                _ => (it.stage, it.detail),
            };
            let record =
                records.iter().find(|own| own.mirror == it.selection && own.name == it.table);
            let record = record.cloned().unwrap_or_default();
            rows.push(Row { mirror, name: it.table, stage, detail, copies: it.copies, record });
        }
    }
    Ok(rows)
}

/// Those that `names` mean; without any, all.
pub(super) fn pick<'a>(
    rows: Vec<Row<'a>>,
    pipeline: &str,
    names: &[String],
) -> Result<Vec<Row<'a>>> {
    if rows.is_empty() {
        return Err(Error::invalid(format!("{pipeline} has mirrored no table yet")));
    }
    if let Some(name) = names.iter().find(|name| !rows.iter().any(|it| it.is_called(name))) {
        return Err(Error::invalid(format!(
            "{pipeline} mirrors no table {name}, as of its last checkpoint"
        ))
        .or_help(did_you_mean(name, rows.iter().map(|it| &it.name))));
    }
    Ok(rows
        .into_iter()
        .filter(|row| names.is_empty() || names.iter().any(|it| row.is_called(it)))
        .collect())
}

pub(crate) fn tables(freshet: &Freshet, pipeline: &str) -> Result<Vec<MirroredTable>> {
    let (record, manifest) = last_run(freshet, pipeline)?;
    let (_, mirrors) = declared(freshet, &record)?;
    let rows = rows(freshet, pipeline, &mirrors, &manifest)?;
    let table = |it: Row| MirroredTable {
        source: it.source(),
        table: it.mirror.lake.target(&it.name).to_string(),
        state: it.stage.to_string(),
        detail: it.detail,
        copies: it.copies,
        verified: it.record.verdict,
        verified_at: it.record.verified_at.map(At),
    };
    Ok(rows.into_iter().map(table).collect())
}

pub(crate) fn steer(
    freshet: &Freshet,
    pipeline: &str,
    names: &[String],
    how: Steering,
) -> Result<()> {
    let (record, manifest) = last_run(freshet, pipeline)?;
    let (_, mirrors) = declared(freshet, &record)?;
    let request = match how {
        Steering::Pause => Request::Pause(true),
        Steering::Resume => Request::Pause(false),
        Steering::Recopy => Request::Copy,
    };
    let rows = pick(rows(freshet, pipeline, &mirrors, &manifest)?, pipeline, names)?;
    rows.iter().try_for_each(|it| {
        freshet.wait(freshet.meta.ask(pipeline, it.mirror.name(), &it.name, request))
    })
}
