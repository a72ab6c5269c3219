//! Packs one worker's rows.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use arrow::array::RecordBatch;
use bytes::Bytes;
use freshet_core::sink::{Prepared, SinkWriter};
use freshet_core::source::{BadRecord, Record};
use freshet_core::time::{Micros, micros};
use freshet_core::{Error, Result};
use freshet_log::{Records, RecordsBuilder};
use freshet_streams::Push;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::courier::{Courier, Parcel};
use super::delivery::{Sender, batch_length};
use super::ledger::Work;
use super::{Composer, Limits};

/// The least and the most. No batch spans two parcels, so a target that wants large ones gets larger parcels.
const PARCEL_BYTES: (usize, usize) = (4 << 20, 16 << 20);
/// How often rows that wait for their last parcel to be sent look whether it has been.
const POLL: Micros = 10_000;

pub struct Packer {
    composer: Box<dyn Composer>,
    letters: RecordsBuilder,
    count: i64,
    room: usize,
}

impl Packer {
    pub fn new(composer: Box<dyn Composer>, limits: Limits) -> Self {
        let room = (limits.bytes / 2).clamp(PARCEL_BYTES.0, PARCEL_BYTES.1);
        Self { composer, letters: RecordsBuilder::default(), count: 0, room }
    }

    /// Packs what its composer makes. True if a parcel is full.
    pub fn add(
        &mut self,
        compose: impl FnOnce(&mut dyn Composer, Push) -> Result<()>,
    ) -> Result<bool> {
        compose(self.composer.as_mut(), &mut |key: Option<&[u8]>, value: Option<&[u8]>| {
            self.letters.push(self.count, 0, key, value, &[]);
            self.count += 1;
            Ok(())
        })?;
        Ok(self.letters.size() >= self.room)
    }

    fn take(&mut self) -> Option<Bytes> {
        (std::mem::take(&mut self.count) > 0)
            .then(|| std::mem::take(&mut self.letters).finish().into())
    }
}

pub struct PipelineWriter {
    pub packer: Packer,
    pub courier: Arc<Courier>,
    /// The courier works for as long as any writer lives.
    pub _task: Arc<AbortOnDropHandle<()>>,
    pub runtime: Handle,
    pub target: String,
    pub at_once: bool,
    pub limits: Limits,
    pub since: Since,
}

/// What a writer has done since its last checkpoint.
#[derive(Default)]
pub struct Since {
    /// Those that are only in memory.
    held: Vec<Arc<Parcel>>,
    work: Work,
    last: Option<Arc<Parcel>>,
    /// When the letters in the making are due, if they are sent at once.
    due: Option<Micros>,
    is_due: bool,
}

impl PipelineWriter {
    fn pack(&mut self) -> Result<()> {
        self.since.due = None;
        let Some(letters) = self.packer.take() else { return Ok(()) };
        let (parcel, is_too_much) = self.courier.take(letters, self.at_once);
        self.since.held.retain(|it| !it.is_sent.load(SeqCst));
        if !is_too_much {
            self.since.held.push(parcel.clone());
        } else if self.runtime.block_on(self.courier.store(&parcel))? {
            self.courier.forget(&parcel);
            self.since.work.parcels.push((parcel.name.clone(), parcel.bytes));
        }
        self.since.last = Some(parcel);
        Ok(())
    }
}

impl SinkWriter for PipelineWriter {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.change(rows, &vec![1; rows.num_rows()])
    }

    fn change(&mut self, rows: &RecordBatch, weights: &[i64]) -> Result<()> {
        self.since.due.get_or_insert(Micros::MAX);
        if self.packer.add(|it, push| it.compose(rows, weights, push))? {
            self.pack()
        } else {
            Ok(())
        }
    }

    /// While a parcel of its own is under way, rows gather for the next, so a slow target gets large batches.
    fn keep_time(&mut self, now: Micros, _: bool) -> Option<Micros> {
        if !self.at_once {
            return self.courier.wants_commit().then_some(now);
        }
        let due = self.since.due.as_mut()?;
        *due = (now + micros(self.limits.linger)).min(*due);
        self.since.is_due =
            *due <= now && self.since.last.as_ref().is_none_or(|it| it.is_sent.load(SeqCst));
        (!self.since.is_due).then_some((now + POLL).max(*due))
    }

    fn end_tick(&mut self) -> Result<()> {
        if self.packer.add(|it, push| it.finish(push))? | std::mem::take(&mut self.since.is_due) {
            self.pack()
        } else {
            Ok(())
        }
    }

    fn refused(&mut self) -> Vec<BadRecord> {
        let (names, refusals): (Vec<_>, Vec<_>) = self.courier.take_refused().into_iter().unzip();
        self.since.work.reported.extend(names);
        let all = refusals.into_iter().flatten();
        all.map(|it| BadRecord {
            record: Record { position: self.target.clone(), payload: it.payload() },
            error: it.error,
        })
        .collect()
    }

    fn prepare(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        self.packer.add(|it, push| it.commit(push))?;
        self.pack()?;
        let (mut held, mut work) =
            (std::mem::take(&mut self.since.held), std::mem::take(&mut self.since.work));
        held.retain(|it| !it.is_sent.load(SeqCst));
        let (is_any, courier) =
            (held.len() + work.parcels.len() + work.reported.len() > 0, self.courier.clone());
        let store = async move {
            for parcel in held {
                if courier.store(&parcel).await? {
                    work.parcels.push((parcel.name.clone(), parcel.bytes));
                }
            }
            serde_json::to_value(work).map(Prepared).map_err(Error::internal)
        };
        Ok(is_any.then(|| store.boxed()))
    }
}

/// A statement sends as it goes, and fails at the first letter that is refused.
pub struct StatementWriter {
    pub packer: Packer,
    pub sender: Sender,
    pub runtime: Handle,
    pub limits: Limits,
    pub parcels: u64,
    pub cancelled: BoxFuture<'static, Error>,
}

impl StatementWriter {
    fn send(&mut self) -> Result<()> {
        self.parcels += 1;
        let name = format!("{:012}-{}", self.parcels, uuid::Uuid::new_v4().simple());
        let records = Records::packed(self.packer.take().unwrap_or_default());
        let mut letters = &records.iter().collect::<Result<Vec<_>, _>>()?[..];
        while let Some(batch) = letters.split_off(..batch_length(letters, self.limits)) {
            let (sent, cancelled) = (self.sender.send(&name, batch), &mut self.cancelled);
            let refusals = self.runtime.block_on(async {
                tokio::select! {
                    biased;
                    error = cancelled => Err(error),
                    refusals = sent => refusals,
                }
            })?;
            if let Some(refusal) = refusals.first() {
                return Err(Error::data(format!(
                    "the row {:.200} is refused: {}",
                    refusal.payload(),
                    refusal.error
                )));
            }
        }
        Ok(())
    }
}

impl SinkWriter for StatementWriter {
    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        if self.packer.add(|it, push| it.compose(rows, &vec![1; rows.num_rows()], push))? {
            self.send()
        } else {
            Ok(())
        }
    }

    fn give_up_at(&mut self, cancelled: BoxFuture<'static, Error>) {
        self.cancelled = cancelled;
    }

    fn prepare(&mut self) -> Result<Option<BoxFuture<'static, Result<Prepared>>>> {
        self.send().map(|()| None)
    }
}
