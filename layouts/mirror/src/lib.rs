//! The mirrored layout: every copy of a slab holds all its pages, as they are.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! Three state machines decide, and they share only the map. Each queue's *engine* chooses the
//! copies to read and write. The *controller*, on the control thread, chooses donors for new copies
//! and drops old ones. The *repairer*, on a queue of its own, fills the new copies.
//!
//! | Read in this order | For |
//! |---|---|
//! | `map/` | Where each slab's copies are, and each page's checksum |
//! | `engine/` | The life of a read or a write |
//! | `repair/` | Rebuilding, resync and scrubbing |
//! | `planner/` | Which slab gets a new copy and where, and which copy may go |
//! | `controller/` | The planner and the `volume` crate's parts, joined into one `Controller` |
//! | `health.rs` | When a volume may call itself healthy |
//! | `volume/` | [`MirrorVolume`]: start, attach, recover and end |
//! | `image.rs`, `scrub.rs` | Reading, writing or checking a whole volume without attaching it |

#![forbid(unsafe_code)]

mod controller;
mod engine;
mod health;
mod image;
mod layout;
mod map;
mod planner;
mod repair;
mod scrub;
mod volume;

pub use controller::MirrorController;
pub use engine::{MirrorEngine, QueueSpec};
pub use health::Health;
pub use image::{Exporting, Importing};
pub use layout::{is_mirrored, record_layout};
pub use map::{Copies, CopySet, Map, Provisioning, Slab, empty_table};
pub use scrub::{Scrubbed, scrub};
pub use volume::{MirrorVolume, buffer_bytes};
