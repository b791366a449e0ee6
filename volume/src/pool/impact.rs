//! Works out whether the pool could do without some of its donors.

use std::collections::BTreeMap;

use swapmeet_protocol::{
    Duty, Identity, Incarnation, Kind, Layout, Name, Record, SlabCopy, Version,
};

use super::Pool;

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
    /// on a remaining donor that answers.
    pub at_risk_bytes: u64,
    /// Why the volume's copies cannot be moved or given up now, if so. A donor that was told to
    /// stop would then keep running.
    pub blocker: Option<Blocker>,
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
        let donors = self
            .present
            .iter()
            .map(|it| &it.session.donor)
            .filter(|it| !self.is_gone(&it.identity));
        let (going, staying): (Vec<_>, Vec<_>) =
            donors.partition(|it| leaving.contains(&it.identity));
        let silent = leaving.iter().filter(|it| self.place_of(it).is_none() && !self.is_gone(it));
        let lending = going.iter().filter(|it| it.duty == Duty::Lending);
        let mut impact = RemovalImpact {
            held_bytes: going.iter().map(|it| it.held_bytes).sum(),
            silent: silent.map(|it| it.name.clone()).collect(),
            lending: lending.map(|it| it.identity.name.clone()).collect(),
            ..RemovalImpact::default()
        };
        let mut rooms = BTreeMap::from_iter(
            staying
                .iter()
                .map(|it| (it.identity.incarnation, (it.free_bytes, it.identity.zone.clone()))),
        );
        for record in self.inspected_records().await {
            let volume_impact = impact.add(&record, leaving, &mut rooms);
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
        let Some(host) = &record.host else {
            let is_silent = |it: &&Identity| self.place_of(it).is_none() && !self.is_gone(it);
            let mut donors = self.present.iter().filter(|it| leaving.contains(it.identity()));
            if record.has_lost_pages()
                && let Some(donor) = donors.find(|it| it.session.route.version == Version::FIRST)
            {
                return Some(Blocker::OlderDonor(donor.identity().name.clone()));
            }
            return match can_attach(&record.layout) {
                false => Some(Blocker::NewerLayout),
                true => record
                    .acting_set()
                    .find(is_silent)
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
            copy.is_current && !leaving.contains(donor) && self.is_confirmed(record, donor)
        };
        let is_leaving =
            |copy: &SlabCopy| leaving.contains(&record.donors[usize::from(copy.donor)]);
        let mut affected = record.slabs.iter().filter(|copies| copies.iter().any(is_leaving));
        affected.any(|copies| !copies.iter().any(is_left)).then_some(Blocker::Unconfirmed)
    }
}

impl VolumeImpact {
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
    /// Simulates moving one volume off `leaving`. Each missing copy goes to the eligible donor with
    /// the most room, as a borrower would place it, or else adds to the shortfall. `rooms` has each
    /// remaining donor's free bytes and zone, and is updated.
    ///
    /// Returns the impact on the volume, or `None` if it has no copy on a leaving donor.
    fn add(
        &mut self,
        record: &Record,
        leaving: &[Identity],
        rooms: &mut BTreeMap<Incarnation, (u64, Name)>,
    ) -> Option<VolumeImpact> {
        let (slab_bytes, wanted) = (record.layout.slab_bytes(), record.layout.copies());
        let own_zone = (record.kind == Kind::Swap).then_some(&record.zone);
        let mut volume_impact = None;
        for copies in &record.slabs {
            let donor = |copy: &SlabCopy| &record.donors[usize::from(copy.donor)];
            let (going, staying): (Vec<&SlabCopy>, Vec<_>) =
                copies.iter().partition(|it| leaving.contains(donor(it)));
            if going.is_empty() {
                continue;
            }
            let (name, is_detached) = (record.name.clone(), record.host.is_none());
            let volume_impact = volume_impact.get_or_insert(VolumeImpact {
                name,
                is_detached,
                at_risk_bytes: 0,
                blocker: None,
            });
            let staying =
                staying.into_iter().filter(|it| rooms.contains_key(&donor(it).incarnation));
            if !staying.clone().any(|copy| copy.is_current) {
                volume_impact.at_risk_bytes += slab_bytes;
            }
            let mut holders: Vec<_> = staying.map(|copy| donor(copy).incarnation).collect();
            for _ in holders.len()..wanted.into() {
                let others = rooms
                    .iter_mut()
                    .filter(|(it, (_, zone))| !holders.contains(it) && Some(zone) != own_zone);
                match others
                    .max_by_key(|(_, (room, _))| *room)
                    .filter(|(_, (room, _))| *room >= slab_bytes)
                {
                    Some((&donor, (room, _))) => {
                        *room -= slab_bytes;
                        holders.push(donor);
                    }
                    None => self.shortfall_bytes += slab_bytes,
                }
            }
        }
        volume_impact
    }
}

#[cfg(test)]
mod tests {
    use swapmeet_protocol::limits::CACHE_SLAB_BYTES as SLAB_BYTES;
    use swapmeet_protocol::{RemoteAddr, Serial, VolumeId};

    use super::*;

    #[test]
    fn room_in_the_borrowers_zone_is_of_no_use_to_swap() {
        let leaving = Identity {
            name: Name::lossy("a"),
            zone: Name::lossy("rack1"),
            address: ([192, 0, 2, 1], 7464).into(),
            incarnation: Incarnation([1; 16]),
        };
        let shortfall = |kind, zone_with_room| {
            let copy = SlabCopy { donor: 0, region: RemoteAddr::default(), is_current: true };
            let record = Record {
                kind,
                zone: Name::lossy("rack2"),
                donors: vec![leaving.clone()],
                slabs: vec![vec![copy]],
                volume: VolumeId([1; 16]),
                name: Name::lossy("it"),
                size_bytes: SLAB_BYTES,
                base_bytes: SLAB_BYTES,
                layout: Layout::Mirrored { slab_bytes: SLAB_BYTES, copies: 1 },
                lease: None,
                sequence: Serial::first(1),
                generation: Serial::first(1),
                host: Some(swapmeet_host::identity()),
                acting_set: Vec::new(),
                vacant: Vec::new(),
            };
            let room = (Incarnation([2; 16]), (SLAB_BYTES, Name::lossy(zone_with_room)));
            let mut impact = RemovalImpact::default();
            impact.add(&record, &record.donors, &mut [room].into());
            impact.shortfall_bytes
        };
        assert_eq!(shortfall(Kind::Swap, "rack2"), SLAB_BYTES);
        assert_eq!([shortfall(Kind::Swap, "rack3"), shortfall(Kind::Named, "rack2")], [0, 0]);
    }
}
