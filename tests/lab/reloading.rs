//! A borrower that is swapping moves to other programs and to another key, with swap on throughout.

use std::path::Path;

use anyhow::{Result, ensure};
use swapmeet_lab::{Guest, Lab, MIB, Plan, Pool, Process, Served, State, wait_until};
use swapmeet_tests::{another_build, in_lab};

use crate::installation::run_on_all;
use crate::observe::{expect_no_failed_request, mib_swapped_in};

/// Where the daemon is started from: a link to one build or another.
const INSTALLED: &str = "/run/installed";

#[test]
fn swap_over_rdma_stays_on_and_whole_through_a_reload_and_a_change_of_key() -> Result<()> {
    in_lab(Plan { donor_mib: 256, ..Plan::with_donors(2) }, |lab| {
        let (pool, borrower) = (Pool::start(lab, 64)?, lab.borrower());
        let mut swap = start_swap(lab, &pool, "--size 48M --queues 1")?;
        let mut workload = borrower
            .spawn("lab-guest workload 12 --limit-mib 6 --rewrites 1000 --until /run/go")?;
        workload.line_with("fill 100%")?;
        assert!(
            borrower.attempt(&reload_from(Path::new("/bin/false")))?.stderr.contains("is unfit")
        );
        borrower.run(&reload_from(&lab.directory().join("bin/swapmeet")))?;
        swap.wait_for(State::Healthy)?;

        // The guests cache the host's files, so each gets a file of its own at the key's path.
        let (guests, path) =
            (Vec::from_iter(lab.donors().iter().chain([borrower])), &pool.key_file);
        run_on_all(&guests, &format!("cp {path} /run/key; mount --bind /run/key {path}"))?;
        let repaired_bytes = swap.status()?.repaired_bytes;
        for (step, sign) in [
            ("add", "--promote is safe"),
            ("promote", "--retire is safe"),
            ("retire", "--add is safe"),
        ] {
            let mut keygen = std::process::Command::new(lab.directory().join("bin/swapmeet"));
            swapmeet_lab::text_of(keygen.args(["keygen", path, &format!("--{step}")]))?;
            let keys = std::fs::read_to_string(path)?;
            run_on_all(&guests, &format!("printf %s '{keys}' >/run/key"))?;
            wait_until(sign, || {
                Ok(lab.donors()[0].attempt(&pool.command("doctor"))?.stdout.contains(sign))
            })?;
        }
        let status = swap.status()?;
        assert_eq!((status.state, status.repaired_bytes), (State::Healthy, repaired_bytes));
        assert!(status.donors.iter().all(|donor| donor.transport == "rdma"));
        swap.daemon.wait_for_logs("the key file has changed", 3)?;
        finish(&swap, workload)
    })
}

#[test]
#[ignore = "it is lengthy"]
fn a_borrower_that_is_out_of_memory_is_reloaded_ten_times_between_two_builds() -> Result<()> {
    let another = another_build()?;
    for layout in ["mirrored", "packed"] {
        in_lab(Plan { donor_mib: 400, ..Plan::with_donors(3) }, |lab| {
            let (pool, borrower) = (Pool::start(lab, 160)?, lab.borrower());
            let swap =
                start_swap(lab, &pool, &format!("--size 160M --queues 2 --layout {layout}"))?;
            let builds =
                [lab.directory().join("bin/another"), lab.directory().join("bin/swapmeet")];
            std::fs::copy(&another, &builds[0])?;
            let mib = borrower.memory_figure("/proc/meminfo", "MemAvailable")? / MIB + 40;
            let mut workload = borrower
                .spawn(&format!("lab-guest workload {mib} --rewrites 1000 --until /run/go"))?;
            workload.line_with("fill 100%")?;
            for turn in 0..10 {
                let (swapped_in, build) = (mib_swapped_in(borrower)?, &builds[turn % 2]);
                print!("{}", borrower.run(&reload_from(build))?);
                let status = swap.status()?;
                assert_eq!(status.version.as_deref() == Some("another"), turn % 2 == 0);
                for pid in [swap.daemon.pid(), status.worker_pid] {
                    assert_eq!(
                        Path::new(borrower.run(&format!("readlink /proc/{pid}/exe"))?.trim()),
                        build
                    );
                }
                wait_until(
                    "more is swapped in",
                    || Ok(mib_swapped_in(borrower)? > swapped_in + 2),
                )?;
            }
            finish(&swap, workload)
        })?;
    }
    Ok(())
}

fn start_swap<'lab>(lab: &'lab Lab, pool: &Pool<'lab>, options: &str) -> Result<Served<'lab>> {
    let borrower: &Guest = lab.borrower();
    borrower.run(&format!("ln -s $(command -v swapmeet) {INSTALLED}"))?;
    let command = pool.command(&format!("swap {options}")).replacen("swapmeet", INSTALLED, 1);
    Served::start(borrower, "swap", &command)
}

/// The script that installs `program`, and reloads.
fn reload_from(program: &Path) -> String {
    format!("ln -sf {} {INSTALLED}; swapmeet reload", program.display())
}

fn finish(swap: &Served, mut workload: Process) -> Result<()> {
    swap.borrower.run("touch /run/go")?;
    ensure!(workload.succeed()?.ends_with("pages are right\n"));
    let status = swap.status()?;
    assert_eq!((status.checksum_errors, status.queue_allocations), (0, 0));
    // The kernel logs each `swapon`, so a second one would show.
    assert_eq!(swap.borrower.run("dmesg | grep -o 'swap on /dev/ublk[^.]*' | sort | uniq -d")?, "");
    assert_ne!(swap.borrower.run("dmesg | grep -c 'swap on /dev/ublk'")?, "0\n");
    expect_no_failed_request(swap.borrower)
}
