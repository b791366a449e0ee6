//! The thread on which this process makes its iWARP connections.
//!
//! On iWARP, the calls that make a connection and that give it up can block for minutes. Software
//! iWARP waits for a TCP handshake, which a firewall may drop. And the kernel's workers that take
//! part wait for swap when memory has run out. The control thread must meanwhile renew leases, and
//! make the TCP connections that swap is waiting for.

use std::future::pending;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use swapmeet_host::harden;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::RdmaError;

/// A thread that runs dials, and is started by the first.
pub(super) struct DialThread {
    runtime: Mutex<Option<Handle>>,
    /// True from when a dial has missed its deadline until the thread runs again.
    is_blocked: AtomicBool,
}

/// A dial that has been started. Dropping this ends the dial, and frees on the dial's own thread
/// whatever it has made.
struct Started<T: Send + 'static> {
    task: Option<JoinHandle<T>>,
    runtime: Handle,
}

impl DialThread {
    pub(super) const fn new() -> Self {
        Self { runtime: Mutex::new(None), is_blocked: AtomicBool::new(false) }
    }

    /// Runs `dial` on the thread. Fails after `deadline`, or at once if an earlier dial still
    /// blocks the thread.
    pub(super) async fn run<T: Send + 'static>(
        &'static self,
        deadline: Duration,
        dial: impl Future<Output = Result<T, RdmaError>> + Send + 'static,
    ) -> Result<T, RdmaError> {
        const NO_ANSWER: RdmaError = RdmaError::Unreachable("no answer");
        if self.is_blocked.load(Relaxed) {
            return Err(NO_ANSWER);
        }
        let runtime = self.runtime().map_err(|error| RdmaError::Call("start a thread", error))?;
        let mut started = Started { task: None, runtime };
        let task = started.task.insert(started.runtime.spawn(dial));
        let Ok(outcome) = timeout(deadline, task).await else {
            self.is_blocked.store(true, Relaxed);
            started.runtime.spawn(async { self.is_blocked.store(false, Relaxed) });
            return Err(NO_ANSWER);
        };
        started.task = None;
        outcome.map_err(|error| RdmaError::Call("connect by RDMA", error.into()))?
    }

    fn runtime(&self) -> io::Result<Handle> {
        let mut running = self.runtime.lock();
        if let Some(handle) = &*running {
            return Ok(handle.clone());
        }
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        harden::spawn("dial", move || runtime.block_on(pending::<()>()))?;
        Ok(running.insert(handle).clone())
    }
}

impl<T: Send + 'static> Drop for Started<T> {
    fn drop(&mut self) {
        if let Some(task) = self.task.take() {
            task.abort();
            self.runtime.spawn(async { drop(task.await) });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    /// Sends the name of the thread that drops it.
    struct Made(mpsc::Sender<Option<String>>);

    impl Drop for Made {
        fn drop(&mut self) {
            let _ = self.0.send(thread::current().name().map(str::to_owned));
        }
    }

    #[tokio::test]
    async fn a_dial_that_blocks_holds_up_no_caller_and_frees_what_it_made_itself() {
        static THREAD: DialThread = DialThread::new();
        let ((dropper, dropped_on), (release, released)) = (mpsc::channel(), mpsc::channel());
        let (entered, has_entered) = tokio::sync::oneshot::channel();
        let blocking = async move {
            entered.send(()).unwrap();
            released.recv().map(|()| Made(dropper)).map_err(|_| RdmaError::NoDevice)
        };
        tokio::select! {
            _ = THREAD.run(LONG, blocking) => panic!("the dial has not been released"),
            _ = has_entered => {}
        }
        assert!(THREAD.run(Duration::from_millis(10), async { Ok(()) }).await.is_err());
        // The second dial has shown that the thread is blocked, so the third does not wait.
        assert!(timeout(LONG / 2, THREAD.run(LONG, async { Ok(()) })).await.unwrap().is_err());

        release.send(()).unwrap();
        assert_eq!(dropped_on.recv().unwrap().as_deref(), Some("dial"));
        let recovery = async {
            while THREAD.run(LONG, async { Ok(()) }).await.is_err() {
                tokio::task::yield_now().await;
            }
        };
        timeout(LONG, recovery).await.unwrap();
    }
}
