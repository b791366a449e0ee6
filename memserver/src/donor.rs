//! Carries out borrowers' requests, with real memory and as the ledger allows.

use std::cell::{RefCell, RefMut};
use std::fmt::Display;
use std::net::TcpStream;
use std::rc::Rc;

use swapmeet_host::{Transport, heap, memory};
use swapmeet_protocol::limits::MAX_QUEUES;
use swapmeet_protocol::{
    Bytes, DonorInfo, Pass, Refusal, Region, Remark, Reply, Request, Ticket, VolumeId,
};
use swapmeet_transport::{Gate, Slab};
use tokio::task::spawn_blocking;

use crate::gossip::Gossip;
use crate::ledger::{Fence, Holding, Ledger, SessionId};

/// What a grant must leave the host, so that lending never calls on its OOM killer.
const HOST_MARGIN_BYTES: u64 = 8 << 20;

pub(crate) struct Donor {
    gossip: Rc<Gossip>,
    /// Or why it can only be TCP.
    transport: Result<Transport, String>,
    ledger: RefCell<Ledger<Gate, Slab>>,
}

impl Donor {
    pub(crate) fn new(
        gossip: Rc<Gossip>,
        transport: Result<Transport, String>,
        lend_bytes: u64,
    ) -> Self {
        Self { gossip, transport, ledger: RefCell::new(Ledger::new(lend_bytes)) }
    }

    pub(crate) async fn answer(
        &self,
        session: SessionId,
        request: Request,
    ) -> Result<Reply, Refusal> {
        let done = |()| Reply::Done;
        match request {
            Request::Describe => Ok(Reply::Donor(self.describe())),
            Request::Meet(members) => Ok(Reply::Members(self.gossip.meet(members))),
            Request::List => Ok(Reply::Volumes(self.ledger().listings())),
            Request::Fetch(volume) => {
                self.ledger().get(volume)?.record().cloned().map(Reply::Record)
            }
            Request::Reserve(name) => self.ledger().reserve_name(session, name).map(done),
            Request::Open(volume) => self.ledger().open(session, volume, self.gate()?).map(done),
            Request::Grant { volume, slab, bytes } => {
                self.grant(volume, slab, bytes).await.map(Reply::Granted)
            }
            Request::Store(record) => self
                .ledger()
                .store(session, record)
                .map(|(gate, fence)| apply(fence, gate))
                .map(done),
            Request::Commit(volume) => self.commit(volume).map(done),
            Request::Lock(volume) => {
                self.ledger().get(volume)?.lock(session).cloned().map(Reply::Record)
            }
            Request::Connect { volume, generation, queue } => {
                self.admit(volume, generation, queue).map(Reply::Ticket)
            }
            Request::SaveChecksums { volume, generation, slab, table } => {
                self.as_writer(volume, generation, |it| it.save_checksums(slab, table)).map(done)
            }
            Request::LoadChecksums { volume, slab } => {
                Ok(Reply::Checksums(self.ledger().get(volume)?.checksums(slab)?.to_vec()))
            }
            Request::Release(volume) => {
                let holding = self.ledger().release(volume)?;
                free(holding).await;
                Ok(Reply::Done)
            }
        }
    }

    /// Serves a TCP data connection if its pass is good, and closes it otherwise.
    pub(crate) fn enter(&self, Pass { volume, token }: Pass, stream: TcpStream) {
        if let Ok(holding) = self.ledger().get(volume)
            && let Err(error) = holding.gate.enter(token, stream)
        {
            log::warn!("a data connection could not be accepted: {error}");
        }
    }

    pub(crate) async fn end_session(&self, session: SessionId) {
        let uncommitted = self.ledger().end_session(session);
        for holding in uncommitted {
            free(holding).await;
        }
    }

    /// Takes no new slabs from now on.
    pub(crate) fn stop(&self) {
        self.ledger().stop();
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ledger().is_empty()
    }

    pub(crate) fn volumes(&self) -> Vec<String> {
        self.ledger().listings().iter().map(|volume| volume.name.to_string()).collect()
    }

    fn ledger(&self) -> RefMut<'_, Ledger<Gate, Slab>> {
        self.ledger.borrow_mut()
    }

    fn describe(&self) -> DonorInfo {
        let ledger = self.ledger();
        DonorInfo {
            identity: self.gossip.identity(),
            is_stopping: ledger.is_stopping(),
            lend_bytes: ledger.lend_bytes(),
            held_bytes: ledger.held_bytes(),
            free_bytes: ledger.free_bytes(spare_bytes()),
        }
    }

    fn gate(&self) -> Result<Gate, Refusal> {
        match &self.transport {
            Ok(transport) => Gate::open(self.gossip.identity().address, *transport).map_err(failed),
            Err(reason) => Ok(Gate::without_rdma(reason)),
        }
    }

    async fn grant(&self, volume: VolumeId, slab: u32, bytes: u64) -> Result<Region, Refusal> {
        let size = usize::try_from(bytes).map_err(|_| Refusal::Invalid)?;
        let registrar = self.ledger().reserve(volume, slab, bytes, spare_bytes())?.registrar();
        let lent = spawn_blocking(move || registrar.lend(size).map_err(failed)).await;
        let lent = lent.map_err(failed).flatten();
        let region = lent.as_ref().map(Slab::region).map_err(Refusal::clone);
        self.ledger().get(volume)?.settle(slab, lent.ok())?;
        region
    }

    fn commit(&self, volume: VolumeId) -> Result<(), Refusal> {
        let mut ledger = self.ledger();
        let holding = ledger.get(volume)?;
        holding.commit()?;
        log::info!("lent {} to {}", Bytes(holding.bytes()), holding.record()?.name);
        heap::reserve();
        Ok(())
    }

    fn admit(&self, volume: VolumeId, generation: u64, queue: u16) -> Result<Ticket, Refusal> {
        if queue >= MAX_QUEUES {
            return Err(Refusal::Invalid);
        }
        self.as_writer(volume, generation, |holding| Ok(holding.gate.admit(queue)))
    }

    /// Does `work` for the writer of `generation`, unless that has been fenced.
    fn as_writer<T>(
        &self,
        volume: VolumeId,
        generation: u64,
        work: impl FnOnce(&mut Holding<Gate, Slab>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut ledger = self.ledger();
        let holding = ledger.get(volume)?;
        apply(holding.admit(generation)?, &holding.gate);
        work(holding)
    }
}

fn apply(fence: Fence, gate: &Gate) {
    if fence == Fence::Needed {
        gate.fence();
    }
}

async fn free(holding: Holding<Gate, Slab>) {
    if let Ok(record) = holding.record() {
        log::info!("took {} back from {}", Bytes(holding.bytes()), record.name);
    }
    let slabs = holding.into_slabs();
    let _ = spawn_blocking(move || drop(slabs)).await;
}

fn spare_bytes() -> u64 {
    memory::available_bytes().map_or(u64::MAX, |bytes| bytes.saturating_sub(HOST_MARGIN_BYTES))
}

fn failed(error: impl Display) -> Refusal {
    log::warn!("{error}");
    Refusal::Failed(Remark(error.to_string()))
}
