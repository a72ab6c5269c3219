//! Subscriptions as a feed. At QoS 1 and 2 a pipeline has a lasting session, and acknowledges what it has spooled.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use freshet_core::{Error, Result};
use freshet_messages::{Feed, Intake, Keeping, Message, Metadata, damaged_cursor, fact, refuse};
use serde::{Deserialize, Serialize};

use crate::options::{TableOptions, Version, is_text};
use crate::packets::{Incoming, Outgoing, Publish};
use crate::session::{Broker, KEEP_ALIVE, Session};
use crate::sparkplug::Births;

const RETAINED: &str = "\0retained";
const SESSION_EXPIRY: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Topics {
    broker: Broker,
    options: TableOptions,
    is_sparkplug: bool,
}

/// The feed's cursor.
#[derive(Default, Serialize, Deserialize)]
struct Memory {
    /// What the session is subscribed to, and for which life of the pipeline and QoS.
    filters: Vec<String>,
    terms: String,
    births: Births,
}

impl Memory {
    fn read(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|_| damaged_cursor())
    }

    fn text(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

impl Topics {
    pub fn new(broker: Broker, options: TableOptions, is_sparkplug: bool) -> Result<Self> {
        refuse([
            (options.topics().is_empty(), "a table with `topic_column` can only be written"),
            (
                !options.topics().iter().all(|it| is_text(it) && rumqttc::valid_filter(it)),
                "option `topic`: `+` must be a whole level, and `#` the last",
            ),
            (
                options.session_expiry.is_some()
                    && (broker.version() == Version::Three || options.qos() == 0),
                "option `session_expiry` needs version 5, and QoS 1 or 2",
            ),
        ])?;
        Ok(Self { broker, options, is_sparkplug })
    }

    /// True if that has changed the memory.
    fn take(&self, publish: &Publish, memory: &mut Memory, intake: &mut Intake) -> bool {
        let Publish { topic, payload, retain, properties, .. } = publish;

        let own = properties.iter().map(|it| (it.0.as_str(), Some(it.1.as_bytes())));
        let headers = Vec::from_iter(own.chain(retain.then_some((RETAINED, Some(&[][..])))));
        // An empty one only clears what is retained.
        let message = Message {
            address: topic,
            value: Some(&payload[..]).filter(|it| !it.is_empty()),
            headers: &headers,
            ..Message::default()
        };
        if self.is_sparkplug {
            return memory.births.take(message, |it| intake.push(it));
        }
        intake.push(message);
        false
    }

    fn check(&self, granted: &[Result<u8, String>]) -> Result<()> {
        self.options.topics().iter().zip(granted).try_for_each(|(filter, granted)| match granted {
            Err(why) => Err(Error::failed(format!(
                "the broker refused the subscription to {filter}: {why}"
            ))),
            Ok(0) if self.options.qos() > 0 => {
                Err(Error::failed(format!("the broker grants only QoS 0 for {filter}"))
                    .with_help("set `qos = 0`"))
            }
            Ok(_) => Ok(()),
        })
    }

    async fn listen(&self, session: &mut Session, intake: &mut Intake) -> Result<()> {
        let mut memory = intake.session(Memory::read)?.unwrap_or_default();
        let (filters, qos, has_session) =
            (self.options.topics(), self.options.qos(), session.terms.has_session);
        let terms = format!("{} {qos}", intake.life().unwrap_or_default());
        if !has_session {
            memory.filters.clear();
            intake.move_to(&memory.text());
            intake.missed().await?;
        }
        let (is_known, mut is_subscribed) =
            (memory.filters == filters && memory.terms == terms, false);
        let dropped = memory.filters.iter().filter(|it| !filters.contains(it));
        let mut answers = Vec::from_iter(dropped.cloned().map(Outgoing::Unsubscribe));
        // It always subscribes, since a connection may have broken between a new session and its subscription.
        answers.push(Outgoing::Subscribe {
            filters: filters.into(),
            qos,
            wants_retained: !is_known,
        });
        // Version 3.1.1 has no way to decline retained messages.
        let declines = is_known && self.broker.version() == Version::Three;
        let is_wanted = |publish: &Publish| !(declines && publish.retain && !publish.is_resent);
        let quiet = Duration::from_secs(
            session.terms.keep_alive.filter(|it| *it > 0).unwrap_or(KEEP_ALIVE).into(),
        )
        .min(self.broker.net.timeout)
            / 2;
        // It has caught up when nothing comes between a ping and its answer.
        let (mut is_told, mut is_caught_up, mut ping, mut pinged_at, mut heard_at) =
            (false, false, None, Instant::now(), Instant::now());
        loop {
            if is_subscribed && !std::mem::replace(&mut is_told, true) {
                intake.connected(true).await?;
            }
            if ping.is_none() && is_subscribed && (!is_caught_up || pinged_at.elapsed() > quiet) {
                answers.push(Outgoing::Ping);
                (ping, pinged_at) = (Some(true), Instant::now());
            }
            session.outgoing.send(std::mem::take(&mut answers)).await?;
            let (mut is_quiet, mut has_changed, sent_at) = (false, false, Instant::now());
            let take = |intake: &mut Intake, packet: Result<Incoming>| {
                match packet? {
                    Incoming::Publish(publish) => {
                        has_changed |=
                            is_wanted(&publish) && self.take(&publish, &mut memory, intake);
                        (ping, is_quiet) = (ping.map(|_| false), false);
                        answers.extend(publish.answer());
                    }
                    Incoming::Released(id) => answers.push(Outgoing::Complete(id)),
                    Incoming::Pong => is_quiet = ping.take() == Some(true) && answers.is_empty(),
                    Incoming::Subscribed(granted) => {
                        self.check(&granted)?;
                        (memory.filters, memory.terms, is_subscribed, has_changed) =
                            (filters.into(), terms.clone(), true, true);
                    }
                    _ => {}
                }
                Ok(())
            };
            let count = intake.collect(&mut session.incoming, take).await;
            // Once for them all, since the text has every birth that there has been.
            if has_changed {
                intake.move_to(&memory.text());
            }
            intake.flush().await?;
            if count? > 0 {
                heard_at = Instant::now();
            } else if (ping.is_some() || !is_subscribed)
                && sent_at.duration_since(heard_at.max(pinged_at)) > self.broker.net.timeout
            {
                return Err(self.broker.net.silence());
            }
            if is_quiet {
                is_caught_up = true;
                intake.caught_up().await?;
            }
        }
    }
}

#[async_trait]
impl Feed for Topics {
    fn describe(&self) -> String {
        format!("MQTT's {}", self.options.topics().join(", "))
    }

    fn keeping(&self) -> Keeping {
        if self.options.qos() == 0 { Keeping::Forgets } else { Keeping::AwaitsAcknowledgement }
    }

    fn metadata(&self) -> &'static [(&'static str, Metadata)] {
        &[
            ("topic", Metadata::Text(fact::ADDRESS)),
            ("retained", Metadata::Flag(RETAINED)),
            ("timestamp", Metadata::Timestamp),
            ("headers", Metadata::Headers),
            ("offset", Metadata::Offset),
        ]
    }

    async fn read(&self, intake: &mut Intake) -> Result<()> {
        let (is_pipeline, expiry) = (
            intake.life().is_some(),
            self.options.session_expiry.map_or(SESSION_EXPIRY, |it| it.0),
        );
        let id = match self.options.client_id.as_ref().filter(|_| is_pipeline) {
            Some(id) => self.broker.net.around.secrets.expand(id)?,
            None => intake.identity().await?,
        };
        let lasts = (is_pipeline && self.options.qos() > 0)
            .then(|| expiry.as_secs().try_into().unwrap_or(u32::MAX));
        let mut session = self.broker.connect(&id, lasts).await?;
        let ended = self.listen(&mut session, intake).await;
        session.close().await;
        ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let stored = r##"{"filters":["spBv1.0/#"],"terms":"9de6f17d-c793-4ffb-87e4-9412964d7b32 1","births":{"g/n/d":{"names":{"1":"rpm"},"types":{"rpm":3}}}}"##;
        assert_eq!(Memory::read(stored).unwrap().text(), stored);
        assert!(Memory::read(&stored[1..]).is_err_and(|it| it.to_string().contains("damaged")));
    }
}
