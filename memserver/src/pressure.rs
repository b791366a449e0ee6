//! How short of memory this host is, or this process's cgroup if that has a limit.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use swapmeet_host::memory;

const ZFS_STATISTICS: &str = "/proc/spl/kstat/zfs/arcstats";

/// Reads the kernel's figures.
pub(crate) struct Gauge {
    /// Those of its own and its ancestors that have a limit, the nearest first.
    cgroups: Vec<(PathBuf, &'static Files)>,
    has_zfs: bool,
}

/// The memory of a host or of a cgroup at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    /// All of it.
    pub(crate) total_bytes: u64,
    /// What nothing uses.
    pub(crate) free_bytes: u64,
    /// That, and the caches that could be dropped.
    pub(crate) available_bytes: u64,
}

/// What has happened since the boot.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    /// Pages of files that were read again after their eviction, and pages that were swapped in.
    pub(crate) refaults: u64,
    /// How long something has waited for memory.
    pub(crate) stalled: Duration,
}

/// The names that a version of cgroups uses.
struct Files {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    caches: [&'static str; 2],
}

const VERSION_1: Files = Files {
    mount: "/sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    caches: ["total_active_file", "total_inactive_file"],
};
const VERSION_2: Files = Files {
    mount: "/sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    caches: ["active_file", "inactive_file"],
};

impl Gauge {
    /// Finds the limits that this process is under now.
    pub(crate) fn new() -> Self {
        let (memberships, ram_bytes) = (read("/proc/self/cgroup"), memory::total_bytes().ok());
        let mut cgroups = Vec::new();
        for (marker, files) in [(":memory:/", &VERSION_1), ("0::/", &VERSION_2)] {
            let own = memberships.lines().filter_map(|line| Some(line.split_once(marker)?.1));
            let dirs = own
                .flat_map(|own| Path::new(own).ancestors())
                .map(|it| Path::new(files.mount).join(it));
            let is_limited =
                |dir: &PathBuf| files.limit(dir).is_some_and(|it| Some(it) < ram_bytes);
            cgroups.extend(dirs.filter(is_limited).map(|dir| (dir, files)));
        }
        Self { cgroups, has_zfs: Path::new(ZFS_STATISTICS).exists() }
    }

    /// The least of each figure that the host and the cgroups have.
    pub(crate) fn room(&self) -> Room {
        let figures = read("/proc/meminfo");
        let [total_bytes, free_bytes, available] =
            ["MemTotal:", "MemFree:", "MemAvailable:"].map(|it| figure(&figures, it) << 10);
        let zfs_bytes = if self.has_zfs { shrinkable(&read(ZFS_STATISTICS)) } else { 0 };
        let host = Room { total_bytes, free_bytes, available_bytes: available + zfs_bytes };
        self.cgroups.iter().filter_map(|(dir, files)| files.room(dir)).fold(host, |one, other| {
            Room {
                total_bytes: one.total_bytes.min(other.total_bytes),
                free_bytes: one.free_bytes.min(other.free_bytes),
                available_bytes: one.available_bytes.min(other.available_bytes),
            }
        })
    }

    /// The host's. A kernel without pressure accounting reports no stall.
    pub(crate) fn counters(&self) -> Counters {
        let (events, pressure) = (read("/proc/vmstat"), read("/proc/pressure/memory"));
        let micros =
            pressure.split_whitespace().find_map(|it| it.strip_prefix("total=")?.parse().ok());
        Counters {
            refaults: figure(&events, "workingset_refault_file") + figure(&events, "pswpin"),
            stalled: Duration::from_micros(micros.unwrap_or(0)),
        }
    }
}

impl Default for Gauge {
    fn default() -> Self {
        Self::new()
    }
}

impl Files {
    fn limit(&self, dir: &Path) -> Option<u64> {
        self.limits.iter().filter_map(|name| read(dir.join(name)).trim().parse().ok()).min()
    }

    fn room(&self, dir: &Path) -> Option<Room> {
        let (total_bytes, figures) = (self.limit(dir)?, read(dir.join("memory.stat")));
        let free_bytes =
            total_bytes.saturating_sub(read(dir.join(self.usage)).trim().parse().ok()?);
        let cached: u64 = self.caches.iter().map(|name| figure(&figures, name)).sum();
        Some(Room { total_bytes, free_bytes, available_bytes: free_bytes + cached })
    }
}

/// ZFS gives its cache back under pressure, but the kernel does not count it as available.
fn shrinkable(statistics: &str) -> u64 {
    figure(statistics, "size").saturating_sub(figure(statistics, "c_min"))
}

fn figure(text: &str, name: &str) -> u64 {
    memory::figure(text, name).unwrap_or(0)
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroups_caches_count_as_available_under_its_lower_limit() {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("memory.max", "max\n"),
            ("memory.high", "1000\n"),
            ("memory.current", "900\n"),
            ("memory.stat", "anon 600\ninactive_file 200\nactive_file 50\n"),
        ] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let room = VERSION_2.room(dir.path()).unwrap();
        assert_eq!([room.total_bytes, room.free_bytes, room.available_bytes], [1000, 100, 350]);
        assert!(VERSION_1.room(dir.path()).is_none());
    }

    #[test]
    fn the_cache_of_zfs_counts_down_to_its_minimum() {
        assert_eq!(shrinkable("name type data\nc_min 4 100\nhdr_size 4 7\nsize 4 900\n"), 800);
    }
}
