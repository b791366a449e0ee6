//! Finds the donors of a pool, and holds a control session with each for the length of one command.
//!
//! A borrower does not gossip. It connects to the donors that `--join` names, then to all the
//! donors that those know of, and later closes the sessions that it has no use for.
//!
//! | File | Job |
//! |---|---|
//! | `access.rs` | Opens a session with one donor |
//! | `spec.rs`, `create.rs` | Describes and places a new volume, and gets its slabs |
//! | `lock.rs`, `claim.rs`, `delete.rs` | Locks a volume by name, then claims or deletes it |
//! | `quorum.rs` | Decides whether enough donors answer for a claim |
//! | `tending.rs`, `change.rs`, `resume.rs` | The claims that change no page, and how a borrower goes on after one |
//! | `records.rs`, `inspect.rs` | Fetches records, and asks whether their writers are alive |
//! | `donors.rs`, `impact.rs`, `room.rs` | Drains or forgets a donor, and predicts the effect |
//! | `shares.rs` | Keeps a host within each donor's `--per-host` |
//! | `report.rs`, `losses.rs` | Gathers what `swapmeet pool` shows, and how many donors could die |

mod access;
mod change;
mod claim;
mod create;
mod delete;
mod donors;
mod impact;
mod inspect;
mod lock;
mod losses;
mod quorum;
mod records;
mod report;
mod resume;
mod room;
mod shares;
mod spec;
mod tending;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use swapmeet_protocol::limits::MAX_MEMBERS;
use swapmeet_protocol::{
    Accounts, ChannelError, DonorError, DonorInfo, Identity, Inspection, Listing, Member, Request,
    Session, Version, VolumeId,
};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::error::VolumeError;
use crate::growth_room::GrowthRoom;
pub use access::{Access, Seed};
pub use change::Change;
pub use claim::{ChecksumRestore, ChecksumTableId, ClaimOptions, Takeover};
pub use create::Grants;
pub use impact::{Blocker, RemovalImpact, VolumeImpact};
pub use lock::Locked;
pub use losses::Resilience;
pub use report::{DonorState, PoolDonor, PoolStatus, PoolVolume, Totals};
pub use spec::{FirstSlabs, NewVolume, Spec};
pub use tending::{Assessment, Need};

/// Once one donor has answered, discovery ends when no other has been heard for a grace period.
/// This is the shortest such period. It is longer if the first donor was slow to answer.
const MIN_GRACE: Duration = Duration::from_millis(250);

/// One command's view of the pool: a control session with each donor that answers, and what is
/// known of the rest.
pub struct Pool {
    access: Access,
    /// True if it is an error for a donor in `--join` to have another key or no common protocol
    /// version. If false, such a donor only counts as not answering.
    is_strict: bool,
    present: Vec<ConnectedDonor>,
    /// Every donor that some donor has listed as a member, whether or not it answers.
    members: BTreeMap<SocketAddr, Member>,
    called: BTreeSet<SocketAddr>,
    calls: JoinSet<(SocketAddr, Result<Handshake, DonorError>)>,
    /// Why the attempt to connect failed, for each address where it did.
    failures: BTreeMap<SocketAddr, DonorError>,
    /// The ids of all deleted volumes that any donor remembers.
    deleted: BTreeSet<VolumeId>,
}

/// A donor that has answered, with the volumes that it holds.
struct ConnectedDonor {
    session: Session,
    volumes: Vec<Listing>,
    /// What the donor says about its volumes' writers. Empty until `Pool::inspected_records`.
    inspections: Vec<Inspection>,
    /// Who uses the donor's memory. `None` until it has been asked, and if it cannot say.
    accounts: Option<Accounts>,
    /// True if the donor's `--per-host` has lowered the free memory in `session.donor`.
    is_capped: bool,
}

type Handshake = (ConnectedDonor, Vec<Member>, Vec<VolumeId>);

impl Pool {
    /// Connects to the donors that answer promptly. A donor that has just gone silent delays this
    /// only by a short grace period. [`Self::find_all`] waits for the rest.
    pub async fn find(access: Access) -> Result<Self, VolumeError> {
        if let Some(remote) = access.addresses().find(|&donor| !access.allows(donor)) {
            return Err(VolumeError::NoKey(remote));
        }
        Self::gather(access, true).await
    }

    /// Returns the room and prices that the donors which answer promptly have for this host, and
    /// closes the sessions. Donors that do not speak version `needed` are left out, since they
    /// could not store the volume's record.
    pub(crate) async fn survey(access: Access, needed: Version) -> (Vec<DonorInfo>, GrowthRoom) {
        let Ok(mut pool) = Self::gather(access, false).await else { return Default::default() };
        let growth_room = GrowthRoom::of(pool.usable());
        pool.keep_to_shares().await;
        let sessions = pool.present.into_iter().map(|donor| donor.session);
        (sessions.filter(|it| it.route.version >= needed).map(|it| it.donor).collect(), growth_room)
    }

    async fn gather(access: Access, is_strict: bool) -> Result<Self, VolumeError> {
        let (present, members, called, calls, failures, deleted) = Default::default();
        let mut pool =
            Self { access, is_strict, present, members, called, calls, failures, deleted };
        let start = Instant::now();
        Vec::from_iter(pool.access.addresses()).into_iter().for_each(|donor| pool.call(donor));
        while pool.present.is_empty() {
            if !pool.await_one_call().await? {
                return Err(VolumeError::NoAnswer(pool.absences().unwrap_or_default()));
            }
        }
        pool.find_prompt(MIN_GRACE.max(3 * start.elapsed())).await?;
        Ok(pool)
    }

    /// Waits for the attempts to connect, until none has ended for `grace`.
    async fn find_prompt(&mut self, grace: Duration) -> Result<(), VolumeError> {
        while timeout(grace, self.await_one_call()).await.unwrap_or(Ok(false))? {}
        self.purge().await;
        Ok(())
    }

    /// Waits until every attempt to connect has succeeded or failed, however slow the donor.
    pub async fn find_all(&mut self) -> Result<(), VolumeError> {
        while self.await_one_call().await? {}
        self.purge().await;
        Ok(())
    }

    /// Waits for the slow donors that gossip reports as alive, but not for those it reports as
    /// down.
    pub async fn find_members(&mut self) -> Result<(), VolumeError> {
        let is_awaited = |pool: &Self, Member { identity, is_up, .. }: &Member| {
            *is_up
                && pool.place_of(identity).is_none()
                && !pool.failures.contains_key(&identity.address)
        };
        while self.members.values().any(|it| is_awaited(self, it)) && self.await_one_call().await? {
        }
        self.purge().await;
        Ok(())
    }

    /// Starts to connect to `donor` in the background, unless that has been tried already.
    fn call(&mut self, donor: SocketAddr) {
        if self.access.allows(donor) && self.called.len() < MAX_MEMBERS && self.called.insert(donor)
        {
            let access = self.access.clone();
            self.calls.spawn(async move { (donor, handshake(&access, donor).await) });
        }
    }

    /// Waits for one attempt to connect to end, and stores the new session or the failure. Returns
    /// false if no attempt was under way.
    async fn await_one_call(&mut self) -> Result<bool, VolumeError> {
        let Some(Ok((address, outcome))) = self.calls.join_next().await else { return Ok(false) };
        let is_named = self.is_strict && self.access.addresses().any(|it| it == address);
        match outcome {
            Ok(handshake) => self.add_donor(handshake),
            Err(DonorError::Channel(ChannelError::WrongKey)) if is_named => {
                return Err(VolumeError::WrongKey(address));
            }
            Err(error @ DonorError::Channel(ChannelError::Version(_))) if is_named => {
                return Err(VolumeError::Version(address, error));
            }
            Err(error) => drop(self.failures.insert(address, error)),
        }
        Ok(true)
    }

    fn add_donor(&mut self, (donor, members, deleted): Handshake) {
        self.deleted.extend(deleted);
        if self.place_of(donor.identity()).is_some() {
            return;
        }
        self.called.insert(donor.identity().address);
        // Keep `present` sorted by incarnation. Every command takes its locks in this order, so of
        // two rival commands one gets them all.
        let incarnation = donor.identity().incarnation;
        let place = self.present.partition_point(|it| it.identity().incarnation < incarnation);
        self.present.insert(place, donor);
        for member in members {
            let address = member.identity.address;
            if member.is_up {
                self.call(address);
            }
            // Keep the member with the higher gossip epoch (`Member::epoch`), so that a donor which
            // has left does not hide a newer one at the same address.
            let is_later = |known: &Member| member.epoch > known.epoch;
            if self.members.get(&address).map_or(self.members.len() < MAX_MEMBERS, is_later) {
                self.members.insert(address, member);
            }
        }
    }

    /// The index of `donor` in `present`, if it has answered.
    fn place_of(&self, donor: &Identity) -> Option<usize> {
        self.present.binary_search_by_key(&donor.incarnation, |it| it.identity().incarnation).ok()
    }

    /// True if `donor` has restarted, left or been forgotten, so that its copies are surely gone.
    fn is_gone(&self, donor: &Identity) -> bool {
        let mut others = self.present.iter().map(|it| &it.session.donor);
        others.any(|it| it.identity.succeeds(donor) || it.forgotten.contains(&donor.incarnation))
    }

    /// Lists, for a message, the donors that have not answered and may still be alive, each with
    /// the cause. `None` if there are none.
    fn absences(&self) -> Option<String> {
        let has_answered = |address: &SocketAddr| {
            let is_at = |it: &ConnectedDonor| {
                [it.session.route.remote, it.identity().address].contains(address)
            };
            self.present.iter().any(is_at)
                || self.members.get(address).is_some_and(|it| self.is_gone(&it.identity))
        };
        let found = self.access.join.iter().filter(|it| it.addresses.iter().any(has_answered));
        let aliases = BTreeSet::from_iter(found.flat_map(|seed| &seed.addresses));
        let called = self.called.iter().filter(|it| !aliases.contains(it));
        let known = BTreeSet::from_iter(called.chain(self.members.keys()));
        let describe = |address: &SocketAddr| {
            let name = self.members.get(address).map(|it| format!("{} at ", it.identity.name));
            let cause = self.failures.get(address).unwrap_or(&DonorError::Silent);
            format!("{}{address}: {cause}", name.unwrap_or_default())
        };
        let silent = known.into_iter().filter(|it| !has_answered(it)).map(describe);
        let unknown = self.access.join.iter().filter(|seed| seed.addresses.is_empty());
        let unknown = unknown.map(|seed| format!("{}: it cannot be looked up", seed.name));
        let absent = Vec::from_iter(silent.chain(unknown));
        (!absent.is_empty()).then(|| absent.join("; "))
    }
}

impl ConnectedDonor {
    fn identity(&self) -> &Identity {
        &self.session.donor.identity
    }
}

/// Opens a session with `donor`, and asks for the pool's members, its volumes and the deleted ones.
async fn handshake(access: &Access, donor: SocketAddr) -> Result<Handshake, DonorError> {
    let mut session = access.open(donor).await?;
    let members = session.ask(Request::Meet(Vec::new())).await?;
    let volumes = session.ask(Request::List).await?;
    let deleted = session.ask(Request::Deleted(Vec::new())).await?;
    let (inspections, accounts, is_capped) = Default::default();
    Ok((ConnectedDonor { session, volumes, inspections, accounts, is_capped }, members, deleted))
}

/// Returns a function that wraps an error with the name of the donor of `session`.
pub(crate) fn donor_error(session: &Session) -> impl Fn(DonorError) -> VolumeError + use<> {
    let name = session.donor.identity.name.clone();
    move |error| VolumeError::Donor(name.clone(), error)
}
