//! Checks the host, and hardens this process, before a ublk device is added.

use std::fs::File;

use io_uring::IoUring;
use swapmeet_host::harden;
use swapmeet_protocol::limits::MAX_QUEUES;

use crate::{UblkError, first_fixed_kernel, is_kernel_patched};

/// Proof that this process has been made safe to swap through (G8 in `docs/guarantees.md`).
pub struct Prepared(());

/// Checks that this host and this user can have a ublk device.
pub fn check_host() -> Result<(), UblkError> {
    if !rustix::process::geteuid().is_root() {
        return Err(UblkError::NotRoot);
    }
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if let Some(fixed) = first_fixed_kernel(&release).filter(|_| !is_kernel_patched()) {
        return Err(UblkError::BrokenKernel { release, fixed });
    }
    File::open("/dev/ublk-control").map_err(UblkError::NoDriver)?;
    check_io_uring().map_err(UblkError::NoIoUring)
}

/// Checks that this process may create an io_uring.
pub fn check_io_uring() -> std::io::Result<()> {
    IoUring::new(1).map(drop)
}

/// The most queues that a device can have here: the kernel allows one for each CPU.
pub fn max_queues() -> u16 {
    swapmeet_host::cpus().min(MAX_QUEUES)
}

impl Prepared {
    /// Makes this process safe to swap through: locks it in RAM with room for `bytes` more, makes
    /// it an I/O flusher, and makes a panic end it. Call this before starting threads.
    pub fn new(bytes: u64) -> Result<Self, UblkError> {
        harden::lock_in_ram(bytes)?;
        harden::become_io_flusher()?;
        harden::abort_on_panic();
        Ok(Self(()))
    }
}
