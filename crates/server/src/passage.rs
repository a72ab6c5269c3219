//! In a cluster only the leader answers. Another server passes each connection on as it is, before TLS and before any
//! protocol, so every door works alike, and there is one place where clients are let in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_cluster::wire::Client;
use freshet_control::Freshet;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::listener::Accepted;

const RETRY: Duration = Duration::from_millis(100);
const BUFFER_BYTES: usize = 64 << 10;

/// Holds a client until there is a leader, for three times as long as it takes to notice that one has died. If this
/// server becomes it, the client goes to `own`.
pub async fn pass_on(
    mut accepted: Accepted,
    freshet: Arc<Freshet>,
    own: mpsc::UnboundedSender<Accepted>,
    closing: CancellationToken,
) {
    let (client, patience): (Client, _) =
        (accepted.client.clone(), freshet.config().settings().cluster.heartbeat_timeout.0 * 3);
    let began = Instant::now();
    while !freshet.is_in_office() {
        match freshet.reach_leader(client.clone()).await {
            Ok((mut leader, deposed)) => {
                let copy = tokio::io::copy_bidirectional_with_sizes(
                    &mut accepted.socket,
                    &mut leader,
                    BUFFER_BYTES,
                    BUFFER_BYTES,
                );
                // A leader that has left in order has its last answers on their way.
                let deposed = async {
                    deposed.await;
                    tokio::time::sleep(crate::LAST_WORDS).await;
                };
                return tokio::select! { _ = copy => {}, () = deposed => {} };
            }
            Err(error) if began.elapsed() > patience || closing.is_cancelled() => {
                return tracing::warn!(%error, "closed a client's connection, since no leader takes it");
            }
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    }
    _ = own.send(accepted);
}
