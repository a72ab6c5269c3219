//! Keeps a view's archive. Between two rounds it holds nothing: the manifest says how far the archive is, and the view's
//! journal has the changes since. If it no longer does, a snapshot takes the diff's place.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow::datatypes::DataType;
use chrono::{DateTime, TimeDelta, Utc};
use freshet_core::options::{Options, Period};
use freshet_core::time::Clock;
use freshet_core::{Error, Result};
use freshet_live::{ArchiveOptions, Filter, Layout, News, Position, Scan, Snapshot, Step, View};
use freshet_store::Store;
use itertools::Itertools;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use crate::connection::{Archives, table_id};
use crate::files::{self, EXTENSION};
use crate::manifest::{Column, Entry, File, Kind, Manifest};

const MAX_DIFFS: usize = 1000;
const MAX_KEPT: usize = 100;
const MAX_METADATA_BYTES: usize = 4 << 10;
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// A reader sums up the diffs in memory, so they may have so many rows more than their snapshot, and no more.
const SLACK_ROWS: u64 = 100_000;

/// A file that no manifest has named may be another writer's next one, for so long.
const ORPHAN_AGE: TimeDelta = TimeDelta::days(1);

pub struct Archiver {
    folder: Store,
    pub interval: Duration,
    snapshot_interval: Duration,
    keep: usize,
    max_age: Duration,
    metadata: Options,
    clock: Clock,
    type_name: fn(&DataType) -> String,
    id: u32,
    /// The writer that it found. It takes over from that one, and yields to any later one.
    follows: OnceLock<u32>,
}

fn age(entry: &Entry, now: DateTime<Utc>) -> Duration {
    (now - entry.time).to_std().unwrap_or_default()
}

impl Archives {
    /// It touches nothing.
    pub fn archiver(
        &self,
        (view, layout): (&str, &Layout),
        options: &ArchiveOptions,
        clock: Clock,
        type_name: fn(&DataType) -> String,
    ) -> Result<Archiver> {
        if let Some(field) = layout.schema.fields().iter().find(|it| {
            files::decoder(&arrow::datatypes::Schema::new(vec![(*it).clone()]).into()).is_err()
        }) {
            return Err(Error::invalid(format!(
                "option `archive`: an archive can't hold {}, the type of {}",
                type_name(field.data_type()),
                field.name()
            ))
            .with_help("cast it in the view's query"));
        }
        let table = table_id(&options.archive_table.clone().unwrap_or(format!("public.{view}")));
        let metadata = options.archive_metadata.as_deref().unwrap_or("{}");
        let metadata =
            serde_json::from_str(metadata).ok().filter(|_| metadata.len() <= MAX_METADATA_BYTES);
        let length = |it: Option<Period>, seconds| it.unwrap_or(Period::seconds(seconds)).0;
        let archiver = Archiver {
            folder: self.folder(&table.map_err(|it| it.context("option `archive_table`"))?)?,
            interval: length(options.archive_interval, 60),
            snapshot_interval: length(options.archive_snapshot_interval, 6 * 3600),
            keep: options.archive_keep.unwrap_or(10),
            max_age: length(options.archive_max_age, 7 * 86_400),
            metadata: metadata.ok_or_else(|| Error::invalid(r#"option `archive_metadata`: it must be a JSON object of up to 4KiB, like '{"team": "sales"}'"#))?,
            clock,
            type_name,
            id: rand::random(),
            follows: OnceLock::new(),
        };
        match () {
            () if archiver.interval < MIN_INTERVAL => Err(Error::invalid(format!(
                "option `archive_interval` must be at least {}",
                Period(MIN_INTERVAL)
            ))),
            () if !(1..=MAX_KEPT).contains(&archiver.keep) => Err(Error::invalid(format!(
                "option `archive_keep`: it must be from 1 to {MAX_KEPT}"
            ))),
            () => Ok(archiver),
        }
    }
}

impl Archiver {
    /// Brings the archive up to what the view shows, and gives that position. `None` if there is nothing to archive yet.
    pub async fn round(&self, view: &View) -> Result<Option<Position>> {
        let Some(shown) = view.snapshot() else { return Ok(None) };
        if !view.settle(shown.position, Duration::ZERO).await? {
            return Ok(None);
        }
        let (mut manifest, found) = (self.manifest(view).await?, self.files().await?);
        let (count, chain) = (manifest.entries.len(), manifest.chain(None).unwrap_or_default());
        let named: HashSet<_> = manifest.files().map(|it| it.name.clone()).collect();
        let is_intact = |file: &&File| found.get(&file.name).is_some_and(|it| it.0 == file.bytes);
        let broken = chain.iter().flat_map(|it| &it.files).find(|it| !is_intact(it));
        let is_broken = broken
            .inspect(|it| {
                let location = self.folder.child(&it.name).location();
                tracing::warn!(
                    "{location} is missing or damaged, so the archive gets a new snapshot"
                )
            })
            .is_some();
        let is_due = chain.split_first().is_some_and(|(snapshot, diffs)| {
            let is_old = !diffs.is_empty() && age(snapshot, self.now()) >= self.snapshot_interval;
            is_old
                || diffs.len() >= MAX_DIFFS
                || diffs.iter().map(Entry::rows).sum::<u64>() > snapshot.rows() + SLACK_ROWS
        });
        let last = |manifest: &Manifest| manifest.entries.last().map(|it| it.position);
        if is_due || is_broken || matches!(view.since(last(&manifest), 0)?, News::Snapshot(_)) {
            manifest.entries.push(self.snapshot(shown).await?);
        }
        // This leads to a checkpoint's position, from which a client can resume even after a restart.
        if let News::Steps(mut steps) = view.since(last(&manifest), usize::MAX)? {
            steps.truncate(steps.partition_point(|it| view.is_settled(it.to)));
            manifest.entries.extend(self.diff(steps).await?);
        }
        if (manifest.entries.len() > count) | self.trim(&mut manifest) {
            // Writing files takes a while, and another may have taken over meanwhile.
            self.manifest(view).await?;
            manifest.writer = self.id;
            manifest.write(&self.folder).await?;
            let kept: HashSet<_> = manifest.files().map(|it| &it.name).collect();
            for (name, (_, time)) in found.iter().filter(|it| !kept.contains(it.0)) {
                if named.contains(name) || self.now() - *time > ORPHAN_AGE {
                    self.folder.delete(name).await?;
                }
            }
        }
        Ok(last(&manifest))
    }

    /// The manifest, if it is this archiver's to write.
    async fn manifest(&self, view: &View) -> Result<Manifest> {
        let Some(manifest) = Manifest::read(&self.folder).await? else {
            self.follows.get_or_init(|| self.id);
            return Ok(Manifest::new(&view.name));
        };
        let (location, name) = (self.folder.location(), &view.name);
        if manifest.view != **name {
            Err(Error::failed(format!("{location} is the archive of the view {}", manifest.view))
                .with_help("choose another `archive_table`, or delete that folder"))
        } else if ![self.id, *self.follows.get_or_init(|| manifest.writer)]
            .contains(&manifest.writer)
        {
            Err(Error::failed(format!("another server has taken over the archive {location}"))
                .with_help(format!(
                    "give each its own, or stop and start the pipeline {name} to take it back"
                )))
        } else {
            Ok(manifest)
        }
    }

    fn now(&self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.clock.now()).unwrap_or_default()
    }

    async fn entry(
        &self,
        position: Position,
        kind: Kind,
        write: impl FnOnce(&Store, &str, &Handle) -> Result<Vec<File>> + Send + 'static,
    ) -> Result<Entry> {
        let word = if let Kind::Diff { .. } = kind { "diff" } else { "snapshot" };
        let (folder, stem, runtime) = (
            self.folder.clone(),
            format!("{:012}-{word}-{:08x}", position.step, rand::random::<u32>()),
            Handle::current(),
        );
        let files = spawn_blocking(move || write(&folder, &stem, &runtime)).await??;
        Ok(Entry { position, time: self.now(), kind, metadata: self.metadata.clone(), files })
    }

    async fn snapshot(&self, shown: Arc<Snapshot>) -> Result<Entry> {
        let (layout, position) = (shown.layout().clone(), shown.position);
        let columns = layout
            .schema
            .fields()
            .iter()
            .map(|it| Column { name: it.name().clone(), r#type: (self.type_name)(it.data_type()) })
            .collect();
        let key = layout.key.as_ref().map(|it| layout.names(it).map(String::from).collect());
        self.entry(position, Kind::Snapshot { columns, key, layout }, |folder, stem, runtime| {
            files::write(folder, stem, Scan::new(shown, Filter::default()), runtime)
        })
        .await
    }

    async fn diff(&self, steps: Vec<Arc<Step>>) -> Result<Option<Entry>> {
        let Some((previous, position)) =
            steps.first().zip(steps.last()).map(|it| (it.0.from, it.1.to))
        else {
            return Ok(None);
        };
        let write = move |folder: &Store, stem: &str, runtime: &Handle| {
            let (layout, net) =
                (&steps[0].layout, steps[0].layout.net(steps.iter().map(|it| &*it.delta)));
            files::write(folder, stem, layout.changes(&net), runtime)
        };
        self.entry(position, Kind::Diff { previous }, write).await.map(Some)
    }

    /// True if any entries went.
    fn trim(&self, manifest: &mut Manifest) -> bool {
        let starts = manifest.entries.iter().positions(|it| it.layout().is_some()).collect_vec();
        let is_outlived =
            |start: &usize| *start > 0 && age(&manifest.entries[*start], self.now()) > self.max_age;
        let first = starts
            .iter()
            .rev()
            .take(self.keep)
            .find_or_last(|it| is_outlived(it))
            .copied()
            .unwrap_or(0);
        manifest.entries.drain(..first).count() > 0
    }

    /// The size and the time of each file in the folder that is named as an archiver's.
    async fn files(&self) -> Result<HashMap<String, (u64, DateTime<Utc>)>> {
        let is_ours = |name: &str| match name.split('-').collect_vec()[..] {
            [step, "snapshot" | "diff", _, rest] => {
                step.parse::<u64>().is_ok() && rest.ends_with(EXTENSION)
            }
            _ => false,
        };
        let own = self.folder.survey().await?.into_iter().filter_map(|it| {
            let name = it
                .location
                .filename()
                .filter(|name| is_ours(name) && self.folder.path(name) == it.location)?;
            Some((name.into(), (it.size, it.last_modified)))
        });
        Ok(own.collect())
    }
}
