//! Starts the async runtime of the control thread, for daemons and one-shot commands alike.

use swapmeet_host::{harden, logging};
use tokio::task::LocalSet;

/// Starts the log, and runs `work` with this thread as the control thread.
pub fn on_control_thread<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    logging::start()?;
    // The runtime has one thread for blocking calls, so the helper processes that turn swap areas
    // on and off never overlap.
    let runtime = harden::runtime()?;
    let outcome = LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    outcome
}
