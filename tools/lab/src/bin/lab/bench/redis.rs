//! The Redis benchmark: random reads, with half of Redis's data swapped out.

use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::heap::Heap;
use super::machine::Machine;
use super::report::Table;
use super::{Options, median_ratio};

const KEYS: u64 = 12_000;
/// The size of each Redis value, chosen so that a value and its header take one page.
const VALUE_BYTES: usize = 4000;
const REQUESTS_PER_SECOND_ASKED_FOR: u32 = 500;
const GROUP: &str = "/sys/fs/cgroup/swapmeet-bench";

/// Measures Redis with swap on each of `devices`, which `sides` name, and with no swap. Its values
/// are cut from the pages of `heap`, or without one are one letter repeated. Also returns its speed
/// on the first device, as a multiple of that on the second.
pub(super) fn compare(
    options: &Options,
    borrower: &Machine,
    devices: &[String; 2],
    sides: [&str; 2],
    heap: Option<&Heap>,
    mut table: Table,
) -> Result<(Table, f64)> {
    let (sides, commands) = ([sides[0], sides[1], "in local RAM"], set_commands(heap)?);
    borrower.change(
        &format!("echo +memory >/sys/fs/cgroup/cgroup.subtree_control; mkdir {GROUP}"),
        &format!("swapoff {}; swapoff {}; rmdir {GROUP}", devices[0], devices[1]),
    )?;
    let requests = REQUESTS_PER_SECOND_ASKED_FOR * options.seconds;
    let load = format!("redis-benchmark -s redis --csv -c 4 -r {KEYS}");
    let resident = format!("$(cat {GROUP}/memory.current)");
    let faults = format!("$(sed -n 's/^pgmajfault //p' {GROUP}/memory.stat)");

    let mut rates = sides.map(|_| Vec::new());
    let medians = options.take_turns(sides.len(), |side| {
        // Each turn has a Redis of its own, because ending one is much faster than swapping it in.
        let (pid, all_bytes) = start_redis(borrower, commands.path())?;
        let half = all_bytes / 2;
        let get = format!("{load} -n {requests} get key:__rand_int__");
        let output = borrower.run(&match devices.get(side) {
            None => get,
            // The kernel stops reclaiming towards `memory.high` while pages are still being
            // written, so set the limit repeatedly until it holds. Then count major faults to prove
            // that the device was read, since a page in swap may also still be in RAM.
            Some(device) => format!(
                "mkswap --quiet {device}; swapon --priority 32767 {device}
                 for _ in $(seq 50); do
                     echo {half} >{GROUP}/memory.high; sleep 0.2
                     if test {resident} -le {half}; then break; fi
                 done
                 test {resident} -le {half}
                 before={faults}
                 {get}
                 test $(({faults} - before)) -gt {}",
                requests / 4,
            ),
        })?;
        borrower.run(&format!(
            "kill -KILL {pid}; while grep -q . {GROUP}/cgroup.procs; do sleep 0.1; done
             echo max >{GROUP}/memory.high; {}",
            devices.get(side).map_or(String::new(), |device| format!("swapoff {device}"))
        ))?;
        let line = output.lines().last().context("redis-benchmark printed nothing")?;
        let figures = Vec::from_iter(line.split(',').flat_map(|it| it.trim_matches('"').parse()));
        ensure!(figures.len() == 7, "redis-benchmark printed {line}");
        eprintln!("Redis {:<14} {:>7.0}", sides[side], figures[0]);
        rates[side].push(figures[0]);
        Ok([figures[0], figures[5]])
    })?;
    for (side, [rate, p99_ms]) in sides.into_iter().zip(medians) {
        table.add(format!("GET {side}"), rate, "a second");
        table.add(format!("p99 {side}"), p99_ms, "ms");
    }
    Ok((table, median_ratio(&rates[0], &rates[1])))
}

/// Starts Redis in the cgroup, and runs the `commands` in that file. Returns its process id, and
/// the RAM that its data takes.
fn start_redis(borrower: &Machine, commands: &Path) -> Result<(u32, u64)> {
    let server = "redis-server --port 0 --unixsocket redis --save '' --disable-thp yes";
    let (pid, _) = borrower.start("redis", server, "eady to accept")?;
    // Move Redis into the cgroup before loading the data. Only memory that it allocates from then
    // on counts against the limit.
    let bytes = borrower.run(&format!(
        "echo {pid} >{GROUP}/cgroup.procs
         redis-cli -s redis --pipe <'{}' >/dev/null; cat {GROUP}/memory.current",
        commands.display()
    ))?;
    Ok((pid, bytes.trim().parse()?))
}

/// A file of the commands that give Redis its data, in Redis's protocol.
fn set_commands(heap: Option<&Heap>) -> Result<NamedTempFile> {
    let mut file = BufWriter::new(NamedTempFile::new()?);
    for key in 0..=KEYS {
        write!(file, "*3\r\n$3\r\nset\r\n$16\r\nkey:{key:012}\r\n${VALUE_BYTES}\r\n")?;
        file.write_all(heap.map_or(&[b'x'; VALUE_BYTES], |it| &it.page(key)[..VALUE_BYTES]))?;
        file.write_all(b"\r\n")?;
    }
    Ok(file.into_inner()?)
}
