//! A deterministic simulator that hunts for counterexamples to the guarantees.
//!
//! The simulator runs the real queue cores, engines, control driver, controllers, donor ledgers and
//! commands on a virtual clock, from a volume's start or attach through recovery to its detach.
//! Only the network (`control.rs`, `wire.rs`), the threads (`platform.rs`) and the donors' memory
//! are simulated. `world.rs` holds all that is outside the borrowers, and `worker.rs` is a
//! borrower.
//!
//! One seed decides the volume, the rates of the faults, and every event. There are four scenarios:
//! `one_host`, `rivals`, `cache` and `packed`. Each checks safety under the faults. All but `cache`
//! then heal the faults, and demand progress. A check that fails panics, with a message that starts
//! with the number of the broken guarantee in `docs/guarantees.md`, such as "G1:" or "P2:".

mod cache;
mod control;
mod donor;
pub mod engine;
#[cfg(test)]
mod growth;
pub mod market;
pub mod offload;
mod one_host;
mod packed;
mod pages;
mod platform;
mod rivals;
mod runtime;
mod tap;
#[cfg(test)]
mod totals;
pub(crate) mod wire;
mod worker;
mod world;

use fastrand::Rng;

pub use self::packed::{Event, Tally};

const VOLUME_BYTES: u64 = 16 << 20;
const SLAB_BYTES: u64 = 2 << 20;
/// How many queues a front end has. They are numbered from 0, so this is also the number of the
/// repair queue.
const QUEUES: u16 = 2;
/// The most steps that a scenario waits for progress before it fails.
const HEALING_STEPS: u32 = 3000;

/// A defect to plant where the real code meets the simulated, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// A donor carries out the requests of a connection that it has replaced.
    NoFencing,
    /// A write is reported done as soon as it is sent.
    EarlyAcknowledgement,
    /// A copy that has missed a write stays current.
    MissedWriteStaysCurrent,
    /// A copy goes stale as soon as its donor is silent.
    StaleOnTimeout,
    /// A stale copy whose donor returns is not given the pages that it has missed.
    ForgottenMissedPages,
    /// The writer is told that a donor has stored a record, which the donor has not.
    UnstoredRecord,
    /// A donor says that it has deleted a volume, and has only freed its own part.
    ForgottenDeletion,
    /// An attach looks like a tender's turn, so the borrower before it resumes.
    AttachPassesForTender,
    /// Any one acting donor's word is taken for it that a volume is detached.
    OneDonorIsAQuorum,
    /// A donor lengthens a slab of a growing volume without copying the slab's pages.
    UncopiedSlab,
    /// A volume is called healthy as soon as its copies are in reach, even if their donors are not
    /// yet in the acting set.
    HealthyWithoutActingSet,
    /// A packed volume frees a stripe's buffers in the stage as soon as it has sent the stripe.
    EarlyStageRelease,
    /// A packed volume's cleaner moves a page although that page has been written meanwhile.
    CleanerBeatsWrite,
    /// A packed volume reuses a strip's place while an abandoned write can still land there.
    ReuseBeforeFence,
    /// A packed volume's worker dies before it has stored the last serial that it has used, so the
    /// next worker seals with the same nonces.
    RepeatedNonce,
}

/// Counts of what happened in one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Reads that were checked.
    pub reads: u64,
    /// Faults, other than delays and torn writes.
    pub faults: u64,
    /// Copies that were rebuilt or moved.
    pub rebuilds: u64,
    /// Stale copies that became current again.
    pub catch_ups: u64,
    /// Attaches that took a volume from another writer, dead or alive.
    pub takeovers: u64,
    /// Detaches that were carried through.
    pub detaches: u64,
    /// Turns that tenders began.
    pub turns: u64,
    /// Changes of size or copies that `set` made.
    pub changes: u64,
    /// Times that a borrower took its volume back from a tender or from `set`.
    pub resumptions: u64,
    /// Times that a healthy volume had all but one of a slab's donors killed.
    pub healthy_losses: u64,
    /// Slabs that lost every copy, and got new ones.
    pub revivals: u64,
    /// A hash of the order and the results of all I/O, by which two runs can be compared.
    pub digest: u64,
}

/// Runs the scenario of one seed. Of every eight seeds, two run `rivals`, one runs `cache`, and
/// five run `one_host`.
pub fn run(seed: u64, bug: Option<Bug>) -> Stats {
    let rng = Rng::with_seed(seed);
    match seed % 8 {
        3 | 7 => runtime::in_virtual_time(rivals::run(rng, bug)),
        6 => runtime::in_virtual_time(cache::run(rng, bug)),
        _ => runtime::in_virtual_time(one_host::run(rng, bug)),
    }
}

/// Runs the `packed` scenario of one seed.
pub fn run_packed(seed: u64, bug: Option<Bug>) -> Tally {
    runtime::in_virtual_time(packed::run(Rng::with_seed(seed), bug))
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    const SEEDS: std::ops::Range<u64> = 0..1000;

    #[test]
    fn the_guarantees_hold_under_random_faults() {
        let [mut rebuilds, mut takeovers, mut detaches, mut healthy_losses, mut revivals] = [0; 5];
        let [mut catch_ups, mut turns, mut changes, mut resumptions] = [0; 4];
        for seed in SEEDS {
            let Ok(stats) = catch_unwind(|| run(seed, None)) else { panic!("seed {seed} fails") };
            rebuilds += stats.rebuilds;
            takeovers += stats.takeovers;
            detaches += stats.detaches;
            healthy_losses += stats.healthy_losses;
            catch_ups += stats.catch_ups;
            turns += stats.turns;
            changes += stats.changes;
            resumptions += stats.resumptions;
            revivals += stats.revivals;
        }
        // Each count must reach one in so many seeds.
        for (what, count, seeds) in [
            ("rebuilds", rebuilds, 1),
            ("takeovers", takeovers, 4),
            ("detaches", detaches, 4),
            ("losses while healthy", healthy_losses, 4),
            ("revivals", revivals, 4),
            ("catch-ups", catch_ups, 4),
            ("tenders' turns", turns, 10),
            ("changes", changes, 10),
            ("resumptions", resumptions, 20),
        ] {
            assert!(count > SEEDS.end / seeds, "the faults are too mild: only {count} {what}");
        }
    }

    #[test]
    fn attach_copes_with_an_unfinished_creation_an_unreached_witness_and_a_late_set() {
        assert!([3771, 4303, 5187, 11531, 16483].iter().all(|&seed| run(seed, None).faults > 0));
    }

    #[test]
    fn a_seed_replays_exactly() {
        (0..20).for_each(|seed| assert_eq!(run(seed, None), run(seed, None)));
        assert_ne!(run(0, None).digest, run(1, None).digest);
    }

    #[test]
    fn each_planted_bug_is_caught() {
        for (bug, kind_of_seed, guarantees) in [
            (Bug::NoFencing, 0, ["G2", "G4"]),
            (Bug::EarlyAcknowledgement, 0, ["G1", "G2"]),
            (Bug::MissedWriteStaysCurrent, 0, ["G1", "G2"]),
            (Bug::StaleOnTimeout, 0, ["G1", "G2"]),
            (Bug::ForgottenMissedPages, 0, ["G1", "G2"]),
            (Bug::ForgottenMissedPages, 3, ["G10", "G10"]),
            (Bug::HealthyWithoutActingSet, 0, ["G3", "G3"]),
            (Bug::EarlyAcknowledgement, 6, ["G1", "G1"]),
            (Bug::NoFencing, 3, ["G7", "G10"]),
            (Bug::UnstoredRecord, 3, ["G7", "G10"]),
            (Bug::ForgottenDeletion, 3, ["G10", "G10"]),
            (Bug::AttachPassesForTender, 3, ["G7", "G10"]),
            (Bug::OneDonorIsAQuorum, 3, ["G7", "G10"]),
            (Bug::UncopiedSlab, 3, ["G10", "G10"]),
        ] {
            let mut seeds = (kind_of_seed..8 * SEEDS.end).step_by(8);
            let failure = seeds.find_map(|seed| catch_unwind(|| run(seed, Some(bug))).err());
            let message = failure.and_then(|it| it.downcast::<String>().ok()).unwrap_or_default();
            let broken = message.split(':').next().unwrap_or_default();
            assert!(guarantees.contains(&broken), "{bug:?}: {message:?}");
        }
    }
}
