//! A donor copes with running out of file descriptors, and warns of sizes that are surely mistakes.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use swapmeet_lab::{MIB, text_of, wait_until};

use crate::{PAGES, pool, served_volume};

#[test]
fn nothing_moves_while_a_donor_has_no_descriptor_to_spare() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 2], "", "")?;
    pool.add_donor("c", "--lend 16M --listen 127.0.0.1:0")?;
    let limit_descriptors = |most: u32| {
        let (pid, limit) = (pool.donors[0].pid().to_string(), format!("--nofile={most}:"));
        text_of(Command::new("prlimit").args(["--pid", &pid, &limit]))
    };
    limit_descriptors(1)?;
    thread::sleep(Duration::from_secs(4));
    limit_descriptors(1024)?;

    wait_until("the donor accepts connections again", || Ok(pool.survey()?.up() == "abc"))?;
    let held = Vec::from_iter(pool.survey()?.donors.iter().map(|it| it.held_bytes / MIB));
    assert_eq!(held, [16, 16, 0]);
    assert!(!pool.donors[0].log()?.contains("wanting"));
    pool.connect("db")?.verify(PAGES, 1)
}

#[test]
fn a_size_that_cannot_be_meant_gets_a_warning_that_says_how_it_was_read() -> Result<()> {
    let mut pool = pool(&[16])?;
    for (name, options, words) in [
        ("b", "--lend 6144", ["--lend was read as 6 KiB", "without a unit"]),
        ("c", "--lend 16M --keep-free 200%", ["--keep-free was read as ", "nothing can be lent"]),
        ("d", "--lend 16M --keep-free 2048", ["--keep-free was read as 2 KiB", "without a unit"]),
    ] {
        pool.add_donor(name, &format!("{options} --listen 127.0.0.1:0"))?;
        let donor = pool.donors.last().unwrap();
        // The log is written by another thread, so wait for a line that follows the warnings.
        donor.wait_for_log("donor a is up")?;
        let log = donor.log()?;
        assert!(words.iter().all(|words| log.contains(words)), "{options}: {log}");
    }
    assert!(!pool.donors[0].log()?.contains("was read as"));
    let output = pool.swapmeet("lend a 6144").output()?;
    assert!(String::from_utf8(output.stderr)?.contains("was read as 6 KiB"));
    Ok(())
}
