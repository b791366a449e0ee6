//! The I/O for pool membership: sends and receives gossip datagrams, and uses control channels to
//! join the pool, to find lost members again and to spread [`Tombstones`]: the lists of deleted
//! volumes and departed donors.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use swapmeet_allocator::{Membership, News};
use swapmeet_host::Resolver;
use swapmeet_protocol::{
    Advert, DonorError, Identity, Incarnation, Keyring, Member, Request, Session, VolumeId,
};
use tokio::net::UdpSocket;
use tokio::sync::Notify;
use tokio::time::{sleep, sleep_until, timeout};

/// How often to retry joining the pool, and to send new [`Tombstones`] to the next member.
const CONTACT_INTERVAL: Duration = Duration::from_secs(2);
/// How long a donor that is leaving the pool waits for the others to acknowledge that.
const DEPARTURE_DEADLINE: Duration = Duration::from_secs(2);
/// How long the gossip loop sleeps when no membership timer is set.
const IDLE_WAIT: Duration = Duration::from_secs(60);
/// The size of the receive buffer, which exceeds any datagram that a member sends.
const DATAGRAM_BYTES: usize = 1500;

/// The lists of deleted volumes and of donors that are gone for good. Donors pass these lists to
/// each other, so that they outlast the restart of any one donor.
pub(crate) trait Tombstones {
    /// Merges another donor's list of deleted volumes, and returns this donor's list.
    fn learn_deleted(&self, volumes: Vec<VolumeId>) -> Vec<VolumeId>;
    /// Merges another donor's list of donors that have left or been forgotten, and returns this
    /// donor's list.
    fn learn_forgotten(&self, donors: &[Incarnation]) -> Vec<Incarnation>;
}

/// Drives this donor's [`Membership`] with a UDP socket and the clock.
pub(crate) struct Gossip {
    membership: RefCell<Membership>,
    socket: UdpSocket,
    keys: RefCell<Keyring>,
    /// Wakes the gossip loop after [`Self::meet`], which may have set a timer or queued a datagram.
    wake: Notify,
    /// The last error from joining each address, so that a repeated error is logged only once.
    join_errors: RefCell<HashMap<SocketAddr, String>>,
}

impl Gossip {
    pub(crate) fn new(identity: Identity, socket: UdpSocket, keys: Keyring) -> Self {
        let membership = RefCell::new(Membership::new(identity, &keys));
        Self {
            membership,
            socket,
            keys: keys.into(),
            wake: Notify::new(),
            join_errors: RefCell::default(),
        }
    }

    /// Talks to other donors under `keys` from now on.
    pub(crate) fn set_keys(&self, keys: &Keyring) {
        self.membership.borrow_mut().set_keys(keys);
        self.keys.replace(keys.clone());
    }

    pub(crate) fn identity(&self) -> Identity {
        self.membership.borrow().own().identity
    }

    /// The pool's members, starting with this donor.
    pub(crate) fn members(&self) -> Vec<Member> {
        self.membership.borrow().members()
    }

    /// Merges a peer's list of members, and returns this donor's list.
    pub(crate) fn meet(&self, members: Vec<Member>) -> Vec<Member> {
        self.membership.borrow_mut().meet(members, Instant::now());
        self.wake.notify_one();
        self.membership.borrow().members()
    }

    /// Publishes this donor's advert, and returns the cheapest adverts of other donors.
    pub(crate) fn advertise(&self, own: Advert) -> Vec<Advert> {
        self.membership.borrow_mut().advertise(own, Instant::now())
    }

    /// Sends and receives gossip datagrams for ever.
    pub(crate) async fn run(&self) {
        let mut datagram = [0; DATAGRAM_BYTES];
        loop {
            self.membership.borrow_mut().handle_time(Instant::now());
            self.flush();
            let deadline = self.membership.borrow().deadline();
            tokio::select! {
                Ok(bytes) = self.socket.recv(&mut datagram) => {
                    let received = &datagram[..bytes];
                    self.membership.borrow_mut().handle_datagram(received, Instant::now());
                }
                () = sleep_until(deadline.unwrap_or(Instant::now() + IDLE_WAIT).into()) => {}
                () = self.wake.notified() => {}
            }
        }
    }

    /// Exchanges members and [`Tombstones`] with each of `seeds` that is not known to be up.
    pub(crate) async fn join(&self, seeds: &[SocketAddr], tombstones: &dyn Tombstones) {
        let members = self.membership.borrow().members();
        let is_up = |seed| members.iter().any(|it| it.is_up && it.identity.address == seed);
        let contact = async |&seed: &SocketAddr| {
            let error = self
                .contact(seed, tombstones)
                .await
                .err()
                .map(|it| it.to_string())
                .unwrap_or_default();
            let last = self.join_errors.borrow_mut().insert(seed, error.clone());
            if !error.is_empty() && last.as_ref() != Some(&error) {
                log::warn!("cannot join {seed} yet: {error}");
            }
        };
        join_all(seeds.iter().filter(|&&seed| !is_up(seed)).map(contact)).await;
    }

    /// Runs for ever: contacts the `seeds`, and in each round one member that is down. Such a
    /// member may have been restarted with no `--join` of its own, or have been behind a partition
    /// that has now healed.
    pub(crate) async fn rejoin(&self, seeds: &Resolver, tombstones: &dyn Tombstones) {
        for turn in 0.. {
            sleep(CONTACT_INTERVAL).await;
            let mut down = self.membership.borrow().members();
            down.retain(|member| !member.is_up);
            let contact = async {
                if let Some(member) = down.get(turn % down.len().max(1)) {
                    let _ = self.contact(member.identity.address, tombstones).await;
                }
            };
            let seeds = seeds.addresses();
            tokio::join!(self.join(&seeds, tombstones), contact);
        }
    }

    /// Runs for ever: after each new deletion or departure, sends the tombstones to every member,
    /// one at a time, because the original sender may not have reached them all. A member that does
    /// not answer is tried again.
    pub(crate) async fn spread_tombstones(&self, tombstones: &dyn Tombstones) {
        let (mut latest, mut pending) = ((None, Vec::new()), VecDeque::new());
        loop {
            sleep(CONTACT_INTERVAL).await;
            let members = self.membership.borrow().members().split_off(1);
            let news = (
                tombstones.learn_deleted(Vec::new()).first().copied(),
                tombstones.learn_forgotten(&[]),
            );
            if news != latest {
                (latest, pending) = (news, members.iter().map(|it| it.identity.clone()).collect());
            }
            let is_member = |donor: &Identity| members.iter().any(|it| it.identity == *donor);
            pending.retain(|donor| is_member(donor) && !latest.1.contains(&donor.incarnation));
            let Some(donor) = pending.pop_front() else { continue };
            let told = async {
                let mut session = self.open(donor.address).await?;
                exchange_tombstones(&mut session, &members, tombstones).await
            };
            if told.await.is_err() {
                pending.push_back(donor);
            }
        }
    }

    /// Tells the other donors to forget this one, so that nobody waits for its return. Call it only
    /// when this donor holds no slabs.
    pub(crate) async fn depart(&self) {
        let members = self.membership.borrow().members();
        let request = Request::Forget(self.identity().incarnation);
        let tell = async |member: &Member| {
            self.open(member.identity.address).await?.tell(request.clone()).await
        };
        let others = members.iter().skip(1).filter(|member| member.is_up);
        let told = join_all(others.map(|member| timeout(DEPARTURE_DEADLINE, tell(member)))).await;
        match told.iter().any(|it| matches!(it, Ok(Ok(())))) {
            true => log::info!("left the pool"),
            false if members.len() == 1 => {}
            false => log::warn!(
                "no other donor answered, so the pool will show this one as down. Use \
                 `swapmeet forget`"
            ),
        }
    }

    /// Tells the other donors that this donor is down, sooner than they would find out.
    pub(crate) fn leave(&self) {
        self.membership.borrow_mut().leave();
        self.flush();
    }

    async fn open(&self, address: SocketAddr) -> Result<Session, DonorError> {
        let keys = self.keys.borrow().clone();
        Session::open(None, address, &self.identity().name, &keys).await
    }

    /// Exchanges member lists and tombstones with the donor at `address`.
    async fn contact(
        &self,
        address: SocketAddr,
        tombstones: &dyn Tombstones,
    ) -> Result<(), DonorError> {
        let mut session = self.open(address).await?;
        let mut members = self.membership.borrow().members();
        // Exchange twice. The first reply may list an old entry for this donor's address. This
        // donor then raises its epoch, the counter by which the newer entry for an address wins,
        // and the second request announces the new epoch.
        for _ in 0..2 {
            members = self.meet(session.ask(Request::Meet(members)).await?);
        }
        exchange_tombstones(&mut session, &members, tombstones).await
    }

    /// Sends the datagrams that the membership has queued, and logs its changes.
    fn flush(&self) {
        let mut membership = self.membership.borrow_mut();
        while let Some((address, datagram)) = membership.poll_datagram(Instant::now()) {
            let _gossip_tolerates_loss = self.socket.try_send_to(&datagram, address);
        }
        while let Some(news) = membership.poll_news() {
            match news {
                News::Up(name) => log::info!("donor {name} is up"),
                News::Down(name) => log::warn!("donor {name} is down"),
            }
        }
    }
}

async fn exchange_tombstones(
    session: &mut Session,
    members: &[Member],
    tombstones: &dyn Tombstones,
) -> Result<(), DonorError> {
    let deleted = tombstones.learn_deleted(Vec::new());
    tombstones.learn_deleted(session.ask(Request::Deleted(deleted)).await?);
    // A peer that lists a member as down must also learn if that member is gone for good.
    let theirs = session.donor.forgotten.clone();
    let is_listed =
        |donor: &Incarnation| members.iter().any(|it| it.identity.incarnation == *donor);
    for donor in tombstones.learn_forgotten(&theirs) {
        if is_listed(&donor) && !theirs.contains(&donor) {
            session.tell(Request::Forget(donor)).await?;
        }
    }
    Ok(())
}
