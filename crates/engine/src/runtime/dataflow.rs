//! All that knows timely. The dataflow is a chain of levels with an exchange before each: ticks
//! enter level 0, and rows that cross an exchange enter the next. A timestamp is a round's number.
//!
//! A level ends a round when its input frontier passes it, and only then lets go of its capability.
//! Whatever happens between two exchanges is fused into that one call.

use std::cell::RefCell;
use std::rc::Rc;

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use freshet_core::Result;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use timely::WorkerConfig;
use timely::communication::allocator::ProcessBuilder;
use timely::communication::{Allocator, Hooks};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::{Operator, Probe};
use timely::dataflow::{InputHandle, ProbeHandle};

use super::Ending;
use super::monitor::Shared;
use super::ticks::{Next, Tick, Ticker};
use super::worker::{Parcel, Worker};

/// Parcels, each with the worker that it is for.
type Addressed = CapacityContainerBuilder<Vec<(usize, Parcel)>>;

/// Each worker's ends of the channels between all of them.
pub(super) fn channels(workers: usize) -> Vec<ProcessBuilder> {
    let Hooks { refill, spill, .. } = Hooks::default();
    ProcessBuilder::new_typed_vector(workers, refill, spill)
}

/// Runs one worker until the run ends or any worker fails. Only worker 0 has the `ticker`, and
/// learns how the run ended.
pub(super) fn run(
    channels: ProcessBuilder,
    worker: impl FnOnce() -> Result<Worker>,
    mut ticker: Option<Ticker>,
    shared: &Shared,
) -> Result<Option<Ending>> {
    // Peers wait for each other here, so nothing that can fail comes before it.
    let allocator = Allocator::Process(channels.build());
    // Without a timer, timely spins where it would park.
    let timer = Some(std::time::Instant::now());
    let mut timely = timely::worker::Worker::new(WorkerConfig::default(), allocator, timer);
    let worker = Rc::new(RefCell::new(worker()?));
    let mut input = InputHandle::<u64, Addressed>::new();
    let probe = ProbeHandle::new();
    timely.dataflow(|scope| {
        let mut stream = input.to_stream(scope);
        for level in 0..worker.borrow().levels() {
            let worker = worker.clone();
            let by_address = Exchange::new(|(to, _): &(usize, Parcel)| *to as u64);
            stream = stream.unary_frontier::<Addressed, _, _, _>(
                by_address,
                "level",
                |capability, _| {
                    let mut capability = Some(capability);
                    move |(input, frontier), output| {
                        let mut worker = worker.borrow_mut();
                        input.for_each(|_, parcels| {
                            parcels.drain(..).for_each(|(_, it)| worker.receive(level, it))
                        });
                        capability.take_if(|_| frontier.is_empty());
                        if let Some(tick) =
                            capability.as_mut().filter(|it| !frontier.less_equal(it.time()))
                        {
                            output
                                .session(&*tick)
                                .give_iterator(worker.end_round(level).into_iter());
                            tick.downgrade(&(tick.time() + 1));
                        }
                    }
                },
            );
        }
        stream.probe_with(&probe);
    });

    let mut ending = None;
    while let Some(ticker) = ticker.as_mut().filter(|_| ending.is_none() && !shared.has_failed()) {
        let tick = match ticker.next(shared) {
            Next::Tick(tick) => tick,
            Next::Last(tick, last) => {
                ending = Some(last);
                tick
            }
            Next::Wait(limit) => {
                timely.step_or_park(limit);
                continue;
            }
        };
        let mut round = Some(tick);
        while let Some(tick) = round.filter(|_| !shared.has_failed()) {
            (0..shared.workers()).for_each(|to| input.send((to, Parcel::Tick(tick))));
            input.advance_to(input.time() + 1);
            timely
                .step_or_park_while(None, || probe.less_than(input.time()) && !shared.has_failed());
            round = worker.borrow().behind.map(|level| Tick { resumes: Some(level), ..tick });
        }
        ticker.ticked(tick, shared);
    }
    drop(input);
    timely.step_or_park_while(None, || !probe.done() && !shared.has_failed());
    timely.installed_dataflows().into_iter().for_each(|dataflow| timely.drop_dataflow(dataflow));
    Ok(ending)
}

/// Threads pass a batch as it is. Between processes it travels as Arrow IPC.
#[derive(Clone)]
pub(super) struct Shipped(pub RecordBatch);

impl Serialize for Shipped {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let encode = || {
            let mut writer = StreamWriter::try_new(Vec::new(), self.0.schema_ref())?;
            writer.write(&self.0)?;
            writer.into_inner()
        };
        encode().map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Shipped {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Vec::<u8>::deserialize(deserializer)?;
        let batch =
            StreamReader::try_new(bytes.as_slice(), None).and_then(|mut it| it.next().transpose());
        batch.map_err(de::Error::custom)?.map(Self).ok_or_else(|| de::Error::custom("no batch"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_survives_the_trip_between_processes() {
        let names = std::sync::Arc::new(arrow::array::StringArray::from(vec![Some("a"), None]));
        let batch = RecordBatch::try_from_iter([("name", names as _)]).unwrap();
        let sent = serde_json::to_vec(&Shipped(batch.clone())).unwrap();
        assert_eq!(serde_json::from_slice::<Shipped>(&sent).unwrap().0, batch);
    }
}
