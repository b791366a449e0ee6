//! How short of memory this host is, or this process's cgroup if that has a limit.
//!
//! A figure that cannot be read is an error, never zero: a zero here would evict every borrower.
//! The files stay open, so that they can be read when the process has no descriptor to spare.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use swapmeet_host::memory;

/// Reads the kernel's figures.
pub(crate) struct Gauge {
    meminfo: Source,
    vmstat: Source,
    /// A kernel without pressure accounting has none, and reports no stall.
    pressure: Option<Source>,
    zfs: Option<Source>,
    /// Those of its own and its ancestors that have a limit, the nearest first.
    cgroups: Vec<Cgroup>,
}

/// A file that the kernel fills anew for each read.
struct Source {
    path: PathBuf,
    file: File,
}

struct Cgroup {
    limits: Vec<Source>,
    usage: Source,
    stat: Source,
    caches: [&'static str; 2],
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
    pub(crate) fn new() -> io::Result<Self> {
        // A kernel without cgroups has no such file.
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let (ram_bytes, mut cgroups) = (memory::total_bytes()?, Vec::new());
        for (marker, files) in [(":memory:/", &VERSION_1), ("0::/", &VERSION_2)] {
            let own = memberships.lines().filter_map(|line| Some(line.split_once(marker)?.1));
            let dirs = own
                .flat_map(|own| Path::new(own).ancestors())
                .map(|it| Path::new(files.mount).join(it));
            // One without the memory controller lacks the files.
            for cgroup in dirs.filter_map(|dir| Cgroup::open(&dir, files).ok()) {
                if cgroup.limit()?.is_some_and(|limit| limit < ram_bytes) {
                    cgroups.push(cgroup);
                }
            }
        }
        Ok(Self {
            meminfo: Source::open("/proc/meminfo")?,
            vmstat: Source::open("/proc/vmstat")?,
            // Where it is built in and turned off, the file opens and cannot be read.
            pressure: Source::open("/proc/pressure/memory").ok().filter(|it| it.read().is_ok()),
            zfs: Source::open("/proc/spl/kstat/zfs/arcstats").ok(),
            cgroups,
        })
    }

    /// The least of each figure that the host and the cgroups have.
    pub(crate) fn room(&self) -> io::Result<Room> {
        let [total_bytes, free_bytes, available_bytes] =
            self.meminfo.figures(["MemTotal:", "MemFree:", "MemAvailable:"])?.map(|kib| kib << 10);
        let zfs_bytes = self.zfs.as_ref().map_or(Ok(0), shrinkable)?;
        let mut room =
            Room { total_bytes, free_bytes, available_bytes: available_bytes + zfs_bytes };
        for cgroup in &self.cgroups {
            let Some(other) = cgroup.room()? else { continue };
            room = Room {
                total_bytes: room.total_bytes.min(other.total_bytes),
                free_bytes: room.free_bytes.min(other.free_bytes),
                available_bytes: room.available_bytes.min(other.available_bytes),
            };
        }
        Ok(room)
    }

    /// The host's.
    pub(crate) fn counters(&self) -> io::Result<Counters> {
        // Older kernels, and those without swap, do not count these at all.
        let events = self.vmstat.read()?;
        let refaults = ["workingset_refault_file", "pswpin"].map(|it| memory::figure(&events, it));
        let micros = self.pressure.as_ref().map_or(Ok(0), |source| {
            let total = |word: &str| word.strip_prefix("total=")?.parse().ok();
            source.read()?.split_whitespace().find_map(total).ok_or_else(|| source.lacks("total"))
        })?;
        Ok(Counters {
            refaults: refaults.into_iter().flatten().sum(),
            stalled: Duration::from_micros(micros),
        })
    }
}

impl Cgroup {
    fn open(dir: &Path, files: &Files) -> io::Result<Self> {
        let open = |name| Source::open(dir.join(name));
        Ok(Self {
            limits: files.limits.iter().copied().map(open).collect::<io::Result<_>>()?,
            usage: open(files.usage)?,
            stat: open("memory.stat")?,
            caches: files.caches,
        })
    }

    /// `None` if each of its limits is `max`.
    fn limit(&self) -> io::Result<Option<u64>> {
        let limits = self.limits.iter().map(Source::read).collect::<io::Result<Vec<_>>>()?;
        Ok(limits.iter().filter_map(|text| text.trim().parse().ok()).min())
    }

    fn room(&self) -> io::Result<Option<Room>> {
        let Some(total_bytes) = self.limit()? else { return Ok(None) };
        let used_bytes =
            self.usage.read()?.trim().parse().map_err(|_| self.usage.lacks("number"))?;
        let free_bytes = total_bytes.saturating_sub(used_bytes);
        let cached_bytes: u64 = self.stat.figures(self.caches)?.iter().sum();
        Ok(Some(Room { total_bytes, free_bytes, available_bytes: free_bytes + cached_bytes }))
    }
}

impl Source {
    fn open(path: impl Into<PathBuf>) -> io::Result<Self> {
        let path = path.into();
        Ok(Self { file: File::open(&path).map_err(|error| blame(&path, &error))?, path })
    }

    fn read(&self) -> io::Result<String> {
        let text = (&self.file).rewind().and_then(|()| io::read_to_string(&self.file));
        text.map_err(|error| blame(&self.path, &error))
    }

    fn figures<const N: usize>(&self, names: [&str; N]) -> io::Result<[u64; N]> {
        let (text, mut figures) = (self.read()?, [0; N]);
        for (figure, name) in figures.iter_mut().zip(names) {
            *figure = memory::figure(&text, name).ok_or_else(|| self.lacks(name))?;
        }
        Ok(figures)
    }

    fn lacks(&self, name: &str) -> io::Error {
        io::Error::other(format!("{} has no {name}", self.path.display()))
    }
}

fn blame(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}

/// ZFS gives its cache back under pressure, but the kernel does not count it as available.
fn shrinkable(statistics: &Source) -> io::Result<u64> {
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
        let room = cgroup.room().unwrap().unwrap();
        assert_eq!([room.total_bytes, room.free_bytes, room.available_bytes], [1000, 100, 350]);
        assert!(Cgroup::open(dir.path(), &VERSION_1).is_err());

        fs::write(dir.path().join("memory.stat"), "anon 600\n").unwrap();
        assert!(cgroup.room().unwrap_err().to_string().ends_with("has no active_file"));
    }

    #[test]
    fn the_cache_of_zfs_counts_down_to_its_minimum() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "name type data\nc_min 4 100\nhdr_size 4 7\nsize 4 900\n").unwrap();
        assert_eq!(shrinkable(&Source::open(file.path()).unwrap()).unwrap(), 800);
    }
}
