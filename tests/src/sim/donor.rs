//! A simulated donor: the real ledger, and the state of the network between it and each host.

use std::net::Ipv4Addr;

use memserver::{DonorHost, Ledger, SessionId, Step};
use swapmeet_protocol::{Identity, Incarnation, Name, Refusal, Reply, Request, Ticket, VolumeId};

use super::wire::{Gate, Slab};

pub(super) struct Donor {
    pub(super) identity: Identity,
    /// `None` while the donor is not running.
    pub(super) ledger: Option<Ledger<Simulated>>,
    /// The network path to each host, by the host's number.
    pub(super) paths: Vec<Path>,
    /// True if surveys never reach this donor, so that they time out.
    pub(super) is_slow: bool,
    /// True if requests for slabs never reach this donor, as if its memserver had frozen in the
    /// middle of one.
    pub(super) ignores_grants: bool,
}

/// The state of the network between one host and one donor, in each direction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Path {
    /// True if what the host sends reaches the donor.
    pub(super) to_donor: bool,
    /// True if what the donor sends reaches the host.
    pub(super) from_donor: bool,
}

impl Path {
    pub(super) const OPEN: Self = Self { to_donor: true, from_donor: true };
    pub(super) const CUT: Self = Self { to_donor: false, from_donor: false };
}

pub(super) struct Simulated;

impl Donor {
    /// Makes a donor that has not been started. Its port is `number`, so that an address gives the
    /// donor's place in `World::donors`.
    pub(super) fn new(number: u16, hosts: usize) -> Self {
        let (name, address) =
            (Name::lossy(&number.to_string()), (Ipv4Addr::LOCALHOST, number).into());
        let zone = Name::lossy(&(number % 3).to_string());
        let identity = Identity { name, zone, address, incarnation: Incarnation([0; 16]) };
        Self {
            identity,
            ledger: None,
            paths: vec![Path::OPEN; hosts],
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

    /// True if this donor is running, and is the incarnation that `identity` names.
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

    /// Handles a request that the simulator itself makes, with no network in between.
    pub(super) fn answer(&mut self, request: Request) -> Result<Reply, Option<Refusal>> {
        self.answer_in(SessionId(0), request)
    }

    /// Handles a request of `session` at once. Returns `Err(None)` if the donor is not running.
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

    fn copy(shorter: &Slab, longer: &Slab) {
        longer.copy_from(shorter);
    }

    fn spare_bytes(&self) -> i64 {
        i64::MAX
    }

    fn check_limit(&self, _: u64) -> Result<(), Refusal> {
        Ok(())
    }
}
