//! Under systemd, packed swap and a scratch device come at boot, and go cleanly at shutdown.

use anyhow::Result;
use swapmeet_lab::{Guest, MIB, Plan, PoolStatus, wait_until};
use swapmeet_tests::in_lab;

use crate::installation::{
    BOOTED, build_package, install, park_pages, run_on_all, status, wait_until_healthy,
};
use crate::observe::expect_no_failed_request;
use crate::packed_probes::swap_areas;

const PLAN: Plan =
    Plan { borrower_mib: 384, donor_mib: 640, has_systemd: true, ..Plan::with_donors(2) };
const CONFIG: &str = r#"
join = ["node1", "node2"]
[memserver]
lend = "300M"
[swap]
layout = "packed"
size = "64M"
max = "1G"
[scratch.tmp]
size = "16M"
max = "128M"
"#;

#[test]
#[ignore = "it is lengthy"]
fn units_give_packed_swap_and_scratch_at_boot_and_free_them_at_shutdown() -> Result<()> {
    let package = build_package()?;
    in_lab(PLAN, |lab| {
        let (borrower, [node1, node2]) = (lab.borrower(), lab.donors()) else { unreachable!() };
        install(&[node1, node2, borrower], &package, CONFIG)?;
        run_on_all(&[node1, node2], "systemctl enable --now swapmeet-memserver")?;
        borrower.run("systemctl enable --now swapmeet-swap swapmeet-scratch@tmp")?;
        use_both_and_shut_down(borrower, node1)?;

        println!("checking that both are there after a boot");
        let borrower = &borrower.reboot()?;
        borrower.run(BOOTED)?;
        use_both_and_shut_down(borrower, node1)
    })
}

fn use_both_and_shut_down(borrower: &Guest, donor: &Guest) -> Result<()> {
    assert_eq!(swap_areas(borrower)?.offered_bytes, 64 * MIB);
    ["swap", "tmp"].into_iter().try_for_each(|name| wait_until_healthy(borrower, name))?;
    borrower.run(
        "udevadm settle; mkfs.ext4 -q /dev/swapmeet/tmp; mkdir -p /srv/tmp
         echo /dev/swapmeet/tmp /srv/tmp ext4 noauto,_netdev,x-systemd.after=swapmeet-scratch@tmp.service >/etc/fstab
         systemctl daemon-reload; systemctl start srv-tmp.mount
         seq 100000 >/srv/tmp/file; sync",
    )?;
    let mut workload = park_pages(borrower)?;
    let worker = status(borrower, "swap")?.worker_pid;
    borrower.run(&format!("kill -9 {worker}; touch /run/go"))?;
    workload.succeed()?;

    // The shutdown finds swap grown and in use, and the scratch device mounted.
    borrower.run(
        "systemd-run -p MemoryMax=16M $(which lab-guest) workload 72 --heap-like \
             --fill-seconds 20 --wait-for /never",
    )?;
    wait_until("swap has grown", || {
        let areas = swap_areas(borrower)?;
        Ok(areas.count > 4 && areas.used_bytes > 48 * MIB)
    })?;
    expect_no_failed_request(borrower)?;
    borrower.shut_down()?;
    let pool: PoolStatus = serde_json::from_str(&donor.run("swapmeet pool --json")?)?;
    assert!(pool.volumes.is_empty(), "{pool:?}");
    Ok(())
}
