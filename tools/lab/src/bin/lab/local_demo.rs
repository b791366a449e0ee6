//! The demonstration without guests: a named volume on loopback, served by NBD.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::Result;
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{MIB, PAGE};

const LEND_MIB: u64 = 128;
const VOLUME_MIB: u64 = 128;
const PAGES: u64 = VOLUME_MIB * MIB / PAGE as u64;

pub(crate) fn run(programs: &Path) -> Result<()> {
    println!("Starting three donors on loopback. Each is told only of the first.");
    println!("\n$ memserver --lend {LEND_MIB}M --listen 127.0.0.1:0 --join ...");
    let mut pool = LocalPool::start(programs, &[LEND_MIB; 3])?;
    pool.donors.iter().for_each(|donor| println!("{}", donor.line));
    show(&pool, &format!("create demo --size {VOLUME_MIB}M"))?;
    let first_writer = attach(&pool)?;
    pool.connect("demo")?.write(0..PAGES, 1)?;
    println!("\nWrote {VOLUME_MIB} MiB through the export.");
    show(&pool, "detach demo")?;
    drop(first_writer);
    show(&pool, "pool")?;

    let export = attach(&pool)?;
    println!("\n--- killed donor c ---");
    pool.donors[2].kill();
    pool.connect("demo")?.verify(0..PAGES, 1)?;
    println!("\nAll {PAGES} pages are right, after a detach and the death of a donor.");
    println!("Waiting for its copies to be rebuilt.");
    pool.wait_for_repair("demo", &["c"])?;
    show(&pool, "status")?;

    if io::stdin().is_terminal() {
        println!("\nThe export is yours to try, as in: qemu-img info '{}'", export.line);
        println!("Press Enter to end it.");
        io::stdin().read_line(&mut String::new())?;
    }
    Ok(())
}

fn attach(pool: &LocalPool) -> Result<Daemon> {
    let export = pool.attach("demo", "")?;
    println!("\n$ swapmeet attach demo --nbd demo.nbd\n{}", export.line);
    Ok(export)
}

fn show(pool: &LocalPool, words: &str) -> Result<()> {
    print!("\n$ swapmeet {words}\n{}", pool.run(words)?);
    Ok(())
}
