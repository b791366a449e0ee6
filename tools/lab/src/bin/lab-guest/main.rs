//! The lab's tools inside a guest: the agent, and the loads and probes that scenarios run.

#![deny(unsafe_code)]

mod agent;
mod cgroup;
mod device;
mod faults;
mod heap;
mod latency;
mod load;
mod memory;
mod null;
mod redis;
mod service;
mod sort;
mod sys;
mod workload;

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;

use self::cgroup::Cgroup;

#[derive(Parser)]
#[command(about = "The lab's tools inside a guest. PAGES is a range such as 0..512")]
enum Command {
    /// Run the lab's commands, as process 1
    Agent { port: PathBuf },
    /// Fill memory with stamped pages, rewrite them and verify them
    Workload(workload::Options),
    /// Keep hot and cold stamped pages, and verify them at the end
    Service(service::Options),
    /// Fill Redis, and then read and verify its values with skewed keys
    Redis(redis::Options),
    /// Write stamped pages to a device
    Write(device::Transfer),
    /// Read pages from a device, and fail unless each has this version
    Verify(device::Transfer),
    /// Read a device or write a file's pages to it, and print the speed as JSON
    Load(load::Options),
    /// Touch pages that are swapped out, and print the faults' latency as JSON
    Faults(faults::Options),
    /// Swap a file's pages out as fast as possible, from this cgroup
    SwapOut { heap: PathBuf, cgroup: Cgroup },
    /// Sort records of which half are swapped out, and print the time as JSON
    Sort(sort::Options),
    /// Swap half of a cgroup's memory out, and keep the cgroup to the other half
    Halve { cgroup: Cgroup },
    /// Write to the same pages from CPU 0 (version 1) and CPU 1 (version 2) at once
    Race {
        device: PathBuf,
        #[arg(value_parser = parse_pages)]
        pages: Range<u64>,
    },
    /// Print the number and version of each intact stamped page in a process's memory
    Find { pid: u32 },
    /// Flip one bit in each of these stamped pages in a process's memory, and print how many
    Corrupt {
        pid: u32,
        #[arg(value_parser = parse_pages)]
        pages: Range<u64>,
    },
    /// Serve a ublk device that does nothing, and print its path
    Null { mib: u64 },
    /// Remove the one with this number
    RemoveNull { number: u16 },
    /// Greet every connection as a donor of this protocol version would
    Greet { address: SocketAddr, version: u16 },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Agent { port } => agent::serve(&port),
        Command::Workload(options) => workload::run(&options),
        Command::Faults(options) => faults::run(&options),
        Command::SwapOut { heap, cgroup } => faults::swap_out(&heap, &cgroup),
        Command::Sort(options) => sort::run(&options),
        Command::Halve { cgroup } => cgroup.halve(),
        Command::Service(options) => service::run(&options),
        Command::Redis(options) => redis::run(&options),
        Command::Write(transfer) => transfer.write(),
        Command::Verify(transfer) => transfer.verify(),
        Command::Load(options) => load::run(&options),
        Command::Race { device, pages } => device::race(&device, &pages),
        Command::Find { pid } => memory::find(pid),
        Command::Corrupt { pid, pages } => memory::corrupt(pid, &pages),
        Command::Null { mib } => null::serve(mib),
        Command::RemoveNull { number } => null::remove(number),
        Command::Greet { address, version } => greet(address, version),
    }
}

fn parse_pages(text: &str) -> Result<Range<u64>> {
    let (start, end) = text.split_once("..").context("expected START..END")?;
    let pages = start.parse()?..end.parse()?;
    anyhow::ensure!(!pages.is_empty(), "the range is empty");
    Ok(pages)
}

fn greet(address: SocketAddr, version: u16) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    println!("{address}");
    loop {
        let (mut peer, _) = listener.accept()?;
        peer.write_all(&[b"swapmeet".as_slice(), &version.to_be_bytes()].concat())?;
        // Wait for the peer to close. Closing first would reset the connection, and the greeting
        // could be lost.
        let _however_it_ends = io::copy(&mut peer, &mut io::sink());
    }
}
