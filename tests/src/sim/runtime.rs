//! The runtime that scenarios run on.

use std::cell::RefCell;
use std::panic;
use std::sync::Once;

use tokio::task::LocalSet;

/// Runs `scenario` on a runtime whose clock jumps ahead whenever every task is waiting.
pub(super) fn in_virtual_time<T>(scenario: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            FIRST_PANIC.with_borrow_mut(|first| {
                first.get_or_insert_with(|| info.payload_as_str().unwrap_or_default().to_owned());
            });
            print(info);
        }));
    });
    FIRST_PANIC.set(None);
    let outcome = LocalSet::new().block_on(&runtime.expect("there is memory"), scenario);
    propagate_panic();
    outcome
}

/// Fails the scenario if any of its tasks has panicked.
pub(super) fn propagate_panic() {
    if let Some(message) = FIRST_PANIC.take() {
        panic::resume_unwind(Box::new(message));
    }
}

thread_local! {
    /// The message of this thread's first panic. Tokio catches a panic in a spawned task, such as
    /// the driver's, so a panic hook saves it here for `propagate_panic`.
    static FIRST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}
