//! Whether a plan's sources can give again what a checkpoint has read.

use std::collections::HashMap;

use freshet_core::source::{Appetite, Partition, Position, ReadRequest, Source};
use freshet_core::{Error, ErrorKind, Result};
use freshet_state::{Checkpoints, Manifest, SavedState, StateKind};

use crate::checkpoint::Restored;
use crate::sources::saved_positions;
use crate::{Plan, Replay};

impl Plan {
    /// A partition that `latest` has read from since `earlier`, or at all, and that its source no
    /// longer has. Since `earlier`, one that has been replaced, or can't be read on from there,
    /// counts too.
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
            let listed: HashMap<_, _> =
                source.list()?.into_iter().map(|it| (it.key.clone(), it)).collect();
            for (key, position) in positions(saved, latest.1)? {
                let is_lost = match listed.get(&key) {
                    _ if before.get(&key) == Some(&position) => false,
                    Some(_) if source.has_lost(&key, before.get(&key))? => true,
                    Some(partition) => {
                        let back = before.get(&key).cloned();
                        let needed = earlier.map(|_| position).into_iter().chain(back);
                        let mut answers = needed.map(|it| continues(source, partition, it));
                        answers.find(|it| !matches!(it, Ok(true))).transpose()?.is_some()
                    }
                    None => !source.still_has(&key)?,
                };
                if is_lost {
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

    /// The sources that are read to their end, and no further.
    pub fn ending_sources(&self) -> Vec<&str> {
        let sources = self
            .sources
            .iter()
            .filter(|it| it.kind == StateKind::Source && it.feed.table.source.is_bounded());
        let journals = self.journals.iter().filter(|it| it.database.is_bounded(&it.selections));
        sources
            .map(|it| it.feed.table.name.as_str())
            .chain(journals.map(|it| it.connection.as_str()))
            .collect()
    }

    /// Each source's name, and how many ways its rows go.
    pub fn ways(&self) -> impl Iterator<Item = (&str, usize)> {
        let sources = self.sources.iter().filter(|it| it.kind == StateKind::Source);
        sources.map(|it| (it.feed.table.name.as_str(), it.readers.len()))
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

/// Whether a partition is still the one that was read up to `position`. A reader checks that first.
fn continues(source: &dyn Source, partition: &Partition, position: Position) -> Result<bool> {
    let request =
        ReadRequest { columns: [].into(), from: Some(position), appetite: Appetite::Peek };
    match source.open(partition, &request).next() {
        Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
        read => Ok(read.is_ok()),
    }
}
