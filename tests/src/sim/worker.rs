//! A simulated worker of a mirrored volume. It starts, attaches and recovers as a daemon's does.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use swapmeet_mirror::{Map, MirrorController, MirrorVolume};
use swapmeet_protocol::{Identity, Name, Serial, VolumeId};
use swapmeet_queue::{BUFFER_BYTES, IoError, QueueCore};
use swapmeet_transport::{Tag, Transport};
use swapmeet_volume::{
    Access, ClaimOptions, Geometry, Locked, Pool, ServeOptions, Spec, Takeover, VolumeError,
};
use tempfile::TempDir;

use super::platform::{Dials, SimPlatform, SimQueue};
use super::world::World;
use super::{Bug, QUEUES};

/// How many of each queue's tags the scenarios use.
pub(super) const TAGS: Tag = 3;
/// The scenarios write few pages, so with this period the scrub makes a read or two a second.
const SCRUB_PERIOD: Duration = Duration::from_secs(600);

/// One boot of a simulated host: what its workers and commands start from.
#[derive(Clone)]
pub(super) struct Machine {
    pub(super) number: usize,
    pub(super) access: Access,
    pub(super) options: ServeOptions,
    dials: Dials,
    _run_dir: Rc<TempDir>,
}

/// A volume that is being served. Dropping it is the death of the worker.
pub(super) struct Worker {
    pub(super) volume: MirrorVolume,
    pub(super) queues: Queues,
    pub(super) decisions: Decisions,
}

/// A worker's threads, apart from its control thread.
pub(super) struct Queues {
    /// The front end's queues.
    pub(super) front: Vec<SimQueue>,
    /// The map that the worker started with, which only a rival's claim can have replaced.
    pub(super) map: Arc<Map>,
    platform: SimPlatform,
}

/// A log of the controller's changes to the current copies, for a scenario to check. Clones share
/// it.
#[derive(Clone, Default)]
pub(super) struct Decisions {
    /// The holders after each poll that found them changed.
    holders: Rc<RefCell<Vec<Holders>>>,
}

/// For each slab, the donors of its current copies.
pub(super) type Holders = Vec<Vec<Identity>>;

impl Machine {
    pub(super) fn new(number: usize, boot: u128, may_reserve: bool, world: &World) -> Self {
        let run_dir = Rc::new(TempDir::new().expect("there is a temporary directory"));
        let options = ServeOptions {
            queues: QUEUES,
            buffer_bytes: BUFFER_BYTES,
            transport: Transport::Auto,
            traffic_class: None,
            zone: Name::lossy("hosts"),
            io_timeout: None,
            scrub_period: SCRUB_PERIOD,
            state_file: Some(run_dir.path().join("db.state")),
            max_donors: Some(world.donors.len().max(8)),
            keeps_write_intents: false,
        };
        let access = world.control.access((number, boot), &world.donors, may_reserve);
        Self { number, access, options, dials: world.dials.clone(), _run_dir: run_dir }
    }

    pub(super) fn platform(&self) -> SimPlatform {
        SimPlatform::new(self.number, self.dials.clone(), |_, _| {})
    }

    pub(super) fn spec(&self, volume: VolumeId, geometry: Geometry) -> Spec {
        let (name, zone, base_bytes) = (name(), self.options.zone.clone(), geometry.bytes());
        Spec {
            volume,
            name,
            geometry,
            layout: swapmeet_mirror::record_layout(geometry),
            base_bytes,
            zone,
            lease: None,
            granted_bytes: Default::default(),
        }
    }

    /// Does what `swapmeet swap` does.
    pub(super) async fn start_swap(&self, spec: &Spec) -> Result<Worker, VolumeError> {
        let grants = Pool::find(self.access.clone())
            .await?
            .grant_swap(spec, swapmeet_protocol::Kind::Swap)
            .await?;
        let platform = self.platform();
        Ok(Worker::new(
            MirrorVolume::start(grants, self.options.clone(), &platform).await?,
            platform,
        ))
    }

    pub(super) async fn lock(&self) -> Result<Locked, VolumeError> {
        Pool::find(self.access.clone()).await?.lock(&name()).await
    }

    /// Does what `swapmeet attach` does, or starts a tender's turn. `on_claim` is called as soon as
    /// the claim has been stored.
    pub(super) async fn attach(
        &self,
        locked: Locked,
        claim: ClaimOptions,
        on_claim: impl FnOnce(VolumeId, Serial) + 'static,
    ) -> Result<Worker, VolumeError> {
        // The first thing that an attach does with its claim is to dial.
        let on_claim = Cell::new(Some(on_claim));
        let platform =
            SimPlatform::new(self.number, self.dials.clone(), move |volume, generation| {
                if let Some(on_claim) = on_claim.take() {
                    on_claim(volume, generation);
                }
            });
        let options = match claim.is_tender {
            true => ServeOptions {
                queues: 0,
                state_file: None,
                keeps_write_intents: self.number > 0,
                ..self.options.clone()
            },
            false => self.options.clone(),
        };
        Ok(Worker::new(MirrorVolume::attach(locked, claim, options, &platform).await?, platform))
    }

    /// Starts a worker from the state file, as a parent does once its last worker has died. Returns
    /// `None` if there is no state file.
    pub(super) fn recover(&self) -> Option<Worker> {
        let platform = self.platform();
        let recovered = MirrorVolume::recover(self.access.clone(), self.options.clone(), &platform);
        recovered.expect("G6: the state file is readable").map(|it| Worker::new(it, platform))
    }
}

impl Worker {
    fn new((volume, front): (MirrorVolume, Vec<SimQueue>), platform: SimPlatform) -> Self {
        let (map, decisions) =
            (volume.driver().controller().borrow().map().clone(), Decisions::default());
        let (seen, mut last) = (decisions.clone(), Vec::new());
        volume.driver().observe(move |controller| {
            controller.check_invariants();
            let versions = || controller.map().slabs().map(|slab| slab.state());
            if !versions().eq(last.iter().copied()) {
                last = versions().collect();
                seen.holders.borrow_mut().push(holders(controller));
            }
        });
        Self { volume, queues: Queues { front, map, platform }, decisions }
    }

    pub(super) fn controller(&self) -> Ref<'_, MirrorController> {
        self.volume.driver().controller().borrow()
    }
}

impl Queues {
    /// Runs one turn of a queue's thread, and of the halter. Returns the commands that have ended.
    pub(super) fn run(
        &mut self,
        number: u16,
        world: &mut World,
    ) -> Vec<(Tag, Result<(), IoError>)> {
        let (mut ended, mut silent) = (Vec::new(), Vec::new());
        let mut turn = |queue: &mut SimQueue| {
            queue.halt_some(|| world.is_prompt());
            silent = queue.turn(world.now, |tag, result| ended.push((tag, result)));
        };
        match self.front.get_mut(usize::from(number)) {
            Some(queue) => turn(queue),
            None if number == QUEUES => self.platform.with_background(turn),
            None => {}
        }
        for slab in self.map.slabs().take_while(|_| world.bug == Some(Bug::StaleOnTimeout)) {
            let copies = slab.copies();
            slab.drop_stale(copies.on(|it| silent.contains(&it)), copies.live());
        }
        let slabs = self.map.slabs().take_while(|_| world.bug == Some(Bug::ForgottenMissedPages));
        for (number, _) in slabs.enumerate().filter(|(_, it)| it.copies().stale_donor().is_some()) {
            self.map.forget_missed_pages(number);
        }
        ended
    }

    pub(super) fn core(&mut self, number: u16) -> &mut QueueCore {
        &mut self.front[usize::from(number)].core
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.platform.kill_background();
    }
}

impl Decisions {
    /// The holders after each poll that has changed them since the last call, in order.
    pub(super) fn take_holders(&self) -> Vec<Holders> {
        self.holders.take()
    }
}

pub(super) fn holders(controller: &MirrorController) -> Holders {
    let identity = |donor| {
        controller.donors().get(donor).expect("a copy's donor is in the table").identity().clone()
    };
    let slabs = controller.map().slabs().map(|slab| slab.copies());
    slabs.map(|it| it.each(it.current).map(|(_, copy)| identity(copy.donor)).collect()).collect()
}

/// The options of an `attach` that accepts no loss.
pub(super) fn claim(takeover: Takeover) -> ClaimOptions {
    ClaimOptions { takeover, accepts_loss: false, is_tender: false }
}

/// The name of the volume in every scenario.
fn name() -> Name {
    Name::lossy("db")
}
