//! Everything outside the borrowers: the clock, the donors, the network, and the source of
//! randomness. Faults of donors and of the network are injected and healed here.

use std::time::{Duration, Instant};

use fastrand::Rng;
use swapmeet_protocol::{Duty, Identity, Incarnation, Request};
use swapmeet_transport::Fault;
use swapmeet_volume::now;
use tokio::time::sleep_until;

use super::control::Network;
use super::donor::{Donor, Path};
use super::platform::{Dial, Dials};
use super::tap::Tap;
use super::wire::Wire;
use super::{Bug, QUEUES, SLAB_BYTES, VOLUME_BYTES};

/// The most times that control packets are delivered in one step of a scenario.
const MAX_DELIVERIES: u32 = 6;
/// The mean delay, in steps, of a request or a write that its sender has given up on.
const LATE_STEPS: u32 = 25;

pub(super) struct World {
    pub(super) now: Instant,
    pub(super) rng: Rng,
    pub(super) bug: Option<Bug>,
    pub(super) donors: Vec<Donor>,
    pub(super) control: Network,
    pub(super) dials: Dials,
    /// How many times a donor may have lost slabs, records or its list of deleted volumes. Checks
    /// excuse some losses only if this is not 0.
    pub(super) deaths: u32,
    pub(super) scale: Scale,
    /// What is shown the transfers of each new data connection, if anything is.
    pub(super) tap: Option<Tap>,
    /// True if no transfer may reach a freed slab (G7). A cache's may, since donors take its slabs.
    pub(super) checks_frees: bool,

    /// Every data connection, with the numbers of the host, the queue and the donor at its ends.
    wires: Vec<((usize, u16, usize), Wire)>,
    /// The chance that a pending event, such as a delivery or a queue's turn, happens now and is
    /// not put off.
    pub(super) promptness: f32,
    /// How often control packets are delivered in one step. An RPC takes two deliveries. With few,
    /// faults strike in the middle of an RPC. With many, commands get more done in a run.
    deliveries_per_step: u32,
}

/// The dimensions of a scenario, to which its faults are fitted.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    /// What a donor lends when it starts, or is healed.
    pub(super) lend_bytes: u64,
    /// A donor that is resized lends up to eight times this.
    pub(super) resize_bytes: u64,
    /// How many queues a front end has.
    pub(super) queues: u16,
    /// How many of the last donors no fault chooses. Healing needs some that have not been told to
    /// stop.
    pub(super) spared_donors: usize,
}

impl World {
    /// Makes a world whose donors have not been started. See [`Self::start_donor`].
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
            scale: Scale {
                lend_bytes: VOLUME_BYTES,
                resize_bytes: SLAB_BYTES,
                queues: QUEUES,
                spared_donors: 1,
            },
            tap: None,
            checks_frees: true,
            wires: Vec::new(),
            promptness,
            deliveries_per_step: MAX_DELIVERIES,
        }
    }

    /// Lets the seed choose how fast control packets move, until [`Self::heal`].
    pub(super) fn draw_control_speed(&mut self) {
        self.deliveries_per_step = [1, 1, 2, 3, MAX_DELIVERIES][self.rng.usize(..5)];
    }

    pub(super) fn is_prompt(&mut self) -> bool {
        self.rng.f32() < self.promptness
    }

    /// Decides whether a halted connection's requests land in this step. They rarely do, because an
    /// abandoned write is most dangerous when it is very late.
    pub(super) fn is_late_due(&mut self) -> bool {
        self.rng.u32(..LATE_STEPS) == 0
    }

    /// The donor that is now at `identity`'s address. It may be dead, or a later incarnation.
    pub(super) fn donor(&mut self, identity: &Identity) -> &mut Donor {
        &mut self.donors[usize::from(identity.address.port())]
    }

    pub(super) fn start_donor(&mut self, number: usize, lend_bytes: u64) {
        self.donors[number].start(Incarnation(self.rng.u128(..).to_le_bytes()), lend_bytes);
    }

    /// Lets the control threads and the commands run for `time`, with their packets moving. Call
    /// [`Self::catch_up`] afterwards.
    pub(super) async fn run_control(&mut self, time: Duration) {
        let (start, deliveries) = (now(), self.deliveries_per_step);
        for delivery in 1..=deliveries {
            sleep_until((start + time * delivery / deliveries).into()).await;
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
        let Self { control, donors, bug, rng, promptness, deliveries_per_step, .. } = self;
        control.deliver_some(donors, *bug, |is_abandoned| match is_abandoned {
            true => rng.u32(..LATE_STEPS * *deliveries_per_step) == 0,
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
            && donor.paths[host] == Path::OPEN
            && let Some((connection, wire)) =
                donor.gate(volume).and_then(|it| it.redeem(token, bug, now()))
        {
            let number = identity.address.port().into();
            wire.watch(self.tap.as_ref().map(|tap| tap.to_donor(number)), self.checks_frees);
            self.wires.push(((host, queue, number), wire));
            let _unless_the_worker_has_died = outcome.send(connection);
        }
    }

    /// Advances the donors' clock by `time`, and delivers a random part of the data connections'
    /// traffic. A donor that is stopping exits here once it holds nothing.
    pub(super) fn pass(&mut self, time: Duration) {
        self.now += time;
        for (ends @ (host, _, number), wire) in std::mem::take(&mut self.wires) {
            let Path { to_donor, from_donor } = self.donors[number].paths[host];
            let is_due = if wire.is_halted() { self.is_late_due() } else { self.is_prompt() };
            while to_donor && is_due && self.rng.u8(..8) > 0 && wire.deliver_request() {}
            // Halted connections rarely tear a write, because a write that has mostly landed early
            // could show no harm by landing late.
            if to_donor && self.rng.u8(..if wire.is_halted() { 100 } else { 8 }) == 0 {
                wire.tear(8 * self.rng.usize(..1500));
            }
            if from_donor && self.is_prompt() {
                wire.deliver_answers();
            }
            self.wires.extend(wire.is_alive().then_some((ends, wire)));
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

    /// Delivers all the traffic of the working data connections at once, whatever their paths.
    pub(super) fn deliver_all_data(&mut self) {
        for (_, wire) in self.wires.iter().filter(|(_, wire)| !wire.is_halted()) {
            while wire.deliver_request() {}
            wire.deliver_answers();
        }
    }

    /// Has one running donor hear from three others, as it would by gossip.
    pub(super) fn gossip(&mut self) {
        let mut pick = || self.rng.usize(..self.donors.len());
        let (listener, others) = (pick(), [pick(), pick(), pick()]);
        let ledgers = others.iter().filter_map(|&it| self.donors[it].ledger.as_ref());
        let adverts = ledgers.map(|it| it.describe().advert()).collect();
        if let Some(ledger) = &mut self.donors[listener].ledger {
            ledger.set_adverts(adverts);
        }
    }

    /// Injects one random event: a cut or restored path, a broken connection, or a donor that is
    /// drained, resized, stopped, forgotten or started. Donors crash or restart only if
    /// `is_destructive`.
    pub(super) fn inject_a_fault(&mut self, is_destructive: bool) {
        let Scale { lend_bytes, resize_bytes, queues, spared_donors } = self.scale;
        let number = self.rng.usize(..self.donors.len() - spared_donors);
        let resized_bytes = self.rng.u64(..=8) * resize_bytes;
        let donor = &mut self.donors[number];
        let (host, fault) = (self.rng.usize(..donor.paths.len()), self.rng.u8(..22));
        self.deaths += u32::from(is_destructive && (14..=16).contains(&fault));
        match fault {
            0 => donor.paths.fill(Path::CUT),
            1 => donor.paths[host] = Path::CUT,
            2 => donor.paths[host].to_donor = false,
            3 => donor.paths[host].from_donor = false,
            4 => self.donors.iter_mut().for_each(|it| it.paths[host] = Path::CUT),
            5..8 => self.restore_network(),
            8..11 if !self.wires.is_empty() => {
                let fault = [Fault::Local(5), Fault::HungUp][self.rng.usize(..2)];
                self.wires[self.rng.usize(..self.wires.len())].1.fail(fault);
            }
            11 => drop(donor.answer(Request::Drain)),
            12 => drop(donor.answer(Request::Lend(resized_bytes))),
            13 => donor.ledger.iter_mut().for_each(memserver::Ledger::stop),
            14..16 if is_destructive => donor.crash(),
            16 if is_destructive => self.start_donor(number, lend_bytes),
            17 if donor.ledger.is_none() => {
                let request = Request::Forget(donor.identity.incarnation);
                self.donors.iter_mut().for_each(|donor| drop(donor.answer(request.clone())));
            }
            18..20 => {
                let queue = self.rng.u16(..=queues);
                self.dials.stranded_queue.set(Some(queue));
                let stranded = self.wires.iter().filter(|it| it.0.1 == queue);
                stranded.for_each(|(_, wire)| wire.fail(Fault::Silent));
            }
            _ if donor.ledger.is_none() => self.start_donor(number, lend_bytes),
            _ => {}
        }
    }

    /// Ends all faults: restores the network, and has every dead donor start. Each donor is asked
    /// to lend enough for the whole volume.
    pub(super) fn heal(&mut self) {
        self.restore_network();
        (self.promptness, self.deliveries_per_step) = (1.0, MAX_DELIVERIES);
        for number in 0..self.donors.len() {
            if let Err(None) = self.donors[number].answer(Request::Lend(self.scale.lend_bytes)) {
                self.start_donor(number, self.scale.lend_bytes);
            }
        }
    }

    /// True if no path or queue is cut off, and no connection is about to fail.
    pub(super) fn is_network_healthy(&self) -> bool {
        self.dials.stranded_queue.get().is_none()
            && self.donors.iter().flat_map(|donor| &donor.paths).all(|&path| path == Path::OPEN)
            && !self.wires.iter().any(|(_, wire)| wire.is_failing())
    }

    pub(super) fn restore_network(&mut self) {
        self.dials.stranded_queue.set(None);
        self.donors.iter_mut().for_each(|donor| donor.paths.fill(Path::OPEN));
    }
}
