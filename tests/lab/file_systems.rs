//! File systems live on a named volume, and move with it from host to host.

use anyhow::Result;
use swapmeet_lab::{Exit, Guest, Lab, Plan, Pool};
use swapmeet_tests::in_lab;

use crate::observe::{expect_no_device, expect_no_failed_request};

/// For each file system: the command that makes it, and the command that checks it.
const FILE_SYSTEMS: [[&str; 2]; 2] =
    [["mkfs.ext4 -q", "e2fsck -fn"], ["mkfs.xfs -qf", "xfs_repair -n"]];

#[test]
#[ignore = "it is lengthy"]
fn ext4_and_xfs_mount_work_and_check_clean_on_another_host() -> Result<()> {
    in_lab(Plan { borrower_mib: 384, ..Plan::with_donors(2) }, |lab| {
        let pool = Pool::start(lab, 304)?;
        // XFS takes nothing smaller.
        lab.borrower().run(&pool.command("create files --size 304M"))?;
        for [make, check] in FILE_SYSTEMS {
            let sums = fill(lab, &pool, make)?;
            let host = &lab.donors()[0];
            let volume = pool.attach(host, "files")?;
            host.run(&format!(
                "{check} {0}; mkdir -p /run/mnt; mount {0} /run/mnt",
                volume.device
            ))?;
            assert_eq!(sums_of_files(host)?, sums);
            host.run("umount /run/mnt")?;
            volume.detach()?;
            expect_no_failed_request(host)?;
        }
        lab.borrower().run(&pool.command("delete files"))?;
        expect_no_device(lab.borrower())?;
        expect_no_failed_request(lab.borrower())
    })
}

/// Makes a file system and files on the borrower, and returns their sums.
fn fill(lab: &Lab, pool: &Pool, make: &str) -> Result<String> {
    let host = lab.borrower();
    let volume = pool.attach(host, "files")?;
    host.run(&format!(
        "{make} {0}; mkdir -p /run/mnt; mount -o discard {0} /run/mnt; cd /run/mnt
         head -c 3000000 /dev/urandom >large
         mkdir small; head -c 500000 large | split -b 5000 - small/
         rm small/a*; echo more >>large",
        volume.device
    ))?;
    let refusal = host.attempt("swapmeet detach files")?;
    assert!(refusal.exit == Exit::Code(1) && refusal.stderr.contains("is mounted"), "{refusal:?}");
    let refusal = lab.donors()[0].attempt(&pool.command("attach files"))?;
    assert!(refusal.stderr.contains("attached on borrower"), "{refusal:?}");

    let sums = sums_of_files(host)?;
    host.run("umount /run/mnt")?;
    volume.detach()?;
    Ok(sums)
}

fn sums_of_files(guest: &Guest) -> Result<String> {
    guest.run("cd /run/mnt; cksum large small/*")
}
