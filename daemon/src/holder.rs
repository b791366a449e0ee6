//! The process that holds a name's lock. It is found in `/proc`, so it need not answer, and may be
//! of any release.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// A worker, or a command that stands in for one.
pub(crate) struct Holder {
    pub(crate) pid: u32,
    /// Signals go through this, so that they cannot reach a later process with the same id.
    pidfd: OwnedFd,
}

impl Holder {
    /// `None` if no process that this one can see has locked the file `lock`.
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

    /// Whether a signal such as SIGSTOP has stopped it.
    pub(crate) fn is_stopped(&self) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid));
        status.is_ok_and(|status| status.contains("\nState:\tT"))
    }

    /// It is no error if the process has ended.
    pub(crate) fn signal(&self, signal: Signal) -> rustix::io::Result<()> {
        match pidfd_send_signal(&self.pidfd, signal) {
            Err(rustix::io::Errno::SRCH) => Ok(()),
            outcome => outcome,
        }
    }
}

fn holds(pid: u32, lock: &fs::Metadata) -> bool {
    let is_the_lock = |descriptor: fs::DirEntry| {
        let (link, number) = (descriptor.path(), descriptor.file_name());
        // The name comes first, since a look at any other file could wait for its file system.
        fs::read_link(&link).is_ok_and(|target| target.extension() == Some("lock".as_ref()))
            && fs::metadata(&link).is_ok_and(|it| (it.dev(), it.ino()) == (lock.dev(), lock.ino()))
            && fs::read_to_string(format!("/proc/{pid}/fdinfo/{}", number.display()))
                .is_ok_and(|details| details.contains("FLOCK"))
    };
    fs::read_dir(format!("/proc/{pid}/fd")).is_ok_and(|all| all.flatten().any(is_the_lock))
}
