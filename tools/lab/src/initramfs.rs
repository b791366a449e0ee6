//! Builds the guests' initramfs, which holds just enough to mount the host's files: busybox, kernel
//! modules and `init.sh`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::fabric::Fabric;
use crate::kernel::Kernel;
use crate::tool::output_of;

/// The modules that every guest loads at boot. They are packed decompressed, because the host
/// decompresses much faster than an emulated guest.
const MODULES: [&str; 5] = ["virtio_pci", "virtio_console", "virtio_net", "9pnet_virtio", "9p"];
/// The extra modules for a guest without systemd.
const WITHOUT_SYSTEMD: &[&str] = &["rdma_ucm", "ublk_drv"];
/// The extra modules for a guest with systemd, for its disk. swapmeet's units load the others.
const WITH_SYSTEMD: &[&str] = &["virtio_blk", "ext4", "overlay"];
/// A module that ext4 needs but does not declare as a dependency. Newer kernels do not have it.
const CHECKSUM: &str = "crc32c_generic";

/// Builds a cpio archive that boots the guest and starts the agent from `run_directory`.
pub(crate) fn build(
    kernel: &Kernel,
    fabric: Fabric,
    run_directory: &Path,
    has_systemd: bool,
) -> Result<Vec<u8>> {
    let staging = tempfile::tempdir()?;
    let mut names = String::new();
    let mut add = |name: &str, contents: &[u8]| {
        names += &format!("{name}\n");
        let path = staging.path().join(name);
        fs::write(&path, contents)?;
        fs::set_permissions(&path, Permissions::from_mode(0o755))
    };

    add("init", include_bytes!("init.sh"))?;
    add("busybox", &fs::read("/bin/busybox").context("the lab needs busybox-static")?)?;
    add("run-directory", run_directory.as_os_str().as_encoded_bytes())?;
    add("kernel-directory", kernel.root.as_os_str().as_encoded_bytes())?;
    add("rdma-driver", fabric.driver().as_bytes())?;
    if has_systemd {
        add("systemd.sh", include_bytes!("systemd.sh"))?;
    }
    let mut modules =
        [&MODULES[..], if has_systemd { WITH_SYSTEMD } else { WITHOUT_SYSTEMD }].concat();
    modules.push(fabric.module());
    if has_systemd && kernel.module_files(&[CHECKSUM]).is_ok() {
        modules.insert(0, CHECKSUM);
    }
    for (place, module) in kernel.module_files(&modules)?.iter().enumerate() {
        add(&format!("{place:02}.ko"), &decompressed(module)?)?;
    }

    let list = staging.path().join("list");
    fs::write(&list, names)?;
    output_of(
        Command::new("cpio")
            .args(["--create", "--format=newc", "--owner=0:0"])
            .current_dir(&staging)
            .stdin(File::open(list)?),
    )
}

fn decompressed(module: &Path) -> Result<Vec<u8>> {
    let tool = match module.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => "xz",
        Some("zst") => "zstd",
        _ => return Ok(fs::read(module)?),
    };
    output_of(Command::new(tool).args(["--decompress", "--stdout"]).arg(module))
}
