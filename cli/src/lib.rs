//! The command-line parts that `swapmeet` and `memserver` share.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! No crate on the data path depends on this one. Start with [`config`]. The other files can be
//! read in any order.
//!
//! | File | For |
//! |---|---|
//! | `config/` | Merges the configuration file into the command line |
//! | `pool_flags.rs`, `transport_flag.rs` | Flags that both programs take |
//! | `key_file.rs` | `--key-file`, and reading and writing the pool's keys |
//! | `key_watch.rs` | How a daemon notices that its key file has changed |
//! | `size.rs`, `duration.rs` | Parsers for values such as `16G` and `30s` |
//! | `metrics.rs` | `--metrics`, and the Prometheus endpoint |
//! | `manual.rs` | Man pages and shell completions |

#![forbid(unsafe_code)]

pub mod config;
mod duration;
pub mod key_file;
pub mod key_watch;
pub mod manual;
pub mod metrics;
mod output;
mod pool_flags;
mod progress;
mod size;
mod transport_flag;

pub use duration::{BadDuration, parse_duration, parse_nonzero_duration};
pub use output::{print, unless_unread, wrong_usage};
pub use pool_flags::PoolFlags;
pub use progress::progress_bar;
pub use size::{BadSize, parse_size, warn_of_a_tiny_limit};
pub use transport_flag::TransportFlag;
