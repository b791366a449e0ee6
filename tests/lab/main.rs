//! Scenarios that run the real programs on real kernels, in the lab's guests (virtual machines).
//!
//! Booting a lab is slow, so one `#[test]` often runs several checks with `check!`. Those checks
//! run in order, and a check may rely on the state that the one before has left.

mod benchmark;
mod copies;
mod daemon;
mod database;
mod device;
mod file_systems;
mod installation;
mod kernels;
mod market;
mod nic_limits;
mod nics;
mod observe;
mod offload;
mod offload_guards;
mod offload_probes;
mod outages;
mod packed;
mod packed_areas;
mod packed_boot;
mod packed_full;
mod packed_probes;
mod recovery;
mod refusals;
mod reloading;
mod stopping;
mod swapping;
mod the_lab;
mod transports;
