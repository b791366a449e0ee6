//! `swapmeet pool` and the donors' metrics show the whole pool, or say that they do not.

use anyhow::Result;
use swapmeet_lab::local::LocalPool;
use swapmeet_lab::{MIB, PoolStatus, Signal, State, Totals, wait_until};
use swapmeet_protocol::RELEASE;
use swapmeet_tests::{programs, released_programs};

use crate::operating::scrape;
use crate::{PAGES, detached_volume, pool};

/// Surveys the pool until the answer is whole. Every answer must list all `volumes`, or be partial.
fn whole_survey(pool: &LocalPool, volumes: usize) -> Result<PoolStatus> {
    let mut survey = pool.survey()?;
    wait_until("the answer is whole", || {
        survey = pool.survey()?;
        assert!(survey.volumes.len() == volumes || survey.partial.is_some(), "{survey:?}");
        Ok(survey.partial.is_none())
    })?;
    Ok(survey)
}

#[test]
fn sixty_donors_add_up_and_a_volume_is_never_left_out_unsaid() -> Result<()> {
    let pool = pool(&[26; 60])?;
    pool.wait_for_donors()?;
    pool.script(
        "head -c 3M /dev/urandom >image; for n in {1..6}; do swapmeet import v$n image; done",
    )?;
    let survey = whole_survey(&pool, 6)?;
    // Six volumes of 16 MiB in two copies fit on eight donors, and not on seven.
    let [lend_bytes, held_bytes, free_bytes, stored_bytes] =
        [1560, 192, 1368, 18].map(|it| it * MIB);
    assert_eq!(
        survey.totals,
        Totals { lend_bytes, held_bytes, free_bytes, stored_bytes, can_lose: 52 }
    );

    let hidden = survey.volumes.iter().find(|it| !it.donors.contains(&"a".to_owned())).unwrap();
    let holders = survey
        .donors
        .iter()
        .filter(|it| hidden.donors.contains(&it.name) || hidden.witnesses.contains(&it.name));
    let addresses = Vec::from_iter(holders.filter(|it| it.name != "a").map(|it| &it.address));
    let holders = Vec::from_iter(pool.donors.iter().filter(|it| addresses.contains(&&it.line)));
    holders.iter().try_for_each(|it| it.signal(Signal::STOP))?;
    assert!(pool.survey()?.partial.is_some_and(|it| it.contains(addresses[0].as_str())));
    assert!(pool.run("pool")?.contains("This answer is partial"));
    holders.iter().try_for_each(|it| it.signal(Signal::CONT))?;
    whole_survey(&pool, 6).map(drop)
}

#[test]
fn the_pool_repairs_just_as_many_deaths_as_it_says_that_it_can() -> Result<()> {
    let mut pool = pool(&[8, 10, 12, 14, 24, 30])?;
    pool.wait_for_donors()?;
    pool.run("create db --size 16M")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(PAGES, 1)?;
    for (donor, name, can_lose) in [(5, "f", 2), (4, "e", 1), (3, "d", 0)] {
        wait_until("the pool is whole", || Ok(pool.run("pool --check").is_ok()))?;
        wait_until(&format!("it can lose {can_lose}"), || {
            Ok(pool.survey()?.totals.can_lose == can_lose)
        })?;
        pool.donors[donor].kill();
        pool.run(&format!("forget {name} --yes"))?;
    }
    wait_until("repair lacks room", || {
        Ok(pool.status("db")?.reason.is_some_and(|it| it.contains("lacks 2 MiB for repair")))
    })?;
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn the_pool_shows_each_release_and_what_each_volume_stores() -> Result<()> {
    let mut pool = pool(&[64; 2])?;
    let _scratch = pool.scratch("tmp", "--size 16M")?;
    pool.connect("tmp")?.write(0..256, 1)?;
    pool.programs = released_programs().into();
    pool.run("create db --size 16M")?;
    let _released = pool.attach("db", "")?;
    pool.add_donor("c", "--lend 2M --listen 127.0.0.1:0")?;
    pool.programs = programs().into();
    pool.wait_for_donors()?;
    wait_until("the borrowers have reported", || {
        let survey = pool.survey()?;
        Ok(survey.totals.stored_bytes == MIB
            && survey.volumes.iter().all(|it| it.version.is_some()))
    })?;
    let survey = pool.survey()?;
    assert_eq!(
        Vec::from_iter(survey.donors.iter().filter_map(|it| it.version.as_deref())),
        [RELEASE, RELEASE, "0.1.0"]
    );
    assert!(survey.donors.iter().all(|it| it.keys.len() == 1 && it.keys == survey.donors[0].keys));
    let volume = |kind| {
        let it = survey.volumes.iter().find(|it| it.kind == kind).unwrap();
        (it.version.as_deref().unwrap(), it.layout.as_deref().unwrap(), it.stored_bytes)
    };
    assert_eq!(volume("named"), ("0.1.0", "mirrored", None));
    assert_eq!(volume("scratch"), (RELEASE, "packed", Some(MIB)));
    assert_eq!(
        survey.volumes.iter().filter_map(|it| it.held_bytes).sum::<u64>(),
        survey.totals.held_bytes
    );
    assert!(pool.run("top --count 1 --interval 10ms")?.contains("It stores 1"));
    Ok(())
}

#[test]
fn a_donors_metrics_show_a_detached_volume_that_is_degraded() -> Result<()> {
    let mut pool = detached_volume(&[16; 2])?;
    pool.add_donor("c", "--lend 16M --listen 127.0.0.1:0 --metrics 127.0.0.1:0")?;
    pool.run("drain a")?;
    let has = |pool: &LocalPool, start: &str, end: &str| {
        anyhow::Ok(
            scrape(&pool.donors[2])?.lines().any(|it| it.starts_with(start) && it.ends_with(end)),
        )
    };
    let state = "memserver_volume_state{donor=\"c\",volume=\"db\"";
    assert!(has(&pool, state, "\"healthy\"} 1")? && has(&pool, "memserver_volume_served", "} 0")?);
    assert!(has(&pool, "memserver_volume_stored_bytes", "} 16777216")?);
    pool.donors[1].kill();
    wait_until("the volume is degraded", || has(&pool, state, "\"degraded\"} 1"))?;
    assert_eq!(pool.survey()?.volumes[0].state, State::Degraded);
    Ok(())
}
