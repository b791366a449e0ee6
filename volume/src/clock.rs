//! The control thread's clock.

use std::time::Instant;

/// The time on the runtime's clock, which the simulator pauses and moves by itself. Control code
/// must read the time here, and never from [`Instant::now`].
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
