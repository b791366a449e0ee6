//! The lab's command line: the demonstration and the benchmark.

#![forbid(unsafe_code)]

mod bench;
mod demo;
mod local_demo;
mod mirror;

use anyhow::{Context, Result};
use clap::Parser;

#[derive(Parser)]
#[command(about = "Runs swapmeet in QEMU guests. The host's own swap is never touched")]
enum Command {
    /// Swap a workload to three donors, kill one of them, and verify every page
    Demo {
        /// Use no guests: donors on loopback, and an NBD export
        #[arg(long)]
        local: bool,
    },
    /// Compare swapmeet with md-raid1 over two NVMe-oF/RDMA RAM disks
    Bench(bench::Options),
}

fn main() -> Result<()> {
    let command = Command::parse();
    let this_program = std::env::current_exe()?;
    let programs = this_program.parent().context("this program is in no directory")?;
    match command {
        Command::Demo { local: false } => demo::run(programs),
        Command::Demo { local: true } => local_demo::run(programs),
        Command::Bench(options) => bench::run(&options, programs),
    }
}
