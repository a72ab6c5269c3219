//! An idempotent producer for one topic, which holds its caller back while the brokers are behind.

use std::time::Duration;

use freshet_core::Result;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::client::{Cluster, Context};
use crate::options::Compression;

/// A poll always takes all of its time.
const STEP: Duration = Duration::from_millis(1);

/// Where and how records are sent.
#[derive(Clone)]
pub struct Destination {
    pub cluster: Cluster,
    pub topic: String,
    pub compression: Compression,
    pub max_bytes: usize,
}

pub struct Sender {
    pub client: BaseProducer<Context>,
    topic: String,
}

impl Sender {
    pub fn new(to: &Destination, more: &[(&str, &str)]) -> Result<Self> {
        let (codec, timeout) = (
            format!("{:?}", to.compression).to_lowercase(),
            to.cluster.timeout.as_millis().to_string(),
        );
        let max_bytes = to.max_bytes.to_string();
        let own = [
            ("enable.idempotence", "true"),
            // As Kafka's Java client does.
            ("partitioner", "murmur2_random"),
            ("compression.type", &codec),
            ("message.max.bytes", &max_bytes),
            ("message.timeout.ms", &timeout),
            ("linger.ms", "2"),
            ("queue.buffering.max.kbytes", &(to.max_bytes / 512).max(16 << 10).to_string()),
            ("delivery.report.only.error", "true"),
        ];
        Ok(Self { client: to.cluster.client(&[&own, more].concat())?, topic: to.topic.clone() })
    }

    pub fn explain(&self, error: &KafkaError) -> freshet_core::Error {
        (0..64).for_each(|_| self.client.poll(Duration::ZERO));
        let first = self.client.context().undelivered.lock().clone();
        let error = first.as_ref().unwrap_or(error);
        let help = (error.rdkafka_error_code() == Some(Code::MessageSizeTooLarge))
            .then(|| "set `max_message_size` to the topic's `max.message.bytes`".to_owned());
        self.client.context().explain(error).context(&self.topic).or_help(help)
    }

    fn wait(&self) -> Result<()> {
        self.client.poll(STEP);
        self.check()
    }

    fn check(&self) -> Result<()> {
        let failed = self.client.context().undelivered.lock().clone();
        failed.map(|it| self.explain(&it)).or(self.client.context().refusal()).map_or(Ok(()), Err)
    }

    pub fn send(&self, key: Option<&[u8]>, payload: Option<&[u8]>) -> Result<()> {
        loop {
            match self.client.send(BaseRecord { key, payload, ..BaseRecord::to(&self.topic) }) {
                Ok(()) => return Ok(()),
                Err((KafkaError::MessageProduction(Code::QueueFull), _)) => self.wait()?,
                Err((error, _)) => return Err(self.explain(&error)),
            }
        }
    }

    /// Waits until the brokers have all that was sent. What they don't take in time fails, so it ends.
    pub fn flush(&self) -> Result<()> {
        while self.client.in_flight_count() > 0 {
            self.wait()?;
        }
        self.check()
    }
}
