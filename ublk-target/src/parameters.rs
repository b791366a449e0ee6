//! What the kernel is told of a device: its size, its block size and the limits of one request.

use libublk::sys;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_volume::Shape;

use crate::serve::SECTOR_BYTES;

/// A discard is served in one go, so this bounds how long it holds up its queue.
const MAX_DISCARD_BYTES: u32 = 32 << 20;

/// A firm volume has no volatile cache, so the kernel completes its flushes itself. For an origin,
/// the kernel turns FUA into a flush, and zeroing into writes.
pub(crate) fn parameters(shape: Shape, buffer_bytes: u32) -> sys::ublk_params {
    let [page_shift, block_shift] =
        [PAGE_BYTES.ilog2(), shape.block_bytes.ilog2()].map(|it| it.try_into().unwrap_or(u8::MAX));
    // A read that starts within a page needs room for all of it.
    let slack_bytes = if block_shift < page_shift { 1 << page_shift } else { 0 };
    let (discards, attrs) = match shape.has_origin {
        true => (0, sys::UBLK_ATTR_VOLATILE_CACHE),
        false => (sys::UBLK_PARAM_TYPE_DISCARD, 0),
    };
    sys::ublk_params {
        types: sys::UBLK_PARAM_TYPE_BASIC | discards,
        basic: sys::ublk_param_basic {
            attrs,
            logical_bs_shift: block_shift,
            physical_bs_shift: page_shift,
            io_min_shift: page_shift,
            io_opt_shift: page_shift,
            max_sectors: (buffer_bytes - slack_bytes) / SECTOR_BYTES,
            dev_sectors: shape.size_bytes / u64::from(SECTOR_BYTES),
            ..Default::default()
        },
        discard: sys::ublk_param_discard {
            discard_granularity: 1 << page_shift,
            max_discard_sectors: MAX_DISCARD_BYTES / SECTOR_BYTES,
            max_write_zeroes_sectors: MAX_DISCARD_BYTES / SECTOR_BYTES,
            max_discard_segments: 1,
            ..Default::default()
        },
        ..Default::default()
    }
}
