//! Gossip's datagrams: authenticated by the pool's key, encrypted, and good for one delivery.
//!
//! A datagram is the version that it is written in, a nonce and XChaCha20-Poly1305's output. The
//! nonce is the sender's incarnation and a count. The recipient's incarnation is authenticated too,
//! so a datagram means nothing to another donor or after a restart, and no clocks need agree.
//!
//! The top 16 bits of the count announce the sender's newest version. A donor of version 1 leaves
//! them zero, and takes any count. A donor writes in version 1 until its recipient has announced more.

use std::collections::BTreeMap;

use blake2::Blake2sMac256;
use blake2::digest::Mac;
use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};

use crate::limits::MAX_MEMBERS;
use crate::{Incarnation, Key, Version};

const ANNOUNCEMENT_SHIFT: u32 = 48;
/// Every member of the largest pool can restart this often before a sender must be forgotten.
const MAX_SENDERS: usize = 64 * MAX_MEMBERS;

/// Seals one donor's datagrams, and opens those that are meant for it.
pub struct Seal {
    cipher: XChaCha20Poly1305,
    own: Incarnation,
    sent: u64,
    windows: BTreeMap<Incarnation, Window>,
}

/// Which of a sender's latest counts have been seen.
#[derive(Default)]
struct Window {
    highest: u64,
    /// Bit `n` stands for `highest - n`.
    seen: u128,
}

impl Seal {
    /// For the donor whose incarnation is `own`. No other seal may ever be made for it.
    pub fn new(key: &Key, own: Incarnation) -> Self {
        let derived = Blake2sMac256::new(key.as_bytes().into()).chain_update("swapmeet gossip");
        let cipher = XChaCha20Poly1305::new(&derived.finalize().into_bytes());
        let sent = u64::from(Version::NEWEST.0) << ANNOUNCEMENT_SHIFT;
        Self { cipher, own, sent, windows: BTreeMap::new() }
    }

    /// Makes a datagram that `recipient` can open.
    pub fn close(&mut self, recipient: Incarnation, message: &[u8]) -> Vec<u8> {
        self.sent += 1;
        let mut nonce = [0; 24];
        nonce[..16].copy_from_slice(&self.own.0);
        nonce[16..].copy_from_slice(&self.sent.to_be_bytes());
        let version = self.windows.get(&recipient).map_or(Version::FIRST, Window::agreed_version);
        let payload = Payload { msg: message, aad: &context(version, recipient) };
        let sealed = self.cipher.encrypt(&nonce.into(), payload).expect("gossip is short");
        [&version.0.to_be_bytes()[..], &nonce, &sealed].concat()
    }

    /// The message in `datagram`, if a member made it for this donor and it has not come before.
    pub fn open(&mut self, datagram: &[u8]) -> Option<Vec<u8>> {
        let (version, rest) = datagram.split_first_chunk()?;
        let version = Some(Version(u16::from_be_bytes(*version))).filter(|it| it.is_known())?;
        let (nonce, sealed) = rest.split_first_chunk::<24>()?;
        let payload = Payload { msg: sealed, aad: &context(version, self.own) };
        let message = self.cipher.decrypt(nonce.into(), payload).ok()?;
        let sender = Incarnation(*nonce.first_chunk()?);
        if self.windows.len() >= MAX_SENDERS && !self.windows.contains_key(&sender) {
            self.windows.pop_first();
        }
        let count = u64::from_be_bytes(*nonce.last_chunk()?);
        self.windows.entry(sender).or_default().admit(count).then_some(message)
    }
}

fn context(version: Version, recipient: Incarnation) -> Vec<u8> {
    [&version.0.to_be_bytes()[..], &recipient.0].concat()
}

impl Window {
    fn agreed_version(&self) -> Version {
        Version((self.highest >> ANNOUNCEMENT_SHIFT) as u16).agreed()
    }
    fn admit(&mut self, count: u64) -> bool {
        if count > self.highest {
            self.seen = shifted(self.seen, count - self.highest);
            self.highest = count;
        }
        let bit = shifted(1, self.highest - count);
        let is_new = bit & !self.seen != 0;
        self.seen |= bit;
        is_new
    }
}

fn shifted(bits: u128, places: u64) -> u128 {
    bits.unbounded_shl(places.try_into().unwrap_or(u32::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: Incarnation = Incarnation([1; 16]);
    const B: Incarnation = Incarnation([2; 16]);

    #[test]
    fn only_its_recipient_opens_a_datagram_and_only_unchanged() {
        let key = Key::random();
        let datagram = Seal::new(&key, A).close(B, b"news");
        assert_eq!(Seal::new(&Key::random(), B).open(&datagram), None);
        assert_eq!(Seal::new(&key, Incarnation::random()).open(&datagram), None);
        let mut recipient = Seal::new(&key, B);
        for byte in 0..datagram.len() {
            let mut changed = datagram.clone();
            changed[byte] ^= 1;
            assert_eq!(recipient.open(&changed), None);
            assert_eq!(recipient.open(&datagram[..byte]), None);
        }
        assert_eq!(recipient.open(&datagram).unwrap(), b"news");
    }

    #[test]
    fn a_donor_writes_in_the_newest_version_that_both_speak() {
        for (announced, agreed) in [(0, 1), (2, 2), (9, Version::NEWEST.0)] {
            let [mut own, mut peer] = [A, B].map(|it| Seal::new(&Key::NONE, it));
            peer.sent = announced << ANNOUNCEMENT_SHIFT;
            assert_eq!(own.close(B, b"")[..2], [0, 1]);
            own.open(&peer.close(A, b"")).unwrap();
            let datagram = own.close(B, b"news");
            assert_eq!(datagram[..2], agreed.to_be_bytes());
            assert_eq!(peer.open(&datagram).unwrap(), b"news");
        }
    }

    #[test]
    fn both_versions_of_a_datagram_stay_readable() {
        for datagram in include_str!("datagrams.hex").lines() {
            let opened = Seal::new(&Key::NONE, B).open(&hex::decode(datagram).unwrap());
            assert_eq!(opened.unwrap(), b"news");
        }
    }

    #[test]
    fn datagrams_may_come_out_of_order_but_never_twice() {
        let mut rng = fastrand::Rng::with_seed(3);
        let [mut sender, mut recipient] = [A, B].map(|own| Seal::new(&Key::NONE, own));
        let mut datagrams: Vec<_> = (0..600).map(|_| sender.close(B, b"")).collect();
        datagrams.chunks_mut(100).for_each(|batch| rng.shuffle(batch));
        for (place, datagram) in datagrams.iter().enumerate() {
            assert!(recipient.open(datagram).is_some());
            assert!(recipient.open(&datagrams[rng.usize(..=place)]).is_none());
        }
    }
}
