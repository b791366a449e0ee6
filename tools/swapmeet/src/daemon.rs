//! A volume that is being served: answers questions about it, and ends it when that is safe.

use std::future::pending;
use std::pin::Pin;
use std::{mem, process};

use swapmeet_host::{StopSignals, heap};
use swapmeet_protocol::Name;
use swapmeet_ublk_target::Device;
use swapmeet_volume::Volume;
use tokio::sync::mpsc;

use crate::run_dir::Claim;
use crate::socket::{Answer, Caller, Question, Report};
use crate::swap_area;

pub(crate) struct Daemon {
    pub(crate) name: Name,
    pub(crate) volume: Volume,
    pub(crate) device: Device,
    pub(crate) claim: Claim,
}

/// An attempt to stop. It goes on beside the daemon's other work, since swapoff can take long.
#[derive(Default)]
struct Detaching {
    vacating: Option<Pin<Box<dyn Future<Output = anyhow::Result<()>>>>>,
    is_forced: bool,
    callers: Vec<Caller>,
}

impl Daemon {
    /// Serves until the device is gone.
    pub(crate) async fn run(
        mut self,
        mut signals: StopSignals,
        mut questions: mpsc::Receiver<(Question, Caller)>,
    ) -> anyhow::Result<()> {
        let mut detaching = Detaching::default();
        let removed = loop {
            tokio::select! {
                () = signals.next() => detaching.begin(&self.device),
                Some((question, caller)) = questions.recv() => match question {
                    Question::Status => drop(tokio::spawn(caller.answer(self.report()))),
                    Question::Detach { force } => {
                        if force {
                            self.volume.abandon();
                            detaching.is_forced = true;
                        }
                        detaching.callers.push(caller);
                        detaching.begin(&self.device);
                    }
                },
                vacated = detaching.vacated() => match vacated {
                    Err(error) if !detaching.is_forced => detaching.refuse(&self.name, &error),
                    _ => self.device.stop(),
                },
                removed = self.device.removed() => break removed,
            }
        };
        self.volume.release().await;
        drop(self.claim);
        for caller in detaching.callers {
            caller.answer(Answer::Detached).await;
        }
        Ok(removed?)
    }

    /// Removes a device that never came into use, and gives the slabs back.
    pub(crate) async fn dismantle(mut self) {
        self.volume.abandon();
        self.device.stop();
        let _ = self.device.removed().await;
        self.volume.release().await;
    }

    fn report(&self) -> Answer {
        Answer::Status(Box::new(Report {
            name: self.name.clone(),
            kind: "swap".to_owned(),
            device: self.device.path().to_owned(),
            worker_pid: process::id(),
            queue_allocations: heap::watched_allocations(),
            status: self.volume.status(),
        }))
    }
}

impl Detaching {
    fn begin(&mut self, device: &Device) {
        if self.vacating.is_some() {
            log::info!("still turning swap off. `swapmeet detach --force` gives up the pages");
            return;
        }
        let path = device.path().to_owned();
        log::info!("detaching {}", path.display());
        self.vacating = Some(Box::pin(swap_area::vacate(path)));
    }

    async fn vacated(&mut self) -> anyhow::Result<()> {
        let Some(vacating) = &mut self.vacating else { return pending().await };
        let vacated = vacating.await;
        self.vacating = None;
        vacated
    }

    fn refuse(&mut self, name: &Name, error: &anyhow::Error) {
        let reason = format!("{name} is still being served: {error:#}");
        log::warn!("{reason}");
        for caller in mem::take(&mut self.callers) {
            tokio::spawn(caller.answer(Answer::Refused(reason.clone())));
        }
    }
}
