//! Deletes a volume from its donors for good.
//!
//! Every donor that answers remembers the deleted volume's id, and donors pass these ids to each
//! other. So a donor that missed the deletion frees its part later: when it meets a donor that
//! knows, or when a command reaches both.

use futures_util::future::join_all;
use swapmeet_protocol::{DonorError, Kind, Request, VolumeId};

use super::lock::{Locked, Presence};
use super::{ConnectedDonor, Pool, donor_error};
use crate::error::VolumeError;

impl Locked {
    /// Frees the locked volume on its donors. With `force`, it does so even if some host may be
    /// serving the volume.
    pub async fn delete(mut self, force: bool) -> Result<(), VolumeError> {
        if !force {
            self.check_that_nobody_serves().await?;
        }
        let away = self.record.donors.iter().filter(|it| self.presence(it) == Presence::Away);
        away.for_each(|donor| log::warn!("donor {donor} will free its part when it is back"));

        let request = Request::Delete(self.record.volume);
        let delete = async |it: &mut ConnectedDonor| {
            it.session.tell(request.clone()).await.map_err(donor_error(&it.session))
        };
        // Delete on the donors that gave the lock first, and tell the other donors of the deletion
        // only if one of those succeeds. If a rival command got the lock first, no other donor may
        // think the volume deleted.
        let is_holder =
            |it: &&mut ConnectedDonor| self.states.contains_key(&it.identity().incarnation);
        let (holders, others): (Vec<_>, Vec<_>) = self.pool.present.iter_mut().partition(is_holder);
        let deleted = join_all(holders.into_iter().map(delete)).await;
        deleted.into_iter().reduce(Result::or).unwrap_or(Ok(()))?;
        join_all(others.into_iter().map(delete)).await;
        Ok(())
    }

    async fn check_that_nobody_serves(&mut self) -> Result<(), VolumeError> {
        let is_here = |donor| self.presence(donor) == Presence::Here;
        let is_certain = match self.record.host {
            None => self.is_known_detached(),
            Some(_) => self.record.kind == Kind::Named && self.record.acting_set().all(is_here),
        };
        if is_certain && self.is_unserved(None).await? {
            return Ok(());
        }
        let name = self.record.name.clone();
        Err(match self.record.borrower() {
            Some(host) => VolumeError::Attached { name, host: host.name.clone() },
            None => VolumeError::MayBeAttached(name),
        })
    }
}

impl Pool {
    /// Removes deleted volumes from this pool's listings, and tells the donors that still hold any
    /// to free them.
    pub(super) async fn purge(&mut self) {
        let purge = async |donor: &mut ConnectedDonor| {
            let deleted = donor.volumes.extract_if(.., |it| self.deleted.contains(&it.volume));
            let deleted = Vec::from_iter(deleted.map(|it| it.volume));
            if !deleted.is_empty() {
                let _: Vec<VolumeId> = donor.session.ask(Request::Deleted(deleted)).await?;
                donor.session.donor = donor.session.ask(Request::Describe).await?;
            }
            Ok::<_, DonorError>(())
        };
        join_all(self.present.iter_mut().map(purge)).await;
    }
}
