//! Finds the process that holds a volume name's lock in the run directory. The search uses only
//! `/proc`, so it works for a process that does not answer, and for one of any release.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// The process that holds a name's lock: a worker, or a command such as `drain` that acts as one.
pub(crate) struct LockHolder {
    pub(crate) pid: u32,
    /// Signals go through this pidfd, so that they cannot reach a later process with the same id.
    pidfd: OwnedFd,
}

impl LockHolder {
    /// Finds the swapmeet process that has locked the file `lock`. `None` if none can be seen.
    pub(crate) fn of(lock: &Path) -> Option<Self> {
        let lock = fs::metadata(lock).ok()?;
        let processes = fs::read_dir("/proc").ok()?.flatten();
        let mut pids = processes.filter_map(|it| it.file_name().to_str()?.parse::<u32>().ok());
        pids.find_map(|pid| {
            let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
            let process = Pid::from_raw(pid.cast_signed()).filter(|_| name.starts_with("swapmeet"));
            let pidfd = pidfd_open(process?, PidfdFlags::empty()).ok()?;
            holds(pid, &lock).then_some(Self { pid, pidfd })
        })
    }

    /// True if a signal such as SIGSTOP has stopped the process.
    pub(crate) fn is_stopped(&self) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid));
        status.is_ok_and(|status| status.contains("\nState:\tT"))
    }

    /// Sends `signal` to the process. It is no error if the process has ended.
    pub(crate) fn signal(&self, signal: Signal) -> rustix::io::Result<()> {
        match pidfd_send_signal(&self.pidfd, signal) {
            Err(rustix::io::Errno::SRCH) => Ok(()),
            outcome => outcome,
        }
    }
}

/// True if the process `pid` has the file `lock` open, and holds an `flock` on it.
fn holds(pid: u32, lock: &fs::Metadata) -> bool {
    let is_the_lock = |descriptor: fs::DirEntry| {
        let (link, number) = (descriptor.path(), descriptor.file_name());
        // Check the link's name first, since a `stat` of any other open file could block on its
        // file system.
        fs::read_link(&link).is_ok_and(|target| target.extension() == Some("lock".as_ref()))
            && fs::metadata(&link).is_ok_and(|it| (it.dev(), it.ino()) == (lock.dev(), lock.ino()))
            && fs::read_to_string(format!("/proc/{pid}/fdinfo/{}", number.display()))
                .is_ok_and(|details| details.contains("FLOCK"))
    };
    fs::read_dir(format!("/proc/{pid}/fd")).is_ok_and(|all| all.flatten().any(is_the_lock))
}
