//! A port, with the settings that say who may come in by it.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use freshet_cluster::wire::Client;
use freshet_config::{AuthMode, Config, TlsSettings};
use freshet_core::{Cause, Error, Result};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::gate::Gate;
use crate::tls::{self, Tls};

/// For a client to say who it is, or to finish its TLS handshake.
pub const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// So many connections past the limit are told why they are refused. Further ones are only closed.
const MAX_REFUSALS: usize = 64;
const MAX_ADMIN_CONNECTIONS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Door {
    Api,
    Admin,
    Flight,
    Pgwire,
    Kafka,
}

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    /// What clients are told, if that isn't the address.
    pub advertised: Option<String>,
    pub gate: Arc<Gate>,
    pub tls: Option<Arc<Tls>>,
    /// Of its settings.
    section: &'static str,
    limit: usize,
    seats: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
    /// Unless it is the admin listener, once its server answers.
    pub(crate) shared: Option<crate::Shared>,
    /// The clients that other servers have passed on, and its own that have waited for it to lead.
    arrivals:
        (mpsc::UnboundedSender<Accepted>, tokio::sync::Mutex<mpsc::UnboundedReceiver<Accepted>>),
}

/// The way into a listener for another server's clients.
pub struct Inlet {
    pub section: &'static str,
    limit: usize,
    seats: [Arc<Semaphore>; 2],
    arrivals: mpsc::UnboundedSender<Accepted>,
}

impl Inlet {
    /// `None` if it is too full even to say so.
    fn seat(&self, socket: Box<dyn Stream>, client: Client) -> Option<Accepted> {
        let [seat, refusal] =
            [0, 1].map(|it| move || self.seats[it].clone().try_acquire_owned().ok());
        let full = || {
            Error::unavailable(format!(
                "too many connections: `{}` takes {} at once",
                self.section, self.limit
            ))
            .because(Cause::Overloaded)
        };
        let (seat, refusal) =
            seat().map(|it| (it, None)).or_else(|| Some((refusal()?, Some(full()))))?;
        Some(Accepted { socket, client, refusal, seat })
    }

    pub fn take(&self, socket: Box<dyn Stream>, client: Client) {
        self.seat(socket, client).into_iter().for_each(|it| _ = self.arrivals.send(it));
    }
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Accepted {
    pub socket: Box<dyn Stream>,
    pub client: Client,
    /// Set if the listener is full.
    pub refusal: Option<Error>,
    pub seat: OwnedSemaphorePermit,
}

impl Listener {
    /// `None` if it is turned off, or its port is only the default and is taken.
    pub fn bind(config: &Config, door: Door) -> Result<Option<Self>> {
        let all = config.settings();
        let (api, admin, kafka) = (&all.api, &all.admin, &all.kafka);
        let sql = if door == Door::Flight { &all.flight } else { &all.pgwire };
        let (section, port_key, protocols): (_, _, &[&str]) = match door {
            Door::Api => ("api", "api.http-port", &["http/1.1"]),
            Door::Admin => ("admin", "admin.http-port", &["http/1.1"]),
            Door::Flight => ("flight", "flight.port", &["h2"]),
            Door::Pgwire => ("pgwire", "pgwire.port", &["postgresql"]),
            Door::Kafka => ("kafka", "kafka.port", &[]),
        };
        let (ip, port, advertised, own_tls, limit) = match door {
            Door::Api => (
                api.bind_address,
                api.http_port,
                &api.advertised_address,
                &api.tls,
                api.max_connections,
            ),
            Door::Admin => (
                admin.bind_address,
                admin.http_port,
                &admin.advertised_address,
                &admin.tls,
                MAX_ADMIN_CONNECTIONS,
            ),
            Door::Kafka if !kafka.enabled => return Ok(None),
            Door::Kafka => (
                kafka.bind_address,
                kafka.port,
                &kafka.advertised_address,
                &kafka.tls,
                kafka.max_connections,
            ),
            _ if !sql.enabled => return Ok(None),
            _ => {
                (sql.bind_address, sql.port, &sql.advertised_address, &sql.tls, sql.max_connections)
            }
        };
        let gate = Gate::new(config, door, ip, advertised.as_deref())?;
        let tls = tls_files(section, own_tls, &all.tls, &gate)?
            .map(|it| Tls::new(it, protocols))
            .transpose()?;
        gate.check_exposure(section, ip, tls.as_ref())?;
        let address = SocketAddr::new(ip, port);
        let socket = match listen(address) {
            Err(error)
                if error.kind() == ErrorKind::AddrInUse
                    && door != Door::Api
                    && !config.is_set(port_key) =>
            {
                tracing::warn!(
                    "{address} is taken, so `{section}` doesn't listen; `{port_key}` names another port"
                );
                return Ok(None);
            }
            socket => socket.map_err(|error| {
                Error::failed(format!("could not listen on {address}: {error}"))
                    .with_help(format!("`{port_key}` names another port"))
            })?,
        };
        let address = socket.local_addr()?;
        let advertised = advertised
            .clone()
            .or_else(|| Some(format!("{}:{}", all.hostname.as_ref()?, address.port())));
        tracing::info!(listener = section, %address, advertised, tls = tls.is_some(), "listening");
        let [seats, refusals] = [limit, MAX_REFUSALS].map(|it| Arc::new(Semaphore::new(it)));
        let (sender, receiver) = mpsc::unbounded_channel();
        Ok(Some(Self {
            shared: None,
            arrivals: (sender, receiver.into()),
            socket,
            address,
            advertised,
            gate: gate.into(),
            tls: tls.map(Arc::new),
            section,
            limit,
            seats,
            refusals,
        }))
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    /// Under TLS, by the name that its certificate is likely to bear.
    pub fn local_url(&self) -> String {
        let ip = Some(self.address.ip()).filter(|it| !it.is_unspecified());
        let address =
            SocketAddr::new(ip.unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST)), self.address.port());
        let named = self.advertised.clone().filter(|_| self.tls.is_some());
        format!("{}://{}", self.scheme(), named.unwrap_or(address.to_string()))
    }

    pub fn inlet(&self) -> Inlet {
        let (seats, arrivals) =
            ([self.seats.clone(), self.refusals.clone()], self.arrivals.0.clone());
        Inlet { section: self.section, limit: self.limit, seats, arrivals }
    }

    /// The next client that this server is to answer.
    pub async fn accept(&self) -> Accepted {
        let mut arrivals = self.arrivals.1.lock().await;
        loop {
            let accepted = tokio::select! {
                Some(arrived) = arrivals.recv() => return arrived,
                accepted = self.socket.accept() => accepted,
            };
            let (socket, peer) = match accepted {
                Ok(accepted) => accepted,
                // Such as a lack of file descriptors, which passes.
                Err(error) => {
                    tracing::warn!(listener = self.section, %error, "could not accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            _ = socket.set_nodelay(true);
            _ = SockRef::from(&socket)
                .set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)));
            let (local, advertised) =
                (socket.local_addr().unwrap_or(self.address), self.advertised.clone());
            let Some(accepted) = self.inlet().seat(
                Box::new(socket),
                Client { door: self.section.into(), peer, local, advertised },
            ) else {
                continue;
            };
            let Some(shared) = self.shared.as_ref().filter(|it| !it.freshet.is_in_office()) else {
                return accepted;
            };
            shared.connections.spawn(crate::passage::pass_on(
                accepted,
                shared.freshet.clone(),
                self.arrivals.0.clone(),
                shared.closing.clone(),
            ));
        }
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}

fn tls_files(
    section: &str,
    own: &TlsSettings,
    all: &TlsSettings,
    gate: &Gate,
) -> Result<Option<tls::Files>> {
    let either = |get: fn(&TlsSettings) -> &Option<std::path::PathBuf>| {
        get(own).clone().or(get(all).clone())
    };
    let authority = gate.authority.clone().or(either(|it| &it.mtls_ca_file));
    let is_enabled = own.enabled.or(all.enabled);
    let lacking = |what: &str| Err(Error::invalid(format!("`{section}` needs {what}")));
    match (is_enabled, either(|it| &it.cert_file), either(|it| &it.key_file)) {
        _ if gate.mode == AuthMode::Mtls && (is_enabled != Some(true) || authority.is_none()) => {
            lacking("`tls.enabled` and `tls.mtls-ca-file`, since its `auth-mode` is mtls")
        }
        (Some(true), Some(certificate), Some(key)) => {
            Ok(Some(tls::Files { certificate, key, authority }))
        }
        (Some(true), ..) => lacking("`tls.cert-file` and `tls.key-file`, since TLS is enabled"),
        // Whoever names a certificate doesn't expect plain text.
        (None, Some(_), _) => lacking("`tls.enabled`, true or false, since a certificate is set"),
        _ => Ok(None),
    }
}

/// Gives the client's name too, if it has shown a certificate.
pub async fn secure(
    tls: &Tls,
    socket: impl Stream + 'static,
) -> Option<(Box<dyn Stream>, Option<String>)> {
    let handshake =
        tokio::time::timeout(GREETING_TIMEOUT, tls.acceptor().accept(socket)).await.ok()?;
    let stream =
        handshake.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).ok()?;
    let name = tls::client_name(stream.get_ref().1);
    Some((Box::new(stream), name))
}
