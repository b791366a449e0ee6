//! `swapmeet offload` refuses what it must not do, and pauses while swap is not fit for it.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use swapmeet_lab::{Exit, Guest, MIB, PATIENCE, Plan, Pool, wait_until};
use swapmeet_tests::{check, in_lab};

use crate::installation::{build_package, install, run_on_all};
use crate::offload_probes::{
    Service, offloading, start_offloading, swapped_bytes, wait_for_pause, wait_for_state,
};

const PLAN: Plan = Plan { borrower_mib: 384, donor_mib: 256, ..Plan::with_donors(2) };

#[test]
fn offloading_moves_cold_pages_only_to_healthy_swap_in_the_pool() -> Result<()> {
    in_lab(PLAN, |lab| {
        let (pool, guest) = (Pool::start(lab, 128)?, lab.borrower());
        let service = Service::start(guest, "db", "--hot-mib 4 --cold-mib 24")?;
        let mut daemon = start_offloading(guest, "db --metrics 127.0.0.1:9466")?;
        wait_for_pause(guest, "is not on")?;
        guest.run(
            "modprobe loop; head -c 16M /dev/zero >/run/disk; losetup /dev/loop0 /run/disk
             mkswap --quiet /dev/loop0; swapon --priority 50 /dev/loop0",
        )?;
        let swap = pool.swap("--layout packed --size 48M")?;
        wait_for_pause(guest, "/dev/loop0")?;
        guest.run("swapoff /dev/loop0; swapon --priority 1 /dev/loop0")?;
        check!((guest, swap.daemon.pid()) => what_cannot_be_offloaded_is_refused);

        wait_until("the cold pages are offloaded", || Ok(service.offloaded_bytes()? > 20 * MIB))?;
        guest.run("awk '/loop0/ { exit $4 != 0 }' /proc/swaps")?;
        check!(guest => status_top_and_the_metrics_show_the_savings);
        guest.run("rm -r /run/swapmeet/offload")?;
        daemon.wait_for_log("socket again")?;
        lab.donors()[0].kill();
        wait_for_pause(guest, "swap is degraded")?;

        daemon.signal(Signal::KILL)?;
        daemon.wait(PATIENCE)?;
        assert_eq!(guest.run("cd /sys/fs/cgroup/db; cat memory.high memory.max")?, "max\nmax\n");
        assert!(guest.attempt("swapmeet status --offload")?.stderr.contains("is not running"));
        start_offloading(guest, "db")?;
        service.verify()
    })
}

fn what_cannot_be_offloaded_is_refused((guest, swap_pid): (&Guest, u32)) -> Result<()> {
    guest.run(&format!(
        "cd /sys/fs/cgroup; mkdir -p daemons/swap plain/child; echo {swap_pid} >daemons/swap/cgroup.procs"
    ))?;
    for (words, complaint) in [
        ("offload dv", "there is no cgroup"),
        ("offload daemons", "swapmeet's own daemons"),
        ("offload plain/child", "no memory controller"),
        ("offload db /db", "overlaps"),
        ("offload db", "already runs"),
        ("doctor --cgroups db,daemons", "a problem with daemons"),
    ] {
        let output = guest.attempt(&format!("swapmeet {words}"))?;
        assert!(output.exit == Exit::Code(1) && output.stderr.contains(complaint), "{output:?}");
    }
    Ok(())
}

fn status_top_and_the_metrics_show_the_savings(guest: &Guest) -> Result<()> {
    wait_until("the report is up to date", || Ok(offloading(guest)?.freed_bytes > 20 * MIB))?;
    for (command, words) in [
        ("swapmeet status", "Offloading has freed 2"),
        ("swapmeet status swap --json", "\"saved_bytes\": -"),
        ("swapmeet top --count 1", "OFFLOADED"),
        ("busybox wget -qO- 127.0.0.1:9466/metrics", "\nswapmeet_offload_paused 0"),
        (
            "busybox wget -qO- 127.0.0.1:9466/metrics",
            "swapmeet_cgroup_offloaded_bytes{cgroup=\"db\"} 2",
        ),
    ] {
        let shown = guest.run(command)?;
        assert!(shown.contains(words), "{shown}");
    }
    Ok(())
}

#[test]
#[ignore = "it is lengthy"]
fn the_unit_offloads_another_users_unit_through_its_stops_and_restarts() -> Result<()> {
    const CONFIG: &str = r#"
join = ["node1", "node2"]
memserver.lend = "200M"
swap = { layout = "packed", size = "64M" }
[offload]
cgroups = ["db"]
stall = 0.5
"#;
    let package = build_package()?;
    in_lab(Plan { borrower_mib: 512, donor_mib: 512, has_systemd: true, ..PLAN }, |lab| {
        let (guest, [node1, node2]) = (lab.borrower(), lab.donors()) else { unreachable!() };
        install(&[node1, node2, guest], &package, CONFIG)?;
        run_on_all(&[node1, node2], "systemctl start swapmeet-memserver")?;
        assert!(guest.attempt("swapmeet offload")?.stderr.contains("no such unit"));
        assert!(guest.attempt("swapmeet doctor")?.stderr.contains("a problem with db"));
        guest.run(
            r#"printf '[Service]\nUser=nobody\nExecStart=%s service /run --hot-mib 4 --cold-mib 24\n' \
                   "$(which lab-guest)" >/etc/systemd/system/db.service
               systemctl daemon-reload; systemctl start swapmeet-swap swapmeet-offload"#,
        )?;
        assert!(guest.attempt("swapmeet offload system.slice")?.stderr.contains("own daemons"));
        assert!(guest.run("swapmeet status")?.contains("budget is 0.500%"));
        wait_for_state(guest, "waiting")?;
        for verb in ["start", "restart"] {
            guest.run(&format!("systemctl {verb} db"))?;
            thread::sleep(Duration::from_secs(3));
            assert!(swapped_bytes(guest)? < 8 * MIB);
            wait_until("the cold pages are offloaded", || {
                Ok(offloading(guest)?.freed_bytes > 20 * MIB)
            })?;
        }
        guest.run("systemctl stop db")?;
        wait_for_state(guest, "waiting")?;
        assert_eq!(guest.run("systemctl show --value -p NRestarts swapmeet-offload")?, "0\n");
        guest.shut_down()
    })
}
