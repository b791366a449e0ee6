//! Works out whether the pool could do without some of its donors.

use futures_util::future::join_all;
use swapmeet_protocol::{Bytes, Duty, Group, Identity, Layout, Name, Record, SlabCopy, Version};

use super::room::{Mover, Placed, Rooms};
use super::{ConnectedDonor, Pool};

/// What would happen if some donors, the *leaving* donors, were removed from the pool.
#[derive(Debug, Default)]
pub struct RemovalImpact {
    /// The memory that the leaving donors have lent.
    pub held_bytes: u64,
    /// How much of that memory the remaining donors have no room for.
    pub shortfall_bytes: u64,
    /// The volumes that have a copy of any slab on a leaving donor.
    pub volumes: Vec<VolumeImpact>,
    /// The leaving donors that do not answer, and so may hold more than is known.
    pub silent: Vec<Name>,
    /// The leaving donors that still lend: they have not been told to drain, or have since been
    /// told to lend again.
    pub lending: Vec<Name>,
}

/// One volume's part in a [`RemovalImpact`].
#[derive(Debug)]
pub struct VolumeImpact {
    /// The volume's name.
    pub name: Name,
    /// True if no host has the volume attached, so that no borrower will move its slabs.
    pub is_detached: bool,
    /// The total size of the volume's slabs that are on a leaving donor, and have no current copy
    /// on a remaining donor that answers. For a packed volume, the most data in the groups that
    /// would have too few current members left.
    pub at_risk_bytes: u64,
    /// True if the volume has parity in place of copies.
    pub is_packed: bool,
    /// Why the volume's copies cannot be moved or given up now, if so. A donor that was told to
    /// stop would then keep running.
    pub blocker: Option<Blocker>,
    /// What a packed volume needs, if the remaining donors cannot take all its groups.
    packed_need: Option<PackedNeed>,
}

/// What the remaining donors must offer for a packed volume's groups to move.
#[derive(Debug)]
struct PackedNeed {
    /// The fewest donors that a new group can be on.
    copies: u8,
    /// How many of the remaining donors the volume may use, whether or not they have room.
    usable_donors: usize,
    /// The free memory that is enough, if `copies` donors each have it.
    bytes_each: u64,
    /// The most that the volume holds on any one of the leaving donors.
    leaving_bytes: u64,
}

/// What keeps a volume from letting a donor go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocker {
    /// The volume is attached on the named host, whose daemon is dead, frozen or cut off.
    SilentBorrower(Name),
    /// The volume is detached, and cannot be attached without the named acting donor, which does
    /// not answer.
    SilentActingDonor(Name),
    /// The volume is detached, and has a layout that this release cannot attach.
    NewerLayout,
    /// The volume is detached and has lost pages. The named donor runs the first release, which
    /// cannot attach such a volume in order to move it.
    OlderDonor(Name),
    /// Some slab would be left without a current copy on a donor that has confirmed the volume's
    /// newest record.
    Unconfirmed,
}

impl Pool {
    /// Works out what would happen if the donors in `leaving` were removed. `can_attach` says
    /// whether this program knows a layout, and so could move a detached volume that has it.
    pub async fn without(
        &mut self,
        leaving: &[Identity],
        can_attach: fn(&Layout) -> bool,
    ) -> RemovalImpact {
        join_all(self.present.iter_mut().map(ConnectedDonor::fetch_accounts)).await;
        let donors = self.present.iter().filter(|it| !self.is_gone(it.identity()));
        let (going, staying): (Vec<_>, Vec<_>) =
            donors.partition(|it| leaving.contains(it.identity()));
        let going = Vec::from_iter(going.into_iter().map(|it| &it.session.donor));
        let silent = leaving.iter().filter(|it| self.place_of(it).is_none() && !self.is_gone(it));
        let lending = going.iter().filter(|it| it.duty == Duty::Lending);
        let mut impact = RemovalImpact {
            held_bytes: going.iter().map(|it| it.held_bytes).sum(),
            silent: silent.map(|it| it.name.clone()).collect(),
            lending: lending.map(|it| it.identity.name.clone()).collect(),
            ..RemovalImpact::default()
        };
        let mut rooms = Rooms::of(staying);
        for record in self.inspected_records().await {
            let volume_impact = impact.add(&self.mover(&record), leaving, &mut rooms);
            let blocked = |volume_impact| VolumeImpact {
                blocker: self.blocker(&record, leaving, can_attach),
                ..volume_impact
            };
            impact.volumes.extend(volume_impact.map(blocked));
        }
        impact
    }

    /// What keeps the volume of `record` from giving up its copies on `leaving`, if anything does.
    fn blocker(
        &self,
        record: &Record,
        leaving: &[Identity],
        can_attach: fn(&Layout) -> bool,
    ) -> Option<Blocker> {
        let Some(host) = record.borrower() else {
            let is_silent = |it: &&Identity| self.place_of(it).is_none() && !self.is_gone(it);
            let mut donors = self.present.iter().filter(|it| leaving.contains(it.identity()));
            if record.has_lost_pages()
                && let Some(donor) = donors.find(|it| it.session.route.version == Version::FIRST)
            {
                return Some(Blocker::OlderDonor(donor.identity().name.clone()));
            }
            return match can_attach(&record.layout) {
                false => Some(Blocker::NewerLayout),
                true => (record.acting_set().filter(is_silent))
                    .nth(record.dispensable_donors())
                    .map(|it| Blocker::SilentActingDonor(it.name.clone())),
            };
        };
        if !self.is_served(record) {
            // Swap whose lease has run out blocks nothing, since a donor can take it back by
            // itself.
            let has_expired = |lease| self.inspections(record).all(|it| it.silence > lease);
            return (!record.lease.is_some_and(has_expired))
                .then(|| Blocker::SilentBorrower(host.name.clone()));
        }
        let is_left = |copy: &SlabCopy| {
            let donor = &record.donors[usize::from(copy.donor)];
            !leaving.contains(donor) && self.is_confirmed(record, donor)
        };
        affected(record, leaving)
            .any(|group| group.current_copies(is_left) == 0)
            .then_some(Blocker::Unconfirmed)
    }
}

impl VolumeImpact {
    /// Why the groups of a packed volume do not fit on the remaining donors, and what to do about
    /// that, if they do not. A total of bytes would mislead, since it matters which donors have
    /// them.
    pub fn explain_shortfall(&self) -> Option<String> {
        let &PackedNeed { copies, usable_donors, bytes_each, leaving_bytes } =
            self.packed_need.as_ref()?;
        let (name, [each, leaving]) = (&self.name, [bytes_each, leaving_bytes].map(Bytes));
        Some(if usable_donors < copies.into() {
            format!(
                "{name} is packed, and needs {copies} donors, but only {usable_donors} that it can \
                 use would be left. Add donors, or drain fewer"
            )
        } else {
            format!(
                "{name} is packed, and its slabs fit on no other donors. Add a donor that lends \
                 {leaving} for each that leaves. Or use `swapmeet lend` until {copies} of the \
                 others have about {each} free each, so that it can rearrange its stripes"
            )
        })
    }

    /// Why the volume cannot let a donor go now, and what to do about that, if it cannot.
    pub fn explain_blocker(&self) -> Option<String> {
        let name = &self.name;
        Some(match self.blocker.as_ref()? {
            Blocker::SilentBorrower(host) => format!(
                "{name} is attached on {host}, which is not heard from. Bring that back, attach {name} elsewhere, or delete it"
            ),
            Blocker::SilentActingDonor(donor) => format!(
                "{name} cannot be moved without donor {donor}, which does not answer. Bring that back, or use `swapmeet forget {donor}`"
            ),
            Blocker::OlderDonor(donor) => format!(
                "{name} has lost pages, and the release on donor {donor} cannot move those. Use `swapmeet drain {donor}` from here"
            ),
            Blocker::NewerLayout => {
                format!("{name} was made by a newer release. Use that one to move it")
            }
            Blocker::Unconfirmed => format!(
                "the other donors of {name} have yet to confirm its record. Wait until it is healthy"
            ),
        })
    }
}

impl RemovalImpact {
    /// Simulates moving one volume off `leaving` and into `rooms`. What does not fit adds to the
    /// shortfall.
    ///
    /// Returns the impact on the volume, or `None` if it has no slab on a leaving donor.
    fn add(
        &mut self,
        volume @ &Mover { record, .. }: &Mover<'_>,
        leaving: &[Identity],
        rooms: &mut Rooms,
    ) -> Option<VolumeImpact> {
        let mut volume_impact = None;
        let held_on = |donor| affected(record, donor).map(|it| it.slab_bytes).sum();
        for group in affected(record, leaving) {
            let volume_impact = volume_impact.get_or_insert_with(|| VolumeImpact {
                name: record.name.clone(),
                is_detached: record.borrower().is_none(),
                at_risk_bytes: 0,
                is_packed: record.layout.is_packed(),
                blocker: None,
                packed_need: None,
            });
            if group.current_copies(|member| rooms.keeps(record, member)) == 0 {
                volume_impact.at_risk_bytes += group.data_bytes();
            }
            let shortfall_bytes = rooms.relocate(volume, &mut Placed::of(record, &group));
            self.shortfall_bytes += shortfall_bytes;
            let copies = record.layout.copies();
            // Without parity a group is one slab, so the shortfall in bytes says it all.
            if shortfall_bytes > 0 && record.layout.is_packed() && copies > 1 {
                volume_impact.packed_need.get_or_insert_with(|| PackedNeed {
                    copies,
                    usable_donors: rooms.usable_donors(record).count(),
                    bytes_each: affected(record, leaving).map(|it| it.data_bytes()).sum(),
                    leaving_bytes: leaving.chunks(1).map(held_on).max().unwrap_or(0),
                });
            }
        }
        volume_impact
    }
}

/// The groups of `record` that have a member on any of the `leaving` donors.
fn affected<'a>(record: &'a Record, leaving: &[Identity]) -> impl Iterator<Item = Group<'a>> {
    let is_leaving =
        |member: &SlabCopy| leaving.contains(&record.donors[usize::from(member.donor)]);
    record.groups().filter(move |group| group.members.iter().any(is_leaving))
}
