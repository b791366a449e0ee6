//! The benchmark. It compares swapmeet with *peers*, which are other systems that do the same job.
//! They take turns within one run.

mod block;
mod capacity;
mod cluster;
mod comparison;
mod cost;
mod devices;
mod fio;
mod footprint;
mod heap;
mod loads;
mod machine;
mod memory;
mod native;
mod peer;
mod profile;
mod recovery;
mod redis;
mod report;
mod silence;
mod swapping;
mod testbed;

use std::fs;
use std::net::IpAddr;
use std::path::{self, Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use swapmeet_lab::{Lab, Plan};

use self::comparison::Device;
use self::devices::Selection;
use self::heap::{Heap, Source};
use self::loads::{LOADS, Load};
use self::machine::{Machine, Network};
use self::report::Table;
use self::swapping::Program;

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
    /// Only the rows whose names contain this, in any case. May be given several times
    #[arg(long)]
    rows: Vec<String>,
    /// The block devices to set up and compare. Ratios and their goals need the peer
    #[arg(long, value_delimiter = ',', default_value = "mirrored,packed,zram,peer")]
    devices: Vec<Device>,
    /// Further flags for each swapmeet that serves a block device, as in "--queues 2"
    #[arg(long, value_name = "FLAGS", default_value = "", allow_hyphen_values = true)]
    swapmeet_flags: String,
    /// vm.page-cluster, for the rows that swap. The kernel's default is 3
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u8).range(..=5))]
    page_cluster: u8,
    /// The fewest page faults to time in each measurement, however long they take
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u16).range(100..=2000))]
    faults: u16,
    /// How much the sort sorts
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(4..=48))]
    sort_mib: u16,
    /// Also show where the borrower's CPU time goes in each row of I/O, with perf
    #[arg(long)]
    profile: bool,
    /// The borrower's CPUs in the lab
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u8).range(1..))]
    cpus: u8,
    /// How packed volumes compress
    #[arg(long, default_value = "zstd", value_parser = ["zstd", "lz4", "none"])]
    compress: String,
    /// The heaps whose cost to measure. The other parts that need a heap use the first
    #[arg(long, value_delimiter = ',', default_value = "redis,python,postgresql,random")]
    heaps: Vec<Source>,
    /// How much of each heap to sample
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u64).range(1..=256))]
    sample_mib: u64,
    /// How much to store, for cost and footprint
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u64).range(16..=32768))]
    mib: u64,
    /// The numbers of donors on which to measure the cost
    #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "2,3,6,10")]
    #[arg(value_parser = value_parser!(u8).range(2..))]
    pools: Vec<u8>,
    /// How long a volume is left alone before its cost is read
    #[arg(long, default_value_t = 20)]
    quiet_seconds: u64,
    /// The least that each timed load writes to a packed volume, after a warm-up of half as much
    #[arg(long, default_value_t = 48, value_parser = value_parser!(u64).range(1..=1 << 20))]
    write_mib: u64,
    /// How many memservers each donor machine runs for a packed volume
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..=16))]
    memservers: u8,
    /// Where to write the figures as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Where to draw them as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Instead of the parts, measure how much memory a cluster of guests gains
    #[arg(long, conflicts_with_all = ["parts", "donors"])]
    cluster: bool,
    #[command(flatten)]
    capacity: capacity::Options,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// I/O, page faults, Redis and a sort on both layouts, zram and md-raid1 over NVMe/RDMA
    Rdma,
    /// The same over TCP, beside md-raid1 over NVMe/TCP
    UblkTcp,
    /// Only the Redis row of rdma
    #[value(alias = "packed-redis")]
    Redis,
    /// Only the I/O rows of rdma, and the RAM that an empty packed block device takes
    Packed,
    /// The available memory that a small guest loses to swap over RDMA
    Memory,
    /// fio on an NBD export over loopback, beside QEMU's mirror of two nbdkit servers
    Tcp,
    /// An idle daemon's CPU, and latency with many donors
    Scale,
    /// The pauses and the repair after a donor's end
    Recovery,
    /// The engine's CPU time for a page, with no network
    Engine,
    /// The pool that a packed volume holds for each byte of real heaps, beside mirroring
    Cost,
    /// The cost, with that of zram in a guest beside it
    Zram,
    /// What a packed volume takes when it is new, and after a discard of everything
    Footprint,
    /// The longest read of a packed volume while a donor is frozen
    Silence,
}

pub(crate) fn run(options: &Options, programs: &Path) -> Result<()> {
    // These are written last, so a mistake in a path would otherwise cost the whole run.
    for path in options.json.iter().chain(&options.chart) {
        let has_directory = path::absolute(path)?.parent().is_some_and(Path::is_dir);
        ensure!(
            has_directory && !path.is_dir(),
            "{path:?} must be a file in an existing directory"
        );
    }
    if options.cluster {
        return options.write_json(&capacity::run(
            &options.capacity,
            programs,
            options.chart.as_deref(),
        )?);
    }
    let rows = LOADS.iter().map(|it| it.name).chain(Program::ALL.map(Program::name));
    let rows = Vec::from_iter(rows);
    for words in &options.rows {
        ensure!(
            rows.iter().any(|it| contains(it, words)),
            "no row has {words:?}. The rows are {rows:?}"
        );
    }
    ensure!([0, 2].contains(&options.donors.len()), "--donors takes two addresses");
    let selections = [Network::Rdma, Network::Tcp].map(|it| Selection::new(options, it));
    let selections = Vec::from_iter(selections.into_iter().flatten());
    let wants_cost = options.wants(Part::Cost) || options.wants(Part::Zram);
    let wants_a_heap = !selections.is_empty() || options.wants(Part::Footprint);
    let sources =
        options.heaps.iter().take(if wants_cost { usize::MAX } else { wants_a_heap.into() });
    let heaps =
        sources.map(|&it| Heap::sample(it, options.sample_mib)).collect::<Result<Vec<_>>>()?;

    let mut tables = Vec::new();
    let mut keep = |table: Table| {
        println!("{table}");
        tables.push(table);
    };
    for selection in &selections {
        let run = |borrower: &Machine, donors: &[Machine], setting: &str| {
            devices::run(options, selection, borrower, donors, setting, &heaps[0])
        };
        keep(on_machines(options, programs, selection.network, run)?);
    }
    let others = [
        (Part::Tcp, native::compare as fn(&Options, &Path) -> _),
        (Part::Scale, native::scale),
        (Part::Recovery, recovery::run),
        (Part::Engine, native::engine),
        (Part::Silence, silence::run),
        (Part::Memory, memory::run),
    ];
    for (_, run) in others.into_iter().filter(|it| options.wants(it.0)) {
        keep(run(options, programs)?);
    }
    if options.wants(Part::Footprint) {
        keep(footprint::run(options, programs, &heaps[0])?);
    }
    if wants_cost {
        keep(cost::run(options, programs, &heaps)?);
    }
    ensure!(!tables.is_empty(), "these parts have none of the rows that --rows names");
    options.write_json(&tables)?;
    options.chart.as_ref().map_or(Ok(()), |path| report::chart(&tables).draw(path))
}

/// Gives `run` a borrower, two donors and a description of them. They are the machines of
/// `--donors`, or else QEMU guests, whose results count only if no kernel has failed.
fn on_machines(
    options: &Options,
    programs: &Path,
    network: Network,
    run: impl Fn(&Machine, &[Machine], &str) -> Result<Table>,
) -> Result<Table> {
    let run = |borrower: &Machine, donors: &[Machine], setting: &str| {
        let (kernel, rounds) = (borrower.run("uname -r")?, options.rounds);
        run(
            borrower,
            donors,
            &format!("{setting}. Linux {}, medians of {rounds} rounds", kernel.trim()),
        )
    };
    if !options.donors.is_empty() {
        let [one, other] = [0, 1].map(|it| Machine::real(Some(options.donors[it]), programs));
        // The borrower is cleaned up before the donors, whose RAM it is using.
        let (donors, borrower) = ([one?, other?], Machine::real(None, programs)?);
        let table = run(&borrower, &donors, "On real machines");
        drop(borrower);
        return table;
    }
    let (borrower_cpus, plan) = (options.cpus, Plan::with_donors(2));
    eprintln!("Booting a borrower and two donors.");
    Lab::run(
        Plan { borrower_mib: 768, borrower_cpus, parallel_cpus: true, ..plan },
        programs,
        |lab| {
            let donors = [0, 1].map(|it| Machine::guest(&lab.donors()[it]));
            let setting = match network {
                Network::Rdma => {
                    "Emulated by QEMU on Soft-RoCE, which says nothing about real NICs"
                }
                Network::Tcp => "Emulated by QEMU, which says nothing about real NICs",
            };
            run(&Machine::guest(lab.borrower()), &donors, setting)
        },
    )
}

impl Options {
    fn wants(&self, part: Part) -> bool {
        let is_default = self.parts.is_empty() && (self.donors.is_empty() || part == Part::Rdma);
        is_default || self.parts.contains(&part)
    }

    fn write_json(&self, tables: &[Table]) -> Result<()> {
        let Some(path) = &self.json else { return Ok(()) };
        Ok(fs::write(path, serde_json::to_string_pretty(tables)?)?)
    }

    fn wants_row(&self, name: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|words| contains(name, words))
    }

    fn loads(&self) -> impl Iterator<Item = &'static Load> {
        LOADS.iter().filter(|load| self.wants_row(load.name))
    }

    /// The selected devices, each once, in the order of the tables.
    fn devices(&self) -> Vec<Device> {
        Device::value_variants().iter().copied().filter(|it| self.devices.contains(it)).collect()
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

/// True if `name` contains `words`, in any case.
fn contains(name: &str, words: &str) -> bool {
    name.to_lowercase().contains(&words.to_lowercase())
}
