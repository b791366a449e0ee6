//! Memory goes to whoever needs it most, on real kernels and while every page verifies.

use anyhow::{Context, Result};
use swapmeet_lab::{Guest, Lab, MIB, Plan, Pool, PoolDonor, PoolStatus, Served, State, wait_until};
use swapmeet_tests::{check, in_lab};

use crate::observe::{Pages, expect_no_failed_request, vmstat};

const PLAN: Plan = Plan { donor_mib: 320, ..Plan::with_donors(3) };
const LEND_MIB: u64 = 168;
const SWAP_MIB: u64 = 96;

#[test]
#[ignore = "it is lengthy"]
fn donors_get_their_memory_back_and_borrowers_take_turns() -> Result<()> {
    in_lab(PLAN, |lab| {
        let (pool, borrower) = (&Pool::start(lab, LEND_MIB)?, lab.borrower());
        borrower.run(&pool.command("lend donor3 0"))?;
        let swap = pool.swap(&format!("--size {SWAP_MIB}M"))?;
        borrower.run(&pool.command(&format!("lend donor3 {LEND_MIB}M")))?;
        let mut workload = borrower
            .spawn("lab-guest workload 40 --limit-mib 16 --rewrites 9999 --until /run/over")?;
        workload.line_with("fill 100%")?;
        check!((lab, pool) =>
            a_donor_that_refaults_sheds_slabs_until_it_stops,
            a_sudden_job_gets_a_donors_ram_which_is_lent_again_afterwards,
        );
        borrower.run("touch /run/over")?;
        workload.succeed()?;
        swap.detach()?;
        check!((lab, pool) =>
            a_cache_keeps_the_sectors_and_flushes_of_its_origin,
            two_borrowers_get_their_peaks_in_turn,
        );
        expect_no_failed_request(borrower)
    })
}

fn a_donor_that_refaults_sheds_slabs_until_it_stops((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let (busy, idle, file) = (&lab.donors()[0], &lab.donors()[2], tempfile::NamedTempFile::new()?);
    file.as_file().set_len(available_bytes(busy)? + 24 * MIB)?;
    let refaults_of_a_pass = || -> Result<u64> {
        let before = vmstat(busy, "workingset_refault_file")?;
        busy.run(&format!("dd if={} of=/dev/null bs=1M", file.path().display()))?;
        assert!(available_bytes(busy)? > 2 * floor_bytes(busy)?);
        Ok(vmstat(busy, "workingset_refault_file")? - before)
    };
    refaults_of_a_pass()?;
    assert!(refaults_of_a_pass()? > 2000);
    wait_until("the refaults stop", || Ok(refaults_of_a_pass()? < 100))?;
    assert!(listing(lab, pool, busy)?.held_bytes <= (SWAP_MIB - 16) * MIB);
    assert!(listing(lab, pool, idle)?.held_bytes >= 16 * MIB);
    Ok(())
}

fn a_sudden_job_gets_a_donors_ram_which_is_lent_again_afterwards(
    (lab, pool): (&Lab, &Pool),
) -> Result<()> {
    let (donor, mut jobs) = (&lab.donors()[1], Vec::new());
    // Together the two jobs take more RAM than the donor had to spare.
    for _ in 0..2 {
        let (held_bytes, mib) =
            (listing(lab, pool, donor)?.held_bytes, available_bytes(donor)? / MIB);
        let mut job =
            donor.spawn(&format!("lab-guest workload {} --wait-for /run/over", mib - 8))?;
        job.line_with("fill 100%")?;
        wait_until("the donor is above its floor again", || {
            let now = listing(lab, pool, donor)?;
            Ok(now.held_bytes < held_bytes && available_bytes(donor)? >= floor_bytes(donor)?)
        })?;
        jobs.push(job);
    }
    donor.run("touch /run/over")?;
    jobs.iter_mut().try_for_each(|job| job.succeed().map(drop))?;
    lab.borrower().run(&pool.command("drain donor3"))?;
    assert_eq!(listing(lab, pool, donor)?.held_bytes, SWAP_MIB * MIB);
    Ok(())
}

fn a_cache_keeps_the_sectors_and_flushes_of_its_origin((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let guest = lab.borrower();
    guest.run(
        "modprobe loop\ntruncate --size 8389120 /run/origin\nlosetup /dev/loop0 /run/origin",
    )?;
    let flushes = || -> Result<u64> {
        let figures = guest.run("cat /sys/block/loop0/stat")?;
        Ok(figures.split_whitespace().nth(15).context("flushes are not counted")?.parse()?)
    };
    let cache = pool.serve(guest, "slow", "cache slow --origin /dev/loop0")?;
    let device = &cache.device;
    assert_eq!(guest.run(&format!("blockdev --getss --getsize64 {device}"))?, "512\n8389120\n");
    assert!(guest.attempt("mkswap /dev/loop0")?.stderr.contains("busy"));
    cache.write(0..2048, 1)?;
    wait_until("pages come from donors", || {
        cache.verify(0..2048, 1)?;
        Ok(cache.status()?.hits >= 2048)
    })?;
    let before = flushes()?;
    guest.run(&format!(
        "dd if=/dev/urandom of={device} bs=1536 seek=5400 count=20 oflag=direct,dsync
         cmp {device} /run/origin"
    ))?;
    assert!(flushes()? >= before + 20);
    cache.detach()?;

    let cache = pool.serve(guest, "slow", "cache slow --origin /dev/loop0 --read-only")?;
    let device = &cache.device;
    assert_eq!(guest.run(&format!("blockdev --getro {device}"))?, "1\n");
    guest.attempt(&format!("dd if=/dev/zero of={device} bs=4k count=1 oflag=direct"))?;
    cache.verify(0..1024, 1)?;
    guest.run(&format!("cmp {device} /run/origin"))?;
    cache.detach()?;

    let mut export =
        guest.spawn(&pool.command("cache slow --origin /dev/loop0 --nbd /run/slow"))?;
    export.line_with("nbd+unix")?;
    let before = flushes()?;
    let writes = ["-c 'write -f 512 512'"; 10].join(" ");
    guest.run(&format!("qemu-io -t writeback -f raw {writes} nbd+unix://?socket=/run/slow"))?;
    assert!(flushes()? >= before + 10);
    guest.run("swapmeet detach slow\nlosetup --detach /dev/loop0\nrm /run/origin").map(drop)
}

/// Two borrowers each grow their swap in turn, to more than the pool could give both at once. The
/// third donor has been drained by now, and is the second borrower.
fn two_borrowers_get_their_peaks_in_turn((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let start = |guest| pool.swap_on(guest, "--size 48M --max 120M");
    let swaps = [start(lab.borrower())?, start(&lab.donors()[2])?];
    let peak_bytes = |swap: &Served| -> Result<u64> {
        let mut job = swap
            .borrower
            .spawn("lab-guest workload 100 --limit-mib 12 --fill-seconds 60 --rewrites 0 --wait-for /run/go")?;
        job.line_with("fill 100%")?;
        // Read the size and the use together, since the swap may still be growing.
        let sums = swap
            .borrower
            .run("awk '{ size += $3; used += $4 } END { print size, used }' /proc/swaps")?;
        let (offered, used) = sums.trim().split_once(' ').context("there are no sums")?;
        let (offered_bytes, used_bytes) =
            (offered.parse::<u64>()? << 10, used.parse::<u64>()? << 10);
        assert!(2 * offered_bytes <= swap.status()?.held_bytes, "swap is larger than its slabs");
        swap.borrower.run("touch /run/go")?;
        job.succeed()?;
        wait_until("the swap has shrunk", || Ok(swap.status()?.held_bytes == 2 * 48 * MIB))?;
        assert_eq!(swap.status()?.state, State::Healthy);
        Ok(used_bytes)
    };
    assert!(peak_bytes(&swaps[0])? + peak_bytes(&swaps[1])? > LEND_MIB * MIB);
    swaps.into_iter().try_for_each(Served::detach)
}

fn listing(lab: &Lab, pool: &Pool, donor: &Guest) -> Result<PoolDonor> {
    let all: PoolStatus = serde_json::from_str(&lab.borrower().run(&pool.command("pool --json"))?)?;
    all.donors.into_iter().find(|it| it.name == donor.name()).context("the donor is not listed")
}

fn available_bytes(guest: &Guest) -> Result<u64> {
    guest.memory_figure("/proc/meminfo", "MemAvailable")
}

fn floor_bytes(guest: &Guest) -> Result<u64> {
    Ok(guest.memory_figure("/proc/meminfo", "MemTotal")? / 10)
}
