//! A stream's options, under the names of Kafka's topic configs.

use std::collections::HashSet;
use std::time::Duration;

use freshet_core::Result;
use freshet_core::options::Options;
use freshet_log::{Intent, MAX_BATCH_BYTES, Policy};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::incremental_alter_configs_request::AlterConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{
    DescribeConfigsRequest, DescribeConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse,
};
use serde_json::Value;

use crate::{Call, Change, Refusal, code, message, text};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const OF_THE_TOPIC: i8 = 1;
const SET: i8 = 0;
const DELETE: i8 = 1;
const CLEANUP: &str = "cleanup.policy";
const BOTH: &str = "compact,delete";
/// Kafka's default retention.
const WEEK: Duration = Duration::from_secs(7 * 86_400);

/// A config, its option and unit, and its value; `None` is -1, for no limit.
type Number = (&'static str, &'static str, &'static str, fn(&Policy) -> Option<u64>);

const NUMBERS: [Number; 5] = [
    ("retention.ms", "retention_age", "ms", |it| it.retention_age.map(millis)),
    ("retention.bytes", "retention_bytes", "B", |it| it.retention_bytes),
    ("segment.ms", "segment_age", "ms", |it| Some(millis(it.segment_age))),
    ("segment.bytes", "segment_bytes", "B", |it| Some(it.segment_bytes)),
    ("delete.retention.ms", "tombstone_age", "ms", |it| Some(millis(it.tombstone_age))),
];

fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

/// Those that are the same for every stream.
fn fixed() -> [(&'static str, String); 4] {
    [
        ("compression.type", "producer".into()),
        ("message.timestamp.type", "CreateTime".into()),
        ("min.insync.replicas", "1".into()),
        ("max.message.bytes", MAX_BATCH_BYTES.to_string()),
    ]
}

/// The options that configs set, for a stream that is new or has `policy`. As in Kafka, retention counts only
/// where the cleanup policy has `delete`, and the age of tombstones where it has `compact`.
pub fn options<'a>(
    configs: impl Iterator<Item = (&'a str, Option<&'a str>)>,
    policy: Option<&Policy>,
) -> Result<Options, Refusal> {
    let (mut options, before) = (Options::new(), policy.map_or("delete", cleanup_of));
    let mut cleanup = before;
    for (name, value) in configs {
        options.extend(option(name, value)?);
        cleanup = if name == CLEANUP { value.unwrap_or("delete") } else { cleanup };
    }
    if !cleanup.contains("compact") {
        options.insert("tombstone_age".into(), Value::Null);
    } else if !cleanup.contains("delete") {
        options.extend([
            ("retention_age".into(), Value::Null),
            ("retention_bytes".into(), "0B".into()),
        ]);
    } else if before != BOTH {
        let age = policy.filter(|it| !it.compact).map_or(Some(WEEK), |it| it.retention_age);
        options.entry("retention_age").or_insert(format!("{}ms", age.map_or(0, millis)).into());
    }
    Ok(options)
}

fn cleanup_of(policy: &Policy) -> &'static str {
    match (policy.compact, policy.retention_age.is_some() || policy.retention_bytes.is_some()) {
        (true, true) => BOTH,
        (true, false) => "compact",
        (false, _) => "delete",
    }
}

/// The option that a config sets, if any. Without a value, it is null.
fn option(name: &str, value: Option<&str>) -> Result<Option<(String, Value)>, Refusal> {
    let refuse = |why: &str| Err(Refusal(Code::InvalidConfig, format!("`{name}` {why}")));
    if let Some((_, option, unit, _)) = NUMBERS.iter().find(|it| it.0 == name) {
        let is_limit = name.starts_with("retention.");
        let value = match value.map(|it| it.trim().parse::<i64>()) {
            None => Value::Null,
            Some(Ok(-1)) if is_limit => format!("0{unit}").into(),
            // For the option, 0 would be no limit.
            Some(Ok(number @ 0..)) => format!("{}{unit}", number.max(is_limit.into())).into(),
            Some(_) => return refuse("must be a number"),
        };
        return Ok(Some(((*option).into(), value)));
    }
    match (fixed().into_iter().find(|it| it.0 == name), value) {
        (Some((_, own)), Some(value)) if own != value => refuse(&format!("is always {own}")),
        (Some(_), _) => Ok(None),
        (None, _) if name != CLEANUP => refuse("is not supported"),
        (None, Some(value))
            if value.split(',').any(|it| !["compact", "delete"].contains(&it.trim())) =>
        {
            refuse("must be `delete` or `compact`")
        }
        (None, value) => {
            Ok(Some(("compact".into(), value.map(|it| it.contains("compact")).into())))
        }
    }
}

impl Call {
    fn configs(
        &self,
        resource: &DescribeConfigsResource,
    ) -> Result<Vec<DescribeConfigsResourceResult>, Refusal> {
        let policy = match resource.resource_type {
            TOPIC => self.broker.stream(&resource.resource_name, Intent::Describe)?.policy(),
            BROKER => return Ok(Vec::new()),
            _ => return Err(Refusal(Code::InvalidRequest, "only topics have configs".into())),
        };
        let numbers = NUMBERS
            .iter()
            .map(|it| (it.0, it.3(&policy).map_or("-1".into(), |it| it.to_string()), false));
        let all = numbers
            .chain([(CLEANUP, cleanup_of(&policy).into(), false)])
            .chain(fixed().map(|it| (it.0, it.1, true)));
        let keys = resource.configuration_keys.as_ref().filter(|it| !it.is_empty());
        let result = |(name, value, is_fixed): (&str, String, bool)| {
            let own = DescribeConfigsResourceResult::default()
                .with_name(text(name))
                .with_value(Some(value.into()));
            own.with_read_only(is_fixed).with_config_source(OF_THE_TOPIC)
        };
        Ok(all
            .filter(|it| keys.is_none_or(|all| all.iter().any(|key| **key == *it.0)))
            .map(result)
            .collect())
    }

    async fn alter(
        &self,
        resource: &AlterConfigsResource,
        only_check: bool,
    ) -> Result<(), Refusal> {
        if resource.resource_type != TOPIC
            || resource.configs.iter().any(|it| ![SET, DELETE].contains(&it.config_operation))
        {
            return Err(Refusal(
                Code::InvalidRequest,
                "only a topic's configs can be changed, by setting or deleting them".into(),
            ));
        }
        let stream = self.broker.stream(&resource.resource_name, Intent::Describe)?;
        let configs = resource.configs.iter().map(|it| {
            (it.name.as_str(), it.value.as_deref().filter(|_| it.config_operation == SET))
        });
        let options = options(configs, Some(&stream.policy()))?;
        let altered = self.broker.change(stream.name(), Change::Alter(options), only_check).await;
        altered.map_err(|it| Refusal::from(it).instead(Code::InvalidRequest, Code::InvalidConfig))
    }
}

pub async fn describe(
    call: Call,
    asked: DescribeConfigsRequest,
) -> Result<DescribeConfigsResponse> {
    let result = |it: DescribeConfigsResource| {
        let configs = call.configs(&it);
        let own = DescribeConfigsResult::default()
            .with_error_code(code(&configs))
            .with_error_message(message(&configs));
        own.with_resource_type(it.resource_type)
            .with_resource_name(it.resource_name)
            .with_configs(configs.unwrap_or_default())
    };
    let mut seen = HashSet::new();
    let resources = asked
        .resources
        .into_iter()
        .filter(|it| seen.insert((it.resource_type, it.resource_name.clone())));
    Ok(DescribeConfigsResponse::default().with_results(resources.map(result).collect()))
}

pub async fn alter(
    call: Call,
    asked: IncrementalAlterConfigsRequest,
) -> Result<IncrementalAlterConfigsResponse> {
    let mut response = IncrementalAlterConfigsResponse::default();
    for it in asked.resources {
        let outcome = call.alter(&it, asked.validate_only).await;
        let own = AlterConfigsResourceResponse::default()
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome));
        response
            .responses
            .push(own.with_resource_type(it.resource_type).with_resource_name(it.resource_name));
    }
    Ok(response)
}
