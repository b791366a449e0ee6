//! Detects a kernel crash, lockup or OOM kill in a guest's console output.

const FAILURE_PATTERNS: [&str; 9] = [
    "Oops",
    "BUG:", // Soft lockups too.
    "kernel BUG at",
    "general protection fault",
    "Kernel panic",
    "detected stall",
    "detected expedited stall",
    "blocked for more than",
    "hard LOCKUP",
];
const OOM_KILL_PATTERNS: [&str; 2] = ["Out of memory", "Memory cgroup out of memory"];

/// The first line of `console` that reports a kernel crash, lockup or OOM kill.
pub(crate) fn kernel_failure(console: &str, allows_oom_kills: bool) -> Option<String> {
    let patterns =
        FAILURE_PATTERNS.iter().chain(OOM_KILL_PATTERNS.iter().filter(|_| !allows_oom_kills));
    let line =
        console.lines().find(|line| patterns.clone().any(|pattern| line.contains(pattern)))?.trim();
    Some(if line.contains("int3") {
        format!("{line} (a known fault of QEMU's parallel CPUs, not of the guest)")
    } else {
        line.to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_kernel_failure_is_recognised() {
        for line in [
            "[ 9.1] Oops: 0002 [#1] PREEMPT SMP NOPTI",
            "[ 9.1] watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [fio:212]",
            "[ 9.1] kernel BUG at mm/swapfile.c:100!",
            "[ 9.1] rcu: INFO: rcu_preempt self-detected stall on CPU",
            "[ 9.1] rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:",
            "[ 9.1] INFO: task kswapd0:40 blocked for more than 120 seconds.",
            "[ 9.1] Out of memory: Killed process 212 (fio)",
            "[ 9.1] Memory cgroup out of memory: Killed process 212 (fio)",
        ] {
            let console = format!("booting\r\n{line}\r\n");
            assert_eq!(kernel_failure(&console, false).as_deref(), Some(line));
            assert_eq!(kernel_failure(&console, true).is_none(), line.contains("Killed process"));
        }
    }

    #[test]
    fn a_failed_read_is_for_the_scenario_to_judge() {
        assert_eq!(
            kernel_failure("[ 9.1] I/O error, dev ublkb0, sector 8 op 0x0:(READ)\r\n", false),
            None
        );
    }
}
