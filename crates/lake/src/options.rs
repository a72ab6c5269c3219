//! A table's `WITH` options. They are kept in Iceberg's own table properties, so they also govern
//! later inserts and other engines.

use std::collections::HashMap;
use std::time::Duration;

use freshet_core::options::{Period, Size};
use freshet_core::{Error, Result};
use iceberg::spec::FormatVersion;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Evolution;

const TARGET_FILE_SIZE: &str = "write.target-file-size-bytes";
const CODEC: &str = "write.parquet.compression-codec";
const COMPRESSION_LEVEL: &str = "write.parquet.compression-level";
const KEEP_SNAPSHOTS: &str = "history.expire.min-snapshots-to-keep";
const KEEP_SNAPSHOTS_FOR: &str = "history.expire.max-snapshot-age-ms";
const METADATA_LOG_LENGTH: &str = "write.metadata.previous-versions-max";
const MAX_SNAPSHOTS: &str = "freshet.max-snapshots";
const KEEP_ORPHANS_FOR: &str = "freshet.keep-orphans-ms";
const MAINTENANCE: &str = "freshet.maintenance";
const SMALL_FILES: &str = "freshet.optimize.small-files";
const DELETED_RATIO: &str = "freshet.optimize.deleted-ratio";
pub(crate) const DELETE_OLD_METADATA: &str = "write.metadata.delete-after-commit.enabled";

/// No file is in the making for longer.
pub(crate) const SAFE_AGE: Period = Period(Duration::from_secs(3600));

pub enum Upkeep {
    ByNeed,
    Off,
    Scheduled(Box<croner::Cron>),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
pub struct TableOptions {
    /// The version of the Iceberg format: 2 (the default) or 3.
    pub format_version: Option<u8>,
    /// The size at which a data file is closed. By default 256MiB.
    pub target_file_size: Option<Size>,
    /// The zstd level, from 1 (the default, and the fastest) to 22.
    pub compression_level: Option<i32>,
    /// How many of the newest snapshots are kept, whatever their age. By default 100.
    pub keep_snapshots: Option<u32>,
    /// How long a snapshot is kept, however many follow it. By default 1h.
    pub keep_snapshots_for: Option<Period>,
    /// Past this many, snapshots expire whatever their age. By default 1000, unless `keep_snapshots_for`
    /// is given.
    pub max_snapshots: Option<u32>,
    /// How old a file must be that belongs to no snapshot, before `VACUUM` deletes it. By default 3d.
    pub keep_orphans_for: Option<Period>,
    /// When `OPTIMIZE` and `VACUUM` run by themselves: `auto` (by need, the default), `off`, or on a cron
    /// schedule, in UTC.
    pub maintenance: Option<String>,
    /// By need, a partition's small files are merged once it has so many. By default 16.
    pub optimize_small_files: Option<u32>,
    /// By need, a file is rewritten once this share of its rows is deleted. By default 0.05.
    pub optimize_deleted_ratio: Option<f64>,
    /// What to do when the columns that come are no longer the table's. By default `add`.
    pub schema_evolution: Option<Evolution>,
}

impl TableOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let problem = if !matches!(self.format_version, None | Some(2 | 3)) {
            "`format_version` must be 2 or 3"
        } else if !matches!(self.compression_level, None | Some(1..=22)) {
            "`compression_level` must be from 1 to 22"
        } else if self.target_file_size.is_some_and(|it| !(64 << 10..=16 << 30).contains(&it.0)) {
            "`target_file_size` must be from 64KiB to 16GiB"
        } else if self.keep_snapshots.is_some_and(|it| it == 0 || it > i32::MAX as u32) {
            "`keep_snapshots` must be from 1 to 2147483647"
        } else if self.max_snapshots == Some(0) {
            "`max_snapshots` must be 1 or more"
        } else if self.keep_orphans_for.is_some_and(|it| it < SAFE_AGE) {
            "`keep_orphans_for` must be 1h or more, since files that are being written are in no snapshot"
        } else if self.optimize_small_files.is_some_and(|it| it < 2) {
            "`optimize_small_files` must be 2 or more"
        } else if self.optimize_deleted_ratio.is_some_and(|it| !(it > 0.0 && it <= 1.0)) {
            "`optimize_deleted_ratio` must be above 0, and at most 1"
        } else if self.upkeep().is_none() {
            "`maintenance` must be 'auto', 'off', or a cron schedule like '0 3 * * *'"
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("option {problem}")))
    }

    /// `None` if `maintenance` can't be read.
    pub fn upkeep(&self) -> Option<Upkeep> {
        match self.maintenance.as_deref().map(str::to_lowercase).as_deref() {
            None | Some("auto") => Some(Upkeep::ByNeed),
            Some("off") => Some(Upkeep::Off),
            Some(cron) => cron.parse().ok().map(|it| Upkeep::Scheduled(Box::new(it))),
        }
    }

    pub(crate) fn format_version(&self) -> FormatVersion {
        if self.format_version == Some(3) { FormatVersion::V3 } else { FormatVersion::V2 }
    }

    pub fn target_file_size(&self) -> Size {
        self.target_file_size.unwrap_or(Size::mib(256))
    }

    pub(crate) fn compression_level(&self) -> i32 {
        self.compression_level.unwrap_or(1)
    }

    /// The properties that stand for the options that were given.
    pub(crate) fn properties(&self) -> HashMap<String, String> {
        let millis = |period: Period| period.0.as_millis().min(i64::MAX as u128).to_string();
        let all = [
            (TARGET_FILE_SIZE, self.target_file_size.map(|it| it.0.to_string())),
            (COMPRESSION_LEVEL, self.compression_level.map(|it| it.to_string())),
            (KEEP_SNAPSHOTS, self.keep_snapshots.map(|it| it.to_string())),
            (KEEP_SNAPSHOTS_FOR, self.keep_snapshots_for.map(millis)),
            (
                MAX_SNAPSHOTS,
                (self.max_snapshots.map(|it| it.to_string()))
                    .or(self.keep_snapshots_for.map(|_| "none".into())),
            ),
            (KEEP_ORPHANS_FOR, self.keep_orphans_for.map(millis)),
            (MAINTENANCE, self.maintenance.clone()),
            (SMALL_FILES, self.optimize_small_files.map(|it| it.to_string())),
            (DELETED_RATIO, self.optimize_deleted_ratio.map(|it| it.to_string())),
        ];
        all.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }

    /// With `defaults` for what a new table doesn't say.
    pub(crate) fn or(&self, defaults: &Self) -> Self {
        Self {
            format_version: self.format_version.or(defaults.format_version),
            target_file_size: self.target_file_size.or(defaults.target_file_size),
            keep_snapshots: self.keep_snapshots.or(defaults.keep_snapshots),
            keep_snapshots_for: self.keep_snapshots_for.or(defaults.keep_snapshots_for),
            ..self.clone()
        }
    }

    /// All the properties that a new table starts with.
    pub(crate) fn initial_properties(&self) -> HashMap<String, String> {
        let complete = Self {
            target_file_size: Some(self.target_file_size()),
            compression_level: Some(self.compression_level()),
            keep_snapshots: self.keep_snapshots.or(Some(100)),
            keep_snapshots_for: self.keep_snapshots_for.or(Some(Period::seconds(3600))),
            max_snapshots: self.max_snapshots.or(self.keep_snapshots_for.is_none().then_some(1000)),
            ..self.clone()
        };
        let fixed = [(CODEC, "zstd"), (METADATA_LOG_LENGTH, "50"), (DELETE_OLD_METADATA, "true")];
        let fixed = fixed.map(|(key, value)| (key.into(), value.into()));
        complete.properties().into_iter().chain(fixed).collect()
    }

    /// Refuses what [`Self::from_properties`] would pass over.
    pub(crate) fn check_properties(properties: &HashMap<String, String>) -> Result<()> {
        let is_wrong =
            |key: &&str| properties.get(*key).is_some_and(|it| it.parse::<u64>().is_err());
        let numbers = [TARGET_FILE_SIZE, KEEP_SNAPSHOTS, KEEP_SNAPSHOTS_FOR, METADATA_LOG_LENGTH];
        numbers.into_iter().find(is_wrong).map_or(Ok(()), |key| {
            Err(Error::invalid(format!("the property `{key}` takes a whole number")))
        })
    }

    /// Anyone may have set the properties, so a value that we can't follow counts as unset.
    pub(crate) fn from_properties(properties: &HashMap<String, String>) -> Self {
        let number = |key: &str| properties.get(key)?.parse::<u64>().ok();
        let is_zstd = properties.get(CODEC).is_none_or(|codec| codec.eq_ignore_ascii_case("zstd"));
        let level = number(COMPRESSION_LEVEL).filter(|it| is_zstd && (1..=22).contains(it));
        Self {
            format_version: None,
            target_file_size: number(TARGET_FILE_SIZE).map(|it| Size(it.clamp(64 << 10, 16 << 30))),
            compression_level: level.map(|it| it as i32),
            keep_snapshots: number(KEEP_SNAPSHOTS).and_then(|it| it.try_into().ok()),
            keep_snapshots_for: number(KEEP_SNAPSHOTS_FOR).map(Duration::from_millis).map(Period),
            max_snapshots: number(MAX_SNAPSHOTS).and_then(|it| it.try_into().ok()),
            keep_orphans_for: number(KEEP_ORPHANS_FOR)
                .map(|it| Period(Duration::from_millis(it)).max(SAFE_AGE)),
            maintenance: properties.get(MAINTENANCE).cloned(),
            optimize_small_files: number(SMALL_FILES).and_then(|it| it.max(2).try_into().ok()),
            optimize_deleted_ratio: properties.get(DELETED_RATIO).and_then(|it| it.parse().ok()),
            schema_evolution: None,
        }
    }
}
