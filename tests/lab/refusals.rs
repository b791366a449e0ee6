//! Each thing that can stand in the way is named with its remedy, and nothing is left behind.

use std::time::Duration;

use anyhow::{Result, ensure};
use swapmeet_lab::{Exit, Guest, Lab, Plan, Pool};
use swapmeet_tests::{check, in_lab};

use crate::observe::{expect_no_device, wait_until_no_slab_is_held};

/// Tells a refusal from a program that keeps trying. It leaves plenty of room for emulation.
const AT_ONCE: Duration = Duration::from_secs(45);

/// Two copies of it fill the pool.
const WHOLE_POOL: &str = "--size 32M";

const LOW_MEMLOCK: &str =
    "prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock --inh-caps=-ipc_lock";

struct Setting<'lab> {
    lab: &'lab Lab,
    pool: Pool<'lab>,
}

#[test]
#[ignore = "it is lengthy"]
fn every_obstacle_is_refused_with_its_cause_and_remedy() -> Result<()> {
    in_lab(Plan::with_donors(2), |lab| {
        let setting = Setting { lab, pool: Pool::start(lab, 32)? };
        check!(&setting =>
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
        // So the obstacles were all that stood in the way, and no refusal kept any of the pool.
        setting.pool.swap(WHOLE_POOL)?.detach()
    })
}

fn no_ublk_module_is_refused(setting: &Setting) -> Result<()> {
    setting.borrower().run("modprobe --remove ublk_drv")?;
    setting.refuses(&setting.swap(), &["modprobe ublk_drv"])?;
    setting.borrower().run("modprobe ublk_drv").map(drop)
}

fn disabled_io_uring_is_refused(setting: &Setting) -> Result<()> {
    setting.borrower().run("echo 2 >/proc/sys/kernel/io_uring_disabled")?;
    setting.refuses(&setting.swap(), &["kernel.io_uring_disabled"])?;
    setting.borrower().run("echo 0 >/proc/sys/kernel/io_uring_disabled").map(drop)
}

fn an_ordinary_user_is_refused(setting: &Setting) -> Result<()> {
    let as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    setting.refuses(&format!("{as_nobody} {}", setting.swap()), &["root", "sudo"])
}

fn a_low_memlock_limit_is_refused(setting: &Setting) -> Result<()> {
    for command in [setting.swap(), setting.memserver()] {
        setting.refuses(&format!("{LOW_MEMLOCK} {command}"), &["memlock", "ulimit -l"])?;
    }
    Ok(())
}

fn a_wrong_key_is_refused(setting: &Setting) -> Result<()> {
    setting.borrower().run("swapmeet keygen /run/other-key")?;
    let command = setting.swap().replace(&setting.pool.key_file, "/run/other-key");
    setting.refuses(&command, &["different key", "--key-file"])
}

fn the_doctor_finds_a_key_that_is_not_roots(setting: &Setting) -> Result<()> {
    setting.borrower().run("swapmeet keygen /run/user-key; chown 65534 /run/user-key")?;
    let findings = setting.borrower().attempt("swapmeet doctor --key-file /run/user-key")?.stdout;
    ensure!(findings.contains("sudo chown root: /run/user-key"), "{findings}");
    Ok(())
}

fn no_key_is_refused_beyond_loopback(setting: &Setting) -> Result<()> {
    for command in [setting.swap(), setting.memserver()] {
        let command = command.replace(&format!("--key-file {}", setting.pool.key_file), "");
        setting.refuses(&command, &["without a key", "--key-file"])?;
    }
    Ok(())
}

fn another_protocol_version_is_refused(setting: &Setting) -> Result<()> {
    let donor = &setting.lab.donors()[0];
    let address = format!("{}:7499", donor.ipv4());
    donor.spawn(&format!("lab-guest greet {address} 99"))?.line_with(&address)?;
    setting.refuses(&setting.swap_from(&address), &["protocol version 99", "version 1", "upgrade"])
}

fn no_donor_answering_is_refused(setting: &Setting) -> Result<()> {
    let words = ["no donor answered", "--join"];
    let closed_port = format!("{}:7498", setting.lab.donors()[0].ipv4());
    setting.refuses(&setting.swap_from(&closed_port), &words)?;
    setting.borrower().cut_link();
    setting.refuses(&setting.swap(), &words)?;
    setting.borrower().restore_link();
    Ok(())
}

fn a_pool_too_small_is_refused(setting: &Setting) -> Result<()> {
    let command = setting.pool.command("swap --size 48M");
    setting.refuses(&command, &["has room for", "32 MiB", "--size"])
}

fn fewer_donors_than_copies_are_refused(setting: &Setting) -> Result<()> {
    setting.refuses(&setting.pool.command("swap --size 16M --copies 3"), &["--copies 1"])
}

fn a_bad_size_is_refused(setting: &Setting) -> Result<()> {
    for (size, words) in [("plenty", "plenty"), ("1M", "16 MiB"), ("17T", "16 TiB")] {
        let command = setting.pool.command(&format!("swap --size {size}"));
        setting.ends_with(2, &command, &[words])?;
    }
    Ok(())
}

fn no_rdma_device_is_refused(setting: &Setting) -> Result<()> {
    setting.borrower().run("rdma link delete rxe0")?;
    for command in [setting.swap(), setting.memserver()] {
        setting.refuses(&command, &["no RDMA device", "rdma link add"])?;
    }
    setting.borrower().run("rdma link add rxe0 type rxe netdev eth0").map(drop)
}

impl Setting<'_> {
    fn borrower(&self) -> &Guest {
        self.lab.borrower()
    }

    /// A command that works when nothing is in its way.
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
