//! Whether a plan's sources can give again what a checkpoint has read.

use std::collections::{HashMap, HashSet};

use freshet_core::{Error, Result};
use freshet_state::{Checkpoints, Manifest, SavedState, StateKind};

use crate::checkpoint::Restored;
use crate::sources::saved_positions;
use crate::{Plan, Replay};

impl Plan {
    /// A partition that `latest` has read from since `earlier`, or at all, and that its source no
    /// longer has.
    pub fn lost_partition(
        &self,
        latest: (&Manifest, &Checkpoints),
        earlier: Option<(&Manifest, &Checkpoints)>,
        runtime: &tokio::runtime::Handle,
    ) -> Result<Option<String>> {
        // A database's table has no header, and can always be copied again.
        let is_partitioned = |it: &SavedState| it.kind == StateKind::Source && !it.header.is_null();
        for (name, saved) in latest.0.states.iter().filter(|(_, it)| is_partitioned(it)) {
            // The script may know it by another name now, so without a namesake any source will do.
            // A source that came after `earlier` is no concern of a script that goes back there.
            let sources = || self.sources.iter().filter(|it| it.kind == StateKind::Source);
            let namesake = sources().find(|it| it.name == *name);
            let alike = || sources().find(|it| it.feed.table.source.describe() == saved.meaning);
            let any = || sources().next().filter(|_| earlier.is_none());
            let Some(plan) = namesake.or_else(alike).or_else(any) else { continue };
            let source = plan.feed.table.source.as_ref();
            let positions = |saved, checkpoints| {
                saved_positions(&runtime.block_on(Restored::read(checkpoints, saved))?, source)
            };
            let before = earlier.and_then(|it| Some(positions(it.0.states.get(&plan.name)?, it.1)));
            let before: HashMap<_, _> = before.transpose()?.into_iter().flatten().collect();
            let listed: HashSet<_> = source.list()?.into_iter().map(|it| it.key).collect();
            for (key, position) in positions(saved, latest.1)? {
                let is_needed = before.get(&key) != Some(&position);
                if is_needed && !listed.contains(&key) && !source.still_has(&key)? {
                    return Ok(Some(key.to_string()));
                }
            }
        }
        Ok(None)
    }

    /// The sources that can't begin at a given time, and whether any can.
    pub fn untimed_sources(&self) -> (Vec<&str>, bool) {
        let sources = self.sources.iter().filter(|it| it.kind == StateKind::Source);
        let (timed, untimed): (Vec<_>, Vec<_>) = sources.partition(|it| it.time.is_some());
        let journals = self.journals.iter().map(|it| it.connection.as_str());
        let names = untimed.into_iter().map(|it| it.feed.table.name.as_str()).chain(journals);
        (names.collect(), !timed.is_empty())
    }

    /// Whether the rows of the source of this name go one way only.
    pub fn reads_once(&self, source: &str) -> bool {
        self.sources.iter().any(|it| it.feed.table.name == source && it.readers.len() == 1)
    }

    /// Refuses records that the source of this name can't read again.
    pub fn check_replay(&self, replay: &Replay) -> Result<()> {
        let source = self.sources.iter().find(|it| it.feed.table.name == replay.source);
        let Some(feed) = source.map(|it| &it.feed) else {
            return Err(Error::invalid("the pipeline reads no files of this name"));
        };
        let decode = |it| feed.table.source.decode_again(it, &feed.inputs).map(drop);
        replay.records.iter().try_for_each(decode)
    }
}
