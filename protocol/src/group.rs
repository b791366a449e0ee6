//! Counts how many of a volume's slabs must survive, in the same way for every layout.
//!
//! A packed volume's group can be read from any `data` of its members. A mirrored slab is the case
//! in which `data` is 1, and its members are its copies.

use crate::{GroupShape, Layout, Record, SlabCopy};

/// One entry of [`Record::slabs`]: a packed volume's group, or all the copies of one slab.
#[derive(Clone, Copy, Debug)]
pub struct Group<'a> {
    /// The slabs that the record lists, each on a different donor.
    pub members: &'a [SlabCopy],
    /// How many members are enough to read everything in the group. At least 1.
    pub data: usize,
    /// The size of each member.
    pub slab_bytes: u64,
    /// True if the group is not in use now, and so needs no members.
    pub is_vacant: bool,
    is_packed: bool,
}

impl Record {
    /// The entries of [`Self::slabs`], in order, each with its own shape.
    pub fn groups(&self) -> impl Iterator<Item = Group<'_>> {
        (0..=u16::MAX).zip(&self.slabs).map(|(number, members)| {
            let GroupShape { data, slab_bytes, .. } = match &self.layout {
                Layout::Packed { groups, .. } => {
                    groups.get(usize::from(number)).copied().unwrap_or_default()
                }
                other => GroupShape { data: 1, parity: 0, slab_bytes: other.slab_bytes() },
            };
            Group {
                members,
                data: data.max(1).into(),
                slab_bytes,
                is_vacant: data == 0 || self.vacant.binary_search(&number).is_ok(),
                is_packed: self.layout.is_packed(),
            }
        })
    }
}

impl Group<'_> {
    /// The most bytes that the group holds, not counting parity or extra copies.
    pub fn data_bytes(&self) -> u64 {
        self.slab_bytes.saturating_mul(self.data as u64)
    }

    /// How many copies the current members that pass `is_counted` are worth: the fewest of them
    /// whose loss could lose a page. 0 means that they may not be enough to read the group.
    ///
    /// Use this to decide whether a donor can go.
    pub fn current_copies(&self, is_counted: impl Fn(&SlabCopy) -> bool) -> u64 {
        self.copies(|member| member.is_current && is_counted(member))
    }

    /// Like [`Self::current_copies`], but also counts a packed group's members that are not
    /// current, since those still serve every stripe but the ones that were written without them.
    ///
    /// Use this to tell a degraded volume from one that is waiting or has failed.
    pub fn readable_copies(&self, is_counted: impl Fn(&SlabCopy) -> bool) -> u64 {
        self.copies(|member| (member.is_current || self.is_packed) && is_counted(member))
    }

    fn copies(&self, is_counted: impl Fn(&SlabCopy) -> bool) -> u64 {
        let members = self.members.iter().filter(|member| is_counted(member)).count();
        (members + 1).saturating_sub(self.data) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;
    use crate::message::tests::packed_record;

    /// The current and the readable copies of the first group, without the donors below `lost`.
    fn copies(record: &Record, lost: u16) -> [u64; 2] {
        let (group, is_left) = (record.groups().next().unwrap(), |it: &SlabCopy| it.donor >= lost);
        [group.current_copies(is_left), group.readable_copies(is_left)]
    }

    #[test]
    fn a_group_survives_the_loss_of_as_many_members_as_it_has_parity() {
        for (data, parity) in [(1, 0), (1, 1), (4, 1), (8, 3)] {
            let record = packed_record(Kind::Swap, data, parity);
            for lost in 0..=data + parity {
                let expected = (parity + 1).saturating_sub(lost).into();
                assert_eq!(copies(&record, lost.into()), [expected; 2], "{data}+{parity}");
            }
        }
    }

    #[test]
    fn a_member_that_is_not_current_is_readable_only_in_a_packed_volume() {
        let mut record = packed_record(Kind::Swap, 1, 1);
        record.slabs[0][1].is_current = false;
        assert_eq!([copies(&record, 0), copies(&record, 1)], [[1, 2], [0, 1]]);
        record.layout = Layout::Mirrored { slab_bytes: 2 << 20, copies: 2 };
        assert_eq!([copies(&record, 0), copies(&record, 1)], [[1, 1], [0, 0]]);
    }

    #[test]
    fn each_group_has_its_own_size_and_one_without_a_shape_is_vacant() {
        let record = Record { vacant: Vec::new(), ..packed_record(Kind::Swap, 4, 1) };
        let groups = Vec::from_iter(record.groups().map(|it| (it.data_bytes(), it.is_vacant)));
        assert_eq!(groups, [(8 << 20, false), (0, true)]);
    }
}
