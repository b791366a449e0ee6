//! Makes a process safe to swap through (guarantee G8 in `docs/guarantees.md`).
//!
//! A daemon on the path to swap must never wait for swap itself: not by a page fault, and not by
//! an allocation that makes the kernel write other pages out.

use std::sync::OnceLock;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, io, panic, process};

use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, configure_io_flusher_behavior, getrlimit,
    set_dumpable_behavior, setrlimit,
};
use rustix::thread::{CapabilitySet, capabilities};
use swapmeet_protocol::Bytes;
use tokio::runtime::{self, Runtime};

use crate::heap;

/// The stack size of the threads that this module starts. It is small because every stack is locked
/// in RAM in full.
const STACK_BYTES: usize = 128 << 10;
/// The stack size of the threads that may look names up, and so run the C library's NSS modules.
const LOOKUP_STACK_BYTES: usize = 256 << 10;

/// A generous estimate of the RAM that a daemon locks for its code, libraries, stacks and heap.
const PROGRAM_BYTES: u64 = 48 << 20;

const OOM_SCORE_ADJ: &str = "/proc/self/oom_score_adj";

/// The total that [`lock_in_ram`] checked against the memlock limit, once it has succeeded.
static LOCKED_BYTES: OnceLock<u64> = OnceLock::new();

/// Why this process could not be made safe to swap through.
#[derive(Debug, thiserror::Error)]
pub enum HardenError {
    /// The memlock limit is too low.
    #[error(
        "the memlock limit is {}, and {} must be locked in RAM. Raise it with `ulimit -l \
         unlimited`, or with LimitMEMLOCK=infinity in a systemd unit",
        Bytes(*.limit_bytes), Bytes(*.needed_bytes)
    )]
    MemlockLimit {
        /// How much memory the memlock limit lets this process lock in RAM.
        limit_bytes: u64,
        /// How much memory this process needs to lock in RAM, so that none of it can be swapped
        /// out.
        needed_bytes: u64,
    },
    /// `mlockall` failed although the memlock limit is high enough.
    #[error("cannot lock this process in RAM: {0}. Free some memory")]
    Lock(io::Error),
    /// The I/O flusher flag or the OOM exemption was refused.
    #[error("cannot {0}: {1}. Run as root, with CAP_SYS_RESOURCE")]
    Privilege(&'static str, io::Error),
}

/// Stops this process's allocations from waiting for I/O, and the OOM killer from choosing it.
///
/// Threads inherit the `PR_SET_IO_FLUSHER` flag from their creator, so call this before starting
/// any thread.
pub fn become_io_flusher() -> Result<(), HardenError> {
    let flag = configure_io_flusher_behavior(true).and_then(|()| rustix::process::is_io_flusher());
    match flag {
        Ok(true) => Ok(()),
        Ok(false) => Err(io::Error::other("the kernel ignored the flag")),
        Err(errno) => Err(errno.into()),
    }
    .map_err(|error| HardenError::Privilege("become an I/O flusher", error))?;
    fs::write(OOM_SCORE_ADJ, "-1000")
        .map_err(|error| HardenError::Privilege("leave the OOM killer's reach", error))
}

/// Lets this thread, and those that it starts, take half of the kernel's reserve of free memory.
///
/// A socket needs new memory to send a page that is being swapped out, at the very time when
/// ordinary threads get none. The kernel lets real-time threads allocate from its reserve, so this
/// switches the thread to the lowest real-time priority. A refusal is only logged.
pub fn reach_into_reserve() {
    if let Err(error) = set_scheduler(libc::SCHED_RR, 1) {
        log::warn!(
            "swap over TCP could deadlock when memory runs out, because real-time scheduling was \
             refused: {error}. Run with CAP_SYS_NICE, and outside any limit on real-time CPU"
        );
    }
}

/// Turns the real-time scheduling of [`reach_into_reserve`] on or off for this thread. A refusal is
/// ignored.
pub fn set_reach_into_reserve(is_on: bool) {
    let _ =
        if is_on { set_scheduler(libc::SCHED_RR, 1) } else { set_scheduler(libc::SCHED_OTHER, 0) };
}

/// True if this thread has real-time scheduling. Such a thread must not busy-poll, because it would
/// keep every ordinary thread off its CPU.
pub fn is_real_time() -> bool {
    // SAFETY: `sched_getscheduler` takes no pointers.
    unsafe { libc::sched_getscheduler(0) == libc::SCHED_RR }
}

/// Undoes [`become_io_flusher`] in a child process that must be free to wait for swap, and that the
/// OOM killer may choose.
pub fn become_ordinary() {
    let _ = configure_io_flusher_behavior(false);
    let _ = fs::write(OOM_SCORE_ADJ, "0");
}

/// Locks in RAM all that this process has mapped or will map. Fails unless the memlock limit has
/// room for the program itself plus `bytes`.
pub fn lock_in_ram(bytes: u64) -> Result<(), HardenError> {
    let needed_bytes = PROGRAM_BYTES.saturating_add(bytes);
    check_memlock(needed_bytes)?;
    heap::never_shrink();
    mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE)
        .map_err(|errno| HardenError::Lock(errno.into()))?;
    let _ = LOCKED_BYTES.set(needed_bytes);
    Ok(())
}

/// Checks that the memlock limit has room for `bytes` beyond what was declared to [`lock_in_ram`].
/// Always succeeds in a process that is not locked in RAM.
pub fn check_growth(bytes: u64) -> Result<(), HardenError> {
    LOCKED_BYTES.get().map_or(Ok(()), |locked| check_memlock(locked.saturating_add(bytes)))
}

/// Raises the soft memlock limit to the hard limit, and returns it in bytes. Returns `None` if this
/// process may lock any amount.
pub fn memlock_limit() -> Option<u64> {
    raise_limit(Resource::Memlock);
    let is_exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}

fn check_memlock(needed_bytes: u64) -> Result<(), HardenError> {
    match memlock_limit() {
        Some(limit_bytes) if limit_bytes < needed_bytes => {
            Err(HardenError::MemlockLimit { limit_bytes, needed_bytes })
        }
        _ => Ok(()),
    }
}

/// Makes a panic end the whole process. A thread that died alone would leave I/O waiting for ever.
pub fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        crash();
    }));
}

/// Aborts this process. The supervising parent of a worker that dies by a signal starts a new one.
///
/// No core is dumped. A dump would keep the process alive, and so its ublk device held, until the
/// program or file that receives the dump has all of it, and that receiver may be waiting for swap.
pub fn crash() -> ! {
    log::logger().flush();
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    process::abort()
}

/// Starts a named thread with a small stack.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES).spawn(work)
}

/// Starts a named thread whose stack is large enough for looking names up.
pub(crate) fn spawn_for_lookups(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    thread::Builder::new()
        .name(name.to_owned())
        .stack_size(LOOKUP_STACK_BYTES)
        .spawn(work)
        .map(drop)
}

/// Builds the control thread's single-threaded tokio runtime. Blocking tasks run in order on one
/// helper thread, which has ordinary scheduling and never exits for being idle.
pub fn runtime() -> io::Result<Runtime> {
    // Allow as many descriptors as possible: a reconnect that fails for lack of one stalls swap.
    raise_limit(Resource::Nofile);
    runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(1)
        .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
        .on_thread_start(|| drop(set_scheduler(libc::SCHED_OTHER, 0)))
        .thread_name("helper")
        .thread_stack_size(LOOKUP_STACK_BYTES)
        .build()
}

fn raise_limit(resource: Resource) {
    let maximum = getrlimit(resource).maximum;
    let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
}

fn set_scheduler(policy: i32, sched_priority: i32) -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority };
    // SAFETY: `parameters` outlives the call, which only reads it.
    match unsafe { libc::sched_setscheduler(0, policy, &raw const parameters) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
