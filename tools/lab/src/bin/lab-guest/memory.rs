//! Finds stamped pages in another process's memory, and damages them.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use swapmeet_lab::PAGE;
use swapmeet_lab::stamp::{self, Stamp};

pub(crate) fn find(pid: u32) -> Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    for (_, Stamp { page, version }) in stamp::anywhere_in(pid)? {
        writeln!(output, "{page} {version}")?;
    }
    Ok(output.flush()?)
}

pub(crate) fn corrupt(pid: u32, pages: &Range<u64>) -> Result<()> {
    let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
    let mut victims = stamp::anywhere_in(pid)?;
    victims.retain(|(_, stamp)| pages.contains(&stamp.page));
    for (address, stamp) in &victims {
        // Damage a different byte in each page, to expose a checksum that skips some offsets.
        let address = address + stamp.page * 61 % PAGE as u64;
        let mut byte = [0];
        memory.read_exact_at(&mut byte, address)?;
        memory.write_all_at(&[byte[0] ^ 1], address)?;
    }
    println!("{}", victims.len());
    Ok(())
}
