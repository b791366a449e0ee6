//! The subcommands.

pub(crate) mod attach;
pub(crate) mod cache;
pub(crate) mod create;
pub(crate) mod delete;
pub(crate) mod detach;
pub(crate) mod doctor;
pub(crate) mod drain;
pub(crate) mod forget;
pub(crate) mod lend;
pub(crate) mod pool;
pub(crate) mod status;
pub(crate) mod swap;
pub(crate) mod top;

use swapmeet_host::{harden, logging};
use tokio::task::LocalSet;

/// Starts the log, and runs `work` with this thread as the control thread.
pub(crate) fn control<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    logging::start()?;
    // With one blocking thread, the helpers that turn swap areas on and off never overlap.
    let runtime = harden::runtime()?;
    let outcome = LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    outcome
}
