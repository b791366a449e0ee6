//! The donor's end of an RDMA connection, and how that is fenced.
//!
//! Destroying a queue pair fences it on every device. On software iWARP that waits for a kernel
//! worker, which waits for swap when memory has run out. Two hosts that swap to each other would
//! then each wait for the other's fence. But software iWARP also takes no more data once a queue
//! pair is in the error state. So there that state is the fence, and another thread destroys the
//! queue pair.

use std::io;
use std::sync::mpsc::{Sender, channel};

use parking_lot::Mutex;
use swapmeet_host::harden;

use super::RdmaError;
use super::sys::{IdKey, QueuePair};

/// The donor's end of a connection. Dropping it fences the connection.
pub(crate) struct Accepted {
    /// `None` only while this is dropped.
    queue_pair: Option<QueuePair>,
    /// On software iWARP: the way to the thread that destroys queue pairs.
    teardown: Option<Sender<QueuePair>>,
}

impl Accepted {
    pub(super) fn new(queue_pair: QueuePair) -> Result<Self, RdmaError> {
        let teardown = queue_pair.is_siw().then(teardown_thread).transpose();
        let teardown = teardown.map_err(|error| RdmaError::Call("start a thread", error))?;
        Ok(Self { queue_pair: Some(queue_pair), teardown })
    }

    pub(super) fn has(&self, id: IdKey) -> bool {
        self.queue_pair.as_ref().is_some_and(|it| it.key() == id)
    }
}

impl Drop for Accepted {
    fn drop(&mut self) {
        if let Some(teardown) = &self.teardown
            && let Some(fenced) = self.queue_pair.take_if(QueuePair::move_to_error)
        {
            let _ = teardown.send(fenced);
        }
    }
}

/// The way to the thread that destroys queue pairs. The first call starts that thread.
fn teardown_thread() -> io::Result<Sender<QueuePair>> {
    static RUNNING: Mutex<Option<Sender<QueuePair>>> = Mutex::new(None);
    let mut running = RUNNING.lock();
    if let Some(sender) = &*running {
        return Ok(sender.clone());
    }
    let (sender, queue_pairs) = channel();
    harden::spawn("teardown", || queue_pairs.into_iter().for_each(drop))?;
    Ok(running.insert(sender).clone())
}
