//! Makes the map and the queues of a mirrored volume, before it takes anything from the pool.

use std::io;
use std::sync::Arc;

use swapmeet_protocol::{Record, VolumeId};
use swapmeet_queue::{DEPTH, Engine, QueueCore, to_bytes, to_usize};
use swapmeet_transport::Tag;
use swapmeet_volume::{
    ControlEnds, Platform, ServeOptions, SlabMap, StateFile, VolumeError, create_state_file, now,
};

use crate::engine::{BATCH_PAGES, MirrorEngine, QueueSpec};
use crate::map::Map;
use crate::repair::{RepairEngine, SCRUB_PAGES};

/// One tag for the scrub, and eight for rebuilding and resync.
pub(crate) const REPAIR_TAGS: Tag = 9;
/// The spare buffers of a front end's queue: one for each read that a late donor can have.
const SPARES: Tag = BATCH_PAGES;

/// The RAM that the buffers of a mirrored volume take, if it is served with `options`.
pub fn buffer_bytes(options: &ServeOptions) -> u64 {
    u64::from(options.queues) * u64::from(DEPTH + SPARES) * options.buffer_bytes as u64
        + u64::from(REPAIR_TAGS) * repair_buffer_bytes(options) as u64
}

/// The size of the repair queue's buffers: that of the front end's, but enough for the scrub.
fn repair_buffer_bytes(options: &ServeOptions) -> usize {
    options.buffer_bytes.max(to_usize(to_bytes(SCRUB_PAGES)))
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
        [Map::bytes_for(geometry), buffer_bytes(options)],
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
        let (spec, engine): (_, Box<dyn Engine>) = if number < options.queues {
            let (buffer_bytes, timeout) = (options.buffer_bytes, options.io_timeout);
            let spec = QueueSpec { number, tags: DEPTH, spares: SPARES, buffer_bytes, timeout };
            (spec, Box::new(MirrorEngine::new(map.clone(), spec)))
        } else {
            let buffer_bytes = repair_buffer_bytes(options);
            let spec =
                QueueSpec { number, tags: REPAIR_TAGS, spares: 0, buffer_bytes, timeout: None };
            (spec, Box::new(RepairEngine::new(map.clone(), spec, options.scrub_period, now)))
        };
        QueueCore::new(engine, map.max_donors(), (spec.tags + spec.spares, spec.buffer_bytes), now)
    };
    platform.make_queues(
        volume,
        (0..=options.queues).map(core).collect::<io::Result<_>>()?,
        options,
    )
}
