//! Finds out what the memory limits of cgroups mean for a `swapoff`.
//!
//! `swapoff` charges each page that it brings back to the page's own cgroup. A cgroup that is at
//! its `memory.max` must then swap another page out, however much RAM the host has free. If it
//! cannot, the kernel kills one of its processes.

use std::fs;
use std::path::Path;

/// A cgroup with less than this left of its `memory.swap.max` counts as unable to swap.
const MIN_SWAP_ROOM_BYTES: u64 = 1 << 20;

/// What would happen to the pages that a `swapoff` brings back. A later variant is worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outlook {
    /// No cgroup would reach its limit.
    StayInRam,
    /// Some cgroup may reach its limit, and would then need room in other swap.
    NeedSwap,
    /// Some cgroup may reach its limit, and could then not swap.
    RiskOomKill,
}

/// The outlook for bringing back `bytes` of swap, which may belong to any of this host's cgroups.
pub(crate) fn outlook(bytes: u64) -> Outlook {
    // With a swappiness of 0, a cgroup at its limit never swaps.
    let can_swap = number(Path::new("/proc/sys/vm/swappiness")) != Some(0);
    outlook_in(Path::new("/sys/fs/cgroup"), bytes, false, can_swap)
}

/// The worst outlook in `cgroup` and below. The two flags say what its ancestors' limits imply.
fn outlook_in(cgroup: &Path, bytes: u64, is_limited: bool, can_swap: bool) -> Outlook {
    let figure = |name| number(&cgroup.join(name));
    let swapped = figure("memory.swap.current");
    if swapped == Some(0) {
        return Outlook::StayInRam;
    }
    let swapped = swapped.unwrap_or(0);
    let needed = figure("memory.current").unwrap_or(0) + swapped.min(bytes);
    let is_limited = is_limited || figure("memory.max").is_some_and(|max| needed > max);
    let can_swap = can_swap
        && figure("memory.swap.max").is_none_or(|max| swapped + MIN_SWAP_ROOM_BYTES <= max);
    let own = match (is_limited, can_swap) {
        (false, _) => Outlook::StayInRam,
        (true, true) => Outlook::NeedSwap,
        (true, false) => Outlook::RiskOomKill,
    };
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|child| outlook_in(&child.path(), bytes, is_limited, can_swap))
        .fold(own, Outlook::max)
}

/// The number in `file`. `None` if the file is missing, or says `max`.
fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_counts_if_the_pages_could_reach_it_and_binds_the_cgroups_below() {
        let root = tempfile::tempdir().unwrap();
        let set = |file: &str, mib: u64| {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{}\n", mib << 20)).unwrap();
        };
        let outlook = |mib: u64| outlook_in(root.path(), mib << 20, false, true);
        set("a/memory.current", 10);
        set("a/memory.swap.current", 30);
        set("a/b/memory.swap.current", 30);
        assert_eq!(outlook(100), Outlook::StayInRam);
        set("a/memory.max", 40);
        assert_eq!(outlook(100), Outlook::StayInRam);
        set("a/memory.max", 20);
        assert_eq!([outlook(10), outlook(11)], [Outlook::StayInRam, Outlook::NeedSwap]);
        set("a/b/memory.swap.max", 30);
        assert_eq!([outlook(10), outlook(11)], [Outlook::StayInRam, Outlook::RiskOomKill]);
        set("a/b/memory.swap.current", 0);
        assert_eq!(outlook(11), Outlook::NeedSwap);
    }
}
