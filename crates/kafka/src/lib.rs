//! The Kafka protocol, as one broker that leads every partition and coordinates every group.
//!
//! A topic is a stream, and a group's committed offsets are the cursors of its name. Groups' members are
//! only in memory: after a restart they join again.
//!
//! This crate knows no socket, no SQL, and nothing of who may do what: it asks a [`Broker`].

mod apis;
mod configs;
mod connection;
mod fetch;
mod groups;
mod login;
mod offsets;
mod produce;
mod shapes;
mod topics;

use std::sync::Arc;
use std::sync::atomic::AtomicI64;

use async_trait::async_trait;
use freshet_core::options::Options;
use freshet_core::time::Clock;
use freshet_core::{Cause, Error, ErrorKind, Result};
use freshet_log::{Intent, Stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

const NODE: BrokerId = BrokerId(0);
const NO_TRANSACTIONS: &str = "transactions are not supported: leave out `transactional.id`";

/// The streams, as one client may use them.
#[async_trait]
pub trait Broker: Send + Sync {
    fn cluster_id(&self) -> Result<Uuid>;

    fn stream(&self, name: &str, intent: Intent) -> Result<Arc<dyn Stream>>;

    fn streams(&self) -> Result<Vec<Arc<dyn Stream>>>;

    async fn change(&self, name: &str, change: Change, only_check: bool) -> Result<()>;
}

/// Options are a stream's, as SQL has them.
#[derive(Clone, Debug)]
pub enum Change {
    Create(Options),
    /// An option that is null goes back to its default.
    Alter(Options),
    Remove,
}

/// Of a user and a password, if the client has given any.
pub type Admit = Box<dyn Fn(Option<(&str, &str)>) -> Result<Arc<dyn Broker>> + Send + Sync>;

/// What is known of a connection before it has said anything.
pub struct Client {
    pub host: String,
    /// The host and the port that it is told to use.
    pub advertised: (String, u16),
    pub admit: Admit,
}

/// What all connections share.
pub struct Kafka {
    clock: Clock,
    max_request: usize,
    auto_create: bool,
    /// A permit for each byte of the large requests that are under way.
    room: Arc<Semaphore>,
    /// For checking batches, which may mean decompressing them.
    cores: Semaphore,
    last_producer: AtomicI64,
    groups: groups::Groups,
}

impl Kafka {
    /// Large requests take no more than `buffer` bytes together, unless one alone does.
    pub fn new(clock: Clock, max_request: usize, buffer: usize, auto_create: bool) -> Self {
        let (max_request, cores) = (
            max_request.min(i32::MAX as usize),
            std::thread::available_parallelism().map_or(1, usize::from),
        );
        let (room, cores) = (
            Semaphore::new(buffer.max(max_request).min(Semaphore::MAX_PERMITS)).into(),
            Semaphore::new(cores),
        );
        Self {
            clock,
            max_request,
            auto_create,
            room,
            cores,
            last_producer: 0.into(),
            groups: Default::default(),
        }
    }
}

/// One request's surroundings.
#[derive(Clone)]
struct Call {
    kafka: Arc<Kafka>,
    client: Arc<Client>,
    broker: Arc<dyn Broker>,
    version: i16,
    client_id: StrBytes,
    /// No more requests will come, so none should wait for others' sake.
    ending: CancellationToken,
}

/// Why a part of a request fails.
#[derive(Clone, Debug)]
struct Refusal(ResponseError, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match (error.cause(), error.kind()) {
            (Some(Cause::Missing), _) => ResponseError::UnknownTopicOrPartition,
            (Some(Cause::Denied | Cause::Unknown), _) => ResponseError::TopicAuthorizationFailed,
            (Some(Cause::Conflict), _) => ResponseError::PolicyViolation,
            (Some(Cause::Overloaded), _) => ResponseError::RequestTimedOut,
            // Clients try again after this one.
            (_, ErrorKind::Unavailable) => ResponseError::KafkaStorageError,
            (_, ErrorKind::Invalid) => ResponseError::InvalidRequest,
            (_, ErrorKind::Data) => ResponseError::CorruptMessage,
            _ => ResponseError::UnknownServerError,
        };
        Self(code, error.help().map_or(error.to_string(), |help| format!("{error}; {help}")))
    }
}

impl Refusal {
    /// Says `new` in place of `old`.
    fn instead(self, old: ResponseError, new: ResponseError) -> Self {
        if self.0 == old { Self(new, self.1) } else { self }
    }
}

fn code<T>(outcome: &Result<T, Refusal>) -> i16 {
    outcome.as_ref().err().map_or(0, |it| it.0.code())
}

fn message<T>(outcome: &Result<T, Refusal>) -> Option<StrBytes> {
    // A string's length has 15 bits, and a message may quote the request.
    outcome.as_ref().err().map(|it| text(&it.1[..it.1.floor_char_boundary(2000)]))
}

fn text(text: impl ToString) -> StrBytes {
    text.to_string().into()
}

fn millis(millis: i32) -> std::time::Duration {
    std::time::Duration::from_millis(millis.max(0).unsigned_abs().into())
}
