//! The sizes and bounds that donors and borrowers agree on.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Where a memserver listens unless told otherwise.
pub const DEFAULT_PORT: u16 = 7464;

/// The device's logical block, and the unit of checksums.
pub const PAGE_BYTES: usize = 4096;

/// How large a volume may be.
pub const VOLUME_BYTES: RangeInclusive<u64> = 16 << 20..=16 << 40;

/// How large a slab may be. The size is a power of two, though a volume's last slab may be shorter.
pub const SLAB_BYTES: RangeInclusive<u64> = 2 << 20..=1 << 30;

/// The most slabs in one volume.
pub const MAX_SLABS: u32 = 16_384;

/// The size of a cache's slabs.
pub const CACHE_SLAB_BYTES: u64 = 2 << 20;

/// How many slabs a donor holds at most, if its RDMA device allows `max_regions` memory regions.
/// Slabs leave an eighth of those to the volumes' scratch pages and to other programs.
pub fn slabs_within(max_regions: u64) -> u64 {
    max_regions - max_regions / 8
}

/// The most that a donor offers at once, if its RDMA device allows `max_regions` memory regions.
pub fn offer_limit_bytes(max_regions: u64) -> u64 {
    slabs_within(max_regions).saturating_mul(*SLAB_BYTES.start())
}

/// The most slabs in one cache.
pub const MAX_CACHE_SLABS: u32 = 1 << 19;

/// The most slabs for which a cache names a reserve price at one donor. A cache names its prices
/// once a second, so this also bounds what other caches can win from it there in a second.
pub const MAX_RESERVES: usize = 256;

/// The most copies of one slab.
pub const MAX_COPIES: u8 = 4;

/// The most copies that a slab has while one of them is being moved.
pub const MAX_COPIES_IN_A_MOVE: usize = MAX_COPIES as usize + 1;

/// The most slabs that hold data in one group of a packed volume.
pub const MAX_DATA_SLABS: u8 = 8;

/// The most slabs in one group of a packed volume, those for parity included.
pub const MAX_GROUP_SLABS: usize = (MAX_DATA_SLABS + MAX_COPIES - 1) as usize;

/// The most groups in one packed volume.
pub const MAX_GROUPS: usize = 4096;

/// The most queues of one device.
pub const MAX_QUEUES: u16 = 64;

/// The most data connections that a volume has to one donor: one for each queue, one for repair,
/// and one that is to replace another, as when RDMA is tried while TCP goes on.
pub const MAX_CONNECTIONS: u16 = MAX_QUEUES + 2;

/// The most volumes on one donor.
pub const MAX_VOLUMES: usize = 1024;

/// How many deleted volumes a donor remembers.
pub const MAX_DELETED: usize = 1024;

/// The longest name of a volume, donor or zone.
pub const MAX_NAME_CHARS: usize = 63;

/// The most keys that a host accepts at once.
pub const MAX_KEYS: usize = 8;

/// The most donors in a pool.
pub const MAX_MEMBERS: usize = 4096;

/// The longest control message. The [`Record`](crate::Record) of the largest volume fits, as do a
/// slab's checksums.
pub const MAX_MESSAGE_BYTES: usize = 2 << 20;

/// The most bytes that one transfer reads from a donor or writes to it.
pub const MAX_TRANSFER_BYTES: usize = 128 << 10;

/// The most bytes in a read that is not of whole, aligned pages.
pub const MAX_UNALIGNED_READ_BYTES: usize = u16::MAX as usize;

/// The most connections that a listener keeps while their handshakes are unfinished.
pub const MAX_PENDING_HANDSHAKES: usize = 64;

/// How long a new connection has to finish its handshake.
pub const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);

/// How long a volume's writer must be silent before it may be presumed dead. A live writer contacts
/// each of its donors every second or two.
pub const DEAD_SILENCE: Duration = Duration::from_secs(5);

/// A donor closes a control channel when the other host's kernel has been silent for this long.
pub const DEAD_HOST_SILENCE: Duration = Duration::from_secs(10);

/// How long a named volume's borrower must be silent, with its control channels closed, before a
/// tender takes the volume.
pub const TENDING_GRACE: Duration = Duration::from_secs(15);
