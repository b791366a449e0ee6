//! Measures how short of memory this host is, or this process's cgroup if that has a limit.
//!
//! A figure that cannot be read is an error, never zero: a zero here would evict every borrower.
//! The files stay open, so that they can be read when the process has no descriptor to spare.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use swapmeet_allocator::HostMemory;

use crate::memory;

/// Reads the kernel's memory statistics for the host and for this process's cgroups.
pub struct MemoryMonitor {
    meminfo: StatFile,
    vmstat: StatFile,
    /// `/proc/pressure/memory`. `None` on a kernel without PSI, where the stall counts as zero.
    pressure: Option<StatFile>,
    /// The statistics of ZFS's cache (the ARC), if ZFS is loaded.
    zfs: Option<StatFile>,
    /// This process's cgroup and its ancestors, the nearest first, if their limit is below the
    /// host's RAM.
    cgroups: Vec<Cgroup>,
}

/// An open file in `/proc` or `/sys`, which the kernel regenerates for each read.
struct StatFile {
    path: PathBuf,
    file: File,
}

struct Cgroup {
    limits: Vec<StatFile>,
    usage: StatFile,
    stat: StatFile,
    /// The keys in `memory.stat` that count reclaimable page cache.
    caches: [&'static str; 2],
}

/// The memory of a host or of a cgroup at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryStats {
    /// The host's RAM, or the cgroup's limit.
    pub total_bytes: u64,
    /// The memory that nothing uses.
    pub free_bytes: u64,
    /// The free memory plus the caches that the kernel could drop.
    pub available_bytes: u64,
}

/// The file names and keys that one version of cgroups uses for memory.
struct CgroupFiles {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    caches: [&'static str; 2],
}

const VERSION_1: CgroupFiles = CgroupFiles {
    mount: "/sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    caches: ["total_active_file", "total_inactive_file"],
};
const VERSION_2: CgroupFiles = CgroupFiles {
    mount: "/sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    caches: ["active_file", "inactive_file"],
};

impl MemoryMonitor {
    /// Opens the memory statistics of the host, and of each cgroup that limits this process's
    /// memory now.
    pub fn new() -> io::Result<Self> {
        // A kernel without cgroups has no such file.
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let (ram_bytes, mut cgroups) = (memory::total_bytes()?, Vec::new());
        for (marker, files) in [(":memory:/", &VERSION_1), ("0::/", &VERSION_2)] {
            let own = memberships.lines().filter_map(|line| Some(line.split_once(marker)?.1));
            let dirs = own
                .flat_map(|own| Path::new(own).ancestors())
                .map(|it| Path::new(files.mount).join(it));
            // Skip a cgroup without the memory controller, which lacks these files.
            for cgroup in dirs.filter_map(|dir| Cgroup::open(&dir, files).ok()) {
                if cgroup.limit()?.is_some_and(|limit| limit < ram_bytes) {
                    cgroups.push(cgroup);
                }
            }
        }
        Ok(Self { cgroups, ..Self::of_host()? })
    }

    /// Opens the memory statistics of the host alone.
    pub fn of_host() -> io::Result<Self> {
        Ok(Self {
            meminfo: StatFile::open("/proc/meminfo")?,
            vmstat: StatFile::open("/proc/vmstat")?,
            // If PSI is built in but turned off, the file opens but cannot be read.
            pressure: StatFile::open("/proc/pressure/memory").ok().filter(|it| it.read().is_ok()),
            zfs: StatFile::open("/proc/spl/kstat/zfs/arcstats").ok(),
            cgroups: Vec::new(),
        })
    }

    /// Reads the current memory figures. Each is the minimum over the host and the cgroups.
    pub fn stats(&self) -> io::Result<MemoryStats> {
        let [total_bytes, free_bytes, available_bytes] =
            self.meminfo.figures(["MemTotal:", "MemFree:", "MemAvailable:"])?.map(|kib| kib << 10);
        let zfs_bytes = self.zfs.as_ref().map_or(Ok(0), shrinkable)?;
        let mut stats =
            MemoryStats { total_bytes, free_bytes, available_bytes: available_bytes + zfs_bytes };
        for cgroup in &self.cgroups {
            let Some(other) = cgroup.stats()? else { continue };
            stats = MemoryStats {
                total_bytes: stats.total_bytes.min(other.total_bytes),
                free_bytes: stats.free_bytes.min(other.free_bytes),
                available_bytes: stats.available_bytes.min(other.available_bytes),
            };
        }
        Ok(stats)
    }

    /// Reads [`Self::stats`], and the counters of the whole host, even if this process is in a
    /// limited cgroup.
    pub fn read(&self) -> io::Result<HostMemory> {
        let MemoryStats { total_bytes, free_bytes, available_bytes } = self.stats()?;
        // A missing counter is taken as zero: older kernels, and those without swap, lack them.
        let events = self.vmstat.read()?;
        let count = |name| memory::figure(&events, name).unwrap_or(0);
        let stalled = self.pressure.as_ref().map_or(Ok(Duration::ZERO), |source| {
            total_stall(&source.read()?).ok_or_else(|| source.missing("total"))
        })?;
        Ok(HostMemory {
            total_bytes,
            free_bytes,
            available_bytes,
            file_refaults: count("workingset_refault_file"),
            swap_ins: count("pswpin") + count("zswpin"),
            reclaimed_for_host: count("pgsteal_kswapd") + count("pgsteal_direct"),
            reclaimed_from_files: count("pgsteal_file"),
            reclaimed_to_swap: count("pgsteal_anon"),
            stalled,
        })
    }
}

/// The time for which at least one task has waited, from the text of a PSI file.
pub fn total_stall(text: &str) -> Option<Duration> {
    let total = |word: &str| word.strip_prefix("total=")?.parse().ok();
    text.split_whitespace().find_map(total).map(Duration::from_micros)
}

impl Cgroup {
    fn open(dir: &Path, files: &CgroupFiles) -> io::Result<Self> {
        let open = |name| StatFile::open(dir.join(name));
        Ok(Self {
            limits: files.limits.iter().copied().map(open).collect::<io::Result<_>>()?,
            usage: open(files.usage)?,
            stat: open("memory.stat")?,
            caches: files.caches,
        })
    }

    /// The cgroup's lowest memory limit. `None` if each of its limits is `max`.
    fn limit(&self) -> io::Result<Option<u64>> {
        let limits = self.limits.iter().map(StatFile::read).collect::<io::Result<Vec<_>>>()?;
        Ok(limits.iter().filter_map(|text| text.trim().parse().ok()).min())
    }

    fn stats(&self) -> io::Result<Option<MemoryStats>> {
        let Some(total_bytes) = self.limit()? else { return Ok(None) };
        let used_bytes =
            self.usage.read()?.trim().parse().map_err(|_| self.usage.missing("number"))?;
        let free_bytes = total_bytes.saturating_sub(used_bytes);
        let cached_bytes: u64 = self.stat.figures(self.caches)?.iter().sum();
        Ok(Some(MemoryStats {
            total_bytes,
            free_bytes,
            available_bytes: free_bytes + cached_bytes,
        }))
    }
}

impl StatFile {
    fn open(path: impl Into<PathBuf>) -> io::Result<Self> {
        let path = path.into();
        Ok(Self { file: File::open(&path).map_err(|error| read_error(&path, &error))?, path })
    }

    fn read(&self) -> io::Result<String> {
        let text = (&self.file).rewind().and_then(|()| io::read_to_string(&self.file));
        text.map_err(|error| read_error(&self.path, &error))
    }

    fn figures<const N: usize>(&self, names: [&str; N]) -> io::Result<[u64; N]> {
        let (text, mut figures) = (self.read()?, [0; N]);
        for (figure, name) in figures.iter_mut().zip(names) {
            *figure = memory::figure(&text, name).ok_or_else(|| self.missing(name))?;
        }
        Ok(figures)
    }

    fn missing(&self, name: &str) -> io::Error {
        io::Error::other(format!("{} has no {name}", self.path.display()))
    }
}

fn read_error(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}

/// The bytes that ZFS's cache could give back. ZFS shrinks its cache under pressure, but the kernel
/// does not count that memory as available.
fn shrinkable(statistics: &StatFile) -> io::Result<u64> {
    let [size, least] = statistics.figures(["size", "c_min"])?;
    Ok(size.saturating_sub(least))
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
        let cgroup = Cgroup::open(dir.path(), &VERSION_2).unwrap();
        let stats = cgroup.stats().unwrap().unwrap();
        assert_eq!([stats.total_bytes, stats.free_bytes, stats.available_bytes], [1000, 100, 350]);
        assert!(Cgroup::open(dir.path(), &VERSION_1).is_err());

        fs::write(dir.path().join("memory.stat"), "anon 600\n").unwrap();
        assert!(cgroup.stats().unwrap_err().to_string().ends_with("has no active_file"));
    }

    #[test]
    fn the_cache_of_zfs_counts_down_to_its_minimum() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "name type data\nc_min 4 100\nhdr_size 4 7\nsize 4 900\n").unwrap();
        assert_eq!(shrinkable(&StatFile::open(file.path()).unwrap()).unwrap(), 800);
    }
}
