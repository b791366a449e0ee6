//! The simulated transport for data connections. Nothing moves on it until the simulator says so.
//!
//! This transport does the worst that the contract allows: writes land in parts, they go on landing
//! after their connection is halted, and a freed slab's key is the very next to be used again.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use swapmeet_lab::PAGE;
use swapmeet_protocol::{PeerText, RemoteAddr, Ticket, Token};
use swapmeet_transport::{
    Connection, DeferredDrop, Direction, Fault, Loan, Tag, Transfer, Watchdog,
};

use super::Bug;
use super::tap::Tap;

/// A simulated gate: one volume's slabs on one donor, and the connections that may reach them.
#[derive(Clone, Default)]
pub(crate) struct Gate(Arc<Mutex<GateState>>);

#[derive(Default)]
struct GateState {
    /// For each slab's key: the slab's size, and its written pages by address.
    slabs: BTreeMap<u32, (u64, BTreeMap<u64, Vec<u8>>)>,
    /// For each queue: the token of its latest ticket, and whether that token has been used.
    inbound: BTreeMap<u16, (Token, bool)>,
    /// For each key: how often a slab with that key has been freed.
    frees: BTreeMap<u32, u32>,
    /// The keys and addresses that [`Gate::damage`] has changed, and no write has covered since.
    damaged: Vec<(u32, Range<u64>)>,
    /// True if [`Bug::UncopiedSlab`] is planted.
    skips_copies: bool,
}

/// A lent slab, as its gate and key. Dropping it frees the slab.
pub(crate) struct Slab(Gate, u32);

/// The network between the two ends of one connection. The simulator keeps a clone, with which it
/// delivers, delays or breaks the traffic.
#[derive(Clone)]
pub(crate) struct Wire(Arc<Mutex<WireState>>);

struct WireState {
    gate: Gate,
    token: Token,
    bug: Option<Bug>,
    tap: Option<Tap>,
    /// True if no transfer may reach a slab that has been freed.
    checks_frees: bool,
    requests: VecDeque<Sent>,
    answers: VecDeque<Result<Vec<u8>, Fault>>,
    /// How many of the answers have reached the borrower.
    arrived: usize,
}

/// A request on its way to the donor.
struct Sent {
    direction: Direction,
    remote: RemoteAddr,
    bytes: Vec<u8>,
    /// The key's entry in [`GateState::frees`] when the request was sent.
    frees: Option<u32>,
}

/// The borrower's end of a connection.
struct BorrowerEnd {
    wire: Wire,
    /// Transfers that have been started and have not ended, oldest first. `None` is a probe, which
    /// checks that the donor of an idle connection still answers.
    work: VecDeque<Option<Transfer>>,
    /// How many entries at the front of `work` have been sent.
    sent: usize,
    watchdog: Watchdog,
}

impl Slab {
    pub(super) fn copy_from(&self, shorter: &Self) {
        let GateState { slabs, skips_copies, .. } = &mut *self.0.0.lock();
        let pages = slabs[&shorter.1].1.clone();
        if !*skips_copies {
            slabs.entry(self.1).and_modify(|slab| slab.1 = pages);
        }
    }
}

impl Gate {
    pub(crate) fn lend(&self, bytes: u64) -> (Slab, RemoteAddr) {
        let slabs = &mut self.0.lock().slabs;
        let key = (0..).find(|key| !slabs.contains_key(key)).unwrap_or_default();
        slabs.insert(key, (bytes, BTreeMap::new()));
        (Slab(self.clone(), key), RemoteAddr { address: 0, key })
    }

    pub(crate) fn admit(&self, queue: u16) -> Ticket {
        let token = Token::random();
        self.0.lock().inbound.insert(queue, (token, false));
        Ticket { token, rdma: Err(PeerText(String::new())), has_tcp: true }
    }

    pub(crate) fn slabs(&self) -> usize {
        self.0.lock().slabs.len()
    }

    pub(super) fn skip_copies(&self) {
        self.0.lock().skips_copies = true;
    }

    pub(crate) fn fence(&self) {
        self.0.lock().inbound.clear();
    }

    pub(crate) fn redeem(
        &self,
        token: Token,
        bug: Option<Bug>,
        now: Instant,
    ) -> Option<(Box<dyn Connection>, Wire)> {
        self.0.lock().inbound.values_mut().find(|it| **it == (token, false))?.1 = true;
        let (requests, answers, work) = Default::default();
        let wire = Wire(Arc::new(Mutex::new(WireState {
            gate: self.clone(),
            token,
            bug,
            tap: None,
            checks_frees: false,
            requests,
            answers,
            arrived: 0,
        })));
        let watchdog = Watchdog::new(now, Duration::from_secs(1));
        Some((Box::new(BorrowerEnd { wire: wire.clone(), work, sent: 0, watchdog }), wire))
    }

    /// Calls `look` with the page at `place`, which `look` may change. Returns `None` if `place` is
    /// in no slab.
    pub(crate) fn with_page<T>(
        &self,
        place: RemoteAddr,
        look: impl FnOnce(&mut [u8]) -> T,
    ) -> Option<T> {
        let mut state = self.0.lock();
        let (_, pages) =
            state.slabs.get_mut(&place.key).filter(|(bytes, _)| place.address < *bytes)?;
        if let Some(page) = pages.get_mut(&place.address) {
            return Some(look(page));
        }
        let mut page = [0; PAGE];
        let seen = look(&mut page);
        if page != [0; PAGE] {
            pages.insert(place.address, page.to_vec());
        }
        Some(seen)
    }

    /// The `bytes` at `place`, which must be in a slab.
    pub(super) fn peek(&self, place: RemoteAddr, bytes: usize) -> Vec<u8> {
        let mut found = vec![0; bytes];
        self.copy(Direction::Read, place, &mut found);
        found
    }

    /// Puts `bytes` at `place`, as a fault of the donor's memory.
    pub(super) fn damage(&self, place: RemoteAddr, bytes: &mut [u8]) {
        self.copy(Direction::Write, place, bytes);
        self.0.lock().damaged.push((place.key, place.address..place.address + bytes.len() as u64));
    }

    /// True if some of the `bytes` at `place` are as [`Self::damage`] has left them.
    pub(super) fn is_damaged(&self, place: RemoteAddr, bytes: usize) -> bool {
        self.0.lock().damaged.iter().any(|(key, it)| {
            *key == place.key && it.start < place.address + bytes as u64 && place.address < it.end
        })
    }

    fn copy(&self, direction: Direction, remote: RemoteAddr, bytes: &mut [u8]) {
        let skipped = remote.address % PAGE as u64;
        let first_page = RemoteAddr { address: remote.address - skipped, ..remote };
        let skipped = usize::try_from(skipped).expect("it is less than a page");
        let (first, rest) = bytes.split_at_mut(bytes.len().min(PAGE - skipped));
        let parts = [(first, skipped)].into_iter().chain(rest.chunks_mut(PAGE).map(|it| (it, 0)));
        for ((part, start), offset) in parts.zip((0..).step_by(PAGE)) {
            self.with_page(first_page.offset(offset), |page| match direction {
                Direction::Read => part.copy_from_slice(&page[start..][..part.len()]),
                Direction::Write => page[start..][..part.len()].copy_from_slice(part),
            });
        }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let mut gate = self.0.0.lock();
        gate.slabs.remove(&self.1);
        gate.damaged.retain(|(key, _)| *key != self.1);
        *gate.frees.entry(self.1).or_default() += 1;
    }
}

impl Wire {
    /// Shows every transfer to `tap` from now on, and with `checks_frees` checks that none goes to
    /// a freed slab.
    pub(super) fn watch(&self, tap: Option<Tap>, checks_frees: bool) {
        let mut state = self.0.lock();
        (state.tap, state.checks_frees) = (tap, checks_frees);
    }

    /// True if the borrower still has its end, or if requests that it sent may still land.
    pub(crate) fn is_alive(&self) -> bool {
        Arc::strong_count(&self.0) > 1 || !self.0.lock().requests.is_empty()
    }

    pub(crate) fn is_halted(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// True if a fault is on its way to the borrower's end.
    pub(crate) fn is_failing(&self) -> bool {
        !self.is_halted() && self.0.lock().answers.iter().any(Result::is_err)
    }

    /// Has the donor carry out the oldest request. Returns false if there is none.
    pub(crate) fn deliver_request(&self) -> bool {
        let mut traffic = self.0.lock();
        let is_halted = self.is_halted();
        let Some(mut request) = traffic.requests.pop_front() else { return false };
        let direction = request.direction;
        let answer = traffic.apply(&mut request, is_halted).map(|()| request.bytes);
        if answer.is_err() {
            traffic.requests.clear();
        }
        if direction == Direction::Read || traffic.bug != Some(Bug::EarlyAcknowledgement) {
            traffic.answers.push_back(answer);
        }
        true
    }

    /// If the oldest request is a write, lands only its first `bytes`. The request stays queued,
    /// and may land in full later.
    pub(crate) fn tear(&self, bytes: usize) {
        let traffic = self.0.lock();
        if let Some(write) = traffic.requests.front().filter(|it| it.direction == Direction::Write)
        {
            let bytes = write.bytes[..bytes.min(write.bytes.len())].to_vec();
            let _ = traffic.apply(&mut Sent { bytes, ..*write }, self.is_halted());
        }
    }

    pub(crate) fn deliver_answers(&self) {
        let mut traffic = self.0.lock();
        traffic.arrived = traffic.answers.len();
    }

    /// Makes the borrower's end fail at its next poll. Requests that it has sent may still land.
    pub(crate) fn fail(&self, fault: Fault) {
        let mut traffic = self.0.lock();
        (traffic.answers, traffic.arrived) = ([Err(fault)].into(), 1);
    }
}

impl WireState {
    fn apply(&self, request: &mut Sent, is_halted: bool) -> Result<(), Fault> {
        let Sent { direction, remote, frees, ref mut bytes } = *request;
        let mut gate = self.gate.0.lock();
        let is_admitted = gate.inbound.values().any(|it| it.0 == self.token);
        if !is_admitted && self.bug != Some(Bug::NoFencing) {
            return Err(Fault::HungUp);
        }
        let size = gate.slabs.get(&remote.key).map_or(0, |slab| slab.0);
        let end = remote.address.saturating_add(bytes.len() as u64);
        if self.checks_frees && is_admitted && !bytes.is_empty() {
            // A request that its sender has given up on may find its slab gone, but a write must
            // never find another slab in that place.
            let is_same_slab = end <= size && gate.frees.get(&remote.key).copied() == frees;
            let is_harmless = is_halted && (size == 0 || direction == Direction::Read);
            assert!(is_same_slab || is_harmless, "G7: a {direction:?} has reached a freed slab");
        }
        if !bytes.is_empty() && end > size {
            return Err(Fault::Refused);
        }
        if direction == Direction::Write {
            let is_covered = |it: &Range<u64>| remote.address <= it.start && it.end <= end;
            gate.damaged.retain(|(key, it)| *key != remote.key || !is_covered(it));
        }
        drop(gate);
        self.gate.copy(direction, remote, bytes);
        Ok(())
    }

    fn send(&mut self, direction: Direction, remote: RemoteAddr, bytes: &[u8]) {
        if let Some(tap) = self.tap.as_ref().filter(|_| !bytes.is_empty()) {
            tap.see(direction, remote, bytes);
        }
        let frees = self.gate.0.lock().frees.get(&remote.key).copied();
        self.requests.push_back(Sent { direction, remote, bytes: bytes.to_vec(), frees });
    }
}

impl BorrowerEnd {
    fn finish(&mut self, answer: &[u8], done: &mut dyn FnMut(Tag)) {
        self.sent -= 1;
        if let Some(Transfer { tag, direction, mut local, .. }) = self.work.pop_front().flatten() {
            if direction == Direction::Read {
                bytes_of(&mut local).copy_from_slice(answer);
            }
            drop(local);
            done(tag);
        }
    }

    fn is_writing(&self) -> bool {
        self.sent > 0 && matches!(self.work[0], Some(Transfer { direction: Direction::Write, .. }))
    }
}

impl Connection for BorrowerEnd {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn start(&mut self, transfer: Transfer) {
        self.work.push_back(Some(transfer));
    }

    fn flush(&mut self, now: Instant) -> Result<(), Fault> {
        if self.sent == 0 && !self.work.is_empty() {
            self.watchdog.begin(now);
        }
        let mut traffic = self.wire.0.lock();
        for work in self.work.range(self.sent..) {
            let Some(Transfer { direction, remote, local, .. }) = work else {
                traffic.send(Direction::Read, RemoteAddr::default(), &[]);
                continue;
            };
            // SAFETY: the loan reserves these bytes for this connection, and the transfer in `work`
            // keeps the loan alive while they are copied.
            let bytes = unsafe { slice::from_raw_parts(local.start(), local.bytes()) };
            traffic.send(*direction, *remote, bytes);
        }
        self.sent = self.work.len();
        Ok(())
    }

    fn poll(&mut self, now: Instant, done: &mut dyn FnMut(Tag)) -> Result<(), Fault> {
        let wire = self.wire.clone();
        let mut traffic = wire.0.lock();
        let mut health = Ok(());
        while health.is_ok() {
            if traffic.bug == Some(Bug::EarlyAcknowledgement) && self.is_writing() {
                self.finish(&[], done);
            } else if let Some(left) = traffic.arrived.checked_sub(1) {
                traffic.arrived = left;
                let answer = traffic.answers.pop_front().unwrap_or(Err(Fault::Refused));
                health = answer.map(|answer| self.finish(&answer, done));
                self.watchdog.progress(now);
            } else {
                break;
            }
        }
        if self.work.is_empty() && self.watchdog.wants_probe(now) {
            self.work.push_back(None);
        }
        health = health.and(if self.sent > 0 { self.watchdog.check(now) } else { Ok(()) });
        while health.is_err()
            && traffic.bug == Some(Bug::MissedWriteStaysCurrent)
            && self.is_writing()
        {
            self.finish(&[], done);
        }
        health
    }

    fn halt(self: Box<Self>) -> DeferredDrop {
        None
    }
}

/// The bytes of `loan`, for a simulated NIC or origin to read or fill.
pub(crate) fn bytes_of(loan: &mut Loan) -> &mut [u8] {
    // SAFETY: the loan reserves these bytes for its holder, the slice borrows the loan mutably, and
    // the simulator has only one thread.
    unsafe { slice::from_raw_parts_mut(loan.start(), loan.bytes()) }
}
