//! `swapmeet drain`: tells donors to drain, and waits until everything has moved off them.
//!
//! The borrower of an attached volume moves its slabs by itself. A detached volume has no borrower,
//! so this command is its tender for as long as the move takes.

use std::collections::BTreeSet;
use std::future::pending;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use indicatif::ProgressBar;
use swapmeet_cli::{PoolFlags, parse_duration};
use swapmeet_daemon::{RunDir, access, layouts, on_control_thread};
use swapmeet_host::StopSignals;
use swapmeet_protocol::{Bytes, Identity, Name};
use swapmeet_volume::{Access, Blocker, Pool, RemovalImpact, Volume, VolumeError, VolumeImpact};
use tokio::time::{Instant, sleep};

use crate::flags::Limit;
use crate::turn::{take_turn, tender_options};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A lack of room fails the drain only after this many polls in a row, because free room comes and
/// goes while slabs move.
const SHORT_POLLS: u32 = 25;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Their names or addresses
    #[arg(required = true, value_name = "DONOR")]
    donors: Vec<String>,

    /// Only say whether they would stop now if told to, and lose nothing
    #[arg(long)]
    check: bool,

    /// Stop waiting after this long. The donors go on draining
    #[arg(long, value_name = "DURATION", default_value = "never", value_parser = parse_duration)]
    timeout: Limit,

    /// For a memserver that is stopping: give each detached volume one turn
    #[arg(long, hide = true)]
    only_detached: bool,

    #[command(flatten)]
    pool: PoolFlags,

    // The flag is released, and so stays, although a drain keeps no file.
    #[command(flatten)]
    _run_dir: RunDir,
}

struct Drain {
    access: Access,
    donors: Vec<Identity>,
    /// Resolves, with the reason, when a stop signal comes or `--timeout` runs out.
    give_up: Shared<LocalBoxFuture<'static, &'static str>>,
    progress: ProgressBar,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    on_control_thread(async {
        let access = access::required(&args.pool)?;
        let (mut pool, mut donors) = (Pool::find(access.clone()).await?, Vec::new());
        // A donor that is only slow must not make the pool seem short of room or of copies.
        pool.find_members().await?;
        for wanted in &args.donors {
            match pool.donor(wanted).await? {
                (donor, false) if !args.check => {
                    return Err(VolumeError::DonorDown(donor.name).into());
                }
                (donor, _) => donors.push(donor),
            }
        }
        let impact = pool.without(&donors, layouts::can_attach).await;
        if args.check {
            return check(&impact);
        }
        let give_up = give_up(StopSignals::catch()?, args.timeout).boxed_local().shared();
        let progress = swapmeet_cli::progress_bar("moving", impact.held_bytes);
        let drain = Drain { access, donors, give_up, progress };
        if args.only_detached {
            drain.move_detached(&impact).await
        } else {
            drain.run(pool, &impact).await
        }
    })
}

/// `drain --check`: fails unless the donors could stop now without loss.
fn check(impact: &RemovalImpact) -> anyhow::Result<()> {
    if let Some(donor) = impact.silent.first() {
        bail!("there is no telling, because donor {donor} does not answer. Try again when it does");
    }
    let at_risk = impact.volumes.iter().filter(|volume| volume.at_risk_bytes > 0);
    let describe = |it: &VolumeImpact| {
        format!(
            "{}{} of {}",
            if it.is_packed { "up to " } else { "" },
            Bytes(it.at_risk_bytes),
            it.name
        )
    };
    let at_risk = Vec::from_iter(at_risk.map(describe));
    ensure!(at_risk.is_empty(), "stopping now would lose {}. Drain first", at_risk.join(", "));
    if let Some(blocker) = impact.volumes.iter().find_map(VolumeImpact::explain_blocker) {
        bail!("a donor that was told to stop now would stay, because {blocker}");
    }
    swapmeet_cli::print(match impact.volumes.iter().any(|volume| volume.is_packed) {
        true => "Stopping now would lose nothing: every slab can be rebuilt from other donors.",
        false => "Stopping now would lose nothing: other donors have a current copy of every slab.",
    })
}

async fn give_up(mut signals: StopSignals, timeout: Limit) -> &'static str {
    let time_is_up = async {
        match timeout {
            Some(timeout) => sleep(timeout).await,
            None => pending().await,
        }
    };
    tokio::select! {
        () = signals.next() => "interrupted",
        () = time_is_up => "the time is up",
    }
}

impl Drain {
    async fn run(self, mut pool: Pool, first: &RemovalImpact) -> anyhow::Result<()> {
        ensure!(first.shortfall_bytes == 0, shortfall(first));
        for donor in &self.donors {
            pool.drain(donor).await?;
        }
        drop(pool);
        log::info!("moving {}", Bytes(first.held_bytes));
        let (mut short_polls, mut explained) = (0, BTreeSet::new());
        loop {
            let impact = self.poll_impact().await?;
            if impact.held_bytes == 0 && impact.volumes.is_empty() && impact.silent.is_empty() {
                self.progress.finish_and_clear();
                log::info!("drained. `swapmeet lend` brings a donor back into use");
                return Ok(());
            }
            if let Some(donor) = impact.lending.first() {
                bail!(
                    "donor {donor} has been told to lend again. Drain it anew if that was a mistake"
                );
            }
            let unserved = impact
                .volumes
                .iter()
                .filter(|it| matches!(it.blocker, Some(Blocker::SilentBorrower(_))));
            for blocker in unserved.filter_map(VolumeImpact::explain_blocker) {
                if explained.insert(blocker.clone()) {
                    log::warn!("waiting, because {blocker}");
                }
            }
            short_polls = if impact.shortfall_bytes > 0 { short_polls + 1 } else { 0 };
            ensure!(short_polls < SHORT_POLLS, shortfall(&impact));
            self.move_detached(&impact).await?;
            tokio::select! {
                biased;
                reason = self.give_up.clone() => {
                    bail!("{reason}, and {}. The donors go on draining", what_is_left(&impact));
                }
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    }

    /// Asks the pool what is left on the draining donors, and updates the progress bar. This also
    /// has donors free the slabs that their volumes' records no longer place on them.
    async fn poll_impact(&self) -> anyhow::Result<RemovalImpact> {
        let mut pool = Pool::find(self.access.clone()).await?;
        pool.free_all_leftovers().await;
        let impact = pool.without(&self.donors, layouts::can_attach).await;
        self.progress
            .set_position(self.progress.length().unwrap_or(0).saturating_sub(impact.held_bytes));
        Ok(impact)
    }

    /// Moves each detached volume in `impact`. A volume that cannot be moved does not hold up the
    /// rest: the first error is returned at the end.
    async fn move_detached(&self, impact: &RemovalImpact) -> anyhow::Result<()> {
        let (mut outcome, detached) = (Ok(()), impact.volumes.iter().filter(|it| it.is_detached));
        for volume in detached.take_while(|_| self.should_continue()) {
            match self.move_one(&volume.name).await {
                // These errors are harmless: the volume has been deleted, or another process has it
                // now and will move it.
                Ok(())
                | Err(
                    VolumeError::Tended { .. } | VolumeError::Busy(_) | VolumeError::NotFound(_),
                ) => {}
                Err(error) => {
                    outcome = outcome.and(Err(anyhow!("cannot move {}: {error}", volume.name)))
                }
            }
        }
        outcome
    }

    fn should_continue(&self) -> bool {
        self.give_up.clone().now_or_never().is_none()
    }

    /// Tends the volume `name` until all that can move has moved.
    async fn move_one(&self, name: &Name) -> Result<(), VolumeError> {
        let mut locked = Pool::find(self.access.clone()).await?.lock(name).await?;
        if locked.record().borrower().is_some() {
            return Ok(());
        }
        locked.check_is_unserved().await?;
        let mut next_poll = Instant::now() + POLL_INTERVAL;
        let has_work = async |volume: &dyn Volume| {
            if Instant::now() >= next_poll {
                let _only_for_the_progress_bar = self.poll_impact().await;
                next_poll = Instant::now() + POLL_INTERVAL;
            }
            !volume.is_at_rest() && self.should_continue()
        };
        take_turn(locked, tender_options(swapmeet_host::name()), has_work).await
    }
}

fn shortfall(impact: &RemovalImpact) -> String {
    if let Some(reason) = impact.volumes.iter().find_map(VolumeImpact::explain_shortfall) {
        return reason;
    }
    let bytes = Bytes(impact.shortfall_bytes);
    format!("the other donors are {bytes} short of room. Add a donor, or use `swapmeet lend`")
}

fn what_is_left(impact: &RemovalImpact) -> String {
    let volumes = Vec::from_iter(impact.volumes.iter().map(|it| it.name.as_str())).join(", ");
    match impact.silent.first() {
        Some(donor) => format!("donor {donor} does not answer"),
        None => format!(
            "{} of {volumes} is still there, for their borrowers to move",
            Bytes(impact.held_bytes)
        ),
    }
}
