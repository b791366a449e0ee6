//! The data path that every layout shares: one queue for each thread of a front end.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! A front end submits a [`Command`] to its [`Queue`]. The layout's [`Engine`] turns that into
//! [`Action`]s, and the queue carries them out on its connections to donors. Nothing on this path
//! blocks, allocates or frees, because the kernel may be waiting for it in order to free memory.
//!
//! | Read in this order | For |
//! |---|---|
//! | `api.rs` | What front ends submit, and what a layout's engine implements |
//! | `event_loop.rs` | [`Queue`]: waits on `epoll` for its connections and its mailbox |
//! | `core.rs` | [`QueueCore`]: the engine, buffers and connections. The simulator runs this |
//! | `pace.rs` | [`Pace`]: tells an engine which donors are late |
//! | `write_window.rs`, `page_faults.rs` | How writes give way to the reads of page faults |
//! | `mailbox.rs` | How the control thread gives a queue its connections |
//! | `halter.rs` | The thread that halts the connections which break |
//! | `traffic.rs` | The counters behind `status` and the metrics |

#![forbid(unsafe_code)]

mod api;
mod core;
mod event_loop;
mod halter;
mod mailbox;
mod pace;
mod page_faults;
mod traffic;
mod units;
mod write_window;

pub use swapmeet_transport::Tag;

pub use self::api::{
    Action, BUFFER_BYTES, Command, DEPTH, DonorIndex, Engine, IoError, MAX_HOLE_PAGES, Op, Shape,
};
pub use self::core::{BUSY_TICK, Broken, QueueCore};
pub use self::event_loop::Queue;
pub use self::halter::Halter;
pub use self::mailbox::{Mailbox, Notice, ReturnChannel};
pub use self::pace::Pace;
pub use self::page_faults::PageFaults;
pub use self::traffic::{Counters, Traffic};
pub use self::units::{is_zeros, to_bytes, to_usize};
pub use self::write_window::WriteWindow;
