//! Opens a named volume for one pass over its pages, as `export` and `import` make.
//!
//! Neither attaches the volume, so neither leaves anything to clear up if it is killed. An export
//! only holds the volume's locks. An import writes to slabs that the donors free unless they are
//! committed. No copy is added or dropped meanwhile. As any read does, an export corrects a page
//! that fails its checksum in one copy, and resyncs a page that has a write intent.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use swapmeet_protocol::{Bytes, DonorInfo, Identity, Record, Session};
use swapmeet_queue::{BUFFER_BYTES, DEPTH, DonorIndex, Queue, QueueCore, to_bytes};
use swapmeet_volume::{
    Access, Controller, Driver, Grants, Linux, Locked, Platform, RpcResult, ServeOptions, SlabMap,
    Task, VolumeError, now,
};

use crate::engine::{MirrorEngine, QueueSpec};
use crate::map::Map;
use crate::volume::new_state_file;

/// A detached volume that is being read. Dropping this unlocks it.
pub struct Exporting {
    locked: Locked,
    _driver: Driver<FixedDonors>,
}

/// A new volume that is being written. Dropping this frees it, unless it has been committed.
pub struct Importing {
    grants: Grants,
    map: Arc<Map>,
    _driver: Driver<FixedDonors>,
}

/// A controller that only keeps the queue connected to these donors, by their indices.
pub(crate) struct FixedDonors(pub(crate) Vec<Identity>);

impl Exporting {
    /// Returns the volume, and a queue that reads it. With `accepts_loss`, it goes on without
    /// donors that may know of later writes. Use it within a Tokio `LocalSet`.
    pub async fn open(
        mut locked: Locked,
        accepts_loss: bool,
        options: &ServeOptions,
    ) -> Result<(Self, Queue), VolumeError> {
        let map = Arc::new(Map::fixed(new_state_file(locked.record(), options)?));
        locked.open_for_reading(accepts_loss, &*map).await?;
        let unchecked = (0..map.geometry.pages()).filter(|&it| map.checksums.has_write_intent(it));
        if let pages @ 1.. = unchecked.count() as u64 {
            log::warn!(
                "{} has no checksums, as after a crash, and is exported as one copy has it",
                Bytes(to_bytes(pages))
            );
        }
        let (access, record) = (locked.access(), locked.record().clone());
        let (driver, queue, connected) =
            connect(access, &record, locked.sessions(), &map, options).await?;
        if map.slabs().any(|slab| map.is_stranded(&slab.copies())) {
            connected?;
        }
        Ok((Self { locked, _driver: driver }, queue))
    }

    /// The size of the volume.
    pub fn size_bytes(&self) -> u64 {
        self.locked.record().size_bytes
    }
}

impl Importing {
    /// Returns the volume, and a queue that writes it. Use it within a Tokio `LocalSet`.
    pub async fn open(
        mut grants: Grants,
        options: &ServeOptions,
    ) -> Result<(Self, Queue), VolumeError> {
        let map = Arc::new(Map::fixed(new_state_file(grants.record(), options)?));
        grants.claim();
        let (access, record) = (grants.access(), grants.record().clone());
        let (driver, queue, connected) =
            connect(access, &record, grants.sessions(), &map, options).await?;
        connected.map(|()| (Self { grants, map, _driver: driver }, queue))
    }

    /// Has the donors keep the volume. Every write must have succeeded.
    pub async fn commit(mut self) -> Result<(), VolumeError> {
        let stored_bytes = to_bytes(self.map.written_pages());
        self.grants.commit_written(stored_bytes, |id| self.map.save_checksums(id)).await
    }
}

/// Gives `map` the copies of `record`, and makes a queue for them. The last part of the result says
/// whether every donor that has a session could be connected to.
async fn connect(
    access: Access,
    record: &Record,
    sessions: Vec<Option<&mut Session>>,
    map: &Arc<Map>,
    options: &ServeOptions,
) -> Result<(Driver<FixedDonors>, Queue, Result<(), VolumeError>), VolumeError> {
    map.add_copies(record);
    let spec = QueueSpec {
        number: 0,
        tags: DEPTH,
        spares: 0,
        buffer_bytes: BUFFER_BYTES,
        timeout: options.io_timeout,
    };
    let engine = Box::new(MirrorEngine::new(map.clone(), spec));
    let core = QueueCore::new(engine, map.max_donors(), (DEPTH, BUFFER_BYTES), now())?;
    let (mut queues, ends) = Linux.make_queues(record.volume, vec![core], options)?;
    let mut driver = Driver::new(access, FixedDonors(record.donors.clone()), record, ends);
    let connected = driver.connect(sessions, &mut queues, &Linux).await;
    driver.start();
    Ok((driver, queues.remove(0), connected))
}

impl Controller for FixedDonors {
    fn poll(&mut self, _: Instant) -> (Vec<Task>, Duration) {
        let connect = |(donor, identity)| Task::Connect(DonorIndex(donor), identity);
        (self.0.drain(..).enumerate().map(connect).collect(), Duration::from_secs(3600))
    }

    fn surveyed(&mut self, _: Vec<DonorInfo>, _: Instant) {}

    fn answered(&mut self, _: DonorIndex, _: RpcResult, _: Instant) {}

    fn disconnected(&mut self, _: DonorIndex) {}

    /// Never reported, since this controller sends no request.
    fn stored_bytes(&self) -> u64 {
        0
    }

    fn keeps_session(&self, _: DonorIndex) -> bool {
        false
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        Vec::new()
    }
}
