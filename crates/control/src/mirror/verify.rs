//! `freshet verify`: compares mirrors with their tables at one position, while writes go on.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use freshet_core::batch::assemble;
use freshet_core::database::{Audit, GoesOn, Stage, Subscription};
use freshet_core::journal::Layout;
use freshet_core::{Error, ErrorKind, Result};
use freshet_lake::Mirrored;
use freshet_state::Manifest;
use futures::StreamExt;
use itertools::Itertools;

use super::declared;
use super::digest::{Comparison, InFlight, MAX_IN_FLIGHT, Verdict};
use super::tables::{Row, pick, rows};
use crate::pipeline::last_run;
use crate::{Freshet, Reply};

pub(crate) const EQUAL: &str = "equal";
pub(crate) const DIFFERS: &str = "differs";

crate::rows::rows! {
    pub(crate) struct Verified {
        table: String,
        result: &'static str,
        source_rows: Option<u64>,
        mirror_rows: Option<u64>,
        position: Option<String>,
        detail: Option<String>,
    }
}

pub(super) struct Report<'a> {
    pub row: Row<'a>,
    /// Or why it wasn't compared.
    pub verdict: Result<Verdict, String>,
    position: Option<String>,
}

impl Report<'_> {
    pub fn result(&self) -> &'static str {
        match &self.verdict {
            Ok(verdict) if verdict.differences.is_empty() => EQUAL,
            Ok(_) => DIFFERS,
            Err(_) => "not compared",
        }
    }

    pub fn detail(&self) -> Option<String> {
        match &self.verdict {
            Ok(verdict) => verdict.detail(),
            Err(reason) => Some(reason.clone()),
        }
    }
}

pub(crate) fn run(
    freshet: &Freshet,
    pipeline: &str,
    names: &[String],
    reply: &mut dyn Reply,
) -> Result<()> {
    if freshet.stored_view(pipeline)?.is_some() {
        let message = format!("{pipeline} is a view, which is verified by its `verify_every`");
        return Err(Error::invalid(message)
            .with_help("set that option, and read the outcome in `system.views`"));
    }
    let (record, manifest) = last_run(freshet, pipeline)?;
    let (_, mirrors) = declared(freshet, &record)?;
    let rows = pick(rows(freshet, pipeline, &mirrors, &manifest)?, pipeline, names)?;
    let reports = compare(freshet, pipeline, &manifest, rows, &|| Ok(()))?;
    let row = |it: &Report| Verified {
        table: it.row.mirror.lake.target(&it.row.name).to_string(),
        result: it.result(),
        source_rows: it.verdict.as_ref().ok().map(|it| it.source_rows as u64),
        mirror_rows: it.verdict.as_ref().ok().map(|it| it.mirror_rows as u64),
        position: it.position.clone(),
        detail: it.detail(),
    };
    crate::rows::send(reports.iter().map(row), reply)?;
    let named = |is_it: &dyn Fn(&&Report) -> bool| {
        reports.iter().filter(is_it).map(|it| &it.row.name).join(", ")
    };
    // A table that is at rest on purpose is no failure, unless it was asked for.
    let is_unknown = |it: &&Report| {
        it.verdict.is_err()
            && !(names.is_empty() && matches!(it.row.stage, Stage::Paused | Stage::Dropped))
    };
    match (named(&|it| it.result() == DIFFERS), named(&is_unknown)) {
        (differing, _) if !differing.is_empty() => {
            Err(Error::data(format!("the mirror differs in {differing}"))
                .with_help(format!("`freshet pipeline recopy {pipeline} TABLE` copies one anew")))
        }
        (_, unknown) if !unknown.is_empty() => {
            Err(Error::failed(format!("could not compare {unknown}")))
        }
        _ => Ok(()),
    }
}

/// Compares the tables, and records each verdict. `goes_on` is asked often, and may end it.
pub(super) fn compare<'a>(
    freshet: &Freshet,
    pipeline: &str,
    manifest: &Manifest,
    rows: Vec<Row<'a>>,
    goes_on: GoesOn,
) -> Result<Vec<Report<'a>>> {
    let mut reports = Vec::new();
    let by_connection =
        rows.into_iter().into_group_map_by(|it| it.mirror.mirroring.connection.clone());
    for (connection, rows) in by_connection {
        let mirrors = rows.iter().map(|it| it.mirror).unique_by(|it| it.name()).collect_vec();
        let selections = mirrors.iter().map(|it| it.mirroring.selection.clone()).collect();
        let subscription =
            Subscription { subscriber: manifest.subscriber(pipeline, &connection), selections };
        let mut audit = mirrors[0].mirroring.database.audit(
            &subscription,
            &manifest.journals[&connection].place,
            goes_on,
        )?;
        let mut compared = Vec::new();
        for row in rows {
            match freshet
                .wait(row.mirror.lake.mirrored(&row.name))?
                .filter(|_| row.stage == Stage::Following)
            {
                Some(mirrored) => compared.push((row, mirrored, InFlight::default())),
                None => {
                    let reason = if row.stage == Stage::Following {
                        "its table has no copy".into()
                    } else {
                        format!("it is {}", row.stage)
                    };
                    reports.push(Report { row, verdict: Err(reason), position: None });
                }
            }
        }
        let selection = |row: &Row| {
            mirrors.iter().position(|it| it.name() == row.mirror.name()).unwrap_or_default()
        };
        let tables = compared
            .iter()
            .map(|(row, it, _)| (selection(row), row.name.clone(), it.position))
            .collect_vec();
        audit.catch_up(&tables, &mut |table, layout, change| {
            let (_, mirrored, in_flight) = &mut compared[table];
            let shared = Shared::new(layout, mirrored)?;
            shared
                .key
                .as_ref()
                .map_or(Ok(()), |key| in_flight.take(change, |it| shared.of_source(it), key))?;
            if compared.iter().map(|it| it.2.rows.len()).sum::<usize>() > MAX_IN_FLIGHT {
                return Err(Error::failed(format!(
                    "the mirror is more than {MAX_IN_FLIGHT} rows behind"
                ))
                .with_help("let the pipeline catch up first"));
            }
            Ok(())
        })?;
        for (table, (row, mirrored, in_flight)) in compared.into_iter().enumerate() {
            let keeps_history = row.mirror.lake.history().is_kept();
            let verdict = match judge(
                freshet,
                audit.as_mut(),
                table,
                &mirrored,
                (&in_flight, keeps_history),
                goes_on,
            ) {
                Err(error) if matches!(error.kind(), ErrorKind::Failed | ErrorKind::Data) => {
                    Err(error.to_string())
                }
                other => Ok(other?),
            };
            let report = Report { row, verdict, position: Some(audit.position()) };
            if report.verdict.is_ok() {
                let (Row { mirror, name, copies, .. }, now) = (&report.row, freshet.clock.now());
                freshet.wait(freshet.meta.note_verdict(
                    pipeline,
                    mirror.name(),
                    name,
                    (report.result(), now, *copies),
                ))?;
            }
            reports.push(report);
        }
    }
    reports.sort_by_cached_key(|it| it.row.source());
    Ok(reports)
}

/// The columns that a table and its mirror both have.
struct Shared {
    in_source: Vec<usize>,
    in_mirror: Vec<usize>,
    /// In the mirror's types.
    schema: SchemaRef,
    /// `None` if the mirror is of another table, or lacks the key.
    key: Option<Vec<usize>>,
}

impl Shared {
    fn new(layout: &Layout, mirrored: &Mirrored) -> Result<Self> {
        let own = |(at, id): (usize, &u64)| {
            Some((at, mirrored.ids.iter().position(|it| *it == Some(*id))?))
        };
        let (in_source, in_mirror): (Vec<_>, Vec<_>) =
            layout.ids.iter().enumerate().filter_map(own).unzip();
        let key = layout
            .key
            .iter()
            .map(|key| in_source.iter().position(|it| it == key))
            .collect::<Option<_>>();
        let schema = Arc::new(mirrored.table.schema().project(&in_mirror)?);
        Ok(Self { key: key.filter(|_| !in_source.is_empty()), in_source, in_mirror, schema })
    }

    fn of_source(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let columns = self.in_source.iter().zip(self.schema.fields());
        let columns =
            columns.map(|(at, field)| cast(rows.column(*at), field.data_type())).try_collect()?;
        assemble(&self.schema, columns, rows.num_rows())
    }
}

fn judge(
    freshet: &Freshet,
    audit: &mut dyn Audit,
    table: usize,
    mirrored: &Mirrored,
    (in_flight, keeps_history): (&InFlight, bool),
    goes_on: GoesOn,
) -> Result<Verdict> {
    let shared = Shared::new(&audit.layout(table).map_err(Error::failed)?, mirrored)?;
    let key = shared
        .key
        .as_ref()
        .ok_or_else(|| Error::failed("it was replaced since its last commit"))?;
    let mut source = |visit: &mut dyn FnMut(RecordBatch) -> Result<()>| {
        audit.scan(table, &mut |rows| visit(shared.of_source(&rows)?))
    };
    let mut mirror = |visit: &mut dyn FnMut(RecordBatch) -> Result<()>| {
        let mut rows = freshet.wait(mirrored.table.read_all(&shared.in_mirror))?;
        std::iter::from_fn(|| freshet.wait(rows.next()))
            .try_for_each(|rows| goes_on().and_then(|()| visit(rows?)))
    };
    Comparison {
        noun: "mirror",
        key,
        in_flight,
        keeps_history,
        source: &mut source,
        mirror: &mut mirror,
    }
    .run()
}
