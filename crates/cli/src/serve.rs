//! `freshet serve`: opens the doors, resumes what was running, and drains when it is told to stop.

use std::sync::Arc;

use freshet_control::{Freshet, STACK_BYTES};
use freshet_core::Result;
use freshet_server::{Admin, Doors};
use tokio::runtime::{Builder, Runtime};

use crate::signals;

/// Queries yield the cores to pipelines, probes and the doors.
const QUERY_NICENESS: i32 = 5;

pub fn run(freshet: Freshet, runtime: &Runtime) -> Result<()> {
    // With huge pages, each of a pipeline's threads would hold megabytes that it never touches.
    #[cfg(target_os = "linux")]
    // SAFETY: it takes only integers, and changes only how memory is mapped from now on.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize)
    };
    let (stop, stopped) = std::sync::mpsc::channel();
    signals::on_stop(runtime, move || _ = stop.send(()))?;
    let mut queries = Builder::new_multi_thread();
    // Only on Linux is a priority a thread's own.
    queries.on_thread_start(|| {
        _ = cfg!(target_os = "linux").then(|| rustix::process::nice(QUERY_NICENESS))
    });
    let queries =
        queries.thread_name("query").thread_stack_size(STACK_BYTES / 8).enable_all().build()?;
    let queries = std::mem::ManuallyDrop::new(queries);

    let freshet = Arc::new(freshet.into_server(queries.handle().clone())?);
    let (admin, doors) = (Admin::start(freshet.config())?, Doors::bind(freshet.config())?);
    let url = doors.url();
    freshet.keep_logs();
    if let Some(password) = freshet.open_users()? {
        // Not in the log, which is kept and passed on.
        println!("The password of the user admin, which is shown only now: {password}");
    }
    freshet.resume(&url)?;
    let doors = doors.open(freshet.clone());
    admin.show(freshet.clone());
    tracing::info!(url, "ready");

    _ = stopped.recv();
    admin.stopping();
    tracing::info!("stopping after the queries under way, and a last checkpoint of each pipeline");
    match freshet.drain()? {
        true => tracing::info!("stopped"),
        false => tracing::warn!(
            "stopped after `drain-timeout`; pipelines resume from their last checkpoints"
        ),
    }
    doors.close();
    freshet
        .store_audit()
        .unwrap_or_else(|error| tracing::error!(%error, "its last entries are lost"));
    freshet.close_streams();
    freshet.flush_logs();
    Ok(())
}
