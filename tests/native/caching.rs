//! A cache always returns what its origin holds, whatever happens to its donors or to its daemon.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool, Refused};
use swapmeet_lab::stamp::stamped;
use swapmeet_lab::{MIB, PAGE, Signal, State, text_of, wait_until};

use crate::{PAGES, pool, refuses};

/// Starts a pool and the cache `slow`, and waits until every page of the origin is cached. The
/// pages have version 1.
fn warm_cache() -> Result<(LocalPool, File, Daemon)> {
    let pool = pool(&[16; 2])?;
    let origin = pool.make_origin("slow", 16 * MIB)?;
    write_to_origin(&origin, 1)?;
    let daemon = pool.cache("slow", "")?;
    wait_until_all_hit(&pool, 1)?;
    Ok((pool, origin, daemon))
}

fn write_to_origin(origin: &File, version: u64) -> Result<()> {
    let mut bytes = vec![0; PAGES.count() * PAGE];
    stamped(&mut bytes, PAGES, version).for_each(|(stamp, page)| stamp.write(page));
    Ok(origin.write_all_at(&bytes, 0)?)
}

fn wait_until_all_hit(pool: &LocalPool, version: u64) -> Result<()> {
    wait_until("every read of a pass is a hit", || {
        let before = pool.status("slow")?;
        pool.connect("slow")?.verify(PAGES, version)?;
        let after = pool.status("slow")?;
        assert_eq!(after.hits + after.misses, before.hits + before.misses + PAGES.end);
        Ok(after.misses == before.misses)
    })
}

#[test]
fn writes_reach_the_origin_before_they_are_acknowledged_and_are_then_read_from_donors() -> Result<()>
{
    let (pool, _, mut daemon) = warm_cache()?;
    pool.connect("slow")?.write(PAGES, 2)?;
    let mut stored = fs::read(pool.path("slow.origin"))?;
    stamped(&mut stored, PAGES, 2).try_for_each(|(stamp, page)| stamp.verify(page))?;
    wait_until_all_hit(&pool, 2)?;

    let status = pool.status("slow")?;
    assert_eq!((&*status.kind, status.state, status.copies), ("cache", State::Healthy, 1));
    assert_eq!((status.checksum_errors, status.queue_allocations), (0, 0));
    assert!(status.held_bytes == 16 * MIB && status.bid.is_some(), "{status:?}");
    assert_eq!(pool.survey()?.volumes[0].kind, "cache");
    pool.run("detach slow")?;
    assert!(daemon.wait()?.success());
    wait_until("the cache's slabs are free", || Ok(pool.survey()?.held_bytes() == 0))
}

#[test]
fn an_origin_of_any_size_keeps_it_and_takes_any_request() -> Result<()> {
    let (pool, size) = (pool(&[4; 2])?, 24 * MIB + 1536);
    pool.make_origin("odd", size)?;
    let daemon = pool.cache("odd", "")?;
    let uri = &daemon.line;
    assert_eq!(text_of(Command::new("nbdinfo").args(["--size", uri]))?.trim(), size.to_string());
    let mut fio = Command::new("fio");
    fio.args(["--name=x", "--ioengine=nbd", "--rw=randwrite", "--bsrange=512-96k", "--iodepth=16"]);
    text_of(fio.args(["--verify=crc32c", "--verify_state_save=0", &format!("--uri={uri}")]))?;
    let last = format!("write -f -P 7 {} 700", size - 700);
    let steps = ["write -P 5 100 9000", "write -z 4000 1M", &last, "flush", "read -P 0 4000 1M"];
    let steps = steps.into_iter().flat_map(|step| ["-c", step]);
    text_of(Command::new("qemu-io").args(["-f", "raw", uri]).args(steps))?;
    let mut compare = Command::new("qemu-img");
    text_of(compare.args(["compare", "-f", "raw", "-F", "raw", uri]).arg(pool.path("odd.origin")))?;
    assert_eq!(fs::metadata(pool.path("odd.origin"))?.len(), size);
    Ok(())
}

#[test]
fn a_restart_never_serves_what_the_origin_had_before() -> Result<()> {
    let (pool, origin, mut daemon) = warm_cache()?;
    daemon.kill();
    write_to_origin(&origin, 2)?;
    let daemon = pool.cache("slow", "")?;
    wait_until_all_hit(&pool, 2)?;

    daemon.signal_worker(Signal::STOP)?;
    write_to_origin(&origin, 3)?;
    daemon.kill_worker()?;
    wait_until("a new worker serves", || Ok(pool.status("slow").is_ok()))?;
    wait_until_all_hit(&pool, 3)
}

#[test]
fn a_cache_serves_with_every_donor_frozen_or_dead_and_uses_the_next_that_comes() -> Result<()> {
    let (mut pool, _, _daemon) = warm_cache()?;
    let mut export = pool.connect("slow")?;
    for (version, signal) in (1..).zip([Signal::STOP, Signal::CONT, Signal::KILL]) {
        pool.donors.iter().try_for_each(|donor| donor.signal(signal))?;
        export.verify(PAGES, version)?;
        export.write(PAGES, version + 1)?;
    }
    export.verify(PAGES, 4)?;
    assert_eq!(pool.status("slow")?.state, State::Healthy);
    pool.donors.clear();
    pool.add_donor("c", &format!("--lend 16M --listen {}", pool.join))?;
    wait_until_all_hit(&pool, 4)?;
    assert_eq!(pool.status("slow")?.queue_allocations, 0);
    Ok(())
}

#[test]
fn a_cache_needs_no_pool_but_an_origin_that_nobody_else_has() -> Result<()> {
    let pool = pool(&[])?;
    write_to_origin(&pool.make_origin("slow", 16 * MIB)?, 1)?;
    let _daemon = pool.cache("slow", "")?;
    pool.connect("slow")?.verify(PAGES, 1)?;
    pool.make_origin("empty", 0)?;
    for (origin, words) in
        [("slow.origin", "in use"), ("none", "No such file"), ("empty.origin", "not empty")]
    {
        refuses(&pool, &format!("cache other --origin {origin} --nbd other.nbd"), &[words]);
    }
    Ok(())
}

#[test]
fn qemu_cannot_write_to_an_origin_and_its_writing_keeps_a_cache_from_starting() -> Result<()> {
    let pool = pool(&[])?;
    write_to_origin(&pool.make_origin("slow", 16 * MIB)?, 1)?;
    for options in ["", "--read-only"] {
        let mut daemon = pool.cache("slow", options)?;
        let refusal = pool.script("qemu-io -f raw slow.origin -c 'write 0 4k'").unwrap_err();
        assert!(format!("{refusal:#}").contains("lock"), "{refusal:#}");
        pool.connect("slow")?.verify(PAGES, 1)?;
        pool.run("detach slow")?;
        daemon.wait()?;
    }
    // Even a QEMU that only reads a qcow2 file counts on its staying as it is.
    pool.script("qemu-img create -f qcow2 base 1M")?;
    for (opened, origin) in [
        ("-f raw slow.origin", "slow.origin"),
        ("-f raw slow.origin", "slow.origin --read-only"),
        ("-r base", "base"),
    ] {
        let mut qemu = pool.tool(&format!("stdbuf -oL qemu-io {opened} -c length -c"));
        qemu.arg("sleep 100000");
        let _qemu = Daemon::start(qemu)?;
        refuses(&pool, &format!("cache slow --nbd slow.nbd --origin {origin}"), &["in use"]);
    }
    Ok(())
}

#[test]
fn a_read_only_origin_is_shared_with_other_readers_and_refuses_writes() -> Result<()> {
    let pool = pool(&[16; 2])?;
    let origin = pool.make_origin("slow", 16 * MIB)?;
    write_to_origin(&origin, 1)?;
    origin.set_permissions(Permissions::from_mode(0o444))?;
    refuses(&pool, "cache slow --origin slow.origin --nbd slow.nbd", &["--read-only"]);
    let mut daemon = pool.cache("slow", "--read-only")?;
    wait_until_all_hit(&pool, 1)?;
    let _other = Daemon::start(
        pool.swapmeet("cache other --origin slow.origin --nbd other.nbd --read-only"),
    )?;
    let uri = &daemon.line;
    pool.script(&format!(
        "nbdinfo --is read-only '{uri}'; qemu-img compare -f raw -F raw '{uri}' slow.origin"
    ))?;

    let mut export = pool.connect("slow")?;
    for change in [export.write(0..1, 2), export.discard(0..1)] {
        assert_eq!(change.unwrap_err().downcast_ref(), Some(&Refused(1)));
    }
    export.verify(PAGES, 1)?;
    drop(export);
    pool.run("detach slow")?;
    assert!(daemon.wait()?.success() && !daemon.log()?.contains("flushed"));
    Ok(())
}
