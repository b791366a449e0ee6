//! Starts the daemon, runs a round each second, and answers commands and scrapes meanwhile.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use swapmeet_cli::metrics::MetricsFlag;
use swapmeet_daemon::{Claim, RunDir, on_control_thread};
use swapmeet_host::{StopSignals, logging, notify_ready};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::cgroup::check_kernel;
use crate::metrics;
use crate::name::CgroupName;
use crate::report::{self, Report};
use crate::round::Rounds;

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// A round that takes longer than this is reported as a pause, since its figures are stale.
const STUCK_AFTER: Duration = Duration::from_secs(30);
/// A pause is logged once it has lasted this long. Swap that grows is often short of room briefly.
const LOG_PAUSE_AFTER: Duration = Duration::from_secs(5);
const ANSWER_DEADLINE: Duration = Duration::from_secs(10);

/// The report of the last round, and when that round ended.
struct Latest(RefCell<(Report, Instant)>);

/// The lock that keeps a second daemon from starting, and the task that answers on the socket.
struct Socket {
    claim: Claim,
    _task: JoinSet<()>,
}

/// Logs each pause that lasts, and its end.
#[derive(Default)]
struct PauseLog {
    since: Option<Instant>,
    logged: Option<String>,
}

/// Offloads the cgroups `names` until SIGTERM or SIGINT. `budget` is the share of time for which
/// each may wait for memory.
pub fn run(
    names: &[CgroupName],
    budget: f64,
    run_dir: &RunDir,
    metrics: &MetricsFlag,
) -> anyhow::Result<()> {
    check_kernel()?;
    on_control_thread(async {
        let mut signals = StopSignals::catch()?;
        let rounds = Rounds::new(names, budget, run_dir.clone())?;
        ensure!(
            report::ask(run_dir)?.is_none(),
            "`swapmeet offload` already runs on this host. Stop it, and name all the cgroups in one \
             command"
        );
        tokio::select! {
            outcome = serve(rounds, run_dir, metrics) => outcome,
            () = signals.next() => Ok(()),
        }
    })
}

async fn serve(mut rounds: Rounds, run_dir: &RunDir, flag: &MetricsFlag) -> anyhow::Result<()> {
    let first = rounds.run()?;
    let names = Vec::from_iter(first.cgroups.iter().map(|it| it.name.as_str())).join(", ");
    let latest = Rc::new(Latest(RefCell::new((first, Instant::now()))));
    let for_scrapes = latest.clone();
    flag.serve(async move || metrics::page(&for_scrapes.report()))?;
    let mut socket = Socket::open(run_dir, &latest)?;
    logging::announce(&format!("offloading {names}"));
    notify_ready();

    let mut pauses = PauseLog::default();
    loop {
        sleep(ROUND_INTERVAL).await;
        if !socket.claim.is_valid() || !socket.claim.has_socket() {
            log::warn!("making the lock and the socket again, which have been removed");
            drop(socket);
            socket = Socket::open(run_dir, &latest)?;
        }
        let report;
        (report, rounds) = spawn_blocking(move || (rounds.run(), rounds)).await?;
        let report = report.context("offloading cannot go on")?;
        pauses.update(report.paused.as_deref());
        latest.0.replace((report, Instant::now()));
    }
}

/// Sends the latest report to each command that connects.
async fn answer(listener: UnixListener, latest: Rc<Latest>) {
    loop {
        match listener.accept().await {
            Ok((mut stream, _)) => {
                let line = latest.report().to_line();
                let _ = timeout(ANSWER_DEADLINE, stream.write_all(line.as_bytes())).await;
            }
            Err(_) => sleep(ROUND_INTERVAL).await,
        }
    }
}

impl Socket {
    fn open(run_dir: &RunDir, latest: &Rc<Latest>) -> anyhow::Result<Self> {
        let (dir, name) = report::address(run_dir)?;
        let (claim, listener) = dir.claim(&name)?;
        listener.set_nonblocking(true)?;
        let mut task = JoinSet::new();
        task.spawn_local(answer(listener.try_into()?, latest.clone()));
        Ok(Self { claim, _task: task })
    }
}

impl Latest {
    fn report(&self) -> Report {
        let (mut report, time) = self.0.borrow().clone();
        if time.elapsed() > STUCK_AFTER {
            report.paused = Some(format!(
                "the kernel or a daemon has kept it waiting for {} s, so its figures are that old",
                time.elapsed().as_secs()
            ));
        }
        report
    }
}

impl PauseLog {
    fn update(&mut self, reason: Option<&str>) {
        self.since = reason.and(self.since.or(Some(Instant::now())));
        let has_lasted = self.since.is_some_and(|since| since.elapsed() >= LOG_PAUSE_AFTER);
        match reason {
            _ if reason == self.logged.as_deref() => return,
            Some(reason) if has_lasted => log::warn!("offloading is paused: {reason}"),
            Some(_) => return,
            None => log::info!("offloading goes on"),
        }
        self.logged = reason.map(str::to_owned);
    }
}
