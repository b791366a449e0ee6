//! Makes a controller from a record or from a dead worker's state file, and saves the restart state
//! that the next worker will need.

use std::sync::Arc;
use std::time::Instant;

use swapmeet_protocol::{Name, Record};
use swapmeet_volume::{
    Detach, DetachPhase, DonorTable, PoolView, RecordLog, RestartState, SlabMap, Witnesses,
};

use super::{MirrorController, TIMEOUTS};
use crate::map::{Map, Provisioning};
use crate::planner::Planner;

impl MirrorController {
    /// Takes charge of a volume whose donors have `record`. `map` must have no copies yet.
    pub fn new(map: Arc<Map>, record: &Record, zone: Name, queues: u16, now: Instant) -> Self {
        map.add_copies(record);
        for slab in record.vacant_slabs() {
            map.slab(slab.into()).set_provisioning(Provisioning::Vacant);
        }
        Self::resume(map, RestartState::first(record, zone, queues), now)
    }

    /// Takes the place of a controller whose worker has died. The new controller has a higher
    /// writer generation, so the donors fence every write that the dead worker sent.
    pub(crate) fn take_over(map: Arc<Map>, mut state: RestartState, now: Instant) -> Self {
        // A volume whose detach has saved its checksums (`DetachPhase::Sealed`) keeps its writer
        // generation, because those checksums are valid only for that generation.
        if state.phase != DetachPhase::Sealed {
            state.record.generation = state.record.generation.next();
        }
        let controller = Self::resume(map, state, now);
        controller.save_restart_state();
        controller
    }

    /// Writes all that the next worker's controller needs to the state file.
    pub(crate) fn save_restart_state(&self) {
        let state = RestartState {
            record: self.records.outline(),
            queues: self.queues,
            donors: self.donors.save(|donor| self.records.is_in_overlap(donor)),
            phase: self.detach.phase(),
        };
        state.write(&self.map.file);
        self.map.file.set_has_lost_pages(self.records.has_lost_pages());
    }

    fn resume(map: Arc<Map>, state: RestartState, now: Instant) -> Self {
        let donors = DonorTable::restore(map.max_donors(), TIMEOUTS, &state.donors, now);
        let overlap = donors
            .select(|donor, _| state.donors[donor.0].as_ref().is_some_and(|it| it.is_in_overlap));
        let mut records = RecordLog::new(map.clone(), state.record, &overlap);
        Self {
            detach: Detach::resume(state.phase, &mut records),
            planner: Planner::new(map.clone()),
            map,
            donors,
            records,
            pool: PoolView::default(),
            queues: state.queues,
            witnesses: Witnesses::default(),
            resumer: None,
            unsaved_tables: Vec::new(),
            is_reserving: false,
            tasks: Vec::new(),
        }
    }
}
