//! Watches a table's files. Scanning is the truth: a notification only says where to look, and what
//! is found there is reported if it differs from what was last reported. A whole scan now and then
//! catches what no notification tells of, as on S3 or a network file system.
//!
//! One thread does all the looking, so a file's versions are reported in order.

mod notices;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_core::source::{Partition, Watcher};
use freshet_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use self::notices::{Inbox, Watches};
use crate::listing::Place;
use crate::names::Admission;
use crate::storage::{Version, Visitor};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two looks, so that a busy writer is heard from in batches.
const DEBOUNCE: Duration = Duration::from_millis(2);
/// How long a followed file may stay unreadable before we stop believing that it is being written.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The files that end in the middle of something, each with the error that it becomes unless it has
/// changed by its deadline. Readers add to it, and the watch keeps the time.
pub type Unfinished = Mutex<HashMap<Arc<str>, (Version, Instant, Error)>>;

pub struct Following {
    pub place: Arc<Place>,
    pub admission: Admission,
    pub poll_interval: Option<Duration>,
    pub unfinished: Arc<Unfinished>,
    pub changed: Watcher,
}

/// Ends the watch when dropped, without waiting for a scan that is under way.
struct Guard(Arc<Inbox>);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Following {
    pub fn start(self, known: &[Partition]) -> Result<Box<dyn Send>> {
        let inbox = Arc::new(Inbox::default());
        let known = known.iter().map(|it| (it.key.clone(), (Version::of(&it.version), 0)));
        let mut watch = Watch {
            watches: self.place.storage.as_local().and_then(|_| Watches::new(&inbox)),
            table: self,
            inbox: inbox.clone(),
            known: known.collect(),
            scans: 0,
            may_interrupt: false,
        };
        let span = tracing::Span::current();
        std::thread::Builder::new().name("follow".into()).spawn(move || {
            match span.in_scope(|| watch.run()) {
                Err(error) if error.kind() != ErrorKind::Closed => {
                    (watch.table.changed)(Err(error))
                }
                _ => {}
            }
        })?;
        Ok(Box::new(Guard(inbox)))
    }
}

struct Watch {
    table: Following,
    inbox: Arc<Inbox>,
    watches: Option<Watches>,
    /// Each file's last reported version, and the last whole scan during or after which it was seen.
    known: HashMap<Arc<str>, (Version, u64)>,
    scans: u64,
    /// A whole scan is under way, and notifications needn't wait for its end.
    may_interrupt: bool,
}

impl Watch {
    /// Ends with [`ErrorKind::Closed`] once the guard is dropped.
    fn run(&mut self) -> Result<()> {
        let (mut scanned, mut rest) = (Instant::now(), Duration::ZERO);
        loop {
            let notices =
                self.inbox.wait(rest.saturating_sub(scanned.elapsed()).min(POLL_INTERVAL))?;
            let base = Path::new(&self.table.place.selection.base);
            let lost_track =
                notices.overflowed || notices.paths.iter().any(|it| base.starts_with(it));
            if lost_track || scanned.elapsed() >= rest {
                self.forget_watches(notices.overflowed, &notices.paths);
                rest = self.scan()?;
                scanned = Instant::now();
            } else {
                self.look_at(&notices.paths)?;
            }
            self.check_unfinished()?;
            if !notices.paths.is_empty() {
                std::thread::sleep(DEBOUNCE);
            }
        }
    }

    /// Gives the time until the next scan.
    fn scan(&mut self) -> Result<Duration> {
        let (place, began) = (self.table.place.clone(), Instant::now());
        if let Some(watches) = &mut self.watches {
            watches.await_base(Path::new(&place.selection.base));
        }
        self.scans += 1;
        self.may_interrupt = true;
        place.storage.scan(&place.selection, self)?;
        self.may_interrupt = false;
        self.known.retain(|_, (_, scan)| *scan == self.scans);
        let rest = place.storage.rest_after(began.elapsed(), self.known.len());
        Ok(self.table.poll_interval.unwrap_or(rest.max(POLL_INTERVAL)))
    }

    fn look_at(&mut self, paths: &[PathBuf]) -> Result<()> {
        self.forget_watches(false, paths);
        let place = self.table.place.clone();
        let Some(local) = place.storage.as_local() else { return Ok(()) };
        for path in paths {
            if !local.scan_at(&place.selection, path, self)?
                && let Ok(key) = local.key(path)
            {
                self.known.remove(&key);
            }
        }
        Ok(())
    }

    fn forget_watches(&mut self, all: bool, paths: &[PathBuf]) {
        if let Some(watches) = &mut self.watches {
            let all = all.then_some(Path::new("/"));
            paths.iter().map(PathBuf::as_path).chain(all).for_each(|it| watches.forget(it));
        }
    }

    fn check_unfinished(&self) -> Result<()> {
        let now = Instant::now();
        let mut unfinished = self.table.unfinished.lock();
        for (key, (version, _, error)) in unfinished.extract_if(|_, it| it.1 <= now) {
            if self.known.get(&key).is_some_and(|(known, _)| *known == version) {
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Visitor for Watch {
    fn file(&mut self, file: Partition) -> Result<()> {
        let Following { place, admission, changed, .. } = &self.table;
        let now = (Version::of(&file.version), self.scans);
        let is_news = match self.known.get_mut(&file.key) {
            Some(known) => std::mem::replace(known, now).0 != now.0,
            None if place.admits(admission, &file.key) => {
                self.known.insert(file.key.clone(), now);
                place.check_count(self.known.len())?;
                true
            }
            None => false,
        };
        if is_news {
            self.inbox.check_open()?;
            changed(Ok(file));
        }
        if self.may_interrupt {
            let paths = self.inbox.take_below(Path::new(&place.selection.base))?;
            self.may_interrupt = false;
            self.look_at(&paths)?;
            self.may_interrupt = true;
        }
        Ok(())
    }

    fn entering(&mut self, place: &Path, identity: u64) {
        if let Some(watches) = &mut self.watches {
            watches.add(place, identity);
        }
    }
}
