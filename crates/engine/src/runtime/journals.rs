//! Reads the journals, on the first worker, and gives their events to mirrors and operators.
//!
//! A transaction may span ticks. When a checkpoint is due, each journal is read only as far as its
//! next place, and the checkpoint is taken once all are at one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use freshet_core::Result;
use freshet_core::database::{Follow, Subscription};
use freshet_core::journal::{Change, Event, Journal, Op, Passage, Place};
use freshet_core::mirror::MirrorWriter;
use parking_lot::Mutex;
use serde_json::Value;

use super::Job;
use super::nodes::Nodes;
use super::shared::Shared;
use crate::checkpoint::Handover;
use crate::operators::current_rows::Reading;
use crate::plan::{Consumer, JournalPlan, Port};

pub(super) struct SharedJournal {
    pub connection: String,
    pub journal: Arc<dyn Journal>,
    /// The last one that it gave.
    pub place: Mutex<Option<Arc<dyn Place>>>,
    is_at_place: AtomicBool,
    has_ended: AtomicBool,
}

impl SharedJournal {
    pub fn is_at_place(&self) -> bool {
        self.is_at_place.load(SeqCst)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn has_more(&self, wants_place: bool) -> bool {
        !(wants_place && self.is_at_place()) && self.journal.is_ready()
    }
}

pub(super) struct JournalReader {
    connection: String,
    /// For each selection.
    takers: Vec<Taker>,
    has_whole_copies: bool,
}

struct Taker {
    name: String,
    consumer: Consumer,
    /// If it is a mirror.
    writer: Option<Box<dyn MirrorWriter>>,
}

/// Opens the mirrors, and starts the journals.
pub(super) fn open(job: &Job, shared: &Shared) -> Result<Vec<JournalReader>> {
    let (pipeline, manifest) = (&*job.policy.pipeline, &job.manifest);
    let memory = job.mirror_memory / job.plan.mirrors().len().max(1);
    let open = |JournalPlan { connection, database, selections, consumers }: &JournalPlan| {
        let (mut opened, mut lost) = (Vec::new(), Vec::new());
        for (index, (selection, consumer)) in selections.iter().zip(consumers).enumerate() {
            let mut writer = None;
            if let Consumer::Mirror(mirror, _) = consumer {
                let ledger = manifest.mirrors.get(&selection.name).unwrap_or(&Value::Null);
                let (own, tables) = job.runtime.block_on(mirror.open(pipeline, ledger, memory))?;
                lost.extend(tables.into_iter().map(|it| (index, it)));
                writer = Some(own);
            }
            opened.push(Taker { name: selection.name.clone(), consumer: consumer.clone(), writer });
        }
        let subscriber = manifest.subscriber(pipeline, connection);
        let journal = database.follow(Follow {
            subscription: Subscription { subscriber, selections: selections.clone() },
            saved: manifest.journals.get(connection).map(|it| it.place.clone()).unwrap_or_default(),
            lost,
            until_caught_up: job.until_caught_up,
            patience: if job.view.is_some() { Duration::ZERO } else { job.checkpoint_interval },
            owner: job.owner.clone(),
            wake: shared.waker(),
        })?;
        let (connection, is_at_place, journal) =
            (connection.clone(), journal.begins_at_place().into(), journal.into());
        let reader = JournalReader {
            connection: connection.clone(),
            takers: opened,
            has_whole_copies: database.has_whole_copies(),
        };
        Ok((
            SharedJournal {
                connection,
                journal,
                place: Mutex::default(),
                is_at_place,
                has_ended: false.into(),
            },
            reader,
        ))
    };
    let (journals, readers): (Vec<_>, _) =
        job.plan.journals.iter().map(open).collect::<Result<_>>()?;
    shared.journals.get_or_init(|| journals);
    Ok(readers)
}

impl JournalReader {
    pub fn read(
        &mut self,
        own: &SharedJournal,
        shared: &Shared,
        nodes: &mut Nodes,
        deadline: Instant,
    ) -> Result<()> {
        let mut has_room = true;
        while has_room && own.has_more(shared.wants_place.load(SeqCst)) && Instant::now() < deadline
        {
            let Some(Passage { events, place, is_urgent, is_last }) = own.journal.next()? else {
                break;
            };
            for event in events {
                has_room &= self.apply(event, nodes)?;
            }
            own.is_at_place.store(place.is_some(), SeqCst);
            own.has_ended.store(is_last, SeqCst);
            *own.place.lock() = place;
            shared.is_urgent.fetch_or(is_urgent, SeqCst);
            shared.note_change();
        }
        Ok(())
    }

    /// False if the operators can take no more in this round.
    fn apply(
        &mut self,
        Event { selection, table, change, unfit }: Event,
        nodes: &mut Nodes,
    ) -> Result<bool> {
        let Taker { consumer, writer, .. } = &mut self.takers[selection];
        let (context, on_error) = (&mut nodes.context, consumer.on_error());
        let source = format!("{}.{table}", self.connection);
        unfit.into_iter().try_for_each(|it| context.rejects.unfit(&source, on_error, it))?;
        if let Change::Edits(edits) = &change {
            let rows = edits.ops.iter().filter(|it| **it != Op::Move).count() as u64;
            context.rejects.read += rows;
            context.written += if writer.is_some() { rows } else { 0 };
        }
        let Consumer::Table(_, readers) = consumer else {
            return writer.as_mut().map_or(Ok(()), |it| it.apply(&table, change)).map(|()| true);
        };
        let mut has_room = true;
        for (node, reading) in readers {
            let rows = match &change {
                Change::Edits(edits) => reading.edits(edits)?,
                Change::CopyBegins(_) if self.has_whole_copies => Reading::renewal_begins()?,
                Change::CopyEnds(_) if self.has_whole_copies => Reading::renewal_ends()?,
                Change::CopyBegins(_) | Change::Truncated(_) => Reading::all_go()?,
                Change::CopyEnds(_) | Change::Reshaped(_) | Change::BrokenOff | Change::Dropped => {
                    continue;
                }
            };
            has_room &= nodes.push(Port { node: *node, is_right: false }, rows)?;
        }
        Ok(has_room)
    }

    pub fn save(&mut self, own: &SharedJournal, handover: &mut Handover) -> Result<()> {
        handover.places.extend(own.place.lock().clone().map(|it| (self.connection.clone(), it)));
        for Taker { name, writer, .. } in &mut self.takers {
            if let Some(writer) = writer {
                handover.ledgers.push((name.clone(), writer.prepare()?));
            }
        }
        Ok(())
    }
}
