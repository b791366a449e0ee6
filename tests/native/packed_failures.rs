//! A packed volume outlasts its worker and any N−1 donors (P1). With more gone it waits, or fails
//! the pages that are lost and no others.

use std::thread;

use anyhow::Result;
use swapmeet_lab::local::Content::{Heap, Random};
use swapmeet_lab::{MIB, PAGE, Signal, State, wait_until};

use crate::packed::{SPARE, Scratch};
use crate::{PAGES, refuses};

#[test]
fn stripes_of_1_plus_1_outlast_a_donor() -> Result<()> {
    outlasts_as_many_donors_as_it_has_parity(1, 1)
}

#[test]
fn stripes_of_2_plus_1_outlast_a_donor() -> Result<()> {
    outlasts_as_many_donors_as_it_has_parity(2, 1)
}

#[test]
fn stripes_of_4_plus_1_outlast_a_donor() -> Result<()> {
    outlasts_as_many_donors_as_it_has_parity(4, 1)
}

#[test]
fn stripes_of_1_plus_2_outlast_two_donors() -> Result<()> {
    outlasts_as_many_donors_as_it_has_parity(1, 2)
}

#[test]
fn stripes_of_8_plus_2_outlast_two_donors() -> Result<()> {
    outlasts_as_many_donors_as_it_has_parity(8, 2)
}

/// Kills `parity` donors at once under load, and as many again as soon as the volume is healthy.
fn outlasts_as_many_donors_as_it_has_parity(data: usize, parity: usize) -> Result<()> {
    let mut tmp = Scratch::full(&vec![64; data + parity], &format!("--copies {}", parity + 1))?;
    assert_eq!(tmp.status()?.stripe, Some(format!("{data}+{parity}")));
    let Scratch { pool, pages, .. } = &mut tmp;
    pages.under_load(|| pool.donors[..parity].iter().try_for_each(|it| it.signal(Signal::KILL)))?;
    pages.under_load(|| {
        pool.join = pool.donors[parity].line.clone();
        (0..parity).try_for_each(|number| pool.add_donor(&format!("new{number}"), SPARE))?;
        pool.wait_for_repair("tmp", &["a", "b"][..parity])?;
        pool.donors[parity..][..parity].iter().try_for_each(|it| it.signal(Signal::KILL))
    })?;
    tmp.finish()
}

#[test]
fn reads_and_writes_go_around_a_frozen_donor_and_repair_follows() -> Result<()> {
    // The pool has no room for a repair, so a page on the frozen donor can only be rebuilt.
    let mut tmp = Scratch::full(&[10; 3], "")?;
    tmp.pool.donors[1].signal(Signal::STOP)?;
    tmp.pages.verify()?;
    tmp.pages.scatter(2048, Random)?;
    tmp.wait_for(State::Degraded)?;
    assert!(tmp.status()?.reason.is_some_and(|it| it.contains("cannot reach b")));

    // The stripes that were written without the donor get their parity once it is back.
    tmp.pool.donors[1].signal(Signal::CONT)?;
    tmp.wait_for(State::Healthy)?;
    tmp.pool.donors[2].signal(Signal::STOP)?;
    tmp.pages.verify()?;

    let Scratch { pool, pages, .. } = &mut tmp;
    pages.under_load(|| {
        pool.join = pool.donors[0].line.clone();
        pool.run("lend a 64M")?;
        pool.run("lend b 64M")?;
        pool.wait_for_repair("tmp", &["c"])?;
        pool.donors[2].signal(Signal::CONT)
    })?;
    wait_until("the donor answers", || Ok(tmp.pool.survey()?.up() == "abc"))?;
    tmp.expect_no_leak()?;
    tmp.finish()
}

#[test]
fn with_too_many_donors_frozen_io_waits_and_is_then_whole() -> Result<()> {
    let mut tmp = Scratch::empty(&[10; 3], "--size 16M")?;
    let [mut reader, mut writer] = [tmp.pool.connect("tmp")?, tmp.pool.connect("tmp")?];
    reader.write(0..2048, 1)?;
    tmp.pool.donors[1..].iter().try_for_each(|it| it.signal(Signal::STOP))?;
    thread::scope(|scope| {
        let reads = scope.spawn(|| reader.verify(0..2048, 1));
        let writes = scope.spawn(|| writer.write(2048..4096, 2));
        tmp.wait_for(State::Waiting)?;
        refuses(&tmp.pool, "pool --check", &["tmp is waiting"]);
        // The stage is bounded, so it cannot have taken all of the write.
        let status = tmp.status()?;
        assert!(!reads.is_finished() && !writes.is_finished() && status.written_bytes < 12 * MIB);
        assert_eq!((status.lost_bytes, status.refused_writes), (0, 0));

        tmp.pool.donors[1..].iter().try_for_each(|it| it.signal(Signal::CONT))?;
        reads.join().unwrap().and(writes.join().unwrap())
    })?;
    tmp.wait_for(State::Healthy)?;
    tmp.pool.donors[0].kill();
    reader.verify(0..2048, 1)?;
    reader.verify(2048..4096, 2)?;
    tmp.finish()
}

#[test]
fn with_too_many_donors_dead_only_their_pages_fail_until_they_are_written() -> Result<()> {
    // With one donor left of five, each page that is still read has needed that donor alone (P3).
    for (copies, donors, dead) in [(1, 2, 1..2), (2, 5, 1..3), (2, 5, 1..5)] {
        let mut tmp = Scratch::full(&vec![32; donors], &format!("--copies {copies}"))?;
        dead.clone().try_for_each(|donor| tmp.pool.donors[donor].signal(Signal::KILL))?;
        for donor in dead {
            tmp.pool.restart_donor(donor, &"abcde"[donor..=donor], "--lend 32M")?;
        }
        let lost = tmp.pages.unreadable()?;
        assert!((512..3584).contains(&lost.len()), "{} pages are lost", lost.len());
        let lost_bytes = (lost.len() * PAGE) as u64;
        wait_until("the loss is counted", || Ok(tmp.status()?.lost_bytes == lost_bytes))?;
        refuses(&tmp.pool, "pool --check", &["tmp is failed", "is lost"]);

        tmp.daemon.kill_worker()?;
        tmp.pages.reconnect()?;
        assert!(tmp.pages.unreadable()? == lost && tmp.status()?.state == State::Failed);
        let (written, discarded) = lost.split_at(lost.len() / 2);
        written.iter().try_for_each(|&page| tmp.pages.write(page..page + 1, Random))?;
        discarded.iter().try_for_each(|&page| tmp.pages.discard(page..page + 1))?;
        wait_until("the pool's check passes", || Ok(tmp.pool.run("pool --check").is_ok()))?;
        tmp.expect_no_leak()?;
        tmp.finish()?;
    }
    Ok(())
}

#[test]
fn workers_that_are_killed_while_the_volume_grows_and_is_cleaned_lose_nothing() -> Result<()> {
    let mut tmp = Scratch::full(&[64; 5], "--max 64M --scrub-period 2s")?;
    for round in 0..6 {
        let start = PAGES.end + 512 * round;
        tmp.pages.write(start..start + 512, if round % 2 == 0 { Random } else { Heap })?;
        tmp.pages.scatter(512, Random)?;
        let worker = tmp.status()?.worker_pid;
        tmp.pages.through_crash(|| tmp.daemon.kill_worker())?;
        let status = tmp.status()?;
        assert!(status.worker_pid != worker && status.written_bytes == (start + 512) * 4096);
    }
    tmp.wait_for(State::Healthy)?;
    tmp.expect_no_leak()?;
    tmp.pool.donors[0].kill();
    tmp.finish()
}

#[test]
fn the_same_command_recovers_from_the_death_of_parent_worker_and_a_donor_at_once() -> Result<()> {
    let mut tmp = Scratch::full(&[64; 4], "")?;
    let Scratch { pool, pages, daemon, .. } = &mut tmp;
    pages.through_crash(|| {
        daemon.kill();
        pool.donors[0].kill();
        pool.scratch("tmp", "--size 16M").map(|again| *daemon = again)
    })?;
    // This worker dies in the middle of the repair, or just before or after it.
    pages.through_crash(|| {
        wait_until("the repair starts", || Ok(pool.status("tmp")?.cleaned_bytes > 0))?;
        daemon.kill_worker()
    })?;
    pool.wait_for_repair("tmp", &["a"])?;
    tmp.expect_no_leak()?;
    tmp.pool.donors[1].kill();
    tmp.finish()
}
