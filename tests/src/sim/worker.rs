//! A simulated worker of a firm volume: the real queues, repairer and controller.

use std::sync::Arc;
use std::time::Duration;

use swapmeet_lab::PAGE;
use swapmeet_protocol::{Kind, Name, Price, Record, Reply, Request, Serial, SlabCopy, VolumeId};
use swapmeet_queue::{IoError, QueueCore};
use swapmeet_transport::Tag;
use swapmeet_volume::machines::{
    Map, MirrorController, MirrorEngine, QueueSpec, RepairEngine, RestartState,
};
use swapmeet_volume::{Geometry, StateFile};

use super::control::Control;
use super::world::{self, World};
use super::{Bug, SLAB_BYTES};

/// The front end's. That of repair comes after them.
pub(super) const QUEUES: u16 = 2;
pub(super) const TAGS: Tag = 3;
const BUFFER_BYTES: usize = 8 * PAGE;
/// Few pages are written, so this comes to a read or two a second.
const SCRUB_PERIOD: Duration = Duration::from_secs(600);

pub(super) struct Worker {
    pub(super) control: Control,
    file: StateFile,
    timeout: Option<Duration>,
    pub(super) map: Arc<Map>,
    pub(super) controller: MirrorController,
    pub(super) queues: Vec<QueueCore>,
}

impl Worker {
    pub(super) fn new(
        host: usize,
        file: StateFile,
        map: Arc<Map>,
        controller: MirrorController,
        timeout: Option<Duration>,
        world: &mut World,
    ) -> Self {
        let spec = |number| QueueSpec {
            number,
            tags: TAGS,
            buffer_bytes: BUFFER_BYTES,
            timeout: timeout.filter(|_| number < QUEUES),
        };
        let queue = |number| {
            let engine: Box<dyn swapmeet_queue::Engine> = match number {
                QUEUES => {
                    Box::new(RepairEngine::new(map.clone(), spec(number), SCRUB_PERIOD, world.now))
                }
                _ => Box::new(MirrorEngine::new(map.clone(), spec(number))),
            };
            QueueCore::new(engine, world.donors.len().max(12), (TAGS, BUFFER_BYTES), world.now)
                .expect("there is memory")
        };
        let queues = (0..=QUEUES).map(queue).collect();
        controller.save_restart_state();
        let control = Control::new(host, controller.record(), QUEUES + 1, world);
        Self { control, file, timeout, map, controller, queues }
    }

    /// The first of a volume that is spread evenly over the first `donors`.
    pub(super) fn found(
        host: usize,
        geometry: Geometry,
        kind: Kind,
        donors: u16,
        timeout: Option<Duration>,
        world: &mut World,
    ) -> Self {
        let (volume, serial) = (VolumeId(world.rng.u128(..).to_le_bytes()), Serial::first(1));
        let mut record = Record {
            volume,
            name: Name::lossy("db"),
            kind,
            size_bytes: geometry.bytes(),
            base_bytes: geometry.bytes(),
            layout: geometry.layout(),
            lease: None,
            sequence: serial,
            generation: serial,
            host: Some(world::host(host, 0)),
            zone: Name::lossy("here"),
            acting_set: (0..donors).filter(|_| kind == Kind::Named).collect(),
            donors: world.donors[..donors.into()].iter().map(|it| it.identity.clone()).collect(),
            slabs: Vec::new(),
            vacant: Vec::new(),
        };
        for donor in &mut world.donors[..donors.into()] {
            donor.answer(Request::Enlist(record.clone())).expect("a new donor is willing");
        }
        let copies = record.layout.copies();
        for slab in (0u16..).take_while(|&slab| u64::from(slab) * SLAB_BYTES < geometry.bytes()) {
            let request = Request::Grant {
                volume,
                slab: slab.into(),
                bytes: SLAB_BYTES,
                sequence: serial,
                bid: Price::FIRM,
            };
            let grant = |donor: u16| match world.donors[usize::from(donor)].answer(request.clone())
            {
                Ok(Reply::Granted(region)) => SlabCopy { donor, region, is_current: true },
                refusal => panic!("there is no room: {refusal:?}"),
            };
            record
                .slabs
                .push((slab..).take(copies.into()).map(|it| it % donors).map(grant).collect());
        }
        let file =
            StateFile::create(None, geometry, world.donors.len().max(8)).expect("there is memory");
        let map = Arc::new(Map::new(file.clone(), kind, QUEUES + 1));
        let controller =
            MirrorController::new(map.clone(), &record, Name::lossy("borrower"), QUEUES, world.now);
        Self::new(host, file, map, controller, timeout, world)
    }

    /// The one that its parent starts when it has died.
    pub(super) fn successor(&self, world: &mut World) -> Self {
        let notes = RestartState::read(&self.file).expect("there are notes");
        let map = Arc::new(Map::new(self.file.clone(), notes.record.kind, QUEUES + 1));
        let controller = MirrorController::succeed(map.clone(), notes, world.now);
        Self::new(self.control.host, self.file.clone(), map, controller, self.timeout, world)
    }

    /// One turn of a queue's thread. Returns the front end's commands that have ended.
    pub(super) fn run_queue(
        &mut self,
        number: u16,
        world: &World,
    ) -> Vec<(Tag, Result<(), IoError>)> {
        let (queue, now, mut ended) =
            (&mut self.queues[usize::from(number)], world.now, Vec::new());
        let silent = self.control.turn(number, queue, now, |tag, result| ended.push((tag, result)));
        for slab in self.map.slabs().take_while(|_| world.bug == Some(Bug::StaleOnTimeout)) {
            let copies = slab.copies();
            slab.drop_stale(copies.on(|it| silent.contains(&it)), copies.live());
        }
        ended
    }

    /// One turn of the control thread.
    pub(super) fn run_control(&mut self, world: &mut World) {
        self.control.run(&mut self.controller, &mut self.queues, world);
    }
}
