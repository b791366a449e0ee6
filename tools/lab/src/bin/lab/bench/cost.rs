//! Measures a volume's *cost*, the bytes of the pool that it holds for each byte that it stores,
//! natively and with real heaps. Mirroring and zram are measured on the same pages.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{Lab, MIB, PAGE, Plan, State, Status};

use super::heap::Heap;
use super::report::{Grid, Table};
use super::{Options, Part};

/// On this many donors, the pool should hold at most [`BOUND_PER_SHARE`] times what zstd leaves of
/// the pages, plus [`BOUND_SLACK_MIB`].
const JUDGED_DONORS: u8 = 6;
const BOUND_PER_SHARE: f64 = 1.6;
const BOUND_SLACK_MIB: f64 = 32.0;
const OVERWRITES: u64 = 2;
const DEPTH: usize = 32;
const REQUEST_PAGES: u64 = 256;

/// A scratch volume in a pool of its own, filled with a heap's pages.
pub(super) struct Filled<'a> {
    _daemon: Daemon,
    pub(super) pool: LocalPool,
    heap: &'a Heap,
    /// Which page of the heap each page of the volume holds.
    contents: Vec<u64>,
}

pub(super) fn run(options: &Options, programs: &Path, heaps: &[Heap]) -> Result<Table> {
    let Options { mib, quiet_seconds, sample_mib, compress, .. } = options;
    let method = format!(
        "Bytes held for each byte stored. Natively by NBD with {compress}: {mib} MiB is written, \
         overwritten {OVERWRITES} times at random, left for {quiet_seconds} s, and verified. It \
         is a sample of up to {sample_mib} MiB, repeated. The share is what zstd -1 leaves of each \
         page alone. zram has zstd, and is given the sample once, in a guest."
    );
    let mut table = Table::new("Cost", method);
    let packed = format!("--size 16M --max {mib}M --compress {compress}");
    let mirrored = format!("--size {mib}M --layout mirrored");
    let (statuses, mirror, zram) = thread::scope(|scope| -> Result<_> {
        // Each volume waits out its quiet time on a thread, while the next volume is written.
        let start = |heap, donors, flags: &str| -> Result<_> {
            let mut volume = Filled::new(programs, donors, flags, heap, *mib)?;
            volume.overwrite()?;
            Ok(scope.spawn(move || volume.status_after(Duration::from_secs(*quiet_seconds))))
        };
        let mut waiting = Vec::new();
        for heap in heaps {
            for &donors in &options.pools {
                waiting.push(start(heap, donors, &packed)?);
            }
        }
        // A mirror's cost depends neither on its pages nor on the number of donors.
        waiting.push(start(&heaps[0], JUDGED_DONORS, &mirrored)?);
        let zram = options.wants(Part::Zram).then(|| zram(programs, heaps)).transpose()?;
        let statuses =
            waiting.into_iter().map(|it| it.join().map_err(|_| anyhow!("it panicked"))?);
        let mut statuses = statuses.collect::<Result<Vec<_>>>()?;
        let mirror = statuses.pop().context("the mirror was not measured")?;
        Ok((statuses, mirror, zram))
    })?;

    let cost = |status: &Status| status.held_bytes as f64 / (mib * MIB) as f64;
    let pools = options.pools.iter().zip(&statuses).map(|(donors, status)| {
        format!("{donors} donors, {}", status.stripe.as_deref().unwrap_or("?"))
    });
    let mut grid = Grid::new(["Heap".into(), "Share".into()].into_iter().chain(pools));
    grid.columns.push("Mirrored".into());
    grid.columns.extend(zram.is_some().then(|| "zram".into()));
    for (number, (heap, statuses)) in
        heaps.iter().zip(statuses.chunks(options.pools.len())).enumerate()
    {
        let costs = statuses.iter().chain([&mirror]).map(cost);
        let zram = zram.as_ref().map(|it| it[number]);
        grid.add(heap.name, [heap.share].into_iter().chain(costs).chain(zram));
        if let Some(judged) = options.pools.iter().position(|&it| it == JUDGED_DONORS) {
            let held_mib = statuses[judged].held_bytes as f64 / MIB as f64;
            let bound_mib = BOUND_PER_SHARE * heap.share * *mib as f64 + BOUND_SLACK_MIB;
            let name = format!("{} on {JUDGED_DONORS} donors, the pool held", heap.name);
            table.at_most(name, held_mib, bound_mib, "MiB");
        }
    }
    table.grid = Some(grid);
    Ok(table)
}

/// The RAM that zram takes for each further byte of each heap. zram is first given a part of the
/// heap that is not counted, since its allocator starts with a few MiB of partly used blocks. Those
/// would add much to the cost of a sample, and little to that of a whole volume.
fn zram(programs: &Path, heaps: &[Heap]) -> Result<Vec<f64>> {
    // The positions of two fields in zram's `mm_stat`.
    const ORIG_DATA_SIZE: usize = 0;
    const MEM_USED_TOTAL: usize = 2;
    eprintln!("Booting a guest for zram.");
    let largest_bytes = heaps.iter().map(|it| it.pages.len() * PAGE).max().unwrap_or(0);
    let largest_mib = (largest_bytes as u64).div_ceil(MIB);
    let plan =
        Plan { borrower_mib: 256 + 2 * largest_mib, borrower_cpus: 1, ..Plan::with_donors(0) };
    Lab::run(plan, programs, |lab| {
        let measure = |heap: &Heap| {
            let (bytes, path) = (heap.pages.len() * PAGE, heap.path().display());
            let mm_stats = lab.borrower().run(&format!(
                "modprobe zram; cd /sys/block/zram0
                 echo 1 >reset; echo zstd >comp_algorithm; echo {} >disksize
                 write='dd of=/dev/zram0 bs=1M iflag=fullblock oflag=direct status=none'
                 $write seek={largest_mib} count={} <'{path}'; cat mm_stat
                 $write <'{path}'; cat mm_stat",
                2 * largest_mib * MIB,
                largest_mib.div_ceil(4),
            ))?;
            let growth = |field| {
                let figure = |line: &str| line.split_whitespace().nth(field)?.parse().ok();
                let figures: Vec<usize> = mm_stats.lines().map(figure).collect::<Option<_>>()?;
                figures.get(1)?.checked_sub(figures[0])
            };
            match (growth(ORIG_DATA_SIZE), growth(MEM_USED_TOTAL)) {
                (Some(stored), Some(used)) if stored == bytes => Ok(used as f64 / bytes as f64),
                _ => Err(anyhow!("zram was given {bytes} bytes, and its mm_stat was {mm_stats}")),
            }
        };
        heaps.iter().map(measure).collect()
    })
}

impl<'a> Filled<'a> {
    /// The volume's name.
    pub(super) const NAME: &'static str = "heap";

    /// Starts `donors` donors and a scratch volume with `flags`, and writes its first `mib`.
    pub(super) fn new(
        programs: &Path,
        donors: u8,
        flags: &str,
        heap: &'a Heap,
        mib: u64,
    ) -> Result<Self> {
        // Lend so much that no volume is ever short of room. A donor uses only what is held.
        let pool =
            LocalPool::start(programs, &vec![64 + 8 * mib / u64::from(donors); donors.into()])?;
        pool.wait_for_donors()?;
        let daemon = pool.scratch(Self::NAME, flags)?;
        let (mut export, pages) = (pool.connect(Self::NAME)?, mib * MIB / PAGE as u64);
        for start in (0..pages / REQUEST_PAGES).map(|it| it * REQUEST_PAGES) {
            let request = Vec::from_iter((start..start + REQUEST_PAGES).map(|it| *heap.page(it)));
            export.write_at(start * PAGE as u64, request.as_flattened())?;
        }
        Ok(Self { _daemon: daemon, pool, heap, contents: (0..pages).collect() })
    }

    /// Writes random pages of the heap to random places, [`OVERWRITES`] times the volume's worth.
    fn overwrite(&mut self) -> Result<()> {
        let (mut export, start) = (self.pool.connect(Self::NAME)?, Instant::now());
        let pages = self.contents.len();
        for _ in 0..OVERWRITES * (pages / DEPTH) as u64 {
            let mut batch: Vec<(u64, &[u8])> = Vec::new();
            while batch.len() < DEPTH {
                // Two writes to one page must not be in flight together, since either could win.
                let place = fastrand::usize(..pages);
                if batch.iter().all(|it| it.0 != place as u64) {
                    self.contents[place] = fastrand::u32(..).into();
                    batch.push((place as u64, self.heap.page(self.contents[place])));
                }
            }
            export.write_scattered(&batch)?;
        }
        self.report(&format!("overwritten in {:.1?}", start.elapsed())).map(drop)
    }

    /// The volume's status after `quiet`. Fails unless every page is then right.
    fn status_after(self, quiet: Duration) -> Result<Status> {
        thread::sleep(quiet);
        let status = self.report("after the quiet time")?;
        // A volume that lacks some parity would seem cheaper than it is.
        ensure!(status.state == State::Healthy, "the volume is not healthy: {status:?}");
        let mut export = self.pool.connect(Self::NAME)?;
        let mut pages = vec![[0; PAGE]; usize::try_from(REQUEST_PAGES)?];
        for (request, contents) in (0..).zip(self.contents.chunks(pages.len())) {
            let start = request * REQUEST_PAGES;
            export.read_at(start * PAGE as u64, pages.as_flattened_mut())?;
            for ((number, found), &wanted) in (start..).zip(&pages).zip(contents) {
                ensure!(
                    found == self.heap.page(wanted),
                    "page {number} of {} is wrong",
                    self.heap.name
                );
            }
        }
        Ok(status)
    }

    fn report(&self, when: &str) -> Result<Status> {
        let status = self.pool.status(Self::NAME)?;
        let [held, compressed, cleaned] =
            [status.held_bytes, status.compressed_bytes, status.cleaned_bytes].map(|it| it / MIB);
        eprintln!(
            "{} on {} donors, {}, {when}: {held} MiB held, {compressed} compressed, \
             {cleaned} cleaned",
            self.heap.name,
            self.pool.donors.len(),
            status.stripe.as_deref().unwrap_or("mirrored"),
        );
        Ok(status)
    }
}
