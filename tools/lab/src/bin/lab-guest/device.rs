//! Writes and verifies stamped test pages on a block device, with direct I/O.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::thread;

use anyhow::{Context, Result, anyhow};
use memmap2::MmapMut;
use rustix::fs::{Mode, OFlags};
use rustix::thread::{CpuSet, sched_setaffinity};
use swapmeet_lab::PAGE;
use swapmeet_lab::stamp::stamped;

const RACE_REQUEST_PAGES: u16 = 8;

#[derive(clap::Args)]
pub(crate) struct Transfer {
    device: PathBuf,
    #[arg(value_parser = crate::parse_pages)]
    pages: Range<u64>,
    /// 0 stands for zeros
    version: u64,
    /// Pages in each request
    #[arg(long, default_value_t = 32)]
    request_pages: u16,
}

impl Transfer {
    pub(crate) fn write(&self) -> Result<()> {
        let mut device = Device::open(&self.device, self.request_pages)?;
        requests(&self.pages, self.request_pages)
            .try_for_each(|pages| device.write(pages, self.version))
    }

    pub(crate) fn verify(&self) -> Result<()> {
        let mut device = Device::open(&self.device, self.request_pages)?;
        requests(&self.pages, self.request_pages)
            .try_for_each(|pages| device.verify(pages, self.version))
    }
}

/// Writes `pages` from two CPUs at once, with versions 1 and 2. Each page is raced for only once,
/// so that no later write can hide copies that the race has left different.
pub(crate) fn race(path: &Path, pages: &Range<u64>) -> Result<()> {
    let start = Barrier::new(2);
    let racer = |cpu: usize, mut device: Device| {
        let mut cpus = CpuSet::new();
        cpus.set(cpu);
        let mut outcome = sched_setaffinity(None, &cpus).context("the race needs two CPUs");
        // A thread that has failed still waits at the barrier, or the other would wait for ever.
        for request in requests(pages, RACE_REQUEST_PAGES) {
            start.wait();
            outcome = outcome.and_then(|()| device.write(request, cpu as u64 + 1));
        }
        outcome
    };
    let first = Device::open(path, RACE_REQUEST_PAGES)?;
    let second = Device::open(path, RACE_REQUEST_PAGES)?;
    thread::scope(|scope| {
        let other = scope.spawn(|| racer(1, second));
        racer(0, first).and(other.join().map_err(|_| anyhow!("a racer panicked"))?)
    })
}

fn requests(pages: &Range<u64>, request_pages: u16) -> impl Iterator<Item = Range<u64>> {
    let starts = pages.clone().step_by(request_pages.into());
    starts.map(move |start| start..pages.end.min(start + u64::from(request_pages)))
}

struct Device {
    file: File,
    /// The I/O buffer. It is a memory mapping because direct I/O needs an aligned buffer.
    buffer: MmapMut,
}

impl Device {
    fn open(path: &Path, request_pages: u16) -> Result<Self> {
        let file = rustix::fs::open(path, OFlags::RDWR | OFlags::DIRECT, Mode::empty())
            .with_context(|| format!("cannot open {}", path.display()))?;
        let buffer = MmapMut::map_anon(usize::from(request_pages) * PAGE)?;
        Ok(Self { file: file.into(), buffer })
    }

    fn write(&mut self, pages: Range<u64>, version: u64) -> Result<()> {
        let buffer = &mut self.buffer[..pages.clone().count() * PAGE];
        stamped(buffer, pages.clone(), version).for_each(|(stamp, bytes)| stamp.write(bytes));
        self.file
            .write_all_at(buffer, pages.start * PAGE as u64)
            .with_context(|| format!("cannot write pages {pages:?}"))
    }

    fn verify(&mut self, pages: Range<u64>, version: u64) -> Result<()> {
        let buffer = &mut self.buffer[..pages.clone().count() * PAGE];
        // Poison the buffer, so that a read which leaves it untouched cannot pass for zeros.
        buffer.fill(0xa5);
        self.file
            .read_exact_at(buffer, pages.start * PAGE as u64)
            .with_context(|| format!("cannot read pages {pages:?}"))?;
        stamped(buffer, pages, version).try_for_each(|(stamp, bytes)| stamp.verify(bytes))
    }
}
