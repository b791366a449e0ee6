//! The cache layout: serves a slow file or device, its *origin*, through the pool RAM that it wins.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! Writes go through to the origin, so every cached page is clean, and losing one is only a miss.
//! The index lives and dies with the worker, so a restart begins empty.
//!
//! This is the smallest layout, and shows what one has to implement:
//!
//! | Read in this order | For |
//! |---|---|
//! | `volume.rs` | [`CacheVolume`], its `Volume` |
//! | `engine.rs` | Its `Engine`, which uses `index.rs`, `frames.rs` and `origin.rs` |
//! | `controller.rs` | Its `Controller`, whose bidding is in `tenant.rs` |
//! | `changes.rs`, `stats.rs` | How the controller and the engine talk to each other |

#![forbid(unsafe_code)]

mod changes;
mod controller;
mod engine;
mod frames;
mod index;
mod origin;
mod stats;
mod tenant;
mod volume;

pub use controller::{CacheController, CacheOptions};
pub use index::{Entry, Index, Parts, SlabAllocator};
pub use origin::{Job, JobQueue, Origin, OriginError, OriginHandle, Work};
pub use tenant::{Decision, Tenant};
pub use volume::CacheVolume;
