//! Turns swap on a device on and off, in a process of its own.
//!
//! These calls wait for the device's I/O, which the daemon must be free to serve. And whoever calls
//! `swapoff(2)` becomes the OOM killer's first choice, which must never be the daemon.

use std::env;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use swapmeet_host::harden;
use tokio::task::spawn_blocking;

/// The hidden subcommand `swap-area`.
#[derive(clap::Args)]
pub(crate) struct Args {
    device: PathBuf,
    /// Turn swap on at this priority. Without one, turn it off
    priority: Option<u16>,
}

pub(crate) async fn turn_on(device: PathBuf, priority: u16) -> anyhow::Result<()> {
    delegate(Args { device, priority: Some(priority) }).await
}

/// Brings every page back, if the device is swap, and checks that nothing else has claimed it.
pub(crate) async fn vacate(device: PathBuf) -> anyhow::Result<()> {
    delegate(Args { device, priority: None }).await
}

async fn delegate(Args { device, priority }: Args) -> anyhow::Result<()> {
    let mut child = Command::new("/proc/self/exe");
    child.arg("swap-area").arg(device).args(priority.map(|it| it.to_string()));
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

pub(crate) fn run(Args { device, priority }: &Args) -> anyhow::Result<()> {
    harden::become_ordinary();
    if let Some(priority) = priority {
        // A worker may have died just after it had turned swap on.
        if is_swap(device)? {
            return Ok(());
        }
        util_linux("mkswap", &[], device)?;
        // Discarding tells the volume which pages it no longer has to keep.
        let options = ["--discard=pages", "--priority", &priority.to_string()];
        return util_linux("swapon", &options, device);
    }
    if is_swap(device)? {
        util_linux("swapoff", &[], device).context("free some memory first")?;
    }
    match File::options().read(true).custom_flags(libc::O_EXCL).open(device) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            bail!("{} is mounted or part of another device. Undo that first", device.display())
        }
        _ => Ok(()),
    }
}

fn is_swap(device: &Path) -> anyhow::Result<bool> {
    let number = |path: &Path| fs::metadata(path).map(|node| node.rdev()).ok();
    let areas = fs::read_to_string("/proc/swaps").context("cannot list the swap areas")?;
    let mut paths = areas.lines().skip(1).filter_map(|area| area.split_whitespace().next());
    Ok(number(device).is_some() && paths.any(|path| number(Path::new(path)) == number(device)))
}

fn util_linux(program: &str, options: &[&str], device: &Path) -> anyhow::Result<()> {
    let output = Command::new(find(program)?).args(options).arg(device).output();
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
    found.with_context(|| format!("there is no {program} here. Install util-linux"))
}
