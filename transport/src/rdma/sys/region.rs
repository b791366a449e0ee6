//! Protection domains, and the memory registered in them.

use std::ptr::NonNull;
use std::sync::Arc;

use swapmeet_protocol::{Bytes, RemoteAddr};

use super::ffi::{self, ibv_access_flags as flags};
use super::{Device, RdmaError, created};
use crate::Mapping;

/// An RDMA protection domain. A queue pair reaches only the memory registered in its own domain,
/// whatever keys its peer guesses.
pub(in crate::rdma) struct ProtectionDomain {
    raw: NonNull<ffi::ibv_pd>,
    pub(in crate::rdma) device: Device,
}

/// Memory that is registered with a device, which may use it until this value is dropped.
pub(in crate::rdma) struct MemoryRegion {
    raw: NonNull<ffi::ibv_mr>,
    pub(in crate::rdma) domain: Arc<ProtectionDomain>,
    mapping: Arc<Mapping>,
}

/// Who starts transfers on a [`MemoryRegion`].
pub(in crate::rdma) enum Access {
    Local,
    Remote,
}

// SAFETY: libibverbs locks what its calls share, and no field changes after creation.
unsafe impl Send for ProtectionDomain {}
// SAFETY: libibverbs allows concurrent calls on a domain, and no field changes after creation.
unsafe impl Sync for ProtectionDomain {}
// SAFETY: libibverbs lets any thread deregister a region, and the other fields are `Send`.
unsafe impl Send for MemoryRegion {}
// SAFETY: methods on `&MemoryRegion` only read fields that never change after registration.
unsafe impl Sync for MemoryRegion {}

impl ProtectionDomain {
    pub(in crate::rdma) fn new(device: Device) -> Result<Arc<Self>, RdmaError> {
        // SAFETY: the device is open, and the domain keeps it so.
        let raw = unsafe { ffi::ibv_alloc_pd(device.as_ptr()) };
        let raw = created("make an RDMA protection domain", raw);
        Ok(Arc::new(Self { raw: raw.map_err(|it| device.limits.domains.explain(it))?, device }))
    }

    pub(in crate::rdma) fn register(
        self: &Arc<Self>,
        mapping: Arc<Mapping>,
        access: Access,
    ) -> Result<MemoryRegion, RdmaError> {
        let write = flags::IBV_ACCESS_LOCAL_WRITE | flags::IBV_ACCESS_REMOTE_WRITE;
        let access = match access {
            Access::Remote => write | flags::IBV_ACCESS_REMOTE_READ,
            // iWARP delivers the answer to a READ as if it were a WRITE.
            Access::Local if self.device.is_iwarp() => write,
            Access::Local => flags::IBV_ACCESS_LOCAL_WRITE,
        };
        let (start, bytes) = (mapping.start().cast(), mapping.bytes());
        let limits = &self.device.limits;
        if bytes as u64 > limits.region_bytes {
            return Err(RdmaError::TooLarge(Bytes(bytes as u64), Bytes(limits.region_bytes)));
        }
        // SAFETY: the region keeps both the domain and the memory alive.
        let raw = unsafe { ffi::ibv_reg_mr(self.as_ptr(), start, bytes, access.0.cast_signed()) };
        let raw = created("register memory with the RDMA device", raw);
        let raw = raw.map_err(|it| limits.regions.explain(it))?;
        Ok(MemoryRegion { raw, domain: self.clone(), mapping })
    }

    pub(super) fn as_ptr(&self) -> *mut ffi::ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: each region and queue pair of the domain holds an `Arc` of it, so none is left.
        unsafe { ffi::ibv_dealloc_pd(self.as_ptr()) };
    }
}

impl MemoryRegion {
    /// The address and rkey by which the other end of a connection reaches this memory.
    pub(in crate::rdma) fn remote(&self) -> RemoteAddr {
        // SAFETY: `raw` is valid until `self` is dropped, and its keys never change.
        let key = unsafe { self.raw.as_ref().rkey };
        RemoteAddr { address: self.mapping.start().addr() as u64, key }
    }

    pub(in crate::rdma) fn local_key(&self) -> u32 {
        // SAFETY: `raw` is valid until `self` is dropped, and its keys never change.
        unsafe { self.raw.as_ref().lkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is alive, and the device lets go of the memory before it is unmapped.
        unsafe { ffi::ibv_dereg_mr(self.raw.as_ptr()) };
    }
}
