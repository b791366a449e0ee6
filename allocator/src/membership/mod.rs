//! Tracks which donors are in the pool, by the SWIM gossip protocol as `foca` implements it.
//!
//! Each donor sees every other as a *peer*, an identity with an *epoch* (a counter that rises when
//! the donor rejoins), in one of these states:
//!
//! ```text
//!            meet or gossip        no answer           timeout
//! (unknown) --------------> alive -----------> suspect -------> down --> (unknown after a day)
//!                                 <-----------
//!                                   refuted
//! ```
//!
//! A suspect peer still counts as up. A peer that leaves goes straight to down.
//!
//! Invariants:
//!
//! - A peer that is down stays down. Its donor rejoins as a new peer, with a higher epoch.
//! - Each address has one peer: the one with the highest epoch, and then the highest incarnation.
//! - Gossip passes only between donors that know each other's incarnation, because each datagram is
//!   encrypted for one recipient. They first learn it when they [meet](Membership::meet) over a
//!   control channel, which is also how a partitioned pool heals.

mod adverts;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::{Duration, Instant};

use foca::{AccumulatingRuntime, Foca, NoCustomBroadcast, OwnedNotification, PostcardCodec};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde::{Deserialize, Serialize};
use swapmeet_protocol::limits::MAX_MEMBERS;
use swapmeet_protocol::{Advert, Identity, Keyring, Member, Name, Seal};

use self::adverts::AdvertTable;

/// The pool size for which SWIM is tuned. Its timings grow only with the logarithm of the size, so
/// one setting serves all likely pools.
const TYPICAL_MEMBERS: NonZeroU32 = NonZeroU32::new(30).unwrap();
/// The most gossip in one datagram. With encryption and headers, this still fits IPv6's minimum
/// MTU.
const MAX_GOSSIP_BYTES: NonZeroUsize = NonZeroUsize::new(1180).unwrap();
/// How long a donor that is down stays in the list of members.
const FORGET_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// One donor's view of the pool.
pub struct Membership {
    swim: Foca<Peer, PostcardCodec, SmallRng, NoCustomBroadcast>,
    output: AccumulatingRuntime<Peer>,
    /// SWIM's pending timers, ordered by when they are due, and then by when they were set.
    timers: BTreeMap<(Instant, u64), foca::Timer<Peer>>,
    timers_set: u64,
    seal: Seal,
    /// The datagrams that repeat the last message under further keys.
    unsent: VecDeque<(SocketAddr, Vec<u8>)>,
    adverts: AdvertTable,
    rng: SmallRng,
}

/// A change in the pool.
#[derive(Debug, PartialEq, Eq)]
pub enum News {
    /// A donor has joined or come back.
    Up(Name),
    /// A donor has left or gone silent.
    Down(Name),
}

/// A donor as SWIM identifies it. SWIM never revives a peer that is down, so a donor rejoins with a
/// higher epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Peer {
    identity: Identity,
    epoch: u64,
}

impl Membership {
    /// Makes the view of a donor that knows no other member yet.
    pub fn new(identity: Identity, keys: &Keyring) -> Self {
        let config = foca::Config {
            max_packet_size: MAX_GOSSIP_BYTES,
            remove_down_after: Some(FORGET_AFTER),
            periodic_announce_to_down_members: None,
            ..foca::Config::new_lan(TYPICAL_MEMBERS)
        };
        let seed = identity.incarnation.0.first_chunk().copied().unwrap_or_default();
        let rng = SmallRng::seed_from_u64(u64::from_le_bytes(seed));
        Self {
            seal: Seal::new(keys, identity.incarnation),
            unsent: VecDeque::new(),
            adverts: AdvertTable::default(),
            rng: rng.clone(),
            swim: Foca::new(Peer { identity, epoch: 0 }, config, rng, PostcardCodec),
            output: AccumulatingRuntime::new(),
            timers: BTreeMap::new(),
            timers_set: 0,
        }
    }

    /// Gossips under `keys` from now on.
    pub fn set_keys(&mut self, keys: &Keyring) {
        self.seal.set_keys(keys);
    }

    /// This donor's own entry in the list of members.
    pub fn own(&self) -> Member {
        self.swim.identity().to_member(true)
    }

    /// This donor, and then all the others that it knows.
    pub fn members(&self) -> Vec<Member> {
        let own = self.own();
        let mut members: Vec<_> = (self.swim.iter_membership_state())
            .filter(|it| it.id().identity.address != own.identity.address)
            .map(|it| it.id().to_member(it.state() != foca::State::Down))
            .take(MAX_MEMBERS - 1)
            .collect();
        members.insert(0, own);
        members
    }

    /// Merges another donor's list of [`members`](Self::members).
    pub fn meet(&mut self, mut members: Vec<Member>, now: Instant) {
        members.truncate(MAX_MEMBERS);
        let own = self.own();
        for Member { identity, epoch, is_up } in members {
            let peer = Peer { identity, epoch };
            let is_known = self.swim.iter_members().any(|it| it.id() == &peer);
            if peer.identity.address == own.identity.address {
                self.supersede(&peer, is_up);
            } else if is_up {
                // Announce this donor to a new peer directly. Otherwise the two might never hear of
                // each other, if the donor that sent the list died now.
                if !is_known {
                    let _ = self.swim.announce(peer.clone(), &mut self.output);
                }
                self.apply(foca::Member::alive(peer), true);
            } else if !is_known {
                // Accept "down" only for a peer that is not known to be up: one that the far side
                // of a partition has given up on may be alive on this side.
                self.apply(foca::Member::down(peer), false);
            }
        }
        self.set_timers(now);
    }

    /// Adds `members` as up, without gossiping about them. Only for simulators, to start with a
    /// pool that has already converged.
    pub fn assume(&mut self, members: Vec<Member>, now: Instant) {
        let peers =
            members.into_iter().map(|Member { identity, epoch, .. }| Peer { identity, epoch });
        let _ = self.swim.apply_many(peers.map(foca::Member::alive), false, &mut self.output);
        self.set_timers(now);
    }

    /// Handles a received datagram. A forged, replayed or garbled datagram changes nothing.
    pub fn handle_datagram(&mut self, datagram: &[u8], now: Instant) {
        if let Some(opened) = self.seal.open(datagram)
            && let Ok((adverts, message)) = postcard::take_from_bytes(&opened)
        {
            self.adverts.merge(adverts, now);
            let _ = self.swim.handle_data(message, &mut self.output);
            self.set_timers(now);
        }
    }

    /// Sets the advert that gossip carries for this donor. Returns the cheapest recent adverts of
    /// other donors.
    pub fn advertise(&mut self, own: Advert, now: Instant) -> Vec<Advert> {
        self.adverts.own = Some(own);
        self.adverts.adverts(now)
    }

    /// Runs the SWIM timers that are due at `now`.
    pub fn handle_time(&mut self, now: Instant) {
        while let Some(timer) = self.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            let _ = self.swim.handle_timer(timer.remove(), &mut self.output);
            self.set_timers(now);
        }
    }

    /// Queues the datagrams that tell other donors that this one is going down.
    pub fn leave(&mut self) {
        let _ = self.swim.leave_cluster(&mut self.output);
    }

    /// When [`Self::handle_time`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|((due, _), _)| *due)
    }

    /// The next datagram to send, with its destination. It holds as many adverts as fit, and then a
    /// SWIM message.
    pub fn poll_datagram(&mut self, now: Instant) -> Option<(SocketAddr, Vec<u8>)> {
        if let Some(next) = self.unsent.pop_front() {
            return Some(next);
        }
        let (Peer { identity, .. }, message) = self.output.to_send()?;
        let adverts = self.adverts.sample(&mut self.rng, now);
        let mut encodings =
            (0..=adverts.len()).rev().flat_map(|it| postcard::to_stdvec(&adverts[..it]));
        let adverts =
            encodings.find(|it| it.len() + message.len() <= MAX_GOSSIP_BYTES.get() + 1)?;
        let datagrams = self.seal.close(identity.incarnation, &[&adverts, &message[..]].concat());
        self.unsent.extend(datagrams.into_iter().map(|it| (identity.address, it)));
        self.unsent.pop_front()
    }

    /// The next change to report.
    pub fn poll_news(&mut self) -> Option<News> {
        std::iter::from_fn(|| self.output.to_notify()).find_map(|notification| match notification {
            OwnedNotification::MemberUp(peer) => Some(News::Up(peer.identity.name)),
            OwnedNotification::MemberDown(peer) => Some(News::Down(peer.identity.name)),
            _ => None,
        })
    }

    /// Raises this donor's epoch (the counter by which the newer of two peers at one address wins),
    /// if need be, to supersede `rival`: a peer's entry for this donor's address, which may be an
    /// earlier incarnation or this one marked as down.
    fn supersede(&mut self, rival: &Peer, is_up: bool) {
        let own = self.swim.identity();
        if rival.epoch >= own.epoch && !(rival == own && is_up) {
            let renewed = Peer { epoch: rival.epoch.saturating_add(1), ..own.clone() };
            let _ = self.swim.change_identity(renewed, &mut self.output);
            // Applying an empty update makes `foca` start probing again after the change of
            // identity.
            let _ = self.swim.apply_many([].into_iter(), false, &mut self.output);
        }
    }

    fn apply(&mut self, member: foca::Member<Peer>, should_broadcast: bool) {
        let _ = self.swim.apply_many([member].into_iter(), should_broadcast, &mut self.output);
    }

    fn set_timers(&mut self, now: Instant) {
        while let Some((delay, timer)) = self.output.to_schedule() {
            self.timers_set += 1;
            self.timers.insert((now + delay, self.timers_set), timer);
        }
    }
}

impl Peer {
    fn to_member(&self, is_up: bool) -> Member {
        Member { identity: self.identity.clone(), epoch: self.epoch, is_up }
    }
}

impl foca::Identity for Peer {
    type Addr = SocketAddr;

    fn renew(&self) -> Option<Self> {
        Some(Self { epoch: self.epoch.saturating_add(1), ..self.clone() })
    }

    fn addr(&self) -> SocketAddr {
        self.identity.address
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        (self.epoch, self.identity.incarnation) > (other.epoch, other.identity.incarnation)
    }
}
