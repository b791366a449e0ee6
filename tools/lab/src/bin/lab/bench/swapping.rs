//! The rows in which programs swap to each device: page faults, Redis and a sort.

use anyhow::{Context, Result};
use serde_json::Value;

use super::comparison::{Column, Comparison, Device, Kind};
use super::heap::Heap;
use super::redis::{self, Redis};
use super::report::Table;
use super::testbed::Testbed;

/// The cgroup of the program that is measured.
const GROUP: &str = "/sys/fs/cgroup/swapmeet-bench";
/// The cgroup of the process that swaps out beside it. With a cgroup of its own, that process does
/// all the reclaim, and the measured faults do none.
const WRITER_GROUP: &str = "/sys/fs/cgroup/swapmeet-bench-writer";
/// How much is swapped out to a packed volume after the pages that are to be touched. That pushes
/// them out of its stage, where reading them would need no donor.
const FLUSH_MIB: u64 = 8;
/// The most that a fault's p99 under swap-out should be, as a multiple of the peer's.
const FAULT_P99_GOAL: f64 = 0.5;
/// The least that Redis's GETs a second should be, as a multiple of those on the peer.
const REDIS_RATE_GOAL: f64 = 1.5;
/// The most that Redis's p99 should be, as a multiple of that on the peer.
const REDIS_P99_GOAL: f64 = 1.0;

// The keys of these columns are those that `lab-guest` prints.
const P99: Column = Column::new("p99_us", "p99, µs", Kind::Time);
const MEDIAN: Column = Column::new("median_us", "Median, µs", Kind::Time);
const MAJOR_FAULTS: Column = Column::new("major_faults", "Major faults", Kind::Detail);
const TOUCHES: Column = Column::new("touches", "Pages touched", Kind::Detail);
const SWAP_OUT: Column = Column::new("swap_out_mib_per_second", "Swap-out, MiB/s", Kind::Rate);
static FAULT_COLUMNS: [Column; 4] = [P99, MEDIAN, MAJOR_FAULTS, TOUCHES];
static SWAP_OUT_COLUMNS: [Column; 5] = [P99, MEDIAN, MAJOR_FAULTS, TOUCHES, SWAP_OUT];
static SORT_COLUMNS: [Column; 2] = [Column::new("seconds", "Time, s", Kind::Time), MAJOR_FAULTS];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Program {
    Faults,
    FaultsUnderSwapOut,
    Redis,
    Sort,
}

impl Program {
    pub(super) const ALL: [Self; 4] =
        [Self::Faults, Self::FaultsUnderSwapOut, Self::Redis, Self::Sort];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Faults => "Page fault, alone",
            Self::FaultsUnderSwapOut => "Page fault, under swap-out",
            Self::Redis => "Redis",
            Self::Sort => "Sort",
        }
    }
}

/// Measures `programs`, and adds them to `table`. This destroys what the devices hold.
pub(super) fn compare(
    testbed: &Testbed,
    programs: &[Program],
    heap: &Heap,
    table: &mut Table,
) -> Result<()> {
    let Testbed { options, borrower, .. } = testbed;
    borrower.restore_later("/proc/sys/vm/page-cluster")?;
    let paths = options.devices().into_iter().map(|it| testbed.path(it));
    borrower.change(
        &format!(
            "echo {} >/proc/sys/vm/page-cluster
             echo +memory >/sys/fs/cgroup/cgroup.subtree_control",
            options.page_cluster
        ),
        &format!(
            "for it in {}; do swapoff $it; done; rmdir {GROUP} {WRITER_GROUP}",
            paths.collect::<Result<Vec<_>>>()?.join(" ")
        ),
    )?;
    for &program in programs {
        let name = program.name();
        let row = match program {
            Program::Faults => faults(testbed, name, &FAULT_COLUMNS, "")?,
            Program::FaultsUnderSwapOut => {
                faults(testbed, name, &SWAP_OUT_COLUMNS, &format!("--writer {WRITER_GROUP}"))?
            }
            Program::Redis => {
                let redis = Redis::new(borrower, heap, GROUP)?;
                testbed.compare(name, &redis::COLUMNS, |device| {
                    with_swap(testbed, device, || redis.measure(options.seconds))
                })?
            }
            Program::Sort => compare_command(testbed, name, &SORT_COLUMNS, |_| {
                format!("lab-guest sort heap {GROUP} --mib {}", options.sort_mib)
            })?,
        };
        let goals: &[f64] = match program {
            Program::FaultsUnderSwapOut => &[FAULT_P99_GOAL],
            Program::Redis => &[REDIS_RATE_GOAL, REDIS_P99_GOAL],
            Program::Faults | Program::Sort => &[],
        };
        for layout in Device::LAYOUTS {
            (0..).zip(goals).for_each(|(column, &goal)| table.judge(&row, layout, column, goal));
        }
        table.rows.push(row);
    }
    Ok(())
}

fn faults<const N: usize>(
    testbed: &Testbed,
    name: &'static str,
    columns: &'static [Column; N],
    flags: &str,
) -> Result<Comparison> {
    let (seconds, faults) = (testbed.options.seconds, testbed.options.faults);
    compare_command(testbed, name, columns, |device| {
        let flush_mib = if device == Device::Packed { FLUSH_MIB } else { 0 };
        format!(
            "lab-guest faults heap {GROUP} --seconds {seconds} --faults {faults} \
             --flush-mib {flush_mib} {flags}"
        )
    })
}

/// Measures a `command` that prints the figures of `columns` as JSON.
fn compare_command<const N: usize>(
    testbed: &Testbed,
    name: &'static str,
    columns: &'static [Column; N],
    command: impl Fn(Device) -> String,
) -> Result<Comparison> {
    testbed.compare(name, columns, |device| {
        let report: Value = with_swap(testbed, device, || testbed.borrower.json(&command(device)))?;
        let mut figures = [0.0; N];
        for (figure, Column { key, .. }) in figures.iter_mut().zip(columns) {
            *figure = report[key].as_f64().with_context(|| format!("{report} lacks {key}"))?;
        }
        Ok(figures)
    })
}

/// Runs `work` with `device` as swap, and with new cgroups. `work` must end its processes.
fn with_swap<T>(testbed: &Testbed, device: Device, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let path = testbed.path(device)?;
    // `swapmeet swap` has the kernel discard freed pages. The other devices are faster without.
    let discard = if device.is_swapmeet() { "--discard" } else { "" };
    testbed.borrower.run(&format!(
        "mkdir {GROUP} {WRITER_GROUP}
         mkswap --quiet {path}; swapon {discard} --priority 32767 {path}"
    ))?;
    let outcome = work()?;
    testbed.borrower.run(&format!("swapoff {path}; rmdir {GROUP} {WRITER_GROUP}"))?;
    testbed.settle(device)?;
    Ok(outcome)
}
