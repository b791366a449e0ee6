//! Reads and changes the memory of a process that the lab has started, to see what a donor holds
//! and to stand in for faulty RAM.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;

/// A copy of one mapping of a process.
pub struct Mapping {
    /// Where the mapping starts in the process.
    pub address: u64,
    /// What the mapping held when it was copied.
    pub bytes: Vec<u8>,
    pid: u32,
}

impl Mapping {
    /// Copies every writable mapping of process `pid`.
    pub fn all_of(pid: u32) -> Result<Vec<Self>> {
        Self::copy(pid, "")
    }

    /// Copies the slabs of the memserver `pid`. Adjacent slabs may be one mapping.
    pub fn slabs_of(pid: u32) -> Result<Vec<Self>> {
        Self::copy(pid, SLAB_FLAG)
    }

    /// Overwrites the mapping in its process with [`Self::bytes`].
    pub fn write_back(&self) -> Result<()> {
        let memory = File::options().write(true).open(format!("/proc/{}/mem", self.pid))?;
        Ok(memory.write_all_at(&self.bytes, self.address)?)
    }

    fn copy(pid: u32, flag: &str) -> Result<Vec<Self>> {
        let memory = File::open(format!("/proc/{pid}/mem"))?;
        let copy = |Range { start: address, end }| {
            let mut bytes = vec![0; usize::try_from(end - address)?];
            memory.read_exact_at(&mut bytes, address)?;
            Ok(Self { address, bytes, pid })
        };
        writable_mappings(pid, flag)?.into_iter().map(copy).collect()
    }
}

/// The flag in `smaps` for `MADV_DONTFORK`. Slabs are a memserver's only mappings that have it.
pub(crate) const SLAB_FLAG: &str = " dc";

/// The addresses of the private, writable mappings of `pid` whose `VmFlags` contain `flag`.
pub(crate) fn writable_mappings(pid: u32, flag: &str) -> Result<Vec<Range<u64>>> {
    let (mut found, mut addresses) = (Vec::new(), 0..0);
    for line in fs::read_to_string(format!("/proc/{pid}/smaps"))?.lines() {
        let numbers = line.split(['-', ' ']).map_while(|it| u64::from_str_radix(it, 16).ok());
        if let [start, end] = Vec::from_iter(numbers)[..] {
            addresses = start..end;
        } else if line.starts_with("VmFlags: rd wr mr") && line.contains(flag) {
            found.push(addresses.clone());
        }
    }
    Ok(found)
}
