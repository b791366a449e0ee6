//! The benchmark runs on machines that it reaches by ssh, and leaves them as it found them.

use anyhow::Result;
use swapmeet_lab::{Guest, Plan};
use swapmeet_tests::{in_lab, programs};

/// A script that gives a guest a writable `/root` and `/usr/local/lib`. A guest's root file system
/// is the host's, read-only. The kernel's modules may be under `/root`, so they are bound elsewhere
/// first.
const MAKE_ROOM: &str =
    "mkdir /run/kept; mount --bind /run/kernel/ /run/kept; ln -sfn kept /run/kernel
     for it in /root /usr/local/lib; do mount -t tmpfs -o mode=700 tmpfs $it; done
     mkdir /root/.ssh";

/// A script that prints the kernel's settings that a run changes.
const SETTINGS: &str = "cat /proc/sys/vm/page-cluster /proc/sys/vm/min_free_kbytes /proc/swaps";

#[test]
#[ignore = "it is lengthy"]
fn the_benchmark_runs_on_given_machines_and_undoes_its_changes() -> Result<()> {
    in_lab(Plan { borrower_mib: 512, ..Plan::with_donors(2) }, |lab| {
        let borrower = lab.borrower();
        let key = borrower.run(&format!(
            "mkdir /run/lab; cd {}; cp lab lab-guest memserver swapmeet /run/lab; cd /
             {MAKE_ROOM}; cd /root/.ssh
             echo StrictHostKeyChecking=accept-new >config
             ssh-keygen -q -t ed25519 -N '' -f id_ed25519; cat id_ed25519.pub",
            programs().display()
        ))?;
        for donor in lab.donors() {
            donor.run(&format!(
                "{MAKE_ROOM}; echo '{key}' >/root/.ssh/authorized_keys
                 echo 'PATH=/run/bin:$PATH' >/root/.bashrc
                 dropbearkey -t ed25519 -f /run/host-key; dropbear -r /run/host-key"
            ))?;
        }

        let donors = Vec::from_iter(lab.donors().iter().map(|it| it.ipv4().to_string())).join(",");
        let settings = borrower.run(SETTINGS)?;
        let table = borrower.run(&format!(
            "TMPDIR=/run /run/lab/lab bench --donors {donors} --rows 128 --rows alone --rounds 1 \
                 --seconds 1 --sample-mib 1 --write-mib 4 --memservers 1 2>&1"
        ))?;
        for device in ["mirrored", "packed", "zram", "peer"] {
            for row in ["128 KiB write, depth 4", "Page fault, alone"] {
                assert!(table.contains(&format!("| {row} | {device} |")), "{table}");
            }
        }
        assert!(!table.contains("warning"), "{table}");
        assert_eq!(borrower.run(SETTINGS)?, settings);
        lab.donors().iter().chain([borrower]).try_for_each(expect_no_trace)
    })
}

fn expect_no_trace(guest: &Guest) -> Result<()> {
    let traces = guest.run(
        "find /usr/local/lib /run /dev /sys/fs/cgroup -name '*swapmeet-bench*' -o -name 'ublkb*' \
             -o -name 'nvme?n*' -o -name 'ram?' -o -name 'zram?'
         find /proc/[0-9]*/exe -lname '*swapmeet-bench*' 2>/dev/null || :
         grep -s ^md /proc/mdstat || :",
    )?;
    assert_eq!(traces, "", "on {}", guest.name());
    Ok(())
}
