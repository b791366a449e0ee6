//! Gossip's datagrams: authenticated by the pool's key, encrypted, and protected against replay.
//!
//! A datagram is its protocol version, a nonce and XChaCha20-Poly1305's output. The nonce is the
//! sender's incarnation and a counter. The recipient's incarnation is authenticated too, so a
//! datagram cannot be replayed to another donor or after a restart, and no clocks need agree.
//!
//! The top 16 bits of the counter announce the sender's newest version. A donor of version 1 leaves
//! those bits zero, and accepts any counter. A donor writes in version 1 until the recipient has
//! announced a later one.
//!
//! While a pool changes keys, each message is sent once under every key, and the recipient takes
//! the first that it can open. So two donors hear each other as long as they have any key in
//! common.

use std::collections::BTreeMap;

use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};

use crate::limits::MAX_MEMBERS;
use crate::{Incarnation, Key, Keyring, Version};

const ANNOUNCEMENT_SHIFT: u32 = 48;
/// The most senders for which a replay window is kept. Each restart of a donor is a new sender, so
/// every member of the largest pool can have 64 incarnations before a window is evicted.
const MAX_SENDERS: usize = 64 * MAX_MEMBERS;

/// Encrypts one donor's outgoing gossip datagrams, and decrypts and checks its incoming ones.
pub struct Seal {
    /// One cipher for each key that this donor accepts.
    ciphers: Vec<XChaCha20Poly1305>,
    own: Incarnation,
    /// The counter in the last nonce used. Its top 16 bits announce this build's newest version.
    sent: u64,
    windows: BTreeMap<Incarnation, ReplayWindow>,
}

/// Records which of a sender's latest 128 counters have been seen, to reject replays.
#[derive(Default)]
struct ReplayWindow {
    highest: u64,
    /// Bit `n` stands for `highest - n`.
    seen: u128,
}

impl Seal {
    /// Makes the cipher state of the donor whose incarnation is `own`. Never make a second `Seal`
    /// for the same incarnation: it would reuse nonces.
    pub fn new(keys: &Keyring, own: Incarnation) -> Self {
        let sent = u64::from(Version::NEWEST.0) << ANNOUNCEMENT_SHIFT;
        Self { ciphers: keys.iter().map(cipher).collect(), own, sent, windows: BTreeMap::new() }
    }

    /// Uses `keys` from now on.
    pub fn set_keys(&mut self, keys: &Keyring) {
        self.ciphers = keys.iter().map(cipher).collect();
    }

    /// Encrypts `message` into one datagram for each key, which only `recipient` can open.
    pub fn close(&mut self, recipient: Incarnation, message: &[u8]) -> Vec<Vec<u8>> {
        self.sent += 1;
        let mut nonce = [0; 24];
        nonce[..16].copy_from_slice(&self.own.0);
        nonce[16..].copy_from_slice(&self.sent.to_be_bytes());
        let version =
            self.windows.get(&recipient).map_or(Version::FIRST, ReplayWindow::agreed_version);
        let aad = &associated_data(version, recipient);
        let seal = |cipher: &XChaCha20Poly1305| {
            let sealed = cipher.encrypt(&nonce.into(), Payload { msg: message, aad });
            [&version.0.to_be_bytes()[..], &nonce, &sealed.expect("gossip is short")].concat()
        };
        self.ciphers.iter().map(seal).collect()
    }

    /// Decrypts `datagram`. Returns `None` unless a holder of the pool's key made it for this donor
    /// and it is not a replay.
    pub fn open(&mut self, datagram: &[u8]) -> Option<Vec<u8>> {
        let (version, rest) = datagram.split_first_chunk()?;
        let version = Some(Version(u16::from_be_bytes(*version))).filter(|it| it.is_known())?;
        let (nonce, sealed) = rest.split_first_chunk::<24>()?;
        let aad = &associated_data(version, self.own);
        let mut ciphers = self.ciphers.iter();
        let message =
            ciphers.find_map(|it| it.decrypt(nonce.into(), Payload { msg: sealed, aad }).ok())?;
        let sender = Incarnation(*nonce.first_chunk()?);
        if self.windows.len() >= MAX_SENDERS && !self.windows.contains_key(&sender) {
            self.windows.pop_first();
        }
        let count = u64::from_be_bytes(*nonce.last_chunk()?);
        self.windows.entry(sender).or_default().admit(count).then_some(message)
    }
}

fn cipher(key: &Key) -> XChaCha20Poly1305 {
    XChaCha20Poly1305::new(&key.derive("swapmeet gossip").into())
}

fn associated_data(version: Version, recipient: Incarnation) -> Vec<u8> {
    [&version.0.to_be_bytes()[..], &recipient.0].concat()
}

impl ReplayWindow {
    fn agreed_version(&self) -> Version {
        Version((self.highest >> ANNOUNCEMENT_SHIFT) as u16).agreed()
    }

    /// Marks `count` as seen. Returns false if it was seen before, or is too old for the window.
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
        let key = Key::random().into();
        let datagram = Seal::new(&key, A).close(B, b"news").remove(0);
        assert_eq!(Seal::new(&Key::random().into(), B).open(&datagram), None);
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
            let [mut own, mut peer] = [A, B].map(|it| Seal::new(&Keyring::none(), it));
            peer.sent = announced << ANNOUNCEMENT_SHIFT;
            assert_eq!(own.close(B, b"")[0][..2], [0, 1]);
            own.open(&peer.close(A, b"")[0]).unwrap();
            let datagram = own.close(B, b"news").remove(0);
            assert_eq!(datagram[..2], agreed.to_be_bytes());
            assert_eq!(peer.open(&datagram).unwrap(), b"news");
        }
    }

    #[test]
    fn a_message_arrives_once_if_the_two_donors_have_any_key_in_common() {
        let old = Keyring::from(Key::random());
        let added = old.clone().with_added(Key::random()).unwrap();
        let steps = [old, added.clone(), added.clone().promoted(), added.promoted().retired()];
        for (ours, theirs) in steps.iter().flat_map(|it| steps.iter().map(move |other| (it, other)))
        {
            let (datagrams, mut recipient) =
                (Seal::new(ours, A).close(B, b""), Seal::new(theirs, B));
            let opened = datagrams.iter().filter_map(|it| recipient.open(it)).count();
            assert_eq!(opened, ours.meets(theirs).into());
        }
    }

    #[test]
    fn both_versions_of_a_datagram_stay_readable() {
        for datagram in include_str!("datagrams.hex").lines() {
            let opened = Seal::new(&Keyring::none(), B).open(&hex::decode(datagram).unwrap());
            assert_eq!(opened.unwrap(), b"news");
        }
    }

    #[test]
    fn datagrams_may_come_out_of_order_but_never_twice() {
        let mut rng = fastrand::Rng::with_seed(3);
        let [mut sender, mut recipient] = [A, B].map(|own| Seal::new(&Keyring::none(), own));
        let mut datagrams: Vec<_> = (0..600).flat_map(|_| sender.close(B, b"")).collect();
        datagrams.chunks_mut(100).for_each(|batch| rng.shuffle(batch));
        for (index, datagram) in datagrams.iter().enumerate() {
            assert!(recipient.open(datagram).is_some());
            assert!(recipient.open(&datagrams[rng.usize(..=index)]).is_none());
        }
    }
}
