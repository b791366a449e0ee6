//! A command that cannot start names the cause and its remedy, and leaves nothing behind.

use std::time::Duration;

use anyhow::{Result, ensure};
use swapmeet_lab::{Exit, Guest, Lab, Plan, Pool};
use swapmeet_tests::{check, in_lab};

use crate::observe::{expect_no_device, wait_until_no_slab_is_held};

/// A command that ends within this time has refused, and is not retrying. The time leaves plenty of
/// room for emulation.
const AT_ONCE: Duration = Duration::from_secs(45);

/// The size of a volume whose two copies fill the pool.
const WHOLE_POOL: &str = "--size 32M";

const LOW_MEMLOCK: &str =
    "prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock --inh-caps=-ipc_lock";

struct Fixture<'lab> {
    lab: &'lab Lab,
    pool: Pool<'lab>,
}

#[test]
#[ignore = "it is lengthy"]
fn every_obstacle_is_refused_with_its_cause_and_remedy() -> Result<()> {
    in_lab(Plan::with_donors(2), |lab| {
        let fixture = Fixture { lab, pool: Pool::start(lab, 32)? };
        check!(&fixture =>
            no_ublk_module_is_refused,
            disabled_io_uring_is_refused,
            an_ordinary_user_is_refused,
            a_low_memlock_limit_is_refused,
            a_wrong_key_is_refused,
            the_doctor_finds_a_key_that_is_not_roots,
            no_key_is_refused_beyond_loopback,
            another_protocol_version_is_refused,
            no_donor_answering_is_refused,
            a_pool_too_small_is_refused,
            fewer_donors_than_copies_are_refused,
            a_bad_size_is_refused,
            no_rdma_device_is_refused,
        );
        // The command works now. So each refusal was for the obstacle that its check set up, and
        // none kept any of the pool's memory.
        fixture.pool.swap(WHOLE_POOL)?.detach()
    })
}

fn no_ublk_module_is_refused(fixture: &Fixture) -> Result<()> {
    fixture.borrower().run("modprobe --remove ublk_drv")?;
    fixture.refuses(&fixture.swap(), &["modprobe ublk_drv"])?;
    fixture.borrower().run("modprobe ublk_drv").map(drop)
}

fn disabled_io_uring_is_refused(fixture: &Fixture) -> Result<()> {
    fixture.borrower().run("echo 2 >/proc/sys/kernel/io_uring_disabled")?;
    fixture.refuses(&fixture.swap(), &["kernel.io_uring_disabled"])?;
    fixture.borrower().run("echo 0 >/proc/sys/kernel/io_uring_disabled").map(drop)
}

fn an_ordinary_user_is_refused(fixture: &Fixture) -> Result<()> {
    let as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    fixture.refuses(&format!("{as_nobody} {}", fixture.swap()), &["root", "sudo"])
}

fn a_low_memlock_limit_is_refused(fixture: &Fixture) -> Result<()> {
    for command in [fixture.swap(), fixture.memserver()] {
        fixture.refuses(&format!("{LOW_MEMLOCK} {command}"), &["memlock", "ulimit -l"])?;
    }
    Ok(())
}

fn a_wrong_key_is_refused(fixture: &Fixture) -> Result<()> {
    fixture.borrower().run("swapmeet keygen /run/other-key")?;
    let command = fixture.swap().replace(&fixture.pool.key_file, "/run/other-key");
    fixture.refuses(&command, &["different key", "--key-file"])
}

fn the_doctor_finds_a_key_that_is_not_roots(fixture: &Fixture) -> Result<()> {
    fixture.borrower().run("swapmeet keygen /run/user-key; chown 65534 /run/user-key")?;
    let findings = fixture.borrower().attempt("swapmeet doctor --key-file /run/user-key")?.stdout;
    ensure!(findings.contains("sudo chown root: /run/user-key"), "{findings}");
    Ok(())
}

fn no_key_is_refused_beyond_loopback(fixture: &Fixture) -> Result<()> {
    for command in [fixture.swap(), fixture.memserver()] {
        let command = command.replace(&format!("--key-file {}", fixture.pool.key_file), "");
        fixture.refuses(&command, &["without a key", "--key-file"])?;
    }
    Ok(())
}

fn another_protocol_version_is_refused(fixture: &Fixture) -> Result<()> {
    let donor = &fixture.lab.donors()[0];
    let address = format!("{}:7499", donor.ipv4());
    donor.spawn(&format!("lab-guest greet {address} 99"))?.line_with(&address)?;
    fixture.refuses(&fixture.swap_from(&address), &["protocol version 99", "version 1", "upgrade"])
}

fn no_donor_answering_is_refused(fixture: &Fixture) -> Result<()> {
    let words = ["no donor answered", "--join"];
    let closed_port = format!("{}:7498", fixture.lab.donors()[0].ipv4());
    fixture.refuses(&fixture.swap_from(&closed_port), &words)?;
    fixture.borrower().cut_link();
    fixture.refuses(&fixture.swap(), &words)?;
    fixture.borrower().restore_link();
    Ok(())
}

fn a_pool_too_small_is_refused(fixture: &Fixture) -> Result<()> {
    let command = fixture.pool.command("swap --size 48M");
    fixture.refuses(&command, &["has room for", "32 MiB", "--size"])
}

fn fewer_donors_than_copies_are_refused(fixture: &Fixture) -> Result<()> {
    fixture.refuses(&fixture.pool.command("swap --size 16M --copies 3"), &["--copies 1"])
}

fn a_bad_size_is_refused(fixture: &Fixture) -> Result<()> {
    for (size, words) in [("plenty", "plenty"), ("1M", "16 MiB"), ("17T", "16 TiB")] {
        let command = fixture.pool.command(&format!("swap --size {size}"));
        fixture.ends_with(2, &command, &[words])?;
    }
    Ok(())
}

fn no_rdma_device_is_refused(fixture: &Fixture) -> Result<()> {
    let driver = fixture.lab.fabric().driver();
    fixture.borrower().run(&format!("rdma link delete {driver}0"))?;
    for command in [fixture.swap(), fixture.memserver()] {
        fixture.refuses(&command, &["no RDMA device", "rdma link add"])?;
    }
    fixture.borrower().run(&format!("rdma link add {driver}0 type {driver} netdev eth0")).map(drop)
}

impl Fixture<'_> {
    fn borrower(&self) -> &Guest {
        self.lab.borrower()
    }

    /// A `swapmeet swap` command that works when nothing is in its way.
    fn swap(&self) -> String {
        self.pool.command(&format!("swap {WHOLE_POOL} --transport rdma"))
    }

    fn swap_from(&self, donor: &str) -> String {
        let key_file = &self.pool.key_file;
        format!("swapmeet swap --size 16M --copies 1 --join {donor} --key-file {key_file}")
    }

    fn memserver(&self) -> String {
        let (address, key_file) = (self.borrower().ipv4(), &self.pool.key_file);
        format!("memserver --lend 16M --listen {address} --key-file {key_file} --transport rdma")
    }

    fn refuses(&self, command: &str, words: &[&str]) -> Result<()> {
        self.ends_with(1, command, words)
    }

    fn ends_with(&self, status: i32, command: &str, words: &[&str]) -> Result<()> {
        let output = self.borrower().spawn(command)?.wait(AT_ONCE)?;
        ensure!(output.exit == Exit::Code(status), "expected status {status}: {output:?}");
        ensure!(output.stdout.is_empty() && !output.stderr.contains("panicked"), "{output:?}");
        for words in words {
            ensure!(output.stderr.contains(words), "expected {words:?} in {:?}", output.stderr);
        }
        expect_no_device(self.borrower())?;
        wait_until_no_slab_is_held(self.lab, &self.pool)
    }
}
