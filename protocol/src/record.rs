//! A volume's record: the description that holds all that another host needs in order to serve the
//! volume. Each of the volume's donors stores the record.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::{
    MAX_COPIES, MAX_COPIES_IN_A_MOVE, MAX_DATA_SLABS, MAX_GROUP_SLABS, MAX_GROUPS, MAX_MEMBERS,
    MAX_SLABS, PAGE_BYTES, SLAB_BYTES,
};
use crate::{Identity, Incarnation, Name, RemoteAddr, Version, VolumeId};

/// A sentinel in [`Record::vacant`] that names no slab, and means that some pages are lost.
///
/// The copies of a lost page hold a marker, which a program of version 1 could mistake for data.
/// The sentinel prevents that: such a program refuses to attach a volume whose record names a slab
/// that does not exist, but as a donor it stores the record unchanged.
const LOST_PAGES: u16 = u16::MAX;

/// The [`Host::machine_id`] that marks a tender. This value is part of the record's format.
const TENDER_ID: [u8; 16] = *b"swapmeet tender\0";

/// What a volume is, where its copies are, and who may write to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The volume's id.
    pub volume: VolumeId,
    /// The volume's name in the pool.
    pub name: Name,
    /// What the volume is for.
    pub kind: Kind,
    /// The size of the volume's device.
    pub size_bytes: u64,
    /// The part of `size_bytes` that is always usable. The two differ only for swap that grows by
    /// bidding.
    pub base_bytes: u64,
    /// How the volume's slabs hold its pages.
    pub layout: Layout,
    /// How long the writer of swap or scratch may be silent before a donor may take the memory.
    /// `None` means never.
    pub lease: Option<Duration>,
    /// Orders the records of one volume. The record with the higher number supersedes the other.
    pub sequence: Serial,
    /// Identifies the volume's latest writer. Each worker process that a host starts gets a higher
    /// generation. A claim that changes no page, such as a tender's, leaves this as it is.
    pub generation: Serial,
    /// The host on which the volume was last known to be attached. `None` means that the volume is
    /// detached, and that its checksums are saved on the donors.
    pub host: Option<Host>,
    /// The borrower's zone. Donors in that zone get no swap, and other slabs only as a last resort.
    pub zone: Name,
    /// The donors that a named volume's next writer must all hear from before it may attach, as
    /// indexes into `donors`. It needs them all because any one of them may be the only one to know
    /// of a later record: no later record becomes active unless at least one of these donors has
    /// stored it.
    pub acting_set: Vec<u16>,
    /// The donors that the volume uses. Other fields refer to a donor by its index in this list.
    pub donors: Vec<Identity>,
    /// The copies of each slab.
    pub slabs: Vec<Vec<SlabCopy>>,
    /// The numbers, in order, of the slabs that are not in use now and so need no copies. The list
    /// may end in a sentinel, so read it through [`Self::vacant_slabs`] and
    /// [`Self::has_lost_pages`].
    pub vacant: Vec<u16>,
}

/// What a volume is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Swap space, which ends with its borrower.
    Swap,
    /// A volume that lasts until it is deleted.
    Named,
    /// A cache, which ends with its control channel. A donor can take its slabs at any time.
    Cache,
    /// A device that ends with its borrower, as swap does, but that swapmeet does not swap to.
    /// Added in version 3.
    Scratch,
}

/// How slabs hold a volume's pages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// Every copy of a slab holds all its pages, as they are.
    Mirrored {
        /// The size of every slab but perhaps the last.
        slab_bytes: u64,
        /// How many copies each slab should have.
        copies: u8,
    },
    /// Any layout that is added later. Added in version 2.
    ///
    /// The rest of the record tells a donor what to keep and whom to fence, and tells a command
    /// whether the volume has all its copies. So neither needs to read `data`.
    Extended {
        /// The size of the volume's largest slabs.
        slab_bytes: u64,
        /// How many copies the record lists of each slab while the volume is healthy.
        copies: u8,
        /// Whatever else the writer needs, in a format with its own version. Donors store these
        /// bytes unchanged.
        data: Vec<u8>,
    },
    /// Pages are compressed, sealed and stored in stripes with parity. Added in version 3.
    ///
    /// Each entry of [`Record::slabs`] is a *group*: its "copies" are different slabs on different
    /// donors, which hold stripes together. A donor knows its slab by the group's number. A slab is
    /// current unless some stripe was written without it.
    Packed {
        /// One more than the number of donors that may be lost at once.
        copies: u8,
        /// The shape of each entry of [`Record::slabs`]. That of a vacant entry is all zeros.
        groups: Vec<GroupShape>,
    },
}

/// The dimensions of one group of a packed volume. Any `data` of its slabs are enough to read it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupShape {
    /// How many of the group's slabs hold data.
    pub data: u8,
    /// How many of the group's slabs hold parity.
    pub parity: u8,
    /// The size of each of the group's slabs.
    pub slab_bytes: u64,
}

/// A sequence number for a volume's records and writers, ordered by `claim` and then by `step`. So
/// everything from a new attach outranks everything from an old writer, however far that writer has
/// gone on counting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Serial {
    /// Identifies one attach of the volume. Each attach takes a higher claim.
    pub claim: u64,
    /// A counter within the claim.
    pub step: u64,
}

/// One boot of a borrower's machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// The machine's host name.
    pub name: Name,
    /// The machine's id, which stays the same across reboots.
    pub machine_id: [u8; 16],
    /// The kernel's boot id, which changes with each reboot.
    pub boot_id: [u8; 16],
}

/// One donor's instance of a slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlabCopy {
    /// The donor that holds the copy, as an index into [`Record::donors`].
    pub donor: u16,
    /// The copy's address on that donor.
    pub region: RemoteAddr,
    /// Whether the copy holds every acknowledged write. If not, the copy is stale or being rebuilt.
    pub is_current: bool,
}

impl Serial {
    /// The lowest serial within `claim`.
    pub fn first(claim: u64) -> Self {
        Self { claim, step: 0 }
    }

    /// The next serial within the same claim.
    pub fn next(self) -> Self {
        Self { step: self.step + 1, ..self }
    }

    /// Whether both counters are far enough from overflow to be incremented. Check this on any
    /// serial from a peer.
    pub fn is_valid(self) -> bool {
        self.claim.max(self.step) < u64::MAX / 2
    }
}

impl Host {
    /// Whether this host is the same machine as `old`, in another boot.
    pub fn succeeds(&self, old: &Self) -> bool {
        (&self.name, self.machine_id) == (&old.name, old.machine_id) && self.boot_id != old.boot_id
    }

    /// This host as a record names it while it *tends* the volume: repairs or moves its copies, and
    /// changes no page. A program of version 3 or older takes a tender for a borrower.
    pub fn as_tender(self) -> Self {
        Self { machine_id: TENDER_ID, ..self }
    }

    /// Whether this value is from [`Self::as_tender`].
    pub fn is_tender(&self) -> bool {
        self.machine_id == TENDER_ID
    }
}

impl GroupShape {
    fn is_valid(&self) -> bool {
        (1..=MAX_DATA_SLABS).contains(&self.data)
            && self.parity < MAX_COPIES
            && (1..=*SLAB_BYTES.end()).contains(&self.slab_bytes)
            && self.slab_bytes.is_multiple_of(PAGE_BYTES as u64)
    }
}

impl Layout {
    /// The size of the layout's largest slabs.
    pub fn slab_bytes(&self) -> u64 {
        match self {
            Self::Mirrored { slab_bytes, .. } | Self::Extended { slab_bytes, .. } => *slab_bytes,
            Self::Packed { groups, .. } => groups.iter().map(|it| it.slab_bytes).max().unwrap_or(0),
        }
    }

    /// How many copies each slab should have.
    pub fn copies(&self) -> u8 {
        let (Self::Mirrored { copies, .. }
        | Self::Extended { copies, .. }
        | Self::Packed { copies, .. }) = *self;
        copies
    }

    /// Whether the entries of [`Record::slabs`] are groups with parity, and not sets of copies.
    pub fn is_packed(&self) -> bool {
        matches!(self, Self::Packed { .. })
    }
}

impl Record {
    /// The oldest protocol version in which this record can be sent.
    pub fn version(&self) -> Version {
        self.kind.version().max(match self.layout {
            Layout::Mirrored { .. } => Version::FIRST,
            Layout::Extended { .. } => Version(2),
            Layout::Packed { .. } => Version(3),
        })
    }

    /// The generation that donors demand in requests, once they have this record.
    pub fn fenced_generation(&self) -> Serial {
        self.generation.max(Serial::first(self.sequence.claim))
    }

    /// The host that has the volume attached, unless that is only a tender.
    pub fn borrower(&self) -> Option<&Host> {
        self.host.as_ref().filter(|host| !host.is_tender())
    }

    /// The host that is tending the volume, if any is.
    pub fn tender(&self) -> Option<&Host> {
        self.host.as_ref().filter(|host| host.is_tender())
    }

    /// How many acting donors a claim may go without, if this record says that the volume is
    /// detached. It must also reach more than that many, so any two claims have a donor in common.
    ///
    /// The number is low enough that the loss of all but one of a slab's copies leaves more.
    pub fn dispensable_donors(&self) -> usize {
        let copies = usize::from(self.layout.copies());
        copies.saturating_sub(1).min(self.acting_set.len().saturating_sub(copies))
    }

    /// The size of acting set at which [`Self::dispensable_donors`] is highest. *Witnesses*, which
    /// are acting donors that hold no slab, make up the number.
    pub fn wanted_acting_donors(&self) -> usize {
        (2 * usize::from(self.layout.copies())).saturating_sub(1)
    }

    /// The donors that have a copy of any slab, current or not.
    pub fn holders(&self) -> impl Iterator<Item = &Identity> {
        let holders = BTreeSet::from_iter(self.slabs.iter().flatten().map(|copy| copy.donor));
        holders.into_iter().filter_map(|donor| self.donors.get(usize::from(donor)))
    }

    /// True for a named volume that has never had a writer, and so is all zeros. No writer has the
    /// generation with which a volume is created.
    pub fn is_unused(&self) -> bool {
        self.generation == Serial::default()
    }

    /// True for a named volume that has been imported, and not attached since. The first record of
    /// any other claim names a host.
    pub fn is_as_imported(&self) -> bool {
        self.host.is_none() && self.sequence == Serial::first(1)
    }

    /// The numbers of the slabs that are not in use now, and so need no copies.
    pub fn vacant_slabs(&self) -> impl Iterator<Item = u16> {
        self.vacant.iter().copied().filter(|&slab| slab != LOST_PAGES)
    }

    /// Whether the volume has lost pages. Reading a lost page fails until it is written again.
    pub fn has_lost_pages(&self) -> bool {
        self.vacant.contains(&LOST_PAGES)
    }

    /// The value of [`Self::vacant`] for a volume with these vacant `slabs`.
    pub fn vacant_list(slabs: impl IntoIterator<Item = u16>, has_lost_pages: bool) -> Vec<u16> {
        slabs.into_iter().chain(has_lost_pages.then_some(LOST_PAGES)).collect()
    }

    /// Validates a record from a peer: it must be within the limits, every donor index must be in
    /// range, and no slab may have two copies on one donor. A packed volume must have a possible
    /// shape for each group.
    pub fn is_valid(&self) -> bool {
        let is_listed = |donor: u16| usize::from(donor) < self.donors.len();
        let (most_slabs, most_copies) = match self.layout {
            Layout::Packed { .. } => (MAX_GROUPS, MAX_GROUP_SLABS),
            _ => (MAX_SLABS as usize, MAX_COPIES_IN_A_MOVE),
        };
        let is_slab = |copies: &Vec<SlabCopy>| {
            copies.len() <= most_copies
                && copies.iter().enumerate().all(|(index, copy)| {
                    is_listed(copy.donor) && copies[..index].iter().all(|it| it.donor != copy.donor)
                })
        };
        self.acting_set.iter().copied().all(is_listed)
            && self.sequence.is_valid()
            && self.generation.is_valid()
            && self.donors.len() <= MAX_MEMBERS
            && self.slabs.len() <= most_slabs
            // A packed volume may have lost pages while all its groups are vacant.
            && self.vacant.len() <= self.slabs.len() + usize::from(self.layout.is_packed())
            && self.slabs.iter().all(is_slab)
            && self.has_valid_groups()
    }

    fn has_valid_groups(&self) -> bool {
        let Layout::Packed { copies, groups } = &self.layout else { return true };
        let is_group = |(shape, members): (&GroupShape, &Vec<SlabCopy>)| {
            shape.is_valid() || *shape == GroupShape::default() && members.is_empty()
        };
        (1..=MAX_COPIES).contains(copies)
            && groups.len() == self.slabs.len()
            && groups.iter().zip(&self.slabs).all(is_group)
    }

    /// The numbers of the slabs of which `donor` has a copy. `None` if the record does not list
    /// `donor`.
    pub fn slabs_on(&self, donor: Incarnation) -> Option<BTreeSet<u32>> {
        let index = self.donors.iter().position(|it| it.incarnation == donor)?;
        let is_held =
            |copies: &Vec<SlabCopy>| copies.iter().any(|it| usize::from(it.donor) == index);
        Some((0..).zip(&self.slabs).filter(|(_, copies)| is_held(copies)).map(|it| it.0).collect())
    }

    /// The identities of the donors in the acting set, all of which the next writer must hear from.
    pub fn acting_set(&self) -> impl Iterator<Item = &Identity> {
        self.acting_set.iter().filter_map(|&donor| self.donors.get(usize::from(donor)))
    }
}

impl Kind {
    /// True for swap and scratch, whose data is of no use once the borrower's host has died.
    pub fn ends_with_host(self) -> bool {
        matches!(self, Self::Swap | Self::Scratch)
    }

    /// The oldest protocol version that has this kind.
    pub(crate) fn version(self) -> Version {
        if self == Self::Scratch { Version(3) } else { Version::FIRST }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Swap => "swap",
            Self::Named => "named",
            Self::Cache => "cache",
            Self::Scratch => "scratch",
        })
    }
}
