//! What the control thread's tasks share.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use swapmeet_protocol::{Serial, VolumeId};
use swapmeet_transport::Dialer;

use crate::map::{CopySet, DonorIndex, Map};
use crate::queue::{Bell, Mailbox};
use crate::steward::Steward;
use crate::{Access, DonorStatus, Status};

pub(super) struct Shared {
    pub(super) access: Access,
    pub(super) map: Arc<Map>,
    pub(super) steward: RefCell<Steward>,
    /// Has the steward polled at once.
    pub(super) bell: Bell,
    /// By queue. That of repair comes last.
    pub(super) ports: Vec<Port>,
    /// For each donor and queue, as of their last connection.
    pub(super) why_not_rdma: RefCell<BTreeMap<(DonorIndex, u16), Option<String>>>,
}

/// The control side's end of a queue.
pub(super) struct Port {
    pub(super) dialer: Dialer,
    pub(super) mailbox: Mailbox,
}

impl Shared {
    /// The volume, and this writer's generation.
    pub(super) fn writer(&self) -> (VolumeId, Serial) {
        let steward = self.steward.borrow();
        (steward.record().volume, steward.record().generation)
    }

    pub(super) fn wake_queues(&self) {
        self.ports.iter().for_each(|port| port.mailbox.bell.ring());
    }

    /// The way to the pool, by the volume's own donors too.
    pub(super) fn access_by_donors(&self) -> Access {
        let mut access = self.access.clone();
        access.join.extend(self.steward.borrow().donors().filter(|it| it.2).map(|it| it.1.address));
        access
    }

    pub(super) fn status(&self) -> Status {
        let mut held_bytes = vec![0; self.map.seats()];
        for (number, slab) in self.map.slabs().enumerate() {
            for (_, copy) in slab.copies().each(CopySet::ALL) {
                held_bytes[copy.donor.0] += self.map.geometry.bytes_of(number);
            }
        }
        let steward = self.steward.borrow();
        let donors =
            steward.donors().filter(|&(_, _, is_listed)| is_listed).map(|(donor, identity, _)| {
                let why_not_rdma = self.why_not_rdma(donor);
                DonorStatus {
                    name: identity.name.clone(),
                    transport: if why_not_rdma.is_some() { "tcp" } else { "rdma" }.to_owned(),
                    why_not_rdma,
                    held_bytes: held_bytes[donor.0],
                    reachable: self.map.reach(donor).is_whole(),
                }
            });
        Status::new(
            &self.map,
            donors.collect(),
            steward.shortfall_bytes(),
            steward.obstacle(Instant::now()),
        )
    }

    fn why_not_rdma(&self, donor: DonorIndex) -> Option<String> {
        let all = self.why_not_rdma.borrow();
        let mut reasons =
            all.range((donor, 0)..=(donor, u16::MAX)).map(|(_, reason)| reason).peekable();
        match reasons.peek() {
            None => Some("it has not been reached yet".to_owned()),
            Some(_) => reasons.flatten().next().cloned(),
        }
    }
}
