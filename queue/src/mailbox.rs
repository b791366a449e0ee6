//! The messages by which the control thread gives a queue its connections.

use std::sync::Arc;
use std::task::Wake;

use crossbeam_channel::{Receiver, Sender};
use swapmeet_host::EventFd;
use swapmeet_transport::{Connection, DeferredDrop, Fault};
use tokio::sync::oneshot;

use crate::api::DonorIndex;

/// Tells the reconnector (the task that made a connection) why the connection broke, once it has
/// been halted and so no longer uses any buffer.
pub type ReturnChannel = oneshot::Sender<(Fault, DeferredDrop)>;

/// A message to a queue. For each donor, the variants come in this order.
pub enum Notice {
    /// Use this new connection.
    Connected(DonorIndex, Box<dyn Connection>, ReturnChannel),
    /// Replace the working connection to this donor by this one, as soon as that is idle. The old
    /// one is then returned with [`Fault::REPLACED`]. If it breaks first, both are returned. A
    /// queue takes one standby at a time.
    Standby(DonorIndex, Box<dyn Connection>, ReturnChannel),
    /// Stop using the connection to this donor. Not sent if the queue finds the fault by itself.
    HungUp(DonorIndex),
    /// The broken connection to this donor has been halted, and no longer uses any buffer.
    Halted(DonorIndex),
}

/// The sending end of a queue's notices.
#[derive(Clone)]
pub struct Mailbox {
    notices: Sender<Notice>,
    pub(crate) event_fd: EventFd,
}

impl Mailbox {
    /// A mailbox for a queue with at most `max_donors`, and its receiving end.
    pub(crate) fn new(max_donors: usize) -> std::io::Result<(Self, Receiver<Notice>)> {
        // The channel cannot fill up, because no new connection to a donor is made until the queue
        // has read the last `Connected` for that donor.
        let (notices, receiver) = crossbeam_channel::bounded(4 * max_donors);
        Ok((Self { notices, event_fd: EventFd::new()? }, receiver))
    }

    /// Sends `notice` without blocking. The notice is dropped if the queue has ended.
    pub fn send(&self, notice: Notice) {
        let _ = self.notices.try_send(notice);
        self.wake();
    }

    /// Makes the queue take a turn soon. It never blocks.
    pub fn wake(&self) {
        self.event_fd.notify();
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.event_fd.notify();
    }
}
