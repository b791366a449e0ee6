//! Tests that span several crates, and the code that they share.
//!
//! A good order to read them in, from the fastest to the most realistic:
//!
//! 1. [`sim`] is a deterministic simulator. It runs the real state machines under random faults,
//!    and checks the guarantees G1, G2 and so on of `docs/guarantees.md`. Start at `sim/mod.rs`.
//! 2. [`conformance`] checks that the TCP, RDMA and simulated transports all keep one contract, so
//!    that the simulator cannot drift from the real transports.
//! 3. `tests/native` runs the real programs on this host, over loopback and without privilege.
//! 4. `tests/lab` runs the real programs on real kernels, in the virtual machines of the lab.
//!
//! This file and `released.rs` build the programs that the native and lab tests run. `src/bin` has
//! command lines for the simulator, the market simulator and the engine's benchmark.

pub mod conformance;
mod released;
pub mod sim;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result};
use swapmeet_lab::{Lab, Plan};

pub use self::released::{another_build, released_programs};

/// Runs `scenario` in a fresh lab. Only one lab runs at a time, because the virtual machines of
/// several would starve each other of CPU.
/// With `SWAPMEET_LAB_JOBS`, `tools/test` limits how many run at once instead.
pub fn in_lab(plan: Plan, scenario: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let take_turn = || TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let _turn = std::env::var_os("SWAPMEET_LAB_JOBS").is_none().then(take_turn);
    Lab::run(plan, programs(), scenario)
}

/// The first `sh` code block of the Markdown `page` that contains `words`.
pub fn block<'a>(page: &'a str, words: &str) -> Result<&'a str> {
    let mut blocks = page.split("```").filter_map(|it| it.strip_prefix("sh\n"));
    blocks.find(|block| block.contains(words)).with_context(|| format!("no block has {words}"))
}

/// The directory of the programs under test.
pub fn programs() -> &'static Path {
    static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
        std::env::var_os("SWAPMEET_LAB_PROGRAMS").map_or_else(build_programs, PathBuf::from)
    });
    &PROGRAMS
}

/// Builds the programs in release mode, and returns their directory. `cargo test` does not build
/// other crates' programs, and debug builds are too slow under emulation.
fn build_programs() -> PathBuf {
    let built =
        build_tool(env!("CARGO")).args(["build", "--release", "--workspace", "--quiet"]).status();
    assert!(built.is_ok_and(|status| status.success()), "the programs under test do not build");
    target_directory().join("release")
}

/// Builds the Debian package and the RPM, and returns their paths.
pub fn packages() -> Result<(PathBuf, PathBuf)> {
    // They are built only once, since another test may be reading them.
    static BUILT: Mutex<Option<String>> = Mutex::new(None);
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    let build = || swapmeet_lab::text_of(&mut build_tool(checkout().join("tools/package")));
    let paths = built.clone().map_or_else(build, Ok)?;
    *built = Some(paths.clone());
    let (deb, rpm) = paths.trim().split_once('\n').context("there are no two packages")?;
    Ok((deb.into(), rpm.into()))
}

/// The command that runs `program`, which is or runs cargo, in this checkout.
fn build_tool(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut cargo = Command::new(program);
    // Cargo describes this test's package in variables that `ring` watches. If the build inherited
    // them, it would compile `ring` and all that depends on it again.
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .is_some_and(|it| it.starts_with("CARGO_PKG_") || it.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(checkout());
    cargo
}

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn target_directory() -> PathBuf {
    let this_test = std::env::current_exe().expect("a test has a path");
    this_test.ancestors().nth(3).expect("a test is in TARGET/PROFILE/deps").into()
}

/// Calls each named function with the same argument, so that several cheap checks can share one
/// boot of a lab. The error of a check that fails has that function's name.
#[macro_export]
macro_rules! check {
    ($argument:expr => $($check:ident),+ $(,)?) => {$(
        println!("checking that {}", stringify!($check));
        anyhow::Context::context($check($argument), concat!("not so: ", stringify!($check)))?;
    )+};
}
