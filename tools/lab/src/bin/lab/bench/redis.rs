//! Measures Redis's random reads, with half of its data swapped out.

use std::io::{BufWriter, Write};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::comparison::{Column, Kind};
use super::heap::Heap;
use super::machine::Machine;

const KEYS: u64 = 6000;
/// The size of each Redis value, chosen so that a value and its header take one page.
const VALUE_BYTES: usize = 4000;
const REQUESTS_PER_SECOND_ASKED_FOR: u32 = 1500;
/// How many GETs come before those that are timed. Until then, how many of the pages in RAM have
/// yet to be written to swap depends on how the device happened to keep up with the first reclaim.
const WARM_UP_REQUESTS: u64 = KEYS;

pub(super) static COLUMNS: [Column; 3] = [
    Column::new("gets_per_second", "GETs a second", Kind::Rate),
    Column::new("p99_ms", "p99, ms", Kind::Time),
    Column::new("major_faults_per_get", "Major faults a GET", Kind::Detail),
];

pub(super) struct Redis<'a> {
    borrower: &'a Machine<'a>,
    cgroup: &'a str,
    /// The commands that give Redis its data, in Redis's protocol.
    commands: NamedTempFile,
}

impl<'a> Redis<'a> {
    /// Prepares a Redis whose values are cut from the pages of `heap`.
    pub(super) fn new(borrower: &'a Machine<'a>, heap: &Heap, cgroup: &'a str) -> Result<Self> {
        let mut file = BufWriter::new(NamedTempFile::new()?);
        for key in 0..KEYS {
            write!(file, "*3\r\n$3\r\nset\r\n$16\r\nkey:{key:012}\r\n${VALUE_BYTES}\r\n")?;
            file.write_all(&heap.page(key * heap.pages.len() as u64 / KEYS)[..VALUE_BYTES])?;
            file.write_all(b"\r\n")?;
        }
        Ok(Self { borrower, cgroup, commands: file.into_inner()? })
    }

    /// Starts Redis, measures the figures of [`COLUMNS`], and ends it. Each turn has a Redis of its
    /// own, because ending one is much faster than swapping it in.
    pub(super) fn measure(&self, seconds: u32) -> Result<[f64; 3]> {
        let Self { borrower, cgroup, .. } = self;
        let server = "redis-server --port 0 --unixsocket redis --save '' --disable-thp yes";
        let (pid, _) = borrower.start("redis", server, "eady to accept")?;
        let requests = REQUESTS_PER_SECOND_ASKED_FOR * seconds;
        let faults = format!("$(cut -d ' ' -f 12 /proc/{pid}/stat)");
        // Move Redis into the cgroup before loading the data. Only memory that it allocates from
        // then on counts against the limit.
        let output = borrower.run(&format!(
            "echo {pid} >{cgroup}/cgroup.procs
             redis-cli -s redis --pipe <'{}' >/dev/null
             lab-guest halve {cgroup}
             get() {{ redis-benchmark -s redis --csv -c 4 -r {KEYS} -n $1 get key:__rand_int__; }}
             get {WARM_UP_REQUESTS} >/dev/null
             before={faults}
             get {requests}
             echo $(({faults} - before))
             kill -KILL {pid}
             while grep -q 'populated 1' {cgroup}/cgroup.events; do sleep 0.1; done",
            self.commands.path().display()
        ))?;
        let mut lines = output.lines().rev();
        let (faults, line) = lines.next().zip(lines.next()).context("Redis printed nothing")?;
        let figures = Vec::from_iter(line.split(',').flat_map(|it| it.trim_matches('"').parse()));
        ensure!(figures.len() == 7, "redis-benchmark printed {line}");
        // Major faults prove that the device was read, since a page in swap may also be in RAM.
        let faults = faults.parse::<f64>()? / f64::from(requests);
        ensure!(faults > 0.25, "Redis had only {faults:.2} major faults for each GET");
        Ok([figures[0], figures[5], faults])
    }
}
