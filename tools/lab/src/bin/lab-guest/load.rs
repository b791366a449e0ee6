//! A timed load of direct writes whose pages come from a file. fio cannot make such a load, and the
//! speed of a volume that compresses depends on what is written to it.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use memmap2::MmapMut;
use rustix::fs::{Mode, OFlags};
use swapmeet_lab::{MIB, PAGE};

#[derive(clap::Args)]
pub(crate) struct Options {
    device: PathBuf,
    /// The pages to write. They are repeated as often as is needed
    pages: PathBuf,
    /// How much to write while the clock runs
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    mib: u32,
    /// How much to write before the clock starts
    #[arg(long, default_value_t = 0)]
    warm_up_mib: u32,
    /// Write at random places, and not from the start of the device round and round
    #[arg(long)]
    random: bool,
    /// Pages in each request
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    request_pages: u16,
    /// Requests in flight. Each has a thread
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    depth: u8,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let request_bytes = usize::from(options.request_pages) * PAGE;
    let flags = OFlags::WRONLY | OFlags::DIRECT;
    let mut device = rustix::fs::open(&options.device, flags, Mode::empty())
        .map(File::from)
        .with_context(|| format!("cannot open {}", options.device.display()))?;
    let places = device.seek(SeekFrom::End(0))? / request_bytes as u64;
    let pages = fs::read(&options.pages)
        .with_context(|| format!("cannot read {}", options.pages.display()))?;
    let contents = Vec::from_iter(pages.chunks_exact(request_bytes));
    ensure!(places > 0 && !contents.is_empty(), "the device and the file must each hold a request");

    let [untimed, timed] =
        [options.warm_up_mib, options.mib].map(|mib| u64::from(mib) * MIB / request_bytes as u64);
    let next = AtomicU64::new(0);
    let write = || -> Result<Vec<(Instant, Duration)>> {
        // The buffer is a memory mapping because direct I/O needs an aligned buffer.
        let (mut buffer, mut times) = (MmapMut::map_anon(request_bytes)?, Vec::new());
        while let number = next.fetch_add(1, Relaxed)
            && number < untimed + timed
        {
            let place = if options.random { fastrand::u64(..places) } else { number % places };
            buffer.copy_from_slice(contents[usize::try_from(number)? % contents.len()]);
            let start = Instant::now();
            device.write_all_at(&buffer, place * request_bytes as u64).context("a write failed")?;
            times.extend((number >= untimed).then(|| (start, start.elapsed())));
        }
        Ok(times)
    };
    let times = thread::scope(|scope| {
        let writers = Vec::from_iter((0..options.depth).map(|_| scope.spawn(write)));
        let times =
            writers.into_iter().map(|it| it.join().map_err(|_| anyhow!("a writer panicked"))?);
        times.collect::<Result<Vec<_>>>()
    })?;
    report(times.concat())
}

/// Prints the speed of the requests that have these start times and durations.
fn report(mut times: Vec<(Instant, Duration)>) -> Result<()> {
    let start = times.iter().map(|it| it.0).min();
    let end = times.iter().map(|it| it.0 + it.1).max();
    let (start, end) = start.zip(end).context("nothing was written")?;
    times.sort_by_key(|it| it.1);
    let percentile_us = |percent: usize| 1e6 * times[times.len() * percent / 100].1.as_secs_f64();
    let figures = serde_json::json!({
        "requests": times.len(),
        "iops": times.len() as f64 / (end - start).as_secs_f64(),
        "median_us": percentile_us(50),
        "p99_us": percentile_us(99),
    });
    println!("{figures}");
    Ok(())
}
