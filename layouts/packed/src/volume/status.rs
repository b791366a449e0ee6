//! Reports on a packed volume: its health, its status, and changes of its health in the log.
//!
//! `healthy` promises that any N−1 donors could die now and I/O would go on (G3 and P1 in
//! `docs/guarantees.md`). So every stripe must have all its parity, on donors that every queue is
//! connected to, and so must every stripe that is written next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use swapmeet_protocol::Bytes;
use swapmeet_queue::{DonorIndex, to_bytes};
use swapmeet_volume::{
    ControllerHandle, DonorEntry, Driver, PackedStatus, SlabMap, State, Status, now,
};
use tokio::time::sleep;

use crate::controller::PackedController;
use crate::log::{GroupSummary, Supply, Totals};

const LOG_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Health {
    state: State,
    reason: Option<String>,
    /// True if some I/O waits for donors. `state` does not show that if it is `Failed`.
    pub(super) is_waiting: bool,
    /// The live bytes in the groups that lack some of their parity.
    repair_bytes: u64,
}

impl Health {
    pub(super) fn of(controller: &PackedController) -> Self {
        // The links are read before the groups. In the other order, a donor that came back in
        // between would hide a stripe that had just been begun without it.
        let store = controller.store();
        let is_up =
            Vec::from_iter((0..store.max_donors()).map(|it| store.is_reachable(DonorIndex(it))));
        let groups = store.groups();
        let reachable = |group: &GroupSummary| group.members_on(|donor| is_up[donor.0]);
        let in_use = || groups.iter().filter(|group| !group.is_retiring || group.live_bytes > 0);
        let is_short = |group: &&GroupSummary| {
            let complete = reachable(group) - group.incomplete;
            complete.len() < group.data() + usize::from(store.spec.parity())
                || group.has_suspect_rows
        };
        let in_service = || groups.iter().filter(|group| !group.is_retiring);
        let lacks_parity = in_use().any(|group| is_short(&group));
        let is_backed = in_service().map(|it| it.strips).sum::<u64>() >= store.spec.base_strips();
        let is_waiting = in_service().all(|group| reachable(group).len() < group.data())
            || in_use()
                .any(|it| store.with_log(|log| log.has_unreadable(it.number, reachable(it))));

        let unreachable = in_use()
            .flat_map(|it| (it.members - reachable(it)).iter().map(|column| it.donors[column]));
        let unreachable = BTreeSet::from_iter(unreachable);
        let is_any_away = !unreachable.is_empty();
        let cause = match controller.donors().names(unreachable) {
            names if !names.is_empty() => format!("cannot reach {names}"),
            _ if lacks_parity && !is_waiting => "some stripes lack parity".to_owned(),
            _ => "the volume holds less of the pool than its size needs".to_owned(),
        };
        let superseded = controller.records().blocker(controller.donors(), now());
        let (state, reason) = if let Some(refusal) = &superseded {
            (State::Failed, Some(refusal.to_string()))
        } else if store.has_lost_pages(false) {
            let lost = Bytes(to_bytes(store.with_log(|log| log.totals.lost_pages)));
            let waiting =
                if is_waiting { format!(". Other I/O waits: {cause}") } else { String::new() };
            let loss =
                format!("{lost} is lost, and reading it fails until it is written or discarded");
            (State::Failed, Some(loss + &waiting))
        } else if is_waiting {
            let remedy = match is_any_away {
                true => "Bring donors back, or `swapmeet forget` dead ones, which may lose pages",
                false => "Add a donor or lend more",
            };
            (State::Waiting, Some(format!("{cause}. {remedy}")))
        } else if !lacks_parity && is_backed {
            (State::Healthy, None)
        } else if controller.lacks_room_to_replace() || !is_backed && controller.is_at_rest() {
            let lack = "the pool lacks the donors or the room for a new group";
            let remedy = match is_any_away {
                true => {
                    "Use `swapmeet forget` on a donor that is dead, so that one new donor can take \
                     its place, or lend more on all the others"
                }
                false => "Add a donor, or lend more on all of them",
            };
            (State::Degraded, Some(format!("{cause}, and {lack}. {remedy}")))
        } else {
            (State::Degraded, Some(format!("{cause}, and repair is under way")))
        };
        let repair_bytes = in_use().filter(is_short).map(|group| group.live_bytes).sum();
        Self { state, reason, is_waiting: is_waiting && superseded.is_none(), repair_bytes }
    }
}

pub(super) fn status(driver: &Driver<PackedController>) -> Status {
    let controller = driver.controller().borrow();
    let (store, held_bytes) = (controller.store(), controller.held_bytes());
    let describe = |(donor, entry): (DonorIndex, &DonorEntry)| {
        let name = &entry.identity().name;
        driver.donor_status(donor, name, held_bytes[donor.0], store.is_reachable(donor))
    };
    let Health { state, reason, repair_bytes, .. } = Health::of(&controller);
    let Totals { live_bytes, written_pages, lost_pages, cleaned_bytes, .. } =
        store.with_log(|log| log.totals);
    let [reads, writes] = driver.traffic();
    let (data, parity) = commonest_stripe(&store.groups());
    let with_parity = 1.0 + f64::from(store.spec.parity()) / f64::from(data.max(1));
    let long_run_bytes = live_bytes as f64 * controller.room_per_byte() * with_parity;
    let marginal_cost = long_run_bytes.min(held_bytes.iter().sum::<u64>() as f64)
        / to_bytes(written_pages.max(1)) as f64;
    Status {
        state,
        reason,
        size_bytes: controller.offered_bytes(),
        max_bytes: to_bytes(store.spec.pages),
        copies: store.spec.copies,
        held_bytes: held_bytes.iter().sum(),
        written_bytes: to_bytes(written_pages),
        repair_bytes,
        repaired_bytes: 0,
        resync_bytes: 0,
        is_new: false,
        lost_bytes: to_bytes(lost_pages),
        checksum_errors: store.file.checksum_errors().load(Relaxed),
        reads,
        writes,
        donors: controller.donors().listed().map(describe).collect(),
        pool_price: controller.donors().pool_price().map(|price| price.seconds()),
        cache: None,
        packed: Some(PackedStatus {
            compressed_bytes: live_bytes,
            stripe: format!("{data}+{parity}"),
            marginal_cost,
            refused_writes: store.refused_writes.load(Relaxed),
            pool_is_full: pool_is_full(&controller),
            cleaned_bytes,
        }),
    }
}

fn pool_is_full(controller: &PackedController) -> bool {
    controller.store().with_log(|log| log.supply == Supply::Full)
}

/// The strips of data and of parity in the groups that have the most room between them.
fn commonest_stripe(groups: &[GroupSummary]) -> (u8, u8) {
    let mut strips = BTreeMap::new();
    for GroupSummary { shape, strips: more, .. } in groups {
        *strips.entry((shape.data, shape.parity)).or_insert(0) += more;
    }
    strips.into_iter().max_by_key(|&(_, strips)| strips).unwrap_or_default().0
}

/// Logs each change of health. A queue thread may not log, so this reports for the queues too.
pub(super) async fn log_changes(handle: ControllerHandle<PackedController>) {
    let (mut last, mut last_waiting) = ((State::Healthy, false), String::new());
    let (mut last_errors, mut last_refused, mut was_refusing) = (0, 0, false);
    let mut awaits_room = false;
    loop {
        sleep(LOG_INTERVAL).await;
        let controller = handle.borrow();
        let Health { state, reason, .. } = Health::of(&controller);
        let lacks_room = state == State::Degraded && controller.lacks_room_to_replace();
        match reason {
            _ if (state, lacks_room) == last => {}
            Some(reason) => log::warn!("the volume is {state}: {reason}"),
            None => log::info!("the volume is {state}"),
        }
        let waiting = controller.donors().names(controller.waiting_donors().iter().copied());
        if waiting != last_waiting && !waiting.is_empty() {
            log::warn!("donor {waiting} wants its memory back, but the others have no room");
        }
        let errors = controller.store().file.checksum_errors().load(Relaxed);
        if errors > last_errors {
            log::warn!("{errors} pages have come back from donors altered so far");
        }
        let refused = controller.store().refused_writes.load(Relaxed);
        if refused > last_refused && !was_refusing {
            log::warn!(
                "writes are failing, because the pool has no more room, besides any that repair needs. Lend more"
            );
        }
        awaits_room |= refused > last_refused;
        if awaits_room && !pool_is_full(&controller) {
            log::info!("the volume has room again, and takes writes");
            awaits_room = false;
        }
        (last, last_waiting, last_errors) = ((state, lacks_room), waiting, errors);
        (was_refusing, last_refused) = (refused > last_refused, refused);
    }
}
