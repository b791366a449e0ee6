//! Ids, limits, control messages and the authenticated channel.

#![forbid(unsafe_code)]

mod channel;
mod ids;
mod key;
pub mod limits;
mod message;
mod name;
mod size;

pub use channel::{Channel, ChannelError};
pub use ids::{Incarnation, Token, VolumeId};
pub use key::{BadKey, Key};
pub use message::{DonorInfo, Refusal, Region, Reply, Request, Ticket};
pub use name::{BadName, Name};
pub use size::Bytes;
