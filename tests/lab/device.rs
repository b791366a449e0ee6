//! The volume behaves as a block device should.

use std::ops::Range;

use anyhow::Result;
use swapmeet_lab::{Lab, MIB, PAGE, Plan, Pool, Served, Signal, State};
use swapmeet_tests::{check, in_lab};

use crate::observe::{Pages, SLAB_PAGES, ZEROS, freeze, is_swapping_to};

#[test]
fn the_device_keeps_what_is_written_without_the_donors_cpu() -> Result<()> {
    in_lab(Plan::with_donors(3), |lab| {
        let pool = Pool::start(lab, 64)?;
        let swap = pool.raw_device("--size 64M --queues 2 --transport rdma")?;
        check!(&swap =>
            the_device_is_described_as_asked_for,
            no_queue_is_pinned_to_a_single_cpu,
            unwritten_pages_read_as_zeros,
            requests_may_cross_slabs,
            discarded_and_zeroed_pages_read_as_zeros,
            a_flush_succeeds,
            fio_verifies_mixed_sizes_and_trims_on_every_queue,
        );
        check!((lab, &pool, &swap) => io_completes_with_every_memserver_stopped);
        check!(&swap => mkswap_and_swapon_work_by_hand);

        let status = swap.status()?;
        assert_eq!(status.state, State::Healthy);
        assert_eq!((status.checksum_errors, status.queue_allocations), (0, 0));
        Ok(())
    })
}

fn the_device_is_described_as_asked_for(swap: &Served) -> Result<()> {
    let status = swap.status()?;
    assert_eq!((&status.device, status.state), (&swap.device, State::Healthy));
    assert_eq!((status.size_bytes, status.copies, status.held_bytes), (64 * MIB, 2, 128 * MIB));
    assert!(status.donors.iter().all(|donor| donor.transport == "rdma"), "{status:?}");

    let show = |command| swap.borrower.run(&format!("cd {}; {command}", sysfs(swap)));
    assert_eq!(show("cat size")?, format!("{}\n", 64 * MIB / 512));
    assert_eq!(show("cat queue/logical_block_size queue/rotational")?, "4096\n0\n");
    assert_eq!(show("ls mq")?, "0\n1\n");
    assert!(show("cat queue/scheduler")?.contains("[none]"));
    assert_eq!(show("cat queue/wbt_lat_usec")?, "1000\n");
    Ok(())
}

fn no_queue_is_pinned_to_a_single_cpu(swap: &Served) -> Result<()> {
    let pid = swap.status()?.worker_pid;
    let cpus = swap.borrower.run(&format!(
        "grep -h Cpus_allowed_list $(grep -l '^Name:.queue-' /proc/{pid}/task/*/status) | cut -f 2"
    ))?;
    assert_eq!(cpus, "0-1\n0-1\n");
    Ok(())
}

fn unwritten_pages_read_as_zeros(swap: &Served) -> Result<()> {
    // Page 0 holds the swap header.
    swap.write(100..101, 1)?;
    swap.verify(1..100, ZEROS)?;
    swap.verify(101..4 * SLAB_PAGES, ZEROS)
}

fn requests_may_cross_slabs(swap: &Served) -> Result<()> {
    // Neighbouring slabs are not all on the same donors, so try several borders.
    let pages = SLAB_PAGES - 3..4 * SLAB_PAGES + 3;
    swap.borrower.run(&format!(
        "lab-guest write {0} {pages:?} 2 --request-pages 256
         lab-guest verify {0} {pages:?} 2 --request-pages 37",
        swap.device
    ))?;
    swap.verify(pages.end..pages.end + 8, ZEROS)
}

fn discarded_and_zeroed_pages_read_as_zeros(swap: &Served) -> Result<()> {
    // If this limit were 0, the kernel would write the zeros itself, and `--zeroout` would test
    // nothing.
    let limit = swap.borrower.run(&format!("cat {}/queue/write_zeroes_max_bytes", sysfs(swap)))?;
    assert_ne!(limit, "0\n");

    for command in ["blkdiscard --force", "blkdiscard --force --zeroout"] {
        let around = 6 * SLAB_PAGES - 40..6 * SLAB_PAGES + 40;
        let hole = around.start + 9..around.end - 7;
        swap.write(around.clone(), 3)?;
        swap.borrower.run(&format!("{command} {} {}", byte_range(&hole), swap.device))?;
        swap.verify(around.start..hole.start, 3)?;
        swap.verify(hole.clone(), ZEROS)?;
        swap.verify(hole.end..around.end, 3)?;
        swap.write(hole.clone(), 4)?;
        swap.verify(hole, 4)?;
    }
    Ok(())
}

fn a_flush_succeeds(swap: &Served) -> Result<()> {
    swap.write(200..210, 5)?;
    swap.borrower.run(&format!("sync {}", swap.device))?;
    swap.verify(200..210, 5)
}

fn fio_verifies_mixed_sizes_and_trims_on_every_queue(swap: &Served) -> Result<()> {
    let discards = format!("awk '{{ print $12 }}' {}/stat", sysfs(swap));
    let discards_before = swap.borrower.run(&discards)?;
    // Each CPU has its own queue. A trimwrite job trims each block just before it writes it, so a
    // trim that lands late fails the verification.
    swap.borrower.run(&format!(
        "fio --thread --filename={} --direct=1 --ioengine=libaio --iodepth=8 \
             --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
             --name=mixed-0 --cpus_allowed=0 --rw=randwrite --bsrange=4k-1m --offset=0 --size=16m \
             --name=mixed-1 --cpus_allowed=1 --rw=randwrite --bsrange=4k-1m --offset=16m --size=16m \
             --name=small --cpus_allowed=0 --rw=randwrite --bs=4k --offset=32m --size=2m \
             --name=large --cpus_allowed=1 --rw=randwrite --bs=1m --offset=35m --size=8m \
             --name=trims-0 --cpus_allowed=0 --rw=trimwrite --bs=64k --offset=44m --size=4m \
             --name=trims-1 --cpus_allowed=1 --rw=trimwrite --bs=4k --offset=48m --size=1m",
        swap.device
    ))?;
    assert_ne!(swap.borrower.run(&discards)?, discards_before, "fio sent no trim");
    Ok(())
}

fn io_completes_with_every_memserver_stopped(
    (lab, pool, swap): (&Lab, &Pool, &Served),
) -> Result<()> {
    for (donor, memserver) in lab.donors().iter().zip(&pool.memservers) {
        freeze(donor, memserver.pid())?;
    }
    swap.write(0..4 * SLAB_PAGES, 6)?;
    swap.verify(0..4 * SLAB_PAGES, 6)?;
    pool.memservers.iter().try_for_each(|memserver| memserver.signal(Signal::CONT))
}

fn mkswap_and_swapon_work_by_hand(swap: &Served) -> Result<()> {
    swap.borrower.run(&format!("mkswap {0}; swapon --discard {0}", swap.device))?;
    assert!(is_swapping_to(swap.borrower, &swap.device)?);
    swap.borrower.run("lab-guest workload 16 --limit-mib 8")?;
    swap.borrower.run(&format!("swapoff {}", swap.device))?;
    Ok(())
}

fn sysfs(swap: &Served) -> String {
    swap.device.replace("/dev/", "/sys/block/")
}

fn byte_range(pages: &Range<u64>) -> String {
    let page = PAGE as u64;
    format!("--offset {} --length {}", pages.start * page, (pages.end - pages.start) * page)
}
