//! Keeps a host within its *share*: the most that a donor's `--per-host` lets it hold there.
//!
//! Donors refuse what exceeds a share. A borrower also counts a donor as having no more free memory
//! than is left of its share, so that it chooses donors which will not refuse.

use futures_util::future::join_all;
use swapmeet_protocol::{Account, Bytes, DonorError, Record, Request, Session, Usage, VolumeId};

use super::lock::Locked;
use super::{ConnectedDonor, Pool};
use crate::error::VolumeError;

impl Pool {
    /// Lowers each donor's free memory to what is left there of the owner's share.
    pub(super) async fn keep_to_shares(&mut self) {
        let owner = &self.access.owner();
        let lower = async |donor: &mut ConnectedDonor| {
            let share_bytes = donor.per_host_bytes()?;
            donor.fetch_accounts().await;
            let left_bytes =
                share_bytes.saturating_sub(donor.accounts.as_ref()?.firm_bytes_of(owner));
            let free_bytes = &mut donor.session.donor.free_bytes;
            donor.is_capped |= left_bytes < *free_bytes;
            *free_bytes = left_bytes.min(*free_bytes);
            Some(())
        };
        join_all(self.present.iter_mut().map(lower)).await;
    }

    /// Counts new memory against the host that owns `volume`, and not against this host, which only
    /// looks after the volume or changes it.
    pub(super) async fn act_for_owner_of(&mut self, volume: VolumeId) {
        let is_asked = |it: &&mut ConnectedDonor| it.holds(volume) && it.session.greeting.is_some();
        join_all(self.present.iter_mut().filter(is_asked).map(ConnectedDonor::fetch_accounts))
            .await;
        let owner = self.accounts_of(volume).next().map(|it| it.usage.owner.clone());
        self.access.owner = owner.or(self.access.owner.take());
        self.keep_to_shares().await;
    }

    /// The donors' accounts of `volume`, starting with those that have its newest record.
    pub(super) fn accounts_of(&self, volume: VolumeId) -> impl Iterator<Item = &Account> {
        let mut accounts = Vec::from_iter(self.present.iter().filter_map(|donor| {
            let listing = donor.volumes.iter().find(|it| it.volume == volume)?;
            Some((
                listing.sequence,
                donor.accounts.as_ref()?.volumes.iter().find(|it| it.volume == volume)?,
            ))
        }));
        accounts.sort_by_key(|&(sequence, account)| (sequence, account.writer.is_some()));
        accounts.into_iter().rev().map(|(_, account)| account)
    }

    /// Adds to an `error` for lack of room which shares have made the room less, if any have.
    pub(super) fn name_shares(&self, error: VolumeError) -> VolumeError {
        let describe = |donor: &ConnectedDonor| {
            let [share, left] =
                [donor.per_host_bytes()?, donor.session.donor.free_bytes].map(Bytes);
            Some(format!("{share} on {} ({left} left)", donor.identity().name))
        };
        let mut shares =
            Vec::from_iter(self.present.iter().filter(|it| it.is_capped).filter_map(describe));
        shares.sort();
        match error {
            VolumeError::TooFewDonors { .. } | VolumeError::OwnZone(_) => error,
            _ if shares.is_empty() => error,
            _ => VolumeError::OverShare {
                host: self.access.owner(),
                shares: shares.join(", "),
                cause: error.to_string(),
            },
        }
    }
}

impl Locked {
    /// Has a tender's new copies count against the host that owns the volume.
    pub async fn act_for_owner(&mut self) {
        self.pool.act_for_owner_of(self.record.volume).await;
    }
}

impl ConnectedDonor {
    pub(super) fn per_host_bytes(&self) -> Option<u64> {
        self.session.greeting.as_ref()?.per_host_bytes
    }

    pub(super) async fn fetch_accounts(&mut self) {
        self.accounts = self.session.ask(Request::Accounts).await.ok();
    }
}

/// Tells the donor of `session` the `usage` of the volume of `record`, unless it is too old to
/// keep accounts.
pub(super) async fn report(
    session: &mut Session,
    record: &Record,
    usage: Usage,
) -> Result<(), DonorError> {
    let (volume, generation) = (record.volume, record.fenced_generation());
    match session.greeting {
        Some(_) => session.tell(Request::Report { volume, generation, usage }).await,
        None => Ok(()),
    }
}
