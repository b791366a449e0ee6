//! A packed volume returns what was written, and shares its pool with mirrors and older programs.
//! This file also has [`Scratch`], which the other tests of the packed layout start from.

use anyhow::{Context, Result};
use swapmeet_lab::local::Content::{Heap, Random};
use swapmeet_lab::local::{Checked, Daemon, LocalPool, Nbd};
use swapmeet_lab::{MIB, PAGE, PoolStatus, State, Status, wait_until};
use swapmeet_tests::{programs, released_programs};

use crate::{PAGES, pool, refuses};

/// The options of a donor that joins later, with room for any of these tests' volumes.
pub(crate) const SPARE: &str = "--lend 64M --listen 127.0.0.1:0";

/// The packed scratch volume `tmp`, with its pool and a client that knows what it must hold.
pub(crate) struct Scratch {
    pub(crate) pages: Checked,
    pub(crate) daemon: Daemon,
    pub(crate) pool: LocalPool,
    has_passed: bool,
}

impl Scratch {
    /// Starts a pool as [`pool`] does, and an empty volume in it.
    pub(crate) fn empty(lend_mib: &[u64], options: &str) -> Result<Self> {
        Self::start_in(pool(lend_mib)?, options)
    }

    /// Starts a pool, and a volume of `--size 16M` that is full of bytes which do not compress.
    pub(crate) fn full(lend_mib: &[u64], options: &str) -> Result<Self> {
        let mut tmp = Self::empty(lend_mib, &format!("--size 16M {options}"))?;
        tmp.pages.write(PAGES, Random)?;
        Ok(tmp)
    }

    fn start_in(mut pool: LocalPool, options: &str) -> Result<Self> {
        pool.wait_for_donors()?;
        // Commands must reach the pool whichever donors a test ends.
        pool.join = Vec::from_iter(pool.donors.iter().map(|it| it.line.as_str())).join(",");
        let daemon = pool.scratch("tmp", options)?;
        let pages = Checked::connect(pool.path("tmp.nbd"))?;
        Ok(Self { pages, daemon, pool, has_passed: false })
    }

    /// The volume's status. Each look at it also checks that no queue thread has allocated.
    pub(crate) fn status(&self) -> Result<Status> {
        let status = self.pool.status("tmp")?;
        assert_eq!(status.queue_allocations, 0);
        Ok(status)
    }

    pub(crate) fn wait_for(&self, state: State) -> Result<()> {
        wait_until(&format!("the volume is {state:?}"), || Ok(self.status()?.state == state))
    }

    /// Ends a test in which no donor's memory was altered.
    pub(crate) fn finish(self) -> Result<()> {
        assert_eq!(self.status()?.checksum_errors, 0);
        self.finish_after_damage()
    }

    /// Ends a test: every page is right, and none is counted as lost.
    pub(crate) fn finish_after_damage(mut self) -> Result<()> {
        self.pages.verify()?;
        assert_eq!(self.status()?.lost_bytes, 0);
        self.has_passed = true;
        Ok(())
    }

    /// Waits until the donors hold exactly what the volume counts, so that no slab has leaked.
    pub(crate) fn expect_no_leak(&self) -> Result<()> {
        wait_until("the donors hold what the volume counts", || {
            Ok(self.pool.survey()?.held_bytes() == self.status()?.held_bytes)
        })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.has_passed {
            eprintln!("{:?}\n{}", self.pool.status("tmp"), self.daemon.log().unwrap_or_default());
        }
    }
}

/// The output of a `swapmeet pool` that has heard from all of `pool`'s donors. On a busy host, that
/// command can leave out a donor that is slow to answer.
pub(crate) fn survey(pool: &LocalPool) -> Result<PoolStatus> {
    let mut survey = None;
    wait_until("every donor answers", || {
        let answered = survey.insert(pool.survey()?).donors.iter().filter(|it| it.state != "down");
        Ok(answered.count() >= pool.donors.len())
    })?;
    survey.context("there was no survey")
}

#[test]
fn each_codec_returns_every_kind_of_page() -> Result<()> {
    let mut compressed = Vec::new();
    for codec in ["zstd", "lz4", "none"] {
        let mut tmp = Scratch::empty(&[16; 3], &format!("--size 16M --compress {codec}"))?;
        tmp.pages.write(0..2048, Heap)?;
        compressed.push(tmp.status()?.compressed_bytes);
        tmp.pages.write(2560..3584, Random)?;
        tmp.pages.discard(1000..1100)?;

        // A page of one repeated word takes no room. One that differs in its last byte is no such.
        let (mut export, before) = (tmp.pool.connect("tmp")?, tmp.status()?);
        let (mut written, mut read) = (b"word".repeat(2 * PAGE / 4), vec![0; 2 * PAGE]);
        for last in [b'd', b'k'] {
            written[2 * PAGE - 1] = last;
            export.write_at(4000 * PAGE as u64, &written)?;
            export.read_at(4000 * PAGE as u64, &mut read)?;
            let after = tmp.status()?;
            assert!(read == written && after.written_bytes == (2048 + 1024 - 100 + 2) * 4096);
            assert_eq!(after.compressed_bytes == before.compressed_bytes, last == b'd');
        }
        tmp.finish()?;
    }
    assert!(compressed.is_sorted() && compressed[1] < 6 * MIB && compressed[2] > 8 * MIB);
    Ok(())
}

#[test]
fn writes_to_parts_of_one_page_race_each_other_and_the_cleaner_and_none_is_lost() -> Result<()> {
    /// Does not divide a page, so some parts lie in two pages.
    const PART: usize = 500;
    // The scrub keeps the cleaner moving the pages that are being patched.
    let tmp = Scratch::empty(&[16; 3], "--size 16M --queues 4 --compress none --scrub-period 1s")?;
    let mut exports = (0..4).map(|_| tmp.pool.connect("tmp")).collect::<Result<Vec<_>>>()?;
    let mut expected = vec![0; 4096 * PART];
    let mut rounds = 0;
    wait_until("the cleaner has had a part in the race", || {
        rounds += 1;
        fastrand::fill(&mut expected);
        let mut parts = (0..).step_by(PART).zip(expected.chunks(PART));
        for _ in 0..expected.len() / PART / 8 {
            // Two adjacent parts are in flight on each connection, and so on each queue.
            for (number, (offset, part)) in parts.by_ref().take(8).enumerate() {
                let request = [&Nbd::header(1, offset, PART.try_into()?), part].concat();
                std::io::Write::write_all(&mut exports[number % 4].0, &request)?;
            }
            (0..8).try_for_each(|number| exports[number % 4].await_reply())?;
        }
        let mut read = vec![0; expected.len()];
        exports[0].read_at(0, &mut read)?;
        assert!(read == expected, "a write was lost in round {rounds}");
        Ok(rounds >= 2 && tmp.status()?.cleaned_bytes > 0)
    })?;
    tmp.finish()
}

#[test]
fn a_mirrored_volume_shares_donors_with_a_packed_one_and_both_outlast_a_donor() -> Result<()> {
    let mut tmp = Scratch::full(&[48; 3], "")?;
    let Scratch { pool, pages, .. } = &mut tmp;
    pool.run("create db --size 16M")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(PAGES, 1)?;
    assert!(survey(pool)?.volumes.iter().all(|it| it.donors == ["a", "b", "c"]));
    pages.under_load(|| {
        pool.donors[2].kill();
        ["db", "tmp"].into_iter().try_for_each(|name| pool.wait_for_repair(name, &["c"]))
    })?;
    pool.connect("db")?.verify(PAGES, 1)?;

    pool.run("detach db")?;
    pool.run("delete db --force")?;
    tmp.expect_no_leak()?;
    tmp.finish()
}

#[test]
fn released_donors_are_passed_over_and_named_if_too_few_others_are_left() -> Result<()> {
    let mut pool = LocalPool::start(released_programs(), &[64; 2])?;
    pool.programs = programs().into();
    let command = "scratch tmp --size 16M --nbd tmp.nbd";
    refuses(&pool, command, &["a, b is too old", "upgrade"]);
    pool.add_donor("c", SPARE)?;
    pool.wait_for_donors()?;
    refuses(&pool, command, &["a, b is too old", "upgrade"]);
    assert_eq!(survey(&pool)?.held_bytes(), 0);

    pool.add_donor("d", SPARE)?;
    let mut tmp = Scratch::start_in(pool, "--size 16M --max 32M")?;
    // Growth and repair pass them over too.
    tmp.pages.write(0..6144, Random)?;
    for release in [released_programs(), programs()] {
        tmp.pool.programs = release.into();
        wait_until("the pool's check passes", || Ok(tmp.pool.run("pool --check").is_ok()))?;
        let volume = survey(&tmp.pool)?.volumes.remove(0);
        assert_eq!((volume.state, volume.copies), (State::Healthy, 2));
        assert_eq!(volume.donors, ["c", "d"]);
    }
    tmp.pool.donors.remove(3).kill();
    wait_until("the volume says why it is not repaired", || {
        Ok(tmp.status()?.reason.is_some_and(|it| it.contains("lacks the donors")))
    })?;
    for release in [released_programs(), programs()] {
        tmp.pool.programs = release.into();
        assert_eq!(survey(&tmp.pool)?.volumes[0].state, State::Degraded);
    }
    tmp.pool.add_donor("e", SPARE)?;
    tmp.pool.wait_for_repair("tmp", &["d"])?;
    assert!(survey(&tmp.pool)?.donors[..2].iter().all(|it| it.held_bytes == 0));
    tmp.finish()
}
