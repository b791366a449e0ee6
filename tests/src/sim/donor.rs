//! A simulated donor: the real ledger, and the state of the network between it and each host.

use std::net::Ipv4Addr;

use memserver::{DonorHost, Ledger, SessionId, Step};
use swapmeet_protocol::{Identity, Incarnation, Name, Refusal, Reply, Request, Ticket, VolumeId};

use super::wire::{Gate, Slab};

pub(super) struct Donor {
    pub(super) identity: Identity,
    /// `None` while it is dead.
    pub(super) ledger: Option<Ledger<Simulated>>,
    /// By host.
    pub(super) paths: Vec<Path>,
    /// Whether it answers surveys too late.
    pub(super) is_slow: bool,
    /// True if requests for slabs never reach it, as if its memserver had frozen in the middle of one.
    pub(super) ignores_grants: bool,
}

/// Whether what a host sends reaches a donor, and the other way round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Path {
    pub(super) hears: bool,
    pub(super) is_heard: bool,
}

impl Path {
    pub(super) const WHOLE: Self = Self { hears: true, is_heard: true };
    pub(super) const CUT: Self = Self { hears: false, is_heard: false };
}

pub(super) struct Simulated;

impl Donor {
    /// It has not been started. Its port is its `number`.
    pub(super) fn new(number: u16, hosts: usize) -> Self {
        let (name, address) =
            (Name::lossy(&number.to_string()), (Ipv4Addr::LOCALHOST, number).into());
        let zone = Name::lossy(&(number % 3).to_string());
        let identity = Identity { name, zone, address, incarnation: Incarnation([0; 16]) };
        Self {
            identity,
            ledger: None,
            paths: vec![Path::WHOLE; hosts],
            is_slow: false,
            ignores_grants: false,
        }
    }

    pub(super) fn start(&mut self, incarnation: Incarnation, lend_bytes: u64) {
        self.crash();
        self.identity.incarnation = incarnation;
        self.ledger = Some(Ledger::new(Simulated, self.identity.clone(), lend_bytes));
    }

    pub(super) fn crash(&mut self) {
        self.volumes().filter_map(|volume| self.gate(volume)).for_each(Gate::fence);
        self.ledger = None;
    }

    pub(super) fn volumes(&self) -> impl Iterator<Item = VolumeId> {
        self.ledger.iter().flat_map(Ledger::listings).map(|listing| listing.volume)
    }

    /// Whether it is that very run of a donor.
    pub(super) fn is(&self, identity: &Identity) -> bool {
        self.ledger.is_some() && self.identity.incarnation == identity.incarnation
    }

    /// True if `request` must stay on the network for now.
    pub(super) fn delays(&self, request: &Request) -> bool {
        match request {
            Request::Meet(_) => self.is_slow,
            Request::Grant { .. } => self.ignores_grants,
            _ => false,
        }
    }

    pub(super) fn gate(&self, volume: VolumeId) -> Option<&Gate> {
        self.ledger.as_ref()?.gate(volume)
    }

    /// For the simulator's own requests.
    pub(super) fn answer(&mut self, request: Request) -> Result<Reply, Option<Refusal>> {
        self.answer_in(SessionId(0), request)
    }

    /// One that is dead has no refusal.
    pub(super) fn answer_in(
        &mut self,
        session: SessionId,
        request: Request,
    ) -> Result<Reply, Option<Refusal>> {
        let ledger = self.ledger.as_mut().ok_or(None)?;
        let step = ledger.handle(session, request).map(|step| match step {
            Step::Reply(reply) => Ok(*reply),
            Step::Lend(gate, bytes) => Err((gate.clone(), bytes)),
        });
        ledger.take_freed();
        Ok(step?.or_else(|(gate, bytes)| ledger.finish_grant(session, Ok(gate.lend(bytes))))?)
    }
}

impl DonorHost for Simulated {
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

    fn spare_bytes(&self) -> i64 {
        i64::MAX
    }

    fn check_limit(&self, _: u64) -> Result<(), Refusal> {
        Ok(())
    }
}
