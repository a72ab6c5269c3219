//! One consumer, with a queue for each partition. It joins no group: where it reads is in the checkpoints.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use freshet_core::{Error, Result};
use freshet_log::{Offset, Records};
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::{Offset as Mark, TopicPartitionList};

use crate::client::{Client, Cluster, Context};
use crate::survey::Place;

/// What is fetched ahead, in KiB: for all partitions, and the least and the most for each.
const AHEAD: (usize, usize, usize) = (128 << 10, 64, 16 << 10);

pub struct Feed {
    pub client: Arc<Client>,
    slots: Mutex<HashMap<Place, Arc<Slot>>>,
    /// Takes the partitions whose queues have something.
    wakes: mpsc::Sender<Place>,
    pub woken: Mutex<mpsc::Receiver<Place>>,
}

pub struct Slot {
    pub place: Place,
    /// Its end, when that was last asked.
    pub end: AtomicI64,
    pub has_reader: AtomicBool,
    pub was_read: AtomicBool,
    pub head: Mutex<Head>,
}

pub struct Head {
    pub queue: PartitionQueue<Context>,
    /// The offset that the queue goes on from, unless the partition is not being fetched.
    pub next: Option<Offset>,
    pub is_assigned: bool,
    /// The queue has had all that there was.
    pub is_at_end: bool,
    /// There is no record from `next` up to here, only what transactions leave.
    pub empty_until: Offset,
    /// What a peek has taken out of the queue, and from where.
    pub peeked: Option<(Offset, Records)>,
}

impl Feed {
    pub fn new(cluster: &Cluster, group: &str, partitions: usize) -> Result<Self> {
        let ahead = (AHEAD.0 / partitions.max(1)).clamp(AHEAD.1, AHEAD.2);
        let client = cluster.client(&[
            ("group.id", group),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("isolation.level", "read_committed"),
            ("check.crcs", "true"),
            ("queued.max.messages.kbytes", &ahead.to_string()),
            ("max.partition.fetch.bytes", &(ahead << 10).min(4 << 20).to_string()),
            ("fetch.max.bytes", &(32 << 20).to_string()),
            ("fetch.queue.backoff.ms", "5"),
            ("fetch.wait.max.ms", "100"),
        ])?;
        let (wakes, woken) = mpsc::channel();
        Ok(Self { client: Arc::new(client), slots: Mutex::default(), wakes, woken: woken.into() })
    }

    pub fn find(&self, place: &Place) -> Option<Arc<Slot>> {
        self.slots.lock().get(place).cloned()
    }

    pub fn slot(&self, place: &Place) -> Result<Arc<Slot>> {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.get(place) {
            return Ok(slot.clone());
        }
        let queue = self.client.split_partition_queue(&place.0, place.1);
        let mut queue = queue.ok_or_else(|| Error::internal("a partition has no queue"))?;
        let (wakes, own) = (self.wakes.clone(), place.clone());
        queue.set_nonempty_callback(move || _ = wakes.send(own.clone()));
        let head = Head {
            queue,
            next: None,
            is_assigned: false,
            is_at_end: false,
            empty_until: 0,
            peeked: None,
        };
        let slot = Slot {
            place: place.clone(),
            end: 0.into(),
            has_reader: false.into(),
            was_read: false.into(),
            head: head.into(),
        };
        Ok(slots.entry(place.clone()).or_insert(slot.into()).clone())
    }

    pub fn wake(&self, place: &Place) {
        _ = self.wakes.send(place.clone());
    }

    /// Has the partition fetched from an offset on, or no longer.
    pub fn turn(&self, (topic, number): &Place, head: &mut Head, to: Option<Offset>) -> Result<()> {
        let (mut list, failed) =
            (TopicPartitionList::new(), |it| self.client.context().explain(&it));
        list.add_partition_offset(topic, *number, to.map_or(Mark::Invalid, Mark::Offset))
            .map_err(failed)?;
        if std::mem::take(&mut head.is_assigned) {
            self.client.incremental_unassign(&list).map_err(failed)?;
        }
        (head.next, head.is_at_end, head.empty_until, head.peeked) = (to, false, 0, None);
        if to.is_some() {
            self.client.incremental_assign(&list).map_err(failed)?;
            head.is_assigned = true;
        }
        Ok(())
    }

    /// Takes the client's own events, and notes how far past their last records the partitions have been read.
    /// Otherwise retention could pass a position that lies before a marker, and that would look like a gap.
    pub fn look_after(&self) {
        (0..64).for_each(|_| _ = self.client.poll(Duration::ZERO));
        for it in self.client.position().iter().flat_map(TopicPartitionList::elements) {
            let Some((slot, position)) =
                self.find(&(it.topic().into(), it.partition())).zip(it.offset().to_raw())
            else {
                continue;
            };
            if let Some(mut head) = slot
                .head
                .try_lock()
                .filter(|it| it.is_at_end && it.next.is_some_and(|it| it < position))
            {
                head.empty_until = position;
                self.wake(&slot.place);
            }
        }
    }
}
