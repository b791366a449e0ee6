//! The packed layout: pages are compressed, sealed, and stored in stripes with parity.
//!
//! ```text
//! write:  page → compress → seal → append to a strip in the stage → acknowledge
//!         k full strips → add parity → one WRITE to each donor of a group → their buffers are free
//! read:   index → the stage, or one READ of the object → open → expand
//! ```
//!
//! | Term | Meaning |
//! |---|---|
//! | Object | One page, compressed and sealed |
//! | Strip | 128 KiB of objects, or of parity. No object crosses the end of a strip |
//! | Stage | The buffers in the state file that hold strips until donors do |
//! | Stripe | k strips of data and m of parity, each on another donor. It never changes |
//! | Group | k+m slabs on different donors. Each *row* of a group has room for one stripe |
//! | Column | A slab's position in its group, and so a strip's in its stripe. Data comes first |
//! | Live | An object is live while the index points to it, and dead once it does not |
//!
//! | Read in this order | For |
//! |---|---|
//! | `spec.rs`, `object.rs` | A volume's dimensions, and the format of an object |
//! | `state/` | The index, the tables and the stage, which outlast a worker |
//! | `log/` | Which strips and rows are in use, and how much of each is live |
//! | `store.rs`, `appender.rs` | What the threads share, and how one of them appends an object |
//! | `engine/` | A front end's queue: reads, writes and discards |
//! | `background/` | The queue that writes stripes, cleans them, and copies slabs |
//! | `controller/` | How much of the pool to hold, and in which groups |
//! | `volume/` | Starting, recovering and ending a volume, and its status |
//!
//! `docs/guarantees.md` states the layout's promises, P1 to P4.

#![forbid(unsafe_code)]

mod appender;
mod background;
pub mod codec;
mod columns;
mod controller;
mod engine;
#[cfg(test)]
mod fixture;
mod inspect;
mod links;
mod log;
mod object;
mod spec;
mod state;
mod store;
mod volume;

pub use codec::Codec;
pub use controller::PackedController;
pub use inspect::{StoredObject, Whereabouts};
pub use spec::{PackedSpec, SpecError};
pub use volume::{PackedVolume, bare_queues, buffer_bytes};
