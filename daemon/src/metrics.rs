//! A volume's Prometheus metrics. The parent serves them, and asks its worker for each scrape, so
//! the endpoint stays up when a worker dies.

use std::sync::Arc;
use std::time::Duration;

use swapmeet_cli::metrics::Page;
use swapmeet_protocol::Name;
use swapmeet_queue::Traffic;
use swapmeet_volume::{CacheStatus, PackedStatus, State, Status};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::run_dir::RunDir;
use crate::socket::{self, Report};

/// How long a scrape waits for the worker before it reports `swapmeet_up` as 0.
const DEADLINE: Duration = Duration::from_secs(2);

/// Makes the metrics page from the worker's status. Only one request to the worker runs at a time.
pub(crate) struct Scraper {
    name: Name,
    run_dir: Arc<Mutex<RunDir>>,
}

impl Scraper {
    pub(crate) fn new(run_dir: RunDir, name: Name) -> Self {
        Self { name, run_dir: Arc::new(Mutex::new(run_dir)) }
    }

    pub(crate) async fn page(&self) -> Page {
        // The blocking task owns the lock guard, since it keeps running even if the HTTP client
        // hangs up and this future is dropped.
        let (run_dir, name) = (self.run_dir.clone().lock_owned().await, self.name.clone());
        let mut page = Page::default();
        let report = spawn_blocking(move || socket::report(&run_dir, &name, DEADLINE)).await;
        let (report, volume) = (report.ok().and_then(Result::ok).flatten(), self.name.as_str());
        let is_up = report.is_some().into();
        page.add(("swapmeet_up", "Whether its worker answers."), &[("volume", volume)], is_up);
        if let Some(report) = report {
            describe(&mut page, volume, &report.status);
            describe_storage(&mut page, volume, &report);
            describe_daemon(&mut page, volume, &report);
        }
        page
    }
}

fn describe(page: &mut Page, volume: &str, status: &Status) {
    let volume = ("volume", volume);
    for state in State::ALL {
        let labels = [volume, ("state", &state.to_string())];
        page.add(
            ("swapmeet_state", "Which state it is in."),
            &labels,
            (status.state == state).into(),
        );
    }
    for (name, help, value) in [
        ("swapmeet_size_bytes", "What it offers.", status.size_bytes),
        ("swapmeet_max_bytes", "What it could grow to.", status.max_bytes),
        ("swapmeet_held_bytes", "What donors hold, counting every copy.", status.held_bytes),
        ("swapmeet_written_bytes", "What is in use.", status.written_bytes),
        ("swapmeet_repair_bytes", "What is left to copy.", status.repair_bytes),
        ("swapmeet_repaired_bytes_total", "What repair has copied.", status.repaired_bytes),
        ("swapmeet_resync_bytes", "What is left to compare after a crash.", status.resync_bytes),
        ("swapmeet_is_new", "1 if it began empty at this attach.", status.is_new.into()),
        ("swapmeet_lost_bytes", "What has no copy left.", status.lost_bytes),
        ("swapmeet_checksum_errors_total", "Bad copies of pages.", status.checksum_errors),
    ] {
        page.add((name, help), &[volume], value as f64);
    }
    for (op, traffic) in [("read", &status.reads), ("write", &status.writes)] {
        let Traffic { requests, errors, bytes, seconds, latencies } = traffic;
        let (labels, buckets) = ([volume, ("op", op)], Traffic::bounds().zip(latencies.clone()));
        page.add(("swapmeet_io_errors_total", "Requests that failed."), &labels, *errors as f64);
        page.add(("swapmeet_io_bytes_total", "The size of all requests."), &labels, *bytes as f64);
        let heading = ("swapmeet_io_duration_seconds", "How long the daemon takes over a request.");
        page.add_histogram(heading, &labels, (*requests, *seconds), buckets);
    }
    let unreachable = status.donors.iter().filter(|donor| !donor.reachable).count() as f64;
    let by_tcp = status.donors.iter().filter(|donor| donor.transport == "tcp").count() as f64;
    page.add(("swapmeet_donors", "How many it uses."), &[volume], status.donors.len() as f64);
    page.add(("swapmeet_donors_unreachable", "How many are out of reach."), &[volume], unreachable);
    page.add(("swapmeet_donors_by_tcp", "How many are not reached by RDMA."), &[volume], by_tcp);
    if let Some(price) = status.pool_price {
        page.add(("swapmeet_pool_price", "What a GiB is worth on its donors."), &[volume], price);
    }
    if let Some(CacheStatus { hits, misses, bid, .. }) = status.cache {
        for (name, help, value) in [
            ("swapmeet_cache_hits_total", "Pages that were read from donors.", hits as f64),
            ("swapmeet_cache_misses_total", "Pages that were read from the origin.", misses as f64),
            ("swapmeet_cache_bid", "Seconds of stall per second that a GiB would save.", bid),
        ] {
            page.add((name, help), &[volume], value);
        }
    }
}

fn describe_daemon(page: &mut Page, volume: &str, report: &Report) {
    let volume = ("volume", volume);
    let labels = [volume, ("version", report.version.as_str())];
    page.add(("swapmeet_version", "Which release its worker runs."), &labels, 1.0);
    for (place, key) in report.keys.iter().enumerate() {
        let heading = ("swapmeet_key", "1 for the key in use, and 0 for another that it has.");
        page.add(heading, &[volume, ("key", key)], (place == 0).into());
    }
    let heading = ("swapmeet_key_file_broken", "1 while it cannot read its key file.");
    page.add(heading, &[volume], report.is_key_file_broken.into());
}

/// Adds the metrics that say how the volume stores its pages, and what that costs the pool.
fn describe_storage(page: &mut Page, volume: &str, report: &Report) {
    let (volume, packed) = (("volume", volume), report.status.packed.as_ref());
    let labels = [volume, ("layout", report.layout().as_str())];
    page.add(("swapmeet_layout", "Which layout it has."), &labels, 1.0);
    if let Some(cost) = report.cost() {
        page.add(("swapmeet_cost", "The bytes held for each byte in use."), &[volume], cost);
    }
    // Only a packed volume can refuse a write. The others report 0, so that one alert covers all.
    let heading = ("swapmeet_refused_writes_total", "Writes for which the pool had no room.");
    page.add(heading, &[volume], packed.map_or(0, |it| it.refused_writes) as f64);
    let Some(PackedStatus {
        compressed_bytes,
        stripe,
        cleaned_bytes,
        pool_is_full,
        marginal_cost,
        ..
    }) = packed
    else {
        return;
    };
    let heading = ("swapmeet_pool_is_full", "1 while the pool has no room for the volume to grow.");
    page.add(heading, &[volume], f64::from(u8::from(*pool_is_full)));
    let heading = ("swapmeet_marginal_cost", "The bytes held for each further byte in use.");
    page.add(heading, &[volume], *marginal_cost);
    let heading = ("swapmeet_stripe", "The strips of data and of parity in most of its stripes.");
    page.add(heading, &[volume, ("stripe", stripe)], 1.0);
    for (name, help, value) in [
        ("swapmeet_compressed_bytes", "What its pages compress to.", compressed_bytes),
        ("swapmeet_cleaned_bytes_total", "What the cleaner has written again.", cleaned_bytes),
    ] {
        page.add((name, help), &[volume], *value as f64);
    }
}
