//! The guests' kernel: the distribution's own, downloaded once and unpacked, never installed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::apt::Apt;
use crate::siw;
use crate::tool::{output_of, text_of};

/// The metapackages that name the default kernel. The first that apt knows is used. They are for
/// Debian 12 (whose own default kernel has no ublk), for later Debians and for Ubuntu.
const METAPACKAGES: [&str; 3] =
    ["linux-image-6.12-amd64", "linux-image-amd64", "linux-image-generic"];

/// Module directories that are deleted after unpacking, since no guest has that hardware. Running
/// `depmod` over them would take most of the first run's time.
const UNUSED_MODULES: [&str; 7] = [
    "drivers/gpu",
    "drivers/iio",
    "drivers/infiniband/hw",
    "drivers/media",
    "drivers/net/ethernet",
    "drivers/net/wireless",
    "sound",
];

/// Which kernel the guests boot.
#[derive(Clone, Copy, Debug)]
pub enum KernelVersion {
    /// The distribution's default kernel, unless `SWAPMEET_LAB_KERNEL` gives a version or `newest`.
    Default,
    /// The newest kernel that apt offers, Debian's backports included.
    Newest,
    /// The newest kernel whose version starts with these numbers, such as `6.12` or `6.18.5`.
    Exactly(&'static str),
}

/// An unpacked kernel, with `lib/modules/` under its root.
pub(crate) struct Kernel {
    pub(crate) root: PathBuf,
    release: String,
}

impl Kernel {
    /// Finds the kernel in the user's cache directory, downloading it the first time.
    pub(crate) fn obtain(version: KernelVersion) -> Result<Self> {
        let (cache, _lock) = lock_cache()?;
        let chosen = std::env::var("SWAPMEET_LAB_KERNEL").unwrap_or_default();
        match (version, chosen.as_str()) {
            (KernelVersion::Default, "") => Self::cached(&cache, "kernel", |scratch| {
                download(&Apt::default(), &default_packages()?, scratch)
            }),
            (KernelVersion::Newest, _) | (KernelVersion::Default, "newest") => {
                let (apt, release) = find(&cache, &[])?;
                Self::cached(&cache, &format!("kernel-{release}"), |scratch| {
                    download(&apt, &packages_of(&apt, &release)?, scratch)
                })
            }
            (KernelVersion::Exactly(version), _) | (KernelVersion::Default, version) => {
                let numbers = version.split('.').map(str::parse).collect::<Result<Vec<_>, _>>();
                let numbers = numbers.with_context(|| {
                    format!("{version:?} is no kernel version; give 6.12, 6.18.5 or newest")
                })?;
                Self::cached(&cache, &format!("kernel-{version}"), |scratch| {
                    let (apt, release) = find(&cache, &numbers)
                        .with_context(|| format!("cannot get Linux {version}"))?;
                    download(&apt, &packages_of(&apt, &release)?, scratch)
                })
            }
        }
    }

    /// Builds software iWARP into the cached kernel, unless the kernel has that module already.
    pub(crate) fn add_siw(&self) -> Result<()> {
        let (cache, _lock) = lock_cache()?;
        if self.module_files(&["siw"]).is_ok() {
            return Ok(());
        }
        let scratch = tempfile::tempdir_in(&cache)?;
        let headers = format!("linux-headers-{}", self.release);
        let mut apt = Apt::default();
        if !apt.names(&headers)?.contains(&headers) {
            apt = Apt::backports(&cache.join("backports"))?.unwrap_or(apt);
        }
        let module = siw::build(&apt, &self.release, scratch.path()).with_context(|| {
            format!(
                "cannot build software iWARP for Linux {}. If apt no longer offers that kernel, \
                 delete {} to get a newer one",
                self.release,
                self.root.display()
            )
        })?;
        fs::rename(module, self.modules().join("kernel/siw.ko"))?;
        self.index_modules()
    }

    fn index_modules(&self) -> Result<()> {
        output_of(Command::new("depmod").arg("--basedir").arg(&self.root).arg(&self.release))
            .map(drop)
    }

    fn cached(cache: &Path, name: &str, get: impl FnOnce(&Path) -> Result<Self>) -> Result<Self> {
        let root = cache.join(name);
        if !root.exists() {
            // Unpack elsewhere and then rename, so that an interrupted download is never cached.
            let scratch = tempfile::tempdir_in(cache)?;
            fs::rename(get(scratch.path())?.root, &root)?;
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
        let in_boot = self.root.join(format!("boot/vmlinuz-{}", self.release));
        if in_boot.exists() { in_boot } else { self.modules().join("vmlinuz") }
    }

    fn modules(&self) -> PathBuf {
        self.root.join("lib/modules").join(&self.release)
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
            // Skip `crc32c-intel`, which needs an instruction that the guests' CPU lacks.
            if !files.contains(&file) && !file.to_string_lossy().contains("crc32c-intel") {
                files.push(file);
            }
        }
        Ok(files)
    }
}

/// The lab's cache directory, and a lock that keeps other labs out of it until dropped.
fn lock_cache() -> Result<(PathBuf, File)> {
    let base = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|base| base.is_absolute())
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))
        .context("there is nowhere to keep the guests' kernel: set HOME or XDG_CACHE_HOME")?;
    let cache = base.join("swapmeet-lab");
    fs::create_dir_all(&cache)?;
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    Ok((cache, lock))
}

fn default_packages() -> Result<Vec<String>> {
    METAPACKAGES
        .into_iter()
        .map(|metapackage| Apt::default().kernel_dependencies(metapackage))
        .find(|packages| !matches!(packages.as_deref(), Ok([])))
        .context("apt offers no x86-64 kernel; run `sudo apt-get update`")?
}

/// The newest release whose version starts with `wanted`, and the sources that have it.
fn find(cache: &Path, wanted: &[u32]) -> Result<(Apt, String)> {
    let mut found = Vec::new();
    for apt in [Apt::default()].into_iter().chain(Apt::backports(&cache.join("backports"))?) {
        let images = apt.names("linux-image-")?;
        found.extend(newest(&images, wanted).map(|release| (apt, release.to_owned())));
    }
    let newest = found.into_iter().max_by_key(|(_, release)| numbers(release));
    newest.context("apt offers no such x86-64 kernel; `sudo apt-get update` may help")
}

/// The release of the newest ordinary x86-64 kernel among `images` that starts with `wanted`.
fn newest<'a>(images: &'a [String], wanted: &[u32]) -> Option<&'a str> {
    let is_ordinary = |release: &&str| {
        let flavours = release.split('-').filter(|it| !it.starts_with(|it: char| it.is_numeric()));
        // Require three version numbers, which rules out metapackages such as `6.12-amd64`.
        matches!(Vec::from_iter(flavours)[..], ["amd64" | "generic"]) && numbers(release).len() > 2
    };
    let releases = images.iter().filter_map(|image| image.strip_prefix("linux-image-"));
    let releases = releases.filter(is_ordinary).filter(|it| numbers(it).starts_with(wanted));
    releases.max_by_key(|release| numbers(release))
}

fn numbers(release: &str) -> Vec<u32> {
    release.split(['.', '-', '+']).map_while(|number| number.parse().ok()).collect()
}

fn packages_of(apt: &Apt, release: &str) -> Result<Vec<String>> {
    let image = format!("linux-image-{release}");
    let mut packages = apt.kernel_dependencies(&image)?;
    // Ubuntu's image does not depend on the package that has Soft-RoCE.
    packages.extend(apt.names(&format!("linux-modules-extra-{release}"))?);
    packages.push(image);
    Ok(packages)
}

fn download(apt: &Apt, packages: &[String], scratch: &Path) -> Result<Kernel> {
    eprintln!("Downloading a kernel for the guests (not installing it): {}", packages.join(" "));
    let root = scratch.join("kernel");
    apt.unpack(packages, scratch, &root)?;
    if !root.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
    }

    let kernel = Kernel::at(root).context("apt no longer has this kernel's modules")?;
    for unused in UNUSED_MODULES.map(|it| kernel.modules().join("kernel").join(it)) {
        if unused.exists() {
            fs::remove_dir_all(unused)?;
        }
    }
    kernel.index_modules()?;
    kernel.module_files(&["ublk_drv", "rdma_rxe"]).with_context(|| {
        format!("Linux {} lacks ublk or Soft-RoCE; enable the security updates", kernel.release)
    })?;
    Ok(kernel)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_means_the_newest_ordinary_kernel_that_starts_with_its_numbers() {
        let images = [
            "amd64",
            "6.1.0-37-amd64",
            "6.12-amd64",
            "6.12.99+deb12-amd64",
            "6.12.122+deb12-amd64",
            "6.12.123+deb12-amd64-unsigned",
            "7.3.8+deb13-amd64",
            "7.3.9+deb13-cloud-amd64",
        ];
        let images = images.map(|it| format!("linux-image-{it}"));
        assert_eq!(newest(&images, &[]), Some("7.3.8+deb13-amd64"));
        assert_eq!(newest(&images, &[6, 1]), Some("6.1.0-37-amd64"));
        assert_eq!(newest(&images, &[6, 12]), Some("6.12.122+deb12-amd64"));
        assert_eq!(newest(&images, &[6, 12, 9]), None);
    }
}
