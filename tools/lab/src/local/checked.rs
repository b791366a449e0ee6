//! An NBD client that remembers which version each page must have, and checks every read.

use std::collections::BTreeSet;
use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{Nbd, Refused};
use crate::stamp::{HEAP_LIKE, Stamp};
use crate::{PAGE, wait_until};

/// The length of each run of pages that is rewritten at random. Short runs leave every stripe of a
/// packed volume partly live, so that its cleaner has to move pages.
const RUN_PAGES: u64 = 4;
/// How many requests are in flight at once, where their order does not matter.
const BATCH: u64 = 32;
/// How many runs a load rewrites before the work that it accompanies, and how many after.
const RUNS_AROUND_WORK: u64 = 48;

/// A connection to a volume that nobody else writes to.
pub struct Checked {
    socket: PathBuf,
    export: Nbd,
    /// The version of each page, up to the last that has been written.
    versions: Vec<u64>,
    writes: u64,
    /// The pages and the version of a write that has failed. Each page may or may not have it.
    unsettled: Option<(Range<u64>, u64)>,
}

/// What test pages are made of.
#[derive(Clone, Copy, Debug)]
pub enum Content {
    /// Bytes that do not compress.
    Random,
    /// Pages that compress about as well as a real heap's.
    Heap,
}

impl Checked {
    /// Connects to an empty volume.
    pub fn connect(socket: PathBuf) -> Result<Self> {
        let export = Nbd::connect(&socket)?;
        Ok(Self { socket, export, versions: Vec::new(), writes: 0, unsettled: None })
    }

    /// Connects again, as soon as some worker serves the volume.
    pub fn reconnect(&mut self) -> Result<()> {
        wait_until("a worker serves", || {
            Ok(Nbd::connect(&self.socket).map(|export| self.export = export).is_ok())
        })
    }

    /// Writes a new version of `pages`.
    pub fn write(&mut self, pages: Range<u64>, content: Content) -> Result<()> {
        self.settle()?;
        let version = self.next_version(content);

        self.versions.resize(self.versions.len().max(usize::try_from(pages.end)?), 0);
        self.unsettled = Some((pages.clone(), version));
        self.export.write(pages.clone(), version)?;
        self.unsettled = None;
        self.versions[indices(pages)?].fill(version);
        Ok(())
    }

    /// Discards `pages`, which must be among those that have been written.
    pub fn discard(&mut self, pages: Range<u64>) -> Result<()> {
        self.settle()?;
        self.export.discard(pages.clone())?;
        self.versions[indices(pages)?].fill(0);
        Ok(())
    }

    /// Rewrites about as many `pages` as given, in short runs at random among those written so far.
    /// Every third run is never rewritten, so that only the volume itself can have moved it.
    pub fn scatter(&mut self, pages: u64, content: Content) -> Result<()> {
        self.settle()?;
        for _ in 0..pages / RUN_PAGES / BATCH {
            let version = self.next_version(content);
            let starts = BTreeSet::from_iter((0..BATCH).map(|_| self.random_run(1).start));
            for &start in &starts {
                self.export.send_write(start..start + RUN_PAGES, version)?;
                self.versions[indices(start..start + RUN_PAGES)?].fill(version);
            }
            starts.iter().try_for_each(|_| self.export.await_reply())?;
        }
        Ok(())
    }

    /// Fails unless every page has its latest version.
    pub fn verify(&mut self) -> Result<()> {
        let end = self.versions.len() as u64;
        (0..end).step_by(256).try_for_each(|start| self.verify_run(start..end.min(start + 256)))
    }

    /// Reads each page by itself, and returns those whose reads fail with `EIO`. Fails if any other
    /// does not have its latest version.
    pub fn unreadable(&mut self) -> Result<Vec<u64>> {
        self.settle()?;
        let (mut failed, end) = (Vec::new(), self.versions.len() as u64);
        for start in (0..end).step_by(BATCH.try_into()?) {
            for (page, outcome) in self.export.read_each(start..end.min(start + BATCH))? {
                let version = self.versions[usize::try_from(page)?];
                match outcome {
                    Ok(bytes) => Stamp { page, version }.verify(&bytes)?,
                    Err(Refused::IO) => failed.push(page),
                    Err(other) => bail!(other),
                }
            }
        }
        Ok(failed)
    }

    /// Runs `work` while another thread verifies and rewrites pages at random. Then verifies all.
    pub fn under_load(&mut self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.alongside(work)?.context("the load has failed")?;
        (0..RUNS_AROUND_WORK).try_for_each(|_| self.step())?;
        self.verify()
    }

    /// Like [`Self::under_load`], for a `crash` that ends the worker. The load goes on with the
    /// next worker, which `crash` must start if the daemon will not.
    pub fn through_crash(&mut self, crash: impl FnOnce() -> Result<()>) -> Result<()> {
        match self.alongside(crash)? {
            Err(error) if !error.is::<io::Error>() => return Err(error),
            _ => self.reconnect()?,
        }
        self.under_load(|| Ok(()))
    }

    /// Returns the outcome of `work`, and within that the outcome of the load.
    fn alongside(&mut self, work: impl FnOnce() -> Result<()>) -> Result<Result<()>> {
        /// Ends the load when dropped, so that it ends even if `work` panics.
        struct Ending<'a>(&'a AtomicBool);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }

        (0..RUNS_AROUND_WORK).try_for_each(|_| self.step())?;
        let (stream, is_over) = (self.export.0.try_clone()?, AtomicBool::new(false));
        thread::scope(|scope| {
            let ending = Ending(&is_over);
            let load = scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    self.step()?;
                    // Pause, or else this load would starve the other tests on this host.
                    thread::sleep(Duration::from_millis(1));
                }
                Ok(())
            });
            // After a failure the load may be waiting for donors that will never answer.
            work().inspect_err(|_| _ = stream.shutdown(Shutdown::Both))?;
            drop(ending);
            load.join().ok().context("the load panicked")
        })
    }

    /// Verifies one run of pages, and rewrites another with the same kind of content.
    fn step(&mut self) -> Result<()> {
        let (read, written) = (self.random_run(0), self.random_run(1));
        self.verify_run(read)?;
        let is_heap = self.versions[indices(written.clone())?.start] & HEAP_LIKE != 0;
        self.write(written, if is_heap { Content::Heap } else { Content::Random })
    }

    fn next_version(&mut self, content: Content) -> u64 {
        self.writes += 1;
        self.writes + if matches!(content, Content::Heap) { HEAP_LIKE } else { 0 }
    }

    /// A random run of pages whose number, modulo 3, is at least `least_remainder`.
    fn random_run(&self, least_remainder: u64) -> Range<u64> {
        let triples = self.versions.len() as u64 / RUN_PAGES / 3;
        let run = 3 * fastrand::u64(..triples) + fastrand::u64(least_remainder..3);
        run * RUN_PAGES..(run + 1) * RUN_PAGES
    }

    fn verify_run(&mut self, pages: Range<u64>) -> Result<()> {
        self.settle()?;
        let bytes = self.read(pages.clone())?;
        let stamps = pages.clone().zip(&self.versions[indices(pages)?]);
        (stamps.zip(bytes.chunks(PAGE)))
            .try_for_each(|((page, &version), bytes)| Stamp { page, version }.verify(bytes))
    }

    /// Finds out which pages a failed write has changed. The others must still be as they were,
    /// which their next verification checks.
    fn settle(&mut self) -> Result<()> {
        let Some((pages, version)) = self.unsettled.clone() else { return Ok(()) };
        for page in pages {
            if (Stamp { page, version }).matches(&self.read(page..page + 1)?) {
                self.versions[usize::try_from(page)?] = version;
            }
        }
        self.unsettled = None;
        Ok(())
    }

    fn read(&mut self, pages: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; pages.clone().count() * PAGE];
        self.export.read_at(pages.start * PAGE as u64, &mut bytes)?;
        Ok(bytes)
    }
}

fn indices(pages: Range<u64>) -> Result<Range<usize>> {
    Ok(pages.start.try_into()?..pages.end.try_into()?)
}
