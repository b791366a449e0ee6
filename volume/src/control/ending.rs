//! Gives a volume up: swap for good, and a named volume to its next writer.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use swapmeet_protocol::{DonorError, Identity, Kind, Refusal, Request};
use tokio::time::sleep;

use super::Volume;
use crate::controller::{DetachPhase, RecordBlocker};
use crate::error::VolumeError;

/// Long enough to learn that a silent donor has been forgotten.
const PATIENCE: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

impl Volume {
    /// Whether this worker or an earlier one has called [`Self::end`]. If so, only that is left.
    pub fn is_ending(&self) -> bool {
        self.shared.controller.borrow().ending() != DetachPhase::NotBegun
    }

    /// Ends a volume whose queues have ended: gives swap's slabs back, or leaves a named volume for
    /// its next writer. After an error, it may be called again.
    pub async fn end(&mut self) -> Result<(), VolumeError> {
        if let Some((stop, stopped)) = self.repair.take() {
            drop(stop);
            self.shared.wake_queues();
            let _ = stopped.await;
        }
        self.shared.controller.borrow_mut().begin_ending();
        self.shared.event_fd.notify();
        if self.kind() == Kind::Named {
            self.hand_back().await?;
        }
        self.tasks.shutdown().await;
        if self.kind() == Kind::Swap {
            self.release().await;
        }
        self.options.remove_state();
        Ok(())
    }

    /// Waits while the controller does it.
    async fn hand_back(&self) -> Result<(), VolumeError> {
        let mut deadline = Instant::now() + PATIENCE;
        while !self.shared.controller.borrow().has_ended(Instant::now()) {
            let awaited = self.shared.controller.borrow().awaited(Instant::now());
            if awaited.is_empty() {
                deadline = Instant::now() + PATIENCE;
            } else if Instant::now() >= deadline {
                let awaited = Vec::from_iter(awaited.iter().map(Identity::to_string)).join(", ");
                let name = self.shared.controller.borrow().record().name.clone();
                return Err(VolumeError::NeedsDonors(name, awaited));
            }
            sleep(POLL_INTERVAL).await;
        }
        if self.shared.controller.borrow().record_blocker(Instant::now())
            == Some(RecordBlocker::Orphaned)
        {
            match self.map.slabs().all(|slab| slab.copies().current.is_empty()) {
                true => log::warn!(
                    "no donor has any of the volume. Use `swapmeet create` to make it again"
                ),
                false => log::warn!(
                    "no witness is left, so the next `swapmeet attach` needs --accept-loss"
                ),
            }
        }
        Ok(())
    }

    async fn release(&self) {
        let release = async |(identity, is_listed)| {
            let told = async {
                self.shared.access.reopen(&identity).await?.tell(Request::Release(self.id())).await
            };
            match told.await {
                Ok(()) | Err(DonorError::Refused(Refusal::NoSuchVolume)) => {}
                Err(error) if is_listed => log::warn!(
                    "donor {identity} keeps this volume's slabs for their lease: {error}"
                ),
                Err(_) => {}
            }
        };
        let donors = Vec::from_iter(
            self.shared
                .controller
                .borrow()
                .donors()
                .map(|(_, it, is_listed)| (it.clone(), is_listed)),
        );
        join_all(donors.into_iter().map(release)).await;
    }
}
