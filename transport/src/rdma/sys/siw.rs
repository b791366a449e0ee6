//! Lets the kernel's software iWARP send when memory has run out.
//!
//! siw allocates socket memory for each send. It sends from the thread that posts the work, until
//! the socket is full, and then from its own kernel threads. Only a real-time thread may allocate
//! from the kernel's reserve. Any other would wait for the very swap-out that it is sending.

use std::{fs, io};

/// Gives siw's sending threads the lowest real-time priority, which they keep until the module is
/// unloaded. A refusal is only logged.
pub(in crate::rdma) fn let_siw_reach_into_reserve() {
    match raise_sending_threads() {
        Ok(()) => log::info!(
            "software iWARP's siw_tx threads run in real time, so that they can still send when \
             memory runs out"
        ),
        Err(error) => log::warn!(
            "swap over software iWARP could deadlock when memory runs out, because its siw_tx \
             threads cannot be given real-time scheduling: {error}. Use --transport tcp"
        ),
    }
}

fn raise_sending_threads() -> io::Result<()> {
    let mut outcome = Err(io::Error::other("none is visible in /proc"));
    for process in fs::read_dir("/proc")?.flatten() {
        let stat = fs::read_to_string(process.path().join("stat")).unwrap_or_default();
        let Some(pid) = sending_thread(&stat) else { continue };
        let priority = libc::sched_param { sched_priority: 1 };
        // SAFETY: the call only reads `priority`.
        if unsafe { libc::sched_setscheduler(pid, libc::SCHED_RR, &raw const priority) } != 0 {
            return Err(io::Error::last_os_error());
        }
        outcome = Ok(());
    }
    outcome
}

/// The process id in `stat`, a line of `/proc/PID/stat`, if that is one of siw's sending threads.
/// Any process can take their name, but only a kernel thread has `kthreadd`, process 2, as parent.
fn sending_thread(stat: &str) -> Option<libc::pid_t> {
    let (start, rest) = stat.rsplit_once(") ")?;
    let (pid, name) = start.split_once(" (")?;
    pid.parse().ok().filter(|_| name.starts_with("siw_tx/") && rest.split(' ').nth(1) == Some("2"))
}

#[cfg(test)]
#[test]
fn only_a_kernel_thread_of_that_name_is_a_sending_thread() {
    let stats = [
        "81 (siw_tx/0) S 2 0",
        "82 (siw_tx/0) S 1 0",
        "83 (siw_tx/) S 2 ) S 1 0",
        "9 (kswapd0) S 2 0",
    ];
    assert_eq!(stats.map(sending_thread), [Some(81), None, None, None]);
}
