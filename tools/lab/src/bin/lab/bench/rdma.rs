//! The RDMA benchmark: runs fio on swapmeet's block device and on an NVMe-oF mirror. It also
//! measures two lower bounds: a raw RDMA read, and a ublk device that does no work.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use swapmeet_lab::{MIB, State};

use super::cluster::Cluster;
use super::fio::{self, ROWS, VOLUME_MIB};
use super::machine::Machine;
use super::report::Table;
use super::{Options, Part, mirror, redis};

const NAME: &str = "bench";

struct Bench<'a> {
    options: &'a Options,
    cluster: Cluster<'a>,
    /// The process id of the parent process of swapmeet's daemon.
    parent: u32,
    /// The block devices to compare: swapmeet's, and then the NVMe-oF mirror's.
    devices: [String; 2],
}

pub(super) fn run<'a>(
    options: &'a Options,
    borrower: &'a Machine<'a>,
    donors: &'a [Machine<'a>],
    setting: &str,
) -> Result<Vec<Table>> {
    let (bench, mut tables) = (Bench::start(options, borrower, donors)?, Vec::new());
    if options.wants(Part::Rdma) {
        let seconds = options.seconds;
        let method = format!("{setting} of {seconds} s. The peer is md-raid1 over NVMe-oF/RDMA.");
        tables.push(bench.compare(Table::new("RDMA", method))?);
    }
    if options.wants(Part::Redis) {
        let table = Table::new("Redis", format!("{setting}."));
        let sides = ["on swapmeet", "on the mirror"];
        tables.push(redis::compare(options, borrower, &bench.devices, sides, None, table)?.0);
    }
    // Check that neither system has lost a copy, which would have made it unfairly fast.
    mirror::check(borrower)?;
    let state = bench.cluster.status(NAME)?.state;
    ensure!(state == State::Healthy, "the volume lost a copy during the run");
    Ok(tables)
}

impl<'a> Bench<'a> {
    fn start(options: &'a Options, borrower: &'a Machine, donors: &'a [Machine]) -> Result<Self> {
        eprintln!("Setting up the peer.");
        mirror::assemble(borrower, donors)?;
        let cluster = Cluster::start(borrower, donors, 1, VOLUME_MIB)?;
        let (parent, device) =
            cluster.serve(NAME, &format!("swap --name {NAME} --size {VOLUME_MIB}M"))?;
        borrower.run(&format!("swapoff {device}"))?;
        Ok(Self { options, cluster, parent, devices: [device, mirror::DEVICE.into()] })
    }

    fn compare(&self, mut table: Table) -> Result<Table> {
        let (before, mut requests) = (self.cluster.memservers_seconds()?, 0.0);
        let start = Instant::now();
        table.rows = fio::compare(self.options, |side, job| {
            let (run, cpu) =
                self.cluster.with_donors_seconds(|| self.cluster.fio(&self.devices[side], job))?;
            requests += if side == 0 { run.requests } else { 0.0 };
            Ok((run, cpu))
        })?;
        let busy = (self.cluster.memservers_seconds()? - before) / start.elapsed().as_secs_f64();
        let (before, start) = (self.cluster.memservers_seconds()?, Instant::now());
        table.add("Floor: a raw RDMA read of 4 KiB", self.raw_read_us()?, "µs");
        table.add("Floor: a read from a ublk device that does nothing", self.null_read_us()?, "µs");
        let idle = (self.cluster.memservers_seconds()? - before) / start.elapsed().as_secs_f64();
        table.add(format!("Both memservers' CPU through {requests} requests"), 100.0 * busy, "%");
        table.add("Their CPU with no requests", 100.0 * idle, "%");
        let resident = |pid| format!("awk '/^VmRSS/ {{ print $2 }}' /proc/{pid}/status");
        let both = [self.parent, self.cluster.status(NAME)?.worker_pid].map(resident);
        let kib: f64 =
            self.cluster.borrower.run(&both.join("\n"))?.lines().flat_map(str::parse::<f64>).sum();
        table.add("The RAM of the borrower's daemon", kib * 1024.0 / MIB as f64, "MiB");
        Ok(table)
    }

    fn raw_read_us(&self) -> Result<f64> {
        let (donor, command) =
            (&self.cluster.donors[0], "ib_read_lat --rdma_cm --size 4096 --iters 1000 -F");
        donor.start("perftest", &format!("stdbuf -oL {command}"), "Waiting")?;
        let output = self.cluster.borrower.run(&format!("sleep 1; {command} {}", donor.address))?;
        let figures = output.lines().find(|line| line.trim_start().starts_with("4096"));
        let typical = figures.and_then(|line| line.split_whitespace().nth(4)?.parse().ok());
        typical.with_context(|| format!("ib_read_lat printed {output}"))
    }

    fn null_read_us(&self) -> Result<f64> {
        let command = format!("lab-guest null {VOLUME_MIB}");
        let (_, device) = self.cluster.borrower.start("null", &command, "/dev/ublkb")?;
        let number = device.trim_start_matches("/dev/ublkb");
        self.cluster
            .borrower
            .run(&format!("echo none >/sys/block/ublkb{number}/queue/scheduler"))?;
        let run = self.cluster.fio(&device, &ROWS[0].job(self.options));
        self.cluster.borrower.run(&format!("lab-guest remove-null {number}"))?;
        Ok(run?.0.median_us)
    }
}
