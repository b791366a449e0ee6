//! A service with hot pages and cold ones, for offloading. It checks every page that it touches.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::Result;
use memmap2::MmapMut;
use swapmeet_lab::stamp::{HEAP_LIKE, Stamp, stamped};
use swapmeet_lab::{MIB, PAGE};

const PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Files in this directory steer it: `double` doubles the hot pages, and `stop` ends it
    control: PathBuf,
    /// The memory that it touches several times a second
    #[arg(long, default_value_t = 0)]
    hot_mib: u64,
    /// The rest of its memory
    #[arg(long)]
    cold_mib: u64,
    /// Touch this many of the cold pages each second, in turn
    #[arg(long, default_value_t = 0)]
    cold_rate: u64,
    /// Make no page compress. Otherwise most compress as a real heap's do
    #[arg(long)]
    random: bool,
}

pub(crate) fn run(
    Options { control, hot_mib, cold_mib, cold_rate, random }: &Options,
) -> Result<()> {
    let mut memory = MmapMut::map_anon(usize::try_from((hot_mib + cold_mib) * MIB)?)?;
    let [hot, cold] = [hot_mib, cold_mib].map(|mib| mib * MIB / PAGE as u64);
    let version = if *random { 1 } else { HEAP_LIKE + 1 };
    stamped(&mut memory, 0..hot + cold, version).for_each(|(stamp, bytes)| stamp.write(bytes));
    println!("ready");

    let bytes_of = |page: u64| -> Result<&[u8]> {
        Ok(hint::black_box(&memory[usize::try_from(page)? * PAGE..][..PAGE]))
    };
    // Only the header is checked here, to keep an emulated CPU mostly idle.
    let touch = |page: u64| {
        let (stamp, bytes) = (Stamp { page, version }, bytes_of(page)?);
        if Stamp::claimed_by(bytes) == Some(stamp) { Ok(()) } else { stamp.verify(bytes) }
    };
    let (start, mut cold_touches, mut has_doubled) = (Instant::now(), 0, false);
    while !control.join("stop").exists() {
        let is_doubled = control.join("double").exists();
        (0..if is_doubled { (2 * hot).min(hot + cold) } else { hot }).try_for_each(touch)?;
        if !std::mem::replace(&mut has_doubled, is_doubled) && is_doubled {
            println!("doubled");
        }
        let due = start.elapsed().as_secs() * cold_rate;
        (std::mem::replace(&mut cold_touches, due)..due)
            .try_for_each(|it| touch(hot + it % cold))?;
        thread::sleep(PAUSE);
    }
    for page in 0..hot + cold {
        Stamp { page, version }.verify(bytes_of(page)?)?;
        if (page + 1) % 4096 == 0 {
            println!("verified {} pages", page + 1);
        }
    }
    println!("all {} pages are right", hot + cold);
    Ok(())
}
