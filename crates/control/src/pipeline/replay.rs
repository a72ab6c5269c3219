//! Sends rejects through a pipeline again, as they are or mended, once.
//!
//! A record is known by its source and position. It may be replayed as often as it has been rejected:
//! so once, and once more if that too was rejected.

use std::collections::HashMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use freshet_core::source::Record;
use freshet_core::time::{Micros, display};
use freshet_core::{Error, Result};
use freshet_meta::{Replay, Savepoint};
use freshet_sql::command::Body;
use freshet_sql::parse::{self, Statement, literal};
use freshet_state::Manifest;
use itertools::Itertools;
use uuid::Uuid;

use super::{Pipeline, records};
use crate::Reply;
use crate::batch::Batch;
use crate::target::REJECTS;

const MAX_RECORDS: usize = 100_000;
const MAX_BYTES: usize = 64 << 20;

/// Each record's source, position and payload.
type Mended = Vec<[String; 3]>;

/// The rows of a query, whose columns have these names.
fn texts<const N: usize>(batch: &Batch, sql: &str, names: [&str; N]) -> Result<Vec<[String; N]>> {
    let statements = parse::script(sql)?;
    let [parse::Located { statement: Statement::Query(query), .. }] = statements.as_slice() else {
        return Err(Error::invalid("the records to replay are given by one query"));
    };
    let (mut all, mut bytes) = (Vec::new(), 0);
    let mut take = |rows: RecordBatch| {
        let column = |name: &&str| {
            let lacking =
                || Error::invalid(format!("the query must give the columns {}", names.join(", ")));
            Ok(cast(rows.column_by_name(name).ok_or_else(lacking)?, &DataType::Utf8)?)
        };
        let columns = names.iter().map(column).collect::<Result<Vec<_>>>()?;
        if columns.iter().any(|it| it.null_count() > 0) {
            return Err(Error::invalid(format!("none of {} may be NULL", names.join(", "))));
        }
        for row in 0..rows.num_rows() {
            let cells: [String; N] =
                std::array::from_fn(|at| columns[at].as_string::<i32>().value(row).into());
            bytes += cells.iter().map(String::len).sum::<usize>();
            all.push(cells);
        }
        if all.len() > MAX_RECORDS || bytes > MAX_BYTES {
            return Err(Error::invalid(format!(
                "a replay takes up to {MAX_RECORDS} records, and 64 MiB"
            ))
            .with_help("choose fewer with a query"));
        }
        Ok(())
    };
    batch.glance(batch.freshet.planner.query(query, &batch.scope)?, |mut answer| {
        answer.try_for_each(|it| take(it?))
    })?;
    Ok(all)
}

pub(crate) fn mended(batch: &Batch, query: Option<&Body>) -> Result<Option<Mended>> {
    let run = |it: &Body| {
        texts(batch, &it.text, ["source", "position", "payload"]).map_err(|error| it.locate(error))
    };
    query.map(run).transpose()
}

impl Pipeline<'_> {
    /// Notes records for the next run to read; by default, all that it has rejected. Only while it
    /// is at rest.
    pub fn replay(
        &self,
        name: &str,
        mended: Option<Mended>,
        batch: &Batch,
        reply: &mut dyn Reply,
    ) -> Result<()> {
        let (freshet, (_, checkpoints, _lock)) =
            (self.freshet, records::find_at_rest(self.freshet, name)?);
        // That lands the rejects which its last checkpoint still owes.
        let manifest =
            self.take_over(&self.claim_in(name, checkpoints), freshet_meta::Start::Resume, false)?;
        self.forget_replays(name, &manifest)?;
        // For each record: how often it may yet go through, whether it may be partly written, and its payload.
        let mut left: HashMap<_, (i64, bool, String)> = HashMap::new();
        for [source, position, times, failed_at, payload] in
            self.rejects(name, &manifest, mended.as_ref(), batch)?
        {
            let is_partial = failed_at.parse::<Micros>().is_ok_and(|at| {
                manifest.forked_until.get(&source).is_some_and(|until| at <= *until)
            });
            left.insert(
                (source, position),
                (times.parse().map_err(Error::internal)?, is_partial, payload),
            );
        }
        for (source, position, _) in
            self.stored_replays(name, &manifest)?.into_iter().flat_map(|it| it.records)
        {
            left.entry((source, position)).and_modify(|it| it.0 -= 1);
        }
        let all = || {
            left.iter()
                .map(|(key, it)| [key.0.clone(), key.1.clone(), it.2.clone()])
                .sorted()
                .collect()
        };
        let (mut records, mut repeated, mut partial) = (Vec::new(), 0, 0);
        for [source, position, payload] in mended.unwrap_or_else(all) {
            let Some((times, is_partial, _)) = left.get_mut(&(source.clone(), position.clone()))
            else {
                return Err(Error::invalid(format!(
                    "{name} has no reject of {source} at {position} that can be replayed"
                )));
            };
            match std::mem::take(times) {
                ..=0 => repeated += 1,
                _ if *is_partial => partial += 1,
                _ => records.push((source, position, payload)),
            }
        }
        let (id, created_at) = (Uuid::new_v4(), freshet.clock.now());
        let replay =
            Replay { pipeline: name.into(), id, lives: vec![manifest.uuid], records, created_at };
        for own in for_engine(&replay) {
            self.plan.check_replay(&own).map_err(|it| it.context(&own.source))?;
        }
        if !replay.records.is_empty() {
            freshet.put(&replay)?;
        }
        let count = replay.records.len();
        let mut told = format!(
            "{count} record{} will go through {name} again",
            if count == 1 { "" } else { "s" }
        );
        told.extend((repeated > 0).then(|| format!("; {repeated} had been replayed before")));
        told.extend((partial > 0).then(|| {
            format!("; {partial} were left out, since parts of them may have been written")
        }));
        tracing::info!(pipeline = name, "{told}");
        reply.notice(&told);
        Ok(())
    }

    /// Notes the sources of which a record may reach a target, and yet fail on an expression.
    pub(super) fn note_forks(&self, manifest: &mut Manifest) {
        let (stored, now) = (self.scope.uses().relations, self.freshet.clock.now());
        let texts = self.script.assumes.iter().chain(&stored).map(|it| &it.sql);
        let splits =
            texts.chain([&self.script.text]).any(|it| it.to_lowercase().contains("unnest"));
        manifest.forked_until.values_mut().for_each(|until| *until = now.min(*until));
        let forked = self.plan.ways().filter(|(_, ways)| splits || *ways > 1);
        manifest.forked_until.extend(forked.map(|(source, _)| (source.into(), Micros::MAX)));
    }

    /// Deletes the replays that no life which is kept would read.
    fn forget_replays(&self, name: &str, manifest: &Manifest) -> Result<()> {
        let (freshet, key) = (self.freshet, [name.into()]);
        let kept = freshet.all::<Savepoint>(&key)?.into_iter().map(|it| it.life);
        let kept = Vec::from_iter(kept.chain([manifest.uuid]));
        let all = freshet.all::<Replay>(&key)?.into_iter();
        all.filter(|it| !it.lives.iter().any(|it| kept.contains(it))).try_for_each(|it| {
            freshet.wait(freshet.meta.delete::<Replay>(&[name.into(), it.id.to_string().into()]))
        })
    }

    /// For each record: how often it was rejected, when an expression first failed on it, if one did,
    /// and its last payload.
    fn rejects(
        &self,
        name: &str,
        manifest: &Manifest,
        only: Option<&Mended>,
        batch: &Batch,
    ) -> Result<Vec<[String; 5]>> {
        if manifest.sinks.get(REJECTS).is_none_or(|it| it.stamp.is_none()) {
            return Ok(Vec::new());
        }
        let since = literal(&display(manifest.reset_at.unwrap_or(0)));
        let chosen =
            only.map(|all| all.iter().map(|it| literal(&it[1])).chain(["''".into()]).join(", "));
        let chosen = chosen.map(|it| format!("AND position IN ({it})")).unwrap_or_default();
        let sql = format!(
            "SELECT source, position, count(*) AS times,
                    coalesce(min(rejected_at::BIGINT) FILTER (WHERE reason = 'expression')::TEXT, '') AS failed_at,
                    last_value(payload ORDER BY rejected_at) AS payload
             FROM {REJECTS}
             WHERE pipeline = {} AND reason IN ('decode', 'expression', 'future') AND rejected_at >= {since}
               AND source IS NOT NULL AND position IS NOT NULL {chosen}
             GROUP BY source, position",
            literal(name),
        );
        texts(batch, &sql, ["source", "position", "times", "failed_at", "payload"])
            .map_err(Error::without_span)
    }

    fn stored_replays(&self, name: &str, manifest: &Manifest) -> Result<Vec<Replay>> {
        let mut all = self.freshet.all::<Replay>(&[name.into()])?;
        all.retain(|it| it.lives.contains(&manifest.uuid));
        Ok(all)
    }

    pub(super) fn replays(
        &self,
        name: &str,
        manifest: &Manifest,
    ) -> Result<Vec<freshet_engine::Replay>> {
        Ok(self.stored_replays(name, manifest)?.iter().flat_map(for_engine).collect())
    }
}

/// One for each source.
fn for_engine(replay: &Replay) -> Vec<freshet_engine::Replay> {
    let records = replay.records.iter().cloned();
    let by_source = records
        .map(|(source, position, payload)| (source, Record { position, payload }))
        .into_group_map();
    let own = |(source, records): (_, Vec<_>)| freshet_engine::Replay {
        id: replay.id.to_string(),
        source,
        records: records.into(),
    };
    by_source.into_iter().map(own).collect()
}
