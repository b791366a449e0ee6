//! The health of a volume, and how to judge it from the volume's record.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Group, Identity, Record, SlabCopy};

/// The health of a volume or of one slab. The variants are ordered from best to worst, so a
/// volume's state is the maximum of its slabs' states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Every slab has all its copies, and I/O could go on with any one of them.
    Healthy,
    /// All I/O is served, but some slab has less redundancy than it should.
    Degraded,
    /// Some I/O is held up until a donor is back: a slab has no reachable copy, or no acting donor
    /// can store the record that a write depends on.
    Waiting,
    /// Some I/O fails, because pages are lost or this host is no longer the volume's writer.
    Failed,
}

/// What is known of one of a volume's donors, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// The donor holds nothing of the volume any more.
    Gone,
    /// The donor does not answer, and may still have its copies.
    Silent,
    /// The donor answers, but the volume could not go on with this donor alone.
    Reachable,
    /// The donor answers, and the volume could go on with it alone.
    Confirmed,
}

impl Record {
    /// The state of the volume's worst slab, given the `standing` of each donor. A volume that is
    /// attached is at best degraded unless it `is_served`, since nobody would repair it.
    pub fn state(&self, is_served: bool, standing: impl Fn(&Identity) -> Standing) -> State {
        let standings = Vec::from_iter(self.donors.iter().map(standing));
        let best = match self.borrower() {
            _ if self.has_lost_pages() => State::Failed,
            Some(_) if !is_served => State::Degraded,
            _ => State::Healthy,
        };
        let is_at_least = |least| {
            let standings = &standings;
            move |member: &SlabCopy| standings.get(usize::from(member.donor)) >= Some(&least)
        };
        let state_of = |group: Group<'_>| {
            let counts = [
                group.readable_copies(is_at_least(Standing::Silent)),
                group.readable_copies(is_at_least(Standing::Reachable)),
                group.current_copies(is_at_least(Standing::Confirmed)),
            ];
            State::of_slab(counts, self.layout.copies())
        };
        self.groups().filter(|group| !group.is_vacant).map(state_of).fold(best, State::max)
    }
}

impl State {
    /// Every state, from the best to the worst.
    pub const ALL: [Self; 4] = [Self::Healthy, Self::Degraded, Self::Waiting, Self::Failed];

    /// The state of a slab that should have `copies` copies, from three counts of the copies it
    /// has.
    ///
    /// - `current`: the copies that hold every acknowledged write.
    /// - `usable`: the current copies whose donors can be reached.
    /// - `confirmed`: the usable copies on donors with any one of which the volume could go on.
    pub fn of_slab([current, usable, confirmed]: [u64; 3], copies: u8) -> Self {
        match usable {
            _ if current == 0 => Self::Failed,
            0 => Self::Waiting,
            _ if confirmed < copies.into() => Self::Degraded,
            _ => Self::Healthy,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Waiting => "waiting",
            Self::Failed => "failed",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;
    use crate::message::tests::packed_record;

    #[test]
    fn a_packed_group_is_degraded_until_too_few_members_are_left_to_read_it() {
        let state = |stale: usize, silent: u8, gone: u8| {
            let mut record = packed_record(Kind::Swap, 4, 1);
            record.slabs[0].iter_mut().rev().take(stale).for_each(|it| it.is_current = false);
            record.state(true, |donor| match donor.incarnation.0[0] {
                number if number < gone => Standing::Gone,
                number if number < gone + silent => Standing::Silent,
                _ => Standing::Confirmed,
            })
        };
        assert_eq!(state(0, 0, 0), State::Healthy);
        assert_eq!([state(1, 0, 0), state(0, 1, 0), state(2, 0, 1)], [State::Degraded; 3]);
        assert_eq!([state(0, 2, 0), state(0, 1, 1)], [State::Waiting; 2]);
        assert_eq!(state(0, 0, 2), State::Failed);
    }
}
