//! The records that an older program is sent in place of those that it cannot decode.
//!
//! With such a *placeholder*, that program can list and delete the volume, and judge the loss of a
//! donor. It refuses to attach the volume, because a placeholder's layout has an odd slab size and
//! no real one does. The donors and the sequence number are the real ones. So if the program passes
//! the placeholder to a donor that it does not list, that donor rightly frees its part.
//!
//! An older program knows only mirrors, and thinks a slab safe while any one copy is left. So a
//! packed volume's placeholder has one slab for each *fatal set*: a smallest set of donors whose
//! loss leaves some group unreadable. A 2+1 group on donors a, b and c appears as three slabs, on
//! a and b, a and c, and b and c. Verdicts are then right, though amounts are only estimates.

use std::collections::BTreeSet;

use crate::limits::{MAX_COPIES, MAX_SLABS};
use crate::{Group, Kind, Layout, Record, RemoteAddr, SlabCopy, Version};

/// Some members of a group, each as its donor's index and whether it is current.
type Members = Vec<(u16, bool)>;

impl Kind {
    /// The kind that a peer of `version` is told. Scratch looks like swap to an older peer.
    pub(crate) fn for_version(self, version: Version) -> Self {
        if self.version() > version { Self::Swap } else { self }
    }
}

impl Record {
    /// Replaces whatever a peer of `version` could not decode, or would find invalid.
    pub(crate) fn downgrade(&mut self, version: Version) {
        self.kind = self.kind.for_version(version);
        if self.version() > version {
            let slab_bytes = match self.layout {
                Layout::Packed { .. } => self.replace_groups_with_fatal_sets(),
                _ => self.layout.slab_bytes(),
            };
            self.layout =
                Layout::Mirrored { slab_bytes: slab_bytes | 1, copies: self.layout.copies() };
        }
    }

    /// Returns the slab size at which the new slabs add up to the data that the groups can hold.
    fn replace_groups_with_fatal_sets(&mut self) -> u64 {
        let groups = Vec::from_iter(self.groups().filter(|group| !group.is_vacant));
        let data_bytes: u64 = groups.iter().map(Group::data_bytes).sum();
        // If there are too many sets, each donor is shown as the only holder of a slab. That errs
        // on the safe side: no donor seems free to go until it has been drained.
        let sets = fatal_sets(&groups).unwrap_or_else(|| {
            groups
                .iter()
                .flat_map(|it| it.members)
                .map(|it| vec![(it.donor, it.is_current)])
                .collect()
        });
        let copy =
            |(donor, is_current)| SlabCopy { donor, region: RemoteAddr::default(), is_current };
        self.slabs = sets.into_iter().map(|set| set.into_iter().map(copy).collect()).collect();
        self.vacant = Self::vacant_list([], self.has_lost_pages() && !self.slabs.is_empty());
        data_bytes.checked_div(self.slabs.len() as u64).unwrap_or(0)
    }
}

/// The fatal sets of all `groups`, without repeats. `None` if they would not fit in a record.
fn fatal_sets(groups: &[Group<'_>]) -> Option<BTreeSet<Members>> {
    let distinct = BTreeSet::from_iter(groups.iter().map(|group| {
        // A group that is unreadable already is shown with no current copy.
        let size = (group.members.len() + 1).saturating_sub(group.data);
        let mut members = Members::from_iter(
            group.members.iter().map(|it| (it.donor, it.is_current && size > 0)),
        );
        members.sort_unstable();
        (size.clamp(1, MAX_COPIES.into()).min(members.len()), members)
    }));
    let mut sets = BTreeSet::new();
    for (size, members) in distinct {
        // Each bit of a mask picks one member. A valid record has at most `MAX_GROUP_SLABS`.
        for mask in (0..1_u32 << members.len()).filter(|it| it.count_ones() as usize == size) {
            let picked = members.iter().enumerate().filter(|(bit, _)| mask >> bit & 1 == 1);
            sets.insert(picked.map(|(_, &member)| member).collect());
        }
        if sets.len() > MAX_SLABS as usize {
            return None;
        }
    }
    Some(sets)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GroupShape;
    use crate::limits::MAX_GROUPS;
    use crate::message::tests::packed_record;

    fn placeholder(mut record: Record) -> Record {
        assert!(record.is_valid());
        record.downgrade(Version::FIRST);
        assert!(record.is_valid() && record.version() == Version::FIRST, "{record:?}");
        record
    }

    /// Whether every group is still readable without the donors whose bits are set in `lost`.
    fn survives(record: &Record, lost: u32) -> bool {
        let mut groups = record.groups().filter(|group| !group.is_vacant);
        groups.all(|group| group.current_copies(|it| lost >> it.donor & 1 == 0) > 0)
    }

    #[test]
    fn a_placeholder_survives_the_same_losses_as_its_packed_volume() {
        for (data, parity) in [(1, 0), (1, 1), (4, 1), (3, 2), (8, 3)] {
            let whole = packed_record(Kind::Scratch, data, parity);
            let (mut stale, mut short, mut empty) = (whole.clone(), whole.clone(), whole.clone());
            stale.slabs[0][0].is_current = false;
            short.slabs[0].pop();
            empty.slabs[0].truncate(usize::from(data) - 1);
            for record in [whole, stale, short, empty] {
                let older = placeholder(record.clone());
                for lost in 0..1 << (data + parity) {
                    assert_eq!(survives(&older, lost), survives(&record, lost), "{record:?}");
                }
            }
        }
    }

    #[test]
    fn with_too_many_fatal_sets_a_placeholder_needs_every_donor() {
        let (mut record, mut rng) = (packed_record(Kind::Swap, 29, 3), fastrand::Rng::with_seed(1));
        let (all, shape) =
            (record.slabs.remove(0), GroupShape { data: 8, parity: 3, slab_bytes: 1 << 30 });
        record.slabs = (0..MAX_GROUPS).map(|_| rng.choose_multiple(all.clone(), 11)).collect();
        record.layout = Layout::Packed { copies: 4, groups: vec![shape; MAX_GROUPS] };
        let older = placeholder(record);
        assert!(survives(&older, 0) && (0..32).all(|donor| !survives(&older, 1 << donor)));
    }

    #[test]
    fn a_packed_volume_without_groups_has_a_placeholder_even_if_it_has_lost_pages() {
        let older = placeholder(Record {
            layout: Layout::Packed { copies: 2, groups: Vec::new() },
            slabs: Vec::new(),
            vacant: Record::vacant_list([], true),
            ..packed_record(Kind::Swap, 1, 1)
        });
        assert!(older.slabs.is_empty());
    }
}
