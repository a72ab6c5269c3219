//! Carries files from a worker's thread to the store.
//!
//! Each file has a task on the runtime. A small file is one write, and a large one goes in parts.
//! Bytes on their way hold permits, so a worker that outruns the store blocks.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use freshet_core::retry::retry;
use freshet_core::{Error, Result};
use freshet_store::Store;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use object_store::{MultipartUpload, ObjectStoreExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;

use crate::io::Files;

/// S3 takes up to 10,000 parts of at least 5 MiB, and some servers need them all of one size.
const PART_BYTES: usize = 5 << 20;

/// However small they are, no more files than this are on their way at once.
const MAX_IN_FLIGHT: usize = 16;

struct Part {
    bytes: Bytes,
    is_last: bool,
    permit: OwnedSemaphorePermit,
}

struct Shared {
    room: Arc<Semaphore>,
    capacity: usize,
    failure: OnceLock<Error>,
}

/// One writer's uploads since its last checkpoint. Dropped, it deletes them.
pub(crate) struct Uploads {
    files: Files,
    shared: Arc<Shared>,
    tasks: Vec<(String, JoinHandle<Result<()>>)>,
}

impl Uploads {
    pub fn new(files: Files, memory: usize) -> Self {
        let capacity = memory.max(PART_BYTES);
        let room = Arc::new(Semaphore::new(capacity));
        let shared = Arc::new(Shared { room, capacity, failure: OnceLock::new() });
        Self { files, shared, tasks: Vec::new() }
    }

    /// Fails once any upload has.
    pub fn check(&self) -> Result<()> {
        self.shared.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn begin(&mut self, location: String) -> Upload {
        // The permits bound this queue.
        let (sender, mut parts) = mpsc::unbounded_channel();
        let (file, shared) = (self.files.open(&location), self.shared.clone());
        let task = self.files.stores().runtime().spawn(async move {
            let sent = async { send(&file?, &mut parts).await }.await;
            sent.inspect_err(|error| _ = shared.failure.set(error.clone()))
        });
        self.tasks.push((location.clone(), task));
        Upload { location, sender, shared: self.shared.clone(), part: Vec::new(), size: 0 }
    }

    /// Gives up the files so far. The future ends once all of them are durable.
    pub fn take(&mut self) -> impl Future<Output = Result<()>> + use<> {
        let tasks = std::mem::take(&mut self.tasks);
        async {
            for (_, task) in tasks {
                task.await??;
            }
            Ok(())
        }
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        let (files, tasks) = (self.files.clone(), std::mem::take(&mut self.tasks));
        self.files.stores().runtime().spawn(async move {
            for (location, task) in tasks {
                if let Ok(Ok(())) = task.await {
                    files.discard([location]).await;
                }
            }
        });
    }
}

/// The worker's end of one file. Dropped unfinished, it aborts the upload.
pub(super) struct Upload {
    location: String,
    sender: mpsc::UnboundedSender<Part>,
    shared: Arc<Shared>,
    part: Vec<u8>,
    size: u64,
}

impl Upload {
    /// Gives the file's location and size.
    pub fn finish(&mut self) -> Result<(String, u64)> {
        self.send_part(true)?;
        Ok((self.location.clone(), self.size))
    }

    fn send_part(&mut self, is_last: bool) -> Result<()> {
        let next = Vec::with_capacity(if is_last { 0 } else { PART_BYTES });
        let bytes = Bytes::from(std::mem::replace(&mut self.part, next));
        let cost = bytes.len().max(self.shared.capacity / MAX_IN_FLIGHT);
        let permit = self.shared.room.clone().acquire_many_owned(cost as u32);
        let permit = futures::executor::block_on(tokio::task::unconstrained(permit));
        let part = Part { bytes, is_last, permit: permit.map_err(Error::internal)? };
        self.sender
            .send(part)
            .map_err(|_| self.shared.failure.get().cloned().unwrap_or_else(abandoned))
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.part.len() == PART_BYTES {
            self.send_part(false)?;
        }
        let taken = bytes.len().min(PART_BYTES - self.part.len());
        self.part.extend_from_slice(&bytes[..taken]);
        self.size += taken as u64;
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn abandoned() -> Error {
    Error::failed("the upload was abandoned")
}

async fn send(file: &Store, parts: &mut mpsc::UnboundedReceiver<Part>) -> Result<()> {
    let first = parts.recv().await.ok_or_else(abandoned)?;
    if first.is_last {
        return file.put("", first.bytes.clone()).await;
    }
    let mut upload = retry("start an upload", || async {
        file.objects().put_multipart(file.root()).await.map_err(|error| file.explain("", error))
    })
    .await?;
    let sent = send_parts(file, &mut *upload, first, parts).await;
    if sent.is_err() {
        _ = upload.abort().await;
    }
    sent
}

async fn send_parts(
    file: &Store,
    upload: &mut dyn MultipartUpload,
    mut part: Part,
    parts: &mut mpsc::UnboundedReceiver<Part>,
) -> Result<()> {
    let explain = |error| file.explain("", error);
    let mut sending = FuturesUnordered::new();
    loop {
        let Part { bytes, is_last, permit } = part;
        let sent = upload.put_part(bytes.into());
        sending.push(async move { sent.await.map(|()| drop(permit)) });
        if is_last {
            break;
        }
        part = loop {
            tokio::select! {
                Some(sent) = sending.next() => sent.map_err(explain)?,
                next = parts.recv() => break next.ok_or_else(abandoned)?,
            }
        };
    }
    sending.try_collect::<()>().await.map_err(explain)?;
    upload.complete().await.map(drop).map_err(explain)
}
