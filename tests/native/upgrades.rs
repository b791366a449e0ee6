//! The released programs and those of this checkout work in one pool, in either role.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use swapmeet_lab::local::LocalPool;
use swapmeet_lab::{MIB, Signal, State, wait_until};
use swapmeet_protocol::{
    DonorError, DonorInfo, GroupShape, Kind, Layout, Name, Price, Record, RemoteAddr, Request,
    Serial, Session, SlabCopy, Version, VolumeId,
};
use swapmeet_tests::{programs, released_programs};

use crate::{PAGES, access, block_on, in_mid_write, refuses};

const DONOR: &str = "--lend 64M --listen 127.0.0.1:0";

/// A pool in which donors `a` and `b` run the released programs, and `c` and `d` this checkout's.
/// Commands run this checkout's.
fn mixed_pool() -> Result<LocalPool> {
    let mut pool = LocalPool::start(released_programs(), &[64; 2])?;
    pool.programs = programs().into();
    pool.add_donor("c", DONOR)?;
    pool.add_donor("d", DONOR)?;
    Ok(pool)
}

/// Both orders of the released programs and this checkout's.
fn both_ways() -> [[&'static Path; 2]; 2] {
    [[released_programs(), programs()], [programs(), released_programs()]]
}

#[test]
fn a_loaded_pool_is_upgraded_donor_by_donor_and_rolled_back() -> Result<()> {
    for borrower in [released_programs(), programs()] {
        let mut pool = LocalPool::start(released_programs(), &[16; 3])?;
        pool.join = Vec::from_iter(pool.donors.iter().map(|it| it.line.as_str())).join(",");
        pool.programs = borrower.into();
        pool.run("create db --size 16M")?;
        let _daemon = pool.attach("db", "")?;
        pool.connect("db")?.write(PAGES, 1)?;
        pool.under_load("db", PAGES.end, |pool| {
            [programs(), released_programs()].into_iter().try_for_each(|to| replace_all(pool, to))
        })?;
        pool.connect("db")?.verify(PAGES, 1)?;
        assert_eq!(pool.status("db")?.checksum_errors, 0);
    }
    Ok(())
}

/// Restarts each donor in turn with the programs in `release`, as the docs say to upgrade.
fn replace_all(pool: &mut LocalPool, release: &Path) -> Result<()> {
    for (donor, name) in ["a", "b", "c"].into_iter().enumerate() {
        pool.donors[donor].signal(Signal::TERM)?;
        assert!(pool.donors[donor].wait()?.success());
        assert!(!pool.donors[donor].log()?.contains("refused 1"), "{name} has refused a peer");
        pool.programs = release.into();
        pool.restart_donor(donor, name, "--lend 16M")?;
        for command in [released_programs(), programs()] {
            pool.programs = command.into();
            wait_until("every donor is up and the pool's check passes", || {
                Ok(pool.run("pool --check").is_ok() && pool.survey()?.up() == "abc")
            })?;
        }
    }
    Ok(())
}

#[test]
fn each_side_attaches_the_volumes_of_the_other() -> Result<()> {
    let mut pool = mixed_pool()?;
    for [first, second] in both_ways() {
        pool.programs = first.into();
        pool.run("create db --size 16M --copies 4")?;
        let _first = pool.attach("db", "")?;
        pool.connect("db")?.write(PAGES, 1)?;
        // Each side's commands also talk to the other's daemon.
        pool.programs = second.into();
        assert_eq!(pool.status("db")?.state, State::Healthy);
        pool.run("detach db")?;

        let mut daemon = pool.attach("db", "")?;
        assert!(!daemon.log()?.contains("agreement"), "the saved checksums were not read");
        pool.connect("db")?.verify(PAGES, 1)?;
        pool.connect("db")?.write(PAGES, 2)?;
        daemon.kill();
        std::fs::remove_dir_all(pool.path("run"))?;

        pool.programs = first.into();
        let _after_the_crash = pool.attach("db", "")?;
        pool.connect("db")?.verify(PAGES, 2)?;
        pool.run("detach db")?;
        pool.programs = second.into();
        pool.run("delete db")?;
        assert_eq!(pool.survey()?.held_bytes(), 0);
    }
    Ok(())
}

#[test]
fn each_sides_worker_takes_over_the_state_file_of_the_other() -> Result<()> {
    for [first, second] in both_ways() {
        let mut pool = mixed_pool()?;
        pool.programs = first.into();
        pool.run("create db --size 16M --copies 3")?;
        let mut daemon = pool.attach("db", "")?;
        pool.connect("db")?.write(PAGES, 1)?;
        in_mid_write(pool.connect("db")?, || daemon.kill());

        pool.programs = second.into();
        let daemon = pool.attach("db", "")?;
        daemon.wait_for_log("taking db over from a worker")?;
        pool.connect("db")?.verify(1024..PAGES.end, 1)?;
        pool.connect("db")?.write(PAGES, 2)?;
        pool.connect("db")?.verify(PAGES, 2)?;
        pool.run("detach db")?;
    }
    Ok(())
}

#[test]
fn gossip_passes_both_ways_and_each_pair_speaks_the_newest_version_that_it_can() -> Result<()> {
    let pool = mixed_pool()?;
    for (donor, version) in [(0, Version::FIRST), (2, Version::NEWEST)] {
        // Adverts travel only in gossip's datagrams.
        wait_until("the donor has every other's advert", || {
            let session = block_on(session_with(&pool, donor))?;
            assert_eq!(session.route.version, version);
            Ok(session.donor.adverts.len() == 3)
        })?;
    }
    let report = String::from_utf8(pool.swapmeet("doctor").output()?.stdout)?;
    let older = Vec::from_iter(report.lines().filter(|it| it.contains("runs an older release")));
    assert!(older.len() == 2 && older.iter().all(|it| it.contains("version 1")), "{report}");
    Ok(())
}

#[test]
fn a_dead_borrower_is_noticed_through_released_donors_too() -> Result<()> {
    let mut pool = LocalPool::start(released_programs(), &[16; 2])?;
    pool.programs = programs().into();
    pool.run("create db --size 16M")?;
    let mut daemon = pool.attach("db", "")?;
    wait_until("the volume is healthy", || Ok(pool.run("pool --check").is_ok()))?;
    daemon.kill();
    pool.run_dir = "elsewhere";
    refuses(&pool, "pool --check", &["db is degraded", "not heard from"]);
    Ok(())
}

#[test]
fn a_volume_of_a_later_layout_is_kept_intact_and_disturbs_no_other() -> Result<()> {
    let mut pool = mixed_pool()?;
    let record = block_on(async {
        let (mut released, mut new) =
            (session_with(&pool, 0).await?, session_with(&pool, 2).await?);
        let record = make_a_later_volume(&mut new).await?;
        let refusal = released.tell(Request::Enlist(record.clone())).await.unwrap_err();
        assert!(matches!(&refusal, DonorError::TooOld { .. }), "{refusal}");
        assert!(refusal.to_string().contains("the memserver of a is older"), "{refusal}");
        assert_eq!(released.ask::<DonorInfo>(Request::Describe).await?.held_bytes, 0);
        anyhow::Ok(record)
    })?;

    for release in [released_programs(), programs()] {
        pool.programs = release.into();
        refuses(&pool, "attach later --nbd later.nbd", &["later", "Use the one that made it"]);
        refuses(&pool, "drain c --check", &["of later"]);
        pool.run("create db --size 16M --copies 4")?;
        let _daemon = pool.attach("db", "")?;
        pool.connect("db")?.write(PAGES, 1)?;
        pool.run("pool --check")?;
        assert_eq!(pool.survey()?.volumes[1].name, "later");
        pool.run("detach db")?;
        pool.run("delete db")?;
    }
    let fetch = async {
        anyhow::Ok(session_with(&pool, 2).await?.ask(Request::Fetch(record.volume)).await?)
    };
    assert_eq!(block_on::<Result<Record>>(fetch)?, record);
    assert_eq!(pool.survey()?.held_bytes(), 2 * MIB);
    pool.programs = released_programs().into();
    pool.run("delete later --force")?;
    assert_eq!(pool.survey()?.held_bytes(), 0);
    Ok(())
}

#[test]
fn each_side_counts_the_parity_of_a_packed_volume_and_can_delete_it() -> Result<()> {
    for (release, kind) in [(released_programs(), "swap"), (programs(), "scratch")] {
        let mut pool = mixed_pool()?;
        pool.add_donor("e", DONOR)?;
        wait_until("every donor is up", || Ok(pool.survey()?.up() == "abcde"))?;
        block_on(make_a_packed_volume(&pool))?;
        // A command waits only briefly for other donors once the first has answered, so the first
        // must be one that holds the volume.
        pool.join = pool.donors[2].line.clone();
        // Only this checkout's prediction leaves out the released donors, which have room.
        refuses(&pool, "drain c d", &["needs 2 donors, but only 1 that it can use"]);
        // Even a lease of zero runs out only at the donors' next tick.
        wait_until("the lease has run out", || Ok(pool.run("drain c --check").is_ok()))?;

        pool.programs = release.into();
        let volume = pool.survey()?.volumes.remove(0);
        assert_eq!((volume.kind.as_str(), volume.size_bytes), (kind, 16 * MIB));
        assert_eq!(volume.donors, ["c", "d", "e"]);
        refuses(&pool, "attach tmp --nbd tmp.nbd", &["tmp"]);
        pool.run("drain a")?;
        pool.run("drain c --check")?;
        refuses(&pool, "drain c e --check", &["would lose", "of tmp"]);

        pool.donors[4].kill();
        assert_eq!(pool.survey()?.volumes[0].state, State::Degraded);
        refuses(&pool, "drain c --check", &["would lose", "of tmp"]);
        assert!(pool.run("forget e --yes")?.contains("tmp loses nothing"));
        pool.donors[3].kill();
        assert_eq!(pool.survey()?.volumes[0].state, State::Waiting);
        assert!(pool.run("forget d --yes")?.contains("MiB, which"));
        assert_eq!(pool.survey()?.volumes[0].state, State::Failed);
        pool.run("delete tmp --force")?;
        assert_eq!(pool.survey()?.held_bytes(), 0);
    }
    Ok(())
}

/// Makes the record and the slabs of the scratch volume `tmp`: one 2+1 group on donors `c`, `d` and
/// `e`, and a vacant one. Its lease is zero, so that having no borrower does not block a drain.
async fn make_a_packed_volume(pool: &LocalPool) -> Result<()> {
    let (volume, sequence, bytes) = (VolumeId::random(), Serial::first(1), 2 * MIB);
    let (mut sessions, mut members) = (Vec::new(), Vec::new());
    for donor in 0..3 {
        let mut session = session_with(pool, usize::from(donor) + 2).await?;
        session.tell(Request::Open(volume)).await?;
        let grant = Request::Grant { volume, slab: 0, bytes, sequence, bid: Price::FIRM };
        members.push(SlabCopy { donor, region: session.ask(grant).await?, is_current: true });
        sessions.push(session);
    }
    let groups = vec![GroupShape { data: 2, parity: 1, slab_bytes: bytes }, GroupShape::default()];
    let record = Record {
        volume,
        name: Name::lossy("tmp"),
        kind: Kind::Scratch,
        size_bytes: 16 * MIB,
        base_bytes: 16 * MIB,
        layout: Layout::Packed { copies: 2, groups },
        lease: Some(Duration::ZERO),
        sequence,
        generation: sequence,
        host: Some(access(pool, &[2])?.host()),
        zone: Name::lossy("elsewhere"),
        acting_set: Vec::new(),
        donors: sessions.iter().map(|it| it.donor.identity.clone()).collect(),
        slabs: vec![members, Vec::new()],
        vacant: vec![1],
    };
    for session in &mut sessions {
        session.tell(Request::Store(record.clone())).await?;
        session.tell(Request::Commit(volume)).await?;
    }
    Ok(())
}

pub(crate) async fn session_with(pool: &LocalPool, donor: usize) -> Result<Session> {
    Ok(access(pool, &[donor])?.open(pool.donors[donor].line.parse()?).await?)
}

/// Makes the volume `later`, of one slab on one donor, in a layout that only a later release knows.
async fn make_a_later_volume(session: &mut Session) -> Result<Record> {
    let (volume, sequence, bytes) = (VolumeId::random(), Serial::first(1), 2 * MIB);
    session.tell(Request::Open(volume)).await?;
    let grant = Request::Grant { volume, slab: 0, bytes, sequence, bid: Price::FIRM };
    let region: RemoteAddr = session.ask(grant).await?;
    let record = Record {
        volume,
        name: Name::lossy("later"),
        kind: Kind::Named,
        size_bytes: 16 * MIB,
        base_bytes: 16 * MIB,
        layout: Layout::Extended { slab_bytes: bytes, copies: 1, data: b"unknown today".into() },
        lease: None,
        sequence,
        generation: sequence,
        host: None,
        zone: Name::lossy("elsewhere"),
        acting_set: vec![0],
        donors: vec![session.donor.identity.clone()],
        slabs: vec![vec![SlabCopy { donor: 0, region, is_current: true }]],
        vacant: Vec::new(),
    };
    session.tell(Request::Store(record.clone())).await?;
    session.tell(Request::Commit(volume)).await?;
    Ok(record)
}
