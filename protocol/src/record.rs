//! A volume's record: all that another host needs in order to serve it. Each of its donors has one.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_COPIES_IN_A_MOVE, MAX_MEMBERS, MAX_SLABS};
use crate::{Identity, Incarnation, Name, RemoteAddr, Version, VolumeId};

/// In [`Record::vacant`], this names no slab, and says that some pages are lost. Their copies hold
/// a marker, which a program of version 1 could take for data. Such a program refuses to attach a
/// volume whose record names a slab that does not exist, but as a donor it keeps the record whole.
const LOST_PAGES: u16 = u16::MAX;

/// What a volume is, where its copies are, and who may write to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Its id.
    pub volume: VolumeId,
    /// Its name in the pool.
    pub name: Name,
    /// What it is for.
    pub kind: Kind,
    /// The size of its device.
    pub size_bytes: u64,
    /// What it always offers of that. Only swap that grows by bidding has more.
    pub base_bytes: u64,
    /// How its slabs hold its pages.
    pub layout: Layout,
    /// How long its writer may be silent before a donor may take its memory back, if it ever may.
    pub lease: Option<Duration>,
    /// Of two records of one volume, the one with the higher number counts.
    pub sequence: Serial,
    /// Its latest writer. Each worker that a host starts is another.
    pub generation: Serial,
    /// Where it is attached, as far as anybody knows. If nowhere, its checksums are saved.
    pub host: Option<Host>,
    /// Its borrower's. Donors there get no swap, and other slabs only as a last resort.
    pub zone: Name,
    /// The donors that the next writer must hear from. No later record of a named volume comes into
    /// force without one of them.
    pub acting_set: Vec<u16>,
    /// The donors that it uses. The rest of the record names them by their places here.
    pub donors: Vec<Identity>,
    /// The copies of each slab.
    pub slabs: Vec<Vec<SlabCopy>>,
    /// The slabs that it does not offer now, and that so need no copies, in order. Read it through
    /// [`Self::vacant_slabs`] and [`Self::has_lost_pages`].
    pub vacant: Vec<u16>,
}

/// What a volume is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// It ends with its borrower.
    Swap,
    /// It lasts until it is deleted.
    Named,
    /// It ends with its control channel, and its slabs can be taken at any time.
    Cache,
}

/// How slabs hold a volume's pages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// Every copy of a slab holds all its pages, as they are.
    Mirrored {
        /// The size of every slab but perhaps the last.
        slab_bytes: u64,
        /// How many copies each should have.
        copies: u8,
    },
    /// Any later layout. Version 2.
    ///
    /// The rest of the record tells a donor what to keep and whom to fence, and tells a command
    /// whether the volume is whole. So both can do their part without reading `data`.
    Extended {
        /// The size of its largest slabs.
        slab_bytes: u64,
        /// How many copies the record lists of each slab while the volume is healthy.
        copies: u8,
        /// Whatever else its writer needs, with a version of its own. Donors keep it as it is.
        data: Vec<u8>,
    },
}

/// A place in a volume's history. All that follows a claim outranks all that went before it, however
/// far an old writer has gone on counting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Serial {
    /// Each attach makes a higher one.
    pub claim: u64,
    /// Counts within the claim.
    pub step: u64,
}

/// One boot of a borrower's machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// What people call it.
    pub name: Name,
    /// Stays the same when it reboots.
    pub machine_id: [u8; 16],
    /// Does not.
    pub boot_id: [u8; 16],
}

/// One donor's instance of a slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlabCopy {
    /// Who has it.
    pub donor: u16,
    /// Where.
    pub region: RemoteAddr,
    /// Whether it holds every acknowledged write. If not, it is being rebuilt.
    pub is_current: bool,
}

impl Serial {
    /// The lowest within `claim`.
    pub fn first(claim: u64) -> Self {
        Self { claim, step: 0 }
    }

    /// The one after it.
    pub fn next(self) -> Self {
        Self { step: self.step + 1, ..self }
    }

    /// Whether there is room to count on from it.
    pub fn is_sound(self) -> bool {
        self.claim.max(self.step) < u64::MAX / 2
    }
}

impl Host {
    /// Whether this is what `old` became by rebooting.
    pub fn succeeds(&self, old: &Self) -> bool {
        (&self.name, self.machine_id) == (&old.name, old.machine_id) && self.boot_id != old.boot_id
    }
}

impl Layout {
    /// The size of its largest slabs.
    pub fn slab_bytes(&self) -> u64 {
        let (Self::Mirrored { slab_bytes, .. } | Self::Extended { slab_bytes, .. }) = *self;
        slab_bytes
    }

    /// How many copies each slab should have.
    pub fn copies(&self) -> u8 {
        let (Self::Mirrored { copies, .. } | Self::Extended { copies, .. }) = *self;
        copies
    }

    /// What a program of version 1 is shown in place of a layout that it cannot decode. It can list
    /// and delete such a volume, and refuses to attach it, because no real slab has an odd size.
    pub(crate) fn stand_in(&self) -> Self {
        Self::Mirrored { slab_bytes: self.slab_bytes() | 1, copies: self.copies() }
    }
}

impl Record {
    /// The oldest version in which it can be sent.
    pub fn version(&self) -> Version {
        match self.layout {
            Layout::Mirrored { .. } => Version::FIRST,
            Layout::Extended { .. } => Version(2),
        }
    }

    /// The slabs that it does not offer now.
    pub fn vacant_slabs(&self) -> impl Iterator<Item = u16> {
        self.vacant.iter().copied().filter(|&slab| slab != LOST_PAGES)
    }

    /// Whether reading some of its pages fails until they are written again.
    pub fn has_lost_pages(&self) -> bool {
        self.vacant.contains(&LOST_PAGES)
    }

    /// The value of [`Self::vacant`] for a volume with these vacant `slabs`.
    pub fn vacant_list(slabs: impl IntoIterator<Item = u16>, has_lost_pages: bool) -> Vec<u16> {
        slabs.into_iter().chain(has_lost_pages.then_some(LOST_PAGES)).collect()
    }
    /// Whether it is within the limits, and every donor that it names is one that it lists.
    pub fn is_sound(&self) -> bool {
        let is_listed = |donor: u16| usize::from(donor) < self.donors.len();
        let is_slab = |copies: &Vec<SlabCopy>| {
            copies.len() <= MAX_COPIES_IN_A_MOVE
                && copies.iter().enumerate().all(|(place, copy)| {
                    is_listed(copy.donor) && copies[..place].iter().all(|it| it.donor != copy.donor)
                })
        };
        self.acting_set.iter().copied().all(is_listed)
            && self.sequence.is_sound()
            && self.generation.is_sound()
            && self.donors.len() <= MAX_MEMBERS
            && self.slabs.len() <= MAX_SLABS as usize
            && self.vacant.len() <= self.slabs.len()
            && self.slabs.iter().all(is_slab)
    }

    /// The numbers of the slabs that `donor` has copies of, unless it is not one of the donors.
    pub fn slabs_on(&self, donor: Incarnation) -> Option<BTreeSet<u32>> {
        let place = self.donors.iter().position(|it| it.incarnation == donor)?;
        let is_held =
            |copies: &Vec<SlabCopy>| copies.iter().any(|it| usize::from(it.donor) == place);
        Some((0..).zip(&self.slabs).filter(|(_, copies)| is_held(copies)).map(|it| it.0).collect())
    }

    /// Who its witnesses are.
    pub fn acting_set(&self) -> impl Iterator<Item = &Identity> {
        self.acting_set.iter().filter_map(|&donor| self.donors.get(usize::from(donor)))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Swap => "swap",
            Self::Named => "named",
            Self::Cache => "cache",
        })
    }
}
