//! Places the first groups of a packed volume, and makes its state file and its queues.

use std::io;
use std::sync::Arc;

use swapmeet_protocol::limits::{MAX_COPIES, VOLUME_BYTES};
use swapmeet_protocol::{DonorInfo, GroupShape, Layout, Record, VolumeId};
use swapmeet_queue::{DEPTH, DonorIndex, QueueCore, to_bytes};
use swapmeet_volume::{
    ControlEnds, FirstSlabs, Location, NewVolume, Platform, ServeOptions, SlabMap, StateFile,
    VolumeError, create_state_file, now,
};

use crate::background::BackgroundEngine;
use crate::codec::Codec;
use crate::controller::{Candidate, Placer};
use crate::engine::PackedEngine;
use crate::log::Group;
use crate::spec::PackedSpec;
use crate::state::State;
use crate::store::Store;

/// The most RAM that the buffers of a packed volume take, if it is served with `options`.
pub fn buffer_bytes(options: &ServeOptions) -> u64 {
    let bytes = *VOLUME_BYTES.start();
    let widest = PackedSpec::new(bytes, bytes, MAX_COPIES, Codec::Zstd);
    widest.map_or(0, |spec| buffer_bytes_for(&spec, options))
}

/// The RAM that a worker takes for the buffers of this volume, outside the state file.
pub(super) fn buffer_bytes_for(spec: &PackedSpec, options: &ServeOptions) -> u64 {
    let each = u64::from(DEPTH) * options.buffer_bytes as u64 + PackedEngine::own_bytes(spec);
    u64::from(options.queues) * each
        + (u64::from(BackgroundEngine::tags(spec)) + 1) * spec.strip_bytes as u64
}

/// The RAM that a worker takes for the log's counts: two bytes for each strip, and the groups'
/// rows. This counts a full volume with the widest stripes.
pub(super) fn log_bytes(spec: &PackedSpec) -> u64 {
    2 * spec.max_strips() + Group::ROW_BYTES * spec.max_strips() / spec.max_data_strips() as u64
}

/// Chooses groups among `donors` that back `--size`, with all their parity.
pub(super) fn first_groups(
    spec: &PackedSpec,
    new: &NewVolume,
    donors: &[&DonorInfo],
) -> Result<FirstSlabs, VolumeError> {
    let candidate = |(key, donor): (usize, &&DonorInfo)| {
        Candidate::new(key, donor, false, spec, (new.kind, &new.zone))
    };
    let (strips, copies) = (spec.base_strips(), spec.copies);
    let placer =
        Placer::new(*spec, donors.iter().enumerate().filter_map(candidate).collect(), strips);
    match placer.donor_count() {
        0 => return Err(VolumeError::OwnZone(new.zone.clone())),
        donors if donors < copies.into() => {
            return Err(VolumeError::TooFewDonors { copies, donors });
        }
        _ => {}
    }
    let plan = placer.plan(strips, spec.parity(), |_| true);
    let (planned, base_bytes) =
        (plan.iter().map(|it| it.strips(spec)).sum::<u64>(), to_bytes(spec.base_pages));
    if planned < strips {
        let room_bytes = to_bytes(spec.base_pages * planned / strips) >> 20 << 20;
        return Err(VolumeError::PoolTooSmall { room_bytes, size_bytes: base_bytes, copies });
    }
    let mut groups = Vec::from_iter(plan.iter().map(|it| it.shape));
    groups.resize(spec.max_groups(), GroupShape::default());
    Ok(FirstSlabs {
        size_bytes: to_bytes(spec.pages),
        base_bytes,
        slab_count: groups.len(),
        layout: Layout::Packed { copies, groups },
        shares_zones: plan.iter().any(|it| it.shares_zones),
        slabs: (plan.iter().enumerate())
            .map(|(number, group)| (group.shape.slab_bytes, group.columns(number)))
            .collect(),
    })
}

/// The key for a new volume.
pub(super) fn random_key() -> io::Result<[u8; 32]> {
    let mut key = [0; 32];
    getrandom::fill(&mut key).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(key)
}

/// A store in a new state file, with `key`, the groups of `record`, and nothing written.
pub(super) fn new_store(
    record: &Record,
    spec: PackedSpec,
    key: [u8; 32],
    options: &ServeOptions,
) -> Result<Arc<Store>, VolumeError> {
    let bad_record = || VolumeError::BadRecord(record.name.clone());
    let Layout::Packed { groups, .. } = &record.layout else { return Err(bad_record()) };
    let words = State::word_count(&spec, options.queues);
    let state_bytes = 8 * words as u64 + log_bytes(&spec);
    let file = create_state_file(
        options,
        record,
        [state_bytes, buffer_bytes_for(&spec, options)],
        |path, max_donors| StateFile::create_with_words(path, words, max_donors),
    )?;
    State::create(&file, spec, options.queues, key);
    let store = Store::new(file, options.queues).ok_or_else(bad_record)?;
    for (number, (&shape, members)) in groups.iter().zip(&record.slabs).enumerate() {
        let slabs = Vec::from_iter(
            members
                .iter()
                .map(|it| Location { donor: DonorIndex(it.donor.into()), region: it.region }),
        );
        if !slabs.is_empty() {
            let group = Group::new(shape, &slabs, spec.strip_bytes);
            store.with_log(|log| log.add_group(number, group));
        }
    }
    Ok(Arc::new(store))
}

/// Makes the front end's queues, followed by the background queue.
pub(super) fn new_queues<P: Platform>(
    volume: VolumeId,
    store: &Arc<Store>,
    options: &ServeOptions,
    platform: &P,
) -> io::Result<(Vec<P::Queue>, ControlEnds)> {
    let cores = new_cores(store, options)?;
    let (queues, ends) = platform.make_queues(volume, cores, options)?;
    store.set_wakers(ends.handles.iter().map(|queue| queue.waker()).collect());
    Ok((queues, ends))
}

/// The queues of a new volume on the groups of `record`, with no controller, threads or
/// connections: the front end's, and then the background queue. The engine's benchmark drives them.
pub fn bare_queues(
    record: &Record,
    spec: PackedSpec,
    options: &ServeOptions,
) -> Result<Vec<QueueCore>, VolumeError> {
    Ok(new_cores(&new_store(record, spec, random_key()?, options)?, options)?)
}

fn new_cores(store: &Arc<Store>, options: &ServeOptions) -> io::Result<Vec<QueueCore>> {
    let (now, max_donors) = (now(), store.max_donors());
    let mut cores = Vec::new();
    for number in 0..options.queues {
        let engine = PackedEngine::new(
            store.clone(),
            number,
            options.buffer_bytes,
            options.io_timeout,
            now,
        )?;
        cores.push(QueueCore::new(
            Box::new(engine),
            max_donors,
            (DEPTH, options.buffer_bytes),
            now,
        )?);
    }
    let engine = BackgroundEngine::new(store.clone(), options.queues, options.scrub_period, now);
    let buffers = (BackgroundEngine::tags(&store.spec), store.spec.strip_bytes);
    cores.push(QueueCore::new(Box::new(engine), max_donors, buffers, now)?);
    Ok(cores)
}
