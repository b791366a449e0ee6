//! Turns swap on a device on and off.
//!
//! util-linux does it, in processes of their own: whoever calls `swapoff(2)` becomes the OOM
//! killer's first choice, and that must never be the daemon.

use std::env;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use tokio::process::Command;

pub(crate) async fn turn_on(device: &Path, priority: u16) -> anyhow::Result<()> {
    run("mkswap", &[], device).await?;
    // Discarding tells the volume which pages it no longer has to keep.
    run("swapon", &["--discard=pages", "--priority", &priority.to_string()], device).await
}

/// Brings every page back, if the device is swap, and checks that nothing else has claimed it.
pub(crate) async fn vacate(device: &Path) -> anyhow::Result<()> {
    if is_swap(device)? {
        run("swapoff", &[], device).await.context("free some memory first")?;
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

async fn run(program: &str, arguments: &[&str], device: &Path) -> anyhow::Result<()> {
    let output = Command::new(find(program)?)
        .args(arguments)
        .arg(device)
        .stdin(Stdio::null())
        // A second Ctrl-C is meant for the daemon alone.
        .process_group(0)
        .output()
        .await
        .with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} ended with {}: {}",
        output.status,
        complaint.trim()
    );
    Ok(())
}

/// They live in `sbin`, which is not on every `PATH`.
fn find(program: &str) -> anyhow::Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    let found = dirs.map(|dir| dir.join(program)).find(|it| it.is_absolute() && it.is_file());
    found.with_context(|| format!("there is no {program} here. Install util-linux"))
}
