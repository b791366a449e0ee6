//! Reads a cgroup's figures, and reclaims from it.
//!
//! A figure that cannot be read is an error, never zero: a stall that reads as zero would let
//! offloading go on.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use swapmeet_host::{memory, pressure};

use crate::name::{NotRunning, ROOT};

/// The options for `memory.reclaim` that spare the page cache, the best first. Linux takes the
/// first from 6.16 and the second from 6.11. The page cache counts as available RAM anyway, so
/// dropping it would gain nothing.
const RECLAIM_OPTIONS: [&str; 3] = [" swappiness=max", " swappiness=200", ""];

/// One cgroup. A unit that restarts gets another at the same path.
pub(crate) struct Cgroup {
    dir: PathBuf,
    inode: u64,
}

/// A cgroup's figures at one moment, with those of the cgroups below it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Figures {
    /// All its RAM, page cache included.
    pub(crate) resident_bytes: u64,
    pub(crate) anonymous_bytes: u64,
    /// Its shared memory and files in a tmpfs.
    pub(crate) shared_bytes: u64,
    /// What has a slot in swap.
    pub(crate) swapped_bytes: u64,
    /// What is in swap, and neither in the swap cache nor in zswap.
    pub(crate) offloaded_bytes: u64,
    pub(crate) major_faults: u64,
    /// The total stall that PSI reports.
    pub(crate) stalled: Duration,
}

/// Fails unless the kernel has what offloading needs: cgroup v2, its memory controller, and PSI.
pub fn check_kernel() -> anyhow::Result<()> {
    check_kernel_in(Path::new(ROOT), Path::new("/proc/pressure/memory"))
}

fn check_kernel_in(root: &Path, psi: &Path) -> anyhow::Result<()> {
    let Ok(controllers) = fs::read_to_string(root.join("cgroup.controllers")) else {
        bail!(
            "offloading needs cgroup v2 at {ROOT}, and this host has v1 or none there. Boot with \
             systemd.unified_cgroup_hierarchy=1"
        );
    };
    ensure!(
        controllers.split_whitespace().any(|it| it == "memory"),
        "offloading needs the memory controller of cgroup v2, which is turned off. Boot with \
         cgroup_enable=memory, and without cgroup_disable=memory"
    );
    ensure!(
        fs::read_to_string(psi).is_ok(),
        "offloading needs the kernel's pressure stall information (PSI), which is turned off. Boot \
         with psi=1"
    );
    Ok(())
}

impl Cgroup {
    /// Fails unless this process can watch the cgroup at `dir` and reclaim from it.
    pub(crate) fn open(dir: PathBuf) -> anyhow::Result<Self> {
        let cgroup = Self { inode: fs::metadata(&dir).or(Err(NotRunning))?.ino(), dir };
        let checked = cgroup.check_files();
        cgroup.unless_removed(checked).map(|()| cgroup)
    }

    fn check_files(&self) -> anyhow::Result<()> {
        let has = |file| self.dir.join(file).exists();
        ensure!(
            has("memory.current"),
            "it has no memory controller. Give its unit MemoryAccounting=yes, or write +memory to \
             {:?}",
            self.dir.with_file_name("cgroup.subtree_control")
        );
        ensure!(has("memory.reclaim"), "it has no memory.reclaim. Boot Linux 5.19 or later");
        ensure!(
            has("memory.swap.current"),
            "the kernel counts no swap for it. Boot with swapaccount=1"
        );
        ensure!(
            has("memory.pressure"),
            "it has no pressure stall information (PSI). Write 1 to {:?}",
            self.dir.join("cgroup.pressure")
        );
        self.open_reclaim().map(drop).context("use sudo, because memory.reclaim cannot be written")
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn figures(&self) -> anyhow::Result<Figures> {
        self.unless_removed(self.read_figures())
    }

    fn read_figures(&self) -> anyhow::Result<Figures> {
        let stat = read(&self.dir, "memory.stat")?;
        let figure = |name| memory::figure(&stat, name);
        let needed = |name| figure(name).with_context(|| format!("memory.stat has no {name}"));
        // A kernel without zswap has no such figure.
        let still_in_ram = needed("swapcached")? + figure("zswapped").unwrap_or(0);
        let stalled = pressure::total_stall(&read(&self.dir, "memory.pressure")?);
        let swapped_bytes = number(&self.dir, "memory.swap.current")?;
        Ok(Figures {
            swapped_bytes,
            resident_bytes: number(&self.dir, "memory.current")?,
            anonymous_bytes: needed("anon")?,
            shared_bytes: needed("shmem")?,
            offloaded_bytes: swapped_bytes.saturating_sub(still_in_ram),
            major_faults: needed("pgmajfault")?,
            stalled: stalled.context("memory.pressure has no total")?,
        })
    }

    /// How much more the cgroup's own settings let it swap out, with the setting that is the limit.
    /// The kernel would drop page cache instead of exceeding a `memory.swap.max`, and ignores the
    /// protection of the very cgroup that it is asked to reclaim from.
    pub(crate) fn allowance(&self) -> anyhow::Result<(u64, &'static str)> {
        let mut limits = Vec::new();
        let resident_bytes = number(&self.dir, "memory.current")?;
        for protection in ["memory.min", "memory.low"] {
            if let bytes @ 1.. = number(&self.dir, protection)? {
                limits.push((resident_bytes.saturating_sub(bytes), protection));
            }
        }
        for dir in self.dir.ancestors().take_while(|it| it.join("memory.swap.max").exists()) {
            let swapped_bytes = number(dir, "memory.swap.current")?;
            // Above `memory.swap.high` the kernel throttles the cgroup.
            for limit in ["memory.swap.max", "memory.swap.high"] {
                limits.push((number(dir, limit)?.saturating_sub(swapped_bytes), limit));
            }
        }
        // A cgroup below may have no memory controller of its own, or be removed at any moment.
        for dir in &self.subtree()[1..] {
            if let (Ok(high), Ok(bytes)) =
                (number(dir, "memory.swap.high"), number(dir, "memory.swap.current"))
            {
                limits.push((high.saturating_sub(bytes), "child's memory.swap.high"));
            }
        }
        Ok(limits.into_iter().min().unwrap_or((u64::MAX, "")))
    }

    /// Has the kernel reclaim `bytes`, and waits until it has done so or has given up.
    pub(crate) fn reclaim(&self, bytes: u64) -> anyhow::Result<()> {
        let attempt = |option| {
            let request = format!("{bytes}{option}");
            self.open_reclaim().and_then(|mut file| file.write(request.as_bytes()))
        };
        let is_understood = |outcome: &io::Result<_>| {
            !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput)
        };
        self.unless_removed(match RECLAIM_OPTIONS.into_iter().map(attempt).find(is_understood) {
            Some(Ok(_)) => Ok(()),
            // The kernel has found less than it was asked for, or a signal has come.
            Some(Err(it))
                if matches!(it.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Ok(())
            }
            Some(Err(error)) => Err(error).context("cannot write memory.reclaim"),
            None => Err(anyhow::anyhow!("memory.reclaim refuses a number of bytes")),
        })
    }

    /// The processes in this cgroup and in those below it.
    pub(crate) fn processes(&self) -> anyhow::Result<Vec<u32>> {
        let mut pids = Vec::new();
        for dir in self.subtree() {
            // A cgroup below may have been removed, or be threaded. The processes of a threaded one
            // are listed further up.
            let listed = match read(&dir, "cgroup.procs") {
                Err(_) if dir != self.dir => continue,
                listed => self.unless_removed(listed)?,
            };
            pids.extend(listed.lines().filter_map(|it| it.parse::<u32>().ok()));
        }
        ensure!(
            !pids.contains(&0),
            "its processes are hidden from here. Use the host's PID namespace"
        );
        pids.sort_unstable();
        pids.dedup();
        Ok(pids)
    }

    /// This cgroup's directory, and then those of all the cgroups below it.
    fn subtree(&self) -> Vec<PathBuf> {
        let (mut dirs, mut next) = (vec![self.dir.clone()], 0);
        while let Some(dir) = dirs.get(next) {
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            let children = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
            dirs.extend(children.map(|it| it.path()));
            next += 1;
        }
        dirs
    }

    fn open_reclaim(&self) -> io::Result<File> {
        File::options().write(true).open(self.dir.join("memory.reclaim"))
    }

    /// Passes `outcome` on, unless the cgroup has been removed or replaced meanwhile.
    fn unless_removed<T>(&self, outcome: anyhow::Result<T>) -> anyhow::Result<T> {
        ensure!(fs::metadata(&self.dir).is_ok_and(|it| it.ino() == self.inode), NotRunning);
        outcome
    }
}

fn read(dir: &Path, file: &str) -> anyhow::Result<String> {
    fs::read_to_string(dir.join(file)).with_context(|| format!("cannot read {file}"))
}

fn number(dir: &Path, file: &str) -> anyhow::Result<u64> {
    match read(dir, file)?.trim() {
        "max" => Ok(u64::MAX),
        text => text.parse().with_context(|| format!("{file} has no number")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thing_that_the_kernel_lacks_is_named_with_its_remedy() {
        let root = tempfile::tempdir().unwrap();
        let psi = root.path().join("psi");
        let check = || check_kernel_in(root.path(), &psi).map_err(|it| it.to_string());
        assert!(check().unwrap_err().ends_with("unified_cgroup_hierarchy=1"));
        fs::write(root.path().join("cgroup.controllers"), "cpu io\n").unwrap();
        assert!(check().unwrap_err().ends_with("cgroup_disable=memory"));
        fs::write(root.path().join("cgroup.controllers"), "cpu memory\n").unwrap();
        assert!(check().unwrap_err().ends_with("psi=1"));
        fs::write(&psi, "").unwrap();
        assert_eq!(check(), Ok(()));
    }

    #[test]
    fn the_tightest_of_a_cgroups_own_and_inherited_settings_limits_it() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("a/b");
        fs::create_dir_all(&dir).unwrap();
        let set = |file: &str, text: &str| fs::write(dir.join(file), text).unwrap();
        for place in ["", "../"] {
            set(&format!("{place}memory.swap.current"), "30");
            set(&format!("{place}memory.swap.max"), "max");
            set(&format!("{place}memory.swap.high"), "max");
        }
        [("memory.current", "500"), ("memory.min", "0"), ("memory.low", "0")]
            .into_iter()
            .for_each(|(file, text)| set(file, text));
        let cgroup = Cgroup { inode: 0, dir: dir.clone() };
        assert!(cgroup.allowance().unwrap().0 > 1 << 60);
        set("memory.low", "400");
        assert_eq!(cgroup.allowance().unwrap(), (100, "memory.low"));
        set("../memory.swap.max", "50");
        assert_eq!(cgroup.allowance().unwrap(), (20, "memory.swap.max"));
        fs::create_dir(dir.join("c")).unwrap();
        set("c/memory.swap.current", "5");
        set("c/memory.swap.high", "15");
        assert_eq!(cgroup.allowance().unwrap(), (10, "child's memory.swap.high"));
        assert!(cgroup.figures().unwrap_err().is::<NotRunning>(), "it has another inode");
    }
}
