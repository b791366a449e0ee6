//! Checks of the copies that donors really hold, made by searching the donors' own memory.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use swapmeet_lab::{Lab, MIB, Plan, Pool, wait_until};
use swapmeet_tests::{check, in_lab};

use crate::observe::{Pages, SLAB_PAGES, expect_io_error, pages_held, wait_until_no_slab_is_held};

#[test]
#[ignore = "it is lengthy"]
fn one_to_four_copies_lie_on_as_many_donors_over_ipv6() -> Result<()> {
    in_lab(Plan::with_donors(4), |lab| {
        let pool =
            Pool::start_on(lab, &Vec::from_iter(lab.donors()), 16, |donor| donor.ipv6().into())?;
        let pages = SLAB_PAGES / 2..5 * SLAB_PAGES / 2;
        for copies in 1..=4 {
            let swap = pool.raw_device(&format!("--size 16M --copies {copies}"))?;
            assert_eq!(swap.status()?.held_bytes, copies * 16 * MIB);
            // Each volume writes another version, which exposes any page that an earlier volume
            // left in a slab.
            let version = copies;
            swap.write(pages.clone(), version)?;
            swap.verify(pages.clone(), version)?;

            let mut holders = BTreeMap::new();
            for donor in 0..lab.donors().len() {
                let mut held = pages_held(lab, &pool, donor)?;
                held.dedup();
                held.into_iter().for_each(|stamp| *holders.entry(stamp).or_insert(0) += 1);
            }
            let expected = pages.clone().map(|page| ((page, version), copies));
            assert!(holders.into_iter().eq(expected), "some page has not {copies} copies");

            swap.detach()?;
            wait_until_no_slab_is_held(lab, &pool)?;
        }
        Ok(())
    })
}

#[test]
fn copies_agree_and_a_corrupt_one_never_reaches_the_reader() -> Result<()> {
    in_lab(Plan::with_donors(2), |lab| {
        let pool = Pool::start(lab, 16)?;
        check!((lab, &pool) =>
            racing_writes_from_two_queues_leave_the_copies_equal,
            a_corrupt_copy_is_bypassed_and_repaired,
            a_page_that_is_corrupt_in_every_copy_is_an_io_error,
        );
        Ok(())
    })
}

fn racing_writes_from_two_queues_leave_the_copies_equal((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let swap = pool.raw_device("--size 16M --queues 2")?;
    let pages = 0..8 * SLAB_PAGES;
    swap.borrower.run(&format!("lab-guest race {} {pages:?}", swap.device))?;

    let held = pages_held(lab, pool, 0)?;
    assert!(held.iter().map(|&(page, _)| page).eq(pages), "some page is torn or missing");
    assert!(held == pages_held(lab, pool, 1)?, "the copies differ");
    // Each page's checksum must also be that of the write which won the race.
    swap.borrower.run(&format!("dd if={} of=/dev/null bs=128k iflag=direct", swap.device))?;
    assert_eq!(swap.status()?.checksum_errors, 0);
    swap.detach()?;
    wait_until_no_slab_is_held(lab, pool)
}

fn a_corrupt_copy_is_bypassed_and_repaired((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let swap = pool.raw_device("--size 16M")?;
    swap.write(0..64, 1)?;
    // One request reads all four, even on a small host, whose requests have only 16 KiB. So it
    // meets bad pages whichever copy it tries first.
    corrupt(lab, pool, 0, 4..6)?;
    corrupt(lab, pool, 1, 6..8)?;
    swap.verify(0..64, 1)?;

    assert!(swap.status()?.checksum_errors >= 2);
    wait_until("the bad pages that were met are repaired", || {
        Ok(pages_held(lab, pool, 0)?.len() == 64 || pages_held(lab, pool, 1)?.len() == 64)
    })?;
    swap.verify(0..64, 1)?;
    assert_eq!(swap.status()?.queue_allocations, 0);
    swap.detach()?;
    wait_until_no_slab_is_held(lab, pool)
}

fn a_page_that_is_corrupt_in_every_copy_is_an_io_error((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let swap = pool.raw_device("--size 16M")?;
    swap.write(0..64, 1)?;
    corrupt(lab, pool, 0, 40..41)?;
    corrupt(lab, pool, 1, 40..41)?;
    expect_io_error(swap.start("verify", 40..41, 1)?)?;
    swap.verify(0..40, 1)?;
    swap.verify(41..64, 1)?;

    swap.write(40..41, 2)?;
    swap.verify(40..41, 2)
}

fn corrupt(lab: &Lab, pool: &Pool, donor: usize, pages: Range<u64>) -> Result<()> {
    let pid = pool.memservers[donor].pid();
    let damaged = lab.donors()[donor].run(&format!("lab-guest corrupt {pid} {pages:?}"))?;
    assert_eq!(damaged.trim().parse::<usize>()?, pages.count());
    Ok(())
}
