//! The lab's command line: the demonstrations, the benchmarks and the soak.

#![forbid(unsafe_code)]

mod bench;
mod demo;
mod local_demo;

use anyhow::{Context, Result};
use clap::Parser;
use swapmeet_lab::local::{self, Layout};

#[derive(Parser)]
#[command(
    about = "Runs swapmeet in QEMU guests or on loopback. The host's own swap is never touched"
)]
enum Command {
    /// Swap a workload to a packed volume, kill a donor, verify every page, and print the cost
    Demo {
        /// Use no guests: donors on loopback, and an NBD export
        #[arg(long)]
        local: bool,
    },
    /// Measure swapmeet beside its peers
    Bench(Box<bench::Options>),
    /// Kill or freeze one donor after another under verified load, natively
    Soak {
        /// How many
        #[arg(long, default_value_t = 100)]
        donors: u32,
        /// The layout of the volume
        #[arg(long, default_value = "mirrored")]
        layout: Layout,
    },
}

fn main() -> Result<()> {
    let command = Command::parse();
    let this_program = std::env::current_exe()?;
    let programs = this_program.parent().context("this program is in no directory")?;
    match command {
        Command::Demo { local: false } => demo::run(programs),
        Command::Demo { local: true } => local_demo::run(programs),
        Command::Soak { donors, layout } => {
            let requests = local::soak(programs, layout, donors)?.requests;
            println!("{donors} donors were replaced. All {requests} reads and writes were right.");
            Ok(())
        }
        Command::Bench(options) => bench::run(&options, programs),
    }
}
