//! What a pipeline's status says of the databases that it follows. It asks them, so it is also true
//! of a pipeline that is stopped, which is when their logs grow.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, StringArray};
use freshet_core::Result;
use freshet_core::database::{Health, Stage};
use freshet_meta::PipelineRecord;
use freshet_state::Manifest;
use itertools::Itertools;

use crate::Freshet;
use crate::mirror::{declared, table_rows};

/// More tables are only counted.
const MAX_NAMED: usize = 10;

/// Columns of one row, which are NULL for a pipeline that follows none.
pub(super) fn columns(
    freshet: &Freshet,
    record: &PipelineRecord,
    manifest: Option<&Manifest>,
) -> Vec<(&'static str, ArrayRef)> {
    let (mut all, mut tables, mut warnings) = (Vec::new(), None, Vec::new());
    if let Some(manifest) = manifest.filter(|it| !it.subscribers(&record.name).is_empty()) {
        let asked = ask(freshet, record, manifest, &mut all, &mut warnings);
        tables = asked.map_err(|error| warnings.push(error.to_string())).ok();
    }
    warnings.extend(all.iter().flat_map(|it: &Health| it.warnings.clone()));
    let text = |it: String| -> ArrayRef {
        Arc::new(StringArray::from(vec![Some(it).filter(|it| !it.is_empty())]))
    };
    let most = |get: fn(&Health) -> Option<u64>| -> ArrayRef {
        Arc::new(Int64Array::from(vec![all.iter().filter_map(get).max().map(|it| it as i64)]))
    };
    let seconds = all.iter().filter_map(|it| it.lag_seconds).reduce(f64::max);
    vec![
        ("mirrored", text(tables.unwrap_or_default())),
        ("slot", text(all.iter().map(|it| &it.slot).join(", "))),
        ("lag_bytes", most(|it| it.lag_bytes)),
        ("lag_seconds", Arc::new(Float64Array::from(vec![seconds]))),
        ("retained_wal_bytes", most(|it| it.retained_bytes)),
        ("warning", text(warnings.join("; "))),
    ]
}

/// Gives how many tables are at each stage.
fn ask(
    freshet: &Freshet,
    record: &PipelineRecord,
    manifest: &Manifest,
    all: &mut Vec<Health>,
    warnings: &mut Vec<String>,
) -> Result<String> {
    let (scope, mirrors) = declared(freshet, record)?;
    let rows = table_rows(freshet, &record.name, &mirrors, manifest)?;
    let aside = rows.iter().filter(|it| it.stage == Stage::SetAside).take(MAX_NAMED);
    warnings.extend(aside.map(|it| {
        format!("{} is set aside: {}", it.source(), it.detail.as_deref().unwrap_or_default())
    }));
    for (connection, saved) in &manifest.journals {
        match scope.database(connection).and_then(|(_, it)| it.health(&saved.place)) {
            Ok(health) => all.push(health),
            Err(error) => warnings.push(format!("{connection}: {error}")),
        }
    }
    let stages = rows.iter().map(|it| it.stage.to_string()).sorted().dedup_with_count();
    Ok(stages.map(|(count, stage)| format!("{count} {stage}")).join(", "))
}
