//! Carries out borrowers' requests, with real memory and as the ledger decides.

use std::cell::{RefCell, RefMut};
use std::fmt::Display;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::Duration;

use memserver::{Ledger, Premises, SessionId, Step};
use swapmeet_host::{Transport, harden, heap, memory};
use swapmeet_protocol::{Bytes, Pass, Refusal, Remark, Reply, Request, Ticket};
use swapmeet_transport::{Gate, Registrar, Slab};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::gossip::Gossip;

/// What a grant must leave the host, so that lending never calls on its OOM killer.
const HOST_MARGIN_BYTES: u64 = 8 << 20;
const TICK: Duration = Duration::from_secs(1);

pub(crate) struct Donor {
    gossip: Rc<Gossip>,
    ledger: RefCell<Ledger<ThisHost>>,
}

pub(crate) struct ThisHost {
    address: SocketAddr,
    /// Or why it can only be TCP.
    transport: Result<Transport, String>,
    /// What the memlock limit has been checked for.
    first_lend_bytes: u64,
}

impl Donor {
    pub(crate) fn new(
        gossip: Rc<Gossip>,
        transport: Result<Transport, String>,
        lend_bytes: u64,
    ) -> Self {
        let identity = gossip.identity();
        let host = ThisHost { address: identity.address, transport, first_lend_bytes: lend_bytes };
        Self { gossip, ledger: RefCell::new(Ledger::new(host, identity, lend_bytes)) }
    }

    pub(crate) async fn answer(
        &self,
        session: SessionId,
        request: Request,
    ) -> Result<Reply, Refusal> {
        if let Request::Meet(members) = request {
            return Ok(Reply::Members(self.gossip.meet(members)));
        }
        let next = self.ledger().handle(session, request).map(|step| match step {
            Step::Reply(reply) => Ok(*reply),
            Step::Lend(gate, bytes) => Err((gate.registrar(), bytes)),
        });
        self.free().await;
        heap::reserve();
        match next? {
            Ok(reply) => Ok(reply),
            Err((registrar, bytes)) => {
                let lent = lend(registrar, bytes).await.map(|slab| (slab.region(), slab));
                self.ledger().settle(session, lent.map(|(region, slab)| (slab, region)))
            }
        }
    }

    /// Serves a TCP data connection if its pass is good, and closes it otherwise.
    pub(crate) fn enter(&self, Pass { volume, token }: Pass, stream: TcpStream) {
        if let Some(Err(error)) = self.ledger().gate(volume).map(|gate| gate.enter(token, stream)) {
            log::warn!("a data connection could not be accepted: {error}");
        }
    }

    pub(crate) async fn end_session(&self, session: SessionId) {
        self.ledger().end_session(session);
        self.free().await;
    }

    /// Lets leases run, for ever. Time for which this process was frozen does not count.
    pub(crate) async fn keep_time(&self) {
        loop {
            sleep(TICK).await;
            self.ledger().pass(TICK);
            self.free().await;
        }
    }

    pub(crate) fn ledger(&self) -> RefMut<'_, Ledger<ThisHost>> {
        self.ledger.borrow_mut()
    }

    async fn free(&self) {
        let slabs = self.ledger().take_freed();
        if !slabs.is_empty() {
            let _ = spawn_blocking(move || drop(slabs)).await;
        }
    }
}

impl Premises for ThisHost {
    type Gate = Gate;
    type Slab = Slab;

    fn open_gate(&self) -> Result<Gate, Refusal> {
        match &self.transport {
            Ok(transport) => Gate::open(self.address, *transport).map_err(failed),
            Err(reason) => Ok(Gate::without_rdma(reason)),
        }
    }

    fn admit(gate: &Gate, queue: u16) -> Ticket {
        gate.admit(queue)
    }

    fn fence(gate: &Gate) {
        gate.fence();
    }

    fn spare_bytes(&self) -> u64 {
        memory::available_bytes().map_or(u64::MAX, |bytes| bytes.saturating_sub(HOST_MARGIN_BYTES))
    }

    fn check_limit(&self, lend_bytes: u64) -> Result<(), Refusal> {
        let ram_bytes = memory::total_bytes().map_err(failed)?;
        if lend_bytes > ram_bytes {
            return Err(failed(format!("its host has only {} of RAM", Bytes(ram_bytes))));
        }
        harden::check_growth(lend_bytes.saturating_sub(self.first_lend_bytes)).map_err(failed)
    }
}

async fn lend(registrar: Registrar, bytes: u64) -> Result<Slab, Refusal> {
    let bytes = usize::try_from(bytes).map_err(failed)?;
    spawn_blocking(move || registrar.lend(bytes).map_err(failed)).await.map_err(failed)?
}

fn failed(error: impl Display) -> Refusal {
    log::warn!("{error}");
    Refusal::Failed(Remark(error.to_string()))
}
