//! Carries out borrowers' requests, with real memory and as the ledger decides.

use std::cell::{RefCell, RefMut};
use std::fmt::Display;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::{Duration, Instant};

use memserver::{Ledger, Premises, SessionId, Step};
use swapmeet_allocator::Strain;
use swapmeet_host::{Transport, harden, heap, memory};
use swapmeet_protocol::{Bytes, Pass, Refusal, Region, Remark, Reply, Request, Ticket};
use swapmeet_transport::{Gate, Registrar, Slab};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::gossip::Gossip;
use crate::pressure::Gauge;

/// What a grant must leave the host in any case, so that lending never calls on its OOM killer.
const LEAST_FLOOR_BYTES: u64 = 8 << 20;
/// How often the floor is checked, and how often the host's strain.
const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_SENSE: u32 = 5;

pub(crate) struct Donor {
    gossip: Rc<Gossip>,
    gauge: Rc<Gauge>,
    ledger: RefCell<Ledger<ThisHost>>,
}

pub(crate) struct ThisHost {
    address: SocketAddr,
    /// Or why it can only be TCP.
    transport: Result<Transport, String>,
    /// What the memlock limit has been checked for.
    first_lend_bytes: u64,
    gauge: Rc<Gauge>,
    floor_bytes: u64,
}

impl Donor {
    pub(crate) fn new(
        gossip: Rc<Gossip>,
        transport: Result<Transport, String>,
        lend_bytes: u64,
        keep_free_bytes: Option<u64>,
    ) -> Self {
        let (identity, gauge) = (gossip.identity(), Rc::new(Gauge::new()));
        let floor_bytes = keep_free_bytes.unwrap_or(gauge.room().total_bytes / 10);
        let host = ThisHost {
            address: identity.address,
            transport,
            first_lend_bytes: lend_bytes,
            gauge: gauge.clone(),
            floor_bytes: floor_bytes.max(LEAST_FLOOR_BYTES),
        };
        Self { gossip, gauge, ledger: RefCell::new(Ledger::new(host, identity, lend_bytes)) }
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
                let lent = lend(registrar, bytes).await;
                self.ledger().settle(session, lent)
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

    /// Lets leases run and prices move, for ever. Time for which it was frozen does not count.
    pub(crate) async fn keep_time(&self) {
        let (mut last, mut since, mut was_short) = (self.gauge.counters(), Instant::now(), false);
        loop {
            let donor = self.ledger().describe();
            self.ledger().set_leads(self.gossip.advertise(donor.advert()));
            if !std::mem::replace(&mut was_short, donor.excess_bytes > 0) && was_short {
                let bytes = Bytes(donor.excess_bytes);
                log::warn!("wanting {bytes} back, which stays until other donors have room for it");
            }
            for _ in 0..TICKS_PER_SENSE {
                sleep(TICK).await;
                self.ledger().pass(TICK);
                self.free().await;
            }
            let (counters, room) = (self.gauge.counters(), self.gauge.room());
            self.ledger().sense(Strain {
                time: std::mem::replace(&mut since, Instant::now()).elapsed(),
                refaults: counters.refaults.saturating_sub(last.refaults),
                stalled: counters.stalled.saturating_sub(last.stalled),
                own_bytes: room.available_bytes.saturating_sub(room.free_bytes),
                // Reclaim keeps a little free even on a host that is thrashing.
                is_idle: room.free_bytes > room.total_bytes / 8,
            });
            self.free().await;
            last = counters;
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

    fn spare_bytes(&self) -> i64 {
        self.gauge.room().available_bytes.cast_signed().saturating_sub_unsigned(self.floor_bytes)
    }

    fn check_limit(&self, lend_bytes: u64) -> Result<(), Refusal> {
        let ram_bytes = memory::total_bytes().map_err(failed)?;
        if lend_bytes > ram_bytes {
            return Err(failed(format!(
                "its host has only {} of RAM. Lend less",
                Bytes(ram_bytes)
            )));
        }
        harden::check_growth(lend_bytes.saturating_sub(self.first_lend_bytes)).map_err(failed)
    }
}

async fn lend(registrar: Registrar, bytes: u64) -> Result<(Slab, Region), Refusal> {
    let bytes = usize::try_from(bytes).map_err(failed)?;
    let slab =
        spawn_blocking(move || registrar.lend(bytes)).await.map_err(failed)?.map_err(failed)?;
    let region = slab.region();
    Ok((slab, region))
}

fn failed(error: impl Display) -> Refusal {
    log::warn!("{error}");
    Refusal::Failed(Remark(error.to_string()))
}
