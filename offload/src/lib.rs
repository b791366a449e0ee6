//! The daemon of `swapmeet offload`, which moves the cold memory of cgroups to swapmeet's swap.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! The decisions are made in the `allocator` crate's `offload` module. This crate reads the
//! kernel's figures for them, and carries them out. It sets no limit and keeps no state, so a
//! workload loses nothing if the daemon dies. No page passes through it, so it is not locked in
//! RAM.
//!
//! | Read in this order | For |
//! |---|---|
//! | `serve.rs` | Starting, the loop, and stopping |
//! | `round.rs` | What is done once a second: read, decide and reclaim |
//! | `member.rs` | One cgroup that was asked for, whether or not it exists now |
//! | `name.rs` | From a unit's name or a path to a cgroup |
//! | `cgroup.rs` | A cgroup's files |
//! | `idle_pages.rs` | Clearing and counting accessed bits |
//! | `daemons.rs` | Finding swapmeet's own daemons |
//! | `swap.rs`, `swap_list.rs` | Whether reclaimed pages would go to the pool, and at what cost |
//! | `report.rs`, `metrics.rs` | What the daemon says about itself |

#![forbid(unsafe_code)]

mod cgroup;
mod daemons;
mod idle_pages;
mod member;
mod metrics;
mod name;
mod report;
mod round;
mod serve;
mod swap;
mod swap_list;

pub use cgroup::check_kernel;
pub use member::check;
pub use name::{BadName, CgroupName, NotRunning};
pub use report::{CgroupReport, CgroupState, Report, ask};
pub use serve::run;
