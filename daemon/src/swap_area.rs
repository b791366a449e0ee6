//! Turns swap on a device or its partitions on and off, in a process of its own.
//!
//! These calls wait for the device's I/O, which the daemon must be free to serve. And whoever calls
//! `swapoff(2)` becomes the OOM killer's first choice, which must never be the daemon.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use swapmeet_allocator::Areas;
use swapmeet_host::{harden, memory};
use swapmeet_protocol::Bytes;
use tokio::task::spawn_blocking;

const SECTOR_BYTES: u64 = 512;

/// The hidden subcommand `swap-area`.
#[derive(clap::Args)]
pub struct Args {
    /// An order, in JSON
    order: String,
}

/// One area of swap that grows.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Partition {
    number: usize,
    pub(crate) bytes: Range<u64>,
}

#[derive(Serialize, Deserialize)]
enum Order {
    TurnOn(PathBuf, Option<Partition>, u16),
    Remove(PathBuf, Partition),
    Vacate(PathBuf),
}

struct Usage {
    used_bytes: u64,
    free_bytes: u64,
}

impl Partition {
    pub(crate) fn of(areas: &Areas, area: usize) -> Self {
        Self { number: area + 1, bytes: areas.ranges()[area].clone() }
    }
}

/// Swaps to a partition, which it makes, or else to the whole device.
pub(crate) async fn turn_on(
    device: PathBuf,
    partition: Option<Partition>,
    priority: u16,
) -> anyhow::Result<()> {
    delegate(Order::TurnOn(device, partition, priority)).await
}

/// Brings a partition's pages back and deletes it. Returns whether it was there.
pub(crate) async fn remove(device: PathBuf, partition: Partition) -> anyhow::Result<bool> {
    let path = node(&device, partition.number);
    let exists = spawn_blocking(move || exists(&path)).await??;
    if exists { delegate(Order::Remove(device, partition)).await.map(|()| true) } else { Ok(false) }
}

/// Brings every page back, if the device is swap, and checks that nothing else has claimed it.
pub(crate) async fn vacate(device: PathBuf) -> anyhow::Result<()> {
    delegate(Order::Vacate(device)).await
}

/// The bytes in use of each of so many partitions, if it is on.
pub(crate) async fn usage(device: PathBuf, partitions: usize) -> anyhow::Result<Vec<Option<u64>>> {
    let used = move || {
        let areas = areas()?;
        Ok((1..=partitions)
            .map(|it| Some(areas.get(&number(&node(&device, it))?)?.used_bytes))
            .collect())
    };
    spawn_blocking(used).await?
}

/// Whether the device or its first partition is swap, or that cannot be found out.
pub(crate) fn may_be_on(device: &Path) -> bool {
    [device.to_owned(), node(device, 1)].iter().any(|area| is_swap(area).unwrap_or(true))
}

async fn delegate(order: Order) -> anyhow::Result<()> {
    let mut child = Command::new("/proc/self/exe");
    child.arg("swap-area").arg(serde_json::to_string(&order)?);
    // A second Ctrl-C is meant for the daemon alone.
    child.process_group(0).stdin(Stdio::null());
    let output = spawn_blocking(move || child.output()).await?.context("cannot start a process")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    match complaint.trim().strip_prefix("error: ") {
        _ if output.status.success() => Ok(()),
        Some(complaint) => bail!("{complaint}"),
        None => bail!("free some memory, because a helper ended with {}", output.status),
    }
}

/// Carries out one order. This runs in the helper process.
pub fn run(args: &Args) -> anyhow::Result<()> {
    harden::become_ordinary();
    match serde_json::from_str(&args.order)? {
        Order::TurnOn(device, None, priority) => swap_to(&device, priority),
        Order::TurnOn(device, Some(Partition { number, bytes }), priority) => {
            if !exists(&node(&device, number))? {
                let [start, sectors] =
                    [bytes.start, bytes.end - bytes.start].map(|it| it / SECTOR_BYTES);
                util_linux(
                    "addpart",
                    &device,
                    &[number as u64, start, sectors].map(|it| it.to_string()),
                )?;
            }
            swap_to(&node(&device, number), priority)
        }
        Order::Remove(device, Partition { number, .. }) => {
            turn_off(&[node(&device, number)])?;
            util_linux("delpart", &device, &[number.to_string()])
        }
        Order::Vacate(device) => {
            let partitions = (1..32).rev().map(|number| node(&device, number));
            turn_off(&Vec::from_iter(partitions.chain([device.clone()])))?;
            match File::options().read(true).custom_flags(libc::O_EXCL).open(&device) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                    bail!(
                        "{} is mounted or part of another device. Undo that first",
                        device.display()
                    )
                }
                _ => Ok(()),
            }
        }
    }
}

fn swap_to(area: &Path, priority: u16) -> anyhow::Result<()> {
    // A worker may have died just after it had turned swap on.
    if is_swap(area)? {
        return Ok(());
    }
    util_linux("mkswap", area, &[])?;
    // Discarding tells the volume which pages it no longer has to keep.
    util_linux("swapon", area, &["--discard=pages".into(), format!("--priority={priority}")])
}

/// Turns off those of `paths` that are on, unless their pages would not all fit elsewhere.
fn turn_off(paths: &[PathBuf]) -> anyhow::Result<()> {
    let mut areas = areas()?;
    let on = Vec::from_iter(paths.iter().filter_map(|it| Some((it, areas.remove(&number(it)?)?))));
    // The kernel would try all the same, and stall the host until it had to kill something.
    let used_bytes: u64 = on.iter().map(|(_, usage)| usage.used_bytes).sum();
    let elsewhere: u64 = areas.values().map(|other| other.free_bytes).sum();
    let room = memory::available_bytes()? + memory::swap_cached_bytes()? + elsewhere;
    ensure!(
        used_bytes <= room,
        "free some memory first: swapoff has {} to bring back, and there is room for {}",
        Bytes(used_bytes),
        Bytes(room)
    );
    on.iter()
        .try_for_each(|(path, _)| util_linux("swapoff", path, &[]))
        .context("free some memory first")
}

fn is_swap(device: &Path) -> anyhow::Result<bool> {
    number(device).map_or(Ok(false), |number| Ok(areas()?.contains_key(&number)))
}

/// Each swap area, by its device's number.
fn areas() -> anyhow::Result<BTreeMap<u64, Usage>> {
    let areas = fs::read_to_string("/proc/swaps").context("cannot list the swap areas")?;
    let parse = |line: &str| {
        let mut words = line.split_whitespace();
        // One that was turned on in another mount namespace is listed without its `/dev`.
        let path = Path::new(words.next()?);
        let number = number(path).or_else(|| number(&Path::new("/dev").join(path.file_name()?)))?;
        let mut figures = words.skip(1).map(|kib| Some(kib.parse::<u64>().ok()? << 10));
        let (bytes, used_bytes) = (figures.next()??, figures.next()??);
        // What goes to zram takes RAM all the same.
        let is_in_ram = path.file_name()?.as_encoded_bytes().starts_with(b"zram");
        let free_bytes = if is_in_ram { 0 } else { bytes.saturating_sub(used_bytes) };
        Some((number, Usage { used_bytes, free_bytes }))
    };
    Ok(areas.lines().skip(1).filter_map(parse).collect())
}

/// Asks the kernel, since a partition may be in use even if its node has been removed.
fn exists(partition: &Path) -> io::Result<bool> {
    Path::new("/sys/class/block").join(partition.file_name().unwrap_or_default()).try_exists()
}

fn number(device: &Path) -> Option<u64> {
    fs::metadata(device).map(|node| node.rdev()).ok()
}

fn node(device: &Path, partition: usize) -> PathBuf {
    format!("{}p{partition}", device.display()).into()
}

fn util_linux(program: &str, device: &Path, options: &[String]) -> anyhow::Result<()> {
    let output = Command::new(find(program)?).arg(device).args(options).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let (status, complaint) = (output.status, String::from_utf8_lossy(&output.stderr));
    ensure!(status.success(), "{program} ended with {status}: {}", complaint.trim());
    Ok(())
}

/// They live in `sbin`, which is not on every `PATH`.
fn find(program: &str) -> anyhow::Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    let found = dirs.map(|dir| dir.join(program)).find(|it| it.is_absolute() && it.is_file());
    found.with_context(|| {
        format!(
            "there is no {program} here. Install util-linux, and util-linux-extra if there is one"
        )
    })
}
