//! A name on this host, and the signals and questions that come for it.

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

/// How often a daemon looks whether its files are still in the run directory.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A worker's claim on its name, and the signals and commands that reach it.
pub struct Inbox {
    pub(crate) name: Name,
    run_dir: RunDir,
    signals: StopSignals,
    questions: Questions,
    claim: Option<Claim>,
    checks: Interval,
    has_complained: bool,
}

impl Inbox {
    pub(crate) fn open(run_dir: &RunDir, name: &Name) -> anyhow::Result<Self> {
        let mut inbox = Self::unclaimed(run_dir, name)?;
        inbox.claim()?;
        Ok(inbox)
    }

    /// For a worker that must take over though the run directory cannot be used. It takes the name
    /// as soon as it can.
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
            has_complained: false,
        })
    }

    /// For the part of a start that leaves nothing behind if it is cut short.
    pub async fn unless_stopped<T>(
        &mut self,
        work: impl Future<Output = Result<T, VolumeError>>,
    ) -> anyhow::Result<T> {
        tokio::select! {
            outcome = work => Ok(outcome?),
            () = self.signals.next() => bail!("interrupted before {} was served", self.name),
        }
    }

    /// The next question, or `None` for a signal. It may be cancelled.
    pub(crate) async fn next(&mut self) -> Option<(Question, Caller)> {
        loop {
            tokio::select! {
                () = self.signals.next() => return None,
                Some(asked) = self.questions.recv() => return Some(asked),
                _ = self.checks.tick() => self.restore_files(),
            }
        }
    }

    /// As [`Self::next`], for a volume that is ending, and so removes its own state file.
    pub(crate) async fn next_question(&mut self) -> Option<(Question, Caller)> {
        self.questions.recv().await
    }

    /// Gives up the name of a volume that has ended.
    pub(crate) fn close(self) {
        let has_name = self.claim.as_ref().is_some_and(Claim::is_valid);
        if has_name && self.run_dir.has_placeholder(&self.name) {
            let _ = fs::remove_file(self.run_dir.state_file(&self.name));
        }
    }

    /// Takes the name and makes its socket, unless it has both.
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

    /// Makes again what has been removed from the run directory. The state file is in use, so a
    /// copy of it would go stale: the parent restores that when this worker has died.
    fn restore_files(&mut self) {
        let claimed = self.claim();
        let had_complained = mem::replace(&mut self.has_complained, claimed.is_err());
        let name = &self.name;
        match claimed {
            Err(error) if !had_complained => log::warn!(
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
