//! What an outbox keeps on its shelf. No object is ever changed, so a run that has been fenced can undo nothing.
//!
//! | Folder | Holds |
//! |---|---|
//! | `parcels` | Packed letters. Their names sort in the order in which they are sent. |
//! | `commits` | Under each commit's stamp, the parcels that it has released. The last one always stays. |
//! | `runs` | An empty object, named by the last run's epoch, with which its parcels' names begin. |
//! | `sent` | Empty objects. The greatest name is a *mark*: all letters before it have been sent. |
//! | `refused` | Under the mark of a batch, what the target refused of it, until a checkpoint has that among its rejects. |

use std::collections::VecDeque;
use std::sync::Arc;

use freshet_core::sink::{Commit, Shelf, Stamp};

use freshet_core::{Error, Result};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::delivery::Refusal;
use crate::shelved::{self, FORMAT, seal, unseal};

pub const PARCELS: &str = "parcels";
pub const COMMITS: &str = "commits";

const SENT: &str = "sent";
const REFUSED: &str = "refused";
/// One by one, a bucket would take an hour to give a full spool's commits.
const READS_AT_ONCE: usize = 64;
/// Stands for a parcel's end, in a mark.
pub const END: usize = 9_999_999_999;

pub fn mark(parcel: &str, letter: usize) -> String {
    format!("{parcel}-{letter:010}")
}

/// A writer's prepared work, and that of a whole commit.
#[derive(Serialize, Deserialize)]
pub struct Work {
    format: u32,
    /// Each with its size.
    pub parcels: Vec<(String, u64)>,
    /// The refusals that are among the checkpoint's rejects.
    pub reported: Vec<String>,
}

impl Default for Work {
    fn default() -> Self {
        Self { format: FORMAT, parcels: Vec::new(), reported: Vec::new() }
    }
}

impl Work {
    pub fn of(commit: &Commit) -> Result<Self> {
        let mut all = Self::default();
        for prepared in &commit.work {
            let own: Self = shelved::parse(prepared.0.to_string().as_bytes())?;
            all.parcels.extend(own.parcels);
            all.reported.extend(own.reported);
        }
        all.parcels.sort();
        Ok(all)
    }

    async fn read(shelf: &dyn Shelf, commit: &str) -> Result<Self> {
        shelved::parse(&unseal(shelf, &format!("{COMMITS}/{commit}")).await?)
    }

    /// Unless it `is_due`, that has been done but for the last step.
    pub async fn commit(&self, shelf: &dyn Shelf, stamp: Stamp, is_due: bool) -> Result<()> {
        if is_due {
            seal(
                shelf,
                &format!("{COMMITS}/{}", stamp.name()),
                &[&serde_json::to_vec(self).map_err(Error::internal)?],
            )
            .await?;
        }
        for name in &self.reported {
            shelf.delete(&format!("{REFUSED}/{name}")).await?;
        }
        Ok(())
    }
}

pub struct Ledger {
    shelf: Arc<dyn Shelf>,
    pub mark: String,
    /// Each commit's name, and its parcels that are still on the shelf.
    commits: VecDeque<(String, VecDeque<String>)>,
}

/// What the runs before have left.
pub struct Found {
    pub unsent: Vec<(String, u64)>,
    pub refused: Vec<(String, Vec<Refusal>)>,
}

impl Ledger {
    pub async fn open(shelf: Arc<dyn Shelf>) -> Result<(Self, Found)> {
        let (stored, mut marks) = (shelf.list(PARCELS).await?, shelf.list(SENT).await?);
        let mut ledger = Self {
            shelf: shelf.clone(),
            mark: marks.pop().unwrap_or_default(),
            commits: VecDeque::new(),
        };
        let mut committed = Vec::new();
        for names in shelf.list(COMMITS).await?.chunks(READS_AT_ONCE) {
            let reads = Vec::from_iter(names.iter().map(|it| Work::read(&*shelf, it)));
            let works = try_join_all(reads).await?;
            for (name, work) in names.iter().zip(works) {
                ledger.note(name.clone(), &work);
                committed.extend(work.parcels);
            }
        }
        let unsent =
            Vec::from_iter(committed.iter().filter(|it| mark(&it.0, END) > ledger.mark).cloned());
        let is_in = |all: &[(String, u64)], name: &str| {
            all.binary_search_by(|it| it.0.as_str().cmp(name)).is_ok()
        };
        let mut garbage = Vec::from_iter(marks.iter().map(|it| format!("{SENT}/{it}")));
        garbage.extend(
            stored.iter().filter(|it| !is_in(&committed, it)).map(|it| format!("{PARCELS}/{it}")),
        );
        let mut refused = Vec::new();
        for name in shelf.list(REFUSED).await? {
            let path = format!("{REFUSED}/{name}");
            match name >= ledger.mark
                && name.rsplit_once('-').is_some_and(|it| is_in(&unsent, it.0))
            {
                // Its batch will be sent again.
                true => garbage.push(path),
                false => refused.push((
                    name,
                    serde_json::from_slice(&unseal(&*shelf, &path).await?).map_err(Error::data)?,
                )),
            }
        }
        for name in garbage {
            shelf.delete(&name).await?;
        }
        Ok((ledger, Found { unsent, refused }))
    }

    pub fn note(&mut self, commit: String, work: &Work) {
        self.commits.push_back((commit, work.parcels.iter().map(|it| it.0.clone()).collect()));
    }

    /// Whether another run has sent a parcel, and so may have deleted it.
    pub async fn is_sent_elsewhere(&self, parcel: &str) -> Result<bool> {
        Ok(self.shelf.list(SENT).await?.last().is_some_and(|it| *it >= mark(parcel, END)))
    }

    pub async fn keep_refusals(&self, name: &str, refusals: &[Refusal]) -> Result<()> {
        if refusals.is_empty() {
            return self.shelf.delete(&format!("{REFUSED}/{name}")).await;
        }
        seal(
            &*self.shelf,
            &format!("{REFUSED}/{name}"),
            &[&serde_json::to_vec(refusals).map_err(Error::internal)?],
        )
        .await
    }

    /// Records that the courier has `reached` a mark, and deletes what that leaves behind. The mark that is stored
    /// stops at the last committed parcel, since only those keep their place after a crash.
    pub async fn advance(&mut self, reached: &str) -> Result<()> {
        let last = self.commits.iter().rev().find_map(|it| it.1.back()).map(|it| mark(it, END));
        if let Some(new) = last.map(|it| it.min(reached.into())).filter(|it| *it > self.mark) {
            self.shelf.put(&format!("{SENT}/{new}"), Vec::new()).await?;
            let old = std::mem::replace(&mut self.mark, new);
            if !old.is_empty() {
                self.shelf.delete(&format!("{SENT}/{old}")).await?;
            }
        }
        while let Some((_, parcels)) = self.commits.front_mut() {
            while let Some(parcel) = parcels.pop_front_if(|it| mark(it, END) <= self.mark) {
                self.shelf.delete(&format!("{PARCELS}/{parcel}")).await?;
            }
            let is_done = parcels.is_empty() && self.commits.len() > 1;
            let Some((name, _)) = self.commits.pop_front_if(|_| is_done) else { break };
            self.shelf.delete(&format!("{COMMITS}/{name}")).await?;
        }
        Ok(())
    }
}
