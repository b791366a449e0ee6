//! Asks donors whether their volumes' writers are alive, which no record can say.

use futures_util::future::join_all;
use swapmeet_protocol::{
    DonorError, Identity, Inspection, Kind, Listing, Record, Request, VolumeState,
};

use super::access::Access;
use super::{ConnectedDonor, Pool};

impl Pool {
    /// Returns the newest record of every volume, and asks each donor about the volumes' writers.
    /// [`Self::inspections`], [`Self::is_served`] and [`Self::is_confirmed`] use those answers.
    pub(super) async fn inspected_records(&mut self) -> Vec<Record> {
        // Fetch the records before inspecting. In the other order, a record stored in between would
        // make the donors seem to lag behind it.
        let records = self.records().await;
        self.inspect().await;
        records
    }

    /// Asks each donor about the writers of its volumes.
    pub(super) async fn inspect(&mut self) {
        join_all(self.present.iter_mut().map(|donor| donor.inspect(&self.access))).await;
    }

    /// What each donor that answers has said about the writer of the volume of `record`.
    pub(super) fn inspections(&self, record: &Record) -> impl Iterator<Item = &Inspection> {
        self.present.iter().filter_map(|donor| donor.inspection(record))
    }

    /// True if the volume of `record` is attached, and some donor hears from its writer.
    pub(super) fn is_served(&self, record: &Record) -> bool {
        record.host.is_some() && self.inspections(record).any(Inspection::is_served)
    }

    /// True if the volume of `record` could go on with `donor` alone. For a named volume, `donor`
    /// must be in the acting set and have stored `record` or a later one.
    pub(super) fn is_confirmed(&self, record: &Record, donor: &Identity) -> bool {
        let inspection = self.place_of(donor).and_then(|it| self.present[it].inspection(record));
        record.kind != Kind::Named
            || record.acting_set().any(|it| it == donor)
                && inspection.is_some_and(|it| it.sequence >= record.sequence)
    }
}

impl ConnectedDonor {
    fn inspection(&self, record: &Record) -> Option<&Inspection> {
        self.inspections.iter().find(|it| it.volume == record.volume)
    }

    /// Asks this donor about the writers of its volumes. If it fails to answer, it has no
    /// inspections, and so is no evidence that any writer is alive.
    async fn inspect(&mut self, access: &Access) {
        self.inspections = match self.session.ask(Request::Inspect).await {
            Err(DonorError::TooOld { .. }) => {
                let mut inspections = Vec::new();
                for listing in &self.volumes {
                    let (donor, volume) = (&self.identity().name, &listing.name);
                    let warn = |error: &_| {
                        log::warn!(
                            "donor {donor} cannot say whether the borrower of {volume} is alive, so that may be wrongly shown as silent: {error}"
                        )
                    };
                    inspections
                        .extend(self.inspect_in_version_1(access, listing).await.inspect_err(warn));
                }
                inspections
            }
            answer => answer.unwrap_or_default(),
        };
    }

    /// Inspects one volume on a donor of protocol version 1, which reports on a writer only to the
    /// holder of the volume's lock. A lock ends with its session, so this opens a short session of
    /// its own, and holds up no other command for longer than a round trip.
    async fn inspect_in_version_1(
        &self,
        access: &Access,
        listing: &Listing,
    ) -> Result<Inspection, DonorError> {
        let &Listing { volume, sequence, kind, .. } = listing;
        if listing.host.is_none() || kind == Kind::Cache {
            let (silence, is_connected) = (Default::default(), kind == Kind::Cache);
            return Ok(Inspection { volume, sequence, silence, is_connected });
        }
        let mut session = access.reopen(self.identity()).await?;
        let VolumeState { record, silence, is_connected, .. } =
            session.ask_retrying_busy(Request::Lock(volume)).await?;
        Ok(Inspection { volume, sequence: record.sequence, silence, is_connected })
    }
}
