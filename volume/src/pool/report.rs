//! What `swapmeet pool` shows: every donor and every volume.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;

use serde::Serialize;
use swapmeet_protocol::{DonorInfo, Duty, Group, Identity, Kind, Name, Price, Record, SlabCopy};

use super::Pool;
use crate::status::State;

/// Every donor and volume of a pool, sorted by name. `swapmeet pool --json` prints this.
#[derive(Debug, Default, Serialize)]
pub struct PoolStatus {
    /// Every known donor, including those that do not answer.
    pub donors: Vec<PoolDonor>,
    /// The volumes that any donor in reach holds.
    pub volumes: Vec<PoolVolume>,
    /// A description of the donors that do not answer, if any. A volume that only they hold is
    /// missing from `volumes`.
    #[serde(skip)]
    pub absences: Option<String>,
    /// The addresses of the donors that have left or been forgotten.
    #[serde(skip)]
    pub departed: Vec<SocketAddr>,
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
}

impl Pool {
    /// Describes every donor and volume of the pool.
    pub async fn status(mut self) -> PoolStatus {
        let records = self.inspected_records().await;
        let mut volumes: Vec<_> = records.iter().map(|record| self.describe(record)).collect();
        volumes.sort_by(|one, other| one.name.cmp(&other.name));

        let heard_of = (self.members.values().map(|member| &member.identity))
            .chain(records.iter().flat_map(|record| &record.donors))
            .filter(|donor| !self.is_gone(donor))
            .map(PoolDonor::down);
        let present = self.present.iter().map(|donor| match self.is_gone(donor.identity()) {
            false => PoolDonor::present(&donor.session.donor),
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
        PoolStatus { donors, volumes, absences: self.absences(), departed }
    }

    fn describe(&self, record: &Record) -> PoolVolume {
        let (copies, slab_bytes) = (record.layout.copies(), record.layout.slab_bytes());
        // Three flags for each donor, in the order that `State::of_slab` takes its counts: the
        // donor's copies may still exist, they can be reached, and the volume could go on with this
        // donor alone.
        let presence = |donor| match self.place_of(donor).map(|place| &self.present[place]) {
            Some(present) => {
                let holds = present.holds(record.volume) && !self.is_gone(donor);
                [holds, holds, holds && self.is_confirmed(record, donor)]
            }
            None => [!self.is_gone(donor), false, false],
        };
        let presences: Vec<_> = record.donors.iter().map(presence).collect();
        let served = record.borrower().is_some() && self.is_served(record);
        let best = match record.borrower() {
            _ if record.has_lost_pages() => State::Failed,
            Some(_) if !served => State::Degraded,
            _ => State::Healthy,
        };
        let mut donors: Vec<_> = match record.borrower() {
            Some(_) => record.donors.iter().map(|donor| donor.name.clone()).collect(),
            None => record.holders().map(|donor| donor.name.clone()).collect(),
        };
        if record.kind == Kind::Cache {
            let holders = self.present.iter().filter(|it| it.holds(record.volume));
            donors.extend(holders.map(|it| it.identity().name.clone()));
        }
        donors.sort();
        let offered = record.groups().filter(|group| !group.is_vacant);
        // A packed volume's groups hold no fixed part of its device, so vacant ones take nothing
        // from its size.
        let vacant = record.vacant_slabs().filter(|_| !record.layout.is_packed()).map(|slab| {
            slab_bytes.min(record.size_bytes.saturating_sub(slab_bytes.saturating_mul(slab.into())))
        });
        PoolVolume {
            name: record.name.clone(),
            kind: record.kind,
            state: offered.map(|it| state_of(&it, &presences, copies)).fold(best, State::max),
            served,
            host: record.borrower().map(|host| host.name.clone()),
            tender: record.tender().map(|host| host.name.clone()),
            witnesses: witnesses(record),
            size_bytes: vacant.fold(record.size_bytes, u64::saturating_sub),
            copies,
            donors,
        }
    }
}

fn witnesses(record: &Record) -> Vec<Name> {
    let holders = Vec::from_iter(record.holders());
    let witnesses = record.acting_set().filter(|it| record.host.is_none() && !holders.contains(it));
    Vec::from_iter(BTreeSet::from_iter(witnesses.map(|donor| donor.name.clone())))
}

/// The state of a `group` that should be worth `copies` copies. `presences` has three flags for
/// each of the record's donors: see [`Pool::describe`].
fn state_of(group: &Group<'_>, presences: &[[bool; 3]], copies: u8) -> State {
    let has = |flag: usize| move |member: &SlabCopy| presences[usize::from(member.donor)][flag];
    let counts = [
        group.readable_copies(has(0)),
        group.readable_copies(has(1)),
        group.current_copies(has(2)),
    ];
    State::of_slab(counts, copies)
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
        }
    }

    fn present(donor: &DonorInfo) -> Self {
        Self {
            state: if donor.duty == Duty::Lending { DonorState::Up } else { DonorState::Draining },
            lend_bytes: donor.lend_bytes,
            held_bytes: donor.held_bytes,
            ask: donor.ask.seconds(),
            price: (donor.price < Price::FIRM).then(|| donor.price.seconds()),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::room::tests::packed;

    #[test]
    fn a_packed_group_is_degraded_until_too_few_members_are_left_to_read_it() {
        let state = |stale: usize, silent: usize, gone: usize| {
            let mut record = packed(Kind::Swap, 4, 1, 1);
            record.slabs[0].iter_mut().rev().take(stale).for_each(|it| it.is_current = false);
            let mut presences = [[true; 3]; 5];
            presences[..gone + silent].fill([true, false, false]);
            presences[..gone].fill([false; 3]);
            state_of(&record.groups().next().unwrap(), &presences, 2)
        };
        assert_eq!(state(0, 0, 0), State::Healthy);
        assert_eq!([state(1, 0, 0), state(0, 1, 0), state(2, 0, 1)], [State::Degraded; 3]);
        assert_eq!([state(0, 2, 0), state(0, 1, 1)], [State::Waiting; 2]);
        assert_eq!(state(0, 0, 2), State::Failed);
    }
}
