//! The commands that go on until they are told to stop. `freshet serve` and `freshet worker` open their doors, resume what
//! was running, and drain at their end.
//!
//! A member of a cluster that has been taken for dead executes itself again, so that nothing is left of what it believed.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use freshet_config::Config;
use freshet_control::{Freshet, Office, Role, STACK_BYTES};
use freshet_core::{Error, ErrorKind, Result};
use freshet_server::{Admin, Doors};
use sd_notify::NotifyState;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::CancellationToken;

use crate::signals;

/// Queries yield the cores to pipelines, probes and the doors.
const QUERY_NICENESS: i32 = 5;
/// How often a member looks at its office.
const LOOK: Duration = Duration::from_millis(50);
/// It is set in a process that has started anew, which waits for its database and its stores.
const AGAIN: &str = "FRESHET_STARTED_ANEW";

/// Only a server has the admin port unasked.
pub fn admin_if_asked(config: &Config) -> Result<Option<Admin>> {
    config.is_set("admin.http-port").then(|| Admin::start(config)).transpose()
}

/// Gives the queries' runtime, and what tells of a signal to stop.
fn prepare(runtime: &Runtime) -> Result<(Handle, Receiver<()>)> {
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
    Ok((std::mem::ManuallyDrop::new(queries).handle().clone(), stopped))
}

/// With the same ports, also where any free one would have done. It returns only if it fails.
fn start_anew(ports: &[(String, u16)]) -> Error {
    let mut args = Vec::from_iter(std::env::args_os());
    let ports = Vec::from_iter(
        ports.iter().map(|(key, port)| OsString::from(format!("--set={key}={port}"))),
    );
    args.retain(|it| !ports.contains(it));
    let program =
        std::env::current_exe().ok().filter(|it| it.exists()).map_or(args[0].clone(), Into::into);
    let error = std::process::Command::new(program)
        .arg0(&args[0])
        .args(&args[1..])
        .args(ports)
        .env(AGAIN, "1")
        .exec();
    Error::failed(format!("could not start anew: {error}"))
}

/// After an outage, a member that has been in its cluster tries again, unless it is told to stop.
fn patiently(
    stopped: &Receiver<()>,
    run: impl FnOnce(&mut Vec<(String, u16)>, &mut bool) -> Result<()>,
) -> Result<()> {
    let (mut ports, mut has_joined) = (Vec::new(), std::env::var_os(AGAIN).is_some());
    match run(&mut ports, &mut has_joined) {
        Err(error) if has_joined && error.kind() == ErrorKind::Unavailable => {
            tracing::warn!(%error, "starts anew");
            let pause = if error.cause() == Some(freshet_core::Cause::Fenced) {
                Duration::ZERO
            } else {
                Duration::from_secs(1)
            };
            stopped.recv_timeout(pause).map_err(|_| start_anew(&ports))
        }
        ended => ended,
    }
}

/// Calls `lead` once it is to, and `ready` as soon as it knows whether it is. It returns when it is to drain.
fn attend(
    freshet: &Freshet,
    stopped: &Receiver<()>,
    lead: impl FnOnce() -> Result<()>,
    ready: impl FnOnce(),
) -> Result<()> {
    let (mut lead, mut ready) = (Some(lead), Some(ready));
    loop {
        match freshet.office() {
            Office::Leader => lead.take().map_or(Ok(()), |it| it())?,
            Office::Member => {}
            Office::Done => return Ok(()),
            Office::Expelled => {
                return Err(Error::unavailable("the cluster has taken it for dead")
                    .because(freshet_core::Cause::Fenced));
            }
        }
        ready.take().into_iter().for_each(|it| it());
        if stopped.recv_timeout(if freshet.config().is_cluster() { LOOK } else { Duration::MAX })
            != Err(RecvTimeoutError::Timeout)
        {
            return Ok(());
        }
    }
}

fn drain(freshet: &Freshet) -> Result<()> {
    tracing::info!("stopping after the queries under way, and a last checkpoint of each pipeline");
    match freshet.drain()? {
        true => tracing::info!("stopped"),
        false => tracing::warn!(
            "stopped after `drain-timeout`; pipelines resume from their last checkpoints"
        ),
    }
    Ok(())
}

/// Tells systemd, if that has set `NOTIFY_SOCKET`. Workers never do, since a server's own inherit the variable.
fn notify(state: NotifyState<'_>) {
    sd_notify::notify(&[state])
        .unwrap_or_else(|error| tracing::warn!(%error, "could not write to NOTIFY_SOCKET"));
}

/// `flags` are those that gave it its settings.
pub fn server(
    open: &dyn Fn() -> Result<Freshet>,
    flags: Vec<OsString>,
    runtime: &Runtime,
) -> Result<()> {
    let (queries, stopped) = prepare(runtime)?;
    patiently(&stopped, |ports, has_joined| {
        let freshet = Arc::new(open()?.into_server(queries)?);
        let (admin, mut doors) = (Admin::start(freshet.config())?, Doors::bind(freshet.config())?);
        *ports = doors
            .ports()
            .into_iter()
            .chain(admin.port.map(|it| ("admin.http-port".into(), it)))
            .collect();
        let url = doors.url();
        freshet.keep_logs();
        freshet.join(Role::Server, flags, doors.clients())?;
        *has_joined = freshet.config().is_cluster();
        freshet.announce_url(&url)?;
        let lead = || {
            freshet.take_office()?;
            if let Some(password) = freshet.open_users()? {
                // Not in the log, which is kept and passed on.
                println!("The password of the user admin, which is shown only now: {password}");
            }
            freshet.resume()
        };
        let mut opened = None;
        let attended = attend(&freshet, &stopped, lead, || {
            opened = Some(doors.open(freshet.clone()));
            admin.show(freshet.clone());
            tracing::info!(url, "ready");
            notify(NotifyState::Ready);
        });
        // Its threads still use the doors' runtime.
        let opened = std::mem::ManuallyDrop::new(opened);
        attended?;
        notify(NotifyState::Stopping);
        admin.stopping();
        drain(&freshet)?;
        std::mem::ManuallyDrop::into_inner(opened).into_iter().for_each(|it| it.close());
        freshet
            .store_audit()
            .unwrap_or_else(|error| tracing::error!(%error, "its last entries are lost"));
        freshet.leave();
        freshet.close_streams();
        freshet.flush_logs();
        Ok(())
    })
}

pub fn worker(open: &dyn Fn() -> Result<Freshet>, runtime: &Runtime) -> Result<()> {
    let (queries, stopped) = prepare(runtime)?;
    patiently(&stopped, |ports, has_joined| {
        let freshet = Arc::new(open()?.into_worker(queries)?);
        let admin = admin_if_asked(freshet.config())?.unwrap_or_default();
        ports.extend(admin.port.map(|it| ("admin.http-port".into(), it)));
        freshet.keep_logs();
        freshet.join(
            Role::Worker,
            Vec::new(),
            Box::new(|_| Err(Error::invalid("a worker takes no clients"))),
        )?;
        *has_joined = true;
        attend(
            &freshet,
            &stopped,
            || Ok(()),
            || {
                admin.show(freshet.clone());
                tracing::info!("ready");
            },
        )?;
        admin.stopping();
        drain(&freshet)?;
        freshet.leave();
        freshet.flush_logs();
        Ok(())
    })
}

pub fn operator(namespace: Option<String>, config: &Config, runtime: &Runtime) -> Result<()> {
    let _admin = admin_if_asked(config)?;
    let stop = CancellationToken::new();
    let on_signal = stop.clone();
    signals::on_stop(runtime, move || on_signal.cancel())?;
    runtime.block_on(stop.run_until_cancelled(freshet_operator::run(namespace))).unwrap_or(Ok(()))
}
