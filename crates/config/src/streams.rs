//! The settings of durable streams, and of the Kafka listener in front of them.

use std::net::IpAddr;

use freshet_core::options::{Names, Period, Size};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::TlsSettings;

/// Durable streams. Those down to `tier-bytes` are defaults for a stream's options of the same names.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct StreamsSettings {
    /// How many partitions a new stream has.
    #[schemars(range(min = 1, max = 10_000))]
    pub partitions: u32,
    /// How long a record is kept, unless its stream is compacted. 0 is for ever.
    #[schemars(extend("x-may-be-zero" = true))]
    pub retention_age: Period,
    /// How much a partition keeps. 0 is no limit.
    #[schemars(extend("x-may-be-zero" = true))]
    pub retention_bytes: Size,
    /// How many records a partition keeps. 0 is no limit.
    #[schemars(range(min = 0, max = i64::MAX))]
    pub retention_messages: u64,
    /// How much longer than `retention-age` records wait for a pipeline.
    #[schemars(extend("x-may-be-zero" = true))]
    pub hold_age: Period,
    /// How much of a partition waits for a pipeline, past its retention.
    #[schemars(extend("x-may-be-zero" = true))]
    pub hold_bytes: Size,
    /// The size at which a segment is sealed.
    pub segment_bytes: Size,
    /// The age at which a segment is sealed.
    pub segment_age: Period,
    /// Whether only each key's last record is kept.
    pub compact: bool,
    /// How long compaction keeps a tombstone.
    #[schemars(extend("x-may-be-zero" = true))]
    pub tombstone_age: Period,
    /// How long a partition may go unused before it is paused.
    pub pause_after: Period,
    /// Whether writes are refused.
    pub read_only: bool,
    /// Whether every write must name the offset that it expects.
    pub require_expected_offset: bool,
    /// How long after its last record a sealed segment moves to `tier-url`. By default, never.
    #[schemars(extend("x-may-be-zero" = true))]
    pub tier_age: Option<Period>,
    /// How much of a partition stays on the disk. Sealed segments past that move to `tier-url`.
    #[schemars(extend("x-may-be-zero" = true))]
    pub tier_bytes: Option<Size>,
    /// Where segments are tiered: a location in a bucket, or a folder.
    pub tier_url: Option<String>,
    /// How often retention, compaction, tiering and pausing are looked after.
    pub cleaner_interval: Period,
    /// The memory for records that are not yet in segments. As much again is for HTTP bodies on their way
    /// in, and for Kafka requests.
    pub max_buffer: Size,
    /// How many idempotency keys may be remembered. Past that, a write with a new one is refused.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_idempotency_keys: usize,
    /// The connection of type `nats`, among those of the settings, that keeps the streams which have `replicas`.
    pub nats_connection: Option<String>,
    /// Those servers' monitoring ports, like `http://a:8222`. They tell whether each syncs every write.
    #[serde(default)]
    pub nats_monitor_urls: Names,
    /// In a cluster, how often a quiet stream is looked at for what other members have written.
    pub poll_interval: Period,
}

/// The listener for Kafka clients.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct KafkaSettings {
    /// Whether to listen at all.
    pub enabled: bool,
    /// The address to listen on.
    pub bind_address: IpAddr,
    /// The port; 0 for any that is free.
    pub port: u16,
    /// The `host:port` that clients are told, if that isn't the one that they reached.
    pub advertised_address: Option<String>,
    /// How many connections may be open.
    #[schemars(range(min = 1, max = 100_000))]
    pub max_connections: usize,
    /// Whether a client that asks for a missing topic creates it, as a stream without columns.
    pub auto_create: bool,
    pub tls: TlsSettings,
}
