//! The control channels of commands, which run the real code on a paused runtime.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use memserver::SessionId;
use parking_lot::Mutex;
use swapmeet_protocol::{ChannelError, Exchange, Identity, Line, Member, Reply, Request};
use swapmeet_volume::Access;
use tokio::sync::oneshot;

use crate::sim::Bug;
use crate::sim::donor::Donor;
use crate::sim::world::World;

/// Workers number their sessions from 1.
const FIRST_SESSION: u64 = 1 << 32;

#[derive(Default)]
pub(super) struct Switchboard {
    post: Arc<Mutex<Post>>,
    /// The run of a donor that each has reached, or `None` once it has broken.
    sessions: BTreeMap<SessionId, Option<Identity>>,
}

#[derive(Default)]
struct Post {
    sessions: u64,
    packets: Vec<(Ends, Packet)>,
}

#[derive(Clone, Copy)]
struct Ends {
    session: SessionId,
    host: usize,
    donor: usize,
}

enum Packet {
    Request(Box<Request>, oneshot::Sender<Reply>),
    Reply(Box<Reply>, oneshot::Sender<Reply>),
    Close,
}

struct Call(Ends, Arc<Mutex<Post>>);

impl Switchboard {
    pub(super) fn access(&self, host: usize, world: &World) -> Access {
        let post = self.post.clone();
        let dial = move |address: SocketAddr| -> Box<dyn Line> {
            post.lock().sessions += 1;
            let session = SessionId(FIRST_SESSION + post.lock().sessions);
            Box::new(Call(Ends { session, host, donor: address.port().into() }, post.clone()))
        };
        Access::simulated(
            world.donors.iter().map(|it| it.identity.address.into()).collect(),
            Arc::new(dial),
        )
    }

    /// Tells every donor, sooner or later, that a worker's session has ended.
    pub(super) fn close(&self, host: usize, session: SessionId, world: &World) {
        let closes =
            (0..world.donors.len()).map(|donor| (Ends { session, host, donor }, Packet::Close));
        self.post.lock().packets.extend(closes);
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.post.lock().packets.is_empty()
    }

    /// Has a donor give up on one session, and so on its locks.
    pub(super) fn break_one(&mut self, world: &mut World) {
        let place = world.rng.usize(..self.sessions.len().max(1));
        if let Some((&session, donor)) = self.sessions.iter_mut().nth(place)
            && let Some(donor) = donor.take()
        {
            world.donor(&donor).ledger.iter_mut().for_each(|it| it.end_session(session));
        }
    }

    /// Moves some packets on, each session's in order.
    pub(super) fn carry(&mut self, world: &mut World) {
        let (mut held_up, mut left) = (BTreeSet::new(), Vec::new());
        let packets = mem::take(&mut self.post.lock().packets);
        for (ends, packet) in packets {
            let path = world.donors[ends.donor].paths[ends.host];
            let is_open =
                if matches!(packet, Packet::Reply(..)) { path.is_heard } else { path.hears };
            if is_open && !held_up.contains(&ends.session) && world.is_prompt() {
                left.extend(self.deliver(ends, packet, world).map(|reply| (ends, reply)));
            } else {
                held_up.insert(ends.session);
                left.push((ends, packet));
            }
        }
        self.post.lock().packets.splice(..0, left);
    }

    fn deliver(&mut self, ends: Ends, packet: Packet, world: &mut World) -> Option<Packet> {
        let donor = &mut world.donors[ends.donor];
        match packet {
            Packet::Reply(reply, caller) => drop(caller.send(*reply)),
            Packet::Close => {
                self.sessions.remove(&ends.session);
                donor.ledger.iter_mut().for_each(|ledger| ledger.end_session(ends.session));
            }
            Packet::Request(request, caller) => {
                let reached =
                    self.sessions.entry(ends.session).or_insert(Some(donor.identity.clone()));
                reached.as_ref().filter(|it| donor.is(it))?;
                let answer = match *request {
                    Request::Meet(_) => {
                        Ok(Reply::Members(world.donors.iter().map(member).collect()))
                    }
                    Request::Delete(volume) if world.bug == Some(Bug::ForgottenDeletion) => {
                        donor.answer(Request::Release(volume))
                    }
                    request => donor.answer_in(ends.session, request),
                };
                let reply = answer.or_else(|refusal| refusal.map(Reply::Refused).ok_or(())).ok()?;
                return Some(Packet::Reply(reply.into(), caller));
            }
        }
        None
    }
}

impl Line for Call {
    fn exchange(&mut self, request: Request) -> Exchange<'_> {
        let (caller, reply) = oneshot::channel();
        self.1.lock().packets.push((self.0, Packet::Request(request.into(), caller)));
        Box::pin(async { reply.await.map_err(|_| ChannelError::Closed) })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.1.lock().packets.push((self.0, Packet::Close));
    }
}

fn member(donor: &Donor) -> Member {
    Member { identity: donor.identity.clone(), epoch: 0, is_up: donor.ledger.is_some() }
}
