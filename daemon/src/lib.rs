//! The daemon that serves one volume on a borrower: `swapmeet swap`, `scratch`, `attach` or
//! `cache`.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! A daemon is two processes of the same executable. The *parent* holds the state file in RAM, and
//! starts a new *worker* whenever the last one dies. The worker joins a layout to a front end, and
//! answers commands on its socket.
//!
//! | Read in this order | For |
//! |---|---|
//! | `worker.rs` | [`Job`]: hardens the process, and starts a volume or takes one over |
//! | `supervisor/` | The parent, and how it moves the daemon to a new program |
//! | `link.rs`, `parent_link.rs` | The messages between parent and worker, and the worker's end |
//! | `layouts/` | The only code that knows which layouts there are |
//! | `serve.rs` | The worker's loop, from opening the front end to ending the volume |
//! | `front.rs` | ublk and NBD behind one interface |
//! | `swap_area.rs`, `growth.rs` | Turning swap on and off, and adding areas as it fills |
//! | `packed_swap.rs`, `cgroup_limits.rs` | Discarding packed swap's dead slots, when that is safe |
//! | `slot_filler.rs` | Ending the stall of a host whose pool refuses its swap writes |
//! | `run_dir.rs`, `socket.rs`, `inbox.rs` | How commands find a daemon and talk to it |
//! | `report.rs`, `metrics.rs` | What a daemon says about its volume |

#![forbid(unsafe_code)]

pub mod access;
mod cgroup_limits;
mod force;
mod front;
mod growth;
mod held_state;
mod holder;
mod inbox;
pub mod layouts;
mod link;
mod metrics;
mod packed_swap;
mod parent_link;
mod report;
mod run_dir;
mod runtime;
mod serve;
mod slot_filler;
pub mod socket;
mod supervisor;
pub mod swap_area;
mod worker;

pub use force::{end_by_force, resume_or_kill};
pub use inbox::Inbox;
pub use run_dir::{Claim, RunDir};
pub use runtime::on_control_thread;
pub use supervisor::{Exit, has_full_arguments};
pub use worker::Job;
