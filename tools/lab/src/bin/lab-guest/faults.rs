//! Times page faults on pages that are swapped out, alone or while another process swaps out.

use std::collections::VecDeque;
use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use rustix::process::{Signal, set_parent_process_death_signal};
use swapmeet_lab::{MIB, PAGE};

use crate::cgroup::Cgroup;
use crate::heap::Heap;
use crate::latency::median_and_p99_us;
use crate::sys::major_faults;

const PAGES_IN_A_MIB: usize = (1 << 20) / PAGE;
/// The fewest pages that are swapped out to be touched.
const MIN_PAGES: usize = 6 * PAGES_IN_A_MIB;
/// What may stay in RAM of a cgroup that is wholly swapped out, such as its page tables.
const UNSWAPPABLE_BYTES: u64 = MIB * 3 / 4;
/// The RAM of the process that swaps out, which bounds how much it has in flight.
const WRITER_RAM_MIB: usize = 4;
/// How much the process that swaps out keeps, before it frees its oldest memory.
const WRITER_MIB: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The file that the pages are taken from
    heap: PathBuf,
    /// The cgroup to run in
    cgroup: Cgroup,
    /// How long to go on for, unless every page has been touched sooner
    #[arg(long)]
    seconds: u64,
    /// The fewest major faults to time, however long they take
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    faults: u16,
    /// How much to swap out after the pages, to push them out of the device's write buffer
    #[arg(long, default_value_t = 0)]
    flush_mib: usize,
    /// Have a process in this cgroup swap out as fast as it can meanwhile
    #[arg(long, value_name = "CGROUP")]
    writer: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (mut heap, least) = (Heap::read(&options.heap)?, usize::from(options.faults));
    let mut order = Vec::from_iter(0..MIN_PAGES.max(3 * least));
    fastrand::shuffle(&mut order);
    options.cgroup.join()?;
    let mut swapped_out = |pages| {
        let memory = heap.allocate(pages)?;
        options.cgroup.reclaim_to(UNSWAPPABLE_BYTES).map(|()| memory)
    };
    let memory = swapped_out(order.len())?;
    let _flush = swapped_out(options.flush_mib * PAGES_IN_A_MIB)?;
    let writer = options.writer.as_ref().map(|it| start_writer(&options.heap, it)).transpose()?;

    let (start, written_before) = (Instant::now(), pages_swapped_out()?);
    let (mut times, mut touches) = (Vec::<Duration>::with_capacity(order.len()), 0_u32);
    for page in order {
        if times.len() >= least && start.elapsed().as_secs() >= options.seconds {
            break;
        }
        // Count a touch only if it was a major fault. A page may still be in RAM, or be back there
        // by readahead.
        let (faults, touched) = (major_faults()?, Instant::now());
        black_box(black_box(&memory)[page * PAGE]);
        let time = touched.elapsed();
        times.extend((major_faults()? > faults).then_some(time));
        touches += 1;
    }
    let written_mib = (pages_swapped_out()? - written_before) as f64 / PAGES_IN_A_MIB as f64;
    let elapsed = start.elapsed();
    if let Some(mut writer) = writer {
        ensure!(writer.try_wait()?.is_none(), "the process that swaps out has ended early");
        writer.kill().and_then(|()| writer.wait())?;
        ensure!(written_mib > 0.0, "nothing was swapped out during the faults");
    }
    ensure!(times.len() >= least, "only {} of {touches} touches were major faults", times.len());

    let [median_us, p99_us] = median_and_p99_us(&mut times);
    let figures = serde_json::json!({
        "median_us": median_us,
        "p99_us": p99_us,
        "major_faults": times.len(),
        "touches": touches,
        "swap_out_mib_per_second": written_mib / elapsed.as_secs_f64(),
    });
    println!("{figures}");
    Ok(())
}

/// Starts [`swap_out`] in another process, and waits until that process is swapping.
fn start_writer(heap: &Path, cgroup: &Path) -> Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    let mut writer = command.arg("swap-out").args([heap, cgroup]).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(writer.stdout.take().context("there is no pipe")?).lines();
    lines.next().context("the process that swaps out did not start")??;
    Ok(writer)
}

/// Fills new memory in a small `cgroup` until this process or its parent is killed. Prints a line
/// once it is swapping. It never touches a page again, so it only writes to swap.
pub(crate) fn swap_out(heap: &Path, cgroup: &Cgroup) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let (mut heap, mut kept) = (Heap::read(heap)?, VecDeque::with_capacity(WRITER_MIB + 1));
    cgroup.limit(WRITER_RAM_MIB as u64 * MIB)?;
    cgroup.join()?;
    loop {
        kept.push_front(heap.allocate(PAGES_IN_A_MIB)?);
        kept.truncate(WRITER_MIB);
        if kept.len() == 2 * WRITER_RAM_MIB {
            println!("swapping");
        }
    }
}

/// How many pages this machine has written to swap.
fn pages_swapped_out() -> Result<u64> {
    let counters = fs::read_to_string("/proc/vmstat")?;
    let count = counters.lines().find_map(|line| line.strip_prefix("pswpout "));
    Ok(count.context("the kernel does not count swap-outs")?.parse()?)
}
