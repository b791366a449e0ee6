//! A packed volume follows the pool: donors that are drained, stop, are forgotten, lend less or
//! join. Its memory returns to the pool when its lease runs out.

use anyhow::Result;
use swapmeet_lab::local::Content::Random;
use swapmeet_lab::{MIB, PAGE, Signal, State, wait_until};

use crate::packed::{SPARE, Scratch, survey};
use crate::{PAGES, refuses};

#[test]
fn a_drain_counts_parity_and_moves_two_donors_at_once_under_load() -> Result<()> {
    let mut tmp = Scratch::full(&[6; 5], "")?;
    let Scratch { pool, pages, .. } = &mut tmp;
    wait_until("a donor could stop", || Ok(pool.run("drain a --check").is_ok()))?;
    refuses(pool, "drain a b --check", &["would lose", "tmp"]);
    refuses(pool, "drain a", &["lends 6 MiB for each", "until 2 of the others"]);
    assert_eq!(survey(pool)?.up(), "abcde", "a refused drain changes nothing");

    ["c", "d", "e"].iter().try_for_each(|it| pool.run(&format!("lend {it} 32M")).map(drop))?;
    pages.under_load(|| pool.run("drain a b").map(drop))?;
    assert!(survey(pool)?.donors[..2].iter().all(|it| it.held_bytes == 0));
    // The narrower stripes still have their parity.
    tmp.wait_for(State::Healthy)?;
    tmp.pool.donors[..3].iter_mut().for_each(|it| it.kill());
    tmp.finish()
}

#[test]
fn in_a_full_pool_one_new_donor_takes_the_place_of_each_that_is_drained() -> Result<()> {
    // The room on `e` and a new donor's would do for a narrow group, and leave too little to drain.
    let mut tmp = Scratch::empty(&[6, 6, 6, 6, 8], "--size 20M")?;
    tmp.pages.write(0..20 * MIB / PAGE as u64, Random)?;
    refuses(&tmp.pool, "drain a", &["Add a donor that lends 6 MiB"]);
    for (old, new) in [("a", &["f"][..]), ("b c", &["g", "h"])] {
        for name in new {
            tmp.pool.add_donor(name, "--lend 6M --listen 127.0.0.1:0")?;
            wait_until("the pool has the donor", || Ok(survey(&tmp.pool)?.up().contains(name)))?;
        }
        tmp.pages.under_load(|| tmp.pool.run(&format!("drain {old}")).map(drop))?;
        tmp.pages.through_crash(|| tmp.daemon.kill_worker())?;
        tmp.wait_for(State::Healthy)?;
    }
    assert!(survey(&tmp.pool)?.donors[..3].iter().all(|it| it.held_bytes == 0));
    assert_eq!(tmp.status()?.held_bytes, 30 * MIB);
    assert!(!tmp.pool.run("status")?.contains("no room"));
    tmp.expect_no_leak()?;
    // The new slabs must hold their strips, since the volume cannot do without them now.
    tmp.pool.donors[..4].iter_mut().for_each(|it| it.kill());
    tmp.finish()
}

#[test]
fn a_volume_without_parity_is_drained_too() -> Result<()> {
    let mut tmp = Scratch::full(&[32; 2], "--copies 1")?;
    assert_eq!(tmp.status()?.stripe.as_deref(), Some("1+0"));
    refuses(&tmp.pool, "drain a --check", &["would lose", "tmp"]);
    tmp.pages.under_load(|| {
        tmp.pool.donors[0].signal(Signal::TERM)?;
        tmp.pool.donors[0].wait().map(|it| assert!(it.success()))
    })?;
    tmp.finish()
}

#[test]
fn of_donors_that_stop_with_nowhere_to_move_as_many_stay_as_a_stripe_needs() -> Result<()> {
    let mut tmp = Scratch::full(&[10; 3], "")?;
    let Scratch { pool, pages, daemon, .. } = &mut tmp;
    pool.donors.iter().try_for_each(|donor| donor.signal(Signal::TERM))?;
    wait_until("one donor has exited", || Ok(pool.donors.iter_mut().any(|it| !it.is_running())))?;
    daemon.wait_for_log("wants its memory back")?;
    pages.scatter(1024, Random)?;
    pages.verify()?;
    pool.donors.retain_mut(|donor| donor.is_running());
    assert_eq!(pool.donors.len(), 2);
    pool.donors[0].wait_for_log("could lose pages of")?;

    pages.under_load(|| {
        ["d", "e"].into_iter().try_for_each(|name| pool.add_donor(name, SPARE))?;
        pool.donors[..2].iter_mut().try_for_each(|it| it.wait().map(|it| assert!(it.success())))
    })?;
    tmp.wait_for(State::Healthy)?;
    tmp.finish()
}

#[test]
fn forget_counts_parity_and_ends_the_wait_for_donors() -> Result<()> {
    let mut tmp = Scratch::full(&[6; 5], "")?;
    wait_until("the pool's check passes", || Ok(tmp.pool.run("pool --check").is_ok()))?;
    let volume = survey(&tmp.pool)?.volumes.remove(0);
    assert_eq!((&*volume.kind, volume.copies, volume.donors.len()), ("scratch", 2, 5));

    // From here on the commands know only what the donors do, as on another host.
    let survey_from_elsewhere = |tmp: &mut Scratch, state| {
        tmp.pool.run_dir = "elsewhere";
        wait_until(&format!("the pool shows the volume as {state:?}"), || {
            Ok(tmp.pool.survey()?.volumes.iter().any(|it| it.state == state))
        })?;
        refuses(&tmp.pool, "pool --check", &[&format!("tmp is {state:?}").to_lowercase()]);
        tmp.pool.run_dir = "run";
        tmp.wait_for(state)
    };
    tmp.pool.donors[4].kill();
    survey_from_elsewhere(&mut tmp, State::Degraded)?;
    let verdict = tmp.pool.run("forget e --yes")?;
    assert!(verdict.contains("tmp loses nothing") && !verdict.contains("served here"), "{verdict}");
    tmp.pages.verify()?;

    tmp.pool.donors[3].kill();
    survey_from_elsewhere(&mut tmp, State::Waiting)?;
    assert!(!tmp.pool.run("forget d --yes")?.contains("loses nothing"));
    survey_from_elsewhere(&mut tmp, State::Failed)?;
    assert!((512..3584).contains(&tmp.pages.unreadable()?.len()));

    ["a", "b", "c"].iter().try_for_each(|it| tmp.pool.run(&format!("lend {it} 16M")).map(drop))?;
    wait_until("the volume's size is backed again", || Ok(tmp.status()?.held_bytes >= 30 * MIB))?;
    tmp.pages.write(PAGES, Random)?;
    wait_until("the pool's check passes", || Ok(tmp.pool.run("pool --check").is_ok()))?;

    tmp.finish()
}

#[test]
fn a_lower_limit_moves_the_excess_once_there_is_room_for_it() -> Result<()> {
    let mut tmp = Scratch::full(&[10; 3], "")?;
    let Scratch { pool, pages, daemon, .. } = &mut tmp;
    pool.run("lend a 6M")?;
    daemon.wait_for_log("donor a wants its memory back")?;
    assert_eq!(survey(pool)?.donors[0].held_bytes, 10 * MIB);
    pages.under_load(|| {
        ["d", "e"].into_iter().try_for_each(|name| pool.add_donor(name, SPARE))?;
        wait_until("the excess has moved", || Ok(survey(pool)?.donors[0].held_bytes <= 6 * MIB))
    })?;
    tmp.wait_for(State::Healthy)?;
    tmp.finish()
}

#[test]
fn stripes_widen_and_cost_less_when_donors_join() -> Result<()> {
    let mut tmp = Scratch::full(&[64; 2], "")?;
    let before = tmp.status()?;
    assert_eq!((before.stripe.as_deref(), before.held_bytes), (Some("1+1"), 40 * MIB));
    let Scratch { pool, pages, .. } = &mut tmp;
    pages.under_load(|| {
        ["c", "d", "e"].into_iter().try_for_each(|name| pool.add_donor(name, SPARE))?;
        wait_until("every group is on all five donors", || {
            let donors = survey(pool)?.donors;
            Ok(donors.len() == 5 && donors.iter().all(|it| it.held_bytes == 6 * MIB))
        })
    })?;
    assert_eq!(tmp.status()?.stripe.as_deref(), Some("4+1"));
    tmp.wait_for(State::Healthy)?;
    tmp.pool.donors[0].kill();
    tmp.finish()
}

#[test]
fn a_volume_whose_lease_has_run_out_gives_way_and_never_returns_a_wrong_page() -> Result<()> {
    let mut tmp = Scratch::full(&[16; 3], "--lease 5s")?;
    let create = "create db --size 16M --copies 3";
    tmp.daemon.signal_worker(Signal::STOP)?;
    wait_until("the volume's memory is lent again", || Ok(tmp.pool.run(create).is_ok()))?;
    let _daemon = tmp.pool.attach("db", "")?;
    tmp.pool.connect("db")?.write(PAGES, 1)?;

    tmp.daemon.signal_worker(Signal::CONT)?;
    assert!(tmp.pages.unreadable()?.len() > 3072);
    tmp.wait_for(State::Failed)?;
    tmp.pool.connect("db")?.verify(PAGES, 1)?;

    tmp.pool.run("detach db")?;
    tmp.pool.run("delete db")?;
    wait_until("the volume's size is backed again", || Ok(tmp.status()?.held_bytes >= 30 * MIB))?;

    tmp.pages.write(PAGES, Random)?;
    tmp.wait_for(State::Healthy)?;
    tmp.finish()
}
