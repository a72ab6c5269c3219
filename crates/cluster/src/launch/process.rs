//! Workers as child processes of the leader, so that a pipeline's crash or its memory harms no server.

use std::ffi::OsString;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use freshet_config::Settings;
use freshet_core::{Error, Result};
use freshet_meta::{Meta, Placement};
use parking_lot::Mutex;
use uuid::Uuid;

use super::Launcher;

/// For one to end by itself.
const GRACE: Duration = Duration::from_secs(10);

pub struct Processes {
    flags: Vec<OsString>,
    slots: u64,
    /// Each after its placement, and with when that was last known to stand.
    children: Mutex<Vec<(Uuid, Child, Instant)>>,
}

impl Processes {
    pub fn new(settings: &Settings, flags: Vec<OsString>) -> Self {
        Self { flags, slots: settings.worker.task_slots as u64, children: Mutex::default() }
    }
}

#[async_trait]
impl Launcher for Processes {
    fn slots(&self) -> u64 {
        self.slots
    }

    async fn launch(&self, placement: &Placement, count: usize) -> Result<()> {
        for nth in 0..count {
            let own = [
                format!("worker.placement={}", placement.id),
                format!("worker.task-slots={}", placement.threads),
                format!("worker.name={}-{nth}", placement.pipeline.replace('$', "_")),
                "worker.rpc-port=0".into(),
                "admin.http-port=0".into(),
            ];
            let mut command = Command::new(std::env::current_exe()?);
            command
                .arg("worker")
                .args(&self.flags)
                .args(own.map(|it| format!("--set={it}")))
                .stdin(Stdio::null());
            let child = command
                .spawn()
                .map_err(|it| Error::unavailable(format!("could not start a worker: {it}")))?;
            self.children.lock().push((placement.id, child, Instant::now()));
        }
        Ok(())
    }

    async fn look(&self, placement: &Placement) -> Result<Option<String>> {
        let mut children = self.children.lock();
        let ended = children
            .iter_mut()
            .filter(|it| it.0 == placement.id)
            .find_map(|it| it.1.try_wait().ok()?);
        ended.map_or(Ok(None), |it| {
            Err(Error::unavailable(format!("its worker has ended before it joined: {it}")))
        })
    }

    async fn sweep(&self, meta: &Meta) -> Result<()> {
        let placed = meta.list::<Placement>(&[]).await?;
        self.children.lock().retain_mut(|(placement, child, seen)| {
            if placed.iter().any(|it| it.id == *placement) {
                *seen = Instant::now();
                return true;
            } else if seen.elapsed() > GRACE {
                _ = child.kill();
            }
            matches!(child.try_wait(), Ok(None))
        });
        Ok(())
    }
}
