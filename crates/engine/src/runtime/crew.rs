//! One run in several processes. Each has as many workers, and timely carries their exchanges.
//!
//! The first process does all that only one can: it starts the ticks, lists the sources and *lends* partitions to the
//! others, writes the sinks that aren't divisible, and publishes the checkpoints. Loans travel with a tick, and at the
//! end of that each worker of the others gives an [`Account`]. So between ticks the first knows all that it would alone.
//! Each process uploads its own part of a checkpoint, and then tells the first of it, on a *line* beside timely's links.

use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;

use freshet_core::time::Micros;
use freshet_core::{Error, Result};
use freshet_state::{Checkpoints, Manifest, Totals};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use tokio::sync::mpsc;

use super::metrics::Usage;
use super::shared::Shared;
use crate::checkpoint::{Contribution, Handover};
use crate::sources::Standing;

/// A process's connections to the others of its run. All are blocking.
pub struct Crew {
    pub process: usize,
    /// To each process but itself.
    pub links: Vec<Option<Socket>>,
    /// The first process has one to each other, and they have only that.
    pub lines: Vec<Socket>,
}

/// What the first process tells the others, once it has the pipeline, its sources and its sinks.
#[derive(Serialize, Deserialize)]
pub struct Briefing {
    pub manifest: Manifest,
    /// As [`crate::Plan::fingerprint`] gives it.
    pub plan: u64,
}

/// What a worker of another process has done by the end of a tick.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Account {
    pub worker: usize,
    pub totals: Totals,
    pub wake: Option<Micros>,
    pub usage: Vec<Usage>,
    pub has_changed: bool,
    pub wants_checkpoint: bool,
    /// Only from the first worker of its process.
    pub sources: Vec<Standing>,
}

pub fn lost_peer(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("{LOST_PEER}: {cause}"))
}

/// How the error begins of a process whose own work went well.
pub const LOST_PEER: &str = "another worker of the pipeline is lost";

fn send(mut line: &Socket, message: &impl Serialize) -> Result<()> {
    let mut bytes = serde_json::to_vec(message).map_err(Error::internal)?;
    bytes.push(b'\n');
    line.write_all(&bytes).map_err(lost_peer)
}

/// `None` at the end.
fn receive<T: DeserializeOwned>(line: &mut impl BufRead) -> Result<Option<T>> {
    let mut text = String::new();
    match line.read_line(&mut text).map_err(lost_peer)? {
        0 => Ok(None),
        _ => serde_json::from_str(&text).map(Some).map_err(lost_peer),
    }
}

impl Crew {
    pub fn processes(&self) -> usize {
        self.links.len()
    }

    /// For any process but the first. It blocks.
    pub fn briefing(&self) -> Result<Briefing> {
        receive(&mut BufReader::new(&self.lines[0]))?
            .ok_or_else(|| lost_peer("the first has ended"))
    }

    /// Second handles on all its sockets, by which another thread can end whatever waits on them.
    pub fn sockets(&self) -> Result<Vec<Socket>> {
        Ok(self
            .links
            .iter()
            .flatten()
            .chain(&self.lines)
            .map(Socket::try_clone)
            .collect::<Result<_, _>>()?)
    }
}

/// Lets the other processes begin, and passes on their parts of each checkpoint.
pub(super) fn lead(
    lines: Vec<Socket>,
    briefing: &Briefing,
    handovers: &mpsc::UnboundedSender<Handover>,
    shared: &Arc<Shared>,
) -> Result<()> {
    for line in lines {
        send(&line, briefing)?;
        let (handovers, shared) = (handovers.clone(), shared.clone());
        let listen = move || {
            let mut line = BufReader::new(line);
            loop {
                match receive(&mut line) {
                    Ok(None) => return,
                    Ok(contribution) => {
                        _ = handovers.send(Handover { contribution, ..Handover::default() })
                    }
                    Err(error) => return shared.fail(error),
                }
            }
        };
        std::thread::Builder::new().name("crew".into()).spawn(listen)?;
    }
    Ok(())
}

/// For any process but the first: makes its workers' handovers durable, and tells the first.
pub(super) async fn contribute(
    line: Socket,
    checkpoints: Checkpoints,
    timeout: Option<freshet_core::options::Period>,
    mut handovers: mpsc::UnboundedReceiver<Handover>,
    shared: &Shared,
) -> Result<()> {
    let (line, mut gathered) = (Arc::new(line), Vec::new());
    while let Some(handover) = handovers.recv().await {
        let (sequence, line) = (handover.sequence, line.clone());
        gathered.push(handover);
        if gathered.len() == shared.threads() {
            let own =
                Contribution::of(std::mem::take(&mut gathered), &checkpoints, sequence, timeout)
                    .await?;
            tokio::task::spawn_blocking(move || send(&line, &own)).await??;
        }
    }
    line.shutdown(std::net::Shutdown::Write).map_err(lost_peer)
}
