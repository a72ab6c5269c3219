//! What a pipeline's status says of the databases that it follows. It asks them, so it is also true
//! of a pipeline that is stopped, which is when their logs grow.

use freshet_core::Result;
use freshet_core::database::{Health, Stage};
use freshet_meta::PipelineRecord;
use freshet_state::{Manifest, SavedJournal};
use itertools::Itertools;

use super::last_run;
use crate::Freshet;
use crate::mirror::{declared, table_rows};
use crate::scope::Scope;

/// More tables are only counted.
const MAX_NAMED: usize = 10;

/// By connection. One that can't be asked has only a warning.
fn ask(scope: &Scope, manifest: &Manifest) -> Vec<(String, Health)> {
    let of = |(connection, saved): (&String, &SavedJournal)| {
        let health = scope.database(connection).and_then(|(_, it)| it.health(&saved.place));
        let unknown = |error| Health {
            warnings: vec![format!("{connection}: {error}")],
            ..Health::default()
        };
        (connection.clone(), health.unwrap_or_else(unknown))
    };
    manifest.journals.iter().map(of).collect()
}

pub(super) fn of_journals(freshet: &Freshet, name: &str) -> Vec<(String, Health)> {
    let asked = last_run(freshet, name)
        .and_then(|(record, manifest)| Ok(ask(&declared(freshet, &record)?.0, &manifest)));
    asked.unwrap_or_default()
}

#[derive(Default)]
pub(super) struct Report {
    pub journals: Vec<(String, Health)>,
    /// How many mirrored tables are at each stage.
    pub stages: String,
    pub warnings: Vec<String>,
}

pub(super) fn report(
    freshet: &Freshet,
    record: &PipelineRecord,
    manifest: &Manifest,
) -> Result<Report> {
    let (scope, mirrors) = declared(freshet, record)?;
    let rows = table_rows(freshet, &record.name, &mirrors, manifest)?;
    let aside = rows.iter().filter(|it| it.stage == Stage::SetAside).take(MAX_NAMED);
    let aside = aside.map(|it| {
        format!("{} is set aside: {}", it.source(), it.detail.as_deref().unwrap_or_default())
    });
    let stages = rows.iter().map(|it| it.stage.to_string()).sorted().dedup_with_count();
    let stages = stages.map(|(count, stage)| format!("{count} {stage}")).join(", ");
    Ok(Report { journals: ask(&scope, manifest), stages, warnings: aside.collect() })
}
