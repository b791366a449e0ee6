//! The ublk front end: serves a volume as the block device `/dev/ublkbN`.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! Each of the device's hardware queues has a thread, which passes the kernel's requests to one
//! [`Queue`](swapmeet_queue::Queue). This crate knows nothing of layouts or donors. The process
//! that runs it is called the *worker*. If a worker dies, the kernel keeps the device and its I/O
//! for the next one.
//!
//! Anybody may run `mkswap` on a block device, so every one is made safe to swap on: a [`Device`]
//! can be started only with a [`Prepared`] process.
//!
//! | Read in this order | For |
//! |---|---|
//! | `serve.rs` | A queue thread's loop, which every request passes through |
//! | `ring.rs` | The io_uring commands with which that loop talks to the driver |
//! | `device.rs` | Adding, starting, stopping and deleting the device |
//! | `settings.rs` | The block layer's settings for the device |
//! | `recovery.rs` | Taking over the device of a dead worker |
//! | `parameters.rs`, `buffer_size.rs` | The size and limits that the kernel is given |
//! | `prepare.rs`, `kernel.rs` | Checks of the host, and hardening, before there is a device |

mod buffer_size;
mod device;
mod kernel;
mod parameters;
mod prepare;
mod recovery;
mod ring;
mod serve;
mod settings;

use std::io;

pub use buffer_size::buffer_bytes;
pub use device::Device;
pub use kernel::{first_fixed_kernel, is_kernel_patched};
pub use prepare::{Prepared, check_host, check_io_uring, max_queues};
pub use recovery::{has_device, path_of};
use swapmeet_host::harden::HardenError;

/// Why a device could not be served.
#[derive(Debug, thiserror::Error)]
pub enum UblkError {
    /// The caller may not make block devices.
    #[error("only root can make a block device. Run this with sudo")]
    NotRoot,
    /// The kernel has no ublk.
    #[error(
        "cannot open /dev/ublk-control: {0}. Run `modprobe ublk_drv`; if there is no such module, \
         run `apt install linux-modules-extra-$(uname -r)` on Ubuntu, or boot a kernel that has it"
    )]
    NoDriver(io::Error),
    /// The kernel's ublk is too old.
    #[error("this kernel's ublk driver is too old. Boot Linux 6.4 or later")]
    OldDriver,
    /// Adding a device would crash the kernel.
    #[error(
        "Linux {release} crashes when a ublk device is added, by a bug in its driver. Boot {fixed} \
         or later. If this build has been given the fix, set {}=1",
        kernel::KERNEL_IS_PATCHED
    )]
    BrokenKernel {
        /// The running kernel's release.
        release: String,
        /// The first later release that has the fix.
        fixed: String,
    },
    /// The kernel refused to create an io_uring.
    #[error(
        "io_uring is not available: {0}. Run `sysctl kernel.io_uring_disabled=0`, and in a \
         container allow its system calls"
    )]
    NoIoUring(io::Error),
    /// The process could not be made safe to swap through.
    #[error(transparent)]
    Harden(#[from] HardenError),
    /// The driver refused a command.
    #[error("cannot {0}: {1}. `dmesg` may say more")]
    Driver(&'static str, io::Error),
}

/// Returns a converter from libublk's error to "cannot `what`: cause". It unwraps the OS error,
/// which libublk's own messages leave out.
fn failed_to(what: &'static str) -> impl Fn(libublk::UblkError) -> UblkError {
    use libublk::UblkError::{IOError, OtherError, UringIOError};
    move |error| {
        let cause = match error {
            IOError(cause) => cause,
            OtherError(errno) | UringIOError(errno) => io::Error::from_raw_os_error(-errno),
            other => io::Error::other(other),
        };
        UblkError::Driver(what, cause)
    }
}
