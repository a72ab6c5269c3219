//! The operating system's word that something has changed. Folders are watched one by one, as a
//! scan enters them, so that a busy folder which the table doesn't read costs nothing.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use freshet_core::{Error, ErrorKind, Result};
use notify::{Event, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::{Condvar, Mutex};

use crate::names::natural_order;

/// With more paths than this waiting, they are dropped in favour of a whole scan.
const MAX_WAITING: usize = 16_384;

#[derive(Default)]
pub struct Inbox {
    waiting: Mutex<Waiting>,
    arrived: Condvar,
}

#[derive(Default)]
struct Waiting {
    paths: HashSet<PathBuf>,
    overflowed: bool,
    closed: bool,
}

pub struct Notices {
    pub paths: Vec<PathBuf>,
    /// Some were lost.
    pub overflowed: bool,
}

impl Inbox {
    fn post(&self, event: notify::Result<Event>) {
        // Opening a file is an event too, and our own reads must not wake us.
        if event.as_ref().is_ok_and(|it| it.kind.is_access()) {
            return;
        }
        let mut waiting = self.waiting.lock();
        match event {
            Ok(event) if !event.need_rescan() && waiting.paths.len() < MAX_WAITING => {
                waiting.paths.extend(event.paths);
            }
            _ => waiting.overflowed = true,
        }
        self.arrived.notify_one();
    }

    pub fn close(&self) {
        self.waiting.lock().closed = true;
        self.arrived.notify_one();
    }

    pub fn check_open(&self) -> Result<()> {
        let closed = self.waiting.lock().closed;
        if closed { Err(Error::new(ErrorKind::Closed, "the watch has ended")) } else { Ok(()) }
    }

    pub fn wait(&self, at_most: Duration) -> Result<Notices> {
        let mut waiting = self.waiting.lock();
        let is_quiet = |it: &mut Waiting| it.paths.is_empty() && !it.overflowed && !it.closed;
        self.arrived.wait_while_for(&mut waiting, is_quiet, at_most);
        let overflowed = std::mem::take(&mut waiting.overflowed);
        let paths = std::mem::take(&mut waiting.paths);
        drop(waiting);
        self.check_open()?;
        Ok(Notices { paths: in_order(paths.into_iter().collect()), overflowed })
    }

    /// Takes, without waiting, the notices that call for no whole scan.
    pub fn take_below(&self, base: &Path) -> Result<Vec<PathBuf>> {
        self.check_open()?;
        let paths = self.waiting.lock().paths.extract_if(|it| !base.starts_with(it)).collect();
        Ok(in_order(paths))
    }
}

fn in_order(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.sort_by(|a, b| natural_order(&a.to_string_lossy(), &b.to_string_lossy()));
    paths
}

pub struct Watches {
    watcher: RecommendedWatcher,
    /// What is watched, with the identity that it had then.
    places: BTreeMap<PathBuf, u64>,
    /// The folder above the base that is watched while the base is a file, or is missing.
    above: Option<PathBuf>,
    warned: bool,
}

impl Watches {
    pub fn new(inbox: &Arc<Inbox>) -> Option<Self> {
        let inbox = inbox.clone();
        let watcher = notify::recommended_watcher(move |event| inbox.post(event));
        let watcher = watcher.inspect_err(warn).ok()?;
        Some(Self { watcher, places: BTreeMap::new(), above: None, warned: false })
    }

    pub fn add(&mut self, place: &Path, identity: u64) {
        if self.places.get(place) != Some(&identity) {
            self.places.insert(place.into(), identity);
            self.watch(place);
        }
    }

    /// Has `place` and all below it watched anew when next entered. A watch ends with its folder's
    /// removal or renaming, even if the same folder is back by the time we look.
    pub fn forget(&mut self, place: &Path) {
        let below = self.places.range(place.to_owned()..).map(|(path, _)| path);
        for path in below.take_while(|it| it.starts_with(place)).cloned().collect::<Vec<_>>() {
            self.places.remove(&path);
        }
        self.above.take_if(|above| above.starts_with(place));
    }

    /// Unless `base` is a folder, watches the nearest folder above it.
    pub fn await_base(&mut self, base: &Path) {
        // A folder may be made between looking and watching, so look until nothing has changed.
        loop {
            let nearest = base.ancestors().find(|it| it.is_dir()).filter(|it| *it != base);
            if nearest == self.above.as_deref() {
                return;
            }
            if let Some(old) = std::mem::replace(&mut self.above, nearest.map(PathBuf::from)) {
                // It fails only if the folder, and the watch with it, is already gone.
                let _ = self.watcher.unwatch(&old);
                self.places.clear();
            }
            nearest.into_iter().for_each(|folder| self.watch(folder));
        }
    }

    fn watch(&mut self, place: &Path) {
        if let Err(error) = self.watcher.watch(place, RecursiveMode::NonRecursive)
            && place.exists()
            && !std::mem::replace(&mut self.warned, true)
        {
            warn(&error);
        }
    }
}

fn warn(error: &notify::Error) {
    tracing::warn!(%error, "can't be notified of changes, so only scans will find them");
}
