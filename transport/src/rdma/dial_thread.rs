//! Runs each iWARP dial on a thread of its own.
//!
//! On iWARP, the calls that make a connection and that give it up can block for minutes. Software
//! iWARP waits for a TCP handshake, which a firewall may drop. And the kernel's workers that take
//! part wait for swap when memory has run out. The control thread must meanwhile renew leases, and
//! make the TCP connections that swap is waiting for. Dials to other donors must go on too.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use swapmeet_host::harden;
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::RdmaError;

/// The donors that have a dial which has missed its deadline, and is still blocked.
static OVERDUE: Mutex<BTreeSet<IpAddr>> = Mutex::new(BTreeSet::new());

/// Runs a `dial` to `donor` on a new thread. Fails after `deadline`, or at once if an earlier dial
/// to that donor is overdue, so that blocked threads do not pile up.
///
/// If this fails or is cancelled, the dial's own thread frees whatever the dial has made.
pub(super) async fn run<T: Send + 'static>(
    donor: IpAddr,
    deadline: Duration,
    dial: impl Future<Output = Result<T, RdmaError>> + Send + 'static,
) -> Result<T, RdmaError> {
    if OVERDUE.lock().contains(&donor) {
        return Err(RdmaError::IwarpUnanswered(donor));
    }
    // The thread keeps its share of the outcome until `_caller` has gone, and so is the last owner.
    let (_caller, mut caller_gone) = oneshot::channel::<()>();
    let (outcome, (ended, has_ended)) = (Arc::new(Mutex::new(None)), oneshot::channel());
    let shared_outcome = outcome.clone();
    let started = start(async move {
        tokio::select! {
            biased;
            _ = &mut caller_gone => {}
            dialed = dial => {
                *shared_outcome.lock() = Some(dialed);
                let _ = ended.send(());
                let _ = caller_gone.await;
            }
        }
        drop(shared_outcome);
        OVERDUE.lock().remove(&donor);
    });
    started.map_err(|error| RdmaError::Call("start a thread", error))?;
    if timeout(deadline, has_ended).await.is_err() {
        OVERDUE.lock().insert(donor);
    }
    outcome.lock().take().unwrap_or(Err(RdmaError::IwarpUnanswered(donor)))
}

/// Starts a thread for `work`, which may use tokio's timers but not its descriptors.
fn start(work: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    let run =
        move || Builder::new_current_thread().enable_time().build().map(|it| it.block_on(work));
    harden::spawn("dial", run).map(drop)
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
    async fn a_dial_that_blocks_holds_up_nothing_else_and_frees_what_it_made_itself() {
        let [blocked, other] = [1, 2].map(|it| IpAddr::from([192, 0, 2, it]));
        let ((dropper, dropped_on), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        let made = Made(dropper);
        let blocking = async move { Ok((released.recv(), made)) };
        assert!(run(blocked, Duration::from_millis(200), blocking).await.is_err());
        let succeeds = async |donor| run(donor, LONG, async { Ok(()) }).await.is_ok();
        assert!(succeeds(other).await);

        drop(release);
        assert_eq!(dropped_on.recv().unwrap().as_deref(), Some("dial"));
        let recovery = async {
            while !succeeds(blocked).await {
                tokio::task::yield_now().await;
            }
        };
        timeout(LONG, recovery).await.unwrap();
    }

    #[tokio::test]
    async fn a_donor_with_an_overdue_dial_gets_no_other() {
        let donor = IpAddr::from([192, 0, 2, 3]);
        let ((_release, released), (enter, entered)) = (mpsc::channel::<()>(), mpsc::channel());
        let blocking = async move { Ok((enter.send(()), released.recv())) };
        let mut first = Box::pin(run(donor, Duration::from_millis(10), blocking));
        // The first poll starts the thread. The deadline is checked only once that is blocked.
        tokio::select! {
            biased;
            _ = &mut first => panic!("the dial has not been released"),
            () = async { entered.recv().unwrap() } => {}
        }
        assert!(first.await.is_err());
        assert!(run(donor, LONG, async { Ok(()) }).await.is_err());
    }
}
