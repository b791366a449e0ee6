//! What a worker leaves in the run directory, so that the next worker can take its place (G6).
//!
//! `file.rs` maps the file and knows where its parts lie. `restart.rs` is the part that every
//! layout has. The rest of the file is the layout's own map.

mod create;
mod file;
mod restart;

pub use self::create::create_state_file;
pub use self::file::{Flag, SLAB_WORDS, StateFile};
pub use self::restart::{RestartState, left_behind};
