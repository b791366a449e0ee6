//! Ends a mirrored volume: frees swap or scratch, and leaves a named volume for its next writer.

use std::time::Duration;

use swapmeet_protocol::{Identity, Kind};
use swapmeet_volume::{RecordBlocker, Volume, VolumeError, now};
use tokio::time::sleep;

use super::MirrorVolume;

/// How long a detach waits for a silent donor. That is long enough to learn that the donor has been
/// declared dead with `swapmeet forget`.
const SILENT_DONOR_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

impl MirrorVolume {
    pub(super) async fn detach(&mut self) -> Result<(), VolumeError> {
        self.driver.stop_background().await;
        let was_abandoned = self.is_abandoned();
        self.driver.controller().borrow_mut().begin_detach();
        self.driver.controller().poll_soon();
        if self.kind() == Kind::Named {
            self.wait_for_last_record().await?;
            self.warn_if_orphaned();
            if self.controller().records().is_superseded() && !was_abandoned {
                log::warn!(
                    "another command has claimed the volume, so its checksums are not saved. No \
                     write is lost. Unless it is attached elsewhere, the pool detaches it in 20 s"
                );
            }
        }
        self.driver.shut_down().await;
        if self.kind().ends_with_host() {
            let holders = self.controller().donors().holders();
            self.driver.release_all(holders).await;
        }
        self.options.remove_state();
        Ok(())
    }

    /// Waits while the controller saves the checksums and stores the last record.
    async fn wait_for_last_record(&self) -> Result<(), VolumeError> {
        let mut deadline = now() + SILENT_DONOR_TIMEOUT;
        while let Some(awaited) = self.awaited_donors() {
            if awaited.is_empty() {
                deadline = now() + SILENT_DONOR_TIMEOUT;
            } else if now() >= deadline {
                let awaited = Vec::from_iter(awaited.iter().map(Identity::to_string)).join(", ");
                return Err(VolumeError::NeedsDonors(
                    self.controller().record().name.clone(),
                    awaited,
                ));
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// The silent donors that hold up the detach. `None` once it is done.
    fn awaited_donors(&self) -> Option<Vec<Identity>> {
        let (controller, now) = (self.controller(), now());
        let (detach, donors, records) =
            (controller.detach(), controller.donors(), controller.records());
        (!detach.is_done(donors, records, now)).then(|| detach.awaited(donors, records, now))
    }

    fn warn_if_orphaned(&self) {
        if self.controller().record_blocker(now()) != Some(RecordBlocker::Orphaned) {
            return;
        }
        if self.map().slabs().all(|slab| slab.copies().current.is_empty()) {
            log::warn!("no donor has any of the volume. Use `swapmeet create` to make it again");
        } else {
            log::warn!(
                "no acting donor is left, so the next `swapmeet attach` needs --accept-loss"
            );
        }
    }
}
