//! Which host holds how much of the donor's memory, and the limit of `--per-host` on that.
//!
//! A host's *share* covers all its volumes. Its own caches give way to its other volumes, as they
//! do when the donor is full. A volume that is attached elsewhere takes its memory along, so a host
//! can come to hold more than its share. It is then only refused more.

use swapmeet_protocol::{
    Account, Accounts, Bytes, Fingerprint, Greeting, Inspection, Name, PeerText, Record, Refusal,
    Version, VolumeId,
};

use super::holding::Holding;
use super::{DonorHost, Ledger, SessionId};

/// Who is at the other end of a control channel.
#[derive(Clone, Debug)]
pub struct Peer {
    /// The name of the peer's host, or its address if it has not said.
    pub host: Name,
    /// The protocol version of the channel.
    pub version: Version,
    /// The key with which the channel was made.
    pub key: Fingerprint,
    /// What the peer has said about itself.
    pub greeting: Option<Greeting>,
}

impl<P: DonorHost> Ledger<P> {
    /// Notes who has opened a session. Without this call, that counts as the newest program.
    pub fn note_peer(&mut self, session: SessionId, peer: Peer) {
        self.peers.insert(session, peer);
    }

    /// Who uses the donor's memory. The caller adds what it knows of data connections and keys.
    pub fn accounts(&self) -> Accounts {
        Accounts {
            volumes: self
                .volumes
                .iter()
                .map(|(&volume, holding)| account(volume, holding))
                .collect(),
            connections: self.peers.values().map(|peer| (peer.host.clone(), peer.key)).collect(),
            is_key_file_broken: false,
        }
    }

    /// The record, the writer and the account of each cache and committed volume.
    pub fn volumes(&self) -> impl Iterator<Item = (&Record, Inspection, Account)> {
        let all = self.volumes.iter();
        all.filter_map(|(&id, it)| Some((it.record().ok()?, it.inspect()?, account(id, it))))
    }

    pub(super) fn version_of(&self, session: SessionId) -> Version {
        self.peers.get(&session).map_or(Version::NEWEST, |peer| peer.version)
    }

    pub(super) fn host_of(&self, session: SessionId) -> Name {
        self.peers.get(&session).map_or_else(|| Name::lossy("unknown"), |peer| peer.host.clone())
    }

    /// Notes that the writer of `volume` has sent a heartbeat on `session`.
    pub(super) fn note_writer(&mut self, session: SessionId, volume: VolumeId) {
        if let Some((holding, peer)) = self.volumes.get_mut(&volume).zip(self.peers.get(&session)) {
            holding.writer.clone_from(&peer.greeting);
        }
    }

    /// Refuses `bytes` more to a `volume` that is no cache, unless its owner's share has the room.
    pub(super) fn check_share(&self, volume: VolumeId, bytes: u64) -> Result<(), Refusal> {
        match self.per_host_bytes.zip(self.volumes.get(&volume)) {
            Some((share_bytes, holding))
                if bytes > self.share_left(volume, |it| !it.is_revocable()) =>
            {
                let (owner, share) = (&holding.usage.owner, Bytes(share_bytes));
                Err(Refusal::Failed(PeerText(format!(
                    "its --per-host lets {owner} hold only {share}"
                ))))
            }
            _ => Ok(()),
        }
    }

    /// Takes slabs from the caches of the owner of `volume`, until its share has `bytes` left.
    pub(super) fn trim_caches_of_owner(&mut self, volume: VolumeId, bytes: u64) {
        while self.share_left(volume, |it| !it.is_expired()) < bytes {
            let caches = self.of_owner(volume).filter_map(|(id, it)| Some((it.price()?, id)));
            let Some((_, cheapest)) = caches.min() else { return };
            self.revoke(cheapest);
        }
    }

    /// What is left of the share of the owner of `volume`, after its volumes that are `counted`.
    pub(super) fn share_left(&self, volume: VolumeId, is_counted: fn(&Holding<P>) -> bool) -> u64 {
        let Some(share_bytes) = self.per_host_bytes else { return u64::MAX };
        let counted = self.of_owner(volume).filter(|(_, it)| is_counted(it));
        share_bytes.saturating_sub(counted.map(|(_, it)| it.bytes()).sum())
    }

    /// Every volume that has the same owner as `volume`, that one included.
    fn of_owner(&self, volume: VolumeId) -> impl Iterator<Item = (VolumeId, &Holding<P>)> {
        let owner = self.volumes.get(&volume).map(|it| &it.usage.owner);
        let all = self.volumes.iter().map(|(&id, holding)| (id, holding));
        all.filter(move |(_, it)| Some(&it.usage.owner) == owner)
    }
}

fn account<P: DonorHost>(volume: VolumeId, holding: &Holding<P>) -> Account {
    let is_connected = holding.inspect().is_some_and(|it| it.is_connected);
    Account {
        volume,
        held_bytes: holding.bytes(),
        is_revocable: holding.is_revocable(),
        usage: holding.usage.clone(),
        writer: holding.writer.clone().filter(|_| is_connected),
    }
}
