//! The memory workload: it checks every page that it gets back from swap.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, hint, process, thread};

use anyhow::Result;
use memmap2::MmapMut;
use swapmeet_lab::stamp::{HEAP_LIKE, Stamp, stamped};
use swapmeet_lab::{MIB, PAGE};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How much memory to use
    mib: u64,
    /// Passes that verify and rewrite each page, between the fill and the last verification
    #[arg(long, default_value_t = 1)]
    rewrites: u64,
    /// Run in a cgroup with this much RAM
    #[arg(long)]
    limit_mib: Option<u64>,
    /// Take at least this long over the fill
    #[arg(long, default_value_t = 0)]
    fill_seconds: u32,
    /// After the fill, wait until this file exists
    #[arg(long)]
    wait_for: Option<PathBuf>,
    /// Start no more rewrites once this file exists
    #[arg(long)]
    until: Option<PathBuf>,
    /// Make most pages compress as a real heap's do. Otherwise no page compresses
    #[arg(long)]
    heap_like: bool,
    /// With --heap-like, make no page compress once it has been rewritten
    #[arg(long)]
    stop_compressing: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if let Some(limit_mib) = options.limit_mib {
        enter_cgroup(limit_mib)?;
    }
    let mut memory = MmapMut::map_anon(usize::try_from(options.mib * MIB)?)?;

    let with_kind = |version: u64| {
        let compresses = options.heap_like && (version == 1 || !options.stop_compressing);
        if compresses { HEAP_LIKE + version } else { version }
    };
    let (start, pages) = (Instant::now(), (memory.len() / PAGE) as f64);
    pass(&mut memory, "fill", with_kind(1), |stamp, bytes| {
        if stamp.page % 8 == 0 {
            let due = f64::from(options.fill_seconds) * stamp.page as f64 / pages;
            thread::sleep(Duration::from_secs_f64(due).saturating_sub(start.elapsed()));
        }
        stamp.write(bytes);
        Ok(())
    })?;
    while options.wait_for.as_ref().is_some_and(|file| !file.exists()) {
        thread::sleep(Duration::from_millis(100));
    }
    let mut version = 1;
    while version <= options.rewrites && !options.until.as_ref().is_some_and(|file| file.exists()) {
        pass(&mut memory, "rewrite", with_kind(version), |stamp, bytes| {
            stamp.verify(bytes)?;
            Stamp { version: with_kind(version + 1), ..stamp }.write(bytes);
            Ok(())
        })?;
        version += 1;
    }
    pass(&mut memory, "verify", with_kind(version), |stamp, bytes| stamp.verify(bytes))?;
    println!("all {} pages are right", memory.len() / PAGE);
    Ok(())
}

/// Visits every page, and prints `NAME 10%`, `NAME 20%` and so on.
fn pass(
    memory: &mut [u8],
    name: &str,
    version: u64,
    visit: impl Fn(Stamp, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let pages = (memory.len() / PAGE) as u64;
    for (stamp, bytes) in stamped(memory, 0..pages, version) {
        // The compiler must not assume that memory keeps what was written to it.
        visit(stamp, hint::black_box(bytes))?;
        let tenths = (stamp.page + 1) * 10 / pages;
        if tenths > stamp.page * 10 / pages {
            println!("{name} {}%", tenths * 10);
        }
    }
    Ok(())
}

fn enter_cgroup(limit_mib: u64) -> Result<()> {
    let root = Path::new("/sys/fs/cgroup");
    let group = root.join(format!("workload-{}", process::id()));
    fs::write(root.join("cgroup.subtree_control"), "+memory")?;
    fs::create_dir(&group)?;
    fs::write(group.join("memory.max"), format!("{limit_mib}M"))?;
    fs::write(group.join("cgroup.procs"), process::id().to_string())?;
    Ok(())
}
