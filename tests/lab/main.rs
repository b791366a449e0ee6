//! Scenarios that run the real programs on real kernels, in the guests of the lab.

mod benchmark;
mod copies;
mod daemon;
mod database;
mod device;
mod file_systems;
mod installation;
mod kernels;
mod market;
mod nics;
mod observe;
mod outages;
mod recovery;
mod refusals;
mod stopping;
mod swapping;
mod the_lab;
mod transports;
