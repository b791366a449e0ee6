//! The demonstration: a workload twice the borrower's RAM swaps to a packed volume, and lives
//! through the death of a donor.

use std::path::Path;

use anyhow::{Context, Result};
use swapmeet_lab::stamp::PAGES_PER_RANDOM_PAGE;
use swapmeet_lab::{Lab, MIB, Plan, Pool, Served, Status};

const PLAN: Plan = Plan { donor_mib: 384, ..Plan::with_donors(4) };
const WORKLOAD_MIB: u64 = 2 * PLAN.borrower_mib;
/// What each donor lends. Three donors can hold everything, so repair has room after one dies.
const LEND_MIB: u64 = 192;

pub(crate) fn run(programs: &Path) -> Result<()> {
    println!(
        "Booting {} donors, and a borrower with {} MiB of RAM and no disk, in QEMU.",
        PLAN.donors, PLAN.borrower_mib
    );
    let filled = Lab::run(PLAN, programs, show)?;
    println!("\nWhen the workload had filled its memory, {}.", cost(&filled));
    println!("Then a donor died, and the workload lost nothing.");
    Ok(())
}

/// What a packed volume costs the pool, as a clause.
pub(crate) fn cost(status: &Status) -> String {
    format!(
        "{} MiB of pages took {} MiB of the pool, with their parity.\n\
         That is a cost of {:.2} for each byte, where mirroring costs at least 2",
        status.written_bytes / MIB,
        status.held_bytes / MIB,
        status.held_bytes as f64 / status.written_bytes as f64
    )
}

/// Runs the workload. Returns the volume's status at the end of the fill, just before a donor dies.
fn show(lab: &Lab) -> Result<Status> {
    println!("\ndonors$ memserver --lend {LEND_MIB}M ...");
    let pool = Pool::start(lab, LEND_MIB)?;
    let options = format!("--layout packed --size 128M --max {}M", 2 * WORKLOAD_MIB);
    println!("borrower$ swapmeet swap {options} ...");
    let swap = pool.swap(&options)?;
    println!("{}", swap.device);
    // By default the kernel refuses one mapping that is larger than RAM and the swap that is on.
    println!("borrower$ sysctl vm.overcommit_memory=1");
    lab.borrower().run("echo 1 >/proc/sys/vm/overcommit_memory")?;

    println!(
        "\nA workload fills {WORKLOAD_MIB} MiB, then checks every page. Its pages are like a \
         heap's, and one in {PAGES_PER_RANDOM_PAGE}\ndoes not compress. Sizes are in MiB.\n"
    );
    println!("workload      in RAM  stored  packed    held   cost  stripe  volume");
    // The workload fills at an even pace, since swap beyond `--size` takes a moment to grow.
    let mut workload = lab.borrower().spawn(&format!(
        "lab-guest workload {WORKLOAD_MIB} --rewrites 0 --heap-like --fill-seconds 40"
    ))?;
    let mut filled = None;
    while let Some(progress) = workload.next_line()? {
        if !progress.ends_with('%') {
            println!("\nThe workload says: {progress}.");
        } else if let Some(figures) = figures(&swap, workload.pid())? {
            println!("{progress:<12} {figures}");
        }
        if progress == "fill 100%" {
            filled = Some(swap.status()?);
            let victim = &lab.donors()[0];
            victim.kill();
            println!("--- pulled the plug on {} ---", victim.name());
        }
    }
    workload.succeed()?;

    println!("\nborrower$ swapmeet status");
    print!("{}", lab.borrower().run("swapmeet status")?);
    filled.context("the workload never filled its memory")
}

/// One row of the progress table: how much of the workload is in RAM, and what the volume stores
/// and holds. Returns `None` if the workload has ended.
fn figures(swap: &Served, workload: u32) -> Result<Option<String>> {
    let file = format!("/proc/{workload}/status");
    let Ok(resident) = swap.borrower.memory_figure(&file, "RssAnon") else { return Ok(None) };
    let Status { written_bytes, compressed_bytes, held_bytes, stripe, state, .. } =
        swap.status()?;
    let sizes = [resident, written_bytes, compressed_bytes, held_bytes];
    let sizes = sizes.map(|bytes| format!("{:>7}", bytes / MIB)).join(" ");
    let cost = match written_bytes {
        ..MIB => "-".to_owned(),
        _ => format!("{:.2}", held_bytes as f64 / written_bytes as f64),
    };
    let (stripe, state) = (stripe.unwrap_or_default(), format!("{state:?}").to_lowercase());
    Ok(Some(format!("{sizes} {cost:>6}  {stripe:<7} {state}")))
}
