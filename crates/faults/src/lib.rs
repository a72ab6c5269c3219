//! Breaks storage on purpose, for tests.
//!
//! Every store call, disk operation and catalog call is a *step*, counted from 0. A test runs once
//! without a plan to learn how many steps there are, and then once for each step and [`Fault`].
//! No product code may depend on this crate.

mod catalog;
mod disk;
mod objects;

use std::sync::Arc;

use freshet_core::{Error, Result};
use freshet_lake::Catalog;
use freshet_store::Stores;
use parking_lot::Mutex;

use crate::catalog::FaultyCatalog;
use crate::disk::Unsynced;
use crate::objects::FaultyObjects;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The step does nothing, and is `Unavailable`.
    Fail,
    /// The step takes effect, and is `Unavailable` all the same.
    LoseReply,
    /// This step and all later ones do nothing, and are `Unavailable`.
    Outage,
    /// [`Faults::power_off`], just before the step.
    PowerLoss,
    /// From this step on, a write stores half of its bytes and fails, until [`Faults::free_up`].
    DiskFull,
}

impl Fault {
    /// Those that a run can get over by itself, or by being run again.
    pub const ALL: [Self; 4] = [Self::Fail, Self::LoseReply, Self::Outage, Self::PowerLoss];
}

/// One life of one machine. After an outage or a power loss, the next life takes a new one.
#[derive(Clone, Debug)]
pub struct Faults(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    plan: Option<(u64, Fault)>,
    steps: u64,
    /// What every step answers from now on.
    down: Option<Error>,
    unsynced: Unsynced,
}

/// A step that goes ahead, and the error that takes the place of its reply, if any.
struct Step(Option<Error>);

impl Step {
    fn reply<T, E>(self, result: Result<T, E>, wrap: fn(Error) -> E) -> Result<T, E> {
        self.0.map_or(result, |lost| Err(wrap(lost)))
    }
}

impl State {
    fn step(&mut self) -> Result<Step> {
        let number = self.steps;
        self.steps += 1;
        let injected = |fault| Error::unavailable(format!("injected {fault:?} at step {number}"));
        match self.plan.filter(|(step, _)| *step == number && self.down.is_none()) {
            Some((_, fault @ Fault::Fail)) => return Err(injected(fault)),
            Some((_, fault @ Fault::LoseReply)) => return Ok(Step(Some(injected(fault)))),
            Some((_, fault @ Fault::Outage)) => self.down = Some(injected(fault)),
            Some((_, Fault::PowerLoss)) => self.power_off(),
            Some((_, Fault::DiskFull)) => self.unsynced.is_full = true,
            None => {}
        }
        self.down.clone().map_or(Ok(Step(None)), Err)
    }

    fn power_off(&mut self) {
        self.down = Some(Error::failed("injected power loss"));
        std::mem::take(&mut self.unsynced).undo().expect("the test's own files can be changed");
    }
}

impl Faults {
    /// `plan` is the step at which to strike, and how.
    pub fn new(plan: Option<(u64, Fault)>) -> Self {
        Self(Arc::new(Mutex::new(State { plan, ..State::default() })))
    }

    /// Makes a power loss keep some sectors of what wasn't synced, and perhaps the new names.
    #[must_use]
    pub fn tearing(self, seed: u64) -> Self {
        self.0.lock().unsynced.chance = Some(rand::SeedableRng::seed_from_u64(seed));
        self
    }

    pub fn free_up(&self) {
        self.0.lock().unsynced.is_full = false;
    }

    pub fn stores(&self, stores: Stores) -> Stores {
        let faults = self.clone();
        let wrap = move |inner| Arc::new(FaultyObjects { faults: faults.clone(), inner }) as _;
        stores.with_disk(Arc::new(self.clone())).with_layer(wrap)
    }

    /// A catalog answers for its own durability, so a power loss undoes none of its calls.
    pub fn catalog(&self, inner: Arc<dyn Catalog>) -> Arc<dyn Catalog> {
        Arc::new(FaultyCatalog { faults: self.clone(), inner })
    }

    /// How many steps have begun.
    pub fn steps(&self) -> u64 {
        self.0.lock().steps
    }

    /// Whether the planned step was reached.
    pub fn struck(&self) -> bool {
        let state = self.0.lock();
        state.plan.is_some_and(|(step, _)| step < state.steps)
    }

    /// Undoes on the real file system all that wasn't synced. Every later step is `Failed`.
    pub fn power_off(&self) {
        self.0.lock().power_off();
    }

    /// Makes `call`, which must do nothing until it is awaited, one step.
    async fn around<T, E>(
        &self,
        wrap: fn(Error) -> E,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let step = self.0.lock().step().map_err(wrap)?;
        step.reply(call.await, wrap)
    }
}
