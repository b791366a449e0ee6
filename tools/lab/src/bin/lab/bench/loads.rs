//! The five loads of random I/O, with their goals and their results.

use serde::Deserialize;

use super::comparison::{Column, Kind};

/// The size of every device that is compared.
pub(super) const VOLUME_MIB: u64 = 64;

pub(super) struct Load {
    pub(super) name: &'static str,
    pub(super) is_read: bool,
    pub(super) request_pages: u16,
    pub(super) depth: u8,
    pub(super) goals: Goals,
}

/// The least that swapmeet's IOPS should be, as multiples of the peer's.
pub(super) struct Goals {
    pub(super) rdma_mirrored: f64,
    pub(super) rdma_packed: f64,
    /// The goal of a mirrored NBD export over TCP on loopback.
    pub(super) nbd: f64,
}

pub(super) static LOADS: [Load; 5] = [
    Load::new("4 KiB read, depth 1", true, 1, 1, [1.3, 1.3, 5.0]),
    Load::new("4 KiB write, depth 1", false, 1, 1, [1.3, 5.0, 3.0]),
    Load::new("4 KiB read, depth 32", true, 1, 32, [2.5, 2.5, 15.0]),
    Load::new("4 KiB write, depth 32", false, 1, 32, [2.5, 4.0, 8.0]),
    Load::new("128 KiB write, depth 4", false, 32, 4, [1.5, 3.0, 2.5]),
];

pub(super) static COLUMNS: [Column; 5] = [
    Column::new("iops", "IOPS", Kind::Rate),
    Column::new("median_us", "Median, µs", Kind::Detail),
    Column::new("p99_us", "p99, µs", Kind::Detail),
    Column::new("borrower_cpu_us", "Borrower's CPU, µs", Kind::Detail),
    Column::new("donors_cpu_us", "Donors' CPU, µs", Kind::Detail),
];

/// The results of one run of fio, or of `lab-guest load`.
#[derive(Deserialize)]
pub(super) struct Run {
    pub(super) requests: f64,
    pub(super) iops: f64,
    pub(super) median_us: f64,
    pub(super) p99_us: f64,
}

impl Load {
    const fn new(
        name: &'static str,
        is_read: bool,
        request_pages: u16,
        depth: u8,
        [rdma_mirrored, rdma_packed, nbd]: [f64; 3],
    ) -> Self {
        let goals = Goals { rdma_mirrored, rdma_packed, nbd };
        Self { name, is_read, request_pages, depth, goals }
    }
}

impl Run {
    /// The figures of [`COLUMNS`], given the CPU seconds that the borrower and the donors used.
    pub(super) fn figures(&self, cpu_seconds: [f64; 2]) -> [f64; 5] {
        let [borrower_us, donors_us] = cpu_seconds.map(|it| 1e6 * it / self.requests);
        [self.iops, self.median_us, self.p99_us, borrower_us, donors_us]
    }
}
