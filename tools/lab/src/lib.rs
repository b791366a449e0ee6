//! The test lab: runs swapmeet on a stock kernel, with a borrower and its donors as QEMU guests.
//!
//! A *scenario* is a test that [`Lab::run`] gives freshly booted guests. The guests share the
//! host's files read-only, and each runs an *agent* that executes the scenario's commands. Tests
//! that need no kernel of their own use a [`local`] pool of ordinary processes instead.
//!
//! | Read in this order | For |
//! |---|---|
//! | `lab.rs` | Booting the guests, and deciding whether a run has passed |
//! | `guest.rs`, `process.rs` | Running commands in a [`Guest`], and killing or disconnecting it |
//! | `product.rs`, `json.rs` | [`Pool`] and [`Served`], which drive swapmeet as a user would |
//! | `stamp.rs` | Test pages that can be verified |
//! | `local/` | Pools on this host's loopback |
//! | `agent.rs`, `wire.rs` | The protocol between the lab and a guest's agent |
//! | `qemu.rs`, `switch.rs`, `console.rs` | A guest's hardware, network and kernel log |
//! | `kernel.rs`, `apt.rs`, `initramfs.rs` | What a guest boots |
//! | `fabric.rs`, `siw.rs` | A guest's RDMA: Soft-RoCE or software iWARP |
//! | `bin/lab-guest/` | The agent, and the workloads that run inside a guest |
//! | `bin/lab/` | The demonstrations, the benchmarks and the soak test |

#![forbid(unsafe_code)]

mod agent;
mod apt;
pub mod chart;
mod console;
mod fabric;
mod guest;
mod initramfs;
mod json;
mod kernel;
mod lab;
pub mod local;
mod memory;
mod process;
mod product;
mod qemu;
mod siw;
pub mod stamp;
mod switch;
mod tool;
pub mod wire;

pub use apt::debian_11_package;
pub use fabric::Fabric;
pub use guest::Guest;
pub use json::{
    DonorStatus, OffloadedCgroup, Offloading, PoolDonor, PoolStatus, PoolVolume, State, Status,
    Totals,
};
pub use kernel::KernelVersion;
pub use lab::{Lab, Plan};
pub use memory::Mapping;
pub use process::{Output, PATIENCE, Process, wait_until};
pub use product::{Pool, Served, daemon_memory_bound};
pub use rustix::process::Signal;
pub use tool::text_of;
pub use wire::Exit;

/// Bytes in a page.
pub const PAGE: usize = 4096;
/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;

/// The value of `field`, in bytes, from text that is laid out like `/proc/meminfo`.
fn memory_figure(figures: &str, field: &str) -> anyhow::Result<u64> {
    let mut lines = figures.lines();
    let kib =
        lines.find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"));
    Ok(anyhow::Context::context(kib, format!("there is no {field}"))?.trim().parse::<u64>()? << 10)
}
