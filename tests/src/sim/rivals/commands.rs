//! What simulated users run, as the command line would.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use swapmeet_protocol::{Host, Kind, Name, Record, VolumeId};
use swapmeet_volume::machines::Map;
use swapmeet_volume::{
    Access, ClaimOptions, Geometry, Pool, Spec, StateFile, Takeover, VolumeError,
};

use super::history::History;
use crate::sim::worker::QUEUES;

/// Of every volume that has had the name.
pub(super) type Histories = Rc<RefCell<BTreeMap<VolumeId, History>>>;

pub(super) type Outcome = Result<Option<Attached>, VolumeError>;

pub(super) struct Attached {
    pub(super) record: Record,
    pub(super) file: StateFile,
    pub(super) map: Arc<Map>,
    pub(super) is_takeover: bool,
}

pub(super) struct User {
    pub(super) access: Access,
    pub(super) host: Host,
    pub(super) geometry: Geometry,
    pub(super) histories: Histories,
}

impl User {
    pub(super) async fn create(self, volume: VolumeId) -> Outcome {
        let spec = Spec {
            volume,
            name: name(),
            geometry: self.geometry,
            base_bytes: self.geometry.bytes(),
            zone: self.host.name,
            lease: None,
            granted_bytes: 0.into(),
        };
        Pool::find(self.access).await?.create_if_missing(&spec).await.map(|()| None)
    }

    pub(super) async fn attach(self, takeover: Takeover) -> Outcome {
        let mut locked = Pool::find(self.access).await?.lock(&name()).await?;
        let is_takeover = locked.record().host.is_some();
        let file = StateFile::create(None, self.geometry, 12)?;
        let map = Arc::new(Map::new(file.clone(), Kind::Named, QUEUES + 1));
        locked.claim(self.host, ClaimOptions { takeover, accepts_loss: false }, &map).await?;
        let record = locked.record().clone();
        let mut histories = self.histories.borrow_mut();
        let history = histories.entry(record.volume).or_default();
        assert!(history.claim != record.sequence.claim, "G7: {} was claimed twice", history.claim);
        history.claim = history.claim.max(record.sequence.claim);
        Ok(Some(Attached { record, file, map, is_takeover }))
    }

    pub(super) async fn delete(self, force: bool) -> Outcome {
        let locked = Pool::find(self.access).await?.lock(&name()).await?;
        let volume = locked.record().volume;
        self.histories.borrow_mut().entry(volume).or_default().is_doomed = true;
        locked.delete(force).await?;
        self.histories.borrow_mut().entry(volume).or_default().is_deleted = true;
        Ok(None)
    }
}

fn name() -> Name {
    Name::lossy("db")
}
