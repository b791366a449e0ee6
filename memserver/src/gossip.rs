//! Keeps this donor in its pool: carries gossip, and calls on the members that gossip has lost.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use swapmeet_allocator::{Membership, News};
use swapmeet_protocol::{Advert, DonorError, Identity, Key, Member, Request, Session, VolumeId};
use tokio::net::UdpSocket;
use tokio::sync::Notify;
use tokio::time::{sleep, sleep_until};

const CALL_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_WAIT: Duration = Duration::from_secs(60);
/// Longer than any datagram that a member sends.
const DATAGRAM_BYTES: usize = 1500;

/// Takes in the volumes that another donor knows to be deleted, and returns those that this one does.
pub(crate) type LearnDeleted<'a> = &'a dyn Fn(Vec<VolumeId>) -> Vec<VolumeId>;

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
    pub(crate) async fn join(&self, seeds: &[SocketAddr], learn: LearnDeleted<'_>) {
        let members = self.membership.borrow().members();
        let is_up = |seed| members.iter().any(|it| it.is_up && it.identity.address == seed);
        let call = async |&seed: &SocketAddr| {
            let complaint =
                self.call(seed, learn).await.err().map(|it| it.to_string()).unwrap_or_default();
            let last = self.complaints.borrow_mut().insert(seed, complaint.clone());
            if !complaint.is_empty() && last.as_ref() != Some(&complaint) {
                log::warn!("cannot join {seed} yet: {complaint}");
            }
        };
        join_all(seeds.iter().filter(|&&seed| !is_up(seed)).map(call)).await;
    }

    /// For ever, calls on `seeds` and in turn on the members that are down. They may have been
    /// restarted with no `--join` of their own, or be on the far side of a healed split.
    pub(crate) async fn rejoin(&self, seeds: &[SocketAddr], learn: LearnDeleted<'_>) {
        for turn in 0.. {
            sleep(CALL_INTERVAL).await;
            let mut down = self.membership.borrow().members();
            down.retain(|member| !member.is_up);
            let call = async {
                if let Some(member) = down.get(turn % down.len().max(1)) {
                    let _ = self.call(member.identity.address, learn).await;
                }
            };
            tokio::join!(self.join(seeds, learn), call);
        }
    }

    /// For ever, takes each new deletion round the members, one at a time. Whoever made it may not
    /// have reached them all.
    pub(crate) async fn spread(&self, learn: LearnDeleted<'_>) {
        let (mut latest, mut untold) = (None, Vec::new());
        loop {
            sleep(CALL_INTERVAL).await;
            let deleted = learn(Vec::new());
            if std::mem::replace(&mut latest, deleted.first().copied()) != latest {
                untold = self.membership.borrow().members().split_off(1);
            }
            if let Some(member) = untold.pop()
                && let Ok(mut session) =
                    Session::open(None, member.identity.address, &self.key).await
            {
                let _: Result<Vec<VolumeId>, _> = session.ask(Request::Deleted(deleted)).await;
            }
        }
    }

    pub(crate) fn leave(&self) {
        self.membership.borrow_mut().leave();
        self.flush();
    }

    async fn call(&self, address: SocketAddr, learn: LearnDeleted<'_>) -> Result<(), DonorError> {
        let mut session = Session::open(None, address, &self.key).await?;
        let mut members = self.membership.borrow().members();
        // The first answer may show that this donor must outrank its old self, and say so.
        for _ in 0..2 {
            members = self.meet(session.ask(Request::Meet(members)).await?);
        }
        learn(session.ask(Request::Deleted(learn(Vec::new()))).await?);
        Ok(())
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
