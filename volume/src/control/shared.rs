//! What the control thread's tasks share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use swapmeet_host::EventFd;
use swapmeet_protocol::{Identity, Record, Serial, VolumeId};
use swapmeet_queue::{Counters, DonorIndex, Mailbox, Queue, Traffic};
use swapmeet_transport::{Dialer, FallbackReason};
use tokio::sync::Mutex;

use super::fallback::{Backoff, Numbers};
use super::options::ServeOptions;
use crate::pool::Access;
use crate::status::DonorStatus;

pub(crate) struct Shared<S> {
    pub(super) access: Access,
    pub(crate) controller: RefCell<S>,
    /// The volume, and this worker's generation.
    pub(super) writer: (VolumeId, Serial),
    /// Has the controller polled at once.
    pub(super) event_fd: EventFd,
    /// By queue.
    pub(super) ports: Vec<Port>,
    /// For each donor and queue, as of their last connection.
    pub(super) why_not_rdma: RefCell<BTreeMap<(DonorIndex, u16), Option<FallbackReason>>>,
    /// For each donor that a queue has fallen back to TCP for.
    pub(super) backoffs: RefCell<BTreeMap<DonorIndex, Backoff>>,
    pub(super) numbers: RefCell<Numbers>,
    /// Held by the one keeper that is moving its connection to RDMA.
    pub(super) returning: Mutex<()>,
    /// How many keepers have no connection.
    pub(super) reconnecting: Cell<usize>,
}

/// The control side's end of a queue.
pub(super) struct Port {
    pub(super) dialer: Dialer,
    pub(super) mailbox: Mailbox,
    counters: Arc<[Counters; 2]>,
}

impl<S> Shared<S> {
    pub(crate) fn new(
        access: Access,
        controller: S,
        record: &Record,
        event_fd: EventFd,
        queues: &[Queue],
        &ServeOptions { transport, traffic_class, .. }: &ServeOptions,
    ) -> Rc<Self> {
        let port = |queue: &Queue| Port {
            dialer: Dialer::new(record.volume, queue.memory(), transport, traffic_class),
            counters: queue.counters(),
            mailbox: queue.mailbox(),
        };
        let (writer, ports) =
            ((record.volume, record.generation), queues.iter().map(port).collect());
        Rc::new(Self {
            access,
            controller: controller.into(),
            writer,
            event_fd,
            ports,
            why_not_rdma: RefCell::default(),
            backoffs: RefCell::default(),
            numbers: Numbers::new(queues.len().try_into().unwrap_or(u16::MAX)).into(),
            returning: Mutex::default(),
            reconnecting: Cell::default(),
        })
    }

    pub(super) fn wake_queues(&self) {
        self.ports.iter().for_each(|port| port.mailbox.wake());
    }

    /// The reads, and the writes.
    pub(crate) fn traffic(&self) -> [Traffic; 2] {
        [0, 1].map(|side| Traffic::sum(self.ports.iter().map(|port| &port.counters[side])))
    }

    /// `None` if no queue has reached `donor`. Otherwise why one uses TCP, if any does.
    pub(super) fn why_not_rdma(&self, donor: DonorIndex) -> Option<Option<FallbackReason>> {
        let all = self.why_not_rdma.borrow();
        let mut reasons = all.range((donor, 0)..=(donor, u16::MAX)).map(|it| it.1).peekable();
        reasons.peek()?;
        Some(reasons.flatten().next().cloned())
    }

    pub(crate) fn describe(
        &self,
        seat: DonorIndex,
        donor: &Identity,
        held_bytes: u64,
        reachable: bool,
    ) -> DonorStatus {
        let (transport, why_not_rdma) = match self.why_not_rdma(seat) {
            None => ("none", Some("it has not been reached yet".to_owned())),
            Some(None) => ("rdma", None),
            Some(Some(reason)) => ("tcp", Some(reason.to_string())),
        };
        let transport = transport.to_owned();
        DonorStatus { name: donor.name.clone(), transport, why_not_rdma, held_bytes, reachable }
    }
}
