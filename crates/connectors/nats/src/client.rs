//! One connection to a server. The library would mend a broken one in silence, so a client is used only until its
//! first break.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use async_nats::{ConnectErrorKind, ConnectOptions, Event, ServerAddr, ServerError};
use freshet_core::connector::Surroundings;
use freshet_core::options::{Options, part};
use freshet_core::{Error, Result, Secret};
use freshet_messages::net::{Net, broken, credentials_in, guard_credentials};
use freshet_messages::{Header, Metadata, fact, refuse};
use futures::StreamExt;
use reqwest::Url;
use tokio::sync::watch;

use crate::options::ConnectionOptions;

pub const METADATA: &[(&str, Metadata)] = &[
    ("subject", Metadata::Text(fact::ADDRESS)),
    ("timestamp", Metadata::Timestamp),
    ("headers", Metadata::Headers),
    ("offset", Metadata::Offset),
    ("sequence", Metadata::Text(fact::ID)),
];

#[derive(Clone)]
pub struct Servers {
    options: Arc<ConnectionOptions>,
    pub net: Net,
}

pub struct Client {
    pub client: async_nats::Client,
    net: Net,
    /// Its first.
    trouble: watch::Receiver<Option<Error>>,
}

/// What the name of a client's own subjects begins with.
const INBOX: &str = "_INBOX.";
/// What the subject of a round trip ends in.
const ECHO: &str = ".freshet";

pub fn is_echo(subject: &str) -> bool {
    subject.starts_with(INBOX) && subject.ends_with(ECHO)
}

pub fn headers(message: &async_nats::Message) -> Vec<Header<'_>> {
    let all = message.headers.iter().flat_map(|it| it.iter());
    all.map(|(name, values)| (name.as_ref(), values.last().map(|it| it.as_str().as_bytes())))
        .collect()
}

fn trouble_of(event: Event) -> Option<Error> {
    match event {
        Event::ServerError(ServerError::Other(text))
            if text.to_lowercase().starts_with("permissions violation") =>
        {
            let help = text.contains(INBOX).then(|| {
                format!("the user must be allowed to publish and subscribe to `{INBOX}>`")
            });
            Some(Error::failed(text).or_help(help))
        }
        Event::Connected | Event::LameDuckMode | Event::Draining => None,
        Event::SlowConsumer(_) => {
            Some(Error::unavailable("messages came faster than they could be taken"))
        }
        other => Some(Error::unavailable(other)),
    }
}

impl Servers {
    pub fn new(written: &Options, around: &Surroundings) -> Result<Self> {
        let own: ConnectionOptions = part(written)?;
        let ways = [
            own.username.is_some(),
            own.token.is_some(),
            own.nkey.is_some(),
            own.credentials_file.is_some(),
        ];
        refuse([
            (
                own.username.is_some() != own.password.is_some(),
                "the options `username` and `password` go together",
            ),
            (
                ways.iter().filter(|it| **it).count() > 1,
                "give only one of `username`, `token`, `nkey` and `credentials_file`",
            ),
        ])?;
        Ok(Self { options: own.into(), net: Net::new(written, around)? })
    }

    fn urls(&self) -> Result<Vec<Url>> {
        let parse = |text: &str| {
            let url = Url::parse(&if text.contains("://") {
                text.into()
            } else {
                format!("nats://{text}")
            })
            .ok();
            url.filter(|it| matches!(it.scheme(), "nats" | "tls") && it.has_host()).ok_or_else(
                || Error::invalid("option `urls`: each must be like 'nats://host:4222'"),
            )
        };
        self.options
            .urls
            .reveal(&self.net.around.secrets)?
            .split(',')
            .map(str::trim)
            .map(parse)
            .collect()
    }

    /// Also says whether that sends a secret.
    fn signed_in(&self, url: &Url) -> Result<(ConnectOptions, bool)> {
        let (own, around, new) = (&self.options, &self.net.around, ConnectOptions::new());
        let reveal = |it: &Secret| it.reveal(&around.secrets);
        Ok(match (own.as_ref(), credentials_in(url)) {
            (ConnectionOptions { username: Some(user), password: Some(it), .. }, _) => {
                (new.user_and_password(around.secrets.expand(user)?, reveal(it)?), true)
            }
            (ConnectionOptions { token: Some(it), .. }, _) => (new.token(reveal(it)?), true),
            (ConnectionOptions { nkey: Some(it), .. }, _) => (new.nkey(reveal(it)?), false),
            (ConnectionOptions { credentials_file: Some(file), .. }, _) => {
                let read = new
                    .credentials(&String::from_utf8_lossy(&around.read("credentials_file", file)?));
                (
                    read.map_err(|_| {
                        Error::invalid("option `credentials_file`: it has no JWT and seed")
                    })?,
                    false,
                )
            }
            (_, (Some(user), Some(password))) => (new.user_and_password(user, password), true),
            (_, (Some(token), None)) => (new.token(token), true),
            _ => (new, false),
        })
    }

    /// To the first server that answers.
    pub async fn connect(&self) -> Result<Client> {
        let (urls, mut last) = (self.urls()?, Error::invalid("option `urls` is empty"));
        let has_tls = self.net.has_certificates() || urls.iter().any(|it| it.scheme() == "tls");
        for url in &urls {
            let ((mut options, has_secret), host) =
                (self.signed_in(url)?, url.host_str().unwrap_or_default());
            guard_credentials(
                has_secret && !has_tls && !self.options.allow_plaintext,
                host,
                "use `tls://`, or else add `allow_plaintext = true`",
            )?;
            if let Some(tls) = self.net.tls(has_tls)? {
                options = options.tls_client_config(tls).require_tls(true);
            }
            let (note, trouble) = watch::channel(None::<Error>);
            let options = options
                .name("freshet")
                .ignore_discovered_servers()
                .max_reconnects(1)
                .connection_timeout(self.net.timeout)
                .request_timeout(Some(self.net.timeout))
                .ping_interval(self.net.timeout / 2)
                .event_callback(move |event| {
                    note.send_if_modified(|it| {
                        it.is_none() && trouble_of(event).map(|error| it.insert(error)).is_some()
                    });
                    async {}
                });
            let place = format!("{host}:{}", url.port().unwrap_or(4222));
            let address: ServerAddr = place.parse().map_err(Error::invalid)?;
            last = match self.net.within(async { Ok(options.connect(address).await) }).await {
                Ok(Ok(client)) => return Ok(Client { client, net: self.net.clone(), trouble }),
                Ok(Err(error))
                    if matches!(
                        error.kind(),
                        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation
                    ) =>
                {
                    return Err(Error::failed(error.kind())
                        .context(place)
                        .with_help("check the connection's credentials"));
                }
                Ok(Err(error)) => broken(&error),
                Err(silence) => silence,
            }
            .context(place);
        }
        Err(last)
    }
}

impl Client {
    pub fn check(&self) -> Result<()> {
        let has_broken = self.client.statistics().connects.load(SeqCst) > 1;
        self.trouble
            .borrow()
            .clone()
            .or(has_broken.then(|| Error::unavailable("the connection was broken")))
            .map_or(Ok(()), Err)
    }

    /// Gives up on `work` at the first trouble.
    pub async fn watching<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut trouble = self.trouble.clone();
        tokio::select! {
            biased;
            error = async { trouble.wait_for(Option::is_some).await.ok().and_then(|it| it.clone()) } => {
                Err(error.unwrap_or_else(|| Error::unavailable("the connection has ended")))
            }
            done = work => done,
        }
    }

    /// Returns once the server has handled all that was sent. The library's `flush` only writes.
    pub async fn round_trip(&self) -> Result<()> {
        let ask = async {
            let subject = self.client.new_inbox() + ECHO;
            let mut echoes =
                self.client.subscribe(subject.clone()).await.map_err(Error::unavailable)?;
            self.client.publish(subject, Default::default()).await.map_err(Error::unavailable)?;
            echoes
                .next()
                .await
                .map(drop)
                .ok_or_else(|| Error::unavailable("the connection has ended"))
        };
        self.watching(self.net.within(ask)).await.and_then(|()| self.check())
    }
}
