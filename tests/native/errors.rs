//! An NBD request that fails gets an error which says why, and its connection stays usable.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool, Nbd};
use swapmeet_lab::{MIB, PATIENCE, Signal};

use crate::{pool, served_volume};

const WRITE_BYTES: u32 = 4 << 20;
const EIO: u8 = 5;
const ENOSPC: u8 = 28;

/// The cache `slow` of 16 MiB, which may not write to the second half of its origin.
fn cache_with_a_full_origin() -> Result<(LocalPool, Daemon)> {
    let pool = pool(&[16])?;
    pool.make_origin("slow", 16 * MIB)?;
    let cache = pool.swapmeet("cache slow --origin slow.origin --nbd slow.nbd");
    let mut limited = pool.tool(&format!("env --ignore-signal=XFSZ prlimit --fsize={}", 8 * MIB));
    limited.arg(cache.get_program()).args(cache.get_args());
    limited.envs(cache.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let daemon = Daemon::start(limited)?;
    Ok((pool, daemon))
}

/// Checks that a long write at `offset` fails with `errno`, and not before its last byte is sent.
fn expect_late_error(export: &mut Nbd, offset: u64, errno: u8) -> Result<()> {
    let most = [Nbd::header(1, offset, WRITE_BYTES), vec![1; WRITE_BYTES as usize - 1]].concat();
    export.0.write_all(&most)?;
    export.0.set_read_timeout(Some(Duration::from_millis(300)))?;
    let early = export.0.read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(early, Err(ErrorKind::WouldBlock), "the reply came before the payload was read");
    export.0.set_read_timeout(Some(PATIENCE))?;
    let error = export.exchange(&[1]).expect_err("the write fails").to_string();
    assert_eq!(error, format!("the export answered with error {errno}"));
    Ok(())
}

#[test]
fn a_long_write_that_times_out_is_answered_after_its_payload() -> Result<()> {
    let (pool, _daemon) = served_volume(&[16; 2], "", "--io-timeout 500ms")?;
    let mut export = pool.connect("db")?;
    pool.donors.iter().try_for_each(|donor| donor.signal(Signal::STOP))?;
    expect_late_error(&mut export, 0, EIO)?;
    export.exchange(&Nbd::header(3, 0, 0))
}

#[test]
fn a_long_write_past_the_end_or_to_a_full_origin_is_answered_after_its_payload() -> Result<()> {
    let (pool, _daemon) = cache_with_a_full_origin()?;
    let mut export = pool.connect("slow")?;
    for (version, offset) in (1..).zip([15 * MIB, 7 * MIB, 8 * MIB]) {
        expect_late_error(&mut export, offset, ENOSPC)?;
        export.write(0..8, version)?;
        export.verify(0..8, version)?;
    }
    Ok(())
}

#[test]
fn libnbd_is_told_that_the_origin_is_full() -> Result<()> {
    let (pool, daemon) = cache_with_a_full_origin()?;
    fs::write(pool.path("image"), vec![1; 12 << 20])?;
    let mut copy = Command::new("nbdcopy");
    copy.args(["--synchronous", &format!("--request-size={WRITE_BYTES}")]);
    let output = copy.arg(pool.path("image")).arg(&daemon.line).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(complaint.contains("command failed: No space left on device"), "{output:?}");
    Ok(())
}

#[test]
fn qemu_is_told_that_the_origin_is_full_and_goes_on() -> Result<()> {
    let (_pool, daemon) = cache_with_a_full_origin()?;
    let steps = ["write 8M 4M", "write -P 7 0 4k", "read -P 7 0 4k"].map(|step| ["-c", step]);
    let mut qemu = Command::new("qemu-io");
    let output = qemu.args(["-f", "raw", &daemon.line]).args(steps.as_flattened()).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.starts_with("write failed: No space left on device"), "{output:?}");
    assert_eq!((text.matches("failed").count(), text.matches("ops;").count()), (1, 2), "{text}");
    Ok(())
}
