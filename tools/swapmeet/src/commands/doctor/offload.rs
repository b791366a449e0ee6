//! What `swapmeet doctor` checks for offloading: the kernel, the cgroups and the running daemon.

use swapmeet_daemon::RunDir;
use swapmeet_offload::{CgroupName, NotRunning, Report, ask, check, check_kernel};

use super::Finding;

const SUBJECT: &str = "offloading";

/// A kernel that cannot offload is a problem only if there are `cgroups` to offload.
pub(super) fn check_all(cgroups: &[CgroupName], run_dir: &RunDir) -> Vec<Finding> {
    if let Err(error) = check_kernel() {
        let finding = if cgroups.is_empty() { Finding::warning } else { Finding::problem };
        let fix = "sudoedit /etc/default/grub && sudo update-grub  # then reboot";
        return vec![finding(SUBJECT, error, fix)];
    }
    let mut findings =
        vec![Finding::fine(SUBJECT, "the kernel has cgroup v2, its memory controller and PSI")];
    findings.extend(cgroups.iter().zip(check(cgroups)).map(|(name, checked)| match checked {
        Ok(None) => Finding::fine(name, "it can be offloaded"),
        Ok(Some(limit)) => Finding::warning(name, limit, "systemctl show UNIT | grep ^Memory"),
        Err(error) if error.is::<NotRunning>() => {
            Finding::fine(name, "the unit exists. The rest is checked once it runs")
        }
        Err(error) => Finding::problem(name, format!("{error:#}"), "systemd-cgls"),
    }));
    let fix = "sudo swapmeet status";
    match ask(run_dir) {
        Ok(Some(Report { paused: Some(reason), .. })) => {
            findings.push(Finding::warning(SUBJECT, format!("it is paused: {reason}"), fix));
        }
        Ok(None) if !cgroups.is_empty() => {
            let fix = "sudo systemctl enable --now swapmeet-offload";
            findings.push(Finding::warning(SUBJECT, "`swapmeet offload` is not running", fix));
        }
        Ok(_) => {}
        Err(error) => findings.push(Finding::warning(SUBJECT, format!("{error:#}"), fix)),
    }
    findings
}
