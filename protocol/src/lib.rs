//! The formats that swapmeet's donors and borrowers exchange, and their authentication.
//!
//! `docs/glossary.md` defines the terms that these comments use.
//!
//! A *donor* lends RAM in pieces called *slabs*. A *borrower* builds a *volume* from copies of
//! slabs on several donors. The borrower manages its slabs by requests on an encrypted *control
//! channel*. Pages travel on separate data connections, which belong to the transport crate.
//!
//! Two terms recur. To *fence* a writer is to close its data connections on the donor, so that none
//! of its writes can land any more. *Firm* memory is that of swap, scratch and named volumes, which
//! a donor cannot take back at will as it can a cache's.
//!
//! Read the modules in this order:
//!
//! 1. `ids`, `name`, `identity`, `remote_addr`, `price` and [`limits`]: the basic types and bounds.
//! 2. `record`: the [`Record`], which says what a volume is and where its copies are.
//!    `group` counts how many of them must survive, and `state` judges the volume's health.
//! 3. `message`: each [`Request`] to a donor, and its [`Reply`]. `accounts` has the figures.
//! 4. `key`, `keyring`, `channel`, `greeting` and `session`: the handshake, the framing, and the
//!    client's [`Session`].
//! 5. `datagram`: the encryption of gossip between donors.
//! 6. `version` and `placeholder`: how the formats change while old and new releases share a pool.

#![forbid(unsafe_code)]

mod accounts;
mod channel;
mod datagram;
mod greeting;
mod group;
mod identity;
mod ids;
mod key;
mod keyring;
pub mod limits;
mod message;
mod name;
mod placeholder;
mod price;
mod record;
mod remote_addr;
mod session;
mod size;
mod state;
mod version;

pub use accounts::{Account, Accounts, Usage};
pub use channel::{Caller, Channel, ChannelError, Pass};
pub use datagram::Seal;
pub use greeting::{FIRST_RELEASE, Greeting, RELEASE};
pub use group::Group;
pub use identity::Identity;
pub use ids::{Incarnation, Token, VolumeId};
pub use key::{BadKey, Fingerprint, Key};
pub use keyring::{BadKeyring, Keyring};
pub use message::{
    DonorInfo, Duty, Inspection, Listing, Member, PeerText, RdmaPort, Refusal, Reply, Request,
    Ticket, VolumeState,
};
pub use name::{BadName, Name};
pub use price::{Advert, Demand, Price};
pub use record::{GroupShape, Host, Kind, Layout, Record, Serial, SlabCopy};
pub use remote_addr::RemoteAddr;
pub use session::{Answer, Credentials, DonorError, Exchange, Route, RpcChannel, Session};
pub use size::Bytes;
pub use state::{Standing, State};
pub use version::Version;
