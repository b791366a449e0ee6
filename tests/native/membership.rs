//! Donors find each other, and borrowers find them through any one.

use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;
use swapmeet_lab::local::Daemon;
use swapmeet_lab::{MIB, Signal, wait_until};

use crate::{PAGES, pool, refuses};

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
    wait_for_log(&pool.donors[3], "donor a is down")
}

#[test]
fn a_donor_that_comes_back_with_no_join_of_its_own_is_found() -> Result<()> {
    let mut pool = pool(&[64; 3])?;
    pool.donors[2].signal(Signal::TERM)?;
    assert!(pool.donors[2].wait()?.success());
    wait_for_log(&pool.donors[0], "donor c is down")?;
    pool.join.clear();
    pool.add_donor("c", &format!("--lend 64M --listen {}", pool.donors[2].line))?;
    pool.join = pool.donors[3].line.clone();
    wait_until("it knows the others", || Ok(pool.survey()?.up() == "abc"))
}

#[test]
fn a_frozen_donor_is_passed_over_and_is_back_when_it_thaws() -> Result<()> {
    let pool = pool(&[64; 3])?;
    pool.donors[2].signal(Signal::STOP)?;
    pool.run("create db --size 16M")?;
    assert_eq!(pool.survey()?.up(), "ab");
    wait_for_log(&pool.donors[0], "donor c is down")?;
    pool.donors[2].signal(Signal::CONT)?;
    wait_until("it is back", || Ok(pool.survey()?.up() == "abc"))
}

#[test]
fn another_pools_key_gets_neither_a_place_nor_an_answer() -> Result<()> {
    let mut pool = pool(&[64])?;
    pool.run("keygen other-key")?;
    pool.add_donor("stranger", &format!("{LEND} --key-file other-key"))?;
    wait_for_log(&pool.donors[1], "different key")?;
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

fn wait_for_log(daemon: &Daemon, words: &str) -> Result<()> {
    wait_until(&format!("a donor logs {words:?}"), || Ok(daemon.log()?.contains(words)))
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
