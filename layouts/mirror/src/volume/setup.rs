//! Makes the map and the queues of a mirrored volume, before it takes anything from the pool.

use std::io;
use std::sync::Arc;

use swapmeet_protocol::{Record, VolumeId};
use swapmeet_queue::{BUFFER_BYTES, DEPTH, Engine, QueueCore};
use swapmeet_transport::Tag;
use swapmeet_volume::{
    ControlEnds, Platform, ServeOptions, SlabMap, StateFile, VolumeError, create_state_file, now,
};

use crate::engine::{MirrorEngine, QueueSpec};
use crate::map::Map;
use crate::repair::RepairEngine;

/// One tag for the scrub, and eight for rebuilding and resync.
pub(crate) const REPAIR_TAGS: Tag = 9;

/// The RAM that the buffers of a mirrored volume take, if its front end has `queues` queues.
pub fn buffer_bytes(queues: u16) -> u64 {
    (u64::from(queues) * u64::from(DEPTH) + u64::from(REPAIR_TAGS)) * BUFFER_BYTES as u64
}

/// A map for the volume of `record`, in a new state file, with no copies and nothing written.
pub(super) fn new_map(record: &Record, options: &ServeOptions) -> Result<Arc<Map>, VolumeError> {
    let mut map = Map::new(new_state_file(record, options)?, record.kind, options.queues + 1);
    map.keeps_write_intents = options.keeps_write_intents;
    Ok(Arc::new(map))
}

pub(crate) fn new_state_file(
    record: &Record,
    options: &ServeOptions,
) -> Result<StateFile, VolumeError> {
    let geometry =
        crate::layout::geometry_of(record).ok_or(VolumeError::BadRecord(record.name.clone()))?;
    create_state_file(
        options,
        record,
        [Map::bytes_for(geometry), buffer_bytes(options.queues)],
        |path, max_donors| StateFile::create(path, geometry, max_donors),
    )
}

/// Makes the front end's queues, followed by the repair queue.
pub(super) fn new_queues<P: Platform>(
    volume: VolumeId,
    map: &Arc<Map>,
    options: &ServeOptions,
    platform: &P,
) -> io::Result<(Vec<P::Queue>, ControlEnds)> {
    let now = now();
    let core = |number| {
        let spec = |tags, timeout| QueueSpec { number, tags, buffer_bytes: BUFFER_BYTES, timeout };
        let (tags, engine): (_, Box<dyn Engine>) = if number < options.queues {
            (DEPTH, Box::new(MirrorEngine::new(map.clone(), spec(DEPTH, options.io_timeout))))
        } else {
            let spec = spec(REPAIR_TAGS, None);
            (spec.tags, Box::new(RepairEngine::new(map.clone(), spec, options.scrub_period, now)))
        };
        QueueCore::new(engine, map.max_donors(), (tags, BUFFER_BYTES), now)
    };
    platform.make_queues(
        volume,
        (0..=options.queues).map(core).collect::<io::Result<_>>()?,
        options,
    )
}
