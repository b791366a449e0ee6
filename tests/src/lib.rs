//! The simulator, the transports' conformance suite, and what every test of real programs needs.

pub mod conformance;
mod released;
pub mod sim;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::Result;
use swapmeet_lab::{Lab, Plan};

pub use self::released::released_programs;

/// Runs `scenario` in a fresh lab. Labs take turns, or their guests would starve each other of CPU.
pub fn in_lab(plan: Plan, scenario: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Lab::run(plan, programs(), scenario)
}

/// The directory of the programs under test.
pub fn programs() -> &'static Path {
    static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
        std::env::var_os("SWAPMEET_LAB_PROGRAMS").map_or_else(build_programs, PathBuf::from)
    });
    &PROGRAMS
}

/// `cargo test` does not build other crates' programs, and debug builds crawl under emulation.
fn build_programs() -> PathBuf {
    let built = Command::new(env!("CARGO"))
        .args(["build", "--release", "--workspace", "--quiet"])
        .current_dir(checkout())
        .status();
    assert!(built.is_ok_and(|status| status.success()), "the programs under test do not build");

    target_directory().join("release")
}

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn target_directory() -> PathBuf {
    let this_test = std::env::current_exe().expect("a test has a path");
    this_test.ancestors().nth(3).expect("a test is in TARGET/PROFILE/deps").into()
}

/// Calls each named function with the same argument, so that cheap checks can share a boot.
/// A failure names its check.
#[macro_export]
macro_rules! check {
    ($argument:expr => $($check:ident),+ $(,)?) => {$(
        println!("checking that {}", stringify!($check));
        anyhow::Context::context($check($argument), concat!("not so: ", stringify!($check)))?;
    )+};
}
