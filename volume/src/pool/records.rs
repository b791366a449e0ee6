//! Fetches volumes' newest records from donors, and sends each record to the donors that it no
//! longer names, so that those donors free their leftover slabs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use futures_util::future::join_all;
use swapmeet_protocol::{Listing, Record, Request, VolumeId};

use super::{ConnectedDonor, MIN_GRACE, Pool};
use crate::error::VolumeError;

impl Pool {
    /// The newest record of every volume.
    pub(super) async fn records(&mut self) -> Vec<Record> {
        let mut records = Vec::new();
        for volume in BTreeSet::from_iter(self.listings().map(|listing| listing.volume)) {
            records.extend(self.fetch(volume).await);
        }
        records
    }

    /// Like [`Self::records`], but also connects to the donors that only records name, which gossip
    /// has yet to spread and which may hold further volumes. Also fetches every donor's accounts.
    pub(super) async fn all_records(&mut self) -> Result<Vec<Record>, VolumeError> {
        loop {
            let (records, called) = (self.records().await, self.called.len());
            for donor in records.iter().flat_map(|record| &record.donors) {
                if !self.members.contains_key(&donor.address) && !self.is_gone(donor) {
                    self.call(donor.address);
                }
            }
            if self.called.len() == called {
                join_all(self.present.iter_mut().map(ConnectedDonor::fetch_accounts)).await;
                return Ok(records);
            }
            self.find_prompt(MIN_GRACE).await?;
        }
    }

    /// Frees the slabs that donors still hold for volumes that dropped those donors while the
    /// donors were away.
    pub async fn free_all_leftovers(&mut self) {
        for record in self.records().await {
            self.free_leftovers_if_active(&record).await;
        }
    }

    /// Calls [`Self::free_leftovers`] if the donors show that `record` is active.
    pub(super) async fn free_leftovers_if_active(&mut self, record: &Record) {
        let has_it = |donor| {
            let mut listings =
                self.place_of(donor).into_iter().flat_map(|it| &self.present[it].volumes);
            listings.any(|it| (it.volume, it.sequence) == (record.volume, record.sequence))
        };
        if record.host.is_none() || record.acting_set().all(has_it) {
            self.free_leftovers(record).await;
        }
    }

    /// Sends `record` to each donor that holds part of its volume but is not listed in it, so that
    /// the donor frees that part. `record` must be active: stored by all its acting donors.
    /// Otherwise the next writer could be left with an older record that still needs the freed
    /// slabs.
    pub(super) async fn free_leftovers(&mut self, record: &Record) {
        let is_left_over = |donor: &&mut ConnectedDonor| {
            !record.donors.contains(donor.identity()) && donor.holds(record.volume)
        };
        let left_over = self.present.iter_mut().filter(is_left_over);
        join_all(left_over.map(|donor| donor.session.tell(Request::Store(record.clone())))).await;
    }

    /// Fetches the record of `volume` from the donor that lists the newest one. If that donor
    /// fails, the one with the next newest is asked, and so on.
    pub(super) async fn fetch(&mut self, volume: VolumeId) -> Option<Record> {
        let mut holders: Vec<_> = (self.present.iter_mut())
            .filter_map(|it| Some((it.volumes.iter().find(|it| it.volume == volume)?.sequence, it)))
            .collect();
        holders.sort_by_key(|&(sequence, _)| Reverse(sequence));
        for (_, donor) in holders {
            if let Ok(record) = donor.session.ask(Request::Fetch(volume)).await {
                return Some(record);
            }
        }
        None
    }

    pub(super) fn listings(&self) -> impl Iterator<Item = &Listing> {
        self.present.iter().flat_map(|donor| &donor.volumes)
    }
}

impl ConnectedDonor {
    pub(super) fn holds(&self, volume: VolumeId) -> bool {
        self.volumes.iter().any(|it| it.volume == volume)
    }
}
