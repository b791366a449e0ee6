//! The benchmark: fio on swapmeet and on its peer, in turns, in the same three guests.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use swapmeet_lab::{Guest, Lab, MIB, Plan, Pool, State, daemon_memory_bound};

use crate::mirror;

const VOLUME_MIB: u64 = 64;

struct Row {
    name: &'static str,
    fio_options: &'static str,
}

const ROWS: [Row; 5] = [
    Row { name: "4 KiB read, depth 1", fio_options: "--rw=randread --bs=4k --iodepth=1" },
    Row { name: "4 KiB write, depth 1", fio_options: "--rw=randwrite --bs=4k --iodepth=1" },
    Row { name: "4 KiB read, depth 32", fio_options: "--rw=randread --bs=4k --iodepth=32" },
    Row { name: "4 KiB write, depth 32", fio_options: "--rw=randwrite --bs=4k --iodepth=32" },
    Row { name: "128 KiB write, depth 4", fio_options: "--rw=randwrite --bs=128k --iodepth=4" },
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How often to measure each row on each device
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each measurement lasts
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..=120))]
    seconds: u32,
    /// Only the rows whose names contain this
    #[arg(long, default_value = "")]
    rows: String,
    /// The borrower's CPUs. Both devices get a queue for each
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u8).range(1..))]
    cpus: u8,
}

pub(crate) fn run(options: &Options, programs: &Path) -> Result<()> {
    let rows: Vec<_> = ROWS.iter().filter(|row| row.name.contains(&options.rows)).collect();
    ensure!(!rows.is_empty(), "the rows are {:?}", ROWS.map(|row| row.name));
    let plan = Plan {
        borrower_mib: 768,
        borrower_cpus: options.cpus,
        parallel_cpus: true,
        ..Plan::with_donors(2)
    };
    eprintln!("Booting a borrower and two donors.");
    // Figures are printed only once the consoles have been found clean.
    print!("{}", Lab::run(plan, programs, |lab| compare(lab, options, &rows))?);
    Ok(())
}

fn compare(lab: &Lab, options: &Options, rows: &[&Row]) -> Result<String> {
    let Options { rounds, seconds, cpus, .. } = *options;
    let borrower = lab.borrower();
    let peer = mirror::assemble(lab, VOLUME_MIB)?;
    let pool = Pool::start(lab, VOLUME_MIB)?;
    let swap = pool.raw_device(&format!("--size {VOLUME_MIB}M --copies 2 --queues {cpus}"))?;

    let samples = measure(borrower, [&swap.device, peer], options, rows)?;
    // Either would be faster for having lost a copy.
    mirror::check(borrower)?;
    ensure!(swap.status()?.state == State::Healthy, "the volume lost a copy during the run");

    let mut report = format!(
        "Emulated: QEMU without KVM, Soft-RoCE, Linux {}. This says nothing about real NICs.\n\
         IOPS with two copies, medians of {rounds} rounds of {seconds} s, {cpus} CPUs.\n\n\
         | | swapmeet | md-raid1 over NVMe-oF/RDMA | Ratio |\n|---|--:|--:|--:|\n",
        borrower.run("uname -r")?.trim(),
    );
    for (row, samples) in rows.iter().zip(samples) {
        let [ours, theirs] = samples.map(median);
        report += &format!("| {} | {ours:.0} | {theirs:.0} | {:.2} |\n", row.name, ours / theirs);
    }
    let mib = |bytes| bytes as f64 / MIB as f64;
    report += &format!(
        "\nThe daemon holds {:.1} MiB of RAM. Its bound for {cpus} queues and {VOLUME_MIB} MiB is \
         {:.1} MiB.\n",
        mib(swap.daemon_memory("VmRSS")?),
        mib(daemon_memory_bound(cpus.into(), VOLUME_MIB * MIB)),
    );
    Ok(report)
}

/// The IOPS of every round, by row and then by device.
fn measure(
    borrower: &Guest,
    devices: [&str; 2],
    options: &Options,
    rows: &[&Row],
) -> Result<Vec<[Vec<f64>; 2]>> {
    // swapmeet answers for an unwritten page without asking a donor.
    for device in devices {
        fio(borrower, device, "--rw=write --bs=128k --iodepth=4")?;
    }
    let timing = format!("--time_based --runtime={} --ramp_time=500ms", options.seconds);
    let mut samples = vec![[Vec::new(), Vec::new()]; rows.len()];
    for round in 1..=options.rounds {
        for (row, samples) in rows.iter().zip(&mut samples) {
            // Taking turns to go first evens out any drift.
            for side in if round % 2 == 1 { [0, 1] } else { [1, 0] } {
                let iops = fio(borrower, devices[side], &format!("{} {timing}", row.fio_options))?;
                eprintln!("round {round}: {:<23} {:<12} {iops:>6.0}", row.name, devices[side]);
                samples[side].push(iops);
            }
        }
    }
    Ok(samples)
}

/// Runs one job and returns its IOPS.
fn fio(borrower: &Guest, device: &str, job: &str) -> Result<f64> {
    let output = borrower.run(&format!(
        "fio --name=bench --filename={device} --size={VOLUME_MIB}m --direct=1 --ioengine=libaio \
         --thread --norandommap --gtod_reduce=1 --output-format=json {job}"
    ))?;
    // Notes may come before the JSON.
    let json = &output[output.find('{').context("fio printed no report")?..];
    let report: serde_json::Value = serde_json::from_str(json)?;
    let iops = |direction| report["jobs"][0][direction]["iops"].as_f64().context("no IOPS");
    Ok(iops("read")? + iops("write")?)
}

pub(crate) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2])
}
