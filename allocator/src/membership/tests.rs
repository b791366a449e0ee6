//! Tests of gossip in virtual time, over a network that loses 2% of datagrams.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use fastrand::Rng;
use swapmeet_protocol::Incarnation;

use super::*;

const STEP: Duration = Duration::from_millis(100);

/// A simulated pool. Each donor's port number is its index in `donors`.
struct Network {
    donors: Vec<Option<Membership>>,
    /// The donors on one side of a partition, which reach only each other.
    partition: BTreeSet<usize>,
    now: Instant,
    rng: Rng,
}

impl Network {
    /// Each donor joins the one before it.
    fn new(donors: usize) -> Self {
        let (now, rng) = (Instant::now(), Rng::with_seed(6));
        let donors: Vec<_> = (0..donors).map(|_| None).collect();
        let mut network = Self { donors, partition: BTreeSet::new(), now, rng };
        network.start(0);
        for donor in 1..network.donors.len() {
            network.start(donor);
            network.meet(donor, donor - 1);
        }
        network.run(20);
        network
    }

    fn start(&mut self, donor: usize) {
        let name = Name::lossy(&donor.to_string());
        let identity = Identity {
            zone: name.clone(),
            name,
            address: (Ipv4Addr::LOCALHOST, donor.try_into().unwrap()).into(),
            incarnation: Incarnation(self.rng.u128(..).to_le_bytes()),
        };
        self.donors[donor] = Some(Membership::new(identity, &Keyring::none()));
    }

    fn donor(&mut self, donor: usize) -> &mut Membership {
        self.donors[donor].as_mut().unwrap()
    }

    fn meet(&mut self, caller: usize, host: usize) {
        for (from, to) in [(caller, host), (host, caller)] {
            let (members, now) = (self.donor(from).members(), self.now);
            self.donor(to).meet(members, now);
        }
    }

    fn run(&mut self, seconds: u32) {
        for _ in 0..10 * seconds {
            self.now += STEP;
            for from in 0..self.donors.len() {
                self.turn(from);
            }
        }
    }

    fn turn(&mut self, from: usize) {
        let Some(sender) = &mut self.donors[from] else { return };
        sender.handle_time(self.now);
        for (to, datagram) in Vec::from_iter(std::iter::from_fn(|| sender.poll_datagram(self.now)))
        {
            let to = usize::from(to.port());
            let is_reachable = self.partition.contains(&from) == self.partition.contains(&to);
            if let Some(recipient) = &mut self.donors[to]
                && is_reachable
                && self.rng.u8(..100) >= 2
            {
                recipient.handle_datagram(&datagram, self.now);
            }
        }
    }

    /// Asserts that each live donor sees as up exactly the live donors on its side of the
    /// partition.
    fn check(&self) {
        let living =
            || self.donors.iter().enumerate().filter_map(|(n, it)| Some((n, it.as_ref()?)));
        for (number, donor) in living() {
            let is_near =
                |other: &usize| self.partition.contains(other) == self.partition.contains(&number);
            let near = living().filter(|(other, _)| is_near(other)).map(|(_, it)| it.own());
            let up = donor.members().into_iter().filter(|member| member.is_up);
            let incarnation = |member: Member| member.identity.incarnation;
            let [up, near] =
                [up.map(incarnation).collect::<BTreeSet<_>>(), near.map(incarnation).collect()];
            assert_eq!(up, near, "as donor {number} sees it");
        }
    }
}

#[test]
fn joining_one_member_finds_all_and_losing_it_harms_nothing() {
    let mut network = Network::new(20);
    network.check();
    network.donors[0] = None;
    network.run(30);
    network.check();
    let news = Vec::from_iter(std::iter::from_fn(|| network.donor(7).poll_news()));
    assert_eq!(news.last(), Some(&News::Down(Name::lossy("0"))));
}

#[test]
fn a_newcomer_is_known_to_all_even_if_the_member_that_it_joined_dies_at_once() {
    let mut network = Network::new(2);
    network.donors.push(None);
    network.start(2);
    network.meet(2, 0);
    network.donors[0] = None;
    network.turn(2);
    assert_eq!(network.donor(1).members().len(), 3);
}

#[test]
fn a_donor_that_leaves_is_down_at_once() {
    let mut network = Network::new(4);
    network.donor(2).leave();
    network.turn(2);
    network.donors[2] = None;
    network.run(1);
    network.check();
}

#[test]
fn a_restarted_donor_replaces_its_old_self_whether_or_not_that_was_missed() {
    let mut network = Network::new(5);
    for seconds_away in [0, 30, 0, 0, 30] {
        network.donors[3] = None;
        network.run(seconds_away);
        network.start(3);
        network.meet(3, 0);
        network.run(10);
        network.check();
    }
}

#[test]
fn a_split_pool_heals_as_its_members_meet() {
    let mut network = Network::new(8);
    network.partition = (0..3).collect();
    network.run(60);
    network.check();
    network.partition.clear();
    for donor in 0..8 {
        network.meet(donor, (donor + 4) % 8);
        network.run(2);
    }
    network.run(20);
    network.check();
}

#[test]
fn whatever_a_datagram_holds_it_causes_no_panic() {
    let mut network = Network::new(3);
    let (own, now) = (network.donor(0).own().identity.incarnation, network.now);
    let (mut member, no_adverts) = (Seal::new(&Keyring::none(), Incarnation([9; 16])), [0]);
    for _ in 0..2000 {
        let mut output = AccumulatingRuntime::new();
        let recipient = network.donor(0).swim.identity().clone();
        network.donor(1).swim.announce(recipient, &mut output).unwrap();
        let mut message = output.to_send().unwrap().1.to_vec();
        let (index, rng) = (network.rng.usize(..message.len()), &mut network.rng);
        message[index] = rng.u8(..);
        message.extend((0..rng.usize(..3) * rng.usize(..700)).map(|_| rng.u8(..)));
        network.donor(0).handle_datagram(&message, now);
        network
            .donor(0)
            .handle_datagram(&member.close(own, &[&no_adverts[..], &message].concat())[0], now);
    }
    assert_eq!(network.donor(0).members()[0].identity.incarnation, own);
}
