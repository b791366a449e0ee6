//! Finds stamped pages in another process's memory, and damages them.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use swapmeet_lab::PAGE;
use swapmeet_lab::stamp::Stamp;

pub(crate) fn find(pid: u32) -> Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    for (_, Stamp { page, version }) in intact_pages(pid, &open(pid)?)? {
        writeln!(output, "{page} {version}")?;
    }
    Ok(output.flush()?)
}

pub(crate) fn corrupt(pid: u32, pages: &Range<u64>) -> Result<()> {
    let memory = open(pid)?;
    let mut victims = intact_pages(pid, &memory)?;
    victims.retain(|(_, stamp)| pages.contains(&stamp.page));
    for (address, stamp) in &victims {
        // Another byte of each page, so that a checksum with a blind spot is found out.
        let address = address + stamp.page * 61 % PAGE as u64;
        let mut byte = [0];
        memory.read_exact_at(&mut byte, address)?;
        memory.write_all_at(&[byte[0] ^ 1], address)?;
    }
    println!("{}", victims.len());
    Ok(())
}

fn open(pid: u32) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))
}

/// The address and stamp of each.
fn intact_pages(pid: u32, memory: &File) -> Result<Vec<(u64, Stamp)>> {
    let mut found = Vec::new();
    let mut bytes = [0; PAGE];
    for mapping in fs::read_to_string(format!("/proc/{pid}/maps"))?.lines() {
        let (range, rest) = mapping.split_once(' ').context("a mapping has no permissions")?;
        // The queues that an RDMA driver maps cannot be read this way.
        if !rest.starts_with("rw") || rest.contains("infiniband") || rest.contains("anon_inode") {
            continue;
        }
        let (start, end) = range.split_once('-').context("a mapping has no end")?;
        let addresses = u64::from_str_radix(start, 16)?..u64::from_str_radix(end, 16)?;
        for address in addresses.step_by(PAGE) {
            memory.read_exact_at(&mut bytes, address).with_context(|| mapping.to_owned())?;
            let stamp = Stamp::claimed_by(&bytes).filter(|stamp| stamp.matches(&bytes));
            found.extend(stamp.map(|stamp| (address, stamp)));
        }
    }
    Ok(found)
}
