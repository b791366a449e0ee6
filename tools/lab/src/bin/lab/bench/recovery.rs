//! The benchmark of recovery, natively over TCP: how long I/O pauses, how fast repair runs, and
//! how soon a volume is served again after a crash of its host.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use swapmeet_lab::local::LocalPool;
use swapmeet_lab::{MIB, PAGE, Signal};

use super::Options;
use super::report::Table;

const LOAD_PAGES: u64 = 16_384;
const REPAIR_MIB: u64 = 1024;
const FAILOVER_MIB: [u64; 2] = [256, 4096];
const CHUNK_BYTES: usize = 64 << 10;

pub(super) fn run(options: &Options, programs: &Path) -> Result<Table> {
    let method = format!("Natively over TCP on loopback, {} rounds.", options.rounds);
    let mut table = Table::new("Recovery", method);
    for (what, signal) in [("dies", Signal::KILL), ("goes silent", Signal::STOP)] {
        let pauses = (0..options.rounds).map(|_| longest_pause(programs, signal));
        let longest = pauses.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or_default();
        table.add(format!("Longest pause when a donor {what}"), 1e3 * longest.as_secs_f64(), "ms");
    }
    let pauses = (0..options.rounds).map(|_| longest_pause_of_reloads(programs));
    let longest = pauses.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or_default();
    table.at_most("Longest pause in a reload", 1e3 * longest.as_secs_f64(), 200.0, "ms");
    let rates = options.take_turns(2, |side| {
        let time = if side == 0 { time_repair(programs)? } else { time_link()? };
        Ok([REPAIR_MIB as f64 / time.as_secs_f64()])
    })?;
    table.add("Repair", rates[0][0], "MiB/s");
    table.add("A bare copy along the same path", rates[1][0], "MiB/s");
    let pool = LocalPool::start(programs, &[FAILOVER_MIB.iter().sum(); 2])?;
    for mib in FAILOVER_MIB {
        pool.run(&format!("create v{mib} --size {mib}M"))?;
    }
    let times = options.take_turns(2, |side| Ok([time_failover(&pool, FAILOVER_MIB[side])?]))?;
    for (mib, [seconds]) in FAILOVER_MIB.iter().zip(&times) {
        table.at_most(
            format!("`attach --force` of {mib} MiB after a crash"),
            1e3 * seconds,
            1e3,
            "ms",
        );
    }
    table.at_most("The larger beside the smaller", times[1][0] / times[0][0], 2.0, "times as long");
    Ok(table)
}

/// The seconds from `attach --force` until a page has been read, for a volume whose writer has died
/// and left no state file.
fn time_failover(pool: &LocalPool, mib: u64) -> Result<f64> {
    let (name, last_page) = (format!("v{mib}"), mib * MIB / PAGE as u64 - 1);
    let mut daemon = pool.attach(&name, "--force")?;
    pool.connect(&name)?.write(last_page..last_page + 1, 1)?;
    daemon.kill();
    std::fs::remove_dir_all(pool.path(pool.run_dir))?;
    let start = Instant::now();
    let mut daemon = pool.attach(&name, "--force")?;
    pool.connect(&name)?.verify(last_page..last_page + 1, 1)?;
    let time = start.elapsed();
    daemon.kill();
    std::fs::remove_dir_all(pool.path(pool.run_dir))?;
    Ok(time.as_secs_f64())
}

/// The longest that any request takes, from before a donor gets `signal` until repair has ended.
fn longest_pause(programs: &Path, signal: Signal) -> Result<Duration> {
    let mut pool = LocalPool::start(programs, &[64; 3])?;
    pool.run("create db --size 64M")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(0..LOAD_PAGES, 1)?;
    let load = pool.under_load("db", LOAD_PAGES, |pool| {
        thread::sleep(Duration::from_millis(500));
        pool.donors[1].signal(signal)?;
        pool.wait_for_repair("db", &["b"])
    });
    Ok(load?.longest)
}

/// The longest that any request takes while its daemon is reloaded ten times.
fn longest_pause_of_reloads(programs: &Path) -> Result<Duration> {
    let mut pool = LocalPool::start(programs, &[1024; 3])?;
    pool.run("create db --size 1G")?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(0..LOAD_PAGES, 1)?;
    let load = pool.under_load("db", LOAD_PAGES, |pool| {
        (0..10).try_for_each(|_| {
            thread::sleep(Duration::from_millis(200));
            pool.run("reload db").map(drop)
        })
    });
    Ok(load?.longest)
}

/// Times the repair of a full volume onto a new donor. The clock starts when that donor is seen to
/// hold its first slab, so the time includes the granting of the others.
fn time_repair(programs: &Path) -> Result<Duration> {
    let mut pool = LocalPool::start(programs, &[REPAIR_MIB; 2])?;
    pool.run(&format!("create db --size {REPAIR_MIB}M"))?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(0..REPAIR_MIB * MIB / PAGE as u64, 1)?;
    pool.donors[1].kill();
    pool.add_donor("c", &format!("--lend {REPAIR_MIB}M --listen 127.0.0.1:0"))?;
    let newcomer = &pool.donors[2];
    let idle_bytes = newcomer.memory("VmRSS")?;
    while newcomer.memory("VmRSS")? < idle_bytes + 3 * MIB {
        thread::sleep(Duration::from_millis(1));
    }
    let start = Instant::now();
    // Polling the status takes CPU from the repair, so poll often only toward the end.
    while let left_bytes @ 1.. = pool.status("db")?.repair_bytes {
        thread::sleep(Duration::from_nanos(left_bytes / 2));
    }
    Ok(start.elapsed())
}

/// Times a bare copy along the path that repair takes, as its baseline: the same number of bytes
/// from one thread, over loopback TCP through a second, into a third's fresh memory.
fn time_link() -> Result<Duration> {
    let bytes = usize::try_from(REPAIR_MIB * MIB)?;
    let ((mut source, mut inlet), (mut outlet, mut sink)) = (connection()?, connection()?);
    let data = vec![1; bytes];
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| source.write_all(&data));
        scope.spawn(|| {
            let mut chunk = vec![0; CHUNK_BYTES];
            (0..bytes / CHUNK_BYTES).try_for_each(|_| {
                inlet.read_exact(&mut chunk).and_then(|()| outlet.write_all(&chunk))
            })
        });
        let mut copy = memmap2::MmapMut::map_anon(bytes)?;
        copy.advise(memmap2::Advice::HugePage)?;
        sink.read_exact(&mut copy)?;
        Ok(start.elapsed())
    })
}

pub(super) fn connection() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    Ok((TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0))
}
