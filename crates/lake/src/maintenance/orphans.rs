//! Finds the files in a table's folder that nothing refers to.
//!
//! A file goes from being written, to being listed in prepared work, to being in a snapshot. Its age
//! protects it in the first stage. The others are looked at in that order, so none is missed on its way.

use std::collections::{HashMap, HashSet};

use freshet_core::options::Period;
use freshet_core::time::{Micros, micros};
use freshet_core::{Error, Result};
use freshet_store::Store;
use iceberg::spec::Manifest;
use itertools::Itertools;

use crate::Lake;
use crate::catalog::{MAX_RACES, too_busy};
use crate::commit::cleanup::{file_name, files_in, manifests_of};
use crate::commit::dropped;
use crate::sink::PIPELINE;
use crate::table::{Version, damaged, is_metadata_file};
use crate::write::{Owner, PREPARED};

pub(super) struct File {
    pub store: Store,
    pub bytes: u64,
    /// Without its folders.
    name: String,
    modified: Micros,
}

impl File {
    /// Hadoop's checksum of a file stays as long as that file does.
    fn subject(&self) -> &str {
        self.name.strip_prefix('.').and_then(|it| it.strip_suffix(".crc")).unwrap_or(&self.name)
    }
}

async fn list(folder: Store) -> Result<Vec<File>> {
    let file = |it: object_store::ObjectMeta| File {
        name: it.location.filename().unwrap_or_default().into(),
        store: folder.at(it.location),
        bytes: it.size,
        modified: it.last_modified.timestamp_micros(),
    };
    Ok(folder.survey().await?.into_iter().map(file).collect())
}

impl Lake {
    /// Those older than `age`; or why there is no telling.
    pub(super) async fn orphans(
        &self,
        table: &Version,
        age: Period,
    ) -> Result<Result<Vec<File>, String>> {
        let (root, age) = (table.files.open(table.metadata.location())?, micros(age.0));
        let cutoff = self.clock.now().saturating_sub(age);
        let mut files = list(root.child("data")).await?;
        files.retain(|it| !it.store.root().prefix_matches(root.child(PREPARED).root()));
        files.extend(list(root.child("metadata")).await?);
        if let Some(why) = stranger(table, &files).await? {
            return Ok(Err(why));
        }
        let committed = table.metadata.snapshots().filter_map(|it| {
            Some((
                it.summary().additional_properties.get(PIPELINE)?,
                it.timestamp_ms().saturating_mul(1000),
            ))
        });
        let committed = committed.into_grouping_map().max();
        let is_abandoned = |file: &File| match Owner::of_file(&file.name) {
            Owner::Statement => file.modified < cutoff,
            Owner::Unknown => file.name.starts_with('.') && file.modified < cutoff,
            // A second is what some stores round their times to.
            own => committed.iter().any(|it| {
                Owner::of(Some(it.0)) == own && *it.1 - file.modified > age.max(2_000_000)
            }),
        };
        // An earlier release kept them beside `data`.
        let mut prepared = list(root.child("prepared")).await?;
        prepared.extend(list(root.child(PREPARED)).await?);
        let (abandoned, prepared): (Vec<_>, Vec<_>) = prepared.into_iter().partition(is_abandoned);
        files.extend(abandoned);
        files.retain(|it| it.modified < cutoff && it.name != "version-hint.text");
        if files.is_empty() {
            return Ok(Ok(files));
        }
        let mut kept = self.writing.condemned(&table.name);
        for list in prepared.iter().filter(|it| it.name.ends_with(".avro")) {
            // One that is gone has been committed.
            let Some(bytes) = list.store.get("").await? else { continue };
            let listed =
                Manifest::parse_avro(&bytes).map_err(|it| damaged(&list.store.location(), it))?;
            kept.extend(listed.entries().iter().map(|it| it.file_path().to_owned()));
        }
        kept.extend(self.reachable(table).await?);
        let kept = HashSet::<_>::from_iter(kept.iter().map(|it| file_name(it)));
        files.retain(|it| !kept.contains(it.subject()));
        Ok(Ok(files))
    }

    /// All that the table refers to now. Its snapshots may expire while they are read.
    async fn reachable(&self, known: &Version) -> Result<HashSet<String>> {
        let (mut files, mut seen) = (HashSet::new(), HashMap::new());
        for _ in 0..MAX_RACES {
            let table = self
                .load(&known.name)
                .await?
                .filter(|it| it.metadata.uuid() == known.metadata.uuid())
                .ok_or_else(dropped)?;
            let metadata = &*table.metadata;
            let unread =
                metadata.snapshots().filter(|it| !files.contains(it.manifest_list())).cloned();
            let unread = unread.sorted_by_key(|it| -it.sequence_number()).collect_vec();
            let read = async {
                for some in unread.chunks(16) {
                    let mut manifests = manifests_of(&table, some).await?;
                    manifests.retain(|it, _| !seen.contains_key(it));
                    files.extend(files_in(&table, manifests.values(), |it| it.is_alive()).await?);
                    files.extend(some.iter().map(|it| it.manifest_list().to_owned()));
                    seen.extend(manifests);
                }
                Ok::<_, Error>(())
            };
            if let Err(error) = read.await {
                let now = self.load(&known.name).await?.ok_or_else(dropped)?;
                let lacking = unread.iter().filter(|it| !files.contains(it.manifest_list()));
                let (left, expired): (Vec<_>, Vec<_>) =
                    lacking.partition(|it| now.metadata.snapshot_by_id(it.snapshot_id()).is_some());
                if expired.is_empty() {
                    return Err(error);
                }
                // What has expired since needs nothing, but what has come since may need the current one's files.
                let has_current = metadata
                    .current_snapshot()
                    .is_some_and(|it| files.contains(it.manifest_list()));
                if !left.is_empty() || !has_current {
                    continue;
                }
            }
            files.extend(seen.into_keys().chain([table.location.clone()]));
            files.extend(metadata.metadata_log().iter().map(|it| it.metadata_file.clone()));
            files.extend(metadata.statistics_iter().map(|it| it.statistics_path.clone()));
            files.extend(metadata.partition_statistics_iter().map(|it| it.statistics_path.clone()));
            return Ok(files);
        }
        Err(too_busy())
    }
}

/// Says so, if another table keeps files in this one's folder.
async fn stranger(table: &Version, files: &[File]) -> Result<Option<String>> {
    let log =
        table.metadata.metadata_log().iter().map(|it| &it.metadata_file).chain([&table.location]);
    let own = HashSet::<_>::from_iter(log.map(|it| file_name(it)));
    for file in files.iter().filter(|it| is_metadata_file(&it.name) && !own.contains(&*it.name)) {
        let location = file.store.location();
        // One that is gone, or torn, is of no table.
        let other = match iceberg::spec::TableMetadata::read_from(table.files.io(), &location).await
        {
            Ok(other) => other,
            Err(_)
                if file.store.get("").await?.is_none_or(|it| {
                    serde_json::from_slice::<serde::de::IgnoredAny>(&it).is_err()
                }) =>
            {
                continue;
            }
            Err(error) => return Err(damaged(&location, error)),
        };
        // A creation of ours that was cut short leaves such a one.
        let is_own_draft = other.snapshots().len() == 0
            && other.properties().contains_key(crate::catalog::CREATION);
        if other.uuid() != table.metadata.uuid() && !is_own_draft {
            return Ok(Some(format!(
                "no orphans are deleted, since another table has files in its folder: {location}"
            )));
        }
    }
    Ok(None)
}
