//! What a layout's controller implements, and what it can ask the driver to do.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use swapmeet_protocol::{
    DonorInfo, Identity, Incarnation, Name, Record, Refusal, Reply, Request, Serial,
};
use swapmeet_queue::DonorIndex;

use crate::error::VolumeError;
use crate::growth_room::GrowthRoom;

/// A donor's answer to a request: its reply, its refusal, or `Err(None)` if no answer came. A donor
/// that has restarted counts as refusing with [`Refusal::NoSuchVolume`].
pub type RpcResult = Result<Reply, Option<Refusal>>;

/// A layout's decisions about its donors: whom to ask for what, and whom to stay connected to.
///
/// A controller does no I/O and reads no clock. [`poll`](Self::poll) returns tasks, and the driver
/// reports each task's outcome through one of the other methods, and then polls again.
pub trait Controller {
    /// Returns the tasks that the driver should start now, and how soon to poll again even if
    /// nothing happens.
    fn poll(&mut self, now: Instant) -> (Vec<Task>, Duration);

    /// Receives the outcome of a [`Task::Survey`]: the room and prices of each donor that answered.
    fn surveyed(&mut self, donors: Vec<DonorInfo>, now: Instant);

    /// Receives the other outcome of a [`Task::Survey`], for a volume that grows by bidding.
    fn growth_room_found(&mut self, _room: GrowthRoom) {}

    /// Receives the outcome of a [`Task::Ask`]: the donor's reply, refusal or silence.
    fn answered(&mut self, donor: DonorIndex, answer: RpcResult, now: Instant);

    /// Tells the controller that a [`Task::Disconnect`] has ended, so that no queue is connected to
    /// `donor`.
    fn disconnected(&mut self, donor: DonorIndex);

    /// Receives the outcome of a [`Task::ReserveName`]: whether the name is now reserved. That is a
    /// task which only a named volume asks for.
    fn name_reserved(&mut self, _is_reserved: bool, _now: Instant) {}

    /// Receives the outcome of a [`Task::FindLaterClaim`]: whether there is one. `None` if that is
    /// not known.
    fn later_claim_found(&mut self, _is_found: Option<bool>, _now: Instant) {}

    /// Receives the outcome of a [`Task::Resume`]: the record to go on from.
    fn resumed(&mut self, _record: Result<Record, VolumeError>, _now: Instant) {}

    /// How much data the volume has, which the driver reports to its donors.
    fn stored_bytes(&self) -> u64;

    /// True if the driver should keep its control session with `donor` open.
    fn keeps_session(&self, donor: DonorIndex) -> bool;

    /// The addresses of the volume's donors, from which a [`Task::Survey`] finds the rest of the
    /// pool.
    fn addresses(&self) -> Vec<SocketAddr>;
}

/// What a controller tells the driver to do.
#[derive(Debug)]
pub enum Task {
    /// Ask every donor of the pool what it has to offer.
    Survey,
    /// Send one request to a donor. Only one may be outstanding for each donor.
    Ask(DonorIndex, Identity, Box<Request>),
    /// Keep every queue connected to a donor from now on.
    Connect(DonorIndex, Identity),
    /// Stop connecting to a donor. The task ends when its connections have all been halted, and so
    /// no longer touch any buffer.
    Disconnect(DonorIndex),
    /// Reserve the volume's name for long enough to store a record. This succeeds only if every
    /// donor of the pool answers that no other writer has the name.
    ReserveName(Name),
    /// Ask the pool whether anybody has claimed the volume since this writer did.
    FindLaterClaim,
    /// Claim the volume again, unless another borrower has attached it. The values are this
    /// borrower's own record and its overlap set.
    Resume(Box<Record>, Vec<Incarnation>),
    /// Abandon every task, and go on as the writer of this generation. No donor may be connected.
    Restart(Serial),
    /// Make every queue take a turn, because something that it may be waiting for has changed.
    Wake,
}
