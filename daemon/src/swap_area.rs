//! Turns swap on and off on a device or its partitions, in a helper process.
//!
//! The helper is this program, run as `swapmeet swap-area`. It is a separate process for two
//! reasons. These calls wait for the device's I/O, which the daemon must be free to serve. And
//! whoever calls `swapoff(2)` becomes the OOM killer's first choice, which must never be the
//! daemon.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use swapmeet_allocator::Areas;
use swapmeet_host::{SwapArea, harden, memory};
use swapmeet_protocol::Bytes;
use tokio::task::spawn_blocking;

use crate::cgroup_limits::{self, Outlook};
use crate::slot_filler;

const SECTOR_BYTES: u64 = 512;
/// How often the room for an area's pages is checked while the area is being turned off.
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The hidden subcommand `swap-area`.
#[derive(clap::Args)]
pub struct Args {
    /// An order, in JSON
    order: String,
}

/// The partition that holds one area of swap that grows. Area `n` is partition `n + 1`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Partition {
    number: usize,
    pub(crate) bytes: Range<u64>,
}

/// What the helper process is to do. It is passed as JSON, so the variants' names are part of the
/// format.
#[derive(Serialize, Deserialize)]
enum Order {
    TurnOn(PathBuf, Option<Partition>, u16),
    /// The partitions with their priorities, and the process id of the worker that gave the order.
    TurnOnPacked(PathBuf, Vec<(Partition, u16)>, u32),
    Remove(PathBuf, Partition),
    RemoveIfSafe(PathBuf, Partition, Pressure),
    Vacate(PathBuf),
    FillSlots(PathBuf),
}

/// What the worker knows about the room for the pages of an area that is to be turned off.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Pressure {
    /// True if writes are being refused. Free swap then does not count as room.
    pub(crate) is_pool_full: bool,
    /// True if programs are using swap.
    pub(crate) is_under_load: bool,
    /// How much more the host is expected to swap out soon. Swap cannot grow during a `swapoff`.
    pub(crate) expected_bytes: u64,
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

/// Turns swap on for `partition`, which is created if need be, or with `None` for the whole device.
pub(crate) async fn turn_on(
    device: PathBuf,
    partition: Option<Partition>,
    priority: u16,
) -> anyhow::Result<()> {
    run_helper(Order::TurnOn(device, partition, priority)).await
}

/// Turns swap on for each of `which` areas of packed swap, whose partitions are created if need be.
/// `priority` is that of area 0.
pub(crate) fn turn_on_packed(
    device: PathBuf,
    areas: &Areas,
    which: impl IntoIterator<Item = usize>,
    priority: u16,
) -> impl Future<Output = anyhow::Result<()>> + 'static {
    let partition = |area| (Partition::of(areas, area), priority_of(area, priority));
    let partitions = which.into_iter().map(partition).collect();
    run_helper(Order::TurnOnPacked(device, partitions, process::id()))
}

/// The priority of `area`, given that of area 0. Each later area has a lower one. The kernel then
/// fills that area last, so it is the first to be empty again.
pub(crate) fn priority_of(area: usize, first: u16) -> u16 {
    first.saturating_sub(area.try_into().unwrap_or(u16::MAX))
}

/// Turns swap off for `partition`, which brings its pages back, and deletes it. Returns false if
/// the partition did not exist.
pub(crate) async fn remove(device: PathBuf, partition: Partition) -> anyhow::Result<bool> {
    if has_partition(&device, &partition).await? {
        run_helper(Order::Remove(device, partition)).await.map(|()| true)
    } else {
        Ok(false)
    }
}

/// Turns swap off for `partition` and deletes it, but fails and leaves it on if turning it off
/// could get a process killed.
pub(crate) async fn remove_if_safe(
    device: PathBuf,
    partition: Partition,
    pressure: Pressure,
) -> anyhow::Result<()> {
    run_helper(Order::RemoveIfSafe(device, partition, pressure)).await
}

/// Takes the free slots of the device's partitions for a while, as `slot_filler.rs` explains.
pub(crate) async fn fill_slots(device: PathBuf) -> anyhow::Result<()> {
    run_helper(Order::FillSlots(device)).await
}

/// True if the kernel has `partition`, whether or not it is on as swap.
pub(crate) async fn has_partition(device: &Path, partition: &Partition) -> anyhow::Result<bool> {
    let path = node(device, partition.number);
    Ok(spawn_blocking(move || exists(&path)).await??)
}

/// Turns swap off for the device and all its partitions, and then fails if the device is mounted or
/// otherwise held exclusively.
pub(crate) async fn vacate(device: PathBuf) -> anyhow::Result<()> {
    run_helper(Order::Vacate(device)).await
}

/// The bytes of swap in use on each of the device's first `partitions` partitions. `None` for a
/// partition that is not on.
pub(crate) async fn usage(device: PathBuf, partitions: usize) -> anyhow::Result<Vec<Option<u64>>> {
    let used = move || {
        let areas = areas()?;
        Ok((1..=partitions)
            .map(|it| Some(areas.get(&number(&node(&device, it))?)?.used_bytes))
            .collect())
    };
    spawn_blocking(used).await?
}

/// True if the device or its first partition is on as swap, or if that cannot be found out.
pub(crate) fn may_be_on(device: &Path) -> bool {
    [device.to_owned(), node(device, 1)].iter().any(|area| is_swap(area).unwrap_or(true))
}

/// Runs a helper process for `order`, and turns what it prints on failure into an error.
async fn run_helper(order: Order) -> anyhow::Result<()> {
    let mut child = Command::new("/proc/self/exe");
    child.arg("swap-area").arg(serde_json::to_string(&order)?);
    // The helper gets a process group of its own: a second Ctrl-C is meant for the daemon alone.
    child.process_group(0).stdin(Stdio::null());
    let output = spawn_blocking(move || child.output()).await?.context("cannot start a process")?;
    let message = String::from_utf8_lossy(&output.stderr);
    match message.trim().strip_prefix("error: ") {
        _ if output.status.success() => Ok(()),
        Some(message) => bail!("{message}"),
        None => bail!("free some memory, because a helper ended with {}", output.status),
    }
}

/// Carries out one order. This runs in the helper process.
pub fn run(args: &Args) -> anyhow::Result<()> {
    harden::become_ordinary();
    match serde_json::from_str(&args.order)? {
        Order::TurnOn(device, None, priority) => swap_to(&device, priority),
        Order::TurnOn(device, Some(partition), priority) => {
            swap_to(&add(&device, &partition)?, priority)
        }
        Order::TurnOnPacked(device, partitions, worker) => {
            partitions.iter().try_for_each(|(partition, priority)| {
                let area = add(&device, partition)?;
                // A new worker discards the pages of an area that has no partition. It may have
                // looked before this one was added, so only the worker's own helper may go on.
                ensure!(parent_id() == worker, "the worker has died");
                swap_to(&area, *priority)
            })
        }
        Order::RemoveIfSafe(device, Partition { number, .. }, pressure) => {
            turn_off_if_safe(&node(&device, number), pressure)?;
            util_linux("delpart", &device, &[number.to_string()])
        }
        Order::Remove(device, Partition { number, .. }) => {
            turn_off(&[node(&device, number)])?;
            util_linux("delpart", &device, &[number.to_string()])
        }
        Order::FillSlots(device) => {
            let numbers = Vec::from_iter((1..32).filter_map(|it| number(&node(&device, it))));
            slot_filler::fill(|| {
                let areas = areas()?;
                Ok(numbers.iter().filter_map(|it| areas.get(it)).map(|it| it.free_bytes).sum())
            })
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

/// Creates `partition` unless it exists, and returns the path of its node.
fn add(device: &Path, Partition { number, bytes }: &Partition) -> anyhow::Result<PathBuf> {
    let area = node(device, *number);
    if !exists(&area)? {
        let [start, sectors] = [bytes.start, bytes.end - bytes.start].map(|it| it / SECTOR_BYTES);
        util_linux("addpart", device, &[*number as u64, start, sectors].map(|it| it.to_string()))?;
    }
    Ok(area)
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

/// Turns swap off for each of `paths` that is on. Fails without turning any off if their pages
/// would not all fit in free RAM and other swap.
fn turn_off(paths: &[PathBuf]) -> anyhow::Result<()> {
    let mut areas = areas()?;
    let on = Vec::from_iter(paths.iter().filter_map(|it| Some((it, areas.remove(&number(it)?)?))));
    // Check for room first. The kernel would try without it, and stall the host until it had to
    // kill a process.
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

/// Turns swap off for `area` if there is room for its pages, and room to spare. If the host uses
/// half of that spare room meanwhile, this interrupts `swapoff`, and the kernel keeps the area on.
fn turn_off_if_safe(area: &Path, pressure: Pressure) -> anyhow::Result<()> {
    let number = number(area).with_context(|| format!("{} is missing", area.display()))?;
    let Some(Usage { used_bytes, .. }) = areas()?.remove(&number) else { return Ok(()) };
    let outlook = cgroup_limits::outlook(used_bytes);
    ensure!(
        outlook != Outlook::RiskOomKill,
        "a cgroup could reach its memory.max, and its memory.swap.max or vm.swappiness keeps it \
         from swapping"
    );
    // A cgroup that is swapping at its limit would have to make room for the pages of `swapoff` as
    // well as for its own. The kernel may then give up and kill, although swap has room.
    ensure!(
        outlook == Outlook::StayInRam || !pressure.is_under_load,
        "a cgroup is at its memory.max, and swap is in use"
    );
    let spare_bytes = check_room(number, pressure, None)?;
    let swapoff = Command::new(find("swapoff")?).arg(area).stderr(Stdio::null()).spawn();
    let mut swapoff = swapoff.context("cannot run swapoff")?;
    loop {
        thread::sleep(ROOM_POLL_INTERVAL);
        if let Some(status) = swapoff.try_wait()? {
            ensure!(status.success(), "swapoff ended with {status}");
            return Ok(());
        } else if let Err(error) = check_room(number, pressure, Some(spare_bytes / 2)) {
            swapoff.kill()?;
            swapoff.wait()?;
            return if is_swap(area)? { Err(error) } else { Ok(()) };
        }
    }
}

/// Fails unless the pages of the area with this device `number` fit elsewhere, with a margin for
/// what the host swaps out meanwhile. Returns the room that those pages would leave.
///
/// Without `margin_bytes`, the margin is a quarter of this area or of all the others, whichever is
/// less, and on top of that twice the expected growth.
fn check_room(number: u64, pressure: Pressure, margin_bytes: Option<u64>) -> anyhow::Result<u64> {
    let mut areas = areas()?;
    let Some(own) = areas.remove(&number) else { return Ok(0) };
    ensure!(!areas.is_empty(), "it is the host's only swap");
    let free: u64 = areas.values().map(|other| other.free_bytes).sum();
    let used: u64 = areas.values().map(|other| other.used_bytes).sum();
    let share = if own.used_bytes == 0 { 0 } else { own.used_bytes + own.free_bytes };
    let margin =
        (share.min(used + free) / 4).saturating_add(pressure.expected_bytes.saturating_mul(2));
    let needed = own.used_bytes.saturating_add(margin_bytes.unwrap_or(margin));
    let mut room = if pressure.is_pool_full { 0 } else { free };
    if room < needed && cgroup_limits::outlook(own.used_bytes) == Outlook::StayInRam {
        // Count only half of the available RAM, since the rest may be page cache that is in use.
        room += memory::available_bytes()? / 2;
    }
    ensure!(needed <= room, "there is too little room for its pages in RAM and other swap");
    Ok(room - own.used_bytes)
}

fn is_swap(device: &Path) -> anyhow::Result<bool> {
    number(device).map_or(Ok(false), |number| Ok(areas()?.contains_key(&number)))
}

/// The usage of each swap area in `/proc/swaps`, by its device number.
fn areas() -> anyhow::Result<BTreeMap<u64, Usage>> {
    let usage = |SwapArea { path, bytes, used_bytes, .. }| {
        let number =
            number(&path).or_else(|| number(&Path::new("/dev").join(path.file_name()?)))?;
        // Free zram is not counted as room, because pages that go there still take RAM.
        let is_in_ram = path.file_name()?.as_encoded_bytes().starts_with(b"zram");
        let free_bytes = if is_in_ram { 0 } else { bytes.saturating_sub(used_bytes) };
        Some((number, Usage { used_bytes, free_bytes }))
    };
    Ok(SwapArea::list()?.into_iter().filter_map(usage).collect())
}

/// True if the kernel has this partition. The check uses sysfs, since a partition may be in use
/// even if its node in `/dev` has been removed.
fn exists(partition: &Path) -> io::Result<bool> {
    Path::new("/sys/class/block").join(partition.file_name().unwrap_or_default()).try_exists()
}

/// The device number of the node at `device`, if there is such a node.
fn number(device: &Path) -> Option<u64> {
    fs::metadata(device).map(|node| node.rdev()).ok()
}

/// The path of a partition's node, such as `/dev/ublkb0p1`.
fn node(device: &Path, partition: usize) -> PathBuf {
    format!("{}p{partition}", device.display()).into()
}

fn util_linux(program: &str, device: &Path, options: &[String]) -> anyhow::Result<()> {
    let output = Command::new(find(program)?).arg(device).args(options).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let (status, message) = (output.status, String::from_utf8_lossy(&output.stderr));
    ensure!(status.success(), "{program} ended with {status}: {}", message.trim());
    Ok(())
}

/// Finds a util-linux program. `/usr/sbin` and `/sbin` are searched too, since not every `PATH` has
/// them.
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
