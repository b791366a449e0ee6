//! The benchmark. It compares swapmeet with *peers*, which are other systems that do the same job.
//! They take turns within one run.

mod fio;
mod machine;
mod mirror;
mod native;
mod rdma;
mod recovery;
mod redis;
mod report;

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use swapmeet_lab::{Lab, Plan};

use self::fio::{ROWS, Row};
use self::machine::Machine;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to measure [default: all of them, or with --donors only rdma]
    parts: Vec<Part>,
    /// Use real machines: this one borrows, as root, from these two, which root reaches by ssh
    #[arg(long, value_name = "IP,IP", value_delimiter = ',')]
    donors: Vec<IpAddr>,
    /// How often to measure each row on each device
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each measurement lasts
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=120))]
    seconds: u32,
    /// Only the rows whose names contain this
    #[arg(long, default_value = "")]
    rows: String,
    /// The borrower's CPUs in the lab
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u8).range(1..))]
    cpus: u8,
    /// Where to write the figures as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Where to draw them as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// fio on a block device, beside md-raid1 over NVMe-oF/RDMA
    Rdma,
    /// Redis with half its data swapped out to each of those
    Redis,
    /// fio on an NBD export over loopback, beside QEMU's mirror of two nbdkit servers
    Tcp,
    /// An idle daemon's CPU, and latency with many donors
    Scale,
    /// The pauses and the repair after a donor's end
    Recovery,
    /// The engine's CPU time for a read, with no network
    Engine,
}

pub(crate) fn run(options: &Options, programs: &Path) -> Result<()> {
    ensure!(
        options.rows().next().is_some(),
        "the rows are {:?}",
        ROWS.each_ref().map(|row| row.name)
    );
    ensure!([0, 2].contains(&options.donors.len()), "--donors takes two addresses");
    let mut tables = Vec::new();
    if options.wants(Part::Rdma) || options.wants(Part::Redis) {
        tables = if options.donors.is_empty() {
            in_the_lab(options, programs)?
        } else {
            let [one, other] = [0, 1].map(|it| Machine::real(Some(options.donors[it]), programs));
            // The borrower is cleaned up before the donors, whose RAM it is using.
            let (donors, borrower) = ([one?, other?], Machine::real(None, programs)?);
            let tables = rdma::run(options, &borrower, &donors, "On real machines");
            drop(borrower);
            tables?
        };
        tables.iter().for_each(|table| println!("{table}"));
    }
    let natives = [
        (Part::Tcp, native::compare as fn(&Options, &Path) -> _),
        (Part::Scale, native::scale),
        (Part::Recovery, recovery::run),
        (Part::Engine, native::engine),
    ];
    for (_, run) in natives.into_iter().filter(|it| options.wants(it.0)) {
        tables.push(run(options, programs).inspect(|table| println!("{table}"))?);
    }
    if let Some(path) = &options.json {
        fs::write(path, serde_json::to_string_pretty(&tables)?)?;
    }
    options.chart.as_ref().map_or(Ok(()), |path| report::chart(&tables).draw(path))
}

/// Runs the RDMA and Redis parts in QEMU guests. Returns their results only if no guest's console
/// shows a kernel failure.
fn in_the_lab(options: &Options, programs: &Path) -> Result<Vec<report::Table>> {
    let (borrower_cpus, plan) = (options.cpus, Plan::with_donors(2));
    eprintln!("Booting a borrower and two donors.");
    Lab::run(
        Plan { borrower_mib: 768, borrower_cpus, parallel_cpus: true, ..plan },
        programs,
        |lab| {
            let donors = [0, 1].map(|it| Machine::guest(&lab.donors()[it]));
            let setting = "Emulated by QEMU on Soft-RoCE, which says nothing about real NICs";
            rdma::run(options, &Machine::guest(lab.borrower()), &donors, setting)
        },
    )
}

impl Options {
    fn wants(&self, part: Part) -> bool {
        let is_default = self.parts.is_empty() && (self.donors.is_empty() || part == Part::Rdma);
        is_default || self.parts.contains(&part)
    }

    fn rows(&self) -> impl Iterator<Item = &'static Row> {
        ROWS.iter().filter(|row| row.name.contains(&self.rows))
    }

    /// Calls `measure` for each of `sides` systems in every round, and returns each system's median
    /// of each figure. The systems take turns to go first, which evens out drift in the machine's
    /// speed.
    fn take_turns<const N: usize>(
        &self,
        sides: usize,
        mut measure: impl FnMut(usize) -> Result<[f64; N]>,
    ) -> Result<Vec<[f64; N]>> {
        let mut samples = vec![Vec::new(); sides];
        for round in 0..self.rounds as usize {
            for side in (round..round + sides).map(|turn| turn % sides) {
                samples[side].push(measure(side)?);
            }
        }
        let medians = |samples: &Vec<[f64; N]>| {
            std::array::from_fn(|figure| median(samples.iter().map(|it| it[figure]).collect()))
        };
        Ok(samples.iter().map(medians).collect())
    }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2])
}
