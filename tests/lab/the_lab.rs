//! The lab's own faults and checks work, so the other scenarios can fail.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use swapmeet_lab::{Exit, Lab, MIB, PATIENCE, Plan};
use swapmeet_tests::{check, in_lab};

#[test]
fn a_kernel_crash_fails_the_run_even_if_the_scenario_ignores_it() {
    let outcome = in_lab(Plan::with_donors(0), |lab| {
        let _ignored = lab.borrower().attempt("echo c >/proc/sysrq-trigger");
        Ok(())
    });
    let error = format!("{:#}", outcome.unwrap_err());
    assert!(error.contains("Kernel panic - not syncing: sysrq"), "{error}");
}

#[test]
fn without_swap_the_workload_is_killed_and_that_fails_the_run() {
    let mut state_log = PathBuf::new();
    let outcome = in_lab(Plan::with_donors(0), |lab| {
        state_log = lab.directory().join("borrower-state.log");
        let ram_mib = lab.borrower().memory_figure("/proc/meminfo", "MemTotal")? / MIB;
        lab.borrower().attempt(&format!("lab-guest workload {ram_mib}"))?;
        // The agent has outlived the pressure, and its children get no protection from it.
        assert_eq!(lab.borrower().run("cat /proc/self/oom_score_adj")?, "0\n");
        Ok(())
    });
    let error = format!("{:#}", outcome.unwrap_err());
    assert!(error.contains("Out of memory") && error.contains("(lab-guest)"), "{error}");
    // The failure has left each thread's name and kernel stack in a log.
    let state = fs::read_to_string(state_log).unwrap();
    assert!(state.contains("(kswapd0) ") && state.contains("] kswapd+0x"), "{state}");
}

#[test]
fn faults_and_probes_work() -> Result<()> {
    in_lab(Plan::with_donors(1), |lab| {
        check!(lab =>
            the_workload_notices_one_flipped_bit,
            the_device_check_notices_stale_pages,
            a_cut_link_carries_nothing_until_restored,
            a_killed_guest_is_gone,
        );
        Ok(())
    })
}

fn the_workload_notices_one_flipped_bit(lab: &Lab) -> Result<()> {
    let guest = lab.borrower();
    assert!(guest.run("lab-guest workload 4")?.ends_with("all 1024 pages are right\n"));

    let mut workload = guest.spawn("lab-guest workload 4 --wait-for /run/go")?;
    workload.line_with("fill 100%")?;
    assert_eq!(guest.run(&format!("lab-guest find {}", workload.pid()))?.lines().count(), 1024);
    assert_eq!(guest.run(&format!("lab-guest corrupt {} 700..701", workload.pid()))?, "1\n");
    guest.run("touch /run/go")?;
    let output = workload.wait(PATIENCE)?;
    assert_eq!(output.exit, Exit::Code(1));
    assert!(output.stderr.contains("page 700, found a damaged copy"), "{output:?}");
    Ok(())
}

fn the_device_check_notices_stale_pages(lab: &Lab) -> Result<()> {
    lab.borrower().run(
        "modprobe brd rd_nr=1
         lab-guest verify /dev/ram0 0..100 0
         lab-guest race /dev/ram0 0..100
         lab-guest write /dev/ram0 0..100 1
         lab-guest write /dev/ram0 0..99 2
         lab-guest verify /dev/ram0 0..99 2",
    )?;
    let output = lab.borrower().attempt("lab-guest verify /dev/ram0 0..100 2")?;
    assert_eq!(output.exit, Exit::Code(1));
    assert!(output.stderr.contains("found version 1 of page 99"), "{output:?}");
    Ok(())
}

fn a_cut_link_carries_nothing_until_restored(lab: &Lab) -> Result<()> {
    let donor = &lab.donors()[0];
    assert!(answers(lab, donor.ipv4().into(), 60)? && answers(lab, donor.ipv6().into(), 60)?);
    donor.cut_link();
    assert!(!answers(lab, donor.ipv4().into(), 1)?);
    assert_eq!(donor.run("cat /sys/class/net/eth0/carrier")?, "1\n");
    donor.restore_link();
    assert!(answers(lab, donor.ipv4().into(), 60)?);
    Ok(())
}

fn a_killed_guest_is_gone(lab: &Lab) -> Result<()> {
    let donor = &lab.donors()[0];
    donor.kill();
    assert!(donor.run("true").is_err());
    assert!(!answers(lab, donor.ipv4().into(), 1)?);
    Ok(())
}

fn answers(lab: &Lab, address: IpAddr, seconds: u32) -> Result<bool> {
    let ping = format!("busybox ping -c 1 -W {seconds} {address}");
    Ok(lab.borrower().attempt(&ping)?.exit == Exit::Code(0))
}
