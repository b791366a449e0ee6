//! Compares a packed volume with a mirrored one over RDMA. Both are block devices in one pool, and
//! hold the pages of a real heap.

use std::path::Path;
use std::time::Duration;
use std::{mem, thread};

use anyhow::{Result, ensure};
use swapmeet_lab::{MIB, State, wait_until};

use super::cluster::Cluster;
use super::fio::{self, ROWS, Run, VOLUME_MIB};
use super::heap::Heap;
use super::machine::{CPU_LINE, Machine, busy_seconds};
use super::report::Table;
use super::{Options, Part, footprint, redis};

/// The names of the two volumes.
const SIDES: [&str; 2] = ["packed", "mirrored"];
/// Reads keep to this much of a volume. The pages that were written last may still be in the stage,
/// where reading them needs no donor.
const READ_MIB: u64 = VOLUME_MIB * 3 / 4;
const READ_BOUND: f64 = 0.9;
/// The cleaner counts as stopped once it has written nothing for this long.
const SETTLED_AFTER: Duration = Duration::from_secs(2);
const SEQUENTIAL: &str = "--request-pages 32 --depth 4";

/// A load of writes.
pub(super) struct Writes {
    pub(super) name: &'static str,
    /// The options of `lab-guest load`.
    load: &'static str,
    /// The least that the packed volume's speed should be, as a multiple of the mirror's.
    bound: f64,
    needs_cleaner: bool,
}

pub(super) static WRITES: [Writes; 2] = [
    Writes {
        name: "Sequential 128 KiB writes, depth 4",
        load: SEQUENTIAL,
        bound: 1.5,
        needs_cleaner: false,
    },
    Writes {
        name: "Random 4 KiB overwrites, depth 32",
        load: "--random --depth 32",
        bound: 1.0,
        needs_cleaner: true,
    },
];

struct Bench<'a> {
    options: &'a Options,
    cluster: Cluster<'a>,
    devices: [String; 2],
}

pub(super) fn run<'a>(
    options: &'a Options,
    borrower: &'a Machine<'a>,
    donors: &'a [Machine<'a>],
    setting: &str,
    heap: &Heap,
) -> Result<Vec<Table>> {
    let Options { memservers, compress, seconds, write_mib, .. } = options;
    let lend_mib = 3 * VOLUME_MIB / u64::from(*memservers) + 16;
    let cluster = Cluster::start(borrower, donors, *memservers, lend_mib)?;
    let setting = format!(
        "{setting}, {} donors on {} machines, {compress}, and the pages of {}, of which zstd -1 \
         leaves {:.2}.",
        cluster.memservers.len(),
        donors.len(),
        heap.name,
        heap.share
    );
    let method = format!(
        "{setting} Reads last {seconds} s. Writes are timed over {write_mib} MiB, once the packed \
         volume's stage is full."
    );
    let (mut table, mut tables) = (Table::new("Packed", method), Vec::new());
    table.sides = SIDES;
    if options.wants(Part::Packed) && options.rows.is_empty() {
        let [packed, mirrored] = footprint::EMPTY.map(|flags| empty_ram_mib(&cluster, flags));
        footprint::compare_ram(&mut table, [packed?, mirrored?]);
    }
    // Give the packed volume a small `--size`. With all of its size backed, it would have so much
    // spare room that its cleaner had little to do.
    let packed = format!("--size 16M --max {VOLUME_MIB}M --compress {compress}");
    let mirrored = format!("--size {VOLUME_MIB}M --layout mirrored");
    let devices = [
        cluster.serve(SIDES[0], &format!("scratch {} {packed}", SIDES[0]))?.1,
        cluster.serve(SIDES[1], &format!("scratch {} {mirrored}", SIDES[1]))?.1,
    ];
    let bench = Bench { options, cluster, devices };
    if options.wants(Part::Packed) {
        borrower.run(&format!("cp '{}' heap", heap.path().display()))?;
        tables.push(bench.compare(table)?);
    }
    if options.wants(Part::PackedRedis) {
        let table = Table::new("Redis, packed", format!("{setting} Each value is from one page."));
        let sides = ["on the packed volume", "on the mirrored volume"];
        let (mut table, ratio) =
            redis::compare(options, borrower, &bench.devices, sides, Some(heap), table)?;
        table.at_least("GETs on the packed volume", ratio, 1.0, "times the mirror");

        tables.push(table);
    }
    // Check that neither volume has lost a donor, which would have made it unfairly fast.
    for name in SIDES {
        let status = bench.cluster.status(name)?;
        ensure!(status.state == State::Healthy, "{name} is not healthy after the run: {status:?}");
    }
    Ok(tables)
}

/// The borrower's RAM for an empty block device with `flags`, whose daemon locks all its memory.
fn empty_ram_mib(cluster: &Cluster, flags: &str) -> Result<f64> {
    let (parent, _) = cluster.serve("empty", &format!("scratch empty {flags}"))?;
    let pids = [parent, cluster.status("empty")?.worker_pid];
    let mib = cluster.borrower.run(&footprint::ram_script(pids, Path::new("empty.state")))?;
    cluster.borrower.run(&format!(
        "swapmeet detach empty --run-dir .; while test -e /proc/{parent}/exe; do sleep 0.1; done"
    ))?;
    Ok(mib.trim().parse()?)
}

impl Bench<'_> {
    fn compare(&self, mut table: Table) -> Result<Table> {
        let Self { options, cluster, devices } = self;
        eprintln!("Filling both.");
        (0..2).try_for_each(|side| self.write(side, SEQUENTIAL, VOLUME_MIB).map(drop))?;
        self.settle()?;
        for row in [&ROWS[0], &ROWS[2]].into_iter().filter(|it| it.name.contains(&options.rows)) {
            let job = format!("{} --size={READ_MIB}m", row.job(options));
            let read =
                |side: usize| cluster.with_donors_seconds(|| cluster.fio(&devices[side], &job));
            table.judge(fio::compare_row(options, row.name, SIDES, read)?, READ_BOUND);
        }
        for writes in WRITES.iter().filter(|it| it.name.contains(&options.rows)) {
            self.compare_writes(writes, &mut table)?;
        }
        let status = cluster.status(SIDES[0])?;
        let name =
            format!("The cost at the end, with stripes of {}", status.stripe.unwrap_or_default());
        table.add(name, status.held_bytes as f64 / status.written_bytes as f64, "bytes a byte");
        Ok(table)
    }

    fn compare_writes(&self, writes: &Writes, table: &mut Table) -> Result<()> {
        let Self { options, cluster, .. } = self;
        // The warm-up fills the stage, so the timed writes go only as fast as the stage empties. It
        // also uses up the room that the cleaner has made since the last turn.
        let (mib, warm_up_mib) = (options.write_mib, options.write_mib / 2);
        let (mut cleaned_bytes, mut least_bytes) = (0, u64::MAX);
        let row = fio::compare_row(options, writes.name, SIDES, |side| {
            if side == 1 {
                return cluster.with_donors_seconds(|| self.write(side, writes.load, mib));
            }
            let load = format!("{} --warm-up-mib {warm_up_mib}", writes.load);
            let before = cluster.status(SIDES[0])?.cleaned_bytes;
            let (run, cpu) = cluster.with_donors_seconds(|| self.write(side, &load, mib))?;
            let bytes = cluster.status(SIDES[0])?.cleaned_bytes - before;
            (cleaned_bytes, least_bytes) = (cleaned_bytes + bytes, least_bytes.min(bytes));
            self.settle()?;
            Ok((run, cpu.map(|it| it * mib as f64 / (mib + warm_up_mib) as f64)))
        })?;
        let status = cluster.status(SIDES[0])?;
        let share = status.compressed_bytes as f64 / status.written_bytes as f64;
        let written_bytes = share * (u64::from(options.rounds) * (mib + warm_up_mib) * MIB) as f64;
        let name = format!("{}: the cleaner wrote", writes.name);
        table.add(name, cleaned_bytes as f64 / written_bytes, "times what the load did");
        if writes.needs_cleaner {
            let name = format!("{}: the least cleaned in any round", writes.name);
            table.at_least(name, least_bytes as f64 / MIB as f64, 1.0, "MiB");
        }
        table.judge(row, writes.bound);
        Ok(())
    }

    /// Writes `mib` of the heap's pages. Returns the results, and the borrower's CPU seconds.
    fn write(&self, side: usize, load: &str, mib: u64) -> Result<(Run, f64)> {
        let output = self.cluster.borrower.run(&format!(
            "{CPU_LINE}; lab-guest load {} heap --mib {mib} {load}; {CPU_LINE}",
            self.devices[side]
        ))?;
        let lines = Vec::from_iter(output.lines());
        ensure!(lines.len() == 3, "the load printed {output}");
        Ok((serde_json::from_str(lines[1])?, busy_seconds(lines[2]) - busy_seconds(lines[0])))
    }

    /// Waits until the packed volume's cleaner has stopped, since it would slow the mirror's turn.
    fn settle(&self) -> Result<()> {
        let mut cleaned_bytes = None;
        wait_until("the cleaner stops", || {
            if cleaned_bytes.is_some() {
                thread::sleep(SETTLED_AFTER);
            }
            let now = Some(self.cluster.status(SIDES[0])?.cleaned_bytes);
            Ok(mem::replace(&mut cleaned_bytes, now) == now)
        })
    }
}
