//! Measures what a packed volume takes when it stores nothing: when it is new, and after a discard.

use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use swapmeet_lab::local::LocalPool;
use swapmeet_lab::{MIB, PAGE, text_of};

use super::Options;
use super::cost::Filled;
use super::heap::Heap;
use super::report::Table;

/// The flags of the two empty volumes that are compared: a packed one, and a small mirror.
pub(super) const EMPTY: [&str; 2] = ["--size 16M --max 32G", "--size 16M --layout mirrored"];
const MAX_PAGES: u64 = (32 << 30) / PAGE as u64;
const DONORS: u8 = 6;
/// An empty packed volume should hold less than this much of the pool.
const HELD_BOUND_MIB: f64 = 64.0;
const EXTRA_RAM_BOUND_MIB: f64 = 80.0;
/// The time in which a discard should give the pool its memory back.
const DISCARD_TIME: Duration = Duration::from_secs(30);

pub(super) fn run(options: &Options, programs: &Path, heap: &Heap) -> Result<Table> {
    let method = format!(
        "Natively by NBD, on {DONORS} donors: a packed `{}` with the default queues, beside a \
         mirrored 16 MiB. RAM is the PSS of parent and worker, with all of the state file.",
        EMPTY[0]
    );
    let mut table = Table::new("Footprint", method);
    let measure = |flags| -> Result<[f64; 2]> {
        let pool = LocalPool::start(programs, &[64; DONORS as usize])?;
        pool.wait_for_donors()?;
        let daemon = pool.scratch("empty", flags)?;
        // Leave the volume time to take whatever headroom it wants.
        thread::sleep(Duration::from_secs(2));
        let (status, state_file) = (pool.status("empty")?, pool.path("run/empty.state"));
        let script = ram_script([daemon.pid(), status.worker_pid], &state_file);
        let ram_mib = text_of(Command::new("sh").args(["-ec", &script]))?.trim().parse()?;
        Ok([status.held_bytes as f64 / MIB as f64, ram_mib])
    };
    let ([held_mib, packed_mib], [_, mirrored_mib]) = (measure(EMPTY[0])?, measure(EMPTY[1])?);
    table.at_most("The pool held by the empty volume", held_mib, HELD_BOUND_MIB, "MiB");
    compare_ram(&mut table, [packed_mib, mirrored_mib]);

    let volume = Filled::new(programs, DONORS, EMPTY[0], heap, options.mib)?;
    // Ask the donors and not the volume, since the memory is back only once they have freed it.
    // Wait for all of them, since one that does not answer would seem to hold nothing.
    let held = || volume.pool.wait_for_donors().map(|it| it.held_bytes() as f64 / MIB as f64);
    let (mut left_mib, start, mut last_fall) = (held()?, Instant::now(), None);
    table.add(format!("The pool held with {} MiB of {}", options.mib, heap.name), left_mib, "MiB");
    volume.pool.connect(Filled::NAME)?.discard(0..MAX_PAGES).context("the discard failed")?;
    while left_mib > held_mib && start.elapsed() < DISCARD_TIME {
        let now_mib = held()?;
        if now_mib < left_mib {
            last_fall = Some(start.elapsed());
        }
        left_mib = now_mib;
        thread::sleep(Duration::from_millis(200));
    }
    let name = format!("The pool held, within {DISCARD_TIME:?} of a discard of everything");
    table.at_most(name, left_mib, HELD_BOUND_MIB, "MiB");
    if let Some(time) = last_fall {
        table.add("The time that it took to fall so far", time.as_secs_f64(), "s");
    }
    Ok(table)
}

/// A shell script that prints the MiB of RAM that a daemon's two processes and its state file take.
/// The PSS of a process counts only those pages of the state file that the process has touched.
pub(super) fn ram_script([parent, worker]: [u32; 2], state_file: &Path) -> String {
    format!(
        r"file=$(du -k '{}')
          awk -v file=${{file%%[!0-9]*}} '
              /^[0-9a-f]+-/ {{ is_state = /\.state/ }}
              /^Pss:/ {{ if (is_state) mapped += $2; else rest += $2 }}
              END {{ print (rest + (file > mapped ? file : mapped)) / 1024 }}
          ' /proc/{parent}/smaps /proc/{worker}/smaps",
        state_file.display()
    )
}

/// Reports the borrower's RAM for each of the [`EMPTY`] volumes.
pub(super) fn compare_ram(table: &mut Table, [packed_mib, mirrored_mib]: [f64; 2]) {
    table.add(format!("The borrower's RAM for an empty packed `{}`", EMPTY[0]), packed_mib, "MiB");
    table.add("The borrower's RAM for a mirrored 16 MiB", mirrored_mib, "MiB");
    table.at_most("The difference in RAM", packed_mib - mirrored_mib, EXTRA_RAM_BOUND_MIB, "MiB");
}
