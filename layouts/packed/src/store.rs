//! What the threads of a packed volume share.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::task::Waker;

use swapmeet_protocol::Layout;
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{CopySnapshot, SlabMap, SlabSnapshot, StateFile};

use crate::codec::Cipher;
use crate::log::{GroupSummary, Log, Wakes};
use crate::spec::PackedSpec;
use crate::state::{Entry, State};

/// How many entries of the index a thread goes through before it lets go of the log's lock.
pub(crate) const PAGES_PER_LOCK: u64 = 512;

/// A volume's shared state, for the lifetime of one worker process.
pub(crate) struct Store {
    pub(crate) spec: PackedSpec,
    pub(crate) file: StateFile,
    /// The state file's content. Any thread may read it, but only the log changes its index.
    pub(crate) state: State,
    pub(crate) cipher: Cipher,
    log: Mutex<Log>,
    /// One waker for each of the front end's queues, and a last one for the background queue.
    wakers: OnceLock<Box<[Waker]>>,
    has_news_for_controller: AtomicBool,
    /// By donor index: how many queues have no connection to that donor.
    pub(crate) queues_down: Box<[AtomicU16]>,
    /// The counter behind [`SlabMap::next_epoch`].
    epoch: AtomicU64,
    /// By queue: the epoch in which its oldest transfer in flight began, or a lower one.
    pub(crate) caught_up: Box<[AtomicU64]>,
    is_abandoned: AtomicBool,
    /// How many writes have failed for lack of room.
    pub(crate) refused_writes: AtomicU64,
}

impl Store {
    /// The store for the state in `file`, and for a front end with `queues` queues. `None` if the
    /// state is damaged.
    pub(crate) fn new(file: StateFile, queues: u16) -> Option<Self> {
        let state = State::open(&file)?;
        Some(Self {
            spec: state.spec,
            cipher: state.cipher()?,
            log: Mutex::new(Log::new(state.clone(), file.max_donors())?),
            wakers: OnceLock::new(),
            has_news_for_controller: AtomicBool::new(false),
            queues_down: (0..file.max_donors()).map(|_| AtomicU16::new(queues + 1)).collect(),
            epoch: AtomicU64::new(0),
            caught_up: (0..=queues).map(|_| AtomicU64::new(0)).collect(),
            is_abandoned: AtomicBool::new(false),
            refused_writes: AtomicU64::new(0),
            state,
            file,
        })
    }

    /// Sets the means to wake each queue, the background queue being the last.
    pub(crate) fn set_wakers(&self, wakers: Box<[Waker]>) {
        let _ = self.wakers.set(wakers);
    }

    /// Calls `work` with the log locked, and then wakes the threads that it has given work to.
    ///
    /// `work` must neither block nor allocate. Swap waits for this lock, and an allocation can wait
    /// for swap.
    pub(crate) fn with_log<T>(&self, work: impl FnOnce(&mut Log) -> T) -> T {
        let (outcome, Wakes { front_queues, background, controller }) = {
            let mut log = self.log.lock().unwrap_or_else(PoisonError::into_inner);
            (work(&mut log), std::mem::take(&mut log.wakes))
        };
        if controller {
            self.has_news_for_controller.store(true, Relaxed);
        }
        if let Some((last, fronts)) = self.wakers.get().and_then(|it| it.split_last()) {
            fronts.iter().filter(|_| front_queues).for_each(Waker::wake_by_ref);
            background.then(|| last.wake_by_ref());
        }
        outcome
    }

    /// A summary of every group.
    pub(crate) fn groups(&self) -> Vec<GroupSummary> {
        let numbers = 0..self.state.group_count();
        let count = numbers.filter(|&number| !self.state.head(number).is_vacant()).count();
        // Only the control thread adds groups, so the count holds while the log is locked.
        let mut groups = Vec::with_capacity(count);
        self.with_log(|log| log.summarise(&mut groups));
        groups
    }

    /// Makes `pages` unwritten.
    pub(crate) fn discard(&self, mut pages: Range<u64>) {
        while !pages.is_empty() {
            let end = pages.end.min(pages.start + PAGES_PER_LOCK);
            // A new worker discards every area of swap that is off, which may be terabytes that
            // were never written. Taking the lock for those would keep the queues waiting.
            if (pages.start..end).any(|page| self.state.entry(page) != Entry::Unwritten) {
                self.with_log(|log| log.discard(pages.start..end));
            }
            pages.start = end;
        }
    }

    /// True if `page` reads as zeros and takes no room.
    pub(crate) fn is_hole(&self, page: u64) -> bool {
        matches!(self.state.entry(page), Entry::Unwritten | Entry::Filled(0))
    }

    pub(crate) fn take_news_for_controller(&self) -> bool {
        self.has_news_for_controller.load(Relaxed)
            && self.has_news_for_controller.swap(false, Relaxed)
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    /// Counts an object that has failed to open although the index still points to it.
    pub(crate) fn count_checksum_error(&self) {
        self.file.checksum_errors().fetch_add(1, Relaxed);
    }

    /// Makes all I/O fail from now on, including the I/O that is waiting.
    pub(crate) fn abandon(&self) {
        self.is_abandoned.store(true, Release);
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Acquire)
    }
}

/// To the record log, each group is a slab, and the group's members are that slab's copies.
impl SlabMap for Store {
    fn slab_count(&self) -> usize {
        self.state.group_count()
    }

    fn max_donors(&self) -> usize {
        self.queues_down.len()
    }

    /// A slab's move leaves this as it is. The grant of the new slab has made a record due already.
    fn version(&self, slab: usize) -> u64 {
        self.state.head(slab).encode()
    }

    fn snapshot(&self, slab: usize) -> SlabSnapshot {
        let head = self.state.head(slab);
        let mut copies = [None; _];
        if !head.is_vacant() {
            let slabs = self.state.slabs(slab);
            for (copy, column) in copies.iter_mut().zip(head.members.iter()) {
                let is_current = !head.incomplete.has(column);
                *copy = Some(CopySnapshot { location: slabs[column], is_current });
            }
        }
        SlabSnapshot { version: head.encode(), is_offered: !head.is_vacant(), copies }
    }

    fn layout(&self) -> Option<Layout> {
        let groups = (0..self.slab_count()).map(|group| self.state.head(group).shape).collect();
        Some(Layout::Packed { copies: self.spec.copies, groups })
    }

    fn is_reachable(&self, donor: DonorIndex) -> bool {
        self.queues_down[donor.0].load(Acquire) == 0
    }

    fn has_lost_pages(&self, _is_recorded: bool) -> bool {
        self.with_log(|log| log.has_lost_strips() || log.totals.lost_pages > 0)
    }

    fn next_epoch(&self) -> u64 {
        self.epoch.fetch_add(1, AcqRel) + 1
    }

    fn has_caught_up_with(&self, epoch: u64) -> bool {
        self.caught_up.iter().all(|it| it.load(Acquire) >= epoch)
    }
}
