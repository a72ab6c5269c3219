//! All that knows timely, with `link`. The dataflow is a chain of levels with an exchange before each: ticks
//! enter level 0, and rows that cross an exchange enter the next. A timestamp is a round's number.
//!
//! A level ends a round when its input frontier passes it, and only then lets go of its capability.
//! Whatever happens between two exchanges is fused into that one call.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use freshet_core::Result;
use socket2::Socket;
use timely::WorkerConfig;
use timely::communication::allocator::zero_copy::initialize::{
    CommsGuard, initialize_networking_from_sockets,
};
use timely::communication::allocator::{ProcessBuilder, zero_copy::allocator::TcpBuilder};
use timely::communication::{Allocator, Hooks};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::{Operator, Probe};
use timely::dataflow::{InputHandle, ProbeHandle};

use super::Ending;
use super::link::Link;
use super::shared::Shared;
use super::ticks::{Next, Tick, Ticker};
use super::worker::{Parcel, Worker};

/// Parcels, each with the worker that it is for.
type Addressed = CapacityContainerBuilder<Vec<(usize, Parcel)>>;

pub(super) enum Channels {
    Within(ProcessBuilder),
    Across(TcpBuilder),
}

/// Each of this process's workers' ends of the channels between all of them. Dropping the guard waits for the links to end.
pub(super) fn channels(
    links: Vec<Option<Socket>>,
    shared: &Arc<Shared>,
) -> Result<(Vec<Channels>, Option<CommsGuard>)> {
    let (hooks, threads) = (Hooks::default(), shared.threads());
    let within =
        ProcessBuilder::new_typed_vector(threads, hooks.refill.clone(), hooks.spill.clone());
    if links.is_empty() {
        return Ok((within.into_iter().map(Channels::Within).collect(), None));
    }
    let links = links.into_iter().map(|it| Some(Link::new(it?, shared.clone()))).collect();
    let (all, guard) =
        initialize_networking_from_sockets(within, links, shared.process, threads, hooks)?;
    Ok((all.into_iter().map(Channels::Across).collect(), Some(guard)))
}

/// Runs one worker until the run ends or any worker fails. Only worker 0 has the `ticker`, and
/// learns how the run ended.
pub(super) fn run(
    channels: Channels,
    worker: impl FnOnce() -> Result<Worker>,
    mut ticker: Option<Ticker>,
    shared: &Shared,
) -> Result<Option<Ending>> {
    // Peers wait for each other here, so nothing that can fail comes before it.
    let allocator = match channels {
        Channels::Within(it) => Allocator::Process(it.build()),
        Channels::Across(it) => Allocator::Tcp(it.build()),
    };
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
                        capability.take_if(|_| frontier.is_empty() && !worker.has_failed());
                        if let Some(tick) =
                            capability.as_mut().filter(|it| !frontier.less_equal(it.time()))
                        {
                            // After a failure the round never ends, or other processes would take it for whole.
                            if let Some(parcels) = worker.end_round(level) {
                                output.session(&*tick).give_iterator(parcels.into_iter());
                                tick.downgrade(&(tick.time() + 1));
                            }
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
                Tick { is_final: true, ..tick }
            }
            Next::Wait(limit) => {
                timely.step_or_park(limit);
                continue;
            }
        };
        let tick = Tick { sequence: shared.next_sequence(), ..tick };
        for (to, loans) in shared.lend(*input.time()) {
            input.send((to, Parcel::Loans(loans)));
        }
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
