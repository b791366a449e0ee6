//! The parent process: keeps the state file in RAM, and starts a new worker when one dies (G6).
//!
//! A worker is this program run again with the same arguments. When a worker has died, the kernel
//! may be unable to swap anything in. So the parent hands each worker the key and the donors'
//! addresses over a link (`link.rs`), and the worker looks up nothing. `reload.rs` moves both to
//! another program.
//!
//! ```text
//! Starting ──the worker names its device───▶ Ready
//!   ▲   │ the worker ends                      │ the worker ends
//!   │   ▼                                      │
//! Between workers ◀────────────────────────────┘
//!       │
//!       ▼
//!     Exit
//! ```
//!
//! Between workers, the parent starts another if the volume has not ended, and either a signal
//! killed the last worker, or that was a replacement which failed before it was ready. Otherwise
//! the parent exits, with the worker's status if it gave one. Invariants:
//!
//! - At most one worker has been told to start at a time.
//! - From the time that a worker is first ready until the volume ends, the parent holds the state
//!   file open and mapped. It restores a removed state file only while no worker runs.
//! - A stop signal is passed on to the worker. Once the volume has been served, a worker that is
//!   taking over gets the signal only when it is ready.

mod child;
mod reload;
mod standby;

use std::ffi::{OsStr, OsString};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fmt, io, mem};

use anyhow::anyhow;
use swapmeet_cli::key_watch::{HeldKeys, Role};
use swapmeet_host::{StopSignals, harden, logging};
use swapmeet_nbd_target::Handover;
use swapmeet_protocol::Name;
use tokio::sync::watch;
use tokio::time::sleep;

use self::child::{Child, RELOADED, WORKER};
pub(crate) use self::reload::Inherited;
use self::reload::Reload;
use crate::held_state::HeldState;
use crate::link::{self, PoolConfig, ToParent, ToWorker, WorkerConfig};
use crate::run_dir::RunDir;
use crate::socket::Caller;

/// The pause before another attempt, when a replacement worker fails before it is ready.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// What a parent needs from its command line.
pub(crate) struct Setup<'a> {
    pub(crate) run_dir: &'a RunDir,
    pub(crate) name: &'a Name,
    pub(crate) arguments: &'a [OsString],
    pub(crate) key_file: &'a Path,
    /// A duplicate of the listener for metrics, if there is one.
    pub(crate) metrics: Option<TcpListener>,
}

/// How a parent has come to run.
pub(crate) enum Origin {
    /// It has just been started, and has looked its pool up.
    Started(PoolConfig),
    /// It has replaced another program, and has that one's worker.
    Reloaded(Box<Inherited>),
}

/// The error by which the parent exits with a failed worker's status. The worker has already
/// printed what went wrong, so the parent prints nothing more.
#[derive(Debug)]
pub struct Exit(pub u8);

struct Parent<'a> {
    run_dir: &'a RunDir,
    name: &'a Name,
    arguments: &'a [OsString],
    /// The path by which the daemon was started, where a reload finds the installed program.
    program: PathBuf,
    /// The pool as it was at the start. `keys` has its present keys.
    pool: PoolConfig,
    keys: watch::Receiver<HeldKeys>,
    metrics: Option<TcpListener>,
    state: Option<HeldState>,
    signals: StopSignals,
    /// The device path or NBD URI that the parent last printed. `None` until a worker has been
    /// ready.
    location: Option<String>,
    /// True if a stop signal came while no worker was ready. The signal is passed to the next
    /// worker that becomes ready.
    is_stop_pending: bool,
    /// True if the current worker got the state file from this process, not from the run directory.
    has_passed_removed_state: bool,
    reload: Option<Reload>,
    /// How many times a worker has been asked to pause.
    pause_count: u64,
    /// The NBD sockets of a worker that a reload has killed, until another worker uses them.
    handover: Option<Handover>,
}

/// True if a parent has started this process as its worker.
pub(crate) fn is_worker() -> bool {
    env::var_os(WORKER).is_some()
}

/// True if this process has got its command line from a parent, with the configuration file's flags
/// already in it.
pub fn has_full_arguments() -> bool {
    is_worker() || env::var_os(RELOADED).is_some()
}

/// Redirects standard error, so that nothing that this parent or worker prints can block on the
/// log.
pub(crate) fn capture_stderr() -> io::Result<()> {
    let relay = || {
        let mut command = std::process::Command::new("/proc/self/exe");
        // The relay, which writes the log if the parent dies, gets a process group of its own,
        // because Ctrl-C is meant for the worker alone.
        command.arg0("swapmeet").arg("relay-log").process_group(0).stdout(Stdio::null());
        command
    };
    if is_worker() { logging::capture_in_worker(relay) } else { logging::capture() }
}

/// Runs one worker after another, until the volume has ended or a worker has failed for good.
pub(crate) async fn supervise(setup: Setup<'_>, origin: Origin) -> anyhow::Result<()> {
    // This loads the RDMA libraries, so that they are in RAM for every worker.
    let _ = swapmeet_transport::rdma::check_devices();
    let (mut parent, inherited) = Parent::new(setup, origin)?;
    let mut is_replacement = inherited.is_some();
    let mut worker = inherited.map_or_else(|| parent.start_worker(None, false), Ok);
    loop {
        let outcome = async { parent.watch(worker?).await }.await;
        let had_state = parent.state.is_some();
        parent.review_state();
        // Keep retrying a replacement that fails to take over: the cause may pass, and a device is
        // waiting for a worker.
        let is_needed = is_replacement && parent.state.is_some();
        match outcome.map(|(status, was_ready)| (status.code(), was_ready)) {
            _ if parent.is_switching() => {}
            Ok((Some(0), _)) => return Ok(()),
            Ok((_, false)) if is_needed => sleep(RETRY_INTERVAL).await,
            Err(error) if is_needed => {
                log::warn!("cannot start a worker yet: {error}");
                sleep(RETRY_INTERVAL).await;
            }
            Ok((Some(code), _)) => return Err(Exit(code.try_into().unwrap_or(1)).into()),
            Ok((None, _)) if parent.state.is_some() => {
                log::warn!("the worker has died. Starting another")
            }
            // The worker was killed, but only after it had ended the volume.
            Ok((None, _)) if had_state => return Ok(()),
            Ok((None, _)) if parent.location.is_some() => {
                return Err(anyhow!("the worker has died, and its state file is gone"));
            }
            Ok((None, _)) => return Err(anyhow!("the worker was killed before it had a volume")),
            Err(error) => return Err(anyhow!("cannot start a worker: {error}")),
        }
        is_replacement = true;
        // `detach --force` may have ended the volume during the pause.
        parent.review_state();
        if parent.state.is_none() {
            return Ok(());
        }
        let standby = parent.next_of_reload();
        worker = parent.start_worker(standby, true);
    }
}

impl<'a> Parent<'a> {
    /// Makes the parent, and returns it with any worker that it has inherited.
    fn new(setup: Setup<'a>, origin: Origin) -> io::Result<(Self, Option<Child>)> {
        let Setup { run_dir, name, arguments, key_file, metrics } = setup;
        let pool = match &origin {
            Origin::Started(pool) => pool.clone(),
            Origin::Reloaded(inherited) => inherited.inheritance.pool.clone(),
        };
        // This path keeps any symbolic link, which may lead to another program by the next reload.
        let started_as = OsStr::from_bytes(rustix::param::linux_execfn().to_bytes());
        let mut parent = Self {
            run_dir,
            name,
            arguments,
            program: path::absolute(started_as).unwrap_or(started_as.into()),
            keys: pool.keys.clone().follow(key_file.into(), Role::Borrower)?,
            pool,
            metrics,
            state: None,
            signals: StopSignals::catch()?,
            location: None,
            is_stop_pending: false,
            has_passed_removed_state: false,
            reload: None,
            pause_count: 0,
            handover: None,
        };
        let Origin::Reloaded(inherited) = origin else { return Ok((parent, None)) };
        let Inherited { inheritance, worker, state, caller, .. } = *inherited;
        (parent.program, parent.location) = (inheritance.program.into(), inheritance.location);
        (parent.state, parent.has_passed_removed_state) =
            (state, inheritance.has_passed_removed_state);
        if inheritance.is_stop_pending {
            worker.stop();
        }
        parent.confirm_reload(caller);
        Ok((parent, Some(worker)))
    }

    /// How to reach the pool now.
    fn pool(&self) -> PoolConfig {
        PoolConfig { keys: self.keys.borrow().clone(), ..self.pool.clone() }
    }

    /// Has the `standby` serve the volume, or else a new worker of this program.
    fn start_worker(&mut self, standby: Option<Child>, is_replacement: bool) -> io::Result<Child> {
        let removed_state = if is_replacement { self.restore_state() } else { None };
        let spawn = || {
            let (command, link) = child::command(Path::new("/proc/self/exe"), self.arguments)?;
            io::Result::Ok(Child { pid: child::spawn(command)?, link, is_ready: false })
        };
        let (worker, is_real_time) = (standby.map_or_else(spawn, Ok)?, harden::is_real_time());
        let config =
            WorkerConfig { pool: self.pool(), is_replacement, removed_state, is_real_time };
        let (clients, descriptors) = link::pack(self.handover.as_ref());
        match worker.link.send(&ToWorker::Start { config, clients }, &descriptors) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                log::warn!("cannot tell the worker to start: {error}");
                worker.kill();
            }
            _ => {}
        }
        Ok(worker)
    }

    /// Runs one worker to its end. Returns its exit status, and whether it had become ready.
    async fn watch(&mut self, mut worker: Child) -> io::Result<(ExitStatus, bool)> {
        loop {
            tokio::select! {
                status = child::wait(worker.pid) => {
                    // Its process id is free again, so its last messages must cause no signal.
                    while let Ok((message, _)) = worker.link.try_receive() {
                        if matches!(message, ToParent::Adopting) {
                            self.handover = None;
                        }
                    }
                    return Ok((status?, worker.is_ready));
                }
                Ok((message, descriptors)) = worker.link.receive() => {
                    self.take_message(message, descriptors, &mut worker);
                }
                Ok(()) = self.keys.changed() => {
                    let _ = worker.link.send(&ToWorker::Keys(self.pool().keys), &[]);
                }
                step = reload::next_step(&mut self.reload) => self.take_step(step, &worker),
                () = self.signals.next() => {
                    self.cancel_reload(&worker, "it has been told to stop");
                    self.is_stop_pending = !worker.is_ready || self.is_switching();
                    // Do not interrupt a worker that is taking over. It gets the signal once it is
                    // ready.
                    if worker.is_ready || self.location.is_none() {
                        worker.stop();
                    }
                }
            }
        }
    }

    fn take_message(
        &mut self,
        message: ToParent,
        mut descriptors: Vec<OwnedFd>,
        worker: &mut Child,
    ) {
        match message {
            ToParent::Adopting => self.handover = None,
            ToParent::Serving(location) => {
                worker.is_ready = true;
                self.announce(location);
                self.finish_reload(worker);
                if !self.is_switching() && mem::take(&mut self.is_stop_pending) {
                    worker.stop();
                }
            }
            ToParent::Reload => {
                if let Some(Ok(caller)) = descriptors.pop().map(Caller::of) {
                    self.begin_reload(caller, worker);
                }
            }
            ToParent::Paused { number, clients } => {
                self.paused(number, Ok(link::unpack(clients, descriptors)), worker);
            }
            ToParent::Busy { number, reason } => self.paused(number, Err(reason), worker),
            ToParent::Fit(_) | ToParent::Unfit(_) => {}
        }
    }

    /// Handles a worker's being ready, with a new state file: holds its state file, tells the
    /// service manager the first time, and prints the device or URI if that has changed.
    fn announce(&mut self, location: String) {
        // If the worker was given a removed state file, any file in the run directory is not the
        // one that it uses.
        let path = self.run_dir.state_file(self.name);
        if !self.has_passed_removed_state && !self.state.as_ref().is_some_and(|it| it.is_at(&path))
        {
            self.state = HeldState::open(&path).or(self.state.take());
        }
        if self.location.is_none() {
            swapmeet_host::notify_ready();
        }
        if self.location.as_ref() != Some(&location) {
            logging::announce(&location);
            self.location = Some(location);
        }
    }

    /// Updates the held state file between workers: opens a file that the last worker has made, and
    /// drops one whose volume has ended.
    fn review_state(&mut self) {
        let path = self.run_dir.state_file(self.name);
        if self.state.as_ref().is_some_and(|held| held.is_at(&path)) {
            return;
        }
        self.state = match (self.state.take(), HeldState::open(&path)) {
            (None, found) => found,
            (Some(held), Some(found)) if held.is_same_volume(&found) => Some(found),
            (Some(held), _) => Some(held).filter(|it| !it.has_ended(self.run_dir, self.name)),
        };
    }

    /// Puts the state file back in the run directory if it has been removed. If that fails, this
    /// returns a path in `/proc` by which the next worker can open the held file.
    fn restore_state(&mut self) -> Option<PathBuf> {
        self.has_passed_removed_state = false;
        let path = self.run_dir.state_file(self.name);
        let held = self.state.as_mut().filter(|held| !held.is_at(&path))?;
        let Err(error) = held.restore(self.run_dir, self.name) else {
            log::warn!("{path:?} had been removed, and has been restored");
            return None;
        };
        log::warn!("{path:?} has been removed, so only this process has it now: {error:#}");
        self.has_passed_removed_state = true;
        Some(held.path_in_proc())
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the worker ended with status {}", self.0)
    }
}

impl std::error::Error for Exit {}
