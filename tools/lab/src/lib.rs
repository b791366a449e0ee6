//! Runs swapmeet on a stock kernel, with a borrower and its donors as separate QEMU guests.
//!
//! [`Lab::run`] boots the guests and judges the run. A [`Guest`] runs commands, and can be killed
//! or cut off. [`Pool`] and [`Served`] drive the product as a user would. What needs no kernel
//! of its own runs in a [`local`] pool.

#![forbid(unsafe_code)]

mod agent;
mod apt;
pub mod chart;
mod console;
mod guest;
mod initramfs;
mod json;
mod kernel;
mod lab;
pub mod local;
mod process;
mod product;
mod qemu;
pub mod stamp;
mod switch;
mod tool;
pub mod wire;

pub use guest::Guest;
pub use json::{DonorStatus, PoolDonor, PoolStatus, PoolVolume, State, Status};
pub use kernel::KernelVersion;
pub use lab::{Lab, Plan};
pub use process::{Output, PATIENCE, Process, wait_until};
pub use product::{Pool, Served, daemon_memory_bound};
pub use rustix::process::Signal;
pub use tool::text_of;
pub use wire::Exit;

/// Bytes in a page.
pub const PAGE: usize = 4096;
/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;

/// A figure from text that is laid out like `/proc/meminfo`, in bytes.
fn memory_figure(figures: &str, field: &str) -> anyhow::Result<u64> {
    let mut lines = figures.lines();
    let kib =
        lines.find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"));
    Ok(anyhow::Context::context(kib, format!("there is no {field}"))?.trim().parse::<u64>()? << 10)
}
