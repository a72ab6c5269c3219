//! Tells a view, between ticks, where its pipeline stands.

use freshet_core::Result;
use freshet_core::journal::{Currency, Reaches};
use freshet_live::{Feeding, Saving, Standing};

use super::Tick;
use super::shared::Shared;
use crate::sources::SharedSource;

pub(super) struct Publisher<'a> {
    pub feeding: &'a Feeding,
    /// The name of the view's state.
    pub state: String,
    pub is_bounded: bool,
}

impl Publisher<'_> {
    /// Once every worker has finished the tick. For a checkpoint it gives the view's state, with its name.
    pub fn ticked(&self, tick: Tick, shared: &Shared) -> Result<Option<(String, Saving)>> {
        if let Some(standing) = self.standing(tick, shared)
            && self.feeding.arrive(standing)?
        {
            shared.hasten();
        }
        tick.checkpoints
            .then(|| Ok((self.state.clone(), self.feeding.save(tick.is_at_end)?)))
            .transpose()
    }

    /// `None` within a transaction.
    fn standing(&self, tick: Tick, shared: &Shared) -> Option<Standing> {
        if shared.sources.iter().any(SharedSource::is_amid)
            || !shared.journals().iter().all(|it| it.is_at_place())
        {
            return None;
        }
        let mut has_all = if self.is_bounded {
            tick.is_at_end
        } else {
            shared.sources.iter().all(SharedSource::has_caught_up)
        };
        let (mut all, mut are_known) =
            (Vec::from_iter(shared.sources.iter().flat_map(SharedSource::reaches)), true);
        for journal in shared.journals() {
            match &*journal.place.lock() {
                Some(place) if !place.is_complete() => return None,
                Some(place) => {
                    are_known &=
                        place.reaches(&journal.connection).map(|it| all.extend(it)).is_some()
                }
                None => (has_all, are_known) = (false, false),
            }
        }
        let mut reaches = Reaches::new();
        for (source, reach) in all {
            reaches.entry(source).and_modify(|it| *it = reach.min(*it)).or_insert(reach);
        }
        Some(Standing {
            reaches: are_known.then_some(reaches),
            has_all,
            currency: currency(shared),
        })
    }

    pub fn look(&self, shared: &Shared) {
        self.feeding.note(currency(shared));
    }
}

fn currency(shared: &Shared) -> Currency {
    let behind_if = |is_behind| if is_behind { Currency::Behind } else { Currency::Current };
    let sources = shared.sources.iter().map(|it| behind_if(it.is_behind()));
    // A journal has given all that it is current with, so it is asked in this order.
    let journals = shared
        .journals()
        .iter()
        .map(|it| it.journal.currency().max(behind_if(it.journal.is_ready() || !it.is_at_place())));
    sources.chain(journals).max().unwrap_or(Currency::Current)
}
