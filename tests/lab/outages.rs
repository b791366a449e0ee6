//! Donors go silent, come back or restart. I/O waits, or fails once the loss is certain.

use anyhow::Result;
use swapmeet_lab::{
    Guest, KernelVersion, Lab, PAGE, PATIENCE, Plan, Pool, Served, State, wait_until,
};
use swapmeet_tests::{check, in_lab};

use crate::observe::{Pages, SLAB_PAGES, ZEROS, expect_io_error, expect_waiting, pages_held};

#[test]
fn io_waits_for_a_current_copy_and_never_takes_a_stale_one() -> Result<()> {
    in_lab(Plan::with_donors(2), |lab| {
        let pool = Pool::start(lab, 16)?;
        check!((lab, &pool) => a_full_origin_gives_enospc, an_io_timeout_gives_etimedout);
        let swap = pool.raw_device("--size 16M")?;
        check!((lab, &pool, &swap) =>
            reads_go_around_a_silent_donor,
            io_waits_out_a_cut_of_every_link,
            a_copy_that_missed_a_write_is_never_read,
        );
        assert_eq!(swap.status()?.queue_allocations, 0);
        Ok(())
    })
}

#[test]
fn a_donor_that_restarts_with_the_only_copy_fails_its_pages_until_they_are_written() -> Result<()> {
    in_lab(Plan::with_donors(1), |lab| {
        let mut pool = Pool::start(lab, 16)?;
        let swap = pool.raw_device("--size 16M --copies 1")?;
        swap.write(0..64, 1)?;
        pool.restart(0)?;
        expect_io_error(swap.start("verify", 0..64, 1)?)?;
        swap.wait_for(State::Failed)?;
        // The donor has room again, so the slab gets a new copy.
        wait_until("the lost pages can be written", || Ok(swap.write(0..32, 2).is_ok()))?;
        swap.verify(0..32, 2)?;
        expect_io_error(swap.start("verify", 32..64, 1)?)?;
        assert_eq!(swap.status()?.lost_bytes, 32 * PAGE as u64);
        let (offset, length) = (32 * PAGE, 32 * PAGE);
        lab.borrower().run(&format!("blkdiscard -f -o {offset} -l {length} {}", swap.device))?;
        swap.verify(32..64, ZEROS)?;
        swap.wait_for(State::Healthy)
    })
}

/// A read that has gone around a donor ends in another buffer, from which the kernel must copy.
#[test]
#[ignore = "it is lengthy"]
fn on_the_newest_linux_reads_go_around_a_silent_donor() -> Result<()> {
    in_lab(Plan { kernel: KernelVersion::Newest, ..Plan::with_donors(2) }, |lab| {
        let pool = Pool::start(lab, 16)?;
        reads_go_around_a_silent_donor((lab, &pool, &pool.raw_device("--size 16M")?))
    })
}

fn a_full_origin_gives_enospc((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let guest = lab.borrower();
    guest.run(
        "mkdir /run/small
         mount -t tmpfs -o size=1M small /run/small
         truncate --size 8M /run/small/origin",
    )?;
    let cache = pool.serve(guest, "slow", "cache slow --origin /run/small/origin --max 8M")?;
    let output = cache.start("write", 0..512, 1)?.wait(PATIENCE)?;
    assert!(output.stderr.contains("No space left on device"), "{output:?}");
    assert_eq!(cache.status()?.queue_allocations, 0);
    cache.detach()
}

fn an_io_timeout_gives_etimedout((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let swap = pool.raw_device("--size 16M --io-timeout 2s")?;
    swap.write(0..64, 1)?;
    lab.borrower().cut_link();
    let output = swap.start("verify", 1..2, 1)?.wait(PATIENCE)?;
    assert!(output.stderr.contains("Connection timed out"), "{output:?}");
    lab.borrower().restore_link();
    swap.wait_for(State::Healthy)?;
    swap.verify(0..64, 1)?;
    assert_eq!(swap.status()?.queue_allocations, 0);
    swap.detach()
}

fn reads_go_around_a_silent_donor((lab, _, swap): (&Lab, &Pool, &Served)) -> Result<()> {
    swap.write(0..64, 5)?;
    // Cut each donor in turn, since the test cannot know which of them the reads will go to.
    for donor in lab.donors() {
        donor.cut_link();
        swap.verify(0..64, 5)?;
        donor.restore_link();
        swap.wait_for(State::Healthy)?;
    }
    // A read that had waited for its connection's deadline would be in the last bucket, of 2 s to
    // 4 s, or in none.
    let status: serde_json::Value =
        serde_json::from_str(&lab.borrower().run("swapmeet status swap --json")?)?;
    let buckets: Vec<u64> = serde_json::from_value(status["reads"]["latencies"].clone())?;
    assert_eq!(status["reads"]["requests"], buckets.iter().rev().skip(1).sum::<u64>(), "{status}");
    Ok(())
}

fn io_waits_out_a_cut_of_every_link((lab, _, swap): (&Lab, &Pool, &Served)) -> Result<()> {
    swap.write(0..64, 1)?;
    lab.borrower().cut_link();
    swap.wait_for(State::Waiting)?;
    let mut read = swap.start("verify", 0..64, 1)?;
    expect_waiting(&mut read)?;
    lab.borrower().restore_link();
    read.succeed()?;
    // Silence alone makes no copy stale.
    swap.wait_for(State::Healthy)
}

fn a_copy_that_missed_a_write_is_never_read(
    (lab, pool, swap): (&Lab, &Pool, &Served),
) -> Result<()> {
    let [stale, current] = [&lab.donors()[0], &lab.donors()[1]];
    let pages = 0..2 * SLAB_PAGES;
    swap.write(pages.clone(), 2)?;
    stale.cut_link();
    swap.write(pages.clone(), 3)?;
    assert_eq!(swap.status()?.state, State::Degraded);
    current.cut_link();
    swap.wait_for(State::Waiting)?;
    assert!(pages_held(lab, pool, 0)?.iter().any(|&(_, version)| version == 2));
    stale.restore_link();
    wait_until_reachable(swap, stale)?;

    let mut read = swap.start("verify", 0..SLAB_PAGES, 3)?;
    let mut write = swap.start("write", SLAB_PAGES..SLAB_PAGES + 8, 4)?;
    swap.wait_for(State::Waiting)?;
    expect_waiting(&mut read)?;
    assert!(write.is_running(), "a write was answered with no current copy in reach");
    current.restore_link();
    read.succeed()?;
    write.succeed()?;
    swap.verify(SLAB_PAGES..SLAB_PAGES + 8, 4)?;

    // The checksums would catch a stale page too, but a stale copy must not even be read.
    assert_eq!(swap.status()?.checksum_errors, 0);
    swap.wait_for(State::Healthy)
}

fn wait_until_reachable(swap: &Served, guest: &Guest) -> Result<()> {
    wait_until(&format!("{} is reachable", guest.name()), || {
        Ok(swap.status()?.donors.iter().any(|donor| donor.name == guest.name() && donor.reachable))
    })
}
