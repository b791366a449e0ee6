//! The state that the driver's tasks share. They all run on the control thread.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;

use swapmeet_protocol::{Record, Serial, Version, VolumeId};
use swapmeet_queue::DonorIndex;
use swapmeet_transport::FallbackReason;
use tokio::sync::{Mutex, Notify};

use super::fallback::{Backoff, Numbers};
use crate::platform::QueueHandle;
use crate::pool::Access;

/// A shared handle to a volume's controller. No borrow of it may be held across an `await`.
pub struct ControllerHandle<C>(Rc<(RefCell<C>, Notify)>);

/// What the reconnectors of one volume share.
pub(super) struct Network {
    pub(super) access: Access,
    /// The volume, and this worker's generation: the number by which donors tell it from earlier
    /// writers.
    pub(super) writer: Cell<(VolumeId, Serial)>,
    /// What `Pool::resume` keeps between its attempts.
    pub(super) own_claim: Rc<Cell<u64>>,
    /// The oldest protocol version in which a donor can store the volume's record.
    pub(super) needed_version: Version,
    pub(super) queues: Vec<Box<dyn QueueHandle>>,
    /// The transport of each queue's latest connection to each donor.
    pub(super) transports: RefCell<BTreeMap<(DonorIndex, u16), TransportInUse>>,
    /// When to try RDMA again, for each donor that some queue reaches by TCP instead.
    pub(super) backoffs: RefCell<BTreeMap<DonorIndex, Backoff>>,
    pub(super) numbers: RefCell<Numbers>,
    /// Held by the one reconnector that is replacing a working connection.
    pub(super) replacing: Mutex<()>,
    /// How many reconnectors have no connection.
    pub(super) reconnecting: Cell<usize>,
}

#[derive(Clone)]
pub(super) enum TransportInUse {
    Rdma,
    Tcp(FallbackReason),
}

impl<C> ControllerHandle<C> {
    pub(super) fn new(controller: C) -> Self {
        Self(Rc::new((controller.into(), Notify::new())))
    }

    /// Borrows the controller in order to read it.
    pub fn borrow(&self) -> Ref<'_, C> {
        self.0.0.borrow()
    }

    /// Borrows the controller in order to change it.
    pub fn borrow_mut(&self) -> RefMut<'_, C> {
        self.0.0.borrow_mut()
    }

    /// Has the driver poll the controller without waiting for its timer.
    pub fn poll_soon(&self) {
        self.0.1.notify_one();
    }

    pub(super) async fn poll_requested(&self) {
        self.0.1.notified().await;
    }
}

impl<C> Clone for ControllerHandle<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl Network {
    pub(super) fn new(access: Access, record: &Record, queues: Vec<Box<dyn QueueHandle>>) -> Self {
        Self {
            access,
            writer: Cell::new((record.volume, record.fenced_generation())),
            own_claim: Rc::default(),
            needed_version: record.version(),
            transports: RefCell::default(),
            backoffs: RefCell::default(),
            numbers: Numbers::new(queues.len().try_into().unwrap_or(u16::MAX)).into(),
            replacing: Mutex::default(),
            reconnecting: Cell::default(),
            queues,
        }
    }

    pub(super) fn wake_queues(&self) {
        self.queues.iter().for_each(|queue| queue.wake());
    }

    /// How `donor` is reached: by TCP if any queue uses that. `None` until a queue has connected.
    pub(super) fn transport_to(&self, donor: DonorIndex) -> Option<TransportInUse> {
        let all = self.transports.borrow();
        let queues = || all.range((donor, 0)..=(donor, u16::MAX)).map(|(_, transport)| transport);
        queues().find(|it| matches!(it, TransportInUse::Tcp(_))).or(queues().next()).cloned()
    }
}
