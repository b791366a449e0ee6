//! The released programs, and another build of this checkout.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use swapmeet_lab::text_of;

/// The commit that was released. Version 1 of every format is what it reads and writes.
const COMMIT: &str = "67b80c0";
const PROGRAMS: [&str; 2] = ["memserver", "swapmeet"];

/// The directory of the released `memserver` and `swapmeet`. Builds them, unless an earlier run has
/// left them in the target directory.
pub fn released_programs() -> &'static Path {
    static DIRECTORY: LazyLock<PathBuf> =
        LazyLock::new(|| obtain().expect("the released programs build"));
    &DIRECTORY
}

/// Builds this checkout's `swapmeet` with less optimisation, as the release `another`, and returns
/// its path.
pub fn another_build() -> Result<PathBuf> {
    let (target, mut cargo) =
        (crate::target_directory().join("another"), crate::build_tool(env!("CARGO")));
    cargo
        .args(["build", "--release", "--quiet", "--package", "swapmeet", "--target-dir"])
        .arg(&target);
    text_of(cargo.env("SWAPMEET_RELEASE", "another").env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1"))?;
    Ok(target.join("release/swapmeet"))
}

fn obtain() -> Result<PathBuf> {
    let target = crate::target_directory();
    let directory = target.join(format!("released-{COMMIT}"));
    // Several test programs may run at once, and only one must build.
    let lock = File::create(target.join("released.lock"))?;
    lock.lock()?;
    if !directory.exists() {
        let scratch = tempfile::tempdir_in(&target)?;
        // The directory gets its final name last, so an interrupted build is never used.
        fs::rename(build(scratch.path())?, &directory)?;
    }
    Ok(directory)
}

/// Builds the released programs within `scratch`, and returns the directory that has them.
fn build(scratch: &Path) -> Result<PathBuf> {
    eprintln!("Building the released programs, from commit {COMMIT}");
    let archive = scratch.join("source.tar");
    let mut git = Command::new("git");
    git.current_dir(crate::checkout()).args(["archive", COMMIT, "--output"]).arg(&archive);
    text_of(&mut git).with_context(|| {
        format!("the upgrade tests need commit {COMMIT}; run `git fetch --unshallow`")
    })?;
    text_of(Command::new("tar").arg("--extract").arg("--file").arg(&archive).current_dir(scratch))?;

    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "--locked", "--quiet", "--target-dir", "target"]);
    cargo.args(PROGRAMS.iter().flat_map(|program| ["--package", program]));
    text_of(cargo.current_dir(scratch))?;

    let programs = scratch.join("programs");
    fs::create_dir(&programs)?;
    for program in PROGRAMS {
        fs::rename(scratch.join("target/release").join(program), programs.join(program))?;
    }
    Ok(programs)
}
