//! Asks donors whether their volumes' writers are alive, which no record can say.

use futures_util::future::join_all;
use swapmeet_protocol::{
    DonorError, Identity, Inspection, Kind, Listing, Record, Request, VolumeState,
};

use super::access::Access;
use super::{ConnectedDonor, Pool};

impl Pool {
    /// The newest record of every volume. Until the next call, the methods below can judge them.
    pub(super) async fn inspected_records(&mut self) -> Vec<Record> {
        // Records come first, so that a donor which has one is not taken to lag behind it.
        let records = self.records().await;
        join_all(self.present.iter_mut().map(|donor| donor.inspect(&self.access))).await;
        records
    }

    /// What the donors in reach say of the volume.
    pub(super) fn inspections(&self, record: &Record) -> impl Iterator<Item = &Inspection> {
        self.present.iter().filter_map(|donor| donor.inspection(record))
    }

    /// Whether it is attached, and some donor hears from its writer.
    pub(super) fn is_served(&self, record: &Record) -> bool {
        record.host.is_some() && self.inspections(record).any(Inspection::is_served)
    }

    /// Whether the volume could go on with `donor` alone. A named volume needs a witness of its
    /// newest record for that.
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

    /// A donor that fails to answer vouches for nothing.
    async fn inspect(&mut self, access: &Access) {
        self.inspections = match self.session.ask(Request::Inspect).await {
            Err(DonorError::TooOld { .. }) => {
                let mut inspections = Vec::new();
                for listing in &self.volumes {
                    let (donor, volume) = (&self.identity().name, &listing.name);
                    let complain = |error: &_| {
                        log::warn!(
                            "donor {donor} cannot say whether the borrower of {volume} is alive, so that may be wrongly shown as silent: {error}"
                        )
                    };
                    inspections.extend(
                        self.inspect_in_version_1(access, listing).await.inspect_err(complain),
                    );
                }
                inspections
            }
            answer => answer.unwrap_or_default(),
        };
    }

    /// Version 1 tells only the holder of a volume's lock. A lock ends with its session, so this
    /// opens one for the purpose, and holds up no other command for longer than a round trip.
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
