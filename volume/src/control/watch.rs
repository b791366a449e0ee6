//! Queues can neither log nor send control messages, so these tasks tell what has happened to them.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use swapmeet_protocol::Request;
use tokio::time::sleep;

use super::shared::Shared;
use crate::{State, Status};

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn log_changes(shared: Rc<Shared>) {
    let (mut last_state, mut last_errors) = (State::Healthy, 0);
    loop {
        sleep(INTERVAL).await;
        let Status { state, reason, checksum_errors, .. } = shared.status();
        match reason {
            _ if state == last_state => {}
            Some(reason) => log::warn!("the volume is {state}: {reason}"),
            None => log::info!("the volume is {state} again"),
        }
        if checksum_errors > last_errors {
            log::warn!("{checksum_errors} copies of pages have failed their checksums so far");
        }
        (last_state, last_errors) = (state, checksum_errors);
    }
}

/// Keeps the record on the donors up to date, for `swapmeet pool`.
pub(super) async fn record_changes(shared: Rc<Shared>) {
    let mut is_stored = true;
    loop {
        sleep(INTERVAL).await;
        let mut slabs = shared.map.slabs.iter().enumerate();
        let is_recorded = slabs
            .all(|(n, slab)| slab.copies().eq(shared.record.borrow().slabs[n].iter().copied()));
        if is_stored && is_recorded {
            continue;
        }
        let record = shared.next_record();
        let store =
            async |donor| shared.reopen(donor).await?.tell(Request::Store(record.clone())).await;
        let reachable = shared.living_donors().filter(|&donor| shared.donor(donor).is_reachable());
        is_stored = join_all(reachable.map(store)).await.iter().any(Result::is_ok);
    }
}
