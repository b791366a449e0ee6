//! A simulated donor: the real ledger, and the state of the network between it and the borrower.

use std::net::Ipv4Addr;

use memserver::{Ledger, Premises, SessionId, Step};
use swapmeet_protocol::{Identity, Incarnation, Name, Refusal, Reply, Request, Ticket};

use super::VOLUME;
use super::wire::{Gate, Slab};

pub(super) struct Donor {
    pub(super) identity: Identity,
    /// `None` while it is dead.
    pub(super) ledger: Option<Ledger<Simulated>>,
    /// Whether what the borrower sends reaches it, and the other way round.
    pub(super) hears: bool,
    pub(super) is_heard: bool,
}

pub(super) struct Simulated;

impl Donor {
    /// It has not been started. Its port is its `number`.
    pub(super) fn new(number: u16) -> Self {
        let (name, address) =
            (Name::lossy(&number.to_string()), (Ipv4Addr::LOCALHOST, number).into());
        let zone = Name::lossy(&(number % 3).to_string());
        let identity = Identity { name, zone, address, incarnation: Incarnation([0; 16]) };
        Self { identity, ledger: None, hears: true, is_heard: true }
    }

    pub(super) fn start(&mut self, incarnation: Incarnation, lend_bytes: u64) {
        self.crash();
        self.identity.incarnation = incarnation;
        self.ledger = Some(Ledger::new(Simulated, self.identity.clone(), lend_bytes));
    }

    pub(super) fn crash(&mut self) {
        self.gate().into_iter().for_each(|gate| gate.fence());
        self.ledger = None;
    }

    pub(super) fn is_in_touch(&self) -> bool {
        self.hears && self.is_heard && self.ledger.is_some()
    }

    /// Whether it is that very run of a donor.
    pub(super) fn is(&self, identity: &Identity) -> bool {
        self.ledger.is_some() && self.identity.incarnation == identity.incarnation
    }

    pub(super) fn gate(&self) -> Option<&Gate> {
        self.ledger.as_ref()?.gate(VOLUME)
    }

    /// As the steward hears it.
    pub(super) fn answer(&mut self, request: Request) -> Result<Reply, Option<Refusal>> {
        let (ledger, session) = (self.ledger.as_mut().ok_or(None)?, SessionId(0));
        let step = ledger.handle(session, request).map(|step| match step {
            Step::Reply(reply) => Ok(*reply),
            Step::Lend(gate, bytes) => Err((gate.clone(), bytes)),
        });
        ledger.take_freed();
        Ok(step?.or_else(|(gate, bytes)| ledger.settle(session, Ok(gate.lend(bytes))))?)
    }
}

impl Premises for Simulated {
    type Gate = Gate;
    type Slab = Slab;

    fn open_gate(&self) -> Result<Gate, Refusal> {
        Ok(Gate::default())
    }

    fn admit(gate: &Gate, queue: u16) -> Ticket {
        gate.admit(queue)
    }

    fn fence(gate: &Gate) {
        gate.fence();
    }

    fn spare_bytes(&self) -> u64 {
        u64::MAX
    }

    fn check_limit(&self, _: u64) -> Result<(), Refusal> {
        Ok(())
    }
}
