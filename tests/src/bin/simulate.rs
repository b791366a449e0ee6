//! Runs the simulator on many seeds, or replays one.

use std::panic::catch_unwind;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use swapmeet_tests::sim::{self, Stats, Tally};

/// Without `--layout`, one seed in this many runs the packed scenario as well as its other one.
const SEEDS_PER_PACKED_RUN: u64 = 4;

/// Hunts for counterexamples to swapmeet's guarantees.
#[derive(Parser)]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many to run
    #[arg(long, default_value_t = 100_000)]
    seeds: u64,
    /// Run only this layout's scenarios [default: mirrored, and packed too in every fourth seed]
    #[arg(long)]
    layout: Option<Layout>,
    /// Go on after a seed has failed
    #[arg(long)]
    keep_going: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Layout {
    /// Mirrored volumes, and caches
    Mirrored,
    /// Packed volumes
    Packed,
}

fn main() -> ExitCode {
    let Args { from, seeds, layout, keep_going } = Args::parse();
    let (mut sum, mut tally, mut failures) = (Stats::default(), Tally::default(), 0);
    for seed in from..from.saturating_add(seeds) {
        let mut fail = |layout| {
            eprintln!(
                "Seed {seed} fails. Replay it with --layout {layout} --from {seed} --seeds 1"
            );
            failures += 1;
        };
        if layout != Some(Layout::Packed) {
            match catch_unwind(|| sim::run(seed, None)) {
                Ok(stats) => {
                    sum.faults += stats.faults;
                    sum.rebuilds += stats.rebuilds;
                    sum.catch_ups += stats.catch_ups;
                    sum.takeovers += stats.takeovers;
                    sum.turns += stats.turns;
                    sum.changes += stats.changes;
                    sum.resumptions += stats.resumptions;
                    sum.reads += stats.reads;
                }
                Err(_) => fail("mirrored"),
            }
        }
        if layout.map_or(seed % SEEDS_PER_PACKED_RUN == 0, |it| it == Layout::Packed) {
            match catch_unwind(|| sim::run_packed(seed, None)) {
                Ok(run) => run.counts.into_iter().for_each(|(it, times)| tally.add(it, times)),
                Err(_) => fail("packed"),
            }
        }
        if failures > 0 && !keep_going {
            return ExitCode::FAILURE;
        }
    }
    match failures {
        0 => println!("{seeds} seeds passed"),
        _ => println!("{failures} runs failed"),
    }
    if layout != Some(Layout::Packed) {
        let Stats {
            faults,
            rebuilds,
            catch_ups,
            takeovers,
            turns,
            changes,
            resumptions,
            reads,
            ..
        } = sum;
        println!(
            "mirrored: {faults} faults, {rebuilds} copies rebuilt, {catch_ups} caught up, \
             {takeovers} takeovers, {turns} turns of tenders, {changes} changes, \
             {resumptions} resumptions, {reads} reads checked"
        );
    }
    if !tally.counts.is_empty() {
        println!("packed: {:?}", tally.counts);
    }
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
