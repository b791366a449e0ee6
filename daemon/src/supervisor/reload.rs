//! Moves a daemon to the installed program, while its device stays in use.
//!
//! ```text
//! Checking ──▶ Pausing ──▶ Killing ──▶ Trying ──the new worker serves──▶ the parent is replaced
//!    │            │                       └──it ends──▶ Reverting ──▶ the old program serves again
//!    └────────────┴──it fails──▶ the old worker goes on
//! ```
//!
//! The new worker takes over just as after a crash, which needs nothing from the old one but an NBD
//! export's sockets. The parent is replaced last, so that until the new worker serves, the old
//! program is still there to go back to.

use std::future::pending;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use rustix::process::Pid;
use swapmeet_host::logging;
use swapmeet_nbd_target::Handover;
use swapmeet_protocol::{Name, RELEASE};
use tokio::time::{Instant, sleep_until};

use super::Parent;
use super::child::{self, Child, RELOADED};
use super::standby::{Program, Standby};
use crate::held_state::HeldState;
use crate::link::{Inheritance, Link, ToWorker};
use crate::socket::{Answer, Caller};

/// How long the running worker has to pause.
const PAUSE_DEADLINE: Duration = Duration::from_secs(10);
/// How long the new worker has to take over. The kernel alone may need 30 s to give it the device.
const TAKEOVER_DEADLINE: Duration = Duration::from_secs(90);

/// A reload that is under way, and the command that waits for it.
pub(super) struct Reload {
    caller: Caller,
    phase: Phase,
}

enum Phase {
    /// The new program is starting, beside the running worker.
    Checking(LocalBoxFuture<'static, anyhow::Result<Standby>>),
    /// The running worker has been asked to pause.
    Pausing(Standby, Instant),
    /// The running worker has been killed, and has yet to end.
    Killing(Standby),
    /// The new worker is taking over.
    Trying(Program, Instant),
    /// The new worker has failed for this reason, and one of the old program is taking over.
    Reverting(String),
}

/// What moves a reload on, besides its workers' messages.
pub(super) enum Step {
    Checked(anyhow::Result<Standby>),
    TimedOut,
}

/// What a parent has got from the program that it has replaced.
pub(crate) struct Inherited {
    pub(super) inheritance: Inheritance,
    pub(super) worker: Child,
    pub(super) state: Option<HeldState>,
    pub(super) caller: Caller,
    pub(crate) metrics: Option<TcpListener>,
}

/// Waits for the next step of any `reload`. This is safe to cancel.
pub(super) async fn next_step(reload: &mut Option<Reload>) -> Step {
    match reload.as_mut().map(|it| &mut it.phase) {
        Some(Phase::Checking(standby)) => Step::Checked(standby.await),
        Some(Phase::Pausing(_, deadline) | Phase::Trying(_, deadline)) => {
            sleep_until(*deadline).await;
            Step::TimedOut
        }
        _ => pending().await,
    }
}

impl Parent<'_> {
    /// Starts a reload for `caller`, unless one is under way.
    pub(super) fn begin_reload(&mut self, caller: Caller, worker: &Child) {
        let state = self.state.as_ref().filter(|_| self.reload.is_none() && worker.is_ready);
        let Some(state_file) = state.map(HeldState::path_in_proc) else {
            let reason =
                format!("{} is starting, or is being reloaded already. Try again", self.name);
            return drop(tokio::spawn(caller.answer(Answer::Refused(reason))));
        };
        log::info!("reloading from {:?}", self.program);
        let check = ToWorker::Check { pool: self.pool(), state_file };
        let standby = Standby::start(self.program.clone(), self.arguments.to_vec(), check);
        self.reload = Some(Reload { caller, phase: Phase::Checking(standby.boxed_local()) });
    }

    pub(super) fn take_step(&mut self, step: Step, worker: &Child) {
        let Some(Reload { phase, .. }) = &mut self.reload else { return };
        match (step, &phase) {
            (Step::Checked(Ok(standby)), _) => {
                log::info!("release {} is ready to take over", standby.release);
                self.pause_count += 1;
                let _ = worker.link.send(&ToWorker::Pause(self.pause_count), &[]);
                *phase = Phase::Pausing(standby, Instant::now() + PAUSE_DEADLINE);
            }
            (Step::Checked(Err(error)), _) => self.fail_reload(&error.to_string()),
            (Step::TimedOut, Phase::Trying(..)) => {
                *phase = Phase::Reverting("the new worker has not taken over in time".to_owned());
                worker.kill();
            }
            (Step::TimedOut, _) => {
                self.cancel_reload(worker, "its worker does not answer. See its log")
            }
        }
    }

    /// Takes the running worker's answer to the pause with this `number`.
    pub(super) fn paused(
        &mut self,
        number: u64,
        answer: Result<Option<Handover>, String>,
        worker: &Child,
    ) {
        let is_awaited =
            |it: &mut Reload| matches!(it.phase, Phase::Pausing(..)) && number == self.pause_count;
        let Some(Reload { caller, phase: Phase::Pausing(standby, _) }) =
            self.reload.take_if(is_awaited)
        else {
            return;
        };
        self.reload = Some(Reload { caller, phase: Phase::Killing(standby) });
        match answer {
            Ok(handover) => {
                self.handover = handover;
                worker.kill();
            }
            Err(reason) => self.fail_reload(&reason),
        }
    }

    /// Ends a reload that has not killed the running `worker` yet, and has that go on.
    pub(super) fn cancel_reload(&mut self, worker: &Child, reason: &str) {
        if let Some(Reload { phase: Phase::Checking(_) | Phase::Pausing(..), .. }) = self.reload {
            let _ = worker.link.send(&ToWorker::Resume, &[]);
            self.fail_reload(reason);
        }
    }

    /// True from when a reload kills the running worker until the new one serves or has failed. The
    /// end of a worker is then no reason for the parent to end, whatever its status.
    pub(super) fn is_switching(&self) -> bool {
        matches!(self.reload, Some(Reload { phase: Phase::Killing(_) | Phase::Trying(..), .. }))
    }

    /// Moves any reload on after a worker has ended. Returns the standby if that is to be the next.
    pub(super) fn next_of_reload(&mut self) -> Option<Child> {
        let Reload { caller, phase } = self.reload.take()?;
        let (phase, standby) = match phase {
            Phase::Killing(Standby { program, mut worker, .. }) => {
                (Phase::Trying(program, Instant::now() + TAKEOVER_DEADLINE), worker.0.take())
            }
            Phase::Trying(..) => (
                Phase::Reverting("the new worker has failed to take over. See its log".to_owned()),
                None,
            ),
            Phase::Checking(_) | Phase::Pausing(..) => {
                (Phase::Reverting("its worker has died meanwhile. Try again".to_owned()), None)
            }
            reverting @ Phase::Reverting(_) => (reverting, None),
        };
        self.reload = Some(Reload { caller, phase });
        standby
    }

    /// Ends any reload that was waiting for `worker` to serve. If that is the new program's worker,
    /// this replaces the parent, and does not return.
    pub(super) fn finish_reload(&mut self, worker: &Child) {
        let reason = match &self.reload {
            Some(Reload { phase: Phase::Reverting(reason), .. }) => reason.clone(),
            Some(Reload { phase: Phase::Trying(program, _), caller }) => {
                let Err(error) = self.replace_parent(program, worker, caller);
                format!("its worker has moved, but its parent cannot: {error}. Try again")
            }
            _ => return,
        };
        self.fail_reload(&reason);
    }

    fn fail_reload(&mut self, reason: &str) {
        let Some(Reload { caller, .. }) = self.reload.take() else { return };
        let reason = format!("{} is still being served, but was not reloaded: {reason}", self.name);
        log::warn!("{reason}");
        tokio::spawn(caller.answer(Answer::Refused(reason)));
    }

    fn replace_parent(
        &self,
        program: &Program,
        worker: &Child,
        caller: &Caller,
    ) -> io::Result<std::convert::Infallible> {
        let inheritance = Inheritance {
            pool: self.pool(),
            program: self.program.clone().into(),
            worker_pid: worker.pid.as_raw_pid(),
            location: self.location.clone(),
            has_passed_removed_state: self.has_passed_removed_state,
            is_stop_pending: self.is_stop_pending,
        };
        let (log, state) =
            (logging::reader()?, self.state.as_ref().ok_or(io::ErrorKind::NotFound)?);
        let mut descriptors = vec![worker.link.as_fd(), log.as_fd(), state.as_fd(), caller.as_fd()];
        descriptors.extend(self.metrics.as_ref().map(AsFd::as_fd));
        // The message waits in the socket, which keeps its descriptors open across the `exec`.
        let (mut command, link) = child::command(&program.path(), self.arguments)?;
        link.send(&inheritance, &descriptors)?;
        Err(swapmeet_host::replace_program(command.env(RELOADED, "1")))
    }

    /// Tells the command that has asked for the reload that this program has taken over.
    pub(super) fn confirm_reload(&self, caller: Caller) {
        log::info!("reloaded, and running release {RELEASE}");
        let (program, version) = (self.program.display().to_string(), Name::lossy(RELEASE));
        tokio::spawn(caller.answer(Answer::Reloaded { program, version }));
    }
}

impl Inherited {
    /// Takes what the last program has left, or returns `None` if this process has not reloaded.
    pub(crate) fn receive() -> anyhow::Result<Option<Self>> {
        if std::env::var_os(RELOADED).is_none() {
            return Ok(None);
        }
        let received = Link::of_stdin().and_then(|link| link.try_receive());
        let (inheritance, descriptors): (Inheritance, _) =
            received.with_context(|| format!("unset {RELOADED}, because this is no reload"))?;
        let mut descriptors = descriptors.into_iter();
        let mut next = || -> anyhow::Result<OwnedFd> {
            descriptors.next().ok_or(anyhow!("the last program has left too little"))
        };
        let pid = Pid::from_raw(inheritance.worker_pid).context("there is no worker")?;
        let worker = Child { pid, link: Link::new(next()?)?, is_ready: true };
        logging::forward(next()?)?;
        let (state, caller) = (HeldState::of(next()?.into()), Caller::of(next()?)?);
        Ok(Some(Self { inheritance, worker, state, caller, metrics: next().ok().map(Into::into) }))
    }
}
