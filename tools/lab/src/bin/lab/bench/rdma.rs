//! The RDMA benchmark: runs fio on swapmeet's block device and on an NVMe-oF mirror. It also
//! measures two lower bounds: a raw RDMA read, and a ublk device that does no work.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use swapmeet_lab::{MIB, State, Status};

use super::fio::{self, ROWS, Run, VOLUME_MIB};
use super::machine::{Machine, busy_seconds, process_seconds};
use super::report::Table;
use super::{Options, Part, mirror, redis};

/// The memservers' port. It is not the default, since a real machine may already run a memserver.
const PORT: u16 = 7466;
const CPU_LINE: &str = "head -n 1 /proc/stat";

struct Bench<'a> {
    options: &'a Options,
    borrower: &'a Machine<'a>,
    donors: &'a [Machine<'a>],
    memservers: Vec<u32>,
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
    let (kernel, Options { rounds, seconds, .. }) = (borrower.run("uname -r")?, options);
    let setting = format!("{setting}. Linux {}, medians of {rounds} rounds", kernel.trim());
    if options.wants(Part::Rdma) {
        let method = format!("{setting} of {seconds} s. The peer is md-raid1 over NVMe-oF/RDMA.");
        tables.push(bench.compare(Table::new("RDMA", method))?);
    }
    if options.wants(Part::Redis) {
        let table = Table::new("Redis", format!("{setting}."));
        tables.push(redis::compare(options, borrower, &bench.devices, table)?);
    }
    // Check that neither system has lost a copy, which would have made it unfairly fast.
    mirror::check(borrower)?;
    ensure!(bench.status()?.state == State::Healthy, "the volume lost a copy during the run");
    Ok(tables)
}

impl<'a> Bench<'a> {
    fn start(options: &'a Options, borrower: &'a Machine, donors: &'a [Machine]) -> Result<Self> {
        eprintln!("Setting up the peer.");
        mirror::assemble(borrower, donors)?;
        eprintln!("Setting up swapmeet.");
        let key = borrower.run("modprobe ublk_drv; swapmeet keygen key; cat key")?;
        let addresses = donors.iter().map(|it| SocketAddr::new(it.address, PORT));
        let addresses = Vec::from_iter(addresses.map(|address| address.to_string()));
        let flags = format!("--transport rdma --key-file key --join {}", addresses.join(","));
        let mut memservers = Vec::new();
        for (donor, address) in donors.iter().zip(&addresses) {
            donor.run(&format!("echo '{}' >key", key.trim()))?;
            let command = format!("memserver --lend {VOLUME_MIB}M --listen {address} {flags}");
            memservers.push(donor.start("memserver", &command, address)?.0);
        }
        let command =
            format!("swapmeet swap --name bench --size {VOLUME_MIB}M --run-dir . {flags}");
        let (_, device) = borrower.start("swapmeet", &command, "/dev/")?;
        borrower.run(&format!("swapoff {device}"))?;
        Ok(Self { options, borrower, donors, memservers, devices: [device, mirror::DEVICE.into()] })
    }

    fn compare(&self, mut table: Table) -> Result<Table> {
        let (before, mut requests) = (self.memservers_seconds()?, 0.0);
        let start = Instant::now();
        table.rows = fio::compare(self.options, |side, job| {
            let before = self.donors_seconds()?;
            let (run, borrower_seconds) = self.fio(&self.devices[side], job)?;
            requests += if side == 0 { run.requests } else { 0.0 };
            Ok((run, [borrower_seconds, self.donors_seconds()? - before]))
        })?;
        let busy = (self.memservers_seconds()? - before) / start.elapsed().as_secs_f64();
        let (before, start) = (self.memservers_seconds()?, Instant::now());
        table.add("Floor: a raw RDMA read of 4 KiB", self.raw_read_us()?, "µs");
        table.add("Floor: a read from a ublk device that does nothing", self.null_read_us()?, "µs");
        let idle = (self.memservers_seconds()? - before) / start.elapsed().as_secs_f64();
        table.add(format!("Both memservers' CPU through {requests} requests"), 100.0 * busy, "%");
        table.add("Their CPU with no requests", 100.0 * idle, "%");
        let resident = |pid| format!("awk '/^VmRSS/ {{ print $2 }}' /proc/{pid}/status");
        let both = [
            resident("$(cat swapmeet.pid)".into()),
            resident(self.status()?.worker_pid.to_string()),
        ];
        let kib: f64 =
            self.borrower.run(&both.join("\n"))?.lines().flat_map(str::parse::<f64>).sum();
        table.add("The RAM of the borrower's daemon", kib * 1024.0 / MIB as f64, "MiB");
        Ok(table)
    }

    /// Runs a fio job on `device`. Returns its results, and the borrower's CPU seconds without
    /// fio's start-up.
    fn fio(&self, device: &str, job: &str) -> Result<(Run, f64)> {
        let output = self.borrower.run(&format!(
            "fio {} --ioengine=libaio --direct=1 --filename={device} --exec_prerun='{CPU_LINE}' \
             --exec_postrun='{CPU_LINE}'\ncat bench.prerun.txt bench.postrun.txt",
            fio::arguments(job)
        ))?;
        let mut lines = output.lines().rev().map(busy_seconds);
        let (after, before) = lines.next().zip(lines.next()).context("fio printed nothing")?;
        Ok((Run::parse(&output)?, after - before))
    }

    fn donors_seconds(&self) -> Result<f64> {
        self.donors.iter().map(|donor| Ok(busy_seconds(&donor.run(CPU_LINE)?))).sum()
    }

    fn memservers_seconds(&self) -> Result<f64> {
        let stat = |(donor, pid): (&Machine, _)| donor.run(&format!("cat /proc/{pid}/stat"));
        self.donors.iter().zip(&self.memservers).map(|it| Ok(process_seconds(&stat(it)?))).sum()
    }

    fn raw_read_us(&self) -> Result<f64> {
        let (donor, command) =
            (&self.donors[0], "ib_read_lat --rdma_cm --size 4096 --iters 1000 -F");
        donor.start("perftest", &format!("stdbuf -oL {command}"), "Waiting")?;
        let output = self.borrower.run(&format!("sleep 1; {command} {}", donor.address))?;
        let figures = output.lines().find(|line| line.trim_start().starts_with("4096"));
        let typical = figures.and_then(|line| line.split_whitespace().nth(4)?.parse().ok());
        typical.with_context(|| format!("ib_read_lat printed {output}"))
    }

    fn null_read_us(&self) -> Result<f64> {
        let command = format!("lab-guest null {VOLUME_MIB}");
        let (_, device) = self.borrower.start("null", &command, "/dev/ublkb")?;
        let number = device.trim_start_matches("/dev/ublkb");
        self.borrower.run(&format!("echo none >/sys/block/ublkb{number}/queue/scheduler"))?;
        let run = self.fio(&device, &ROWS[0].job(self.options));
        self.borrower.run(&format!("lab-guest remove-null {number}"))?;
        Ok(run?.0.median_us)
    }

    fn status(&self) -> Result<Status> {
        Ok(serde_json::from_str(&self.borrower.run("swapmeet status bench --json --run-dir .")?)?)
    }
}
