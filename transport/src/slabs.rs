//! The slabs that one volume holds on a donor. Both transports use the same [`RemoteAddr`] for a
//! slab.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::{io, ptr};

use parking_lot::{Mutex, RwLock};
use swapmeet_protocol::RemoteAddr;
use swapmeet_protocol::limits::PAGE_BYTES;

use crate::Mapping;
use crate::rdma::{Domain, Registration};

/// The next key for a slab that no RDMA device has registered. Each slab gets a new key, so a stale
/// address never refers to a new slab.
static NEXT_KEY: AtomicU32 = AtomicU32::new(0);

/// Allocates slabs that a [`Gate`](crate::Gate)'s connections can reach. Allocating is slow, so a
/// registrar can be sent to another thread.
#[derive(Clone)]
pub struct Registrar {
    domain: Option<Domain>,
    slabs: Arc<Slabs>,
    /// A reference count, held by this registrar, its clones and the slabs that they have lent.
    users: Arc<()>,
}

/// A lent slab. Its volume's connections can reach the memory until this value is dropped.
pub struct Slab {
    region: RemoteAddr,
    slabs: Arc<Slabs>,
    _registration: Option<Registration>,
    _user: Arc<()>,
}

/// One volume's table of slabs. TCP requests reach only the memory in this table, as RDMA requests
/// reach only that of a protection domain.
#[derive(Default)]
pub(crate) struct Slabs {
    /// The slabs by key and then address, because two RDMA devices may each make the same key.
    by_key: RwLock<BTreeMap<(u32, u64), Entry>>,
}

/// A slab's memory. The lock keeps two TCP responder threads from copying at once.
type Entry = Mutex<Arc<Mapping>>;

impl Registrar {
    pub(crate) fn new(domain: Option<Domain>, slabs: Arc<Slabs>) -> Self {
        Self { domain, slabs, users: Arc::default() }
    }

    /// Allocates `bytes` of zeroed memory, and makes it reachable by the volume's connections.
    pub fn lend(&self, bytes: usize) -> io::Result<Slab> {
        let mapping = Arc::new(Mapping::new(bytes)?);
        let registration = self.domain.as_ref().map(|domain| domain.open(mapping.clone()));
        let registration = registration.transpose().map_err(io::Error::other)?;
        let region = match &registration {
            Some(registration) => registration.region(),
            None => RemoteAddr { address: 0, key: NEXT_KEY.fetch_add(1, Relaxed) },
        };
        self.slabs.by_key.write().insert((region.key, region.address), Mutex::new(mapping));
        let (slabs, _user) = (self.slabs.clone(), self.users.clone());
        Ok(Slab { region, slabs, _registration: registration, _user })
    }

    /// A handle that stays alive while this registrar, a clone of it, or a slab that they lent
    /// exists.
    pub(crate) fn users(&self) -> Weak<()> {
        Arc::downgrade(&self.users)
    }
}

impl Slab {
    /// The address by which the borrower reads and writes this slab.
    pub fn region(&self) -> RemoteAddr {
        self.region
    }

    /// Copies all of `shorter`, another slab of the same volume, to the start of this one. The
    /// volume's connections must have been fenced.
    pub fn copy_from(&self, shorter: &Self) {
        let mut page = [0; PAGE_BYTES];
        for offset in (0..).step_by(PAGE_BYTES) {
            let read = self.slabs.read(shorter.region.offset(offset), &mut page);
            if read.and_then(|()| self.slabs.write(self.region.offset(offset), &page)).is_none() {
                return;
            }
        }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // Unmapping is slow, so it comes after the table is unlocked.
        let _entry = self.slabs.by_key.write().remove(&(self.region.key, self.region.address));
    }
}

impl Slabs {
    /// Makes a table of one slab, with address 0 and key 0.
    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn of_one(bytes: usize) -> io::Result<Self> {
        let entry = Mutex::new(Arc::new(Mapping::new(bytes)?));
        Ok(Self { by_key: RwLock::new([((0, 0), entry)].into()) })
    }

    /// Copies from a slab into `to`. Returns `None`, and copies nothing, unless the whole range is
    /// inside one slab.
    pub(crate) fn read(&self, from: RemoteAddr, to: &mut [u8]) -> Option<()> {
        // SAFETY: `with` passes `to.len()` mapped bytes under the slab's lock. No slice is ever
        // made of a slab, so `to` cannot overlap them.
        self.with(from, to.len(), |from| unsafe {
            ptr::copy_nonoverlapping(from, to.as_mut_ptr(), to.len());
        })
    }

    /// Copies `from` into a slab. Returns `None`, and copies nothing, unless the whole range is
    /// inside one slab.
    pub(crate) fn write(&self, to: RemoteAddr, from: &[u8]) -> Option<()> {
        // SAFETY: `with` passes `from.len()` mapped bytes under the slab's lock. No slice is ever
        // made of a slab, so `from` cannot overlap them.
        self.with(to, from.len(), |to| unsafe {
            ptr::copy_nonoverlapping(from.as_ptr(), to, from.len());
        })
    }

    /// Calls `copy` with a pointer to the `bytes` at `region`, while holding the slab's lock.
    /// Returns `None` unless the whole range is inside one slab.
    fn with(&self, region: RemoteAddr, bytes: usize, copy: impl FnOnce(*mut u8)) -> Option<()> {
        let by_key = self.by_key.read();
        let ((_, address), mapping) =
            by_key.range((region.key, 0)..=(region.key, region.address)).next_back()?;
        let offset = usize::try_from(region.address.checked_sub(*address)?).ok()?;
        let mapping = mapping.lock();
        let is_inside = offset.checked_add(bytes)? <= mapping.bytes();
        is_inside.then(|| copy(mapping.start().wrapping_add(offset)))
    }
}
