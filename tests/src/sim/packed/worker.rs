//! A simulated worker of a packed volume. It starts and recovers as a daemon's does.

use std::cell::Ref;

use swapmeet_packed::{PackedController, PackedSpec, PackedVolume};
use swapmeet_queue::IoError;
use swapmeet_transport::Tag;
use swapmeet_volume::{NewVolume, Pool, VolumeError};

use crate::sim::platform::{SimPlatform, SimQueue};
use crate::sim::worker::Machine;
use crate::sim::world::World;

/// Checking the invariants counts the whole index again, which takes longer than a poll. They are
/// also checked when the worker ends.
const POLLS_PER_CHECK: u32 = 4;

/// A volume that is being served. Dropping it is the death of the worker.
pub(super) struct Worker {
    pub(super) volume: PackedVolume,
    /// The front end's queues.
    pub(super) front: Vec<SimQueue>,
    platform: SimPlatform,
}

impl Worker {
    /// Does what `swapmeet swap` and `swapmeet scratch` do.
    pub(super) async fn start(
        machine: &Machine,
        new: &NewVolume,
        spec: PackedSpec,
        key: [u8; 32],
    ) -> Result<Self, VolumeError> {
        let (platform, options) = (machine.platform(), machine.options.clone());
        let grants =
            PackedVolume::grant(Pool::find(machine.access.clone()).await?, new, &spec).await?;
        let started = PackedVolume::start_with_key(grants, spec, key, options, &platform).await?;
        Ok(Self::new(started, platform))
    }

    /// Starts a worker from the state file, as a parent does once its last worker has died.
    pub(super) fn recover(machine: &Machine) -> Self {
        let (platform, options) = (machine.platform(), machine.options.clone());
        let recovered = PackedVolume::recover(machine.access.clone(), options, &platform);
        let recovered = recovered.expect("G6: the state file is readable");
        Self::new(recovered.expect("G6: there is a state file"), platform)
    }

    fn new((volume, front): (PackedVolume, Vec<SimQueue>), platform: SimPlatform) -> Self {
        let mut polls = 0..;
        volume.driver().observe(move |controller| {
            if polls.next().is_some_and(|it| it % POLLS_PER_CHECK == 0) {
                controller.check_invariants();
            }
        });
        Self { volume, front, platform }
    }

    pub(super) fn controller(&self) -> Ref<'_, PackedController> {
        self.volume.driver().controller().borrow()
    }

    /// Runs one turn of a queue's thread, and of the halter. Returns the commands that have ended.
    /// The background queue has the number after the front end's last.
    pub(super) fn run(
        &mut self,
        number: u16,
        world: &mut World,
    ) -> Vec<(Tag, Result<(), IoError>)> {
        let mut ended = Vec::new();
        let mut turn = |queue: &mut SimQueue| {
            queue.halt_some(|| world.is_prompt());
            queue.turn(world.now, |tag, result| ended.push((tag, result)));
        };
        match self.front.get_mut(usize::from(number)) {
            Some(queue) => turn(queue),
            None => self.platform.with_background(turn),
        }
        ended
    }

    pub(super) fn drop_queues(&mut self) {
        self.front.clear();
        self.platform.kill_background();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.drop_queues();
    }
}
