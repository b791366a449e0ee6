//! The donor's Prometheus metrics.

use std::collections::{BTreeMap, BTreeSet};

use swapmeet_cli::metrics::Page;
use swapmeet_protocol::{DonorInfo, Duty, Identity, Kind, Name, Price, RELEASE, Standing, State};

use crate::donor::Donor;

pub(crate) fn page(donor: &Donor) -> Page {
    let (mut page, name) = (Page::default(), donor.gossip.identity().name);
    describe_memory(&mut page, donor);
    describe_keys(&mut page, donor, &name);
    describe_volumes(&mut page, donor, &name);
    page
}

fn describe_memory(page: &mut Page, donor: &Donor) {
    let ledger = donor.ledger();
    let DonorInfo { identity, duty, lend_bytes, held_bytes, free_bytes, excess_bytes, ask, .. } =
        ledger.describe();
    let ask = if ask == Price::FIRM { f64::INFINITY } else { ask.seconds() };
    for (name, help, value) in [
        ("memserver_lend_bytes", "The most that it lends.", lend_bytes as f64),
        ("memserver_held_bytes", "What it has lent.", held_bytes as f64),
        ("memserver_free_bytes", "What it has for firm volumes.", free_bytes as f64),
        ("memserver_excess_bytes", "What it is waiting to have back.", excess_bytes as f64),
        ("memserver_ask", "Seconds of stall per second that a GiB would save its host.", ask),
        (
            "memserver_draining",
            "Whether it is draining or stopping.",
            (duty != Duty::Lending).into(),
        ),
        ("memserver_volumes", "How many volumes it lends to.", ledger.listings().len() as f64),
    ] {
        page.add((name, help), &[("donor", identity.name.as_str())], value);
    }
    let (label, mut by_host) = (("donor", identity.name.as_str()), BTreeMap::<_, u64>::new());
    page.add(("memserver_version", "Which release it runs."), &[label, ("version", RELEASE)], 1.0);
    if let Some(bytes) = ledger.per_host_bytes {
        page.add(
            ("memserver_per_host_bytes", "The most that one host may hold."),
            &[label],
            bytes as f64,
        );
    }
    for account in ledger.accounts().volumes {
        *by_host.entry(account.usage.owner).or_default() += account.held_bytes;
    }
    for (host, bytes) in by_host {
        let labels = [label, ("host", host.as_str())];
        page.add(("memserver_host_held_bytes", "What one host holds."), &labels, bytes as f64);
    }
}

fn describe_keys(page: &mut Page, donor: &Donor, name: &Name) {
    let label = ("donor", name.as_str());
    for (place, key) in donor.keys.now().fingerprints().into_iter().enumerate() {
        let heading = ("memserver_key", "1 for the key in use, and 0 for another that it accepts.");
        page.add(heading, &[label, ("key", &key.to_string())], (place == 0).into());
    }
    let heading = ("memserver_key_file_broken", "1 while it cannot read its key file.");
    page.add(heading, &[label], donor.keys.is_file_broken().into());
}

/// Adds the metrics of each volume that the donor holds. Its state goes by the donor's record of
/// it, and by which donors gossip says are up.
fn describe_volumes(page: &mut Page, donor: &Donor, name: &Name) {
    let (ledger, members) = (donor.ledger(), donor.gossip.members());
    let forgotten = ledger.describe().forgotten;
    let up =
        BTreeSet::from_iter(members.iter().filter(|it| it.is_up).map(|it| it.identity.incarnation));
    let standing = |other: &Identity| match other.incarnation {
        it if forgotten.contains(&it) => Standing::Gone,
        it if up.contains(&it) => Standing::Confirmed,
        _ if members.iter().any(|member| member.identity.succeeds(other)) => Standing::Gone,
        _ => Standing::Silent,
    };
    for (record, inspection, account) in ledger.volumes() {
        let is_served =
            inspection.is_served() && (record.borrower().is_some() || record.kind == Kind::Cache);
        // Two volumes can have one name, and no two series may have the same labels.
        let (id, kind) = (
            format!("{:08x}", u128::from_be_bytes(record.volume.0) >> 96),
            record.kind.to_string(),
        );
        let labels = [
            ("donor", name.as_str()),
            ("volume", record.name.as_str()),
            ("kind", &kind),
            ("id", &id),
        ];
        let own_state = record.state(is_served, standing);
        for state in State::ALL {
            let text = state.to_string();
            let labels = [&labels[..], &[("state", &text)]].concat();
            let heading =
                ("memserver_volume_state", "Which state a volume is in, as seen from here.");
            page.add(heading, &labels, (state == own_state).into());
        }
        page.add(
            ("memserver_volume_served", "1 if a borrower serves it."),
            &labels,
            is_served.into(),
        );
        page.add(
            ("memserver_volume_held_bytes", "What it holds here."),
            &labels,
            account.held_bytes as f64,
        );
        if let Some(bytes) = account.usage.stored_bytes {
            page.add(
                ("memserver_volume_stored_bytes", "The data in the whole volume."),
                &labels,
                bytes as f64,
            );
        }
    }
}
