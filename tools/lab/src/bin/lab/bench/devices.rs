//! Compares swapmeet's two layouts with zram and with the peer, as block devices of one borrower.
//!
//! `testbed.rs` sets the devices up, and `block.rs` and `swapping.rs` measure the rows. This file
//! selects the rows, and adds the figures that put them in scale.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};

use super::comparison::Device;
use super::heap::Heap;
use super::loads::{LOADS, Load, VOLUME_MIB};
use super::machine::{Machine, Network};
use super::report::Table;
use super::swapping::{self, Program};
use super::testbed::{Testbed, Volume};
use super::{Options, Part, block, footprint};

/// The rows to measure on one network.
pub(super) struct Selection {
    pub(super) network: Network,
    loads: Vec<&'static Load>,
    programs: Vec<Program>,
}

impl Selection {
    /// The rows that `options` ask for on `network`, unless there are none.
    pub(super) fn new(options: &Options, network: Network) -> Option<Self> {
        let is_rdma = network == Network::Rdma;
        let wants_all = options.wants(if is_rdma { Part::Rdma } else { Part::UblkTcp });
        let wants_loads = wants_all || is_rdma && options.wants(Part::Packed);
        let wants_redis = is_rdma && options.wants(Part::Redis);
        let loads = Vec::from_iter(options.loads().filter(|_| wants_loads));
        let programs = Vec::from_iter(Program::ALL.into_iter().filter(|&it| {
            (wants_all || wants_redis && it == Program::Redis) && options.wants_row(it.name())
        }));
        (!loads.is_empty() || !programs.is_empty()).then_some(Self { network, loads, programs })
    }
}

pub(super) fn run<'a>(
    options: &'a Options,
    Selection { network, loads, programs }: &Selection,
    borrower: &'a Machine<'a>,
    donors: &'a [Machine<'a>],
    setting: &str,
    heap: &Heap,
) -> Result<Table> {
    let testbed = Testbed::start(options, borrower, donors, *network, heap)?;
    let mut table = new_table(&testbed, setting, heap);
    if !loads.is_empty() {
        let compare = || block::compare(&testbed, loads, &mut table);
        let busy = memservers_percent(&testbed, compare)?;
        if options.rows.is_empty() {
            let idle = memservers_percent(&testbed, || add_floors(&testbed, &mut table))?;
            for (volume, (busy, idle)) in testbed.volumes.iter().zip(busy.into_iter().zip(idle)) {
                let name = format!("The CPU of the {} volume's memservers", volume.layout.name());
                table.add(format!("{name}, through the rows of I/O"), busy, "%");
                table.add(format!("{name}, with no requests"), idle, "%");
            }
            add_ram(&testbed, &mut table)?;
        }
    }
    if !programs.is_empty() {
        swapping::compare(&testbed, programs, heap, &mut table)?;
    }
    Ok(table)
}

fn new_table(testbed: &Testbed, setting: &str, heap: &Heap) -> Table {
    let Options { seconds, write_mib, compress, page_cluster, swapmeet_flags, .. } =
        testbed.options;
    let (name, fabric) = match testbed.network {
        Network::Rdma => ("RDMA", "RDMA"),
        Network::Tcp => ("ublk over TCP", "TCP"),
    };
    let mut method = format!(
        "{setting} of {seconds} s. The peer is md-raid1 over NVMe/{fabric}. Pages are those of {}, \
         of which zstd -1 leaves {:.2}. vm.page-cluster is {page_cluster}.",
        heap.name, heap.share
    );
    if let Some(packed) = testbed.volume(Device::Packed) {
        method += &format!(
            " The packed volume has {compress} and {} donors. Its writes are timed over at least \
             {write_mib} MiB, after half as much to fill its stage.",
            packed.cluster.memservers.len()
        );
    }
    if !swapmeet_flags.is_empty() {
        method += &format!(" swapmeet is given `{swapmeet_flags}`.");
    }
    Table::new(name, method)
}

/// Runs `work`. Returns the percentage of a CPU that each volume's memservers used meanwhile.
fn memservers_percent(testbed: &Testbed, work: impl FnOnce() -> Result<()>) -> Result<Vec<f64>> {
    let seconds = || -> Result<Vec<f64>> {
        testbed.volumes.iter().map(|it| it.cluster.memservers_seconds()).collect()
    };
    let (before, start) = (seconds()?, Instant::now());
    work()?;
    let used = seconds()?.into_iter().zip(before).map(|(after, before)| after - before);
    Ok(used.map(|it| 100.0 * it / start.elapsed().as_secs_f64()).collect())
}

/// Adds the lower bounds of a read's latency.
fn add_floors(testbed: &Testbed, table: &mut Table) -> Result<()> {
    if testbed.network == Network::Rdma {
        table.add("Floor: a raw RDMA read of 4 KiB", raw_read_us(testbed)?, "µs");
    }
    table.add("Floor: a read from a ublk device that does nothing", null_read_us(testbed)?, "µs");
    Ok(())
}

fn raw_read_us(Testbed { borrower, donors, .. }: &Testbed) -> Result<f64> {
    let (donor, command) = (&donors[0], "ib_read_lat --rdma_cm --size 4096 --iters 1000 -F");
    donor.start("perftest", &format!("stdbuf -oL {command}"), "Waiting")?;
    let output = borrower.run(&format!("sleep 1; {command} {}", donor.address))?;
    let figures = output.lines().find(|line| line.trim_start().starts_with("4096"));
    let typical = figures.and_then(|line| line.split_whitespace().nth(4)?.parse().ok());
    typical.with_context(|| format!("ib_read_lat printed {output}"))
}

fn null_read_us(testbed: &Testbed) -> Result<f64> {
    let command = format!("lab-guest null {VOLUME_MIB}");
    testbed.borrower.run("modprobe ublk_drv")?;
    let (_, device) = testbed.borrower.start("null", &command, "/dev/ublkb")?;
    let number = device.trim_start_matches("/dev/ublkb");
    testbed.borrower.run(&format!("echo none >/sys/block/ublkb{number}/queue/scheduler"))?;
    let report = block::run(testbed, &device, &LOADS[0], "");
    testbed.borrower.run(&format!("lab-guest remove-null {number}"))?;
    Ok(report?.run.median_us)
}

/// Adds the borrower's RAM for each volume, and on request for two empty ones.
fn add_ram(testbed: &Testbed, table: &mut Table) -> Result<()> {
    for volume in &testbed.volumes {
        let name = volume.layout.name();
        let mib = ram_mib(testbed, volume, name, volume.parent)?;
        table.add(format!("The borrower's RAM for the {name} volume"), mib, "MiB");
    }
    if let Some(volume) = testbed.volume(Device::Packed)
        && testbed.options.wants(Part::Packed)
        && testbed.network == Network::Rdma
    {
        let [packed, mirrored] = footprint::EMPTY.map(|it| empty_ram_mib(testbed, volume, it));
        footprint::compare_ram(table, [packed?, mirrored?]);
    }
    Ok(())
}

/// The borrower's RAM for an empty block device with `flags`, in the same pool as `volume`.
fn empty_ram_mib(testbed: &Testbed, volume: &Volume, flags: &str) -> Result<f64> {
    let (parent, _) = volume.cluster.serve("empty", &format!("scratch empty {flags}"))?;
    let mib = ram_mib(testbed, volume, "empty", parent)?;
    testbed.borrower.run(&format!(
        "swapmeet detach empty --run-dir .; while test -e /proc/{parent}/exe; do sleep 0.1; done"
    ))?;
    Ok(mib)
}

/// The RAM of the daemon that serves `name`, in the same pool as `volume`.
fn ram_mib(testbed: &Testbed, volume: &Volume, name: &str, parent: u32) -> Result<f64> {
    let pids = [parent, volume.cluster.status(name)?.worker_pid];
    let script = footprint::ram_script(pids, Path::new(&format!("{name}.state")));
    Ok(testbed.borrower.run(&script)?.trim().parse()?)
}
