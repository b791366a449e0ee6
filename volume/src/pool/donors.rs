//! The operations behind `swapmeet lend`, `drain` and `forget`, which act on a donor.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use swapmeet_protocol::{DonorError, Identity, Request};

use super::{ConnectedDonor, Pool, donor_error};
use crate::error::VolumeError;

impl Pool {
    /// Finds the donor whose name or address is `wanted`. Also returns true if that donor answers.
    pub async fn donor(&mut self, wanted: &str) -> Result<(Identity, bool), VolumeError> {
        let is_wanted =
            |it: &&Identity| it.name.as_str() == wanted || it.address.to_string() == wanted;
        if self.present.iter().map(ConnectedDonor::identity).find(is_wanted).is_none() {
            self.find_all().await?;
        }
        let records = self.records().await;
        let heard_of = self
            .members
            .values()
            .map(|it| &it.identity)
            .chain(records.iter().flat_map(|it| &it.donors));
        let absent = heard_of.filter(|it| self.place_of(it).is_none() && !self.is_gone(it));
        let all =
            absent.map(|it| (it, false)).chain(self.present.iter().map(|it| (it.identity(), true)));
        let found =
            BTreeMap::from_iter(all.filter(|it| is_wanted(&it.0)).map(|it| (it.0.address, it)));
        match Vec::from_iter(found.into_values())[..] {
            [(identity, answers)] => Ok((identity.clone(), answers)),
            [] => Err(VolumeError::NoSuchDonor(wanted.to_owned())),
            _ => Err(VolumeError::AmbiguousDonor(wanted.to_owned())),
        }
    }

    /// Changes how much a donor lends, and ends its drain.
    pub async fn lend(&mut self, donor: &Identity, bytes: u64) -> Result<(), VolumeError> {
        self.tell(donor, Request::Lend(bytes)).await.map_err(|error| match error {
            VolumeError::Donor(name, DonorError::Refused(why)) => {
                VolumeError::CannotLend(name, why)
            }
            error => error,
        })
    }

    /// Tells a donor to drain: to lend no more, and to ask its borrowers to move their slabs away.
    pub async fn drain(&mut self, donor: &Identity) -> Result<(), VolumeError> {
        self.tell(donor, Request::Drain).await
    }

    /// Tells every donor, and through them every borrower, that `dead` will never be back.
    pub async fn forget(&mut self, dead: &Identity) -> Result<(), VolumeError> {
        let tell = async |it: &mut ConnectedDonor| {
            it.session
                .tell(Request::Forget(dead.incarnation))
                .await
                .map_err(donor_error(&it.session))
        };
        join_all(self.present.iter_mut().map(tell)).await.into_iter().collect()
    }

    async fn tell(&mut self, donor: &Identity, request: Request) -> Result<(), VolumeError> {
        let place =
            self.place_of(donor).ok_or_else(|| VolumeError::DonorDown(donor.name.clone()))?;
        let session = &mut self.present[place].session;
        session.tell(request).await.map_err(donor_error(session))
    }
}
