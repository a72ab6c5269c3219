//! A session with a server. The library would mend a broken one in silence, so each is used only until it breaks.

use std::sync::Arc;
use std::time::Duration;

use freshet_core::connector::Surroundings;
use freshet_core::{Error, Result};
use freshet_messages::net::{Net, NetOptions, guard_credentials};
use freshet_messages::refuse;
use futures::TryStreamExt;
use opcua::client::{ClientBuilder, IdentityToken, SessionActivity, SessionPollResult};
use opcua::types::{
    DataValue, MessageSecurityMode, NodeId, ReadValueId, StatusCode, TimestampsToReturn,
    VariableId, Variant,
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::options::ConnectionOptions;
use crate::security::Security;

/// For a session to be closed, so that the server needn't keep it.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Server {
    options: Arc<ConnectionOptions>,
    pub net: Net,
}

pub struct Session {
    pub client: Arc<opcua::client::Session>,
    pub namespaces: Vec<String>,
    /// Why it has ended, once it has.
    ended: watch::Receiver<Option<StatusCode>>,
    /// Its task, and the folder of its certificates.
    kept: Option<(AbortOnDropHandle<()>, tempfile::TempDir)>,
}

/// Whether a status tells of the connection, the server's load or a device that is away, and not of the request.
pub fn may_pass(status: StatusCode) -> bool {
    let words = [
        "Timeout",
        "Communication",
        "Connect",
        "Closed",
        "SecureChannel",
        "BadSession",
        "TooBusy",
        "TooManySessions",
        "TooManySubscriptions",
        "TooManyMonitoredItems",
        "Shutdown",
        "Halted",
        "Resource",
        "OutOfMemory",
        "OutOfService",
        "DeviceFailure",
        "BadTcpInternal",
        "Interrupted",
        "InvalidState",
        "WaitingFor",
    ];
    words.iter().any(|it| status.sub_code().name().contains(it))
}

pub fn explain(status: StatusCode) -> Error {
    let message = format!("{}: {}", status.sub_code().name(), status.sub_code().description());
    if may_pass(status) || status.is_good() {
        Error::unavailable(message)
    } else {
        Error::failed(message)
    }
}

impl Server {
    pub fn new(options: ConnectionOptions, around: &Surroundings) -> Result<Self> {
        refuse([(
            options.username.is_some() != options.password.is_some(),
            "the options `username` and `password` go together",
        )])?;
        Security::new(&options)?;
        Ok(Self {
            net: Net::with(
                NetOptions { timeout: options.timeout, ..NetOptions::default() },
                around,
            )?,
            options: options.into(),
        })
    }

    pub async fn connect(&self) -> Result<Session> {
        let (own, around, timeout, security) =
            (&self.options, &self.net.around, self.net.timeout, Security::new(&self.options)?);
        let written = around.secrets.expand(&own.endpoint)?;
        let url = url::Url::parse(&written)
            .ok()
            .filter(|it| it.scheme() == "opc.tcp" && it.has_host() && it.username().is_empty());
        let url = url.ok_or_else(|| {
            Error::invalid("option `endpoint`: it must be like 'opc.tcp://host:4840'")
        })?;
        let is_exposed = own.password.is_some()
            && security.mode != MessageSecurityMode::SignAndEncrypt
            && !own.allow_plaintext;
        guard_credentials(
            is_exposed,
            url.host_str().unwrap_or_default(),
            "give it a `security_policy`, or else add `allow_plaintext = true`",
        )?;
        let identity = match own.username.as_ref().zip(own.password.as_ref()) {
            Some((user, password)) => IdentityToken::new_user_name(
                around.secrets.expand(user)?,
                password.reveal(&around.secrets)?,
            ),
            None => IdentityToken::Anonymous,
        };
        let folder = tempfile::tempdir()?;
        let client = ClientBuilder::new()
            .application_name("Freshet")
            .session_name("Freshet")
            .session_retry_limit(0)
            .recreate_subscriptions(false)
            .session_timeout(timeout.as_millis() as u32 * 3)
            .request_timeout(timeout)
            .keep_alive_interval(timeout / 2)
            .max_message_size(16 << 20)
            .max_chunk_count(0)
            .max_array_length(1 << 20)
            .max_string_length(1 << 20)
            .max_byte_string_length(1 << 20);
        let mut client = Security::identify(client, own, folder.path(), around)?
            .client()
            .map_err(|it| Error::invalid(it.join("; ")))?;
        let place =
            format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(4840));
        let offered = self.net.within(async {
            client
                .get_server_endpoints_from_url(written.as_str())
                .await
                .map_err(|it| explain(it.status()))
        });
        let mut endpoint = security.choose(
            offered.await.map_err(|it| it.context(format!("could not connect to {place}")))?,
            own,
            folder.path(),
            around,
        )?;
        endpoint.endpoint_url = written.into();
        let (client, events) = client
            .connect_to_endpoint_directly(endpoint, identity)
            .map_err(|it| explain(it.status()))?;
        let (note, ended) = watch::channel(None);
        let run = async move {
            let breaks = events.enter().try_for_each(async |event| match event {
                SessionPollResult::ConnectionLost(_)
                | SessionPollResult::SessionActivity(SessionActivity::KeepAliveFailed(_)) => {
                    Err(StatusCode::BadConnectionClosed)
                }
                SessionPollResult::ReconnectFailed(status) => Err(status),
                _ => Ok(()),
            });
            note.send_replace(Some(breaks.await.err().unwrap_or(StatusCode::BadConnectionClosed)));
        };
        let mut session = Session {
            client,
            namespaces: Vec::new(),
            ended,
            kept: Some((AbortOnDropHandle::new(tokio::spawn(run)), folder)),
        };
        self.net
            .within(session.ask(async { Ok(session.client.wait_for_connection().await) }))
            .await?;
        if let Some(DataValue { value: Some(Variant::Array(names)), .. }) =
            session.read(&[NodeId::from(VariableId::Server_NamespaceArray).into()]).await?.pop()
        {
            session.namespaces =
                names
                    .values
                    .iter()
                    .map(|it| {
                        if let Variant::String(name) = it {
                            name.to_string()
                        } else {
                            String::new()
                        }
                    })
                    .collect();
        }
        Ok(session)
    }
}

impl Session {
    pub fn check(&self) -> Result<()> {
        self.ended.borrow().map_or(Ok(()), |it| Err(explain(it)))
    }

    /// Gives up on `work` if the session ends.
    pub async fn ask<T>(
        &self,
        work: impl Future<Output = Result<T, opcua::types::Error>>,
    ) -> Result<T> {
        let mut ended = self.ended.clone();
        tokio::select! {
            done = work => done.map_err(|it| explain(it.status())),
            status = async { ended.wait_for(Option::is_some).await.ok().and_then(|it| *it) } => Err(explain(status.unwrap_or(StatusCode::BadConnectionClosed))),
        }
    }

    pub async fn read(&self, what: &[ReadValueId]) -> Result<Vec<DataValue>> {
        self.ask(self.client.read(what, TimestampsToReturn::Neither, 0.0)).await
    }

    pub async fn close(mut self) {
        _ = tokio::time::timeout(FAREWELL, self.ask(self.client.disconnect())).await;
        self.kept = None;
    }
}

/// Servers allow only a few sessions.
impl Drop for Session {
    fn drop(&mut self) {
        if let Some((kept, runtime)) =
            self.kept.take().zip(tokio::runtime::Handle::try_current().ok())
        {
            let client = self.client.clone();
            runtime.spawn(async move {
                _ = tokio::time::timeout(FAREWELL, client.disconnect()).await;
                drop(kept);
            });
        }
    }
}
