//! A timed load of random direct I/O, whose writes carry the pages of a real heap. Like fio with
//! `libaio` and its default batching, it submits and reaps one request at a time. fio itself cannot
//! write such pages, and takes seconds to start under emulation.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use rustix::fs::{Mode, OFlags};
use swapmeet_lab::{MIB, PAGE};

use crate::heap::Heap;
use crate::latency::median_and_p99_us;
use crate::sys::{Aio, Direction};

#[derive(clap::Args)]
pub(crate) struct Options {
    device: PathBuf,
    /// The file whose pages are written, over and over
    heap: PathBuf,
    /// How much of the device to use
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    span_mib: u32,
    /// Where on the device that starts
    #[arg(long, default_value_t = 0)]
    start_mib: u32,
    /// Read, and do not write
    #[arg(long)]
    read: bool,
    /// Go through the span in order, and not at random
    #[arg(long)]
    sequential: bool,
    /// The least time for which the clock runs
    #[arg(long, default_value_t = 0)]
    seconds: u64,
    /// The least that is transferred while the clock runs
    #[arg(long, default_value_t = 0)]
    mib: u32,
    /// How much to transfer before the clock starts
    #[arg(long, default_value_t = 0)]
    warm_up_mib: u32,
    /// Pages in each request
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    request_pages: u16,
    /// Requests in flight
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    depth: u8,
}

struct Load<'a> {
    options: &'a Options,
    aio: Aio,
    request_bytes: usize,
    /// How many requests' worth the buffer holds.
    buffers: usize,
    submitted: usize,
    /// When each request in flight was submitted, by its tag.
    starts: Vec<Instant>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut load = Load::new(options)?;
    let [untimed, least] = [options.warm_up_mib, options.mib].map(|mib| load.requests_in(mib));
    let (depth, mut times) = (usize::from(options.depth), Vec::new());

    let (mut start, mut cpu_before) = (Instant::now(), cpu_line()?);
    (0..depth).try_for_each(|tag| load.submit(tag))?;
    for _ in 0..untimed {
        let (tag, _) = load.complete()?;
        load.submit(tag)?;
    }
    if untimed > 0 {
        (start, cpu_before) = (Instant::now(), cpu_line()?);
    }
    while untimed + times.len() < load.submitted {
        let (tag, time) = load.complete()?;
        times.push(time);
        if load.submitted < untimed + least || start.elapsed().as_secs() < options.seconds {
            load.submit(tag)?;
        }
    }
    let (elapsed, cpu_after) = (start.elapsed(), cpu_line()?);

    let [median_us, p99_us] = median_and_p99_us(&mut times);
    let figures = serde_json::json!({
        "requests": times.len(),
        "untimed_requests": untimed,
        "iops": times.len() as f64 / elapsed.as_secs_f64(),
        "median_us": median_us,
        "p99_us": p99_us,
        "cpu_lines": [cpu_before, cpu_after],
    });
    println!("{figures}");
    Ok(())
}

impl<'a> Load<'a> {
    fn new(options: &'a Options) -> Result<Self> {
        let access = if options.read { OFlags::RDONLY } else { OFlags::WRONLY };
        let device = rustix::fs::open(&options.device, access | OFlags::DIRECT, Mode::empty())
            .map(File::from)
            .with_context(|| format!("cannot open {}", options.device.display()))?;
        let (depth, pages) = (usize::from(options.depth), usize::from(options.request_pages));
        let mut heap = Heap::read(&options.heap)?;
        let buffers = if options.read { depth } else { heap.pages().div_ceil(pages) };
        let aio = Aio::new(device, heap.allocate(buffers * pages)?, options.depth)?;
        let starts = vec![Instant::now(); depth];
        Ok(Self { options, aio, request_bytes: pages * PAGE, buffers, submitted: 0, starts })
    }

    fn requests_in(&self, mib: u32) -> usize {
        ((mib as usize) << 20) / self.request_bytes
    }

    fn submit(&mut self, tag: usize) -> Result<()> {
        let Options { span_mib, start_mib, read, sequential, .. } = *self.options;
        let places = self.requests_in(span_mib);
        let place = if sequential { self.submitted % places } else { fastrand::usize(..places) };
        let offset = u64::from(start_mib) * MIB + (place * self.request_bytes) as u64;
        let (direction, buffer) = match read {
            true => (Direction::Read, tag),
            false => (Direction::Write, self.submitted % self.buffers),
        };
        let bytes = buffer * self.request_bytes..(buffer + 1) * self.request_bytes;
        self.submitted += 1;
        self.starts[tag] = Instant::now();
        self.aio.submit(tag as u64, direction, bytes, offset).context("a request was refused")
    }

    /// Waits for one request to end. Returns its tag and its latency.
    fn complete(&mut self) -> Result<(usize, Duration)> {
        let (tag, bytes) = self.aio.complete().context("a request failed")?;
        ensure!(bytes == self.request_bytes as u64, "the device is smaller than the span");
        let tag = usize::try_from(tag)?;
        Ok((tag, self.starts[tag].elapsed()))
    }
}

/// The line of `/proc/stat` that has the times of all CPUs together.
fn cpu_line() -> Result<String> {
    Ok(fs::read_to_string("/proc/stat")?.lines().next().unwrap_or_default().to_owned())
}
