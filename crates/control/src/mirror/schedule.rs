//! The comparisons that a pipeline makes of its own accord, beside its run.

use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::time::Duration;

use freshet_core::database::{GoesOn, Stage};
use freshet_core::time::{Micros, micros};
use freshet_core::{Error, ErrorKind, Result};
use freshet_engine::Monitor;
use freshet_meta::Request;
use freshet_state::Checkpoints;

use super::digest::Verdict;
use super::tables::{Row, rows};
use super::verify::{DIFFERS, compare};
use super::{Bound, OnMismatch};
use crate::Freshet;

const GLANCE: Duration = Duration::from_secs(1);
/// After a comparison that could not be made.
const SECOND_THOUGHT: Duration = Duration::from_secs(15);

pub(crate) struct Schedule<'a> {
    pub freshet: &'a Freshet,
    pub pipeline: &'a str,
    pub mirrors: &'a [Bound],
    pub checkpoints: &'a Checkpoints,
    /// A table that was never compared is first due an interval after this.
    pub started: Micros,
}

impl Schedule<'_> {
    pub fn is_empty(&self) -> bool {
        self.mirrors.iter().all(|it| {
            it.options.verify_every.is_none() && it.options.verify_after_copy != Some(true)
        })
    }

    /// Goes on until the sender of `ended` is dropped.
    pub fn keep(&self, ended: &Receiver<()>, monitor: &Monitor) {
        let goes_on = || match ended.try_recv() {
            Err(TryRecvError::Disconnected) => {
                Err(Error::new(ErrorKind::Closed, "the run has ended"))
            }
            _ => Ok(()),
        };
        let mut pause = GLANCE;
        while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            pause = GLANCE;
            match self.compare_due(&goes_on) {
                Ok(Outcome::Mismatch(error)) => return monitor.fail(error),
                Ok(Outcome::Done | Outcome::WantsCopies) => {}
                Ok(Outcome::Incomplete) => pause = SECOND_THOUGHT,
                Err(error) if error.kind() == ErrorKind::Closed => {}
                Err(error) => {
                    tracing::warn!(pipeline = self.pipeline, %error, "could not verify");
                    pause = SECOND_THOUGHT;
                }
            }
        }
    }

    /// For a run that has caught up. True if it must go on, for copies that were asked for.
    pub fn finish(&self) -> Result<bool> {
        match self.compare_due(&|| Ok(()))? {
            Outcome::Mismatch(error) => Err(error),
            outcome => Ok(matches!(outcome, Outcome::WantsCopies)),
        }
    }

    fn is_due(&self, Row { mirror, stage, copies, record, .. }: &Row) -> bool {
        let is_new = mirror.options.verify_after_copy == Some(true)
            && record.verified_copies != Some(*copies);
        let waited = self.freshet.clock.now() - record.verified_at.unwrap_or(self.started);
        // A difference that fails the run does so again, until it is mended.
        let is_open = record.verdict.as_deref() == Some(DIFFERS)
            && mirror.options.on_mismatch == Some(OnMismatch::Fail);
        let is_time = mirror.options.verify_every.is_some_and(|it| waited >= micros(it.0));
        *stage == Stage::Following && (is_new || is_open || is_time)
    }

    fn compare_due(&self, goes_on: GoesOn) -> Result<Outcome> {
        let (freshet, pipeline) = (self.freshet, self.pipeline);
        let manifest = freshet.wait(self.checkpoints.latest())?.unwrap_or_default();
        let mut due = rows(freshet, pipeline, self.mirrors, &manifest)?;
        due.retain(|it| self.is_due(it));
        // The checkpoint that ends a copy comes a moment before its commit.
        for row in &due {
            if !freshet.wait(row.mirror.lake.has_taken(
                pipeline,
                &manifest.mirrors[row.mirror.name()],
                &row.name,
            ))? {
                return Ok(Outcome::Done);
            }
        }
        let mut outcome = Outcome::Done;
        for report in compare(freshet, pipeline, &manifest, due, goes_on)? {
            let (Row { mirror, name, .. }, extent) =
                (&report.row, report.verdict.as_ref().map(Verdict::extent).unwrap_or_default());
            let message = format!(
                "{} differs from {} in {extent}, which `freshet verify {pipeline}` names",
                mirror.lake.target(name),
                report.row.source()
            );
            match (report.result(), mirror.options.on_mismatch.unwrap_or_default()) {
                (DIFFERS, OnMismatch::Warn) => tracing::warn!("{message}"),
                (DIFFERS, OnMismatch::Copy) => {
                    tracing::warn!("{message}");
                    freshet.wait(freshet.meta.ask(pipeline, mirror.name(), name, Request::Copy))?;
                    outcome = Outcome::WantsCopies;
                }
                (DIFFERS, OnMismatch::Fail) => {
                    let help =
                        format!("`freshet pipeline recopy {pipeline} {name}` copies it anew");
                    return Ok(Outcome::Mismatch(Error::data(message).with_help(help)));
                }
                _ if report.verdict.is_ok() => tracing::info!(table = name, "verified"),
                _ if matches!(outcome, Outcome::Done) => outcome = Outcome::Incomplete,
                _ => {}
            }
        }
        Ok(outcome)
    }
}

enum Outcome {
    Done,
    Incomplete,
    WantsCopies,
    Mismatch(Error),
}
