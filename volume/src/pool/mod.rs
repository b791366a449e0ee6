//! The pool, as one command finds it.
//!
//! A borrower does not gossip. It greets the members that it was given, then all that those know,
//! and hangs up on the donors that it has no use for.

mod access;
mod claim;
mod create;
mod delete;
mod donors;
mod impact;
mod inspect;
mod lock;
mod records;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use swapmeet_protocol::limits::MAX_MEMBERS;
use swapmeet_protocol::{
    ChannelError, DonorError, DonorInfo, Identity, Inspection, Listing, Member, Request, Session,
    VolumeId,
};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::error::VolumeError;
pub use access::{Access, Seed};
pub use claim::{ChecksumRestore, ChecksumTableId, ClaimOptions, Takeover};
pub use create::{Grants, Spec};
pub use impact::{Blocker, RemovalImpact, VolumeImpact};
pub use lock::Locked;
pub use report::{DonorState, PoolDonor, PoolStatus, PoolVolume};

/// Once one donor has answered, the others get at least this long, and more on a slow network.
const MIN_GRACE: Duration = Duration::from_millis(250);

/// Control channels to the donors that answer.
pub struct Pool {
    access: Access,
    /// Whether a mismatch with a member that the user has named is an error.
    is_strict: bool,
    present: Vec<ConnectedDonor>,
    /// All that anybody has heard of.
    members: BTreeMap<SocketAddr, Member>,
    called: BTreeSet<SocketAddr>,
    calls: JoinSet<(SocketAddr, Result<Greeting, DonorError>)>,
    /// Why calls have failed.
    failures: BTreeMap<SocketAddr, DonorError>,
    /// All that any donor remembers.
    deleted: BTreeSet<VolumeId>,
}

struct ConnectedDonor {
    session: Session,
    volumes: Vec<Listing>,
    /// Empty until it has been inspected.
    inspections: Vec<Inspection>,
}

type Greeting = (ConnectedDonor, Vec<Member>, Vec<VolumeId>);

impl Pool {
    /// Finds the donors that answer promptly. One that has just gone silent holds up nothing.
    pub async fn find(access: Access) -> Result<Self, VolumeError> {
        if let Some(remote) = access.addresses().find(|&donor| !access.allows(donor)) {
            return Err(VolumeError::NoKey(remote));
        }
        Self::gather(access, true).await
    }

    /// What the donors that answer promptly say of themselves.
    pub(crate) async fn survey(access: Access) -> Vec<DonorInfo> {
        let present =
            Self::gather(access, false).await.map(|pool| pool.present).unwrap_or_default();
        present.into_iter().map(|donor| donor.session.donor).collect()
    }

    async fn gather(access: Access, is_strict: bool) -> Result<Self, VolumeError> {
        let (present, members, called, calls, failures, deleted) = Default::default();
        let mut pool =
            Self { access, is_strict, present, members, called, calls, failures, deleted };
        let start = Instant::now();
        Vec::from_iter(pool.access.addresses()).into_iter().for_each(|donor| pool.call(donor));
        while pool.present.is_empty() {
            if !pool.hear_one().await? {
                return Err(VolumeError::NoAnswer(pool.absences().unwrap_or_default()));
            }
        }
        let grace = MIN_GRACE.max(3 * start.elapsed());
        while timeout(grace, pool.hear_one()).await.unwrap_or(Ok(false))? {}
        pool.purge().await;
        Ok(pool)
    }

    /// Waits for the slow donors too.
    pub async fn find_all(&mut self) -> Result<(), VolumeError> {
        while self.hear_one().await? {}
        self.purge().await;
        Ok(())
    }

    /// Waits for the slow donors that gossip takes to be alive.
    async fn find_members(&mut self) -> Result<(), VolumeError> {
        let is_awaited = |pool: &Self, Member { identity, is_up, .. }: &Member| {
            *is_up
                && pool.place_of(identity).is_none()
                && !pool.failures.contains_key(&identity.address)
        };
        while self.members.values().any(|it| is_awaited(self, it)) && self.hear_one().await? {}
        self.purge().await;
        Ok(())
    }

    fn call(&mut self, donor: SocketAddr) {
        if self.access.allows(donor) && self.called.len() < MAX_MEMBERS && self.called.insert(donor)
        {
            let access = self.access.clone();
            self.calls.spawn(async move { (donor, greet(&access, donor).await) });
        }
    }

    /// Returns whether any call was still under way.
    async fn hear_one(&mut self) -> Result<bool, VolumeError> {
        let Some(Ok((address, outcome))) = self.calls.join_next().await else { return Ok(false) };
        let is_named = self.is_strict && self.access.addresses().any(|it| it == address);
        match outcome {
            Ok(greeting) => self.add_donor(greeting),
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

    fn add_donor(&mut self, (donor, members, deleted): Greeting) {
        self.deleted.extend(deleted);
        if self.place_of(donor.identity()).is_some() {
            return;
        }
        self.called.insert(donor.identity().address);
        // Every command takes locks in this order, so that of two rivals one gets them all.
        let incarnation = donor.identity().incarnation;
        let place = self.present.partition_point(|it| it.identity().incarnation < incarnation);
        self.present.insert(place, donor);
        for member in members {
            let address = member.identity.address;
            if member.is_up {
                self.call(address);
            }
            // A donor that has left must not hide a later one at its address.
            let is_later = |known: &Member| member.epoch > known.epoch;
            if self.members.get(&address).map_or(self.members.len() < MAX_MEMBERS, is_later) {
                self.members.insert(address, member);
            }
        }
    }

    fn place_of(&self, donor: &Identity) -> Option<usize> {
        self.present.binary_search_by_key(&donor.incarnation, |it| it.identity().incarnation).ok()
    }

    /// Whether `donor` has restarted, left or been forgotten, so that its copies are surely gone.
    fn is_gone(&self, donor: &Identity) -> bool {
        let mut others = self.present.iter().map(|it| &it.session.donor);
        others.any(|it| it.identity.succeeds(donor) || it.forgotten.contains(&donor.incarnation))
    }

    /// The donors that have not answered and may yet live, in words, if there are any.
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

async fn greet(access: &Access, donor: SocketAddr) -> Result<Greeting, DonorError> {
    let mut session = access.open(donor).await?;
    let members = session.ask(Request::Meet(Vec::new())).await?;
    let volumes = session.ask(Request::List).await?;
    let deleted = session.ask(Request::Deleted(Vec::new())).await?;
    Ok((ConnectedDonor { session, volumes, inspections: Vec::new() }, members, deleted))
}

/// Blames the donor at the other end of `session`.
pub(crate) fn donor_error(session: &Session) -> impl Fn(DonorError) -> VolumeError + use<> {
    let name = session.donor.identity.name.clone();
    move |error| VolumeError::Donor(name.clone(), error)
}
