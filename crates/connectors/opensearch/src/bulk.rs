//! An index as a destination. Every document has an id, its key or else its letter's, so a repeat changes nothing.

use std::collections::HashMap;

use async_trait::async_trait;
use freshet_core::sink::Changes;
use freshet_core::{Error, ErrorKind, Result};
use freshet_messages::web::{Method, StatusCode, Url, Web, header};
use freshet_messages::{Batch, Composer, Destination, Encoder, Limits, Link, Repeats, Verdict};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Cluster;

const MAX_ID_BYTES: usize = 512;

pub struct Index {
    pub cluster: Cluster,
    pub name: String,
    pub encoder: Encoder,
}

struct Bulk {
    web: Web,
    url: Url,
}

#[derive(Deserialize)]
struct Answer {
    /// Each under the name of its action.
    items: Vec<HashMap<String, Item>>,
}

#[derive(Deserialize)]
struct Item {
    status: u16,
    #[serde(default)]
    error: Value,
}

#[async_trait]
impl Destination for Index {
    fn describe(&self) -> String {
        format!("the index {}", self.name)
    }

    fn repeats(&self) -> Repeats {
        Repeats::AreDropped("")
    }

    fn limits(&self) -> Limits {
        Limits { letters: 5000, ..Limits::default() }
    }

    fn composer(&self, changes: &Changes) -> Result<Box<dyn Composer>> {
        <dyn Composer>::of(
            self.encoder.keyed_like(changes),
            changes,
            "name the columns that tell its rows apart in `key`; or ",
        )
    }

    async fn connect(&self, _: &str, _: &Changes) -> Result<Box<dyn Link>> {
        let web = self.cluster.web()?;
        let mut url = web.below([self.name.as_str(), "_bulk"]);
        url.query_pairs_mut().append_pair("filter_path", "items.*.status,items.*.error");
        // A user who may only write is refused this, but is known.
        let reply = web.ask(web.request(Method::GET, web.url.clone())).await?;
        if reply.status.is_success() || reply.status == StatusCode::FORBIDDEN {
            Ok(Box::new(Bulk { web, url }))
        } else {
            Err(web.error(&reply))
        }
    }
}

impl Bulk {
    fn verdict(&self, action: &str, Item { status, error }: &Item) -> Result<Option<Verdict>> {
        let (kind, reason) = (
            error["type"].as_str().unwrap_or_default(),
            error["reason"].as_str().unwrap_or_default(),
        );
        let cause =
            error["caused_by"]["reason"].as_str().map_or(String::new(), |it| format!(": {it}"));
        let why = || self.web.shown(&format!("{kind}: {reason}{cause}"));
        Ok(match (action, status, kind) {
            (_, 200..=299, _) | ("delete", 404, _) | ("create", 409, _) => None,
            (_, 409 | 429 | 500.., _)
            | (_, _, "cluster_block_exception" | "index_closed_exception") => {
                Some(Verdict::Later(why()))
            }
            // These come as a bad request, though no document is to blame.
            _ if reason.contains("shards open") => Some(Verdict::Later(why())),
            _ if ["no write index", "op_type of create"].iter().any(|it| reason.contains(it)) => {
                return Err(Error::failed(why()));
            }
            (_, 401 | 403 | 404, _) | (_, _, "invalid_index_name_exception") => {
                return Err(Error::failed(why()));
            }
            _ => Some(Verdict::Refused(why())),
        })
    }
}

#[async_trait]
impl Link for Bulk {
    async fn send(&mut self, batch: &Batch<'_>) -> Result<Vec<(usize, Verdict)>> {
        // Only a key's last letter is sent, so none that is tried again can overtake a later one.
        let last: HashMap<_, _> =
            batch.letters.iter().enumerate().map(|(place, it)| (it.key, place)).collect();
        let (mut body, mut sent, mut verdicts) = (Vec::new(), Vec::new(), Vec::new());
        for (place, letter) in batch
            .letters
            .iter()
            .enumerate()
            .filter(|(place, it)| it.key.is_none() || last[&it.key] == *place)
        {
            let (action, id) = match letter.key {
                Some(key) if !(1..=MAX_ID_BYTES).contains(&key.len()) => {
                    verdicts.extend(letter.value.map(|_| {
                        (
                            place,
                            Verdict::Refused(format!(
                                "its key must have from 1 to {MAX_ID_BYTES} bytes"
                            )),
                        )
                    }));
                    continue;
                }
                Some(key) => (
                    if letter.value.is_some() { "index" } else { "delete" },
                    String::from_utf8_lossy(key).into_owned(),
                ),
                // A data stream takes no other action.
                None => ("create", batch.id_of(letter)),
            };
            let head = json!({action: {"_id": id}}).to_string();
            [Some(head.as_bytes()), letter.value]
                .into_iter()
                .flatten()
                .for_each(|it| body.extend(it.iter().chain(b"\n")));
            sent.push(place);
        }
        if sent.is_empty() {
            return Ok(verdicts);
        }
        let request = self
            .web
            .request(Method::POST, self.url.clone())
            .header(header::CONTENT_TYPE, "application/x-ndjson");
        let answer: Answer = match self.web.ask(request.body(body)).await? {
            reply if reply.status.is_success() => reply.json()?,
            reply if reply.status == StatusCode::PAYLOAD_TOO_LARGE => {
                return Err(self.web.error(&reply).with_kind(ErrorKind::Data));
            }
            reply => return Err(self.web.error(&reply)),
        };
        if answer.items.len() != sent.len() {
            return Err(Error::failed("the reply doesn't tell of each document"));
        }
        for (place, (action, item)) in sent.into_iter().zip(answer.items.iter().flatten()) {
            verdicts.extend(self.verdict(action, item)?.map(|it| (place, it)));
        }
        Ok(verdicts)
    }
}
