//! Donors find each other, and borrowers find them through any one.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::SystemTime;

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{MIB, Signal, wait_until};

use crate::{PAGES, access, block_on, pool, refuses, served_volume};

const LEND: &str = "--lend 64M --listen 127.0.0.1:0";

#[test]
fn any_member_leads_to_all_and_the_first_may_die() -> Result<()> {
    let mut pool = pool(&[64])?;
    for name in ["b", "c", "d"] {
        pool.add_donor(name, LEND)?;
        pool.join = pool.donors.last().unwrap().line.clone();
    }
    for donor in 0..4 {
        pool.join = pool.donors[donor].line.clone();
        assert_eq!(pool.survey()?.up(), "abcd");
    }
    pool.donors[0].kill();
    pool.join = format!("{},{}", pool.donors[0].line, pool.donors[1].line);
    pool.add_donor("e", LEND)?;
    pool.run("create db --size 64M --copies 4")?;
    let survey = pool.survey()?;
    assert_eq!((survey.up(), survey.volumes[0].donors.concat()), ("bcde".into(), "bcde".into()));
    let [dead, living] = [0, 1].map(|donor| &survey.donors[donor]);
    assert_eq!((&*dead.name, &*dead.state, &dead.address), ("a", "down", &pool.donors[0].line));
    assert_eq!((&*living.zone, living.lend_bytes, living.ask), ("b", 64 * MIB, 0.0));
    pool.donors[3].wait_for_log("donor a is down")
}

#[test]
fn a_donor_that_comes_back_with_no_join_of_its_own_is_found() -> Result<()> {
    let mut pool = pool(&[64; 3])?;
    pool.donors[2].signal(Signal::TERM)?;
    assert!(pool.donors[2].wait()?.success());
    pool.donors[0].wait_for_log("donor c is down")?;
    pool.join.clear();
    pool.add_donor("c", &format!("--lend 64M --listen {}", pool.donors[2].line))?;
    pool.join = pool.donors[3].line.clone();
    wait_until("the donor knows the others", || Ok(pool.survey()?.up() == "abc"))
}

#[test]
fn a_frozen_donor_is_passed_over_and_is_back_when_it_thaws() -> Result<()> {
    let pool = pool(&[64; 3])?;
    pool.donors[2].signal(Signal::STOP)?;
    pool.run("create db --size 16M")?;
    assert_eq!(pool.survey()?.up(), "ab");
    pool.donors[0].wait_for_log("donor c is down")?;
    pool.donors[2].signal(Signal::CONT)?;
    wait_until("the donor is back", || Ok(pool.survey()?.up() == "abc"))
}

#[test]
fn another_pools_key_gets_neither_a_place_nor_an_answer() -> Result<()> {
    let mut pool = pool(&[64])?;
    pool.run("keygen other-key")?;
    pool.add_donor("stranger", &format!("{LEND} --key-file other-key"))?;
    pool.donors[1].wait_for_log("different key")?;
    assert_eq!(pool.survey()?.donors.len(), 1);
    refuses(&pool, "pool --key-file other-key", &["different key", "--key-file"]);
    Ok(())
}

#[test]
fn the_address_is_never_a_wildcard() -> Result<()> {
    let mut pool = pool(&[64])?;
    pool.add_donor("routed", "--lend 1M --listen 0.0.0.0:0")?;
    pool.add_donor("ranged", "--lend 1M --listen [::]:0 --network 127.0.0.0/8")?;
    pool.add_donor("named", "--lend 1M --listen 0.0.0.0:0 --network lo")?;
    assert!(pool.donors.iter().all(|donor| donor.line.starts_with("127.0.0.1:")));
    assert_eq!(pool.survey()?.donors.len(), 4);
    pool.run("pool --network lo")?;
    refuses(&pool, "pool --network no-such-nic", &["no address in no-such-nic", "--network"]);
    Ok(())
}

#[test]
fn a_borrower_keeps_connections_only_to_the_few_donors_that_it_uses() -> Result<()> {
    let pool = pool(&[64; 12])?;
    pool.run("create db --size 16M")?;
    let daemon = pool.attach("db", "--queues 2")?;
    pool.connect("db")?.write(PAGES, 1)?;
    let donors = pool.status("db")?.donors;
    assert!(donors.len() <= 3 && donors.iter().all(|donor| donor.transport == "tcp"), "{donors:?}");
    assert!(donors[0].why_not_rdma.as_ref().is_some_and(|why| why.contains("RDMA")), "{donors:?}");
    assert!(pool.run("status")?.contains("by TCP: "));
    assert_eq!(tcp_peers(daemon.worker()?.unwrap())?.len(), donors.len());
    Ok(())
}

#[test]
fn donors_that_start_before_their_names_resolve_become_one_pool() -> Result<()> {
    let mut pool = pool(&[])?;
    let hosts = pool.path("hosts");
    // nss_wrapper answers the C library's lookups from this file, and asks no DNS server. It reads
    // the file again only if its time differs by whole seconds.
    fs::File::create(&hosts)?.set_modified(SystemTime::UNIX_EPOCH)?;
    let start = |mut command: Command| {
        command.env("LD_PRELOAD", "libnss_wrapper.so").env("NSS_WRAPPER_HOSTS", &hosts);
        Daemon::start(command)
    };
    for name in ["a", "b", "c"] {
        pool.donors.push(start(pool.memserver(name, LEND))?);
        pool.join = pool.donors[0].line.replace("127.0.0.1", "first.test");
    }
    pool.make_origin("slow", 16 * MIB)?;
    let _cache = start(pool.swapmeet("cache slow --origin slow.origin --nbd slow.nbd"))?;
    pool.join = pool.donors[2].line.clone();
    pool.donors[2].wait_for_log("first.test")?;
    assert_eq!(pool.survey()?.up(), "c");

    fs::write(&hosts, "127.0.0.1 first.test\n")?;
    wait_until("the donors are one pool", || Ok(pool.survey()?.up() == "abc"))?;
    wait_until("the cache has found the pool", || Ok(!pool.status("slow")?.donors.is_empty()))
}

#[test]
fn a_donor_that_is_drained_and_stopped_has_left_the_pool() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 3], "", "")?;
    pool.join = Vec::from_iter(pool.donors.iter().map(|it| it.line.as_str())).join(",");
    pool.run("drain c")?;
    // `b` is frozen while `c` leaves, so it must learn of that from another donor.
    pool.donors[1].signal(Signal::STOP)?;
    pool.donors[2].signal(Signal::TERM)?;
    assert!(pool.donors[2].wait()?.success());
    pool.donors[1].signal(Signal::CONT)?;
    wait_until("b knows that c has left", || knows_of_a_departure(&pool, 1))?;
    wait_until("the pool's check passes", || Ok(pool.run("pool --check").is_ok()))?;
    assert_eq!(pool.survey()?.donors.len(), 2);
    assert!(pool.run("doctor")?.contains("it has left the pool"));
    pool.run("detach db")?;
    pool.run("delete db")?;
    pool.run("create other --size 16M --if-missing")?;
    pool.run("delete other")?;

    // Donors pass on the news that `c` has left, so it outlasts a restart of each in turn.
    for (donor, name) in ["a", "b"].into_iter().enumerate() {
        pool.restart_donor(donor, name, "--lend 16M")?;
        wait_until("the donor knows that c has left", || knows_of_a_departure(&pool, donor))?;
    }
    pool.run("pool --check")?;

    // A donor that is stopped without a drain stays in the pool, as down.
    pool.donors[1].signal(Signal::TERM)?;
    assert!(pool.donors[1].wait()?.success());
    assert_eq!(pool.survey()?.donors[1].state, "down");
    pool.restart_donor(2, "c", "--lend 16M")?;
    wait_until("the donor that left is back", || Ok(pool.survey()?.up() == "ac"))
}

fn knows_of_a_departure(pool: &LocalPool, donor: usize) -> Result<bool> {
    let session = block_on(access(pool, &[donor])?.open(pool.donors[donor].line.parse()?))?;
    Ok(!session.donor.forgotten.is_empty())
}

/// The addresses that a process has TCP connections to.
fn tcp_peers(pid: u32) -> Result<BTreeSet<String>> {
    let files = fs::read_dir(format!("/proc/{pid}/fd"))?;
    let files: Vec<_> = files.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok()).collect();
    let table = fs::read_to_string("/proc/net/tcp")?;
    let sockets = table.lines().map(|socket| Vec::from_iter(socket.split_whitespace()));
    let own = sockets.filter(|fields| files.contains(&format!("socket:[{}]", fields[9]).into()));
    Ok(own.map(|fields| fields[2].to_owned()).collect())
}
