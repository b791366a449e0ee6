//! A worker's input from this host: stop signals, and the questions that commands send to its
//! socket. The inbox also holds the volume's name in the run directory, and makes the name's lock
//! file and socket again if they are removed.

use std::time::Duration;
use std::{fs, mem};

use anyhow::bail;
use swapmeet_host::StopSignals;
use swapmeet_protocol::Name;
use swapmeet_volume::VolumeError;
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior, interval};

use crate::run_dir::{Claim, RunDir};
use crate::socket::{self, Caller, Question, Questions};

/// How often a worker checks that its files are still in the run directory.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A worker's lock on its volume's name, and the signals and commands that reach the worker.
pub struct Inbox {
    pub(crate) name: Name,
    run_dir: RunDir,
    signals: StopSignals,
    questions: Questions,
    claim: Option<Claim>,
    checks: Interval,
    has_warned: bool,
}

impl Inbox {
    /// Locks `name` in the run directory, and listens on its socket.
    pub(crate) fn open(run_dir: &RunDir, name: &Name) -> anyhow::Result<Self> {
        let mut inbox = Self::unclaimed(run_dir, name)?;
        inbox.claim()?;
        Ok(inbox)
    }

    /// An inbox that has not locked `name` yet, for a worker that must take over even though the
    /// run directory cannot be used. [`Self::next`] keeps trying to lock the name.
    pub(crate) fn unclaimed(run_dir: &RunDir, name: &Name) -> anyhow::Result<Self> {
        let mut checks = interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            name: name.clone(),
            run_dir: run_dir.clone(),
            signals: StopSignals::catch()?,
            questions: mpsc::channel(1).1,
            claim: None,
            checks,
            has_warned: false,
        })
    }

    /// Runs `work`, but cancels it and fails if a stop signal comes first. Use this only for steps
    /// of startup that leave nothing behind when they are cancelled.
    pub async fn unless_stopped<T>(
        &mut self,
        work: impl Future<Output = Result<T, VolumeError>>,
    ) -> anyhow::Result<T> {
        tokio::select! {
            outcome = work => Ok(outcome?),
            () = self.signals.next() => bail!("interrupted before {} was served", self.name),
        }
    }

    /// Waits for the next question, or returns `None` for a stop signal. Meanwhile it restores any
    /// files that are removed from the run directory. It is safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<(Question, Caller)> {
        loop {
            tokio::select! {
                () = self.signals.next() => return None,
                Some(asked) = self.questions.recv() => return Some(asked),
                _ = self.checks.tick() => self.restore_files(),
            }
        }
    }

    /// Waits for the next question. Unlike [`Self::next`], this takes no signals and restores no
    /// files, because it is for a volume that is ending, and so removes its own state file.
    pub(crate) async fn next_question(&mut self) -> Option<(Question, Caller)> {
        self.questions.recv().await
    }

    /// Releases the name of a volume that has ended. Removes any placeholder for its state file,
    /// and any NBD socket that a dead worker has left.
    pub(crate) fn close(self) {
        if !self.claim.as_ref().is_some_and(Claim::is_valid) {
            return;
        }
        self.run_dir.remove_export(&self.name);
        if self.run_dir.has_placeholder(&self.name) {
            let _ = fs::remove_file(self.run_dir.state_file(&self.name));
        }
    }

    /// Locks the name and makes its socket, unless both are still in place.
    fn claim(&mut self) -> anyhow::Result<()> {
        let listener = match self.claim.as_ref().filter(|claim| claim.is_valid()) {
            Some(claim) if claim.has_socket() => return Ok(()),
            Some(_) => self.run_dir.listen(&self.name)?,
            None => {
                let (claim, listener) = self.run_dir.claim(&self.name)?;
                self.claim = Some(claim);
                listener
            }
        };
        self.questions = socket::questions(listener)?;
        Ok(())
    }

    /// Makes the lock file and the socket again if they have been removed from the run directory. A
    /// removed state file gets only an empty placeholder, because it is in use and a copy would go
    /// stale. The parent restores the real file after this worker has died.
    fn restore_files(&mut self) {
        let claimed = self.claim();
        let had_warned = mem::replace(&mut self.has_warned, claimed.is_err());
        let name = &self.name;
        match claimed {
            Err(error) if !had_warned => log::warn!(
                "commands cannot reach {name}, since its files in the run directory are gone: {error:#}"
            ),
            Ok(()) if self.run_dir.add_placeholder(name) => log::warn!(
                "{:?} has been removed, so {name} cannot recover if its parent dies too. Detach it \
                 and serve it again",
                self.run_dir.state_file(name)
            ),
            _ => {}
        }
    }
}
