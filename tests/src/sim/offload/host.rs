//! A model of one host: two workloads that are offloaded, work on files, and RAM that is lent.

#![expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "bytes are positive")]

use std::time::Instant;

use fastrand::Rng;
use swapmeet_allocator::{Ask, HostMemory, Shortage, Terms, plan_reclaim};
use swapmeet_protocol::{Name, Price};

use super::workload::{PAGE, Workload};
use super::{GIB, REFAULT_TIME};

pub(super) const RAM_BYTES: f64 = 32.0 * GIB;

pub(super) struct Host {
    pub(super) name: Name,
    pub(super) workloads: [Workload; 2],
    pub(super) files: FileWork,
    pub(super) lent_bytes: f64,
    /// The page cache. RAM that it gains helps only as misses fill it.
    cached_bytes: f64,
    memory: HostMemory,
    shortage: Shortage,
    ask: Ask,
    /// What the host has wished back, and no move has been tried for yet.
    wished_bytes: f64,
}

/// Work whose stall falls with the square of the share of its files that is not cached.
pub(super) struct FileWork {
    pub(super) bytes: f64,
    /// The seconds of stall per second with nothing cached.
    pub(super) most_stall: f64,
}

impl FileWork {
    pub(super) fn stall(&self, cached_bytes: f64) -> f64 {
        self.most_stall * (1.0 - cached_bytes / self.bytes).max(0.0).powi(2)
    }
}

impl Host {
    /// One host in three has so few files that it has idle RAM.
    pub(super) fn new(number: usize, rng: &mut Rng) -> Self {
        let bytes = if number % 3 == 2 { 8.0 } else { 20.0 + 28.0 * rng.f64() } * GIB;
        Self {
            name: format!("host{number}").parse().expect("that is a name"),
            workloads: [Workload::new(rng), Workload::new(rng)],
            files: FileWork { bytes, most_stall: 0.2 + 0.8 * rng.f64() },
            lent_bytes: 0.0,
            cached_bytes: bytes,
            memory: HostMemory { total_bytes: RAM_BYTES as u64, ..HostMemory::default() },
            shortage: Shortage::default(),
            ask: Ask::default(),
            wished_bytes: 0.0,
        }
    }

    /// The RAM that the workloads leave if nothing is offloaded or lent.
    pub(super) fn spare_bytes(&self) -> f64 {
        RAM_BYTES - self.workloads.iter().map(Workload::bytes).sum::<f64>()
    }

    pub(super) fn offloaded_bytes(&self) -> f64 {
        self.workloads.iter().map(Workload::offloaded_bytes).sum()
    }

    /// The RAM that is left for the page cache now.
    pub(super) fn cache_room_bytes(&self) -> f64 {
        self.spare_bytes() + self.offloaded_bytes() - self.lent_bytes
    }

    pub(super) fn ask(&self) -> Price {
        if self.cache_room_bytes() < RAM_BYTES / 10.0 { Price::FIRM } else { self.ask.price() }
    }

    /// Runs all the host's work for a second, and returns its stall.
    pub(super) fn work(&mut self, shift_rate: f64, rng: &mut Rng, now: Instant) -> f64 {
        let mut swap_ins = 0.0;
        for workload in &mut self.workloads {
            if rng.f64() < shift_rate {
                workload.shift();
            }
            swap_ins += workload.work(rng);
        }
        let room_bytes = self.cache_room_bytes();
        let refaults =
            self.files.stall(self.cached_bytes.min(room_bytes)) / REFAULT_TIME.as_secs_f64();
        let wanted_bytes = self.cached_bytes + refaults * PAGE;
        self.cached_bytes = wanted_bytes.min(room_bytes);
        let evicted = ((wanted_bytes - self.cached_bytes) / PAGE) as u64;

        let memory = &mut self.memory;
        memory.available_bytes = room_bytes as u64;
        memory.free_bytes = (room_bytes - self.cached_bytes) as u64;
        memory.file_refaults += refaults as u64;
        memory.swap_ins += swap_ins as u64;
        memory.reclaimed_for_host += evicted;
        memory.reclaimed_from_files += evicted;
        memory.stalled += REFAULT_TIME.mul_f64(refaults + swap_ins);
        if let Some(pressure) = self.shortage.observe(*memory, now) {
            self.ask.observe(pressure);
        }
        self.wished_bytes += self.ask.wish_bytes() as f64;
        (refaults + swap_ins) * REFAULT_TIME.as_secs_f64()
    }

    /// Runs one round of offloading, and returns the bytes that it has swapped out.
    pub(super) fn offload(&mut self, pool_price: Price, cost: f64, now: Instant) -> f64 {
        self.workloads.iter_mut().for_each(|workload| workload.report(now));
        let terms = Terms { ask: self.ask(), pool_price, cost, is_donor: true };
        let mut offloads = self.workloads.each_mut().map(|workload| &mut workload.offload);
        let plan = plan_reclaim(&mut offloads, &terms, u64::MAX, now);
        plan.iter().for_each(|&(index, bytes)| self.workloads[index].reclaim(bytes as f64));
        plan.iter().map(|&(_, bytes)| bytes as f64).sum()
    }

    /// True if the host must have `bytes` back, or has wished for that much since it last said so.
    pub(super) fn take_wish(&mut self, bytes: f64) -> bool {
        let is_due = self.wished_bytes >= bytes || self.ask() == Price::FIRM;
        if is_due {
            self.wished_bytes = 0.0;
        }
        is_due
    }
}
