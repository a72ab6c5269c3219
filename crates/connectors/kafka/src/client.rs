//! Makes librdkafka's clients, and our errors of theirs.

use std::sync::Arc;
use std::time::Duration;

use freshet_core::connector::Surroundings;
use freshet_core::{Error, Result};
use freshet_messages::Registry;
use freshet_messages::net::{Net, NetOptions, is_loopback};
use parking_lot::Mutex;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};

use crate::options::{ConnectionOptions, Mechanism};

pub type Client = BaseConsumer<Context>;

#[derive(Clone)]
pub struct Cluster {
    options: Arc<ConnectionOptions>,
    pub around: Surroundings,
    pub registry: Option<Registry>,
    pub timeout: Duration,
}

fn is_local(broker: &str) -> bool {
    is_loopback(broker.trim().rsplit_once(':').map_or(broker, |it| it.0))
}

impl Cluster {
    pub fn new(options: ConnectionOptions, around: &Surroundings) -> Result<Self> {
        let (ca_cert_file, cert_file, key_file) =
            (options.ca_cert_file.clone(), options.cert_file.clone(), options.key_file.clone());
        let net = Net::with(
            NetOptions { ca_cert_file, cert_file, key_file, timeout: options.timeout },
            around,
        )?;
        let timeout = net.timeout;
        let registry = Registry::new(options.registry.clone(), net, options.allow_plaintext)?;
        let cluster = Self { options: options.into(), around: around.clone(), registry, timeout };
        let own = &cluster.options;
        let mistake = match () {
            () if own.brokers.trim().is_empty() || own.brokers.contains("://") => {
                "option `brokers`: it must be like 'host:9092'"
            }
            () if own.username.is_some() != own.password.is_some() => {
                "the options `username` and `password` go together"
            }
            () if own.sasl_mechanism.is_some() && own.username.is_none() => {
                "option `sasl_mechanism`: it needs `username`"
            }
            () if own.tls == Some(false) && cluster.files().next().is_some() => {
                "option `tls`: certificates need it"
            }
            () => return Ok(cluster),
        };
        Err(Error::invalid(mistake))
    }

    pub fn runtime(&self) -> &tokio::runtime::Handle {
        &self.around.runtime
    }

    fn files(&self) -> impl Iterator<Item = (&str, &String)> {
        let own = &self.options;
        let all = [
            ("ssl.ca.location", &own.ca_cert_file),
            ("ssl.certificate.location", &own.cert_file),
            ("ssl.key.location", &own.key_file),
        ];
        all.into_iter().filter_map(|(key, file)| Some((key, file.as_ref()?)))
    }

    /// It resolves secrets, and begins to connect.
    pub fn client<T: FromClientConfigAndContext<Context>>(
        &self,
        settings: &[(&str, &str)],
    ) -> Result<T> {
        let (own, secrets) = (&self.options, &self.around.secrets);
        let (brokers, mut config) = (secrets.expand(&own.brokers)?, ClientConfig::new());
        let has_tls = own.tls.unwrap_or(self.files().next().is_some());
        if own.password.is_some()
            && !has_tls
            && !own.allow_plaintext
            && !brokers.split(',').all(is_local)
        {
            return Err(Error::invalid("the password would go to the brokers in the clear")
                .with_help("add `tls = true`, or else `allow_plaintext = true`"));
        }
        let protocol = ["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"]
            [usize::from(has_tls) + 2 * usize::from(own.password.is_some())];
        config
            .set("bootstrap.servers", brokers)
            .set("client.id", "freshet")
            .set("security.protocol", protocol);
        config.set("reconnect.backoff.max.ms", "1000").set("socket.keepalive.enable", "true");
        config
            .set("socket.nagle.disable", "true")
            .set("enable.metrics.push", "false")
            .set("allow.auto.create.topics", "false");
        if has_tls {
            // OpenSSL is built in, and doesn't know where this system keeps its authorities.
            config.set("ssl.ca.location", "probe");
        }
        for (key, file) in self.files() {
            config.set(key, self.around.path(file)?.to_string_lossy());
        }
        if let Some((username, password)) = own.username.as_ref().zip(own.password.as_ref()) {
            let mechanism = match own.sasl_mechanism.unwrap_or(Mechanism::Plain) {
                Mechanism::Plain => "PLAIN",
                Mechanism::Scram256 => "SCRAM-SHA-256",
                Mechanism::Scram512 => "SCRAM-SHA-512",
            };
            config.set("sasl.mechanism", mechanism).set("sasl.username", secrets.expand(username)?);
            config.set("sasl.password", password.reveal(secrets)?);
        }
        settings.iter().for_each(|(key, value)| _ = config.set(*key, *value));
        config.create_with_context(Context::default()).map_err(|error| match error {
            // Its own text would show the value.
            KafkaError::ClientConfig(_, _, key, _) => {
                Error::invalid(format!("Kafka's setting `{key}` can't have this value"))
            }
            error => Error::invalid(error),
        })
    }
}

/// Hears what a client has to tell, while that is polled.
#[derive(Default)]
pub struct Context {
    /// A call that fails for want of a connection doesn't say why there is none.
    trouble: Mutex<Option<(Code, String)>>,
    pub undelivered: Mutex<Option<KafkaError>>,
}

fn may_pass(code: Code) -> bool {
    use Code::*;
    match code {
        Fatal | Fenced | InvalidArgument | BadCompression | BadMessage | UnsupportedFeature
        | NotImplemented | NotConfigured => false,
        // The client's own codes are negative, and a broken connection shows as many of them.
        _ if (code as i32) < Unknown as i32 => true,
        // A restart tells if a topic is really gone.
        UnknownTopicOrPartition
        | RequestTimedOut
        | NetworkException
        | BrokerNotAvailable
        | LeaderNotAvailable
        | NotLeaderForPartition
        | ReplicaNotAvailable
        | NotEnoughReplicas
        | NotEnoughReplicasAfterAppend
        | KafkaStorageError
        | OffsetNotAvailable
        | FencedLeaderEpoch
        | UnknownLeaderEpoch
        | NotCoordinator
        | CoordinatorNotAvailable
        | CoordinatorLoadInProgress
        | ConcurrentTransactions
        | UnstableOffsetCommit => true,
        _ => false,
    }
}

impl Context {
    /// Set if trying again can't help.
    pub fn refusal(&self) -> Option<Error> {
        // A connection that breaks within a handshake has the same code as a refusal.
        let is_broken = |why: &str| {
            ["transport failure", "Timed out", "Disconnected"].iter().any(|it| why.contains(it))
        };
        let is_lasting = |(code, why): &(Code, String)| {
            *code == Code::Fatal
                || ((*code == Code::Authentication || why.contains("certificate"))
                    && !is_broken(why))
        };
        self.trouble
            .lock()
            .clone()
            .filter(is_lasting)
            .map(|it| Error::failed(it.1).context("Kafka"))
    }

    pub fn explain(&self, error: &KafkaError) -> Error {
        let may_pass = error.rdkafka_error_code().is_some_and(may_pass)
            || matches!(error, KafkaError::Transaction(it) if it.is_retriable());
        let why = || self.trouble.lock().as_ref().map_or(error.to_string(), |it| it.1.clone());
        self.refusal().unwrap_or_else(|| {
            if may_pass { Error::unavailable(why()) } else { Error::failed(error) }.context("Kafka")
        })
    }
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let is_telling = |it: &Code| ![Code::AllBrokersDown, Code::PartitionEOF].contains(it);
        if let Some(code) = error.rdkafka_error_code().filter(is_telling) {
            *self.trouble.lock() = Some((code, reason.into()));
        }
    }
}

impl ConsumerContext for Context {}

impl ProducerContext for Context {
    type DeliveryOpaque = ();

    fn delivery(&self, outcome: &DeliveryResult, (): ()) {
        if let Err((error, _)) = outcome {
            self.undelivered.lock().get_or_insert_with(|| error.clone());
        }
    }
}
