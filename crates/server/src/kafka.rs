//! The door for Kafka clients. `freshet-kafka` speaks the protocol; a change of topics becomes SQL.

use std::sync::Arc;

use async_trait::async_trait;
use axum::http::uri::Authority;
use freshet_control::{Freshet, Principal, Session};
use freshet_core::{ErrorKind, Result};
use freshet_kafka::{Broker, Change, Client, Kafka};
use freshet_log::{Intent, Stream};
use freshet_sql::Planner;
use uuid::Uuid;

use crate::Shared;
use crate::calls::{Ask, Caller};
use crate::listener::{self, Accepted, Listener};

const DOOR: &str = "kafka";

pub(crate) async fn serve(listener: Listener, shared: Shared) {
    let (settings, clock) = (shared.freshet.config().settings(), shared.freshet.clock().clone());
    let (max_request, buffer) =
        (settings.api.max_body_size.bytes(), settings.streams.max_buffer.bytes());
    let kafka = Arc::new(Kafka::new(clock, max_request, buffer, settings.kafka.auto_create));
    while let Some(Accepted { socket, refusal, seat, client }) =
        shared.closing.run_until_cancelled(listener.accept()).await
    {
        let (own, peer, advertised) = (
            client.local,
            client.peer,
            client.advertised.and_then(|it| it.parse::<Authority>().ok()),
        );
        if let Some(error) = refusal {
            // The protocol has no word for it.
            tracing::warn!(%error, "closed a Kafka client's connection");
            continue;
        }
        let host = advertised.as_ref().map_or(own.ip().to_canonical().to_string(), |it| {
            it.host().trim_matches(['[', ']']).into()
        });
        let advertised =
            (host, advertised.as_ref().and_then(Authority::port_u16).unwrap_or(own.port()));
        let (kafka, tls, gate) = (kafka.clone(), listener.tls.clone(), listener.gate.clone());
        let Shared { freshet, closing, .. } = shared.clone();
        shared.connections.spawn(async move {
            let _seat = seat;
            let (socket, certified) = match tls {
                Some(tls) => listener::secure(&tls, socket).await?,
                None => (socket, None),
            };
            let admit = Box::new(move |login: Option<(&str, &str)>| {
                let principal = gate.sign_in(
                    (&freshet, DOOR),
                    login.map(|it| (it.0, Some(it.1))),
                    certified.as_deref(),
                )?;
                let session = Session::new(freshet.clone(), principal.clone(), DOOR);
                Ok(Arc::new(Topics { freshet: freshet.clone(), principal, session }) as _)
            });
            let client = Client { host: peer.ip().to_string(), advertised, admit };
            match kafka.converse(socket, client, &closing).await.err()? {
                error if error.kind() == ErrorKind::Internal => {
                    tracing::error!(%error, "a request met a bug in Freshet")
                }
                error => {
                    tracing::warn!(client = %peer, %error, "closed a Kafka client's connection")
                }
            }
            Some(())
        });
    }
}

struct Topics {
    freshet: Arc<Freshet>,
    principal: Principal,
    session: Session,
}

#[async_trait]
impl Broker for Topics {
    fn cluster_id(&self) -> Result<Uuid> {
        self.freshet.streams_id()
    }

    fn stream(&self, name: &str, intent: Intent) -> Result<Arc<dyn Stream>> {
        self.session.stream_quickly(name, intent).map(|it| it.stream)
    }

    fn streams(&self) -> Result<Vec<Arc<dyn Stream>>> {
        self.session.streams()
    }

    async fn change(&self, name: &str, change: Change, only_check: bool) -> Result<()> {
        let (freshet, name) = (self.freshet.clone(), name.to_owned());
        let sql = tokio::task::spawn_blocking(move || match change {
            Change::Create(options) => freshet.sql_to_create_stream(&name, &options),
            Change::Alter(options) => freshet.sql_to_alter_stream(&name, &options),
            Change::Remove => Ok(format!("DROP STREAM {}", Planner::quoted(&name))),
        });
        let (ask, caller) = (
            Ask::sql(sql.await??, Vec::new()),
            Caller::new(&self.freshet, self.principal.clone(), DOOR),
        );
        if only_check { Ok(()) } else { caller.gather(ask).await.map(drop) }
    }
}
