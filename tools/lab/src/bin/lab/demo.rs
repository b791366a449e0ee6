//! The demonstration: a workload twice the borrower's RAM lives through the death of a donor.

use std::path::Path;

use anyhow::Result;
use swapmeet_lab::{Lab, MIB, Plan, Pool, Served};

const PLAN: Plan = Plan::with_donors(3);
const WORKLOAD_MIB: u64 = 2 * PLAN.borrower_mib;
/// What each donor lends. Two donors can hold both copies, so repair has room after one dies.
const LEND_MIB: u64 = WORKLOAD_MIB;

/// The workload's progress line at which a donor is killed. By then, every donor holds pages that
/// are no longer in the borrower's RAM.
const KILL_AT: &str = "fill 80%";

pub(crate) fn run(programs: &Path) -> Result<()> {
    println!(
        "Booting {} donors, and a borrower with {} MiB of RAM and no disk, in QEMU.",
        PLAN.donors, PLAN.borrower_mib
    );
    Lab::run(PLAN, programs, show)?;
    println!("\nA donor died in mid-run, and the workload lost nothing.");
    Ok(())
}

fn show(lab: &Lab) -> Result<()> {
    println!("\ndonors$ memserver --lend {LEND_MIB}M ...");
    let pool = Pool::start(lab, LEND_MIB)?;
    println!("borrower$ swapmeet swap --size {WORKLOAD_MIB}M ...");
    let swap = pool.swap(&format!("--size {WORKLOAD_MIB}M"))?;
    println!("{}", swap.device);

    println!("\nA workload fills {WORKLOAD_MIB} MiB, then checks every page. Sizes are in MiB.\n");
    println!("{:<12} {:>7} {:>8}  {:<9} slabs held", "workload", "in RAM", "swapped", "volume");
    let mut workload =
        lab.borrower().spawn(&format!("lab-guest workload {WORKLOAD_MIB} --rewrites 0"))?;
    while let Some(progress) = workload.next_line()? {
        if !progress.ends_with('%') {
            println!("\nThe workload says: {progress}.");
        } else if let Some(figures) = figures(&swap, workload.pid())? {
            println!("{progress:<12} {figures}");
        }
        if progress == KILL_AT {
            let victim = &lab.donors()[0];
            victim.kill();
            println!("--- pulled the plug on {} ---", victim.name());
        }
    }
    workload.succeed()?;

    println!("\nborrower$ swapmeet status");
    print!("{}", lab.borrower().run("swapmeet status")?);
    Ok(())
}

/// One row of the progress table: how much of the workload is in RAM and in swap, and what each
/// donor holds. Returns `None` if the workload has ended.
fn figures(swap: &Served, workload: u32) -> Result<Option<String>> {
    let file = format!("/proc/{workload}/status");
    let mib = |field| swap.borrower.memory_figure(&file, field).map(|bytes| bytes / MIB);
    let (Ok(resident), Ok(swapped)) = (mib("RssAnon"), mib("VmSwap")) else { return Ok(None) };

    let status = swap.status()?;
    let state = format!("{:?}", status.state).to_lowercase();
    let donors: Vec<_> = (status.donors.iter())
        .map(|donor| match donor.reachable {
            true => format!("{} {:<4}", donor.name, donor.held_bytes / MIB),
            false => format!("{} gone", donor.name),
        })
        .collect();
    Ok(Some(format!("{resident:>7} {swapped:>8}  {state:<9} {}", donors.join("  "))))
}
