//! Ids, limits, control messages, the authenticated channel, and gossip's datagrams.

#![forbid(unsafe_code)]

mod channel;
mod datagram;
mod ids;
mod key;
pub mod limits;
mod message;
mod name;
mod price;
mod record;
mod session;
mod size;
mod version;

pub use channel::{Caller, Channel, ChannelError, Pass};
pub use datagram::Seal;
pub use ids::{Incarnation, Token, VolumeId};
pub use key::{BadKey, Key};
pub use message::{
    Account, DonorInfo, Duty, Identity, Inspection, Listing, Member, PeerText, RdmaPort, Refusal,
    RemoteAddr, Reply, Request, Ticket,
};
pub use name::{BadName, Name};
pub use price::{Advert, Demand, Price};
pub use record::{Host, Kind, Layout, Record, Serial, SlabCopy};
pub use session::{Answer, DonorError, Exchange, Line, Route, Session};
pub use size::Bytes;
pub use version::Version;
