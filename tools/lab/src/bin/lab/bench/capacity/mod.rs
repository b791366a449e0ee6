//! How much application memory a cluster of equal guests holds, with each kind of swap.
//!
//! In the *even* case all guests grow in step until one stalls too much or kills a process. In the
//! *skewed* case one guest runs a job that needs three times its RAM, and the others are half idle.
//! Everything of swapmeet runs in the guests, so its own memory counts against it.

mod host;
mod outcome;
mod setup;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use swapmeet_lab::chart::Chart;
use swapmeet_lab::{Guest, Lab, MIB, Plan};
use tempfile::NamedTempFile;

use self::host::Host;
use self::outcome::{Conditions, Outcome};
use self::setup::Setup;
use super::heap::{Heap, Source};
use super::report::Table;

/// How long each measurement of the stall lasts.
const WINDOW: Duration = Duration::from_secs(30);
/// How many measurements a size is given to get within the budget, once the growth to it has ended.
const WINDOWS: u32 = 3;
/// The least by which offloading should raise the application memory that fits.
const GOAL: f64 = 1.2;

#[derive(clap::Args)]
#[group(id = "capacity")]
#[command(next_help_heading = "With --cluster")]
pub(super) struct Options {
    /// The cases to run
    #[arg(long, value_delimiter = ',', default_value = "even,skewed")]
    cases: Vec<Case>,
    /// The kinds of swap to compare
    #[arg(long, value_delimiter = ',', default_value = "none,zram,mirrored,packed")]
    setups: Vec<Setup>,
    /// Each guest's RAM
    #[arg(long, default_value_t = 768, value_parser = value_parser!(u64).range(512..=3072))]
    guest_mib: u64,
    /// The percentage of time for which each application may wait for memory
    #[arg(long, default_value_t = 0.1)]
    stall: f64,
    /// Keep each run's outcome in this file, and skip the runs that it has already
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
enum Case {
    Even,
    Skewed,
}

/// One boot of the cluster.
struct Run<'a> {
    options: &'a Options,
    setup: Setup,
    /// The file that Redis's values are cut from.
    pages: &'a Path,
    /// The Python service.
    script: &'a Path,
    hosts: Vec<Host<'a>>,
    /// The RAM that each guest's kernel has.
    ram_mib: u64,
    /// How much of that is available before any swap or application has taken some.
    idle_mib: u64,
}

/// Runs the cases. Draws the application memory of each on `chart`, as a multiple of the RAM.
pub(super) fn run(options: &Options, programs: &Path, chart: Option<&Path>) -> Result<Vec<Table>> {
    let (heap, mut script) = (Heap::sample(Source::Redis, 4)?, NamedTempFile::new()?);
    script.write_all(include_bytes!("service.py"))?;
    let (mut tables, mut bars) = (Vec::new(), vec![Vec::new(); options.setups.len()]);
    for &case in &options.cases {
        let mut outcomes = Vec::new();
        for (&setup, bars) in options.setups.iter().zip(&mut bars) {
            eprintln!("{}, {}, on {} guests.", case.name(), setup.name(), case.guests());
            let Options { guest_mib, stall, .. } = *options;
            let conditions = Conditions { case, setup, guest_mib, stall };
            let measure = || {
                Lab::run(case.plan(guest_mib), programs, |lab| {
                    let mut run = Run::start(lab, options, setup, heap.path(), script.path())?;
                    let mib = if case == Case::Even { run.even()? } else { run.skewed()? };
                    Ok(Outcome { conditions, ram_mib: run.ram_mib, application_mib: mib })
                })
            };
            let outcome = match &options.resume {
                Some(path) => outcome::resume(path, conditions, measure)?,
                None => measure()?,
            };
            bars.push(outcome.application_mib / outcome.ram_mib as f64);
            outcomes.push(outcome);
        }
        tables.push(case.table(options, &outcomes));
        println!("{}", tables[tables.len() - 1]);
    }
    let groups = options.setups.iter().map(|it| it.name().to_owned()).zip(bars).collect();
    let title = "Application memory of the fullest host, as a multiple of its RAM (emulated)";
    let series = options.cases.iter().map(|it| it.name()).collect();
    chart.map_or(Ok(()), |path| Chart { title, series, groups }.draw(path))?;
    Ok(tables)
}

impl Case {
    fn name(self) -> &'static str {
        if self == Self::Even { "Even" } else { "Skewed" }
    }

    /// The skewed case needs more guests, for their idle halves to hold the job.
    fn guests(self) -> u8 {
        if self == Self::Even { 5 } else { 6 }
    }

    fn plan(self, mib: u64) -> Plan {
        let plan = Plan::with_donors(self.guests() - 1);
        Plan { borrower_mib: mib, donor_mib: mib, borrower_cpus: 1, allows_oom_kills: true, ..plan }
    }

    fn table(self, options: &Options, outcomes: &[Outcome]) -> Table {
        let ram_mib = outcomes.first().map_or(0, |it| it.ram_mib);
        let what = match self {
            Self::Even => format!(
                "The most application memory on each guest at which none stalls for over {}% of {WINDOW:?}",
                options.stall
            ),
            Self::Skewed => format!("What Redis has stored of {} MiB when it ends", 3 * ram_mib),
        };
        let setting =
            format!("Emulated by QEMU, on {} guests with {ram_mib} MiB each", self.guests());
        let mut table = Table::new(self.name(), format!("{setting}. {what}."));
        let without_swap = outcomes.iter().find(|it| it.conditions.setup == Setup::None);
        for outcome in outcomes {
            let (setup, mib) = (outcome.conditions.setup, outcome.application_mib);
            table.add(setup.name(), mib, "MiB");
            match (self, setup, without_swap) {
                (Self::Even, Setup::Packed, Some(base)) => {
                    let ratio = mib / base.application_mib;
                    table.at_least("That beside no swap", ratio, GOAL, "times as much");
                }
                (Self::Skewed, Setup::Packed, _) => {
                    table.at_least(
                        "That beside the job",
                        mib / (3 * ram_mib) as f64,
                        1.0,
                        "times as much",
                    );
                }
                _ => {}
            }
        }
        table
    }
}

impl<'a> Run<'a> {
    fn start(
        lab: &'a Lab,
        options: &'a Options,
        setup: Setup,
        pages: &'a Path,
        script: &'a Path,
    ) -> Result<Self> {
        let guests = Vec::from_iter([lab.borrower()].into_iter().chain(lab.donors()));
        let hosts = guests.iter().map(|it| Host::new(it)).collect::<Result<_>>()?;
        let ram_mib = guests[0].memory_figure("/proc/meminfo", "MemTotal")? / MIB;
        let idle_mib = guests[0].memory_figure("/proc/meminfo", "MemAvailable")? / MIB;
        setup.start(lab, &guests, ram_mib, options.stall)?;
        Ok(Self { options, setup, pages, script, hosts, ram_mib, idle_mib })
    }

    /// Returns the most application memory, in MiB for each guest, that has kept within the budget.
    fn even(&mut self) -> Result<f64> {
        self.fill_redis(0)?;
        let (mut python_mib, mut fitted_mib) = (self.ram_mib / 4, None);
        let reason = loop {
            match self.grow(0, python_mib).and_then(|()| self.measure()) {
                Ok(Some(mib)) => fitted_mib = Some(mib),
                Ok(None) => break "the stall stays above the budget",
                Err(error) => break self.explain(error).map(|()| "a guest is out of memory")?,
            }
            python_mib += self.step_mib()?;
        };
        eprintln!("With a Python heap of {python_mib} MiB, {reason}.");
        fitted_mib.context("not even the first size fits")
    }

    /// Returns the MiB that the job has stored, which are all of them only if it has finished.
    fn skewed(&mut self) -> Result<f64> {
        self.fill_redis(1)?;
        // Without any swap, half of each other guest's RAM would stay available.
        let python_mib = self.idle_mib.saturating_sub(self.ram_mib / 2 + self.redis_mib());
        eprintln!(
            "The other guests get {} MiB of Redis and {python_mib} of Python.",
            self.redis_mib()
        );
        self.grow(1, python_mib)?;
        self.setup.settle(&self.guests()[1..])?;
        let (job_mib, start) = (3 * self.ram_mib, Instant::now());
        self.hosts[0].start_client(self.pages, job_mib, "--value-pages 8 --gets 300")?;
        let (client, mut stored_mib) = (self.hosts[0].client()?, 0.0);
        let mut follow = || {
            while let Some(line) = client.next_line()? {
                let mib = line.strip_prefix("stored ").and_then(|it| it.strip_suffix(" MiB"));
                stored_mib = mib.map_or(Ok(stored_mib), str::parse)?;
            }
            client.succeed()
        };
        if let Err(error) = follow() {
            self.explain(error)?;
            let is_killed = self.hosts[0].ensure_alive().is_err();
            let fate = if is_killed { "is killed" } else { "makes no more progress" };
            eprintln!("The job {fate} after {:.0?}, with {stored_mib} MiB.", start.elapsed());
            return Ok(stored_mib);
        }
        eprintln!("The job has finished after {:.0?}.", start.elapsed());
        self.hosts[1..].iter_mut().try_for_each(Host::ensure_alive)?;
        Ok(job_mib as f64)
    }

    fn redis_mib(&self) -> u64 {
        self.ram_mib / 8
    }

    /// Fills Redis on each host from number `first` on, and starts reading from it.
    fn fill_redis(&mut self, first: usize) -> Result<()> {
        let (mib, hosts) = (self.redis_mib(), &mut self.hosts[first..]);
        hosts.iter_mut().try_for_each(|host| host.start_client(self.pages, mib, ""))?;
        hosts.iter_mut().try_for_each(|host| host.client()?.line_with("all is stored").map(drop))
    }

    /// Grows the Python service to `mib` on each host from number `first` on.
    fn grow(&mut self, first: usize, mib: u64) -> Result<()> {
        let hosts = &mut self.hosts[first..];
        hosts.iter_mut().try_for_each(|host| host.start_growing(self.script, mib))?;
        hosts.iter_mut().try_for_each(|host| host.finish_growing(mib))
    }

    /// How much to grow next: a part of what the fullest host has available. A result is too low by
    /// up to one step, so the least step is smallest where swap cannot add memory, lest the
    /// comparison flatter the swap that can.
    fn step_mib(&self) -> Result<u64> {
        let available = |host: &Host| host.guest.memory_figure("/proc/meminfo", "MemAvailable");
        let available = self.hosts.iter().map(available).collect::<Result<Vec<_>>>()?;
        let available_mib = available.into_iter().min().unwrap_or(0) / MIB;
        // Offloading needs RAM that the other hosts can lend, which is only that above a tenth.
        let lendable_mib = available_mib.saturating_sub(self.ram_mib / 10);
        Ok(match self.setup {
            Setup::None | Setup::Mirrored => (available_mib * 3 / 4).max(self.ram_mib / 64),
            Setup::Zram => {
                let swap = |field| self.hosts[0].guest.memory_figure("/proc/meminfo", field);
                let swapped_mib = swap("SwapTotal")?.saturating_sub(swap("SwapFree")?) / MIB;
                (available_mib * 3 / 4).max(swapped_mib / 3).max(self.ram_mib / 64)
            }
            Setup::Packed => (lendable_mib / 2).max(self.ram_mib / 24),
        })
    }

    /// The mean application memory in MiB, if all hosts keep within the budget.
    fn measure(&mut self) -> Result<Option<f64>> {
        self.setup.settle(&self.guests())?;
        for _ in 0..WINDOWS {
            let read = || self.hosts.iter().map(Host::read).collect::<Result<Vec<_>>>();
            let before = read()?;
            thread::sleep(WINDOW);
            let after = read()?;
            self.hosts.iter_mut().try_for_each(Host::ensure_alive)?;
            let stalls = after.iter().zip(&before).map(|(after, before)| after.stall_since(before));
            let percent = 100.0 * stalls.fold(0.0, f64::max);
            let bytes = after.iter().map(|it| it.application_bytes()).sum::<f64>();
            let mib = bytes / after.len() as f64 / MIB as f64;
            eprintln!("With {mib:.0} MiB on each guest, the worst stall is {percent:.3}%.");
            if percent <= self.options.stall {
                return Ok(Some(mib));
            }
        }
        Ok(None)
    }

    /// Passes `error` on, unless a guest has run out of memory, which is a result.
    fn explain(&self, error: anyhow::Error) -> Result<()> {
        ensure!(self.hosts.iter().any(|host| host.is_out_of_memory().unwrap_or(false)), error);
        Ok(())
    }

    fn guests(&self) -> Vec<&'a Guest> {
        self.hosts.iter().map(|host| host.guest).collect()
    }
}
