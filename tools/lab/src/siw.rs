//! Builds `siw.ko`, the driver of software iWARP, for a kernel that comes without it, as Debian's
//! do. The driver is under the GPL, so its source and the module stay in the lab's cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::apt::Apt;
use crate::tool::output_of;

/// The driver's directory in the kernel's source.
const DRIVER: &str = "drivers/infiniband/sw/siw";

/// Builds the module for the Debian kernel `release` in `scratch`, and returns its path.
pub(crate) fn build(apt: &Apt, release: &str, scratch: &Path) -> Result<PathBuf> {
    let version = release.strip_suffix("-amd64").context("it is no kernel of Debian's")?;
    let series = Vec::from_iter(version.split('.').take(2)).join(".");
    let [source, headers, common, kbuild] = [
        format!("linux-source-{series}"),
        format!("linux-headers-{release}"),
        format!("linux-headers-{version}-common"),
        format!("linux-kbuild-{version}"),
    ];
    eprintln!("Building software iWARP for the guests, from {source}");
    let root = scratch.join("root");
    apt.unpack(&[source.clone(), headers.clone(), common.clone(), kbuild], scratch, &root)?;

    let sources = root.join("usr/src");
    output_of(
        Command::new("tar")
            .args(["--extract", "--use-compress-program=xz --threads=0", "--file"])
            .args([format!("{source}.tar.xz"), format!("{source}/{DRIVER}")])
            .current_dir(&sources),
    )?;
    let driver = sources.join(source).join(DRIVER);
    // The headers' Makefile only includes the common one, by the path that it has once installed.
    let include = format!("include {}\n", sources.join(common).join("Makefile").display());
    fs::write(sources.join(&headers).join("Makefile"), include)?;
    output_of(
        Command::new("make")
            .arg(format!("--jobs={}", std::thread::available_parallelism()?))
            .arg(format!("M={}", driver.display()))
            // Use the host's compiler, since it may lack the one that built a backported kernel.
            .args(["CC=gcc", "CONFIG_RDMA_SIW=m", "CONFIG_DEBUG_INFO="])
            .args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"])
            .current_dir(sources.join(headers)),
    )?;
    Ok(driver.join("siw.ko"))
}
