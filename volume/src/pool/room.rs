//! Predicts whether the remaining donors have room for what must move off the leaving ones.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use swapmeet_protocol::{Duty, Group, Incarnation, Kind, Name, Record, Session, SlabCopy, Version};

/// The free memory of each remaining donor that answers, as the predicted moves use it up.
pub(super) struct Rooms(BTreeMap<Incarnation, Room>);

struct Room {
    free_bytes: u64,
    zone: Name,
    version: Version,
    /// False if the donor is draining too, so that memory which is freed there is of no use.
    is_lending: bool,
}

impl Room {
    /// Whether the volume of `record` may use this donor. A donor must be able to store the record,
    /// and swap never uses its borrower's zone.
    fn suits(&self, record: &Record) -> bool {
        self.version >= record.version() && (record.kind != Kind::Swap || self.zone != record.zone)
    }
}

impl Rooms {
    pub(super) fn of<'a>(sessions: impl IntoIterator<Item = &'a Session>) -> Self {
        let room = |Session { donor, route, .. }: &Session| {
            let room = Room {
                free_bytes: donor.free_bytes,
                zone: donor.identity.zone.clone(),
                version: route.version,
                is_lending: donor.duty == Duty::Lending,
            };
            (donor.identity.incarnation, room)
        };
        Self(sessions.into_iter().map(room).collect())
    }

    /// Whether `member` of `record` is on a remaining donor that answers.
    pub(super) fn keeps(&self, record: &Record, member: &SlabCopy) -> bool {
        self.0.contains_key(&donor_of(record, member))
    }

    /// How many remaining donors lend, and could take slabs of `record` if they had the room.
    pub(super) fn usable_donors(&self, record: &Record) -> usize {
        self.0.values().filter(|room| room.is_lending && room.suits(record)).count()
    }

    /// Simulates moving `group` onto the remaining donors, as its borrower would. Returns the bytes
    /// for which there is no room.
    pub(super) fn relocate(&mut self, record: &Record, group: &Group<'_>) -> u64 {
        let kept = group.members.iter().filter(|member| self.keeps(record, member));
        let holders = Vec::from_iter(kept.map(|member| donor_of(record, member)));
        let width = group.data + usize::from(record.layout.copies().saturating_sub(1));
        let missing = width.saturating_sub(holders.len());

        // Each missing slab goes to another donor, the one with the most room first.
        let mut targets = Vec::from_iter(
            (self.eligible(record))
                .filter(|(donor, free)| !holders.contains(donor) && **free >= group.slab_bytes)
                .map(|(donor, free)| (*free, donor)),
        );
        targets.sort_by_key(|&target| Reverse(target));
        targets.truncate(missing);
        if targets.len() < missing && record.layout.is_packed() && self.replace_group(record, group)
        {
            return 0;
        }
        for (_, donor) in &targets {
            self.0.entry(*donor).and_modify(|room| room.free_bytes -= group.slab_bytes);
        }
        group.slab_bytes.saturating_mul((missing - targets.len()) as u64)
    }

    /// Puts a packed group's data in the widest new group that fits, with full parity, and only
    /// then frees the old group. The record does not say how full a group is, so it counts as full.
    /// Returns false if no group fits.
    fn replace_group(&mut self, record: &Record, old: &Group<'_>) -> bool {
        let parity = usize::from(record.layout.copies().saturating_sub(1));
        let mut rooms = Vec::from_iter(self.eligible(record).map(|(_, free)| free));
        rooms.sort_by_key(|free| Reverse(**free));
        let mut shapes = (1..=old.data)
            .rev()
            .map(|data| (data + parity, old.data_bytes().div_ceil(data as u64)));
        let fits =
            |&(width, bytes): &(usize, u64)| rooms.get(width - 1).is_some_and(|it| **it >= bytes);
        let Some((width, slab_bytes)) = shapes.find(fits) else { return false };
        rooms.into_iter().take(width).for_each(|free| *free -= slab_bytes);
        for member in old.members {
            if let Some(room) = self.0.get_mut(&donor_of(record, member)).filter(|it| it.is_lending)
            {
                room.free_bytes = room.free_bytes.saturating_add(old.slab_bytes);
            }
        }
        true
    }

    /// The donors that the volume of `record` may use, with their free bytes.
    fn eligible(&mut self, record: &Record) -> impl Iterator<Item = (Incarnation, &mut u64)> {
        let rooms = self.0.iter_mut().filter(move |(_, room)| room.suits(record));
        rooms.map(|(&donor, room)| (donor, &mut room.free_bytes))
    }
}

fn donor_of(record: &Record, member: &SlabCopy) -> Incarnation {
    record.donors[usize::from(member.donor)].incarnation
}

#[cfg(test)]
pub(super) mod tests {
    use swapmeet_protocol::{GroupShape, Identity, Layout, RemoteAddr, Serial, VolumeId};

    use super::*;

    const MIB: u64 = 1 << 20;
    const SLAB_BYTES: u64 = 6 * MIB;

    /// A volume in zone `home` with `groups` groups, each on donors 0, 1 and so on.
    pub(in crate::pool) fn packed(kind: Kind, data: u8, parity: u8, groups: usize) -> Record {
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
        Room { free_bytes, zone: Name::lossy("away"), version: Version::NEWEST, is_lending: true }
    }

    /// The shortfall if donor 0 leaves, and donors 1, 2 and so on have `rooms`.
    fn shortfall(record: &Record, rooms: impl IntoIterator<Item = Room>) -> u64 {
        let mut rooms = Rooms((1..).map(|it| Incarnation([it; 16])).zip(rooms).collect());
        record.groups().map(|group| rooms.relocate(record, &group)).sum()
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
