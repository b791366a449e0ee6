//! The donor's Prometheus metrics.

use swapmeet_cli::metrics::Page;
use swapmeet_protocol::{DonorInfo, Duty, Price};

use crate::donor::Donor;

pub(crate) fn page(donor: &Donor) -> Page {
    let (mut page, ledger) = (Page::default(), donor.ledger());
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
    page
}
