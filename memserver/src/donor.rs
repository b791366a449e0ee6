//! Carries out borrowers' requests, with real memory and as the ledger allows.

use std::cell::RefCell;
use std::fmt::Display;
use std::net::SocketAddr;

use swapmeet_host::{heap, memory};
use swapmeet_protocol::limits::MAX_QUEUES;
use swapmeet_protocol::{Bytes, DonorInfo, Incarnation, Name, Refusal, Reply, Request, VolumeId};
use swapmeet_transport::rdma::{Gate, Slab};
use tokio::task::spawn_blocking;

use crate::ledger::{Holding, Ledger, SessionId};

/// What a grant must leave the host, so that lending never calls on its OOM killer.
const HOST_MARGIN_BYTES: u64 = 8 << 20;

pub(crate) struct Donor {
    name: Name,
    zone: Name,
    incarnation: Incarnation,
    ledger: RefCell<Ledger<Gate, Slab>>,
}

impl Donor {
    pub(crate) fn new(name: Name, zone: Name, lend_bytes: u64) -> Self {
        let ledger = RefCell::new(Ledger::new(lend_bytes));
        Self { name, zone, incarnation: Incarnation::random(), ledger }
    }

    /// Answers a request that came to the address `local`.
    pub(crate) async fn answer(
        &self,
        session: SessionId,
        local: SocketAddr,
        request: Request,
    ) -> Result<Reply, Refusal> {
        match request {
            Request::Describe => return Ok(Reply::Donor(self.describe())),
            Request::Grant { volume, slab, bytes } => return self.grant(volume, slab, bytes).await,
            Request::Connect { queue: MAX_QUEUES.., .. } => return Err(Refusal::Invalid),
            Request::Connect { volume, queue } => {
                return Ok(Reply::Ticket(self.ledger.borrow_mut().get(volume)?.gate.admit(queue)));
            }
            Request::Open { volume, name } => {
                let gate = Gate::open(local).map_err(failed)?;
                self.ledger.borrow_mut().open(session, volume, name, gate)?;
            }
            Request::Commit(volume) => {
                let mut ledger = self.ledger.borrow_mut();
                let Holding { name, bytes, .. } = ledger.commit(volume)?;
                log::info!("lent {} to {name}", Bytes(*bytes));
                heap::reserve();
            }
            Request::Release(volume) => self.release(volume).await?,
        }
        Ok(Reply::Done)
    }

    pub(crate) async fn end_session(&self, session: SessionId) {
        let volumes = self.ledger.borrow().uncommitted(session);
        for volume in volumes {
            let _ = self.release(volume).await;
        }
    }

    /// Takes no new slabs from now on.
    pub(crate) fn stop(&self) {
        self.ledger.borrow_mut().stop();
    }

    pub(crate) fn volumes(&self) -> Vec<String> {
        self.ledger.borrow().names().map(Name::to_string).collect()
    }

    fn describe(&self) -> DonorInfo {
        let ledger = self.ledger.borrow();
        DonorInfo {
            name: self.name.clone(),
            zone: self.zone.clone(),
            incarnation: self.incarnation,
            lend_bytes: ledger.lend_bytes(),
            held_bytes: ledger.held_bytes(),
            free_bytes: ledger.free_bytes(spare_bytes()),
        }
    }

    async fn grant(&self, volume: VolumeId, slab: u32, bytes: u64) -> Result<Reply, Refusal> {
        let size = usize::try_from(bytes).map_err(|_| Refusal::Invalid)?;
        let registrar =
            self.ledger.borrow_mut().reserve(volume, slab, bytes, spare_bytes())?.registrar();
        let lent = spawn_blocking(move || registrar.lend(size).map_err(failed)).await;
        let lent = lent.map_err(failed).flatten();
        let region = lent.as_ref().map(Slab::region).map_err(Refusal::clone);
        self.ledger.borrow_mut().settle(volume, slab, bytes, lent.ok())?;
        region.map(Reply::Granted)
    }

    async fn release(&self, volume: VolumeId) -> Result<(), Refusal> {
        let Holding { name, bytes, gate, slabs, .. } = self.ledger.borrow_mut().release(volume)?;
        // The holder is cut off before its memory can be anybody else's (G7).
        drop(gate);
        spawn_blocking(move || drop(slabs)).await.map_err(failed)?;
        log::info!("took {} back from {name}", Bytes(bytes));
        Ok(())
    }
}

fn spare_bytes() -> u64 {
    memory::available_bytes().map_or(u64::MAX, |bytes| bytes.saturating_sub(HOST_MARGIN_BYTES))
}

fn failed(error: impl Display) -> Refusal {
    log::warn!("{error}");
    Refusal::Failed(error.to_string())
}
