//! The log's folder: `state`, the WAL, the idempotency keys, and a folder of segments for each stream.
//!
//! `state` is a line with the format's version and a CRC-32, and then JSON; or all that, sealed.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use freshet_core::{Error, Result};
use freshet_store::{Disk, Store, Stores};
use uuid::Uuid;

use super::keys::KEYS_FOLDER;
use super::segment::KINDS;
use super::state::{Garbage, State};
use super::wal::WAL_FOLDER;

const STATE: &str = "state";
const LABEL: &str = "freshet-streams";
/// Of all the files.
const FORMAT: u32 = 1;

pub struct Files {
    pub folder: PathBuf,
    pub disk: Arc<dyn Disk>,
    pub stores: Stores,
    /// Tells this opening of the log from all others, also of its copies.
    pub opening: Uuid,
}

/// Trouble with a file may pass, as a full disk does.
pub fn named(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::unavailable(error).context(path.display())
}

pub fn unless_gone(error: io::Error) -> io::Result<()> {
    if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
}

impl Files {
    pub fn of_stream(&self, stream: Uuid) -> PathBuf {
        self.folder.join(stream.to_string())
    }

    /// A stream's place in a tier.
    pub fn in_tier(&self, url: &str, stream: Uuid) -> Result<Store> {
        Ok(self.stores.open(url)?.child(&stream.to_string()))
    }

    /// It is durable once its parent has been synced.
    pub fn make_folder(&self, path: &Path) -> Result<()> {
        match self.disk.create_dir(path) {
            Err(error) if !path.is_dir() => Err(named(path)(error)),
            _ => Ok(()),
        }
    }

    pub fn sync_folder(&self, path: &Path) -> Result<()> {
        self.disk.sync_dir(path).map_err(named(path))
    }

    /// The stored state, or a new one.
    pub fn open_state(&self) -> Result<State> {
        let path = self.folder.join(STATE);
        let damaged = |why: &str| {
            Error::data(why)
                .context(path.display())
                .with_help("restore the data directory from a backup")
        };
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(named(&path)(error)),
            Err(_) if entries(&self.folder).any(|it| entries(&it).next().is_some()) => {
                return Err(damaged("it is missing, but there are streams beside it"));
            }
            Err(_) => return self.create(),
            Ok(bytes) => {
                self.stores.cipher().open(bytes.into()).map_err(|it| it.context(path.display()))?
            }
        };
        let text = str::from_utf8(&bytes).unwrap_or_default();
        let (head, json) = text.split_once('\n').unwrap_or_default();
        if head
            .split(' ')
            .nth(1)
            .and_then(|it| it.parse::<u32>().ok())
            .is_some_and(|it| it > FORMAT)
        {
            return Err(Error::failed("it was written by a newer version of Freshet")
                .context(path.display()));
        }
        let state = serde_json::from_str::<State>(json).ok().filter(|_| head == head_of(json));
        let mut state = state.ok_or_else(|| damaged("it is damaged"))?;
        self.make_folders()?;
        state.take_census();
        state.keys.read(self)?;
        Ok(state)
    }

    /// A copy of the log may lack those that were empty.
    fn make_folders(&self) -> Result<()> {
        [WAL_FOLDER, KEYS_FOLDER]
            .iter()
            .try_for_each(|it| self.make_folder(&self.folder.join(it)))?;
        self.sync_folder(&self.folder)
    }

    fn create(&self) -> Result<State> {
        freshet_store::create_dir_all(&self.folder)?;
        self.make_folders()?;
        let state = State { id: Uuid::new_v4(), salt: rand::random(), ..State::default() };
        self.store_state(&state).map(|()| state)
    }

    pub fn store_state(&self, state: &State) -> Result<()> {
        let json = serde_json::to_string(state).map_err(Error::internal)?;
        let bytes = self.stores.cipher().seal(format!("{}\n{json}", head_of(&json)).into())?;
        let (disk, path, staged) =
            (&self.disk, self.folder.join(STATE), self.folder.join("state.new"));
        (disk.remove(&staged).or_else(unless_gone))
            .and_then(|()| disk.write(&staged, 0, &bytes))
            .and_then(|()| disk.sync_file(&staged))
            .and_then(|()| disk.rename(&staged, &path))
            .map_err(named(&path))?;
        self.sync_folder(&self.folder)
    }

    pub fn delete(&self, Garbage { stream, name, tier }: &Garbage) -> Result<()> {
        let folder = self.of_stream(*stream);
        let remove =
            |path: PathBuf| self.disk.remove(&path).or_else(unless_gone).map_err(named(&path));
        let Some(name) = name else {
            entries(&folder).try_for_each(remove)?;
            return std::fs::remove_dir(&folder).or_else(unless_gone).map_err(named(&folder));
        };
        KINDS.map(|it| format!("{name}.{it}")).iter().try_for_each(|file| match tier {
            Some(url) => self.stores.runtime().block_on(self.in_tier(url, *stream)?.delete(file)),
            None => remove(folder.join(file)),
        })
    }

    /// Deletes the segments that a crash left before anything referred to them. Only while none is written.
    pub fn sweep(&self, state: &State) {
        let streams = entries(&self.folder).filter_map(|it| it.file_name()?.to_str()?.parse().ok());
        for stream in streams {
            let partitions = state.streams.get(&stream).into_iter().flat_map(|it| &it.partitions);
            let local = partitions.flat_map(|it| &it.segments).filter(|it| it.tier.is_none());
            let known: HashSet<_> = local.map(|it| it.name.as_str()).collect();
            let names = entries(&self.of_stream(stream))
                .filter_map(|it| Some(it.file_stem()?.to_str()?.to_owned()));
            for name in names.filter(|it| !known.contains(it.as_str())) {
                if let Err(error) = self.delete(&Garbage { stream, name: Some(name), tier: None }) {
                    tracing::warn!(%error, "could not delete an unfinished segment");
                }
            }
        }
    }
}

fn head_of(json: &str) -> String {
    format!("{LABEL} {FORMAT} {:08x}", crc32fast::hash(json.as_bytes()))
}
