//! The simulated control network. The real driver and the real commands open their sessions on it.
//!
//! Packets of one session stay in order, as on TCP, and wait while their path is cut. A request
//! whose sender has given up or died is still delivered, usually very late.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use fastrand::Rng;
use memserver::SessionId;
use parking_lot::Mutex;
use swapmeet_protocol::{
    ChannelError, Exchange, Host, Identity, Member, Name, Record, Refusal, Reply, Request,
    RpcChannel, Serial, VolumeState,
};
use swapmeet_volume::Access;
use tokio::sync::oneshot;

use super::Bug;
use super::donor::Donor;

/// A session and the host and donor at its ends, which together address a packet.
#[derive(Clone, Copy)]
struct Ends {
    session: SessionId,
    host: usize,
    donor: usize,
    /// False if donors are to refuse this session the volume's name. See [`Network::access`].
    may_reserve: bool,
}

/// The control network, with every packet that has been sent and not delivered. Clones share it.
#[derive(Clone, Default)]
pub(super) struct Network(Arc<Mutex<InFlight>>);

#[derive(Default)]
struct InFlight {
    last_session: u64,
    packets: Vec<(Ends, Packet)>,
    /// The incarnation of a donor that each session has reached, or `None` once the session has
    /// broken.
    sessions: BTreeMap<SessionId, Option<Identity>>,
}

enum Packet {
    Request(Box<Request>, oneshot::Sender<Reply>),
    Reply(Box<Reply>, oneshot::Sender<Reply>),
    Close,
}

/// The borrower's end of a session.
struct Client(Ends, Network);

impl Network {
    /// The [`Access`] through which one boot of a host reaches `donors`.
    ///
    /// If `may_reserve` is false, donors refuse to reserve the volume's name for this host. A
    /// writer that has lost every donor may reserve its name and start again. With rival hosts,
    /// that could be a writer that had been taken over, which is the one exception that G7 states.
    /// So the `rivals` scenario sets `may_reserve` only for `create`.
    pub(super) fn access(
        &self,
        (host, boot): (usize, u128),
        donors: &[Donor],
        may_reserve: bool,
    ) -> Access {
        let network = self.clone();
        let open = move |address: SocketAddr| -> Box<dyn RpcChannel> {
            let (session, donor) = (network.new_session(), address.port().into());
            Box::new(Client(Ends { session, host, donor, may_reserve }, network.clone()))
        };
        let identity = Host {
            name: Name::lossy(&format!("host{host}")),
            machine_id: [0; 16],
            boot_id: boot.to_le_bytes(),
        };
        let join = donors.iter().map(|it| it.identity.address.into()).collect();
        Access::simulated(join, identity, Arc::new(open))
    }

    /// A session id that has not been used. The simulator's own requests use 0.
    pub(super) fn new_session(&self) -> SessionId {
        let mut in_flight = self.0.lock();
        in_flight.last_session += 1;
        SessionId(in_flight.last_session)
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.0.lock().packets.is_empty()
    }

    /// The number of a donor to which a request for a slab is on its way, if there is one.
    #[cfg(test)]
    pub(super) fn donor_awaiting_grant(&self) -> Option<usize> {
        let is_grant = |packet: &Packet| matches!(packet, Packet::Request(it, _) if matches!(**it, Request::Grant { .. }));
        self.0
            .lock()
            .packets
            .iter()
            .find(|(_, packet)| is_grant(packet))
            .map(|(ends, _)| ends.donor)
    }

    /// Breaks a random session at its donor, which releases that session's locks.
    pub(super) fn break_one(&self, donors: &mut [Donor], rng: &mut Rng) {
        let sessions = &mut self.0.lock().sessions;
        let place = rng.usize(..sessions.len().max(1));
        if let Some((&session, donor)) = sessions.iter_mut().nth(place)
            && let Some(donor) = donor.take()
        {
            let ledger = &mut donors[usize::from(donor.address.port())].ledger;
            ledger.iter_mut().for_each(|it| it.end_session(session));
        }
    }

    /// Delivers the packets that `is_due` chooses, if their paths are open. `is_due` is told
    /// whether the packet is a request that its sender has given up on.
    pub(super) fn deliver_some(
        &self,
        donors: &mut [Donor],
        bug: Option<Bug>,
        mut is_due: impl FnMut(bool) -> bool,
    ) {
        let (mut held_up, mut left) = (BTreeSet::new(), Vec::new());
        let packets = mem::take(&mut self.0.lock().packets);
        for (ends, packet) in packets {
            let (donor, path) = (&donors[ends.donor], donors[ends.donor].paths[ends.host]);
            let (is_open, is_abandoned) = match &packet {
                Packet::Request(request, caller) => {
                    (path.to_donor && !donor.delays(request), caller.is_closed())
                }
                Packet::Reply(..) => (path.from_donor, false),
                Packet::Close => (path.to_donor, false),
            };
            if is_open && !held_up.contains(&ends.session) && is_due(is_abandoned) {
                left.extend(self.deliver(ends, packet, donors, bug).map(|reply| (ends, reply)));
            } else {
                held_up.insert(ends.session);
                left.push((ends, packet));
            }
        }
        self.0.lock().packets.splice(..0, left);
    }

    /// Delivers one packet, and returns the donor's reply to it, if any. If a request gets no
    /// reply, its caller sees the session close.
    fn deliver(
        &self,
        ends: Ends,
        packet: Packet,
        donors: &mut [Donor],
        bug: Option<Bug>,
    ) -> Option<Packet> {
        let sessions = &mut self.0.lock().sessions;
        match packet {
            Packet::Reply(reply, caller) => drop(caller.send(*reply)),
            Packet::Close => {
                sessions.remove(&ends.session);
                donors[ends.donor].ledger.iter_mut().for_each(|it| it.end_session(ends.session));
            }
            Packet::Request(request, caller) => {
                let donor = &mut donors[ends.donor];
                let reached =
                    sessions.entry(ends.session).or_insert_with(|| Some(donor.identity.clone()));
                reached.as_ref().filter(|it| donor.is(it))?;
                let answer = match *request {
                    Request::Meet(_) => Ok(Reply::Members(donors.iter().map(member).collect())),
                    Request::Reserve(_) if !ends.may_reserve => Err(Some(Refusal::NameTaken)),
                    Request::Delete(volume) if bug == Some(Bug::ForgottenDeletion) => {
                        donor.answer(Request::Release(volume))
                    }
                    // Only the writer's records are dropped. Step 0 of a claim is the record that
                    // the attach command stores.
                    Request::Store(record)
                        if bug == Some(Bug::UnstoredRecord) && record.sequence.step > 0 =>
                    {
                        Ok(Reply::Done)
                    }
                    Request::Store(record) if bug == Some(Bug::UncopiedSlab) => {
                        donor.gate(record.volume).inspect(|gate| gate.skip_copies());
                        donor.answer_in(ends.session, Request::Store(record))
                    }
                    request => donor.answer_in(ends.session, request),
                };
                let mut reply =
                    answer.or_else(|refusal| refusal.map(Reply::Refused).ok_or(())).ok()?;
                if let Reply::Record(record) | Reply::VolumeState(VolumeState { record, .. }) =
                    &mut reply
                {
                    falsify(record, &donors[ends.donor].identity, bug);
                }
                return Some(Packet::Reply(reply.into(), caller));
            }
        }
        None
    }
}

impl RpcChannel for Client {
    fn exchange(&mut self, request: Request) -> Exchange<'_> {
        let (caller, reply) = oneshot::channel();
        self.1.0.lock().packets.push((self.0, Packet::Request(request.into(), caller)));
        Box::pin(async { reply.await.map_err(|_| ChannelError::Closed) })
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.1.0.lock().packets.push((self.0, Packet::Close));
    }
}

/// Changes a `record` that `donor` is about to report, if `bug` is one that does so.
fn falsify(record: &mut Record, donor: &Identity, bug: Option<Bug>) {
    match bug {
        Some(Bug::AttachPassesForTender) => {
            record.generation = record.generation.min(Serial::first(1));
        }
        Some(Bug::OneDonorIsAQuorum) if record.host.is_none() => {
            record.acting_set.retain(|&it| record.donors[usize::from(it)] == *donor);
        }
        _ => {}
    }
}

fn member(donor: &Donor) -> Member {
    Member { identity: donor.identity.clone(), epoch: 0, is_up: donor.ledger.is_some() }
}
