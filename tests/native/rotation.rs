//! A pool changes its key while it is in use.

use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;
use swapmeet_lab::local::{Checked, Content, Daemon, LocalPool};
use swapmeet_lab::{Signal, State, wait_until};
use swapmeet_protocol::{DonorInfo, Request};
use swapmeet_tests::{block, programs, released_programs};

use crate::operating::scrape;
use crate::upgrades::session_with;
use crate::{PAGES, pool, refuses, served_volume};

const OPERATING: &str = include_str!("../../docs/operating.md");
const DONORS: [&str; 5] = ["a", "b", "c", "d", "e"];
const VOLUMES: [&str; 3] = ["db", "tmp", "slow"];

fn doctor(pool: &LocalPool) -> Result<String> {
    Ok(String::from_utf8(pool.swapmeet("doctor").output()?.stdout)?)
}

fn wait_for_doctor(pool: &LocalPool, words: &str) -> Result<()> {
    wait_until(&format!("the doctor says {words:?}"), || Ok(doctor(pool)?.contains(words)))
}

/// Runs `start` with a copy of the key file that only the host `name` has.
fn on_host<T>(
    pool: &mut LocalPool,
    name: &str,
    start: impl FnOnce(&mut LocalPool) -> Result<T>,
) -> Result<T> {
    fs::create_dir_all(pool.path(name))?;
    pool.key_file = format!("{name}/key");
    fs::copy(pool.path("key"), pool.path(&pool.key_file))?;
    let started = start(pool);
    pool.key_file = "key".to_owned();
    started
}

/// The two ends of each TCP connection that the process `pid` has.
fn connections(pool: &LocalPool, pid: u32) -> Result<BTreeSet<String>> {
    let all = pool.script("ss -tnpH state established")?;
    let own = all.lines().filter(|line| line.contains(&format!("pid={pid},")));
    Ok(own.map(|line| Vec::from_iter(line.split_whitespace().skip(2).take(2)).join(" ")).collect())
}

#[test]
fn a_loaded_pool_goes_through_the_manuals_rotation_with_no_error_and_never_a_copy_short()
-> Result<()> {
    let mut pool = pool(&[])?;
    for name in DONORS {
        on_host(&mut pool, name, |pool| pool.add_donor(name, "--lend 64M --listen 127.0.0.1:0"))?;
        pool.join = pool.donors[0].line.clone();
    }
    pool.wait_for_donors()?;
    pool.run("create db --size 16M --copies 3")?;
    pool.make_origin("slow", 16 << 20)?;
    let daemons = [
        on_host(&mut pool, "db", |pool| pool.attach("db", ""))?,
        on_host(&mut pool, "tmp", |pool| pool.scratch("tmp", "--size 16M"))?,
        on_host(&mut pool, "slow", |pool| pool.cache("slow", ""))?,
    ];
    let [mut db, mut tmp, mut slow] =
        VOLUMES.map(|it| Checked::connect(pool.path(format!("{it}.nbd"))).unwrap());
    [&mut db, &mut tmp, &mut slow].into_iter().try_for_each(|it| it.write(PAGES, Content::Heap))?;
    let are_healthy = || {
        VOLUMES
            .iter()
            .try_fold(true, |all, it| anyhow::Ok(all && pool.status(it)?.state == State::Healthy))
    };
    wait_until("every volume is healthy", are_healthy)?;
    wait_for_doctor(&pool, "--add is safe")?;
    fs::copy(pool.path("key"), pool.path("old-key"))?;
    let all_connections = || {
        let each = VOLUMES.iter().map(|it| connections(&pool, pool.status(it)?.worker_pid));
        each.collect::<Result<Vec<_>>>().map(|it| BTreeSet::from_iter(it.into_iter().flatten()))
    };
    let before = all_connections()?;

    // Each host gets the file in its own time, and its volumes are looked at in between.
    let hosts = "a db b c tmp d slow e";
    let functions = r#"sudo() { "$@"; }
        scp() {
            cp "$2" "${3#root@}"; sleep 0.4
            states=$(swapmeet status --json); [[ $states != *degraded* && $states != *waiting* ]]
        }"#;
    let recipe = block(OPERATING, "--promote")?.replace(":/etc/swapmeet/key", "/key");
    let recipe = recipe.replace("/etc/swapmeet/key", "key").replace("node1 node2 node3", hosts);
    let rotate = || {
        pool.script(&format!("{functions}\n{recipe}"))?;
        wait_until("every donor has closed the old key's connections", || {
            assert!(are_healthy()?);
            Ok(pool.donors.iter().all(|it| it.log().is_ok_and(|log| log.contains("retired key"))))
        })
    };
    db.under_load(|| tmp.under_load(|| slow.under_load(rotate)))?;

    assert!(before.len() > 10 && before.is_disjoint(&all_connections()?), "{before:?}");
    for log in daemons.iter().chain(&pool.donors).map(Daemon::log) {
        let log = log?;
        assert!(
            !["lost its connection", "degraded", "is down"].iter().any(|it| log.contains(it)),
            "{log}"
        );
    }
    assert_eq!(pool.status("db")?.repaired_bytes, 0);
    let survey = pool.survey()?;
    let keys =
        survey.donors.iter().map(|it| &it.keys).chain(survey.volumes.iter().map(|it| &it.keys));
    assert!(matches!(Vec::from_iter(BTreeSet::from_iter(keys))[..], [only] if only.len() == 1));
    for donor in &pool.donors {
        refuses(
            &pool,
            &format!("pool --key-file old-key --join {}", donor.line),
            &["different key"],
        );
    }
    Ok(())
}

#[test]
fn the_doctor_names_who_is_behind_and_a_borrower_that_stays_behind_is_cut_off() -> Result<()> {
    let mut pool = pool(&[32; 2])?;
    pool.run("create db --size 16M")?;
    let _daemon = on_host(&mut pool, "db", |pool| pool.attach("db", "--io-timeout 1s"))?;
    pool.connect("db")?.write(PAGES, 1)?;
    let runtime = swapmeet_host::harden::runtime()?;
    let mut old_session = runtime.block_on(session_with(&pool, 0))?;
    let mut describe = || runtime.block_on(old_session.ask::<DonorInfo>(Request::Describe));
    for (step, words) in [("add", "these do not accept key"), ("promote", "these do not use key")] {
        pool.run(&format!("keygen key --{step}"))?;
        wait_until("only the borrower is behind", || {
            let findings = doctor(&pool)?;
            Ok(findings.contains(words) && findings.contains("yet: the borrower of db on"))
        })?;
        pool.connect("db")?.verify(PAGES, 1)?;
    }
    describe()?;
    pool.run("keygen key --retire")?;
    wait_until("the old key's session is closed", || Ok(describe().is_err()))?;
    wait_until("the old key reads nothing", || Ok(pool.connect("db")?.verify(0..1, 1).is_err()))?;
    fs::copy(pool.path("key"), pool.path("db/key"))?;
    wait_until("the new key reads all", || Ok(pool.connect("db")?.verify(PAGES, 1).is_ok()))
}

#[test]
fn a_broken_key_file_is_reported_and_the_keys_in_memory_serve_new_workers_and_tenders() -> Result<()>
{
    let mut pool = pool(&[64; 2])?;
    pool.add_donor("c", "--lend 32M --listen 127.0.0.1:0 --metrics 127.0.0.1:0")?;
    pool.wait_for_donors()?;
    pool.run("create db --size 16M")?;
    wait_until("db has a witness", || Ok(!pool.survey()?.volumes[0].witnesses.is_empty()))?;
    let scratch = pool.scratch("tmp", "--size 16M --layout mirrored --copies 1")?;
    fs::copy(pool.path("key"), pool.path("spare-key"))?;
    pool.key_file = "spare-key".to_owned();
    fs::write(pool.path("key"), "swapmeet-key-v1:0f")?;
    wait_until("the borrower says so", || Ok(pool.status("tmp")?.is_key_file_broken))?;
    wait_for_doctor(&pool, "donor c: it cannot read its key file")?;
    assert!(scrape(&pool.donors[2])?.contains("memserver_key_file_broken{donor=\"c\"} 1"));
    assert_eq!(scratch.log()?.matches("the keys in memory stay in use").count(), 1);
    scratch.kill_worker()?;
    wait_until("a new worker serves", || Ok(pool.connect("tmp").is_ok()))?;
    pool.connect("tmp")?.write(PAGES, 1)?;
    pool.run("detach tmp")?;

    pool.donors[1].kill();
    wait_until("a tender has repaired db", || {
        let survey = pool.survey()?;
        Ok(survey.volumes[0].state == State::Healthy && survey.volumes[0].donors == ["a", "c"])
    })?;
    fs::copy(pool.path("spare-key"), pool.path("key"))?;
    wait_until("the donor is content", || Ok(!doctor(&pool)?.contains("cannot read its key")))?;
    for log in pool.donors.iter().map(Daemon::log) {
        assert!(!log?.contains("error:"));
    }
    Ok(())
}

#[test]
fn a_worker_without_a_parent_follows_steps_that_nobody_has_waited_between() -> Result<()> {
    let (pool, daemon) = served_volume(&[16; 2], "", "")?;
    daemon.signal(Signal::KILL)?;
    let mut client = Checked::connect(pool.path("db.nbd"))?;
    client.write(PAGES, Content::Random)?;
    client.under_load(|| {
        pool.script("for step in add promote retire; do swapmeet keygen key --$step; done")?;
        pool.donors[1].wait_for_log("retired key")
    })?;
    drop(client);
    let status = pool.status("db")?;
    pool.run("detach db")?;
    assert_eq!((status.state, status.repaired_bytes), (State::Healthy, 0));
    Ok(())
}

#[test]
fn the_doctor_forbids_a_rotation_while_the_first_release_runs() -> Result<()> {
    let mut pool = LocalPool::start(released_programs(), &[16])?;
    pool.programs = programs().into();
    let findings = doctor(&pool)?;
    assert!(
        findings.contains("--add must wait") && findings.contains("cannot change keys: donor a"),
        "{findings}"
    );
    Ok(())
}
