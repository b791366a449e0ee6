//! Donors see no plaintext, and whatever becomes of their memory, no wrong page is returned (P4).

use anyhow::Result;
use swapmeet_lab::local::Content::Random;
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{MIB, Mapping, PAGE, Signal, State, wait_until};

use crate::PAGES;
use crate::packed::Scratch;

const SECRET: [u8; 8] = *b"a secret";
const STRIP_BYTES: usize = 128 << 10;
/// The size of the object of a page that is not compressed.
const OBJECT_BYTES: usize = PAGE + 24;

/// What becomes of a donor's slabs.
#[derive(Clone, Copy, Debug)]
enum Damage {
    /// One bit of every object changes.
    Corrupted,
    /// Every object takes the place of its neighbour.
    ObjectsSwapped,
    /// Every strip takes the place of its neighbour, so each object keeps its offset.
    StripsSwapped,
    /// The slabs return to what they held before every page was last written.
    RolledBack,
}

const DAMAGES: [Damage; 4] =
    [Damage::Corrupted, Damage::ObjectsSwapped, Damage::StripsSwapped, Damage::RolledBack];

impl Damage {
    /// Damages the slabs of the first `donors` donors of a full volume.
    fn apply(self, tmp: &mut Scratch, donors: usize) -> Result<()> {
        let copy = |tmp: &Scratch| {
            let slabs = tmp.pool.donors[..donors].iter().map(|it| Mapping::slabs_of(it.pid()));
            slabs.collect::<Result<Vec<_>>>()
        };
        let older = copy(tmp)?;
        tmp.pages.write(PAGES, Random)?;
        // A stripe that arrived between the copy and its writing back would be damaged as well.
        // That is one more case of the same donors' damage, so the worker need not be stopped.
        let slabs = if matches!(self, Self::RolledBack) { older } else { copy(tmp)? };
        for mut slab in slabs.into_iter().flatten() {
            let bytes = &mut slab.bytes;
            match self {
                Self::Corrupted => bytes.iter_mut().skip(99).step_by(PAGE).for_each(|it| *it ^= 1),
                Self::ObjectsSwapped => bytes.rotate_left(OBJECT_BYTES),
                Self::StripsSwapped => bytes.rotate_left(STRIP_BYTES),
                Self::RolledBack => {}
            }
            slab.write_back()?;
        }
        Ok(())
    }
}

#[test]
fn no_plaintext_is_in_any_donors_memory() -> Result<()> {
    let mut tmp = Scratch::empty(&[32; 3], "--size 16M --compress none --scrub-period 1s")?;
    let text = SECRET.repeat(1 << 20);
    // Patches, the cleaner and a new worker each have their own way to the donors.
    tmp.pool.connect("tmp")?.write_at(100, &text)?;
    tmp.daemon.kill_worker()?;
    tmp.pages.reconnect()?;
    tmp.pool.connect("tmp")?.write_at(4 * MIB, &text)?;
    wait_until("the cleaner has moved pages", || Ok(tmp.status()?.cleaned_bytes > MIB))?;
    tmp.daemon.signal_worker(Signal::STOP)?;
    assert_eq!(plaintext_bytes(&tmp.pool)?, 0);
    tmp.daemon.signal_worker(Signal::CONT)?;

    // The same search finds both copies of a mirrored volume.
    let mirrored = tmp.pool.scratch("mirrored", "--size 16M --layout mirrored")?;
    tmp.pool.connect("mirrored")?.write_at(0, &text)?;
    [&tmp.daemon, &mirrored].iter().try_for_each(|it| it.signal_worker(Signal::STOP))?;
    assert!(plaintext_bytes(&tmp.pool)? >= 2 * text.len());
    tmp.daemon.signal_worker(Signal::CONT)?;
    tmp.finish()
}

/// About how many bytes in the donors' processes are [`SECRET`], repeated. This finds every run of
/// 72 bytes or more, at any alignment.
fn plaintext_bytes(pool: &LocalPool) -> Result<usize> {
    let twice = SECRET.repeat(2);
    let in_donor = |donor: &Daemon| {
        // A running process could unmap what is about to be read.
        donor.signal(Signal::STOP)?;
        let mappings = Mapping::all_of(donor.pid())?;
        donor.signal(Signal::CONT)?;
        let samples = mappings.iter().flat_map(|it| it.bytes.chunks(64)).map(|it| &it[..8]);
        let is_secret = |it: &&[u8]| it[0] != 0 && twice.windows(8).any(|secret| secret == *it);
        Ok(64 * samples.filter(is_secret).count())
    };
    pool.donors.iter().map(in_donor).sum()
}

#[test]
fn objects_that_one_donor_has_damaged_are_rebuilt() -> Result<()> {
    for damage in DAMAGES {
        let mut tmp = Scratch::full(&[10; 3], "--compress none")?;
        damage.apply(&mut tmp, 1)?;
        tmp.pages.verify()?;
        assert!(tmp.status()?.checksum_errors > 0, "{damage:?}");
        tmp.wait_for(State::Healthy)?;
        tmp.finish_after_damage()?;
    }
    Ok(())
}

#[test]
fn with_three_copies_objects_that_two_donors_have_damaged_are_rebuilt() -> Result<()> {
    let mut tmp = Scratch::full(&[6; 6], "--copies 3 --compress none")?;
    Damage::RolledBack.apply(&mut tmp, 2)?;
    tmp.pages.verify()?;
    assert!(tmp.status()?.checksum_errors > 0);
    tmp.wait_for(State::Healthy)?;
    tmp.finish_after_damage()
}

#[test]
fn objects_that_every_donor_has_damaged_alike_are_refused_until_they_are_written() -> Result<()> {
    // The parity is damaged to match, so only the cipher can tell.
    for damage in DAMAGES {
        let mut tmp = Scratch::full(&[20; 2], "--compress none")?;
        damage.apply(&mut tmp, 2)?;
        // The pages that were still in the stage can be read.
        assert!(tmp.pages.unreadable()?.len() > 3072, "{damage:?}");
        tmp.wait_for(State::Failed)?;
        tmp.pages.write(PAGES, Random)?;
        tmp.wait_for(State::Healthy)?;
        tmp.finish_after_damage()?;
    }
    Ok(())
}

#[test]
fn the_scrub_repairs_data_and_parity_that_nobody_reads() -> Result<()> {
    let mut tmp = Scratch::full(&[10; 3], "--compress none --scrub-period 2s")?;
    Damage::Corrupted.apply(&mut tmp, 1)?;
    let before = tmp.status()?;
    wait_until("the damage is found", || Ok(tmp.status()?.checksum_errors > 0))?;
    // One pass of the scrub rewrites no more than the groups have room for.
    wait_until("the scrub has been through everything", || {
        Ok(tmp.status()?.cleaned_bytes > before.cleaned_bytes + before.held_bytes)
    })?;
    tmp.pool.donors[1].kill();
    tmp.finish_after_damage()
}
