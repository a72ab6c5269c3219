//! The settings of a cluster: its members, and where its pipelines run.

use std::net::IpAddr;

use freshet_core::options::{Names, Period};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::TlsSettings;

/// What all members of a cluster have alike.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct ClusterSettings {
    /// How often a member tells the database that it is alive.
    pub heartbeat_interval: Period,
    /// How long a member may be silent before its work goes to others. At least three intervals.
    pub heartbeat_timeout: Period,
    /// The DNS name that every member's certificate bears, whatever its address.
    pub certificate_name: String,
}

/// A server, as a member of a cluster.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct ControllerSettings {
    /// Where pipelines run: in the servers, in child processes of the leader, on `freshet worker`s, or in pods.
    pub scheduler: Scheduler,
    /// How long the processes or pods of a pipeline may take to join.
    pub startup_timeout: Period,
    /// The address on which it listens for other members. Beyond loopback, that takes mutual TLS.
    pub bind_address: IpAddr,
    /// The port; 0 for any that is free.
    pub rpc_port: u16,
    /// The `host` or `host:port` by which other members reach it. By default `hostname`, or else the address.
    pub advertised_address: Option<String>,
    pub tls: TlsSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Scheduler {
    Embedded,
    Process,
    Node,
    Kubernetes,
}

/// `freshet worker`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct WorkerSettings {
    /// How many threads of pipelines it takes. Under the scheduler `process`, how many one process does.
    #[schemars(range(min = 1, max = 10_000))]
    pub task_slots: usize,
    /// Its name in `system.workers`. By default, its address.
    pub name: Option<String>,
    /// The one run that it was started for, and ends with. A scheduler sets this.
    pub placement: Option<String>,
    /// The address on which it listens for other members. Beyond loopback, that takes mutual TLS.
    pub bind_address: IpAddr,
    /// The port; 0 for any that is free.
    pub rpc_port: u16,
    /// The `host` or `host:port` by which other members reach it. By default `hostname`, or else the address.
    pub advertised_address: Option<String>,
    pub tls: TlsSettings,
}

/// The scheduler `kubernetes`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct KubernetesSettings {
    /// Where pods are made.
    pub namespace: String,
    /// Whether `worker.resources` are multiplied by a pod's slots.
    pub resource_mode: ResourceMode,
    pub worker: PodSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ResourceMode {
    PerSlot,
    PerPod,
}

/// The template of a worker's pod. What Kubernetes defines is written as in its manifests.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct PodSettings {
    /// How the pods' names begin.
    pub name_prefix: String,
    /// The image, which must have the servers' version of Freshet.
    pub image: Option<String>,
    /// `Always`, `IfNotPresent` or `Never`.
    pub image_pull_policy: String,
    /// The names of the Secrets to pull it with.
    #[serde(default)]
    pub image_pull_secrets: Names,
    /// The pods' service account. They need no rights in Kubernetes.
    pub service_account_name: String,
    /// The container's command, with spaces between its words.
    pub command: String,
    /// How many threads of a pipeline one pod takes.
    #[schemars(range(min = 1, max = 256))]
    pub task_slots: usize,
    /// The container's `resources`.
    pub resources: Structured,
    /// Further labels.
    pub labels: Option<Structured>,
    /// The pods' annotations.
    pub annotations: Option<Structured>,
    /// The container's `env`, which gives a worker the cluster's settings.
    pub env: Option<Structured>,
    /// The container's `envFrom`.
    pub env_from: Option<Structured>,
    /// Further `volumes`.
    pub volumes: Option<Structured>,
    /// Their `volumeMounts`.
    pub volume_mounts: Option<Structured>,
    /// The pods' `nodeSelector`.
    pub node_selector: Option<Structured>,
    /// The pods' `tolerations`.
    pub tolerations: Option<Structured>,
}

/// A list or a table that is one setting. Outside a file it is written as JSON.
#[derive(Clone, Debug, Deserialize)]
pub struct Structured(pub Value);

impl JsonSchema for Structured {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Structured".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["array", "object", "string"], "x-structured": true})
    }
}

pub(crate) fn defaults() -> Vec<(&'static str, Value)> {
    vec![
        ("cluster.heartbeat-interval", json!("1s")),
        ("cluster.heartbeat-timeout", json!("10s")),
        ("cluster.certificate-name", json!("freshet")),
        ("controller.scheduler", json!("embedded")),
        ("controller.startup-timeout", json!("5m")),
        ("controller.bind-address", json!("127.0.0.1")),
        ("controller.rpc-port", json!(0)),
        ("worker.task-slots", json!(16)),
        ("worker.bind-address", json!("127.0.0.1")),
        ("worker.rpc-port", json!(0)),
        ("kubernetes-scheduler.namespace", json!("default")),
        ("kubernetes-scheduler.resource-mode", json!("per-slot")),
        ("kubernetes-scheduler.worker.name-prefix", json!("freshet")),
        ("kubernetes-scheduler.worker.image-pull-policy", json!("IfNotPresent")),
        ("kubernetes-scheduler.worker.service-account-name", json!("default")),
        ("kubernetes-scheduler.worker.command", json!("freshet worker")),
        ("kubernetes-scheduler.worker.task-slots", json!(16)),
        (
            "kubernetes-scheduler.worker.resources",
            json!(r#"{"requests": {"cpu": "900m", "memory": "500Mi"}}"#),
        ),
    ]
}
