//! A connection to a broker.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use freshet_core::connector::Surroundings;
use freshet_core::options::{Options, part};
use freshet_core::{Error, Result};
use freshet_messages::net::{Net, Socket, broken, guard_credentials};
use freshet_messages::refuse;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, WriteHalf};

use crate::options::{ConnectionOptions, Version};
use crate::packets::{Incoming, Outgoing, Terms};

/// In seconds. AWS takes no less than 30.
pub const KEEP_ALIVE: u16 = 60;

#[derive(Clone)]
pub struct Broker {
    options: Arc<ConnectionOptions>,
    pub net: Net,
}

pub struct Session {
    pub terms: Terms,
    pub incoming: BoxStream<'static, Result<Incoming>>,
    pub outgoing: Writer,
}

pub struct Writer {
    socket: WriteHalf<Box<dyn Socket>>,
    version: Version,
    net: Net,
}

impl Broker {
    pub fn new(written: &Options, around: &Surroundings) -> Result<Self> {
        let options: ConnectionOptions = part(written)?;
        refuse([
            (
                options.host.contains("://"),
                "option `host`: it must be a name or an address, and no URL",
            ),
            (
                options.password.is_some() && options.username.is_none(),
                "option `password`: it needs `username`",
            ),
        ])?;
        Ok(Self { options: options.into(), net: Net::new(written, around)? })
    }

    pub fn version(&self) -> Version {
        self.options.version.unwrap_or_default()
    }

    /// With a session that `lasts` so many seconds, or else a clean one.
    pub async fn connect(&self, client_id: &str, lasts: Option<u32>) -> Result<Session> {
        let (own, net, secrets, version) =
            (&self.options, &self.net, &self.net.around.secrets, self.version());
        let (host, has_tls) =
            (secrets.expand(&own.host)?, own.tls.unwrap_or(net.has_certificates()));
        guard_credentials(
            own.password.is_some() && !has_tls && !own.allow_plaintext,
            &host,
            "add `tls = true`, or else `allow_plaintext = true`",
        )?;
        let password = own.password.as_ref().map(|it| it.reveal(secrets)).transpose()?;
        let login = own
            .username
            .as_ref()
            .map(|it| secrets.expand(it))
            .transpose()?
            .map(|it| (it, password.unwrap_or_default()));
        let (reader, socket) = tokio::io::split(
            net.dial(&host, own.port.unwrap_or(if has_tls { 8883 } else { 1883 }), has_tls).await?,
        );
        let packets = stream::try_unfold(
            (reader, BytesMut::new()),
            move |(mut reader, mut bytes)| async move {
                loop {
                    if let Some(packet) = version.decode(&mut bytes)? {
                        return Ok(Some((packet, (reader, bytes))));
                    }
                    bytes.reserve(16 << 10);
                    if reader.read_buf(&mut bytes).await.map_err(|it| broken(&it))? == 0 {
                        return Err(Error::unavailable("the broker has closed the connection"));
                    }
                }
            },
        );
        let (mut incoming, mut outgoing) =
            (packets.fuse().boxed(), Writer { socket, version, net: net.clone() });
        outgoing
            .send([Outgoing::Connect {
                client_id: client_id.into(),
                keep_alive: KEEP_ALIVE,
                lasts,
                login,
            }])
            .await?;
        match net.within(async { incoming.next().await.transpose() }).await? {
            Some(Incoming::Connected(terms)) => Ok(Session { terms, incoming, outgoing }),
            _ => Err(Error::failed("the server is no MQTT broker")),
        }
    }
}

impl Writer {
    pub async fn send(&mut self, packets: impl IntoIterator<Item = Outgoing>) -> Result<()> {
        let mut bytes = BytesMut::new();
        packets.into_iter().try_for_each(|it| self.version.encode(it, &mut bytes))?;
        let write = async {
            self.socket
                .write_all(&bytes)
                .await
                .and(self.socket.flush().await)
                .map_err(|it| broken(&it))
        };
        self.net.within(write).await
    }
}

impl Session {
    pub async fn next(&mut self) -> Result<Incoming> {
        let next = async {
            self.incoming
                .next()
                .await
                .unwrap_or_else(|| Err(Error::unavailable("the connection has ended")))
        };
        self.outgoing.net.within(next).await
    }

    /// Waits for the broker to close, since a reset could take the last acknowledgements with it.
    pub async fn close(mut self) {
        if self.outgoing.send([Outgoing::Disconnect]).await.is_ok() {
            _ = tokio::time::timeout(Duration::from_secs(1), self.incoming.count()).await;
        }
    }
}
