//! `swapmeet set`: changes a named volume's size, number of copies or name, and waits until the
//! volume has all its copies.

use std::time::Duration;

use anyhow::{Context, bail};
use clap::{ArgGroup, value_parser};
use indicatif::ProgressBar;
use swapmeet_cli::{PoolFlags, parse_size};
use swapmeet_daemon::{access, layouts, on_control_thread};
use swapmeet_protocol::limits::MAX_COPIES;
use swapmeet_protocol::{Bytes, Name, Record};
use swapmeet_volume::{Access, Assessment, Change, Locked, Need, Pool, Volume, VolumeError};
use tokio::time::{Instant, sleep};

use crate::health::warn_of_no_room_to_repair;
use crate::image::unless_interrupted;
use crate::output::Granting;
use crate::turn::{take_turn, tender_options};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a lack of room, or the borrower's silence, must last before the command gives up.
const PATIENCE: Duration = Duration::from_secs(10);
const RESUMING_TIME: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub(crate) struct Args {
    /// The volume
    #[arg(value_name = "NAME")]
    volume: Name,

    /// Its new size, as in 32G. A volume cannot shrink
    #[arg(long, group = "change", value_name = "SIZE", value_parser = parse_size)]
    size: Option<u64>,

    /// Its new number of copies, from 1 to 4
    #[arg(long, group = "change", value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(MAX_COPIES)))]
    copies: Option<u8>,

    /// Its new name
    #[arg(long, group = "change", value_name = "NEW")]
    name: Option<Name>,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let change = Change { size_bytes: args.size, copies: args.copies, name: args.name.clone() };
    on_control_thread(async {
        let access = access::required(&args.pool)?;
        let (locked, old) = make_change(&access, &args.volume, &change).await?;
        let new = locked.record().clone();
        let is_changed = new.sequence != old.sequence;
        let own_turn = Some(locked).filter(|_| is_changed && new.borrower().is_none());
        let finished = unless_interrupted(finish(access.clone(), &new, own_turn)).await;
        let state = describe(&new);
        finished.with_context(|| {
            format!("{state}, and the pool goes on copying, but this command has stopped waiting")
        })?;
        log::info!("{state}");
        explain_what_is_left(&old, &new);
        if new.size_bytes > old.size_bytes || new.layout.copies() > old.layout.copies() {
            warn_of_no_room_to_repair(access).await;
        }
        Ok(())
    })
}

/// Makes `change`, and returns the locked volume and its record from before. A borrower that is not
/// heard from is waited for, since it may only be resuming after an earlier change.
async fn make_change(
    access: &Access,
    name: &Name,
    change: &Change,
) -> Result<(Locked, Record), VolumeError> {
    let deadline = Instant::now() + RESUMING_TIME;
    loop {
        let mut locked = Pool::find(access.clone()).await?.lock(name).await?;
        let old = locked.record().clone();
        let granting = Granting::of_growth(&old, change);
        let granted_bytes = granting.granted_bytes();
        match granting
            .show_during(locked.change(change, layouts::empty_table, &granted_bytes))
            .await
        {
            Err(VolumeError::SilentBorrower { .. }) if Instant::now() < deadline => drop(locked),
            outcome => return outcome.map(|_| (locked, old)),
        }
        sleep(RESUMING_TIME / 8).await;
    }
}

/// Waits until the volume of `record` has all its copies, and no others. If the volume is detached,
/// this process is its tender. `locked` is given if it has claimed the volume as one already.
async fn finish(access: Access, record: &Record, locked: Option<Locked>) -> anyhow::Result<()> {
    let progress = swapmeet_cli::progress_bar("copying", 0);
    if let Some(locked) = locked {
        tend(locked, &progress).await?;
    }
    let mut last_hope = Instant::now();
    loop {
        let mut pool = Pool::find(access.clone()).await?;
        let Assessment { record, is_served, need, copies_need, unsettled_bytes } =
            pool.assess(record.volume).await.context("the volume is gone")?;
        show(&progress, unsettled_bytes);
        // A borrower that has resumed has a generation of the newest claim.
        let is_adopted = record.host.is_none() || record.generation.claim == record.sequence.claim;
        if is_adopted && unsettled_bytes == 0 {
            progress.finish_and_clear();
            return Ok(());
        }
        let is_stuck = record.borrower().is_some() && !is_served || copies_need == Need::Room;
        if !is_stuck {
            last_hope = Instant::now();
        } else if last_hope.elapsed() >= PATIENCE {
            if let Some(host) = record.borrower().filter(|_| !is_served) {
                bail!("its borrower, {}, is not heard from", host.name);
            }
            bail!("the pool has no room for its copies. Add a donor, or lower --copies");
        }
        if record.borrower().is_none() && !is_served && matches!(need, Need::Turn(_)) {
            let mut locked = pool.lock_record(record).await?;
            if locked.check_is_unserved().await.is_ok() {
                tend(locked, &progress).await?;
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn tend(locked: Locked, progress: &ProgressBar) -> Result<(), VolumeError> {
    let has_work = async |volume: &dyn Volume| {
        show(progress, volume.status().repair_bytes);
        !volume.is_at_rest()
    };
    take_turn(locked, tender_options(swapmeet_host::name()), has_work).await
}

fn show(progress: &ProgressBar, left_bytes: u64) {
    let length = progress.length().unwrap_or(0).max(left_bytes);
    progress.set_length(length);
    progress.set_position(length - left_bytes);
}

fn describe(Record { name, size_bytes, layout, .. }: &Record) -> String {
    let copies = if layout.copies() == 1 { "copy" } else { "copies" };
    format!("{name} has {} in {} {copies}", Bytes(*size_bytes), layout.copies())
}

/// Says which parts of the change from `old` to `new` the borrower's host does not show yet.
fn explain_what_is_left(old: &Record, new: &Record) {
    let Some(host) = new.borrower().map(|host| &host.name) else { return };
    if new.size_bytes > old.size_bytes {
        log::info!(
            "on {host}, NBD clients get the new size when they connect again. A block device has \
             grown if its kernel is Linux 6.16 or later, and otherwise grows at its next attach"
        );
    }
    if new.name != old.name {
        log::info!(
            "{host} serves it as {} until its next attach. Change its unit and configuration there",
            old.name
        );
    }
}
