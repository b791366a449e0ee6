//! Types that own the resources of libibverbs and librdmacm. Only posting is `unsafe` to call.
//!
//! Each resource keeps alive those that it was made from, so they are destroyed in the right order.
//! Both libraries may be called from any thread, which is why the types are `Send`.

mod cm;
mod completion;
mod device;
mod ffi;
mod queue_pair;
mod region;
mod siw;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub(super) use cm::{Event, Events, Id, IdKey};
pub(super) use completion::CompletionQueue;
pub(super) use device::Device;
pub use device::{Limit, check_address, check_devices, check_host, is_iwarp_at, max_regions};
pub(super) use queue_pair::{QueuePair, WorkRequest};
pub(super) use region::{Access, MemoryRegion, ProtectionDomain};
pub(super) use siw::let_siw_reach_into_reserve;

use super::RdmaError;

fn check_library() -> Result<(), RdmaError> {
    if ffi::is_loaded() { Ok(()) } else { Err(RdmaError::NoLibrary) }
}

/// Checks the result of a C call that, on failure, returns null and sets `errno`.
fn created<T>(what: &'static str, pointer: *mut T) -> Result<NonNull<T>, RdmaError> {
    NonNull::new(pointer).ok_or_else(|| RdmaError::Call(what, io::Error::last_os_error()))
}

/// Checks the result of a C call that, on failure, returns non-zero and sets `errno`.
fn succeeded(what: &'static str, status: c_int) -> Result<(), RdmaError> {
    if status == 0 { Ok(()) } else { Err(RdmaError::Call(what, io::Error::last_os_error())) }
}

fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<(), RdmaError> {
    rustix::io::ioctl_fionbio(fd, true)
        .map_err(|errno| RdmaError::Call("make an RDMA channel non-blocking", errno.into()))
}
