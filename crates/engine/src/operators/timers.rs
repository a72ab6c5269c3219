//! When each key next needs attention. Timers live in memory, and are set again from the state when
//! that is restored.

use std::collections::BTreeMap;

use freshet_core::Result;
use freshet_core::time::Micros;
use freshet_state::bag::{self, Items};
use freshet_state::{Key, Keyed, Keys};
use hashbrown::HashMap;

use super::changes::leading_time;

/// About what a timer takes, besides its key.
const TIMER_BYTES: usize = 96;

#[derive(Default)]
pub(crate) struct Timers {
    set: HashMap<Box<[u8]>, Micros>,
    /// A bag of keys for each time, with their groups as weights. Those since moved are passed over.
    queue: BTreeMap<Micros, Vec<u8>>,
    /// How much of the first bag has been taken.
    taken: Option<(Micros, usize)>,
    bytes: usize,
}

impl Timers {
    /// Sets a key's timer, unless it is set for earlier.
    pub fn set(&mut self, key: Key, time: Micros) {
        match self.set.get_mut(key.bytes) {
            Some(set) if *set <= time => return,
            Some(set) => *set = time,
            None => {
                self.bytes += TIMER_BYTES + 2 * key.bytes.len();
                self.set.insert(key.bytes.into(), time);
            }
        }
        bag::push(self.queue.entry(time).or_default(), key.bytes, key.group().into());
    }

    /// Sets a timer for each restored key of a table, at the time that the key starts with.
    pub fn set_by_key(&mut self, table: &Keyed) -> Result<()> {
        table.scan_restored(|key, _| {
            self.set(key, leading_time(key.bytes));
            Ok(())
        })
    }

    pub fn first(&self) -> Option<Micros> {
        self.queue.keys().next().copied()
    }

    pub fn memory(&self) -> usize {
        self.bytes
    }

    /// Takes up to `most` keys whose timers are set for before `time`.
    pub fn take_before(&mut self, time: Micros, most: usize) -> Keys {
        let mut due = Keys::default();
        while due.len() < most
            && let Some(entry) = self.queue.first_entry().filter(|it| *it.key() < time)
        {
            let (set_for, all) = (*entry.key(), entry.get());
            let start = self.taken.take().filter(|it| it.0 == set_for).map_or(0, |it| it.1);
            let mut rest = Items(&all[start..]);
            while due.len() < most
                && let Some((key, group)) = rest.next()
            {
                if self.set.get(key) == Some(&set_for) {
                    self.set.remove(key);
                    self.bytes -= TIMER_BYTES + 2 * key.len();
                    due.push(Key::new(group as u8, key));
                }
            }
            match rest.0.len() {
                0 => drop(entry.remove()),
                left => self.taken = Some((set_for, all.len() - left)),
            }
        }
        due
    }
}
