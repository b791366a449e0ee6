//! Samples of real programs' memory, made afresh at each run. A sample of some tens of MiB can be
//! repeated to fill a larger volume, because each page is compressed alone.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use swapmeet_lab::local::Daemon;
use swapmeet_lab::{MIB, PAGE, Signal, text_of, wait_until};
use tempfile::NamedTempFile;

/// The user and group that PostgreSQL runs as if the benchmark runs as root, which it refuses.
const NOBODY: u32 = 65534;
const CUSTOMERS_IN_A_BATCH: u64 = 4000;
/// A little less than what one row of `postgresql.sql` takes, with its index entries.
const ORDER_BYTES: u64 = 220;

type Page = [u8; PAGE];

/// Where a heap's pages come from.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Source {
    /// Redis, with sessions in JSON, hashes, lists and sorted sets
    Redis,
    /// Python, with its standard library parsed
    Python,
    /// PostgreSQL's shared buffers, with a table of orders and its indexes
    Postgresql,
    /// Random bytes
    Random,
}

/// A sample of a heap. It has no page that is all zeros, since the kernel never swaps those.
pub(super) struct Heap {
    pub(super) name: &'static str,
    pub(super) pages: Vec<Page>,
    /// The fraction of the pages' size that `zstd -1` leaves, when it compresses each page alone.
    pub(super) share: f64,
    file: NamedTempFile,
}

impl Heap {
    /// Runs the program of `source` until it has about `mib` of data, and takes at most that much
    /// of its memory, from all over it.
    pub(super) fn sample(source: Source, mib: u64) -> Result<Self> {
        let (bytes, directory) = (mib * MIB, tempfile::tempdir()?);
        let (name, pages) = match source {
            Source::Redis => ("Redis", redis(bytes, directory.path())),
            Source::Python => ("Python", python(bytes)),
            Source::Postgresql => ("PostgreSQL", postgresql(bytes, directory.path())),
            Source::Random => ("Random bytes", Ok(random(bytes))),
        };
        let all = pages.with_context(|| format!("cannot sample the memory of {name}"))?;
        let count = all.len().min(usize::try_from(bytes)? / PAGE);
        ensure!(count > 0, "{name} has nothing but zeros in its memory");
        let pages = Vec::from_iter((0..count).map(|it| all[it * all.len() / count]));
        let mut file = NamedTempFile::new()?;
        file.write_all(pages.as_flattened())?;
        let share = compressed_bytes(file.path())? / (count * PAGE) as f64;
        eprintln!("{name}: {count} pages, of which zstd -1 leaves {share:.3}.");
        Ok(Self { name, pages, share, file })
    }

    /// A file that holds the pages. A guest sees it under the same path.
    pub(super) fn path(&self) -> &Path {
        self.file.path()
    }

    /// Page `number` of the sample, as if the sample were repeated without end.
    pub(super) fn page(&self, number: u64) -> &Page {
        &self.pages[usize::try_from(number).unwrap_or_default() % self.pages.len()]
    }
}

/// The total size of the pages of `file`, once `zstd -1` has compressed each alone. Only zstd's
/// benchmark mode cuts a file into independent blocks.
fn compressed_bytes(file: &Path) -> Result<f64> {
    let output = text_of(Command::new("zstd").args(["-q", "-b1", "-i0", "-B4096"]).arg(file))?;
    let figures = output.lines().find_map(|line| line.strip_prefix("-1 "));
    let bytes = figures.and_then(|it| it.split_whitespace().next()?.parse().ok());
    bytes.with_context(|| format!("zstd printed {output:?}"))
}

fn redis(bytes: u64, directory: &Path) -> Result<Vec<Page>> {
    let mut server = Command::new("redis-server");
    server.args(["--port", "0", "--unixsocket", "socket", "--save", "", "--logfile", "log"]);
    server.current_dir(directory);
    let server = Daemon::spawn(server)?;
    let client = |words: &[&str]| {
        text_of(
            Command::new("redis-cli")
                .args(["-e", "-s", "socket"])
                .args(words)
                .current_dir(directory),
        )
    };
    wait_until("Redis listens", || Ok(directory.join("socket").exists()))?;
    let (goal, mut first) = (server.memory("RssAnon")? + bytes, 1);
    while server.memory("RssAnon")? < goal {
        let range = [first, first + CUSTOMERS_IN_A_BATCH - 1].map(|it| it.to_string());
        // The script's first characters are `--`, which redis-cli must not take for an option.
        client(&["eval", concat!("\n", include_str!("redis.lua")), "0", &range[0], &range[1]])?;
        first += CUSTOMERS_IN_A_BATCH;
    }
    pages_of(&server, is_private_and_anonymous)
}

fn python(bytes: u64) -> Result<Vec<Page>> {
    let mut python = Command::new("python3");
    python.args(["-I", "-c", include_str!("python.py"), &bytes.to_string()]);
    pages_of(&Daemon::start(python)?, is_private_and_anonymous)
}

fn postgresql(bytes: u64, directory: &Path) -> Result<Vec<Page>> {
    let versions = fs::read_dir("/usr/lib/postgresql").context("install postgresql")?;
    let programs = versions.filter_map(|it| Some(it.ok()?.path().join("bin")));
    let programs: PathBuf =
        programs.filter(|it| it.join("postgres").exists()).max().context("install postgresql")?;
    let is_root = rustix::process::geteuid().is_root();
    if is_root {
        chown(directory, Some(NOBODY), Some(NOBODY))?;
    }
    let command = |program: &str, words: &str| {
        let mut command = Command::new(programs.join(program));
        command.args(words.split_whitespace()).current_dir(directory);
        command.env_clear().env("PGHOST", directory).env("PGDATABASE", "postgres");
        if is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    };
    text_of(&mut command("initdb", "--no-sync --auth=trust data"))?;
    // Keep the rest of PostgreSQL's shared memory small, since it is in the buffers' mapping.
    let settings = format!(
        "-D data --listen_addresses= --shared_buffers={}kB --wal_buffers=64kB --huge_pages=off \
         --max_connections=5 --autovacuum=off --fsync=off -k",
        bytes >> 10
    );
    let mut server = command("postgres", &settings);
    server.arg(directory);
    let mut server = Daemon::spawn(server)?;
    wait_until("PostgreSQL listens", || {
        ensure!(server.is_running(), "PostgreSQL has ended: {}", server.log()?);
        Ok(command("pg_isready", "-q").status()?.success())
    })?;
    fs::write(directory.join("fill.sql"), include_str!("postgresql.sql"))?;
    let fill = format!("-X -v ON_ERROR_STOP=1 -v rows={} -f fill.sql", bytes / ORDER_BYTES);
    let pages = text_of(&mut command("psql", &fill))
        .and_then(|_| pages_of(&server, |mode, name| mode == "rw-s" && name == "/dev/zero"));
    // Stop the server with SIGQUIT, since SIGKILL would leave its System V segment behind.
    server.signal(Signal::QUIT)?;
    server.wait()?;
    pages
}

fn random(bytes: u64) -> Vec<Page> {
    let page = |_| {
        let mut page = [0; PAGE];
        fastrand::fill(&mut page);
        page
    };
    (0..bytes / PAGE as u64).map(page).collect()
}

fn is_private_and_anonymous(mode: &str, name: &str) -> bool {
    mode == "rw-p" && ["", "[heap]"].contains(&name)
}

/// The pages that are not all zeros, in those mappings of `process` whose mode and name are wanted.
fn pages_of(process: &Daemon, is_wanted: impl Fn(&str, &str) -> bool) -> Result<Vec<Page>> {
    let (pid, mut pages, mut page) = (process.pid(), Vec::new(), [0; PAGE]);
    let memory = File::open(format!("/proc/{pid}/mem")).context("ptrace is not allowed")?;
    for line in fs::read_to_string(format!("/proc/{pid}/maps"))?.lines() {
        let fields = Vec::from_iter(line.split_whitespace());
        let [addresses, mode, ..] = fields[..] else { continue };
        let Some((start, end)) = addresses.split_once('-') else { continue };
        if is_wanted(mode, fields.get(5).unwrap_or(&"")) {
            for address in
                (u64::from_str_radix(start, 16)?..u64::from_str_radix(end, 16)?).step_by(PAGE)
            {
                memory.read_exact_at(&mut page, address)?;
                pages.extend((page != [0; PAGE]).then_some(page));
            }
        }
    }
    Ok(pages)
}
