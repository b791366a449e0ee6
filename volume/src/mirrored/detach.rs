//! Gives a volume up: swap for good, and a named volume to its next writer.

use std::time::Duration;

use futures_util::future::join_all;
use swapmeet_protocol::{Identity, Kind};
use tokio::time::sleep;

use super::Volume;
use crate::clock::now;
use crate::controller::{DetachPhase, RecordBlocker};
use crate::error::VolumeError;

/// Long enough to learn that a silent donor has been forgotten.
const PATIENCE: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

impl Volume {
    /// Whether this worker or an earlier one has called [`Self::end`]. If so, only that is left.
    pub fn is_ending(&self) -> bool {
        self.controller().ending() != DetachPhase::NotBegun
    }

    /// Ends a volume whose queues have ended: gives swap's slabs back, or leaves a named volume for
    /// its next writer. After an error, it may be called again.
    pub async fn end(&mut self) -> Result<(), VolumeError> {
        self.driver.stop_background().await;
        self.driver.controller().borrow_mut().begin_ending();
        self.driver.controller().poll_soon();
        if self.kind() == Kind::Named {
            self.hand_back().await?;
        }
        self.driver.shut_down().await;
        if self.kind() == Kind::Swap {
            self.release().await;
        }
        self.options.remove_state();
        Ok(())
    }

    /// Waits while the controller does it.
    async fn hand_back(&self) -> Result<(), VolumeError> {
        let mut deadline = now() + PATIENCE;
        while !self.controller().has_ended(now()) {
            let awaited = self.controller().awaited(now());
            if awaited.is_empty() {
                deadline = now() + PATIENCE;
            } else if now() >= deadline {
                let awaited = Vec::from_iter(awaited.iter().map(Identity::to_string)).join(", ");
                let name = self.controller().record().name.clone();
                return Err(VolumeError::NeedsDonors(name, awaited));
            }
            sleep(POLL_INTERVAL).await;
        }
        if self.controller().record_blocker(now()) == Some(RecordBlocker::Orphaned) {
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
            if let Err(error) = self.driver.release(&identity).await
                && is_listed
            {
                log::warn!("donor {identity} keeps this volume's slabs for their lease: {error}");
            }
        };
        let donors = Vec::from_iter(
            self.controller().donors().map(|(_, it, is_listed)| (it.clone(), is_listed)),
        );
        join_all(donors.into_iter().map(release)).await;
    }
}
