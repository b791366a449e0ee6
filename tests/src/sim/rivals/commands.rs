//! The commands that simulated users run: create, attach, delete and detach, as the command line
//! does them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use swapmeet_mirror::MirrorVolume;
use swapmeet_protocol::{Serial, VolumeId};
use swapmeet_volume::{Access, Geometry, Pool, Takeover, Volume, VolumeError};

use super::history::History;
use crate::sim::worker::{Machine, Worker};

/// The history of every volume that has had the scenario's one name.
pub(super) type Histories = Rc<RefCell<BTreeMap<VolumeId, History>>>;

pub(super) type Outcome = Result<Done, VolumeError>;

/// What a command has achieved.
pub(super) enum Done {
    Attached { worker: Box<Worker>, is_takeover: bool },
    Other,
}

/// The user of one host.
pub(super) struct User {
    pub(super) machine: Machine,
    pub(super) histories: Histories,
}

impl User {
    pub(super) async fn create(
        self,
        access: Access,
        volume: VolumeId,
        geometry: Geometry,
    ) -> Outcome {
        let spec = self.machine.spec(volume, geometry);
        Pool::find(access).await?.create_if_missing(&spec).await.map(|()| Done::Other)
    }

    pub(super) async fn attach(self, takeover: Takeover) -> Outcome {
        let locked = self.machine.lock().await?;
        let is_takeover = locked.record().host.is_some();
        let on_claim = move |volume, Serial { claim, .. }| {
            let mut histories = self.histories.borrow_mut();
            let history = histories.entry(volume).or_default();
            assert!(history.claim != claim, "G7: {claim} was claimed twice");
            history.claim = history.claim.max(claim);
        };
        let worker = Box::new(self.machine.attach(locked, takeover, on_claim).await?);
        Ok(Done::Attached { worker, is_takeover })
    }

    pub(super) async fn delete(self, force: bool) -> Outcome {
        let locked = self.machine.lock().await?;
        let volume = locked.record().volume;
        self.histories.borrow_mut().entry(volume).or_default().is_delete_started = true;
        locked.delete(force).await?;
        self.histories.borrow_mut().entry(volume).or_default().is_deleted = true;
        Ok(Done::Other)
    }
}

/// Detaches a volume whose front end has gone. Like the daemon, it tries until it succeeds.
pub(super) async fn detach(mut volume: MirrorVolume) {
    while volume.end().await.is_err() {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
