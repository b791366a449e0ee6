//! The subcommands.

pub(crate) mod attach;
pub(crate) mod create;
pub(crate) mod delete;
pub(crate) mod detach;
pub(crate) mod pool;
pub(crate) mod status;
pub(crate) mod swap;

use swapmeet_host::{harden, logging};
use tokio::task::LocalSet;

/// Starts the log, and runs `work` with this thread as the control thread.
fn control<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    logging::start()?;
    // One helper may be stuck on standard output while the other turns swap off.
    let runtime = harden::runtime(2)?;
    let outcome = LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    outcome
}
