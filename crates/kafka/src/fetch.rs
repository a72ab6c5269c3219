//! Reads. There are no fetch sessions: each request names all its partitions, as clients then expect.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use freshet_core::{Cause, Error, ErrorKind, Result};
use freshet_log::{Extent, Intent, Millis, Offset, Read, Stream};
use futures::FutureExt;
use futures::future::select_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::{
    FetchRequest, FetchResponse, ListOffsetsRequest, ListOffsetsResponse,
};
use tokio::time::{Instant, timeout_at};

use crate::{Call, Refusal, code, millis};

/// Of an answer, unless its one batch is larger.
const MAX_BYTES: usize = 8 << 20;
const MAX_WAIT: Duration = Duration::from_secs(30);
const LATEST: Millis = -1;
const EARLIEST: Millis = -2;

type Found = Result<Arc<dyn Stream>>;

fn size(bytes: i32) -> usize {
    (bytes.max(0) as usize).min(MAX_BYTES)
}

pub async fn fetch(call: Call, asked: FetchRequest) -> Result<FetchResponse> {
    if asked.session_id != 0 && asked.session_epoch > 0 {
        return Ok(FetchResponse::default().with_error_code(Code::FetchSessionIdNotFound.code()));
    }
    // They are found anew after each wait, since the right to read one may have ended.
    let streams = || -> Vec<Found> {
        asked.topics.iter().map(|it| call.broker.stream(&it.topic, Intent::Read)).collect()
    };
    let mut changes = Vec::from_iter(streams().iter().flatten().map(|it| it.changes()));
    let deadline = Instant::now() + millis(asked.max_wait_ms).min(MAX_WAIT);
    loop {
        let (mut response, mut bytes, mut is_urgent) =
            (FetchResponse::default(), 0, changes.is_empty());
        let mut limit = size(asked.max_bytes);
        for (topic, stream) in asked.topics.iter().zip(&streams()) {
            let mut own = FetchableTopicResponse::default().with_topic(topic.topic.clone());
            for it in &topic.partitions {
                tokio::task::consume_budget().await;
                let (left, own_limit) = (limit.saturating_sub(bytes), size(it.partition_max_bytes));
                let read = read(stream, it, left.min(own_limit), bytes == 0).await;
                // Once a batch has been read for nothing, the answer is full.
                if read.as_ref().is_ok_and(|it| it.1.is_empty() && it.2 && own_limit > 0) {
                    limit = 0;
                }
                let data = PartitionData::default()
                    .with_partition_index(it.partition)
                    .with_error_code(code(&read));
                let (extent, records, has_more) = read.unwrap_or((
                    Extent { start: -1, end: -1, ..Extent::default() },
                    Bytes::new(),
                    true,
                ));
                // Waiting would add nothing to a partition that has failed, or has filled its room.
                (bytes, is_urgent) = (bytes + records.len(), is_urgent || has_more);
                let data = data
                    .with_high_watermark(extent.end)
                    .with_last_stable_offset(extent.end)
                    .with_log_start_offset(extent.start);
                own.partitions.push(data.with_records(Some(records)));
            }
            response.responses.push(own);
        }
        if is_urgent || bytes >= size(asked.min_bytes) || Instant::now() >= deadline {
            return Ok(response);
        }
        let changed = select_all(changes.iter_mut().map(|it| it.changed().boxed()));
        if !matches!(
            call.ending.run_until_cancelled(timeout_at(deadline, changed)).await,
            Some(Ok(_))
        ) {
            return Ok(response);
        }
    }
}

/// Also says whether the partition has more. Only the `first` batch of an answer may be larger than its room.
async fn read(
    stream: &Found,
    asked: &FetchPartition,
    room: usize,
    is_first: bool,
) -> Result<(Extent, Bytes, bool), Refusal> {
    let (stream, partition, mut from) =
        (stream.clone()?, asked.partition.cast_unsigned(), asked.fetch_offset);
    let (extent, out_of_range) =
        (stream.extent(partition)?, || Refusal(Code::OffsetOutOfRange, String::new()));
    if !(extent.start..=extent.end).contains(&from) {
        return Err(out_of_range());
    }
    while from < extent.end && (room > 0 || is_first) {
        let page = match stream.read(Read { from: Some(from), ..Read::new(partition, room) }).await
        {
            Err(error) if error.cause() == Some(Cause::Conflict) => return Err(out_of_range()),
            page => page.inspect_err(report)?,
        };
        let records = Vec::from_iter(page.batches.iter().map(|it| &it.bytes()[..]));
        if records.iter().map(|it| it.len()).sum::<usize>() > room && !is_first {
            break;
        } else if !records.is_empty() {
            let extent = stream.extent(partition)?;
            return Ok((extent, records.concat().into(), page.next < extent.end));
        }
        from = page.next;
    }
    Ok((extent, Bytes::new(), from < extent.end))
}

/// A fetch's answer has no room for a message.
fn report(error: &Error) {
    if error.kind() != ErrorKind::Invalid {
        tracing::error!(%error, help = error.help(), "could not read a stream for a Kafka client");
    }
}

pub async fn list_offsets(call: Call, asked: ListOffsetsRequest) -> Result<ListOffsetsResponse> {
    let mut response = ListOffsetsResponse::default();
    for topic in asked.topics {
        let (stream, mut own) = (
            call.broker.stream(&topic.name, Intent::Read),
            ListOffsetsTopicResponse::default().with_name(topic.name),
        );
        for it in topic.partitions {
            let found = offset_at(&stream, it.partition_index.cast_unsigned(), it.timestamp)
                .await
                .map_err(Refusal::from);
            let (offset, time) = found.clone().unwrap_or((-1, -1));
            let data = ListOffsetsPartitionResponse::default()
                .with_partition_index(it.partition_index)
                .with_error_code(code(&found));
            own.partitions.push(data.with_offset(offset).with_timestamp(time));
        }
        response.topics.push(own);
    }
    Ok(response)
}

async fn offset_at(stream: &Found, partition: u32, time: Millis) -> Result<(Offset, Millis)> {
    let stream = stream.clone()?;
    match time {
        LATEST => Ok((stream.extent(partition)?.end, -1)),
        EARLIEST => Ok((stream.extent(partition)?.start, -1)),
        0.. => Ok(stream.offset_at(partition, time).await.inspect_err(report)?.unwrap_or((-1, -1))),
        _ => Err(Error::invalid("this kind of offset is not supported")),
    }
}
