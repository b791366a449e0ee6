//! Keeps this donor in its pool: carries gossip, and calls on the members that gossip has lost.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use swapmeet_allocator::{Membership, News};
use swapmeet_host::Resolver;
use swapmeet_protocol::{
    Advert, DonorError, Identity, Incarnation, Key, Member, Request, Session, VolumeId,
};
use tokio::net::UdpSocket;
use tokio::sync::Notify;
use tokio::time::{sleep, sleep_until, timeout};

const CALL_INTERVAL: Duration = Duration::from_secs(2);
/// How long a donor that is leaving waits for the others to take note.
const DEPARTURE_DEADLINE: Duration = Duration::from_secs(2);
const IDLE_WAIT: Duration = Duration::from_secs(60);
/// Longer than any datagram that a member sends.
const DATAGRAM_BYTES: usize = 1500;

/// What a donor remembers for the whole pool, and passes on so that it outlasts any one restart.
pub(crate) trait Tombstones {
    /// Takes in the volumes that another donor knows to be deleted, and returns those that this one does.
    fn learn_deleted(&self, volumes: Vec<VolumeId>) -> Vec<VolumeId>;
    /// The same, for the donors that have left or been forgotten.
    fn learn_forgotten(&self, donors: &[Incarnation]) -> Vec<Incarnation>;
}

pub(crate) struct Gossip {
    membership: RefCell<Membership>,
    socket: UdpSocket,
    key: Key,
    /// A meeting may have set a timer.
    met: Notify,
    /// What was last logged about each address that could not be joined.
    complaints: RefCell<HashMap<SocketAddr, String>>,
}

impl Gossip {
    pub(crate) fn new(identity: Identity, socket: UdpSocket, key: Key) -> Self {
        let membership = RefCell::new(Membership::new(identity, &key));
        Self { membership, socket, key, met: Notify::new(), complaints: RefCell::default() }
    }

    pub(crate) fn identity(&self) -> Identity {
        self.membership.borrow().own().identity
    }

    /// Takes in the members that another knows, and returns all that this donor does.
    pub(crate) fn meet(&self, members: Vec<Member>) -> Vec<Member> {
        self.membership.borrow_mut().meet(members, Instant::now());
        self.met.notify_one();
        self.membership.borrow().members()
    }

    /// Takes this donor's prices, and returns the cheapest of the others'.
    pub(crate) fn advertise(&self, own: Advert) -> Vec<Advert> {
        self.membership.borrow_mut().advertise(own, Instant::now())
    }

    /// Sends and receives datagrams for ever.
    pub(crate) async fn chatter(&self) {
        let mut datagram = [0; DATAGRAM_BYTES];
        loop {
            self.membership.borrow_mut().handle_time(Instant::now());
            self.flush();
            let deadline = self.membership.borrow().deadline();
            tokio::select! {
                Ok(bytes) = self.socket.recv(&mut datagram) => {
                    self.membership.borrow_mut().handle_datagram(&datagram[..bytes], Instant::now());
                }
                () = sleep_until(deadline.unwrap_or(Instant::now() + IDLE_WAIT).into()) => {}
                () = self.met.notified() => {}
            }
        }
    }

    /// Calls on each of `seeds` that is not known to be up.
    pub(crate) async fn join(&self, seeds: &[SocketAddr], tombstones: &dyn Tombstones) {
        let members = self.membership.borrow().members();
        let is_up = |seed| members.iter().any(|it| it.is_up && it.identity.address == seed);
        let call = async |&seed: &SocketAddr| {
            let complaint = self
                .call(seed, tombstones)
                .await
                .err()
                .map(|it| it.to_string())
                .unwrap_or_default();
            let last = self.complaints.borrow_mut().insert(seed, complaint.clone());
            if !complaint.is_empty() && last.as_ref() != Some(&complaint) {
                log::warn!("cannot join {seed} yet: {complaint}");
            }
        };
        join_all(seeds.iter().filter(|&&seed| !is_up(seed)).map(call)).await;
    }

    /// For ever, calls on `seeds` and in turn on the members that are down. They may have been
    /// restarted with no `--join` of their own, or be on the far side of a healed split.
    pub(crate) async fn rejoin(&self, seeds: &Resolver, tombstones: &dyn Tombstones) {
        for turn in 0.. {
            sleep(CALL_INTERVAL).await;
            let mut down = self.membership.borrow().members();
            down.retain(|member| !member.is_up);
            let call = async {
                if let Some(member) = down.get(turn % down.len().max(1)) {
                    let _ = self.call(member.identity.address, tombstones).await;
                }
            };
            let seeds = seeds.addresses();
            tokio::join!(self.join(&seeds, tombstones), call);
        }
    }

    /// For ever, takes each new deletion or departure round the members, one at a time. Whoever
    /// made it may not have reached them all. A member that does not answer is tried again.
    pub(crate) async fn spread(&self, tombstones: &dyn Tombstones) {
        let (mut latest, mut untold) = ((None, Vec::new()), VecDeque::new());
        loop {
            sleep(CALL_INTERVAL).await;
            let members = self.membership.borrow().members().split_off(1);
            let news = (
                tombstones.learn_deleted(Vec::new()).first().copied(),
                tombstones.learn_forgotten(&[]),
            );
            if news != latest {
                (latest, untold) = (news, members.iter().map(|it| it.identity.clone()).collect());
            }
            let is_member = |donor: &Identity| members.iter().any(|it| it.identity == *donor);
            untold.retain(|donor| is_member(donor) && !latest.1.contains(&donor.incarnation));
            let Some(donor) = untold.pop_front() else { continue };
            let told = async {
                let mut session = Session::open(None, donor.address, &self.key).await?;
                exchange_tombstones(&mut session, &members, tombstones).await
            };
            if told.await.is_err() {
                untold.push_back(donor);
            }
        }
    }

    /// Has the others forget this donor, which holds nothing, so that nobody waits for its return.
    pub(crate) async fn depart(&self) {
        let members = self.membership.borrow().members();
        let request = Request::Forget(self.identity().incarnation);
        let tell = async |member: &Member| {
            Session::open(None, member.identity.address, &self.key)
                .await?
                .tell(request.clone())
                .await
        };
        let others = members.iter().skip(1).filter(|member| member.is_up);
        let told = join_all(others.map(|member| timeout(DEPARTURE_DEADLINE, tell(member)))).await;
        match told.iter().any(|it| matches!(it, Ok(Ok(())))) {
            true => log::info!("left the pool"),
            false if members.len() == 1 => {}
            false => log::warn!(
                "no other donor answered, so the pool will show this one as down. Use `swapmeet forget`"
            ),
        }
    }

    /// Tells the others that this donor is down, sooner than they would find out.
    pub(crate) fn leave(&self) {
        self.membership.borrow_mut().leave();
        self.flush();
    }

    async fn call(
        &self,
        address: SocketAddr,
        tombstones: &dyn Tombstones,
    ) -> Result<(), DonorError> {
        let mut session = Session::open(None, address, &self.key).await?;
        let mut members = self.membership.borrow().members();
        // The first answer may show that this donor must outrank its old self, and say so.
        for _ in 0..2 {
            members = self.meet(session.ask(Request::Meet(members)).await?);
        }
        exchange_tombstones(&mut session, &members, tombstones).await
    }

    fn flush(&self) {
        let mut membership = self.membership.borrow_mut();
        while let Some((address, datagram)) = membership.poll_datagram(Instant::now()) {
            let _lost_like_any_other = self.socket.try_send_to(&datagram, address);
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
    // One that lists a member as down must also know if that member is never coming back.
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
