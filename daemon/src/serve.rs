//! The worker's serve loop: runs a volume's front end, answers commands, and ends the volume when
//! that is safe.
//!
//! ```text
//!                       a signal or `detach`
//! Opening ──▶ Serving ──────────────────────▶ Vacating ──▶ Stopping ──▶ Ending
//!                ▲                               │
//!                └─── still in use, not forced ──┘
//! ```
//!
//! - *Opening* (`open`): turn swap on if the volume is swap, and then announce the device.
//! - *Serving* (`serve`): answer status requests, resize swap that has a `--max`, recycle the areas
//!   of packed swap, grow the front end of a named volume that has grown, and pause for a reload.
//! - *Vacating* (`vacate`): turn swap off, and check that nothing else uses the volume.
//! - *Stopping*: wait for the front end to finish its I/O and go.
//! - *Ending* (`end`): free or detach the volume on its donors, and retry until that succeeds.
//!
//! A worker that takes over a volume which was already ending goes straight to *Ending*.
//! Invariants:
//!
//! - While swap may be on, the loop abandons the volume, which fails its I/O, only for `--force`.
//! - If the front end fails to start while an earlier worker's device may be waiting for the
//!   volume's pages, the volume is not ended. The next worker can then try again.
//! - `detach` is told of success only after the volume has ended and its name is free.

use std::future::pending;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;
use std::{mem, process};

use anyhow::{anyhow, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use swapmeet_host::{allocations, heap};
use swapmeet_protocol::{Kind, Name, RELEASE};
use swapmeet_volume::{Volume, VolumeError};
use tokio::time::{sleep, timeout};

use crate::front::{Front, FrontSetup};
use crate::growth::Growth;
use crate::inbox::Inbox;
use crate::layouts::Opened;
use crate::link::ToParent;
use crate::packed_swap;
use crate::parent_link::ParentLink;
use crate::socket::{Answer, Caller, Question, Report};
use crate::swap_area::{self, Partition};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long a reload or a detach waits for a new worker to reach its donors, before it is refused.
const CONNECTING_GRACE: Duration = Duration::from_secs(2);

/// The state of the serve loop.
pub(crate) struct Daemon {
    inbox: Inbox,
    /// `None` in a command that ends the volume of a dead daemon.
    parent: Option<ParentLink>,
    volume: Box<dyn Volume>,
    /// The block device's path, or the NBD export's URI.
    device: String,
    /// The `detach` commands that are waiting for the volume to end.
    detachers: Vec<Caller>,
    is_forced: bool,
}

/// The source of a request to stop serving.
#[derive(PartialEq, Eq)]
enum Stop {
    Signal,
    Detach,
}

impl Daemon {
    /// Starts the front end and serves `volume` until it is detached. With a `priority`, the device
    /// is also turned on as swap.
    pub(crate) async fn run(
        inbox: Inbox,
        parent: ParentLink,
        (volume, queues): Opened,
        setup: FrontSetup,
        priority: Option<u16>,
    ) -> anyhow::Result<()> {
        parent.tell(&ToParent::Adopting);
        if let Some((_, swap_slabs)) = priority.and(volume.growth()) {
            swap_slabs.expect_areas();
        }
        let mut daemon = Self { parent: Some(parent), ..Self::new(inbox, volume) };
        // An earlier worker may have died after it turned swap on and before it wrote that to the
        // state file, so any existing swap device counts as in use.
        let is_in_use = daemon.has_opened()
            || priority.is_some() && swapmeet_ublk_target::has_device(daemon.volume.id());
        let served = match daemon.volume.is_ending() {
            true => Ok(()),
            false => match Front::start(setup, &daemon.inbox.name, &*daemon.volume, queues).await {
                Ok(front) => daemon.serve(front, priority).await,
                // Do not end the volume: an earlier worker's device is waiting for its pages.
                Err(error) if is_in_use || daemon.has_opened() => return Err(error),
                Err(error) => Err(error),
            },
        };
        served.and(daemon.finish().await)
    }

    /// Ends a volume whose daemon has died, failing any I/O that waits. Pass `setup` if the volume
    /// still has a block device, so that the device is removed first.
    pub(crate) async fn end_by_force(
        inbox: Inbox,
        (volume, queues): Opened,
        setup: Option<FrontSetup>,
    ) -> anyhow::Result<()> {
        let daemon = Self { is_forced: true, ..Self::new(inbox, volume) };
        daemon.volume.abandon();
        if let Some(setup) = setup {
            let mut front =
                Front::start(setup, &daemon.inbox.name, &*daemon.volume, queues).await?;
            let _ = front.vacate().await;
            front.stop();
            front.removed().await?;
        }
        daemon.finish().await
    }

    fn new(inbox: Inbox, volume: Box<dyn Volume>) -> Self {
        Self {
            inbox,
            parent: None,
            volume,
            device: String::new(),
            detachers: Vec::new(),
            is_forced: false,
        }
    }

    /// Ends the volume, releases its name, and then answers the `detach` commands that are waiting.
    async fn finish(mut self) -> anyhow::Result<()> {
        let ended = self.end().await;
        if ended.is_ok() {
            self.inbox.close()
        } else {
            drop(self.inbox)
        }
        for caller in self.detachers {
            let refusal = ended.as_ref().err().map(|error| Answer::Refused(error.to_string()));
            caller.answer(refusal.unwrap_or(Answer::Detached)).await;
        }
        ended
    }

    /// Opens and serves the front end, and returns when it is gone.
    async fn serve(&mut self, mut front: Front, priority: Option<u16>) -> anyhow::Result<()> {
        self.device = front.location();
        let is_open = front.is_recovered() && self.has_opened();
        let stop = match self.open(priority.filter(|_| !is_open)).await {
            Ok(stop) => stop,
            Err(error) => {
                self.volume.abandon();
                front.stop();
                return front.removed().await.and(Err(error));
            }
        };
        let device = PathBuf::from(&self.device);
        let start_growing = |volume: &dyn Volume| {
            let ((areas, slabs), priority) = volume.growth().zip(priority)?;
            Some(Growth::new(&device, priority, areas, slabs).run().boxed_local())
        };
        let is_packed = self.volume.growth().is_some_and(|(areas, _)| areas.is_packed());
        let mut growing = start_growing(&*self.volume);
        let mut vacating = stop.map(|stop| self.vacate(&front, &stop));
        let (mut is_stopping, mut change) = (false, self.volume.next_change());
        let mut pauses = self.parent.as_mut().and_then(|parent| parent.pauses.take());
        // The volume may have grown while the front end was starting.
        if self.volume.kind() == Kind::Named {
            front.grow(self.volume.shape().size_bytes);
        }
        loop {
            tokio::select! {
                _ = when_ready(&mut growing), if vacating.is_none() && !is_stopping => {}
                () = &mut change => {
                    change = self.volume.next_change();
                    front.grow(self.volume.shape().size_bytes);
                    // This has the parent hold the new state file.
                    self.announce();
                }
                Some(pause) = async { pauses.as_mut()?.recv().await } => match pause {
                    Some(number) => self.pause(&front, number, vacating.is_some() || is_stopping).await,
                    None => front.resume(),
                },
                stop = self.wait_for_stop() => {
                    if vacating.is_some() {
                        log::info!("still detaching. `swapmeet detach --force` gives up the pages");
                    } else if self.volume.kind() == Kind::Named && !self.is_forced {
                        self.reaches_donors().await;
                    }
                    vacating.get_or_insert_with(|| self.vacate(&front, &stop));
                }
                vacated = when_ready(&mut vacating) => match vacated {
                    Err(error) if !self.is_forced => {
                        self.refuse(&error);
                        // The attempt may have turned some base areas off. Starting afresh, as a
                        // new worker does, turns them on again.
                        if is_packed {
                            growing = start_growing(&*self.volume);
                        }
                    }
                    _ => {
                        is_stopping = true;
                        front.stop();
                    }
                },
                removed = front.removed() => return removed,
            }
        }
    }

    /// Brings the front end into use, and announces where it is. Returns any request to stop that
    /// came too late to keep swap from being turned on. After an error, swap is off.
    async fn open(&mut self, priority: Option<u16>) -> anyhow::Result<Option<Stop>> {
        let mut stop = None;
        if let Some(priority) = priority {
            stop = self.turn_swap_on(priority).await?;
        }
        self.volume.note_opened();
        heap::reserve();
        log::info!("serving {} as {}", self.inbox.name, self.device);
        // In a reload the parent replaces its program next, and loses any line that is on its way.
        log::logger().flush();
        self.announce();
        Ok(stop)
    }

    /// Tells the parent that the volume is being served, and where. The parent prints that.
    fn announce(&self) {
        self.parent.iter().for_each(|it| it.tell(&ToParent::Serving(self.device.clone())));
    }

    /// True if the volume is not waiting for donors, or stops waiting within a moment.
    async fn reaches_donors(&self) -> bool {
        let connected = async {
            while self.volume.is_waiting() {
                sleep(POLL_INTERVAL).await;
            }
        };
        timeout(CONNECTING_GRACE, connected).await.is_ok()
    }

    /// Makes the pause with this `number` for a reload, or tells the parent why not.
    async fn pause(&self, front: &Front, number: u64, is_detaching: bool) {
        let Some(parent) = &self.parent else { return };
        let pause = async {
            ensure!(!is_detaching, "it is being detached");
            ensure!(!self.volume.is_abandoned(), "it is no longer this host's. Detach it");
            ensure!(
                self.reaches_donors().await,
                "it is waiting for donors, or is being changed. See `swapmeet status`, and try again"
            );
            Ok(parent.tell_paused(number, front.pause().await?.as_ref())?)
        };
        if let Err(error) = pause.await {
            front.resume();
            parent.tell(&ToParent::Busy { number, reason: format!("{error:#}") });
        }
    }

    /// Turns swap on through a helper process, and returns any request to stop that came meanwhile.
    ///
    /// The kernel may swap pages out before the helper has ended. So a request to stop fails the
    /// volume's I/O only while swap is seen to be off. Otherwise the caller handles it by
    /// `swapoff`.
    async fn turn_swap_on(&mut self, priority: u16) -> anyhow::Result<Option<Stop>> {
        let device = PathBuf::from(&self.device);
        let mut turning_on = match self.volume.growth() {
            Some((areas, slabs)) if areas.is_packed() => {
                packed_swap::turn_base_on(device.clone(), &areas, &*slabs, priority).boxed_local()
            }
            growth => {
                let first = growth.map(|(areas, _)| Partition::of(&areas, 0));
                swap_area::turn_on(device.clone(), first, priority).boxed_local()
            }
        };
        let mut stop = None;
        let turned_on = loop {
            tokio::select! {
                turned_on = &mut turning_on => break turned_on,
                request = self.wait_for_stop() => stop = Some(request),
                // If the donors have vanished, the helper would wait for ever for its I/O. Fail
                // that I/O, so that the request to stop can take effect.
                () = sleep(POLL_INTERVAL), if stop.is_some() => {
                    if self.volume.is_waiting() && !swap_area::may_be_on(&device) {
                        self.volume.abandon();
                    }
                }
            }
        };
        match turned_on {
            Err(error) if swap_area::may_be_on(&device) => log::warn!("swap is on, but: {error:#}"),
            Err(_) if stop.is_some() => bail!("interrupted before swap was on"),
            turned_on => turned_on?,
        }
        Ok(stop)
    }

    /// Starts to take the volume out of use. The future fails if the volume cannot be detached now.
    /// NBD clients prevent only an unforced `detach`: a signal or `--force` cuts them off.
    fn vacate(&self, front: &Front, stop: &Stop) -> LocalBoxFuture<'static, anyhow::Result<()>> {
        log::info!("detaching {}", self.device);
        let outcome = if self.volume.kind() == Kind::Named && self.volume.is_waiting() {
            let reason = self.volume.status().reason.unwrap_or_default();
            Err(anyhow!("its checksums cannot be saved while it waits: {reason}"))
        } else if matches!(front, Front::Nbd(_)) && (self.is_forced || *stop == Stop::Signal) {
            Ok(())
        } else {
            return front.vacate();
        };
        async { outcome }.boxed_local()
    }

    /// True if this worker or an earlier one has brought the front end into use, so that a device
    /// may be waiting for the volume. If the layout does not know, the kernel is asked for such a
    /// device.
    fn has_opened(&self) -> bool {
        self.volume
            .has_opened()
            .unwrap_or_else(|| swapmeet_ublk_target::has_device(self.volume.id()))
    }

    /// Tells the waiting `detach` commands that the volume is still being served, and why.
    fn refuse(&mut self, error: &anyhow::Error) {
        let reason = format!("{} is still being served: {error:#}", self.inbox.name);
        log::warn!("{reason}");
        for caller in mem::take(&mut self.detachers) {
            tokio::spawn(caller.answer(Answer::Refused(reason.clone())));
        }
    }

    /// Ends the volume, retrying until that succeeds, unless the detach is forced. Only this
    /// process has a named volume's checksums, so it must not exit before a donor has them too.
    async fn end(&mut self) -> anyhow::Result<()> {
        let mut last_error = String::new();
        while let Err(error) = self.try_to_end().await {
            if self.is_forced {
                bail!(
                    "{} is no longer served, but stays attached until this is run again: {error}",
                    self.inbox.name
                );
            } else if mem::replace(&mut last_error, error.to_string()) != last_error {
                log::warn!("still detaching: {error}");
            }
            tokio::select! {
                () = sleep(RETRY_INTERVAL) => {}
                _ = self.wait_for_stop() => {}
            }
        }
        Ok(())
    }

    /// Makes one attempt to end the volume, which can take long if donors are silent. Meanwhile
    /// `detach --force` must get answers to its status requests, or it would kill this worker.
    async fn try_to_end(&mut self) -> Result<(), VolumeError> {
        let mut status_callers = Vec::new();
        let ended = {
            let mut ending = pin!(self.volume.end());
            loop {
                tokio::select! {
                    ended = &mut ending => break ended,
                    Some((question, caller)) = self.inbox.next_question() => match question {
                        Question::Status if self.is_forced => {
                            let reason = format!("{} is being detached by force", self.inbox.name);
                            tokio::spawn(caller.answer(Answer::Refused(reason)));
                        }
                        Question::Status => status_callers.push(caller),
                        Question::Reload => {
                            let reason = format!("{} is being detached", self.inbox.name);
                            tokio::spawn(caller.answer(Answer::Refused(reason)));
                        }
                        Question::Detach { force } => {
                            self.is_forced |= force;
                            self.detachers.push(caller);
                        }
                    }
                }
            }
        };
        for caller in status_callers.into_iter().filter(|_| ended.is_err()) {
            tokio::spawn(caller.answer(self.report()));
        }
        ended
    }

    /// Answers status requests until a signal or a `detach` command asks the daemon to stop. A
    /// forced `detach` abandons the volume at once. This is safe to cancel.
    async fn wait_for_stop(&mut self) -> Stop {
        loop {
            let Some((question, caller)) = self.inbox.next().await else { return Stop::Signal };
            let Question::Detach { force } = question else {
                match (question, &self.parent) {
                    (Question::Reload, Some(parent)) => {
                        parent.pass_reload(caller, &self.inbox.name)
                    }
                    _ => drop(tokio::spawn(caller.answer(self.report()))),
                }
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
        let held = self.parent.as_ref().map(ParentLink::keys);
        let report = Report {
            version: Name::lossy(RELEASE),
            keys: held
                .iter()
                .flat_map(|it| it.keys.fingerprints())
                .map(|it| it.to_string())
                .collect(),
            is_key_file_broken: held.is_some_and(|it| it.is_file_broken),
            name: self.inbox.name.clone(),
            kind: self.volume.kind(),
            device: self.device.clone(),
            worker_pid: process::id(),
            queue_allocations: allocations::watched_allocations(),
            status: self.volume.status(),
        };
        Answer::Status(Box::new(report.into()))
    }
}

/// Waits for the future in `slot`, and then empties the slot. If it is empty, this waits for ever.
async fn when_ready<T>(slot: &mut Option<LocalBoxFuture<'_, T>>) -> T {
    let Some(work) = slot else { return pending().await };
    let outcome = work.await;
    *slot = None;
    outcome
}
