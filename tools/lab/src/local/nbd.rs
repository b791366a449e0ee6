//! A minimal NBD client for tests and benchmarks.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::stamp::stamped;
use crate::{PAGE, PATIENCE};

const REQUEST_PAGES: u64 = 256;

/// A connection that has finished its handshake.
pub struct Nbd(pub UnixStream);

/// The error number in a reply.
#[derive(Debug, PartialEq, Eq)]
pub struct Refused(pub u8);

impl Refused {
    /// `EIO`.
    pub const IO: Self = Self(5);
    /// `ENOSPC`.
    pub const NO_SPACE: Self = Self(28);
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the export answered with error {}", self.0)
    }
}

impl Nbd {
    /// Connects to the default export.
    pub fn connect(socket: &Path) -> Result<Self> {
        let mut stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0")?;
        // Skip the server's greeting, the export's size and its flags.
        stream.read_exact(&mut [0; 18 + 8 + 2])?;
        Ok(Self(stream))
    }

    /// A request's header. Command 0 reads, 1 writes, 2 disconnects, 3 flushes and 4 discards.
    pub fn header(command: u16, offset: u64, bytes: u32) -> Vec<u8> {
        let magic_and_flags = &b"\x25\x60\x95\x13\0\0"[..];
        [
            magic_and_flags,
            &command.to_be_bytes(),
            &[0; 8],
            &offset.to_be_bytes(),
            &bytes.to_be_bytes(),
        ]
        .concat()
    }

    /// Reads the export at `offset` into `bytes`.
    pub fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.exchange(&Self::header(0, offset, bytes.len().try_into()?))?;
        Ok(self.0.read_exact(bytes)?)
    }

    /// Reads each of `pages` with a request of its own, all in flight at once. Returns each page's
    /// bytes or error, by its number.
    pub fn read_each(
        &mut self,
        pages: Range<u64>,
    ) -> Result<BTreeMap<u64, Result<Vec<u8>, Refused>>> {
        let mut requests = Vec::new();
        for page in pages.clone() {
            let mut header = Self::header(0, page * PAGE as u64, PAGE.try_into()?);
            header[8..16].copy_from_slice(&page.to_be_bytes());
            requests.extend(header);
        }
        self.0.write_all(&requests)?;
        let outcome = |_| {
            let (mut reply, mut bytes) = ([0; 16], vec![0; PAGE]);
            self.0.read_exact(&mut reply)?;
            let page = u64::from_be_bytes(reply[8..].try_into()?);
            if reply[4..8] != [0; 4] {
                return Ok((page, Err(Refused(reply[7]))));
            }
            self.0.read_exact(&mut bytes)?;
            Ok((page, Ok(bytes)))
        };
        pages.map(outcome).collect()
    }

    /// Stores `bytes` at `offset`.
    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.exchange(&[&Self::header(1, offset, bytes.len().try_into()?), bytes].concat())
    }

    /// Stores each of `pages` at its page number, with all the requests in flight at once. The
    /// numbers must differ, and be few enough for the socket to hold their replies.
    pub fn write_scattered(&mut self, pages: &[(u64, &[u8])]) -> Result<()> {
        let mut requests = Vec::new();
        for (page, bytes) in pages {
            requests.extend(Self::header(1, page * PAGE as u64, bytes.len().try_into()?));
            requests.extend_from_slice(bytes);
        }
        self.0.write_all(&requests)?;
        pages.iter().try_for_each(|_| self.await_reply())
    }

    /// Discards `pages`.
    pub fn discard(&mut self, pages: Range<u64>) -> Result<()> {
        const GIB_PAGES: u32 = 1 << 18;
        pages.clone().step_by(GIB_PAGES as usize).try_for_each(|start| {
            let bytes = (pages.end - start).min(GIB_PAGES.into()) * PAGE as u64;
            self.exchange(&Self::header(4, start * PAGE as u64, bytes.try_into()?))
        })
    }

    /// Writes `pages`, stamped with `version`.
    pub fn write(&mut self, pages: Range<u64>, version: u64) -> Result<()> {
        requests(pages).try_for_each(|(pages, mut buffer)| {
            stamped(&mut buffer, pages.clone(), version)
                .for_each(|(stamp, page)| stamp.write(page));
            self.write_at(pages.start * PAGE as u64, &buffer)
        })
    }

    /// Sends one write of `pages`, stamped with `version`, and does not wait for its reply.
    pub fn send_write(&mut self, pages: Range<u64>, version: u64) -> Result<()> {
        let mut buffer = vec![0; pages.clone().count() * PAGE];
        let header = Self::header(1, pages.start * PAGE as u64, buffer.len().try_into()?);
        stamped(&mut buffer, pages, version).for_each(|(stamp, page)| stamp.write(page));
        Ok(self.0.write_all(&[header, buffer].concat())?)
    }

    /// Fails unless each of `pages` has `version`. Version 0 is zeros.
    pub fn verify(&mut self, pages: Range<u64>, version: u64) -> Result<()> {
        requests(pages).try_for_each(|(pages, mut buffer)| {
            self.read_at(pages.start * PAGE as u64, &mut buffer)?;
            stamped(&mut buffer, pages, version).try_for_each(|(stamp, page)| stamp.verify(page))
        })
    }

    /// Makes a request, and checks the header of its reply.
    pub fn exchange(&mut self, request: &[u8]) -> Result<()> {
        self.0.write_all(request)?;
        self.await_reply()
    }

    /// Reads the header of the next reply, and fails if it reports an error.
    pub fn await_reply(&mut self) -> Result<()> {
        let mut reply = [0; 16];
        self.0.read_exact(&mut reply)?;
        ensure!(reply[4..8] == [0; 4], Refused(reply[7]));
        Ok(())
    }
}

fn requests(pages: Range<u64>) -> impl Iterator<Item = (Range<u64>, Vec<u8>)> {
    let starts = (0..).map(move |n| pages.start + n * REQUEST_PAGES);
    starts.take_while(move |&start| start < pages.end).map(move |start| {
        let pages = start..pages.end.min(start + REQUEST_PAGES);
        (pages.clone(), vec![0; pages.count() * PAGE])
    })
}
