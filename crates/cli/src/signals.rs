//! The first SIGINT or SIGTERM asks for a good end. A second ends the process at once, which loses
//! nothing either.

use freshet_core::Result;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

pub fn on_stop(runtime: &Runtime, stop: impl FnOnce() + Send + 'static) -> Result<()> {
    let _inside = runtime.enter();
    let (mut interrupts, mut terminations) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    runtime.spawn(async move {
        tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
        stop();
        tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
        std::process::exit(130);
    });
    Ok(())
}
