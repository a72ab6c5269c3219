//! What topics there are, and creating and deleting them.

use std::collections::HashSet;
use std::sync::Arc;

use freshet_core::options::Options;
use freshet_core::{Cause, Result};
use freshet_log::{Intent, Stream, check_name};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::*;

use crate::{Call, Change, NODE, Refusal, code, configs, message, text};

const ONE_NODE: &str = "there is one node, so a topic has one replica";

pub async fn metadata(call: Call, asked: MetadataRequest) -> Result<MetadataResponse> {
    let mut topics = Vec::new();
    // In version 0, no topics means all.
    match asked.topics.filter(|it| call.version > 0 || !it.is_empty()) {
        None => topics.extend(call.broker.streams()?.into_iter().map(|it| describe(Ok(it)))),
        Some(mut named) => {
            let mut seen = HashSet::new();
            named.retain(|it| {
                seen.insert((it.name.clone(), it.name.is_none().then_some(it.topic_id)))
            });
            for it in named {
                let found = call.find(&it, asked.allow_auto_topic_creation).await;
                topics.push(match found.is_ok() {
                    true => describe(found),
                    false => describe(found)
                        .with_name(it.name.or((call.version < 12).then(Default::default)))
                        .with_topic_id(it.topic_id),
                });
            }
        }
    }
    let (host, port) = &call.client.advertised;
    let broker = MetadataResponseBroker::default()
        .with_node_id(NODE)
        .with_host(text(host))
        .with_port((*port).into());
    let response = MetadataResponse::default()
        .with_brokers(vec![broker])
        .with_controller_id(NODE)
        .with_topics(topics);
    Ok(response.with_cluster_id(Some(text(call.broker.cluster_id()?))))
}

fn describe(stream: Result<Arc<dyn Stream>, Refusal>) -> MetadataResponseTopic {
    let counted = stream.and_then(|it| Ok((it.partitions()? as i32, it)));
    let topic = MetadataResponseTopic::default().with_error_code(code(&counted));
    let Ok((count, stream)) = counted else { return topic };
    let partition = |index| {
        let own =
            MetadataResponsePartition::default().with_partition_index(index).with_leader_id(NODE);
        own.with_replica_nodes(vec![NODE]).with_isr_nodes(vec![NODE])
    };
    let topic = topic.with_name(Some(text(stream.name()).into())).with_topic_id(stream.id());
    topic
        .with_is_internal(stream.name().starts_with("__"))
        .with_partitions((0..count).map(partition).collect())
}

fn check(name: &str) -> Result<(), Refusal> {
    check_name(name)
        .map_err(|it| Refusal::from(it).instead(Code::InvalidRequest, Code::InvalidTopicException))
}

impl Call {
    async fn find(
        &self,
        topic: &MetadataRequestTopic,
        may_create: bool,
    ) -> Result<Arc<dyn Stream>, Refusal> {
        let Some(name) = topic.name.as_ref().filter(|it| !it.is_empty() || topic.topic_id.is_nil())
        else {
            let found = self.broker.streams()?.into_iter().find(|it| it.id() == topic.topic_id);
            return found.ok_or(Refusal(Code::UnknownTopicId, String::new()));
        };
        check(name)?;
        match self.broker.stream(name, Intent::Describe) {
            Err(error)
                if error.cause() == Some(Cause::Missing)
                    && may_create
                    && self.kafka.auto_create =>
            {
                // Another client may be the first.
                let created = self.broker.change(name, Change::Create(Options::new()), false).await;
                Ok(self
                    .broker
                    .stream(name, Intent::Describe)
                    .map_err(|it| created.err().unwrap_or(it))?)
            }
            found => Ok(found?),
        }
    }

    async fn create(&self, topic: &CreatableTopic, only_check: bool) -> Result<(), Refusal> {
        let (name, placed) = (&topic.name, &topic.assignments);
        check(name)?;
        if self.broker.stream(name, Intent::Describe).is_ok() {
            return Err(Refusal(Code::TopicAlreadyExists, format!("the stream {} exists", **name)));
        } else if ![-1, 1].contains(&topic.replication_factor) {
            return Err(Refusal(Code::InvalidReplicationFactor, ONE_NODE.into()));
        } else if placed.iter().any(|it| it.broker_ids != [NODE]) {
            return Err(Refusal(Code::InvalidReplicaAssignment, ONE_NODE.into()));
        }
        let mut options = Options::new();
        match if placed.is_empty() { topic.num_partitions } else { placed.len() as i32 } {
            -1 => {}
            count => options.extend(partitions(count, 0)?),
        }
        let given = topic.configs.iter().map(|it| (it.name.as_str(), it.value.as_deref()));
        options.extend(configs::options(given, None)?.into_iter().filter(|it| !it.1.is_null()));
        let created = self.broker.change(name, Change::Create(options), only_check).await;
        created.map_err(|it| {
            Refusal::from(it)
                .instead(Code::InvalidRequest, Code::InvalidConfig)
                .instead(Code::PolicyViolation, Code::TopicAlreadyExists)
        })
    }

    async fn grow(&self, topic: &CreatePartitionsTopic, only_check: bool) -> Result<(), Refusal> {
        if topic.assignments.iter().flatten().any(|it| it.broker_ids != [NODE]) {
            return Err(Refusal(Code::InvalidReplicaAssignment, ONE_NODE.into()));
        }
        let options = partitions(
            topic.count,
            self.broker.stream(&topic.name, Intent::Describe)?.partitions()?,
        )?;
        Ok(self.broker.change(&topic.name, Change::Alter(options), only_check).await?)
    }
}

fn partitions(count: i32, before: u32) -> Result<Options, Refusal> {
    let (least, most) = (before as i32 + 1, freshet_log::MAX_PARTITIONS as i32);
    match (least..=most).contains(&count) {
        true => Ok(Options::from_iter([("partitions".into(), count.into())])),
        false => Err(Refusal(
            Code::InvalidPartitions,
            format!("the number of partitions must be from {least} to {most}"),
        )),
    }
}

pub async fn describe_cluster(
    call: Call,
    _: DescribeClusterRequest,
) -> Result<DescribeClusterResponse> {
    let (host, port) = &call.client.advertised;
    let broker = DescribeClusterBroker::default()
        .with_broker_id(NODE)
        .with_host(text(host))
        .with_port((*port).into());
    Ok(DescribeClusterResponse::default()
        .with_cluster_id(text(call.broker.cluster_id()?))
        .with_controller_id(NODE)
        .with_brokers(vec![broker]))
}

pub async fn create(call: Call, asked: CreateTopicsRequest) -> Result<CreateTopicsResponse> {
    let mut response = CreateTopicsResponse::default();
    for topic in asked.topics {
        let outcome = call.create(&topic, asked.validate_only).await;
        let mut own = CreatableTopicResult::default()
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome));
        if let (Ok(()), Ok(stream)) = (outcome, call.broker.stream(&topic.name, Intent::Describe)) {
            own = own
                .with_topic_id(stream.id())
                .with_num_partitions(stream.partitions().map_or(-1, |it| it as i32))
                .with_replication_factor(1);
        }
        response.topics.push(own.with_name(topic.name));
    }
    Ok(response)
}

pub async fn delete(call: Call, asked: DeleteTopicsRequest) -> Result<DeleteTopicsResponse> {
    let mut response = DeleteTopicsResponse::default();
    for name in asked.topic_names {
        let removed = async {
            call.broker
                .change(call.broker.stream(&name, Intent::Describe)?.name(), Change::Remove, false)
                .await
        };
        let outcome = removed.await.map_err(Refusal::from);
        let own = DeletableTopicResult::default()
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome));
        response.responses.push(own.with_name(Some(name)));
    }
    Ok(response)
}

pub async fn add_partitions(
    call: Call,
    asked: CreatePartitionsRequest,
) -> Result<CreatePartitionsResponse> {
    let mut response = CreatePartitionsResponse::default();
    for topic in asked.topics {
        let outcome = call.grow(&topic, asked.validate_only).await;
        let own = CreatePartitionsTopicResult::default()
            .with_error_code(code(&outcome))
            .with_error_message(message(&outcome));
        response.results.push(own.with_name(topic.name));
    }
    Ok(response)
}

pub async fn delete_records(
    call: Call,
    asked: DeleteRecordsRequest,
) -> Result<DeleteRecordsResponse> {
    let mut response = DeleteRecordsResponse::default();
    for topic in asked.topics {
        let mut own = DeleteRecordsTopicResult::default().with_name(topic.name.clone());
        for it in topic.partitions {
            let trimmed = async {
                let (stream, partition) = (
                    call.broker.stream(&topic.name, Intent::Trim)?,
                    it.partition_index.cast_unsigned(),
                );
                let before =
                    if it.offset == -1 { stream.extent(partition)?.end } else { it.offset };
                stream.trim(partition, before).await.map_err(|it| {
                    Refusal::from(it).instead(Code::PolicyViolation, Code::OffsetOutOfRange)
                })?;
                Ok(stream.extent(partition)?.start)
            };
            let outcome = trimmed.await;
            let result = DeleteRecordsPartitionResult::default()
                .with_partition_index(it.partition_index)
                .with_error_code(code(&outcome));
            own.partitions.push(result.with_low_watermark(outcome.unwrap_or(-1)));
        }
        response.topics.push(own);
    }
    Ok(response)
}
