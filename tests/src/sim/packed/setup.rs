//! Draws a packed volume and its pool from the seed, and starts the volume.

use std::time::Duration;

use fastrand::Rng;
use swapmeet_packed::{Codec, PackedSpec};
use swapmeet_protocol::{Kind, Name, Request, VolumeId};
use swapmeet_volume::{NewVolume, VolumeError};

use super::losses::Losses;
use super::model::Model;
use super::worker::Worker;
use super::{Dimensions, Event, Simulation, Tally};
use crate::sim::Bug;
use crate::sim::tap::{STRIP_BYTES, Tap};
use crate::sim::worker::Machine;
use crate::sim::world::{Scale, World};

/// The size of a miniature volume's smallest slabs.
pub(super) const SLAB_BYTES: u64 = 4 * STRIP_BYTES as u64;
/// So much that one donor could hold any of the volumes several times over.
pub(super) const PLENTY_BYTES: u64 = 256 * SLAB_BYTES;

impl Simulation {
    pub(super) async fn new(mut rng: Rng, bug: Option<Bug>) -> Self {
        let copies = [1, 2, 2, 2, 2, 3, 3, 4][rng.usize(..8)];
        let pages = if rng.u8(..16) == 0 { rng.u64(128..320) } else { rng.u64(32..128) };
        let base_pages = if rng.u8(..3) == 0 { pages } else { rng.u64(pages / 8..pages) };
        let codec = [[Codec::None; 3], [Codec::Lz4; 3], [Codec::None, Codec::Lz4, Codec::Zstd]];
        let spec = PackedSpec::miniature(base_pages, pages, copies, codec.concat()[rng.usize(..9)]);
        let most_donors = if rng.u8(..5) == 0 { 12 } else { u16::from(copies) + 3 };
        let first_donors = rng.u16(copies.into()..=most_donors);

        // Two of the bugs are planted in the network, as the mirror's are.
        let network_bug = match bug {
            Some(Bug::EarlyStageRelease) => Some(Bug::EarlyAcknowledgement),
            Some(Bug::ReuseBeforeFence) => Some(Bug::NoFencing),
            _ => bug,
        };
        let mut world = World::new(rng, network_bug, first_donors + 1 + u16::from(copies), 1);
        let (rng, tap) = (&mut world.rng, Tap::default());
        let (zones, queues) = ([1, 2, 3, 5, 99, 99][rng.usize(..6)], rng.u16(1..=3));
        for (number, donor) in world.donors.iter_mut().enumerate() {
            donor.identity.zone = Name::lossy(&(number % zones).to_string());
        }
        let tight_bytes = spec.first_bytes() / u64::from(first_donors) / SLAB_BYTES * SLAB_BYTES;
        let lend_bytes = match rng.u8(..4) {
            0 | 1 => tight_bytes + rng.u64(..3) * SLAB_BYTES,
            2 => 2 * tight_bytes + SLAB_BYTES,
            _ => PLENTY_BYTES,
        };
        world.scale = Scale { lend_bytes, resize_bytes: 0, queues, spared_donors: copies.into() };
        world.tap = Some(tap.clone());
        (0..first_donors).for_each(|donor| world.start_donor(donor.into(), lend_bytes));

        let (mut machine, rng) = (Machine::new(0, 0, true, &world), &mut world.rng);
        let (kind, options) = ([Kind::Swap, Kind::Scratch][rng.usize(..2)], &mut machine.options);
        options.queues = queues;
        options.io_timeout = (rng.u8(..4) == 0).then(|| Duration::from_millis(rng.u64(500..3000)));
        options.scrub_period = Duration::from_secs([5, 30, 600, 600][rng.usize(..4)]);
        if kind == Kind::Scratch && rng.bool() {
            options.zone = Name::lossy("0");
        }
        let (volume, mut key) = (VolumeId(rng.u128(..).to_le_bytes()), [0; 32]);
        rng.fill(&mut key);
        let (name, zone, granted_bytes) =
            (Name::lossy("db"), options.zone.clone(), Default::default());
        let new = NewVolume { volume, name, kind, zone, lease: None, granted_bytes };
        let worker = loop {
            match world.complete(Worker::start(&machine, &new, spec, key)).await {
                Err(VolumeError::PoolTooSmall { .. }) => world.scale.lend_bytes += SLAB_BYTES,
                started => break started.expect("nothing has failed yet"),
            }
            let lend = Request::Lend(world.scale.lend_bytes);
            world.donors.iter_mut().for_each(|donor| drop(donor.answer(lend.clone())));
        };
        world.scale.resize_bytes = world.scale.lend_bytes.min(2 * tight_bytes + SLAB_BYTES) / 4;

        let model = Model::new(pages, [0, 2, 4, 8][world.rng.usize(..4)]);
        // Some volumes stay within `--size`, where no write may ever fail.
        let used_pages = if world.rng.u8(..4) == 0 { base_pages } else { pages };
        Self {
            world,
            machine,
            worker,
            model,
            losses: Losses::new(volume, pages),
            tap,
            dimensions: Dimensions { base_pages, used_pages, copies: copies.into() },
            bug,
            tally: Tally { counts: [(Event::Page, pages)].into(), digest: 0 },
            groups: Vec::new(),
            max_wait: None,
        }
    }
}
