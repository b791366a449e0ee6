//! A volume that is being served: answers questions about it, and ends it when that is safe.

use std::future::pending;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{mem, process};

use anyhow::{anyhow, bail};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use swapmeet_host::{StopSignals, allocations, heap};
use swapmeet_protocol::{Kind, Name};
use swapmeet_volume::{Queue, State, Volume, VolumeError};
use tokio::time::sleep;

use crate::front::{Front, Site};
use crate::growth::Growth;
use crate::output;
use crate::run_dir::{Claim, RunDir};
use crate::served::Served;
use crate::socket::{self, Answer, Caller, Question, Questions, Report};
use crate::swap_area::{self, Partition};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const SETTLE_POLL: Duration = Duration::from_millis(10);
const EXPLAIN_AFTER: Duration = Duration::from_millis(500);

pub(crate) struct Daemon {
    inbox: Inbox,
    volume: Served,
    /// Where the front end is.
    device: String,
    /// The commands that wait for the end.
    detachers: Vec<Caller>,
    is_forced: bool,
}

/// A name on this host, and the signals and questions that come for it.
pub(crate) struct Inbox {
    name: Name,
    signals: StopSignals,
    questions: Questions,
    _claim: Claim,
}

/// Who wants the volume to end.
#[derive(PartialEq, Eq)]
enum Stop {
    Signal,
    Detach,
}

impl Inbox {
    pub(crate) fn open(run_dir: &RunDir, name: &Name) -> anyhow::Result<Self> {
        let signals = StopSignals::catch()?;
        let (claim, listener) = run_dir.claim(name)?;
        let questions = socket::questions(listener)?;
        Ok(Self { name: name.clone(), signals, questions, _claim: claim })
    }

    /// For the part of a start that leaves nothing behind if it is cut short.
    pub(crate) async fn unless_stopped<T>(
        &mut self,
        work: impl Future<Output = Result<T, VolumeError>>,
    ) -> anyhow::Result<T> {
        tokio::select! {
            outcome = work => Ok(outcome?),
            () = self.signals.next() => bail!("interrupted before {} was served", self.name),
        }
    }
}

impl Daemon {
    /// Serves `volume` at `site` until it is detached, as swap if there is a `priority`.
    pub(crate) async fn run(
        inbox: Inbox,
        (volume, queues): (Served, Vec<Queue>),
        site: Site,
        priority: Option<u16>,
    ) -> anyhow::Result<()> {
        let mut daemon = Self::new(inbox, volume);
        let served = match daemon.volume.firm().is_some_and(Volume::is_ending) {
            true => Ok(()),
            false => match Front::start(site, &daemon.inbox.name, &daemon.volume, queues).await {
                Ok(front) => daemon.serve(front, priority).await,
                // Its pages are wanted by a device that is waiting.
                Err(error) if daemon.volume.has_opened() => return Err(error),
                Err(error) => Err(error),
            },
        };
        served.and(daemon.finish().await)
    }

    /// Ends a volume by force whose daemon has died, and its device at `site` if it has one.
    pub(crate) async fn end_by_force(
        inbox: Inbox,
        (volume, queues): (Served, Vec<Queue>),
        site: Option<Site>,
    ) -> anyhow::Result<()> {
        let daemon = Self { is_forced: true, ..Self::new(inbox, volume) };
        daemon.volume.abandon();
        if let Some(site) = site {
            let mut front = Front::start(site, &daemon.inbox.name, &daemon.volume, queues).await?;
            let _ = front.vacate().await;
            front.stop();
            front.removed().await?;
        }
        daemon.finish().await
    }

    fn new(inbox: Inbox, volume: Served) -> Self {
        Self { inbox, volume, device: String::new(), detachers: Vec::new(), is_forced: false }
    }

    async fn finish(mut self) -> anyhow::Result<()> {
        let ended = self.end().await;
        drop(self.inbox);
        for caller in self.detachers {
            let refusal = ended.as_ref().err().map(|error| Answer::Refused(error.to_string()));
            caller.answer(refusal.unwrap_or(Answer::Detached)).await;
        }
        ended
    }

    /// Returns when the front end is gone.
    async fn serve(&mut self, mut front: Front, priority: Option<u16>) -> anyhow::Result<()> {
        self.device = front.location();
        let is_open = front.is_recovered() && self.volume.has_opened();
        if let Err(error) = self.open(priority.filter(|_| !is_open)).await {
            self.volume.abandon();
            front.stop();
            return front.removed().await.and(Err(error));
        }
        let device = PathBuf::from(&self.device);
        let elastic =
            self.volume.firm().filter(|volume| volume.areas().ranges().len() > 1).zip(priority);
        let mut growth =
            elastic.map(|(it, priority)| Growth::new(&device, priority, it.areas(), it.extent()));
        let mut growing = growth.as_mut().map(|growth| growth.run().boxed_local());
        let mut vacating: Option<LocalBoxFuture<'_, _>> = None;
        let mut is_stopping = false;
        loop {
            tokio::select! {
                _ = when_ready(&mut growing), if vacating.is_none() && !is_stopping => {}
                stop = self.hear() => {
                    if vacating.is_some() {
                        log::info!("still detaching. `swapmeet detach --force` gives up the pages");
                    }
                    vacating.get_or_insert_with(|| self.vacate(&front, &stop));
                }
                vacated = when_ready(&mut vacating) => match vacated {
                    Err(error) if !self.is_forced => self.refuse(&error),
                    _ => {
                        is_stopping = true;
                        front.stop();
                    }
                },
                removed = front.removed() => return removed,
            }
        }
    }

    async fn open(&mut self, priority: Option<u16>) -> anyhow::Result<()> {
        if let Some(priority) = priority {
            let areas = self.volume.firm().map(Volume::areas).filter(|it| it.ranges().len() > 1);
            let first = areas.map(|areas| Partition::of(&areas, 0));
            let mut turning_on =
                Box::pin(swap_area::turn_on(self.device.clone().into(), first, priority));
            tokio::select! {
                turned_on = &mut turning_on => turned_on?,
                _ = self.hear() => {
                    // The donors may have vanished, and swap must not come on afterwards.
                    self.volume.abandon();
                    let _ = turning_on.await;
                    let _ = swap_area::vacate(self.device.clone().into()).await;
                    bail!("interrupted before swap was on");
                }
            }
        }
        if self.volume.firm().is_some_and(|volume| !volume.has_opened()) {
            self.settle().await?;
        }
        self.volume.firm().into_iter().for_each(Volume::note_opened);
        heap::reserve();
        log::info!("serving {} as {}", self.inbox.name, self.device);
        // The parent passes it on, if it lives.
        let _ = output::print(&self.device);
        Ok(())
    }

    /// After a crash of the last writer's host, waits until the copies agree on every page.
    async fn settle(&mut self) -> anyhow::Result<()> {
        let size_bytes = self.volume.status().size_bytes;
        let (progress, start) = (output::progress("comparing copies", size_bytes), Instant::now());
        let mut has_explained = false;
        while let Some(volume) =
            self.volume.firm().filter(|it| it.unswept_bytes() > 0 && !it.is_abandoned())
        {
            if start.elapsed() > EXPLAIN_AFTER {
                progress.set_position(size_bytes.saturating_sub(volume.unswept_bytes()));
                if !mem::replace(&mut has_explained, true) {
                    log::info!("bringing the copies of {} into agreement", self.inbox.name);
                }
            }
            tokio::select! {
                () = sleep(SETTLE_POLL) => {}
                _ = self.hear() => bail!("interrupted before {} was served", self.inbox.name),
            }
        }
        progress.finish_and_clear();
        match self.volume.status().reason {
            Some(reason) if self.volume.firm().is_some_and(Volume::is_abandoned) => bail!(reason),
            _ => Ok(()),
        }
    }

    fn vacate(&self, front: &Front, stop: &Stop) -> LocalBoxFuture<'static, anyhow::Result<()>> {
        log::info!("detaching {}", self.device);
        let status = self.volume.status();
        let verdict = if self.volume.kind() == Kind::Named && status.state == State::Waiting {
            let reason = status.reason.unwrap_or_default();
            Err(anyhow!("its checksums cannot be saved while it waits: {reason}"))
        } else if matches!(front, Front::Nbd(_)) && (self.is_forced || *stop == Stop::Signal) {
            Ok(())
        } else {
            return front.vacate();
        };
        async { verdict }.boxed_local()
    }

    fn refuse(&mut self, error: &anyhow::Error) {
        let reason = format!("{} is still being served: {error:#}", self.inbox.name);
        log::warn!("{reason}");
        for caller in mem::take(&mut self.detachers) {
            tokio::spawn(caller.answer(Answer::Refused(reason.clone())));
        }
    }

    /// Only this process has a named volume's checksums, so it stays until a donor has them too.
    async fn end(&mut self) -> anyhow::Result<()> {
        let mut last_complaint = String::new();
        while let Err(error) = self.volume.end().await {
            if self.is_forced {
                bail!(
                    "{} is no longer served, but stays attached until this is run again: {error}",
                    self.inbox.name
                );
            } else if mem::replace(&mut last_complaint, error.to_string()) != last_complaint {
                log::warn!("still detaching: {error}");
            }
            tokio::select! {
                () = sleep(RETRY_INTERVAL) => {}
                _ = self.hear() => {}
            }
        }
        Ok(())
    }

    /// Answers questions until somebody wants the volume to end. It may be cancelled.
    async fn hear(&mut self) -> Stop {
        loop {
            let (question, caller) = tokio::select! {
                () = self.inbox.signals.next() => return Stop::Signal,
                Some(asked) = self.inbox.questions.recv() => asked,
            };
            let Question::Detach { force } = question else {
                tokio::spawn(caller.answer(self.report()));
                continue;
            };
            if force {
                self.volume.abandon();
                self.is_forced = true;
            }
            self.detachers.push(caller);
            return Stop::Detach;
        }
    }

    fn report(&self) -> Answer {
        Answer::Status(Box::new(Report {
            name: self.inbox.name.clone(),
            kind: self.volume.kind(),
            device: self.device.clone(),
            worker_pid: process::id(),
            queue_allocations: allocations::watched_allocations(),
            status: self.volume.status(),
        }))
    }
}

/// Waits for the work in `slot`, if there is any, and empties it.
async fn when_ready<T>(slot: &mut Option<LocalBoxFuture<'_, T>>) -> T {
    let Some(work) = slot else { return pending().await };
    let outcome = work.await;
    *slot = None;
    outcome
}
