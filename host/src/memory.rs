//! Reads this host's memory figures from `/proc`, and raises the kernel's reserve of free memory.

use std::sync::LazyLock;
use std::{fs, io};

const MIN_FREE_KBYTES: &str = "/proc/sys/vm/min_free_kbytes";
const SMALL_HOST_BYTES: u64 = 512 << 20;

/// All of this host's RAM.
pub fn total_bytes() -> io::Result<u64> {
    meminfo_bytes("MemTotal:")
}

/// True if this host has so little RAM that a daemon should give up some speed to take less of it.
pub fn is_small_host() -> bool {
    static IS_SMALL: LazyLock<bool> =
        LazyLock::new(|| total_bytes().is_ok_and(|bytes| bytes < SMALL_HOST_BYTES));
    *IS_SMALL
}

/// The RAM that the kernel could hand out without swapping.
pub fn available_bytes() -> io::Result<u64> {
    meminfo_bytes("MemAvailable:")
}

/// The size of the swap cache: pages that are in swap and also still in RAM.
pub fn swap_cached_bytes() -> io::Result<u64> {
    meminfo_bytes("SwapCached:")
}

/// The size of the swap areas that take pages. One that is being turned off does not count.
pub fn swap_total_bytes() -> io::Result<u64> {
    meminfo_bytes("SwapTotal:")
}

fn meminfo_bytes(field: &str) -> io::Result<u64> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let kib =
        figure(&text, field).ok_or_else(|| io::Error::other(format!("no {field} is listed")))?;
    Ok(kib << 10)
}

/// The last number on the line of `text` whose first word is `name`, as in `/proc/meminfo`.
pub fn figure(text: &str, name: &str) -> Option<u64> {
    let line = text.lines().find(|line| line.split_whitespace().next() == Some(name))?;
    line.split_whitespace().rev().find_map(|it| it.parse().ok())
}

/// The part of the kernel's reserve that a borrower needs beyond that for its buffers: twice what a
/// new worker takes for its heap, its stacks and its connections, since only half of the reserve
/// can be had. On a host that can spare it, there is more, for volumes with many donors.
pub fn base_reserve_bytes() -> u64 {
    if is_small_host() { 12 << 20 } else { 22 << 20 }
}

/// Raises `vm.min_free_kbytes` to at least `floor_bytes`, so that the kernel can still allocate
/// packets when memory runs out. Logs any change.
pub fn raise_reserve(floor_bytes: u64) -> io::Result<()> {
    let text = fs::read_to_string(MIN_FREE_KBYTES)?;
    let old_bytes = text.trim().parse::<u64>().map_err(io::Error::other)? << 10;
    if old_bytes >> 10 < floor_bytes >> 10 {
        let (old, new) = (old_bytes >> 10, floor_bytes >> 10);
        fs::write(MIN_FREE_KBYTES, new.to_string())?;
        log::info!(
            "raised vm.min_free_kbytes from {old} to {new}, so that the kernel can still make \
             packets when memory runs out"
        );
    }
    Ok(())
}
