//! Named volumes are created, attached, detached and deleted, and nothing is lost or leaked.

use std::process::{Child, Output, Stdio};
use std::{fs, thread};

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::stamp::held_by;
use swapmeet_lab::{MIB, Signal, State, wait_until};
use swapmeet_protocol::{Layout, Name, VolumeId};
use swapmeet_volume::{Geometry, Pool, Seed, Spec, VolumeError};

use crate::{PAGES, access, block_on, pool, refuses, served_volume};

#[test]
fn a_volume_is_listed_through_its_life_and_its_memory_is_zeroed_for_the_next() -> Result<()> {
    let pool = pool(&[16; 2])?;
    for _ in 0..2 {
        pool.run("create db --size 16M")?;
        let survey = pool.survey()?;
        let volume = &survey.volumes[0];
        assert_eq!((&*volume.name, &*volume.kind, &volume.host), ("db", "named", &None));
        assert_eq!((volume.size_bytes, volume.copies, volume.state), (16 * MIB, 2, State::Healthy));
        assert_eq!((volume.donors.concat(), survey.held_bytes()), ("ab".into(), 32 * MIB));

        let _daemon = pool.attach("db", "")?;
        assert_eq!(pool.survey()?.volumes[0].host, Some(host()));
        assert_eq!(held_by(pool.donors[0].pid())?, []);
        pool.connect("db")?.verify(PAGES, 0)?;
        pool.connect("db")?.write(PAGES, 1)?;
        assert_eq!(held_by(pool.donors[0].pid())?.len() as u64, PAGES.end);
        pool.run("detach db")?;
        pool.run("delete db")?;
        let survey = pool.survey()?;
        assert_eq!((survey.volumes.len(), survey.held_bytes()), (0, 0));
    }
    refuses(&pool, "delete db", &["no volume called db", "swapmeet pool"]);
    refuses(&pool, "attach db --nbd db.nbd", &["no volume called db"]);
    Ok(())
}

#[test]
fn a_name_counts_as_one_donor_however_many_addresses_it_has() -> Result<()> {
    let pool = pool(&[16])?;
    let mut access = access(&pool, &[0])?;
    let unused = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    access.join[0].addresses.push(unused);
    let spec = Spec {
        volume: VolumeId::random(),
        name: Name::lossy("db"),
        geometry: Geometry::new(16 * MIB, None, 1)?,
        base_bytes: 16 * MIB,
        zone: Name::lossy("here"),
        lease: None,
        layout: Layout::Mirrored { slab_bytes: 2 * MIB, copies: 1 },
        granted_bytes: Default::default(),
    };
    let create =
        |access| block_on(async { Pool::find(access).await?.create_if_missing(&spec).await });

    let mut doubtful = access.clone();
    doubtful.join.push(Seed { name: "unknown".into(), addresses: Vec::new() });
    assert!(
        matches!(create(doubtful), Err(VolumeError::MayExist(_, why)) if why.starts_with("unknown"))
    );
    create(access)?;
    assert_eq!(pool.survey()?.volumes[0].name, "db");
    Ok(())
}

#[test]
fn slabs_do_not_each_take_one_of_a_donors_mappings() -> Result<()> {
    let pool = pool(&[256])?;
    let maps = format!("/proc/{}/maps", pool.donors[0].pid());
    let before = fs::read_to_string(&maps)?.lines().count();
    pool.run("create db --size 256M --copies 1 --slab-size 2M")?;
    assert!(fs::read_to_string(&maps)?.lines().count() < before + 32);
    Ok(())
}

#[test]
fn a_volume_that_is_served_cannot_be_made_taken_or_deleted() -> Result<()> {
    let mut pool = pool(&[64; 3])?;
    pool.run("create db --size 16M")?;
    let mut daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(PAGES, 1)?;
    refuses(&pool, "attach db --nbd other.nbd", &["already served", &host()]);
    pool.run_dir = "elsewhere";
    refuses(&pool, "attach db --nbd other.nbd", &["attached on", &host()]);
    refuses(&pool, "create db --size 32M", &["db already exists"]);
    refuses(&pool, "delete db", &["attached on", &host(), "Detach"]);
    pool.connect("db")?.verify(PAGES, 1)?;
    assert_eq!(pool.survey()?.held_bytes(), 32 * MIB);

    daemon.kill();
    pool.run("delete db")?;
    assert_eq!(pool.survey()?.held_bytes(), 0);
    Ok(())
}

#[test]
fn of_creators_that_race_for_a_name_one_wins() -> Result<()> {
    let pool = pool(&[256; 5])?;
    for round in 1..=10 {
        let create = |donor: &Daemon| {
            let mut create =
                pool.swapmeet(&format!("create v{round} --size 16M --join {}", donor.line));
            create.stderr(Stdio::piped()).spawn()
        };
        let creators = pool.donors.iter().map(create).collect::<Result<Vec<_>, _>>()?;
        let outputs = creators.into_iter().map(Child::wait_with_output);
        let mut losers = outputs.collect::<Result<Vec<Output>, _>>()?;
        losers.retain(|output| !output.status.success());
        let is_told = |it: &Output| String::from_utf8_lossy(&it.stderr).contains("already exists");
        assert!(losers.len() == 4 && losers.iter().all(is_told), "{losers:?}");
        assert_eq!(pool.survey()?.held_bytes(), round * 32 * MIB);
    }
    Ok(())
}

#[test]
fn a_slow_donor_is_asked_for_the_name_too() -> Result<()> {
    let pool = pool(&[16, 32])?;
    pool.run("create db --size 16M --copies 1")?;
    assert_eq!(pool.survey()?.volumes[0].donors, ["b"]);
    pool.donors[1].signal(Signal::STOP)?;
    thread::scope(|scope| {
        scope.spawn(|| refuses(&pool, "create db --size 16M --copies 1", &["already exists"]));
        thread::sleep(std::time::Duration::from_secs(1));
        pool.donors[1].signal(Signal::CONT)
    })
}

#[test]
fn a_name_that_two_pools_each_had_is_refused_until_one_volume_is_deleted() -> Result<()> {
    let mut pool = pool(&[16])?;
    let first = std::mem::take(&mut pool.join);
    pool.add_donor("b", "--lend 16M --listen 127.0.0.1:0")?;
    for donor in &pool.donors {
        pool.run(&format!("create db --size 16M --copies 1 --join {}", donor.line))?;
    }
    pool.join = format!("{first},{}", pool.donors[1].line);
    wait_until("both donors answer", || Ok(pool.survey()?.volumes.len() == 2))?;
    refuses(&pool, "attach db --nbd db.nbd", &["more than one", "--on DONOR"]);
    pool.run("delete db --on a")?;
    assert_eq!(pool.survey()?.volumes[0].donors, ["b"]);
    pool.attach("db", "").map(drop)
}

#[test]
fn of_hosts_that_race_to_attach_one_wins() -> Result<()> {
    let pool = pool(&[16; 3])?;
    pool.run("create db --size 16M")?;
    for version in 0..10 {
        // The winner must not have detached again before the others have tried.
        let barrier = std::sync::Barrier::new(3);
        let race = |host| {
            let attach = pool.swapmeet(&format!("attach db --nbd {host}.nbd --run-dir {host}"));
            let attached = Daemon::start(attach);
            barrier.wait();
            let _daemon = attached?;
            pool.connect(host)?.verify(PAGES, version)?;
            pool.connect(host)?.write(PAGES, version + 1)?;
            pool.run(&format!("detach db --run-dir {host}"))
        };
        let outcomes = thread::scope(|scope| {
            ["x", "y", "z"].map(|host| scope.spawn(move || race(host))).map(|it| it.join().unwrap())
        });
        let errors: Vec<_> = outcomes.iter().filter_map(|it| it.as_ref().err()).collect();
        assert!(
            errors.len() == 2 && errors.iter().all(|it| it.to_string().contains("attached on")),
            "{errors:?}"
        );
    }
    Ok(())
}

#[test]
fn a_copy_that_missed_writes_stays_stale_across_a_detach() -> Result<()> {
    let mut pool = written_volume()?;
    let _daemon = pool.attach("db", "")?;
    pool.donors[1].signal(Signal::STOP)?;
    pool.connect("db")?.write(PAGES, 2)?;
    pool.run("detach db")?;
    pool.donors[1].signal(Signal::CONT)?;
    assert_eq!(pool.survey()?.volumes[0].state, State::Degraded);
    refuses(&pool, "pool --check", &["db is degraded"]);

    let daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 2)?;
    assert_eq!(pool.status("db")?.checksum_errors, 0);
    pool.wait_for_repair("db", &[])?;
    pool.donors[1].signal(Signal::STOP)?;
    pool.connect("db")?.write(PAGES, 3)?;
    pool.run("detach db")?;
    pool.donors[1].signal(Signal::CONT)?;
    drop(daemon);
    pool.donors[0].kill();
    pool.join = pool.donors[1].line.clone();
    refuses(&pool, "attach db --nbd db.nbd", &["may have newer data", "a at"]);
    Ok(())
}

#[test]
fn a_volume_outlives_a_donor_that_dies_while_it_is_attached() -> Result<()> {
    let mut pool = written_volume()?;
    let _daemon = pool.attach("db", "")?;
    pool.donors[1].kill();
    pool.connect("db")?.verify(PAGES, 1)?;
    pool.run("detach db")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)?;
    pool.connect("db")?.write(PAGES, 2)?;
    assert_eq!(pool.status("db")?.state, State::Degraded);
    Ok(())
}

#[test]
fn a_donor_that_dies_while_it_is_detached_is_needed_until_it_has_restarted() -> Result<()> {
    let mut pool = written_volume()?;
    let address = pool.donors[1].line.clone();
    pool.donors[1].kill();
    refuses(&pool, "attach db --nbd db.nbd", &["needs donors", &format!("b at {address}")]);
    pool.add_donor("b", &format!("--lend 16M --listen {address}"))?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn slabs_with_no_copy_left_fail_and_do_not_read_as_zeros() -> Result<()> {
    let mut pool = pool(&[8, 8])?;
    pool.run("create db --size 16M --copies 1")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(PAGES, 1)?;
    pool.run("detach db")?;
    let address = pool.donors[1].line.clone();
    pool.donors[1].kill();
    pool.add_donor("b", &format!("--lend 8M --listen {address}"))?;
    assert_eq!(pool.survey()?.volumes[0].state, State::Failed);

    let _daemon = pool.attach("db", "")?;
    let mut export = pool.connect("db")?;
    let errors = PAGES.filter_map(|page| export.verify(page..page + 1, 1).err());
    assert_eq!(
        Vec::from_iter(errors.map(|it| it.to_string())),
        ["the export answered with error 5"; 2048]
    );
    assert_eq!(pool.status("db")?.state, State::Failed);
    Ok(())
}

#[test]
fn a_detach_waits_for_a_donor_to_take_the_checksums() -> Result<()> {
    let pool = written_volume()?;
    let mut daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(PAGES, 2)?;
    pool.donors.iter().try_for_each(|donor| donor.signal(Signal::STOP))?;
    daemon.signal(Signal::TERM)?;
    daemon.wait_for_log("still detaching")?;
    pool.donors.iter().try_for_each(|donor| donor.signal(Signal::CONT))?;
    assert!(daemon.wait()?.success());
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 2)
}

#[test]
fn an_attach_that_cannot_connect_leaves_the_volume_detached() -> Result<()> {
    let pool = written_volume()?;
    // There are too few descriptors for this many queues.
    let attach = pool.swapmeet("attach db --nbd db.nbd --queues 64");
    let mut starved = std::process::Command::new(attach.get_program());
    starved.arg("--nofile=200").args(attach.get_args()).current_dir(pool.path(""));
    let output =
        starved.envs(attach.get_envs().filter_map(|(name, it)| Some((name, it?)))).output()?;
    assert!(String::from_utf8_lossy(&output.stderr).contains("Too many open files"), "{output:?}");
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn what_the_pool_cannot_hold_is_refused_with_how_much_it_can() -> Result<()> {
    let pool = pool(&[100, 20, 30])?;
    refuses(&pool, "create db --size 52M", &["room for 50 MiB"]);
    refuses(&pool, "create db --size 16M --copies 4", &["only 3", "--copies 1"]);
    pool.run("create db --size 30M")?;
    pool.run("create more --size 20M")?;
    Ok(())
}

/// A pool of two donors with the detached volume `db`, which has version 1 on every page.
fn written_volume() -> Result<LocalPool> {
    let (pool, _daemon) = served_volume(&[16; 2], "", "")?;
    pool.run("detach db")?;
    Ok(pool)
}

fn host() -> String {
    swapmeet_host::name().to_string()
}
