//! No host takes more of a donor than `--per-host`, and nothing takes the room for repair unseen.

use anyhow::Result;
use swapmeet_lab::local::{LocalPool, Refused};
use swapmeet_lab::{MIB, wait_until};
use swapmeet_tests::{programs, released_programs};

use crate::{log_of, pool, refuses};

/// A pool of `donors` that each lend 128 MiB, and 32 MiB of that to one host.
fn shared_pool(donors: &[&str]) -> Result<LocalPool> {
    let mut pool = pool(&[])?;
    for name in donors {
        pool.add_donor(name, "--lend 128M --per-host 32M --listen 127.0.0.1:0")?;
        pool.join = pool.donors[0].line.clone();
    }
    pool.wait_for_donors().map(|_| pool)
}

#[test]
fn a_host_is_refused_beyond_its_share_with_the_limit_named_and_other_hosts_are_not() -> Result<()> {
    let mut pool = shared_pool(&["a", "b"])?;
    pool.host = Some("greedy");
    let limit = ["greedy may hold only 32", "--per-host"];
    refuses(&pool, "create big --size 48M", &limit);
    pool.run("create one --size 24M")?;
    refuses(&pool, "create two --size 16M", &[limit[0], "8"]);
    refuses(&pool, "scratch tmp --size 16M --nbd tmp.nbd", &limit);
    pool.programs = released_programs().into();
    refuses(&pool, "create big --size 48M", &["--per-host", "32"]);
    pool.programs = programs().into();

    pool.host = Some("modest");
    pool.run("create two --size 32M")?;
    // A volume counts against its own host, whoever changes it.
    refuses(&pool, "set one --size 48M", &limit);
    pool.run("set one --size 32M")?;
    let owners = Vec::from_iter(pool.survey()?.volumes.into_iter().filter_map(|it| it.owner));
    assert_eq!(owners, ["greedy", "modest"]);
    Ok(())
}

#[test]
fn a_moved_volume_counts_against_its_own_host_and_passes_over_a_donor_where_that_is_full()
-> Result<()> {
    let mut pool = shared_pool(&["a"])?;
    for (host, name) in [("one", "first"), ("two", "second")] {
        pool.host = Some(host);
        pool.run(&format!("create {name} --size 32M --copies 1"))?;
    }
    pool.add_donor("b", "--lend 128M --per-host 32M --listen 127.0.0.1:0")?;
    pool.wait_for_donors()?;
    pool.run("drain a")?;
    let owners = Vec::from_iter(pool.survey()?.volumes.into_iter().filter_map(|it| it.owner));
    assert_eq!(owners, ["one", "two"]);

    pool.add_donor("c", "--lend 16M --listen 127.0.0.1:0")?;
    pool.run("create third --size 16M --copies 1")?;
    assert_eq!(pool.survey()?.volumes[2].donors, ["c"]);
    Ok(())
}

#[test]
fn a_hosts_cache_keeps_within_its_share_and_gives_way_to_its_volumes() -> Result<()> {
    let pool = shared_pool(&["a"])?;
    pool.make_origin("slow", 64 << 20)?;
    let _cache = pool.cache("slow", "")?;
    let mut client = pool.connect("slow")?;
    let mut read_and_check = || {
        client.verify(0..7000, 0)?;
        client.verify(0..16_384, 0)?;
        let held_bytes = pool.survey()?.held_bytes();
        assert!(held_bytes <= 32 * MIB);
        Ok(held_bytes > 16 * MIB)
    };
    wait_until("the cache has most of the share", &mut read_and_check)?;
    pool.run("create db --size 16M --copies 1")?;
    read_and_check().map(drop)
}

#[test]
fn growth_stops_short_of_the_room_that_repair_needs() -> Result<()> {
    let mut pool = pool(&[48; 6])?;
    pool.wait_for_donors()?;
    let _daemon = pool.scratch("tmp", "--size 16M --max 1G")?;
    let refusal = pool.connect("tmp")?.write(0..1 << 18, 1).unwrap_err();
    assert_eq!(refusal.downcast_ref(), Some(&Refused::NO_SPACE));
    let totals = pool.survey()?.totals;
    assert!((48 * MIB..64 * MIB).contains(&totals.free_bytes), "{totals:?}");
    pool.donors[3].kill();
    pool.connect("tmp")?.verify(0..1 << 14, 1)
}

#[test]
fn a_command_that_takes_the_room_for_repair_warns() -> Result<()> {
    let pool = pool(&[48; 3])?;
    pool.wait_for_donors()?;
    pool.script("truncate --size 64M image")?;
    for (command, warns) in [
        ("create db --size 32M", false),
        ("set db --size 64M", true),
        ("delete db", false),
        ("import db image", true),
        ("delete db", false),
        ("create db --size 64M", true),
    ] {
        let log = log_of(&pool, command)?;
        assert_eq!(log.contains("of the room to repair"), warns, "{command}: {log}");
    }
    Ok(())
}
