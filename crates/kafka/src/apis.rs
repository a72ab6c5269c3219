//! The requests that are understood: their versions, their shapes, and who answers each.

use std::ops::RangeInclusive;

use bytes::{BufMut, Bytes, BytesMut};
use freshet_core::{Error, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable};

use crate::shapes::Field::{self, *};
use crate::{Call, configs, fetch, groups, offsets, produce, shapes, topics};

/// A whole frame; or nothing, for a request that wants no answer. An error ends the connection.
pub type Answer = BoxFuture<'static, Result<Option<Bytes>>>;

const APIS: &[(ApiKey, RangeInclusive<i16>, &[Field])] = &[
    (ApiKey::ApiVersions, 0..=4, &[Since(3, &Text), Since(3, &Text)]),
    (ApiKey::SaslHandshake, 0..=1, &[Text]),
    (ApiKey::SaslAuthenticate, 0..=2, &[Blob]),
    (
        ApiKey::Metadata,
        0..=12,
        &[
            Structs(&[Since(10, &Fixed(16)), Text]),
            Since(4, &Fixed(1)),
            Since(8, &Until(10, &Fixed(1))),
            Since(8, &Fixed(1)),
        ],
    ),
    (ApiKey::DescribeCluster, 0..=0, &[Fixed(1)]),
    // librdkafka compresses nothing unless it sees version 0 here.
    (
        ApiKey::Produce,
        0..=9,
        &[Since(3, &Text), Fixed(6), Structs(&[Text, Structs(&[Fixed(4), Blob])])],
    ),
    (ApiKey::InitProducerId, 0..=4, &[Text, Fixed(4), Since(3, &Fixed(10))]),
    (
        ApiKey::Fetch,
        4..=12,
        &[
            Fixed(17),
            Since(7, &Fixed(8)),
            Structs(&[
                Text,
                Structs(&[
                    Fixed(16),
                    Since(5, &Fixed(8)),
                    Since(9, &Fixed(4)),
                    Since(12, &Fixed(4)),
                ]),
            ]),
            Since(7, &Structs(&[Text, Array(&Fixed(4))])),
            Since(11, &Text),
        ],
    ),
    (
        ApiKey::ListOffsets,
        1..=6,
        &[
            Fixed(4),
            Since(2, &Fixed(1)),
            Structs(&[Text, Structs(&[Fixed(12), Since(4, &Fixed(4))])]),
        ],
    ),
    (
        ApiKey::FindCoordinator,
        0..=4,
        &[Until(3, &Text), Since(1, &Fixed(1)), Since(4, &Array(&Text))],
    ),
    (
        ApiKey::JoinGroup,
        0..=7,
        &[Text, Fixed(4), Since(1, &Fixed(4)), Text, Since(5, &Text), Text, Structs(&[Text, Blob])],
    ),
    (
        ApiKey::SyncGroup,
        0..=5,
        &[
            Text,
            Fixed(4),
            Text,
            Since(3, &Text),
            Since(5, &Text),
            Since(5, &Text),
            Structs(&[Text, Blob]),
        ],
    ),
    (ApiKey::Heartbeat, 0..=4, &[Text, Fixed(4), Text, Since(3, &Text)]),
    (ApiKey::LeaveGroup, 0..=4, &[Text, Until(2, &Text), Since(3, &Structs(&[Text, Text]))]),
    (
        ApiKey::OffsetCommit,
        2..=8,
        &[
            Text,
            Fixed(4),
            Text,
            Since(7, &Text),
            Until(4, &Fixed(8)),
            Structs(&[Text, Structs(&[Fixed(12), Since(6, &Fixed(4)), Text])]),
        ],
    ),
    (ApiKey::OffsetFetch, 1..=7, &[Text, Structs(&[Text, Array(&Fixed(4))]), Since(7, &Fixed(1))]),
    (ApiKey::ListGroups, 0..=4, &[Since(4, &Array(&Text))]),
    (ApiKey::DescribeGroups, 0..=5, &[Array(&Text), Since(3, &Fixed(1))]),
    (ApiKey::DeleteGroups, 0..=2, &[Array(&Text)]),
    (
        ApiKey::CreateTopics,
        2..=7,
        &[
            Structs(&[
                Text,
                Fixed(6),
                Structs(&[Fixed(4), Array(&Fixed(4))]),
                Structs(&[Text, Text]),
            ]),
            Fixed(5),
        ],
    ),
    (ApiKey::DeleteTopics, 1..=5, &[Array(&Text), Fixed(4)]),
    (
        ApiKey::CreatePartitions,
        0..=3,
        &[Structs(&[Text, Fixed(4), Structs(&[Array(&Fixed(4))])]), Fixed(5)],
    ),
    (ApiKey::DeleteRecords, 0..=2, &[Structs(&[Text, Structs(&[Fixed(12)])]), Fixed(4)]),
    (
        ApiKey::DescribeConfigs,
        1..=4,
        &[Structs(&[Fixed(1), Text, Array(&Text)]), Fixed(1), Since(3, &Fixed(1))],
    ),
    (
        ApiKey::IncrementalAlterConfigs,
        0..=1,
        &[Structs(&[Fixed(1), Text, Structs(&[Text, Fixed(1), Text])]), Fixed(1)],
    ),
];

/// A request whose shape has been checked.
pub struct Request {
    pub api: ApiKey,
    pub header: RequestHeader,
    pub body: Bytes,
    /// It asks for the versions, in one that we don't have.
    is_too_new: bool,
}

impl Request {
    pub fn read(mut frame: Bytes) -> Result<Self> {
        let [a, b, c, d, ..] = frame[..] else {
            return Err(Error::invalid("a request is too short"));
        };
        let (key, version) = (i16::from_be_bytes([a, b]), i16::from_be_bytes([c, d]));
        let known = APIS.iter().find(|it| it.0 as i16 == key && it.1.contains(&version));
        let (api, header_version, shape) = match known {
            Some((api, _, shape)) => (*api, api.request_header_version(version), *shape),
            None if key == ApiKey::ApiVersions as i16 => (ApiKey::ApiVersions, 1, &[][..]),
            None => {
                let name =
                    ApiKey::try_from(key).map_or(format!("request {key}"), |it| format!("{it:?}"));
                return Err(Error::invalid(format!(
                    "version {version} of {name} is not supported"
                )));
            }
        };
        if !shapes::fits(&frame, shape, version, header_version > 1) {
            return Err(Error::invalid(format!(
                "a request for {api:?} is malformed, or has too many items"
            )));
        }
        let header = RequestHeader::decode(&mut frame, header_version).map_err(Error::invalid)?;
        Ok(Self { api, header, body: frame, is_too_new: known.is_none() })
    }

    pub fn version(&self) -> i16 {
        if self.is_too_new { 0 } else { self.header.request_api_version }
    }

    pub fn decode<T: Decodable>(&mut self) -> Result<T> {
        T::decode(&mut std::mem::take(&mut self.body), self.version())
            .map_err(|it| Error::invalid(it).context(format_args!("{:?}", self.api)))
    }

    pub fn respond(&self, response: &impl Encodable) -> Result<Option<Bytes>> {
        let size = response.compute_size(self.version()).map_err(Error::internal)?;
        self.frame(size, |out| response.encode(out, self.version()).map_err(Error::internal))
    }

    pub fn frame(
        &self,
        size: usize,
        body: impl FnOnce(&mut BytesMut) -> Result<()>,
    ) -> Result<Option<Bytes>> {
        let (mut frame, header) = (
            BytesMut::with_capacity(size + 16),
            ResponseHeader::default().with_correlation_id(self.header.correlation_id),
        );
        frame.put_u32(0);
        header
            .encode(&mut frame, self.api.response_header_version(self.version()))
            .map_err(Error::internal)?;
        body(&mut frame)?;
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        Ok(Some(frame.freeze()))
    }

    pub fn versions(&self) -> Result<Option<Bytes>> {
        let all = APIS.iter().map(|(api, versions, _)| {
            ApiVersion::default()
                .with_api_key(*api as i16)
                .with_min_version(*versions.start())
                .with_max_version(*versions.end())
        });
        let code = if self.is_too_new { ResponseError::UnsupportedVersion.code() } else { 0 };
        self.respond(
            &ApiVersionsResponse::default().with_error_code(code).with_api_keys(all.collect()),
        )
    }

    /// A write gets its turn in the log now. Any other request is carried out when its answer is awaited.
    pub async fn begin(self, call: Call) -> Result<Answer> {
        Ok(match self.api {
            ApiKey::Produce => produce::produce(call, self).await?,
            ApiKey::InitProducerId => self.by(call, produce::init_producer),
            ApiKey::Metadata => self.by(call, topics::metadata),
            ApiKey::DescribeCluster => self.by(call, topics::describe_cluster),
            ApiKey::CreateTopics => self.by(call, topics::create),
            ApiKey::DeleteTopics => self.by(call, topics::delete),
            ApiKey::CreatePartitions => self.by(call, topics::add_partitions),
            ApiKey::DeleteRecords => self.by(call, topics::delete_records),
            ApiKey::DescribeConfigs => self.by(call, configs::describe),
            ApiKey::IncrementalAlterConfigs => self.by(call, configs::alter),
            ApiKey::Fetch => self.by(call, fetch::fetch),
            ApiKey::ListOffsets => self.by(call, fetch::list_offsets),
            ApiKey::FindCoordinator => self.by(call, groups::find_coordinator),
            ApiKey::JoinGroup => self.by(call, groups::join),
            ApiKey::SyncGroup => self.by(call, groups::sync),
            ApiKey::Heartbeat => self.by(call, groups::heartbeat),
            ApiKey::LeaveGroup => self.by(call, groups::leave),
            ApiKey::OffsetCommit => self.by(call, offsets::commit),
            ApiKey::OffsetFetch => self.by(call, offsets::fetch),
            ApiKey::ListGroups => self.by(call, offsets::list_groups),
            ApiKey::DescribeGroups => self.by(call, offsets::describe_groups),
            ApiKey::DeleteGroups => self.by(call, offsets::delete_groups),
            api => return Err(Error::internal(format!("nothing answers {api:?}"))),
        })
    }

    fn by<Q, A, F>(mut self, call: Call, answer: fn(Call, Q) -> F) -> Answer
    where
        Q: Decodable + Send + 'static,
        A: Encodable,
        F: Future<Output = Result<A>> + Send + 'static,
    {
        async move {
            let asked = self.decode()?;
            let response = answer(call, asked).await?;
            self.respond(&response)
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_false_count_is_refused_before_anything_is_decoded() {
        let metadata = |count: i32| {
            Bytes::from(
                [&[0, 3, 0, 1, 0, 0, 0, 9, 0xff, 0xff][..], &count.to_be_bytes(), &[0, 1, b'a']]
                    .concat(),
            )
        };
        assert!(Request::read(metadata(1)).is_ok());
        for count in [2, 1000, i32::MAX] {
            assert!(Request::read(metadata(count)).is_err());
        }
    }
}
