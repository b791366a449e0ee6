//! The demonstration without guests: a packed scratch volume on loopback, served by NBD.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result};
use swapmeet_lab::local::LocalPool;
use swapmeet_lab::stamp::{HEAP_LIKE, PAGES_PER_RANDOM_PAGE};
use swapmeet_lab::{MIB, PAGE, wait_until};

use crate::demo;

const DONORS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
const LEND_MIB: u64 = 96;
const DATA_MIB: u64 = 256;
const PAGES: u64 = DATA_MIB * MIB / PAGE as u64;
const VERSION: u64 = HEAP_LIKE + 1;

pub(crate) fn run(programs: &Path) -> Result<()> {
    println!("Starting {} donors on loopback. Each is told only of the first.", DONORS.len());
    println!("\n$ memserver --lend {LEND_MIB}M --listen 127.0.0.1:0 --join ...");
    let mut pool = LocalPool::start(programs, &[LEND_MIB; DONORS.len()])?;
    pool.donors.iter().for_each(|donor| println!("{}", donor.line));
    pool.wait_for_donors()?;
    let options = "--size 16M --max 1G";
    let export = pool.scratch("demo", options)?;
    println!("\n$ swapmeet scratch demo {options} --nbd demo.nbd\n{}", export.line);

    println!(
        "\nWriting {DATA_MIB} MiB. The pages are like a heap's, and one in {PAGES_PER_RANDOM_PAGE} \
         does not compress."
    );
    pool.connect("demo")?.write(0..PAGES, VERSION)?;
    wait_until("the volume has its headroom", || Ok(pool.status("demo")?.bid.is_none()))?;
    let status = pool.status("demo")?;
    println!("{}.", demo::cost(&status));
    show(&pool, "status")?;

    // Spare the first donor, through which commands join the pool.
    let holds_pages = |name| status.donors.iter().any(|it| it.name == name && it.held_bytes > 0);
    let victim = (1..DONORS.len()).find(|&it| holds_pages(DONORS[it]));
    let victim = victim.context("only one donor holds anything")?;
    println!("\n--- killed donor {} ---", DONORS[victim]);
    pool.donors[victim].kill();
    pool.connect("demo")?.verify(0..PAGES, VERSION)?;
    println!("\nAll {PAGES} pages are right, after the death of a donor.");
    println!("Waiting for the repair.");
    pool.wait_for_repair("demo", &[DONORS[victim]])?;
    show(&pool, "status")?;

    if io::stdin().is_terminal() {
        println!("\nThe export is yours to try, as in: qemu-img info '{}'", export.line);
        println!("Press Enter to end it.");
        io::stdin().read_line(&mut String::new())?;
    }
    Ok(())
}

fn show(pool: &LocalPool, words: &str) -> Result<()> {
    print!("\n$ swapmeet {words}\n{}", pool.run(words)?);
    Ok(())
}
