//! The borrower's control plane, shared by every layout.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! All that may block happens here, on the control thread: finding the pool, taking a volume over,
//! keeping queues connected and storing records. A layout implements [`Controller`] and [`Volume`]
//! from this crate, and `Engine` from the `queue` crate.
//!
//! | Read in this order | For |
//! |---|---|
//! | `served.rs` | [`Volume`]: what the daemon needs of any layout |
//! | `driver/` | [`Driver`]: runs a [`Controller`], and reconnects the queues |
//! | `platform/` | The threads and data connections behind the driver |
//! | `pool/` | [`Pool`]: finds donors, and creates, claims and deletes volumes |
//! | `state/` | The state file, from which a new worker takes over |
//!
//! A controller is built from these parts. Each owns its state, does no I/O and reads no clock.
//!
//! | Part | Keeps track of |
//! |---|---|
//! | [`DonorTable`] | Each donor's phase, outstanding request and back-off |
//! | [`RecordLog`] | The volume's records, and which donors have them |
//! | [`PoolView`] | What the last survey found, and when the next is due |
//! | [`Detach`] | The steps that leave a named volume for its next writer |
//! | [`Witnesses`] | The donors that a detach adds to the acting set |

#![forbid(unsafe_code)]

mod checksum;
mod clock;
mod detach;
mod donors;
mod driver;
mod error;
mod geometry;
mod growth_room;
mod options;
mod platform;
mod pool;
mod pool_view;
mod records;
mod served;
mod slab_map;
mod state;
mod status;
mod witnesses;

pub use checksum::checksum;
pub use clock::now;
pub use detach::{Detach, DetachPhase};
pub use donors::{DonorEntry, DonorTable, DonorTimeouts, PendingRpc, Phase, SavedDonor};
pub use driver::{Controller, ControllerHandle, Driver, RpcResult, Task};
pub use error::VolumeError;
pub use geometry::{Geometry, GeometryError};
pub use growth_room::GrowthRoom;
pub use options::ServeOptions;
pub use platform::{ControlEnds, Dialing, Linux, Platform, QueueHandle};
pub use pool::{
    Access, Assessment, Blocker, Change, ChecksumRestore, ChecksumTableId, ClaimOptions,
    DonorState, FirstSlabs, Grants, Locked, Need, NewVolume, Pool, PoolDonor, PoolStatus,
    PoolVolume, RemovalImpact, Resilience, Seed, Spec, Takeover, Totals, VolumeImpact,
};
pub use pool_view::{PoolView, Urgency};
pub use records::{RecordBlocker, RecordLog};
pub use served::{SwapSlabs, Volume};
pub use slab_map::{CopySnapshot, Location, SlabMap, SlabSnapshot};
pub use state::{Flag, RestartState, SLAB_WORDS, StateFile, create_state_file, left_behind};
pub use status::{CacheStatus, DonorStatus, PackedStatus, Status};
pub use swapmeet_protocol::State;
pub use witnesses::Witnesses;
