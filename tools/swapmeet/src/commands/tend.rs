//! `swapmeet tend`: looks after one volume that nobody serves. Donors run it.
//!
//! It ends with status 0 if there is no more to do, and otherwise with 1, so that the donor tries
//! again later. It prints nothing unless it has work.

use anyhow::Context;
use futures_util::FutureExt;
use swapmeet_cli::PoolFlags;
use swapmeet_daemon::layouts::{self, Scrubbed};
use swapmeet_daemon::{Exit, access, on_control_thread};
use swapmeet_host::{StopSignals, harden};
use swapmeet_protocol::{Record, VolumeId};
use swapmeet_volume::{Access, Assessment, Need, Pool, ServeOptions, Volume, VolumeError};

use crate::flags::ZoneFlag;
use crate::turn::{take_turn, tender_options};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume's id, as a number
    volume: u128,

    /// Read and check every copy
    #[arg(long)]
    scrub: bool,

    #[command(flatten)]
    zone: ZoneFlag,

    #[command(flatten)]
    pool: PoolFlags,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    harden::become_ordinary();
    on_control_thread(async {
        // The memserver passes its keys through a pipe, which can be read only once.
        let access = access::required(&args.pool)?;
        let Some((pool, Assessment { record, need, .. })) = assess(args, &access).await? else {
            return Ok(());
        };
        let name = record.name.clone();
        let outcome = match need {
            _ if args.scrub => scrub(args, pool, record).await,
            Need::Turn(reason) => {
                tend(args, pool, record, reason, |volume| !volume.is_at_rest()).await
            }
            Need::Room => return Err(Exit(1).into()),
            Need::Nothing => return Ok(()),
        };
        let is_done = match outcome {
            Err(
                VolumeError::Attached { .. } | VolumeError::Tended { .. } | VolumeError::Busy(_),
            ) => false,
            outcome => outcome.with_context(|| format!("cannot look after {name}"))?,
        };
        let is_needy = !args.scrub
            && assess(args, &access).await?.is_some_and(|(_, it)| it.need != Need::Nothing);
        if is_done && !is_needy { Ok(()) } else { Err(Exit(1).into()) }
    })
}

/// The pool and the volume's state. `None` if the volume is none of this tender's business: it is
/// gone, it is being served, or it has a layout of a later release.
async fn assess(args: &Args, access: &Access) -> anyhow::Result<Option<(Pool, Assessment)>> {
    let mut pool = Pool::find(access.clone()).await?;
    // A donor that is only slow must not be taken for down.
    pool.find_members().await?;
    let assessment = pool.assess(VolumeId(args.volume.to_be_bytes())).await;
    let assessment =
        assessment.filter(|it| !it.is_served && layouts::can_attach(&it.record.layout));
    Ok(assessment.map(|it| (pool, it)))
}

/// Takes a turn that lasts while `has_work` says so. Returns false if a signal has cut it short.
async fn tend(
    args: &Args,
    pool: Pool,
    record: Record,
    reason: &str,
    has_work: fn(&dyn Volume) -> bool,
) -> Result<bool, VolumeError> {
    let (name, sequence) = (record.name.clone(), record.sequence);
    let mut locked = pool.lock_record(record).await?;
    locked.check_is_unserved().await?;
    if locked.record().sequence != sequence {
        // Somebody has had the volume since it was assessed.
        return Ok(false);
    }
    log::info!("looking after {name}, because {reason}");
    let (mut signals, mut is_stopped) = (StopSignals::catch()?, false);
    let has_work = async |volume: &dyn Volume| {
        is_stopped = signals.next().now_or_never().is_some();
        !is_stopped && has_work(volume)
    };
    // A scrub gives up waiting for the last borrower, so that the pages get checksums again.
    let options =
        ServeOptions { keeps_write_intents: !args.scrub, ..tender_options(args.zone.name()) };
    take_turn(locked, options, has_work).await?;
    log::info!("done with {name}");
    Ok(!is_stopped)
}

/// Scrubs the volume, and returns whether all of it was read.
async fn scrub(args: &Args, pool: Pool, record: Record) -> Result<bool, VolumeError> {
    if record.host.is_some() {
        return Ok(false);
    }
    let locked = pool.lock_record(record).await?;
    let (access, record) = (locked.access(), locked.record().clone());
    let name = &record.name;
    match layouts::scrub(locked, &ServeOptions::unattended()).await? {
        Scrubbed::Wholly(0) => log::info!("scrubbed {name}"),
        Scrubbed::Wholly(errors) => log::warn!(
            "scrubbed {name}: {errors} copies of pages failed their checksums, and were corrected \
             where another copy was right"
        ),
        Scrubbed::Partly => return Ok(false),
        Scrubbed::LacksChecksums => {
            let has_work = |volume: &dyn Volume| volume.status().resync_bytes > 0;
            let reason = "its copies have not been compared since a crash";
            return tend(args, Pool::find(access).await?, record, reason, has_work).await;
        }
    }
    Ok(true)
}
