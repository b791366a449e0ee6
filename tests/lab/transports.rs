//! Swap works over TCP, over a mix of transports, over a bad link and under dm-crypt.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use swapmeet_lab::{Fabric, Guest, Lab, MIB, Plan, Pool, Served};
use swapmeet_tests::{check, conformance, in_lab};
use swapmeet_transport::Transport;

use crate::observe::{Pages, expect_no_failed_request, expect_rdma, major_faults, mib_swapped_in};

/// How much a workload takes beyond the guest's available RAM.
const EXCESS_MIB: u64 = 32;
const VOLUME: &str = "--size 192M";

#[test]
#[ignore = "it is lengthy"]
fn swap_under_global_pressure_verifies_on_every_kind_of_path() -> Result<()> {
    in_lab(Plan::with_donors(2), |lab| {
        lab.donors()[1].run(&format!("rdma link delete {}0", lab.fabric().driver()))?;
        let pool = Pool::start(lab, 192 + 16)?;
        // A ublk device must keep its buffers while it is idle. This one idles during the other
        // checks, and is used again after them.
        lab.borrower().run(&pool.command("create idle --size 16M"))?;
        let (idle, idle_since) = (pool.attach(&lab.donors()[0], "idle")?, Instant::now());
        idle.write(0..64, 1)?;
        check!((lab, &pool) =>
            over_tcp,
            over_a_mix_of_tcp_and_rdma_with_delay_and_loss,
            under_dm_crypt,
        );
        thread::sleep(Duration::from_secs(30).saturating_sub(idle_since.elapsed()));
        idle.write(64..128, 1)?;
        idle.verify(0..128, 1)?;
        expect_no_failed_request(lab.borrower())
    })
}

#[test]
#[ignore = "it is lengthy"]
fn two_guests_that_swap_to_each_other_both_finish() -> Result<()> {
    let plan = Plan::with_donors(1);
    let mib = plan.borrower_mib + 128;
    in_lab(Plan { borrower_mib: mib, donor_mib: mib, ..plan }, |lab| {
        let guests = [lab.borrower(), &lab.donors()[0]];
        let pool = Pool::start_on(lab, &guests, 128, |guest| guest.ipv4().into())?;
        // With TCP, each guest's swap needs the other's CPU and its free memory.
        let options = "--size 128M --copies 1 --transport tcp";
        let swaps = [pool.swap_on(guests[0], options)?, pool.swap_on(guests[1], options)?];
        let faults = major_faults(guests[0], pool.memservers[0].pid())?;
        thread::scope(|scope| {
            let runs = guests.map(|guest| scope.spawn(|| overload(guest)));
            runs.into_iter().try_for_each(|run| run.join().unwrap())
        })?;
        assert_eq!(major_faults(guests[0], pool.memservers[0].pid())?, faults);
        swaps.iter().try_for_each(|swap| expect_no_failed_request(swap.borrower))
    })
}

/// Each guest's memserver must fence a broken connection while its own host waits for swap.
#[test]
#[ignore = "it is lengthy"]
fn over_iwarp_two_guests_that_swap_to_each_other_outlast_a_cut() -> Result<()> {
    let plan = Plan { fabric: Some(Fabric::Iwarp), ..Plan::with_donors(1) };
    let mib = plan.borrower_mib + 128;
    in_lab(Plan { borrower_mib: mib, donor_mib: mib, ..plan }, |lab| {
        let guests = [lab.borrower(), &lab.donors()[0]];
        let pool = Pool::start_on(lab, &guests, 128, |guest| guest.ipv4().into())?;
        let options = "--size 128M --copies 1";
        let mut swaps = [pool.swap_on(guests[0], options)?, pool.swap_on(guests[1], options)?];
        swaps.iter().try_for_each(|swap| expect_rdma(lab, swap))?;
        let mut workloads = Vec::new();
        for guest in guests {
            let mib = guest.memory_figure("/proc/meminfo", "MemAvailable")? / MIB + EXCESS_MIB;
            let workload = format!("lab-guest workload {mib} --rewrites 1000 --until /run/go");
            workloads.push(guest.spawn(&workload)?);
        }
        workloads.iter_mut().try_for_each(|it| it.line_with("fill 100%").map(drop))?;
        guests[0].cut_link();
        swaps.iter_mut().try_for_each(|it| it.daemon.wait_for_log("lost its connection"))?;
        guests[0].restore_link();
        for (guest, workload) in guests.into_iter().zip(&mut workloads) {
            guest.run("touch /run/go")?;
            assert!(workload.succeed()?.ends_with("pages are right\n"));
        }
        guests.into_iter().try_for_each(expect_no_failed_request)
    })
}

#[test]
#[ignore = "it is lengthy"]
fn the_transport_contract_holds_on_both_fabrics() -> Result<()> {
    [Fabric::SoftRoce, Fabric::Iwarp].into_iter().try_for_each(|fabric| {
        println!("checking {fabric:?}");
        let plan = Plan { fabric: Some(fabric), borrower_mib: 640, ..Plan::with_donors(0) };
        in_lab(plan, the_transport_contract_holds_over_rdma)
    })
}

fn the_transport_contract_holds_over_rdma(lab: &Lab) -> Result<()> {
    let (guest, this_test) = (lab.borrower(), std::env::current_exe()?);
    let output = guest.run(&format!(
        "ADDRESS={} '{}' --ignored --exact transports::conformance_in_a_guest",
        guest.ipv4(),
        this_test.display()
    ))?;
    assert!(output.contains("1 passed"), "{output}");
    Ok(())
}

#[test]
#[ignore = "needs an RDMA device: the scenario above runs it in a guest"]
fn conformance_in_a_guest() -> Result<()> {
    conformance::run(std::env::var("ADDRESS")?.parse()?, Transport::Rdma);
    Ok(())
}

fn over_tcp((_, pool): (&Lab, &Pool)) -> Result<()> {
    let swap = pool.swap(&format!("{VOLUME} --transport tcp"))?;
    assert_eq!(transports(&swap)?, ["donor1 tcp", "donor2 tcp"]);
    swap_under_pressure(&swap)?;
    swap.detach()
}

fn over_a_mix_of_tcp_and_rdma_with_delay_and_loss((lab, pool): (&Lab, &Pool)) -> Result<()> {
    let swap = pool.swap(VOLUME)?;
    assert_eq!(transports(&swap)?, ["donor1 rdma", "donor2 tcp"]);
    let table = lab.borrower().run("swapmeet status")?;
    assert!(table.contains("donor2 by TCP: on the donor, this host has no RDMA device"), "{table}");

    let guests = || lab.donors().iter().chain([lab.borrower()]);
    let add = "tc qdisc add dev eth0 root netem delay 2ms loss 0.1%";
    guests().try_for_each(|guest| guest.run(add).map(drop))?;
    swap_under_pressure(&swap)?;
    let counts = lab.borrower().run("tc -statistics qdisc show dev eth0")?;
    assert!(counts.contains("dropped") && !counts.contains("dropped 0"), "{counts}");
    guests().try_for_each(|guest| guest.run("tc qdisc delete dev eth0 root").map(drop))?;
    swap.detach()
}

fn under_dm_crypt((lab, pool): (&Lab, &Pool)) -> Result<()> {
    lab.borrower().run(&pool.command(&format!("create secret {VOLUME}")))?;
    let volume = pool.attach(lab.borrower(), "secret")?;
    lab.borrower().run(&format!(
        "modprobe dm_crypt
         DM_DISABLE_UDEV=1 cryptsetup open --type plain --cipher aes-xts-plain64 --key-size 256 \
             --sector-size 4096 --key-file /dev/urandom {} secret
         mkswap /dev/mapper/secret
         swapon /dev/mapper/secret",
        volume.device
    ))?;
    swap_under_pressure(&volume)
}

/// Makes the borrower swap, and checks that its worker takes no major page fault, that its queues
/// do not allocate, and that none of the daemon is swapped out.
fn swap_under_pressure(swap: &Served) -> Result<()> {
    let faults = major_faults(swap.borrower, swap.status()?.worker_pid)?;
    overload(swap.borrower)?;
    assert_eq!(major_faults(swap.borrower, swap.status()?.worker_pid)?, faults);
    assert_eq!((swap.status()?.queue_allocations, swap.daemon_memory("VmSwap")?), (0, 0));
    Ok(())
}

fn overload(guest: &Guest) -> Result<()> {
    let mib = guest.memory_figure("/proc/meminfo", "MemAvailable")? / MIB + EXCESS_MIB;
    let before = mib_swapped_in(guest)?;
    guest.run(&format!("lab-guest workload {mib} --rewrites 0"))?;
    assert!(mib_swapped_in(guest)? >= before + EXCESS_MIB / 2);
    Ok(())
}

fn transports(swap: &Served) -> Result<Vec<String>> {
    let donors = swap.status()?.donors;
    let mut ways: Vec<_> =
        donors.iter().map(|it| format!("{} {}", it.name, it.transport)).collect();
    ways.sort();
    Ok(ways)
}
