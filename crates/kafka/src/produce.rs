//! Writes. Whatever `acks` says, an answer means that the batch is on the disk.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use freshet_core::{Error, Result};
use freshet_log::{Append, Appended, Batch, Flaw, Intent, Offset};
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{
    InitProducerIdRequest, InitProducerIdResponse, ProduceRequest, ProduceResponse,
};
use kafka_protocol::protocol::Decodable;

use crate::apis::{Answer, Request};
use crate::{Call, NO_TRANSACTIONS, Refusal, code, message, millis};

/// The first version that `kafka-protocol` has. Those before it lack a transactional id.
const MODERN: i16 = 3;
/// A batch of up to so much is checked in place.
const SMALL_BYTES: usize = 256 << 10;

/// Of a batch's offset, and its partition's first.
type Stored = BoxFuture<'static, Result<(Offset, Offset), Refusal>>;

pub async fn produce(call: Call, mut request: Request) -> Result<Answer> {
    let asked: ProduceRequest = match call.version {
        MODERN.. => request.decode()?,
        _ => ProduceRequest::decode(
            &mut Bytes::from([&[0xff; 2], &request.body[..]].concat()),
            MODERN,
        )
        .map_err(Error::invalid)?,
    };
    let (patience, mut topics) = (millis(asked.timeout_ms).max(Duration::from_secs(1)), Vec::new());
    let deadline = tokio::time::Instant::now() + patience;
    for topic in asked.topic_data {
        let mut partitions = Vec::new();
        for it in topic.partition_data {
            tokio::task::consume_budget().await;
            let begun = match asked.acks {
                _ if asked.transactional_id.is_some() => {
                    Err(Refusal(Code::TransactionalIdAuthorizationFailed, NO_TRANSACTIONS.into()))
                }
                -1..=1 => {
                    call.store(&topic.name, it.index, it.records.unwrap_or_default(), deadline)
                        .await
                }
                _ => Err(Refusal(Code::InvalidRequiredAcks, "`acks` must be 0, 1 or -1".into())),
            };
            partitions.push((it.index, begun));
        }
        // The name is copied, so that it doesn't keep the whole request in memory.
        topics.push((crate::text(&*topic.name), partitions));
    }
    (request.body, request.header.client_id, request.header.unknown_tagged_fields) =
        Default::default();
    let (version, acks) = (call.version, asked.acks);
    Ok(async move {
        let mut response = ProduceResponse::default();
        for (name, partitions) in topics {
            let mut topic = TopicProduceResponse::default().with_name(name.into());
            for (index, begun) in partitions {
                let outcome = async { begun?.await }.await;
                if let (0, Err(Refusal(_, why))) = (acks, &outcome) {
                    // Only a closed connection tells such a producer.
                    return Err(Error::failed(why).context("a write that wants no answer"));
                }
                let (offset, start) = outcome.clone().unwrap_or((-1, -1));
                let own = PartitionProduceResponse::default()
                    .with_index(index)
                    .with_error_code(code(&outcome))
                    .with_error_message(message(&outcome));
                topic
                    .partition_responses
                    .push(own.with_base_offset(offset).with_log_start_offset(start));
            }
            response.responses.push(topic);
        }
        match version {
            _ if acks == 0 => Ok(None),
            MODERN.. => request.respond(&response),
            _ => request.frame(0, |out| {
                encode_old(&response, version, out);
                Ok(())
            }),
        }
    }
    .boxed())
}

fn encode_old(response: &ProduceResponse, version: i16, out: &mut impl BufMut) {
    out.put_u32(response.responses.len() as u32);
    for topic in &response.responses {
        out.put_u16(topic.name.len() as u16);
        out.put_slice(topic.name.as_bytes());
        out.put_u32(topic.partition_responses.len() as u32);
        for it in &topic.partition_responses {
            out.put_i32(it.index);
            out.put_i16(it.error_code);
            out.put_i64(it.base_offset);
            out.put_bytes(0xff, if version == 2 { 8 } else { 0 });
        }
    }
    out.put_bytes(0, if version > 0 { 4 } else { 0 });
}

impl From<Flaw> for Refusal {
    fn from(flaw: Flaw) -> Self {
        let code = match flaw {
            Flaw::OldFormat => Code::UnsupportedForMessageFormat,
            Flaw::Checksum => Code::CorruptMessage,
            Flaw::Malformed => Code::InvalidRecord,
            Flaw::TooLarge => Code::MessageTooLarge,
            Flaw::Codec => Code::UnsupportedCompressionType,
            Flaw::Transactional => Code::TransactionalIdAuthorizationFailed,
            Flaw::Timestamp => Code::InvalidTimestamp,
        };
        Self(code, flaw.to_string())
    }
}

impl Call {
    async fn store(
        &self,
        topic: &str,
        partition: i32,
        bytes: Bytes,
        deadline: tokio::time::Instant,
    ) -> Result<Stored, Refusal> {
        let (stream, partition) =
            (self.broker.stream(topic, Intent::Append)?, partition.cast_unsigned());
        let start = stream.extent(partition)?.start;
        let batch = match bytes.len() <= SMALL_BYTES && !Batch::is_compressed(&bytes) {
            true => Batch::parse(bytes)?,
            false => {
                let _core = self.kafka.cores.acquire().await;
                tokio::task::spawn_blocking(|| Batch::parse(bytes)).await.map_err(Error::from)??
            }
        };
        let patience = deadline.saturating_duration_since(tokio::time::Instant::now());
        let pending = stream
            .append(Append { batches: vec![(partition, batch)], patience, ..Append::default() })
            .await?;
        let outcome = pending.map(move |it| match it? {
            Appended::Stored(offsets) => Ok((offsets.first().copied().unwrap_or(-1), start)),
            Appended::Repeated(offset) => Ok((offset.unwrap_or(-1), start)),
            Appended::OutOfOrder => Err(Refusal(
                Code::OutOfOrderSequenceNumber,
                "the batch doesn't follow its producer's last".into(),
            )),
            Appended::StaleEpoch => {
                Err(Refusal(Code::InvalidProducerEpoch, "the producer has a later epoch".into()))
            }
        });
        Ok(outcome.boxed())
    }
}

/// An id is the time, so none is given again after a restart.
pub async fn init_producer(
    call: Call,
    asked: InitProducerIdRequest,
) -> Result<InitProducerIdResponse> {
    let response = InitProducerIdResponse::default();
    if asked.transactional_id.is_some() {
        return Ok(response
            .with_error_code(Code::TransactionalIdAuthorizationFailed.code())
            .with_producer_epoch(-1));
    }
    call.kafka.last_producer.fetch_max(call.kafka.clock.now(), Relaxed);
    Ok(response.with_producer_id(call.kafka.last_producer.fetch_add(1, Relaxed).into()))
}
