//! Says which requests belong in the donor's audit trail, and in which words.
//!
//! Each event starts with a verb that is part of the manual, so that logs can be searched for it.

use swapmeet_protocol::{Bytes, Member, Record, Request, VolumeId};

use super::{DonorHost, Ledger};

impl<P: DonorHost> Ledger<P> {
    /// What `request` will have done if it succeeds, unless that is of no interest to an audit.
    /// Call this before [`Self::handle`]. `members` gives the pool's donors.
    pub fn audit(
        &self,
        request: &Request,
        members: impl FnOnce() -> Vec<Member>,
    ) -> Option<String> {
        let record = |volume: &VolumeId| self.volumes.get(volume)?.record().ok();
        let own_name = &self.identity.name;
        match request {
            Request::Commit(volume) => {
                record(volume).map(|it| format!("create {} ({}, {})", it.name, it.kind, shape(it)))
            }
            Request::Trade { cache, .. } if record(&cache.volume).is_none() => {
                Some(format!("create {} ({})", cache.name, cache.kind))
            }
            Request::Store(new) => {
                // The records of a volume that is still being made tell of nothing yet.
                self.volumes.get(&new.volume)?.listing()?;
                change(record(&new.volume)?, new)
            }
            Request::Delete(volume) | Request::Release(volume) | Request::Reclaim(volume) => {
                record(volume).map(|it| format!("delete {}", it.name))
            }
            Request::Deleted(volumes) => {
                let names =
                    Vec::from_iter(volumes.iter().filter_map(record).map(|it| it.name.as_str()));
                (!names.is_empty()).then(|| format!("delete {} (passed on)", names.join(", ")))
            }
            Request::Lend(bytes) => Some(format!("lend {} of {own_name}", Bytes(*bytes))),
            Request::Drain => Some(format!("drain {own_name}")),
            Request::Forget(donor) if !self.forgotten.contains(donor) => {
                let records = self.volumes.values().filter_map(|it| it.record().ok());
                let in_records = records.flat_map(|it| it.donors.iter().cloned());
                let mut known = members().into_iter().map(|it| it.identity).chain(in_records);
                let name = known.find(|it| it.incarnation == *donor).map(|it| it.name.to_string());
                Some(format!("forget {}", name.as_deref().unwrap_or("an unknown donor")))
            }
            _ => None,
        }
    }
}

/// What has happened to a volume between its records `old` and `new`.
fn change(old: &Record, new: &Record) -> Option<String> {
    let name = &old.name;
    let is_new_claim = new.sequence.claim > old.sequence.claim;
    let is_new_writer = new.generation.claim > old.generation.claim;
    if (name, shape(old)) != (&new.name, shape(new)) {
        return Some(format!("change {name} ({}) to {} ({})", shape(old), new.name, shape(new)));
    }
    match (old.borrower(), new.borrower()) {
        (Some(from), Some(to)) if is_new_writer && from != to => {
            Some(format!("takeover of {name} from {}", from.name))
        }
        (None, Some(_)) => Some(format!("attach {name}")),
        (Some(_), Some(_)) if is_new_writer => Some(format!("attach {name} again")),
        _ if is_new_claim && new.tender().is_some() => Some(format!("tend {name}")),
        (Some(_), None) => Some(format!("detach {name}")),
        _ => None,
    }
}

fn shape(record: &Record) -> String {
    let copies = record.layout.copies();
    format!(
        "{} in {copies} {}",
        Bytes(record.size_bytes),
        if copies == 1 { "copy" } else { "copies" }
    )
}
