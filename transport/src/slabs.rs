//! The memory that one volume holds on a donor. Both transports name it by the same [`RemoteAddr`]s.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::{io, ptr};

use parking_lot::{Mutex, RwLock};
use swapmeet_protocol::RemoteAddr;

use crate::Mapping;
use crate::rdma::{Domain, Registration};

/// For slabs that no RDMA device has given a key. So no old region ever names a new slab.
static KEYS_MADE: AtomicU32 = AtomicU32::new(0);

/// Opens memory to a [`Gate`](crate::Gate)'s connections. That is slow, so it can be done on
/// another thread.
#[derive(Clone)]
pub struct Registrar {
    domain: Option<Domain>,
    slabs: Arc<Slabs>,
    /// Shared by its clones and their slabs.
    users: Arc<()>,
}

/// Memory that its volume can reach until this is dropped.
pub struct Slab {
    region: RemoteAddr,
    slabs: Arc<Slabs>,
    _registration: Option<Registration>,
    _user: Arc<()>,
}

/// Does for TCP what a protection domain does for RDMA.
#[derive(Default)]
pub(crate) struct Slabs {
    /// By key and then address, because two devices may each make the same key.
    by_key: RwLock<BTreeMap<(u32, u64), Entry>>,
}

/// Threads take turns at the bytes.
type Entry = Mutex<Arc<Mapping>>;

impl Registrar {
    pub(crate) fn new(domain: Option<Domain>, slabs: Arc<Slabs>) -> Self {
        Self { domain, slabs, users: Arc::default() }
    }

    /// Takes `bytes` of fresh memory and opens it to the volume.
    pub fn lend(&self, bytes: usize) -> io::Result<Slab> {
        let mapping = Arc::new(Mapping::new(bytes)?);
        let registration = self.domain.as_ref().map(|domain| domain.open(mapping.clone()));
        let registration = registration.transpose().map_err(io::Error::other)?;
        let region = match &registration {
            Some(registration) => registration.region(),
            None => RemoteAddr { address: 0, key: KEYS_MADE.fetch_add(1, Relaxed) },
        };
        self.slabs.by_key.write().insert((region.key, region.address), Mutex::new(mapping));
        let (slabs, _user) = (self.slabs.clone(), self.users.clone());
        Ok(Slab { region, slabs, _registration: registration, _user })
    }

    /// Alive while it, a clone of it, or a slab that they have lent is.
    pub(crate) fn users(&self) -> Weak<()> {
        Arc::downgrade(&self.users)
    }
}

impl Slab {
    /// How its holder names it.
    pub fn region(&self) -> RemoteAddr {
        self.region
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // Unmapping is slow, so it comes after the table is unlocked.
        let _entry = self.slabs.by_key.write().remove(&(self.region.key, self.region.address));
    }
}

impl Slabs {
    /// Holds one slab, whose region is all zeros.
    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn of_one(bytes: usize) -> io::Result<Self> {
        let entry = Mutex::new(Arc::new(Mapping::new(bytes)?));
        Ok(Self { by_key: RwLock::new([((0, 0), entry)].into()) })
    }

    /// Fills `to`, unless it would take bytes from outside the slab.
    pub(crate) fn read(&self, from: RemoteAddr, to: &mut [u8]) -> Option<()> {
        // SAFETY: `with` vouches for the slab's bytes, and no slice is ever made of them.
        self.with(from, to.len(), |from| unsafe {
            ptr::copy_nonoverlapping(from, to.as_mut_ptr(), to.len());
        })
    }

    /// Stores all of `from`, or none if it would reach outside the slab.
    pub(crate) fn write(&self, to: RemoteAddr, from: &[u8]) -> Option<()> {
        // SAFETY: as above.
        self.with(to, from.len(), |to| unsafe {
            ptr::copy_nonoverlapping(from.as_ptr(), to, from.len());
        })
    }

    /// Gives `copy` the start of `bytes` that are mapped, and that no other thread is using.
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
