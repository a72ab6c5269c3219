//! A topic as a destination. A letter's key is its own topic, if a column gives that.

use std::collections::HashSet;

use async_trait::async_trait;
use bytes::Bytes;
use freshet_core::sink::Changes;
use freshet_core::{Error, Result};
use freshet_messages::{
    Batch, Composer, Destination, Encoder, Letter, Limits, Link, Repeats, Verdict, refuse,
};

use crate::options::{TableOptions, is_text};
use crate::packets::{Incoming, MAX_PACKET_BYTES, Outgoing, Publish, reason};
use crate::session::{Broker, Session};

/// Where a broker doesn't say how many it takes at once, Mosquitto's limit holds.
const IN_FLIGHT: u16 = 20;
/// The most that a packet takes beside its topic and its payload.
const OVERHEAD: usize = 10;

/// Past this, Mosquitto cuts the connection.
const MAX_LEVELS: usize = 200;
/// The reason codes for an unspecified error, a packet's id that is in use, and a quota.
const PASSING: [u8; 3] = [0x80, 0x91, 0x97];

pub struct Topic {
    broker: Broker,
    options: TableOptions,
    encoder: Encoder,
}

struct Publisher {
    session: Session,
    topic: Option<String>,
    qos: u8,
    retain: bool,
}

fn is_topic(text: &str) -> bool {
    is_text(text)
        && rumqttc::valid_topic(text)
        && !text.starts_with("$SYS")
        && text.split('/').count() <= MAX_LEVELS
}

impl Topic {
    pub fn new(broker: Broker, options: TableOptions, encoder: Encoder) -> Result<Self> {
        let is_wrong =
            options.topics().len() > 1 || !options.topics().iter().all(|it| is_topic(it));
        refuse([(is_wrong, "a table that is written has one `topic`, without wildcards")])?;
        Ok(Self { broker, options, encoder })
    }
}

#[async_trait]
impl Destination for Topic {
    fn describe(&self) -> String {
        format!("MQTT's {}", self.options.topics().first().map_or("topics", String::as_str))
    }

    fn repeats(&self) -> Repeats {
        Repeats::Count
    }

    fn limits(&self) -> Limits {
        Limits::default()
    }

    fn composer(&self, changes: &Changes) -> Result<Box<dyn Composer>> {
        <dyn Composer>::of(
            self.encoder.clone(),
            changes,
            "give each row a topic of its own, with `topic_column`; or ",
        )
    }

    async fn connect(&self, identity: &str, _: &Changes) -> Result<Box<dyn Link>> {
        let TableOptions { client_id, retain, .. } = &self.options;
        // A table may be read too, under the same id.
        let id = client_id.as_ref().map_or(Ok(identity.into()), |it| {
            self.broker.net.around.secrets.expand(&format!("{it}-out"))
        })?;
        let (session, qos) = (self.broker.connect(&id, None).await?, self.options.qos());
        refuse([
            (
                session.terms.max_qos.is_some_and(|it| it < qos),
                "option `qos`: the broker takes only a lower one",
            ),
            (*retain && !session.terms.retains, "option `retain`: the broker retains nothing"),
        ])?;
        Ok(Box::new(Publisher {
            session,
            topic: self.options.topics().first().cloned(),
            qos,
            retain: *retain,
        }))
    }
}

impl Publisher {
    fn packet(&self, place: usize, letter: &Letter) -> Result<Outgoing, Verdict> {
        let topic = self
            .topic
            .as_deref()
            .or_else(|| str::from_utf8(letter.key?).ok())
            .filter(|it| is_topic(it));
        let topic = topic.ok_or_else(|| {
            Verdict::Refused(
                "its topic is NULL or empty, or has a wildcard or a control character".into(),
            )
        })?;
        let (payload, limit) = (
            letter.value.unwrap_or_default(),
            self.session.terms.max_packet_bytes.map_or(MAX_PACKET_BYTES, |it| it as usize),
        );
        if topic.len() + payload.len() + OVERHEAD > limit {
            return Err(Verdict::Refused(format!(
                "the broker takes no packet of more than {limit} bytes"
            )));
        }
        let (id, payload) = (place as u16 + 1, Bytes::copy_from_slice(payload));
        Ok(Outgoing::Publish(Publish {
            id,
            qos: self.qos,
            retain: self.retain,
            topic: topic.into(),
            payload,
            ..Publish::default()
        }))
    }
}

#[async_trait]
impl Link for Publisher {
    async fn send(&mut self, batch: &Batch<'_>) -> Result<Vec<(usize, Verdict)>> {
        let (mut verdicts, window) =
            (Vec::new(), self.session.terms.max_in_flight.unwrap_or(IN_FLIGHT).max(1));
        let places = Vec::from_iter(batch.letters.iter().enumerate());
        for letters in places.chunks(if self.qos == 0 { usize::MAX } else { window.into() }) {
            let (mut packets, mut open) = (Vec::new(), HashSet::new());
            for (place, letter) in letters {
                match self.packet(*place, letter) {
                    Ok(packet) => {
                        packets.push(packet);
                        open.insert(*place);
                    }
                    Err(verdict) => verdicts.push((*place, verdict)),
                }
            }
            // At QoS 0, only the answer to a ping tells that the broker has read them.
            packets.extend((self.qos == 0).then_some(Outgoing::Ping));
            self.session.outgoing.send(packets).await?;
            while !open.is_empty() || self.qos == 0 {
                match self.session.next().await? {
                    Incoming::Pong => break,
                    Incoming::Received(id) => {
                        self.session.outgoing.send([Outgoing::Release(id)]).await?
                    }
                    Incoming::Settled(id, code)
                        if let Some(place) = open.take(&usize::from(id).wrapping_sub(1)) =>
                    {
                        let why = |code| format!("the broker answered: {}", reason(code));
                        match code {
                            // All of it goes again, so that no message is overtaken for good.
                            Some(code) if PASSING.contains(&code) => {
                                return Err(Error::unavailable(why(code)));
                            }
                            _ => verdicts.extend(code.map(|it| (place, Verdict::Refused(why(it))))),
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(verdicts)
    }
}
