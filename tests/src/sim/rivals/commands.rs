//! The commands that simulated users and donors run: create, attach, tend, set, delete and detach,
//! as the command line does them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use swapmeet_mirror::{MirrorVolume, empty_table};
use swapmeet_protocol::{Serial, VolumeId};
use swapmeet_volume::{
    Access, Change, ClaimOptions, Geometry, Pool, Takeover, Volume, VolumeError,
};

use super::MAX_BYTES;
use super::history::History;
use crate::sim::worker::{Machine, Worker, claim};

/// The history of every volume that has had the scenario's one name.
pub(super) type Histories = Rc<RefCell<BTreeMap<VolumeId, History>>>;

pub(super) type Outcome = Result<Done, VolumeError>;

/// What a command has achieved.
pub(super) enum Done {
    Attached { worker: Box<Worker>, claim: u64, is_takeover: bool },
    Tending(Box<Worker>),
    Changed,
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
        let least_bytes =
            self.histories.borrow().get(&locked.record().volume).map(|it| it.size_bytes);
        let on_claim = move |volume, Serial { claim, .. }| {
            let mut histories = self.histories.borrow_mut();
            let history = histories.entry(volume).or_default();
            assert!(history.claim != claim, "G7: {claim} was claimed twice");
            history.claim = history.claim.max(claim);
        };
        let worker = Box::new(self.machine.attach(locked, claim(takeover), on_claim).await?);
        assert!(
            worker.volume.shape().size_bytes >= least_bytes.unwrap_or(0),
            "G10: the volume has lost the size that it was set to"
        );
        let claim = worker.controller().record().generation.claim;
        Ok(Done::Attached { worker, claim, is_takeover })
    }

    /// Starts a tender's turn. One that `is_hasty` takes a live borrower for dead, as any may after
    /// a partition that is longer than a run.
    pub(super) async fn tend(self, is_hasty: bool) -> Outcome {
        let mut locked = self.machine.lock().await?;
        if !is_hasty {
            locked.check_is_unserved().await?;
        }
        let worker = self.machine.attach(locked, ClaimOptions::TENDER, |_, _| {}).await?;
        Ok(Done::Tending(worker.into()))
    }

    /// Adds `bytes` to the volume, up to `MAX_BYTES`, and gives it `copies`. A detached volume is
    /// left for a later tender to finish, as by a command that is interrupted there.
    pub(super) async fn set(self, bytes: u64, copies: Option<u8>) -> Outcome {
        let mut locked = self.machine.lock().await?;
        let size_bytes = MAX_BYTES.min(locked.record().size_bytes + bytes);
        let change = Change { size_bytes: Some(size_bytes), copies, name: None };
        if !locked.change(&change, empty_table, &AtomicU64::new(0)).await? {
            return Ok(Done::Other);
        }
        let mut histories = self.histories.borrow_mut();
        let history = histories.entry(locked.record().volume).or_default();
        history.size_bytes = history.size_bytes.max(size_bytes);
        Ok(Done::Changed)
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
