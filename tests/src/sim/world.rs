//! All that is outside the hosts: the clock, the donors, the network, and the dice.

use std::time::{Duration, Instant};

use fastrand::Rng;
use memserver::SessionId;
use swapmeet_protocol::{
    Duty, Host, Identity, Incarnation, Name, Reply, Request, Serial, VolumeId,
};
use swapmeet_transport::{Connection, Fault};

use super::control::Letter;
use super::donor::{Donor, Path};
use super::wire::Pipe;
use super::worker::QUEUES;
use super::{Bug, SLAB_BYTES, VOLUME_BYTES};

pub(super) struct World {
    pub(super) now: Instant,
    pub(super) rng: Rng,
    pub(super) bug: Option<Bug>,
    pub(super) donors: Vec<Donor>,
    pub(super) mail: Vec<Letter>,
    /// How many donors have lost what they held or knew.
    pub(super) deaths: u32,
    sessions: u64,
    /// With the numbers of the host, the queue and the donor at their ends.
    pipes: Vec<((usize, u16, usize), Pipe)>,
    /// A queue whose connections have all failed, and that cannot make new ones.
    stranded_queue: Option<u16>,
    /// The chance that anything that could happen in a step does.
    pub(super) promptness: f32,
}

impl World {
    /// None of the donors has been started.
    pub(super) fn new(mut rng: Rng, bug: Option<Bug>, donors: u16, hosts: usize) -> Self {
        let (donors, promptness) =
            ((0..donors).map(|it| Donor::new(it, hosts)).collect(), 0.4 + 0.6 * rng.f32());
        Self {
            now: Instant::now(),
            rng,
            bug,
            donors,
            mail: Vec::new(),
            deaths: 0,
            sessions: 0,
            pipes: Vec::new(),
            stranded_queue: None,
            promptness,
        }
    }

    pub(super) fn new_session(&mut self) -> SessionId {
        self.sessions += 1;
        SessionId(self.sessions)
    }

    pub(super) fn is_prompt(&mut self) -> bool {
        self.rng.f32() < self.promptness
    }

    /// For what has been given up on, which is at its most dangerous when it is very late.
    pub(super) fn is_late_due(&mut self) -> bool {
        self.rng.u8(..25) == 0
    }

    /// Whichever donor is at that address now.
    pub(super) fn donor(&mut self, identity: &Identity) -> &mut Donor {
        &mut self.donors[usize::from(identity.address.port())]
    }

    pub(super) fn start_donor(&mut self, number: usize, lend_bytes: u64) {
        self.donors[number].start(Incarnation(self.rng.u128(..).to_le_bytes()), lend_bytes);
    }

    pub(super) fn dial(
        &mut self,
        identity: &Identity,
        (volume, generation): (VolumeId, Serial),
        (host, queue): (usize, u16),
    ) -> Option<Box<dyn Connection>> {
        let (request, is_stranded) =
            (Request::Connect { volume, generation, queue }, self.stranded_queue == Some(queue));
        let (bug, now, donor) = (self.bug, self.now, self.donor(identity));
        if is_stranded || !donor.is(identity) || !donor.paths[host].hears {
            return None;
        }
        let Ok(Reply::Ticket(ticket)) = donor.answer(request) else { return None };
        let (connection, pipe) = donor
            .gate(volume)
            .filter(|_| donor.paths[host].is_heard)?
            .redeem(ticket.token, bug, now)?;
        self.pipes.push(((host, queue, identity.address.port().into()), pipe));
        Some(connection)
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
                self.stranded_queue = Some(self.rng.u16(..=QUEUES));
                let stranded = self.pipes.iter().filter(|it| Some(it.0.1) == self.stranded_queue);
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
        self.stranded_queue.is_none()
            && self.donors.iter().flat_map(|donor| &donor.paths).all(|&path| path == Path::WHOLE)
            && !self.pipes.iter().any(|(_, pipe)| pipe.is_failing())
    }

    pub(super) fn mend_network(&mut self) {
        self.stranded_queue = None;
        self.donors.iter_mut().for_each(|donor| donor.paths.fill(Path::WHOLE));
    }
}

/// One boot of a host.
pub(super) fn host(number: usize, boot: u128) -> Host {
    Host {
        name: Name::lossy(&format!("host{number}")),
        machine_id: [0; 16],
        boot_id: boot.to_le_bytes(),
    }
}
