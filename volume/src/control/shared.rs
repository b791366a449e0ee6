//! What the control thread's tasks know of a volume and its donors.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;

use swapmeet_host::{harden, memory};
use swapmeet_protocol::{ChannelError, DonorError, Identity, Record, Refusal, Session, VolumeId};

use super::Serving;
use crate::map::{CopySet, DonorIndex, Map};
use crate::{Access, DonorStatus, Geometry, Status, VolumeError};

pub(super) struct Shared {
    pub(super) id: VolumeId,
    pub(super) serving: Serving,
    pub(super) map: Arc<Map>,
    /// The last that was sent to any donor.
    pub(super) record: RefCell<Record>,
    access: Access,
    /// By [`DonorIndex`].
    donors: Vec<Donor>,
}

pub(super) struct Donor {
    pub(super) identity: Identity,
    /// By queue.
    pub(super) links: RefCell<Vec<Link>>,
    is_gone: Cell<bool>,
}

/// One queue's connection to a donor, or its last.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) is_up: bool,
    pub(super) why_not_rdma: Option<String>,
}

impl Shared {
    /// Nothing in its map is written yet.
    pub(super) fn new(
        access: Access,
        record: Record,
        serving: Serving,
    ) -> Result<Self, VolumeError> {
        let geometry = Geometry::of(&record).ok_or(VolumeError::BadRecord(record.name.clone()))?;
        harden::check_growth(Map::bytes_for(geometry))?;
        let needed_bytes = Map::bytes_for(geometry) + serving.buffer_bytes();
        if memory::available_bytes().is_ok_and(|available| available < needed_bytes) {
            return Err(VolumeError::NoLocalMemory(needed_bytes));
        }
        let donor = |identity: &Identity| Donor {
            identity: identity.clone(),
            links: RefCell::new(vec![Link::default(); serving.queues.into()]),
            is_gone: Cell::new(false),
        };
        Ok(Self {
            id: record.volume,
            serving,
            map: Arc::new(Map::new(geometry, &record.slabs)),
            access,
            donors: record.donors.iter().map(donor).collect(),
            record: RefCell::new(record),
        })
    }

    pub(super) fn donor(&self, donor: DonorIndex) -> &Donor {
        &self.donors[donor.0]
    }

    /// The donors that may still hold copies.
    pub(super) fn living_donors(&self) -> impl Iterator<Item = DonorIndex> {
        (0..self.donors.len()).map(DonorIndex).filter(|&donor| !self.donor(donor).is_gone())
    }

    /// A new session with a donor. One that has restarted is lost, and refused in its name.
    pub(super) async fn reopen(&self, donor: DonorIndex) -> Result<Session, DonorError> {
        let identity = &self.donor(donor).identity;
        let session = self.access.open(identity.address).await?;
        if session.donor.identity.succeeds(identity) {
            self.lose(donor);
            Err(Refusal::NoSuchVolume.into())
        } else if session.donor.identity != *identity {
            Err(ChannelError::Io(io::Error::other("another donor has taken its address")).into())
        } else {
            Ok(session)
        }
    }

    /// Takes a donor's word for it if `error` says that it has freed the volume.
    pub(super) fn heed(&self, donor: DonorIndex, error: &DonorError) {
        if matches!(error, DonorError::Refused(Refusal::NoSuchVolume)) {
            self.lose(donor);
        }
    }

    /// The donor has shown that it holds nothing of this volume.
    pub(super) fn lose(&self, donor: DonorIndex) {
        let Donor { identity, is_gone, .. } = self.donor(donor);
        if !is_gone.replace(true) {
            log::warn!(
                "donor {} has restarted or freed the volume: its copies are gone",
                identity.name
            );
            self.map.lose_donor(donor);
        }
    }

    /// The record that follows the last one, with the copies that are current now.
    pub(super) fn next_record(&self) -> Record {
        let mut record = self.record.borrow_mut();
        record.sequence += 1;
        record.slabs = self.map.slabs.iter().map(|slab| slab.copies().collect()).collect();
        record.clone()
    }

    pub(super) fn status(&self) -> Status {
        let mut donors: Vec<_> = self.donors.iter().map(Donor::status).collect();
        for (number, slab) in self.map.slabs.iter().enumerate() {
            for copy in slab.locations(CopySet::ALL) {
                if !self.donor(copy.donor).is_gone() {
                    donors[copy.donor.0].held_bytes += self.map.geometry.bytes_of(number);
                }
            }
        }
        Status::new(&self.map, donors)
    }
}

impl Donor {
    pub(super) fn is_gone(&self) -> bool {
        self.is_gone.get()
    }

    pub(super) fn is_reachable(&self) -> bool {
        self.links.borrow().iter().all(|link| link.is_up)
    }

    fn status(&self) -> DonorStatus {
        let why_not_rdma = self.links.borrow().iter().find_map(|link| link.why_not_rdma.clone());
        DonorStatus {
            name: self.identity.name.clone(),
            transport: if why_not_rdma.is_some() { "tcp" } else { "rdma" }.to_owned(),
            why_not_rdma,
            held_bytes: 0,
            reachable: self.is_reachable(),
        }
    }
}

impl Default for Link {
    fn default() -> Self {
        Self { is_up: false, why_not_rdma: Some("it has not been reached yet".to_owned()) }
    }
}
