//! The donor's I/O around the [`Ledger`]: allocates and frees real memory as the ledger decides,
//! and feeds the ledger with time and with the host's memory pressure.

use std::cell::{RefCell, RefMut};
use std::fmt::Display;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::{Duration, Instant};

use memserver::{DonorHost, Ledger, SessionId, Step};
use swapmeet_allocator::Shortage;
use swapmeet_host::pressure::MemoryMonitor;
use swapmeet_host::{harden, heap, memory};
use swapmeet_protocol::{
    Accounts, Bytes, Fingerprint, Incarnation, Pass, PeerText, Refusal, RemoteAddr, Reply, Request,
    Ticket, VolumeId,
};
use swapmeet_transport::rdma::RdmaError;
use swapmeet_transport::{Gate, Registrar, Slab, Transport};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::gossip::{Gossip, Tombstones};
use crate::keys::Keys;

/// The lowest floor, whatever `--keep-free` says. The floor is the available RAM that grants must
/// leave the host, so that lending never triggers its OOM killer.
const MIN_FLOOR_BYTES: u64 = 8 << 20;
/// How often the ledger is told that time has passed, and checks the host's available RAM.
const TICK: Duration = Duration::from_millis(200);
/// The host's memory pressure is sampled once in this many ticks.
const TICKS_PER_SAMPLE: u32 = 5;

/// The running donor, shared by all the tasks of the daemon's main thread.
pub(crate) struct Donor {
    pub(crate) gossip: Rc<Gossip>,
    pub(crate) keys: Keys,
    monitor: Rc<MemoryMonitor>,
    ledger: RefCell<Ledger<ThisHost>>,
}

/// The real [`DonorHost`]: this machine's memory and network. Tests and the simulator have others.
pub(crate) struct ThisHost {
    address: SocketAddr,
    /// The transports that may be offered, or the reason why only TCP is possible.
    transport: Result<Transport, String>,
    /// The `--lend` value at startup, for which the memlock limit has already been checked.
    initial_lend_bytes: u64,
    monitor: Rc<MemoryMonitor>,
    /// The RAM to keep available on this host: `--keep-free` or its default.
    floor_bytes: u64,
}

impl Donor {
    pub(crate) fn new(
        gossip: Rc<Gossip>,
        keys: Keys,
        transport: Result<Transport, String>,
        lend_bytes: u64,
        keep_free_bytes: Option<u64>,
    ) -> io::Result<Self> {
        let (identity, monitor) = (gossip.identity(), Rc::new(MemoryMonitor::new()?));
        let floor_bytes = choose_floor(keep_free_bytes, monitor.stats()?.total_bytes);
        let host = ThisHost {
            address: identity.address,
            transport,
            initial_lend_bytes: lend_bytes,
            monitor: monitor.clone(),
            floor_bytes,
        };
        Ok(Self {
            gossip,
            keys,
            monitor,
            ledger: RefCell::new(Ledger::new(host, identity, lend_bytes)),
        })
    }

    /// Serves one control request, whose channel was made with `key`. Slabs that the request frees
    /// are unmapped before any new slab is allocated.
    pub(crate) async fn answer(
        &self,
        session: SessionId,
        key: Fingerprint,
        request: Request,
    ) -> Result<Reply, Refusal> {
        let mut connecting = None;
        match request {
            Request::Meet(members) => return Ok(Reply::Members(self.gossip.meet(members))),
            Request::Accounts => return Ok(Reply::Accounts(self.accounts())),
            Request::Fence { volume, .. } => {
                self.ledger().check_quorum(session, volume, &self.gossip.members())?
            }
            Request::Connect { volume, queue, .. } => connecting = Some((volume, queue)),
            _ => {}
        }
        let next = self.ledger().handle(session, request).map(|step| match step {
            Step::Reply(reply) => Ok(*reply),
            Step::Lend(gate, bytes) => Err((gate.registrar(), bytes)),
        });
        if let Some((volume, queue)) = connecting.filter(|_| next.is_ok()) {
            self.ledger().gate(volume).inspect(|gate| gate.note_key(queue, key));
        }
        self.free().await;
        heap::reserve();
        match next? {
            Ok(reply) => Ok(reply),
            Err((registrar, bytes)) => {
                let lent = lend(registrar, bytes).await;
                let is_device_full = lent.as_ref().is_err_and(is_device_full);
                let reply = self.ledger().finish_grant(session, lent.map_err(failed));
                if is_device_full {
                    self.ledger().note_failed_registration();
                }
                reply
            }
        }
    }

    /// Serves a TCP data connection if its [`Pass`] (the credentials that it sent first) has a
    /// valid token, and closes it otherwise.
    pub(crate) fn enter(&self, Pass { volume, token, .. }: Pass, stream: TcpStream) {
        if let Some(Err(error)) = self.ledger().gate(volume).map(|gate| gate.enter(token, stream)) {
            log::warn!("a data connection could not be accepted: {error}");
        }
    }

    pub(crate) async fn end_session(&self, session: SessionId) {
        self.ledger().end_session(session);
        self.free().await;
    }

    /// Runs for ever: ages the leases, samples memory pressure and publishes this donor's prices.
    /// Time is counted in ticks, so leases do not run out while this process is frozen.
    pub(crate) async fn run_ticks(&self) {
        let (mut shortage, mut is_readable, mut was_short) = (Shortage::default(), true, false);
        loop {
            let donor = self.ledger().describe();
            self.ledger().set_adverts(self.gossip.advertise(donor.advert()));
            if !std::mem::replace(&mut was_short, donor.excess_bytes > 0) && was_short {
                let bytes = Bytes(donor.excess_bytes);
                log::warn!("wanting {bytes} back, which stays until other donors have room for it");
            }
            for _ in 0..TICKS_PER_SAMPLE {
                sleep(TICK).await;
                self.ledger().pass(TICK);
                self.free().await;
            }
            let memory = self.monitor.read();
            let was_readable = std::mem::replace(&mut is_readable, memory.is_ok());
            match memory.map(|memory| shortage.observe(memory, Instant::now())) {
                Ok(Some(pressure)) => self.ledger().observe(pressure),
                Err(error) if was_readable => {
                    log::warn!("lending no more, and taking nothing back, while {error}")
                }
                _ => {}
            }
            self.free().await;
        }
    }

    /// Runs for ever: has gossip and the data connections follow the key file.
    pub(crate) async fn follow_keys(&self) {
        let fence =
            |retired| self.ledger().gates().for_each(|it| it.fence_keys(|key| key == retired));
        self.keys.run(|keys| self.gossip.set_keys(keys), fence).await;
    }

    /// The ledger's accounts, with the data connections of the writers that are alive.
    fn accounts(&self) -> Accounts {
        let ledger = self.ledger();
        let mut accounts =
            Accounts { is_key_file_broken: self.keys.is_file_broken(), ..ledger.accounts() };
        for (_, _, account) in ledger.volumes().filter(|it| it.1.is_connected) {
            let keys = ledger.gate(account.volume).map(Gate::keys_in_use).unwrap_or_default();
            accounts
                .connections
                .extend(keys.into_iter().map(|key| (account.usage.owner.clone(), key)));
        }
        accounts.connections.sort();
        accounts.connections.dedup();
        accounts
    }

    pub(crate) fn ledger(&self) -> RefMut<'_, Ledger<ThisHost>> {
        self.ledger.borrow_mut()
    }

    /// Unmaps the slabs that the ledger has freed. That is slow, so it runs on the blocking thread.
    async fn free(&self) {
        let slabs = self.ledger().take_freed();
        if !slabs.is_empty() {
            let _ = spawn_blocking(move || drop(slabs)).await;
        }
    }
}

impl Tombstones for Donor {
    fn learn_deleted(&self, volumes: Vec<VolumeId>) -> Vec<VolumeId> {
        self.ledger().learn_deleted(volumes)
    }

    fn learn_forgotten(&self, donors: &[Incarnation]) -> Vec<Incarnation> {
        self.ledger().learn_forgotten(donors)
    }
}

/// Returns the RAM to keep available on a host or in a cgroup of `total_bytes`. Warns if
/// `--keep-free` is so large or so small that it is probably a mistake.
fn choose_floor(keep_free_bytes: Option<u64>, total_bytes: u64) -> u64 {
    match keep_free_bytes {
        Some(bytes) if bytes >= total_bytes => log::warn!(
            "--keep-free was read as {}, and there is only {} of RAM, so nothing can be lent. \
             Lower it",
            Bytes(bytes),
            Bytes(total_bytes)
        ),
        Some(bytes @ 1..MIN_FLOOR_BYTES) => log::warn!(
            "--keep-free was read as {}, and counts as the least, {}. A number without a unit \
             is bytes",
            Bytes(bytes),
            Bytes(MIN_FLOOR_BYTES)
        ),
        _ => {}
    }
    keep_free_bytes.unwrap_or(total_bytes / 10).max(MIN_FLOOR_BYTES)
}

impl DonorHost for ThisHost {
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

    fn copy(shorter: &Slab, longer: &Slab) {
        longer.copy_from(shorter);
    }

    /// The host's available RAM less its floor, the RAM that it keeps for itself. Returns 0 if the
    /// kernel's figures cannot be read, so that the donor neither lends more nor takes anything
    /// back.
    fn spare_bytes(&self) -> i64 {
        let available_bytes = self.monitor.stats().map(|stats| stats.available_bytes.cast_signed());
        available_bytes.map_or(0, |bytes| bytes.saturating_sub_unsigned(self.floor_bytes))
    }

    fn check_limit(&self, lend_bytes: u64) -> Result<(), Refusal> {
        let ram_bytes = memory::total_bytes().map_err(failed)?;
        if lend_bytes > ram_bytes {
            return Err(failed(format!(
                "its host has only {} of RAM. Lend less",
                Bytes(ram_bytes)
            )));
        }
        harden::check_growth(lend_bytes.saturating_sub(self.initial_lend_bytes)).map_err(failed)
    }
}

/// Allocates and registers a slab. That is slow, so it runs on the blocking thread.
async fn lend(registrar: Registrar, bytes: u64) -> io::Result<(Slab, RemoteAddr)> {
    let bytes = usize::try_from(bytes).map_err(io::Error::other)?;
    let slab = spawn_blocking(move || registrar.lend(bytes)).await??;
    let region = slab.region();
    Ok((slab, region))
}

fn is_device_full(error: &io::Error) -> bool {
    matches!(error.get_ref().and_then(|it| it.downcast_ref()), Some(RdmaError::Exhausted(..)))
}

fn failed(error: impl Display) -> Refusal {
    log::warn!("{error}");
    Refusal::Failed(PeerText(error.to_string()))
}
