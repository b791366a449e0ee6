//! Finds unhealthy volumes for `pool --check` and `doctor`, and checks the room for repair.
//!
//! Both commands ask this host's daemons as well as the donors, because a volume whose donors have
//! all restarted is known only to its borrower.

use swapmeet_daemon::RunDir;
use swapmeet_daemon::socket::{self, Report};
use swapmeet_protocol::{Bytes, Name};
use swapmeet_volume::{Access, Pool, PoolStatus, PoolVolume, State};

/// What is wrong with one volume.
pub(crate) struct VolumeProblem {
    pub(crate) state: State,
    /// A message that names the volume and says what is wrong.
    pub(crate) text: String,
}

/// The problems that this host's daemons report. A volume whose daemon is dead or does not answer
/// counts as waiting.
pub(crate) fn served_here(run_dir: &RunDir) -> Vec<VolumeProblem> {
    ask_daemons(run_dir).0
}

/// The problems of [`served_here`], and the volumes that the pool has no room to let grow. Those
/// may well be healthy.
pub(crate) fn ask_daemons(run_dir: &RunDir) -> (Vec<VolumeProblem>, Vec<Name>) {
    let (mut problems, mut cannot_grow) = (Vec::new(), Vec::new());
    let reports = socket::report_all(run_dir, |error| {
        problems.push(VolumeProblem { state: State::Waiting, text: format!("{error:#}") });
    });
    // An unreadable run directory is only a warning. Other users' volumes are then known only
    // through the donors, as other hosts' volumes are.
    let reports = reports
        .inspect_err(|error| log::warn!("this host's own volumes were not asked: {error:#}"));
    for Report { name, status, .. } in reports.unwrap_or_default() {
        if let Some(reason) = status.reason {
            let text = format!("{name} is {} on this host: {reason}", status.state);
            problems.push(VolumeProblem { state: status.state, text });
        }
        if status.packed.is_some_and(|packed| packed.pool_is_full) {
            cannot_grow.push(name);
        }
    }
    (problems, cannot_grow)
}

/// The problems of the volumes that the donors report as not healthy.
pub(crate) fn in_pool(pool: &PoolStatus) -> Vec<VolumeProblem> {
    let describe = |&PoolVolume { ref name, kind, state, served, ref host, .. }| {
        let advice = match host {
            None if state == State::Failed => {
                "Attach it, and write or discard the pages that are lost, or delete it".to_owned()
            }
            None => "The pool repairs it once its donors answer and others have room".to_owned(),
            Some(host) if served => format!("`swapmeet status` on {host} says why"),
            Some(host) if kind.ends_with_host() => {
                format!("Its borrower, {host}, is not heard from. Bring that back, or delete it")
            }
            Some(host) => format!(
                "Its borrower, {host}, is not heard from. Bring that back, attach it elsewhere, or delete it"
            ),
        };
        VolumeProblem { state, text: format!("{name} is {state}. {advice}") }
    };
    pool.volumes.iter().filter(|volume| volume.state != State::Healthy).map(describe).collect()
}

/// Warns if the pool lacks the room to repair the death of a donor, after a command has taken some.
pub(crate) async fn warn_of_no_room_to_repair(access: Access) {
    let resilience = async { Pool::find(access).await?.resilience().await };
    match resilience.await.map(|it| it.repair_shortfall_bytes) {
        Ok(0) => {}
        Ok(bytes) => log::warn!(
            "the pool now lacks {} of the room to repair the death of a donor. Add a donor, use \
             `swapmeet lend`, or raise any --per-host that keeps a host from the free memory",
            Bytes(bytes)
        ),
        Err(error) => log::warn!("cannot check that the pool still has room for repair: {error}"),
    }
}
