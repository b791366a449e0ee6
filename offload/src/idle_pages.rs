//! Finds out which pages of some processes are idle.
//!
//! The CPU sets a page's accessed bit when the page is touched. `clear_refs` clears those bits, and
//! `smaps` counts those that are set again. The kernel's reclaim spares a page whose bit is set, so
//! it takes the pages that count as idle here first.
//!
//! That holds only for pages that are old on the kernel's LRU lists. To reclaim from its youngest
//! generation, the multi-generational LRU ages twice in a row, which forgets the bits, and then
//! takes pages in the order of their allocation. So the pages are made old when their bits are
//! cleared.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::ops::Range;

use anyhow::Context;
use swapmeet_host::OtherProcess;

/// What writing to `clear_refs` clears: the accessed bits of all pages.
const ALL_ACCESSED_BITS: &str = "1";

/// The pages of some processes, in KiB. A page that several have counts once in `*_resident`, and
/// in `*_accessed` once for each that has touched it. So the difference is never too large.
#[derive(Debug, Default, PartialEq)]
struct Tally {
    private_resident: u64,
    private_accessed: u64,
    shared_resident: u64,
    shared_accessed: u64,
}

/// One mapping in `smaps` whose pages may be swapped out. The figures are in KiB.
#[derive(Default)]
struct Mapping {
    addresses: Range<usize>,
    is_shared: bool,
    rss: u64,
    pss: u64,
    referenced: u64,
    anonymous: u64,
}

pub(crate) fn clear_accessed_bits(pids: &[u32]) -> anyhow::Result<()> {
    let clear = |pid: u32| {
        let process = OtherProcess::open(pid)?;
        let deactivate = |mapping: Mapping| match process.deactivate(mapping.addresses) {
            // The mapping has been removed or locked since it was listed.
            Err(it) if matches!(it.kind(), ErrorKind::OutOfMemory | ErrorKind::InvalidInput) => {
                Ok(())
            }
            outcome => outcome,
        };
        // A shared mapping may be of a file, whose page cache should keep its place.
        let mappings = read_mappings(open_smaps(pid)?)?;
        mappings.into_iter().filter(|it| !it.is_shared).try_for_each(deactivate)?;
        fs::write(format!("/proc/{pid}/clear_refs"), ALL_ACCESSED_BITS)
    };
    pids.iter().try_for_each(|&pid| unless_exited(clear(pid), pid))
}

/// The bytes that could be swapped out, and that none of `pids` has touched since their accessed
/// bits were cleared. `shared_bytes` is how much shared memory their cgroup has: any more in shared
/// mappings is page cache.
pub(crate) fn count_idle_bytes(pids: &[u32], shared_bytes: u64) -> anyhow::Result<u64> {
    let mut tally = Tally::default();
    for &pid in pids {
        let mappings = open_smaps(pid).and_then(read_mappings);
        unless_exited(mappings.map(|all| all.iter().for_each(|it| tally.add(it))), pid)?;
    }
    Ok(tally.idle_bytes(shared_bytes))
}

fn open_smaps(pid: u32) -> io::Result<impl BufRead> {
    File::open(format!("/proc/{pid}/smaps")).map(BufReader::new)
}

fn unless_exited(outcome: io::Result<()>, pid: u32) -> anyhow::Result<()> {
    match outcome {
        Err(it) if it.kind() == ErrorKind::NotFound || it.raw_os_error() == Some(libc::ESRCH) => {
            Ok(())
        }
        outcome => outcome.with_context(|| {
            format!(
                "run as root, with CAP_DAC_OVERRIDE, CAP_SYS_NICE and CAP_SYS_PTRACE, to scan the \
                 pages of process {pid}"
            )
        }),
    }
}

/// The mappings in `smaps` that are shared or wholly anonymous, and not locked. Any other is of a
/// file, and `smaps` does not say which of its accessed pages are private copies.
fn read_mappings(smaps: impl BufRead) -> io::Result<Vec<Mapping>> {
    let (mut mappings, mut mapping) = (Vec::new(), Mapping::default());
    for line in smaps.split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split_whitespace();
        let figure = match words.next().unwrap_or_default() {
            "Rss:" => &mut mapping.rss,
            "Pss:" => &mut mapping.pss,
            "Referenced:" => &mut mapping.referenced,
            "Anonymous:" => &mut mapping.anonymous,
            // This is each mapping's last line.
            "VmFlags:" => {
                let (flags, whole) = (Vec::from_iter(words), std::mem::take(&mut mapping));
                let is_shared = flags.contains(&"sh");
                if whole.rss > 0
                    && (is_shared || whole.anonymous == whole.rss)
                    && !flags.contains(&"lo")
                {
                    mappings.push(Mapping { is_shared, ..whole });
                }
                continue;
            }
            first => {
                let address = |text| usize::from_str_radix(text, 16).map_err(io::Error::other);
                if let Some((start, end)) = first.split_once('-') {
                    mapping.addresses = address(start)?..address(end)?;
                }
                continue;
            }
        };
        *figure = words.next().unwrap_or_default().parse().map_err(io::Error::other)?;
    }
    Ok(mappings)
}

impl Tally {
    fn add(&mut self, &Mapping { is_shared, pss, referenced, .. }: &Mapping) {
        if is_shared {
            self.shared_resident += pss;
            self.shared_accessed += referenced;
        } else {
            self.private_resident += pss;
            self.private_accessed += referenced;
        }
    }

    fn idle_bytes(&self, shared_bytes: u64) -> u64 {
        let shared_kib = self.shared_resident.min(shared_bytes >> 10);
        let private_kib = self.private_resident.saturating_sub(self.private_accessed);
        (private_kib + shared_kib.saturating_sub(self.shared_accessed)) << 10
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_that_can_be_swapped_and_that_nobody_has_touched_are_idle() {
        let mapping = |[rss, pss, referenced, anonymous]: [u64; 4], flags| {
            let heading = b"7f00-7fff rw-p 00000000 00:00 0 /a Rss: \xff\n".to_vec();
            let figures = format!(
                "Rss: {rss} kB\nPss: {pss} kB\nPss_Dirty: 7 kB\nReferenced: {referenced} kB\n\
                 Anonymous: {anonymous} kB\nVmFlags: rd wr {flags}\n"
            );
            [heading, figures.into_bytes()].concat()
        };
        let idle_kib = |mappings: &[Vec<u8>], shared_kib: u64| {
            let mut tally = Tally::default();
            read_mappings(&mappings.concat()[..]).unwrap().iter().for_each(|it| tally.add(it));
            tally.idle_bytes(shared_kib << 10) >> 10
        };
        assert_eq!(idle_kib(&[mapping([100, 100, 30, 100], "")], 0), 70);
        assert_eq!(idle_kib(&[mapping([100, 100, 30, 100], "lo")], 0), 0);
        assert_eq!(idle_kib(&[mapping([100, 100, 30, 8], "")], 0), 0, "it is a file");
        let forked = [mapping([100, 50, 0, 100], ""), mapping([100, 50, 80, 100], "")];
        assert_eq!(idle_kib(&forked, 0), 20);
        let shared = [mapping([100, 100, 30, 0], "sh")];
        assert_eq!([idle_kib(&shared, 500), idle_kib(&shared, 0)], [70, 0]);
    }
}
