//! Guests that run systemd install the package and follow the manual, as it stands.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use swapmeet_lab::{Exit, Guest, MIB, Plan, Pool, PoolStatus, State, Status, wait_until};
use swapmeet_tests::{block, check, in_lab};

use crate::observe::{expect_no_failed_request, is_swapping_to};

const README: &str = include_str!("../../README.md");
const OPERATING: &str = include_str!("../../docs/operating.md");
/// A quarter of a donor's RAM must hold the manual's volume, and swap that is full of pages which
/// do not compress.
const PLAN: Plan =
    Plan { borrower_mib: 384, donor_mib: 1536, has_systemd: true, ..Plan::with_donors(2) };
/// A script that waits until the guest has booted. `systemctl is-system-running` would not do,
/// because it also waits for a `nofail` mount.
pub(crate) const BOOTED: &str = "until systemctl -q is-active multi-user.target; do sleep 2; done";

#[test]
#[ignore = "it is lengthy"]
fn the_package_gives_swap_and_a_volume_at_boot_through_crashes_upgrades_and_reboots() -> Result<()>
{
    let package = build_package()?;
    in_lab(PLAN, |lab| {
        let (borrower, [node1, node2]) = (lab.borrower(), lab.donors()) else { unreachable!() };
        let install = format!(
            "cd /root; cp {} .\n{}",
            package.display(),
            block(README, "/etc/swapmeet/config.toml")?
        );
        run_on_all(&[node1, node2, borrower], &format!("{BOOTED}; {install}"))?;
        let key = node1.run(&format!("{}\ncat /etc/swapmeet/key", block(README, "keygen")?))?;
        run_on_all(&[node2, borrower], &format!("umask 077; echo '{key}' >/etc/swapmeet/key"))?;
        run_on_all(&[node1, node2], block(README, "swapmeet-memserver")?)?;
        println!("{}", borrower.run(block(README, "swapmeet-swap")?)?);
        // `node1`'s own name resolves to loopback, where its memserver does not listen. Commands on
        // `node1` must work all the same.
        node1.run(
            "swapmeet doctor; swapmeet create it --size 16M --if-missing; swapmeet delete it",
        )?;
        borrower.run(block(OPERATING, "/etc/fstab")?)?;
        borrower.run("echo kept >/srv/db/file; sync")?;
        check!((borrower, node1) =>
            swap_survives_a_killed_worker_a_killed_parent_and_an_upgrade,
            the_doctor_finds_an_mtu_that_differs,
        );

        println!("checking that a donor reboots with nothing lost");
        let mut workload = park_pages(borrower)?;
        node1.run(&block(OPERATING, "sudo reboot")?.replace("sudo reboot", ""))?;
        node1.shut_down()?;
        let node1 = &node1.reboot()?;
        ["swap", "db"].into_iter().try_for_each(|name| wait_until_healthy(borrower, name))?;
        borrower.run("touch /run/go")?;
        workload.succeed()?;

        check!((borrower, node1) => with_swap_full_the_borrower_shuts_down_cleanly);

        println!("checking that it boots without donors, and gets swap and its mount later");
        [node1, node2].into_iter().for_each(Guest::cut_link);
        let borrower = &borrower.reboot()?;
        assert!(!borrower.run(&format!("{BOOTED}; cat /proc/swaps"))?.contains("ublk"));
        [node1, node2].into_iter().for_each(Guest::restore_link);
        expect_swap_and_the_mount(borrower)?;

        println!("checking that both are there after an ordinary boot");
        borrower.shut_down()?;
        let borrower = &borrower.reboot()?;
        assert!(borrower.run(&format!("{BOOTED}; cat /proc/swaps"))?.contains("ublk"));
        expect_swap_and_the_mount(borrower)?;

        println!("checking that it shuts down even when it cannot reach a donor");
        borrower.run("umount /srv/db; sed -i s/=180/=15/ /usr/libexec/swapmeet/stop")?;
        [node1, node2].into_iter().for_each(Guest::cut_link);
        borrower.shut_down()
    })
}

#[test]
#[ignore = "it is lengthy"]
fn apt_installs_the_package_and_needrestart_is_told_to_spare_its_units() -> Result<()> {
    let package = build_package()?;
    in_lab(Plan { donors: 0, ..PLAN }, |lab| {
        let guest = lab.borrower();
        guest.run(&format!("{BOOTED}; cd /root; cp {} .", package.display()))?;
        guest.run("cd /root; apt install ./swapmeet_*.deb")?;
        let upgrade = guest.run("cd /root; apt install --reinstall ./swapmeet_*.deb")?;
        assert!(upgrade.contains("Unpacking swapmeet"), "{upgrade}");
        assert!(guest.run("dpkg-query -W -f '${Recommends}' swapmeet")?.contains("rdma-core"));

        // This script reads needrestart's settings and matches each unit against them, as
        // needrestart does.
        let verdicts = guest.run(
            r#"units=$(dpkg -L swapmeet | sed -n 's|.*/\(.*\.service\)$|\1|p' | sed s/@/@db/)
               perl -e 'use strict; my %nrconf = (override_rc => {qr(^dbus) => 0});
                   for my $file (</etc/needrestart/conf.d/*.conf>) {
                       eval do { local (@ARGV, $/) = $file; <> }; die $@ if $@;
                   }
                   for my $unit (@ARGV) {
                       my ($rule) = grep { $unit =~ /$_/ } keys %{$nrconf{override_rc}};
                       print $rule ? $nrconf{override_rc}{$rule} : 1;
                   }' $units dbus.service ssh.service"#,
        )?;
        assert_eq!(verdicts, "00000001", "of the six units, dbus and ssh, only ssh is restarted");
        Ok(())
    })
}

#[test]
#[ignore = "it is lengthy"]
fn the_manuals_swap_on_a_named_volume_gives_every_page_back_on_detach() -> Result<()> {
    in_lab(Plan::with_donors(2), |lab| {
        let (pool, borrower) = (Pool::start(lab, 64)?, lab.borrower());
        borrower.run(&pool.command("create extra --size 48M"))?;
        let volume = pool.attach(borrower, "extra")?;
        let device = volume.device.clone();
        // These guests run neither systemd nor udev, so the manual's lines for those are left out.
        let steps = block(OPERATING, "mkswap")?.lines().filter(|it| it.contains("/dev/swapmeet/"));
        for step in steps {
            borrower.run(&step.replace("sudo ", "").replace("/dev/swapmeet/extra", &device))?;
        }
        assert!(is_swapping_to(borrower, &device)?);
        let mut workload = park_pages(borrower)?;
        assert!(status(borrower, "extra")?.written_bytes > 16 * MIB);
        borrower.run("for limit in /sys/fs/cgroup/*/memory.max; do echo max >$limit; done")?;
        volume.detach()?;
        assert!(!is_swapping_to(borrower, &device)?);
        borrower.run("touch /run/go")?;
        workload.succeed()?;
        borrower.run(&pool.command("delete extra"))?;
        expect_no_failed_request(borrower)
    })
}

/// Debian 11's systemd 247 stands in for Ubuntu 22.04's 249, which Debian's mirrors do not have.
/// Neither knows `ExitType`.
#[test]
#[ignore = "it is lengthy"]
fn the_package_gives_a_donor_and_swap_under_a_systemd_before_250() -> Result<()> {
    let (package, old_systemd) = (build_package()?, swapmeet_lab::debian_11_package("systemd")?);
    in_lab(Plan { donors: 1, ..PLAN }, |lab| {
        let unpack = format!(
            "{BOOTED}; dpkg-deb --fsys-tarfile {} | tar -x --keep-directory-symlink -C /; sync",
            old_systemd.display()
        );
        let guests = [lab.borrower(), &lab.donors()[0]];
        run_on_all(&guests, &unpack)?;
        guests.iter().for_each(|guest| guest.kill());
        let [borrower, donor] = &[guests[0].reboot()?, guests[1].reboot()?];
        let config =
            "join = \"node1\"\n[memserver]\nlend = \"25%\"\n[swap]\nsize = \"64M\"\ncopies = 1";
        install(&[donor, borrower], &package, config)?;
        run_on_all(&[donor, borrower], "systemctl show --value -p Version | grep ^247")?;
        donor.run("systemctl enable --now swapmeet-memserver")?;
        borrower.run("systemctl enable --now swapmeet-swap")?;
        let mut workload = park_pages(borrower)?;
        borrower.run("systemctl reload swapmeet-swap")?;

        // Without `ExitType`, systemd stops and starts a unit whose parent has died.
        let worker = status(borrower, "swap")?.worker_pid;
        borrower
            .run("for limit in /sys/fs/cgroup/workload-*/memory.max; do echo max >$limit; done")?;
        borrower.run("kill -9 $(systemctl show --value -p MainPID swapmeet-swap)")?;
        wait_until("there is a new worker", || {
            Ok(status(borrower, "swap").is_ok_and(|it| it.worker_pid != worker))
        })?;
        borrower.run("touch /run/go")?;
        workload.succeed()?;
        borrower.run("systemctl stop swapmeet-swap")?;
        donor.run("systemctl stop swapmeet-memserver")?;
        expect_no_failed_request(borrower)
    })
}

pub(crate) fn build_package() -> Result<PathBuf> {
    Ok(swapmeet_tests::packages()?.0)
}

fn swap_survives_a_killed_worker_a_killed_parent_and_an_upgrade(
    (borrower, donor): (&Guest, &Guest),
) -> Result<()> {
    let mut workload = park_pages(borrower)?;
    let parent = || borrower.run("systemctl show --value -p MainPID swapmeet-swap");
    let memserver = || donor.run("systemctl show --value -p MainPID swapmeet-memserver");
    let (before, worker) = ((parent()?, memserver()?), status(borrower, "swap")?.worker_pid);
    run_on_all(&[borrower, donor], &format!("cd /root; {}", block(OPERATING, "swapmeet_*.deb")?))?;
    assert_eq!(status(borrower, "swap")?.worker_pid, worker);
    assert!(donor.attempt("dpkg --remove swapmeet")?.stderr.contains("in use"));
    let kill_the_worker = || {
        let worker = status(borrower, "swap")?.worker_pid;
        borrower.run(&format!("kill -9 {worker}"))?;
        wait_until("there is a new worker", || {
            Ok(status(borrower, "swap").is_ok_and(|it| it.worker_pid != worker))
        })
    };
    let programs =
        || borrower.run("for it in $(pgrep -x swapmeet); do readlink /proc/$it/exe; done");
    assert!(programs()?.contains("(deleted)"));
    borrower.run(block(OPERATING, "swapmeet reload")?)?;
    assert!(!programs()?.contains("(deleted)"), "some process has kept the old program");
    for (unit, name) in [("swapmeet-swap", "swap"), ("swapmeet-volume@db", "db")] {
        let worker = status(borrower, name)?.worker_pid;
        borrower.run(&format!("systemctl reload {unit}; systemctl is-active {unit}"))?;
        assert_ne!(status(borrower, name)?.worker_pid, worker);
    }
    assert_eq!(borrower.run("echo 3 >/proc/sys/vm/drop_caches; cat /srv/db/file")?, "kept\n");
    kill_the_worker()?;
    assert_eq!((parent()?, memserver()?), before);

    let worker = status(borrower, "swap")?.worker_pid;
    borrower.run(&format!("kill -9 {}; sleep 3", before.0.trim()))?;
    assert_eq!(status(borrower, "swap")?.worker_pid, worker, "the worker outlives its parent");
    kill_the_worker()?;
    borrower.run("touch /run/go")?;
    workload.succeed()?;
    expect_no_failed_request(borrower)
}

fn the_doctor_finds_an_mtu_that_differs((borrower, _): (&Guest, &Guest)) -> Result<()> {
    let findings = borrower.run("ip link set eth0 mtu 4400; swapmeet doctor")?;
    let device = borrower.run("ls /sys/class/infiniband")?;
    assert!(findings.contains(&format!("ok       RDMA {}/1", device.trim())), "{findings}");
    let fix = findings.lines().find_map(|line| line.split_once("$ sudo ip link"));
    borrower
        .run(&format!("ip link{}", fix.context("the doctor suggests no `ip link` command")?.1))?;
    assert!(borrower.run("swapmeet doctor")?.contains("at an MTU of 4200"));
    Ok(())
}

fn with_swap_full_the_borrower_shuts_down_cleanly(
    (borrower, donor): (&Guest, &Guest),
) -> Result<()> {
    let mib = |field| Ok::<_, anyhow::Error>(borrower.memory_figure("/proc/meminfo", field)? / MIB);
    // Each memory hog is slow to stop, so that swapoff has nowhere to put the pages at first.
    let hog = |name: &str, limit: &str, mib: u64| {
        borrower.run(&format!(
            "systemd-run -u {name} -p {limit} -p 'ExecStop=sleep 15' \
                 -p StandardOutput=file:/run/{name} $(which lab-guest) workload {mib} --wait-for /never
             until grep -qs 100% /run/{name}; do systemctl -q is-active {name}; sleep 2; done"
        ))
    };
    let used_mib = mib("SwapTotal")? - mib("SwapFree")?;
    hog("swapped", "MemoryMax=16M", status(borrower, "swap")?.max_bytes / MIB - used_mib + 10)?;
    hog("resident", "MemorySwapMax=0", mib("MemAvailable")? - 48)?;
    assert!(mib("SwapFree")? < mib("SwapTotal")? / 10);
    let refusal = borrower.attempt("swapmeet detach swap")?;
    assert!(refusal.exit == Exit::Code(1) && refusal.stderr.contains("free some memory"));
    // The shutdown must also cleanly detach a volume whose worker has lost its parent.
    borrower.run("kill -9 $(systemctl show --value -p MainPID swapmeet-volume@db)")?;
    borrower.shut_down()?;
    let pool: PoolStatus = serde_json::from_str(&donor.run("swapmeet pool --json")?)?;
    let left = Vec::from_iter(pool.volumes.iter().map(|it| (&*it.name, it.host.is_some())));
    assert_eq!(left, [("db", false)], "swap is freed, and the volume detached");
    Ok(())
}

fn expect_swap_and_the_mount(borrower: &Guest) -> Result<()> {
    wait_until("the volume is mounted", || {
        Ok(borrower.attempt("sleep 2; cat /srv/db/file")?.stdout == "kept\n")
    })?;
    wait_until_healthy(borrower, "swap")?;
    borrower.run("grep $(realpath /dev/swapmeet/swap) /proc/swaps").map(drop)
}

/// Starts a workload with most of its pages in swap. It verifies them once `/run/go` exists.
pub(crate) fn park_pages(borrower: &Guest) -> Result<swapmeet_lab::Process<'_>> {
    borrower.run("rm -f /run/go")?;
    let mut workload =
        borrower.spawn("lab-guest workload 32 --limit-mib 12 --rewrites 0 --wait-for /run/go")?;
    workload.line_with("fill 100%")?;
    Ok(workload)
}

pub(crate) fn wait_until_healthy(borrower: &Guest, name: &str) -> Result<()> {
    wait_until(&format!("{name} is healthy over RDMA"), || {
        let is_healthy = |it: Status| {
            it.state == State::Healthy && it.donors.iter().all(|donor| donor.transport == "rdma")
        };
        Ok(status(borrower, name).is_ok_and(is_healthy))
    })
}

pub(crate) fn status(borrower: &Guest, name: &str) -> Result<Status> {
    Ok(serde_json::from_str(&borrower.run(&format!("sleep 1; swapmeet status {name} --json"))?)?)
}

/// Installs `package` on all of `guests`, with this configuration and one new key.
pub(crate) fn install(guests: &[&Guest], package: &Path, config: &str) -> Result<()> {
    let package = package.display();
    let script = format!("{BOOTED}; dpkg -i {package}; echo '{config}' >/etc/swapmeet/config.toml");
    run_on_all(guests, &script)?;
    let key = guests[0].run("swapmeet keygen /etc/swapmeet/key >&2; cat /etc/swapmeet/key")?;
    run_on_all(&guests[1..], &format!("umask 077; echo '{key}' >/etc/swapmeet/key"))
}

/// Runs `script` on all of `guests` at the same time.
pub(crate) fn run_on_all(guests: &[&Guest], script: &str) -> Result<()> {
    std::thread::scope(|scope| {
        let runs = Vec::from_iter(guests.iter().map(|guest| scope.spawn(|| guest.run(script))));
        runs.into_iter().try_for_each(|run| run.join().expect("it has panicked").map(drop))
    })
}
