//! The memory that one volume holds on a donor. Both transports name it by the same [`Region`]s.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{io, ptr};

use parking_lot::{Mutex, RwLock};
use swapmeet_protocol::Region;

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
}

/// Memory that its volume can reach until this is dropped.
pub struct Slab {
    region: Region,
    slabs: Arc<Slabs>,
    _registration: Option<Registration>,
}

/// Does for TCP what a protection domain does for RDMA.
#[derive(Default)]
pub(crate) struct Slabs {
    by_key: RwLock<HashMap<u32, Entry>>,
}

struct Entry {
    address: u64,
    /// Threads take turns at the bytes.
    mapping: Mutex<Arc<Mapping>>,
}

impl Registrar {
    pub(crate) fn new(domain: Option<Domain>) -> Self {
        Self { domain, slabs: Arc::default() }
    }

    /// Takes `bytes` of fresh memory and opens it to the volume.
    pub fn lend(&self, bytes: usize) -> io::Result<Slab> {
        let mapping = Arc::new(Mapping::new(bytes)?);
        let registration = self.domain.as_ref().map(|domain| domain.open(mapping.clone()));
        let registration = registration.transpose().map_err(io::Error::other)?;
        let region = match &registration {
            Some(registration) => registration.region(),
            None => Region { address: 0, key: KEYS_MADE.fetch_add(1, Relaxed) },
        };
        let entry = Entry { address: region.address, mapping: Mutex::new(mapping) };
        self.slabs.by_key.write().insert(region.key, entry);
        Ok(Slab { region, slabs: self.slabs(), _registration: registration })
    }

    pub(crate) fn slabs(&self) -> Arc<Slabs> {
        self.slabs.clone()
    }
}

impl Slab {
    /// How its holder names it.
    pub fn region(&self) -> Region {
        self.region
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // Unmapping is slow, so it comes after the table is unlocked.
        let _entry = self.slabs.by_key.write().remove(&self.region.key);
    }
}

impl Slabs {
    /// Holds one slab, whose region is all zeros.
    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn of_one(bytes: usize) -> io::Result<Self> {
        let entry = Entry { address: 0, mapping: Mutex::new(Arc::new(Mapping::new(bytes)?)) };
        Ok(Self { by_key: RwLock::new([(0, entry)].into()) })
    }

    /// Fills `to`, unless it would take bytes from outside the slab.
    pub(crate) fn read(&self, from: Region, to: &mut [u8]) -> Option<()> {
        // SAFETY: `with` vouches for the slab's bytes, and no slice is ever made of them.
        self.with(from, to.len(), |from| unsafe {
            ptr::copy_nonoverlapping(from, to.as_mut_ptr(), to.len());
        })
    }

    /// Stores all of `from`, or none if it would reach outside the slab.
    pub(crate) fn write(&self, to: Region, from: &[u8]) -> Option<()> {
        // SAFETY: as above.
        self.with(to, from.len(), |to| unsafe {
            ptr::copy_nonoverlapping(from.as_ptr(), to, from.len());
        })
    }

    /// Gives `copy` the start of `bytes` that are mapped, and that no other thread is using.
    fn with(&self, region: Region, bytes: usize, copy: impl FnOnce(*mut u8)) -> Option<()> {
        let by_key = self.by_key.read();
        let Entry { address, mapping } = by_key.get(&region.key)?;
        let offset = usize::try_from(region.address.checked_sub(*address)?).ok()?;
        let mapping = mapping.lock();
        let is_inside = offset.checked_add(bytes)? <= mapping.bytes();
        is_inside.then(|| copy(mapping.start().wrapping_add(offset)))
    }
}
