//! Runs swapmeet on a stock kernel, with a borrower and its donors as separate QEMU guests.
//!
//! [`Lab::run`] boots the guests and judges the run. A [`Guest`] runs commands, and can be killed
//! or cut off. [`Pool`] and [`Swap`] drive the product as a user would.

#![forbid(unsafe_code)]

mod agent;
mod console;
mod guest;
mod initramfs;
mod kernel;
mod lab;
mod process;
mod product;
mod qemu;
mod switch;
mod tool;
pub mod wire;

pub use guest::Guest;
pub use lab::{Lab, Plan};
pub use process::{Output, PATIENCE, Process, wait_until};
pub use product::{DonorStatus, Pool, State, Status, Swap, daemon_memory_bound};
pub use rustix::process::Signal;
pub use wire::Exit;

/// Bytes in a page.
pub const PAGE: usize = 4096;
/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
