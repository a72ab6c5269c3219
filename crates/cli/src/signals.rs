//! The first SIGINT, SIGTERM or SIGHUP asks for a good end. A second ends the process at once, which loses
//! nothing either, unless it is a SIGHUP: a terminal that closes may send two.

use freshet_core::Result;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

pub fn on_stop(runtime: &Runtime, stop: impl FnOnce() + Send + 'static) -> Result<()> {
    let _inside = runtime.enter();
    let (mut interrupts, mut terminations) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let hangups = (!ignores_hangups()).then(|| signal(SignalKind::hangup())).transpose()?;
    runtime.spawn(async move {
        let hangup = async move {
            match hangups {
                Some(mut hangups) => hangups.recv().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {}, _ = hangup => {} }
        stop();
        tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
        std::process::exit(130);
    });
    Ok(())
}

/// As under `nohup`, which a handler would undo.
fn ignores_hangups() -> bool {
    // SAFETY: all zeros are a valid `sigaction`. Given no new action, the call only writes the present one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
