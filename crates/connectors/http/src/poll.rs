//! A URL that is asked again and again, as a feed. The cursor is the last `ETag`.

use std::time::Duration;

use async_trait::async_trait;
use freshet_core::Result;
use freshet_core::retry::retry;
use freshet_messages::web::{Method, Reply, StatusCode, Url, Web, header};
use freshet_messages::{Feed, Intake, Keeping, Message, Metadata, Payload, refuse};

use crate::pages::{each_record, next_page};
use crate::service::{Endpoint, failure};

const INTERVAL: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 10_000;

pub struct Poll {
    endpoint: Endpoint,
    /// A body may hold many records.
    is_json: bool,
}

/// Unless it still has the `known` tag.
async fn page(web: &Web, url: &Url, known: Option<&str>, intake: &Intake) -> Result<Reply> {
    let request = known.iter().fold(web.request(Method::GET, url.clone()), |it, tag| {
        it.header(header::IF_NONE_MATCH, *tag)
    });
    match web.ask(request).await? {
        reply if reply.status.is_success() || reply.status == StatusCode::NOT_MODIFIED => Ok(reply),
        reply => Err(failure(web, &reply, intake).await),
    }
}

impl Poll {
    pub fn new(endpoint: Endpoint, payload: &Payload) -> Result<Self> {
        let is_json = payload.is_json();
        refuse([(
            !is_json && endpoint.options.records_path.is_some(),
            "option `records_path` applies only to JSON",
        )])?;
        Ok(Self { endpoint, is_json })
    }

    fn push(&self, body: &[u8], intake: &mut Intake) {
        let (address, pointer) =
            (self.endpoint.describe(), self.endpoint.options.records_path.as_deref());
        let mut push = |value: &[u8], flaw: Option<&str>| {
            intake.push(Message {
                address: &address,
                value: Some(value),
                flaw,
                ..Message::default()
            })
        };
        if self.is_json {
            each_record(body, pointer, push);
        } else if !body.is_empty() {
            push(body, None);
        }
    }
}

#[async_trait]
impl Feed for Poll {
    fn describe(&self) -> String {
        format!("polls of {}", self.endpoint.describe())
    }

    fn keeping(&self) -> Keeping {
        Keeping::Forgets
    }

    fn metadata(&self) -> &'static [(&'static str, Metadata)] {
        &[("timestamp", Metadata::Timestamp), ("offset", Metadata::Offset)]
    }

    async fn read(&self, intake: &mut Intake) -> Result<()> {
        let ((web, first), mut is_told) = (self.endpoint.open()?, false);
        let mut times =
            tokio::time::interval(self.endpoint.options.poll_interval.map_or(INTERVAL, |it| it.0));
        times.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            times.tick().await;
            let (mut url, mut pages) = (Some(first.clone()), 0);
            while let Some(own) = url.take() {
                let known = intake.cursor().filter(|it| pages == 0 && !it.is_empty());
                // To begin again would repeat the pages before it.
                let ask = || page(&web, &own, known.as_deref(), intake);
                let reply = if pages == 0 {
                    ask().await
                } else {
                    retry("get a poll's next page", ask).await
                }?;
                if !std::mem::replace(&mut is_told, true) {
                    intake.connected(false).await?;
                }
                if reply.status == StatusCode::NOT_MODIFIED {
                    break;
                }
                (url, pages) = (next_page(&reply, &own)?, pages + 1);
                refuse([(pages > MAX_PAGES, "a poll has more than 10,000 pages")])?;
                intake.wait_for_room().await?;
                self.push(&reply.body, intake);
                // One page's tag says nothing of the others.
                intake.move_to(
                    reply
                        .header(header::ETAG)
                        .filter(|_| pages == 1 && url.is_none())
                        .unwrap_or_default(),
                );
                intake.flush().await?;
            }
            intake.caught_up().await?;
        }
    }
}
