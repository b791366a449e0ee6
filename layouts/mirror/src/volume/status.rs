//! Reports on a mirrored volume: its status when asked, and changes of its health in the log.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use swapmeet_queue::{DonorIndex, to_bytes};
use swapmeet_volume::{ControllerHandle, DonorEntry, Driver, Flag, SlabMap, State, Status, now};
use tokio::time::sleep;

use crate::controller::MirrorController;
use crate::health::Health;

const LOG_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn status(driver: &Driver<MirrorController>) -> Status {
    let controller = driver.controller().borrow();
    let (map, mut held_bytes) = (&**controller.map(), vec![0; controller.map().max_donors()]);
    for (number, slab) in map.slabs().enumerate() {
        for (_, copy) in slab.copies().each_held() {
            held_bytes[copy.donor.0] += map.geometry.bytes_of(number);
        }
    }
    let describe = |(donor, entry): (DonorIndex, &DonorEntry)| {
        driver.donor_status(
            donor,
            &entry.identity().name,
            held_bytes[donor.0],
            map.is_reachable(donor),
        )
    };
    let donors = Vec::from_iter(controller.donors().listed().map(describe));
    let Health { state, reason, size_bytes, written_bytes, repair_bytes, lost_bytes, .. } =
        Health::of(&controller, now());
    let [reads, writes] = driver.traffic();
    Status {
        state,
        reason,
        size_bytes,
        max_bytes: map.geometry.bytes(),
        copies: map.geometry.copies(),
        held_bytes: donors.iter().map(|donor| donor.held_bytes).sum(),
        written_bytes,
        repair_bytes,
        repaired_bytes: to_bytes(map.repaired_pages.load(Relaxed)),
        resync_bytes: to_bytes(map.resync_pages.load(Relaxed)),
        is_new: map.file.has(Flag::New),
        lost_bytes,
        checksum_errors: map.checksum_errors(),
        reads,
        writes,
        donors,
        pool_price: controller.donors().pool_price().map(|price| price.seconds()),
        cache: None,
        packed: None,
    }
}

/// Logs each change of health. A queue thread may not log, so this reports for the queues too.
pub(super) async fn log_changes(handle: ControllerHandle<MirrorController>) {
    let (mut last, mut last_waiting, mut last_errors) = ((State::Healthy, false), String::new(), 0);
    let mut was_resyncing = false;
    loop {
        sleep(LOG_INTERVAL).await;
        let controller = handle.borrow();
        let Health { state, reason, .. } = Health::of(&controller, now());
        let lacks_room = state == State::Degraded && controller.planner().shortfall_bytes() > 0;
        match reason {
            _ if (state, lacks_room) == last => {}
            Some(reason) => log::warn!("the volume is {state}: {reason}"),
            None => log::info!("the volume is {state}"),
        }
        let waiting =
            controller.donors().names(controller.planner().waiting_donors().iter().copied());
        if waiting != last_waiting && !waiting.is_empty() {
            log::warn!("donor {waiting} wants its memory back, but no other has room");
        }
        let errors = controller.map().checksum_errors();
        if errors > last_errors {
            log::warn!("{errors} copies of pages have failed their checksums so far");
        }
        let is_resyncing = controller.map().resync_pages.load(Relaxed) > 0;
        if std::mem::replace(&mut was_resyncing, is_resyncing) && !is_resyncing {
            log::info!("the copies have been compared");
        }
        (last, last_waiting, last_errors) = ((state, lacks_room), waiting, errors);
    }
}
