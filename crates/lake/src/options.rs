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
pub(crate) const DELETE_OLD_METADATA: &str = "write.metadata.delete-after-commit.enabled";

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
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("option {problem}")))
    }

    pub(crate) fn format_version(&self) -> FormatVersion {
        if self.format_version == Some(3) { FormatVersion::V3 } else { FormatVersion::V2 }
    }

    pub(crate) fn target_file_size(&self) -> Size {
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
        ];
        all.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }

    /// All the properties that a new table starts with.
    pub(crate) fn initial_properties(&self) -> HashMap<String, String> {
        let complete = Self {
            format_version: None,
            target_file_size: Some(self.target_file_size()),
            compression_level: Some(self.compression_level()),
            keep_snapshots: self.keep_snapshots.or(Some(100)),
            keep_snapshots_for: self.keep_snapshots_for.or(Some(Period::seconds(3600))),
            schema_evolution: None,
        };
        let fixed = [(CODEC, "zstd"), (METADATA_LOG_LENGTH, "50"), (DELETE_OLD_METADATA, "true")];
        let fixed = fixed.map(|(key, value)| (key.into(), value.into()));
        complete.properties().into_iter().chain(fixed).collect()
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
            schema_evolution: None,
        }
    }
}
