//! Runs the simulator on many seeds, or replays one.

use std::panic::catch_unwind;
use std::process::ExitCode;

use clap::Parser;
use swapmeet_tests::sim::{self, Stats};

/// Hunts for counterexamples to swapmeet's guarantees.
#[derive(Parser)]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many to run
    #[arg(long, default_value_t = 100_000)]
    seeds: u64,
}

fn main() -> ExitCode {
    let (Args { from, seeds }, mut sum) = (Args::parse(), Stats::default());
    for seed in from..from.saturating_add(seeds) {
        let Ok(stats) = catch_unwind(|| sim::run(seed, None)) else {
            eprintln!("Seed {seed} fails. Replay it with --from {seed} --seeds 1");
            return ExitCode::FAILURE;
        };
        sum.faults += stats.faults;
        sum.rebuilds += stats.rebuilds;
        sum.takeovers += stats.takeovers;
        sum.reads += stats.reads;
    }
    let Stats { faults, rebuilds, takeovers, reads, .. } = sum;
    println!(
        "{seeds} seeds passed: {faults} faults, {rebuilds} copies rebuilt, {takeovers} takeovers, \
         {reads} reads checked"
    );
    ExitCode::SUCCESS
}
