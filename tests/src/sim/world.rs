//! All that is outside the hosts: the clock, the donors, the network, and the dice.

use std::time::{Duration, Instant};

use fastrand::Rng;
use swapmeet_protocol::{Duty, Identity, Incarnation, Request};
use swapmeet_transport::Fault;
use swapmeet_volume::now;
use tokio::time::sleep_until;

use super::control::Network;
use super::donor::{Donor, Path};
use super::platform::{Dial, Dials};
use super::wire::Pipe;
use super::{Bug, QUEUES, SLAB_BYTES, VOLUME_BYTES};

/// An exchange takes two deliveries, and a command takes many exchanges.
const DELIVERIES_PER_STEP: u32 = 6;
/// The mean delay, in steps, of a request or a write that its sender has given up on.
const LATE_STEPS: u32 = 25;

pub(super) struct World {
    pub(super) now: Instant,
    pub(super) rng: Rng,
    pub(super) bug: Option<Bug>,
    pub(super) donors: Vec<Donor>,
    pub(super) control: Network,
    pub(super) dials: Dials,
    /// How many donors have lost what they held or knew.
    pub(super) deaths: u32,

    /// With the numbers of the host, the queue and the donor at their ends.
    pipes: Vec<((usize, u16, usize), Pipe)>,
    /// The chance that anything that could happen in a step does.
    pub(super) promptness: f32,
}

impl World {
    /// None of the donors has been started.
    pub(super) fn new(mut rng: Rng, bug: Option<Bug>, donors: u16, hosts: usize) -> Self {
        let (donors, promptness) =
            ((0..donors).map(|it| Donor::new(it, hosts)).collect(), 0.4 + 0.6 * rng.f32());
        Self {
            now: now(),
            rng,
            bug,
            donors,
            control: Network::default(),
            dials: Dials::default(),
            deaths: 0,

            pipes: Vec::new(),

            promptness,
        }
    }

    pub(super) fn is_prompt(&mut self) -> bool {
        self.rng.f32() < self.promptness
    }

    /// For what has been given up on, which is at its most dangerous when it is very late.
    pub(super) fn is_late_due(&mut self) -> bool {
        self.rng.u32(..LATE_STEPS) == 0
    }

    /// Whichever donor is at that address now.
    pub(super) fn donor(&mut self, identity: &Identity) -> &mut Donor {
        &mut self.donors[usize::from(identity.address.port())]
    }

    pub(super) fn start_donor(&mut self, number: usize, lend_bytes: u64) {
        self.donors[number].start(Incarnation(self.rng.u128(..).to_le_bytes()), lend_bytes);
    }

    /// Lets the control threads and the commands run for `time`, with their packets moving. Call
    /// [`Self::catch_up`] afterwards.
    pub(super) async fn run_control(&mut self, time: Duration) {
        let start = now();
        for delivery in 1..=DELIVERIES_PER_STEP {
            sleep_until((start + time * delivery / DELIVERIES_PER_STEP).into()).await;
            self.deliver_control_packets();
        }
        super::runtime::propagate_panic();
    }

    /// Moves the donors and the data connections on to the runtime's time.
    pub(super) fn catch_up(&mut self) {
        self.pass(now() - self.now);
    }

    /// Runs `work` to its end, on a network that delays nothing.
    pub(super) async fn complete<T>(&mut self, work: impl Future<Output = T>) -> T {
        let (promptness, mut work) =
            (std::mem::replace(&mut self.promptness, 1.0), std::pin::pin!(work));
        loop {
            if let Ok(outcome) = tokio::time::timeout(Duration::from_millis(1), &mut work).await {
                self.catch_up();
                self.promptness = promptness;
                return outcome;
            }
            self.deliver_control_packets();
        }
    }

    fn deliver_control_packets(&mut self) {
        let Self { control, donors, bug, rng, promptness, .. } = self;
        control.deliver_some(donors, *bug, |is_abandoned| match is_abandoned {
            true => rng.u32(..LATE_STEPS * DELIVERIES_PER_STEP) == 0,
            false => rng.f32() < *promptness,
        });
        for dial in self.dials.attempts.take() {
            if self.is_prompt() {
                self.connect(dial);
            } else {
                self.dials.attempts.borrow_mut().push(dial);
            }
        }
    }

    fn connect(&mut self, Dial { host, queue, donor: identity, volume, token, outcome }: Dial) {
        let (bug, is_stranded) = (self.bug, self.dials.stranded_queue.get() == Some(queue));
        let donor = self.donor(&identity);
        if !is_stranded
            && donor.is(&identity)
            && donor.paths[host] == Path::WHOLE
            && let Some((connection, pipe)) =
                donor.gate(volume).and_then(|it| it.redeem(token, bug, now()))
        {
            self.pipes.push(((host, queue, identity.address.port().into()), pipe));
            let _unless_the_worker_has_died = outcome.send(connection);
        }
    }

    /// Moves the clock, and some of what is on the network.
    pub(super) fn pass(&mut self, time: Duration) {
        self.now += time;
        for (ends @ (host, _, number), pipe) in std::mem::take(&mut self.pipes) {
            let Path { hears, is_heard } = self.donors[number].paths[host];
            let is_due = if pipe.is_halted() { self.is_late_due() } else { self.is_prompt() };
            while hears && is_due && self.rng.u8(..8) > 0 && pipe.carry_request() {}
            // A write that has all but landed early can do no harm by landing late.
            if hears && self.rng.u8(..if pipe.is_halted() { 100 } else { 8 }) == 0 {
                pipe.tear(8 * self.rng.usize(..1500));
            }
            if is_heard && self.is_prompt() {
                pipe.carry_answers();
            }
            self.pipes.extend(pipe.is_alive().then_some((ends, pipe)));
        }
        for donor in &mut self.donors {
            let Some(ledger) = &mut donor.ledger else { continue };
            ledger.pass(time);
            ledger.take_freed();
            if ledger.held_bytes() == 0 && ledger.describe().duty == Duty::Stopping {
                let remembers = !ledger.learn_deleted(Vec::new()).is_empty();
                self.deaths += u32::from(remembers || !ledger.listings().is_empty());
                donor.crash();
            }
        }
    }

    /// Does one thing to one donor, or to one connection.
    pub(super) fn meddle(&mut self, is_destructive: bool) {
        // The last is kept for the healing, which needs a donor that has not been told to stop.
        let (number, slabs) = (self.rng.usize(..self.donors.len() - 1), self.rng.u64(..=8));
        let donor = &mut self.donors[number];
        let (host, fault) = (self.rng.usize(..donor.paths.len()), self.rng.u8(..22));
        self.deaths += u32::from(is_destructive && (14..=16).contains(&fault));
        match fault {
            0 => donor.paths.fill(Path::CUT),
            1 => donor.paths[host] = Path::CUT,
            2 => donor.paths[host].hears = false,
            3 => donor.paths[host].is_heard = false,
            4 => self.donors.iter_mut().for_each(|it| it.paths[host] = Path::CUT),
            5..8 => self.mend_network(),
            8..11 if !self.pipes.is_empty() => {
                let fault = [Fault::Local(5), Fault::HungUp][self.rng.usize(..2)];
                self.pipes[self.rng.usize(..self.pipes.len())].1.fail(fault);
            }
            11 => drop(donor.answer(Request::Drain)),
            12 => drop(donor.answer(Request::Lend(slabs * SLAB_BYTES))),
            13 => donor.ledger.iter_mut().for_each(memserver::Ledger::stop),
            14..16 if is_destructive => donor.crash(),
            16 if is_destructive => self.start_donor(number, VOLUME_BYTES),
            17 if donor.ledger.is_none() => {
                let request = Request::Forget(donor.identity.incarnation);
                self.donors.iter_mut().for_each(|donor| drop(donor.answer(request.clone())));
            }
            18..20 => {
                let queue = self.rng.u16(..=QUEUES);
                self.dials.stranded_queue.set(Some(queue));
                let stranded = self.pipes.iter().filter(|it| it.0.1 == queue);
                stranded.for_each(|(_, pipe)| pipe.fail(Fault::Silent));
            }
            _ if donor.ledger.is_none() => self.start_donor(number, VOLUME_BYTES),
            _ => {}
        }
    }

    /// Leaves a whole network, and every donor running with room for the whole volume.
    pub(super) fn heal(&mut self) {
        self.mend_network();
        self.promptness = 1.0;
        for number in 0..self.donors.len() {
            if let Err(None) = self.donors[number].answer(Request::Lend(VOLUME_BYTES)) {
                self.start_donor(number, VOLUME_BYTES);
            }
        }
    }

    /// Whether nothing is cut off, and no connection is about to fail.
    pub(super) fn is_network_sound(&self) -> bool {
        self.dials.stranded_queue.get().is_none()
            && self.donors.iter().flat_map(|donor| &donor.paths).all(|&path| path == Path::WHOLE)
            && !self.pipes.iter().any(|(_, pipe)| pipe.is_failing())
    }

    pub(super) fn mend_network(&mut self) {
        self.dials.stranded_queue.set(None);
        self.donors.iter_mut().for_each(|donor| donor.paths.fill(Path::WHOLE));
    }
}
