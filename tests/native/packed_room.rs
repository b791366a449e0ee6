//! A packed volume backs its `--size`, holds little more than it stores, and refuses writes beyond
//! that cleanly when the pool is full (P2).

use std::fs;

use anyhow::Result;
use swapmeet_lab::local::Content::{Heap, Random};
use swapmeet_lab::local::{Daemon, LocalPool, Refused};
use swapmeet_lab::{MIB, PAGE, State, wait_until};

use crate::packed::{Scratch, survey};
use crate::refuses;

const MIB_PAGES: u64 = MIB / PAGE as u64;

#[test]
fn a_heap_that_is_overwritten_twice_costs_little_more_than_it_compresses_to() -> Result<()> {
    const HEAP_PAGES: u64 = 64 * MIB_PAGES;
    let mut tmp = Scratch::empty(&[64; 6], "--size 16M --max 1G")?;
    tmp.pages.write(0..HEAP_PAGES, Heap)?;
    tmp.pages.scatter(2 * HEAP_PAGES, Heap)?;
    let status = tmp.status()?;
    assert!(status.cleaned_bytes > 0 && status.compressed_bytes < status.written_bytes / 2);

    // The bound is in terms of the compressed pages alone, without an object's header and tag.
    let bound = (status.compressed_bytes - 32 * HEAP_PAGES) * 16 / 10 + 32 * MIB;
    wait_until("the cost is within its bound", || Ok(tmp.status()?.held_bytes <= bound))?;
    tmp.expect_no_leak()?;
    tmp.finish()
}

#[test]
fn an_empty_volume_of_32_gib_takes_little_of_the_pool_and_of_its_host() -> Result<()> {
    let tmp = Scratch::empty(&[128; 6], "--size 16M --max 32G")?;
    let (mut export, end) = (tmp.pool.connect("tmp")?, 32 * 1024 * MIB_PAGES);
    export.write(end - 1..end, 1)?;
    export.verify(end - 2..end - 1, 0)?;
    export.verify(end - 1..end, 1)?;
    assert!(survey(&tmp.pool)?.held_bytes() < 64 * MIB && tmp.status()?.held_bytes < 64 * MIB);

    let mirrored = tmp.pool.scratch("mirrored", "--size 16M --layout mirrored")?;
    let more =
        host_bytes(&tmp.pool, "tmp", &tmp.daemon)? - host_bytes(&tmp.pool, "mirrored", &mirrored)?;
    assert!(more <= 80 * MIB, "the packed volume takes {more} bytes more of its host");
    tmp.finish()
}

/// The RAM that a volume takes of its host: its state file, and its worker's own memory.
fn host_bytes(pool: &LocalPool, name: &str, daemon: &Daemon) -> Result<u64> {
    Ok(fs::metadata(pool.path(format!("run/{name}.state")))?.len() + daemon.memory("RssAnon")?)
}

#[test]
fn discards_give_the_pool_its_memory_back() -> Result<()> {
    let mut tmp = Scratch::empty(&[32; 5], "--size 16M --max 1G")?;
    let when_empty = tmp.status()?.held_bytes;
    tmp.pages.write(0..64 * MIB_PAGES, Random)?;
    assert!(survey(&tmp.pool)?.held_bytes() > 80 * MIB);

    // Every stripe keeps some live pages, so the cleaner has to move them before a slab is free.
    (0..64 * MIB_PAGES).step_by(32).try_for_each(|page| tmp.pages.discard(page..page + 20))?;
    wait_until("much is given back", || Ok(survey(&tmp.pool)?.held_bytes() <= 50 * MIB))?;
    tmp.pages.verify()?;

    tmp.pages.discard(0..64 * MIB_PAGES)?;
    let status = tmp.status()?;
    assert_eq!((status.written_bytes, status.compressed_bytes), (0, 0));
    wait_until("the rest is given back", || Ok(survey(&tmp.pool)?.held_bytes() <= when_empty))?;
    tmp.finish()
}

#[test]
fn the_size_is_backed_in_a_pool_that_is_just_large_enough() -> Result<()> {
    for (lend_mib, copies, size_mib) in [(&[20; 2][..], 2, 17), (&[6; 5], 2, 20), (&[10; 4], 3, 17)]
    {
        let options = |mib| format!("--size {mib}M --copies {copies}");
        let mut tmp = Scratch::empty(lend_mib, &options(size_mib))?;
        tmp.pages.write(0..size_mib * MIB_PAGES, Random)?;
        tmp.pages.scatter(size_mib * MIB_PAGES / 2, Random)?;
        let status = tmp.status()?;
        assert_eq!((status.refused_writes, status.held_bytes / MIB), (0, lend_mib.iter().sum()));
        tmp.finish()?;

        let pool = crate::pool(lend_mib)?;
        pool.wait_for_donors()?;
        let larger = format!("scratch tmp --nbd tmp.nbd {}", options(size_mib + 1));
        refuses(&pool, &larger, &[&format!("has room for {size_mib} MiB"), "lend more"]);
    }
    Ok(())
}

#[test]
fn in_a_full_pool_only_writes_that_add_data_fail_and_only_until_more_is_lent() -> Result<()> {
    let mut tmp = Scratch::full(&[10; 3], "--max 64M")?;
    let stored = write_until_refused(&mut tmp, 16 * MIB_PAGES)?;
    assert!(stored < 20 * MIB_PAGES, "{stored} pages are stored");
    tmp.pages.verify()?;
    tmp.pages.scatter(1024, Random)?;
    assert_eq!(write_until_refused(&mut tmp, stored)?, stored);
    tmp.wait_for(State::Healthy)?;
    tmp.daemon.wait_for_log("Lend more")?;
    assert!(tmp.pool.run("status")?.contains("to grow now. Lend more on 2 donors or more"));
    let refusal = format!("{:#}", tmp.pool.run("drain b c").unwrap_err());
    assert!(refusal.contains("needs 2 donors, but only 1"), "{refusal}");
    let refusal = format!("{:#}", tmp.pool.run("drain c").unwrap_err());
    assert!(refusal.contains("until 2 of the others"), "{refusal}");

    // A discard makes room for as much again, and a page that shrinks needs none.
    tmp.pages.discard(0..512)?;
    assert_eq!(write_until_refused(&mut tmp, stored)?, stored + 512);
    tmp.pages.write(512..1024, Heap)?;
    let stored = write_until_refused(&mut tmp, stored + 512)?;
    assert_eq!(tmp.status()?.refused_writes, 4);

    ["a", "b", "c"].iter().try_for_each(|it| tmp.pool.run(&format!("lend {it} 64M")).map(drop))?;
    wait_until("the volume grows", || Ok(tmp.status()?.held_bytes > 30 * MIB))?;
    tmp.pages.write(stored..40 * MIB_PAGES, Random)?;
    tmp.daemon.wait_for_log("has room again")?;
    assert!(tmp.pool.run("status")?.contains("It has room now"));
    tmp.finish()
}

/// Writes one page after another from `first`, and returns the page that fails with `ENOSPC`.
fn write_until_refused(tmp: &mut Scratch, first: u64) -> Result<u64> {
    let mut page = first;
    loop {
        match tmp.pages.write(page..page + 1, Random) {
            Err(error) if error.downcast_ref() == Some(&Refused::NO_SPACE) => return Ok(page),
            outcome => outcome?,
        }
        page += 1;
    }
}

#[test]
fn a_full_pool_goes_on_taking_overwrites_through_crashes_and_the_loss_of_a_donor() -> Result<()> {
    let mut tmp = Scratch::full(&[6; 5], "--max 64M --queues 4")?;
    let stored = write_until_refused(&mut tmp, 16 * MIB_PAGES)?;
    // Each crash closes the open strips early, which wastes some of the little room that is left.
    for _ in 0..3 {
        tmp.pages.through_crash(|| tmp.daemon.kill_worker())?;
    }
    tmp.pool.donors[0].kill();
    tmp.pages.scatter(1024, Random)?;
    assert_eq!(write_until_refused(&mut tmp, stored)?, stored);
    tmp.finish()
}

#[test]
fn a_volume_that_fills_its_pool_is_repaired_on_a_restarted_donor_and_on_a_new_one() -> Result<()> {
    let mut tmp = Scratch::full(&[6; 5], "--max 64M")?;
    write_until_refused(&mut tmp, 16 * MIB_PAGES)?;
    let is_repaired_after = |tmp: &Scratch, news: &str| {
        tmp.daemon.wait_for_log(news)?;
        tmp.wait_for(State::Healthy)
    };
    tmp.pool.restart_donor(0, "a", "--lend 6M")?;
    is_repaired_after(&tmp, "donor a has restarted")?;
    tmp.pool.donors[1].kill();
    tmp.pool.add_donor("new", "--lend 6M --listen 127.0.0.1:0")?;
    let says_to_forget = |reason: String| reason.contains("swapmeet forget");
    wait_until("it says what to do", || Ok(tmp.status()?.reason.is_some_and(says_to_forget)))?;
    tmp.pool.run("forget b --yes")?;
    is_repaired_after(&tmp, "donor b has been forgotten")?;
    // The new slabs must hold their strips, since the volume cannot do without them now.
    tmp.pool.donors[2].kill();
    tmp.finish()
}
