//! Limits how many connections may be in their handshake at once, and for how long.

use std::collections::VecDeque;

use swapmeet_protocol::limits::{HANDSHAKE_DEADLINE, MAX_PENDING_HANDSHAKES};
use tokio::task::{JoinHandle, spawn_local, yield_now};
use tokio::time::timeout;

/// The tasks of the handshakes in progress on one listener, oldest first. Dropping this aborts
/// them.
#[derive(Default)]
pub struct PendingHandshakes(VecDeque<JoinHandle<()>>);

impl PendingHandshakes {
    /// Runs `handshake` as a local task with a deadline. At the limit, this aborts the oldest
    /// handshake, so that idle connections cannot keep a real client out.
    pub async fn hear(&mut self, handshake: impl Future<Output = ()> + 'static) {
        self.0.retain(|task| !task.is_finished());
        if self.0.len() >= MAX_PENDING_HANDSHAKES
            && let Some(oldest) = self.0.pop_front()
        {
            oldest.abort();
        }
        self.0.push_back(spawn_local(async { drop(timeout(HANDSHAKE_DEADLINE, handshake).await) }));
        // Let the new task run now. In a burst of connections it could otherwise become the oldest,
        // and be aborted, before it had run at all.
        yield_now().await;
    }
}

impl Drop for PendingHandshakes {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}
