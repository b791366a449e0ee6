//! Predicts whether the remaining donors have room for what must move off the leaving ones.

use std::collections::{BTreeMap, BTreeSet};

use swapmeet_protocol::{Duty, Group, Incarnation, Kind, Name, Record, SlabCopy, Version};

use super::{ConnectedDonor, Pool};

/// The free memory of each remaining donor that answers, as the predicted moves use it up.
#[derive(Clone, Default)]
pub(super) struct Rooms {
    rooms: BTreeMap<Incarnation, Room>,
    /// The same donors, ordered by their free memory.
    by_free_bytes: BTreeSet<(u64, Incarnation)>,
}

#[derive(Clone)]
struct Room {
    free_bytes: u64,
    zone: Name,
    version: Version,
    /// False if the donor is draining too, so that memory which is freed there is of no use.
    is_lending: bool,
    /// The donor's `--per-host`, and what each host holds of that.
    shares: Option<(u64, BTreeMap<Name, u64>)>,
}

/// A volume whose slabs may have to move.
pub(super) struct Mover<'a> {
    pub(super) record: &'a Record,
    /// The host against whose share the volume counts, if that is known.
    pub(super) owner: Option<Name>,
}

/// Where one group of a volume is, or is predicted to be.
#[derive(Clone)]
pub(super) struct Placed {
    data: usize,
    pub(super) slab_bytes: u64,
    pub(super) donors: Vec<Incarnation>,
}

impl Pool {
    pub(super) fn mover<'a>(&self, record: &'a Record) -> Mover<'a> {
        Mover {
            record,
            owner: self.accounts_of(record.volume).next().map(|it| it.usage.owner.clone()),
        }
    }
}

impl Mover<'_> {
    fn parity(&self) -> usize {
        self.record.layout.copies().saturating_sub(1).into()
    }
}

impl Placed {
    pub(super) fn of(record: &Record, group: &Group<'_>) -> Self {
        let donors = group.members.iter().map(|member| donor_of(record, member)).collect();
        Self { data: group.data, slab_bytes: group.slab_bytes, donors }
    }
}

impl Room {
    fn of(donor: &ConnectedDonor) -> Self {
        let shares =
            donor.per_host_bytes().zip(donor.accounts.as_ref()).map(|(bytes, accounts)| {
                let owners = BTreeSet::from_iter(accounts.volumes.iter().map(|it| &it.usage.owner));
                (
                    bytes,
                    owners.into_iter().map(|it| (it.clone(), accounts.firm_bytes_of(it))).collect(),
                )
            });
        let info = &donor.session.donor;
        Self {
            free_bytes: info.free_bytes,
            zone: info.identity.zone.clone(),
            version: donor.session.route.version,
            is_lending: info.duty == Duty::Lending,
            shares,
        }
    }

    /// Whether the volume of `record` may use this donor. A donor must be able to store the record,
    /// and swap never uses its borrower's zone.
    fn suits(&self, record: &Record) -> bool {
        self.version >= record.version() && (record.kind != Kind::Swap || self.zone != record.zone)
    }

    /// Whether the share of `owner` has room for `bytes` more.
    fn allows(&self, owner: Option<&Name>, bytes: u64) -> bool {
        self.shares.as_ref().zip(owner).is_none_or(|((share_bytes, held), owner)| {
            held.get(owner).unwrap_or(&0).saturating_add(bytes) <= *share_bytes
        })
    }
}

impl Rooms {
    pub(super) fn of<'a>(donors: impl IntoIterator<Item = &'a ConnectedDonor>) -> Self {
        Self::new(donors.into_iter().map(|it| (it.identity().incarnation, Room::of(it))).collect())
    }

    fn new(rooms: BTreeMap<Incarnation, Room>) -> Self {
        let by_free_bytes = rooms.iter().map(|(&donor, room)| (room.free_bytes, donor)).collect();
        Self { rooms, by_free_bytes }
    }

    /// Each remaining donor, with its free memory.
    pub(super) fn donors(&self) -> impl Iterator<Item = (u64, Incarnation)> {
        self.by_free_bytes.iter().copied()
    }

    /// Takes `donor` out of the remaining donors.
    pub(super) fn remove(&mut self, donor: Incarnation) {
        if let Some(room) = self.rooms.remove(&donor) {
            self.by_free_bytes.remove(&(room.free_bytes, donor));
        }
    }

    /// Whether `member` of `record` is on a remaining donor that answers.
    pub(super) fn keeps(&self, record: &Record, member: &SlabCopy) -> bool {
        self.rooms.contains_key(&donor_of(record, member))
    }

    /// The remaining donors that lend, and could take slabs of `record` if they had the room.
    pub(super) fn usable_donors(&self, record: &Record) -> impl Iterator<Item = Incarnation> {
        self.rooms.iter().filter(|(_, room)| room.is_lending && room.suits(record)).map(|it| *it.0)
    }

    /// Simulates moving `group` onto the remaining donors, as its borrower would. Returns the bytes
    /// for which there is no room.
    pub(super) fn relocate(&mut self, volume: &Mover<'_>, group: &mut Placed) -> u64 {
        group.donors.retain(|donor| self.rooms.contains_key(donor));
        let missing = (group.data + volume.parity()).saturating_sub(group.donors.len());
        // Each missing slab goes to another donor, the one with the most room first.
        let others =
            self.roomiest(volume, group.slab_bytes).filter(|it| !group.donors.contains(it));
        let targets = Vec::from_iter(others.take(missing));
        if targets.len() < missing
            && volume.record.layout.is_packed()
            && self.replace_group(volume, group)
        {
            return 0;
        }
        targets.iter().for_each(|&it| self.lend(it, volume, group.slab_bytes.cast_signed()));
        group.donors.extend(&targets);
        group.slab_bytes.saturating_mul((missing - targets.len()) as u64)
    }

    /// Puts a packed group's data in the widest new group that fits, with full parity, and only
    /// then frees the old group. The record does not say how full a group is, so it counts as full.
    /// Returns false if no group fits.
    fn replace_group(&mut self, volume: &Mover<'_>, group: &mut Placed) -> bool {
        let data_bytes = group.slab_bytes.saturating_mul(group.data as u64);
        let place = |data: usize| {
            let (slab_bytes, width) = (data_bytes.div_ceil(data as u64), data + volume.parity());
            let donors = Vec::from_iter(self.roomiest(volume, slab_bytes).take(width));
            (donors.len() == width).then_some(Placed { data, slab_bytes, donors })
        };
        let Some(new) = (1..=group.data).rev().find_map(place) else { return false };
        new.donors.iter().for_each(|&it| self.lend(it, volume, new.slab_bytes.cast_signed()));
        let old = std::mem::replace(group, new);
        old.donors.iter().for_each(|&it| self.lend(it, volume, -old.slab_bytes.cast_signed()));
        true
    }

    /// The donors that could give `volume` a slab of `bytes`, the one with the most room first.
    fn roomiest(&self, volume: &Mover<'_>, bytes: u64) -> impl Iterator<Item = Incarnation> {
        let with_room = self.by_free_bytes.iter().rev().take_while(move |it| it.0 >= bytes);
        with_room.map(|it| it.1).filter(move |donor| {
            let room = &self.rooms[donor];
            room.suits(volume.record) && room.allows(volume.owner.as_ref(), bytes)
        })
    }

    /// Counts `bytes` that `donor` lends to `volume`, or gets back from it if they are negative.
    fn lend(&mut self, donor: Incarnation, volume: &Mover<'_>, bytes: i64) {
        let Some(room) = self.rooms.get_mut(&donor).filter(|it| it.is_lending) else { return };
        self.by_free_bytes.remove(&(room.free_bytes, donor));
        room.free_bytes = room.free_bytes.saturating_sub_signed(bytes);
        self.by_free_bytes.insert((room.free_bytes, donor));
        if let Some(((_, held), owner)) = room.shares.as_mut().zip(volume.owner.clone()) {
            let held = held.entry(owner).or_default();
            *held = held.saturating_add_signed(bytes);
        }
    }
}

fn donor_of(record: &Record, member: &SlabCopy) -> Incarnation {
    record.donors[usize::from(member.donor)].incarnation
}

#[cfg(test)]
mod tests {
    use swapmeet_protocol::{GroupShape, Identity, Layout, RemoteAddr, Serial, VolumeId};

    use super::*;

    const MIB: u64 = 1 << 20;
    const SLAB_BYTES: u64 = 6 * MIB;

    /// A volume in zone `home` with `groups` groups, each on donors 0, 1 and so on.
    fn packed(kind: Kind, data: u8, parity: u8, groups: usize) -> Record {
        let donor = |number| Identity {
            name: Name::lossy("a"),
            zone: Name::lossy("away"),
            address: ([192, 0, 2, number], 7464).into(),
            incarnation: Incarnation([number; 16]),
        };
        let member = |donor: u8| SlabCopy {
            donor: donor.into(),
            region: RemoteAddr::default(),
            is_current: true,
        };
        let shape = GroupShape { data, parity, slab_bytes: SLAB_BYTES };
        Record {
            kind,
            zone: Name::lossy("home"),
            donors: (0..data + parity).map(donor).collect(),
            slabs: vec![(0..data + parity).map(member).collect(); groups],
            volume: VolumeId([1; 16]),
            name: Name::lossy("it"),
            size_bytes: SLAB_BYTES,
            base_bytes: SLAB_BYTES,
            layout: Layout::Packed { copies: parity + 1, groups: vec![shape; groups] },
            lease: None,
            sequence: Serial::first(1),
            generation: Serial::first(1),
            host: Some(swapmeet_host::identity()),
            acting_set: Vec::new(),
            vacant: Vec::new(),
        }
    }

    fn room(free_bytes: u64) -> Room {
        Room {
            free_bytes,
            zone: Name::lossy("away"),
            version: Version::NEWEST,
            is_lending: true,
            shares: None,
        }
    }

    /// The shortfall if donor 0 leaves, and donors 1, 2 and so on have `rooms`.
    fn shortfall(record: &Record, rooms: impl IntoIterator<Item = Room>) -> u64 {
        let mut rooms = Rooms::new((1..).map(|it| Incarnation([it; 16])).zip(rooms).collect());
        let volume = Mover { record, owner: Some(Name::lossy("owner")) };
        record.groups().map(|group| rooms.relocate(&volume, &mut Placed::of(record, &group))).sum()
    }

    #[test]
    fn room_in_the_borrowers_zone_is_of_no_use_to_swap() {
        let mirrored = Layout::Mirrored { slab_bytes: SLAB_BYTES, copies: 1 };
        for layout in [mirrored, packed(Kind::Swap, 1, 0, 1).layout] {
            let shortfall = |kind, zone| {
                let record = Record { layout: layout.clone(), ..packed(kind, 1, 0, 1) };
                shortfall(&record, [Room { zone: Name::lossy(zone), ..room(SLAB_BYTES) }])
            };
            assert_eq!(shortfall(Kind::Swap, "home"), SLAB_BYTES);
            for (kind, zone) in
                [(Kind::Swap, "away"), (Kind::Named, "home"), (Kind::Scratch, "home")]
            {
                assert_eq!(shortfall(kind, zone), 0);
            }
        }
    }

    #[test]
    fn groups_narrow_if_there_is_room_for_their_data_and_for_one_group_in_transit() {
        // At 3+1 each group takes 8 MiB of a donor, not 6, and the last old one is still there.
        let (record, needed) = (packed(Kind::Swap, 4, 1, 10), 10 * 2 * MIB + SLAB_BYTES);
        assert_eq!(shortfall(&record, [needed; 4].map(room)), 0);
        assert_eq!(shortfall(&record, [needed - 1; 4].map(room)), SLAB_BYTES);
    }

    #[test]
    fn in_a_full_pool_a_new_donor_needs_room_only_for_the_slabs_that_leave() {
        let record = packed(Kind::Swap, 4, 1, 10);
        let with_new_donor = |bytes| shortfall(&record, [0, 0, 0, 0, bytes].map(room));
        assert_eq!([10 * SLAB_BYTES, 10 * SLAB_BYTES - 1].map(with_new_donor), [0, SLAB_BYTES]);
    }

    #[test]
    fn a_donor_takes_no_more_than_the_owners_share() {
        let held = BTreeMap::from(["owner", "other"].map(|it| (Name::lossy(it), SLAB_BYTES)));
        let capped = Room { shares: Some((3 * SLAB_BYTES, held)), ..room(1 << 30) };
        assert_eq!(shortfall(&packed(Kind::Swap, 1, 0, 5), [capped]), 3 * SLAB_BYTES);
    }

    #[test]
    fn a_group_never_gives_up_parity_or_moves_to_an_older_donor() {
        let (record, plenty) = (packed(Kind::Swap, 1, 1, 1), || room(1 << 30));
        assert_eq!(shortfall(&record, [plenty()]), SLAB_BYTES);
        assert_eq!(
            shortfall(&record, [plenty(), Room { version: Version(2), ..plenty() }]),
            SLAB_BYTES
        );
        assert_eq!(shortfall(&record, [plenty(), plenty()]), 0);
    }
}
