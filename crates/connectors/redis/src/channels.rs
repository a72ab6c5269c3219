//! Channels as a feed.

use async_trait::async_trait;
use freshet_core::Result;
use freshet_messages::{Feed, Intake, Keeping, Message, Metadata, fact};

use crate::client::{Server, explain};

pub struct Channels {
    pub server: Server,
    pub names: Vec<String>,
}

pub fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?', '['])
}

#[async_trait]
impl Feed for Channels {
    fn describe(&self) -> String {
        format!("Redis's channel {}", self.names.join(", "))
    }

    fn keeping(&self) -> Keeping {
        Keeping::Forgets
    }

    fn metadata(&self) -> &'static [(&'static str, Metadata)] {
        &[
            ("channel", Metadata::Text(fact::ADDRESS)),
            ("timestamp", Metadata::Timestamp),
            ("offset", Metadata::Offset),
        ]
    }

    async fn read(&self, intake: &mut Intake) -> Result<()> {
        let (net, (mut commands, mut messages)) =
            (&self.server.net, self.server.subscriber().await?.split());
        for name in &self.names {
            let subscribe = async {
                if is_pattern(name) {
                    commands.psubscribe(name).await
                } else {
                    commands.subscribe(name).await
                }
                .map_err(explain)
            };
            net.within(subscribe).await?;
        }
        let mut is_first = true;
        loop {
            // Only a connection that is subscribed answers with a list.
            let pong = net
                .within(async {
                    commands
                        .ping::<redis::Value>()
                        .await
                        .and_then(|it| it.extract_error())
                        .map_err(explain)
                })
                .await?;
            if pong.as_sequence().is_none() {
                return Err(freshet_core::Error::failed("the server refused the subscription"));
            } else if std::mem::take(&mut is_first) {
                intake.connected(false).await?;
                intake.caught_up().await?;
            }
            let take = |intake: &mut Intake, it: redis::Msg| {
                intake.push(Message {
                    address: it.get_channel_name(),
                    value: Some(it.get_payload_bytes()),
                    ..Message::default()
                });
                Ok(())
            };
            while intake.gather(&mut messages, take).await? > 0 {}
        }
    }
}
