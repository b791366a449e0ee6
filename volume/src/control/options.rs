//! How a volume is to be served, and the memory and queues that this takes on its host.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use swapmeet_host::{EventFd, harden, memory};
use swapmeet_protocol::{Name, Record};
use swapmeet_queue::{BUFFER_BYTES, DEPTH, Engine, Halter, Queue, QueueCore};
use swapmeet_transport::Transport;

use super::repair;
use crate::controller::MirrorController;
use crate::engine::{MirrorEngine, QueueSpec};
use crate::error::VolumeError;
use crate::geometry::Geometry;
use crate::map::{Map, StateFile};
use crate::repair::RepairEngine;

/// The seats that a volume has beyond twice its first donors.
const SPARE_SEATS: usize = 48;

/// How to serve a volume.
#[derive(Clone, Debug)]
pub struct ServeOptions {
    /// How many threads will.
    pub queues: u16,
    /// How they reach the donors.
    pub transport: Transport,
    /// That of RDMA packets, unless it is the device's own.
    pub traffic_class: Option<u8>,
    /// This host's zone.
    pub zone: Name,
    /// How long I/O may wait for donors, if not for ever.
    pub io_timeout: Option<Duration>,
    /// How long it may take to read and check every copy once.
    pub scrub_period: Duration,
    /// Where to keep what a later worker needs in order to take over.
    pub state_file: Option<PathBuf>,
}

impl ServeOptions {
    /// The RAM that the queues' buffers take.
    pub fn buffer_bytes(&self) -> u64 {
        (u64::from(self.queues) * u64::from(DEPTH) + u64::from(repair::TAGS)) * BUFFER_BYTES as u64
    }

    /// A map for `record`'s volume, with no copies and nothing written.
    pub(super) fn new_map(&self, record: &Record) -> Result<Arc<Map>, VolumeError> {
        let geometry = Geometry::of(record).ok_or(VolumeError::BadRecord(record.name.clone()))?;
        harden::check_growth(Map::bytes_for(geometry))?;
        let needed_bytes = Map::bytes_for(geometry) + self.buffer_bytes();
        if memory::available_bytes().is_ok_and(|available| available < needed_bytes) {
            return Err(VolumeError::NoLocalMemory(needed_bytes));
        }
        let (path, seats) = (self.state_file.as_deref(), 2 * record.donors.len() + SPARE_SEATS);
        let file = StateFile::create(path, geometry, seats).inspect_err(|_| self.remove_state());
        let file = file.map_err(|error| {
            VolumeError::NoStateFile(path.unwrap_or(Path::new("")).into(), error)
        })?;
        Ok(Arc::new(Map::new(file, record.kind, self.queues + 1)))
    }

    /// Those of the front end, and then that of repair, with the bell that they ring for a controller.
    pub(super) fn new_queues(&self, map: &Arc<Map>) -> io::Result<(Vec<Queue>, EventFd)> {
        let halter = Halter::start(map.seats() * usize::from(self.queues + 1))?;
        let (wakeup, now) = (EventFd::new()?, Instant::now());
        let queue = |number| {
            let spec = QueueSpec {
                number,
                tags: DEPTH,
                buffer_bytes: BUFFER_BYTES,
                timeout: self.io_timeout,
            };
            let (tags, engine): (_, Box<dyn Engine>) = if number < self.queues {
                (DEPTH, Box::new(MirrorEngine::new(map.clone(), spec)))
            } else {
                let spec = QueueSpec { tags: repair::TAGS, timeout: None, ..spec };
                (spec.tags, Box::new(RepairEngine::new(map.clone(), spec, self.scrub_period, now)))
            };
            Queue::new(
                QueueCore::new(engine, map.seats(), (tags, BUFFER_BYTES), now)?,
                halter.clone(),
                wakeup.clone(),
            )
        };
        Ok(((0..=self.queues).map(queue).collect::<io::Result<_>>()?, wakeup))
    }

    pub(super) fn new_controller(&self, map: Arc<Map>, record: &Record) -> MirrorController {
        MirrorController::new(map, record, self.zone.clone(), self.queues, Instant::now())
    }

    pub(crate) fn remove_state(&self) {
        let _ = self.state_file.as_ref().map(fs::remove_file);
    }
}
