//! Chooses the size of a block device's buffers, which is also that of its longest request.

use std::fs;

use swapmeet_host::memory::is_small_host;
use swapmeet_protocol::VolumeId;
use swapmeet_queue::BUFFER_BYTES;

use crate::recovery;

/// The size on a small host. Each byte of buffer costs the host four: itself, and its share of the
/// kernel's reserve, which must have room for a new worker's buffers.
const SMALL_BUFFER_BYTES: usize = 16 << 10;

/// The size of buffer with which to serve a block device. `left` is the volume that a dead worker's
/// state file names. A device keeps the size that it was added with, through workers and releases.
pub fn buffer_bytes(left: Option<VolumeId>) -> usize {
    if !is_small_host() {
        return BUFFER_BYTES;
    }
    // Without a state file, any of the host's devices may turn out to be the volume's.
    let needed = left.and_then(recovery::buffer_bytes_of).or_else(longest_request_bytes);
    let least = SMALL_BUFFER_BYTES.max(rustix::param::page_size());
    needed.unwrap_or(0).max(least).next_power_of_two().min(BUFFER_BYTES)
}

/// The longest request that any of this host's ublk devices takes.
fn longest_request_bytes() -> Option<usize> {
    let is_ublk = |it: &fs::DirEntry| it.file_name().as_encoded_bytes().starts_with(b"ublkb");
    let kib = fs::read_dir("/sys/block").ok()?.flatten().filter(is_ublk).filter_map(|device| {
        fs::read_to_string(device.path().join("queue/max_hw_sectors_kb")).ok()?.trim().parse().ok()
    });
    kib.max().map(|kib: usize| kib << 10)
}
