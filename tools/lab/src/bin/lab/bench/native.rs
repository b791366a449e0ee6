//! The parts of the benchmark that need no guests: fio on NBD exports, with donors on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{PAGE, State, text_of, wait_until};

use super::comparison::{Comparison, Device};
use super::fio::{self, FILL};
use super::loads::{COLUMNS, LOADS, Run, VOLUME_MIB};
use super::machine::process_seconds;
use super::report::Table;
use super::{Options, median, profile, recovery};

/// CPU time is counted in ticks of 10 ms, so this resolves it to 0.02% of a core.
const IDLE_TIME: Duration = Duration::from_secs(60);
/// The pool in which an idle borrower should take at most [`IDLE_BOUND_PERCENT`] of a core.
const MANY_DONORS: usize = 30;
const IDLE_BOUND_PERCENT: f64 = 0.3;
/// The most that a packed volume's queue should take for a page, beyond its codec and its cipher.
const PACKED_BOUND_NS: f64 = 3000.0;

/// An NBD export with two copies.
struct Export {
    uri: String,
    borrower: Daemon,
    pool: LocalPool,
}

pub(super) fn compare(options: &Options, programs: &Path) -> Result<Table> {
    let sides = [Export::swapmeet(programs, 2)?, Export::qemu(programs)?];
    let peer = "The peer is qemu-storage-daemon's quorum over two `nbdkit memory`.";
    let mut table = Table::new("TCP", format!("{} {peer}", method(options)));
    eprintln!("Filling both.");
    sides.iter().try_for_each(|side| side.fio(FILL).map(drop))?;
    for load in options.loads() {
        let (job, devices) = (fio::job(load, options.seconds), [Device::Mirrored, Device::Peer]);
        let row = Comparison::measure(options, load.name, &COLUMNS, &devices, |device| {
            let side = &sides[usize::from(device == Device::Peer)];
            side.measure(|it| it.fio(&job)).map(|(run, cpu_seconds)| run.figures(cpu_seconds))
        })?;
        table.judge(&row, Device::Mirrored, 0, load.goals.nbd);
        table.rows.push(row);
        if options.profile {
            profile::add(&mut table, load.name.to_owned(), &sides[0].profile(&job)?)?;
        }
    }
    ensure!(sides[0].pool.status("db")?.state == State::Healthy, "the volume lost a copy");
    table.add("Floor: a bare TCP round trip with 4 KiB", round_trip_us()?, "µs");
    Ok(table)
}

pub(super) fn scale(options: &Options, programs: &Path) -> Result<Table> {
    let mut table = Table::new("Scale", method(options));
    let sides = [Export::swapmeet(programs, 3)?, Export::swapmeet(programs, MANY_DONORS)?];
    sides.iter().try_for_each(|side| side.fio(FILL).map(drop))?;
    let job = fio::job(&LOADS[0], options.seconds);
    let read = |side: usize| Ok([sides[side].fio(&job)?.median_us]);
    let medians = options.take_turns(2, read)?;
    for ((side, [median_us]), has_goal) in sides.iter().zip(medians).zip([false, true]) {
        let donors = side.pool.status("db")?.donors.len();
        let ((), seconds) = side.measure(|_| {
            thread::sleep(IDLE_TIME);
            Ok(())
        })?;
        let [borrower, all] = seconds.map(|it| 100.0 * it / IDLE_TIME.as_secs_f64());
        table.add(format!("On {donors} donors, a read"), median_us, "µs");
        let name = format!("On {donors} donors, the idle borrower");
        match has_goal {
            true => table.at_most(name, borrower, IDLE_BOUND_PERCENT, "% of a core"),
            false => table.add(name, borrower, "% of a core"),
        }
        table.add(
            format!("On {donors} donors, each idle donor"),
            all / donors as f64,
            "% of a core",
        );
    }
    Ok(table)
}

pub(super) fn engine(options: &Options, programs: &Path) -> Result<Table> {
    let method = "Natively over a transport in memory. It includes the checksum and the copy.";
    let (mut table, sizes) = (Table::new("Engine", method.to_owned()), ["1G", "1T"]);
    let medians = options.take_turns(2, |side| {
        let times = text_of(Command::new(programs.join("engine")).args(["mirrored", sizes[side]]))?;
        let times = times.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        Ok([times.iter().copied().fold(f64::INFINITY, f64::min), median(times)])
    })?;
    for (size, [least, typical]) in sizes.into_iter().zip(medians) {
        table.add(format!("CPU for a 4 KiB read of a {size} volume"), typical, "ns");
        table.add(format!("In the least disturbed batch of {size}"), least, "ns");
    }
    packed_engine(options, programs, &mut table)?;
    Ok(table)
}

/// Adds a packed volume's times for a page, with and without those of its codec and its cipher.
fn packed_engine(options: &Options, programs: &Path, table: &mut Table) -> Result<()> {
    let compress = &options.compress;
    let medians = options.take_turns(1, |_| {
        let output = text_of(Command::new(programs.join("engine")).args(["packed", compress]))?;
        let times = output.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        let batches = times.as_chunks().0.iter().map(|[write, bare_write, read, bare_read]| {
            [*write, write - bare_write, *read, read - bare_read]
        });
        Ok(std::array::from_fn::<_, 4, _>(|figure| {
            median(batches.clone().map(|it| it[figure]).collect())
        }))
    })?;
    for (what, [all, own]) in ["write", "read"].into_iter().zip(medians[0].as_chunks().0) {
        table.add(
            format!("CPU for a packed {what} of a heap-like page, with {compress}"),
            *all,
            "ns",
        );
        table.at_most(
            format!("That {what} beyond the codec and the cipher"),
            *own,
            PACKED_BOUND_NS,
            "ns",
        );
    }
    Ok(())
}

fn method(Options { rounds, seconds, .. }: &Options) -> String {
    format!("Natively over TCP on loopback, medians of {rounds} rounds of {seconds} s.")
}

impl Export {
    /// Serves a swapmeet volume that is sized to need every one of the `donors`.
    fn swapmeet(programs: &Path, donors: usize) -> Result<Self> {
        let lend_mib = VOLUME_MIB.div_ceil(donors as u64) * 2;
        let pool = LocalPool::start(programs, &vec![lend_mib; donors])?;
        pool.run(&format!("create db --size {}M", lend_mib * donors as u64 / 4 * 2))?;
        let borrower = pool.attach("db", "")?;
        Ok(Self { uri: borrower.line.clone(), borrower, pool })
    }

    /// Serves the peer: QEMU's quorum driver over two nbdkit servers. It is set to read only one
    /// copy, as swapmeet does.
    fn qemu(programs: &Path) -> Result<Self> {
        let (mut pool, mut legs) = (LocalPool::start(programs, &[])?, String::new());
        for leg in 0..2 {
            let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
            let (host, port) = (address.ip(), address.port());
            let server = format!("nbdkit --foreground -i {host} -p {port} memory {VOLUME_MIB}M");
            pool.donors.push(Daemon::spawn(pool.tool(&server))?);
            wait_until("nbdkit listens", || Ok(TcpStream::connect(address).is_ok()))?;
            legs += &format!(
                " --blockdev nbd,node-name=leg{leg},server.type=inet,server.host={host},server.port={port}"
            );
        }
        let borrower = Daemon::spawn(pool.tool(&format!(
            "qemu-storage-daemon{legs} \
             --blockdev quorum,node-name=db,children.0=leg0,children.1=leg1,vote-threshold=1,read-pattern=fifo \
             --nbd-server addr.type=unix,addr.path=db.nbd \
             --export nbd,id=db,node-name=db,writable=on"
        )))?;
        let uri = format!("nbd+unix:///db?socket={}", pool.path("db.nbd").display());
        wait_until("QEMU serves", || Ok(pool.path("db.nbd").exists()))?;
        Ok(Self { uri, borrower, pool })
    }

    fn fio(&self, job: &str) -> Result<Run> {
        let mut fio = Command::new("fio");
        fio.args(fio::arguments(job).split_whitespace());
        fio::parse(&text_of(fio.arg("--ioengine=nbd").arg(format!("--uri={}", self.uri)))?)
    }

    /// Runs a fio `job` under `perf`, and returns the report.
    fn profile(&self, job: &str) -> Result<String> {
        let fio = format!("fio {} --ioengine=nbd --uri=\"$0\"", fio::arguments(job));
        let mut shell = Command::new("sh");
        text_of(
            shell.args(["-ec", &profile::script(&fio), &self.uri]).current_dir(self.pool.path("")),
        )
    }

    /// Runs `work`. Returns its result, and the CPU seconds that the borrower's daemon and the
    /// donors used meanwhile.
    fn measure<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<(T, [f64; 2])> {
        let borrower =
            Vec::from_iter(self.borrower.worker()?.into_iter().chain([self.borrower.pid()]));
        let donors = Vec::from_iter(self.pool.donors.iter().map(Daemon::pid));
        let seconds = |pids: &[u32]| -> Result<f64> {
            let stats = pids.iter().map(|pid| fs::read_to_string(format!("/proc/{pid}/stat")));
            stats.map(|stat| Ok(process_seconds(&stat?))).sum()
        };
        let (before, outcome) = ([seconds(&borrower)?, seconds(&donors)?], work(self)?);
        Ok((outcome, [seconds(&borrower)? - before[0], seconds(&donors)? - before[1]]))
    }
}

fn round_trip_us() -> Result<f64> {
    let (mut client, mut server) = recovery::connection()?;
    [&client, &server].into_iter().try_for_each(|end| end.set_nodelay(true))?;
    thread::spawn(move || {
        while server.read_exact(&mut [0; 16]).and_then(|()| server.write_all(&[0; PAGE])).is_ok() {}
    });
    let trip = |_| {
        let start = Instant::now();
        client.write_all(&[0; 16]).and_then(|()| client.read_exact(&mut [0; PAGE]))?;
        Ok(1e6 * start.elapsed().as_secs_f64())
    };
    (0..50_000).map(trip).collect::<Result<_>>().map(median).context("cannot use loopback")
}
