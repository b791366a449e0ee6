//! What the kernel is told of a device: its size, its block size and the limits of one request.

use libublk::sys;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::Shape;

use crate::serve::SECTOR_BYTES;

/// The longest discard or write-zeroes request. Each is served as one command, so this bounds how
/// long it holds up its queue.
const MAX_DISCARD_BYTES: u32 = 32 << 20;

/// The kernel's parameters for a device of this `shape`.
///
/// A swap or named volume declares no volatile write cache, so the kernel completes its flushes
/// itself. A cache volume, whose writes go to a backing file or device, declares a write cache but
/// neither FUA nor discard. The kernel then turns FUA into a flush, and zeroing into writes.
pub(crate) fn parameters(shape: Shape, buffer_bytes: u32) -> sys::ublk_params {
    let [page_shift, block_shift] =
        [PAGE_BYTES.ilog2(), shape.block_bytes.ilog2()].map(|it| it.try_into().unwrap_or(u8::MAX));
    let request_bytes =
        max_request_bytes(shape.block_bytes, buffer_bytes, rustix::param::page_size());
    let (discards, attrs) = match shape.has_origin {
        true => (0, sys::UBLK_ATTR_VOLATILE_CACHE),
        false => (sys::UBLK_PARAM_TYPE_DISCARD, 0),
    };
    sys::ublk_params {
        types: sys::UBLK_PARAM_TYPE_BASIC | discards,
        basic: sys::ublk_param_basic {
            attrs: attrs | if shape.is_read_only { sys::UBLK_ATTR_READ_ONLY } else { 0 },
            logical_bs_shift: block_shift,
            physical_bs_shift: page_shift,
            io_min_shift: page_shift,
            io_opt_shift: page_shift,
            max_sectors: request_bytes / SECTOR_BYTES,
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

/// The longest read or write that the kernel may send.
///
/// A request that starts within one of the volume's pages needs buffer space for all of that page.
/// So where blocks are smaller than a page, the limit is one page below `buffer_bytes`: a worker of
/// version 0.1.0, which may take the device over, has no larger buffers.
///
/// But the kernel refuses a device whose requests cannot hold one kernel page, so the limit is
/// never below `kernel_page_bytes`. That is safe in this version: only a cache has blocks smaller
/// than a page, and its buffers have a page to spare.
fn max_request_bytes(block_bytes: u32, buffer_bytes: u32, kernel_page_bytes: usize) -> u32 {
    let [page_bytes, kernel_page_bytes] =
        [PAGE_BYTES, kernel_page_bytes].map(|it| it.try_into().unwrap_or(u32::MAX));
    let slack_bytes = if block_bytes < page_bytes { page_bytes } else { 0 };
    (buffer_bytes - slack_bytes).max(kernel_page_bytes).min(buffer_bytes)
}

#[cfg(test)]
mod tests {
    use swapmeet_queue::BUFFER_BYTES;

    use super::*;

    #[test]
    fn the_longest_request_holds_a_kernel_page_and_fits_its_buffer_wherever_it_starts() {
        let buffer_bytes = BUFFER_BYTES.try_into().unwrap();
        for kernel_page_bytes in [4 << 10, 16 << 10, 64 << 10] {
            for (block_bytes, room) in [(512, Shape::UNALIGNED_BUFFER_BYTES), (4096, BUFFER_BYTES)]
            {
                let bytes =
                    max_request_bytes(block_bytes, buffer_bytes, kernel_page_bytes) as usize;
                assert!((kernel_page_bytes..=BUFFER_BYTES).contains(&bytes), "{bytes}");
                let latest_start = PAGE_BYTES - block_bytes as usize;
                assert!((latest_start + bytes).next_multiple_of(PAGE_BYTES) <= room, "{bytes}");
            }
        }
        assert_eq!(max_request_bytes(512, buffer_bytes, 4096), 60 << 10);
    }
}
