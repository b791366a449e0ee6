//! What `swapmeet pool` shows: every donor and every volume.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;

use serde::Serialize;
use swapmeet_protocol::{
    Duty, FIRST_RELEASE, Fingerprint, Greeting, Identity, Kind, Layout, Name, Price, Record,
    Standing, State,
};

use super::{ConnectedDonor, Pool};
use crate::error::VolumeError;

/// Every donor and volume of a pool, sorted by name. `swapmeet pool --json` prints this.
#[derive(Debug, Default, Serialize)]
pub struct PoolStatus {
    /// Every known donor, including those that do not answer.
    pub donors: Vec<PoolDonor>,
    /// The volumes that any donor in reach holds.
    pub volumes: Vec<PoolVolume>,
    /// The figures of the whole pool.
    pub totals: Totals,
    /// Why volumes may be missing from this answer, if any may.
    pub partial: Option<String>,
    /// The addresses of the donors that have left or been forgotten.
    #[serde(skip)]
    pub departed: Vec<SocketAddr>,
}

/// The figures of a whole pool, going by the donors that answer.
#[derive(Debug, Default, Serialize)]
pub struct Totals {
    /// The most that the donors will lend.
    pub lend_bytes: u64,
    /// How much the donors have lent.
    pub held_bytes: u64,
    /// What the donors could still lend, counting what they would take from caches.
    pub free_bytes: u64,
    /// The data in the volumes, before compression and copies, as far as that is known.
    pub stored_bytes: u64,
    /// See [`Resilience::can_lose`](super::Resilience::can_lose).
    pub can_lose: usize,
    /// See [`Resilience::repair_shortfall_bytes`](super::Resilience::repair_shortfall_bytes).
    pub repair_shortfall_bytes: u64,
}

/// One donor of a pool.
#[derive(Debug, Serialize)]
pub struct PoolDonor {
    /// The donor's name.
    pub name: Name,
    /// The address on which the donor listens.
    pub address: SocketAddr,
    /// The donor's zone.
    pub zone: Name,
    /// Whether the donor lends, drains or is down.
    pub state: DonorState,
    /// The most that the donor will lend, or 0 if it is down.
    pub lend_bytes: u64,
    /// How much the donor has lent, or 0 if it is down.
    pub held_bytes: u64,
    /// What one GiB is worth to the donor's own host, in seconds of stall per second.
    pub ask: f64,
    /// The least bid with which a cache wins a slab on this donor. `None` if no bid would.
    pub price: Option<f64>,
    /// What the donor could still lend, or 0 if it is down.
    pub free_bytes: u64,
    /// The most that one host may hold on the donor. `None` if there is no limit.
    pub per_host_bytes: Option<u64>,
    /// The donor's release. `None` if it is down.
    pub version: Option<Name>,
    /// The keys that the donor accepts, the one in use first. Empty if it is down.
    #[serde(serialize_with = "as_text")]
    pub keys: Vec<Fingerprint>,
    /// True if the donor cannot read its key file.
    pub is_key_file_broken: bool,
    /// Each host that has a connection to the donor, and the key that it has made that with.
    #[serde(skip)]
    pub connections: Vec<(Name, Fingerprint)>,
}

/// Whether a donor lends, drains or is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DonorState {
    /// The donor answers, and lends.
    Up,
    /// The donor is draining or stopping. It still serves the slabs that it has, but grants no
    /// more.
    Draining,
    /// The donor does not answer, or has been forgotten.
    Down,
}

/// One volume of a pool.
#[derive(Debug, Serialize)]
pub struct PoolVolume {
    /// The volume's name in the pool.
    pub name: Name,
    /// What the volume is for.
    pub kind: Kind,
    /// The state of the volume's worst slab, going by its record and the donors that answer. A
    /// volume that is attached but not served is at best degraded, since nobody would repair it or
    /// record a donor's loss.
    pub state: State,
    /// True if the volume is attached, and its borrower is alive and running.
    pub served: bool,
    /// The host that has the volume attached. `None` if it is detached.
    pub host: Option<Name>,
    /// The host on which a tender is at work on the detached volume, if one is.
    pub tender: Option<Name>,
    /// The size that the volume offers now.
    pub size_bytes: u64,
    /// How many copies each slab should have. For a packed volume, one more than the number of
    /// donors that may be lost at once.
    pub copies: u8,
    /// The names of the donors that the volume uses.
    pub donors: Vec<Name>,
    /// The names of the donors that keep a detached volume's record, and none of its slabs.
    pub witnesses: Vec<Name>,
    /// How the volume keeps its pages: `mirrored`, `packed`, `cache`, or `unknown` to this release.
    pub layout: &'static str,
    /// What the volume takes on the donors that answer, counting every copy.
    pub held_bytes: u64,
    /// The data in the volume. `None` if its last writer was too old to report that.
    pub stored_bytes: Option<u64>,
    /// The host against whose share the volume counts. `None` if its donors are too old to say.
    pub owner: Option<Name>,
    /// The release of the volume's borrower. `None` unless it is served and its donors can say.
    pub version: Option<Name>,
    /// The keys that the volume's borrower has, the one in use first. Empty if that is not known.
    #[serde(serialize_with = "as_text")]
    pub keys: Vec<Fingerprint>,
}

fn as_text<S: serde::Serializer>(keys: &[Fingerprint], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(keys.iter().map(Fingerprint::to_string))
}

impl Pool {
    /// Describes every donor and volume of the pool.
    pub async fn status(mut self) -> Result<PoolStatus, VolumeError> {
        let records = self.all_records().await?;
        self.inspect().await;
        let mut volumes: Vec<_> = records.iter().map(|record| self.describe(record)).collect();
        volumes.sort_by(|one, other| one.name.cmp(&other.name));

        let heard_of = (self.members.values().map(|member| &member.identity))
            .chain(records.iter().flat_map(|record| &record.donors))
            .filter(|donor| !self.is_gone(donor))
            .map(PoolDonor::down);
        let present = self.present.iter().map(|donor| match self.is_gone(donor.identity()) {
            false => PoolDonor::present(donor),
            true => {
                log::warn!(
                    "donor {} was forgotten, and is not used until it restarts",
                    donor.identity()
                );
                PoolDonor::down(donor.identity())
            }
        });
        let by_address = BTreeMap::from_iter(heard_of.chain(present).map(|it| (it.address, it)));
        let mut donors: Vec<_> = by_address.into_values().collect();
        donors.sort_by(|one, other| one.name.cmp(&other.name));
        let departed = self.members.values().map(|it| &it.identity).filter(|it| self.is_gone(it));
        let departed = departed
            .map(|it| it.address)
            .filter(|&it| donors.iter().all(|donor| donor.address != it))
            .collect();
        let sum =
            |bytes: fn(&PoolDonor) -> u64| donors.iter().map(bytes).fold(0, u64::saturating_add);
        let resilience = self.resilience_of(&records);
        let totals = Totals {
            lend_bytes: sum(|it| it.lend_bytes),
            held_bytes: sum(|it| it.held_bytes),
            free_bytes: sum(|it| it.free_bytes),
            stored_bytes: volumes
                .iter()
                .filter_map(|it| it.stored_bytes)
                .fold(0, u64::saturating_add),
            can_lose: resilience.can_lose,
            repair_shortfall_bytes: resilience.repair_shortfall_bytes,
        };
        Ok(PoolStatus { donors, volumes, totals, partial: self.omissions(&records), departed })
    }

    /// Why `records` may not be those of all the pool's volumes, if they may not be.
    fn omissions(&self, records: &[Record]) -> Option<String> {
        let fetched = BTreeSet::from_iter(records.iter().map(|record| record.volume));
        let unfetched = self.listings().filter(|it| !fetched.contains(&it.volume));
        let names = Vec::from_iter(BTreeSet::from_iter(unfetched.map(|it| it.name.as_str())));
        let unfetched = (!names.is_empty())
            .then(|| format!("no donor has answered with the record of {}", names.join(", ")));
        let absent = self.absences().map(|it| format!("some donors do not answer ({it})"));
        absent.into_iter().chain(unfetched).reduce(|one, other| format!("{one}, and {other}"))
    }

    /// What the donors that answer hold for the volume of `record`. For one that is too old to keep
    /// accounts, that is what the record places on it.
    fn held_bytes(&self, record: &Record) -> u64 {
        let on_donor = |donor: &ConnectedDonor| match &donor.accounts {
            Some(all) => all
                .volumes
                .iter()
                .find(|it| it.volume == record.volume)
                .map_or(0, |it| it.held_bytes),
            None => {
                let slabs = record.slabs_on(donor.identity().incarnation).unwrap_or_default();
                let held = (0..).zip(record.groups()).filter(|(slab, _)| slabs.contains(slab));
                held.map(|(_, group)| group.slab_bytes).fold(0, u64::saturating_add)
            }
        };
        let holders = self.present.iter().filter(|it| it.holds(record.volume));
        holders.map(on_donor).fold(0, u64::saturating_add)
    }

    fn describe(&self, record: &Record) -> PoolVolume {
        let (copies, slab_bytes) = (record.layout.copies(), record.layout.slab_bytes());
        let standing = |donor: &Identity| match self.place_of(donor).map(|it| &self.present[it]) {
            _ if self.is_gone(donor) => Standing::Gone,
            None => Standing::Silent,
            Some(present) if !present.holds(record.volume) => Standing::Gone,
            Some(_) if self.is_confirmed(record, donor) => Standing::Confirmed,
            Some(_) => Standing::Reachable,
        };
        let served = record.borrower().is_some() && self.is_served(record);
        let accounts = Vec::from_iter(self.accounts_of(record.volume));
        let writer = accounts.iter().find_map(|it| it.writer.as_ref()).filter(|_| served);
        let mut donors: Vec<_> = match record.borrower() {
            Some(_) => record.donors.iter().map(|donor| donor.name.clone()).collect(),
            None => record.holders().map(|donor| donor.name.clone()).collect(),
        };
        if record.kind == Kind::Cache {
            let holders = self.present.iter().filter(|it| it.holds(record.volume));
            donors.extend(holders.map(|it| it.identity().name.clone()));
        }
        donors.sort();
        // A packed volume's groups hold no fixed part of its device, so vacant ones take nothing
        // from its size.
        let vacant = record.vacant_slabs().filter(|_| !record.layout.is_packed()).map(|slab| {
            slab_bytes.min(record.size_bytes.saturating_sub(slab_bytes.saturating_mul(slab.into())))
        });
        PoolVolume {
            name: record.name.clone(),
            kind: record.kind,
            state: record.state(served, standing),
            served,
            host: record.borrower().map(|host| host.name.clone()),
            tender: record.tender().map(|host| host.name.clone()),
            witnesses: witnesses(record),
            size_bytes: vacant.fold(record.size_bytes, u64::saturating_sub),
            copies,
            donors,
            layout: match record.layout {
                _ if record.kind == Kind::Cache => "cache",
                Layout::Mirrored { .. } => "mirrored",
                Layout::Packed { .. } => "packed",
                Layout::Extended { .. } => "unknown",
            },
            held_bytes: self.held_bytes(record),
            stored_bytes: (accounts.iter().find_map(|it| it.usage.stored_bytes))
                .or((record.kind == Kind::Named && record.is_unused()).then_some(0)),
            owner: accounts.first().map(|it| it.usage.owner.clone()),
            version: (served && !accounts.is_empty()).then(|| release_of(writer)),
            keys: writer.map(|it| it.keys.clone()).unwrap_or_default(),
        }
    }
}

fn release_of(greeting: Option<&Greeting>) -> Name {
    greeting.map_or(Name::lossy(FIRST_RELEASE), |it| it.release.clone())
}

fn witnesses(record: &Record) -> Vec<Name> {
    let holders = Vec::from_iter(record.holders());
    let witnesses = record.acting_set().filter(|it| record.host.is_none() && !holders.contains(it));
    Vec::from_iter(BTreeSet::from_iter(witnesses.map(|donor| donor.name.clone())))
}

impl PoolDonor {
    fn down(Identity { name, zone, address, .. }: &Identity) -> Self {
        let (name, zone, state) = (name.clone(), zone.clone(), DonorState::Down);
        Self {
            name,
            address: *address,
            zone,
            state,
            lend_bytes: 0,
            held_bytes: 0,
            ask: 0.0,
            price: None,
            free_bytes: 0,
            per_host_bytes: None,
            version: None,
            keys: Vec::new(),
            is_key_file_broken: false,
            connections: Vec::new(),
        }
    }

    fn present(connected @ ConnectedDonor { session, accounts, .. }: &ConnectedDonor) -> Self {
        let (donor, greeting) = (&session.donor, session.greeting.as_ref());
        // A donor that is too old to greet has only the key with which it has admitted this host.
        let only_key = Vec::from_iter(session.credentials.as_ref().map(|it| it.used));
        Self {
            state: if donor.duty == Duty::Lending { DonorState::Up } else { DonorState::Draining },
            lend_bytes: donor.lend_bytes,
            held_bytes: donor.held_bytes,
            ask: donor.ask.seconds(),
            price: (donor.price < Price::FIRM).then(|| donor.price.seconds()),
            free_bytes: donor.free_bytes,
            per_host_bytes: connected.per_host_bytes(),
            version: Some(release_of(greeting)),
            keys: greeting.map_or(only_key, |it| it.keys.clone()),
            is_key_file_broken: accounts.as_ref().is_some_and(|it| it.is_key_file_broken),
            connections: accounts.as_ref().map(|it| it.connections.clone()).unwrap_or_default(),
            ..Self::down(&donor.identity)
        }
    }
}

impl fmt::Display for DonorState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Up => "up",
            Self::Draining => "draining",
            Self::Down => "down",
        })
    }
}
