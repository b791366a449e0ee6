//! The operating-system services that `swapmeet` and `memserver` share.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! Both daemons are on the path to swap, so neither may wait for memory that is swapped out. Most
//! of this crate follows from that rule. It knows nothing of volumes, donors or argument parsing.
//!
//! | Read in this order | For |
//! |---|---|
//! | `harden.rs`, `heap.rs` | Locking a process in RAM, and keeping it from waiting for swap |
//! | `allocations.rs` | Checking that the queue threads never allocate |
//! | `logging.rs`, `descriptors.rs` | A log that never blocks its callers |
//! | `signals.rs` | Stop signals, and telling systemd that a daemon is ready |
//! | `exec.rs` | Replacing a daemon's program, with no signal or line of its log lost |
//! | `event_fd.rs`, `adaptive_poll.rs` | Waking a thread, and deciding when it should poll |
//! | `mapped_atomics.rs` | Shared state that survives the death of a process |
//! | `address.rs`, `resolver.rs`, `network.rs` | Host names, DNS and this host's addresses |
//! | `pending_handshakes.rs` | A limit on connections that have not finished their handshake |
//! | `machine.rs`, `memory.rs`, `swaps.rs`, `numa.rs` | This host's identity, RAM, swap and CPUs |
//! | `file_lock.rs`, `holes.rs` | Keeping writers out of a file, and finding its data |
//! | `pressure.rs`, `cold_pages.rs` | How short of memory this host is, and what its kernel reclaims first |

mod adaptive_poll;
mod address;
pub mod allocations;
mod cold_pages;
mod descriptors;
mod event_fd;
mod exec;
pub mod file_lock;
pub mod harden;
pub mod heap;
mod holes;
pub mod logging;
mod machine;
mod mapped_atomics;
pub mod memory;
mod network;
pub mod numa;
mod pending_handshakes;
pub mod pressure;
mod resolver;
mod signals;
mod swaps;

pub use adaptive_poll::AdaptivePoll;
pub use address::{Address, BadAddress};
pub use cold_pages::OtherProcess;
pub use event_fd::EventFd;
pub use exec::replace_program;
pub use holes::next_data;
pub use machine::{cpus, identity, name};
pub use mapped_atomics::MappedAtomics;
pub use network::{Network, NetworkError, interface_with, own_addresses, route_to};
pub use pending_handshakes::PendingHandshakes;
pub use resolver::Resolver;
pub use signals::{StopSignals, notify_ready};
pub use swaps::SwapArea;
