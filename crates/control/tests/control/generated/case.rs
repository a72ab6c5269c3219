//! One case: a query, its input in pieces, the runs that read them, and where to compare.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use freshet_core::{Error, Result};
use freshet_engine::Monitor;
use itertools::Itertools;
use parking_lot::Mutex;

use super::bench::{Batch, Bench, Settings, Stream};
use super::dice::Dice;
use super::input::{self, Image, TABLES};
use super::query::Query;
use super::sink::Table;
use super::source::Log;

/// Planning takes longer than running, so this many seeds in a row share a query.
pub const CASES_PER_QUERY: u64 = 10;
/// Every key spills, and every batch fills an exchange.
const TINY_MEMORY: usize = 256;

pub enum Outcome {
    Equal {
        comparisons: usize,
        has_rows: bool,
        is_restored: bool,
        is_tight: bool,
    },
    /// By the batch, for this reason.
    Refused(String),
    Failed(String),
}

#[derive(Debug)]
struct Run {
    /// It stops once it has read so many pieces, each in a tick of its own.
    until: usize,
    /// It finds all its pieces there already, and then the end of the input.
    ends: bool,
    settings: Settings,
}

/// A query, planned in both modes. The outer errors are panics.
pub struct Planned {
    query: Query,
    batch: Result<Result<Batch>>,
    stream: Result<Stream>,
}

fn caught<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|it| Error::panicked(&*it))
}

impl Planned {
    /// `sql` takes the place of the seed's own query.
    pub fn new(bench: &Bench, seed: u64, sql: Option<&str>) -> Self {
        let dice = Dice::new(!(seed / CASES_PER_QUERY));
        let mut query = Query::new(dice.fork());
        query.sql = sql.map_or(query.sql, String::from);
        // Windows on a time that follows no watermark need an input that is known to end.
        let stream = caught(|| match bench.stream(&query.sql, dice.chance(20)) {
            Err(it) if it.to_string().contains("would never close") => {
                bench.stream(&query.sql, true)
            }
            planned => planned,
        });
        Self { batch: caught(|| bench.batch(&query.sql)), stream: stream.flatten(), query }
    }
}

pub struct Case<'a> {
    seed: u64,
    planned: &'a Planned,
    input: BTreeMap<&'static str, Vec<Image>>,
    runs: Vec<Run>,
    /// After how many pieces to compare.
    points: Vec<usize>,
}

impl<'a> Case<'a> {
    pub fn new(seed: u64, planned: &'a Planned) -> Self {
        let (dice, query) = (Dice::new(seed), &planned.query);
        let length = match query.joins {
            0 if dice.chance(3) => 300,
            0 | 1 => dice.pick(&[8, 20, 40]),
            2 => dice.pick(&[8, 16]),
            _ => 8,
        };
        let pieces = 2 + dice.below(6);
        let inner = (1..pieces).collect_vec();
        let mut stops = dice.some(0..=if dice.chance(70) { 2 } else { 0 }, &inner);
        let ends = query.waits || dice.chance(15);
        stops.extend((query.waits && dice.chance(60)).then_some(pieces - dice.below(2)));
        let mut stops = stops.into_iter().sorted().dedup().map(|it| (it, false)).collect_vec();
        stops.push((pieces, ends));
        let (is_tight, mut parallelism) = (dice.chance(20), 0);
        let run = |(until, ends)| {
            let others = [1, 1, 2, 2, 3, 4].into_iter().filter(|it| *it != parallelism);
            parallelism = dice.pick(&others.collect_vec());
            let settings = Settings {
                parallelism,
                memory: if is_tight { dice.pick(&[TINY_MEMORY, 16 << 10]) } else { 256 << 20 },
                checkpoint_interval: Duration::from_secs(if dice.chance(15) { 0 } else { 3600 }),
                block_rows: dice.pick(&[1, 3, 100]).max(length / 30),
            };
            Run { until, ends, settings }
        };
        let runs = stops.into_iter().map(run).collect_vec();
        let seen = runs.iter().rfind(|it| !it.ends && !query.waits).map_or(0, |it| it.until);
        let mut points = dice.some(1..=2, &inner[..seen.min(inner.len())]);
        points.push(pieces);
        points.sort_unstable();
        let is_read = |name| matches!(&planned.batch, Ok(Ok(it)) if it.logs.contains_key(name));
        let tables = TABLES.map(|it| (it, dice.fork())).into_iter().filter(|it| is_read(it.0.0));
        let input =
            tables.map(|((name, kind), dice)| (name, input::log(&dice, kind, length, pieces)));
        Self { seed, planned, input: input.collect(), runs, points }
    }

    pub fn check(&self, bench: &Bench) -> Outcome {
        let outcome = caught(|| self.compare(bench)).flatten();
        outcome.unwrap_or_else(|error| Outcome::Failed(self.report(&error)))
    }

    fn compare(&self, bench: &Bench) -> Result<Outcome> {
        let batch = self.planned.batch.as_ref().map_err(|it| it.clone().context("the batch"))?;
        let answers = batch.as_ref().map_err(Error::clone).and_then(|batch| {
            batch.logs.iter().for_each(|(name, log)| log.fill(self.input[name].clone()));
            self.points.iter().map(|it| batch.answer(*it)).collect::<Result<Vec<_>>>()
        });
        let answers = match answers {
            Ok(answers) => answers,
            Err(error) => return Ok(Outcome::Refused(error.to_string())),
        };
        let found = self.stream(bench, self.planned.stream.as_ref().map_err(Error::clone)?)?;
        for (point, answer) in self.points.iter().zip(&answers) {
            // A plan that reads no table ends at once, with the result that it would always have.
            let (_, found) = found.range(*point..).next().unwrap();
            if found != answer {
                let difference = difference(found, answer);
                return Err(Error::failed(format!("it differs after piece {point}\n{difference}")));
            }
        }
        Ok(Outcome::Equal {
            comparisons: answers.len(),
            has_rows: answers.iter().any(|it| !it.is_empty()),
            is_restored: self.runs.len() > 1,
            is_tight: self.runs[0].settings.memory < 1 << 20,
        })
    }

    /// The stream's result, by how many pieces it had read.
    fn stream(&self, bench: &Bench, stream: &Stream) -> Result<BTreeMap<usize, Table>> {
        stream.logs.iter().for_each(|(name, log)| log.fill(self.input[name].clone()));
        let (pipeline, logs) =
            (bench.pipeline(stream)?, stream.logs.values().cloned().collect_vec());
        let (found, mut shown) = (Arc::new(Mutex::new(BTreeMap::new())), 0);
        for &Run { until, ends, settings } in &self.runs {
            shown = if ends { until } else { until.min(shown + 1) };
            for log in &logs {
                log.configure(settings.block_rows, ends);
                log.show(shown);
            }
            let monitor = Monitor::default();
            let (logs, results, run) = (logs.clone(), found.clone(), monitor.clone());
            let points = self.points.clone();
            let pace = move |table: &Table| {
                if !logs.iter().all(Log::is_read) {
                    return;
                }
                results.lock().extend(points.contains(&shown).then(|| (shown, table.clone())));
                if shown == until {
                    return run.stop();
                }
                shown += 1;
                logs.iter().for_each(|it| it.show(shown));
            };
            let is_paced = !ends && !stream.logs.is_empty();
            pipeline.sink.observe(is_paced.then(|| Box::new(pace) as _));
            bench.run(&pipeline, settings, &monitor)?;
            found.lock().insert(until, pipeline.sink.table());
            shown = until;
        }
        Ok(std::mem::take(&mut found.lock()))
    }

    fn report(&self, error: &Error) -> String {
        let mut text =
            format!("seed {}: {error}\nquery:\n{}\ninput:\n", self.seed, self.planned.query.sql);
        for (name, images) in &self.input {
            for image in images {
                writeln!(text, "  {name}, piece {}: {image}", image.piece + 1).unwrap();
            }
        }
        text + &format!("runs:\n{}\n", self.runs.iter().map(|it| format!("  {it:?}")).join("\n"))
    }
}

fn difference(stream: &Table, batch: &Table) -> String {
    let copies = |table: &Table, row| table.get(row).copied().unwrap_or(0);
    let rows = stream.keys().merge(batch.keys()).dedup();
    let lines = rows.filter(|row| stream.get(*row) != batch.get(*row)).map(|row| {
        let (stream, batch) = (copies(stream, row), copies(batch, row));
        format!("  ({}): {stream} in the stream, {batch} in the batch", row.join(", "))
    });
    { lines }.join("\n")
}
