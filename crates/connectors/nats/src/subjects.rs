//! Core subjects as a feed.

use async_trait::async_trait;
use freshet_core::{Error, Result};
use freshet_messages::{Feed, Intake, Keeping, Message, Metadata};

use crate::client::{METADATA, Servers, headers, is_echo};

pub struct Subjects {
    pub servers: Servers,
    pub subject: String,
    pub queue_group: Option<String>,
}

#[async_trait]
impl Feed for Subjects {
    fn describe(&self) -> String {
        format!("NATS's {}", self.subject)
    }

    fn keeping(&self) -> Keeping {
        Keeping::Forgets
    }

    fn metadata(&self) -> &'static [(&'static str, Metadata)] {
        &METADATA[..4]
    }

    async fn read(&self, intake: &mut Intake) -> Result<()> {
        let (own, subject) = (self.servers.connect().await?, self.subject.clone());
        // A query would take the group's messages, and drop them.
        let subscribed = match self.queue_group.clone().filter(|_| intake.life().is_some()) {
            Some(group) => own.client.queue_subscribe(subject, group).await,
            None => own.client.subscribe(subject).await,
        };
        let mut messages = subscribed.map_err(Error::unavailable)?;
        own.round_trip().await?;
        intake.connected(false).await?;
        loop {
            intake.caught_up().await?;
            let take = |intake: &mut Intake, it: async_nats::Message| {
                if is_echo(&it.subject) {
                    return Ok(());
                }
                intake.push(Message {
                    address: &it.subject,
                    value: Some(&it.payload),
                    headers: &headers(&it),
                    ..Message::default()
                });
                Ok(())
            };
            intake.gather(&mut messages, take).await?;
            own.check()?;
        }
    }
}
