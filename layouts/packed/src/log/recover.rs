//! Makes the log from the state file, by counting everything again.
//!
//! Every strip in the stage is taken to be full. A dead worker may have sealed an object that it
//! never entered in the index, so appending to one of its strips could use a nonce twice.

use swapmeet_protocol::limits::PAGE_BYTES;

use super::stage::Stage;
use super::{Group, Log, Supply, Totals, Wakes};
use crate::columns::Columns;
use crate::object::object_bytes;
use crate::state::{Entry, Place, State};

impl Log {
    /// The log of a volume whose donors have indices below `max_donors`. `None` if the `state`
    /// contradicts itself.
    pub(crate) fn new(state: State, max_donors: usize) -> Option<Self> {
        let mut log = Self {
            live_units: vec![0; state.strip_count()].into(),
            free_strips: 0,
            next_strip: 0,
            lost_strips: 0,
            stage: Stage::with_capacity(state.stage_strips),
            groups: (0..state.group_count()).map(|_| None).collect(),
            slab_move: None,
            next_group_to_write: 0,
            next_group_to_clean: 0,
            next_to_scrub: (0, 0),
            limit_bytes: 0,
            supply: Supply::Open,
            alarm_bytes: u64::MAX,
            has_waiting_writes: false,
            totals: Totals::default(),
            wakes: Wakes::default(),
            state,
        };
        log.load_groups(max_donors)?;
        log.load_strips()?;
        log.load_index()?;
        log.groups.iter_mut().flatten().for_each(|group| group.find_free_rows());
        for strip in 0..log.state.strip_count() {
            if log.live_bytes(strip) == 0 && log.state.place(strip) != Place::Free {
                log.release(strip);
            }
        }
        // The dead worker may have given up a slab, and not yet the strips that were lost with it.
        for number in 0..log.groups.len() {
            if log.groups[number].is_some() {
                log.drop_slabs(number, Columns::NONE);
            }
        }
        Some(log)
    }

    fn load_groups(&mut self, max_donors: usize) -> Option<()> {
        let spec = self.state.spec;
        for number in 0..self.groups.len() {
            let (head, slabs) = (self.state.head(number), self.state.slabs(number));
            if head.is_vacant() {
                continue;
            }
            let is_sane = usize::from(head.shape.data) <= spec.max_data_strips()
                && head.shape.parity <= spec.parity()
                && (1..=1 << 16).contains(&(head.shape.slab_bytes / spec.strip_bytes as u64))
                && (head.members - Columns::all_of(head.shape)).is_empty()
                && head.members.iter().all(|column| slabs[column].donor.0 < max_donors);
            let mut group = is_sane.then(|| Group::new(head.shape, &slabs, spec.strip_bytes))?;
            group.members = head.members;
            // The dead worker may have been halfway through `replace_slab`.
            self.state.set_slabs(number, &slabs);
            self.groups[number] = Some(group);
        }
        Some(())
    }

    fn load_strips(&mut self) -> Option<()> {
        let mut is_used = vec![false; self.state.stage_strips];
        for strip in 0..self.state.strip_count() {
            match self.state.place(strip) {
                Place::Free => self.free_strips += 1,
                Place::Lost => self.lost_strips += 1,
                Place::Staged(buffer) => {
                    (!std::mem::replace(is_used.get_mut(buffer)?, true)).then_some(())?;
                    self.stage.full.push_back(strip);
                }
                Place::Stored { group: number, row, column, missing } => {
                    let group = self.groups.get_mut(number)?.as_mut()?;
                    let all = Columns::first(group.data() + usize::from(self.state.spec.parity()));
                    let is_sane = row < group.rows.len()
                        && column < group.data()
                        && (missing - all).is_empty();
                    is_sane.then_some(())?;
                    group.add_strip(row, column, strip, 0);
                    group.set_missing(row, missing);
                }
            }
        }
        self.stage.free.extend((0..is_used.len()).filter(|&buffer| !is_used[buffer]));
        Some(())
    }

    fn load_index(&mut self) -> Option<()> {
        for page in 0..self.state.spec.pages {
            let entry = self.state.entry(page);
            if let Entry::Object { strip, offset, body_bytes } = entry {
                let is_sane = strip < self.state.strip_count()
                    && self.state.place(strip) != Place::Free
                    && body_bytes <= PAGE_BYTES
                    && offset + object_bytes(body_bytes) <= self.state.spec.strip_bytes;
                is_sane.then_some(())?;
            }
            if entry != Entry::Unwritten {
                self.count(entry, 1);
            }
        }
        Some(())
    }

    /// # Panics
    /// If the log's counts do not agree with the state file.
    pub(crate) fn check_invariants(&self) {
        let (mut live_bytes, mut total) = (vec![0; self.live_units.len()], 0);
        for page in 0..self.state.spec.pages {
            if let Entry::Object { strip, body_bytes, .. } = self.state.entry(page) {
                assert_ne!(self.state.place(strip), Place::Free, "page {page} is in a free strip");
                live_bytes[strip] += object_bytes(body_bytes);
                total += object_bytes(body_bytes) as u64;
            }
        }
        assert!(
            (0..live_bytes.len()).map(|strip| self.live_bytes(strip) as usize).eq(live_bytes),
            "a strip is miscounted"
        );
        assert_eq!(self.totals.live_bytes, total);

        let count = |test: fn(Place) -> bool| {
            (0..self.state.strip_count()).filter(|&strip| test(self.state.place(strip))).count()
        };
        assert_eq!(self.free_strips, count(|place| place == Place::Free));
        assert_eq!(self.lost_strips, count(|place| place == Place::Lost));
        let staged = count(|place| matches!(place, Place::Staged(_)));
        assert_eq!(staged + self.stage.free.len(), self.state.stage_strips, "a buffer has leaked");

        let mut stored = 0;
        for (number, group) in self.groups_from(0) {
            for (row, content) in group.rows.iter().enumerate() {
                let mut live_bytes = 0;
                for (column, strip) in content.strips() {
                    let place =
                        Place::Stored { group: number, row, column, missing: content.missing };
                    assert_eq!(self.state.place(strip), place);
                    (live_bytes, stored) = (live_bytes + self.live_bytes(strip), stored + 1);
                }
                assert_eq!(content.live_bytes, live_bytes, "a row is miscounted");
            }
            group.check_free_rows();
        }
        assert_eq!(stored, count(|place| matches!(place, Place::Stored { .. })));
    }
}
