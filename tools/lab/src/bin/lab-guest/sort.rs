//! Times a sort in place of records, half of which are swapped out.

use std::hint::black_box;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::value_parser;
use swapmeet_lab::PAGE;

use crate::cgroup::Cgroup;
use crate::heap::Heap;
use crate::sys::major_faults;

/// A record is a piece of a heap's page, whose first bytes are replaced by a random key.
const RECORD_BYTES: usize = 512;
const KEY_BYTES: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The file that the records are cut from
    heap: PathBuf,
    /// The cgroup to run in
    cgroup: Cgroup,
    /// How much to sort
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    mib: u16,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (mut heap, pages) = (Heap::read(&options.heap)?, (usize::from(options.mib) << 20) / PAGE);
    options.cgroup.join()?;
    let mut memory = heap.allocate(pages)?;
    let records = memory.as_chunks_mut::<RECORD_BYTES>().0;
    // The seed is fixed, so that the sort makes the same accesses on every device.
    let mut rng = fastrand::Rng::with_seed(1);
    records.iter_mut().for_each(|record| rng.fill(&mut record[..KEY_BYTES]));
    options.cgroup.halve()?;

    let (faults_before, start) = (major_faults()?, Instant::now());
    records.sort_unstable_by_key(|record| record.first_chunk().copied().map(u64::from_le_bytes));
    black_box(records);
    let (seconds, faults) = (start.elapsed().as_secs_f64(), major_faults()? - faults_before);
    // Half the pages must come back, and readahead brings at most 32 for each major fault.
    ensure!(faults >= pages as u64 / 2 / 32, "the sort had only {faults} major faults");
    println!("{}", serde_json::json!({ "seconds": seconds, "major_faults": faults }));
    Ok(())
}
