//! `swapmeet top`: shows this host's volumes and the pool, and refreshes them at an interval.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use swapmeet_cli::PoolFlags;
use swapmeet_daemon::socket::{self, Report};
use swapmeet_daemon::{RunDir, access};
use swapmeet_host::harden;
use swapmeet_protocol::Bytes;
use swapmeet_queue::Traffic;
use swapmeet_volume::Pool;

use super::{pool, status};
use crate::screen::Screen;
use crate::{output, savings};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How often to look
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = swapmeet_cli::parse_nonzero_duration)]
    interval: Duration,

    /// Print so many pages and end. Without a terminal, they are printed in any case
    #[arg(long, value_name = "N")]
    count: Option<usize>,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    run_dir: RunDir,
}

/// The volumes served here, at one moment.
struct Sample {
    reports: anyhow::Result<Vec<Report>>,
    /// One message for each daemon that gave no answer.
    warnings: Vec<String>,
    time: Instant,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let (count, (sender, pages), runtime) = (args.count, mpsc::sync_channel(0), harden::runtime()?);
    // Gather the pages on another thread, so that a slow donor does not hold up the keyboard.
    thread::spawn(move || {
        let (mut last, mut pause) = (Sample::take(&args.run_dir), args.interval / 4);
        loop {
            thread::sleep(std::mem::replace(&mut pause, args.interval));
            let (pool, next) = (runtime.block_on(survey(&args.pool)), Sample::take(&args.run_dir));
            let pool = pool.unwrap_or_else(|error| format!("The pool cannot be shown: {error:#}."));
            if sender.send(format!("{}\n\n{pool}", next.since(&last, &args.run_dir))).is_err() {
                return;
            }
            last = next;
        }
    });
    if count.is_none() && io::stdout().is_terminal() {
        return Ok(Screen::open()?.show(&pages)?);
    }
    let mut pages = pages.iter().take(count.unwrap_or(usize::MAX));
    swapmeet_cli::unless_unread(pages.try_for_each(|page| writeln!(io::stdout(), "{page}\n")))
}

async fn survey(flags: &PoolFlags) -> anyhow::Result<String> {
    anyhow::ensure!(!flags.join.is_empty(), "name a donor with --join");
    let status = Pool::find(access::required(flags)?).await?.status().await?;
    // The totals come first, because a large pool's tables do not fit on the screen.
    Ok(format!("{}\n\n{}", pool::summary(&status), pool::tables(&status)))
}

impl Sample {
    fn take(run_dir: &RunDir) -> Self {
        let mut warnings = Vec::new();
        let reports = socket::report_all(run_dir, |warning| warnings.push(format!("\n{warning}.")));
        Self { reports, warnings, time: Instant::now() }
    }

    /// Formats this sample as a table, with the request rates and latencies since the sample
    /// `last`.
    fn since(&self, last: &Self, run_dir: &RunDir) -> String {
        let (host, seconds) = (swapmeet_host::name(), (self.time - last.time).as_secs_f64());
        let row = |report @ Report { name, status, worker_pid, .. }: &Report| {
            let mut earlier = last.reports.iter().flatten();
            let earlier =
                earlier.find(|it| it.worker_pid == *worker_pid).map_or(status, |it| &it.status);
            let [reads, read_time] = rate_and_latency(&status.reads, &earlier.reads, seconds);
            let [writes, write_time] = rate_and_latency(&status.writes, &earlier.writes, seconds);
            let [written, repair] =
                [status.written_bytes, status.repair_bytes].map(|it| Bytes(it).to_string());
            let compressed = status.packed.as_ref().map(|it| Bytes(it.compressed_bytes));
            let bid = status.cache.as_ref().map_or("-".into(), |cache| output::price(cache.bid));
            [
                name.to_string(),
                status.state.to_string(),
                written,
                reads,
                read_time,
                writes,
                write_time,
                repair,
                bid,
                compressed.map_or("-".into(), |bytes| bytes.to_string()),
                output::cost(report.cost()),
            ]
        };
        let header = [
            "NAME",
            "STATE",
            "WRITTEN",
            "READS/S",
            "TAKING",
            "WRITES/S",
            "TAKING",
            "REPAIR",
            "BID",
            "COMPRESSED",
            "COST",
        ];
        let volumes = match &self.reports {
            Err(error) => format!("The volumes cannot be shown: {error:#}."),
            Ok(reports) if reports.is_empty() && self.warnings.is_empty() => {
                status::none_served(run_dir)
            }
            Ok(all) => {
                output::table(header, all.iter().map(row))
                    + &String::from_iter(all.iter().filter_map(status::health))
            }
        };
        let offloading = match swapmeet_offload::ask(run_dir) {
            Ok(None) => String::new(),
            Ok(Some(report)) => format!("\n\n{}", savings::describe(&report)),
            Err(_) if self.reports.is_err() => String::new(),
            Err(error) => format!("\n\n{error:#}."),
        };
        format!("swapmeet on {host}.\n\n{volumes}{}{offloading}", self.warnings.concat())
    }
}

/// Formats the requests per second and their mean latency, between two readings of a counter that
/// are `seconds` apart.
fn rate_and_latency(now: &Traffic, earlier: &Traffic, seconds: f64) -> [String; 2] {
    let requests = now.requests.saturating_sub(earlier.requests) as f64;
    [format!("{:.0}", requests / seconds), output::time((now.seconds - earlier.seconds) / requests)]
}
