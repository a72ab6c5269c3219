//! Some workers' part of a checkpoint, once it is durable.

use freshet_core::Result;
use freshet_core::options::Period;
use freshet_core::retry::within;
use freshet_core::sink::Prepared;
use freshet_state::{Checkpoints, Totals, Work};
use futures::future::{try_join, try_join_all};
use serde::{Deserialize, Serialize};

use super::runs::Uploaded;
use super::{Handover, storing};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Contribution {
    pub(super) uploads: Vec<Uploaded>,
    /// By the sink's name.
    pub(super) prepared: Vec<(String, Prepared)>,
    pub(super) totals: Totals,
    /// For each node.
    pub(super) work: Vec<Work>,
}

impl Contribution {
    pub async fn of(
        handovers: Vec<Handover>,
        checkpoints: &Checkpoints,
        sequence: u64,
        timeout: Option<Period>,
    ) -> Result<Self> {
        let (mut all, mut changes, mut unfinished) = (Self::default(), Vec::new(), Vec::new());
        for Handover { states, prepared, totals, work, contribution, .. } in handovers {
            changes.extend(states);
            unfinished.extend(prepared);
            all.add(contribution.unwrap_or(Self { totals, work, ..Self::default() }));
        }
        let uploads = try_join_all(changes.into_iter().map(|it| it.upload(checkpoints, sequence)));
        let prepared = unfinished.into_iter().map(|(sink, work)| async move {
            within(timeout, work).await.map_err(|it| it.context(&sink)).map(|work| (sink, work))
        });
        let (uploads, prepared) =
            try_join(storing(checkpoints, timeout, uploads), try_join_all(prepared)).await?;
        all.add(Self { uploads, prepared, ..Self::default() });
        Ok(all)
    }

    fn add(&mut self, other: Self) {
        self.uploads.extend(other.uploads);
        self.prepared.extend(other.prepared);
        self.totals = self.totals + other.totals;
        self.work.resize(self.work.len().max(other.work.len()), Work::default());
        self.work.iter_mut().zip(other.work).for_each(|(all, it)| all.add(it, true));
    }
}
