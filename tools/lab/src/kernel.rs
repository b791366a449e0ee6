//! The guests' kernel: the distribution's own, downloaded once and unpacked, never installed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::tool::{output_of, text_of};

/// For Debian 12, whose default kernel has no ublk; for later Debians; for Ubuntu.
const METAPACKAGES: [&str; 3] =
    ["linux-image-6.12-amd64", "linux-image-amd64", "linux-image-generic"];

/// A kernel's packages, as opposed to the firmware and boot tools that they also depend on.
const PACKAGE_PREFIXES: [&str; 3] = ["linux-image-", "linux-binary-", "linux-modules-"];

/// An unpacked kernel, with `boot/` and `lib/modules/` under its root.
pub(crate) struct Kernel {
    pub(crate) root: PathBuf,
    release: String,
}

impl Kernel {
    /// Finds the kernel in the user's cache directory, downloading it the first time.
    pub(crate) fn obtain() -> Result<Self> {
        let cache = cache_directory()?;
        fs::create_dir_all(&cache)?;
        let lock = File::create(cache.join("lock"))?;
        lock.lock()?;

        let root = cache.join("kernel");
        if !root.exists() {
            // Only a complete kernel takes the final name.
            let scratch = tempfile::tempdir_in(&cache)?;
            fs::rename(download(scratch.path())?.root, &root)?;
        }
        Self::at(root)
    }

    fn at(root: PathBuf) -> Result<Self> {
        let modules = root.join("lib/modules");
        let release = fs::read_dir(&modules)?.next();
        let release = release.with_context(|| format!("{} is empty", modules.display()))??;
        Ok(Self { root, release: release.file_name().display().to_string() })
    }

    pub(crate) fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// The files that provide `modules`, in loading order. Built-in modules have none.
    pub(crate) fn module_files(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let steps = text_of(
            Command::new("modprobe")
                .args(["--show-depends", "--all", "--config", "/dev/null"])
                .args(["--set-version", &self.release, "--dirname"])
                .arg(&self.root)
                .args(modules),
        )?;
        let mut files = Vec::new();
        for file in steps.lines().filter_map(|step| step.strip_prefix("insmod ")) {
            let file = PathBuf::from(file.trim());
            // The guests' CPU lacks what that one needs.
            if !files.contains(&file) && !file.to_string_lossy().contains("crc32c-intel") {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn cache_directory() -> Result<PathBuf> {
    let base = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|base| base.is_absolute())
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))
        .context("there is nowhere to keep the guests' kernel: set HOME or XDG_CACHE_HOME")?;
    Ok(base.join("swapmeet-lab"))
}

fn download(scratch: &Path) -> Result<Kernel> {
    let packages = METAPACKAGES
        .into_iter()
        .map(kernel_packages_behind)
        .find(|packages| !matches!(packages.as_deref(), Ok([])))
        .context("apt offers no x86-64 kernel; run `sudo apt-get update`")??;
    eprintln!("Downloading a kernel for the guests (not installing it): {}", packages.join(" "));
    output_of(Command::new("apt-get").arg("download").args(&packages).current_dir(scratch))
        .context("cannot download the kernel; `sudo apt-get update` may help")?;

    let archives = fs::read_dir(scratch)?.collect::<Result<Vec<_>, _>>()?;
    let root = scratch.join("kernel");
    for archive in archives {
        output_of(Command::new("dpkg-deb").arg("--extract").arg(archive.path()).arg(&root))?;
    }
    if !root.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
    }

    let kernel = Kernel::at(root)?;
    output_of(Command::new("depmod").arg("--basedir").arg(&kernel.root).arg(&kernel.release))?;
    kernel.module_files(&["ublk_drv", "rdma_rxe"]).with_context(|| {
        format!("Linux {} lacks ublk or Soft-RoCE; enable the security updates", kernel.release)
    })?;
    Ok(kernel)
}

/// The kernel packages that `package` depends on at any depth; none if apt does not know it.
fn kernel_packages_behind(package: &str) -> Result<Vec<String>> {
    let relations = Command::new("apt-cache")
        .args(["depends", "--important", package])
        .env("LC_ALL", "C")
        .output()
        .context("the lab gets its kernel from apt, so it needs Debian or Ubuntu")?;
    let mut packages = Vec::new();
    for relation in String::from_utf8(relations.stdout)?.lines() {
        if let Some(needed) = relation.trim().strip_prefix("Depends: ")
            && PACKAGE_PREFIXES.iter().any(|prefix| needed.starts_with(prefix))
        {
            packages.push(needed.to_owned());
            packages.extend(kernel_packages_behind(needed)?);
        }
    }
    packages.sort();
    packages.dedup();
    Ok(packages)
}
