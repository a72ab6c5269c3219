//! A URL that is asked again and again, as a feed. The cursor is the last `ETag`.

use std::time::Duration;

use async_trait::async_trait;
use freshet_core::retry::retry;
use freshet_core::{Error, Result};
use freshet_messages::web::{Method, Reply, StatusCode, Url, Web, header};
use freshet_messages::{Feed, Intake, Keeping, Message, MessageFormat, Metadata, Payload, refuse};
use serde_json::value::RawValue;

use crate::service::{Endpoint, failure};

const INTERVAL: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 10_000;

pub struct Poll {
    endpoint: Endpoint,
    /// A body may hold many records.
    is_json: bool,
}

/// Where a reply's `Link` header says that its next page is.
fn next_page(reply: &Reply, url: &Url) -> Result<Option<Url>> {
    let links = reply
        .headers
        .get_all(header::LINK)
        .iter()
        .filter_map(|it| it.to_str().ok())
        .flat_map(|it| it.split('<'));
    let is_next = |parameters: &str| {
        let relations = parameters
            .split([';', ','])
            .filter_map(|it| it.split_once('='))
            .filter(|it| it.0.trim().eq_ignore_ascii_case("rel"));
        relations
            .flat_map(|it| it.1.trim().trim_matches('"').split(' '))
            .any(|it| it.eq_ignore_ascii_case("next"))
    };
    let next = links.filter_map(|it| it.split_once('>')).find(|it| is_next(it.1));
    let own = |(target, _)| url.join(target).ok().filter(|it| it.origin() == url.origin());
    next.map(|it| {
        own(it).ok_or_else(|| {
            Error::failed("the next page is on another server, where the credentials don't go")
        })
    })
    .transpose()
}

/// What a JSON Pointer leads to, as it is written.
fn at<'a>(document: &'a RawValue, pointer: &str) -> Option<&'a RawValue> {
    pointer.split('/').skip(1).try_fold(document, |value, step| {
        match value.get().starts_with('[') {
            true => serde_json::from_str::<Vec<&RawValue>>(value.get())
                .ok()?
                .get(step.parse::<usize>().ok()?)
                .copied(),
            false => {
                let members: std::collections::HashMap<String, &RawValue> =
                    serde_json::from_str(value.get()).ok()?;
                members.get(&step.replace("~1", "/").replace("~0", "~")).copied()
            }
        }
    })
}

/// Unless it still has the `known` tag.
async fn page(web: &Web, url: &Url, known: Option<&str>) -> Result<Reply> {
    let request = known.iter().fold(web.request(Method::GET, url.clone()), |it, tag| {
        it.header(header::IF_NONE_MATCH, *tag)
    });
    match web.ask(request).await? {
        reply if reply.status.is_success() || reply.status == StatusCode::NOT_MODIFIED => Ok(reply),
        reply => Err(failure(web, &reply).await),
    }
}

impl Poll {
    pub fn new(endpoint: Endpoint, payload: &Payload) -> Result<Self> {
        let is_json = payload.is(MessageFormat::Json) || payload.is(MessageFormat::DebeziumJson);
        refuse([(
            !is_json && endpoint.options.records_path.is_some(),
            "option `records_path` applies only to JSON",
        )])?;
        Ok(Self { endpoint, is_json })
    }

    /// A document, each item of an array, or else each line, so that a broken one is a reject of its own.
    fn push(&self, body: &[u8], intake: &mut Intake) {
        let (address, body) = (
            self.endpoint.describe(),
            if self.is_json { body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body) } else { body },
        );
        let mut push = |value, flaw| {
            intake.push(Message {
                address: &address,
                value: Some(value),
                flaw,
                ..Message::default()
            })
        };
        let pointer = self.endpoint.options.records_path.as_deref();
        match serde_json::from_slice::<&RawValue>(body)
            .map(|it| at(it, pointer.unwrap_or_default()))
        {
            _ if body.is_empty() => {}
            _ if !self.is_json => push(body, None),
            Ok(Some(found)) if found.get() == "null" => {}
            Ok(Some(found)) => serde_json::from_str(found.get())
                .unwrap_or(vec![found])
                .iter()
                .for_each(|it| push(it.get().as_bytes(), None)),
            _ if pointer.is_some() => push(body, Some("the reply has nothing at `records_path`")),
            _ => body
                .split(|it| *it == b'\n')
                .filter(|it| !it.trim_ascii().is_empty())
                .for_each(|it| push(it, None)),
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
                let ask = || page(&web, &own, known.as_deref());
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
