//! Gathers the rejects of a script's batch queries, from all their threads.

use std::sync::Arc;

use freshet_core::Result;
use freshet_core::sink::{Changes, Prepared, Sink, SinkWriter, WriteRequest};
use freshet_eval::{RejectPolicy, Rejects};
use parking_lot::Mutex;
use tokio::runtime::Handle;

const WRITER_MEMORY: usize = 32 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub read: u64,
    pub rejected: u64,
}

pub struct Quarantine {
    pub(crate) policy: RejectPolicy,
    /// Without one, none is kept.
    sink: Option<Arc<dyn Sink>>,
    runtime: Handle,
    /// The writer is opened by the first row that is kept, so a query that only reads writes nothing.
    gathered: Mutex<(Counts, Option<Box<dyn SinkWriter>>)>,
}

impl Quarantine {
    pub fn new(policy: RejectPolicy, sink: Option<Arc<dyn Sink>>, runtime: Handle) -> Arc<Self> {
        Arc::new(Self { policy, sink, runtime, gathered: Mutex::default() })
    }

    /// Blocks the calling thread.
    pub(crate) fn gather(&self, mut rejects: Rejects) -> Result<()> {
        let (counts, writer) = &mut *self.gathered.lock();
        counts.read += rejects.read;
        counts.rejected += rejects.rejected;
        let Some(sink) = &self.sink else { return Ok(()) };
        let Some(rows) = rejects.take(|| sink.schema())? else { return Ok(()) };
        if writer.is_none() {
            let request = WriteRequest {
                pipeline: None,
                changes: Changes::Appends,
                replace: false,
                is_first: true,
                writers: 1,
                memory: WRITER_MEMORY,
            };
            *writer = self.runtime.block_on(sink.open(&request))?.pop();
        }
        writer.as_mut().map_or(Ok(()), |writer| writer.write(&rows))
    }

    /// The counts, and the work that holds the kept rows. Blocks the calling thread.
    pub fn finish(&self) -> Result<(Counts, Option<Prepared>)> {
        let (counts, writer) = std::mem::take(&mut *self.gathered.lock());
        let Some(mut writer) = writer else { return Ok((counts, None)) };
        Ok((counts, writer.prepare()?.map(|work| self.runtime.block_on(work)).transpose()?))
    }
}

impl std::fmt::Debug for Quarantine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Quarantine")
    }
}
