//! How much memory this host has, and the kernel's reserve of it.

use std::{fs, io};

const MIN_FREE_KBYTES: &str = "/proc/sys/vm/min_free_kbytes";

/// All of this host's RAM.
pub fn total_bytes() -> io::Result<u64> {
    meminfo_bytes("MemTotal:")
}

/// What the kernel could hand out without swapping.
pub fn available_bytes() -> io::Result<u64> {
    meminfo_bytes("MemAvailable:")
}

/// What is in swap and still in RAM too.
pub fn swap_cached_bytes() -> io::Result<u64> {
    meminfo_bytes("SwapCached:")
}

fn meminfo_bytes(field: &str) -> io::Result<u64> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let kib =
        figure(&text, field).ok_or_else(|| io::Error::other(format!("no {field} is listed")))?;
    Ok(kib << 10)
}

/// The last number on the line that starts with `name`.
pub fn figure(text: &str, name: &str) -> Option<u64> {
    let line = text.lines().find(|line| line.split_whitespace().next() == Some(name))?;
    line.split_whitespace().rev().find_map(|it| it.parse().ok())
}

/// Makes the kernel keep `floor_bytes` free for packets, and logs it if that is a change.
pub fn raise_reserve(floor_bytes: u64) -> io::Result<()> {
    let text = fs::read_to_string(MIN_FREE_KBYTES)?;
    let old_bytes = text.trim().parse::<u64>().map_err(io::Error::other)? << 10;
    if old_bytes < floor_bytes {
        let (old, new) = (old_bytes >> 10, floor_bytes >> 10);
        fs::write(MIN_FREE_KBYTES, new.to_string())?;
        log::info!(
            "raised vm.min_free_kbytes from {old} to {new}, so that the kernel can still make \
             packets when memory runs out"
        );
    }
    Ok(())
}
