//! Connections that have yet to say who they are: only so many, and only for so long.

use std::collections::VecDeque;

use swapmeet_protocol::limits::{MAX_STRANGERS, STRANGER_DEADLINE};
use tokio::task::{JoinHandle, spawn_local, yield_now};
use tokio::time::timeout;

/// The greetings that are under way on one listener.
#[derive(Default)]
pub struct PendingHandshakes(VecDeque<JoinHandle<()>>);

impl PendingHandshakes {
    /// Runs `greeting` in the background. The oldest makes way if need be, so that idle connections
    /// cannot keep a real one out.
    pub async fn hear(&mut self, greeting: impl Future<Output = ()> + 'static) {
        self.0.retain(|stranger| !stranger.is_finished());
        if self.0.len() >= MAX_STRANGERS
            && let Some(oldest) = self.0.pop_front()
        {
            oldest.abort();
        }
        self.0.push_back(spawn_local(async { drop(timeout(STRANGER_DEADLINE, greeting).await) }));
        // In a burst, each must get its turn before it has become the oldest.
        yield_now().await;
    }
}

impl Drop for PendingHandshakes {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}
