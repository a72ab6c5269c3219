//! A connection to a server.

use std::sync::Arc;

use freshet_core::connector::Surroundings;
use freshet_core::options::{Options, part};
use freshet_core::{Error, Result};
use freshet_messages::net::{Net, Socket, broken, credentials_in, guard_credentials};
use redis::aio::{MultiplexedConnection, PubSub};
use redis::{
    AsyncConnectionConfig, Cmd, ErrorKind, FromRedisValue, Pipeline, RedisConnectionInfo,
    RedisError,
};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use crate::options::ConnectionOptions;

/// What a server says while it starts, is busy or full, or has become a replica.
const PASSING: [&str; 11] = [
    "LOADING",
    "BUSY",
    "TRYAGAIN",
    "OOM",
    "READONLY",
    "MASTERDOWN",
    "MISCONF",
    "NOREPLICAS",
    "CLUSTERDOWN",
    "UNBLOCKED",
    "max number of clients",
];

#[derive(Clone)]
pub struct Server {
    options: Arc<ConnectionOptions>,
    pub net: Net,
}

pub struct Client {
    connection: MultiplexedConnection,
    net: Net,
    _driver: AbortOnDropHandle<()>,
}

pub fn explain(error: RedisError) -> Error {
    let first = error.clone().into_server_errors().and_then(|it| it.first().map(|it| it.1.clone()));
    let said = first.map(|it| (it.code().to_owned(), it.details().unwrap_or_default().to_owned()));
    match (error.kind(), said) {
        (ErrorKind::Io, _) => broken(&error),
        (_, Some((code, text))) if PASSING.iter().any(|it| code == *it || text.starts_with(it)) => {
            Error::unavailable(format!("{code} {text}"))
        }
        (_, Some((code, _))) if ["MOVED", "CROSSSLOT"].contains(&code.as_str()) => {
            Error::failed("Redis Cluster is not built")
        }
        (_, Some((code, text))) => Error::failed(format!("{code} {text}")),
        // An error of the handshake has only its text.
        _ if error.is_connection_dropped()
            || error.is_timeout()
            || ["max number of clients", "is busy", "is loading"]
                .iter()
                .any(|it| error.to_string().contains(it)) =>
        {
            Error::unavailable(error)
        }
        _ => Error::failed(error),
    }
}

impl Server {
    pub fn new(written: &Options, around: &Surroundings) -> Result<Self> {
        Ok(Self { options: Arc::new(part(written)?), net: Net::new(written, around)? })
    }

    async fn dial(&self) -> Result<(RedisConnectionInfo, Box<dyn Socket>)> {
        let (own, secrets) = (&self.options, &self.net.around.secrets);
        let wrong = || Error::invalid("option `url`: it must be like 'redis://host:6379/0'");
        let url = Url::parse(&own.url.reveal(secrets)?)
            .ok()
            .filter(|it| matches!(it.scheme(), "redis" | "rediss") && it.query().is_none())
            .ok_or_else(wrong)?;
        let (host, has_tls, (username, password)) =
            (url.host_str().ok_or_else(wrong)?, url.scheme() == "rediss", credentials_in(&url));
        let database = Some(url.path().trim_matches('/'))
            .filter(|it| !it.is_empty())
            .map_or(Ok(0), str::parse)
            .map_err(|_| wrong())?;
        let mut info = RedisConnectionInfo::default().set_db(database).set_skip_set_lib_name();
        if let Some(username) =
            own.username.as_ref().map(|it| secrets.expand(it)).transpose()?.or(username)
        {
            info = info.set_username(username);
        }
        if let Some(password) =
            own.password.as_ref().map(|it| it.reveal(secrets)).transpose()?.or(password)
        {
            guard_credentials(
                !has_tls && !own.allow_plaintext,
                host,
                "use `rediss://`, or else add `allow_plaintext = true`",
            )?;
            info = info.set_password(password);
        }
        Ok((info, self.net.dial(host, url.port().unwrap_or(6379), has_tls).await?))
    }

    pub async fn connect(&self) -> Result<Client> {
        let ((info, socket), config) =
            (self.dial().await?, AsyncConnectionConfig::new().set_response_timeout(None));
        let connect = async {
            MultiplexedConnection::new_with_config(&info, socket, config).await.map_err(explain)
        };
        let (connection, driver) = self.net.within(connect).await?;
        Ok(Client {
            connection,
            net: self.net.clone(),
            _driver: AbortOnDropHandle::new(tokio::spawn(driver)),
        })
    }

    pub async fn subscriber(&self) -> Result<PubSub> {
        let (info, socket) = self.dial().await?;
        self.net.within(async { PubSub::new(&info, socket).await.map_err(explain) }).await
    }
}

impl Client {
    pub async fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        self.net
            .within(async { command.query_async(&mut self.connection).await.map_err(explain) })
            .await
    }

    pub async fn ask_all<T: FromRedisValue>(&mut self, commands: &Pipeline) -> Result<T> {
        self.net
            .within(async { commands.query_async(&mut self.connection).await.map_err(explain) })
            .await
    }
}
